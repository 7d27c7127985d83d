//! Where a heap's buffers lie. It sees only what all ranks have heard, so it gives the same answers on all.
//!
//! It changes only by what a round has told all ranks, taken in the order of the ranks. How far a GPU has got decides
//! when a rank tells of a free, but all ranks hear that in the same round, so they place alike.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::pool::placement::{self, BlockId, Chunk, Need, Run, Span, Tier, UNIT, bytes_of, units_of};
use crate::{Error, Result};

/// Buffers up to this size share chunks of about this size. A chunk costs milliseconds for each window.
const SHARED_BYTES: usize = 32 << 20;
/// A larger chunk takes only buffers of at least its size over this, as it is released whole.
const MOST_RATIO: u32 = 4;

/// Ranks give their chunks the same numbers, and placement takes those for their addresses.
pub(super) type ChunkNumber = usize;

/// A block that a buffer has.
pub(super) struct Place {
    pub(super) block: BlockId,
    pub(super) chunk: ChunkNumber,
    pub(super) offset: usize,
    pub(super) bytes: usize,
}

/// A chunk that all ranks have finished with.
#[derive(Clone, Copy)]
pub(super) struct Idle {
    pub(super) number: ChunkNumber,
    pub(super) bytes: usize,
    pub(super) tier: Tier,
}

impl Idle {
    /// Whether a new chunk of `bytes` takes this one's buffers too, so that rising sizes leave no trail of chunks.
    pub(super) fn is_outgrown_by(&self, bytes: usize) -> bool {
        self.tier == Tier::Large && (bytes / MOST_RATIO as usize..bytes).contains(&self.bytes)
    }
}

pub(super) fn need(bytes: usize, alignment: usize) -> Need {
    Need {
        units: units_of(bytes),
        alignment: alignment.div_ceil(UNIT) as u32,
        dedicated: false,
        exact: false,
    }
}

/// The size and the tier of a new chunk for a buffer. It holds a whole number of such buffers.
pub(super) fn growth(need: Need, granularity: usize) -> (usize, Tier) {
    let (buffer, shared) = (bytes_of(need.units), SHARED_BYTES.max(granularity));
    match buffer <= shared {
        true => ((shared - shared % buffer).next_multiple_of(granularity), Tier::Shared),
        false => (buffer.next_multiple_of(granularity), Tier::Large),
    }
}

pub(super) struct Space {
    blocks: Box<placement::Heap>,
    runs: BTreeMap<ChunkNumber, Run>,
    /// For each buffer's block, how many ranks have not yet finished with it.
    users: FxHashMap<BlockId, usize>,
    ranks: usize,
}

impl Space {
    pub(super) fn new(ranks: usize) -> Self {
        Self { blocks: Box::default(), runs: BTreeMap::new(), users: FxHashMap::default(), ranks }
    }

    /// A free block in a chunk of at most `ratio` times the buffer's size.
    fn find(&self, tier: Tier, need: Need, ratio: u32) -> Option<BlockId> {
        let suits = |&block: &BlockId| {
            let span = self.blocks.span(block);
            need.fits(&span) && span.chunk.units / ratio <= need.units
        };
        let quickly = self.blocks.find(tier, need).filter(suits);
        quickly.or_else(|| self.blocks.free_from(tier, need.units).find(suits))
    }

    /// When memory `is_short`, a buffer may lie in a chunk of any size.
    pub(super) fn take(&mut self, need: Need, is_short: bool) -> Option<Place> {
        let ratio = |tier| if tier == Tier::Large && !is_short { MOST_RATIO } else { u32::MAX };
        let tiers = [Tier::Shared, Tier::Large, Tier::Reserved];
        let free = tiers.into_iter().find_map(|tier| self.find(tier, need, ratio(tier)))?;
        let block = self.blocks.cut(free, need);
        self.users.insert(block, self.ranks);
        let span = self.blocks.span(block);
        Some(Place { block, chunk: span.chunk.base, offset: bytes_of(span.offset), bytes: span.bytes() })
    }

    /// One more rank has finished with a block. Gives the bytes that this frees.
    pub(super) fn note_finished(&mut self, block: BlockId) -> Result<usize> {
        let unknown = || Error::Internal(format!("a rank freed block {block}, which the heap does not have"));
        let users = self.users.get_mut(&block).ok_or_else(unknown)?;
        *users -= 1;
        if *users > 0 {
            return Ok(0);
        }
        self.users.remove(&block);
        let bytes = self.blocks.span(block).bytes();
        self.blocks.free(block, 0);
        Ok(bytes)
    }

    /// Makes sure that a reserved chunk has room, if that needs no new chunk. Says whether one has.
    pub(super) fn reserve(&mut self, need: Need) -> bool {
        if self.find(Tier::Reserved, need, u32::MAX).is_some() {
            return true;
        }
        let roomy = self.idle().into_iter().filter(|idle| units_of(idle.bytes) >= need.units);
        let Some(Idle { number, bytes, .. }) = roomy.min_by_key(|idle| idle.bytes) else { return false };
        self.remove(number);
        self.add(number, bytes, Tier::Reserved);
        true
    }

    pub(super) fn add(&mut self, number: ChunkNumber, bytes: usize, tier: Tier) {
        let whole = Span::whole(Chunk { base: number, units: units_of(bytes), tier });
        self.runs.insert(number, self.blocks.add(whole, None, None).0);
    }

    /// Oldest first.
    pub(super) fn idle(&self) -> Vec<Idle> {
        let chunks = self.blocks.whole_blocks().map(|block| self.blocks.span(block).chunk);
        let idle = |Chunk { base, units, tier }| Idle { number: base, bytes: bytes_of(units), tier };
        let mut all: Vec<_> = chunks.map(idle).collect();
        all.sort_unstable_by_key(|idle| idle.number);
        all
    }

    /// Takes an idle chunk out.
    pub(super) fn remove(&mut self, number: ChunkNumber) {
        let run = self.runs.remove(&number).expect("only the heap's chunks are removed");
        let whole = self.blocks.blocks_of(run).next().expect("a chunk has a block");
        self.blocks.remove(whole, run);
    }
}
