//! Which entries are leased, kept without a count that threads would share.
//!
//! A lease is a slot that names its entry, in a shard that its thread rarely shares. A reader fills a slot and
//! then checks that the entry is live; an evictor closes the entry and then looks through all slots. Both steps are
//! sequentially consistent, so at least one of the two sees the other. So it is with a release, which clears its slot
//! and then looks whether the entry is doomed, but there the evictor pays for both fences.

use std::cell::Cell;
use std::sync::OnceLock;

use rustc_hash::FxHashSet;

use super::fences;
use super::immortal::Link;
use super::record::Entry;
use crate::sync::{AtomicU64, Ordering};

pub(super) const SHARDS: usize = if cfg!(shuttle) { 1 } else { 64 };
const FIRST_BLOCK: usize = if cfg!(shuttle) { 2 } else { 16 };
/// Each block of a shard is twice the size of the one before.
const BLOCKS: usize = 26;

type Shard = [OnceLock<Box<[Slot]>>; BLOCKS];

static TABLE: [Shard; SHARDS] = [const { [const { OnceLock::new() }; BLOCKS] }; SHARDS];

thread_local! {
    /// The slot that this thread filled last.
    static RECENT: Cell<Option<&'static Slot>> = const { Cell::new(None) };
}

#[repr(align(32))]
pub(super) struct Slot {
    entry: Link<Entry>,
    /// Odd while the lease is out as a token.
    generation: AtomicU64,
    pub(super) shard: u32,
    position: u32,
}

#[inline]
fn slot_at(shard: usize, position: usize) -> Option<&'static Slot> {
    // A thread with few leases stays in the first block, and its tokens are redeemed without the arithmetic below.
    if position < FIRST_BLOCK {
        return TABLE.get(shard)?[0].get()?.get(position);
    }
    let block = (position / FIRST_BLOCK + 1).ilog2() as usize;
    TABLE.get(shard)?.get(block)?.get()?.get(position - first_position(block))
}

fn first_position(block: usize) -> usize {
    FIRST_BLOCK * ((1 << block) - 1)
}

fn blocks(shard: &'static Shard) -> impl Iterator<Item = &'static [Slot]> {
    shard.iter().map_while(|block| block.get().map(|slots| &**slots))
}

impl Slot {
    /// Fills a free slot with `entry`.
    #[inline]
    pub(super) fn hold(entry: &'static Entry) -> &'static Self {
        match RECENT.get() {
            Some(slot) if slot.entry.claim(entry) => slot,
            recent => Self::search(entry, recent),
        }
    }

    /// Goes on round the shard from the recent slot, and doubles the shard if half of it is found full.
    #[inline(never)]
    fn search(entry: &'static Entry, recent: Option<&'static Self>) -> &'static Self {
        static THREADS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        let (shard, mut from) = match recent {
            Some(slot) => (slot.shard as usize, slot.position as usize + 1),
            None => (THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS, 0),
        };
        loop {
            let block = blocks(&TABLE[shard]).count();
            let slots = first_position(block);
            let mut tried = (from..from + slots / 2).filter_map(|position| slot_at(shard, position % slots));
            if let Some(slot) =
                tried.find(|slot| slot.entry.load(Ordering::Relaxed).is_none() && slot.entry.claim(entry))
            {
                RECENT.set(Some(slot));
                return slot;
            }
            let empty = |position| Self {
                entry: Link::default(),
                generation: AtomicU64::new(0),
                shard: shard as u32,
                position: position as u32,
            };
            TABLE[shard][block].get_or_init(|| (slots..first_position(block + 1)).map(empty).collect());
            // An evictor that misses the new block must not be missed by the holds in it.
            crate::sync::fence(Ordering::SeqCst);
            from = slots;
        }
    }

    #[inline]
    pub(super) fn clear(&self) {
        self.entry.store(None, Ordering::Release);
        fences::light();
    }

    /// Names this slot's present hold in two words, which `redeem` accepts once.
    #[inline]
    pub(super) fn token(&self) -> [u64; 2] {
        let generation = self.generation.load(Ordering::Relaxed) + 1;
        self.generation.store(generation, Ordering::Release);
        [u64::from(self.shard) << 32 | u64::from(self.position), generation]
    }

    /// Takes any two words.
    #[inline]
    pub(super) fn redeem([place, generation]: [u64; 2]) -> Option<(&'static Self, &'static Entry)> {
        let slot = slot_at((place >> 32) as usize, place as u32 as usize).filter(|_| generation % 2 == 1)?;
        slot.generation
            .compare_exchange(generation, generation.wrapping_add(1), Ordering::AcqRel, Ordering::Relaxed)
            .ok()?;
        Some((slot, slot.entry.load(Ordering::Relaxed)?))
    }
}

/// As `held`, for `doomed` entries: whoever holds one of those that it gives will find it doomed on release.
pub(super) fn held_of_doomed(mut doomed: impl Iterator<Item = &'static Entry>) -> FxHashSet<&'static Entry> {
    let first = held();
    if !doomed.any(|entry| first.contains(entry)) {
        return first;
    }
    fences::heavy();
    held()
}

/// Every entry that is held now, and some that are just being released.
pub(super) fn held() -> FxHashSet<&'static Entry> {
    crate::sync::fence(Ordering::SeqCst);
    TABLE.iter().flat_map(blocks).flatten().filter_map(|slot| slot.entry.load(Ordering::SeqCst)).collect()
}
