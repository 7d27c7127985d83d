//! Finding memory when a lane has none at hand.
//!
//! In order: the stream's own blocks, blocks known to be finished, growth, and only then waiting. Waiting comes
//! last because a late event also covers NCCL kernels queued after the free, and can close a cycle between ranks.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use super::lane::{Lane, LaneState};
use super::options::Request;
use super::placement::{Need, Span, UNIT};
use super::{Inner, demand};
use crate::device::MemoryKind;
use crate::memory::GRANULE;
use crate::sync::Thread;
use crate::sys::{Event, StreamRef};
use crate::{Error, ErrorKind, Result};

/// The bounds of what a stream takes from another lane at a time, which is an eighth of what it has live.
const REFILL: (usize, usize) = (GRANULE, 32 * GRANULE);

/// How often a search that other threads disturbed is made again, and how many pauses it waits for one of theirs.
const RETRIES: usize = 64;
const PAUSES: usize = 5000;
const PAUSE: Duration = Duration::from_micros(100);

/// Tries a few times. An event on an idle stream takes some microseconds to finish, and growth takes hundreds.
pub(super) fn briefly(mut is_done: impl FnMut() -> bool) -> bool {
    (0..48).any(|_| is_done())
}

/// Who the memory is for.
#[derive(Clone, Copy)]
pub(super) enum Taker<'a> {
    /// Any stream. It may wait for the context when memory is short.
    Plain,
    /// A graph, which may be launched on any stream. It never waits.
    Capture,
    /// One stream, which is not capturing.
    Stream(&'a Arc<Lane>, StreamRef<'a>),
}

/// One request's way through the pool.
struct Search<'a> {
    pool: &'a Inner,
    home: &'a Arc<Lane>,
    request: Request,
    /// The pool's traffic when memory was found short, before everything was looked through once more.
    traffic: Cell<u64>,
    /// The units that it takes from another lane if it can, so that the next requests need no search.
    refill: u32,
}

impl Inner {
    /// Allocates from the taker's lane if it has a block at hand, and otherwise searches the pool.
    #[inline]
    pub(super) fn allocate(&self, request: Request, taker: Taker<'_>) -> Result<usize> {
        let home = if let Taker::Stream(lane, _) = taker { lane } else { &self.central };
        let address = home.lock().place_at_once(request, &self.totals);
        address.map_or_else(|| Search::new(self, home, request).run(taker), Ok)
    }

    /// Rises with every allocation, and at the end of every search.
    fn traffic(&self) -> u64 {
        let allocations: u64 = self.all_lanes().map(|lane| lane.lock().allocations).sum();
        allocations + self.chunks.lock().searches
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        self.home.lock().demand.searches -= 1;
    }
}

impl<'a> Search<'a> {
    fn new(pool: &'a Inner, home: &'a Arc<Lane>, request: Request) -> Self {
        let mut state = home.lock();
        state.demand.searches += 1;
        let refill = ((state.live_bytes / 8).clamp(REFILL.0, REFILL.1) / UNIT) as u32;
        Self { pool, home, request, traffic: Cell::new(0), refill }
    }

    #[inline(never)]
    fn run(&self, taker: Taker<'_>) -> Result<usize> {
        let pool = self.pool;
        pool.context().check()?;
        self.refuse_the_hopeless()?;
        let may_wait = Thread::current().may_wait() && !matches!(taker, Taker::Capture);
        let mut retries = 0..RETRIES;
        loop {
            let created = {
                let mut chunks = pool.chunks.lock();
                chunks.searching += 1;
                chunks.created
            };
            let result = self.attempt(taker);
            let (now, in_flight) = {
                let mut chunks = pool.chunks.lock();
                chunks.searching -= 1;
                chunks.searches += 1;
                (chunks.created, chunks.in_flight)
            };
            let error = match result {
                Err(error) if error.is_shortage() => error,
                result => return result,
            };
            // The memory may be in a chunk that another thread is just adding or releasing.
            match in_flight {
                1.. if may_wait => std::thread::sleep(PAUSE),
                0 if now != created => {}
                _ if retries.next().is_some() && self.was_disturbed(may_wait) => {}
                _ if error.kind() == ErrorKind::OutOfMemory => return Err(self.out_of_memory()),
                _ => return Err(error),
            }
        }
    }

    /// Whether other threads may have moved free memory past a search that has just failed. One that is still
    /// searching may be carrying some between lanes, so it is waited for, but not for good: it may be waiting too.
    fn was_disturbed(&self, may_wait: bool) -> bool {
        for _ in 0..PAUSES {
            let is_alone = self.pool.chunks.lock().searching == 0;
            // The end of our own search counts as one.
            if self.pool.traffic() != self.traffic.get() + 1 {
                return true;
            }
            if is_alone || !may_wait {
                break;
            }
            std::thread::sleep(PAUSE);
        }
        false
    }

    fn out_of_memory(&self) -> Error {
        let device_free = self.pool.context().memory_info().map_or(0, |(free, _)| free);
        Error::OutOfMemory { requested: self.request.bytes, device_free }
    }

    /// What can never fit should not cost the pool its idle chunks.
    fn refuse_the_hopeless(&self) -> Result<()> {
        let (pool, requested) = (self.pool, self.request.bytes);
        if let Some(limit) = pool.options.limit.filter(|&limit| requested > limit) {
            return Err(Error::LimitReached { requested, limit, reserved: pool.chunks.lock().reserved });
        }
        if requested > pool.device_bytes && pool.source.template.kind != MemoryKind::HostVmm {
            return Err(self.out_of_memory());
        }
        Ok(())
    }

    fn attempt(&self, taker: Taker<'_>) -> Result<usize> {
        let pool = self.pool;
        pool.unpark();
        if let Some(address) = self.at_hand().or_else(|| self.finished_elsewhere()) {
            return Ok(address);
        }
        let shortage = match self.grow(matches!(taker, Taker::Plain)) {
            Err(error) if error.is_shortage() => error,
            // A registrar may refuse growth for good, and only growth would make needy streams give way.
            Err(error) => {
                pool.collect_all();
                // Where undoing the growth has blocked, the caller must hear of it. Its next call finds the memory.
                return if pool.source.release_blocks() { Err(error) } else { self.at_hand().ok_or(error) };
            }
            result => return result,
        };
        tracing::debug!(pool = pool.id, %shortage, "taking memory back");
        let may_block = !matches!(taker, Taker::Capture);
        self.traffic.set(pool.traffic());
        pool.recall_leaving();
        pool.collect_all();
        if let Some(address) = self.at_hand() {
            return Ok(address);
        }
        self.make_room(&shortage, may_block)?;
        let shortage = match self.grow(may_block) {
            Err(error) if error.is_shortage() => error,
            result => return result,
        };
        pool.recall_leaving();
        match taker {
            Taker::Capture => return Err(shortage),
            Taker::Plain if shortage.kind() == ErrorKind::OutOfMemory => pool.synchronize_neighbours()?,
            Taker::Plain => pool.synchronize()?,
            Taker::Stream(_, stream) => {
                if let Some(address) = self.after_other_streams(stream)? {
                    return Ok(address);
                }
                if self.home.lock().heap.idle_bytes() == 0 {
                    return Err(shortage);
                }
                // Only releasing chunks can help now, and for that their work must have finished.
                let stamp = self.home.lock().timeline.clock();
                let event = Event::new(pool.context())?;
                event.record(stream)?;
                event.synchronize()?;
                self.home.lock().timeline.finish(stamp);
            }
        }
        pool.collect_all();
        if let Some(address) = self.at_hand() {
            return Ok(address);
        }
        self.make_room(&shortage, true)?;
        self.grow(true)
    }

    /// Gives the driver what is idle and finished: the pool's own, and on a full device everyone's.
    fn make_room(&self, shortage: &Error, may_block: bool) -> Result<()> {
        let pool = self.pool;
        if shortage.kind() == ErrorKind::OutOfMemory {
            pool.device.runtime.sweep()?;
            for other in pool.device.runtime.pools().iter().filter(|other| other.id != pool.id) {
                if other.context().ordinal() == pool.context().ordinal() {
                    other.release_idle(false, may_block);
                }
            }
        }
        pool.release_idle(true, may_block);
        Ok(())
    }

    fn need(&self) -> Need {
        self.request.need
    }

    /// Adds spans to the home lane and tries it.
    fn place_with(&self, spans: impl IntoIterator<Item = Span>, stamp: u64) -> Option<usize> {
        let mut state = self.home.lock_settled();
        spans.into_iter().for_each(|span| state.heap.add(span.stamped(stamp)));
        state.place_anywhere(self.request, &self.pool.totals)
    }

    fn grow(&self, may_block: bool) -> Result<usize> {
        let span = self.pool.grow(self.need(), self.home, may_block)?;
        let mut state = self.home.lock_settled();
        state.heap.add(span);
        let block = state.heap.idle_block(span.chunk.number).expect("the chunk was just added");
        Ok(state.place(block, self.request, &self.pool.totals))
    }

    /// From the home lane, the central lane, or a block of each that lie side by side.
    fn at_hand(&self) -> Option<usize> {
        let own = self.place_with(None, 0);
        let central = &self.pool.central;
        if own.is_some() || Arc::ptr_eq(self.home, central) {
            return own;
        }
        let mut state = central.lock();
        if let Some(block) = state.heap.search(self.need(), 0) {
            let span = state.heap.remove_front(block, self.need(), self.refill);
            drop(state);
            return self.place_with([span], 0);
        }
        let spans: Vec<_> = state.heap.free_blocks().map(|block| state.heap.span(block)).collect();
        drop(state);
        let span = {
            let home = self.home.lock();
            spans.into_iter().find(|&span| home.heap.joined_units(span) >= self.need().units)?
        };
        let mut state = central.lock();
        let block = state.heap.free_blocks().find(|&block| state.heap.span(block) == span)?;
        state.heap.remove(block);
        drop(state);
        self.place_with([span], 0)
    }

    /// From other streams, without waiting. One that has shown that it needs its memory loses only idle chunks.
    fn finished_elsewhere(&self) -> Option<usize> {
        let (pool, need) = (self.pool, self.need());
        self.home.lock().demand.note_miss();
        let mut others = pool.stream_lanes();
        others.retain(|lane| !Arc::ptr_eq(lane, self.home));
        let created = pool.chunks.lock().created;
        let look = |lane: &Lane| {
            let mut state = lane.lock();
            let allocations = state.allocations;
            let has_plenty = demand::is_plenty(state.heap.bytes(), state.live_bytes);
            let is_needy = state.demand.is_needy(allocations, created, has_plenty);
            (is_needy, allocations, state.heap.idle_bytes() > 0)
        };
        let looks: Vec<_> = others.iter().map(|lane| (lane, look(lane))).collect();
        let worth_asking = looks.iter().filter(|(_, (is_needy, _, has_idle))| !is_needy || *has_idle);
        let mut candidates: Vec<_> = worth_asking.map(|&(lane, (is_needy, ..))| (lane, is_needy)).collect();
        let mut found = None;
        briefly(|| {
            candidates.retain(|&(lane, is_needy)| {
                let mut state = lane.lock_settled();
                let offer = |state: &LaneState, finished| match is_needy {
                    true => state.heap.search_idle(need, finished),
                    false => state.heap.search(need, finished),
                };
                let Some(block) = offer(&state, u64::MAX).filter(|_| found.is_none()) else { return false };
                let stamp = state.heap.span(block).stamp;
                state.timeline.poll(pool.context(), stamp);
                if let Some(block) = offer(&state, state.timeline.finished()) {
                    found = Some(state.heap.remove_front(
                        block,
                        need,
                        if is_needy { u32::MAX } else { self.refill },
                    ));
                    state.demand.note_loss();
                }
                true
            });
            found.is_some() || candidates.is_empty()
        });
        if found.is_some() {
            return self.place_with(found, 0);
        }
        // Scraps may join in the central lane. A lane that another thread has used meanwhile keeps its own.
        for (lane, (_, allocations, _)) in looks {
            if matches!(look(lane), (false, now, _) if now == allocations) {
                pool.collect(lane, true);
            }
        }
        drop(others);
        pool.drop_empty_lanes();
        self.at_hand()
    }

    /// Makes the stream wait for others and takes their blocks: one block if that is enough, and otherwise all.
    fn after_other_streams(&self, stream: StreamRef<'_>) -> Result<Option<usize>> {
        let (pool, context) = (self.pool, self.pool.context());
        // Each span is taken only once the wait for it is queued, and our next event comes after that wait.
        let adopt = |spans: Vec<Span>| -> Result<Option<usize>> {
            let mut state = self.home.lock_settled();
            let stamp = state.timeline.stamp(context, stream);
            let fallback = state.timeline.clock() + 1;
            if stamp.is_err() {
                state.timeline.tick();
            }
            spans
                .into_iter()
                .for_each(|span| state.heap.add(span.stamped(*stamp.as_ref().unwrap_or(&fallback))));
            stamp.map(|_| state.place_anywhere(self.request, &pool.totals))
        };
        let mut others = pool.stream_lanes();
        others.retain(|lane| !Arc::ptr_eq(lane, self.home));
        for take_all in [false, true] {
            for lane in &others {
                let mut state = lane.lock_settled();
                let stamp = match state.heap.search(self.need(), u64::MAX) {
                    Some(block) if !take_all => Some(state.heap.span(block).stamp),
                    _ if take_all => state.heap.free_blocks().map(|block| state.heap.span(block).stamp).max(),
                    _ => None,
                };
                let Some(stamp) = stamp else { continue };
                let ordered = state.timeline.order_before(context, stamp, stream)?;
                let spans = match state.heap.search(self.need(), ordered) {
                    _ if take_all => state.heap.drain(ordered),
                    block => block
                        .map(|block| state.heap.remove_front(block, self.need(), self.refill))
                        .into_iter()
                        .collect(),
                };
                drop(state);
                if let Some(address) = adopt(spans)? {
                    return Ok(Some(address));
                }
            }
        }
        while let Some(span) = pool.take_parked(stream)? {
            if let Some(address) = adopt(vec![span])? {
                return Ok(Some(address));
            }
        }
        let central = pool.central.lock().heap.drain(0);
        Ok(self.place_with(central, 0))
    }
}
