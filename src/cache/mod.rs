//! The registration cache: which regions exist, what each is registered with, and who holds those registrations.
//!
//! A hit reads the index and writes only to its thread's own memory. Everything else decides under one lock what
//! is to be done, and does it after unlocking: no driver or registrar is ever called under the lock.
//!
//! shuttle cannot find a memory ordering that is too weak. The orderings were checked by reading, and rest on these
//! pairs:
//!
//! | between | writer | reader |
//! |---|---|---|
//! | A hit and an eviction | Closes the entry, then scans the lease slots, both `SeqCst`. | Fills a slot, then reads the entry's tag, both `SeqCst`. |
//! | A last release and an invalidation | Dooms the entry and scans the slots. If it is held, calls `membarrier` and scans again. | Clears its slot with `Release`, then reads the tag. Between them is a compiler fence, or a `SeqCst` one without `membarrier`. |
//! | An entry's fields and a hit | Writes them, then stores the tag. | Relies on them only after seeing a live tag under its hold. |
//! | A record and a classification | Changes the version before and after, with a release fence. | Reads the version before and after, with an acquire fence. |
//! | The index and any lookup | Publishes a finished node or record with `Release`. | Follows it with `Acquire`. Nodes are reused but never freed. |

mod acquire;
mod attach;
mod books;
mod close;
mod deferred;
mod fences;
mod gate;
mod immortal;
mod index;
mod lease;
mod lingering;
mod lru;
mod ranges;
mod record;
mod regions;
mod registrar;
mod report;
mod slots;
mod sweep;
mod teardown;
mod trust;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use acquire::{Reach, Registering};
pub(crate) use close::Closing;
pub(crate) use deferred::Deferred;
pub(crate) use gate::{Gate, Turn};
pub use lease::Lease;
pub(crate) use ranges::byte_range;
pub(crate) use record::Sighting;
pub(crate) use regions::Region;
pub(crate) use registrar::{Budget, Discipline, Handles, RegistrarCore, RegistrarOps};
pub use report::{RegistrarStats, RegistrationInfo};
pub(crate) use sweep::{Evicted, Sweep};

pub(crate) use crate::memory::Watchers;

use crate::device::{Devices, MemoryKind, PointerInfo};
use crate::memory::Memory;
use crate::sync::{self, Condvar, Mutex, MutexGuard, Thread};
use crate::sys::{RelaxedCapture, not_forked};
use crate::{Error, Result};
use attach::{Attachment, Pools};
use books::Books;
use index::Index;
use lingering::Lingering;
use regions::Regions;
use teardown::{Cause, Teardown};
pub(crate) use trust::Doubt;
use trust::Trust;

pub(crate) struct Cache {
    index: Index,
    pub(crate) trust: Trust,
    pub(crate) watchers: Arc<Watchers>,
    pub(crate) devices: Devices,
    /// Taken before a gate's own mutex, the list of doomed entries and a shard of leases.
    state: Mutex<State>,
    /// Signalled when a call to a registrar returns.
    returned: Condvar,
}

/// What the cache's lock guards.
#[derive(Default)]
struct State {
    regions: Regions,
    books: Books,
    pools: Pools,
    deferred: Deferred,
    lingering: Lingering,
    pace: sweep::Pace,
}

/// Why a chunk was not released.
pub(crate) enum Kept {
    /// Nothing has changed.
    Leased(Arc<Region>),
    /// Its registrations are undone and it has left the cache, but NCCL still has a record of it. It must get no
    /// buffers. Releasing it again asks NCCL again.
    Lingering(Arc<Region>),
}

impl Cache {
    pub(crate) fn new(devices: Devices) -> Arc<Self> {
        fences::prepare();
        let (trust, watchers, state, returned) = Default::default();
        Arc::new(Self { index: Index::new(), trust, watchers, devices, state, returned })
    }

    /// Calls a registrar, in a way that leaves graph captures valid.
    fn outside<T>(&self, call: impl FnOnce() -> T) -> T {
        let _relaxed = RelaxedCapture::new(&*self.devices.cuda);
        Thread::calling(call)
    }

    /// Waits while other threads' calls to registrars are in the way, if this thread may wait.
    fn settle(&self, is_in_the_way: impl Fn(&Books) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        while Thread::current().may_wait() && is_in_the_way(&state.books) {
            state = sync::wait(&self.returned, state);
        }
        state
    }

    /// Whether the memory at `address` is still what the buffer id `check` was taken from.
    #[inline]
    pub(crate) fn is_unchanged(&self, check: u64, address: usize) -> Result<bool> {
        Ok(check == 0 || self.devices.buffer_id(address)? == Some(check))
    }

    /// What the index has for `address`, unchecked. It may miss while the index is being changed.
    #[inline]
    pub(crate) fn sighting(&self, address: usize) -> Option<Sighting> {
        self.index.candidate(address)?.sighting(address)
    }

    /// False proves that no region overlaps `range`. It takes no lock and writes nothing.
    #[inline]
    pub(crate) fn may_track(&self, range: &Range<usize>) -> bool {
        self.index.may_overlap(range)
    }

    /// Unchecked, lowest first.
    pub(crate) fn regions_in(&self, range: &Range<usize>) -> Vec<Arc<Region>> {
        self.state.lock().regions.overlapping(range)
    }

    /// The tracked region at `address`, unchecked.
    pub(crate) fn region_at(&self, address: usize) -> Option<Arc<Region>> {
        self.state.lock().regions.at(address).cloned()
    }

    /// The tracked region at `address`, if it is still alive. A dead one is evicted.
    pub(crate) fn live_region(self: &Arc<Self>, address: usize) -> Result<Option<Arc<Region>>> {
        Sweep::new(self).live_region(address)
    }

    /// What `address` points to now. It changes nothing, and calls no registrar.
    #[inline]
    pub(crate) fn classify(&self, address: usize) -> Result<PointerInfo> {
        #[inline(never)]
        fn untracked(devices: &Devices, address: usize) -> Result<PointerInfo> {
            Ok(devices.inspect(address)?.map_or(PointerInfo::HOST, |(info, _)| info))
        }
        not_forked()?;
        let vouching = self.trust.now();
        match self.sighting(address) {
            Some(seen) if seen.check == 0 => Ok(seen.info),
            Some(seen) if self.is_unchanged(vouching.check(seen.hit_check()), address)? => Ok(seen.info),
            _ => untracked(&self.devices, address),
        }
    }

    /// Cuts a range at the seams between regions. All of it must be memory that CUDA knows.
    pub(crate) fn pieces(&self, wanted: &Range<usize>) -> Result<Vec<Range<usize>>> {
        let mut pieces = Vec::new();
        let mut start = wanted.start;
        while start < wanted.end {
            let info = self.classify(start)?;
            if info.kind == MemoryKind::Host {
                return Err(match pieces.is_empty() {
                    true => Error::HostPointer { address: start },
                    false => Error::OutOfBounds { address: wanted.start, bytes: wanted.len(), end: start },
                });
            }
            pieces.push(start..info.range().end.min(wanted.end));
            start = info.range().end;
        }
        Ok(pieces)
    }

    /// Evicts the regions whose memory is gone, and counts them. Chunks whose records have left NCCL go too.
    pub(crate) fn sweep(self: &Arc<Self>) -> Result<usize> {
        Sweep::new(self).all()
    }

    /// Evicts the foreign regions that overlap `range`, and counts them. When it returns their registrations are
    /// gone, but for those that a lease holds.
    pub(crate) fn invalidate(self: &Arc<Self>, range: &Range<usize>) -> usize {
        let mut foreign = self.regions_in(range);
        foreign.retain(|region| region.memory.is_none());
        Sweep::new(self).evict(&foreign, None);
        drop(self.settle(|books| books.is_called_in(range)));
        foreign.len()
    }

    /// Forgets the records of a communicator that has ended, as NCCL has freed them.
    pub(crate) fn forget_records(&self, communicator: usize) {
        let _dropped_after_unlocking = self.state.lock().lingering.forget(communicator);
    }

    pub(crate) fn add_pool(&self) -> u64 {
        self.state.lock().pools.add()
    }

    pub(crate) fn remove_pool(&self, pool: u64) {
        let _dropped_after_unlocking = self.state.lock().pools.remove(pool);
    }

    /// Registers all of a pool's chunks, present and future, or none.
    pub(crate) fn attach(self: &Arc<Self>, pool: u64, registrar: &Arc<RegistrarCore>) -> Result<()> {
        Attachment::new(self, pool, registrar).attach()
    }

    /// Deregisters a pool's chunks from one registrar, unless one is leased.
    pub(crate) fn detach(self: &Arc<Self>, pool: u64, registrar: &Arc<RegistrarCore>) -> Result<()> {
        Attachment::new(self, pool, registrar).detach()
    }

    /// Undoes one region's registration with a registrar, unless that is attached or the registration is leased.
    /// GPU work that uses it must have finished.
    pub(crate) fn withdraw(self: &Arc<Self>, region: &Arc<Region>, registrar: &Arc<RegistrarCore>) {
        Attachment::new(self, region.seen.pool, registrar).withdraw(region);
    }

    /// Starts tracking memory that we mapped, for a pool or, with zero, for none. If an NCCL record lingers at its
    /// address, the memory is moved to another: **use the region's base, not `info`'s**.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        info: PointerInfo,
        mut memory: Memory,
        pool: u64,
    ) -> Result<Arc<Region>> {
        let base =
            memory.move_while(info.range(), |range| Lingering::is_over_new_chunk(self, range, pool))?;
        // A device reset frees cuMemAlloc memory behind our back.
        let check = if memory.physical().is_some() { 0 } else { self.devices.cuda.buffer_id(base)? };
        let seen = Sighting { info: PointerInfo { base, ..info }, check, pool };
        let region = Region::new(seen, Some(memory), &self.watchers);
        while let Some(other) = Sweep::new(self).track(&region)? {
            if other.memory.is_some() {
                return Err(Error::invalid(format!(
                    "the driver mapped new memory at {base:#x}, where a pool still has a chunk. Free pool memory \
                     only through its pool."
                )));
            }
            // Another thread met the new memory first, and took it for foreign.
            self.invalidate(&region.range());
        }
        Ok(region)
    }

    /// Registers a new chunk with all that is attached to its pool. On failure, the caller disowns the chunk.
    pub(crate) fn register_attached(self: &Arc<Self>, chunk: &Arc<Region>) -> Result<()> {
        let attached = self.state.lock().pools.attached(chunk.seen.pool).to_vec();
        attached.iter().try_for_each(|registrar| Attachment::new(self, chunk.seen.pool, registrar).add(chunk))
    }

    /// Stops tracking our own region. Its memory goes once its last lease has ended, or, if NCCL then still has a
    /// record of it, in the first sweep after that has gone.
    pub(crate) fn disown(self: &Arc<Self>, region: Arc<Region>) {
        Teardown::run(self, Cause::Dropped, |teardown, state| {
            teardown.take_regions(state, std::slice::from_ref(&region))
        });
    }

    /// Deregisters our own region and gives its memory back, unless a lease or NCCL keeps it.
    pub(crate) fn release(self: &Arc<Self>, region: Arc<Region>) -> Result<(), Kept> {
        let range = region.range();
        Lingering::ask_again(self, &range);
        let is_leased = Teardown::run(self, Cause::Dropped, |teardown, state| {
            let entries: Vec<_> = state.regions.entries(&region).collect();
            let is_leased = state.regions.record_of(&region).is_some()
                && (region.has_doomed()
                    || state.books.is_registering(&range, None)
                    || !Teardown::close_all_or_none(&entries));
            if !is_leased {
                teardown.take_regions(state, std::slice::from_ref(&region));
            }
            is_leased
        });
        if is_leased {
            return Err(Kept::Leased(region));
        }
        let lingers = self.settle(|books| books.is_called_in(&range)).lingering.keeps(&region);
        if lingers { Err(Kept::Lingering(region)) } else { Ok(()) }
    }
}
