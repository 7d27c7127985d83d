//! Collective registrars: the user's callbacks, which all ranks run together and in one order.
//!
//! If the group's pool gives other handle types than a registrar asks for, chunks come from a second pool with the same
//! options, which has a limit of its own and nothing attached.
#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::cache::{Handles, RegistrarOps};
use crate::group::wire::Channel;
use crate::memory::GRANULE;
use crate::registrar::guarded;
use crate::sys::Context;
use crate::{Error, HandlePolicy, PointerInfo, Register, Result};

/// NVSHMEM's largest is 2 GiB.
const MOST_GRANULARITY: usize = 1 << 36;

pub(super) struct Collective {
    pub(super) name: Arc<str>,
    pub(super) granularity: usize,
    pub(super) handles: HandlePolicy,
    callbacks: Box<dyn RegistrarOps>,
}

impl Collective {
    pub(super) fn new(
        name: &str,
        user: impl Register,
        granularity: usize,
        handles: HandlePolicy,
    ) -> Result<Self> {
        if granularity > MOST_GRANULARITY || granularity.count_ones() > 1 {
            return Err(Error::invalid(format!(
                "a granularity of {granularity} bytes is not usable. Pass a power of two up to 64 GiB, or zero."
            )));
        }
        let granularity = granularity.max(GRANULE);
        Ok(Self { name: name.into(), granularity, handles, callbacks: guarded(name, user) })
    }

    /// **Collective.** Registers a chunk on all ranks, or on none.
    pub(super) fn register(
        &self,
        (channel, ranks): (&mut Channel, usize),
        context: &Context,
        chunk: &PointerInfo,
    ) -> Result<usize> {
        let ready = context.enter().and_then(|current| match self.callbacks.refusal(chunk) {
            Some(reason) => Err(Error::Ineligible { registrar: self.name.to_string(), reason }),
            None => Ok(current),
        });
        let _current = channel.after(ready, |_| ())?;
        let outcome = self.callbacks.register(chunk, &chunk.range()).map(|made| made.handle);
        let handle = outcome.as_ref().map_or(0, |&handle| handle);
        match channel.round(outcome.map(drop)) {
            // Undoing is collective too, so the ranks that failed take part.
            Err(error @ Error::RankFailed { others, .. }) if others + 1 < ranks => {
                self.deregister(context, chunk, handle);
                Err(error)
            }
            agreed => agreed.map(|_| handle),
        }
    }

    /// All ranks call this together.
    pub(super) fn deregister(&self, context: &Context, chunk: &PointerInfo, handle: usize) {
        let _current = context.enter();
        self.callbacks.deregister(&chunk.range(), Handles { handle, mapping: 0 });
    }
}
