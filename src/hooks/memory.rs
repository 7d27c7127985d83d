//! Calls that free one allocation or unmap a range.
//!
//! Registrations must go before the memory does, when it is not known yet whether the call will succeed. So only
//! what the call can free is evicted, and afterwards the driver is asked: what has died after all is evicted too,
//! and what lives after all is registered again.

use std::ops::Range;
use std::sync::Arc;

use crate::cache::{Cache, Doubt, Evicted, Region, Sweep};
use crate::device::{MemoryKind, PointerInfo};
use crate::sys::cuda::{RawContext, RawStream, abi};
use crate::sys::frees::{Afterwards, Call, Kind};
use crate::sys::{Context, Event, StreamRef};
use crate::{Error, Result};

/// The addresses that a call names, if it is of a kind that does.
#[inline]
pub(super) fn range_of(kind: Kind, subject: usize, detail: usize) -> Option<Range<usize>> {
    let bytes = match kind {
        Kind::Free | Kind::FreeAsync | Kind::FreeAsyncPerThread | Kind::FreeHost | Kind::IpcClose => 1,
        Kind::Unmap => detail,
        _ => return None,
    };
    Some(subject..subject.checked_add(bytes).unwrap_or(subject))
}

/// The tracked regions in `range`, or `None` if memory that dunnage mapped is among them.
fn foreign_in(cache: &Arc<Cache>, range: &Range<usize>) -> Option<Vec<Arc<Region>>> {
    let look = || Some(cache.regions_in(range)).filter(|all| all.iter().all(|it| it.memory.is_none()));
    // A reset that no hook saw can have ended a chunk, and someone else's memory can have its address by now.
    look().or_else(|| Sweep::new(cache).within(range).ok().and_then(|()| look()))
}

pub(super) fn before_free(cache: &Arc<Cache>, call: Call, range: Range<usize>) -> Option<Afterwards> {
    let tracked = foreign_in(cache, &range)?;
    let stream = match (call.kind, RawStream(call.detail)) {
        (Kind::FreeAsyncPerThread, RawStream::NULL) => Some(RawStream::PER_THREAD),
        (Kind::FreeAsync | Kind::FreeAsyncPerThread, stream) => Some(stream),
        _ => None,
    };
    let doubt = (!tracked.is_empty()).then(|| Doubt::new(cache));
    let watched = watched(cache, &range);
    let mut all = tracked.iter().map(|region| &region.seen.info).chain(&watched);
    let evicted = match all.all(|region| can_free(call.kind, &range, region)) {
        true => evict(cache, &tracked, stream, || {
            for region in &watched {
                cache.watchers.buffer_freeing(region.base, region.bytes);
                cache.watchers.region_unmapping(region);
            }
        }),
        false => Ok(Evicted::default()),
    };
    let evicted = evicted.inspect_err(|error| tracing::debug!(%error, "could not evict before a free"));
    let (doubt, cache) = (doubt?, cache.clone());
    Some(Box::new(move |succeeded| {
        // Memory that is freed in stream order stays until its stream gets there, so no sweep would find it now.
        // A free in a capture frees nothing yet.
        if succeeded
            && stream.is_some()
            && evicted.as_ref().is_err_and(|error| !matches!(error, Error::Busy(_)))
        {
            let _ = wait_for_users(&cache, &tracked);
            Sweep::new(&cache).evict(&tracked, None);
        }
        if Sweep::new(&cache).within(&range).is_err() {
            doubt.keep();
        }
        if !succeeded || call.kind == Kind::IpcClose {
            Sweep::new(&cache).restore(evicted.unwrap_or_default());
        }
    }))
}

/// Whether the driver takes a call of this kind on `range` as a free of `region`.
fn can_free(kind: Kind, range: &Range<usize>, region: &PointerInfo) -> bool {
    use MemoryKind::*;
    match (kind, region.kind) {
        (Kind::Unmap, Vmm | HostVmm) => range.start <= region.base && region.range().end <= range.end,
        (Kind::Free | Kind::FreeAsync | Kind::FreeAsyncPerThread, Device | Managed | AsyncPool)
        | (Kind::FreeHost, PinnedHost)
        | (Kind::IpcClose, Device) => range.start == region.base,
        _ => false,
    }
}

/// The regions in `range`, tracked or not, if a watcher wants to hear of them.
fn watched(cache: &Cache, range: &Range<usize>) -> Vec<PointerInfo> {
    let at = |address: usize| {
        let is_wanted = address < range.end && cache.watchers.want_this_free();
        is_wanted.then(|| cache.devices.inspect(address).ok().flatten()).flatten().map(|(region, _)| region)
    };
    std::iter::successors(at(range.start), |region| at(region.range().end)).collect()
}

/// The explicit call.
pub(super) fn announced(
    cache: &Arc<Cache>,
    range: &Range<usize>,
    stream: Option<RawStream>,
) -> Result<usize> {
    let Some(tracked) = foreign_in(cache, range) else {
        return Err(Error::invalid(format!(
            "the {} bytes at {:#x} touch memory that dunnage mapped. Free that through its pool.",
            range.len(),
            range.start
        )));
    };
    let watched = watched(cache, range);
    evict(cache, &tracked, stream, || {
        cache.watchers.buffer_freeing(range.start, range.len());
        watched.iter().for_each(|region| cache.watchers.region_unmapping(region));
    })?;
    Ok(tracked.len())
}

/// Evicts regions after the GPU work that may use them: that on `stream`, or else all. On an error nothing is evicted.
fn evict(
    cache: &Arc<Cache>,
    regions: &[Arc<Region>],
    stream: Option<RawStream>,
    tell_watchers: impl FnOnce(),
) -> Result<Evicted> {
    let event = match stream {
        _ if regions.is_empty() => None,
        Some(stream) => Some(event_on(cache, stream)?),
        None => wait_for_users(cache, regions).map(|()| None)?,
    };
    tell_watchers();
    Ok(if regions.is_empty() { Evicted::default() } else { Sweep::new(cache).evict(regions, event) })
}

fn event_on(cache: &Cache, stream: RawStream) -> Result<Event> {
    let cuda = &cache.devices.cuda;
    // SAFETY: whoever frees on the stream keeps it alive meanwhile.
    if unsafe { cuda.capture_status(stream) }? != abi::CAPTURE_NONE {
        return Err(Error::Busy(
            "the stream is capturing, so the memory stays in use until its graph is gone. Announce the free then.".into(),
        ));
    }
    // SAFETY: as above. The event checks by its id that the context still lives, whenever it is used.
    let (context, stream) = unsafe {
        (Context::borrowed(cuda, cuda.stream_context(stream)?, ())?, StreamRef::from_raw(stream.0 as *mut _))
    };
    let event = Event::new(&context)?;
    event.record(stream).map(|()| event)
}

/// Waits for the contexts that own the regions. Memory without an owner is the caller's and its device's.
fn wait_for_users(cache: &Arc<Cache>, regions: &[Arc<Region>]) -> Result<()> {
    let cuda = &cache.devices.cuda;
    let mut contexts = Vec::<Context>::new();
    for region in regions {
        let mut owner = cuda.pointer_attributes(region.seen.info.base)?.context;
        if owner == RawContext::default() {
            let device = region.seen.info.device.unwrap_or(0);
            if cuda.primary_active(device as i32)? {
                contexts.push(Context::primary(cuda, device as usize)?);
            }
            owner = cuda.context_current()?;
        }
        if owner != RawContext::default() {
            // SAFETY: the context owns live memory or is current, and is used only within this call.
            contexts.extend(unsafe { Context::borrowed(cuda, owner, ()) }.ok());
        }
    }
    contexts.sort_by_key(|context| context.raw().0);
    contexts.dedup_by_key(|context| context.raw());
    contexts.iter().try_for_each(Context::synchronize)?;
    Sweep::new(cache).survey(regions).quiesce()
}
