//! Which entries are leased, kept without a count that threads would share.
//!
//! A lease is a slot that names its entry, in a shard that its thread rarely shares. A reader fills a slot and
//! then checks that the entry is live; an evictor closes the entry and then looks through the slots. Both steps are
//! sequentially consistent, so at least one of the two sees the other. So it is with a release, which clears its slot
//! and then looks whether the entry is doomed, but there the evictor pays for both fences.
//!
//! An evictor reads only the first block of each shard. Leases beyond it are also counted by entry, under the shard's
//! lock, so that an eviction costs the same however many leases there are or were.
//!
//! A slot's generation makes a lease that crosses C valid once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::from_ref;
use std::sync::OnceLock;

use rustc_hash::FxHashSet;

use super::fences;
use super::immortal::Link;
use super::record::Entry;
use crate::sync::{AtomicU64, Mutex, Ordering, count_steps};
use crate::sys::forked;

pub(super) const SHARDS: usize = if cfg!(shuttle) { 1 } else { 64 };
const FIRST_BLOCK: usize = if cfg!(shuttle) { 2 } else { 32 };
/// Each block of a shard is twice the size of the one before.
const BLOCKS: usize = 26;

struct Shard {
    blocks: [OnceLock<Box<[Slot]>>; BLOCKS],
    /// Taken last, and never held over anything else.
    spill: Mutex<Spill>,
}

/// The slots beyond a shard's first block.
struct Spill {
    free: Vec<&'static Slot>,
    /// By its address: each entry that those slots name, and how many do.
    leases: BTreeMap<usize, (&'static Entry, usize)>,
}

static TABLE: [Shard; SHARDS] = [const {
    let spill = Mutex::new(Spill { free: Vec::new(), leases: BTreeMap::new() });
    Shard { blocks: [const { OnceLock::new() }; BLOCKS], spill }
}; SHARDS];

thread_local! {
    /// The slot of a first block that this thread filled last.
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
        return TABLE.get(shard)?.blocks[0].get()?.get(position);
    }
    let block = (position / FIRST_BLOCK + 1).ilog2() as usize;
    TABLE.get(shard)?.blocks.get(block)?.get()?.get(position - first_position(block))
}

fn first_position(block: usize) -> usize {
    FIRST_BLOCK * ((1 << block) - 1)
}

fn block(shard: usize, block: usize) -> &'static [Slot] {
    let empty = |position| Slot {
        entry: Link::default(),
        generation: AtomicU64::new(0),
        shard: shard as u32,
        position: position as u32,
    };
    let positions = first_position(block)..first_position(block + 1);
    let slots = TABLE[shard].blocks[block].get_or_init(|| positions.map(empty).collect());
    // An evictor that misses a new block must not be missed by the leases in it.
    crate::sync::fence(Ordering::SeqCst);
    slots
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

    /// Goes on round the first block from the recent slot, and then beyond it.
    #[inline(never)]
    fn search(entry: &'static Entry, recent: Option<&'static Self>) -> &'static Self {
        static THREADS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        let recent = recent.unwrap_or_else(|| &block(THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS, 0)[0]);
        let (shard, from) = (recent.shard as usize, recent.position as usize);
        let mut first =
            (from..from + FIRST_BLOCK).filter_map(|position| slot_at(shard, position % FIRST_BLOCK));
        let found =
            first.find(|slot| slot.entry.load(Ordering::Relaxed).is_none() && slot.entry.claim(entry));
        RECENT.set(found.or(Some(recent)));
        found.unwrap_or_else(|| {
            let mut spill = TABLE[shard].spill.lock();
            if spill.free.is_empty() {
                let next = TABLE[shard].blocks.iter().take_while(|block| block.get().is_some()).count();
                spill.free.extend(block(shard, next));
            }
            spill.leases.entry(from_ref(entry).addr()).or_insert((entry, 0)).1 += 1;
            let slot = spill.free.pop().expect("a block was just added");
            slot.entry.store(Some(entry), Ordering::Release);
            slot
        })
    }

    #[inline]
    pub(super) fn clear(&'static self, entry: &'static Entry) {
        if self.position as usize >= FIRST_BLOCK {
            return self.clear_spilled(from_ref(entry).addr());
        }
        self.entry.store(None, Ordering::Release);
        fences::light();
    }

    #[cold]
    fn clear_spilled(&'static self, entry: usize) {
        if !forked() {
            let mut spill = TABLE[self.shard as usize].spill.lock();
            if spill
                .leases
                .get_mut(&entry)
                .is_some_and(|(_, count)| std::mem::replace(count, *count - 1) == 1)
            {
                spill.leases.remove(&entry);
            }
            spill.free.push(self);
        }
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

/// Every entry that is leased at one moment, and some that are just being released.
pub(super) struct Leased {
    in_first_blocks: FxHashSet<&'static Entry>,
    spills: Vec<&'static Mutex<Spill>>,
}

impl Leased {
    pub(super) fn now() -> Self {
        crate::sync::fence(Ordering::SeqCst);
        let blocks = TABLE.iter().filter_map(|shard| shard.blocks[0].get()).inspect(|_| count_steps(1));
        let spills = TABLE.iter().filter(|shard| shard.blocks[1].get().is_some()).map(|shard| &shard.spill);
        let in_first_blocks = blocks.flatten().filter_map(|slot| slot.entry.load(Ordering::SeqCst)).collect();
        Self { in_first_blocks, spills: spills.collect() }
    }

    /// Those of the `doomed` entries that are leased. Whoever holds one will find it doomed on release.
    pub(super) fn among_doomed(doomed: &[&'static Entry]) -> FxHashSet<&'static Entry> {
        let find = || {
            let leased = Self::now();
            doomed.iter().copied().filter(|entry| leased.contains(entry)).collect::<FxHashSet<_>>()
        };
        if doomed.is_empty() || find().is_empty() {
            return FxHashSet::default();
        }
        fences::heavy();
        find()
    }

    pub(super) fn contains(&self, entry: &'static Entry) -> bool {
        self.in_first_blocks.contains(entry)
            || self.spills.iter().any(|spill| spill.lock().leases.contains_key(&from_ref(entry).addr()))
    }

    pub(super) fn all(mut self) -> FxHashSet<&'static Entry> {
        for spill in self.spills {
            self.in_first_blocks.extend(spill.lock().leases.values().map(|&(entry, _)| entry));
        }
        self.in_first_blocks
    }
}
