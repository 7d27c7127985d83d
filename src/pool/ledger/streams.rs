//! What the ledger knows of each lane: whose it is, how far its stream has got, and whether it has something to offer.
//!
//! A lane that has recorded an event is on offer. A miss visits the lanes on offer in turn, and gives up after eight
//! that are still busy. A lane with nothing left is withdrawn until its next event, so no call looks at all lanes.
//!
//! A capture's lane is found by its stream's handle, because asking for the id would break the capture. A new stream
//! can inherit that handle, so each free records a captured event, and each later call on the lane waits for it. That
//! adds no node to the graph.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::timeline::{Cover, Timeline};
use super::waiting::Wait;
use crate::pool::lane::{CENTRAL, LaneId, Lanes};
use crate::pool::streams::{Handle, StreamKey, Tether};
use crate::sys::Event;

/// Of how many streams without a lane the frees are remembered.
const MOST_REMEMBERED: usize = 1024;

/// Whose a lane is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum User {
    Stream(u64),
    /// One stream in one capture.
    Capture(u64, Handle),
}

#[derive(Default)]
struct LaneRecord {
    user: Option<(User, Handle)>,
    /// Its stream is of another context, so waiting for ours says nothing about it.
    is_foreign: bool,
    is_on_offer: bool,
    timeline: Timeline,
    /// The latest stamp that a wait names. Until that has finished, the lane cannot pass to another stream.
    named: u64,
    /// How many events are being recorded for it. A lane that passed on meanwhile could count their stamps as finished.
    pins: u32,
    /// For a capture's lane, the captured event that follows all its frees.
    captured_frees: Option<Arc<Event>>,
    /// How far its stream had got when others last took its finished blocks.
    harvested: Option<u64>,
    /// While its stream is bound, with the number of bindings.
    tether: Option<(Arc<Tether>, usize)>,
}

pub(in crate::pool) struct Streams {
    /// By lane.
    records: Vec<LaneRecord>,
    by_user: FxHashMap<User, LaneId>,
    by_handle: FxHashMap<Handle, LaneId>,
    /// For each capture whose graph lives, its lanes and the token that its end is announced with.
    graphs: FxHashMap<u64, (u64, Vec<LaneId>)>,
    unused_lanes: Vec<LaneId>,
    /// The frees of streams whose lanes were retired. One that often has no memory could never earn lazy frees otherwise.
    past_frees: FxHashMap<u64, u64>,
    unused_events: Vec<Arc<Event>>,
    /// The lanes that may have memory for others, and the last of them that was visited.
    offers: BTreeSet<LaneId>,
    cursor: LaneId,
    /// The lanes whose memory has no event, and so can be offered again only after a wait for the context.
    dormant: BTreeSet<LaneId>,
    /// A wait for the context has covered the stamps up to this one.
    waited: u64,
}

impl Default for Streams {
    fn default() -> Self {
        Self {
            records: vec![LaneRecord::default()],
            by_user: FxHashMap::default(),
            by_handle: FxHashMap::default(),
            graphs: FxHashMap::default(),
            unused_lanes: Vec::new(),
            past_frees: FxHashMap::default(),
            unused_events: Vec::new(),
            offers: BTreeSet::new(),
            cursor: CENTRAL,
            dormant: BTreeSet::new(),
            waited: 0,
        }
    }
}

impl Streams {
    fn record(&self, lane: LaneId) -> &LaneRecord {
        &self.records[lane as usize]
    }

    fn record_mut(&mut self, lane: LaneId) -> &mut LaneRecord {
        &mut self.records[lane as usize]
    }

    fn open(&mut self, lanes: &Lanes, user: User, handle: Handle, is_foreign: bool) -> LaneId {
        let lane = self.unused_lanes.pop().unwrap_or_else(|| {
            self.records.push(LaneRecord::default());
            lanes.add()
        });
        let record = self.record_mut(lane);
        (record.user, record.is_foreign) = (Some((user, handle)), is_foreign);
        self.by_user.insert(user, lane);
        lane
    }

    /// The lane of a stream that is not capturing. A new stream that got a dead one's handle gets a new lane.
    pub(super) fn lane_of_stream(&mut self, lanes: &Lanes, key: StreamKey) -> LaneId {
        let lane = self.find(key).unwrap_or_else(|| {
            let lane = self.open(lanes, User::Stream(key.id), key.handle, key.is_foreign);
            let frees = self.past_frees.remove(&key.id).unwrap_or(0);
            lanes.lock(lane).assign((!key.is_foreign).then_some(key.id), frees, &lanes.counters);
            self.by_handle.insert(key.handle, lane);
            lane
        });
        lanes.hint(key.id, lane);
        lane
    }

    pub(in crate::pool) fn find(&self, key: StreamKey) -> Option<LaneId> {
        self.by_user.get(&User::Stream(key.id)).copied()
    }

    /// The lane that a capturing stream had before, as it cannot be asked for its id now. If that was another stream's
    /// with the same handle, it gets no more events, so what waits for it waits for the context.
    pub(in crate::pool) fn last_lane_of(&self, handle: Handle) -> LaneId {
        self.by_handle.get(&handle).copied().filter(|&lane| !self.is_foreign(lane)).unwrap_or(CENTRAL)
    }

    /// The lane of a stream in a capture whose graph is [watched](Self::watch_graph).
    pub(super) fn lane_of_capture(&mut self, lanes: &Lanes, graph: u64, handle: Handle) -> LaneId {
        let user = User::Capture(graph, handle);
        self.by_user.get(&user).copied().unwrap_or_else(|| {
            let lane = self.open(lanes, user, handle, false);
            self.graphs.entry(graph).or_default().1.push(lane);
            lane
        })
    }

    pub(in crate::pool) fn captured_frees(&self, graph: u64, handle: Handle) -> Option<Arc<Event>> {
        self.record(*self.by_user.get(&User::Capture(graph, handle))?).captured_frees.clone()
    }

    pub(in crate::pool) fn set_captured_frees(&mut self, lane: LaneId, event: Arc<Event>) {
        self.record_mut(lane).captured_frees = Some(event);
    }

    pub(super) fn pin(&mut self, lane: LaneId) {
        self.record_mut(lane).pins += 1;
    }

    pub(in crate::pool) fn unpin(&mut self, lane: LaneId) {
        self.record_mut(lane).pins -= 1;
        self.offer(lane);
    }

    /// The id of the stream that a lane belongs to.
    pub(super) fn stream_of(&self, lane: LaneId) -> Option<u64> {
        if let Some((User::Stream(id), _)) = self.record(lane).user { Some(id) } else { None }
    }

    /// The capture that a lane belongs to.
    pub(in crate::pool) fn graph_of(&self, lane: LaneId) -> Option<u64> {
        if let Some((User::Capture(graph, _), _)) = self.record(lane).user { Some(graph) } else { None }
    }

    pub(in crate::pool) fn is_watched(&self, graph: u64) -> bool {
        self.graphs.contains_key(&graph)
    }

    pub(in crate::pool) fn watch_graph(&mut self, graph: u64, token: u64) {
        self.graphs.entry(graph).or_insert((token, Vec::new()));
    }

    /// Returns the graph's lanes, unless the token is of an attempt to watch it that failed or came second.
    pub(super) fn end_graph(&mut self, graph: u64, token: u64) -> Option<Vec<LaneId>> {
        self.graphs.get(&graph).filter(|known| known.0 == token)?;
        Some(self.graphs.remove(&graph)?.1)
    }

    /// Keeps an empty lane for another stream, unless something may still refer to it.
    pub(super) fn retire(&mut self, lanes: &Lanes, lane: LaneId) {
        let record = self.record(lane);
        let is_needed = record.tether.is_some()
            || record.pins > 0
            || record.named > self.finished(lane)
            || self.graph_of(lane).is_some_and(|graph| self.is_watched(graph));
        let Some((user, handle)) = record.user.filter(|_| !is_needed) else { return };
        // A wait that names this lane must stay over, even if the next stream is of another context.
        self.finish(lane, self.finished(lane));
        (self.record_mut(lane).user, self.record_mut(lane).harvested) = (None, None);
        self.by_user.remove(&user);
        self.unused_events.extend(self.records[lane as usize].captured_frees.take());
        if self.by_handle.get(&handle) == Some(&lane) {
            self.by_handle.remove(&handle);
        }
        let frees = lanes.lock(lane).assign(None, 0, &lanes.counters);
        if self.past_frees.len() == MOST_REMEMBERED {
            self.past_frees.clear();
        }
        if let User::Stream(id) = user {
            self.past_frees.insert(id, frees);
        }
        self.withdraw(lane, false);
        self.dormant.remove(&lane);
        self.unused_lanes.push(lane);
    }

    /// How many streams and captures have a lane.
    pub(in crate::pool) fn count(&self) -> usize {
        self.by_user.len()
    }

    pub(in crate::pool) fn is_foreign(&self, lane: LaneId) -> bool {
        self.record(lane).is_foreign
    }

    /// The latest stamp of a lane that is known to have finished.
    pub(in crate::pool) fn finished(&self, lane: LaneId) -> u64 {
        let record = self.record(lane);
        record.timeline.finished().max(if record.is_foreign { 0 } else { self.waited })
    }

    pub(in crate::pool) fn is_over(&self, wait: Wait) -> bool {
        match wait {
            Wait::Graph(graph) => !self.is_watched(graph),
            Wait::Stream(lane, stamp) => stamp <= self.finished(lane),
        }
    }

    /// A wait for a lane's stream that stays meaningful wherever it is kept.
    pub(super) fn wait_for(&mut self, lane: LaneId, stamp: u64) -> Wait {
        self.record_mut(lane).named = self.record(lane).named.max(stamp);
        Wait::Stream(lane, stamp)
    }

    /// The events of a lane that are not known to have finished, oldest first.
    pub(in crate::pool) fn covers(&self, lane: LaneId) -> impl DoubleEndedIterator<Item = &Cover> {
        let finished = self.finished(lane);
        self.record(lane).timeline.covers().iter().filter(move |cover| cover.stamp > finished)
    }

    /// The first event that covers a stamp which has not finished.
    pub(in crate::pool) fn cover_of(&self, lane: LaneId, stamp: u64) -> Option<&Cover> {
        self.covers(lane).find(|cover| cover.stamp >= stamp)
    }

    pub(super) fn add_cover(&mut self, lane: LaneId, cover: Cover) {
        self.finish(lane, self.finished(lane));
        let needless = self.record_mut(lane).timeline.add(cover);
        self.unused_events.extend(needless.filter(|_| !self.records[lane as usize].is_foreign));
    }

    pub(super) fn finish(&mut self, lane: LaneId, stamp: u64) {
        let record = &mut self.records[lane as usize];
        let is_ours = !record.is_foreign;
        self.unused_events.extend(record.timeline.finish(stamp).filter(|_| is_ours));
    }

    pub(super) fn finish_all(&mut self, stamp: u64) {
        self.waited = self.waited.max(stamp);
        std::mem::take(&mut self.dormant).into_iter().for_each(|lane| self.offer(lane));
    }

    /// An event of the pool's context that no thread is asking about, to be recorded again.
    pub(in crate::pool) fn unused_event(&mut self) -> Option<Arc<Event>> {
        let position = self.unused_events.iter().rposition(|event| Arc::strong_count(event) == 1)?;
        Some(self.unused_events.swap_remove(position))
    }

    /// Gives up the events that are not needed, for the caller to destroy after unlocking.
    pub(in crate::pool) fn take_unused_events(&mut self) -> Vec<Arc<Event>> {
        (0..self.records.len() as LaneId).for_each(|lane| self.finish(lane, self.finished(lane)));
        std::mem::take(&mut self.unused_events)
    }

    pub(super) fn offer(&mut self, lane: LaneId) {
        if lane != CENTRAL && !std::mem::replace(&mut self.record_mut(lane).is_on_offer, true) {
            self.offers.insert(lane);
            self.dormant.remove(&lane);
        }
    }

    /// Stops visiting a lane until it is offered again, or if it `is_dormant`, until the next wait for the context.
    pub(super) fn withdraw(&mut self, lane: LaneId, is_dormant: bool) {
        self.record_mut(lane).is_on_offer = false;
        self.offers.remove(&lane);
        self.dormant.extend(is_dormant.then_some(lane));
    }

    pub(super) fn dormant(&self) -> usize {
        self.dormant.len()
    }

    pub(in crate::pool) fn offers(&self) -> usize {
        self.offers.len()
    }

    /// The lanes that are on offer take turns.
    pub(super) fn next_offer(&mut self) -> Option<LaneId> {
        self.cursor = *self.offers.range(self.cursor + 1..).next().or(self.offers.first())?;
        Some(self.cursor)
    }

    /// Whether a lane can have finished blocks that it did not have when this was last asked.
    pub(super) fn is_ripe(&mut self, lane: LaneId) -> bool {
        let finished = Some(self.finished(lane));
        std::mem::replace(&mut self.record_mut(lane).harvested, finished) != finished
    }

    /// The lane has got blocks that may have finished already.
    pub(super) fn note_gift(&mut self, lane: LaneId) {
        self.record_mut(lane).harvested = None;
        self.offer(lane);
    }

    pub(in crate::pool) fn tether(&self, lane: LaneId) -> Option<&Arc<Tether>> {
        self.record(lane).tether.as_ref().map(|(tether, _)| tether)
    }

    /// Counts a binding. The first one's tether serves them all.
    pub(in crate::pool) fn bind(&mut self, lane: LaneId, tether: &Arc<Tether>) {
        self.record_mut(lane).tether.get_or_insert_with(|| (tether.clone(), 0)).1 += 1;
    }

    /// Returns the tether after its last binding.
    pub(in crate::pool) fn unbind(&mut self, key: StreamKey) -> Option<Arc<Tether>> {
        let tether = &mut self.record_mut(self.find(key)?).tether;
        tether.as_mut()?.1 -= 1;
        Some(tether.take_if(|(_, bindings)| *bindings == 0)?.0)
    }
}
