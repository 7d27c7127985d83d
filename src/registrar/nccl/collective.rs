//! What a group does with a communicator: all-gathers and windows.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::{Communicator, Nccl};
use crate::cache::{Cache, Closing, Lease, Region, Registering, RegistrarCore, Turn};
use crate::device::{MemoryKind, PointerInfo};
use crate::sync::Mutex;
use crate::sys::nccl::{Properties, WINDOW_SYMMETRIC};
use crate::sys::{Context, Current, NcclError, Stream, forked};
use crate::{Error, Result, Runtime};

/// What all ranks call one window.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WindowName {
    /// The group that made it.
    pub(crate) group: u64,
    pub(crate) number: u64,
}

#[derive(Default)]
pub(super) struct Windows {
    /// By the base of their region. Each goes with that region's registration, so the cache's rules hold for it
    /// too: under the gate, before the memory, and never after an abort. No call is made under this lock.
    open: Mutex<FxHashMap<usize, (usize, WindowName)>>,
    /// Where NCCL puts a new one, which it may do after its call has returned. The gate guards it.
    output: Arc<AtomicUsize>,
}

impl Communicator {
    /// The caller holds the gate. Deregistering a window is local.
    pub(super) fn close_window(&self, base: usize) {
        let window = self.windows.open.lock().remove(&base);
        if let Some((window, _)) = window {
            // SAFETY: `undo` calls this only on a live communicator, we hold its gate, and the window is ours.
            self.undo(|| unsafe { self.api.window_deregister(self.comm, window) });
        }
    }
}

/// Names an NCCL registrar without keeping it open, so that its owner may still destroy the communicator.
#[derive(Clone)]
pub(crate) struct CommRef {
    cache: Arc<Cache>,
    core: Arc<RegistrarCore>,
    communicator: Arc<Communicator>,
}

impl CommRef {
    pub(crate) fn new(nccl: &Nccl) -> Self {
        Self { cache: nccl.0.0.cache.clone(), core: nccl.core().clone(), communicator: nccl.1.clone() }
    }

    pub(crate) fn id(&self) -> u64 {
        self.core.id
    }

    pub(crate) fn context(&self) -> &Context {
        &self.communicator.context
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        Closing::new(&self.cache, &self.core).check_open()
    }

    /// Fails unless the registrar is open and belongs to `runtime`.
    pub(crate) fn check_usable_in(&self, runtime: &Runtime) -> Result<()> {
        match Arc::ptr_eq(&self.cache, &runtime.0.cache) {
            true => self.check_open(),
            false => Err(Error::invalid(
                "the registrar belongs to another runtime than the pool. Make both from one.",
            )),
        }
    }

    pub(crate) fn acquire(&self, region: &Region) -> Result<Lease> {
        Registering::new(&self.cache, &self.core).acquire(region.seen.info.base, region.seen.info.bytes)
    }

    /// Why NCCL copies this memory although it is registered.
    pub(crate) fn cannot_share(&self, region: &PointerInfo) -> Option<&'static str> {
        self.communicator.cannot_share(region)
    }

    /// Why NCCL copies a region that is registered, if it does.
    pub(crate) fn why_it_copies(&self, region: &Region) -> Result<Option<&'static str>> {
        let (lease, info) = (self.acquire(region)?, &region.seen.info);
        Ok(match lease.handle() {
            0 => Some(self.communicator.why_skipped(info)),
            _ if info.kind != MemoryKind::Vmm => {
                Some("NCCL copies all but VMM memory on the device. Use a pool with the VMM backing.")
            }
            _ => self.cannot_share(info),
        })
    }

    /// As [`Cache::withdraw`]. The region's window goes even if its registration stays.
    pub(crate) fn withdraw(&self, region: &Arc<Region>) {
        if let Ok(_turn) = self.lock()
            && self.check_open().is_ok()
        {
            self.communicator.close_window(region.seen.info.base);
        }
        self.cache.withdraw(region, &self.core);
    }

    /// Takes the communicator's lock.
    pub(crate) fn lock(&self) -> Result<Option<Turn<'_>>> {
        self.core.turn()
    }

    /// Does all that can fail locally before a collective call.
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        let turn = self.lock()?;
        self.check_open()?;
        let current = self.context().enter()?;
        self.communicator.check_ready()?;
        Ok(Entered { communicator: &self.communicator, _current: current, _turn: turn })
    }
}

impl Drop for CommRef {
    fn drop(&mut self) {
        if forked() {
            // A registrar's end takes locks.
            std::mem::forget(self.clone());
        }
    }
}

impl fmt::Debug for CommRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.core.name)
    }
}

/// A communicator that is live and ready, locked by this thread, with its context current.
pub(crate) struct Entered<'a> {
    communicator: &'a Communicator,
    _current: Current<'a>,
    _turn: Option<Turn<'a>>,
}

impl Entered<'_> {
    /// This rank's number, and how many there are.
    pub(crate) fn place(&self) -> Result<(usize, usize)> {
        let Communicator { api, comm, .. } = self.communicator;
        // SAFETY: the communicator is live.
        unsafe { Ok((api.rank(*comm)? as usize, api.count(*comm)? as usize)) }
    }

    pub(crate) fn version(&self) -> i32 {
        self.communicator.version
    }

    /// `None` if this NCCL does not tell them.
    pub(crate) fn properties(&self) -> Result<Option<Properties>> {
        let Communicator { api, comm, .. } = self.communicator;
        // SAFETY: the communicator is live and locked.
        match unsafe { api.properties(*comm) } {
            Err(error) if error.code == NcclError::MISSING => Ok(None),
            properties => Ok(Some(properties?)),
        }
    }

    /// **Collective.** Queues an all-gather.
    ///
    /// # Safety
    /// `from` has `bytes`, and `to` as many for each rank, until `stream` has done it.
    pub(crate) unsafe fn all_gather(
        &self,
        from: usize,
        to: usize,
        bytes: usize,
        stream: &Stream,
    ) -> Result<()> {
        let Communicator { api, comm, .. } = self.communicator;
        // SAFETY: the communicator is live and locked, and the caller vouches for the memory.
        self.communicator.finish(unsafe { api.all_gather(from, to, bytes, *comm, stream.raw()) })
    }

    /// The windows that this rank has open, in order.
    pub(crate) fn windows(&self) -> Vec<WindowName> {
        let mut names: Vec<_> =
            self.communicator.windows.open.lock().values().map(|&(_, name)| name).collect();
        names.sort_unstable();
        names
    }

    /// **Collective.** Makes a window of the first `bytes` of a registration, or `None` if NCCL has none here.
    pub(crate) fn open_window(
        &self,
        registration: &Lease,
        bytes: usize,
        name: WindowName,
    ) -> Result<Option<usize>> {
        let (Communicator { api, comm, windows, .. }, base) = (self.communicator, registration.base());
        windows.output.store(0, SeqCst);
        // SAFETY: the communicator is live and locked, the window goes before the registered memory does, and the
        // output outlives the call's end.
        let begun =
            unsafe { api.window_register(*comm, base, bytes, windows.output.as_ptr(), WINDOW_SYMMETRIC) };
        self.communicator.confirm("ncclCommWindowRegister", begun).inspect_err(|_| {
            if begun.err().is_none_or(|error| error.code == NcclError::IN_PROGRESS) {
                // NCCL's own thread may go on until the communicator is aborted, which can be after our end.
                std::mem::forget(windows.output.clone());
            }
        })?;
        let window = windows.output.load(SeqCst);
        if window == 0 {
            return Ok(None);
        }
        windows.open.lock().insert(base, (window, name));
        // NCCL 2.28 without windows hands out one more reference to the plain registration.
        if window == registration.handle() {
            self.close_window(registration);
            return Ok(None);
        }
        Ok(Some(window))
    }

    pub(crate) fn close_window(&self, registration: &Lease) {
        self.communicator.close_window(registration.base());
    }
}
