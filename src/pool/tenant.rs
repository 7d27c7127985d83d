//! Buffers that another allocator cuts up. Its addresses are freed and marked through the pool's own calls.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use crate::Result;
use crate::sys::StreamRef;

/// What a free comes after.
#[derive(Clone, Copy)]
pub(crate) enum After<'a> {
    /// A wait for the context, which the free makes.
    Waiting,
    Stream(StreamRef<'a>),
    /// The caller knows that the work has finished.
    Nothing,
    /// Any work in the context, for which the free may not wait.
    UnknownWork,
}

pub(crate) trait Tenant: Send + Sync {
    /// If it fails, the buffer is still live.
    fn free(&self, address: usize, after: After<'_>) -> Result<()>;

    /// Keeps the buffer from being reused before `stream`, and any graph that it is capturing, has finished with it.
    fn mark(&self, address: usize, stream: StreamRef<'_>) -> Result<()>;

    /// **Blocking** if it has ended. Gives its buffers back, if it has ended and can do so by now, and says whether it did.
    fn tidy(&self) -> bool;
}

type Table = BTreeMap<usize, (usize, Arc<dyn Tenant>)>;

/// Those of one runtime.
#[derive(Default)]
pub(crate) struct Tenants {
    /// Spares programs that have none the lock.
    is_in_use: AtomicBool,
    /// Each buffer's end and tenant, by its start. No other lock is taken under it, and no tenant is dropped.
    table: RwLock<Table>,
}

impl Tenants {
    pub(super) fn add(&self, range: Range<usize>, tenant: Arc<dyn Tenant>) {
        self.is_in_use.store(true, Relaxed);
        self.table.write().unwrap_or_else(PoisonError::into_inner).insert(range.start, (range.end, tenant));
    }

    pub(super) fn remove(&self, start: usize) {
        let _dropped_after_unlocking =
            self.table.write().unwrap_or_else(PoisonError::into_inner).remove(&start);
    }

    #[inline]
    pub(super) fn at(&self, address: usize) -> Option<Arc<dyn Tenant>> {
        self.is_in_use.load(Relaxed).then_some(())?;
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        let (_, (end, tenant)) = table.range(..=address).next_back()?;
        (address < *end).then(|| tenant.clone())
    }

    /// **Blocking** if one has ended. A tenant that ends under a graph or in a collector cannot give its buffers back then,
    /// so each blocking call that they could stand in the way of does this. Says whether any came back.
    pub(crate) fn tidy(&self) -> bool {
        if !self.is_in_use.load(Relaxed) {
            return false;
        }
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner).clone();
        let mut seen = BTreeSet::new();
        let each_once = table.values().filter(|(_, tenant)| seen.insert(Arc::as_ptr(tenant).addr()));
        each_once.filter(|(_, tenant)| tenant.tidy()).count() > 0
    }
}
