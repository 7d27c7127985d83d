//! The one way out of the cache: decided under the lock, carried out after it, and exactly once.
//!
//! Each registration holds its region, so our own memory is unmapped after the last one by construction.
//! Deregistrations for a communicator queue at its lock, and are done before anything new is registered with it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::from_ref;
use std::sync::Arc;

use super::books::Outcome;
use super::lingering::Lingering;
use super::ranges::Key;
use super::record::{Entry, Phase};
use super::slots::Leased;
use super::{Cache, Deferred, Handles, Region, RegistrarCore, State};
use crate::sync::{Mutex, Thread};
use crate::sys::Event;

/// Entries that left the cache under a lease, by address. Taken after a cache's lock.
static DOOMED: Mutex<BTreeMap<usize, Doomed>> = Mutex::new(BTreeMap::new());

/// An entry's registrar, and its registration if that is still to be undone.
type Doomed = (Arc<RegistrarCore>, Option<Registration>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// The memory is gone, or about to be.
    Died,
    /// The memory lives, and its registration has to make room.
    Evicted,
    /// Its pool or registrar has finished with it.
    Dropped,
}

/// A registration that is no longer in the cache.
pub(super) struct Registration {
    cache: Arc<Cache>,
    pub(super) registrar: Arc<RegistrarCore>,
    region: Arc<Region>,
    pub(super) range: Range<usize>,
    handles: Handles,
    /// What must finish before it is undone.
    after: Option<Arc<Event>>,
}

impl Registration {
    pub(super) fn new(
        cache: &Arc<Cache>,
        registrar: Arc<RegistrarCore>,
        region: Arc<Region>,
        range: Range<usize>,
        handles: Handles,
    ) -> Self {
        Self { cache: cache.clone(), registrar, region, range, handles, after: None }
    }

    fn count_doomed(&self, state: &mut State, change: i32) {
        state.books.count_doomed(self.registrar.id, change as isize);
        self.region.count_doomed(change);
    }
}

/// A registration that is about to be undone, and its listed call, which other threads can wait for.
pub(super) struct Departure(Registration, Key);

impl Departure {
    pub(super) fn finish(self) {
        let Self(Registration { cache, registrar, region, range, handles, .. }, call) = self;
        if !registrar.is_abandoned() {
            cache.outside(|| registrar.ops.deregister(&range, handles));
            if handles.handle != 0 {
                Lingering::after_deregistering(&cache, &registrar, &region);
            }
        }
        tracing::debug!(registrar = registrar.name, base = range.start, bytes = range.len(), "deregistered");
        let mut state = cache.state.lock();
        state.pools.count_call(region.seen.pool, Outcome::Deregistered);
        state.books.end_call(&registrar, call, Outcome::Deregistered);
        cache.returned.notify_all();
    }
}

/// What has been taken out under the lock. `finish` must follow, after unlocking.
#[must_use]
pub(super) struct Teardown<'a> {
    cache: &'a Arc<Cache>,
    cause: Cause,
    after: Option<Arc<Event>>,
    departures: Vec<Departure>,
    /// Communicators at whose gates departures were queued.
    gated: Vec<Arc<RegistrarCore>>,
    /// Kept so that none is dropped under the lock.
    regions: Vec<Arc<Region>>,
}

impl<'a> Teardown<'a> {
    pub(super) fn new(cache: &'a Arc<Cache>, cause: Cause) -> Self {
        Self { cache, cause, after: None, departures: Vec::new(), gated: Vec::new(), regions: Vec::new() }
    }

    /// Runs `decide` under the lock, and then undoes what it took out.
    pub(super) fn run<T>(
        cache: &'a Arc<Cache>,
        cause: Cause,
        decide: impl FnOnce(&mut Self, &mut State) -> T,
    ) -> T {
        let mut teardown = Self::new(cache, cause);
        let decided = decide(&mut teardown, &mut cache.state.lock());
        teardown.finish();
        decided
    }

    /// Leaves what it takes out to be undone by a later call, once `event` has finished.
    pub(super) fn defer_until(&mut self, event: Option<Arc<Event>>) {
        self.after = event;
    }

    pub(super) fn drop_later(&mut self, regions: Vec<Arc<Region>>) {
        self.regions.extend(regions);
    }

    /// Closes the entries to new leases, and says so, unless one of them is leased.
    pub(super) fn close_all_or_none(entries: &[&'static Entry]) -> bool {
        entries.iter().for_each(|entry| entry.set_phase(Phase::Closing));
        let leased = Leased::now();
        let is_idle = !entries.iter().any(|entry| leased.contains(entry));
        if !is_idle {
            entries.iter().for_each(|entry| entry.set_phase(Phase::Live));
        }
        is_idle
    }

    /// Takes regions out, with all their registrations. Those that are already out are skipped.
    pub(super) fn take_regions(&mut self, state: &mut State, regions: &[Arc<Region>]) {
        let entries: Vec<_> = regions.iter().flat_map(|region| state.regions.entries(region)).collect();
        self.take_entries(state, &entries);
        regions.iter().for_each(|region| state.regions.remove(&self.cache.index, region));
        self.regions.extend_from_slice(regions);
    }

    /// Takes entries out. A leased one is doomed, unless it was closed by `close_all_or_none`: a lease that came
    /// after that is a reader's which is about to find it closed.
    pub(super) fn take_entries(&mut self, state: &mut State, entries: &[&'static Entry]) {
        if entries.is_empty() {
            return;
        }
        let mut doomed = DOOMED.lock();
        let opened: Vec<_> = entries.iter().copied().filter(|entry| entry.doom_unless_closing()).collect();
        let leased = Leased::among_doomed(&opened);
        for &entry in entries {
            let registration = self.unlink(state, entry);
            let registrar = registration.registrar.clone();
            if !leased.contains(entry) {
                self.depart(state, registration);
                entry.close(&registrar.stock);
            } else if self.cause == Cause::Died && registrar.gate().is_some() {
                self.depart(state, registration);
                doomed.insert(from_ref(entry).addr(), (registrar, None));
            } else {
                registration.count_doomed(state, 1);
                doomed.insert(from_ref(entry).addr(), (registrar, Some(registration)));
            }
        }
    }

    fn unlink(&mut self, state: &mut State, entry: &'static Entry) -> Registration {
        let region = state.regions.at(entry.range().start).expect("an entry's region is tracked").clone();
        state.regions.record_of(&region).inspect(|record| record.unlink(entry));
        let registrar = state.books.remove(entry, self.cause);
        self.prune(state, &region);
        let registration = Registration::new(self.cache, registrar, region, entry.range(), entry.handles());
        Registration { after: self.after.clone(), ..registration }
    }

    /// Forgets a foreign region that nothing is registered in.
    pub(super) fn prune(&mut self, state: &mut State, region: &Arc<Region>) {
        if region.memory.is_none()
            && state.regions.entries(region).next().is_none()
            && !state.books.is_registering(&region.range(), None)
        {
            state.regions.remove(&self.cache.index, region);
        }
    }

    pub(super) fn depart(&mut self, state: &mut State, mut registration: Registration) {
        if let Some(event) = registration.after.take() {
            return state.deferred.push(event, registration);
        }
        let registrar = registration.registrar.clone();
        let call = state.books.begin_call(&registrar, &registration.range, false);
        let Some(gate) = registrar.gate() else { return self.departures.push(Departure(registration, call)) };
        gate.enqueue(Departure(registration, call));
        if !self.gated.iter().any(|known| known.id == registrar.id) {
            self.gated.push(registrar);
        }
    }

    /// Others may be waiting for the departures, a gate's holder among them. So this thread waits for nothing
    /// until all have finished, not even in the destructor of a registrar that goes with one.
    pub(super) fn finish(self) {
        Thread::calling(|| self.departures.into_iter().for_each(Departure::finish));
        self.gated.iter().filter_map(|registrar| registrar.gate()).for_each(|gate| gate.flush());
    }
}

/// Finishes off a doomed entry if its last lease has ended, unless it is no longer `registrar`'s.
#[cold]
pub(super) fn reap(entry: &'static Entry, registrar: u64) {
    let (registrar, registration) = {
        let mut doomed = DOOMED.lock();
        if entry.registrar() != registrar || Leased::now().contains(entry) {
            return;
        }
        let Some((registrar, registration)) = doomed.remove(&from_ref(entry).addr()) else { return };
        entry.close(&registrar.stock);
        (registrar, registration)
    };
    let Some(mut registration) = registration else { return };
    registration.after.take_if(|event| event.is_finished().unwrap_or(false));
    let cache = registration.cache.clone();
    let is_closed = Teardown::run(&cache, Cause::Dropped, |teardown, state| {
        registration.count_doomed(state, -1);
        teardown.depart(state, registration);
        state.books.check_open(&registrar).is_err()
    });
    if is_closed {
        Deferred::undo_of(&cache, &registrar);
    }
}
