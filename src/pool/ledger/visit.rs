//! Taking from one lane what it can spare, once its stream has been asked how far it has got.
//!
//! That is its finished idle chunks, and its other finished blocks only if it has more than half as much free as live.
//! Busy streams would otherwise cut each other's chunks into scraps.

use super::free::FreeMemory;
use super::timeline::Cover;
use super::waiting::Cause;
use crate::pool::lane::LaneId;

/// Which of other lanes' finished blocks a visit takes, besides their idle chunks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Greed {
    Nothing,
    /// Those of lanes that have more than half as much free as live. Busy streams that took each other's last spare
    /// blocks would cut their chunks into scraps, and miss in turn for ever.
    Surplus,
    All,
}

pub(in crate::pool) struct Visit {
    lane: LaneId,
    greed: Greed,
    /// The lane's events that are worth asking about, which the visitor does with no lock held.
    pub(in crate::pool) covers: Vec<Cover>,
}

impl Visit {
    /// Turns to the next lane on offer. The visitor's own lane, `home`, only has its waiting memory moved on.
    pub(super) fn begin(free: &mut FreeMemory, home: LaneId, greed: Greed) -> Option<Self> {
        let lane = free.streams.next_offer()?;
        let mut visit =
            Self { lane, greed: if lane == home { Greed::Nothing } else { greed }, covers: Vec::new() };
        if free.waiting.has(Cause::Stream(lane))
            || (visit.greed != Greed::Nothing && (free.holds_back(lane) || visit.may_gather(free)))
        {
            visit.covers = free.streams.covers(lane).cloned().collect();
        }
        Some(visit)
    }

    fn may_gather(&self, free: &FreeMemory) -> bool {
        let lane = free.lanes.lock(self.lane);
        let (held, live) = (lane.heap().bytes(), lane.stats().live_bytes);
        self.greed == Greed::All || held >= live + live / 2
    }

    /// The stream has got as far as `stamp`. Says whether the lane has more on offer.
    pub(super) fn end(&self, free: &mut FreeMemory, stamp: u64) -> bool {
        let id = self.lane;
        free.finish(id, stamp);
        // The lane may have passed to a capture meanwhile.
        if self.greed == Greed::Nothing || free.streams.graph_of(id).is_some() {
            return true;
        }
        let may_gather = self.may_gather(free);
        free.share_idle(id);
        if may_gather && free.streams.is_ripe(id) {
            free.gather(id);
        }
        let has_more = free.holds_back(id) || {
            let lane = free.lanes.lock(id);
            let has_blocks =
                lane.heap().free_blocks().next().is_some() || lane.recent_spans().next().is_some();
            may_gather && (has_blocks || lane.heap().bytes() == 0)
        };
        if has_more && free.streams.covers(id).next().is_some() {
            return true;
        }
        // An active stream's next event offers the lane again, and so does a wait for the context. Any other's next free does.
        let is_active = {
            let mut lane = free.lanes.lock(id);
            lane.is_active() || {
                lane.make_eager();
                false
            }
        };
        free.streams.withdraw(id, has_more || is_active);
        if !is_active {
            free.retire_if_empty(id);
        }
        false
    }
}
