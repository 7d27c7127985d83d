//! Allocating and freeing: plainly, in stream order, and in a capture.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use spin::mutex::SpinMutexGuard;

use super::Inner;
use super::lane::{Extras, Lane, LaneState};
use super::options::{AllocOptions, Request};
use super::parked::Wait;
use super::placement::{Span, UNIT};
use super::supply::Taker;
use crate::sys::{Capture, Context, CudaError, Event, StreamRef, not_forked};
use crate::{Error, Result};

/// Once in this many frees, a stream looks whether dismissed chunks can go back to the driver.
const HOUSEKEEPING: u64 = 64;

/// A stream, and its lane if it is bound.
#[derive(Clone, Copy)]
pub(super) struct On<'a> {
    pub(super) stream: StreamRef<'a>,
    pub(super) bound: Option<&'a Arc<Lane>>,
}

impl<'a> On<'a> {
    #[inline]
    pub(super) fn bare(stream: StreamRef<'a>) -> Self {
        Self { stream, bound: None }
    }
}

impl Inner {
    /// Allocates in the order of a stream, or for any stream. An empty buffer has the address zero.
    #[inline]
    pub(super) fn alloc(
        &self,
        bytes: usize,
        alignment: usize,
        options: &AllocOptions,
        on: Option<On<'_>>,
    ) -> Result<usize> {
        if let Some(On { stream, bound: Some(lane) }) = on
            && options.is_default()
            && alignment <= UNIT
            && let Some(address) = self.alloc_bound(bytes, lane, stream)
        {
            return Ok(address);
        }
        self.alloc_any(bytes, alignment, options, on)
    }

    /// The usual case of `alloc_any`, without what makes that slow: options, errors and searching.
    fn alloc_bound(&self, bytes: usize, lane: &Lane, stream: StreamRef<'_>) -> Option<usize> {
        let request = Request::ordinary(bytes).filter(|_| stream.is_running(self.context()))?;
        lane.lock().place_at_once(request, &self.totals)
    }

    fn alloc_any(
        &self,
        bytes: usize,
        alignment: usize,
        options: &AllocOptions,
        on: Option<On<'_>>,
    ) -> Result<usize> {
        not_forked()?;
        let Some(request) = options.request(bytes, alignment)? else { return Ok(0) };
        let address = match on {
            None => self.context().check().and_then(|()| self.allocate(request, Taker::Plain)),
            Some(On { stream, bound }) => match (stream.capture(self.context())?, bound) {
                (Capture::None, Some(lane)) => self.allocate(request, Taker::Stream(lane, stream)),
                (Capture::None, None) => self.alloc_bare(request, stream),
                (capture, _) => self.alloc_captured(request, stream, capture),
            },
        }?;
        if let Some(label) = &options.label {
            self.annotate(address, |extras| extras.label = Some(label.clone()))?;
        }
        Ok(address)
    }

    fn alloc_bare(&self, request: Request, stream: StreamRef<'_>) -> Result<usize> {
        self.allocate(request, Taker::Stream(&self.lane_of(stream)?, stream))
    }

    /// The graph may be launched anywhere, so it gets memory that no stream is still using.
    #[cold]
    fn alloc_captured(&self, request: Request, stream: StreamRef<'_>, capture: Capture) -> Result<usize> {
        let graph = (capture == Capture::Active).then(|| self.graph_of(stream)).transpose()?;
        let address = self.allocate(request, Taker::Capture)?;
        if let Some((id, wait)) = graph {
            self.annotate(address, |extras| {
                extras.born_in = Some(id);
                extras.wait_for(wait);
            })?;
        }
        Ok(address)
    }

    pub(super) fn annotate(&self, address: usize, change: impl FnOnce(&mut Extras)) -> Result<()> {
        let lane = self.home_of(address)?;
        let changed = lane.lock().extras_mut(address).map(change);
        changed.ok_or(Error::UnknownPointer { address })
    }

    /// The lane that has the buffer which starts at `address`.
    pub(super) fn home_of(&self, address: usize) -> Result<Arc<Lane>> {
        self.all_lanes().find(|lane| lane.lock().live.get(address).is_some()).ok_or_else(|| {
            match self.buffer_at(address) {
                Some(buffer) => Error::InteriorPointer { address, start: buffer.address },
                None => Error::UnknownPointer { address },
            }
        })
    }

    #[inline]
    fn tell_watchers(&self, address: usize) {
        #[cold]
        fn tell(pool: &Inner, address: usize) {
            if let Some(buffer) = pool.buffer_at(address).filter(|buffer| buffer.address == address) {
                pool.watchers.buffer_freeing(address, buffer.bytes);
            }
        }
        if self.watchers.any() {
            tell(self, address);
        }
    }

    /// Ends a buffer. Of two threads that free it at once, one gets an error.
    fn take(&self, home: &Lane, address: usize) -> Result<(Span, Extras)> {
        let mut state = home.lock();
        if state.extras.get(&address).is_some_and(|extras| extras.claimed) {
            return Err(Error::invalid(format!(
                "{address:#x} is a group's workspace. Free it as a workspace."
            )));
        }
        state.take(address, &self.totals).ok_or(Error::UnknownPointer { address })
    }

    /// **Blocking.** If it fails, the buffer is still live.
    pub(super) fn free(&self, address: usize) -> Result<()> {
        not_forked()?;
        if address == 0 {
            return Ok(());
        }
        let called = self.device.gpu.waits.now();
        let home = self.home_of(address)?;
        self.wait_for(Some(called))?;
        self.tell_watchers(address);
        let (span, mut extras) = self.take(&home, address)?;
        extras.users.clear();
        self.give(span.stamped(0), &self.central, extras.into_waits());
        self.unpark();
        self.shed(true);
        Ok(())
    }

    /// Frees a buffer whose GPU work is unknown. Its memory is reused only after the next wait for the context.
    pub(super) fn abandon(&self, address: usize) -> Result<()> {
        not_forked()?;
        let (span, extras) = self.take(&*self.home_of(address)?, address)?;
        let stamp = self.unknown.lock().timeline.tick();
        self.give(span.stamped(stamp), &self.unknown, extras.into_waits());
        Ok(())
    }

    /// If it fails, the buffer is still live.
    #[inline]
    pub(super) fn free_on(&self, address: usize, on: On<'_>) -> Result<()> {
        match on.bound {
            Some(lane) if self.free_bound(address, lane, on.stream) => Ok(()),
            _ => self.free_any(address, on),
        }
    }

    /// The usual case of `free_any`. False if it has done nothing.
    fn free_bound(&self, address: usize, lane: &Lane, stream: StreamRef<'_>) -> bool {
        if self.watchers.any() || !stream.is_running(self.context()) {
            return false;
        }
        let mut state = lane.lock();
        let stamp = state.timeline.tick();
        self.free_at_once(state, address, stamp)
    }

    fn free_any(&self, address: usize, On { stream, bound }: On<'_>) -> Result<()> {
        not_forked()?;
        if address == 0 {
            return Ok(());
        }
        let capture = match stream.capture(self.context()) {
            Ok(capture) => capture,
            Err(error) => return self.free_at_exit(address, error),
        };
        self.tell_watchers(address);
        if capture != Capture::None {
            return self.free_captured(address, On { stream, bound }, capture);
        }
        let lane = bound.map_or_else(|| self.lane_of(stream), |lane| Ok(lane.clone()))?;
        let mut state = lane.lock();
        // Among many buffers its place is a cache miss, which recording an event can hide.
        state.live.prefetch(address);
        let stamp = state.timeline.stamp(self.context(), stream)?;
        match self.free_at_once(state, address, stamp) {
            true => Ok(()),
            false => self.move_into(address, &lane, stamp),
        }
    }

    /// Exit handlers and static destructors free after the driver has shut down, when no work is left to order after.
    /// At any other time the stream's `error` stands.
    #[cold]
    fn free_at_exit(&self, address: usize, error: Error) -> Result<()> {
        match self.context().cuda().context_current() {
            Err(CudaError { code: CudaError::DEINITIALIZED, .. }) => self.free(address),
            _ => Err(error),
        }
    }

    /// Frees an ordinary buffer of the locked lane, if it is one, and sees to the bound on idle memory.
    #[inline(always)]
    fn free_at_once(&self, mut state: SpinMutexGuard<'_, LaneState>, address: usize, stamp: u64) -> bool {
        if !state.free_at_once(address, stamp, &self.totals) {
            return false;
        }
        if state.may_exceed(self.max_idle, &self.totals) {
            drop(state);
            self.shed(false);
        } else if state.timeline.clock().is_multiple_of(HOUSEKEEPING) && self.any_leaving.load(Relaxed) {
            drop(state);
            self.release_leaving(false);
        }
        true
    }

    /// Frees a buffer that another lane has, or that has more to wait for.
    #[inline(never)]
    fn move_into(&self, address: usize, lane: &Arc<Lane>, stamp: u64) -> Result<()> {
        let home = self.home_of(address)?;
        let (span, mut extras) = self.take(&home, address)?;
        extras.users.retain(|user| !Arc::ptr_eq(user, lane));
        if self.give(span.stamped(stamp), lane, extras.into_waits()) {
            self.shed(false);
        }
        Ok(())
    }

    /// Nothing can be recorded now. Work from before the capture is covered by the stream's next event.
    #[cold]
    fn free_captured(&self, address: usize, on: On<'_>, capture: Capture) -> Result<()> {
        let home = self.home_of(address)?;
        let (id, graph) = (capture == Capture::Active).then(|| self.graph_of(on.stream)).transpose()?.unzip();
        let (span, mut extras) = self.take(&home, address)?;
        graph.into_iter().for_each(|wait| extras.wait_for(wait));
        if id.is_some() && extras.born_in == id {
            self.give(span.stamped(0), &self.central, extras.into_waits());
        } else {
            let lane = on.bound.cloned().unwrap_or_else(|| self.last_lane_of(on.stream));
            let stamp = lane.lock().timeline.tick();
            self.give(span.stamped(stamp), &lane, extras.into_waits());
        }
        Ok(())
    }

    /// Keeps a buffer's memory from being reused before `stream` has finished with it.
    pub(super) fn mark_used(&self, address: usize, stream: StreamRef<'_>) -> Result<()> {
        not_forked()?;
        if address == 0 {
            return Ok(());
        }
        self.home_of(address)?;
        let context = self.context();
        let wait = match stream.capture(context)? {
            Capture::Active => self.graph_of(stream)?.1,
            Capture::Barred => Wait::Stamp(self.unknown.clone(), self.unknown.lock().timeline.tick()),
            Capture::None if stream.owner(context)? == context.raw() => {
                let lane = self.lane_of(stream)?;
                let mut state = lane.lock();
                if state.timeline.is_bound() {
                    drop(state);
                    return self.annotate(address, |extras| {
                        extras.users.retain(|user| !Arc::ptr_eq(user, &lane));
                        extras.users.push(lane);
                    });
                }
                let stamp = state.timeline.stamp(context, stream)?;
                drop(state);
                Wait::Stamp(lane, stamp)
            }
            Capture::None => {
                let event = Event::new(&Context::of_stream(context, stream)?)?;
                event.record(stream)?;
                Wait::Event(event)
            }
        };
        self.annotate(address, |extras| extras.wait_for(wait))
    }

    /// Keeps a buffer's memory from being reused while the graph that `stream` is capturing lives.
    pub(super) fn tie_to_graph(&self, address: usize, stream: StreamRef<'_>) -> Result<()> {
        not_forked()?;
        if stream.capture(self.context())? != Capture::Active {
            return Err(Error::invalid(
                "this stream is not capturing, so there is no graph to tie to. Call this between the beginning and the end of the capture.",
            ));
        }
        self.mark_used(address, stream)
    }
}
