//! Size classes, 32 to each doubling in each tier, with bitmaps that find the next class that is not empty.

use super::blocks::{BlockId, NONE};
use super::{TIERS, Tier};

const STEP_BITS: u32 = 5;
const PER_TIER: usize = 32 << STEP_BITS;
const CLASSES: usize = TIERS * PER_TIER;
const BITS: usize = u64::BITS as usize;

/// Sizes below 64 units have a class each. The last class of a tier is never used.
#[inline(always)]
pub(super) fn class_of(tier: Tier, units: u32) -> usize {
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    tier as usize * PER_TIER + ((shift << STEP_BITS) + (units >> shift)) as usize
}

pub(super) struct Classes {
    /// A bit for each of `words` that is not zero.
    summary: u64,
    /// A bit for each class that is not empty.
    words: [u64; CLASSES / BITS],
    heads: [BlockId; CLASSES],
}

impl Default for Classes {
    fn default() -> Self {
        Self { summary: 0, words: [0; CLASSES / BITS], heads: [NONE; CLASSES] }
    }
}

impl Classes {
    #[inline(always)]
    pub(super) fn head(&self, class: usize) -> BlockId {
        self.heads[class % CLASSES]
    }

    /// Makes a block the head of its class, and returns the one that was.
    #[inline(always)]
    pub(super) fn push(&mut self, class: usize, id: BlockId) -> BlockId {
        let class = class % CLASSES;
        self.words[class / BITS] |= 1 << (class % BITS);
        self.summary |= 1 << (class / BITS);
        std::mem::replace(&mut self.heads[class], id)
    }

    /// Gives a class that is not empty another head, or none.
    #[inline(always)]
    pub(super) fn set_head(&mut self, class: usize, id: BlockId) {
        let (class, word) = (class % CLASSES, class % CLASSES / BITS);
        self.heads[class] = id;
        self.words[word] ^= u64::from(id == NONE) << (class % BITS);
        self.summary ^= u64::from(self.words[word] == 0) << word;
    }

    /// The first class of the same tier, from `class` on, that is not empty.
    #[inline(always)]
    pub(super) fn first_from(&self, class: usize) -> Option<usize> {
        let word = class % CLASSES / BITS;
        let near = self.words[word] >> (class % BITS);
        let far = (self.summary & (!1 << word)).trailing_zeros() as usize;
        let found = std::hint::select_unpredictable(
            near != 0,
            class + near.trailing_zeros() as usize,
            far * BITS + self.words[far % (CLASSES / BITS)].trailing_zeros() as usize,
        );
        (found / PER_TIER == class / PER_TIER).then_some(found)
    }
}
