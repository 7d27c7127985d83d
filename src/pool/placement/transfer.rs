//! Moving memory into and out of a heap, and looking over what it has.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::{Block, BlockId, Chain, Heap, NONE, Need, Span, State, UNIT, spare_room};

fn hash(chunk: u64) -> u64 {
    FxBuildHasher.hash_one(chunk)
}

impl Heap {
    /// Adds free memory that this heap does not have, and joins it with its free neighbours.
    pub(in crate::pool) fn add(&mut self, span: Span) {
        let chain = self.chain_for(span);
        let mut id = self.gap_at(chain, span.offset).expect("memory is in one heap at a time");
        let start = self.block(id).offset;
        if start < span.offset {
            id = self.split(id, span.offset - start);
        } else {
            self.gaps.remove(&(chain, start));
        }
        assert!(self.block(id).units >= span.units, "memory is in one heap at a time");
        if self.block(id).units > span.units {
            let rest = self.split(id, span.units);
            self.gaps.insert((chain, span.offset + span.units), rest);
        }
        self.units += u64::from(span.units);
        self.free(id, span.stamp);
    }

    /// Takes a free or taken block out of this heap.
    pub(in crate::pool) fn remove(&mut self, mut id: BlockId) -> Span {
        let span = self.span(id);
        self.units -= u64::from(span.units);
        if self.is(id, State::Free) {
            self.unlist(id);
        }
        let block = self.block_mut(id);
        block.state = State::Gap;
        let Block { before, after, chain, .. } = *block;
        if self.is(after, State::Gap) {
            self.gaps.remove(&(chain, span.offset + span.units));
            self.join(id, after);
        }
        if self.is(before, State::Gap) {
            self.join(before, id);
            id = before;
        } else {
            self.gaps.insert((chain, span.offset), id);
        }
        if self.block(id).is_whole() {
            self.gaps.remove(&(chain, 0));
            let number = self.chains.remove(chain as usize).number;
            _ = self.chain_of.find_entry(hash(number), |&other| other == chain).map(|entry| entry.remove());
            self.discard(id);
        }
        span
    }

    /// Takes out the front of a free block that fits: enough for `need`, and at least `least` units if it has them.
    pub(in crate::pool) fn remove_front(&mut self, id: BlockId, need: Need, least: u32) -> Span {
        let units = (self.block(id).padding(need) + need.units).max(least);
        if !need.dedicated && self.block(id).units > units {
            self.unlist(id);
            let rest = self.split(id, units);
            self.list(rest);
            self.list(id);
        }
        self.remove(id)
    }

    /// Takes out every free block whose stamp is at most `finished`.
    pub(in crate::pool) fn drain(&mut self, finished: u64) -> Vec<Span> {
        let ids: Vec<_> = self.free_blocks().filter(|&id| self.block(id).stamp <= finished).collect();
        ids.into_iter().map(|id| self.remove(id)).collect()
    }

    pub(in crate::pool) fn free_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.free_from(0)
    }

    /// The free blocks that are whole chunks.
    pub(in crate::pool) fn idle_blocks(&self) -> impl Iterator<Item = BlockId> {
        let chains = self.chains.iter().take(if self.idle_units == 0 { 0 } else { usize::MAX });
        chains
            .map(|(_, chain)| chain.first)
            .filter(|&id| self.is(id, State::Free) && self.block(id).is_whole())
    }

    /// As `search`, among the blocks that are whole chunks.
    pub(in crate::pool) fn search_idle(&self, need: Need, finished: u64) -> Option<BlockId> {
        let usable = |&id: &BlockId| self.block(id).fits(need) && self.block(id).stamp <= finished;
        self.idle_blocks().filter(usable).min_by_key(|&id| self.block(id).units)
    }

    /// The block that is the whole of a chunk, if it is free.
    pub(in crate::pool) fn idle_block(&self, chunk: u64) -> Option<BlockId> {
        let id = self.chains[self.chain(chunk)? as usize].first;
        (self.is(id, State::Free) && self.block(id).is_whole()).then_some(id)
    }

    /// The size of the free block that adding `span` would make.
    pub(in crate::pool) fn joined_units(&self, span: Span) -> u32 {
        let Some(gap) = self.chain(span.chunk.number).and_then(|chain| self.gap_at(chain, span.offset))
        else {
            return span.units;
        };
        let gap = self.block(gap);
        let free =
            |id, touches: bool| if touches && self.is(id, State::Free) { self.block(id).units } else { 0 };
        span.units
            + free(gap.before, gap.offset == span.offset)
            + free(gap.after, gap.offset + gap.units == span.offset + span.units)
    }

    /// The taken block at an offset. It walks the chunk.
    pub(in crate::pool) fn taken_at(&self, chunk: u64, offset: u32) -> Option<BlockId> {
        let first = self.chains[self.chain(chunk)? as usize].first;
        let mut blocks = self.follow(first, |block| block.after);
        blocks
            .find(|&id| offset < self.block(id).offset + self.block(id).units)
            .filter(|&id| self.is(id, State::Taken))
    }

    /// This heap's blocks of a chunk, and whether each is free.
    pub(in crate::pool) fn blocks_of(&self, chunk: u64) -> Vec<(BlockId, bool)> {
        let first = self.chain(chunk).map_or(NONE, |chain| self.chains[chain as usize].first);
        let ours = self.follow(first, |block| block.after).filter(|&id| !self.is(id, State::Gap));
        ours.map(|id| (id, self.is(id, State::Free))).collect()
    }

    /// All that it has, free or taken.
    pub(in crate::pool) fn bytes(&self) -> usize {
        self.units as usize * UNIT
    }

    pub(in crate::pool) fn is_empty(&self) -> bool {
        self.chains.is_empty()
    }

    fn chain(&self, chunk: u64) -> Option<u32> {
        self.chain_of.find(hash(chunk), |&chain| self.chains[chain as usize].number == chunk).copied()
    }

    fn gap_at(&self, chain: u32, offset: u32) -> Option<BlockId> {
        let (_, &id) = self.gaps.range((chain, 0)..=(chain, offset)).next_back()?;
        (offset < self.block(id).offset + self.block(id).units).then_some(id)
    }

    fn chain_for(&mut self, Span { chunk, .. }: Span) -> u32 {
        if let Some(chain) = self.chain(chunk.number) {
            return chain;
        }
        let chain = self.chains.vacant_key() as u32;
        let (before, after, previous, next) = (NONE, NONE, NONE, NONE);
        let first = self.store(Block {
            stamp: 0,
            offset: 0,
            units: chunk.units,
            before,
            after,
            previous,
            next,
            chain,
            state: State::Gap,
        });
        self.chains.reserve_exact(spare_room(self.chains.len(), self.chains.capacity()));
        self.chains.insert(Chain { number: chunk.number, base: chunk.base, units: chunk.units, first });
        let rehash = |&other: &u32| hash(self.chains[other as usize].number);
        self.chain_of.insert_unique(hash(chunk.number), chain, rehash);
        self.gaps.insert((chain, 0), first);
        chain
    }

    /// Panics if the heap is not sound. Returns all that it has, and whether each part is free.
    pub(in crate::pool) fn check_invariants(&self) -> Vec<(Span, bool)> {
        let (mut parts, mut gaps, mut idle) = (Vec::new(), 0, 0);
        for (index, chain) in &self.chains {
            let (mut offset, mut before) = (0, NONE);
            for id in self.follow(chain.first, |block| block.after) {
                let block = self.block(id);
                assert!(
                    block.units > 0
                        && (block.offset, block.before, block.chain) == (offset, before, index as u32)
                );
                assert!(
                    block.state == State::Taken || !self.is(before, block.state),
                    "neighbours were not joined"
                );
                if block.state == State::Gap {
                    assert!(!block.is_whole() && self.gaps.get(&(block.chain, offset)) == Some(&id));
                    gaps += 1;
                } else {
                    parts.push((self.span(id), block.state == State::Free));
                }
                idle +=
                    if block.state == State::Free && block.is_whole() { u64::from(block.units) } else { 0 };
                (offset, before) = (offset + block.units, id);
            }
            assert_eq!(offset, chain.units);
        }
        assert_eq!((gaps, idle, self.chains.len()), (self.gaps.len(), self.idle_units, self.chain_of.len()));
        assert!(self.free_blocks().all(|id| self.is(id, State::Free)));
        assert_eq!(self.free_blocks().count(), parts.iter().filter(|part| part.1).count());
        parts
    }
}
