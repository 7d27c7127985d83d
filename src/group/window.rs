//! NCCL's symmetric windows. Registering one is a collective of NCCL's, so the ranks agree before and after it.
#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::Group;
use super::wire::Channel;
use crate::cache::{Lease, Region};
use crate::registrar::CommRef;
use crate::sys::nccl::version_text;
use crate::{Error, Result};

/// `ncclCommWindowRegister` came with 2.27.
const OLDEST: i32 = 22700;

pub(super) enum Window {
    Unasked,
    /// It is deregistered with the chunk's registration, which the lease keeps until then.
    Open {
        handle: usize,
        lease: Lease,
    },
    Unavailable(String),
}

/// A rank's place in its communicator.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Member {
    rank: u32,
    size: u32,
    version: i32,
}

/// Whole communicators of one size have each rank equally often. NCCL would wait for ever for one that is missing.
fn check_whole(members: &[Member]) -> Result<()> {
    let mut counts = FxHashMap::<_, usize>::default();
    members.iter().for_each(|member| *counts.entry((member.size, member.rank)).or_default() += 1);
    let count = |size, rank| counts.get(&(size, rank));
    match members
        .iter()
        .position(|&Member { rank, size, .. }| count(size, rank) != count(size, (rank + 1) % size))
    {
        None => Ok(()),
        Some(rank) => Err(Error::RanksDisagree(format!(
            "not every rank of the communicator that rank {rank} named for the window is in this call and named it \
             too. Name the same communicator, or each rank's part of one split."
        ))),
    }
}

impl Window {
    /// **Collective.** Makes a window of the first `bytes` of a chunk that is registered with `comm`.
    pub(super) fn open(
        group: &Group,
        channel: &mut Channel,
        comm: &CommRef,
        chunk: &Region,
        bytes: usize,
    ) -> Result<Self> {
        let prepare = || {
            // A thread that holds one lock only tries another, and the rounds below must not fail for that.
            let transport = group.0.transport.as_ref().map(CommRef::lock).transpose()?;
            let entered = comm.enter()?;
            let (rank, size) = entered.place()?;
            let member = Member { rank: rank as u32, size: size as u32, version: entered.version() };
            Ok((member, comm.acquire(chunk)?, entered, transport))
        };
        let ((_, lease, entered, _transport), members) = channel.after(prepare(), |prepared| prepared.0)?;
        check_whole(&members)?;
        if let Some(rank) = members.iter().position(|member| member.version < OLDEST) {
            let version = version_text(members[rank].version);
            return Ok(Self::Unavailable(format!(
                "rank {rank} has NCCL {version}, and windows came with 2.27"
            )));
        }
        let opened = entered.open_window(&lease, bytes);
        if !matches!(opened, Ok(None)) {
            // Peers may have mapped it.
            group.pool().expose(chunk);
        }
        let (handle, have) = channel.after(opened, |handle| u8::from(handle.is_some()))?;
        match (handle, have.iter().position(|&has| has == 0)) {
            (Some(handle), None) => Ok(Self::Open { handle, lease }),
            (_, rank) => {
                entered.close_window(&lease);
                Ok(Self::Unavailable(format!(
                    "NCCL has no symmetric memory for the communicator of rank {}; NCCL_DEBUG=INFO shows why",
                    rank.unwrap_or(group.rank())
                )))
            }
        }
    }

    /// `None` too once its registrar was dropped or abandoned.
    pub(super) fn handle(&self) -> Option<usize> {
        match self {
            Self::Open { handle, lease } if !lease.is_evicted() => Some(*handle),
            _ => None,
        }
    }

    pub(super) fn fallback(&self) -> Option<&str> {
        if let Self::Unavailable(reason) = self { Some(reason) } else { None }
    }
}
