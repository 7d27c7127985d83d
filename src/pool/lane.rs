//! The memory that one stream has, and the table of all such lanes.
//!
//! A lane's free blocks can be reused at once by its own stream, and by others when their stamps have finished. The
//! central lane belongs to no stream: its free blocks can be used by anyone.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustc_hash::FxHashMap;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::Inner;
use super::demand::Demand;
use super::live::{Live, LiveBuffers};
use super::options::Request;
use super::parked::Wait;
use super::placement::{BlockId, Freed, Heap, Recent, Span, UNIT};
use super::timeline::Timeline;
use crate::sync::{Thread, unique_id};
use crate::sys::StreamRef;
use crate::sys::cuda::RawStream;
use crate::{Error, Result};

/// How far a stream's live bytes may move before other streams hear of it. This bounds the error of the peak.
const DRIFT: isize = 8 << 20;
/// The legacy default stream's key; asking for its id could break a capture.
const LEGACY_ID: u64 = u64::MAX;
/// With this many lanes, making another first clears away those of streams that have finished.
const CROWD: usize = 64;

/// A stream handle, and the thread if its meaning depends on that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Handle(RawStream, u64);

impl Handle {
    pub(super) fn of(stream: StreamRef<'_>) -> Self {
        Self(stream.raw(), if stream.raw() == RawStream::PER_THREAD { Thread::current().id } else { 0 })
    }
}

#[repr(align(128))]
pub(super) struct Lane {
    /// Rises with each new lane.
    pub(super) number: u64,
    handle: Option<Handle>,
    /// One lane is locked at a time, and never while waiting for the GPU or calling a registrar. Unlocking a
    /// spin lock is a plain store, which the allocation benchmark shows.
    state: SpinMutex<LaneState>,
}

/// What few buffers have.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) label: Option<Arc<str>>,
    /// What must have finished, besides the stream that frees it, before its memory is reused.
    pub(super) waits: Vec<Wait>,
    /// Bound streams that may use it until it is freed.
    pub(super) users: Vec<Arc<Lane>>,
    /// The capture that allocated it.
    pub(super) born_in: Option<u64>,
    /// A workspace owns it, so freeing it by address is a mistake.
    pub(super) claimed: bool,
}

/// What lanes tell each other, rarely.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Totals {
    live: AtomicIsize,
    /// At least the idle bytes of all lanes.
    pub(super) idle: AtomicUsize,
}

#[derive(Default)]
pub(super) struct LaneState {
    pub(super) timeline: Timeline,
    pub(super) live: LiveBuffers,
    pub(super) live_bytes: usize,
    /// The part of `live_bytes` that `Totals` does not have yet, and how large that may get.
    drift: isize,
    most_drift: isize,
    pub(super) peak_live: isize,
    pub(super) allocations: u64,
    pub(super) demand: Demand,
    /// This lane's part of `Totals::idle`.
    told_idle: usize,
    pub(super) extras: FxHashMap<usize, Extras>,
    /// Free blocks that `heap` does not show. They are settled before anything but the lane's own stream, and
    /// only its fast path, takes memory.
    pub(super) recent: Recent,
    pub(super) heap: Heap,
}

impl Lane {
    pub(super) fn central() -> Arc<Self> {
        Arc::new(Self { number: 0, handle: None, state: SpinMutex::default() })
    }

    /// Without a handle, only waiting for the whole context finishes its stamps.
    pub(super) fn new(handle: Option<Handle>) -> Arc<Self> {
        let state = SpinMutex::new(LaneState { most_drift: DRIFT, ..LaneState::default() });
        Arc::new(Self { number: unique_id(), handle, state })
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> SpinMutexGuard<'_, LaneState> {
        self.state.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// As `lock`, with all free memory in the heap. This changes later placements, so looking alone must not do it.
    pub(super) fn lock_settled(&self) -> SpinMutexGuard<'_, LaneState> {
        let mut guard = self.lock();
        let state = &mut *guard;
        state.recent.settle(release_to(&mut state.heap, &mut state.live));
        guard
    }

    #[cold]
    fn lock_contended(&self) -> SpinMutexGuard<'_, LaneState> {
        let mut tries = 0u32;
        loop {
            match tries {
                0..64 => std::hint::spin_loop(),
                64..256 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            tries = tries.saturating_add(1);
            if !self.state.is_locked()
                && let Some(state) = self.state.try_lock()
            {
                return state;
            }
        }
    }
}

/// Ends a retired buffer for good.
#[inline(always)]
fn release_to(heap: &mut Heap, live: &mut LiveBuffers) -> impl FnMut(Freed) {
    |freed| {
        live.forget(freed.address);
        heap.free(freed.block, freed.stamp);
    }
}

impl LaneState {
    /// Makes a buffer of a free block that fits, and returns its address.
    pub(super) fn place(&mut self, block: BlockId, request: Request, totals: &Totals) -> usize {
        let (block, address) = self.heap.cut(block, request.need);
        let live = self.admit(block, request, totals);
        self.live.insert(address, live);
        address
    }

    /// Makes a buffer in constant time, if a block is at hand.
    #[inline(always)]
    pub(super) fn place_at_once(&mut self, request: Request, totals: &Totals) -> Option<usize> {
        let need = request.need;
        if need.alignment == 1
            && !need.dedicated
            && let Some(freed) = self.recent.take(need.units, release_to(&mut self.heap, &mut self.live))
        {
            let live = self.admit(freed.block, request, totals);
            self.live.revive(freed.address, live);
            return Some(freed.address);
        }
        Some(self.place(self.heap.find(need)?, request, totals))
    }

    #[inline(always)]
    fn admit(&mut self, block: BlockId, request: Request, totals: &Totals) -> Live {
        let bytes = if request.counted { request.bytes } else { 0 };
        self.allocations += u64::from(request.counted);
        self.count(bytes as isize, totals);
        self.peak_live = self.peak_live.max(totals.live.load(Relaxed) + self.drift);
        Live { block, has_extras: false, is_padded: request.need.dedicated || !request.counted, bytes }
    }

    /// Frees an ordinary buffer of this lane for its own stream, at `stamp`. Otherwise nothing changes.
    #[inline(always)]
    pub(super) fn free_at_once(&mut self, address: usize, stamp: u64, totals: &Totals) -> bool {
        let Some(live) = self.live.retire(address) else { return false };
        self.count(-(live.bytes as isize), totals);
        let freed = Freed { block: live.block, units: live.bytes.div_ceil(UNIT) as u32, address, stamp };
        self.recent.free(freed, self.live.len(), release_to(&mut self.heap, &mut self.live));
        true
    }

    /// Makes a buffer of any free block that fits.
    pub(super) fn place_anywhere(&mut self, request: Request, totals: &Totals) -> Option<usize> {
        let block = self.heap.find(request.need).or_else(|| self.heap.search(request.need, u64::MAX))?;
        Some(self.place(block, request, totals))
    }

    #[inline(always)]
    fn count(&mut self, bytes: isize, totals: &Totals) {
        self.live_bytes = self.live_bytes.wrapping_add_signed(bytes);
        self.drift += bytes;
        if self.drift.abs() > self.most_drift {
            totals.live.fetch_add(std::mem::take(&mut self.drift), Relaxed);
        }
    }

    /// Ends a buffer, and takes its memory out of this lane.
    pub(super) fn take(&mut self, address: usize, totals: &Totals) -> Option<(Span, Extras)> {
        let live = self.live.remove(address)?;
        self.count(-(live.bytes as isize), totals);
        Some((self.heap.remove(live.block), self.extras.remove(&address).unwrap_or_default()))
    }

    pub(super) fn extras_mut(&mut self, address: usize) -> Option<&mut Extras> {
        self.live.give_extras(address).then(|| self.extras.entry(address).or_default())
    }

    /// Whether the pool may now have more idle memory than `most`. It writes only when this lane has more than
    /// it last told of.
    #[inline]
    pub(super) fn may_exceed(&mut self, most: usize, totals: &Totals) -> bool {
        self.heap.idle_bytes() > self.told_idle && self.tell_idle(totals) > most
    }

    pub(super) fn tell_idle(&mut self, totals: &Totals) -> usize {
        let change = self.heap.idle_bytes().wrapping_sub(self.told_idle);
        self.told_idle = self.heap.idle_bytes();
        totals.idle.fetch_add(change, Relaxed).wrapping_add(change)
    }
}

impl Inner {
    /// The lane of a stream that is not capturing. A new stream that got a dead one's handle gets a new lane.
    #[inline]
    pub(super) fn lane_of(&self, stream: StreamRef<'_>) -> Result<Arc<Lane>> {
        let id = if stream.raw() == RawStream::LEGACY { LEGACY_ID } else { stream.id(self.context())? };
        match self.lanes.get(&id).map(|lane| lane.clone()) {
            Some(lane) => Ok(lane),
            None => self.new_lane(id, stream),
        }
    }

    #[cold]
    fn new_lane(&self, id: u64, stream: StreamRef<'_>) -> Result<Arc<Lane>> {
        self.context().check()?;
        if stream.owner(self.context())? != self.context().raw() {
            return Err(Error::invalid(format!(
                "this stream belongs to another device or context than the pool, which is on device {}. Allocate and \
                 free on a stream of that device, and mark the buffer as used by this one.",
                self.context().ordinal()
            )));
        }
        if self.lanes.len() >= CROWD {
            self.collect_all();
        }
        Ok(self.lanes.entry(id).or_insert_with(|| Lane::new(Some(Handle::of(stream)))).clone())
    }

    /// The lane that a capturing stream had before, which cannot be asked for its id now. If that was another
    /// stream's with the same handle, it never gets another event, so what is put there waits for the context.
    pub(super) fn last_lane_of(&self, stream: StreamRef<'_>) -> Arc<Lane> {
        let handle = Some(Handle::of(stream));
        let lanes = self.lanes.iter().filter(|lane| lane.handle == handle).map(|lane| lane.clone());
        lanes.max_by_key(|lane| lane.number).unwrap_or_else(|| self.unknown.clone())
    }

    /// Every lane but the central one, oldest first.
    pub(super) fn stream_lanes(&self) -> Vec<Arc<Lane>> {
        let mut lanes: Vec<_> =
            self.lanes.iter().map(|lane| lane.clone()).chain([self.unknown.clone()]).collect();
        lanes.sort_by_key(|lane| lane.number);
        lanes
    }

    /// The central lane first; the others are listed only if they are reached.
    pub(super) fn all_lanes(&self) -> impl Iterator<Item = Arc<Lane>> {
        std::iter::once(self.central.clone()).chain(std::iter::once_with(|| self.stream_lanes()).flatten())
    }

    /// Forgets the lanes that have nothing and that nothing refers to.
    pub(super) fn drop_empty_lanes(&self) {
        let mut dropped = Vec::new();
        self.lanes.retain(|_, lane| {
            let is_empty = Arc::strong_count(lane) == 1 && lane.lock().heap.is_empty();
            if is_empty {
                dropped.push(lane.clone());
            }
            !is_empty
        });
        for lane in dropped {
            let LaneState { drift, peak_live, allocations, told_idle, .. } = *lane.lock();
            self.totals.live.fetch_add(drift, Relaxed);
            self.totals.idle.fetch_sub(told_idle, Relaxed);
            let mut central = self.central.lock();
            central.peak_live = central.peak_live.max(peak_live);
            central.allocations += allocations;
        }
    }
}
