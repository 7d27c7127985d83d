//! NCCL records that outlive our deregistration.
//!
//! An operation that was captured in a graph keeps its operand's record until a few operations after the graph is
//! destroyed. NCCL finds records by address, so new memory at that address would be served with the old memory's
//! bytes. NCCL can be asked whether a record covers mapped memory, but not which memory the record was made for:
//! that is what is remembered here, by communicator, so that it outlasts a registrar.
//!
//! NCCL gives a range the handle of a record that contains it. So if two separate pages get the same handle, a record
//! covers both. That is asked after each deregistration, of each new chunk of an attached pool, and of memory that
//! overlaps a *trace*: the range and identity of earlier memory whose record was not seen to go.

use std::ops::Range;
use std::sync::Arc;

use super::ranges::{EVERYWHERE, Key, RangeMap};
use super::{Cache, Gate, Region, RegistrarCore, State, Sweep};
use crate::sync::Ordering::SeqCst;
use crate::{Error, Result};

/// A record that may still exist.
struct Trace {
    communicator: usize,
    /// The identity of the memory that it was made for.
    memory: u64,
    /// NCCL was not asked, as the memory was already gone.
    is_guess: bool,
}

/// A chunk that stays mapped under a record, and the open registrar through which NCCL can be asked again.
type KeptChunk = (Arc<Region>, Arc<RegistrarCore>);

#[derive(Default)]
pub(super) struct Lingering {
    traces: RangeMap<Trace>,
    /// Each with the key of its trace.
    chunks: RangeMap<(Key, KeptChunk)>,
}

/// Whether one record covers the first and the last whole page of `range`. `None` if those are not two pages, as a
/// part of a page may be a neighbour's.
fn ask(cache: &Cache, registrar: &RegistrarCore, range: &Range<usize>) -> Option<Result<bool>> {
    pages(range).map(|pages| cache.outside(|| registrar.ops.share_a_record(pages)))
}

fn pages(range: &Range<usize>) -> Option<[usize; 2]> {
    let page = rustix::param::page_size();
    let (first, end) = (range.start.next_multiple_of(page), range.end - range.end % page);
    (first + page < end).then(|| [first, end - page])
}

impl Lingering {
    pub(super) fn keeps(&self, region: &Region) -> bool {
        self.chunks.overlapping(&region.range()).any(|(_, (_, chunk))| chunk.0.identity == region.identity)
    }

    pub(super) fn kept_chunks(&self) -> usize {
        self.chunks.len()
    }

    /// Stops keeping chunks for a registrar that closes, after which its communicator may be gone. Their traces
    /// stay, and keep other memory from their addresses. Drop the result after unlocking.
    pub(super) fn let_go(&mut self, registrar: u64) -> Vec<Arc<Region>> {
        self.chunks
            .take(&EVERYWHERE, |(_, chunk)| chunk.1.id == registrar)
            .into_iter()
            .map(|it| it.1.1.0)
            .collect()
    }

    /// Drop the result after unlocking.
    pub(super) fn forget(&mut self, communicator: usize) -> impl Sized + use<> {
        self.traces.take(&EVERYWHERE, |trace| trace.communicator == communicator);
        self.chunks.take(&EVERYWHERE, |(_, chunk)| chunk.1.communicator() == Some(communicator))
    }

    /// Finds out whether a record outlived the deregistration just made. The caller holds the gate.
    pub(super) fn after_deregistering(cache: &Cache, registrar: &Arc<RegistrarCore>, region: &Arc<Region>) {
        let range = region.range();
        let gate = registrar.gate().filter(|gate| !gate.is_ending.load(SeqCst) && pages(&range).is_some());
        let Some(&Gate { communicator, .. }) = gate else { return };
        let is_guess = !cache.is_unchanged(region.seen.check, range.start).unwrap_or(true);
        let may_linger = is_guess || !matches!(ask(cache, registrar, &range), Some(Ok(false)));
        // What is dropped under the lock is not the last of anything, as the caller has the same.
        let State { lingering, books, .. } = &mut *cache.state.lock();
        let memory = region.identity;
        lingering.traces.take(&range, |trace| (trace.communicator, trace.memory) == (communicator, memory));
        lingering.chunks.take(&range, |(_, chunk)| (chunk.0.identity, chunk.1.id) == (memory, registrar.id));
        if may_linger && !registrar.is_abandoned() {
            tracing::debug!(registrar = registrar.name, base = range.start, is_guess, "a record lingers");
            let trace = lingering.traces.insert(&range, Trace { communicator, memory, is_guess });
            if region.memory.is_some() && !is_guess && books.check_open(registrar).is_ok() {
                lingering.chunks.insert(&range, (trace, (region.clone(), registrar.clone())));
            }
        }
    }

    /// Fails if a record of earlier memory lies over `region`. The caller holds the gate of an open registrar.
    pub(super) fn before_registering(
        cache: &Cache,
        registrar: &RegistrarCore,
        region: &Region,
    ) -> Result<()> {
        let (Some(communicator), range) = (registrar.communicator(), region.range()) else { return Ok(()) };
        let earlier: Vec<_> = {
            let state = cache.state.lock();
            state.books.check_open(registrar)?;
            let near = state.lingering.traces.overlapping(&range);
            let earlier =
                near.filter(|(_, it)| it.communicator == communicator && it.memory != region.identity);
            earlier.map(|(key, _)| key).collect()
        };
        for trace in earlier {
            let shared = trace.range().start.max(range.start)..trace.range().end.min(range.end);
            match ask(cache, registrar, &shared).transpose()? {
                None => {}
                Some(false) => drop(cache.state.lock().lingering.traces.remove(trace)),
                Some(true) => {
                    return Err(Error::Busy(format!(
                        "{} still has a record of earlier memory at {:#x}, and would move that memory's bytes. A \
                         graph that captured an operation keeps its record until a few operations after it is \
                         destroyed. Destroy that graph and try again later, or use memory at another address.",
                        registrar.name, shared.start
                    )));
                }
            }
        }
        Ok(())
    }

    /// Whether memory that was just mapped for `pool` lies under a record. NCCL also makes records by itself in a
    /// capture, so the attached communicators are asked even where there is no trace. Only a record over the first
    /// page matters, as NCCL uses the one that starts lowest.
    pub(super) fn is_over_new_chunk(cache: &Arc<Cache>, range: &Range<usize>, pool: u64) -> Result<bool> {
        let attached = cache.state.lock().pools.attached(pool).to_vec();
        Sweep::new(cache).within(range)?;
        if cache.state.lock().lingering.traces.overlapping(range).any(|(_, trace)| !trace.is_guess) {
            return Ok(true);
        }
        let start = range.start..range.start + 2 * rustix::param::page_size();
        for registrar in attached.iter().filter(|registrar| registrar.communicator().is_some()) {
            let turn = registrar.turn();
            if cache.state.lock().books.check_open(registrar).is_ok() && !registrar.is_abandoned() {
                let _turn = turn?;
                if ask(cache, registrar, &start).transpose()? == Some(true) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Stops keeping the chunks in `range` whose records have gone.
    pub(super) fn ask_again(cache: &Cache, range: &Range<usize>) {
        let kept = |state: &State| {
            state.lingering.chunks.overlapping(range).map(|(key, it)| (key, it.clone())).collect()
        };
        let kept: Vec<_> = kept(&cache.state.lock());
        for (key, (trace, (_chunk, registrar))) in kept {
            let Ok(_turn) = registrar.turn() else { continue };
            let is_open = cache.state.lock().books.check_open(&registrar).is_ok();
            if is_open && matches!(ask(cache, &registrar, &key.range()), Some(Ok(false))) {
                let lingering = &mut cache.state.lock().lingering;
                lingering.traces.remove(trace);
                lingering.chunks.remove(key);
            }
        }
    }
}
