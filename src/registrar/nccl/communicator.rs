//! What the cache asks of a communicator: registering and deregistering, each when it is ready.
//!
//! NCCL does not say whether it found multi-node NVLink, so that is assumed wherever fabric handles work and
//! `NCCL_MNNVL_ENABLE` is not 0. Memory with a fabric handle and no fd is then not reported as a fallback.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use super::NcclOptions;
use super::collective::Windows;
use crate::cache::{Handles, RegistrarCore, RegistrarOps};
use crate::device::{Gpu, HandleTypes, MemoryKind, Origin, PointerInfo};
use crate::registrar::registration_failed;
use crate::sys::cuda::Location;
use crate::sys::nccl::{NcclResult, RawComm, is_switched_off};
use crate::sys::{Context, NcclApi, NcclError};
use crate::{Error, Result};

/// Before 2.20, NCCL registers only where it has NVLS.
const REGISTERS_ANYWHERE: i32 = 22000;
/// Before 2.23, a rank that is a thread writes to its peer's buffer at the peer's own address.
const MAPS_PEERS: i32 = 22300;

pub(super) struct Communicator {
    pub(super) name: String,
    pub(super) api: Arc<dyn NcclApi>,
    pub(super) version: i32,
    pub(super) comm: RawComm,
    pub(super) context: Context,
    pub(super) gpu: Arc<Gpu>,
    pub(super) options: NcclOptions,
    /// Its registrar, whose gate says whether it was abandoned.
    pub(super) core: OnceLock<Weak<RegistrarCore>>,
    pub(super) skipped: OnceLock<&'static str>,
    pub(super) windows: Windows,
}

/// How the communicator's last `call` stands.
///
/// # Safety
/// `comm` is a live communicator of `api`, which no other thread is using.
unsafe fn status(api: &dyn NcclApi, comm: RawComm, call: &'static str) -> NcclResult {
    // SAFETY: the caller vouches for the communicator.
    match unsafe { api.async_error(comm) }? {
        0 => Ok(()),
        code => Err(NcclError::new(call, code)),
    }
}

/// Fails if the communicator's last call is in progress, or has failed.
///
/// # Safety
/// As for `status`.
pub(super) unsafe fn check_ready(api: &dyn NcclApi, comm: RawComm) -> Result<()> {
    // SAFETY: the contracts are the same.
    unsafe { status(api, comm, "an earlier operation") }.map_err(|error| match error.code {
        NcclError::IN_PROGRESS => Error::Busy(
            "the communicator is not ready. Poll ncclCommGetAsyncError until it is, or reserve ahead.".into(),
        ),
        _ => error.into(),
    })
}

/// Whoever calls these holds the gate of an open registrar.
impl Communicator {
    pub(super) fn check_ready(&self) -> Result<()> {
        // SAFETY: the communicator is live by `from_raw`'s contract, and we hold its gate.
        unsafe { check_ready(&*self.api, self.comm) }
    }

    fn is_abandoned(&self) -> bool {
        let core = self.core.get().and_then(Weak::upgrade);
        core.is_some_and(|core| core.is_abandoned())
    }

    /// As `finish`, for a call that reports success as soon as a non-blocking communicator has begun it.
    pub(super) fn confirm(&self, call: &'static str, outcome: NcclResult) -> Result<()> {
        // SAFETY: the communicator is live by `from_raw`'s contract, and we hold its gate.
        self.finish(outcome.and_then(|()| unsafe { status(&*self.api, self.comm, call) }))
    }

    /// Waits for the end of a call that a non-blocking communicator has only begun. When a peer has died that
    /// never comes, so abandoning the registrar ends the wait too.
    pub(super) fn finish(&self, mut outcome: NcclResult) -> Result<()> {
        while let Err(NcclError { call, code: NcclError::IN_PROGRESS }) = outcome {
            std::thread::yield_now();
            if self.is_abandoned() {
                return Err(Error::Closed(self.name.clone()));
            }
            // SAFETY: the communicator is live until it is abandoned, and we hold its gate.
            outcome = unsafe { status(&*self.api, self.comm, call) };
        }
        Ok(outcome?)
    }

    /// Makes a call that deregisters, unless the communicator can no longer be used.
    pub(super) fn undo(&self, call: impl FnOnce() -> NcclResult) {
        if self.context.is_lost() || self.is_abandoned() {
            return;
        }
        // NCCL may leave another device current.
        let _current = self.context.enter();
        // While a call is in progress, NCCL's own thread reads the records. One that failed no longer does.
        // SAFETY: the communicator is live by `from_raw`'s contract, and we hold its gate.
        let _ = self.finish(unsafe { status(&*self.api, self.comm, "an earlier operation") });
        if !self.is_abandoned()
            && let Err(error) = call()
        {
            tracing::warn!(registrar = self.name, %error, "could not deregister");
        }
    }

    /// NCCL gives a range the handle of a record that contains it, and otherwise makes a record. So two pages get
    /// the same handle only from a record that was there before.
    fn probe(&self, pages: [usize; 2]) -> Result<bool> {
        let _current = self.context.enter()?;
        // A communicator that has failed still keeps its records.
        if let busy @ Err(Error::Busy(_)) = self.check_ready() {
            busy?;
        }
        // SAFETY: the communicator is live and we hold its gate; NCCL only records the range.
        let handles = pages.map(|page| unsafe { self.api.register(self.comm, page, 1) });
        for &handle in handles.iter().flatten().filter(|&&handle| handle != 0) {
            // SAFETY: `undo` calls this only on a live communicator, we hold its gate, and the handle is ours.
            self.undo(|| unsafe { self.api.deregister(self.comm, handle) });
        }
        let [first, last] = [handles[0]?, handles[1]?];
        Ok(first != 0 && first == last)
    }

    /// Why NCCL cannot map a region of VMM memory into other ranks. It gives a handle for it all the same.
    pub(super) fn cannot_share(&self, region: &PointerInfo) -> Option<&'static str> {
        // NCCL does not tell whether it found multi-node NVLink, for which it exports nothing but fabric handles.
        let may_use_fabric = || {
            let location = Location::device(self.gpu.ordinal());
            !is_switched_off("NCCL_MNNVL_ENABLE") && matches!(self.gpu.fabric_refusal(location), Ok(None))
        };
        match region.handles {
            _ if region.kind != MemoryKind::Vmm => None,
            _ if !self.api.shares_vmm() => {
                Some("NCCL's own settings switch off its use of VMM memory, so it copies instead. Unset NCCL_CUMEM_ENABLE.")
            }
            HandleTypes { fd: true, fabric: true, .. } => None,
            HandleTypes { fabric, .. } if may_use_fabric() => (!fabric).then_some(
                "the memory has no fabric handle, so on multi-node NVLink NCCL copies instead. Allocate from a pool with the default handles, or set NCCL_MNNVL_ENABLE=0 on a machine without that.",
            ),
            HandleTypes { fd, .. } => (!fd).then_some(
                "the memory has no fd handle or is an import, so ranks in other processes cannot map it and NCCL copies instead. Allocate from a dunnage pool.",
            ),
        }
    }

    /// Why NCCL gave no handle for a region.
    pub(super) fn why_skipped(&self, region: &PointerInfo) -> &'static str {
        match region.kind.is_device() {
            true if self.version < REGISTERS_ANYWHERE => {
                "NCCL 2.19 registers only where it has NVLS, at sizes that are multiples of the multicast granularity, and if NCCL_LOCAL_REGISTER is not 0, so it copies instead. Use NCCL 2.23 or later."
            }
            true => {
                "registration is switched off in NCCL's own settings, so it copies instead. Unset NCCL_LOCAL_REGISTER and NCCL_P2P_USE_CUDA_MEMCPY."
            }
            false => "NCCL skips memory that is on the host, so it copies instead. Use device memory.",
        }
    }

    /// Keeps the reason why NCCL will copy, or fails with it if registration is required.
    fn fall_back(&self, reason: &'static str) -> Result<()> {
        if self.options.require_registration {
            return Err(Error::invalid(reason));
        }
        if self.skipped.set(reason).is_ok() {
            tracing::info!(registrar = self.name, reason, "NCCL will copy");
        }
        Ok(())
    }

    /// Lets the process's other devices reach a pool's chunk, as `ncclMemAlloc` does for its memory.
    fn open_to_peers(&self, region: &PointerInfo) -> Result<()> {
        let peers: Vec<_> = self.gpu.peers()?.into_iter().map(Location::device).collect();
        if !peers.is_empty() {
            // SAFETY: the region is one whole mapping of ours, which the cache keeps while it is being registered.
            unsafe { self.context.cuda().set_access(region.base, region.bytes, &peers) }?;
        }
        Ok(())
    }

    fn try_register(&self, region: &PointerInfo) -> Result<usize> {
        let _current = self.context.enter()?;
        self.check_ready()?;
        self.cannot_share(region).map_or(Ok(()), |reason| self.fall_back(reason))?;
        if self.version < MAPS_PEERS && (region.kind, region.origin) == (MemoryKind::Vmm, Origin::Owned) {
            self.open_to_peers(region)?;
        }
        // SAFETY: the communicator is live and we hold its gate; NCCL only records the range.
        let handle = match unsafe { self.api.register(self.comm, region.base, region.bytes) } {
            Err(error) if error.code == NcclError::INVALID_ARGUMENT && self.version < REGISTERS_ANYWHERE => 0,
            handle => handle?,
        };
        if handle == 0 {
            self.fall_back(self.why_skipped(region))?;
        }
        Ok(handle)
    }

    /// A communicator that is not ready is no failure: the caller can try again.
    fn failure(&self, range: &Range<usize>, error: Error) -> Error {
        match error {
            Error::Busy(_) => error,
            _ => registration_failed(&self.name, range, error.to_string()),
        }
    }
}

impl RegistrarOps for Arc<Communicator> {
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
        let handle = self.try_register(region).map_err(|error| self.failure(range, error))?;
        Ok(Handles { handle, mapping: 0 })
    }

    fn deregister(&self, range: &Range<usize>, Handles { handle, .. }: Handles) {
        self.close_window(range.start);
        if handle != 0 {
            // SAFETY: `undo` calls this only on a live communicator, we hold its gate, and the handle is ours.
            self.undo(|| unsafe { self.api.deregister(self.comm, handle) });
        }
    }

    fn share_a_record(&self, pages: [usize; 2]) -> Result<bool> {
        // NCCL 2.19 never gives one handle twice, and refuses to register a page.
        if self.context.is_lost() || self.is_abandoned() || self.version < REGISTERS_ANYWHERE {
            return Ok(false);
        }
        self.probe(pages).map_err(|error| self.failure(&(pages[0]..pages[1]), error))
    }

    fn quiesce(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn fallback(&self) -> Option<String> {
        self.skipped.get().map(|&reason| reason.into())
    }
}
