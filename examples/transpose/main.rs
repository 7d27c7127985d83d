//! A 3-D pencil decomposition, transposed from X to Y to Z and back through NCCL, with every element checked.
//!
//! `cargo run --release --example transpose -- --grid 512x512x512 --ranks 1x2 --route put`
//!
//! plan.rs is the part that a library would hold, and `Plan::new` there is all that it needs of dunnage.
//! bindings.rs stands in for your own CUDA and NCCL bindings.

mod bindings;
mod field;
#[path = "../common/gather.rs"]
mod gather;
mod grid;
mod plan;
mod setup;
mod tuning;

use std::process::ExitCode;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use dunnage::{Group, Pool, Runtime};

use bindings::ranks::{self, Communicator};
use field::Field;
use grid::Axis::{self, X, Y, Z};
use grid::Decomposition;
use plan::{Plan, Route};
use setup::Setup;
use tuning::Tuner;

const STAGES: [(Axis, Axis); 4] = [(X, Y), (Y, Z), (Z, Y), (Y, X)];

/// What one rank saw of one transpose.
struct Stage {
    checked: usize,
    elapsed: Duration,
}

fn main() -> ExitCode {
    // SAFETY: this is the only thread so far.
    unsafe { ranks::set_environment() };
    match setup::Arguments::parse().choose().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Setup { runtime, sim, grid, route }: Setup) -> Result<()> {
    on_all_ranks(&runtime, grid, route)?;
    drop(runtime);
    if let Some(sim) = sim {
        let faults = [sim.breaches(), sim.leaks()].concat();
        ensure!(faults.is_empty(), "the simulator saw: {}", faults.join("; "));
        println!("The simulator saw no breach of the rules and no leak.");
    }
    Ok(())
}

fn on_all_ranks(runtime: &Runtime, grid: Decomposition, route: Option<Route>) -> Result<()> {
    println!("Transposing {grid}.");
    let ids = |count| bindings::unique_ids(runtime, count);
    let (row_ids, column_ids) = (ids(grid.rows)?, ids(grid.columns)?);
    let (everyone, frames) = (Arc::new(Barrier::new(grid.ranks())), gather::Frames::new(grid.ranks()));
    let tuner = Tuner::new(route, runtime.is_simulated());

    let ranks = ranks::launch(runtime, grid.ranks(), |rank, device| {
        let (row, column) = (rank / grid.columns, rank % grid.columns);
        let comms = [
            Communicator::join(runtime, row_ids[row], grid.columns, column)?,
            Communicator::join(runtime, column_ids[column], grid.rows, row)?,
        ];
        let barrier = everyone.clone();
        let all_gather = frames.all_gather(rank, move || _ = barrier.wait());
        let group = Group::new(&Pool::new(device)?, rank, grid.ranks(), all_gather)?;
        let stages = there_and_back(&group, grid, &tuner, Plan::new(&group, grid, &comms, &everyone)?)?;
        // Dropping a plan deregisters its workspace, which needs the peers' communicators.
        everyone.wait();
        comms.into_iter().try_for_each(Communicator::destroy)?;
        Ok(stages)
    });

    for (index, (from, to)) in STAGES.into_iter().enumerate() {
        let stages = || ranks.iter().map(|stages| &stages[index]);
        print!("{from:?} to {to:?}: {} elements right", stages().map(|stage| stage.checked).sum::<usize>());
        if !runtime.is_simulated() {
            let elapsed = stages().map(|stage| stage.elapsed).max().unwrap_or_default();
            let first = if index < 2 && route.is_some() { ", with NCCL's first-use setup" } else { "" };
            print!(" ({:.2} ms{first})", elapsed.as_secs_f64() * 1e3);
        }
        println!();
    }
    println!("Every element was right at every stage.");
    Ok(())
}

/// One rank's program.
fn there_and_back(group: &Group, grid: Decomposition, tuner: &Tuner, mut plan: Plan) -> Result<Vec<Stage>> {
    // NCCL never sees the pencils themselves, so they come straight from the pool.
    let (pool, rank) = (group.pool(), group.rank());
    let mut pencils = [pool.alloc(grid.largest_pencil(rank))?, pool.alloc(grid.largest_pencil(rank))?];
    let route = tuner.choose(&mut plan, rank, &mut pencils)?;
    let [mut input, mut output] = pencils;
    let field = Field::new(pool.device().context(), grid.grid)?;
    field.write(&grid.pencil(rank, X), &mut input)?;

    let mut stages = Vec::new();
    for (from, to) in STAGES {
        field.spoil(&mut output)?;
        plan.workspace.iter_mut().try_for_each(|buffer| field.spoil(buffer))?;
        plan.meet()?;
        let start = Instant::now();
        plan.transpose(route, (from, &input), (to, &mut output))?;
        let elapsed = start.elapsed();
        let checked = field
            .check(&grid.pencil(rank, to), &output)
            .with_context(|| format!("after {from:?} to {to:?}"))?;
        stages.push(Stage { checked, elapsed });
        std::mem::swap(&mut input, &mut output);
    }
    Ok(stages)
}
