//! A heap's blocks, and the lists of the free ones.

use std::hint::select_unpredictable;

use rustc_hash::FxHashSet;

use super::classes::{Classes, class_of};
use super::{Chunk, Span, Tier};

pub(crate) type BlockId = u32;
/// A block of no size that is in no run. Links end in it, so that changing one needs no branch.
pub(super) const NONE: BlockId = 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Free,
    Taken,
    /// The end of a run, or an id that is not in use.
    Edge,
}

/// A [`Span`] spelt out, so that the links fill its padding.
#[derive(Debug, Clone, Copy)]
pub(super) struct Block {
    pub(super) stamp: u64,
    pub(super) base: usize,
    pub(super) chunk_units: u32,
    pub(super) offset: u32,
    pub(super) units: u32,
    /// Neighbours in the run.
    pub(super) before: BlockId,
    pub(super) after: BlockId,
    /// Neighbours in the size class while free. An unused block is chained through `next`.
    pub(super) previous: BlockId,
    pub(super) next: BlockId,
    pub(super) class: u16,
    pub(super) tier: Tier,
    pub(super) state: State,
}

impl Block {
    pub(super) fn new(Span { chunk, offset, units, stamp }: Span, before: BlockId, state: State) -> Self {
        let (Chunk { base, units: chunk_units, tier }, [after, previous, next]) = (chunk, [NONE; 3]);
        Self { stamp, base, chunk_units, offset, units, before, after, previous, next, class: 0, tier, state }
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Span {
        let chunk = Chunk { base: self.base, units: self.chunk_units, tier: self.tier };
        Span { chunk, offset: self.offset, units: self.units, stamp: self.stamp }
    }
}

#[derive(Default)]
pub(super) struct FreeLists {
    /// The free blocks that are whole chunks.
    pub(super) whole: FxHashSet<BlockId>,
    /// Free blocks with a later stamp than this are young, and `young_units` is their size.
    pub(super) old_until: u64,
    pub(super) young_units: u64,
    pub(super) classes: Classes,
}

impl FreeLists {
    #[inline(always)]
    pub(super) fn young_part(&self, block: &Block) -> u64 {
        u64::from(block.units) * u64::from(block.stamp > self.old_until)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, blocks: &mut [Block], id: BlockId) {
        let block = &mut blocks[id as usize];
        let class = class_of(block.tier, block.units);
        let next = self.classes.push(class, id);
        (block.state, block.class, block.previous, block.next) = (State::Free, class as u16, NONE, next);
        self.young_units += self.young_part(block);
        if block.units == block.chunk_units {
            note_whole(&mut self.whole, id, true);
        }
        blocks[next as usize].previous = id;
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, blocks: &mut [Block], id: BlockId) {
        let block = &blocks[id as usize];
        let (class, previous, next) = (block.class.into(), block.previous, block.next);
        self.young_units -= self.young_part(block);
        if block.units == block.chunk_units {
            note_whole(&mut self.whole, id, false);
        }
        blocks[next as usize].previous = previous;
        blocks[previous as usize].next = next;
        self.classes.set_head(class, select_unpredictable(previous == NONE, next, self.classes.head(class)));
    }
}

#[cold]
fn note_whole(whole: &mut FxHashSet<BlockId>, id: BlockId, is_free: bool) {
    _ = if is_free { whole.insert(id) } else { whole.remove(&id) };
}
