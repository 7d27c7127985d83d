//! A barrier that is cheap enough to sit inside a timed loop.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Threads spin here: waking from `std::sync::Barrier` can take as long as a small exchange.
pub struct SpinBarrier {
    threads: usize,
    arrivals: AtomicUsize,
}

impl SpinBarrier {
    pub fn new(threads: usize) -> Self {
        Self { threads, arrivals: AtomicUsize::new(0) }
    }

    pub fn wait(&self) {
        let everyone = (self.arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(self.threads);
        let mut spins = 0u32;
        while self.arrivals.load(Ordering::Acquire) < everyone {
            spins = spins.wrapping_add(1);
            if spins.is_multiple_of(4096) { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
    }
}
