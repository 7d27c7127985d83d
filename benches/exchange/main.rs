//! Allocate + exchange + free through the pool, beside doing it by hand and beside the exchange alone.
//!
//! Two threads are the ranks. In a step, each allocates a workspace, sends one half, receives the other, waits for its
//! stream and frees. Every contender meets the other rank at the same two spinning barriers, as ranks that share a
//! context must before a plain free. That free waits for the context, so it is timed both as the step's one wait and
//! after a wait for the stream; a stream-ordered free comes before the wait. The first step of each checks the data. A
//! cold allocation is timed alone, from a pool that was trimmed to nothing.
//!
//! The tables named `heap` have a buffer to send and one to receive, each of the table's size, which a step allocates
//! and frees in stream order. An exchange moves all of the first to the other rank, and an all-to-all half of it. The
//! heap's all-gather is between the two threads, and `NCCL_CTA_POLICY` is `ZERO` unless you set it. The rows marked
//! "alone" use buffers that stay.

mod cold;
#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/common/gather.rs"]
mod gather;
mod heap;
#[path = "../../examples/common/ranks.rs"]
mod ranks;
mod steady;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use dunnage::Runtime;

use common::{MIB, Machine, Options, Report, Table};

/// Times an NCCL exchange between two ranks with the allocation of its workspace, a cold allocation, and the heap's routes.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

/// What the tables of one size share.
struct Setup<'a> {
    runtime: &'a Runtime,
    bytes: usize,
    rounds: usize,
    steps: usize,
}

impl Setup<'_> {
    fn table(&self, what: &str, rows: impl IntoIterator<Item = (&'static str, Vec<f64>)>) -> Result<Table> {
        let title = format!("µs per {what}, {}", size_text(self.bytes));
        let mut table = Table::new(title, &Machine::of(&self.runtime.device(0)?)?);
        rows.into_iter().for_each(|(name, samples)| table.row(name, samples));
        table.note(format!("NCCL {}", dunnage::sys::nccl::version_text(self.runtime.nccl()?.version()?)));
        Ok(table)
    }
}

fn size_text(bytes: usize) -> String {
    if bytes < MIB { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", bytes / MIB) }
}

fn main() -> Result<ExitCode> {
    // SAFETY: this is the only thread so far.
    unsafe { ranks::set_environment() };
    let Arguments { options } = Arguments::parse();
    let with_ranks = |count| {
        let runtime = options.runtime()?;
        ranks::check_room(&runtime, count).map(|()| runtime)
    };
    let (two, one) = (with_ranks(2), with_ranks(1));
    let mut report = Report::new("exchange", &options)?;
    for (mib, steps) in [(8, 30), (256, 4)] {
        let (rounds, steps) = (options.rounds(31), options.scaled(steps));
        let setup = |runtime| Setup { runtime, bytes: options.scaled(mib) * MIB, rounds, steps };
        report
            .table(&format!("exchange-{mib}MiB"), two.as_ref(), |runtime| steady::table(&setup(runtime)))?;
        report.table(&format!("cold-{mib}MiB"), one.as_ref(), |runtime| cold::table(&setup(runtime)))?;
    }
    for (bytes, steps) in [(64 << 10, 30), (MIB, 30), (8 * MIB, 30), (256 * MIB, 4)] {
        let (name, rounds, steps) = (
            format!("heap-{}", size_text(bytes).replace(' ', "")),
            options.rounds(31),
            options.scaled(steps),
        );
        let setup = |runtime| Setup {
            runtime,
            bytes: if options.quick() { bytes.min(MIB) } else { bytes },
            rounds,
            steps,
        };
        report.table(&name, two.as_ref(), |runtime| heap::table(&setup(runtime), bytes == 256 * MIB))?;
    }
    Ok(report.finish())
}
