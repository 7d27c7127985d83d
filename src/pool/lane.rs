//! The fast path: each stream's buffers and free blocks, under a lock that other streams rarely take.
//!
//! A lane's own stream can reuse its free blocks at once, and others when their stamps have finished. The central lane
//! belongs to no stream, and anyone can use its free blocks.
//!
//! A stream leaves some freed memory without an event: up to 32 MiB, or half of its live bytes up to 128 MiB. It earns
//! that allowance with its frees, at 64 KiB each, so a short-lived stream leaves next to nothing. Other streams must
//! treat that memory as live, along with the free memory that touches it.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicIsize, AtomicU32, AtomicU64};

use super::live::{Live, LiveBuffers};
use super::options::Request;
use super::placement::{BlockId, Heap, MIB, Recent, Run, Span, Tier, UNIT, Unjoined, units_of};
use super::spin::{SpinGuard, SpinLock};
use crate::sync;

pub(super) type LaneId = u32;
pub(super) const CENTRAL: LaneId = 0;

/// A larger buffer always has an event recorded at its free.
pub(super) const LARGE_UNITS: u32 = units_of(8 * MIB);
/// A stream may leave half as much free memory without an event as it has live, within these bounds: others would not
/// take that from it anyway. It earns that with its frees, so that a short-lived stream leaves next to nothing.
const UNCOVERED_BYTES: (usize, usize) = (32 * MIB, 128 * MIB);
const UNCOVERED_PER_FREE: usize = 64 << 10;
/// The fast path adds its frees to the pool's count in batches of this many.
pub(super) const BATCH: u64 = 64;
/// How far a stream's live bytes may move before other streams hear of it. This bounds the error of the peak.
const DRIFT: isize = 8 << 20;
/// A walk over a run leaves a landmark after this many blocks.
const LANDMARK_SPACING: usize = 8;

#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// What lanes share. Each is written rarely, and has its cache line to itself.
#[derive(Default)]
pub(super) struct Counters {
    /// One less than the stamp that a free gets now.
    ticks: Padded<sync::AtomicU64>,
    live_bytes: Padded<AtomicIsize>,
    /// The pool's frees so far, and how many there will be when the ledger next has chores.
    frees: Padded<(AtomicU64, AtomicU64)>,
}

impl Counters {
    /// A stamp for the work that the caller has queued so far. Zero is no stamp: such memory has no work left.
    #[inline(always)]
    pub(super) fn stamp(&self) -> u64 {
        self.ticks.0.load(SeqCst) + 1
    }

    /// The latest stamp so far; later frees get later ones. So an event or a wait that begins after this call covers
    /// the work of every stamp up to the result.
    pub(super) fn tick(&self) -> u64 {
        self.ticks.0.fetch_add(1, SeqCst) + 1
    }

    /// Right to within `DRIFT` for each stream.
    pub(super) fn live_bytes(&self) -> usize {
        self.live_bytes.0.load(Relaxed).max(0) as usize
    }

    pub(super) fn frees(&self) -> u64 {
        self.frees.0.0.load(Relaxed)
    }

    /// Says whether the ledger has chores now.
    pub(super) fn count_frees(&self, count: u64) -> bool {
        self.frees.0.0.fetch_add(count, Relaxed) + count >= self.frees.0.1.load(Relaxed)
    }

    pub(super) fn set_chores_due(&self, frees: u64) {
        self.frees.0.1.store(frees, Relaxed);
    }
}

/// One lane, for a caller that would rather not look it up.
#[derive(Clone)]
pub(super) struct LaneRef(Arc<Padded<SpinLock<Lane>>>);

impl LaneRef {
    /// One lane is locked at a time, after the ledger, and never over a call to the driver.
    #[inline(always)]
    pub(super) fn lock(&self) -> SpinGuard<'_, Lane> {
        self.0.0.lock()
    }
}

/// A pool's lanes. They last as long as the pool, and pass from streams that have finished to new ones.
pub(super) struct Lanes {
    all: boxcar::Vec<LaneRef>,
    /// By the low bits of a stream's id, the lane that such a stream had last.
    hints: [AtomicU32; 512],
    /// Buffers below this size go to the small tier.
    small_below: u32,
    pub(super) counters: Counters,
}

impl Lanes {
    pub(super) fn new(small_below: u32) -> Self {
        let hints = std::array::from_fn(|_| AtomicU32::new(CENTRAL));
        let lanes = Self { all: boxcar::Vec::new(), hints, small_below, counters: Counters::default() };
        lanes.lock(lanes.add()).most_drift = 0;
        lanes
    }

    /// Only the holder of the ledger adds lanes.
    pub(super) fn add(&self) -> LaneId {
        let id = self.all.count() as LaneId;
        let lane = Lane { id, small_below: self.small_below, most_drift: DRIFT, ..Lane::default() };
        self.all.push(LaneRef(Arc::new(Padded(SpinLock::new(lane))))) as LaneId
    }

    pub(super) fn get(&self, lane: LaneId) -> LaneRef {
        self.all[lane as usize].clone()
    }

    #[inline(always)]
    pub(super) fn lock(&self, lane: LaneId) -> SpinGuard<'_, Lane> {
        self.all[lane as usize].lock()
    }

    pub(super) fn ids(&self) -> std::ops::Range<LaneId> {
        0..self.all.count() as LaneId
    }

    /// Sends every stream's next free through the ledger.
    pub(super) fn make_eager(&self) {
        self.ids().for_each(|lane| self.lock(lane).make_eager());
    }

    /// The lane of a stream, if it can be found without the ledger.
    #[inline(always)]
    pub(super) fn lock_stream(&self, stream: u64) -> Option<SpinGuard<'_, Lane>> {
        let lane = self.hints[stream as usize % self.hints.len()].load(Relaxed);
        let lane = self.all.get(lane as usize)?.lock();
        (lane.stream == Some(stream)).then_some(lane)
    }

    pub(super) fn hint(&self, stream: u64, lane: LaneId) {
        let hint = &self.hints[stream as usize % self.hints.len()];
        if hint.load(Relaxed) != lane {
            hint.store(lane, Relaxed);
        }
    }
}

/// What a free on the fast path leaves its caller to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Sequel {
    /// Too much is uncovered, so an event must be recorded.
    pub(super) needs_event: bool,
    /// A batch of frees is full.
    pub(super) ends_batch: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct LaneStats {
    pub(super) live_buffers: usize,
    pub(super) live_bytes: usize,
    /// The most live bytes that the whole pool had, as far as this lane saw.
    pub(super) peak_live_bytes: usize,
    pub(super) allocations: u64,
}

#[derive(Default)]
pub(super) struct Lane {
    id: LaneId,
    /// The id of its stream.
    stream: Option<u64>,
    /// Whether frees may take the fast path, which records no event.
    is_lazy: bool,
    small_below: u32,
    /// The frees on its stream.
    frees: u64,
    /// How many there had been at the last visit, and how many units they may leave without an event.
    frees_at_visit: u64,
    allowance: u64,
    allocations: u64,
    live: LiveBuffers,
    live_bytes: usize,
    /// The part of `live_bytes` that `Counters` does not have yet, and how large that may get.
    drift: isize,
    most_drift: isize,
    peak_live: isize,
    recent: Recent,
    /// The latest stamp that a block had which a buffer took from `recent`.
    revived_stamp: u64,
    /// Addresses where buffers started, from which a search for an interior address can walk.
    landmarks: BTreeSet<usize>,
    heap: Heap,
}

/// Ends a retired buffer for good.
#[inline(always)]
fn join_in(heap: &mut Heap, live: &mut LiveBuffers) -> impl FnMut(Unjoined) {
    |freed| {
        live.forget(freed.address);
        heap.free(freed.block, freed.stamp);
    }
}

impl Lane {
    /// Gives an empty lane to a stream that has made so many frees, or to none. Returns the last stream's frees.
    pub(super) fn assign(&mut self, stream: Option<u64>, frees: u64, counters: &Counters) -> u64 {
        counters.live_bytes.0.fetch_add(std::mem::take(&mut self.drift), Relaxed);
        (self.stream, self.is_lazy) = (stream, false);
        std::mem::replace(&mut self.frees, frees)
    }

    pub(super) fn heap(&self) -> &Heap {
        &self.heap
    }

    /// For `Holdings`, which alone moves memory in and out.
    pub(super) fn heap_mut(&mut self) -> &mut Heap {
        &mut self.heap
    }

    /// Makes a buffer in constant time, if a block is at hand.
    #[inline(always)]
    pub(super) fn alloc(&mut self, request: Request, counters: &Counters) -> Option<usize> {
        let need = request.need;
        if need.dedicated {
            return None;
        }
        if need.alignment == 1
            && let Some(freed) = self.recent.take(need.units, join_in(&mut self.heap, &mut self.live))
        {
            self.admit(request.bytes, counters);
            self.revived_stamp = self.revived_stamp.max(freed.stamp);
            let live = Live { block: freed.block, is_special: false, is_revived: true, bytes: request.bytes };
            self.live.revive(freed.address, live);
            return Some(freed.address);
        }
        let tier = if need.units < self.small_below { Tier::Small } else { Tier::Shared };
        let block = self.heap.find(tier, need).or_else(|| self.heap.find(Tier::Reserved, need))?;
        Some(self.place(block, request, counters))
    }

    /// Makes a buffer of a free block that fits, and returns its address.
    #[inline(always)]
    pub(super) fn place(
        &mut self,
        block: BlockId,
        Request { bytes, need, .. }: Request,
        counters: &Counters,
    ) -> usize {
        let block = self.heap.cut(block, need);
        let span = self.heap.span(block);
        let is_special = need.dedicated || need.units > LARGE_UNITS || span.chunk.tier == Tier::Large;
        self.admit(bytes, counters);
        self.live.insert(span.address(), Live { block, is_special, is_revived: false, bytes });
        span.address()
    }

    #[inline(always)]
    fn admit(&mut self, bytes: usize, counters: &Counters) {
        self.allocations += 1;
        self.count(bytes as isize, counters);
        self.peak_live = self.peak_live.max(counters.live_bytes.0.load(Relaxed) + self.drift);
    }

    #[inline(always)]
    fn count(&mut self, bytes: isize, counters: &Counters) {
        self.live_bytes = self.live_bytes.wrapping_add_signed(bytes);
        self.drift += bytes;
        if self.drift.abs() > self.most_drift {
            counters.live_bytes.0.fetch_add(std::mem::take(&mut self.drift), Relaxed);
        }
    }

    /// Its id and its stream's, if frees on that may leave memory without an event.
    #[inline(always)]
    pub(super) fn lazy_ids(&self) -> Option<(LaneId, u64)> {
        self.stream.filter(|_| self.is_lazy).map(|stream| (self.id, stream))
    }

    /// Frees an ordinary buffer of this lazy lane on its own stream. `None` if it has no such buffer.
    #[inline(always)]
    pub(super) fn free(&mut self, address: usize, counters: &Counters) -> Option<Sequel> {
        let (others, units_of) =
            (self.live.len().saturating_sub(1), |live: Live| live.bytes.div_ceil(UNIT) as u32);
        let (live, is_kept) =
            self.live.end_ordinary(address, |live| self.recent.wants(units_of(live), others))?;
        let freed = Unjoined { block: live.block, units: units_of(live), address, stamp: counters.stamp() };
        self.count(-(live.bytes as isize), counters);
        match is_kept {
            true => self.recent.keep(freed, others, join_in(&mut self.heap, &mut self.live)),
            false => _ = self.heap.free(freed.block, freed.stamp),
        }
        if self.recent.is_crowded(others) {
            self.settle();
        }
        Some(self.count_lazy_free())
    }

    /// Counts a free on its stream that recorded no event.
    #[inline(always)]
    pub(super) fn count_lazy_free(&mut self) -> Sequel {
        self.frees += 1;
        let ends_batch = self.frees.is_multiple_of(BATCH);
        if ends_batch {
            self.renew_allowance();
        }
        Sequel { needs_event: self.heap.young_units() + self.recent.units() > self.allowance, ends_batch }
    }

    fn renew_allowance(&mut self) {
        let earned = self.frees as usize * UNCOVERED_PER_FREE;
        self.allowance =
            units_of((self.live_bytes / 2).clamp(UNCOVERED_BYTES.0, UNCOVERED_BYTES.1).min(earned)).into();
    }

    /// Starts the count of uncovered memory anew, because an event was recorded.
    pub(super) fn note_event(&mut self, counters: &Counters) {
        self.settle();
        self.heap.age(counters.tick());
    }

    /// Whether its stream has freed lazily since this was last asked.
    pub(super) fn is_active(&mut self) -> bool {
        std::mem::replace(&mut self.frees_at_visit, self.frees) != self.frees && self.is_lazy
    }

    /// Sends the next free through the ledger, with an event.
    pub(super) fn make_eager(&mut self) {
        self.is_lazy = false;
    }

    /// Counts a free on its stream that recorded an event. After a batch of those it may be lazy.
    pub(super) fn count_free(&mut self, may_be_lazy: bool) {
        self.frees += 1;
        self.is_lazy = may_be_lazy && self.frees >= BATCH;
        self.renew_allowance();
    }

    /// Ends a buffer, and leaves its block taken. The span's stamp covers the work of whoever had the memory before.
    pub(super) fn end(&mut self, address: usize, counters: &Counters) -> Option<(BlockId, Span)> {
        let live = self.live.remove(address)?;
        self.count(-(live.bytes as isize), counters);
        let span = self.heap.span(live.block);
        Some((live.block, if live.is_revived { span.stamped(self.revived_stamp) } else { span }))
    }

    /// Joins the recent blocks with their neighbours. This changes later placements, so looking alone must not do it.
    pub(super) fn settle(&mut self) {
        self.recent.settle(join_in(&mut self.heap, &mut self.live));
    }

    /// The freed blocks that the heap does not show yet.
    pub(super) fn recent_spans(&self) -> impl Iterator<Item = Span> {
        self.recent.iter().map(|freed| self.heap.span(freed.block).stamped(freed.stamp))
    }

    pub(super) fn buffers(&self) -> &LiveBuffers {
        &self.live
    }

    /// Sends a buffer's free through the ledger, and says whether it is live.
    pub(super) fn make_special(&mut self, address: usize) -> bool {
        self.live.make_special(address)
    }

    /// The start of the buffer whose block holds `address`, in the run that begins at `from`. Its free will show in
    /// [`watched_frees`](super::watched_frees).
    ///
    /// The fast path keeps no order of buffers, so this walks. It leaves landmarks, so no stretch is walked twice.
    pub(super) fn watch_around(&mut self, address: usize, from: usize, run: Run) -> Option<(usize, Live)> {
        if let Some(live) = self.live.watch(address) {
            return Some((address, live));
        }
        if self.landmarks.len() > self.live.len() {
            self.landmarks.retain(|&landmark| self.live.get(landmark).is_some());
        }
        let nearest = loop {
            let Some(&landmark) = self.landmarks.range(from..=address).next_back() else {
                break self.heap.blocks_of(run).next()?;
            };
            match self.live.get(landmark) {
                Some(live) => break live.block,
                None => self.landmarks.remove(&landmark),
            };
        };
        let (mut start, mut walked) = (from, 0);
        for span in self.heap.blocks_from(nearest).map(|block| self.heap.span(block)) {
            (start, walked) = (span.address(), walked + 1);
            sync::count_steps(1);
            if address < span.end() {
                break;
            }
            if walked > LANDMARK_SPACING && self.live.get(start).is_some() {
                self.landmarks.insert(start);
                walked = 0;
            }
        }
        Some((start, self.live.watch(start)?))
    }

    pub(super) fn stats(&self) -> LaneStats {
        LaneStats {
            live_buffers: self.live.len(),
            live_bytes: self.live_bytes,
            peak_live_bytes: self.peak_live as usize,
            allocations: self.allocations,
        }
    }

    /// Panics unless the lane is sound and has exactly these runs.
    pub(super) fn check_invariants(&self, runs: &[Run]) {
        self.heap.check_invariants(runs.iter().copied());
        let blocks = runs.iter().flat_map(|&run| self.heap.blocks_of(run));
        let (taken, recent) =
            (blocks.filter(|&id| !self.heap.is_free(id)).count(), self.recent.iter().count());
        assert_eq!((taken, self.live.retired()), (self.live.len() + recent, recent));
        assert_eq!(self.recent_spans().map(|span| u64::from(span.units)).sum::<u64>(), self.recent.units());
        assert!(self.live.iter().all(|(address, live)| self.heap.span(live.block).address() == address));
        assert_eq!(self.live.iter().map(|(_, live)| live.bytes).sum::<usize>(), self.live_bytes);
    }
}
