//! Skipping the buffer id on hits, where hooks see the frees.

use std::sync::Arc;

use super::Cache;
use super::record::Sighting;
use crate::Result;
use crate::device::{MemoryKind, Origin};
use crate::sync::{AtomicUsize, Ordering};

/// Set in an entry's check if every way of freeing its memory passes a hook. Buffer ids are counters.
const HOOKED: u64 = 1 << 63;

/// How many reasons there are to check hits. Until the user trusts hooks, that is one of them.
#[repr(align(64))]
pub(super) struct Doubts(AtomicUsize);

impl Default for Doubts {
    fn default() -> Self {
        Self(AtomicUsize::new(1))
    }
}

/// Keeps hits checked while memory may be gone that the cache has not evicted yet.
pub(crate) struct Doubt(Arc<Cache>);

impl Doubt {
    /// Keeps hits checked until the next sweep.
    pub(crate) fn keep(self) {
        self.0.doubts.0.fetch_add(1, Ordering::SeqCst);
        self.0.state.lock().doubts += 1;
    }
}

impl Drop for Doubt {
    fn drop(&mut self) {
        self.0.settle_doubts(1);
    }
}

impl Sighting {
    /// Some memory goes without a call that names it: a graph's, which may be from an async pool, and a module's
    /// variables, which may be managed. The driver shows both as device memory that legacy IPC does not take.
    fn is_hooked(&self) -> bool {
        self.info.origin == Origin::Foreign
            && match self.info.kind {
                MemoryKind::Vmm | MemoryKind::HostVmm | MemoryKind::PinnedHost => true,
                MemoryKind::Device => self.info.handles.legacy_ipc,
                MemoryKind::AsyncPool | MemoryKind::Managed | MemoryKind::Host => false,
            }
    }

    /// The check as hits take it.
    #[inline]
    pub(super) fn hit_check(&self) -> u64 {
        if self.check != 0 && self.is_hooked() { self.check | HOOKED } else { self.check }
    }
}

impl Cache {
    /// Read it before the entry that it is to vouch for: a hook evicts first and settles its doubt afterwards.
    #[inline]
    pub(super) fn is_trusting(&self) -> bool {
        self.doubts.0.load(Ordering::Acquire) == 0
    }

    /// As `is_unchanged`, for a [`Sighting::hit_check`].
    #[inline]
    pub(super) fn passes(&self, check: u64, is_trusting: bool, address: usize) -> Result<bool> {
        Ok(check == 0
            || (is_trusting && check & HOOKED != 0)
            || self.is_unchanged(check & !HOOKED, address)?)
    }

    pub(crate) fn doubt(self: &Arc<Self>) -> Doubt {
        self.doubts.0.fetch_add(1, Ordering::SeqCst);
        Doubt(self.clone())
    }

    pub(super) fn settle_doubts(&self, count: usize) {
        self.doubts.0.fetch_sub(count, Ordering::SeqCst);
    }

    /// Whether the user trusts hooks.
    pub(crate) fn trusts_hooks(&self) -> bool {
        self.state.lock().trusts_hooks
    }

    /// Trust takes effect after the next sweep, which finds what died before there were hooks.
    pub(crate) fn set_trust(&self, trust: bool) {
        let mut state = self.state.lock();
        match (std::mem::replace(&mut state.trusts_hooks, trust), trust) {
            (false, true) => state.doubts += 1,
            (true, false) => drop(self.doubts.0.fetch_add(1, Ordering::SeqCst)),
            _ => {}
        }
    }
}
