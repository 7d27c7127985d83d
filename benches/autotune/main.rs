//! An autotuner's buffers from a group's workspaces, beside `ncclMemAlloc` with registration.
//!
//! Two ranks replay an autotuner: 30 candidates, each with three buffers of one size from 16 to 512 MiB, and one
//! exchange of a whole buffer each way. The sizes are even on a log scale, in a new shuffle each round or ascending.
//! Each replay starts with nothing and gives everything back, the pool and the group included. The untimed round checks
//! the data.
//!
//! The ranks are threads, or processes under Open MPI, which is loaded at run time: `mpirun -np 2 --bind-to none
//! PROGRAM`.
//!
//! | figure | meaning |
//! |---|---|
//! | beyond the exchanges alone | A replay's time, less that of the same round's exchanges on memory that is registered and was used before. |
//! | not waiting for the GPU | A replay's time, less the waits from both ranks having queued an exchange to both having finished it. Nothing else is subtracted. NCCL's first use of a buffer is in it, and the noise of the GPU's time slices is not. |

#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/common/ranks.rs"]
mod ranks;
mod replay;
mod world;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use dunnage::sys::Stream;
use dunnage::sys::nccl::{UniqueId, version_text};
use dunnage::{Device, Runtime};

use common::{Bound, MIB, Machine, Options, Report, Table, turns};
use ranks::Communicator;
use replay::{ByHand, Rank, Way};
use world::{OpenMpi, RANKS, World};

const CANDIDATES: usize = 30;
const WAYS: [(Way, &str); 5] = [
    (Way::Ready, "the exchanges alone"),
    (Way::Nccl, "ncclMemAlloc for each candidate"),
    (Way::NcclKept, "ncclMemAlloc, kept until too small"),
    (Way::Resized, "dunnage, resized"),
    (Way::Reserved, "dunnage, given the largest size"),
];
const ORDERS: [&str; 2] = ["shuffled", "ascending"];

/// Replays an autotuner on two ranks: processes under `mpirun -np 2`, and otherwise threads.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

/// For each way and round, the milliseconds in all and those that are not a wait for the GPU.
type Samples = [Vec<[f64; 2]>; WAYS.len()];

/// Evenly spread on a log scale from 16 to 512 MiB. Each round has another shuffle, which all ways share.
fn sizes(options: &Options, order: &str, round: usize) -> Vec<usize> {
    let least = if options.quick() { MIB / 16 } else { 16 * MIB } as f64;
    let size =
        |step| (least * 32f64.powf(step as f64 / (CANDIDATES - 1) as f64)).round() as usize / 4096 * 4096;
    let mut sizes: Vec<_> = (0..CANDIDATES).map(size).collect();
    if order == "shuffled" {
        fastrand::Rng::with_seed(round as u64).shuffle(&mut sizes);
    }
    sizes
}

fn measure(options: &Options, order: &str, index: usize, world: &World, device: &Device) -> Result<Samples> {
    let mut ids = [[0; 128]; RANKS];
    world.all_gather(index, &device.runtime().nccl()?.unique_id()?.0, ids.as_flattened_mut());
    let comm = Communicator::join(device.runtime(), UniqueId(ids[0]), RANKS, index)?;
    let rank =
        Rank { index, world: world.clone(), device, comm: &comm, stream: Stream::new(device.context())? };
    let ready = ByHand::new(&comm, sizes(options, "ascending", 0)[CANDIDATES - 1])?;
    let mut samples = Samples::default();
    for (round, way) in turns(options.rounds(if order == "shuffled" { 15 } else { 5 }), WAYS.len()) {
        let times = rank.replay(WAYS[way].0, &sizes(options, order, round), &ready, round == 0)?;
        samples[way].extend((round > 0).then(|| times.map(|time| time.as_secs_f64() * 1e3)));
    }
    ready.free(&comm)?;
    world.all_gather(index, &[0], &mut [0; RANKS]);
    comm.destroy().map(|()| samples)
}

fn table(runtime: &Runtime, order: &str, ranks: &str, samples: &Samples) -> Result<Table> {
    let title = format!("ms for {CANDIDATES} candidates in {order} order, three buffers each, two {ranks}");
    let mut table = Table::new(title, &Machine::of(&runtime.device(0)?)?);
    let ready = &samples[0];
    table.row(format!("in all: {}", WAYS[0].1), ready.iter().map(|times| times[0]).collect());
    for (part, measure) in ["beyond the exchanges alone", "not waiting for the GPU"].into_iter().enumerate() {
        let row = |way: usize| format!("{measure}: {}", WAYS[way].1);
        for (way, own) in samples.iter().enumerate().skip(1 - part) {
            let less = |ready: &[f64; 2]| if part == 0 { ready[0] } else { 0.0 };
            table.row(row(way), own.iter().zip(ready).map(|(own, ready)| own[part] - less(ready)).collect());
        }
        for (way, (_, name)) in WAYS.iter().enumerate().skip(3) {
            // A single round's difference can be zero or less, so these are not divided round by round.
            let medians = table.median(&row(1)).zip(table.median(&row(way)));
            let ratio = medians.map(|(theirs, ours)| theirs / ours).filter(|ratio| *ratio > 0.0);
            table.compare(format!("{measure}: {} over {name}", WAYS[1].1), ratio, Bound::AtLeast(10.0));
        }
    }
    table.note(format!("NCCL {}", version_text(runtime.nccl()?.version()?)));
    table.withhold_if_simulated();
    Ok(table)
}

fn main() -> Result<ExitCode> {
    // SAFETY: this is the only thread so far.
    unsafe { ranks::set_environment() };
    let Arguments { options } = Arguments::parse();
    let mpi = OpenMpi::start()?;
    let runtime = options.runtime().and_then(|runtime| ranks::check_room(&runtime, RANKS).map(|()| runtime));
    let run = |runtime: &Runtime, order| match &mpi {
        Some((index, mpi)) => {
            let device = runtime.device(index % runtime.device_count()?)?;
            let _current = device.context().enter()?;
            let samples = measure(&options, order, *index, &World::Processes(mpi.clone()), &device);
            table(runtime, order, "processes", &samples.unwrap_or_else(|error| ranks::abort(*index, &error)))
        }
        None => {
            let world = World::threads();
            let all = ranks::launch(runtime, RANKS, |index, device| {
                measure(&options, order, index, &world, device)
            });
            table(runtime, order, "threads", &all[0])
        }
    };
    let mut status = ExitCode::SUCCESS;
    if mpi.as_ref().is_none_or(|(index, _)| *index == 0) {
        let mut report = Report::new("autotune", &options)?;
        for order in ORDERS {
            report.table(order, runtime.as_ref(), |runtime| run(runtime, order))?;
        }
        status = report.finish();
    } else if let Ok(runtime) = &runtime {
        ORDERS
            .into_iter()
            .filter(|order| options.wants(order))
            .try_for_each(|order| run(runtime, order).map(drop))?;
    }
    mpi.map(|(_, mpi)| mpi.finish()).transpose()?;
    Ok(status)
}
