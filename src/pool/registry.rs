//! A runtime's pools: finding one by its id, and making room in all of them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use super::Inner;
use super::executor::Executor;
use super::ledger::Readiness;
use super::plan::{Amount, Taker};
use super::report::has_buffers;
use super::tenant::Tenants;
use crate::Result;
use crate::sync::{Mutex, Thread};

#[derive(Default)]
struct Pools {
    /// By id. A pool stays after its user's last handle for as long as it has chunks: for raw buffers if it was given
    /// up, for graphs that use them, or because its work could not be waited for.
    all: BTreeMap<u64, (Arc<Executor>, Weak<Inner>)>,
    /// Those of them that were given up or dropped.
    ended: Vec<u64>,
    returned: BTreeMap<Option<usize>, Arc<AtomicUsize>>,
}

#[derive(Default)]
pub(crate) struct Registry {
    /// No other lock is taken under it, and no pool is dropped.
    pools: Mutex<Pools>,
    /// Held while chunks go back for an outsider, so that a second one does not try again before they have gone.
    relieving: Mutex<()>,
    pub(crate) tenants: Arc<Tenants>,
}

impl Registry {
    /// The count of bytes that have gone back to a device, or with `None` to the host.
    pub(super) fn returned_to(&self, site: Option<usize>) -> Arc<AtomicUsize> {
        self.pools.lock().returned.entry(site).or_default().clone()
    }

    pub(super) fn add(&self, pool: &Arc<Inner>) {
        self.pools.lock().all.insert(pool.executor.id, (pool.executor.clone(), Arc::downgrade(pool)));
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<Executor>> {
        self.pools.lock().all.get(&id).map(|(executor, _)| executor.clone())
    }

    /// The user's handle, if there still is one.
    pub(super) fn handle(&self, id: u64) -> Option<Arc<Inner>> {
        self.pools.lock().all.get(&id)?.1.upgrade()
    }

    fn all(&self) -> Vec<Arc<Executor>> {
        self.pools.lock().all.values().map(|(executor, _)| executor.clone()).collect()
    }

    /// Makes `new` the user's handle, unless there is one again or the pool has gone.
    pub(super) fn revive(&self, new: Arc<Inner>) -> Option<Arc<Inner>> {
        let mut pools = self.pools.lock();
        let (_, handle) = pools.all.get_mut(&new.executor.id)?;
        handle.upgrade().or_else(|| {
            *handle = Arc::downgrade(&new);
            Some(new.clone())
        })
    }

    fn has_handle(&self, pool: &Executor) -> bool {
        self.pools.lock().all.get(&pool.id).is_some_and(|(_, handle)| handle.strong_count() > 0)
    }

    /// The pools that have a user's handle or a buffer, oldest first.
    pub(crate) fn open(&self) -> Vec<Arc<Executor>> {
        self.all().into_iter().filter(|pool| self.has_handle(pool) || has_buffers(pool)).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pools.lock().all.is_empty()
    }

    /// Forgets a pool that was given up, as soon as it has neither a handle nor chunks.
    pub(super) fn end(&self, pool: &Executor) {
        // In this order, because only a handle can add a chunk.
        let is_over = !self.has_handle(pool) && pool.lock().chunks.iter().len() == 0;
        if is_over {
            pool.cache.remove_pool(pool.id);
        }
        let mut pools = self.pools.lock();
        pools.ended.retain(|&id| id != pool.id);
        match is_over {
            // The caller still holds the pool.
            true => drop(pools.all.remove(&pool.id)),
            false if pools.all.contains_key(&pool.id) => pools.ended.push(pool.id),
            false => {}
        }
    }

    /// Gives back what the pools that have ended can let go of by now. A graph's destructor may make no CUDA call, and
    /// a reset tells nobody, so later calls see to this.
    pub(crate) fn tidy(&self, may_block: bool) {
        let ended: Vec<_> = {
            let pools = self.pools.lock();
            pools.ended.iter().map(|id| pools.all[id].0.clone()).collect()
        };
        for pool in ended {
            let taker = if may_block { Taker::Plain } else { Taker::Capture(None) };
            let _cannot_fail_without_waiting = pool.shrink(Amount::AllBut(0), taker, Readiness::Now);
            self.end(&pool);
        }
    }

    /// A context has ended. Its pools can never allocate again, so they keep no idle chunks.
    pub(crate) fn release_lost(&self) {
        for pool in self.all().iter().filter(|pool| pool.context().is_lost()) {
            pool.lock().give_up();
            let _cannot_fail_without_waiting = pool.shrink(Amount::AllBut(0), Taker::Plain, Readiness::Now);
        }
        self.tidy(false);
    }

    /// As [`relieve`](Self::relieve), inside an allocation that is not dunnage's. Any thread may be capturing, so it
    /// waits for events at the most, and never for a context. Says whether the site has pools.
    pub(crate) fn relieve_for_outsider(&self, site: Option<usize>, may_wait: bool) -> bool {
        let (mut pools, taker) = (self.all(), Taker::Capture(None));
        pools.retain(|pool| pool.site() == site);
        for pool in &pools {
            let mut waits = Vec::new();
            if may_wait && !pool.source.release_blocks() {
                let ledger = pool.lock();
                let chunks = Amount::ForNeighbour.choose(&ledger, Taker::Plain, Readiness::AfterWaiting);
                waits.extend(chunks.iter().flatten().flat_map(|piece| ledger.waits_of(piece)));
            }
            let outcome = pool.wait_out(&waits, taker).and_then(|()| {
                let _turn = Thread::current().may_wait().then(|| self.relieving.lock());
                pool.shrink(Amount::ForNeighbour, taker, Readiness::Now)
            });
            if let Err(error) = outcome {
                tracing::warn!(pool = pool.id, %error, "could not wait for a pool's idle chunks");
            }
        }
        !pools.is_empty()
    }

    /// Has the other pools of the asker's device, or of the host, give back their idle chunks.
    pub(super) fn relieve(&self, asker: &Executor, taker: Taker<'_>, by: Readiness) -> Result<()> {
        for pool in self.all().iter().filter(|pool| pool.site() == asker.site() && pool.id != asker.id) {
            let taker = match taker {
                Taker::Stream(running) if pool.context().raw() != asker.context().raw() => {
                    Taker::Stream(running.abroad())
                }
                other => other,
            };
            // Another pool's fault is not this call's.
            if let Err(error) = pool.shrink(Amount::ForNeighbour, taker, by) {
                tracing::warn!(pool = pool.id, %error, "could not wait for a pool's idle chunks");
            }
            pool.await_pending(pool.lock(), true)?;
        }
        Ok(())
    }
}
