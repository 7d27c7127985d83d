//! Finding a registration, and making one on a miss.
//!
//! With `piece_bytes`, pieces lie end to end from the start of the region, and a range across two gets one more piece,
//! which overlaps both. A lease's range is that of its piece, and budgets count pieces.

use std::ops::Range;
use std::sync::Arc;

use super::books::Outcome;
use super::lingering::Lingering;
use super::ranges::Key;
use super::record::{Entry, Sighting};
use super::slots::Leased;
use super::teardown::{Cause, Registration, Teardown};
use super::{Cache, Deferred, Handles, Lease, Region, RegistrarCore, State, Sweep, byte_range};
use crate::sync::{self, Ordering, Thread};
use crate::sys::not_forked;
use crate::{Error, Result};

/// How far a reader without the lock follows a list that may be changing under it.
const LONGEST_WALK: usize = 1024;

/// Which registrars a lookup or a miss may call, to clear away dead memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    AnyRegistrar,
    /// It neither sweeps, waits for an event, nor evicts a dead region that any other registrar has registered:
    /// NCCL frees device memory while deregistering, which may wait for a kernel.
    ThisRegistrar,
}

/// Gets the entry under the cache's lock. Only a user's acquire takes a lease there: one that growth or an attach
/// held for a moment would make another thread's close or detach fail.
type Take<T> = fn(&'static Entry) -> T;

/// What a miss does next.
enum Step<T> {
    /// `None` if the region has left the cache.
    Done(Option<T>),
    Register(Key),
}

/// One call's use of one registrar.
#[derive(Clone, Copy)]
pub(crate) struct Registering<'a> {
    cache: &'a Arc<Cache>,
    registrar: &'a Arc<RegistrarCore>,
    reach: Reach,
}

impl<'a> Registering<'a> {
    #[inline]
    pub(crate) fn new(cache: &'a Arc<Cache>, registrar: &'a Arc<RegistrarCore>) -> Self {
        Self { cache, registrar, reach: Reach::AnyRegistrar }
    }

    #[inline]
    pub(crate) fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    #[inline(always)]
    pub(crate) fn acquire(self, address: usize, bytes: usize) -> Result<Lease> {
        self.hit(address, bytes).map_or_else(|| self.miss(address, bytes, Lease::hold), Ok)
    }

    /// Never registers.
    #[inline(always)]
    pub(crate) fn lookup(self, address: usize, bytes: usize) -> Result<Option<Lease>> {
        self.hit(address, bytes).map_or_else(|| self.lookup_locked(address, bytes), |lease| Ok(Some(lease)))
    }

    /// `None` is no proof of anything, and stands for every error too.
    #[inline(always)]
    fn hit(self, address: usize, bytes: usize) -> Option<Lease> {
        let Self { cache, registrar, .. } = self;
        let wanted = address..address.checked_add(bytes).filter(|_| bytes > 0 && not_forked().is_ok())?;
        let entry = cache.index.entry(address, LONGEST_WALK, |entry| entry.serves(registrar.id, &wanted))?;
        let lease = Lease::hold(entry);
        let vouching = cache.trust.now();
        if !entry.serves(registrar.id, &wanted)
            || !cache.is_unchanged(vouching.check(entry.check()), address).ok()?
        {
            return None;
        }
        registrar.note_hit(&lease);
        Some(lease)
    }

    fn sweep(self) -> Sweep<'a> {
        Sweep::within_reach(self.cache, self.reach, self.registrar.id)
    }

    #[inline(never)]
    fn lookup_locked(self, address: usize, bytes: usize) -> Result<Option<Lease>> {
        let wanted = byte_range(address, bytes)?;
        let region = self.sweep().live_region(address)?;
        let state = self.cache.state.lock();
        state.books.check_open(self.registrar)?;
        let mut entries = region.iter().flat_map(|region| state.regions.entries(region));
        let entry = entries.find(|entry| entry.serves(self.registrar.id, &wanted));
        Ok(entry.map(Lease::hold).inspect(|lease| self.registrar.note_hit(lease)))
    }

    #[inline(never)]
    pub(super) fn miss<T>(self, address: usize, bytes: usize, take: Take<T>) -> Result<T> {
        let Self { cache, registrar, reach } = self;
        let wanted = byte_range(address, bytes)?;
        not_forked()?;
        cache.state.lock().books.check_open(registrar)?;
        loop {
            let Some(region) = self.region_for(&wanted)? else { continue };
            match self.register(&region, &wanted, take) {
                Ok(Some(taken)) => return Ok(taken),
                Ok(None) => {}
                Err(Error::BudgetExceeded { .. } | Error::RegistrationFailed { .. })
                    if reach == Reach::AnyRegistrar && Deferred::undo_of(cache, registrar) => {}
                Err(error) => {
                    Teardown::run(cache, Cause::Dropped, |teardown, state| teardown.prune(state, &region));
                    return Err(error);
                }
            }
        }
    }

    /// The region that holds `wanted`, tracked, if the registrar takes it. `None` if another thread changed what is
    /// tracked there meanwhile.
    fn region_for(self, wanted: &Range<usize>) -> Result<Option<Arc<Region>>> {
        let (cache, address) = (self.cache, wanted.start);
        let known = self.sweep().live_region(address)?;
        let seen = match &known {
            Some(region) => region.seen,
            None => {
                let (info, check) = cache.devices.inspect(address)?.ok_or(Error::HostPointer { address })?;
                Sighting { info, check, pool: 0 }
            }
        };
        let seam = seen.info.range().end;
        if wanted.end > seam {
            cache.pieces(wanted)?;
            return Err(Error::SpansRegions { address, bytes: wanted.len(), seam });
        }
        self.registrar.admit(&seen.info)?;
        if known.is_some() {
            return Ok(known);
        }
        self.sweep().before_new_region()?;
        let region = Region::new(seen, None, &cache.watchers);
        match self.sweep().track(&region)? {
            None => Ok(Some(region)),
            // The address is in a live allocation of which we track another part: the padding of a cuMemAlloc chunk.
            Some(other)
                if !other.range().contains(&address) && cache.is_unchanged(seen.check, address)? =>
            {
                Err(Error::UnknownPointer { address })
            }
            Some(_) => Ok(None),
        }
    }

    /// Makes sure that `wanted` is registered. `None` if the region left the cache meanwhile.
    pub(super) fn register<T>(
        self,
        region: &Arc<Region>,
        wanted: &Range<usize>,
        take: Take<T>,
    ) -> Result<Option<T>> {
        let Self { cache, registrar, .. } = self;
        // The gate comes first: whoever waits for our call may be holding it.
        let _turn = registrar.turn()?;
        Lingering::before_registering(cache, registrar, region)?;
        let range = registrar.ops.extent(&region.seen.info, wanted)?;
        let undone = || cache.state.lock().books.stats(registrar.id, None).deregistrations;
        let mut room = 0usize;
        loop {
            let call = match self.next_step(region, wanted, &range, take)? {
                Step::Done(taken) => return Ok(taken),
                Step::Register(call) => call,
            };
            let undone_before = undone();
            let error = match cache.outside(|| registrar.ops.register(&region.seen.info, &range)) {
                Ok(handles) => return Ok(self.commit(region, call, handles, take)),
                Err(error) => error,
            };
            tracing::debug!(registrar = registrar.name, base = range.start, %error, "registration failed");
            cache.state.lock().books.end_call(registrar, call, Outcome::Failed);
            cache.returned.notify_all();
            // Twice as much each time, so that a hopeless registration is tried only a few times.
            // The end comes even if callbacks or other threads keep making more to evict.
            let is_last = room == usize::MAX;
            room = registrar.ops.cost(&range).max(room.saturating_mul(2));
            let has_made_room = || {
                self.sweep().after_failure() > 0
                    || self.evict(room) > 0
                    || self.sweep().all().unwrap_or(0) > 0
                    || {
                        // Another thread's call may give room back, or leave an entry that can be evicted.
                        drop(cache.settle(|books| books.is_called(registrar.id)));
                        undone() > undone_before || self.evict(room) > 0
                    }
            };
            if is_last || matches!(error, Error::Busy(_)) || !has_made_room() {
                return Err(error);
            }
        }
    }

    /// Finds the entry, or makes room in the budget and lists the call that will register `range`.
    fn next_step<T>(
        self,
        region: &Arc<Region>,
        wanted: &Range<usize>,
        range: &Range<usize>,
        take: Take<T>,
    ) -> Result<Step<T>> {
        let Self { cache, registrar, .. } = self;
        let (cost, is_in_callback) = (registrar.ops.cost(range), Thread::current().calls > 0);
        let mut state = cache.state.lock();
        loop {
            state.books.check_open(registrar)?;
            let Some(record) = state.regions.record_of(region) else { return Ok(Step::Done(None)) };
            if let Some(entry) = record.entries().find(|entry| entry.serves(registrar.id, wanted)) {
                registrar.note_hit(&Lease::hold(entry));
                return Ok(Step::Done(Some(take(entry))));
            }
            if state.books.is_registering(range, Some(registrar.id)) {
                if is_in_callback {
                    return Err(registrar.busy());
                }
            } else if let excess @ 1.. = state.books.excess(registrar, cost)? {
                let victims = self.close_idle(&mut state, excess, excess);
                if !victims.is_empty() {
                    let mut teardown = Teardown::new(cache, Cause::Evicted);
                    teardown.take_entries(&mut state, &victims);
                    drop(state);
                    teardown.finish();
                    state = cache.state.lock();
                    continue;
                }
                // Another thread's call may yet give room back.
                if is_in_callback || !state.books.is_called(registrar.id) {
                    return Err(registrar.over_budget(cost));
                }
            } else {
                return Ok(Step::Register(state.books.begin_call(registrar, range, true)));
            }
            state = sync::wait(&cache.returned, state);
        }
    }

    /// Publishes a new registration, or undoes it if its region or registrar went while it was being made.
    fn commit<T>(self, region: &Arc<Region>, call: Key, handles: Handles, take: Take<T>) -> Option<T> {
        let (Self { cache, registrar, .. }, range) = (self, call.range());
        tracing::debug!(registrar = registrar.name, base = range.start, bytes = range.len(), "registered");
        Teardown::run(cache, Cause::Dropped, |teardown, state| {
            state.books.end_call(registrar, call, Outcome::Registered);
            state.pools.count_call(region.seen.pool, Outcome::Registered);
            cache.returned.notify_all();
            let (Some(record), Ok(())) = (state.regions.record_of(region), state.books.check_open(registrar))
            else {
                teardown.depart(
                    state,
                    Registration::new(cache, registrar.clone(), region.clone(), range, handles),
                );
                return None;
            };
            let entry = Entry::open(registrar, &range, handles, region.seen.hit_check());
            entry.used.store(registrar.tick(), Ordering::Relaxed);
            state.books.insert(entry);
            record.link(entry);
            cache.index.insert(record);
            Some(take(entry))
        })
    }

    /// Evicts idle registrations of at least `bytes`, or all there are, and counts them.
    pub(crate) fn evict(self, bytes: usize) -> usize {
        Teardown::run(self.cache, Cause::Evicted, |teardown, state| {
            let victims = self.close_idle(state, bytes, 0);
            teardown.take_entries(state, &victims);
            victims.len()
        })
    }

    /// Closes the least recently used entries that are neither leased nor attached, until they come to `bytes`. If
    /// they come to less than `least`, it closes none.
    fn close_idle(self, state: &mut State, bytes: usize, least: usize) -> Vec<&'static Entry> {
        let (State { regions, books, pools, .. }, registrar) = (state, self.registrar);
        while registrar.gate().is_none() && books.check_open(registrar).is_ok() {
            let leased = Leased::now();
            let victims = books.oldest(registrar, bytes, |entry| {
                let pool = regions.at(entry.range().start).map_or(0, |region| region.seen.pool);
                leased.contains(entry) || pools.is_attached(pool, registrar.id)
            });
            if victims.iter().map(|entry| registrar.ops.cost(&entry.range())).sum::<usize>() < least {
                break;
            }
            if Teardown::close_all_or_none(&victims) {
                return victims;
            }
        }
        Vec::new()
    }
}
