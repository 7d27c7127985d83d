//! An all-gather over an NCCL communicator, which needs no memory after it is made.

use super::wire::{AllGather, FRAME_BYTES};
use crate::Result;
use crate::registrar::CommRef;
use crate::sys::Stream;

/// Pinned host memory, which NCCL's kernels and the CPU both reach: this rank's frame, and then all of them.
struct Scratch {
    comm: CommRef,
    stream: Stream,
    base: usize,
}

impl Scratch {
    /// `mine` is one frame, and `all` has room for one of each rank.
    fn gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (from, to) = (self.base, self.base + FRAME_BYTES);
        let entered = self.comm.enter()?;
        // SAFETY: the scratch has those sizes, its context was just found live, and no earlier gather is running.
        unsafe {
            (from as *mut u8).copy_from_nonoverlapping(mine.as_ptr(), FRAME_BYTES);
            entered.all_gather(from, to, FRAME_BYTES, &self.stream)?;
        }
        drop(entered);
        self.stream.synchronize()?;
        // SAFETY: as above, and this gather has finished.
        unsafe { all.as_mut_ptr().copy_from_nonoverlapping(to as *const u8, all.len()) };
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let context = self.comm.context();
        if let Ok(_current) = context.enter() {
            // SAFETY: we own the memory, its context is live, and freeing it waits for kernels.
            let _ = unsafe { context.cuda().free_host(self.base) };
        }
    }
}

pub(super) fn all_gather(comm: CommRef, ranks: usize) -> Result<AllGather> {
    let context = comm.context().clone();
    let (_current, stream) = (context.enter()?, Stream::new(&context)?);
    let mut scratch = Scratch { base: context.cuda().alloc_host((1 + ranks) * FRAME_BYTES)?, comm, stream };
    Ok(Box::new(move |mine, all| scratch.gather(mine, all).map_err(|error| error.to_string())))
}
