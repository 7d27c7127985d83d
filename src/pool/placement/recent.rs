//! Freed blocks that have not been joined with their neighbours yet, because the next request of their size can
//! take them as they are. That spares a small buffer the cache misses of a large heap, and a loop all of its work.

use super::BlockId;

/// Sizes up to this many units have a stack each.
const SMALL: usize = 32;
/// A stack holds this many, and one more for every `DEEPER` live buffers.
const DEPTH: usize = 64;
const DEEPER: usize = 256;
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

/// Each method that takes `release` hands it the blocks that go back to the heap.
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
    pub(in crate::pool) fn free(&mut self, freed: Freed, live: usize, mut release: impl FnMut(Freed)) {
        if self.stacked > 2 * live {
            self.settle(&mut release);
        }
        match self.stacks.get_mut(freed.units as usize - 1) {
            Some(stack) if stack.len() < DEPTH + live / DEEPER && self.stacked < live => {
                stack.push(freed);
                self.stacked += 1;
            }
            _ => {
                self.latest.take().map(&mut release);
                if freed.units <= MEDIUM {
                    self.latest = Some(freed);
                } else {
                    release(freed);
                }
            }
        }
    }

    /// A block of exactly `units`. If there is none, the heap gets the latest one, to choose from all it has.
    #[inline(always)]
    pub(in crate::pool) fn take(&mut self, units: u32, release: impl FnOnce(Freed)) -> Option<Freed> {
        if let Some(latest) = self.latest.take_if(|latest| latest.units == units) {
            return Some(latest);
        }
        let stacked = self.stacks.get_mut(units as usize - 1).and_then(Vec::pop);
        match stacked {
            Some(_) => self.stacked -= 1,
            None => _ = self.latest.take().map(release),
        }
        stacked
    }

    /// Releases all of them.
    #[inline(never)]
    pub(in crate::pool) fn settle(&mut self, mut release: impl FnMut(Freed)) {
        self.latest.take().map(&mut release);
        if std::mem::take(&mut self.stacked) > 0 {
            self.stacks.iter_mut().flat_map(|stack| stack.drain(..)).for_each(release);
        }
    }

    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = &Freed> {
        self.latest.iter().chain(self.stacks.iter().flatten())
    }
}
