//! Freed blocks that have not been joined with their neighbours yet, because the next request of their size can
//! take them as they are. That spares a small buffer the cache misses of a large heap, and a loop all of its work.

use super::{BlockId, Heap};

/// Sizes up to this many units have a stack each.
const SMALL: usize = 32;
const DEPTH: usize = 64;
/// A block up to this many units can wait as the latest one.
const MEDIUM: u32 = 16 << 10;

/// A block that is still taken as far as the heap knows.
#[derive(Debug, Clone, Copy)]
pub(in crate::pool) struct Freed {
    pub(in crate::pool) block: BlockId,
    pub(in crate::pool) units: u32,
    /// What `Heap::cut` gave.
    pub(in crate::pool) address: usize,
    pub(in crate::pool) stamp: u64,
}

#[derive(Default)]
pub(in crate::pool) struct Recent {
    latest: Option<Freed>,
    stacked: usize,
    stacks: [Vec<Freed>; SMALL],
}

impl Recent {
    /// Frees a block, now or later. The stacks stay in proportion to the `live` buffers, so that they keep few
    /// chunks from becoming idle.
    #[inline(always)]
    pub(in crate::pool) fn free(&mut self, heap: &mut Heap, freed: Freed, live: usize) {
        if self.stacked > 2 * live {
            self.settle(heap);
        }
        match self.stacks.get_mut(freed.units as usize - 1) {
            Some(stack) if stack.len() < DEPTH && self.stacked < live => {
                stack.push(freed);
                self.stacked += 1;
            }
            _ => {
                self.settle_latest(heap);
                if freed.units <= MEDIUM {
                    self.latest = Some(freed);
                } else {
                    heap.free(freed.block, freed.stamp);
                }
            }
        }
    }

    /// A block of exactly `units`. If there is none, the heap gets the latest one, to choose from all it has.
    #[inline(always)]
    pub(in crate::pool) fn take(&mut self, heap: &mut Heap, units: u32) -> Option<Freed> {
        if let Some(latest) = self.latest.take_if(|latest| latest.units == units) {
            return Some(latest);
        }
        let stacked = self.stacks.get_mut(units as usize - 1).and_then(Vec::pop);
        match stacked {
            Some(_) => self.stacked -= 1,
            None => self.settle_latest(heap),
        }
        stacked
    }

    #[inline(always)]
    fn settle_latest(&mut self, heap: &mut Heap) {
        if let Some(Freed { block, stamp, .. }) = self.latest.take() {
            heap.free(block, stamp);
        }
    }

    /// Gives the heap all of them.
    #[inline(never)]
    pub(in crate::pool) fn settle(&mut self, heap: &mut Heap) {
        self.settle_latest(heap);
        if std::mem::take(&mut self.stacked) > 0 {
            let stacked = self.stacks.iter_mut().flat_map(|stack| stack.drain(..));
            stacked.for_each(|freed| heap.free(freed.block, freed.stamp));
        }
    }

    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = &Freed> {
        self.latest.iter().chain(self.stacks.iter().flatten())
    }
}
