//! Memory that the driver places itself: `cuMemAlloc` and its kin.

use std::sync::Arc;

use super::addresses::FreeRanges;
use super::pages::{Fill, refill};
use super::{GRANULARITY, Kind, Physical, Region, overlap};
use crate::sim::Addresses;
use crate::sim::state::{Call, Outcome, State, require};
use crate::sim::work::Work;
use crate::sys::CudaError as E;
use crate::sys::cuda::{AllocationProp, Location, RawStream};

/// How far apart small allocations lie.
const SPACING: usize = 512;
/// Allocations up to this size share blocks.
const SMALL: usize = GRANULARITY / 2;

/// Mapped physical memory that holds one large allocation, or small ones of one kind, device and context.
pub(super) struct Block {
    pub physical: Arc<Physical>,
    shared_by: Option<(Kind, i32, usize)>,
    free: FreeRanges,
    allocations: usize,
}

impl Block {
    /// One that has a single allocation, and no room for more.
    pub(super) fn of_one(physical: Arc<Physical>) -> Self {
        Self { physical, shared_by: None, free: FreeRanges::default(), allocations: 1 }
    }
}

impl State {
    /// Allocates in `context`.
    pub(in crate::sim) fn allocate(&mut self, kind: Kind, bytes: usize, context: usize) -> Outcome<usize> {
        require(bytes > 0, E::INVALID_VALUE)?;
        let spaced = bytes.checked_next_multiple_of(SPACING).ok_or(E::OUT_OF_MEMORY)?;
        let device = self.contexts.device(context);
        let context = if kind == Kind::Pool { 0 } else { self.contexts.whole(context) };
        let shared_by = (bytes <= SMALL).then_some((kind, device, context));
        let cut = |start: usize, block: &mut Block| {
            let base = block.free.take(spaced, SPACING, Addresses::Rising)?;
            block.allocations += 1;
            Some((base, (block.physical.clone(), start)))
        };
        let mut open = self.memory.blocks.iter_mut().filter(|(_, block)| block.shared_by == shared_by);
        let (base, physical) =
            match shared_by.and_then(|_| open.find_map(|(&start, block)| cut(start, block))) {
                Some(found) => found,
                None => {
                    let (start, physical) = self.map_block(kind, device, spaced)?;
                    let mut free = FreeRanges::default();
                    free.give(start, physical.bytes);
                    let block = Block { physical, shared_by, free, allocations: 0 };
                    cut(start, self.memory.blocks.entry(start).or_insert(block)).ok_or(E::OUT_OF_MEMORY)?
                }
            };
        let (id, physical) = (self.new_id(), Some(physical));
        let region =
            Region { base, bytes, id, kind, device, context, physical, access: vec![], freed_on: None };
        self.memory.regions.insert(base, region);
        Ok(base)
    }

    fn map_block(&mut self, kind: Kind, device: i32, bytes: usize) -> Outcome<(usize, Arc<Physical>)> {
        let bytes = bytes.checked_next_multiple_of(GRANULARITY).ok_or(E::OUT_OF_MEMORY)?;
        let location = if kind.in_place() { Location::host_numa(0) } else { Location::device(device) };
        let prop = AllocationProp::new(location, 0, kind == Kind::Device && self.profile.rdma);
        let physical = Physical::new(self.new_id(), bytes, prop, &self.memory.ledger)?;
        let start = self.memory.space.take(bytes, GRANULARITY).ok_or(E::OUT_OF_MEMORY)?;
        let fill = if kind == Kind::Pinned { Fill::SharedZeros } else { Fill::Zeros };
        // SAFETY: the range was just taken from our address space.
        if kind.in_place() && unsafe { refill(start, bytes, fill) }.is_err() {
            self.memory.space.free.give(start, bytes);
            return Err(E::OUT_OF_MEMORY);
        }
        Ok((start, physical))
    }

    fn deallocate(&mut self, base: usize) {
        let Some(Region { bytes, kind, physical: Some((physical, start)), .. }) = self.remove_region(base)
        else {
            return;
        };
        let block = self.memory.blocks.get_mut(&start).expect("an allocation's block is live");
        block.free.give(base, bytes.next_multiple_of(SPACING));
        block.allocations -= 1;
        if block.allocations == 0 {
            self.memory.blocks.remove(&start);
            self.revoke_pins(&(start..start + physical.bytes));
            if kind.in_place() {
                // SAFETY: the block lies in our address space, and all its allocations were freed.
                let _ = unsafe { refill(start, physical.bytes, Fill::Nothing) };
            }
            self.memory.space.free.give(start, physical.bytes);
        }
    }

    /// Frees an allocation, unless it is gone or its address was handed out again.
    pub(in crate::sim) fn deallocate_if(&mut self, base: usize, id: u64) {
        if self.memory.regions.get(&base).is_some_and(|region| region.id == id) {
            self.deallocate(base);
        }
    }

    pub(in crate::sim) fn free_memory_of(&mut self, context: usize) {
        let owned = self.memory.regions.values().filter(|region| region.context == context);
        owned
            .map(|region| region.base)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|base| self.deallocate(base));
    }

    /// The allocation that starts at `base`, if it is of one of these kinds.
    fn allocation(&mut self, base: usize, kinds: &[Kind]) -> Outcome<&mut Region> {
        let region = self.memory.regions.get_mut(&base);
        region
            .filter(|region| region.freed_on.is_none() && kinds.contains(&region.kind))
            .ok_or(E::INVALID_VALUE)
    }

    pub(super) fn register_host(&mut self, base: usize, bytes: usize) -> Outcome {
        let (context, device) = (self.current()?, self.current_device()?);
        self.unsafe_in_capture()?;
        let end = base.checked_add(bytes).filter(|_| base != 0 && bytes != 0).ok_or(E::INVALID_VALUE)?;
        require(!self.memory.space.contains(base), E::INVALID_VALUE)?;
        let before = self.memory.regions.range(..end).next_back();
        let taken = before.is_some_and(|(_, region)| overlap(&region.range(), &(base..end)));
        require(!taken, E::HOST_MEMORY_ALREADY_REGISTERED)?;
        let (id, kind) = (self.new_id(), Kind::Registered);
        let region =
            Region { base, bytes, id, kind, device, context, physical: None, access: vec![], freed_on: None };
        self.memory.regions.insert(base, region);
        Ok(())
    }

    pub(super) fn allocate_async(&mut self, bytes: usize, stream: RawStream) -> Outcome<usize> {
        let stream = self.stream(stream)?;
        self.not_captured(stream)?;
        self.unsafe_in_capture()?;
        if bytes == 0 {
            return Ok(0);
        }
        let id = self.new_id();
        let spaced = bytes.checked_next_multiple_of(SPACING);
        let freed = self.memory.regions.values_mut().find(|region| {
            (region.kind, region.freed_on) == (Kind::Pool, Some(stream))
                && Some(region.bytes.next_multiple_of(SPACING)) == spaced
        });
        if let Some(region) = freed {
            (region.id, region.bytes, region.freed_on) = (id, bytes, None);
            return Ok(region.base);
        }
        self.allocate(Kind::Pool, bytes, self.streams.context(stream))
    }

    pub(super) fn free_async(&mut self, base: usize, stream: RawStream) -> Outcome {
        let stream = self.stream(stream)?;
        self.not_captured(stream)?;
        self.unsafe_in_capture()?;
        if base == 0 {
            return Ok(());
        }
        let region = self.allocation(base, &[Kind::Pool, Kind::Device])?;
        region.freed_on = Some(stream);
        let id = region.id;
        if self.order_after(stream).is_empty() {
            self.deallocate(base);
            return Ok(());
        }
        self.submit(stream, Work::Free { base, id })
    }
}

impl Call<'_> {
    /// Frees an allocation of one of these kinds, after waiting for its context if it has one.
    pub(in crate::sim) fn free(&mut self, base: usize, kinds: &[Kind]) -> Outcome {
        self.unsafe_in_capture()?;
        let &mut Region { id, context, .. } = self.allocation(base, kinds)?;
        if context != 0 {
            self.wait_for_context(context)?;
        }
        self.deallocate_if(base, id);
        Ok(())
    }
}
