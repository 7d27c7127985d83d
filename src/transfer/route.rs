//! The ways that bytes can take, and how often each was taken.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// How a copy moved its bytes. The numbers are those of the C API and never change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[repr(u32)]
pub enum Route {
    /// There was nothing to move: zero bytes, or a range onto itself.
    None = 0,
    /// The CPU, between two host ends.
    Memcpy = 1,
    /// The CPU, through GDRCopy's mapping of device memory.
    Gdrcopy = 2,
    /// The driver, in the program's context.
    CopyEngine = 3,
    /// The driver, in a context that runs none of the program's kernels.
    SecondContext = 4,
}

const ROUTES: usize = 5;

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "no route",
            Self::Memcpy => "memcpy",
            Self::Gdrcopy => "GDRCopy",
            Self::CopyEngine => "the copy engine",
            Self::SecondContext => "the second context",
        })
    }
}

/// What a [`Copier`](crate::Copier) has done. A copy that was split at seams counts once for each piece.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CopyStats {
    copies: [u64; ROUTES],
    bytes: [u64; ROUTES],
    gdrcopy_fallbacks: u64,
}

impl CopyStats {
    /// The copies that took `route`. Those that are not waited for count once they are queued.
    pub fn copies(&self, route: Route) -> u64 {
        self.copies[route as usize]
    }

    /// Their bytes.
    pub fn bytes(&self, route: Route) -> u64 {
        self.bytes[route as usize]
    }

    /// The copies that preferred GDRCopy and could not have it.
    pub fn gdrcopy_fallbacks(&self) -> u64 {
        self.gdrcopy_fallbacks
    }
}

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Counters {
    copies: [AtomicU64; ROUTES],
    bytes: [AtomicU64; ROUTES],
    gdrcopy_fallbacks: AtomicU64,
}

impl Counters {
    #[inline]
    pub(super) fn count(&self, route: Route, bytes: usize) -> Route {
        self.copies[route as usize].fetch_add(1, Relaxed);
        self.bytes[route as usize].fetch_add(bytes as u64, Relaxed);
        route
    }

    /// Takes back the count of a copy that failed after all.
    pub(super) fn uncount(&self, route: Route, bytes: usize) {
        self.copies[route as usize].fetch_sub(1, Relaxed);
        self.bytes[route as usize].fetch_sub(bytes as u64, Relaxed);
    }

    pub(super) fn count_fallback(&self) {
        self.gdrcopy_fallbacks.fetch_add(1, Relaxed);
    }

    pub(super) fn read(&self) -> CopyStats {
        let read = |all: &[AtomicU64; ROUTES]| all.each_ref().map(|one| one.load(Relaxed));
        CopyStats {
            copies: read(&self.copies),
            bytes: read(&self.bytes),
            gdrcopy_fallbacks: self.gdrcopy_fallbacks.load(Relaxed),
        }
    }
}
