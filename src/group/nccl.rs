//! An all-gather over an NCCL communicator, which needs no memory after it is made.

use super::wire::{AllGather, FRAME_BYTES};
use crate::Result;
use crate::registrar::CommRef;
use crate::sys::Stream;
use crate::sys::vmm::Pinned;

/// Pinned host memory, which NCCL's kernels and the CPU both reach: this rank's frame, and then all of them.
struct Scratch {
    comm: CommRef,
    stream: Stream,
    memory: Pinned,
}

impl Scratch {
    /// `mine` is one frame, and `all` has room for one of each rank.
    fn gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (from, to) = (self.memory.base(), self.memory.base() + FRAME_BYTES);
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

pub(super) fn all_gather(comm: CommRef, ranks: usize) -> Result<AllGather> {
    let stream = Stream::new(comm.context())?;
    let memory = Pinned::new(comm.context(), (1 + ranks) * FRAME_BYTES)?;
    let mut scratch = Scratch { comm, stream, memory };
    Ok(Box::new(move |mine, all| scratch.gather(mine, all).map_err(|error| error.to_string())))
}
