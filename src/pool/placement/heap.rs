//! A segregated-fit heap, which cuts and joins blocks in constant time.
//!
//! Several heaps may share a chunk. Each has *runs* of it: lists of blocks that lie side by side, ended by an edge.

use std::hint::select_unpredictable;

use super::blocks::{Block, BlockId, FreeLists, NONE, State};
use super::classes::class_of;
use super::{Chunk, Need, Span, Tier, bytes_of};

/// The two ends of a run. Cutting and joining blocks never changes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Run {
    first: BlockId,
    edge: BlockId,
}

pub(crate) struct Heap {
    blocks: Vec<Block>,
    unused: BlockId,
    /// Of all its blocks, free or taken.
    units: u64,
    lists: FreeLists,
}

impl Default for Heap {
    fn default() -> Self {
        let nothing = Span::whole(Chunk { base: 0, units: 0, tier: Tier::Small });
        let blocks = vec![Block::new(nothing, NONE, State::Edge)];
        Self { blocks, unused: NONE, units: 0, lists: FreeLists::default() }
    }
}

impl Heap {
    /// A block of `tier` for a buffer that is not dedicated, in constant time. It may overlook one that fits only just.
    #[inline(always)]
    pub(crate) fn find(&self, tier: Tier, need: Need) -> Option<BlockId> {
        /// How many blocks of the request's own size class are tried before a larger class is.
        const TRIES: usize = 4;
        let fits = |block: &Block| block.units >= need.units_from(block.offset);
        let classes = &self.lists.classes;
        let mut own = classes.head(class_of(tier, need.units));
        for _ in 1..TRIES {
            let block = self.block(own);
            if fits(block) | (own == NONE) | (block.next == NONE) {
                break;
            }
            own = block.next;
        }
        let roomy = classes.first_from(class_of(tier, need.units.saturating_add(need.alignment - 1)) + 1);
        let roomy = roomy.map_or(NONE, |class| classes.head(class));
        Some(select_unpredictable(fits(self.block(own)), own, roomy)).filter(|&id| id != NONE)
    }

    /// The free blocks of `tier` that may have `units`, roughly from the smallest up.
    pub(crate) fn free_from(&self, tier: Tier, units: u32) -> impl Iterator<Item = BlockId> {
        let classes = &self.lists.classes;
        std::iter::successors(classes.first_from(class_of(tier, units)), |class| {
            classes.first_from(class + 1)
        })
        .flat_map(|class| self.follow(classes.head(class), |block| block.next))
    }

    pub(in crate::pool) fn free_blocks(&self) -> impl Iterator<Item = BlockId> {
        let tiers = [Tier::Small, Tier::Shared, Tier::Large, Tier::Reserved];
        tiers.into_iter().flat_map(|tier| self.free_from(tier, 0))
    }

    /// The free blocks that are whole chunks.
    pub(crate) fn whole_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.lists.whole.iter().copied()
    }

    /// Takes a buffer out of a free block that fits, and returns the buffer's block.
    #[inline(always)]
    pub(crate) fn cut(&mut self, mut id: BlockId, need: Need) -> BlockId {
        let padding = need.units_from(self.block(id).offset) - need.units;
        if padding > 0 {
            let rest = self.take_front(id, padding);
            self.lists.insert(&mut self.blocks, id);
            id = rest;
        }
        self.take_front(id, if need.dedicated { u32::MAX } else { need.units });
        id
    }

    /// Makes a free block taken, and shortens it to `units`. Returns the rest, which is free, if there is any.
    #[inline(always)]
    fn take_front(&mut self, id: BlockId, units: u32) -> BlockId {
        let rest = if self.block(id).units > units { self.new_id() } else { NONE };
        let blocks = &mut self.blocks[..];
        self.lists.remove(blocks, id);
        let block = &mut blocks[id as usize];
        block.state = State::Taken;
        if rest != NONE {
            let (span, after) = (block.span(), block.after);
            (block.units, block.after) = (units, rest);
            let span = Span { offset: span.offset + units, units: span.units - units, ..span };
            blocks[rest as usize] = Block { after, ..Block::new(span, id, State::Free) };
            blocks[after as usize].before = rest;
            self.lists.insert(blocks, rest);
        }
        rest
    }

    /// Frees a taken block, joins it with its free neighbours, and returns the result.
    pub(crate) fn free(&mut self, mut id: BlockId, mut stamp: u64) -> BlockId {
        let blocks = &mut self.blocks[..];
        let Block { before, mut after, mut units, .. } = blocks[id as usize];
        let joins = [after, before].map(|neighbour| blocks[neighbour as usize].state == State::Free);
        if joins[0] {
            self.lists.remove(blocks, after);
            let gone = &mut blocks[after as usize];
            (gone.state, gone.next) = (State::Edge, std::mem::replace(&mut self.unused, after));
            (units, stamp, after) = (units + gone.units, stamp.max(gone.stamp), gone.after);
        }
        if joins[1] {
            self.lists.remove(blocks, before);
            let gone = &mut blocks[id as usize];
            (gone.state, gone.next) = (State::Edge, std::mem::replace(&mut self.unused, id));
            let kept = &blocks[before as usize];
            (units, stamp, id) = (units + kept.units, stamp.max(kept.stamp), before);
        }
        let block = &mut blocks[id as usize];
        (block.units, block.stamp, block.after) = (units, stamp, after);
        blocks[after as usize].before = id;
        self.lists.insert(blocks, id);
        id
    }

    /// Adds free memory between the runs that it touches. Returns the run that they all make, and its free block.
    pub(crate) fn add(&mut self, span: Span, left: Option<Run>, right: Option<Run>) -> (Run, BlockId) {
        let id = match left {
            Some(Run { edge, .. }) => {
                *self.block_mut(edge) = Block::new(span, self.block(edge).before, State::Taken);
                edge
            }
            None => self.store(Block::new(span, NONE, State::Taken)),
        };
        let Run { first: after, edge } = right.unwrap_or_else(|| {
            let edge = self.store(Block::new(span, NONE, State::Edge));
            Run { first: edge, edge }
        });
        self.block_mut(id).after = after;
        self.block_mut(after).before = id;
        self.units += u64::from(span.units);
        (Run { first: left.map_or(id, |left| left.first), edge }, self.free(id, span.stamp))
    }

    /// Takes a free or taken block out of its run. Returns the runs that are left before and after it.
    pub(crate) fn remove(&mut self, id: BlockId, run: Run) -> [Option<Run>; 2] {
        if self.is_free(id) {
            self.lists.remove(&mut self.blocks, id);
        }
        let Block { before, after, units, .. } = *self.block(id);
        self.units -= u64::from(units);
        let block = self.block_mut(id);
        (block.state, block.after) = (State::Edge, NONE);
        self.block_mut(after).before = NONE;
        let left = (before != NONE).then_some(Run { first: run.first, edge: id });
        let right = (after != run.edge).then_some(Run { first: after, edge: run.edge });
        for (run, edge) in [(left, id), (right, after)] {
            if run.is_none() {
                self.discard(edge);
            }
        }
        [left, right]
    }

    /// Tells a run's blocks that their chunk has a new tier or size.
    pub(in crate::pool) fn relabel(&mut self, run: Run, chunk: Chunk) {
        for id in self.blocks_from(run.first).collect::<Vec<_>>() {
            let is_free = self.is_free(id);
            if is_free {
                self.lists.remove(&mut self.blocks, id);
            }
            let block = self.block_mut(id);
            (block.tier, block.chunk_units) = (chunk.tier, chunk.units);
            if is_free {
                self.lists.insert(&mut self.blocks, id);
            }
        }
    }

    /// Counts none of the present free blocks as young any more. `stamp` is at least the latest of theirs.
    pub(in crate::pool) fn age(&mut self, stamp: u64) {
        (self.lists.old_until, self.lists.young_units) = (stamp, 0);
    }

    /// The size of the free blocks that have a part which was freed since the last `age`.
    #[inline(always)]
    pub(in crate::pool) fn young_units(&self) -> u64 {
        self.lists.young_units
    }

    /// All that it has, free or taken.
    pub(in crate::pool) fn bytes(&self) -> usize {
        self.units as usize * bytes_of(1)
    }

    #[inline(always)]
    pub(crate) fn span(&self, id: BlockId) -> Span {
        self.block(id).span()
    }

    /// Any number may be asked about.
    #[inline]
    pub(in crate::pool) fn is_free(&self, id: BlockId) -> bool {
        self.blocks.get(id as usize).is_some_and(|block| block.state == State::Free)
    }

    pub(in crate::pool) fn starts_run(&self, id: BlockId) -> bool {
        self.block(id).before == NONE
    }

    /// The free blocks on either side of a block.
    pub(in crate::pool) fn free_neighbours(&self, id: BlockId) -> [Option<BlockId>; 2] {
        [self.block(id).before, self.block(id).after].map(|id| self.is_free(id).then_some(id))
    }

    pub(crate) fn blocks_of(&self, run: Run) -> impl Iterator<Item = BlockId> {
        self.blocks_from(run.first)
    }

    /// A block, and those after it in its run.
    pub(in crate::pool) fn blocks_from(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        self.follow(id, |block| block.after).take_while(|&id| self.block(id).state != State::Edge)
    }

    #[inline]
    fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    #[inline]
    fn block_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    #[inline]
    fn follow(&self, first: BlockId, step: fn(&Block) -> BlockId) -> impl Iterator<Item = BlockId> {
        let known = |id: BlockId| Some(id).filter(|&id| id != NONE);
        std::iter::successors(known(first), move |&id| known(step(self.block(id))))
    }

    /// An id whose block the caller fills in.
    #[inline(always)]
    fn new_id(&mut self) -> BlockId {
        if self.unused == NONE {
            self.add_unused();
        }
        let next = self.block(self.unused).next;
        std::mem::replace(&mut self.unused, next)
    }

    #[cold]
    fn add_unused(&mut self) {
        self.blocks.push(*self.block(NONE));
        self.discard((self.blocks.len() - 1) as BlockId);
    }

    fn store(&mut self, block: Block) -> BlockId {
        let id = self.new_id();
        *self.block_mut(id) = block;
        id
    }

    #[inline]
    fn discard(&mut self, id: BlockId) {
        let next = std::mem::replace(&mut self.unused, id);
        let block = self.block_mut(id);
        (block.state, block.next) = (State::Edge, next);
    }

    /// Panics unless the heap is sound and has exactly these runs.
    pub(in crate::pool) fn check_invariants(&self, runs: impl Iterator<Item = Run>) {
        let (mut units, mut free) = (0, Vec::new());
        for run in runs {
            let (mut offset, mut before) = (self.block(run.first).offset, NONE);
            for id in self.blocks_of(run) {
                let block = self.block(id);
                assert!(block.units > 0 && (block.offset, block.before) == (offset, before));
                assert_eq!(block.span().chunk, self.span(run.first).chunk);
                assert!(!self.is_free(id) || !self.is_free(before), "neighbours were not joined");
                free.extend(self.is_free(id).then_some(id));
                (units, offset, before) = (units + u64::from(block.units), offset + block.units, id);
            }
            assert_eq!((self.block(before).after, self.block(run.edge).before), (run.edge, before));
        }
        let mut listed: Vec<_> = self.free_blocks().collect();
        [&mut listed, &mut free].into_iter().for_each(|ids| ids.sort_unstable());
        assert_eq!((&listed, units), (&free, self.units));
        assert_eq!(
            free.iter().map(|&id| self.lists.young_part(self.block(id))).sum::<u64>(),
            self.lists.young_units
        );
        assert_eq!(self.lists.whole, free.into_iter().filter(|&id| self.span(id).is_whole()).collect());
    }
}
