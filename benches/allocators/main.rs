//! Allocating and freeing in stream order, beside PyTorch's caching allocator, RMM and `cudaMallocAsync`.

#[path = "../common/mod.rs"]
mod common;
mod contenders;
mod profile;
mod speed;
mod traces;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Parser;

use common::{Options, Report};

/// Times allocate + free beside other GPU allocators, and replays allocation traces.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Allocation traces to replay. Without a GPU, they run on the simulator
    #[arg(long, value_name = "FILE", num_args = 1..)]
    trace: Vec<PathBuf>,
}

fn main() -> Result<ExitCode> {
    let Arguments { options, trace } = Arguments::parse();
    let traces = trace.iter().map(|path| traces::Trace::read(path)).collect::<Result<Vec<_>>>()?;
    let gpu = options.runtime().and_then(|runtime| Ok(runtime.device(0)?));
    let device = gpu.as_ref();
    let mut report = Report::new("allocators", &options)?;

    report.table("profile", device, |device| profile::table(&options, device))?;
    report.table("one-size", device, |device| speed::one_size(&options, device))?;
    report.table("churn-1-thread", device, |device| speed::churn(&options, device))?;
    let cores = options.need_cores(speed::THREADS);
    let needs = device.and_then(|device| cores.as_ref().map(|()| device));
    report.table("churn-8-threads", needs, |device| speed::threaded_churn(&options, device))?;
    report.table("live-buffers", device, |device| speed::live_buffers(&options, device))?;

    let device = gpu.or_else(|_| anyhow::Ok(common::simulated()?.device(0)?))?;
    for trace in &traces {
        report.table(&format!("trace-{}", trace.name), Ok(trace), |trace| trace.table(&device))?;
    }
    if traces.is_empty() {
        report.table("trace", Err(&anyhow!("no file was given with --trace")), |trace: &traces::Trace| {
            trace.table(&device)
        })?;
    }
    Ok(report.finish())
}
