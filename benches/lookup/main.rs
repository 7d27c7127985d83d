//! Hits in the registration cache, beside UCX's caches and the driver's own query, and what a region costs.
//!
//! Each step looks up a random 4 KiB slice of a random 2 MiB region, and the registration counts prove that every step
//! was a hit. Both sides get the same addresses. UCX's loops are in C, and its rcache has no hooks and no region limit.
//! Owned regions come from the simulator, which a hit never calls, so those figures are the CPU's.
//!
//! Bookkeeping is the growth of the heap, in bytes asked for, over the number of registered regions. The simulator's
//! own share is measured by making the same driver calls without dunnage, and is subtracted.

mod bookkeeping;
#[path = "../common/mod.rs"]
mod common;
mod hits;
mod regions;
mod ucx;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use common::{Bound, Options, Report};
use hits::Lookup::{Acquire, Classify};

/// Times lookups in the registration cache. Only the tables named foreign need a GPU.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

fn main() -> Result<ExitCode> {
    let Arguments { options } = Arguments::parse();
    let mut report = Report::new("lookup", &options)?;
    report.table("bookkeeping", Ok(()), |()| bookkeeping::table())?;

    let runtime = options.runtime();
    for (name, regions) in [("foreign-1-region", 1), ("foreign-1k", 1000)] {
        report.table(name, runtime.as_ref(), |runtime| {
            hits::foreign(&options, runtime, options.scaled(regions))
        })?;
    }
    report.table("acquire-8-threads", options.need_cores(8).as_ref(), |()| hits::scaling(&options, 8))?;
    for (name, lookup, regions, threads, target) in [
        ("acquire-1k", Acquire, 1000, 1, Bound::AtLeast(1.5)),
        ("acquire-2-threads-1k", Acquire, 1000, 2, Bound::AtLeast(4.0)),
        ("acquire-2-threads-1-region", Acquire, 1, 2, Bound::AtLeast(4.0)),
        ("classify-1k", Classify, 1000, 1, Bound::Above(1.0)),
        ("classify-2-threads-1k", Classify, 1000, 2, Bound::Above(1.0)),
        ("acquire-100k", Acquire, 100_000, 1, Bound::AtLeast(1.0)),
        ("classify-100k", Classify, 100_000, 1, Bound::Above(1.0)),
    ] {
        report.table(name, options.need_cores(threads).as_ref(), |()| {
            hits::beside_ucx(&options, lookup, options.scaled(regions), threads, target)
        })?;
    }
    Ok(report.finish())
}
