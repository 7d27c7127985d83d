//! The cost of the calls that a stream-ordered allocation is built from.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use dunnage::Device;
use dunnage::sys::Stream;
use dunnage::sys::cuda::{CudaResult, abi};

use crate::common::{Contender, Machine, Options, Table, Work, interleave};

fn repeat<'a, T>(name: &str, call: impl Fn() -> CudaResult<T> + Copy + Send + 'a) -> Contender<'a> {
    Contender::new(name, 1, |_| {
        Ok(move |mut steps: Range<usize>| {
            Ok(steps.try_for_each(|_| call().map(|value| drop(black_box(value))))?)
        })
    })
}

pub fn table(options: &Options, device: &Device) -> Result<Table> {
    let context = device.context();
    let cuda = &**context.cuda();
    let _current = context.enter()?;
    let owner = Stream::new(context)?;
    let (stream, event) = (owner.raw(), cuda.event_create(abi::EVENT_DISABLE_TIMING)?);
    let flag = AtomicBool::new(false);
    let contenders = vec![
        // SAFETY: the stream outlives the contenders.
        repeat("cuStreamIsCapturing", || unsafe { cuda.capture_status(stream) }),
        // SAFETY: as above.
        repeat("cuStreamGetId", || unsafe { cuda.stream_id(stream) }),
        // SAFETY: the stream and the event outlive the contenders.
        repeat("cuEventRecord", || unsafe { cuda.event_record(event, stream) }),
        // SAFETY: the device holds its context.
        repeat("cuCtxGetId", || unsafe { cuda.context_id(context.raw()) }),
        repeat("cuCtxGetCurrent", || cuda.context_current()),
        repeat("an uncontended atomic swap", || Ok(flag.swap(true, Ordering::Acquire))),
        repeat("the empty loop", || Ok(0)),
    ];
    let mut table = Table::new("ns per call", &Machine::of(device)?);
    interleave(&mut table, Work { rounds: options.rounds(9), steps: options.scaled(50_000) }, contenders);
    // SAFETY: the event is ours, and the contenders are gone.
    unsafe { cuda.event_destroy(event) }?;
    table.withhold_if_simulated();
    Ok(table)
}
