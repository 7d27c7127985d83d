//! NCCL's symmetric windows. Registering one is a collective of NCCL's, so the ranks agree before and after it.
#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::Group;
use super::part::Part;
use super::wire::Channel;
use crate::cache::Lease;
use crate::registrar::{CommRef, Entered, WindowName};
use crate::sync::unique_id;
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

/// A rank's place in its communicator, and the windows that it has open there. A rank that is in none has a size of zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Member {
    /// Rank 0's names the new window.
    number: u64,
    rank: u32,
    size: u32,
    version: i32,
    /// Checksums of the names of all the windows, and of those that this group made.
    windows: u32,
    own_windows: u32,
    padding: u32,
}

impl Member {
    fn of(entered: &Entered<'_>, maker: u64) -> Result<Self> {
        let ((rank, size), open) = (entered.place()?, entered.windows());
        Ok(Self {
            number: unique_id(),
            rank: rank as u32,
            size: size as u32,
            version: entered.version(),
            windows: checksum(open.iter()),
            own_windows: checksum(open.iter().filter(|name| name.group == maker)),
            padding: 0,
        })
    }
}

fn checksum<'a>(names: impl Iterator<Item = &'a WindowName>) -> u32 {
    crc32fast::hash(bytemuck::cast_slice(&Vec::from_iter(names.copied())))
}

/// The first member that is in no whole communicator of members with its `key`. Whole communicators of one size
/// have each rank equally often.
fn stray(members: &[Member], key: impl Fn(&Member) -> u32) -> Option<usize> {
    let place =
        |member: &Member, step: u32| (key(member), member.size, (member.rank + step) % member.size.max(1));
    let mut counts = FxHashMap::<_, usize>::default();
    members.iter().for_each(|member| *counts.entry(place(member, 0)).or_default() += 1);
    members.iter().position(|member| counts.get(&place(member, 0)) != counts.get(&place(member, 1)))
}

/// NCCL would wait for ever for a rank that is missing. And each rank puts a new window in the first gap between its
/// open ones, while multicast needs one offset on all.
fn check_members(members: &[Member]) -> Result<()> {
    if let Some(rank) = stray(members, |_| 0) {
        return Err(Error::RanksDisagree(format!(
            "not every rank of the communicator that rank {rank} named for the window is in this call and named it \
             too. Name the same communicator, or each rank's part of one split."
        )));
    }
    let mut inside = members.iter().enumerate().filter(|(_, member)| member.size > 0);
    let own_windows = inside.next().map(|(_, first)| first.own_windows);
    let dissenter = inside.find(|(_, member)| Some(member.own_windows) != own_windows).map(|(rank, _)| rank);
    match dissenter.or_else(|| stray(members, |member| member.windows)) {
        None => Ok(()),
        Some(rank) => Err(Error::RanksDisagree(format!(
            "rank {rank} and another have different windows open, so NCCL would place the new one at different \
             offsets. Free a workspace with a window on all ranks before making the next."
        ))),
    }
}

/// **Collective.** Fails unless all ranks of each communicator that a rank names are in the call, and name it too.
pub(super) fn check_whole(channel: &mut Channel, comm: Option<&CommRef>) -> Result<()> {
    let mine = comm.map_or(Ok(Member::zeroed()), |comm| Member::of(&comm.enter()?, channel.group));
    check_members(&channel.round(mine)?)
}

impl Window {
    /// **Collective.** Makes a window of a part that is registered with `comm`. A rank with none only takes part.
    pub(super) fn open(
        group: &Group,
        channel: &mut Channel,
        comm: Option<&CommRef>,
        part: &Part,
    ) -> Result<Self> {
        let (maker, chunk) = (channel.group, &part.registrations.chunk);
        let prepare = |comm| {
            // A thread that holds one lock only tries another, and the rounds below must not fail for that.
            let transport = group.0.transport.as_ref().map(CommRef::lock).transpose()?;
            let entered = CommRef::enter(comm)?;
            Ok((Member::of(&entered, maker)?, comm.acquire(chunk)?, entered, transport))
        };
        let outsider = Member { number: unique_id(), ..Member::zeroed() };
        let (prepared, members) =
            channel.after(comm.map(prepare).transpose(), |it| it.as_ref().map_or(outsider, |it| it.0))?;
        check_members(&members)?;
        if let Some(rank) = members.iter().position(|member| member.size > 0 && member.version < OLDEST) {
            let version = version_text(members[rank].version);
            return Ok(Self::Unavailable(format!(
                "rank {rank} has NCCL {version}, and windows came with 2.27"
            )));
        }
        let name = WindowName { group: maker, number: members[0].number };
        let open = |(_, lease, entered, _): &(_, Lease, Entered<'_>, _)| {
            let opened = entered.open_window(lease, part.buffer.bytes(), name);
            if !matches!(opened, Ok(None)) {
                // Peers may have mapped it.
                part.buffer.pool().expose(chunk);
            }
            opened
        };
        let opened = prepared.as_ref().map_or(Ok(None), open);
        let (handle, have) = channel.after(opened, |handle| u8::from(handle.is_some() || comm.is_none()))?;
        let Some(rank) = have.iter().position(|&has| has == 0) else {
            return Ok(prepared
                .zip(handle)
                .map_or(Self::Unasked, |((_, lease, ..), handle)| Self::Open { handle, lease }));
        };
        prepared.iter().for_each(|(_, lease, entered, _)| entered.close_window(lease));
        Ok(Self::Unavailable(format!(
            "NCCL has no symmetric memory for the communicator of rank {rank}; NCCL_DEBUG=INFO shows why"
        )))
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
