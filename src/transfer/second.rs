//! The second context's route.
//!
//! Streams of one context share the hardware's queues, so a copy on a private stream can sit behind another
//! stream's copy that waits for a kernel. A context of our own has its own queues. The driver still orders its
//! copies of `cudaMalloc` memory after the owner's work, but VMM memory has no owner.
//!
//! Four threads can use it at once. The driver makes its small writes take turns with running kernels, so they are much
//! slower than large ones while a kernel runs.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::engine::drain;
use super::locate::Piece;
use crate::device::MemoryKind;
use crate::sync::Mutex;
use crate::sys::vmm::Pinned;
use crate::sys::{Context, RelaxedCapture, Stream};
use crate::{Device, Result};

/// How many threads can copy at once before one waits for another's copy.
const LANES: usize = 4;
const BOUNCE_BYTES: usize = 1 << 20;

struct Lane {
    stream: Stream,
    /// For plain host memory, which the driver would stage by itself, and might allocate for.
    bounce: Pinned,
}

pub(super) struct Second {
    context: Context,
    /// No other lock is taken under one of these.
    lanes: Vec<Mutex<Lane>>,
    next: AtomicUsize,
}

impl Second {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let context = Context::for_copies(device.runtime().cuda(), device.ordinal())?;
        let lane = |_| {
            Ok(Mutex::new(Lane {
                stream: Stream::new(&context)?,
                bounce: Pinned::new(&context, BOUNCE_BYTES)?,
            }))
        };
        Ok(Self { lanes: (0..LANES).map(lane).collect::<Result<_>>()?, context, next: AtomicUsize::new(0) })
    }

    /// Copies between the CPU's memory and this device's VMM memory.
    pub(super) fn copy(&self, &Piece { to, from, bytes }: &Piece) -> Result<()> {
        let cuda = &**self.context.cuda();
        let _current = self.context.enter()?;
        let _relaxed = RelaxedCapture::new(cuda)?;
        let lane = self.lanes[self.next.fetch_add(1, Relaxed) % LANES].lock();
        let (stream, bounce) = (lane.stream.raw(), lane.bounce.base());
        // SAFETY: the lane is ours, the spans behind the piece keep its ends alive, and the copy is waited for.
        let engine = |to, from, bytes| unsafe {
            cuda.copy_async(to, from, bytes, stream).and_then(|()| drain(cuda, stream))
        };
        // SAFETY: one end is the lane's bounce buffer, and the other the piece's host end.
        let cpu = |to: usize, from: usize, bytes| unsafe {
            (to as *mut u8).copy_from_nonoverlapping(from as _, bytes)
        };
        if to.region.kind != MemoryKind::Host && from.region.kind != MemoryKind::Host {
            return Ok(engine(to.address, from.address, bytes)?);
        }
        for done in (0..bytes).step_by(BOUNCE_BYTES) {
            let step = BOUNCE_BYTES.min(bytes - done);
            if to.on_host() {
                engine(bounce, from.address + done, step)?;
                cpu(to.address + done, bounce, step);
            } else {
                cpu(bounce, from.address + done, step);
                engine(to.address + done, bounce, step)?;
            }
        }
        Ok(())
    }
}
