//! Several libraries that each asked for one communicator's registrar. The last to let go closes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Communicator;
use crate::sync::{Mutex, Thread};
use crate::{Error, Result};

pub(crate) struct Holders {
    pub(super) communicator: Arc<Communicator>,
    /// Taken before the cache's lock.
    counts: Mutex<Counts>,
}

struct Counts {
    holding: usize,
    /// The calls in which the last holder is closing the registrar, which may yet fail.
    closing: usize,
}

/// One library's hold on a registrar.
pub(in crate::registrar) struct Hold {
    pub(super) all: Arc<Holders>,
    /// Changed under the lock of `all`.
    has_ended: AtomicBool,
}

impl Hold {
    pub(super) fn first(communicator: Arc<Communicator>) -> Self {
        let counts = Mutex::new(Counts { holding: 1, closing: 0 });
        Self { all: Arc::new(Holders { communicator, counts }), has_ended: false.into() }
    }

    /// A further hold, unless the registrar has closed.
    pub(super) fn join(all: &Arc<Holders>, is_open: impl Fn() -> bool) -> Result<Option<Self>> {
        loop {
            let mut counts = all.counts.lock();
            if counts.closing == 0 {
                return Ok(is_open().then(|| {
                    counts.holding += 1;
                    Self { all: all.clone(), has_ended: false.into() }
                }));
            }
            drop(counts);
            if !Thread::current().may_wait() {
                return Err(Error::Busy(format!(
                    "the registrar of {} is being closed, and this thread holds a lock or is in a callback. Ask again after that.",
                    all.communicator.name
                )));
            }
            std::thread::yield_now();
        }
    }

    /// Lets go. If this is the last hold, that means to `close` the registrar.
    pub(in crate::registrar) fn end(&self, close: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut counts = self.all.counts.lock();
        if self.has_ended.load(Relaxed) || counts.holding > 1 {
            counts.holding -= usize::from(!self.has_ended.swap(true, Relaxed));
            return Ok(());
        }
        counts.closing += 1;
        drop(counts);
        let outcome = close();
        self.all.counts.lock().closing -= 1;
        outcome
    }
}
