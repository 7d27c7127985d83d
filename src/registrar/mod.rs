//! Things that memory is registered with.

/// The setters of options that have a `budget`.
macro_rules! budget_setters {
    () => {
        /// The most bytes to keep registered. The least recently used idle registrations make room.
        pub fn max_bytes(mut self, bytes: usize) -> Self {
            self.budget.bytes = Some(bytes);
            self
        }

        /// The most registrations to keep.
        pub fn max_entries(mut self, entries: usize) -> Self {
            self.budget.entries = Some(entries);
            self
        }
    };
}

mod callbacks;
mod gdrcopy;
mod nccl;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub(crate) use callbacks::guarded;
pub use callbacks::{Register, RegistrarOptions};
pub use gdrcopy::{CpuMapping, Gdrcopy, GdrcopyOptions};
pub(crate) use nccl::Holders;
pub use nccl::{CommGuard, Nccl, NcclOptions};
pub(crate) use nccl::{CommRef, Entered, WindowName, check_version as check_nccl_version};

use crate::cache::{
    Cache, Closing, Discipline, Lease, Registering, RegistrarCore, RegistrarOps, RegistrarStats,
};
use crate::device::MemoryKind;
use crate::sys::{forked, not_forked};
use crate::{Error, Result, Runtime};

/// Something that memory is registered with: an [`Nccl`] communicator, [`Gdrcopy`], or [your own](Self::custom).
///
/// Clones are the same registrar. Dropping the last one detaches it from every pool and undoes its registrations,
/// the leased ones when their leases end.
#[derive(Clone)]
pub struct Registrar(Arc<Clones>);

/// What the clones of a registrar share. Its end retires the registrar.
struct Clones {
    cache: Arc<Cache>,
    core: Arc<RegistrarCore>,
    runtime: Runtime,
    /// For NCCL, whose registrar other libraries may have asked for too.
    hold: OnceLock<nccl::Hold>,
}

impl Clones {
    fn closing(&self) -> Closing<'_> {
        Closing::new(&self.cache, &self.core)
    }

    fn forget_communicator(&self) {
        self.runtime.0.communicators.retain(|_, (core, _)| core.id != self.core.id);
    }

    /// Calls `close`, unless others hold the registrar too.
    fn let_go(&self, close: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.hold.get() {
            Some(hold) => hold.end(close),
            None => close(),
        }
    }
}

impl Drop for Clones {
    fn drop(&mut self) {
        if forked() {
            std::mem::forget((self.runtime.clone(), self.core.clone()));
            return;
        }
        let _cannot_fail = self.let_go(|| {
            self.closing().retire();
            // The end of a lease still calls the communicator, under this registrar's lock.
            if self.closing().is_finished() {
                self.forget_communicator();
            }
            Ok(())
        });
    }
}

fn registration_failed(registrar: &str, range: &Range<usize>, cause: String) -> Error {
    Error::RegistrationFailed { registrar: registrar.into(), base: range.start, bytes: range.len(), cause }
}

impl Registrar {
    fn new(
        runtime: &Runtime,
        name: String,
        ops: impl RegistrarOps + 'static,
        discipline: Discipline,
    ) -> Self {
        let core = RegistrarCore::open(&runtime.0.cache, name, Box::new(ops), discipline);
        Self::of(runtime, core)
    }

    fn of(runtime: &Runtime, core: Arc<RegistrarCore>) -> Self {
        let (cache, runtime) = (runtime.0.cache.clone(), runtime.clone());
        Self(Arc::new(Clones { cache, core, runtime, hold: OnceLock::new() }))
    }

    pub(crate) fn core(&self) -> &Arc<RegistrarCore> {
        &self.0.core
    }

    #[inline]
    pub(crate) fn registering(&self) -> Registering<'_> {
        Registering::new(&self.0.cache, &self.0.core)
    }

    /// Its runtime.
    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// A number that no other registrar has.
    pub fn id(&self) -> u64 {
        self.0.core.id
    }

    /// What errors and reports call it.
    pub fn name(&self) -> &str {
        &self.0.core.name
    }

    /// Leases the registration that covers a range inside one region, registering the region if need be.
    ///
    /// It is never a registration of memory that was freed or remapped before this call began.
    #[inline]
    pub fn acquire(&self, address: usize, bytes: usize) -> Result<Lease> {
        self.registering().acquire(address, bytes)
    }

    /// As [`acquire`](Self::acquire), but it never registers: `None` if the range is not registered.
    #[inline]
    pub fn lookup(&self, address: usize, bytes: usize) -> Result<Option<Lease>> {
        self.registering().lookup(address, bytes)
    }

    /// Succeeds if this registrar takes the memory at `address`. Otherwise the error says why not.
    pub fn check_eligible(&self, address: usize) -> Result<()> {
        let region = self.0.cache.classify(address)?;
        if region.kind == MemoryKind::Host {
            return Err(Error::HostPointer { address });
        }
        self.0.core.admit(&region)
    }

    /// Why registering has no effect, if that was found: NCCL's own settings can switch it off, and it
    /// cannot share all VMM memory.
    pub fn fallback(&self) -> Option<String> {
        self.0.core.ops.fallback()
    }

    /// Undoes the registrations that are neither leased nor attached, and counts them. NCCL's are never evicted.
    pub fn evict_idle(&self) -> Result<usize> {
        not_forked()?;
        Ok(self.registering().evict(usize::MAX))
    }

    /// What it holds and has done. All zero once it is closed.
    pub fn stats(&self) -> RegistrarStats {
        if forked() { RegistrarStats::default() } else { self.0.cache.stats(&self.0.core) }
    }

    /// Detaches it from every pool and undoes all its registrations. It is never called again afterwards.
    ///
    /// Under a lease this fails with [`Error::Busy`] and changes nothing. For NCCL it is **blocking**: it first
    /// waits for the communicator's device. If others hold a [shared](NcclOptions::shared) registrar too, this only
    /// lets go of it.
    pub fn close(&self) -> Result<()> {
        not_forked()?;
        self.0.let_go(|| {
            if self.0.core.gate().is_some() {
                // The windows of a heap that has ended are leases which nobody else can release.
                self.0.runtime.0.pools.tenants.tidy();
            }
            self.0.closing().close().map(|()| self.0.forget_communicator())
        })
    }
}

impl fmt::Debug for Registrar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registrar({})", self.name())
    }
}
