//! What allocating, freeing and marking mean: plainly, in stream order, and in a capture.
//!
//! Each call tries one lane first, and turns to the ledger only if that is not enough. A free that goes on after its
//! buffer has ended holds the pool itself, because another thread may destroy a pool that has no buffers.

use std::sync::Arc;

use super::executor::Executor;
use super::lane::{BATCH, CENTRAL, Lane, LaneId, LaneRef, Sequel};
use super::ledger::{Freeing, Goal, Greed, Ledger, Wait};
use super::options::{AllocOptions, Request};
use super::placement::UNIT;
use super::plan::Taker;
use super::search::Search;
use super::spin::SpinGuard;
use super::streams::{Handle, Hold, Running, StreamKey, Tether, id_of};
use super::tenant::After;
use crate::sync::MutexGuard;
use crate::sys::{AsStream, Capture, CudaError, StreamRef, not_forked};
use crate::{Error, Result};

/// With this many lanes, a new stream first looks for some whose streams have finished.
const CROWD: usize = 32;

/// The stream that a call was given, and what is known of it if it is bound.
#[derive(Clone, Copy)]
pub(super) struct On<'a> {
    pub(super) stream: StreamRef<'a>,
    pub(super) bound: Option<&'a (LaneRef, StreamKey)>,
}

impl<'a> On<'a> {
    #[inline]
    pub(super) fn bare(stream: StreamRef<'a>) -> Self {
        Self { stream, bound: None }
    }

    /// The stream's lane, if the stream is not capturing and the lane is known. Nothing here makes an error.
    #[inline(always)]
    fn lock_lane(self, pool: &'a Executor) -> Option<SpinGuard<'a, Lane>> {
        if !self.stream.is_running(pool.context()) {
            return None;
        }
        match self.bound {
            Some((lane, _)) => Some(lane.lock()),
            None => pool.lanes.lock_stream(id_of(self.stream, pool.context()).ok()?),
        }
    }

    /// The stream, which is not capturing.
    fn running(self, pool: &Executor) -> Result<Running<'a>> {
        if let Some(&(_, key)) = self.bound {
            return Ok(Running { stream: self.stream, key });
        }
        let running = Running::new(self.stream, pool.context())?;
        if pool.lanes.lock_stream(running.key.id).is_none() && {
            let ledger = pool.lock();
            ledger.streams.find(running.key).is_none() && ledger.streams.count() >= CROWD
        } {
            (0..2).for_each(|_| _ = pool.visit(CENTRAL, Greed::Surplus));
        }
        Ok(running)
    }
}

/// Allocates in the order of a stream, or for any stream. An empty buffer has the address zero.
#[inline(always)]
pub(super) fn alloc(
    pool: &Executor,
    bytes: usize,
    alignment: usize,
    options: &AllocOptions,
    on: Option<On<'_>>,
) -> Result<usize> {
    if let Some(on) = on
        && options.is_default()
        && alignment <= UNIT
        && let Some(address) = alloc_in_lane(pool, bytes, on)
    {
        return Ok(address);
    }
    alloc_any(pool, bytes, alignment, options, on)
}

fn alloc_in_lane(pool: &Executor, bytes: usize, on: On<'_>) -> Option<usize> {
    let request = Request::ordinary(bytes)?;
    on.lock_lane(pool)?.alloc(request, &pool.lanes.counters)
}

#[inline(never)]
fn alloc_any(
    pool: &Executor,
    bytes: usize,
    alignment: usize,
    options: &AllocOptions,
    on: Option<On<'_>>,
) -> Result<usize> {
    not_forked()?;
    let Some(request) = options.request(bytes, alignment)? else { return Ok(0) };
    let taker = match on {
        None => pool.context().check().map(|()| Taker::Plain)?,
        Some(on) => match on.stream.capture(pool.context())? {
            Capture::None => Taker::Stream(on.running(pool)?),
            Capture::Active => {
                let graph = pool.watch_graph(on.stream)?;
                pool.follow_frees(graph, on.stream)?;
                Taker::Capture(Some((graph, Handle::of(on.stream, pool.context()))))
            }
            Capture::Barred => Taker::Capture(None),
        },
    };
    let lane = match taker {
        Taker::Plain => Some(pool.lanes.lock(CENTRAL)),
        Taker::Stream(running) => pool.lanes.lock_stream(running.key.id),
        Taker::Capture(_) => None,
    };
    let address = lane.and_then(|mut lane| lane.alloc(request, &pool.lanes.counters));
    let address = address.map_or_else(|| Search::run(pool, Goal::Buffer(request), taker), Ok)?;
    if let Some(label) = &options.label {
        pool.lock().notes_mut(address)?.label = Some(label.clone());
    }
    Ok(address)
}

fn tell_watchers(pool: &Executor, address: usize) {
    let buffer = pool.watchers.any().then(|| pool.lock().buffer(address));
    if let Some(Ok((_, live))) = buffer {
        pool.watchers.buffer_freeing(address, live.bytes);
    }
}

/// Ends a buffer in the locked ledger, and does the chores that are due. `lane` is that of the freeing stream.
fn end(
    pool: &Arc<Executor>,
    mut ledger: MutexGuard<'_, Ledger>,
    address: usize,
    freeing: Freeing,
    lane: Option<LaneId>,
) -> Result<()> {
    ledger.end_buffer(address, freeing)?;
    if ledger.count_free(lane) || ledger.is_given_up() {
        let pool = pool.clone();
        drop(ledger);
        pool.do_chores(matches!(freeing, Freeing::Waited));
    }
    Ok(())
}

/// **Blocking.** If it fails, the buffer is still live.
pub(super) fn free(pool: &Arc<Executor>, address: usize) -> Result<()> {
    not_forked()?;
    if address == 0 {
        return Ok(());
    }
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.free(address, After::Waiting);
    }
    let pool = &pool.clone();
    pool.lock().buffer(address)?;
    let stamp = pool.synchronize()?;
    tell_watchers(pool, address);
    let mut ledger = pool.lock();
    ledger.finish_all(stamp);
    end(pool, ledger, address, Freeing::Waited, None)
}

/// Frees a buffer whose work the caller knows to have finished.
pub(super) fn free_finished(pool: &Arc<Executor>, address: usize) -> Result<()> {
    not_forked()?;
    if address == 0 {
        return Ok(());
    }
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.free(address, After::Nothing);
    }
    let pool = &pool.clone();
    tell_watchers(pool, address);
    let users = users_of(&pool.lock(), address)?;
    mark_users(pool, address, users.iter())?;
    end(pool, pool.lock(), address, Freeing::Finished, None)
}

/// Frees a buffer whose GPU work is unknown. Its memory is reused only after the next wait for the context.
pub(super) fn abandon(pool: &Executor, address: usize) -> Result<()> {
    not_forked()?;
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.free(address, After::UnknownWork);
    }
    let mut ledger = pool.lock();
    let wait = ledger.wait_without_event(None);
    ledger.end_buffer(address, Freeing::After(wait))
}

/// As `abandon`, for a caller's free. It calls no driver, and returns the buffer's size.
pub(super) fn put_off_free(pool: &Executor, address: usize) -> Result<usize> {
    not_forked()?;
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.free(address, After::UnknownWork).map(|()| 0);
    }
    let (_, live) = pool.lock().buffer(address)?;
    tell_watchers(pool, address);
    abandon(pool, address).map(|()| live.bytes)
}

/// Waits for all work that can use the pool's memory, in a way that leaves captures valid.
pub(super) fn finish_put_off(pool: &Executor) -> Result<()> {
    let stamp = pool.lanes.counters.tick();
    pool.context().wait_beside_captures()?;
    for &peer in &pool.source.peers {
        if pool.context().cuda().primary_active(peer)? {
            pool.cache.devices.primary(peer as usize)?.context.wait_beside_captures()?;
        }
    }
    let mut ledger = pool.lock();
    ledger.finish_all(stamp);
    ledger.count_free(None);
    drop(ledger);
    pool.do_chores(true);
    Ok(())
}

/// If it fails, the buffer is still live.
#[inline(always)]
pub(super) fn free_on(pool: &Arc<Executor>, address: usize, on: On<'_>) -> Result<()> {
    if !pool.watchers.any() && free_lazily(pool, address, on) { Ok(()) } else { free_any(pool, address, on) }
}

/// Frees an ordinary buffer on a stream that need not record an event for it. False if it has done nothing.
fn free_lazily(pool: &Arc<Executor>, address: usize, on: On<'_>) -> bool {
    let Some(mut lane) = on.lock_lane(pool) else { return false };
    let Some(ids) = lane.lazy_ids() else { return false };
    match lane.free(address, &pool.lanes.counters) {
        Some(sequel) => conclude(pool, lane, sequel, on),
        None => {
            drop(lane);
            hand_over(pool, address, ids, on)
        }
    }
}

#[inline(never)]
fn hand_over(pool: &Arc<Executor>, address: usize, (lane, stream): (LaneId, u64), on: On<'_>) -> bool {
    let mut ledger = pool.lock();
    ledger
        .hand_over(&pool.lanes, address, lane, stream)
        .is_some_and(|sequel| conclude(pool, ledger, sequel, on))
}

/// Ends a lazy free that still has the lock under which its buffer ended.
#[inline(always)]
fn conclude<Guard>(pool: &Arc<Executor>, lock: Guard, sequel: Sequel, on: On<'_>) -> bool {
    let has_chores = sequel.ends_batch && pool.lanes.counters.count_frees(BATCH);
    if sequel.needs_event || has_chores {
        let pool = pool.clone();
        drop(lock);
        follow_up(&pool, sequel.needs_event, has_chores, on);
    }
    true
}

#[cold]
fn follow_up(pool: &Executor, needs_event: bool, has_chores: bool, on: On<'_>) {
    if needs_event {
        // The buffer is freed. Without the event, its memory only stays with this stream for longer.
        match on.running(pool).and_then(|running| pool.cover(running)) {
            Ok(_) => pool.lock().shed(),
            Err(error) => tracing::warn!(pool = pool.id, %error, "could not record an event after a free"),
        }
    }
    if has_chores || pool.lanes.counters.count_frees(0) {
        pool.do_chores(false);
    }
}

#[inline(never)]
fn free_any(pool: &Arc<Executor>, address: usize, on: On<'_>) -> Result<()> {
    not_forked()?;
    if address == 0 {
        return Ok(());
    }
    let pool = &pool.clone();
    let capture = match on.stream.capture(pool.context()) {
        Ok(capture) => capture,
        // Exit handlers and static destructors free after the driver has shut down, when no work is left to order after.
        Err(_)
            if pool
                .context()
                .cuda()
                .context_current()
                .is_err_and(|it| it.code == CudaError::DEINITIALIZED) =>
        {
            return free(pool, address);
        }
        Err(error) => return Err(error),
    };
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.free(address, After::Stream(on.stream));
    }
    let running = (capture == Capture::None).then(|| on.running(pool)).transpose()?;
    tell_watchers(pool, address);
    match running {
        Some(_) if pool.watchers.any() && free_lazily(pool, address, on) => Ok(()),
        Some(running) => free_with_event(pool, address, running),
        None => free_captured(pool, address, on.stream, capture),
    }
}

fn free_with_event(pool: &Arc<Executor>, address: usize, running: Running<'_>) -> Result<()> {
    let users = users_of(&pool.lock(), address)?;
    mark_users(pool, address, users.iter().filter(|user| user.key != running.key))?;
    let (wait, mut ledger) = pool.record(running)?;
    let lane = ledger.lane_of(running.key);
    end(pool, ledger, address, Freeing::After(wait), Some(lane))
}

/// No event can be recorded now, so the work from before the capture is covered by the stream's next one.
#[cold]
fn free_captured(
    pool: &Arc<Executor>,
    address: usize,
    stream: StreamRef<'_>,
    capture: Capture,
) -> Result<()> {
    let users = users_of(&pool.lock(), address)?;
    let (graph, handle) = (
        (capture == Capture::Active).then(|| pool.watch_graph(stream)).transpose()?,
        Handle::of(stream, pool.context()),
    );
    mark_users(pool, address, users.iter())?;
    graph.map(|graph| pool.note_captured_free(graph, stream)).transpose()?;
    let mut ledger = pool.lock();
    ledger.mark_by_allocator(address, handle)?;
    let earlier = ledger.wait_without_event(Some(handle));
    let freeing = graph.map_or(Freeing::After(earlier), |graph| Freeing::Captured { graph, handle, earlier });
    end(pool, ledger, address, freeing, None)
}

fn users_of(ledger: &Ledger, address: usize) -> Result<Vec<Arc<Tether>>> {
    ledger.buffer(address)?;
    Ok(ledger.notes(address).map_or_else(Vec::new, |notes| notes.users.clone()))
}

/// Marks a buffer with the work that its bound streams have queued until now.
fn mark_users<'a>(
    pool: &Executor,
    address: usize,
    users: impl Iterator<Item = &'a Arc<Tether>>,
) -> Result<()> {
    for user in users {
        let wait = match &*user.hold.lock() {
            Hold::Bound(stream) => wait_for(pool, Running { stream: stream.as_stream(), key: user.key })?,
            Hold::Ended(wait) => *wait,
        };
        pool.lock().mark(address, wait)?;
    }
    Ok(())
}

/// A wait for the work queued so far on a bound stream, which may be capturing by now.
pub(super) fn wait_for(pool: &Executor, running: Running<'_>) -> Result<Wait> {
    // A bound default stream is that of the pool's context, even if a green one is current.
    let _current = pool.context().enter()?;
    match running.stream.capture(pool.context())? {
        Capture::None => pool.cover(running),
        _ => Ok(pool.lock().wait_without_event(Some(running.key.handle))),
    }
}

/// Keeps a buffer's memory from being reused before `stream` has finished with it.
pub(super) fn mark_used(pool: &Executor, address: usize, stream: StreamRef<'_>) -> Result<()> {
    not_forked()?;
    if address == 0 {
        return Ok(());
    }
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.mark(address, stream);
    }
    pool.lock().buffer(address)?;
    let wait = match stream.capture(pool.context())? {
        Capture::Active => {
            let (graph, handle) = (pool.watch_graph(stream)?, Handle::of(stream, pool.context()));
            let mut ledger = pool.lock();
            ledger.mark(address, Wait::Graph(graph))?;
            let (lane, (home, _)) = (ledger.streams.last_lane_of(handle), ledger.buffer(address)?);
            // A buffer from this capture has had no work before it.
            if ledger.add_user(address, lane)? || ledger.streams.graph_of(home) == Some(graph) {
                return Ok(());
            }
            ledger.wait_without_event(Some(handle))
        }
        Capture::Barred => pool.lock().wait_without_event(None),
        Capture::None => {
            pool.context().check()?;
            let running = Running::anywhere(stream, pool.context())?;
            let mut ledger = pool.lock();
            if let Some(lane) = ledger.streams.find(running.key)
                && ledger.add_user(address, lane)?
            {
                return Ok(());
            }
            drop(ledger);
            pool.cover(running)?
        }
    };
    pool.lock().mark(address, wait)
}

/// Keeps a buffer's memory from being reused while the graph that `stream` is capturing lives.
pub(super) fn tie_to_graph(pool: &Executor, address: usize, stream: StreamRef<'_>) -> Result<()> {
    not_forked()?;
    if stream.capture(pool.context())? != Capture::Active {
        return Err(Error::invalid(
            "this stream is not capturing, so there is no graph to tie to. Call this between the beginning and the end of the capture.",
        ));
    }
    if address == 0 {
        return Ok(());
    }
    if let Some(tenant) = pool.tenants.at(address) {
        return tenant.mark(address, stream);
    }
    let graph = pool.watch_graph(stream)?;
    pool.lock().mark(address, Wait::Graph(graph))
}

/// As `free_on`, and waits until the idle chunks beyond `max_idle` are back with the driver, unless in a capture.
pub(super) fn hand_back(pool: &Arc<Executor>, address: usize, stream: StreamRef<'_>) -> Result<()> {
    let pool = &pool.clone();
    // A framework's buffers outlive a reset, and their streams do not.
    if pool.context().is_lost() {
        return free(pool, address);
    }
    free_on(pool, address, On::bare(stream))?;
    if pool.lock().chunks.counts().reserved > pool.max_idle
        && stream.capture(pool.context())? == Capture::None
    {
        let running = Running::new(stream, pool.context())?;
        let waits = {
            let mut ledger = pool.lock();
            ledger.shed_strictly();
            let lane = ledger.lane_of(running.key);
            ledger.waits_of_leaving(lane)
        };
        pool.wait_out(&waits, Taker::Stream(running))?;
        pool.do_chores(false);
    }
    Ok(())
}
