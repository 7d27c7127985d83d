//! The chunks that a pool has of the driver, by address.

use std::collections::VecDeque;
use std::sync::Arc;

use super::placement::{Chunk, UNIT, spare_room};
use crate::cache::Region;

pub(super) struct Held {
    pub(super) number: u64,
    pub(super) region: Arc<Region>,
    /// It was reserved ahead, so only a trim or a shortage releases it.
    pub(super) kept: bool,
    /// Another process may have it mapped, so it gets no new buffers.
    pub(super) exposed: bool,
}

impl Held {
    fn base(&self) -> usize {
        self.region.seen.info.base
    }

    pub(super) fn chunk(&self) -> Chunk {
        Chunk { number: self.number, units: (self.region.seen.info.bytes / UNIT) as u32, base: self.base() }
    }
}

/// Sorted, which takes a third of a tree's memory. The driver's addresses mostly come at one end.
#[derive(Default)]
pub(super) struct HeldChunks(VecDeque<Held>);

impl HeldChunks {
    fn position(&self, base: usize) -> Option<usize> {
        self.0.binary_search_by_key(&base, Held::base).ok()
    }

    fn count_up_to(&self, address: usize) -> usize {
        self.0.partition_point(|held| held.base() <= address)
    }

    pub(super) fn insert(&mut self, held: Held) {
        self.0.reserve_exact(spare_room(self.0.len(), self.0.capacity()));
        self.0.insert(self.count_up_to(held.base()), held);
    }

    pub(super) fn remove(&mut self, base: usize) -> Option<Held> {
        self.0.remove(self.position(base)?)
    }

    pub(super) fn get(&self, base: usize) -> Option<&Held> {
        self.0.get(self.position(base)?)
    }

    pub(super) fn get_mut(&mut self, base: usize) -> Option<&mut Held> {
        self.position(base).map(|position| &mut self.0[position])
    }

    /// The last chunk that starts at or below `address`.
    pub(super) fn below(&self, address: usize) -> Option<&Held> {
        self.0.get(self.count_up_to(address).checked_sub(1)?)
    }

    /// Lowest first.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Held> {
        self.0.iter()
    }

    pub(super) fn take_all(&mut self) -> VecDeque<Held> {
        std::mem::take(&mut self.0)
    }
}
