//! Whether a call's time grows with things that it does not touch.
//!
//! Each table times one call among few and among many things that it does not touch, and the large size may take up to
//! 4 times as long. Each size has a runtime of its own, and the small one runs first: side by side, a cost that grows
//! with the whole process would slow both alike. It needs 22 GiB of GPU memory. Without a GPU it runs on the simulator,
//! whose own time is then in the figures.
//!
//! | table | what is timed | among |
//! |---|---|---|
//! | `holes` | Allocating 4 MiB on one stream and freeing it on another, with a wait for each | 100 and 100,000 free holes of 1 KiB |
//! | `dead-streams` | The same | 10 and 1,000 destroyed streams that each left a live buffer |
//! | `graph` | A plain allocation and free | 100 and 10,000 temporaries of a live graph |
//! | `other-stream-bound`, `-bare` | A free on another stream than the allocation's | 2 and 128 streams |
//! | `watcher` | An allocation and free on a stream, with a watcher | 100 and 100,000 buffers in a reserved chunk |
//! | `interior` | A copy of 8 bytes into the middle of a buffer | 100 and 100,000 buffers in a reserved chunk |
//! | `idle` | A plain free of a chunk, at the bound on idle memory | 100 and 10,000 idle chunks |
//! | `budget` | A miss that evicts | 100 and 10,000 entries |
//! | `sweep` | A sweep, for each region. The large size is timed once. | 1,000 and 100,000 dead regions |
//! | `leases` | Registering and invalidating | 100 and 100,000 leases that were once held together |

mod cache;
#[path = "../common/mod.rs"]
mod common;
mod pool;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use dunnage::sys::System;
use dunnage::{Device, Runtime};

use common::{Bound, Contender, Machine, Options, Report, Table, Work, interleave};

/// Times calls among few and among many holes, streams, chunks, entries and leases. Without a GPU it runs on the
/// simulator, and says so.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

/// How many times longer a call may take at the large size.
const GROWTH: f64 = 4.0;

struct Case {
    name: &'static str,
    timed: &'static str,
    /// What there are few or many of.
    among: &'static str,
    sizes: [usize; 2],
    /// Sets the scene at one size, and adds its row.
    run: fn(Trial<'_>) -> Result<()>,
}

/// One case at one size, in a runtime of its own.
struct Trial<'a> {
    device: &'a Device,
    size: usize,
    work: Work,
    table: &'a mut Table,
    row: &'a str,
}

impl Trial<'_> {
    /// Adds the row. `step` is given each number below `self.work.total()` in turn.
    fn time(self, mut step: impl FnMut(usize) -> Result<()> + Send) -> Result<()> {
        let mut lane = Some(move |mut steps: std::ops::Range<usize>| steps.try_for_each(&mut step));
        let contender = Contender::new(self.row, 1, |_| Ok(lane.take().expect("there is one thread")));
        interleave(self.table, self.work, vec![contender]);
        Ok(())
    }
}

/// The sizes run one after the other. Side by side, a cost that grows with the whole process would slow both alike.
fn table(options: &Options, case: &Case, on_gpu: bool) -> Result<Table> {
    let new_device =
        || anyhow::Ok(if on_gpu { Runtime::new(System)? } else { common::simulated()? }.device(0)?);
    let mut table = Table::new(format!("ns per {}", case.timed), &Machine::of(&new_device()?)?);
    let work = Work { rounds: options.rounds(7), steps: options.scaled(100) };
    let sizes = [case.sizes[0], options.scaled(case.sizes[1]).max(case.sizes[0] + 1)];
    let rows = sizes.map(|size| format!("{size} {}", case.among));
    for (size, row) in sizes.into_iter().zip(&rows) {
        let device = &new_device()?;
        let _current = device.context().enter()?;
        (case.run)(Trial { device, size, work, table: &mut table, row })?;
    }
    let growth = table.median(&rows[1]).zip(table.median(&rows[0])).map(|(large, small)| large / small);
    table.compare("the large size over the small", growth, Bound::AtMost(GROWTH));
    if options.simulator {
        table.withhold_if_simulated();
    } else if !on_gpu {
        table.note("The simulator's own time is in these figures, which say nothing about a GPU's.");
    }
    Ok(table)
}

fn main() -> Result<ExitCode> {
    let Arguments { options } = Arguments::parse();
    // It keeps the context from one runtime to the next.
    let gpu = options.runtime().and_then(|runtime| Ok(runtime.device(0)?));
    let on_gpu = gpu.is_ok() && !options.simulator;
    let mut report = Report::new("scaling", &options)?;
    for case in pool::CASES.iter().chain(&cache::CASES) {
        report.table(case.name, Ok(case), |case| table(&options, case, on_gpu))?;
    }
    Ok(report.finish())
}
