//! One request's way through the pool, when the fast path could not serve it: the plan's steps, one after the other.

use super::appetite::Growth;
use super::executor::Executor;
use super::ledger::{Cover, Goal, Wait};
use super::placement::bytes_of;
use super::plan::{Amount, Plan, Step, Taker, Tried};
use crate::{Error, ErrorKind, Result};

pub(super) struct Search<'a> {
    pool: &'a Executor,
    goal: Goal,
    taker: Taker<'a>,
    tried: Tried,
    /// The lanes on offer at the first step.
    offers: Option<usize>,
    /// What had gone back to the driver when growth last failed, or at the start.
    returned: usize,
}

impl<'a> Search<'a> {
    /// Returns the address of the buffer or the reservation.
    #[inline(never)]
    pub(super) fn run(pool: &'a Executor, goal: Goal, taker: Taker<'a>) -> Result<usize> {
        match Self::run_once(pool, goal, taker) {
            Err(error) if error.is_shortage() && matches!(taker, Taker::Plain) && pool.tenants.tidy() => {
                Self::run_once(pool, goal, taker)
            }
            outcome => outcome,
        }
    }

    fn run_once(pool: &'a Executor, goal: Goal, taker: Taker<'a>) -> Result<usize> {
        pool.context().check()?;
        let mut search =
            Self { pool, goal, taker, tried: Tried::default(), offers: None, returned: pool.returned() };
        // What can never fit should not cost the pool its idle chunks.
        let requested = search.requested();
        if pool.options.limit.is_some_and(|limit| requested > limit) {
            return Err(search.over_limit(requested));
        }
        if requested > pool.device_bytes && pool.site().is_some() {
            return Err(search.out_of_memory());
        }
        loop {
            if let Some(address) = search.step()? {
                return Ok(address);
            }
        }
    }

    /// Chooses a step and writes it down under the pool's mutex. What needs the driver is done after unlocking.
    fn step(&mut self) -> Result<Option<usize>> {
        let (pool, goal, taker) = (self.pool, self.goal, self.taker);
        // Giving back cuMemAlloc memory blocks. A capture may never do that, and a stream only if memory is short.
        let may_release = !pool.source.release_blocks() || !matches!(taker, Taker::Capture(_));
        let may_replace = !pool.source.release_blocks() || matches!(taker, Taker::Plain);
        let mut ledger = pool.lock();
        let home = taker.home(&mut ledger);
        pool.lanes.lock(home).settle();
        let (offers, tried) = (*self.offers.get_or_insert(ledger.streams.offers()), &mut self.tried);
        match (Plan { ledger: &ledger, goal, taker, home, offers, may_release, tried }).next() {
            Step::Take(pieces) => {
                let address = ledger.claim(goal, home).take(&pieces, tried.ordered.1);
                return Ok(address.inspect(|_| ledger.shed()));
            }
            Step::Recall(piece, bytes) => return Ok(ledger.claim(goal, home).recall(&piece, bytes)),
            Step::Visit(greed) => {
                drop(ledger);
                tried.visits += 1;
                tried.busy_visits += usize::from(pool.visit(home, greed));
            }
            Step::MakeWay(growth) => {
                tried.growth = Some(growth);
                if may_replace {
                    ledger.make_way(home, growth.wanted);
                }
            }
            Step::Release => {
                drop(ledger);
                tried.has_released = true;
                if may_replace {
                    pool.poll_briefly(home, matches!(goal, Goal::Buffer(request) if request.is_patient));
                    pool.release(false);
                }
            }
            Step::Grow(wanted) => {
                let bytes = wanted.min(ledger.room() - ledger.room() % pool.source.granularity);
                let pending = ledger.chunks_mut().begin_growth(bytes);
                drop(ledger);
                return pool
                    .grow(pending, goal, taker)
                    .map(Some)
                    .or_else(|error| self.note_failure(error, bytes));
            }
            Step::Refresh => {
                drop(ledger);
                tried.has_refreshed = true;
                pool.refresh();
            }
            Step::Shrink(bytes, by) => {
                drop(ledger);
                tried.has_shrunk = true;
                let (_, leased) = pool.shrink(Amount::AtLeast(bytes, &tried.leased), taker, by)?;
                tried.leased.extend(leased);
            }
            Step::Relieve(by) => {
                drop(ledger);
                (tried.relief, tried.may_yet_fit, tried.failure) = (Some(by), false, None);
                tracing::debug!(
                    pool = pool.id,
                    "the device is full, so every pool gives back its idle chunks"
                );
                pool.cache.sweep()?;
                pool.shrink(Amount::AllBut(0), taker, by)?;
                pool.await_pending(pool.lock(), true)?;
                if let Some(registry) = pool.registry.upgrade() {
                    registry.relieve(pool, taker, by)?;
                }
            }
            Step::Await(pieces) => {
                let waits = ledger.set_aside(&pieces, goal.need());
                drop(ledger);
                waits.map(|waits| self.order_after(waits)).transpose()?;
            }
            Step::AwaitPending => {
                pool.await_pending(ledger, true)?;
                // One of those steps may have given the driver what it lacked.
                tried.failure.take_if(|_| self.returned != pool.returned());
            }
            Step::Refuse => {
                let least = ledger.growth(goal.need()).least;
                let is_at_limit = ledger.room() < least;
                drop(ledger);
                return Err(match tried.failure.take() {
                    Some(error) if !error.is_shortage() => error,
                    _ if is_at_limit => self.over_limit(least),
                    _ => self.out_of_memory(),
                });
            }
        }
        Ok(None)
    }

    fn requested(&self) -> usize {
        if let Goal::Buffer(request) = self.goal { request.bytes } else { bytes_of(self.goal.need().units) }
    }

    fn over_limit(&self, requested: usize) -> Error {
        let reserved = self.pool.lock().chunks.counts().reserved;
        Error::LimitReached { requested, limit: self.pool.options.limit.unwrap_or(usize::MAX), reserved }
    }

    fn out_of_memory(&self) -> Error {
        Error::OutOfMemory { requested: self.requested(), device_free: self.pool.free_outside() }
    }

    /// Growth by `bytes` has failed.
    fn note_failure(&mut self, error: Error, bytes: usize) -> Result<Option<usize>> {
        let least = self.tried.growth.map_or(bytes, |growth| growth.least);
        if error.kind() == ErrorKind::OutOfMemory && bytes > least {
            self.tried.growth = Some(Growth { wanted: least, least });
            return Ok(None);
        }
        // Where undoing the growth has blocked, the caller must hear of it.
        if !error.is_shortage() && self.pool.source.release_blocks() {
            return Err(error);
        }
        let before = std::mem::replace(&mut self.returned, self.pool.returned());
        let since = self.returned.wrapping_sub(before);
        self.tried.may_yet_fit = since > 0 && self.pool.free_outside().saturating_add(since) >= least;
        self.tried.failure = Some(error);
        Ok(None)
    }

    /// Makes the taker's stream wait for others. The host waits where there is no stream, and for another context's
    /// work: a later wait for our context would be taken to have finished that too.
    fn order_after(&mut self, mut waits: Vec<Wait>) -> Result<()> {
        let pool = self.pool;
        let Taker::Stream(running) = self.taker else { return pool.wait_out(&waits, self.taker) };
        let foreign: Vec<_> = {
            let ledger = pool.lock();
            let own = ledger.streams.find(running.key);
            waits.retain(|&wait| !matches!(wait, Wait::Stream(lane, _) if Some(lane) == own));
            waits
                .extract_if(
                    ..,
                    |wait| matches!(*wait, Wait::Stream(lane, _) if ledger.streams.is_foreign(lane)),
                )
                .collect()
        };
        pool.wait_out(&foreign, self.taker)?;
        for (lane, Cover { stamp, event }) in pool.covers_of(&waits) {
            running.stream.wait(pool.context(), &event)?;
            self.tried.ordered.0.push(Wait::Stream(lane, stamp));
        }
        if let Wait::Stream(_, stamp) = pool.cover(running)? {
            self.tried.ordered.1 = stamp;
        }
        Ok(())
    }
}
