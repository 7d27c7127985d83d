//! Copies against the driver's own, pipelined staging against its two halves, and copies past a waiting kernel.

#[path = "../common/mod.rs"]
mod common;
mod copies;
#[path = "../../tests/transfer/jam.rs"]
mod jam;
mod staging;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use common::{Bound, Machine, Options, Report, Table};
use dunnage::{Copier, Device, Pool};

#[derive(Parser)]
#[command(about = "Times dunnage's copies and staging")]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

/// Pinned host memory, as a program without dunnage would have it.
struct Pinned<'a> {
    device: &'a Device,
    address: usize,
}

impl<'a> Pinned<'a> {
    /// The device's context must be current, here and on drop.
    fn new(device: &'a Device, bytes: usize) -> Result<Self> {
        let address = device.context().cuda().alloc_host(bytes)?;
        // SAFETY: it was allocated just above.
        unsafe { (address as *mut u8).write_bytes(1, bytes) };
        Ok(Self { device, address })
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // SAFETY: we own it.
        let _ = unsafe { self.device.context().cuda().free_host(self.address) };
    }
}

fn progress(device: &Device, options: &Options) -> Result<Table> {
    let mut table =
        Table::new("µs for a copy while a kernel and 128 streams wait for the host", &Machine::of(device)?);
    if device.context().cuda().is_simulated() {
        table.note("The simulator runs no kernels.");
        return Ok(table);
    }
    let (copier, pool) = (Copier::new(device.runtime())?, Pool::new(device)?);
    copier.open_second_context(device)?;
    let outcomes: Vec<_> =
        (0..options.rounds(10)).map(|_| jam::run(&copier, &pool)).collect::<Result<_, _>>()?;
    ensure!(outcomes.iter().all(|one| one.kernel_saw_flag && one.memcpy_was_blocked), "no jam: {outcomes:?}");
    let micros = |time: std::time::Duration| time.as_secs_f64() * 1e6;
    for (index, (name, _)) in outcomes[0].copies.iter().enumerate() {
        table.row(*name, outcomes.iter().map(|one| micros(one.copies[index].1)).collect());
    }
    table.row(
        "cuMemcpy, blocked until the flag is set",
        outcomes.iter().map(|one| micros(one.memcpy)).collect(),
    );
    let slowest = outcomes.iter().flat_map(|one| &one.copies).map(|(_, time)| micros(*time)).reduce(f64::max);
    table.compare("the slowest progress-safe copy", slowest, Bound::Under(5000.0));
    Ok(table)
}

fn main() -> Result<ExitCode> {
    let options = &Arguments::parse().options;
    let device = options.runtime().and_then(|runtime| Ok(runtime.device(0)?));
    let _current = device.as_ref().ok().map(|device| device.context().enter()).transpose()?;
    let mut report = Report::new("transfer", options)?;
    for (memory, pooled) in [("pool", true), ("cudamalloc", false)] {
        for direction in copies::DIRECTIONS {
            report.table(&format!("copy-{memory}-{}", direction.name), device.as_ref(), |device| {
                copies::table(device, pooled, direction, options)
            })?;
        }
    }
    report.table("staging-send", device.as_ref(), |device| staging::send(device, options))?;
    report.table("staging-receive", device.as_ref(), |device| staging::receive(device, options))?;
    report.table("progress", device.as_ref(), |device| progress(device, options))?;
    Ok(report.finish())
}
