//! The registrar for one NCCL communicator.

mod collective;
mod communicator;
mod holders;

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

pub(crate) use collective::{CommRef, Entered, WindowName};
use communicator::{Communicator, check_ready};
use dashmap::Entry;
pub(super) use holders::Hold;
pub(crate) use holders::Holders;

use super::Registrar;
use crate::cache::{Closing, Discipline, Gate};
use crate::sys::nccl::{RawComm, from_functions, version_text};
use crate::sys::{NcclApi, forked, not_forked};
use crate::{Error, Result, Runtime};

/// `ncclCommRegister` came with 2.19.
const OLDEST: i32 = 21900;

/// Options for [`Nccl`].
#[derive(Clone, Default)]
#[must_use]
pub struct NcclOptions {
    allow_non_vmm: bool,
    require_registration: bool,
    shared: bool,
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

    /// Fail when NCCL's own settings switch registration off or it cannot share the memory, instead of reporting that as a
    /// [fallback](Registrar::fallback).
    pub fn require_registration(mut self, require: bool) -> Self {
        self.require_registration = require;
        self
    }

    /// For a library, which cannot know whether others have asked for this communicator's registrar. If either of two
    /// who ask sets this, the second gets the same registrar, with the first one's options, instead of an error.
    ///
    /// Each closes or drops its own. The registrations and attachments of all stay until the last has done so.
    pub fn shared(mut self, shared: bool) -> Self {
        self.shared = shared;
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
            .field("shared", &self.shared)
            .finish_non_exhaustive()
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
/// On a non-blocking communicator, registering fails while a call is in progress, and deregistering waits for its
/// end or for [`abandon`](Self::abandon).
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
        if let Some(joined) = Self::join(runtime, comm, &options)? {
            return Ok(joined);
        }
        let api = options.library.clone().map_or_else(|| runtime.0.platform.nccl(false), Ok)?;
        let version = check_version(&*api)?;
        // SAFETY: the caller vouches for the communicator.
        let ordinal = unsafe {
            // NCCL takes a communicator that is not ready for a bad argument.
            api.device(comm).map_err(|error| match check_ready(&*api, comm) {
                Err(busy @ Error::Busy(_)) => busy,
                _ => error.into(),
            })
        }?;
        let gpu = runtime.device(ordinal as usize)?.gpu;
        let context = gpu.context.clone();
        let name = format!("NCCL communicator {:#x}", comm.0);
        let (core, skipped, windows) = Default::default();
        let communicator = Arc::new(Communicator {
            name,
            api,
            version,
            comm,
            context,
            gpu,
            options,
            core,
            skipped,
            windows,
        });
        let discipline = Discipline::Communicator(Gate::new(comm.0));
        let registrar = Registrar::new(runtime, communicator.name.clone(), communicator.clone(), discipline);
        communicator.core.get_or_init(|| Arc::downgrade(registrar.core()));
        let holders = Arc::downgrade(&registrar.0.hold.get_or_init(|| Hold::first(communicator.clone())).all);
        let earlier = runtime.0.communicators.get(&comm).map(|known| known.0.clone());
        if let Some(earlier) = earlier.filter(|earlier| Closing::new(&runtime.0.cache, earlier).is_finished())
        {
            runtime.0.communicators.remove_if(&comm, |_, (core, _)| core.id == earlier.id);
        }
        let is_first = match runtime.0.communicators.entry(comm) {
            Entry::Vacant(vacant) => Some(vacant.insert((registrar.core().clone(), holders))).is_some(),
            Entry::Occupied(_) => false,
        };
        if is_first {
            return Ok(Self(registrar, communicator));
        }
        // Another thread may have made one meanwhile.
        Self::join(runtime, comm, &communicator.options)?.ok_or_else(|| {
            Error::invalid(format!(
                "{} already has a registrar, and two would not share its lock. Use that one, ask for a shared one, or release its leases; if its communicator was destroyed, abandon it.",
                registrar.name()
            ))
        })
    }

    /// A further hold on the communicator's registrar, if it has an open one that may be shared.
    fn join(runtime: &Runtime, comm: RawComm, options: &NcclOptions) -> Result<Option<Self>> {
        let Some((core, holders)) = runtime.0.communicators.get(&comm).map(|known| known.clone()) else {
            return Ok(None);
        };
        let Some(holders) =
            holders.upgrade().filter(|holders| options.shared || holders.communicator.options.shared)
        else {
            return Ok(None);
        };
        let is_open = || Closing::new(&runtime.0.cache, &core).check_open().is_ok();
        let Some(hold) = Hold::join(&holders, is_open)? else { return Ok(None) };
        let joined = Self(Registrar::of(runtime, core), holders.communicator.clone());
        joined.0.0.hold.get_or_init(|| hold);
        let first = &joined.1.options;
        if options.allow_non_vmm && !first.allow_non_vmm
            || options.require_registration && !first.require_registration
        {
            return Err(Error::invalid(format!(
                "{} has a registrar with {first:?}, which lacks an option that was asked for now. Ask without it, or make the first with it.",
                joined.name()
            )));
        }
        Ok(Some(joined))
    }

    fn gate(&self) -> &Gate {
        self.0.core().gate().expect("an NCCL registrar has a gate")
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
            self.0.0.closing().end_communicator(true);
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
