//! Knowing that this process is a forked child, where no driver call may be made and no lock taken.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Starts watching. Children forked before the first call are unaffected.
pub(crate) fn watch() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handler only stores to an atomic, which is async-signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

#[inline]
pub(crate) fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Fails in a child that was forked after the driver was loaded. It takes no lock.
#[inline]
pub fn not_forked() -> Result<()> {
    if forked() { Err(Error::Forked) } else { Ok(()) }
}
