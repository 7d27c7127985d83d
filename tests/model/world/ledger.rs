//! What the program's callbacks and stream work see, shared with the model.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dunnage::sim::Sim;
use dunnage::sys::Cuda;
use dunnage::{MemoryKind, Origin, PointerInfo, Register};

use super::disturb::Action;

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// A registration that a custom registrar has made and not undone, or one that a communicator must still have.
#[derive(Debug, Clone)]
pub struct Registered {
    pub registrar: u64,
    pub range: Range<usize>,
    /// The driver's buffer id of the memory that was registered.
    pub memory: u64,
    pub owned: bool,
    /// When it was last acquired.
    pub used: usize,
}

#[derive(Default)]
pub struct Books {
    /// A panic in a callback would be caught, so it leaves its complaint here.
    pub broken: Vec<String>,
    pub handles: BTreeMap<usize, Registered>,
    pub records: Vec<Registered>,
    /// Communicators, and the foreign memory that each was ever asked to register.
    pub registered: BTreeSet<(u64, u64)>,
    /// Whether a disturbed step has acquired, after which the model does not know the order of use.
    pub has_unseen_hits: bool,
    /// Pools and their registrars, by id.
    pub attached: BTreeSet<(u64, u64)>,
    pub closed: BTreeSet<u64>,
    /// What the next callbacks do besides their job.
    pub script: VecDeque<Action>,
    clock: usize,
}

impl Books {
    pub fn tick(&mut self) -> usize {
        self.clock += 1;
        self.clock
    }

    fn require(&mut self, condition: bool, complaint: &str) {
        if !condition {
            self.broken.push(complaint.into());
        }
    }

    pub fn end_registrar(&mut self, id: u64) {
        self.records.retain(|record| record.registrar != id);
        self.attached.retain(|&(_, registrar)| registrar != id);
    }

    pub fn close(&mut self, id: u64) {
        self.end_registrar(id);
        self.closed.insert(id);
        let is_clear = self.handles.values().all(|handle| handle.registrar != id);
        self.require(is_clear, "a registration outlived the closing of its registrar");
    }

    pub fn invalidate(&mut self, range: &Range<usize>) {
        self.records.retain(|record| !overlap(&record.range, range));
    }
}

#[derive(Clone)]
pub struct Ledger {
    books: Arc<Mutex<Books>>,
    sim: Sim,
    cuda: Arc<dyn Cuda>,
}

impl Ledger {
    pub fn new(sim: Sim, cuda: Arc<dyn Cuda>) -> Self {
        Self { books: Arc::default(), sim, cuda }
    }

    pub fn lock(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The buffer id at an address, or zero. No fault is ever injected into this call.
    pub fn memory_at(&self, address: usize) -> u64 {
        self.cuda.pointer_attributes(address).unwrap().buffer_id
    }

    pub fn is_alive(&self, registered: &Registered) -> bool {
        self.memory_at(registered.range.start) == registered.memory
    }

    /// Does the next thing in the script, and says whether the callback is to succeed.
    fn play(&self) -> bool {
        let action = self.lock().script.pop_front();
        action.is_none_or(|action| action())
    }

    pub fn nccl_registrations(&self) -> u64 {
        self.sim.calls("ncclCommRegister")
    }
}

/// A custom registrar that writes down what it is asked to do. It refuses managed memory.
pub struct Callbacks {
    pub ledger: Ledger,
    /// Known only once the registrar is made.
    pub id: Arc<std::sync::OnceLock<u64>>,
    pub max_bytes: usize,
    pub max_entries: usize,
}

impl Register for Callbacks {
    fn register(&self, region: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        if !self.ledger.play() {
            return Err("the script says so".into());
        }
        let (registrar, memory) = (*self.id.wait(), self.ledger.memory_at(region.base));
        let is_whole = memory != 0 && self.ledger.memory_at(region.range().end - 1) == memory;
        let mut books = self.ledger.lock();
        let (handle, owned) = (books.tick(), region.origin == Origin::Owned);
        books
            .handles
            .insert(handle, Registered { registrar, range: region.range(), memory, owned, used: handle });
        let ours = books.handles.values().filter(|other| other.registrar == registrar);
        let sizes: Vec<_> = ours.map(|other| other.range.len()).collect();
        let is_open = !books.closed.contains(&registrar);
        books.require(is_open, "a closed registrar was called");
        books.require(is_whole, "what was registered is not one live region");
        books.require(sizes.len() <= self.max_entries, "the budget of entries was exceeded");
        books.require(sizes.iter().sum::<usize>() <= self.max_bytes, "the budget of bytes was exceeded");
        Ok(handle)
    }

    fn deregister(&self, base: usize, bytes: usize, handle: usize) {
        {
            let mut books = self.ledger.lock();
            let known = books.handles.remove(&handle).filter(|known| known.range == (base..base + bytes));
            books.require(known.is_some(), "what was deregistered is not a live registration");
            let is_in_order = known.is_none_or(|known| !known.owned || self.ledger.is_alive(&known));
            books.require(is_in_order, "a chunk was unmapped before it was deregistered");
        }
        self.ledger.play();
    }

    fn refusal(&self, region: &PointerInfo) -> Option<String> {
        (region.kind == MemoryKind::Managed).then(|| "it is managed".into())
    }
}
