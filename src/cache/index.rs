//! From any interior address to its region's record, read without a lock or a write.
//!
//! A radix tree. A slot holds a record as long as that is the only region to touch the slot's span, and a node
//! otherwise, so a region costs a few slots however large it is. Regions at multiples of 2 MiB are four loads deep.
//!
//! One thread writes at a time, under the cache's lock. A reader that races with it may get a wrong record or
//! none: it checks the record's range, and asks again under the lock before it believes a miss.
//!
//! Addresses have at most 48 bits.

use std::ops::Range;
use std::ptr::{from_ref, null_mut};

use super::immortal::{Link, Spares};
use super::ranges::overlap;
use super::record::{Entry, Record};
use crate::sync::{AtomicPtr, AtomicU64, Ordering, fence};

const FANOUT_BITS: u32 = 6;
const FANOUT: usize = 1 << FANOUT_BITS;
const ROOT_SHIFT: u32 = 39;
const ROOT_SLOTS: usize = 512;
/// The slots of the last level span 8 bytes. CUDA's allocations never lie closer.
const LEAF_SHIFT: u32 = 3;
pub(super) const ADDRESS_LIMIT: usize = ROOT_SLOTS << ROOT_SHIFT;

static NODES: Spares<Node> = Spares::new();

struct Node([Slot; FANOUT]);

impl Default for Node {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Slot::default()))
    }
}

#[derive(Clone, Copy)]
enum Content {
    Empty,
    Record(&'static Record),
    Node(&'static Node),
}

/// A pointer to a record, or to a node with its lowest bit set. Beside a record lies its newest entry, as that
/// was when last inserted, which saves most hits the cache miss of reading the record.
struct Slot(AtomicPtr<()>, Link<Entry>);

impl Default for Slot {
    fn default() -> Self {
        Self(AtomicPtr::new(null_mut()), Link::default())
    }
}

impl Slot {
    #[inline]
    fn get(&self) -> Content {
        let pointer = self.0.load(Ordering::Acquire);
        if pointer.addr() & 1 == 1 {
            // SAFETY: `set` tags only a `&'static Node` so.
            Content::Node(unsafe { &*pointer.byte_sub(1).cast::<Node>() })
        } else {
            // SAFETY: what `set` leaves untagged is null or a `&'static Record`.
            unsafe { pointer.cast::<Record>().as_ref() }.map_or(Content::Empty, Content::Record)
        }
    }

    fn set(&self, content: Content) {
        let pointer = match content {
            Content::Empty => null_mut(),
            Content::Record(record) => from_ref(record).cast::<()>().cast_mut(),
            Content::Node(node) => from_ref(node).cast::<()>().cast_mut().wrapping_byte_add(1),
        };
        if let Content::Record(record) = content {
            self.1.store(record.entries().next(), Ordering::Release);
        }
        self.0.store(pointer, Ordering::Release);
    }
}

/// The slots of one node, and the addresses that they stand for.
#[derive(Clone, Copy)]
struct Level<'a> {
    slots: &'a [Slot],
    start: usize,
    shift: u32,
}

impl<'a> Level<'a> {
    /// The slots that `range` touches, each with its first address.
    fn touched(self, range: &Range<usize>) -> impl Iterator<Item = (&'a Slot, usize)> + use<'a> {
        let first = range.start.saturating_sub(self.start) >> self.shift;
        let last = ((range.end - 1 - self.start) >> self.shift).min(self.slots.len() - 1);
        (first..=last).map(move |index| (&self.slots[index], self.start + (index << self.shift)))
    }

    fn below(self, node: &'static Node, start: usize) -> Level<'static> {
        Level { slots: &node.0, start, shift: self.shift - FANOUT_BITS }
    }

    /// Without the lock this may stray into other nodes, but only as deep as a tree goes.
    fn may_overlap(self, range: &Range<usize>) -> bool {
        self.touched(range).any(|(slot, start)| match slot.get() {
            Content::Empty => false,
            _ if self.shift == LEAF_SHIFT => true,
            Content::Record(record) => overlap(&record.range(), range),
            Content::Node(node) => self.below(node, start).may_overlap(range),
        })
    }

    fn insert(self, record: &'static Record, range: &Range<usize>) {
        for (slot, start) in self.touched(range) {
            match slot.get() {
                Content::Empty => slot.set(Content::Record(record)),
                Content::Record(known) if std::ptr::eq(known, record) => slot.set(Content::Record(record)),
                Content::Node(node) => self.below(node, start).insert(record, range),
                // The newcomer is then found under the lock alone.
                Content::Record(_) if self.shift == LEAF_SHIFT => {}
                Content::Record(other) => {
                    let node = NODES.take();
                    self.below(node, start).insert(other, &other.range());
                    self.below(node, start).insert(record, range);
                    slot.set(Content::Node(node));
                }
            }
        }
    }

    fn remove(self, record: &'static Record, range: &Range<usize>) {
        for (slot, start) in self.touched(range) {
            match slot.get() {
                Content::Record(found) if std::ptr::eq(found, record) => slot.set(Content::Empty),
                Content::Node(node) => {
                    self.below(node, start).remove(record, range);
                    if node.0.iter().all(|slot| matches!(slot.get(), Content::Empty)) {
                        slot.set(Content::Empty);
                        NODES.give(node);
                    }
                }
                _ => {}
            }
        }
    }
}

pub(super) struct Index {
    slots: [Slot; ROOT_SLOTS],
    /// Odd while the tree is being changed.
    version: AtomicU64,
}

impl Index {
    pub(super) fn new() -> Self {
        Self { slots: std::array::from_fn(|_| Slot::default()), version: AtomicU64::new(0) }
    }

    #[inline(always)]
    fn leaf(&self, address: usize) -> (&Slot, Content) {
        let mut slot = &self.slots[(address >> ROOT_SHIFT) % ROOT_SLOTS];
        for depth in 1..=(ROOT_SHIFT - LEAF_SHIFT) / FANOUT_BITS {
            match slot.get() {
                Content::Node(node) => {
                    slot = &node.0[(address >> (ROOT_SHIFT - depth * FANOUT_BITS)) % FANOUT]
                }
                content => return (slot, content),
            }
        }
        (slot, slot.get())
    }

    /// An entry that is `wanted` among those that may cover `address`, of which it tries at most `most`.
    #[inline(always)]
    pub(super) fn entry(
        &self,
        address: usize,
        most: usize,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Option<&'static Entry> {
        let (slot, Content::Record(record)) = self.leaf(address) else { return None };
        let newest = slot.1.load(Ordering::Acquire).filter(|entry| wanted(entry));
        newest.or_else(|| record.entries().take(most).find(|entry| wanted(entry)))
    }

    /// The only record that can hold `address`. It may lie beside it.
    #[inline]
    pub(super) fn candidate(&self, address: usize) -> Option<&'static Record> {
        let (_, content) = self.leaf(address);
        if let Content::Record(record) = content { Some(record) } else { None }
    }

    /// False proves that no region overlaps `range`, which is not empty: the tree stood still while it was read.
    #[inline]
    pub(super) fn may_overlap(&self, range: &Range<usize>) -> bool {
        let version = self.version.load(Ordering::Acquire);
        let found = match range.len() {
            1 => self.candidate(range.start).is_some_and(|record| overlap(&record.range(), range)),
            _ => self.root().may_overlap(range),
        };
        fence(Ordering::Acquire);
        found || version % 2 == 1 || self.version.load(Ordering::Relaxed) != version
    }

    fn change(&self, change: impl FnOnce(Level<'_>)) {
        self.version.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::Release);
        change(self.root());
        self.version.fetch_add(1, Ordering::Release);
    }

    /// The record's range is not empty, lies below [`ADDRESS_LIMIT`] and overlaps no other. Inserting it again
    /// notes its newest entry.
    pub(super) fn insert(&self, record: &'static Record) {
        self.change(|root| root.insert(record, &record.range()));
    }

    pub(super) fn remove(&self, record: &'static Record) {
        self.change(|root| root.remove(record, &record.range()));
    }

    fn root(&self) -> Level<'_> {
        Level { slots: &self.slots, start: 0, shift: ROOT_SHIFT }
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::device::PointerInfo;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn finds_every_edge_of_regions_of_all_sizes(
            shapes in prop::collection::vec((0..3usize, 0..34u32, 1..9usize, 0..34u32, any::<bool>()), 1..40),
        ) {
            let index = Index::new();
            let mut next = 0x7e00_0000_0000usize;
            let mut records = Vec::new();
            for (gap, gap_shift, size, size_shift, keep) in shapes {
                let (base, bytes) = ((next + (gap << gap_shift)).next_multiple_of(8), size << size_shift);
                next = base + bytes;
                let record = Record::open(&PointerInfo { base, bytes, ..PointerInfo::HOST }, 0, 0);
                index.insert(record);
                records.push((record, keep));
            }
            records.iter().filter(|(_, keep)| !keep).for_each(|(record, _)| index.remove(record));
            for &(record, keep) in &records {
                let range = record.range();
                for address in [range.start, range.start.midpoint(range.end - 1), range.end - 1] {
                    prop_assert_eq!(index.candidate(address).is_some_and(|found| std::ptr::eq(found, record)), keep);
                }
                prop_assert_eq!(index.may_overlap(&range), keep);
                prop_assert_eq!(index.may_overlap(&(range.end - 1..range.end)), keep);
            }
            prop_assert_eq!(index.may_overlap(&(0..usize::MAX)), records.iter().any(|&(_, keep)| keep));
            records.iter().for_each(|(record, _)| index.remove(record));
            prop_assert!(index.slots.iter().all(|slot| matches!(slot.get(), Content::Empty)));
        }
    }
}
