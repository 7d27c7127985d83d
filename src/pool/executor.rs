//! Carrying out steps: all that a pool asks of the driver, the registrars and the GPU.
//!
//! A step is chosen and written down under the pool's mutex, carried out with no lock held, and then committed.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};

use super::PoolOptions;
use super::appetite::Appetite;
use super::lane::{CENTRAL, LaneId, Lanes};
use super::ledger::{ChunkRecord, Cover, Goal, Greed, Ledger, Pending, Readiness, Wait};
use super::plan::{Amount, MOST_BUSY_VISITS, Taker};
use super::registry::Registry;
use super::streams::{Handle, Running};
use super::tenant::Tenants;
use crate::cache::{Cache, Kept, Watchers};
use crate::device::MemoryKind;
use crate::memory::Source;
use crate::sync::{self, Condvar, Mutex, MutexGuard, Thread, unique_id};
use crate::sys::{Context, CudaError, Event, StreamRef};
use crate::{Error, Result};

/// An event on an idle stream takes some microseconds to finish. This many queries outlast that, and cost a part of
/// what growth does.
const QUERIES_BEFORE_GROWTH: usize = 48;
/// The same for a patient request: a fraction of a second. It is bounded because the stream may be waiting for a rank
/// that waits for this thread.
const PATIENT_QUERIES: usize = 1 << 18;

/// One pool. Dropping it waits for nothing, so any thread may hold it for a moment.
pub(crate) struct Executor {
    pub(super) id: u64,
    pub(super) source: Source,
    pub(super) lanes: Arc<Lanes>,
    pub(super) watchers: Arc<Watchers>,
    pub(super) tenants: Arc<Tenants>,
    pub(super) cache: Arc<Cache>,
    pub(super) options: PoolOptions,
    pub(super) max_idle: usize,
    pub(super) device_bytes: usize,
    pub(super) registry: Weak<Registry>,
    /// The bytes that this pool and its neighbours have given back to the driver so far.
    returned: Arc<AtomicUsize>,
    ended_graphs: Sender<(u64, u64)>,
    /// Taken after a tether and before a lane, and never held over a call to the driver or a registrar.
    ledger: Mutex<Ledger>,
    /// Signalled when a pending step is committed.
    committed: Condvar,
}

impl Executor {
    pub(super) fn new(
        source: Source,
        options: PoolOptions,
        cache: &Arc<Cache>,
        registry: &Arc<Registry>,
    ) -> Result<Self> {
        let device_bytes = source.gpu.context.cuda().device_total_memory(source.gpu.ordinal())?;
        let max_idle = options.max_idle.unwrap_or(device_bytes / 4);
        let appetite = Appetite::new(&options, source.granularity, max_idle);
        let (lanes, (ended_graphs, inbox)) = (Arc::new(Lanes::new(appetite.small_below())), channel());
        Ok(Self {
            id: cache.add_pool(),
            ledger: Mutex::new(Ledger::new(lanes.clone(), appetite, options.limit, inbox)),
            returned: registry.returned_to(site_of(&source)),
            registry: Arc::downgrade(registry),
            watchers: cache.watchers.clone(),
            tenants: registry.tenants.clone(),
            cache: cache.clone(),
            committed: Condvar::new(),
            source,
            lanes,
            options,
            max_idle,
            device_bytes,
            ended_graphs,
        })
    }

    #[inline(always)]
    pub(super) fn context(&self) -> &Context {
        &self.source.gpu.context
    }

    /// The device whose memory it takes, or `None` for the host.
    pub(super) fn site(&self) -> Option<usize> {
        site_of(&self.source)
    }

    /// A count that rises by the bytes which this pool and its neighbours give back to the driver.
    pub(super) fn returned(&self) -> usize {
        self.returned.load(SeqCst)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        ledger.note_ended_graphs();
        ledger
    }

    /// What the device, or for host memory the machine, has free.
    pub(super) fn free_outside(&self) -> usize {
        if self.site().is_none() {
            let machine = rustix::system::sysinfo();
            return machine.freeram as usize * machine.mem_unit as usize;
        }
        self.context().memory_info().map_or(0, |(free, _)| free)
    }

    /// Makes a registered chunk, and the buffer in it.
    pub(super) fn grow(&self, pending: Pending, goal: Goal, taker: Taker<'_>) -> Result<usize> {
        let bytes = pending.bytes;
        let region = self.source.create(bytes).and_then(|(info, memory)| {
            let registered = self.cache.adopt(info, memory, self.id).and_then(|region| {
                match self.cache.register_attached(&region) {
                    Ok(()) => Ok(region),
                    Err(error) => {
                        self.cache.disown(region);
                        Err(error)
                    }
                }
            });
            registered.inspect_err(|_| _ = self.returned.fetch_add(bytes, SeqCst))
        });
        if let Ok(region) = &region {
            tracing::debug!(pool = self.id, base = region.range().start, bytes, "chunk created");
        }
        let mut ledger = self.lock();
        self.committed.notify_all();
        match region {
            Ok(region) => {
                let home = taker.home(&mut ledger);
                Ok(ledger.claim(goal, home).commit_growth(pending, region))
            }
            Err(error) => {
                ledger.chunks_mut().fail_growth(pending);
                Err(error)
            }
        }
    }

    /// Waits for the steps that other threads have pending now. Those of calls on other pools count only `with_visits`.
    pub(super) fn await_pending(&self, mut ledger: MutexGuard<'_, Ledger>, with_visits: bool) -> Result<()> {
        let latest = ledger.chunks.latest_step();
        while ledger.chunks.is_pending(latest, with_visits) {
            if !Thread::current().may_wait() {
                return Err(Error::Busy(
                    "memory is short while a chunk is being added or released, and a thread that holds a communicator's \
                     lock or is inside a registrar's callback may not wait for that. Try again after it, or reserve ahead."
                        .into(),
                ));
            }
            ledger = sync::wait(&self.committed, ledger);
        }
        Ok(())
    }

    /// Records an event on a stream. Returns a wait for the work queued on it so far, and the ledger that knows of it.
    pub(super) fn record(&self, running: Running<'_>) -> Result<(Wait, MutexGuard<'_, Ledger>)> {
        let (lane, unused) = self.lock().begin_cover(running.key);
        let event = unused.map_or_else(|| self.new_event(running), Ok);
        let stamp = self.lanes.counters.tick();
        let cover =
            event.and_then(|event| event.record_again(running.stream).map(|()| Cover { stamp, event }));
        let mut ledger = self.lock();
        ledger.streams_mut().unpin(lane);
        Ok((ledger.add_cover(lane, cover?), ledger))
    }

    fn new_event(&self, running: Running<'_>) -> Result<Arc<Event>> {
        Ok(Arc::new(match running.key.is_foreign {
            true => Event::new(&Context::of_stream(self.context(), running.stream)?)?,
            false => Event::new(self.context())?,
        }))
    }

    /// As [`record`](Self::record), with the ledger unlocked again.
    pub(super) fn cover(&self, running: Running<'_>) -> Result<Wait> {
        Ok(self.record(running)?.0)
    }

    /// Orders a capturing stream after the frees in its lane, and returns the event that stands for them. The lane is
    /// found by the handle, which a new stream can inherit in the middle of a capture.
    pub(super) fn follow_frees(&self, graph: u64, stream: StreamRef<'_>) -> Result<Option<Arc<Event>>> {
        let handle = Handle::of(stream, self.context());
        let frees = self.lock().streams.captured_frees(graph, handle);
        frees.map(|event| stream.wait(self.context(), &event).map(|()| event)).transpose()
    }

    /// Makes the event of a capturing stream's lane stand for one more free. It adds no node to the graph.
    pub(super) fn note_captured_free(&self, graph: u64, stream: StreamRef<'_>) -> Result<()> {
        let event =
            match self.follow_frees(graph, stream)?.or_else(|| self.lock().streams_mut().unused_event()) {
                Some(event) => event,
                None => Arc::new(Event::new(self.context())?),
            };
        event.record(stream)?;
        let mut ledger = self.lock();
        let lane = ledger.lane_of_capture(graph, Handle::of(stream, self.context()));
        ledger.streams_mut().set_captured_frees(lane, event);
        Ok(())
    }

    /// The id of the capture that `stream` is in. The ledger will hear when its graph ends.
    pub(super) fn watch_graph(&self, stream: StreamRef<'_>) -> Result<u64> {
        let broken = CudaError::new("cuStreamGetCaptureInfo", CudaError::STREAM_CAPTURE_INVALIDATED);
        let graph = stream.capture_info(self.context())?.ok_or(broken)?.id;
        if !self.lock().streams.is_watched(graph) {
            let (ended, token) = (self.ended_graphs.clone(), unique_id());
            stream.on_graph_death(self.context(), Box::new(move || _ = ended.send((graph, token))))?;
            self.lock().streams_mut().watch_graph(graph, token);
        }
        Ok(graph)
    }

    /// Takes what the next lane on offer can spare for the lane `home`. Says whether that lane is still on offer.
    pub(super) fn visit(&self, home: LaneId, greed: Greed) -> bool {
        let Some(visit) = self.lock().begin_visit(home, greed) else { return false };
        let stamp = progress(&visit.covers);
        self.lock().end_visit(&visit, stamp)
    }

    /// Gives a lane's stream a moment to finish with its leaving chunks.
    pub(super) fn poll_briefly(&self, lane: LaneId, is_patient: bool) {
        let covers: Vec<_> = {
            let ledger = self.lock();
            ledger.streams.covers(lane).filter(|_| ledger.has_leaving(lane)).cloned().collect()
        };
        if let Some(last) = covers.last() {
            let queries = if is_patient { PATIENT_QUERIES } else { QUERIES_BEFORE_GROWTH };
            (0..queries).find(|_| last.event.is_finished().unwrap_or(true));
            let stamp = progress(&covers);
            self.lock().finish(lane, stamp);
        }
    }

    /// Asks every stream how far it has got, and makes all free memory show.
    pub(super) fn refresh(&self) {
        let covers: Vec<_> = {
            let ledger = self.lock();
            self.lanes.ids().map(|lane| Vec::from_iter(ledger.streams.covers(lane).cloned())).collect()
        };
        let stamps: Vec<_> = covers.iter().map(|covers| progress(covers)).collect();
        // Nothing runs in a context that was reset.
        let lost = self.context().is_lost().then(|| self.lanes.counters.tick());
        let mut ledger = self.lock();
        lost.into_iter().for_each(|stamp| ledger.finish_all(stamp));
        (0..).zip(stamps).for_each(|(lane, stamp)| ledger.finish(lane, stamp));
        ledger.reveal_all();
    }

    /// **Blocking.** Waits for every context that can use the memory, which finishes all stamps so far.
    pub(super) fn synchronize(&self) -> Result<u64> {
        // The stamp comes first: the wait may be another thread's, and covers only what was queued before it began.
        let stamp = self.lanes.counters.tick();
        self.source.gpu.waits.share(|| self.context().synchronize())?;
        for &peer in &self.source.peers {
            let is_active = match self.context().cuda().primary_active(peer) {
                Err(CudaError { code: CudaError::DEINITIALIZED, .. }) => false,
                state => state?,
            };
            if is_active {
                self.cache.devices.primary(peer as usize)?.context.synchronize()?;
            }
        }
        Ok(stamp)
    }

    /// The events that stand for those of `waits` that are not over, each with its lane.
    pub(super) fn covers_of(&self, waits: &[Wait]) -> Vec<(LaneId, Cover)> {
        let ledger = self.lock();
        let streams =
            waits.iter().filter(|&&wait| !ledger.streams.is_over(wait)).filter_map(|&wait| match wait {
                Wait::Stream(lane, stamp) => Some((lane, ledger.streams.cover_of(lane, stamp)?.clone())),
                Wait::Graph(_) => None,
            });
        streams.collect()
    }

    /// The host waits until these are over, in the way that the taker may.
    pub(super) fn wait_out(&self, waits: &[Wait], taker: Taker<'_>) -> Result<()> {
        let lacks_event = |ledger: &Ledger, wait: Wait| match wait {
            Wait::Stream(lane, stamp) => {
                !ledger.streams.is_over(wait) && ledger.streams.cover_of(lane, stamp).is_none()
            }
            Wait::Graph(_) => false,
        };
        let is_uncovered = {
            let ledger = self.lock();
            waits.iter().any(|&wait| lacks_event(&ledger, wait))
        };
        match taker {
            Taker::Plain if is_uncovered => {
                let stamp = self.synchronize()?;
                self.lock().finish_all(stamp);
            }
            Taker::Stream(running) if is_uncovered => _ = self.cover(running)?,
            _ => {}
        }
        for (lane, Cover { stamp, event }) in self.covers_of(waits) {
            event.synchronize()?;
            self.lock().finish(lane, stamp);
        }
        let mut ledger = self.lock();
        for &wait in waits {
            if let Wait::Stream(lane, _) = wait {
                ledger.finish(lane, 0);
            }
        }
        Ok(())
    }

    /// Gives back the leaving chunks whose work has finished. Returns their bytes, and the chunks that a lease kept.
    pub(super) fn release(&self, is_visit: bool) -> (usize, Vec<usize>) {
        let (mut released, mut leased) = (0, Vec::new());
        loop {
            let (step, is_given_up) = {
                let mut ledger = self.lock();
                (ledger.begin_release(is_visit), ledger.is_given_up())
            };
            let Some((pending, record)) = step else { break };
            let (bytes, base) = (record.bytes, record.chunk.base);
            // Nobody will ask again in a pool that was given up, so the cache sees to what is leased or lingers.
            let outcome = match is_given_up {
                true => {
                    self.cache.disown(record.region);
                    Ok(())
                }
                false => self.cache.release(record.region),
            };
            let kept = match outcome {
                Ok(()) => None,
                Err(Kept::Leased(region)) => Some((region, false)),
                Err(Kept::Lingering(region)) => Some((region, true)),
            };
            if kept.is_none() {
                tracing::debug!(pool = self.id, chunk = record.number, bytes, "chunk released");
                self.returned.fetch_add(bytes, SeqCst);
                released += bytes;
            }
            leased.extend(kept.is_some().then_some(base));
            let mut ledger = self.lock();
            match kept {
                None => ledger.chunks_mut().commit_release(pending, record.exposed.is_some()),
                Some((region, is_lingering)) => {
                    ledger.fail_release(pending, ChunkRecord { region, is_lingering, ..record })
                }
            }
            self.committed.notify_all();
        }
        (released, leased)
    }

    /// Gives back chunks that have no buffer and are `by` ready for the taker. Returns what [`release`](Self::release) does.
    pub(super) fn shrink(
        &self,
        amount: Amount<'_>,
        taker: Taker<'_>,
        by: Readiness,
    ) -> Result<(usize, Vec<usize>)> {
        if matches!(taker, Taker::Capture(_)) && self.source.release_blocks() {
            return Ok((0, Vec::new()));
        }
        self.refresh();
        let mut waits = Vec::new();
        {
            let mut ledger = self.lock();
            for pieces in amount.choose(&ledger, taker, by) {
                waits.extend(ledger.dismiss(&pieces).into_iter().flatten());
            }
            ledger.retry_releases(true);
        }
        self.wait_out(&waits, taker)?;
        Ok(self.release(matches!(amount, Amount::ForNeighbour)))
    }

    /// What frees see to now and then: chunks that went unused, and leaving ones whose work has finished since.
    #[inline(never)]
    pub(super) fn do_chores(&self, may_block: bool) {
        let (is_scattered, offers, is_leaving) = {
            let mut ledger = self.lock();
            ledger.retry_releases(false);
            (ledger.review(), ledger.streams.offers(), ledger.chunks.counts().leaving > 0)
        };
        if is_scattered || is_leaving {
            let greed = if is_scattered { Greed::Surplus } else { Greed::Nothing };
            (0..offers.min(MOST_BUSY_VISITS)).for_each(|_| _ = self.visit(CENTRAL, greed));
        }
        if may_block || !self.source.release_blocks() {
            self.release(false);
        }
        if self.lock().is_given_up() {
            let taker = if may_block { Taker::Plain } else { Taker::Capture(None) };
            let _cannot_fail_without_waiting = self.shrink(Amount::AllBut(0), taker, Readiness::Now);
        }
        self.lock().schedule_chores();
    }
}

fn site_of(source: &Source) -> Option<usize> {
    (source.template.kind != MemoryKind::HostVmm).then(|| source.gpu.context.ordinal())
}

/// The latest stamp that a stream's events show to have finished, or zero. A failed query shows nothing.
fn progress(covers: &[Cover]) -> u64 {
    let is_finished = |cover: &Cover| cover.event.is_finished().unwrap_or(false);
    match covers {
        [.., last] if is_finished(last) => last.stamp,
        [first, between @ .., _] if is_finished(first) => {
            between[..between.partition_point(is_finished)].last().unwrap_or(first).stamp
        }
        _ => 0,
    }
}
