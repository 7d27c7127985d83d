//! Getting back what streams hold: waiting for their work, and gathering the blocks that have finished.

use std::sync::Arc;

use super::Inner;
use super::lane::Lane;
use crate::Result;
use crate::device::Moment;
use crate::sys::CudaError;

impl Inner {
    /// **Blocking.** Waits for every context that can use the memory, which finishes all stamps so far.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.wait_for(None)
    }

    /// **Blocking.** As `synchronize`, but given a moment, for the work before that. It may then share another
    /// thread's wait, and finish no stamps.
    pub(super) fn wait_for(&self, moment: Option<Moment>) -> Result<()> {
        let stamp = |lane: Arc<Lane>| {
            let clock = lane.lock().timeline.clock();
            (lane, clock)
        };
        let mut stamps: Vec<_> = self.stream_lanes().into_iter().map(stamp).collect();
        let waits = &self.device.gpu.waits;
        let is_own =
            waits.wait_for(moment.unwrap_or_else(|| waits.now()), || self.context().synchronize())?;
        if !is_own && moment.is_some() {
            stamps.clear();
        }
        for &peer in &self.source.peers {
            let is_active = match self.context().cuda().primary_active(peer) {
                Err(CudaError { code: CudaError::DEINITIALIZED, .. }) => false,
                state => state?,
            };
            if is_active {
                self.device.runtime.device(peer as usize)?.context().synchronize()?;
            }
        }
        stamps.into_iter().for_each(|(lane, stamp)| lane.lock().timeline.finish(stamp));
        Ok(())
    }

    /// **Blocking.** As `synchronize`, for every pool in this one's context.
    pub(super) fn synchronize_neighbours(&self) -> Result<()> {
        let pools = self.device.runtime.pools();
        let mut neighbours = pools.iter().filter(|pool| pool.context().raw() == self.context().raw());
        neighbours.try_for_each(|pool| pool.synchronize())
    }

    /// Moves every block that is known to be finished to the central lane.
    pub(super) fn collect_all(&self) {
        self.unpark();
        self.stream_lanes().iter().for_each(|lane| self.collect(lane, false));
        self.drop_empty_lanes();
    }

    pub(super) fn collect(&self, lane: &Lane, only_if_idle: bool) {
        let spans = {
            let mut state = lane.lock_settled();
            if state.heap.free_blocks().next().is_none() {
                return;
            }
            let clock = state.timeline.clock();
            if !state.timeline.poll(self.context(), clock) && only_if_idle {
                return;
            }
            state.demand.note_loss();
            let finished = state.timeline.finished();
            state.heap.drain(finished)
        };
        let mut central = self.central.lock();
        spans.into_iter().for_each(|span| central.heap.add(span.stamped(0)));
        central.tell_idle(&self.totals);
    }

    /// Gives the driver all that is idle and finished.
    pub(super) fn release_idle(&self, kept_too: bool, may_block: bool) {
        self.collect_all();
        self.dismiss_idle(0, kept_too);
        self.release_leaving(may_block);
    }
}
