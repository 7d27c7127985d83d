//! Keeps the addresses of released regions reserved for a while, so that other libraries' address-keyed caches
//! do not meet new memory at an old address. It holds no memory, only addresses.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::process::{Resource, getrlimit};

use crate::sync::Mutex;
use crate::sys::forked;
use crate::sys::vmm::Reservation;

const MOST_RANGES: usize = 256;
const MOST_BYTES: usize = 256 << 30;
/// Under a limit on address space, it takes at most one part in this many, as other allocators cannot ask for it back.
const SHARE_OF_LIMIT: u64 = 16;

/// A runtime's quarantine, which lasts only for as long as a pool or a mapping uses it.
#[derive(Default)]
pub(crate) struct SharedQuarantine {
    current: Mutex<Weak<Quarantine>>,
    is_off: AtomicBool,
}

impl SharedQuarantine {
    /// For legacy IPC, before the first pool. MPI closes a peer's freed memory only when other memory takes its address,
    /// so with new addresses it would keep every chunk that the peer has released.
    pub(crate) fn switch_off(&self) {
        self.is_off.store(true, Relaxed);
    }

    pub(crate) fn get(&self) -> Arc<Quarantine> {
        let mut shared = self.current.lock();
        let new = || Arc::new(Quarantine { ranges: Mutex::default(), is_off: self.is_off.load(Relaxed) });
        let quarantine = shared.upgrade().unwrap_or_else(new);
        *shared = Arc::downgrade(&quarantine);
        quarantine
    }
}

pub(crate) struct Quarantine {
    ranges: Mutex<Ranges>,
    is_off: bool,
}

#[derive(Default)]
struct Ranges {
    /// Oldest first.
    released: VecDeque<Reservation>,
    released_bytes: usize,
    barred: Vec<Reservation>,
}

impl Quarantine {
    pub(super) fn admit(&self, range: Reservation) {
        if forked() || self.is_off {
            return;
        }
        let limit = getrlimit(Resource::As).current.unwrap_or(u64::MAX);
        let most_bytes = MOST_BYTES.min((limit / SHARE_OF_LIMIT) as usize);
        let mut freed_after_unlocking = Vec::new();
        let Ranges { released: ranges, released_bytes: bytes, .. } = &mut *self.ranges.lock();
        *bytes += range.bytes();
        ranges.push_back(range);
        while ranges.len() > MOST_RANGES || *bytes > most_bytes {
            freed_after_unlocking.extend(ranges.pop_front().inspect(|oldest| *bytes -= oldest.bytes()));
        }
    }

    /// Keeps addresses that were found unfit until addresses run out. If they took their turn with the others, a
    /// few hundred of them would be offered again for every new region.
    pub(super) fn bar(&self, ranges: Vec<Reservation>) {
        self.ranges.lock().barred.extend(ranges);
    }

    /// Frees all the addresses, and says whether there were any.
    pub(super) fn flush(&self) -> bool {
        let Ranges { released, barred, .. } = std::mem::take(&mut *self.ranges.lock());
        released.len() + barred.len() > 0
    }
}
