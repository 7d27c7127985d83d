//! Where buffers go inside chunks: a segregated-fit heap with constant-time allocation and coalescing.
//!
//! It knows offsets and never addresses, so equal calls give equal placements on every rank. Several heaps may
//! share a chunk: each describes all of it, with the parts that the others have as gaps.
#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used)]

mod classes;
mod recent;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::BTreeMap;

use classes::Classes;
use hashbrown::HashTable;
pub(super) use recent::{Freed, Recent};
use slab::Slab;

/// Offsets and lengths count units of this many bytes.
pub(super) const UNIT: usize = 256;
/// The largest chunk that units can measure.
pub(super) const MOST_BYTES: usize = (1 << 40) - (1 << 30);

/// What to reserve before adding to a list that has an item for each chunk. Doubling would waste up to half of it.
pub(super) fn spare_room(len: usize, capacity: usize) -> usize {
    if len == capacity { len / 8 + 8 } else { 0 }
}

pub(super) type BlockId = u32;
const NONE: BlockId = BlockId::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Chunk {
    pub(super) number: u64,
    pub(super) units: u32,
    /// Carried along for the caller, and never looked at.
    pub(super) base: usize,
}

/// Part of a chunk, on its way between heaps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) chunk: Chunk,
    pub(super) offset: u32,
    pub(super) units: u32,
    /// When it was last freed, on the caller's clock. Joined blocks take the later stamp.
    pub(super) stamp: u64,
}

impl Span {
    pub(super) fn whole(chunk: Chunk) -> Self {
        Self { chunk, offset: 0, units: chunk.units, stamp: 0 }
    }

    pub(super) fn stamped(self, stamp: u64) -> Self {
        Self { stamp, ..self }
    }

    pub(super) fn address(&self) -> usize {
        self.chunk.base + self.offset as usize * UNIT
    }

    pub(super) fn bytes(&self) -> usize {
        self.units as usize * UNIT
    }
}

/// What a block must be to hold a buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Need {
    pub(super) units: u32,
    /// A power of two.
    pub(super) alignment: u32,
    /// It must be a whole chunk, at most a quarter too large, and is not split.
    pub(super) dedicated: bool,
    /// That chunk may not be too large at all.
    pub(super) exact: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Taken,
    /// Some other heap's, or on its way to one.
    Gap,
}

#[derive(Debug, Clone, Copy)]
struct Block {
    stamp: u64,
    offset: u32,
    units: u32,
    /// Neighbours in the chunk.
    before: BlockId,
    after: BlockId,
    /// Neighbours in the size class while free. An unused block is chained through `next`.
    previous: BlockId,
    next: BlockId,
    chain: u32,
    state: State,
}

impl Block {
    #[inline]
    fn is_whole(&self) -> bool {
        self.before == NONE && self.after == NONE
    }

    #[inline]
    fn padding(&self, need: Need) -> u32 {
        self.offset.wrapping_neg() & (need.alignment - 1)
    }

    #[inline]
    fn fits(&self, need: Need) -> bool {
        let spare = self.units.checked_sub(need.units);
        match need.dedicated {
            true => {
                self.is_whole()
                    && spare.is_some_and(|spare| spare <= if need.exact { 0 } else { need.units / 4 })
            }
            false => spare.is_some_and(|spare| spare >= self.padding(need)),
        }
    }
}

/// One chunk's blocks, in order. The chunk is spelt out so that `first` fills its padding.
struct Chain {
    number: u64,
    base: usize,
    units: u32,
    first: BlockId,
}

pub(super) struct Heap {
    blocks: Vec<Block>,
    unused: BlockId,
    classes: Classes,
    chains: Slab<Chain>,
    /// By chunk number.
    chain_of: HashTable<u32>,
    /// By chain and offset.
    gaps: BTreeMap<(u32, u32), BlockId>,
    idle_units: u64,
    /// Of all its blocks, free or taken.
    units: u64,
}

impl Default for Heap {
    fn default() -> Self {
        Self {
            blocks: Vec::new(),
            unused: NONE,
            classes: Classes::default(),
            chains: Slab::new(),
            chain_of: HashTable::new(),
            gaps: BTreeMap::new(),
            idle_units: 0,
            units: 0,
        }
    }
}

impl Heap {
    /// How many blocks of a request's own size class are tried before a larger class is.
    const TRIES: usize = 4;

    /// A block that fits, in constant time. It may overlook one that fits only just.
    #[inline(always)]
    pub(super) fn find(&self, need: Need) -> Option<BlockId> {
        let class = classes::class_of(need.units);
        if let Some(id) = self.members(class).take(Self::TRIES).find(|&id| self.block(id).fits(need)) {
            return Some(id);
        }
        let roomy = classes::class_of(need.units.saturating_add(need.alignment - 1)) + 1;
        let id = self.classes.head(self.classes.first_from(roomy)?);
        self.block(id).fits(need).then_some(id)
    }

    /// The best block that fits and whose stamp is at most `finished`, if there is any.
    pub(super) fn search(&self, need: Need, finished: u64) -> Option<BlockId> {
        self.free_from(classes::class_of(need.units)).find(|&id| {
            let block = self.block(id);
            block.fits(need) && block.stamp <= finished
        })
    }

    /// Takes a buffer out of a free block that fits. Returns the buffer's block, and its offset from `base`.
    #[inline(always)]
    pub(super) fn cut(&mut self, mut id: BlockId, need: Need) -> (BlockId, usize) {
        self.unlist(id);
        if !need.dedicated {
            let padding = self.block(id).padding(need);
            if padding > 0 {
                let rest = self.split(id, padding);
                self.list(id);
                id = rest;
            }
            if self.block(id).units > need.units {
                let rest = self.split(id, need.units);
                self.list(rest);
            }
        }
        self.block_mut(id).state = State::Taken;
        let block = self.block(id);
        (id, self.chains[block.chain as usize].base + block.offset as usize * UNIT)
    }

    /// Frees a taken block, and joins it with its free neighbours.
    pub(super) fn free(&mut self, mut id: BlockId, stamp: u64) {
        let block = self.block_mut(id);
        block.stamp = stamp;
        let (before, after) = (block.before, block.after);
        if self.is(after, State::Free) {
            self.unlist(after);
            self.join(id, after);
        }
        if self.is(before, State::Free) {
            self.unlist(before);
            self.join(before, id);
            id = before;
        }
        self.list(id);
    }

    /// The bytes of chunks that are wholly free in this heap.
    #[inline]
    pub(super) fn idle_bytes(&self) -> usize {
        self.idle_units as usize * UNIT
    }

    pub(super) fn span(&self, id: BlockId) -> Span {
        let block = self.block(id);
        let Chain { number, units, base, .. } = self.chains[block.chain as usize];
        Span {
            chunk: Chunk { number, units, base },
            offset: block.offset,
            units: block.units,
            stamp: block.stamp,
        }
    }

    #[inline]
    fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    #[inline]
    fn block_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    /// `NONE` is in no state.
    #[inline]
    fn is(&self, id: BlockId, state: State) -> bool {
        self.blocks.get(id as usize).is_some_and(|block| block.state == state)
    }

    #[inline]
    fn follow(&self, first: BlockId, step: fn(&Block) -> BlockId) -> impl Iterator<Item = BlockId> {
        let mut next = first;
        std::iter::from_fn(move || {
            let id = next;
            next = step(self.blocks.get(id as usize)?);
            Some(id)
        })
    }

    #[inline]
    fn members(&self, class: usize) -> impl Iterator<Item = BlockId> {
        self.follow(self.classes.head(class), |block| block.next)
    }

    /// The free blocks of `class` and above, smallest class first.
    fn free_from(&self, class: usize) -> impl Iterator<Item = BlockId> {
        std::iter::successors(self.classes.first_from(class), |class| self.classes.first_from(class + 1))
            .flat_map(|class| self.members(class))
    }

    #[inline(always)]
    fn store(&mut self, block: Block) -> BlockId {
        let id = self.unused;
        match self.blocks.get_mut(id as usize) {
            Some(unused) => {
                self.unused = unused.next;
                *unused = block;
                id
            }
            None => {
                self.blocks.reserve_exact(spare_room(self.blocks.len(), self.blocks.capacity()));
                self.blocks.push(block);
                (self.blocks.len() - 1) as BlockId
            }
        }
    }

    #[inline]
    fn discard(&mut self, id: BlockId) {
        self.block_mut(id).next = self.unused;
        self.unused = id;
    }

    /// Shortens an unlisted block to `units`, and returns the rest, which is like it.
    #[inline(always)]
    fn split(&mut self, id: BlockId, units: u32) -> BlockId {
        let block = *self.block(id);
        let rest = self.store(Block {
            offset: block.offset + units,
            units: block.units - units,
            before: id,
            ..block
        });
        if let Some(after) = self.blocks.get_mut(block.after as usize) {
            after.before = rest;
        }
        let block = self.block_mut(id);
        (block.units, block.after) = (units, rest);
        rest
    }

    /// Lets an unlisted block swallow the unlisted one after it.
    #[inline(always)]
    fn join(&mut self, id: BlockId, next: BlockId) {
        let Block { units, stamp, after, .. } = *self.block(next);
        let block = self.block_mut(id);
        (block.units, block.stamp, block.after) = (block.units + units, block.stamp.max(stamp), after);
        if let Some(after) = self.blocks.get_mut(after as usize) {
            after.before = id;
        }
        self.discard(next);
    }

    #[inline(always)]
    fn list(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        let class = classes::class_of(block.units);
        let next = self.classes.head(class);
        (block.state, block.previous, block.next) = (State::Free, NONE, next);
        if block.is_whole() {
            self.idle_units += u64::from(block.units);
        }
        self.classes.set_head(class, id);
        if let Some(next) = self.blocks.get_mut(next as usize) {
            next.previous = id;
        }
    }

    #[inline(always)]
    fn unlist(&mut self, id: BlockId) {
        let block = *self.block(id);
        if block.is_whole() {
            self.idle_units -= u64::from(block.units);
        }
        if let Some(next) = self.blocks.get_mut(block.next as usize) {
            next.previous = block.previous;
        }
        match self.blocks.get_mut(block.previous as usize) {
            Some(previous) => previous.next = block.next,
            None => self.classes.set_head(classes::class_of(block.units), block.next),
        }
    }
}
