//! Streams and events. Inside the simulator a stream is known by its id, which is never reused.

use rustc_hash::FxHashMap;

use super::capture::Position;
use super::queue::{Ticket, Work};
use crate::sim::Usage;
use crate::sim::state::{Call, Handles, Outcome, State, require, this_thread};
use crate::sys::CudaError as E;
use crate::sys::cuda::{RawEvent, RawStream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sort {
    Legacy,
    /// It synchronises with the legacy stream, as per-thread streams do.
    Blocking,
    NonBlocking,
}

pub(super) struct Stream {
    pub context: usize,
    pub sort: Sort,
    /// The work that the next piece must follow.
    tail: Vec<Ticket>,
    pub captured: Option<Position>,
}

pub(super) struct Event {
    context: usize,
    recorded: bool,
    /// The work that it stands for.
    tail: Vec<Ticket>,
    captured: Option<Position>,
}

#[derive(Default)]
pub(in crate::sim) struct StreamTable {
    pub(super) by_id: FxHashMap<u64, Stream>,
    handles: Handles<u64, 2>,
    /// Default streams by context and thread; thread zero has the legacy one.
    defaults: FxHashMap<(usize, u64), u64>,
    /// The work left by destroyed blocking streams of each context, which its legacy stream still follows.
    orphans: FxHashMap<usize, Vec<Ticket>>,
    events: Handles<Event, 3>,
}

impl StreamTable {
    pub(in crate::sim) fn count(&self, usage: &mut Usage) {
        usage.streams = self.handles.0.len();
        usage.events = self.events.0.len();
    }

    pub(in crate::sim) fn context(&self, stream: u64) -> usize {
        self.by_id[&stream].context
    }

    pub(super) fn is_default(&self, stream: u64) -> bool {
        self.defaults.values().any(|&id| id == stream)
    }

    /// Whether `handle` means this stream, on this thread and in the stream's context.
    pub(super) fn is_named(&self, stream: u64, handle: RawStream) -> bool {
        let named = match handle.is_default() {
            true => self.defaults.get(&(self.context(stream), default_of(handle).0)),
            false => self.handles.get(handle.0),
        };
        named == Some(&stream)
    }

    pub(super) fn get(&mut self, stream: u64) -> &mut Stream {
        self.by_id.get_mut(&stream).expect("the stream was found under this hold of the lock")
    }
}

/// The thread under which a default stream is kept, and its sort.
fn default_of(handle: RawStream) -> (u64, Sort) {
    if handle == RawStream::PER_THREAD { (this_thread(), Sort::Blocking) } else { (0, Sort::Legacy) }
}

impl State {
    fn new_stream(&mut self, context: usize, sort: Sort) -> u64 {
        let id = self.new_id();
        self.streams.by_id.insert(id, Stream { context, sort, tail: Vec::new(), captured: None });
        id
    }

    pub(super) fn create_stream(&mut self, sort: Sort) -> Outcome<RawStream> {
        let context = self.current()?;
        let id = self.new_stream(context, sort);
        Ok(RawStream(self.streams.handles.insert(id)))
    }

    /// The id of the stream that a handle means on this thread.
    pub(in crate::sim) fn stream(&mut self, handle: RawStream) -> Outcome<u64> {
        if !handle.is_default() {
            let id = self.streams.handles.get(handle.0).copied();
            let id = id.ok_or_else(|| self.dead(E::INVALID_HANDLE, "stream", handle.0))?;
            return self.contexts.not_crashed(self.streams.context(id)).map(|()| id);
        }
        let context = self.current()?;
        let (thread, sort) = default_of(handle);
        if let Some(&id) = self.streams.defaults.get(&(context, thread)) {
            return Ok(id);
        }
        let id = self.new_stream(context, sort);
        self.streams.defaults.insert((context, thread), id);
        Ok(id)
    }

    pub(super) fn destroy_stream(&mut self, handle: RawStream) -> Outcome {
        require(!handle.is_default(), E::INVALID_HANDLE)?;
        let id = self.stream(handle)?;
        self.abandon_capture(id);
        self.streams.handles.remove(handle.0);
        if let Some(Stream { context, sort: Sort::Blocking, tail, .. }) = self.streams.by_id.remove(&id) {
            let orphans = self.streams.orphans.entry(context).or_default();
            orphans.extend(tail);
            self.queue.prune(orphans);
        }
        Ok(())
    }

    pub(in crate::sim) fn destroy_streams_of(&mut self, context: usize) {
        let ids = self.streams.by_id.iter().filter(|(_, stream)| stream.context == context);
        for id in ids.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.abandon_capture(id);
            self.streams.by_id.remove(&id);
        }
        let StreamTable { by_id, handles, defaults, events, .. } = &mut self.streams;
        handles.0.retain(|_, id| by_id.contains_key(id));
        defaults.retain(|_, id| by_id.contains_key(id));
        events.0.retain(|_, event| event.context != context);
    }

    /// All the work that a context's streams have queued or wait for.
    pub(in crate::sim) fn work_of(&self, context: usize) -> Vec<Ticket> {
        let mut work = self.queue.select(|pending| self.contexts.covers(context, pending.context));
        let streams =
            self.streams.by_id.values().filter(|stream| self.contexts.covers(context, stream.context));
        work.extend(streams.flat_map(|stream| &stream.tail));
        work
    }

    /// The unfinished work that anything queued on this stream now must follow, with that of the streams which
    /// it synchronises with implicitly. From here on the stream follows it too.
    pub(in crate::sim) fn order_after(&mut self, id: u64) -> Vec<Ticket> {
        let StreamTable { by_id, defaults, orphans, .. } = &mut self.streams;
        let Stream { context, sort, ref tail, .. } = by_id[&id];
        let mut after = tail.clone();
        match sort {
            Sort::NonBlocking => {}
            Sort::Blocking => after.extend(defaults.get(&(context, 0)).iter().flat_map(|id| &by_id[id].tail)),
            Sort::Legacy => {
                let others =
                    by_id.values().filter(|other| (other.context, other.sort) == (context, Sort::Blocking));
                after.extend(others.flat_map(|other| &other.tail));
                after.extend(orphans.remove(&context).unwrap_or_default());
            }
        }
        self.queue.prune(&mut after);
        self.streams.get(id).tail.clone_from(&after);
        after
    }

    /// Queues work on a stream, or adds it to the stream's capture.
    pub(in crate::sim) fn submit(&mut self, stream: u64, work: Work) -> Outcome {
        self.check_given(stream);
        if self.capturing(stream)?.is_some() {
            self.add_node(stream, work);
        } else {
            let after = self.order_after(stream);
            let ticket = self.queue.push(work.clone(), self.streams.context(stream), after);
            if let Work::Nccl(legs) = work {
                self.schedule(ticket, &legs);
            }
            self.streams.get(stream).tail = vec![ticket];
        }
        Ok(())
    }

    /// The work that a query or a synchronisation of this stream is about.
    pub(super) fn stream_work(&mut self, stream: u64) -> Outcome<Vec<Ticket>> {
        self.not_captured(stream)?;
        self.unsafe_in_capture()?;
        let Stream { sort, tail, .. } = self.streams.get(stream);
        Ok(if *sort == Sort::Legacy { self.order_after(stream) } else { tail.clone() })
    }

    pub(super) fn create_event(&mut self) -> Outcome<RawEvent> {
        let context = self.current()?;
        Ok(RawEvent(self.streams.events.insert(Event {
            context,
            recorded: false,
            tail: Vec::new(),
            captured: None,
        })))
    }

    fn event(&mut self, RawEvent(handle): RawEvent) -> Outcome<&mut Event> {
        let Some(event) = self.streams.events.get(handle) else {
            return Err(self.dead(E::INVALID_HANDLE, "event", handle));
        };
        self.contexts.not_crashed(event.context)?;
        self.streams.events.get_mut(handle).ok_or(E::INVALID_HANDLE)
    }

    pub(super) fn destroy_event(&mut self, event: RawEvent) -> Outcome {
        self.event(event)?;
        self.streams.events.remove(event.0);
        Ok(())
    }

    pub(super) fn record(&mut self, event: RawEvent, stream: u64) -> Outcome {
        self.check_given(stream);
        if self.is_captured_by_another_thread(stream) {
            self.breach("an event was recorded on a stream that another thread is capturing on");
        }
        let context = self.event(event)?.context;
        let is_related = self.contexts.whole(context) == self.contexts.whole(self.streams.context(stream));
        require(is_related, E::INVALID_HANDLE)?;
        let tail = if self.capturing(stream)?.is_some() { Vec::new() } else { self.order_after(stream) };
        let captured = self.streams.get(stream).captured.clone();
        *self.event(event)? = Event { context, recorded: true, tail, captured };
        Ok(())
    }

    pub(super) fn wait_event(&mut self, stream: u64, event: RawEvent) -> Outcome {
        self.check_given(stream);
        let Event { recorded: true, tail, captured, .. } = self.event(event)? else {
            return self.capturing(stream).map(drop);
        };
        let (tail, captured) = (tail.clone(), captured.clone());
        if self.capturing(stream)?.is_some() || captured.is_some() {
            return self.join_capture(stream, captured);
        }
        self.streams.get(stream).tail.extend(tail);
        self.order_after(stream);
        Ok(())
    }

    /// Makes each of the streams, which are of the current context, follow the work of all.
    pub(in crate::sim) fn join_streams(&mut self, streams: &[u64]) -> Outcome {
        let event = self.create_event()?;
        let joined = streams.iter().try_for_each(|&from| {
            self.record(event, from)?;
            streams.iter().try_for_each(|&stream| self.wait_event(stream, event))
        });
        self.destroy_event(event).and(joined)
    }

    /// The work that a query or a synchronisation of this event is about.
    pub(super) fn event_work(&mut self, event: RawEvent) -> Outcome<Vec<Ticket>> {
        if let Some(id) = self.event(event)?.captured.as_ref().map(|position| position.capture) {
            self.break_captures(|capture| capture.id == id).map_err(|_| E::CAPTURED_EVENT)?;
            return Err(E::INVALID_VALUE);
        }
        self.unsafe_in_capture()?;
        Ok(self.event(event)?.tail.clone())
    }
}

impl Call<'_> {
    pub(super) fn synchronize(&mut self, stream: u64) -> Outcome {
        let work = self.stream_work(stream)?;
        self.wait(&work)
    }
}
