//! Collective workspaces and heaps: calls that succeed on all ranks, or fail on all with the same error.
//!
//! Each call alternates local steps with rounds. A local step never returns early: its outcome goes into the next
//! round, and only what a round tells all ranks decides what they do next.
//!
//! These are the all-gathers of each call. Telling all ranks an error's text takes up to 8 more, and no count depends
//! on the number of ranks.
//!
//! | call | all-gathers |
//! |---|---|
//! | make a group | 1; 3 with fabric; up to 8 more to tell why there is none |
//! | allocate a workspace | 2; a window adds 2; peers add 2 by fabric and 4 by fd |
//! | resize | 1 if it fits, and otherwise as for allocating |
//! | reallocate | 1 if the capacity stays, and otherwise 1 more than allocating |
//! | register | 2 |
//! | check registered, agree | 1 |
//! | a heap's allocation | 1, which also carries up to 21 of each rank's frees; 1 more for each wait, and for each further 21 |
//! | a heap's new chunk | 1; peers add 2 by fabric and 4 by fd; each window adds 3, and each registrar 2 |
//!
//! The largest group that has run is 64 simulated ranks. As an estimate for 10,000 ranks with 4 on a node: an
//! all-gather is 1.28 MB and takes 1 to 5 ms, and a group holds 1.4 MB of host memory, or 2.7 with the NCCL adapter.
//! Making it with fabric costs the first rank of a node up to 2,500 refused imports, which is 0.25 to 2.5 s if each
//! takes 0.1 to 1 ms.

mod heap;
mod nccl;
mod options;
mod part;
mod peers;
mod registered;
mod survey;
mod window;
mod wire;
mod workspace;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
pub(crate) use heap::ruled_out;
pub use heap::{Heap, HeapOptions, HeapStats, Routes};
pub use options::WorkspaceOptions;
pub use registered::Likeness;
pub use workspace::Workspace;

use crate::device::HandleTypes;
use crate::registrar::CommRef;
use crate::sys::not_forked;
use crate::{Error, Nccl, Pool, Result};
use survey::Layout;
use wire::{AllGather, Call, Channel};

/// Ranks that allocate together, each from its own pool. Clones are the same group.
///
/// A **collective** call must be made by all ranks, in the same order. It waits for them, and is also **blocking**.
/// It gives the same error on all, and then leaves everything as it was. Dropping a group is local.
/// Make none between `ncclGroupStart` and `ncclGroupEnd`, where NCCL would put off its part.
///
/// ```
/// # use dunnage::{Group, Pool, Runtime, WorkspaceOptions, sim::Sim};
/// # let pool = Pool::new(&Runtime::new(Sim::new(Default::default()))?.device(0)?)?;
/// # let (rank, size) = (0, 1);
/// # let all_gather = |mine: &[u8], all: &mut [u8]| Ok(all.copy_from_slice(mine));
/// let group = Group::new(&pool, rank, size, all_gather)?;
/// let work = group.alloc_with::<f64>(1000 + rank, &WorkspaceOptions::new().all_peers())?;
/// assert_eq!(work.len(), 1000 + size - 1);
/// let next_ranks_work = work.peer((rank + 1) % size)?;
/// # Ok::<(), dunnage::Error>(())
/// ```
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    pool: Pool,
    rank: usize,
    size: usize,
    layout: Layout,
    /// The communicator that the all-gather uses, if it is NCCL's.
    transport: Option<CommRef>,
    /// Held for a whole collective call, and taken before any communicator's lock.
    channel: Mutex<Channel>,
}

impl Group {
    /// **Collective.** Makes a group of `size` ranks, and settles how they can share memory.
    ///
    /// `all_gather(mine, all)` puts every rank's `mine` into `all` in rank order, as `MPI_Allgather` does. It runs
    /// only inside collective calls, on the caller's thread. If it fails, the group is of no further use.
    pub fn new(
        pool: &Pool,
        rank: usize,
        size: usize,
        all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<(), String> + Send + 'static,
    ) -> Result<Self> {
        Self::join(pool, (rank, size), Box::new(all_gather), None)
    }

    /// **Collective.** The group of an NCCL communicator's ranks, for as long as that registrar is open.
    ///
    /// It gathers through pinned host memory that it takes now, so ranks can still agree when a device is full.
    /// If it fails on one rank before the first all-gather, nothing can tell the others: abort the communicator.
    pub fn over_nccl(pool: &Pool, nccl: &Nccl) -> Result<Self> {
        not_forked()?;
        let comm = CommRef::new(nccl);
        let place = comm.enter()?.place()?;
        Self::join(pool, place, nccl::all_gather(comm.clone(), place.1)?, Some(comm))
    }

    fn join(
        pool: &Pool,
        (rank, size): (usize, usize),
        gather: AllGather,
        transport: Option<CommRef>,
    ) -> Result<Self> {
        not_forked()?;
        let mut channel = Channel::new(rank, size, gather)?;
        let layout = Layout::survey(&mut channel, pool)?;
        pool.device().runtime().note_fallback("group_fabric", layout.route.fallback());
        Ok(Self(Arc::new(Inner {
            pool: pool.clone(),
            rank,
            size,
            layout,
            transport,
            channel: channel.into(),
        })))
    }

    /// Starts a collective call.
    fn begin(&self, call: Call) -> Result<MutexGuard<'_, Channel>> {
        not_forked()?;
        let mut channel = self.0.channel.lock().unwrap_or_else(PoisonError::into_inner);
        channel.call = call;
        Ok(channel)
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        let size = self.size();
        let wrong =
            || Error::invalid(format!("there is no rank {rank} in a group of {size}. Count from zero."));
        if rank < size { Ok(()) } else { Err(wrong()) }
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// This rank's pool.
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// The one handle type that the ranks agreed on; none for `cuMemAlloc` memory.
    pub fn handles(&self) -> HandleTypes {
        self.0.layout.route.handles()
    }

    /// Why that is not fabric, naming the rank or the pair of ranks. It is the same on all ranks.
    pub fn fabric_fallback(&self) -> Option<&str> {
        self.0.layout.route.fallback()
    }

    /// Whether `rank` is in this rank's fabric domain or, with fd handles, on its node.
    pub fn is_near(&self, rank: usize) -> bool {
        rank < self.size() && self.0.layout.joins(&self.0.layout.route, self.rank(), rank)
    }

    /// **Collective.** A workspace with as many elements as the rank that asks for most, of unspecified contents.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Workspace<T>> {
        self.alloc_with(len, &WorkspaceOptions::new())
    }

    /// **Collective.** As [`alloc`](Self::alloc), with options.
    pub fn alloc_with<T: Pod>(&self, len: usize, options: &WorkspaceOptions) -> Result<Workspace<T>> {
        Workspace::new(self, len, options)
    }

    /// **Collective.** Makes any rank's error in a step of your own every rank's error.
    ///
    /// A rank may also call this with an error in place of any other collective call, which then fails with it.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.begin(Call::Agree)?.after(outcome, |_| ()).map(|(value, _)| value)
    }

    /// **Collective.** Compares up to 64 buffers, each an address and a size, with those of the other ranks.
    ///
    /// It fails if one is registered with `nccl` on some ranks and not on others, which can hang NCCL, or is
    /// registered and is memory that NCCL cannot share. A buffer of zero bytes matches anything.
    pub fn check_registered(&self, nccl: &Nccl, buffers: &[(usize, usize)]) -> Result<Likeness> {
        registered::compare(&mut *self.begin(Call::Check)?, nccl, buffers)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}
