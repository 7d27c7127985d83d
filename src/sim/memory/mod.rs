//! Simulated memory: what lies at each address.

mod addresses;
mod alloc;
mod driver;
mod ipc;
mod pages;
mod physical;
mod share;
mod view;
mod vmm;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(super) use pages::Pages;
pub(super) use physical::Physical;
pub(super) use view::View;

use super::state::State;
use super::{Profile, Usage};
use crate::sys::cuda::{Location, PointerAttributes, RawContext, abi};
use addresses::AddressSpace;
use alloc::Block;
use physical::Ledger;

/// The size and alignment of physical memory.
pub(super) const GRANULARITY: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// From `cuMemAlloc`.
    Device,
    /// From `cuMemAllocAsync`.
    Pool,
    Managed,
    Pinned,
    Registered,
    /// From `cuIpcOpenMemHandle`.
    Opened,
    /// From `cuMemMap`.
    Mapped,
}

impl Kind {
    /// Whether the bytes lie at the address itself, rather than in the physical memory's own pages.
    fn in_place(self) -> bool {
        matches!(self, Self::Managed | Self::Pinned | Self::Registered)
    }
}

/// One allocation or mapping.
pub(super) struct Region {
    pub base: usize,
    pub bytes: usize,
    pub id: u64,
    pub kind: Kind,
    pub device: i32,
    /// The context that it dies with, or zero.
    context: usize,
    /// Its memory and the address of that memory's first byte. Registered memory has none.
    pub physical: Option<(Arc<Physical>, usize)>,
    /// Who may use a mapping.
    access: Vec<Location>,
    /// The stream on which its free is queued. Only earlier work may still use it.
    freed_on: Option<u64>,
}

impl Region {
    pub(super) fn range(&self) -> Range<usize> {
        self.base..self.base + self.bytes
    }

    pub(super) fn on_device(&self) -> bool {
        self.kind == Kind::Managed || self.physical.as_ref().is_some_and(|(physical, _)| physical.on_device())
    }

    /// Whether GPUDirect RDMA can pin it.
    pub(super) fn rdma(&self) -> bool {
        self.physical.as_ref().is_some_and(|(physical, _)| physical.prop.rdma != 0)
    }
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

pub(super) struct MemoryTable {
    regions: BTreeMap<usize, Region>,
    /// The memory that allocations are cut from, by address.
    blocks: BTreeMap<usize, Block>,
    /// From base to size.
    reservations: BTreeMap<usize, usize>,
    /// Physical handles and how many references the program has to each.
    handles: FxHashMap<usize, (Arc<Physical>, usize)>,
    /// By address. Some may have gone with their contexts.
    opened: BTreeMap<usize, ipc::Opened>,
    space: AddressSpace,
    ledger: Arc<Ledger>,
    pub unmapped_while_registered: u64,
}

impl MemoryTable {
    pub(super) fn new(profile: &Profile) -> Self {
        Self {
            regions: BTreeMap::new(),
            blocks: BTreeMap::new(),
            reservations: BTreeMap::new(),
            handles: FxHashMap::default(),
            opened: BTreeMap::new(),
            space: AddressSpace::new(profile.addresses),
            ledger: Arc::new(Ledger::new(profile)),
            unmapped_while_registered: 0,
        }
    }

    pub(super) fn count(&self, usage: &mut Usage) {
        self.ledger.count(usage);
        usage.handles = self.handles.values().map(|handle| handle.1).sum();
        usage.reservations = self.reservations.len();
        usage.reserved_bytes = self.reservations.values().sum();
        usage.mappings = self.regions.values().filter(|region| region.kind == Kind::Mapped).count();
        usage.allocations = self.regions.len() - usage.mappings;
    }

    /// The region at an address, even if its free is queued.
    fn backed(&self, address: usize) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.range().contains(&address).then_some(region)
    }

    /// The region at an address, as the program sees it.
    pub(super) fn region(&self, address: usize) -> Option<&Region> {
        self.backed(address).filter(|region| region.freed_on.is_none())
    }

    /// The physical memory mapped at an address, and where it starts. Small allocations need not fill it.
    pub(super) fn physical_at(&self, address: usize) -> Option<(Arc<Physical>, usize)> {
        let block =
            self.blocks.range(..=address).next_back().map(|(&start, block)| (block.physical.clone(), start));
        block
            .filter(|(physical, start)| address < start + physical.bytes)
            .or_else(|| self.region(address)?.physical.clone())
    }

    /// The regions that cover a range without a gap.
    pub(super) fn cover(&self, range: &Range<usize>) -> Option<Vec<&Region>> {
        let (mut regions, mut next) = (Vec::new(), range.start);
        while next < range.end {
            let region = self.backed(next)?;
            next = region.range().end;
            regions.push(region);
        }
        (regions.len() <= 1 || regions.iter().all(|region| region.kind == Kind::Mapped)).then_some(regions)
    }

    /// Whether the driver knows nothing of this address, so that it can only be the program's own memory.
    pub(super) fn is_pageable(&self, address: usize) -> bool {
        self.backed(address).is_none() && !self.space.contains(address)
    }

    fn reservation(&self, address: usize) -> Option<Range<usize>> {
        let (&base, &bytes) = self.reservations.range(..=address).next_back()?;
        Some(base..base + bytes).filter(|range| range.contains(&address))
    }

    fn attributes(&self, address: usize) -> PointerAttributes {
        /// `CU_DEVICE_INVALID`.
        const NO_DEVICE: i32 = -2;
        let region = self.region(address);
        let range = self.reservation(address).or(region.map(Region::range)).unwrap_or_default();
        let (range_start, range_size) = (range.start, range.len());
        let Some(region) = region else {
            return PointerAttributes { device: NO_DEVICE, range_start, range_size, ..Default::default() };
        };
        PointerAttributes {
            context: RawContext(region.context),
            memory_type: if region.on_device() { abi::MEMORY_DEVICE } else { abi::MEMORY_HOST },
            buffer_id: region.id,
            managed: region.kind == Kind::Managed,
            device: region.device,
            legacy_ipc: region.kind == Kind::Device,
            range_start,
            range_size,
            handle_types: region.physical.as_ref().map_or(0, |(physical, _)| physical.prop.handle_types),
            rdma: region.rdma(),
            mempool: if region.kind == Kind::Pool { (9 << 32) + region.device as usize * 16 } else { 0 },
        }
    }
}

impl State {
    /// Takes a region out of the address space, and reports what still relied on it.
    fn remove_region(&mut self, base: usize) -> Option<Region> {
        let region = self.memory.regions.remove(&base)?;
        if self.queue.uses(&region.range()) {
            self.breach(format_args!("queued work still uses the {} bytes at {base:#x}", region.bytes));
        }
        if self.nccl.holds(region.id, &region.range()) || self.gdr.holds(region.id, &region.range()) {
            self.memory.unmapped_while_registered += 1;
        }
        Some(region)
    }
}
