//! Waiting for a whole context, once for all the threads that ask together.
//!
//! The driver takes such waits one after the other, for some microseconds each even when nothing runs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::{Duration, Instant};

use super::Gpu;
use crate::Result;

/// After this the GPU is plainly busy, and how to wait for that is the driver's choice.
const PATIENCE: Duration = Duration::from_micros(20);

/// Waits are numbered as they begin.
#[derive(Default)]
pub(super) struct Waits {
    begun: AtomicU64,
    finished: AtomicU64,
}

/// A moment, as the number of the last wait that began before it.
#[derive(Clone, Copy)]
pub(crate) struct Moment(u64);

impl Gpu {
    pub(crate) fn now(&self) -> Moment {
        // A write, so that whoever begins the next wait has seen what this thread has queued.
        Moment(self.waits.begun.fetch_add(0, AcqRel))
    }

    /// **Blocking.** Waits for the work that was queued before `moment`. True if the wait was this thread's own, and
    /// so covers the work up to this call too.
    pub(crate) fn wait_for(&self, Moment(before): Moment) -> Result<bool> {
        let Waits { begun, finished } = &self.waits;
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
        self.context.synchronize()?;
        finished.fetch_max(number, AcqRel);
        Ok(true)
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use crate::Runtime;
    use crate::sim::Sim;

    #[test]
    fn only_a_wait_that_began_later_and_succeeded_is_shared() {
        let sim = Sim::new(Default::default());
        let gpu = Runtime::new(sim.clone()).unwrap().device(0).unwrap().gpu;
        let (first, second) = (gpu.now(), gpu.now());
        assert!(gpu.wait_for(first).unwrap());
        assert!(!gpu.wait_for(second).unwrap());
        assert!(gpu.wait_for(gpu.now()).unwrap());

        let (first, second) = (gpu.now(), gpu.now());
        sim.fail("cuCtxSynchronize", 0, 999);
        gpu.wait_for(first).unwrap_err();
        assert!(gpu.wait_for(second).unwrap());
    }
}
