//! Hearing of the calls that end memory, contexts and communicators, while they are made.

mod abi;
mod offer;
mod offer_abi;
pub(crate) mod preload;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

pub(crate) use abi::Kind;
pub(super) use abi::{OUT_OF_MEMORY, location_in};
pub use offer_abi::{Answer, Offer};
use serde::Serialize;

use super::cuda::{CudaResult, Location};
use super::forked;

/// What tells a runtime of frees.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HookSource {
    /// `libdunnage_hooks.so`.
    Preload,
    /// CUPTI's callbacks.
    Cupti,
    /// The embedded simulator, under a profile with hooks.
    Simulator,
}

impl fmt::Display for HookSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Preload => "libdunnage_hooks.so",
            Self::Cupti => "CUPTI",
            Self::Simulator => "the simulator",
        })
    }
}

/// A call that is about to be made. [`Kind`] says what the numbers are.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub(crate) kind: Kind,
    pub(crate) subject: usize,
    pub(crate) detail: usize,
}

impl Call {
    /// Where a [shortage](Kind::Shortage) is; `None` for the current device.
    pub(crate) fn location(self) -> Option<Location> {
        (self.subject != 0).then_some(Location { kind: self.subject as _, id: (self.subject >> 32) as i32 })
    }
}

/// What is left to do on the same thread once the call has returned. It is told whether the call succeeded.
pub(crate) type Afterwards = Box<dyn FnOnce(bool)>;

pub(crate) trait Observer: Send + Sync {
    /// False spares it `before`. This runs for every free in the process, also on NCCL's threads and inside
    /// dunnage's own calls, so it takes no lock and never panics.
    fn may_concern(&self, kind: Kind, subject: usize, detail: usize) -> bool;

    fn before(&self, call: Call) -> Option<Afterwards>;
}

/// The runtimes of one driver, and what tells them of its frees.
#[derive(Default)]
pub struct Frees {
    source: OnceLock<HookSource>,
    /// The default runtime, which is reached without a lock as it is never dropped.
    lasting: OnceLock<Arc<dyn Observer>>,
    any_others: AtomicBool,
    /// Never held while an observer is called or dropped.
    others: Mutex<Vec<Weak<dyn Observer>>>,
}

/// Those of the installed driver.
pub(super) static PROCESS: Frees = Frees {
    source: OnceLock::new(),
    lasting: OnceLock::new(),
    any_others: AtomicBool::new(false),
    others: Mutex::new(Vec::new()),
};

impl Frees {
    pub(crate) fn source(&self) -> Option<HookSource> {
        self.source.get().copied()
    }

    /// The first source stays.
    pub(crate) fn set_source(&self, source: HookSource) {
        let _ = self.source.set(source);
    }

    /// Whether this is the installed driver, and not an embedded simulator.
    pub(crate) fn is_installed(&self) -> bool {
        std::ptr::eq(self, &PROCESS)
    }

    pub(crate) fn observe_for_good(&self, observer: Arc<dyn Observer>) {
        let _ = self.lasting.set(observer);
    }

    pub(crate) fn observe(&self, observer: Weak<dyn Observer>) {
        let mut others = self.others.lock().unwrap_or_else(PoisonError::into_inner);
        others.retain(|other| other.strong_count() > 0);
        others.push(observer);
        self.any_others.store(true, Ordering::Release);
    }

    #[inline]
    fn may_concern(&self, kind: Kind, subject: usize, detail: usize) -> bool {
        !forked()
            && (self.any_others.load(Ordering::Acquire)
                || self.lasting.get().is_some_and(|observer| observer.may_concern(kind, subject, detail)))
    }

    #[cold]
    fn before(&self, kind: Kind, subject: usize, detail: usize) -> Option<Afterwards> {
        let others: Vec<_> = {
            let others = self.others.lock().unwrap_or_else(PoisonError::into_inner);
            let live: Vec<_> = others.iter().filter_map(Weak::upgrade).collect();
            self.any_others.store(!live.is_empty(), Ordering::Release);
            live
        };
        let concerned = self
            .lasting
            .get()
            .into_iter()
            .chain(&others)
            .filter(|one| one.may_concern(kind, subject, detail));
        let all: Vec<_> = concerned.filter_map(|one| one.before(Call { kind, subject, detail })).collect();
        if all.is_empty() {
            return None;
        }
        Some(Box::new(move |succeeded| all.into_iter().for_each(|afterwards| afterwards(succeeded))))
    }

    /// Makes a call of the simulator, and tells of it if there is a source.
    pub(crate) fn around<E>(
        &self,
        kind: Kind,
        [subject, detail]: [usize; 2],
        call: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let is_heard = self.source().is_some() && self.may_concern(kind, subject, detail);
        let afterwards = if is_heard { self.before(kind, subject, detail) } else { None };
        let result = call();
        if let Some(afterwards) = afterwards {
            afterwards(result.is_ok());
        }
        result
    }

    /// Makes an allocation of the simulator, and repeats it after a shortage as the preloaded library does.
    pub(crate) fn retrying<T>(
        &self,
        location: Option<Location>,
        may_wait: bool,
        allocate: impl Fn() -> CudaResult<T>,
    ) -> CudaResult<T> {
        let subject = location.map_or(0, |Location { kind, id }| (id as usize) << 32 | kind as usize);
        let mut result = allocate();
        for detail in 0..=usize::from(may_wait) {
            if self.source().is_some()
                && result.as_ref().is_err_and(|error| error.code == OUT_OF_MEMORY)
                && self.may_concern(Kind::Shortage, subject, detail)
                && let Some(afterwards) = self.before(Kind::Shortage, subject, detail)
            {
                result = allocate();
                afterwards(result.is_ok());
            }
        }
        result
    }
}

/// In the order of their numbers.
const KINDS: [Kind; 13] = {
    use Kind::*;
    [
        Free,
        FreeAsync,
        FreeAsyncPerThread,
        FreeHost,
        Unmap,
        IpcClose,
        PoolDestroy,
        ContextReset,
        ContextDestroy,
        Release,
        CommEnd,
        CommAbort,
        Shortage,
    ]
};

const _: () = {
    let mut index = 0;
    while index < KINDS.len() {
        assert!(KINDS[index] as usize == index + 1);
        index += 1;
    }
};

/// Where both sources of the installed driver come in. It returns a token for [`after`], or zero.
pub(super) extern "C" fn before(kind: u32, subject: usize, detail: usize) -> usize {
    let Some(&kind) = KINDS.get((kind as usize).wrapping_sub(1)) else { return 0 };
    #[cold]
    #[inline(never)]
    fn token(kind: Kind, subject: usize, detail: usize) -> usize {
        match catch_unwind(|| PROCESS.before(kind, subject, detail)) {
            Ok(Some(afterwards)) => Box::into_raw(Box::new(afterwards)) as usize,
            _ => 0,
        }
    }
    if PROCESS.may_concern(kind, subject, detail) { token(kind, subject, detail) } else { 0 }
}

/// # Safety
/// `token` is not zero, came from [`before`] on this thread, and is used once.
pub(super) unsafe extern "C" fn after(token: usize, result: i32) {
    // SAFETY: `before` made the token from this box.
    let afterwards = unsafe { Box::from_raw(token as *mut Afterwards) };
    let _ = catch_unwind(AssertUnwindSafe(|| afterwards(result == 0)));
}
