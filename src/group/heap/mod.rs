//! A group's memory, with the same chunks and offsets on every rank.
//!
//! A chunk is a `Part`, as a workspace is. But a workspace is not a small heap: its free is local and gives the memory
//! back, while only a collective call can shrink a heap.
#![forbid(unsafe_code)]

mod calls;
mod chunks;
mod directory;
mod frees;
mod registrars;
mod routes;
mod space;
mod state;

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
pub use routes::Routes;
pub(crate) use routes::ruled_out;

use super::part::Supply;
use super::wire::{Call, dissenter};
use super::{Group, WorkspaceOptions};
use crate::registrar::CommRef;
use crate::sys::{forked, not_forked};
use crate::{Buffer, Error, HandlePolicy, Nccl, Register, Result};
use calls::Session;
use chunks::Chunks;
use registrars::Collective;
use state::State;

/// Options for a [`Heap`].
#[derive(Debug, Clone)]
#[must_use]
pub struct HeapOptions {
    chunks: WorkspaceOptions,
    has_zero_cta_policy: bool,
}

impl Default for HeapOptions {
    fn default() -> Self {
        let chunks = WorkspaceOptions { is_exact: true, ..WorkspaceOptions::new() };
        Self { chunks: chunks.label("heap").all_peers(), has_zero_cta_policy: false }
    }
}

impl HeapOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the pool's reports call the heap's chunks. Ranks compare labels.
    pub fn label(self, label: impl Into<Arc<str>>) -> Self {
        Self { chunks: self.chunks.label(label), ..self }
    }

    /// Maps only these ranks' memory, in place of that of all ranks that this one can reach. Each rank has its own
    /// list, which may be empty.
    pub fn peers(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { chunks: self.chunks.peers(ranks), ..self }
    }

    /// Says that the communicators were configured with `NCCL_CTA_POLICY_ZERO`, which NCCL cannot be asked. It changes
    /// only what [`Heap::routes`] reports.
    pub fn zero_cta_policy(self, has_zero_cta_policy: bool) -> Self {
        Self { has_zero_cta_policy, ..self }
    }
}

/// What a [`Heap`] holds on this rank. The rest of `reserved_bytes` is free.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapStats {
    /// Its chunks. All ranks have the same.
    pub chunks: usize,
    /// Their bytes.
    pub reserved_bytes: usize,
    /// The buffers that this rank has not freed.
    pub live_buffers: usize,
    /// Their bytes, each rounded up to 256.
    pub live_bytes: usize,
    /// What this rank has freed, and the last collective call did not find all ranks to have finished with.
    pub waiting_bytes: usize,
}

/// Memory in which each buffer has the same chunk and offset on all ranks of a [`Group`], as NCCL's windows, puts and
/// copy engines need. Clones are the same heap.
///
/// Allocating is collective. Freeing is local, plain or in stream order, and ranks may free in any order. A rank frees a
/// buffer after all its own work on it, which includes its puts and copies to the other ranks' parts.
///
/// Dropping the last clone is local and **blocking**. Live buffers go on working, and freeing the last of them then ends
/// the heap, which is blocking too. [Remove](Self::remove_registrar) its collective registrars first, or its memory stays.
///
/// ```
/// # use dunnage::{Group, Heap, Pool, Runtime, sim::Sim};
/// # let pool = Pool::new(&Runtime::new(Sim::new(Default::default()))?.device(0)?)?;
/// # let group = Group::new(&pool, 0, 1, |mine: &[u8], all: &mut [u8]| Ok(all.copy_from_slice(mine)))?;
/// let heap = Heap::new(&group)?;
/// let halo = heap.alloc::<f64>(1000 + group.rank())?;
/// let next_ranks_halo = heap.peer(halo.address(), (group.rank() + 1) % group.size())?;
/// # Ok::<(), dunnage::Error>(())
/// ```
#[derive(Clone)]
pub struct Heap(Arc<Handle>);

struct Handle {
    state: Arc<State>,
    has_zero_cta_policy: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        match forked() {
            true => std::mem::forget(self.state.clone()),
            false => self.state.give_up(),
        }
    }
}

impl Heap {
    /// **Collective.** A heap that maps all peers that are near. It takes no memory until it is used.
    pub fn new(group: &Group) -> Result<Self> {
        Self::with_options(group, HeapOptions::new())
    }

    /// **Collective.** A heap with the given options.
    pub fn with_options(group: &Group, options: HeapOptions) -> Result<Self> {
        let HeapOptions { chunks: options, has_zero_cta_policy } = options;
        let mut channel = group.begin(Call::MakeHeap)?;
        let label = crc32fast::hash(options.label.as_deref().unwrap_or_default().as_bytes());
        let labels = channel.round(options.check_peers(group).map(|()| label))?;
        if let Some(rank) = dissenter(&labels, |&label| label) {
            return Err(Error::RanksDisagree(format!(
                "ranks 0 and {rank} differ in the heap's label. Make the same heaps in the same order on all ranks."
            )));
        }
        channel.heaps += 1;
        let state = Arc::new(State::new(group, channel.heaps, Chunks::new(Supply::of(group), options)));
        Ok(Self(Arc::new(Handle { state, has_zero_cta_policy })))
    }

    fn collectively<T>(&self, call: Call, body: impl FnOnce(&mut Session<'_>) -> Result<T>) -> Result<T> {
        let state = &self.0.state;
        let (mut channel, mut agreed) = (state.group.begin(call)?, state.agreed());
        body(&mut Session::new(state, &mut channel, agreed.as_mut().expect("a heap outlives its handles")))
    }

    /// Its group.
    pub fn group(&self) -> &Group {
        &self.0.state.group
    }

    /// **Collective.** A buffer with as many bytes as the rank that asks for most, of unspecified contents.
    ///
    /// If it fits in memory that all ranks have freed and finished with, this is one all-gather. Otherwise the ranks wait
    /// for the work behind their frees, and the heap grows only if that does not help.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let (address, bytes) =
            self.collectively(Call::HeapAlloc, |call| call.alloc(bytes, align_of::<T>()))?;
        Ok(Buffer::of_tenant(self.group().pool(), address, bytes.checked_div(size_of::<T>()).unwrap_or(len)))
    }

    /// **Collective.** Makes sure that as many bytes as any rank asks for are free in one piece, which takes buffers of
    /// all sizes. That chunk stays until a trim, or until the heap is short of memory.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.collectively(Call::HeapReserve, |call| call.reserve(bytes))
    }

    /// **Collective.** Gives back the chunks that all ranks have freed, but for as many bytes as any rank wants kept.
    /// Returns the bytes released.
    pub fn trim(&self, keep_bytes: usize) -> Result<usize> {
        self.collectively(Call::HeapTrim, |call| call.trim(keep_bytes))
    }

    /// **Collective.** Registers all chunks, present and future, with a communicator, and makes each a window of it.
    ///
    /// Each rank passes its own part of a split, such as its row, or `None` if it has none. All ranks of each
    /// communicator must be in the group. The heap holds leases on the registrar until the windows are removed.
    pub fn add_window<'a>(&self, nccl: impl Into<Option<&'a Nccl>>) -> Result<()> {
        let comm = nccl.into().map(CommRef::new);
        self.collectively(Call::AddWindow, |call| call.add_window(comm))
    }

    /// **Collective.** Undoes [`add_window`](Self::add_window), after the work of all ranks. Buffers stay as they are.
    pub fn remove_window<'a>(&self, nccl: impl Into<Option<&'a Nccl>>) -> Result<()> {
        let comm = nccl.into().map(CommRef::new);
        self.collectively(Call::RemoveWindow, |call| call.remove_window(comm))
    }

    /// **Collective.** Which routes are open on the communicators of one [`add_window`](Self::add_window). They are
    /// found by trying, so an empty heap takes its first chunk.
    pub fn routes<'a>(&self, nccl: impl Into<Option<&'a Nccl>>) -> Result<Routes> {
        let comm = nccl.into().map(CommRef::new);
        self.collectively(Call::Routes, |call| call.routes(comm, self.0.has_zero_cta_policy))
    }

    /// **Collective.** Registers all chunks, present and future, with a library whose registration is collective.
    ///
    /// The callbacks run inside the heap's collective calls, on all ranks together and in one order. They
    /// may make no collective call on the group. If `register` fails on only some ranks, `deregister` runs on all, and
    /// gets the handle zero on those.
    ///
    /// Chunks become multiples of `granularity`, a power of two or zero. Unless `handles` is `Auto`, they get that one
    /// handle type and no other. Idle chunks that differ in either are released, and one with buffers is an error.
    pub fn add_registrar(
        &self,
        name: &str,
        callbacks: impl Register,
        granularity: usize,
        handles: HandlePolicy,
    ) -> Result<()> {
        let registrar = Collective::new(name, callbacks, granularity, handles);
        self.collectively(Call::AddRegistrar, |call| call.add_registrar(registrar))
    }

    /// **Collective.** Undoes [`add_registrar`](Self::add_registrar), after the work of all ranks.
    pub fn remove_registrar(&self, name: &str) -> Result<()> {
        self.collectively(Call::RemoveRegistrar, |call| call.remove_registrar(name))
    }

    /// The `ncclWindow_t` that holds `address`, and the offset in it, as `ncclPutSignal` and the device API take them.
    /// Like the other lookups, it takes any address in a buffer, and no lock.
    #[inline]
    pub fn window(&self, address: usize, nccl: &Nccl) -> Result<(usize, usize)> {
        not_forked()?;
        let (directory, registrar) = (self.0.state.directory.load(), nccl.core());
        let (chunk, offset) = directory.find(address)?;
        match chunk.windows.iter().find(|(id, _)| *id == registrar.id) {
            _ if registrar.is_abandoned() => Err(Error::Closed(nccl.name().into())),
            Some((_, Ok(window))) => Ok((*window, offset)),
            Some((_, Err(cause))) => Err(Error::Unsupported {
                what: "the heap has no window",
                cause: cause.clone(),
                remedy: "Use ncclSend and ncclRecv, which are registered.",
            }),
            None => {
                Err(Error::invalid(format!("the heap has no windows on {}. Add them first.", nccl.name())))
            }
        }
    }

    /// The address at which this rank reaches what `address` is on the group's `rank`, which may be itself. Otherwise
    /// the error says why it cannot. Ordering accesses between ranks is up to you.
    #[inline]
    pub fn peer(&self, address: usize, rank: usize) -> Result<usize> {
        not_forked()?;
        let directory = self.0.state.directory.load();
        let (chunk, offset) = directory.find(address)?;
        match rank == self.group().rank() {
            true => Ok(address),
            false => chunk.peers.of(self.group(), rank).map(|base| base + offset),
        }
    }

    /// What the [registrar](Self::add_registrar) of this name gave for the chunk of `address`, and the offset in that.
    #[inline]
    pub fn registration(&self, address: usize, name: &str) -> Result<(usize, usize)> {
        not_forked()?;
        let directory = self.0.state.directory.load();
        let (chunk, offset) = directory.find(address)?;
        let unknown = || Error::invalid(format!("the heap has no registrar named {name}. Add it first."));
        chunk
            .handles
            .iter()
            .find(|(known, _)| **known == *name)
            .map(|(_, handle)| (*handle, offset))
            .ok_or_else(unknown)
    }

    /// For libdunnage: fails if dropping it would leave its memory to a collective registrar.
    #[doc(hidden)]
    pub fn check_droppable(&self) -> Result<()> {
        self.0.state.registrar().map_or(Ok(()), |name| {
            Err(Error::Busy(format!("the heap is registered with {name}. Remove that on all ranks first.")))
        })
    }

    /// What it holds on this rank.
    pub fn stats(&self) -> HeapStats {
        if forked() {
            return HeapStats::default();
        }
        let (live_buffers, live_bytes, waiting_bytes) = self.0.state.buffers.counts();
        let directory = self.0.state.directory.load();
        let reserved_bytes = directory.entries().iter().map(|chunk| chunk.bytes).sum();
        HeapStats {
            chunks: directory.entries().len(),
            reserved_bytes,
            live_buffers,
            live_bytes,
            waiting_bytes,
        }
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Heap({} of {:?})", self.0.state.number, self.group())
    }
}
