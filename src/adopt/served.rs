//! The `cuMemAlloc` buffers that pools serve.
//!
//! Each has a *twin*: one byte from the driver's own `cuMemAlloc`, which is allocated, freed and asked about in its
//! place. So the driver itself supplies the errors, the wait in a free, the rules of captures and the identity.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use super::homes::Home;
use crate::memory::GRANULE;
use crate::sync::Thread;
use crate::sys::cuda::CudaResult;
use crate::{AllocOptions, Buffer, Error, Result, StreamRef};

/// What the driver aligns small buffers and the rows of pitched ones to.
pub(super) const ALIGNMENT: usize = 512;

struct Entry {
    buffer: Buffer<u8>,
    twin: usize,
    home: Arc<Home>,
}

/// What is known of a served buffer.
pub(super) struct Found {
    pub(super) range: Range<usize>,
    pub(super) twin: usize,
}

#[derive(Default)]
pub(super) struct Served(RwLock<BTreeMap<usize, Entry>>);

impl Served {
    fn write(&self) -> RwLockWriteGuard<'_, BTreeMap<usize, Entry>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The live buffer that `address` lies in.
    pub(super) fn find(&self, address: usize) -> Option<Found> {
        let all = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let (&start, entry) = all.range(..=address).next_back()?;
        Some(Found { range: start..start + entry.buffer.bytes(), twin: entry.twin })
            .filter(|it| it.range.contains(&address))
    }

    /// Allocates in the current context, which is the home's. The inner error is what the driver would have given.
    pub(super) fn alloc(&self, home: Arc<Home>, bytes: usize) -> Result<CudaResult<usize>> {
        if !home.is_reachable {
            return Err(Error::Unreachable("another device cannot reach this one".into()));
        }
        let is_apart = bytes >= GRANULE && !home.shares_chunks;
        let options = AllocOptions::new().alignment(if bytes >= GRANULE { GRANULE } else { ALIGNMENT });
        // Growth may deregister an idle chunk, which is left to a thread with an open group, as in `free`.
        let buffer = Thread::calling(|| {
            home.served.alloc_with::<u8>(bytes, &options.dedicated(is_apart).exact(is_apart))
        })?;
        let (address, twin) = (buffer.address(), home.context().cuda().alloc(1));
        match twin {
            Ok(twin) => drop(self.write().insert(address, Entry { buffer, twin, home: home.clone() })),
            // SAFETY: nobody was given it.
            Err(_) => unsafe { buffer.free_finished() }?,
        }
        home.note_traffic(bytes);
        Ok(twin.map(|_| address))
    }

    /// Frees the buffer that starts at `address`, after all work in its context or in the order of `stream`. `None` if
    /// there is none. `free_twin` makes the program's call on the twin, and its result is the result.
    pub(super) fn free(
        &self,
        address: usize,
        stream: Option<StreamRef<'_>>,
        free_twin: impl FnOnce(usize) -> i32,
    ) -> Option<i32> {
        let Found { range, .. } = self.find(address)?;
        let entry = self.write().remove(&address)?;
        let status = free_twin(entry.twin);
        if status != 0 {
            self.write().insert(address, entry);
            return Some(status);
        }
        // A thread with an open NCCL group may be waiting for this one, so a deregistration is left to that thread.
        // After a failure the pool sets the memory aside, and to the program it is freed.
        let _ = Thread::calling(|| match stream {
            // A mark takes a stream of any device.
            Some(stream) if entry.buffer.mark_used(stream).is_err() => entry.buffer.free_on(stream),
            // SAFETY: the stream's work is marked, or freeing the twin has waited for all work in the context.
            _ => unsafe { entry.buffer.free_finished() },
        });
        entry.home.note_traffic(range.len());
        Some(0)
    }

    /// Frees the buffers of contexts that have ended, as the driver has freed their twins.
    pub(super) fn forget_lost(&self) {
        let _dropped_after_unlocking: Vec<_> = {
            let mut all = self.write();
            let lost: Vec<_> =
                all.iter().filter(|(_, it)| it.home.context().is_lost()).map(|(&start, _)| start).collect();
            lost.iter().filter_map(|start| all.remove(start)).collect()
        };
    }
}
