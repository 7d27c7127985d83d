//! A large message through the default bounce pool, beside the copy alone and the host's part alone.

use std::hint::black_box;

use anyhow::{Context, Result};
use dunnage::sys::Stream;
use dunnage::{BounceOptions, BouncePool, Buffer, Copier, CopyOptions, Device, Pool, Source, Target};

use crate::Pinned;
use crate::common::{Bound, MIB, Machine, Options, Table, Work, interleave};
use crate::copies::repeating;

const COPY: &str = "one pinned copy alone";
const HOST: &str = "the host's part alone, on pinned memory";
const BUSY: &str = "pipelined, with the host's part";
const IDLE: &str = "pipelined, the host doing nothing";

#[inline(never)]
fn read_all(bytes: &[u8]) {
    black_box(
        bytemuck::cast_slice::<u8, u64>(bytes).iter().fold(0, |sum: u64, word| sum.wrapping_add(*word)),
    );
}

#[inline(never)]
fn write_all(bytes: &mut [u8]) {
    black_box(bytes).fill(3);
}

struct Stage<'a> {
    device: &'a Device,
    bounces: BouncePool,
    stream: Stream,
    message: Buffer<u8>,
    pinned: Pinned<'a>,
}

impl<'a> Stage<'a> {
    fn new(device: &'a Device, options: &Options) -> Result<Self> {
        let bytes = if options.quick() { 16 * MIB } else { 256 * MIB };
        Ok(Self {
            device,
            bounces: BouncePool::pinned(&Copier::new(device.runtime())?, device, BounceOptions::new())?,
            stream: Stream::new(device.context())?,
            message: Pool::new(device)?.alloc(bytes)?,
            pinned: Pinned::new(device, bytes)?,
        })
    }

    /// `host` is what the user does with a fragment, and `pipeline` moves the message with or without that.
    fn table(
        &self,
        what: &str,
        (to, from): (usize, usize),
        host: fn(&mut [u8]),
        pipeline: impl Fn(Option<fn(&mut [u8])>) -> Result<()> + Send + Copy,
        options: &Options,
    ) -> Result<Table> {
        let (cuda, bytes, pinned) = (self.device.context().cuda(), self.message.bytes(), self.pinned.address);
        let title = format!("ns for {} MiB, the host {what} every fragment", bytes / MIB);
        let mut table = Table::new(title, &Machine::of(self.device)?);
        let host_alone = || {
            // SAFETY: the pinned memory has this size, and one contender runs at a time.
            let all = unsafe { std::slice::from_raw_parts_mut(pinned as *mut u8, bytes) };
            all.chunks_mut(self.bounces.buffer_bytes()).for_each(host);
            Ok(())
        };
        let contenders = vec![
            // SAFETY: both ends have this size.
            repeating(COPY, || Ok(unsafe { cuda.copy(to, from, bytes) }?)),
            repeating(HOST, host_alone),
            repeating(BUSY, move || pipeline(Some(host))),
            repeating(IDLE, move || pipeline(None)),
        ];
        interleave(&mut table, Work { rounds: options.rounds(15), steps: 1 }, contenders);
        Ok(table)
    }
}

fn judge(mut table: Table, targets: [Option<Bound>; 2]) -> Table {
    let over_slower = table.ratio(BUSY, COPY).zip(table.ratio(BUSY, HOST)).map(|(a, b)| a.min(b));
    table.compare("pipelined, over the slower of its two parts", over_slower, targets[0]);
    table.compare(
        "share of the pinned copy's bandwidth, the host doing nothing",
        table.ratio(COPY, IDLE),
        targets[1],
    );
    table.withhold_if_simulated();
    table
}

pub fn send(device: &Device, options: &Options) -> Result<Table> {
    let stage = &Stage::new(device, options)?;
    let pipeline = |host: Option<fn(&mut [u8])>| {
        let mut sending =
            stage.bounces.send(Source::from(&stage.message), CopyOptions::after(&stage.stream))?;
        while let Some(mut fragment) = sending.next_fragment()? {
            host.unwrap_or(|_| ())(fragment.as_mut_slice().context("the buffers are on the host")?);
        }
        Ok(())
    };
    let ends = (stage.pinned.address, stage.message.address());
    let table = stage.table("reading", ends, |bytes| read_all(bytes), pipeline, options)?;
    Ok(judge(table, [Some(Bound::AtMost(1.15)), Some(Bound::AtLeast(0.9))]))
}

pub fn receive(device: &Device, options: &Options) -> Result<Table> {
    let stage = &Stage::new(device, options)?;
    let pipeline = |host: Option<fn(&mut [u8])>| {
        // SAFETY: the message is live, and one contender runs at a time.
        let message = unsafe { Target::raw(stage.message.address(), stage.message.bytes()) };
        let mut receiving = stage.bounces.receive(message, CopyOptions::after(&stage.stream))?;
        while let Some(mut fragment) = receiving.next_fragment()? {
            host.unwrap_or(|_| ())(fragment.as_mut_slice().context("the buffers are on the host")?);
            receiving.commit(fragment)?;
        }
        Ok(receiving.finish()?)
    };
    let ends = (stage.message.address(), stage.pinned.address);
    Ok(judge(stage.table("writing", ends, write_all, pipeline, options)?, [None; 2]))
}
