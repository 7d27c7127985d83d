//! Free notifications in, evictions out.
//!
//! The preloaded library, CUPTI and the simulator all end in [`Observer::before`], and the explicit calls share
//! the eviction that it uses.
//!
//! | call, in any of its versions | runtime API | effect |
//! |---|---|---|
//! | `cuMemFree`, `cuMemFreeHost`, `cuMemHostUnregister`, `cuIpcCloseMemHandle` | `cudaFree` and its kin | Waits for the GPU, deregisters, then frees. |
//! | `cuMemUnmap` | | The same, for every mapping in the range. |
//! | `cuMemFreeAsync` | `cudaFreeAsync` | Waits for nothing. Lookups miss at once. After the stream's earlier work, the next new region, sweep or close deregisters. |
//! | `cuDevicePrimaryCtxReset`, `cuCtxDestroy` | `cudaDeviceReset` | Deregisters the context's memory first. VMM and async-pool memory survive. |
//! | `cuMemPoolDestroy` | `cudaMemPoolDestroy` | Sweeps. Live allocations outlast their pool, and stay registered. |
//! | `cuDevicePrimaryCtxRelease`, `cuCtxDetach` | exit | Deregisters nothing. If memory died, hits are checked until the next sweep. |
//! | `ncclCommFinalize`, `ncclCommDestroy` | | Closes the communicator's registrar, even under a lease. |
//! | `ncclCommRevoke`, `ncclCommAbort` | | Closes it without calling NCCL, locking or waiting. |
//!
//! - A synchronous free of registered memory waits for the context that owns it (for VMM memory, the device's primary
//!   one and the current one) and for those of its communicators. It takes the locks of those communicators, and no
//!   other.
//! - Under a lease, an NCCL record goes at once, and any other handle when the last lease ends.
//! - After a reset, that context's pools and bound streams give `ContextLost` without touching a dead stream or event.
//!   Custom and GDRCopy registrars go on working.

mod contexts;
mod memory;
mod self_test;
mod shortage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use crate::cache::{Closing, byte_range};
use crate::runtime::Shared;
use crate::sync::Thread;
use crate::sys::frees::{Afterwards, Call, HookSource, Kind, Observer};
use crate::sys::nccl::RawComm;
use crate::sys::{AsStream, cupti, not_forked};
use crate::{Device, Error, Result, Runtime, Watch, Watcher};

impl Observer for Shared {
    fn may_concern(&self, kind: Kind, subject: usize, detail: usize) -> bool {
        memory::range_of(kind, subject, detail).is_none_or(|range| {
            !range.is_empty() && self.cache.may_track(&range) || self.cache.watchers.want_this_free()
        })
    }

    fn before(&self, call: Call) -> Option<Afterwards> {
        let cache = &self.cache;
        match call.kind {
            Kind::ContextReset | Kind::ContextDestroy => {
                let (afterwards, pools) = (contexts::before_end(cache, call), self.pools.clone());
                Some(Box::new(move |succeeded| {
                    afterwards(succeeded);
                    pools.release_lost();
                }))
            }
            Kind::Shortage => shortage::relieve(self, call),
            Kind::PoolDestroy => Some(contexts::sweep_afterwards(cache)),
            Kind::Release => contexts::before_release(cache),
            Kind::CommEnd | Kind::CommAbort => {
                if let Some((_, (registrar, _))) = self.communicators.remove(&RawComm(call.subject)) {
                    Closing::new(cache, &registrar).end_communicator(call.kind == Kind::CommAbort);
                }
                cache.forget_records(call.subject);
                None
            }
            Kind::Unmap if self.unmaps_are_idle.load(Relaxed) => {
                // A thread with an open NCCL group may be waiting for this one, so a deregistration is left to that thread.
                let range = memory::range_of(call.kind, call.subject, call.detail)?;
                Thread::calling(|| cache.invalidate(&range));
                None
            }
            _ => memory::before_free(cache, call, memory::range_of(call.kind, call.subject, call.detail)?),
        }
    }
}

/// Whether a runtime hears of frees. Only [`Device::test_hooks`] proves that it does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HooksInfo {
    /// What tells it of them.
    pub source: Option<HookSource>,
    /// Whether hits on foreign memory skip their check.
    pub trusted: bool,
    /// If there is no source: what follows from that, and the remedy.
    pub fallback: Option<String>,
}

fn no_source(runtime: &Runtime) -> Error {
    let (cause, remedy) = match runtime.0.platform.frees().is_installed() {
        true => (
            "libdunnage_hooks.so is not preloaded and CUPTI is not in use",
            "Start the program with `dunnage run -- PROGRAM`, or have it switch CUPTI on.",
        ),
        false => ("the simulator's profile has no hooks", "Add `hooks` to the profile."),
    };
    Error::Unsupported {
        what: "foreign memory stays registered after its free, until a lookup or a sweep notices",
        cause: cause.into(),
        remedy,
    }
}

impl Runtime {
    /// Whether it hears of frees. The preloaded library is found by itself.
    pub fn hooks(&self) -> HooksInfo {
        let source = self.0.platform.frees().source();
        HooksInfo {
            source,
            trusted: not_forked().is_ok() && self.0.cache.trust.is_given(),
            fallback: source.is_none().then(|| no_source(self).to_string()),
        }
    }

    /// Hears of frees through CUPTI from now on, for where preloading is impossible. If there already is a source,
    /// this does nothing.
    ///
    /// CUPTI takes one subscriber. If a profiler is that, the error says so and lookups go on being checked.
    pub fn use_cupti(&self) -> Result<()> {
        not_forked()?;
        match self.0.platform.frees() {
            frees if frees.is_installed() => cupti::subscribe(),
            frees => frees.source().map(drop).ok_or_else(|| no_source(self)),
        }
    }

    /// Checks every hit on foreign memory again, as it did before [`Device::trust_hooks`].
    pub fn distrust_hooks(&self) {
        if not_forked().is_ok() {
            self.0.cache.trust.set(false);
        }
    }

    /// Does what a hook does, for an allocator that is about to give this range back to the driver. It evicts every
    /// foreign region that the range touches, and counts them.
    ///
    /// If any is registered, it is **blocking**: it first waits for the GPU work that may use it.
    pub fn about_to_free(&self, address: usize, bytes: usize) -> Result<usize> {
        not_forked()?;
        memory::announced(&self.0.cache, &byte_range(address, bytes)?, None)
    }

    /// As [`about_to_free`](Self::about_to_free), without waiting. Lookups miss at once, and a later miss, sweep or
    /// close deregisters after the work queued on `stream` so far. A default stream is that of the current context.
    pub fn about_to_free_on(&self, address: usize, bytes: usize, stream: impl AsStream) -> Result<usize> {
        not_forked()?;
        memory::announced(&self.0.cache, &byte_range(address, bytes)?, Some(stream.as_stream().raw()))
    }

    /// Calls `watcher` for this runtime's buffers and regions, and for all foreign memory whose free a hook sees or
    /// [`about_to_free`](Self::about_to_free) announces, until the result is dropped.
    pub fn watch(&self, watcher: impl Watcher) -> Result<Watch> {
        not_forked()?;
        Ok(Arc::clone(&self.0.cache.watchers).add(Box::new(watcher)))
    }
}

impl Device {
    /// **Blocking.** Allocates, registers and frees memory in each way, and succeeds if hooks evicted all of it.
    /// Call it to require hooks.
    pub fn test_hooks(&self) -> Result<HookSource> {
        not_forked()?;
        let source = self.runtime.0.platform.frees().source().ok_or_else(|| no_source(&self.runtime))?;
        self_test::run(self, source).map(|()| source)
    }

    /// **Blocking.** Runs [`test_hooks`](Self::test_hooks), and if that passes, stops asking the driver on each hit
    /// whether foreign memory is still the same, on all devices of the runtime.
    ///
    /// Memory that can go without a hook seeing it, async-pool, graph and managed memory, is still checked.
    pub fn trust_hooks(&self) -> Result<()> {
        self.test_hooks()?;
        self.runtime.0.cache.trust.set(true);
        self.runtime.sweep().map(drop).inspect_err(|_| self.runtime.distrust_hooks())
    }
}
