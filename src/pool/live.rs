//! A lane's buffers, by address.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::placement::{BlockId, UNIT};

#[derive(Debug, Clone, Copy)]
pub(super) struct Live {
    pub(super) block: BlockId,
    pub(super) has_extras: bool,
    /// Its block is larger than `bytes` needs.
    pub(super) is_padded: bool,
    pub(super) bytes: usize,
}

/// A buffer in 16 bytes, so that the table of a large pool stays in the CPU's caches.
#[derive(Clone, Copy)]
struct Packed {
    /// From the top: bits 32 and up of the size, the address's 48 bits, and flags where those are zero.
    word: usize,
    low_bytes: u32,
    block: BlockId,
}

const HIGH_BYTES: u32 = 48;
const ADDRESS: usize = (1 << HIGH_BYTES) - UNIT;
const HAS_EXTRAS: usize = 1;
const IS_PADDED: usize = 2;
const IS_RETIRED: usize = 4;

impl Packed {
    #[inline(always)]
    fn new(address: usize, Live { block, has_extras, is_padded, bytes }: Live) -> Self {
        debug_assert_eq!(address & ADDRESS, address);
        let flags = usize::from(has_extras) * HAS_EXTRAS + usize::from(is_padded) * IS_PADDED;
        Self { word: (bytes >> u32::BITS << HIGH_BYTES) + address + flags, low_bytes: bytes as u32, block }
    }

    #[inline(always)]
    fn address(&self) -> usize {
        self.word & ADDRESS
    }

    #[inline(always)]
    fn live(&self) -> Option<Live> {
        (self.word & IS_RETIRED == 0).then_some(Live {
            block: self.block,
            has_extras: self.word & HAS_EXTRAS != 0,
            is_padded: self.word & IS_PADDED != 0,
            bytes: (self.word >> HIGH_BYTES << u32::BITS) + self.low_bytes as usize,
        })
    }
}

#[inline(always)]
fn hash(address: usize) -> u64 {
    FxBuildHasher.hash_one(address)
}

#[inline(always)]
fn at(address: usize) -> impl Fn(&Packed) -> bool {
    move |packed| packed.address() == address
}

/// A freed buffer whose block may be taken again as it is, is only retired: it keeps its place in the table. So a free
/// and the next allocation of that size touch one cache line of it between them.
#[derive(Default)]
pub(super) struct LiveBuffers {
    table: HashTable<Packed>,
    retired: usize,
}

impl LiveBuffers {
    /// The table has nothing at `address`.
    #[inline(always)]
    pub(super) fn insert(&mut self, address: usize, live: Live) {
        self.table.insert_unique(hash(address), Packed::new(address, live), |other| hash(other.address()));
    }

    /// Retires a live buffer if `accept` gives something for it.
    #[inline(always)]
    pub(super) fn retire<T>(&mut self, address: usize, accept: impl FnOnce(Live) -> Option<T>) -> Option<T> {
        let packed = self.table.find_mut(hash(address), at(address))?;
        let accepted = accept(packed.live()?)?;
        packed.word |= IS_RETIRED;
        self.retired += 1;
        Some(accepted)
    }

    /// Puts a buffer in the place of a retired one.
    #[inline(always)]
    pub(super) fn revive(&mut self, address: usize, live: Live) {
        let packed = self.table.find_mut(hash(address), at(address)).expect("a retired buffer has its place");
        *packed = Packed::new(address, live);
        self.retired -= 1;
    }

    /// Gives up the place of a retired buffer.
    #[inline(always)]
    pub(super) fn forget(&mut self, address: usize) {
        self.table
            .find_entry(hash(address), at(address))
            .ok()
            .expect("a retired buffer has its place")
            .remove();
        self.retired -= 1;
    }

    pub(super) fn remove(&mut self, address: usize) -> Option<Live> {
        let entry = self.table.find_entry(hash(address), at(address)).ok()?;
        entry.get().live().inspect(|_| _ = entry.remove())
    }

    #[inline]
    pub(super) fn get(&self, address: usize) -> Option<Live> {
        self.table.find(hash(address), at(address))?.live()
    }

    /// Notes that a buffer has extras, and says whether it is live.
    pub(super) fn give_extras(&mut self, address: usize) -> bool {
        let packed = self.table.find_mut(hash(address), at(address)).filter(|packed| packed.live().is_some());
        packed.map(|packed| packed.word |= HAS_EXTRAS).is_some()
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.table.len() - self.retired
    }

    pub(super) fn retired(&self) -> usize {
        self.retired
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, Live)> {
        self.table.iter().filter_map(|packed| Some((packed.address(), packed.live()?)))
    }
}
