//! Waiting for a whole context, once for all the threads that ask together.
//!
//! The driver takes such waits one after the other, for some microseconds each even when nothing runs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::{Duration, Instant};

use crate::Result;

/// After this the GPU is plainly busy, and how to wait for that is the driver's choice.
const PATIENCE: Duration = Duration::from_micros(20);

/// Waits are numbered as they begin.
#[derive(Default)]
pub(crate) struct Waits {
    begun: AtomicU64,
    finished: AtomicU64,
}

/// A moment, as the number of the last wait that began before it.
#[derive(Clone, Copy)]
pub(crate) struct Moment(u64);

impl Waits {
    pub(crate) fn now(&self) -> Moment {
        // A write, so that whoever begins the next wait has seen what this thread has queued.
        Moment(self.begun.fetch_add(0, AcqRel))
    }

    /// **Blocking.** Waits for the work that was queued before a moment. True if that took this thread's own
    /// `wait`, which covers the work up to this call too.
    pub(crate) fn wait_for(&self, Moment(before): Moment, wait: impl FnOnce() -> Result<()>) -> Result<bool> {
        let Self { begun, finished } = self;
        let mut number = before + 1;
        if begun.compare_exchange(before, number, AcqRel, Acquire).is_err() {
            let start = Instant::now();
            while finished.load(Acquire) <= before && start.elapsed() < PATIENCE {
                std::hint::spin_loop();
            }
            if finished.load(Acquire) > before {
                return Ok(false);
            }
            number = begun.fetch_add(1, AcqRel) + 1;
        }
        wait()?;
        finished.fetch_max(number, AcqRel);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_that_began_later_and_succeeded_is_shared() {
        let waits = Waits::default();
        let is_own = |moment| waits.wait_for(moment, || Ok(())).unwrap();
        let (first, second) = (waits.now(), waits.now());
        assert_eq!([is_own(first), is_own(second), is_own(waits.now())], [true, false, true]);

        let (first, second) = (waits.now(), waits.now());
        waits.wait_for(first, || Err(crate::Error::Forked)).unwrap_err();
        assert!(is_own(second));

        let mut during = None;
        waits.wait_for(waits.now(), || Ok(_ = during.insert(waits.now()))).unwrap();
        assert!(is_own(during.unwrap()));
    }
}
