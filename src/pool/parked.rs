//! Memory that is free but may not be used yet, because a graph, further streams or an importer still have it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Inner;
use super::lane::{Extras, Lane};
use super::placement::Span;
use crate::Result;
use crate::sys::{Context, CudaError, Event, StreamRef};

pub(super) enum Wait {
    /// Set when a graph and all its executables are gone.
    Graph(Arc<AtomicBool>),
    Event(Event),
    Stamp(Arc<Lane>, u64),
    /// Never over: nothing tells us when another process has finished with an exported chunk.
    Importers,
}

impl Wait {
    pub(super) fn is_over(&self, context: &Context) -> bool {
        match self {
            Self::Graph(dead) => dead.load(Ordering::Acquire),
            Self::Event(event) => event.is_finished().unwrap_or(false),
            Self::Stamp(lane, stamp) => lane.lock().timeline.poll(context, *stamp),
            Self::Importers => false,
        }
    }

    pub(super) fn is_live_graph(&self) -> bool {
        matches!(self, Self::Graph(dead) if !dead.load(Ordering::Acquire))
    }

    /// Makes `stream` wait for this, and says whether that was possible.
    fn order_before(&self, context: &Context, stream: StreamRef<'_>) -> Result<bool> {
        match self {
            Self::Graph(_) => Ok(!self.is_live_graph()),
            // Another context's work must not hide behind a stamp, which waiting for ours alone finishes.
            Self::Event(event) => event.synchronize().map(|()| true),
            Self::Stamp(lane, stamp) => {
                Ok(lane.lock().timeline.order_before(context, *stamp, stream)? >= *stamp)
            }
            Self::Importers => Ok(false),
        }
    }
}

pub(super) struct Parked {
    /// Stamped on the clock of `lane`.
    pub(super) span: Span,
    pub(super) lane: Arc<Lane>,
    pub(super) waits: Vec<Wait>,
}

impl Parked {
    pub(super) fn is_exposed(&self) -> bool {
        self.waits.iter().any(|wait| matches!(wait, Wait::Importers))
    }
}

impl Extras {
    /// All that a buffer which is freed now has to wait for.
    pub(super) fn into_waits(self) -> Vec<Wait> {
        let stamps = self.users.into_iter().map(|lane| {
            let mut state = lane.lock();
            let stamp =
                if state.timeline.is_bound() { state.timeline.tick() } else { state.timeline.clock() };
            drop(state);
            Wait::Stamp(lane, stamp)
        });
        self.waits.into_iter().chain(stamps).collect()
    }

    /// Adds a wait, and drops those that have become pointless.
    pub(super) fn wait_for(&mut self, wait: Wait) {
        self.waits.retain(|known| match (known, &wait) {
            (Wait::Graph(known), Wait::Graph(new)) if Arc::ptr_eq(known, new) => false,
            (Wait::Stamp(known, _), Wait::Stamp(new, _)) => !Arc::ptr_eq(known, new),
            (Wait::Importers, Wait::Importers) => false,
            (Wait::Graph(_), _) => known.is_live_graph(),
            (Wait::Event(event), Wait::Event(_)) => !event.is_finished().unwrap_or(false),
            _ => true,
        });
        self.waits.push(wait);
    }
}

impl Inner {
    /// Gives freed memory to `lane`, once `waits` are over. Says whether the pool may have too much idle.
    pub(super) fn give(&self, span: Span, lane: &Arc<Lane>, mut waits: Vec<Wait>) -> bool {
        waits.retain(|wait| !wait.is_over(self.context()));
        if !waits.is_empty() {
            self.parked.lock().push(Parked { span, lane: lane.clone(), waits });
            return false;
        }
        let mut state = lane.lock();
        state.heap.add(span);
        state.may_exceed(self.max_idle, &self.totals)
    }

    /// Hands on whatever has finished waiting.
    pub(super) fn unpark(&self) {
        let mut parked = std::mem::take(&mut *self.parked.lock());
        for Parked { span, lane, waits } in parked.extract_if(.., |parked| !parked.is_exposed()) {
            self.give(span, &lane, waits);
        }
        if !parked.is_empty() {
            self.release_exposed(parked);
        }
    }

    /// Takes one parked span that `stream` can be made to wait for, and makes it wait.
    pub(super) fn take_parked(&self, stream: StreamRef<'_>) -> Result<Option<Span>> {
        let mut parked = std::mem::take(&mut *self.parked.lock());
        let order = |parked: &Parked| -> Result<bool> {
            let own = Wait::Stamp(parked.lane.clone(), parked.span.stamp);
            let mut all = parked.waits.iter().chain([&own]);
            all.try_fold(true, |possible, wait| Ok(possible && wait.order_before(self.context(), stream)?))
        };
        let candidates = (parked.iter().enumerate())
            .filter(|(_, parked)| !parked.is_exposed() && !parked.waits.iter().any(Wait::is_live_graph));
        let found = candidates
            .map(|(index, parked)| order(parked).map(|ordered| ordered.then_some(index)))
            .find_map(Result::transpose);
        let span = found.transpose().map(|index| index.map(|index| parked.remove(index).span));
        self.parked.lock().append(&mut parked);
        span
    }

    /// The id of the capture that `stream` is in, and a wait for the end of its graph.
    pub(super) fn graph_of(&self, stream: StreamRef<'_>) -> Result<(u64, Wait)> {
        let broken = CudaError::new("cuStreamGetCaptureInfo", CudaError::STREAM_CAPTURE_INVALIDATED);
        let capture = stream.capture_info(self.context())?.ok_or(broken)?;
        if let Some(dead) = self.graphs.lock().get(&capture.id) {
            return Ok((capture.id, Wait::Graph(dead.clone())));
        }
        let dead = Arc::new(AtomicBool::new(false));
        let flag = dead.clone();
        stream.on_graph_death(self.context(), Box::new(move || flag.store(true, Ordering::Release)))?;
        let mut graphs = self.graphs.lock();
        graphs.retain(|_, dead| !dead.load(Ordering::Acquire));
        graphs.insert(capture.id, dead.clone());
        Ok((capture.id, Wait::Graph(dead)))
    }
}
