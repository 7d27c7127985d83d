//! How far a stream has got through the frees that were queued on it.
//!
//! Each free takes a stamp from the stream's clock. An event recorded on the stream covers all stamps so far. Two
//! events suffice: one is recorded again and again, while the other is left alone until it finishes, so that
//! progress shows even on a stream that is never idle.

use crate::Result;
use crate::sys::{AsStream, Capture, Context, Event, SharedStream, StreamRef};

struct Mark {
    stamp: u64,
    event: Event,
}

#[derive(Default)]
pub(super) struct Timeline {
    clock: u64,
    /// All work queued before the frees up to this stamp has finished.
    finished: u64,
    latest: Option<Mark>,
    resting: Option<Mark>,
    /// The stream, while it is known to stay alive. Events can then be recorded late, when someone needs one.
    bound: Option<SharedStream>,
    bindings: usize,
}

impl Timeline {
    #[inline]
    pub(super) fn clock(&self) -> u64 {
        self.clock
    }

    pub(super) fn finished(&self) -> u64 {
        self.finished
    }

    pub(super) fn is_bound(&self) -> bool {
        self.bound.is_some()
    }

    /// A stamp for the work queued so far, with no event for it yet.
    #[inline]
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A stamp for the work queued so far on `stream`, which is not capturing, that outlives the stream.
    #[inline]
    pub(super) fn stamp(&mut self, context: &Context, stream: StreamRef<'_>) -> Result<u64> {
        if self.bound.is_none() {
            self.record(context, stream, self.clock + 1)?;
        }
        Ok(self.tick())
    }

    fn record(&mut self, context: &Context, stream: StreamRef<'_>, stamp: u64) -> Result<()> {
        let mark = match &mut self.latest {
            Some(mark) => mark,
            empty => empty.insert(Mark { stamp: 0, event: Event::new(context)? }),
        };
        mark.event.record_again(stream)?;
        mark.stamp = stamp;
        Ok(())
    }

    pub(super) fn bind(&mut self, stream: SharedStream) {
        self.bindings += 1;
        self.bound.get_or_insert(stream);
    }

    /// Returns the stream after its last binding, to be dropped outside the lock.
    pub(super) fn unbind(&mut self, context: &Context) -> Option<SharedStream> {
        self.bindings -= 1;
        if self.bindings > 0 {
            return None;
        }
        // Buffers that were marked as used here and are freed later go by this last stamp.
        let stamp = self.tick();
        self.cover(context, stamp);
        self.bound.take()
    }

    fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.resting.iter().chain(&self.latest)
    }

    /// Records an event for `stamp` on a bound stream, if there is none and the stream is not capturing.
    fn cover(&mut self, context: &Context, stamp: u64) {
        if stamp <= self.finished || self.marks().any(|mark| mark.stamp >= stamp) {
            return;
        }
        let Some(stream) = self.bound.clone().filter(|_| context.check().is_ok()) else { return };
        let is_running = || stream.as_stream().capture(context).is_ok_and(|capture| capture == Capture::None);
        // Its thread may begin a capture at any moment. An event caught in that adds no node, and is never queried.
        if is_running() && self.record(context, stream.as_stream(), self.clock).is_ok() && !is_running() {
            self.latest = None;
        }
    }

    /// Finds out, without waiting, whether `stamp` has finished. It leaves an event behind for the next time.
    pub(super) fn poll(&mut self, context: &Context, stamp: u64) -> bool {
        if stamp > self.finished {
            self.advance();
            if stamp > self.finished && self.marks().all(|mark| mark.stamp < stamp) {
                self.cover(context, stamp);
                self.advance();
            }
        }
        stamp <= self.finished
    }

    fn advance(&mut self) {
        for slot in [&mut self.latest, &mut self.resting] {
            let Some(mark) = slot.as_ref().filter(|mark| mark.stamp > self.finished) else { continue };
            match mark.event.is_finished() {
                Ok(true) => self.finished = mark.stamp,
                Err(_) if self.bound.is_some() => *slot = None,
                _ => {}
            }
        }
        let is_pending = |mark: &Option<Mark>| mark.as_ref().is_some_and(|mark| mark.stamp > self.finished);
        if is_pending(&self.latest) && !is_pending(&self.resting) {
            std::mem::swap(&mut self.latest, &mut self.resting);
        }
    }

    /// Makes `waiter` wait for as many stamps up to `stamp` as there is an event for, and returns the last.
    pub(super) fn order_before(
        &mut self,
        context: &Context,
        stamp: u64,
        waiter: StreamRef<'_>,
    ) -> Result<u64> {
        self.cover(context, stamp);
        let pending = || self.marks().filter(|mark| mark.stamp > self.finished && stamp > self.finished);
        let enough = pending().filter(|mark| mark.stamp >= stamp).min_by_key(|mark| mark.stamp);
        match enough.or_else(|| pending().max_by_key(|mark| mark.stamp)) {
            Some(mark) => waiter.wait(context, &mark.event).map(|()| mark.stamp),
            None => Ok(self.finished),
        }
    }

    /// The host has waited for everything up to `stamp`.
    pub(super) fn finish(&mut self, stamp: u64) {
        self.finished = self.finished.max(stamp);
    }
}
