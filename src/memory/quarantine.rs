//! Keeps the addresses of released regions reserved for a while, so that other libraries' address-keyed caches
//! do not meet new memory at an old address. It holds no memory, only addresses.

use std::collections::VecDeque;

use crate::sync::Mutex;
use crate::sys::forked;
use crate::sys::vmm::Reservation;

const MOST_RANGES: usize = 256;
const MOST_BYTES: usize = 256 << 30;

#[derive(Default)]
pub(crate) struct Quarantine(Mutex<VecDeque<Reservation>>);

impl Quarantine {
    pub(super) fn admit(&self, range: Reservation) {
        if forked() {
            return;
        }
        let _freed_after_unlocking: Vec<_> = {
            let mut ranges = self.0.lock();
            ranges.push_back(range);
            let mut bytes = 0;
            let newest = ranges.iter().rev().take(MOST_RANGES).take_while(|range| {
                bytes += range.bytes();
                bytes <= MOST_BYTES
            });
            let excess = ranges.len() - newest.count();
            ranges.drain(..excess).collect()
        };
    }

    /// Frees all the addresses, and says whether there were any.
    pub(super) fn flush(&self) -> bool {
        let ranges = std::mem::take(&mut *self.0.lock());
        !ranges.is_empty()
    }
}
