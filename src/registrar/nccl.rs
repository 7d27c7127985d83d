//! The registrar for one NCCL communicator.

mod collective;

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

pub(crate) use collective::CommRef;
use dashmap::Entry;

use super::Registrar;
use crate::cache::{Backend, Discipline, Gate, Handles};
use crate::device::{MemoryKind, PointerInfo};
use crate::sys::nccl::{RawComm, from_functions, version_text};
use crate::sys::{Context, NcclApi, NcclError, forked, not_forked};
use crate::{Error, Result, Runtime};

/// `ncclCommRegister` came with 2.19.
const OLDEST: i32 = 21900;

/// Options for [`Nccl`].
#[derive(Clone, Default)]
#[must_use]
pub struct NcclOptions {
    allow_non_vmm: bool,
    require_registration: bool,
    library: Option<Arc<dyn NcclApi>>,
}

impl NcclOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also take memory that is not VMM device memory. NCCL does not use it for zero copy within a node, and
    /// ranks whose buffers differ in this can hang. Async-pool memory is refused regardless.
    pub fn allow_non_vmm(mut self, allow: bool) -> Self {
        self.allow_non_vmm = allow;
        self
    }

    /// Fail when NCCL's own settings switch registration off, instead of reporting that as a
    /// [fallback](Registrar::fallback).
    pub fn require_registration(mut self, require: bool) -> Self {
        self.require_registration = require;
        self
    }

    /// The copy of NCCL that made the communicator, if it is linked statically or the process has several. `resolve`
    /// is called now, with names such as `ncclCommRegister`.
    ///
    /// # Safety
    /// It returns null or the NCCL function of that name, all from one copy that stays loaded.
    pub unsafe fn functions(mut self, resolve: impl Fn(&str) -> *mut c_void) -> Self {
        // SAFETY: the contracts are the same.
        self.library = Some(unsafe { from_functions(&resolve) });
        self
    }
}

impl fmt::Debug for NcclOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NcclOptions")
            .field("allow_non_vmm", &self.allow_non_vmm)
            .field("require_registration", &self.require_registration)
            .finish_non_exhaustive()
    }
}

struct Communicator {
    name: String,
    api: Arc<dyn NcclApi>,
    comm: RawComm,
    context: Context,
    options: NcclOptions,
    skipped: OnceLock<&'static str>,
    windows: collective::Windows,
}

impl Communicator {
    /// The caller holds the gate of an open registrar.
    fn check_ready(&self) -> Result<()> {
        // SAFETY: the communicator is live by `from_raw`'s contract, and we hold its gate.
        match unsafe { self.api.async_error(self.comm) }? {
            0 => Ok(()),
            NcclError::IN_PROGRESS => Err(Error::Busy(
                "the communicator is not ready. Poll ncclCommGetAsyncError until it is, or reserve ahead."
                    .into(),
            )),
            code => Err(NcclError::new("an earlier operation", code).into()),
        }
    }

    fn try_register(&self, region: &PointerInfo) -> Result<usize, String> {
        let _current = self.context.enter().map_err(|error| error.to_string())?;
        self.check_ready().map_err(|error| error.to_string())?;
        // SAFETY: the communicator is live and we hold its gate; NCCL only records the range.
        let handle = unsafe { self.api.register(self.comm, region.base, region.bytes) };
        let handle = handle.map_err(|error| error.to_string())?;
        if handle == 0 {
            let reason = match region.kind.is_device() {
                true => {
                    "registration is switched off in NCCL's own settings, so it copies instead. Unset NCCL_LOCAL_REGISTER and NCCL_P2P_USE_CUDA_MEMCPY."
                }
                false => "NCCL skips memory that is on the host, so it copies instead. Use device memory.",
            };
            if self.options.require_registration {
                return Err(reason.into());
            }
            if self.skipped.set(reason).is_ok() {
                tracing::info!(registrar = self.name, reason, "NCCL registered nothing");
            }
        }
        Ok(handle)
    }
}

impl Backend for Arc<Communicator> {
    fn refusal(&self, region: &PointerInfo) -> Option<String> {
        let ours = self.context.ordinal();
        match (region.kind, region.device) {
            (MemoryKind::AsyncPool, _) => Some(
                "async-pool memory is reused without notice, and NCCL would move the wrong bytes. Allocate from a dunnage pool.".into(),
            ),
            (kind, Some(device)) if kind.is_device() && device as usize != ours => Some(format!(
                "it is on device {device}, and the communicator on device {ours}. Use a pool of that device."
            )),
            (kind, _) if kind != MemoryKind::Vmm && !self.options.allow_non_vmm => Some(format!(
                "it is {kind}, and zero copy needs VMM memory on the device. Use a pool with the VMM backing, or allow other memory in the registrar's options."
            )),
            _ => None,
        }
    }

    fn register(&self, region: &PointerInfo, range: &Range<usize>) -> Result<Handles> {
        self.try_register(region).map(|handle| Handles { handle, mapping: 0 }).map_err(|cause| {
            Error::RegistrationFailed {
                registrar: self.name.clone(),
                base: range.start,
                bytes: range.len(),
                cause,
            }
        })
    }

    fn deregister(&self, range: &Range<usize>, Handles { handle, .. }: Handles) {
        self.close_window(range.start);
        // After a reset or the driver's shutdown, the communicator cannot be used.
        if handle == 0 || self.context.is_lost() {
            return;
        }
        // NCCL may leave another device current.
        let _current = self.context.enter();
        // SAFETY: the communicator is live by `from_raw`'s contract, we hold its gate, and the handle is ours.
        if let Err(error) = unsafe { self.api.deregister(self.comm, handle) } {
            tracing::warn!(registrar = self.name, %error, "could not deregister");
        }
    }

    fn quiesce(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn fallback(&self) -> Option<String> {
        self.skipped.get().map(|&reason| reason.into())
    }
}

/// The [`Registrar`] for one NCCL communicator.
///
/// NCCL wants one thread at a time per communicator. These calls may use it: attaching, detaching and closing; an
/// acquire that misses; a sweep or invalidation; and any allocation, free or trim that adds or releases a chunk of
/// an attached pool. A program whose other threads enqueue on the communicator meanwhile holds [`lock`](Self::lock)
/// around those enqueues, or reserves ahead. None of those is collective; only calls on a
/// [`Group`](crate::Group) and its workspaces are.
///
/// Dropping it is **blocking**, like [`close`](Registrar::close).
#[derive(Clone)]
pub struct Nccl(Registrar, Arc<Communicator>);

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nccl").field(&self.0).finish()
    }
}

impl Nccl {
    /// The registrar for an `ncclComm_t`, in the default runtime.
    ///
    /// # Safety
    /// `comm` is a live communicator. It is not destroyed until the registrar is closed or
    /// [abandoned](Self::abandon), or it and all its leases are dropped. Other threads use it only as described
    /// for [`Nccl`].
    pub unsafe fn from_raw(comm: impl Into<RawComm>) -> Result<Self> {
        // SAFETY: the contracts are the same.
        unsafe { Self::with_options(Runtime::system()?, comm, NcclOptions::new()) }
    }

    /// As [`from_raw`](Self::from_raw), in any runtime.
    ///
    /// # Safety
    /// As for `from_raw`.
    pub unsafe fn with_options(
        runtime: &Runtime,
        comm: impl Into<RawComm>,
        options: NcclOptions,
    ) -> Result<Self> {
        not_forked()?;
        let comm = comm.into();
        if comm.0 == 0 {
            return Err(Error::invalid(
                "the communicator is NULL. Pass the ncclComm_t itself, once it is initialised.",
            ));
        }
        let api = options.library.clone().map_or_else(|| runtime.0.platform.nccl(false), Ok)?;
        check_version(&*api)?;
        // SAFETY: the caller vouches for the communicator.
        let device = runtime.device(unsafe { api.device(comm) }? as usize)?;
        let name = format!("NCCL communicator {:#x}", comm.0);
        let context = device.context().clone();
        let (skipped, windows) = Default::default();
        let backend =
            Arc::new(Communicator { name: name.clone(), api, comm, context, options, skipped, windows });
        let registrar =
            Registrar::new(runtime, name, backend.clone(), Discipline::Communicator(Gate::default()));
        let earlier = runtime.0.communicators.get(&comm).map(|client| client.clone());
        if let Some(earlier) = earlier.filter(|earlier| runtime.0.cache.is_finished(earlier)) {
            runtime.0.communicators.remove_if(&comm, |_, client| client.id == earlier.id);
        }
        let is_first = match runtime.0.communicators.entry(comm) {
            Entry::Vacant(vacant) => Some(vacant.insert(registrar.client().clone())).is_some(),
            Entry::Occupied(_) => false,
        };
        if !is_first {
            return Err(Error::invalid(format!(
                "{} already has a registrar, and two would not share its lock. Use that one, or release its leases; if its communicator was destroyed, abandon it.",
                registrar.name()
            )));
        }
        Ok(Self(registrar, backend))
    }

    fn gate(&self) -> &Gate {
        self.0.client().gate().expect("an NCCL registrar has a gate")
    }

    /// Keeps dunnage's calls on other threads off the communicator until the guard is dropped. It is re-entrant.
    ///
    /// A thread that holds one communicator's lock only tries another's. If that fails, this call and a pool's
    /// growth give [`Error::Busy`], and an eviction is left for the holder to do when it unlocks.
    pub fn lock(&self) -> Result<CommGuard<'_>> {
        not_forked()?;
        if self.gate().enter() {
            return Ok(CommGuard { nccl: self, _this_thread: PhantomData });
        }
        Err(match self.gate().is_abandoned() {
            true => Error::Closed(self.name().into()),
            false => Error::Busy(format!(
                "another thread holds the lock of {}, and this one holds another lock. Release that and try again.",
                self.name()
            )),
        })
    }

    /// For libdunnage: undoes one [`lock`](Self::lock) whose guard was forgotten.
    ///
    /// # Safety
    /// If this thread holds the lock, then one of its holds is neither a live guard's nor dunnage's own.
    #[doc(hidden)]
    pub unsafe fn unlock(&self) -> Result<()> {
        not_forked()?;
        match self.gate().leave() {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "this thread does not hold the lock of {}. Unlock once for each lock.",
                self.name()
            ))),
        }
    }

    /// Closes the registrar without calling NCCL, for a communicator that is aborted or about to be, which frees
    /// its handles itself. It takes no communicator lock and waits for nothing.
    pub fn abandon(&self) {
        if !forked() {
            self.0.0.cache.end_communicator(self.0.client(), true);
            self.0.0.forget_communicator();
        }
    }
}

pub(crate) fn check_version(api: &dyn NcclApi) -> Result<i32> {
    let version = api.version()?;
    if version < OLDEST {
        return Err(Error::LibraryTooOld { library: "NCCL", found: version_text(version), needed: "2.19" });
    }
    Ok(version)
}

impl Deref for Nccl {
    type Target = Registrar;

    fn deref(&self) -> &Registrar {
        &self.0
    }
}

/// This thread's hold on a communicator's lock.
#[derive(Debug)]
#[must_use = "the lock is held only while the guard lives"]
pub struct CommGuard<'a> {
    nccl: &'a Nccl,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for CommGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: the hold is this guard's, which ends here.
        let _ = unsafe { self.nccl.unlock() };
    }
}
