//! One registrar's live entries, and the order in which they are evicted.
//!
//! A hit only stamps its entry, which moves to its new place when an eviction comes across it. Leased and attached
//! entries are set aside, and each eviction looks at 64 of those again.
//!
//! So the order is approximate in two cases. Without a budget, it is only as fine as the registrations made between
//! uses. And once more than 64 entries are set aside, one whose lease has ended may go later than its turn.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::record::Entry;
use crate::sync::{Ordering::Relaxed, count_steps, unique_id};

/// How many of the entries that were found busy each eviction looks at again. With no more, the order is exact.
const RECHECKED: usize = 64;

/// Whether an entry is set aside as busy, its time of use or else its turn, and its start and end, which no
/// two entries of a registrar share.
type Place = (bool, u64, usize, usize);

/// A hit only stamps its entry. The entry is moved to its new place when an eviction comes across it, so each move
/// is paid for by a hit. One that is leased or attached is set aside, so that evictions need not pass it each time.
#[derive(Default)]
pub(super) struct Lru {
    /// Entries that have no place yet. A registrar that never evicts needs no order.
    unplaced: FxHashSet<&'static Entry>,
    places: FxHashMap<&'static Entry, Place>,
    order: BTreeMap<Place, &'static Entry>,
}

impl Lru {
    pub(super) fn contains(&self, entry: &'static Entry) -> bool {
        self.unplaced.contains(entry) || self.places.contains_key(entry)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &'static Entry> {
        self.unplaced.iter().chain(self.places.keys()).copied()
    }

    pub(super) fn insert(&mut self, entry: &'static Entry, will_evict: bool) {
        if will_evict { self.place(entry, false) } else { _ = self.unplaced.insert(entry) }
    }

    pub(super) fn remove(&mut self, entry: &'static Entry) {
        self.unplaced.remove(entry);
        self.places.remove(entry).map(|place| self.order.remove(&place));
    }

    fn place(&mut self, entry: &'static Entry, is_busy: bool) {
        count_steps(1);
        let time = if is_busy { unique_id() } else { entry.used.load(Relaxed) };
        let place = (is_busy, time, entry.range().start, entry.range().end);
        self.places.insert(entry, place).map(|old| self.order.remove(&old));
        self.order.insert(place, entry);
    }

    /// The least recently used entries that are not busy, until their costs come to `bytes` or none is left.
    pub(super) fn oldest(
        &mut self,
        bytes: usize,
        cost: impl Fn(&Entry) -> usize,
        is_busy: impl Fn(&'static Entry) -> bool,
    ) -> Vec<&'static Entry> {
        std::mem::take(&mut self.unplaced).into_iter().for_each(|entry| self.place(entry, false));
        let mut victims = Vec::new();
        for most in [RECHECKED, usize::MAX] {
            let aside: Vec<_> = self.order.range((true, 0, 0, 0)..).take(most).map(|it| *it.1).collect();
            aside.into_iter().for_each(|entry| self.place(entry, is_busy(entry)));
            let (mut freed, mut from) = (0, Place::default());
            victims.clear();
            while let Some((&(false, time, start, end), &entry)) = self.order.range(from..).next() {
                from = (false, time, start, end + 1);
                if is_busy(entry) || entry.used.load(Relaxed) > time {
                    self.place(entry, is_busy(entry));
                    continue;
                }
                victims.push(entry);
                freed += cost(entry);
                if freed >= bytes {
                    return victims;
                }
            }
        }
        victims
    }
}
