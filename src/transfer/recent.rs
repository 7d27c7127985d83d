//! The foreign regions and pool buffers that this thread last copied to or from. Each is checked before every use.

use std::cell::RefCell;

use crate::cache::Sighting;

pub(super) struct Recent {
    pub(super) copier: u64,
    /// Of a pool buffer, its own range.
    pub(super) seen: Sighting,
    /// For a pool buffer, `watched_frees` from before it was found.
    pub(super) frees: u64,
}

const SLOTS: usize = 16;

struct Memory {
    slots: [Option<Recent>; SLOTS],
    oldest: usize,
}

thread_local! {
    static MEMORY: RefCell<Memory> = const { RefCell::new(Memory { slots: [const { None }; SLOTS], oldest: 0 }) };
}

/// What `read` makes of the one that holds `address`, and of its slot.
#[inline(always)]
pub(super) fn recall<T>(copier: u64, address: usize, read: impl FnOnce(usize, &Recent) -> T) -> Option<T> {
    MEMORY.with_borrow(|memory| {
        let mut all =
            memory.slots.iter().enumerate().filter_map(|(slot, recent)| Some((slot, recent.as_ref()?)));
        let found = all.find(|(_, it)| it.copier == copier && it.seen.info.range().contains(&address));
        found.map(|(slot, recent)| read(slot, recent))
    })
}

/// Without a slot, it takes the oldest one's.
pub(super) fn remember(slot: Option<usize>, recent: Recent) {
    MEMORY.with_borrow_mut(|Memory { slots, oldest }| {
        slots[slot.unwrap_or_else(|| std::mem::replace(oldest, (*oldest + 1) % SLOTS))] = Some(recent);
    });
}
