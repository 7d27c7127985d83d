//! Memory that all ranks of a group have, in the same size and at the same offset.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::{Pod, Zeroable};

use super::part::{Part, Supply};
use super::survey::Route;
use super::wire::{Call, Channel, dissenter};
use super::{Group, WorkspaceOptions};
use crate::device::HandleTypes;
use crate::memory::GRANULE;
use crate::registrar::CommRef;
use crate::sys::{forked, not_forked};
use crate::{Error, Nccl, Result};

/// Far beyond any device, and small enough that no sum of sizes overflows.
const MOST_BYTES: usize = 1 << 56;

/// What must be the same on all ranks.
const TERMS: [&str; 9] = [
    "which workspace they mean",
    "the size of an element",
    "the label",
    "the number of open communicators",
    "whether they want a window",
    "whether they want peers",
    "whether they require a window",
    "whether they require all peers",
    "whether they require fabric handles",
];

/// What a rank says before anything is changed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Plan {
    len: u64,
    capacity: u64,
    terms: [u64; TERMS.len()],
}

/// One rank's part of memory that a [`Group`] allocated. It starts at offset zero of a chunk of its own.
///
/// Dropping it is local and **blocking**. It is safe while a slower peer still has it mapped: that peer keeps the
/// old memory to itself, and no new buffer is placed there.
pub struct Workspace<T> {
    /// `None` until some rank asks for more than nothing.
    part: Option<Part>,
    len: usize,
    number: u64,
    options: WorkspaceOptions,
    group: Group,
    _elements: PhantomData<T>,
}

/// The workspaces that only their addresses stand for, each with the size of its elements.
fn raw_workspaces() -> MutexGuard<'static, BTreeMap<usize, (Workspace<()>, usize)>> {
    static RAW: Mutex<BTreeMap<usize, (Workspace<()>, usize)>> = Mutex::new(BTreeMap::new());
    RAW.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Pod> Workspace<T> {
    pub(super) fn new(group: &Group, len: usize, options: &WorkspaceOptions) -> Result<Self> {
        let mut channel = group.begin(Call::Alloc)?;
        let (number, options, group) = (channel.workspaces, options.clone(), group.clone());
        let mut workspace = Self { part: None, len: 0, number, options, group, _elements: PhantomData };
        let usable = workspace.check_usable(&workspace.options.comms);
        let (len, capacity) = workspace.plan(&mut channel, usable.map(|()| len))?;
        workspace.provide(&mut channel, capacity)?;
        workspace.len = len;
        channel.workspaces += 1;
        Ok(workspace)
    }

    /// **Collective.** Gives the workspace as many elements as the rank that asks for most.
    ///
    /// If they fit its [capacity](Self::capacity), this is one all-gather and nothing else changes. Otherwise it
    /// moves to new memory and loses its contents, and its address, window and peers' addresses are new. It then
    /// takes room to spare if there is any: up to three times the size, and at most 1/64 of the device.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let group = self.group.clone();
        let mut channel = group.begin(Call::Resize)?;
        self.options.comms.retain(|comm| comm.check_open().is_ok());
        let (len, needed) = self.plan(&mut channel, Ok(len))?;
        if needed > self.capacity() {
            let roomy = needed + (3 * needed).min(group.0.layout.device_bytes / 64);
            match self.provide(&mut channel, roomy) {
                Err(error) if error.is_shortage() => self.provide(&mut channel, needed),
                outcome => outcome,
            }?;
        }
        self.len = len;
        Ok(())
    }

    /// **Collective.** As [`resize`](Self::resize), with no room to spare, so that it also shrinks. The old memory goes
    /// back to the driver first, so only the larger of the two sizes is ever needed.
    ///
    /// Unless the capacity stays the same, it moves and loses its contents. If the new memory cannot be had, all ranks
    /// get the error and are left with an empty workspace, which keeps its options and can be resized again.
    pub fn reallocate(&mut self, len: usize) -> Result<()> {
        let group = self.group.clone();
        let mut channel = group.begin(Call::Reallocate)?;
        self.options.comms.retain(|comm| comm.check_open().is_ok());
        let least = std::mem::take(&mut self.options.capacity);
        let planned = self.plan(&mut channel, self.check_usable(&[]).map(|()| len));
        let (len, needed) = planned.inspect_err(|_| self.options.capacity = least)?;
        if needed.next_multiple_of(GRANULE) != self.capacity() {
            let chunk = self.address();
            (self.part, self.len) = (None, 0);
            group.pool().release_chunk(chunk);
            // The old memory is free only once all peers have unmapped it.
            channel.round(Ok(()))?;
            self.provide(&mut channel, needed)?;
        }
        self.len = len;
        Ok(())
    }

    /// **Collective.** Registers the workspace with further communicators, as its
    /// [options](WorkspaceOptions::register) can. Closing a registrar undoes that, and needs no call here.
    pub fn register(&mut self, communicators: &[&Nccl]) -> Result<()> {
        let group = self.group.clone();
        let mut channel = group.begin(Call::Register)?;
        let comms: Vec<_> = communicators.iter().map(|nccl| CommRef::new(nccl)).collect();
        self.options.comms.retain(|comm| comm.check_open().is_ok());
        self.plan(&mut channel, self.check_usable(&comms).map(|()| self.len))?;
        if let Some(part) = &mut self.part {
            part.registrations.extend(&mut channel, comms.iter().map(Some))?;
        }
        for comm in comms {
            if !self.options.comms.iter().any(|known| known.id() == comm.id()) {
                self.options.comms.push(comm);
            }
        }
        Ok(())
    }

    fn check_usable(&self, comms: &[CommRef]) -> Result<()> {
        let runtime = self.group.pool().device().runtime();
        comms.iter().chain(&self.options.window).try_for_each(|comm| comm.check_usable_in(runtime))?;
        self.options.check_peers(&self.group)
    }

    fn propose(&self, len: usize) -> Result<Plan> {
        let options = &self.options;
        let capacity = len.saturating_mul(size_of::<T>()).max(options.capacity);
        if capacity > MOST_BYTES {
            return Err(Error::invalid(format!(
                "no device has room for {len} elements of {} bytes with a capacity of {}. Check for a negative number \
                 or an overflow.",
                size_of::<T>(),
                options.capacity
            )));
        }
        let terms = [
            self.number,
            size_of::<T>() as u64,
            crc32fast::hash(options.label.as_deref().unwrap_or_default().as_bytes()).into(),
            options.comms.len() as u64,
            options.window.is_some().into(),
            options.peers.is_some().into(),
            options.require_window.into(),
            options.require_peers.into(),
            options.require_fabric.into(),
        ];
        Ok(Plan { len: len as u64, capacity: capacity as u64, terms })
    }

    /// The first round of a call. Gives the largest length, and the bytes that are needed.
    fn plan(&self, channel: &mut Channel, len: Result<usize>) -> Result<(usize, usize)> {
        let all = channel.round(len.and_then(|len| self.propose(len)))?;
        for (index, term) in TERMS.iter().enumerate() {
            if let Some(rank) = dissenter(&all, |plan| plan.terms[index]) {
                return Err(Error::RanksDisagree(format!(
                    "ranks 0 and {rank} differ in {term}. Make the same calls in the same order, with the same \
                     options, on all ranks."
                )));
            }
        }
        let most = |of: fn(&Plan) -> u64| all.iter().map(of).max().unwrap_or(0) as usize;
        Ok((most(|plan| plan.len), most(|plan| plan.capacity)))
    }

    /// Moves to new memory. The old goes only once all ranks have the new.
    fn provide(&mut self, channel: &mut Channel, bytes: usize) -> Result<()> {
        if bytes > 0 {
            let (supply, bytes) = (Supply::of(&self.group), bytes.next_multiple_of(GRANULE));
            self.part = Some(Part::new(&self.group, channel, &supply, bytes, &self.options)?);
        }
        Ok(())
    }
}

impl<T> Workspace<T> {
    /// Gives its address in its place, for a library that hands out pointers and keeps no table of them. One that has no
    /// capacity is freed, and gives zero.
    #[must_use = "the memory is leaked unless the workspace is taken back"]
    pub fn into_raw(self) -> usize {
        let address = self.address();
        if address != 0 && !forked() {
            raw_workspaces().insert(address, (self.cast(), size_of::<T>()));
        }
        address
    }

    /// Takes back the workspace for which [`into_raw`](Self::into_raw) gave `address`, to use it or to drop it.
    pub fn from_raw(address: usize) -> Result<Self> {
        not_forked()?;
        let mut raw = raw_workspaces();
        let is_there = raw.get(&address).is_some_and(|(_, element)| *element == size_of::<T>());
        let found = is_there.then(|| raw.remove(&address)).flatten();
        found.map(|(workspace, _)| workspace.cast()).ok_or_else(|| {
            Error::invalid(format!(
                "{address:#x} stands for no workspace with elements of {} bytes. Pass what `into_raw` gave, once.",
                size_of::<T>()
            ))
        })
    }

    fn cast<U>(self) -> Workspace<U> {
        let Self { part, len, number, options, group, .. } = self;
        Workspace { part, len, number, options, group, _elements: PhantomData }
    }

    /// Its GPU address; zero while it has no capacity.
    pub fn address(&self) -> usize {
        self.part.as_ref().map_or(0, |part| part.buffer.address())
    }

    /// Its GPU address as a pointer, for C libraries.
    pub fn as_ptr(&self) -> *mut T {
        self.address() as *mut T
    }

    /// The number of elements, which is the same on all ranks.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The bytes up to which it can be resized in place, which are the same on all ranks.
    pub fn capacity(&self) -> usize {
        self.part.as_ref().map_or(0, |part| part.buffer.bytes())
    }

    /// Its group.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The address at which this rank reaches the workspace of `rank`, which may be itself. Otherwise the error says
    /// why it cannot. Ordering accesses between ranks is up to you.
    pub fn peer(&self, rank: usize) -> Result<usize> {
        self.group.check_rank(rank)?;
        match &self.part {
            Some(Part { peers, .. }) if rank != self.group.rank() => peers.addresses.of(&self.group, rank),
            _ => Ok(self.address()),
        }
    }

    /// Its `ncclWindow_t`, which covers its capacity. All ranks have one, or none has.
    pub fn window(&self) -> Option<usize> {
        self.part.as_ref()?.window.handle()
    }

    fn route(&self) -> &Route {
        self.part.as_ref().map_or(&self.group.0.layout.route, |part| &part.peers.addresses.route)
    }

    /// The handle type that the ranks agreed on for it: the [group's](Group::handles), unless an import was refused.
    pub fn handles(&self) -> HandleTypes {
        self.route().handles()
    }

    /// Why that is not fabric. Like the other fallbacks, it is the same on all ranks, so they can branch on it.
    pub fn fabric_fallback(&self) -> Option<&str> {
        self.route().fallback()
    }

    /// The first pair of ranks of which one asked for the other and cannot reach it, and why.
    pub fn peer_fallback(&self) -> Option<&str> {
        self.part.as_ref()?.peers.fallback.as_deref()
    }

    /// Why it has no window, although one was asked for. It is then registered plainly.
    pub fn window_fallback(&self) -> Option<&str> {
        self.part.as_ref()?.window.fallback()
    }
}

impl<T> fmt::Debug for Workspace<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workspace<{}>({} at {:#x})", std::any::type_name::<T>(), self.len, self.address())
    }
}
