//! A pair of fences for a race in which one side is frequent and the other rare.
//!
//! Each side stores, fences and loads what the other stores, and at least one sees the other. With Linux's
//! `membarrier` the light side costs nothing, as the heavy side interrupts every thread of the process that is running.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::fence;

static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);

/// Until this is called, and where the kernel refuses, both sides are ordinary fences.
pub(super) fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let works = !cfg!(shuttle) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        HAS_MEMBARRIER.store(works, Relaxed);
    });
}

#[inline]
pub(super) fn light() {
    if HAS_MEMBARRIER.load(Relaxed) { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

pub(super) fn heavy() {
    fence(SeqCst);
    if HAS_MEMBARRIER.load(Relaxed) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A sandbox was set up since. Stores that other threads have under way arrive long before this returns.
        HAS_MEMBARRIER.store(false, SeqCst);
        std::thread::sleep(Duration::from_millis(1));
    }
}
