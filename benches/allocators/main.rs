//! Allocating and freeing in stream order, beside PyTorch's caching allocator, RMM and `cudaMallocAsync`.
//!
//! `--library FILE` names an installed `libdunnage.so`, whose rows are `dunnage in C` and are the ones that are judged.
//! It is called as a C program would: by `dunnage_alloc_async` and `dunnage_free_async` on a bare handle, and by
//! `dunnage_stream_alloc` and `dunnage_stream_free` on a bound stream. Give it again to run another build in the same
//! tables, as `library 2`; the speed tables then say whether the first is more than 15% slower. Rows named `dunnage`
//! alone are the Rust crate. To check a library with `--simulator`, put `PREFIX/lib/dunnage/sim` on `LD_LIBRARY_PATH`.

mod allocator;
mod backlog;
#[path = "../common/mod.rs"]
mod common;
mod memory;
mod ours;
mod peers;
mod profile;
mod script;
mod speed;
mod trace;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Parser;
use dunnage::sim::{Profile, Sim};
use dunnage::{Device, Runtime};

use common::{Options, Report};
use memory::Memory;
use ours::Build;
use speed::Speed;
use trace::Trace;

/// Times allocate + free beside other GPU allocators, and compares the memory that they reserve.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// An installed libdunnage.so. If there are several, the first is judged and is compared with the others
    #[arg(long, value_name = "FILE")]
    library: Vec<PathBuf>,
    /// Allocation traces to replay
    #[arg(long, value_name = "FILE", num_args = 1..)]
    trace: Vec<PathBuf>,
}

/// A library has its own copy of the simulator, so the only one that it can share with us is the stand-in driver's.
fn stand_in() -> Result<Runtime> {
    let runtime = Runtime::system().ok().filter(|runtime| runtime.is_simulated());
    runtime.cloned().ok_or_else(|| anyhow!("with --library, put PREFIX/lib/dunnage/sim on LD_LIBRARY_PATH"))
}

/// A device of a real one's size, as the bound on idle memory follows that, on which polling finishes no work.
fn simulated_gpu() -> Result<Device> {
    let profile = Profile::default()
        .with(|profile| (profile.devices, profile.device_bytes, profile.polls) = (1, 80 << 30, u32::MAX));
    Ok(Runtime::new(Sim::new(profile))?.device(0)?)
}

fn main() -> Result<ExitCode> {
    let Arguments { options, library, trace } = Arguments::parse();
    let traces = trace.iter().map(|path| Trace::read(path)).collect::<Result<Vec<_>>>()?;
    let libraries = library.into_iter().enumerate().map(|(index, path)| Build::library(index, path));
    let libraries = &libraries.collect::<Result<Vec<_>>>()?[..];
    let runtime =
        if options.simulator && !libraries.is_empty() { Ok(stand_in()?) } else { options.runtime() };
    let gpu = runtime.and_then(|runtime| Ok(runtime.device(0)?));
    let mut report = Report::new("allocators", &options)?;

    report.table("profile", gpu.as_ref(), |device| profile::table(&options, device))?;
    let speed = || gpu.as_ref().map(|device| Speed { options: &options, device, libraries });
    report.table("one-size", speed(), |speed| speed.one_size())?;
    report.table("churn-1-thread", speed(), |speed| speed.churn())?;
    let cores = options.need_cores(speed::THREADS.into());
    report.table("churn-8-threads", cores.as_ref().and(speed()), |speed| speed.threaded_churn())?;
    report.table("hand-over-random", speed(), |speed| speed.hand_over_churn())?;
    report.table("hand-over-ring", speed(), |speed| speed.hand_over_ring())?;
    report.table("live-buffers", speed(), |speed| speed.live_buffers())?;

    let rust = [Build::rust()];
    let (device, builds) = match gpu {
        Ok(device) if !libraries.is_empty() => (device, libraries),
        Ok(device) if !options.simulator => (device, &rust[..]),
        _ => (simulated_gpu()?, &rust[..]),
    };
    let memory = &Memory { device: &device, builds };
    for trace in &traces {
        report.table(&format!("memory-trace-{}", trace.name), Ok(trace), |trace| memory.trace(trace))?;
    }
    if traces.is_empty() {
        let reason = anyhow!("no file was given with --trace");
        report.table("memory-trace", Err(&reason), |trace| memory.trace(trace))?;
    }
    report.table("memory-steps", Ok(memory), Memory::steps)?;
    report.table("memory-capture-equal", Ok(memory), |memory| memory.capture(true))?;
    report.table("memory-capture-random", Ok(memory), |memory| memory.capture(false))?;
    Ok(report.finish())
}
