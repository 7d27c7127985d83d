//! Finding the regions whose memory has died or is about to, and evicting them.
//!
//! A sweep that nobody asked for runs when the foreign regions have doubled, or after one failed registration for each
//! 64 of them.

use std::ops::Range;
use std::sync::Arc;

use super::index::ADDRESS_LIMIT;
use super::lingering::Lingering;
use super::ranges::EVERYWHERE;
use super::teardown::{Cause, Teardown};
use super::{Cache, Deferred, Reach, Region, Registering, RegistrarCore};
use crate::sys::{Event, not_forked};
use crate::{Error, Result};

/// Spaces out the sweeps that nobody asked for, so that each is paid for by the calls since the last.
#[derive(Default)]
pub(super) struct Pace {
    /// How much the last sweep left for the next to look at.
    left: usize,
    failures: usize,
}

/// A sweep is due when the regions that can die have doubled, and grown by this many.
const SLACK: usize = 4;
/// How many regions a failed registration pays for sweeping.
const REGIONS_PER_FAILURE: usize = 64;

pub(crate) struct Sweep<'a> {
    cache: &'a Arc<Cache>,
    /// The only registrar that may be called, if there is such a limit. See [`Reach`].
    only: Option<u64>,
}

/// The registrations that an eviction took, to be made again if the memory turns out to live.
#[derive(Default)]
pub(crate) struct Evicted {
    regions: Vec<Arc<Region>>,
    registrations: Vec<(Arc<Region>, Arc<RegistrarCore>, Range<usize>)>,
}

impl<'a> Sweep<'a> {
    pub(crate) fn new(cache: &'a Arc<Cache>) -> Self {
        Self { cache, only: None }
    }

    pub(super) fn within_reach(cache: &'a Arc<Cache>, reach: Reach, registrar: u64) -> Self {
        Self { cache, only: (reach == Reach::ThisRegistrar).then_some(registrar) }
    }

    fn is_alive(&self, region: &Region) -> Result<bool> {
        self.cache.is_unchanged(region.seen.check, region.seen.info.base)
    }

    /// The tracked region at `address`, if it is still alive. A dead one is evicted.
    pub(super) fn live_region(&self, address: usize) -> Result<Option<Arc<Region>>> {
        not_forked()?;
        match self.cache.region_at(address) {
            Some(region) if !self.cache.is_unchanged(region.seen.check, address)? => {
                self.remove_dead(vec![region]);
                Ok(None)
            }
            region => Ok(region),
        }
    }

    /// Adds a region, after evicting the dead ones whose addresses it took. If a live one is there, gives that.
    pub(super) fn track(&self, region: &Arc<Region>) -> Result<Option<Arc<Region>>> {
        let (cache, range) = (self.cache, region.range());
        if range.end > ADDRESS_LIMIT {
            return Err(Error::Unsupported {
                what: "this memory cannot be tracked",
                cause: format!("its address {:#x} has more than 48 bits", range.start),
                remedy: "Map it lower.",
            });
        }
        let out_of_reach = || {
            Error::Busy(format!(
                "freed memory at {:#x} still has registrations, which this call may not wait to undo. Sweep first, \
                 at a point where no kernel waits for the host.",
                range.start
            ))
        };
        // NCCL would hand the record of an earlier allocation here to the new one.
        match self.only {
            None => Deferred::undo_finished(cache, &range),
            Some(only) if cache.state.lock().deferred.registrars_in(&range).all(|id| id == only) => {}
            Some(_) => return Err(out_of_reach()),
        }
        loop {
            let mut state = cache.state.lock();
            let overlapping = state.regions.overlapping(&range);
            if overlapping.is_empty() {
                state.regions.insert(&cache.index, region);
                return Ok(None);
            }
            drop(state);
            for other in &overlapping {
                if cache.is_unchanged(other.seen.check, other.range().start.max(range.start))? {
                    return Ok(Some(other.clone()));
                }
            }
            if !self.remove_dead(overlapping) {
                return Err(out_of_reach());
            }
        }
    }

    /// Evicts dead regions, and says whether all were within reach.
    fn remove_dead(&self, regions: Vec<Arc<Region>>) -> bool {
        Teardown::run(self.cache, Cause::Died, |teardown, state| {
            let is_within_reach = |region: &&Arc<Region>| {
                self.only.is_none_or(|only| state.regions.entries(region).all(|it| it.registrar() == only))
            };
            let reached: Vec<_> = regions.iter().filter(is_within_reach).cloned().collect();
            teardown.take_regions(state, &reached);
            reached.len() == regions.len()
        })
    }

    /// Those of `regions` whose memory is gone.
    pub(crate) fn dead(&self, regions: Vec<Arc<Region>>) -> Result<Vec<Arc<Region>>> {
        let dead =
            |region: Arc<_>| self.is_alive(&region).map(|lives| (!lives).then_some(region)).transpose();
        regions.into_iter().filter_map(dead).collect()
    }

    /// Evicts the regions that overlap `range` and whose memory is gone.
    pub(crate) fn within(&self, range: &Range<usize>) -> Result<()> {
        self.dead(self.cache.regions_in(range)).map(|dead| _ = self.remove_dead(dead))
    }

    /// Evicts all regions whose memory is gone, and counts them.
    pub(super) fn all(&self) -> Result<usize> {
        not_forked()?;
        let (cache, None) = (self.cache, self.only) else { return Ok(0) };
        Deferred::undo_finished(cache, &EVERYWHERE);
        Lingering::ask_again(cache, &EVERYWHERE);
        let doubts = cache.trust.take_kept();
        let mortal = cache.state.lock().regions.mortal().cloned().collect();
        let dead = self.dead(mortal).inspect_err(|_| cache.trust.keep(doubts))?;
        let count = dead.len();
        self.remove_dead(dead);
        cache.trust.settle(doubts);
        let state = &mut *cache.state.lock();
        state.pace = Pace { left: state.regions.mortal().len() + state.lingering.kept_chunks(), failures: 0 };
        Ok(count)
    }

    /// Keeps dead regions in proportion to live ones, at a constant cost for each new region.
    pub(super) fn before_new_region(&self) -> Result<()> {
        let state = self.cache.state.lock();
        let is_due = state.regions.mortal().len() >= 2 * state.pace.left + SLACK;
        drop(state);
        if is_due || self.cache.trust.is_kept() { self.all().map(drop) } else { Ok(()) }
    }

    /// Sweeps if enough registrations have failed to pay for it, and counts the dead regions.
    pub(super) fn after_failure(&self) -> usize {
        let mut state = self.cache.state.lock();
        state.pace.failures += 1;
        let is_due = state.pace.failures * REGIONS_PER_FAILURE >= state.regions.mortal().len();
        drop(state);
        if is_due { self.all().unwrap_or(0) } else { 0 }
    }

    /// The registrations of `regions`.
    pub(crate) fn survey(&self, regions: &[Arc<Region>]) -> Evicted {
        let state = self.cache.state.lock();
        let entries =
            regions.iter().flat_map(|region| state.regions.entries(region).map(move |it| (region, it)));
        let registrations = entries.filter_map(|(region, entry)| {
            Some((region.clone(), state.books.get(entry.registrar())?.clone(), entry.range()))
        });
        Evicted { regions: regions.to_vec(), registrations: registrations.collect() }
    }

    /// Takes regions out of the cache. Their registrations are undone when this returns, but for those that a
    /// lease holds; with an event, by a later call once that has finished.
    pub(crate) fn evict(&self, regions: &[Arc<Region>], after: Option<Event>) -> Evicted {
        let (evicted, after) = (self.survey(regions), after.map(Arc::new));
        Teardown::run(self.cache, Cause::Died, |teardown, state| {
            teardown.defer_until(after.clone());
            teardown.take_regions(state, regions);
        });
        for region in regions.iter().filter(|_| after.is_none()) {
            drop(self.cache.settle(|books| books.is_called_in(&region.range())));
        }
        evicted
    }

    /// Registers again what was evicted of memory that is still there.
    pub(crate) fn restore(&self, Evicted { regions, registrations }: Evicted) {
        let is_alive = |region: &Region| self.is_alive(region).unwrap_or(false);
        // Our own regions are tracked even with no registration.
        for chunk in regions.iter().filter(|region| region.memory.is_some() && is_alive(region)) {
            let _ = self.track(chunk);
        }
        for (_, registrar, range) in registrations.iter().filter(|(region, ..)| is_alive(region)) {
            if let Err(error) = Registering::new(self.cache, registrar).miss(range.start, range.len(), drop) {
                tracing::warn!(registrar = registrar.name, %error, "could not register again after a failed free");
            }
        }
    }
}

impl Evicted {
    /// Waits for the GPU work of the registrars.
    pub(crate) fn quiesce(mut self) -> Result<()> {
        self.registrations.sort_by_key(|(_, registrar, _)| registrar.id);
        self.registrations.dedup_by_key(|(_, registrar, _)| registrar.id);
        self.registrations.iter().try_for_each(|(_, registrar, _)| registrar.ops.quiesce())
    }
}
