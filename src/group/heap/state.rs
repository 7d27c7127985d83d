//! What a heap's handles and its buffers share, and what freeing one means.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::ArcSwap;

use super::chunks::Chunks;
use super::directory::Directory;
use super::frees::{Backlog, Buffers, Uses};
use super::space::Space;
use crate::pool::{After, Tenant};
use crate::sys::{Capture, StreamRef};
use crate::{Group, Result};

/// What only collective calls change.
pub(super) struct Agreed {
    pub(super) space: Space,
    pub(super) chunks: Chunks,
    pub(super) backlog: Backlog,
}

/// The pool holds it for each chunk, so it lives until it has released them all.
pub(super) struct State {
    pub(super) group: Group,
    /// The same on all ranks.
    pub(super) number: u32,
    pub(super) directory: ArcSwap<Directory>,
    pub(super) buffers: Buffers,
    /// Taken after the group's channel. `None` once the heap has ended.
    agreed: Mutex<Option<Agreed>>,
    has_handle: AtomicBool,
}

impl State {
    pub(super) fn new(group: &Group, number: u32, chunks: Chunks) -> Self {
        let agreed = Agreed { space: Space::new(group.size()), chunks, backlog: Backlog::default() };
        let (directory, buffers) = Default::default();
        Self {
            group: group.clone(),
            number,
            directory,
            buffers,
            agreed: Some(agreed).into(),
            has_handle: true.into(),
        }
    }

    pub(super) fn agreed(&self) -> MutexGuard<'_, Option<Agreed>> {
        self.agreed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One of its collective registrars.
    pub(super) fn registrar(&self) -> Option<Arc<str>> {
        self.agreed().as_ref()?.chunks.first_registrar()
    }

    /// **Blocking.** The user's last handle has gone.
    pub(super) fn give_up(&self) {
        if let Some(registrar) = self.registrar() {
            tracing::warn!(%registrar, "keeping a heap's memory, as its collective registrar was never removed");
            return;
        }
        self.has_handle.store(false, SeqCst);
        self.tidy();
    }
}

impl Tenant for State {
    fn free(&self, address: usize, after: After<'_>) -> Result<()> {
        let (pool, buffers) = (self.group.pool(), &self.buffers);
        let context = pool.device().context();
        buffers.check(address)?;
        match after {
            After::Waiting => {
                pool.synchronize().and_then(|()| buffers.end(address, Uses::default(), Some(context)))
            }
            After::Nothing => buffers.end(address, Uses::default(), None),
            After::Stream(stream) if stream.capture(context)? == Capture::None => {
                buffers.end(address, buffers.queued_on(stream, context)?, None)
            }
            // These two may not block, so they never end the heap.
            After::Stream(stream) => return buffers.end(address, Uses::marked(stream, context)?, None),
            After::UnknownWork => return buffers.end(address, Uses::anywhere_in(context.clone()), None),
        }?;
        self.tidy();
        Ok(())
    }

    fn mark(&self, address: usize, stream: StreamRef<'_>) -> Result<()> {
        self.buffers.mark(address, Uses::marked(stream, self.group.pool().device().context())?)
    }

    fn tidy(&self) -> bool {
        if self.has_handle.load(SeqCst) || self.buffers.counts().0 > 0 {
            return false;
        }
        let is_unused = |agreed: &mut Agreed| {
            // After an error, releasing a chunk waits again, and keeps it if that fails too.
            agreed.backlog.wait_out(&self.buffers, self.group.pool()).unwrap_or(true)
        };
        let ended = self.agreed().take_if(is_unused);
        ended.map(|agreed| agreed.chunks.release_all()).is_some()
    }
}
