//! A registrar as the cache sees it: its operations, and what is fixed for its life.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::gate::Gate;
use super::record::Stock;
use super::slots::SHARDS;
use super::{Cache, Lease, Turn};
use crate::device::PointerInfo;
use crate::sync::{AtomicU64, Ordering::Relaxed, unique_id};
use crate::{Error, Result};

/// What a registration consists of.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Handles {
    pub(crate) handle: usize,
    /// The CPU address of the registration's first byte, or zero.
    pub(crate) mapping: usize,
}

/// Something that memory is registered with. The cache holds none of its own locks while it calls `register`,
/// `deregister` or `quiesce`, so these may free memory and call back into it.
pub(crate) trait RegistrarOps: Send + Sync {
    /// Why the region cannot be registered, with the remedy.
    fn refusal(&self, region: &PointerInfo) -> Option<String>;

    /// The part of a region to register so that `wanted` is covered.
    fn extent(&self, region: &PointerInfo, _wanted: &Range<usize>) -> Result<Range<usize>> {
        Ok(region.range())
    }

    /// The most that one registration can cover.
    fn piece_bytes(&self) -> usize {
        usize::MAX
    }

    /// What registering `range` takes of the byte budget. Called under the lock.
    fn cost(&self, range: &Range<usize>) -> usize {
        range.len()
    }

    fn register(&self, region: &PointerInfo, range: &Range<usize>) -> Result<Handles>;

    fn deregister(&self, range: &Range<usize>, handles: Handles);

    /// Whether a communicator has one record over both of these mapped pages. The caller holds its gate.
    fn share_a_record(&self, _pages: [usize; 2]) -> Result<bool> {
        Ok(false)
    }

    /// Waits for GPU work that may be using registrations of live memory, before those are dropped.
    fn quiesce(&self) -> Result<()> {
        Ok(())
    }

    /// Why registering has no effect, if it has none.
    fn fallback(&self) -> Option<String> {
        None
    }
}

/// The most that a registrar may hold. Beyond it, the least recently used idle registrations are evicted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Budget {
    pub(crate) bytes: Option<usize>,
    pub(crate) entries: Option<usize>,
}

/// How the cache treats a registrar.
pub(crate) enum Discipline {
    /// Any thread may call it at any time. Idle registrations may be evicted, and a leased one outlives its memory.
    Cached(Budget),
    /// A communicator: calls go through its gate, a registration of live memory is never evicted, and one of dead
    /// memory goes at once even under a lease, because it is matched by address.
    Communicator(Gate),
}

#[derive(Default)]
#[repr(align(64))]
struct Padded(AtomicU64);

/// The part of a [`Registrar`](crate::Registrar) that the cache shares. It outlives the user's last clone while a
/// registration is left.
pub(crate) struct RegistrarCore {
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) ops: Box<dyn RegistrarOps>,
    pub(crate) discipline: Discipline,
    /// Under a budget the clock ticks on every change of entry, which gives the exact order of use. Otherwise it
    /// ticks only on registration, so that hits write nothing shared.
    exact_order: bool,
    clock: Padded,
    hits: Box<[Padded; SHARDS]>,
    pub(super) stock: Stock,
}

impl RegistrarCore {
    pub(crate) fn open(
        cache: &Cache,
        name: String,
        ops: Box<dyn RegistrarOps>,
        discipline: Discipline,
    ) -> Arc<Self> {
        let registrar = Arc::new(Self {
            id: unique_id(),
            name,
            ops,
            exact_order: matches!(discipline, Discipline::Cached(budget) if budget != Budget::default()),
            discipline,
            clock: Padded::default(),
            hits: Box::new(std::array::from_fn(|_| Padded::default())),
            stock: Stock::default(),
        });
        cache.state.lock().books.add(registrar.clone());
        registrar
    }

    pub(crate) fn gate(&self) -> Option<&Gate> {
        match &self.discipline {
            Discipline::Communicator(gate) => Some(gate),
            Discipline::Cached(_) => None,
        }
    }

    pub(super) fn communicator(&self) -> Option<usize> {
        self.gate().map(|gate| gate.communicator)
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.gate().is_some_and(Gate::is_abandoned)
    }

    /// Takes the communicator's lock, if the registrar has one.
    pub(crate) fn turn(&self) -> Result<Option<Turn<'_>>> {
        let refusal = || if self.is_abandoned() { Error::Closed(self.name.clone()) } else { self.busy() };
        self.gate().map(|gate| gate.turn().ok_or_else(refusal)).transpose()
    }

    /// Fails if the registrar does not take the region.
    pub(crate) fn admit(&self, region: &PointerInfo) -> Result<()> {
        let refusal = self.ops.refusal(region);
        refusal.map_or(Ok(()), |reason| Err(Error::Ineligible { registrar: self.name.clone(), reason }))
    }

    /// What to register so that all of a chunk is covered.
    pub(super) fn pieces(&self, chunk: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (most, end) = (self.ops.piece_bytes(), chunk.end);
        chunk.step_by(most).map(move |start| start..end.min(start.saturating_add(most)))
    }

    pub(super) fn busy(&self) -> Error {
        Error::Busy(format!(
            "{} is in use on another thread or further up this one, and a thread that holds a communicator's lock \
             or is inside a registrar's callback may not wait for it. Try again after that, or reserve ahead.",
            self.name
        ))
    }

    pub(super) fn leased(&self) -> Error {
        Error::Busy(format!(
            "a lease on {} is still held. Release it first. If it is a window's, remove that from its heap, or free its \
             workspace.",
            self.name
        ))
    }

    pub(super) fn over_budget(&self, bytes: usize) -> Error {
        let limits = [(self.budget().bytes, "bytes"), (self.budget().entries, "entries")];
        let limits = limits.iter().filter_map(|(most, unit)| most.map(|most| format!("{most} {unit}")));
        Error::BudgetExceeded {
            registrar: self.name.clone(),
            bytes,
            budget: limits.collect::<Vec<_>>().join(" and "),
        }
    }

    pub(super) fn budget(&self) -> Budget {
        match self.discipline {
            Discipline::Cached(budget) => budget,
            Discipline::Communicator(_) => Budget::default(),
        }
    }

    pub(super) fn tick(&self) -> u64 {
        self.clock.0.fetch_add(1, Relaxed) + 1
    }

    #[inline]
    pub(super) fn note_hit(&self, lease: &Lease) {
        let hits = &self.hits[lease.slot.shard as usize % SHARDS].0;
        hits.store(hits.load(Relaxed) + 1, Relaxed);
        let now = self.clock.0.load(Relaxed);
        if lease.entry.used.load(Relaxed) != now {
            lease.entry.used.store(if self.exact_order { self.tick() } else { now }, Relaxed);
        }
    }

    pub(super) fn hits(&self) -> u64 {
        self.hits.iter().map(|hits| hits.0.load(Relaxed)).sum()
    }
}
