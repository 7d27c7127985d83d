//! The runtime and its devices: the roots that everything else is made from.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use crate::cache::{Cache, RegistrarCore, byte_range};
use crate::device::{Devices, Gpu, MemoryKind, PointerInfo};
use crate::memory::SharedQuarantine;
use crate::pool::Registry;
use crate::registrar::Holders;
use crate::sync::Mutex;
use crate::sys::cuda::RawContext;
use crate::sys::nccl::RawComm;
use crate::sys::{self, Context, Cuda, CudaError, NcclApi, Platform, forked, not_forked};
use crate::{Error, Result, Settings};

/// One driver, real or simulated, and one index of its memory. Clones share them.
///
/// Most programs use [`Runtime::system`] without naming it, through [`Device::new`].
#[derive(Clone)]
pub struct Runtime(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) cache: Arc<Cache>,
    pub(crate) platform: Box<dyn Platform>,
    pub(crate) settings: Settings,
    pub(crate) quarantine: SharedQuarantine,
    /// For an unmodified program, which unmaps only memory whose work has finished, and does not expect that call to wait.
    pub(crate) unmaps_are_idle: AtomicBool,
    pub(crate) pools: Arc<Registry>,
    /// The communicators that have an open registrar, each with what a further holder of that needs.
    pub(crate) communicators: DashMap<RawComm, (Arc<RegistrarCore>, Weak<Holders>), FxBuildHasher>,
    /// For snapshots: the latest reason for each kind of fallback that a copier or a group has noted.
    pub(crate) fallbacks: Mutex<BTreeMap<String, String>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !forked() {
            self.pools.tidy(true);
        }
        // What graphs still use must stay mapped.
        if forked() || !self.pools.is_empty() {
            std::mem::forget((self.cache.clone(), self.pools.clone()));
        }
    }
}

impl Runtime {
    /// The process's default runtime, on the installed driver and with the `DUNNAGE_*` settings. It is never dropped.
    pub fn system() -> Result<&'static Self> {
        static SYSTEM: OnceLock<Runtime> = OnceLock::new();
        not_forked()?;
        if let Some(runtime) = SYSTEM.get() {
            return Ok(runtime);
        }
        let runtime = Self::with_settings(sys::System, Settings::from_env()?)?;
        if runtime.0.settings.answers_ipc() {
            runtime.0.quarantine.switch_off();
        }
        Ok(SYSTEM.get_or_init(|| {
            runtime.0.platform.frees().observe_for_good(runtime.0.clone());
            runtime
        }))
    }

    /// A runtime of its own, usually on a [simulator](crate::sim::Sim). It ignores the environment.
    pub fn new(platform: impl Platform + 'static) -> Result<Self> {
        let runtime = Self::with_settings(platform, Settings::default())?;
        runtime.0.platform.frees().observe(Arc::<Shared>::downgrade(&runtime.0));
        Ok(runtime)
    }

    fn with_settings(platform: impl Platform + 'static, settings: Settings) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            cache: Cache::new(Devices::new(platform.cuda()?)),
            platform: Box::new(platform),
            settings,
            quarantine: SharedQuarantine::default(),
            unmaps_are_idle: false.into(),
            pools: Arc::default(),
            communicators: DashMap::with_hasher_and_shard_amount(FxBuildHasher, 2),
            fallbacks: Mutex::default(),
        })))
    }

    /// The driver.
    #[doc(hidden)]
    pub fn cuda(&self) -> &Arc<dyn Cuda> {
        &self.0.cache.devices.cuda
    }

    /// The NCCL that the process has loaded, or else the installed one.
    #[doc(hidden)]
    pub fn nccl(&self) -> Result<Arc<dyn NcclApi>> {
        self.0.platform.nccl(true)
    }

    /// Whether its driver is the simulator, embedded or as a stand-in library.
    pub fn is_simulated(&self) -> bool {
        self.cuda().is_simulated()
    }

    /// How many devices this process sees.
    pub fn device_count(&self) -> Result<usize> {
        not_forked()?;
        Ok(self.cuda().device_count()? as usize)
    }

    /// A device with its primary context, the one that the CUDA runtime uses.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        // After a kernel's fault and a reset this fails for good, so no new pool would ever tidy up.
        let gpu = self.0.cache.devices.primary(ordinal).inspect_err(|_| self.0.pools.tidy(false))?;
        Ok(Device { runtime: self.clone(), gpu })
    }

    /// A device with a context of your own. `keeper` is dropped when dunnage has finished with the context.
    ///
    /// # Safety
    /// `context` is of this runtime's driver, and is not destroyed while `keeper` lives.
    pub unsafe fn device_in(&self, context: RawContext, keeper: impl Any + Send + Sync) -> Result<Device> {
        // SAFETY: the contracts are the same.
        let context = unsafe { Context::borrowed(self.cuda(), context, keeper) }?;
        Ok(Device { runtime: self.clone(), gpu: self.0.cache.devices.in_context(context) })
    }

    /// What any address points to. For pool memory this takes no lock and calls no driver.
    #[inline]
    pub fn classify(&self, address: usize) -> Result<PointerInfo> {
        self.0.cache.classify(address)
    }

    /// Cuts a range at the seams between regions, so that each piece can be acquired.
    pub fn pieces(&self, address: usize, bytes: usize) -> Result<Vec<Range<usize>>> {
        self.0.cache.pieces(&byte_range(address, bytes)?)
    }

    /// Drops the registrations of foreign memory that is gone, and counts its regions.
    ///
    /// This also happens by itself: as new regions appear, and before anything fails for lack of memory.
    pub fn sweep(&self) -> Result<usize> {
        not_forked()?;
        self.0.pools.tidy(true);
        self.0.cache.sweep()
    }

    pub(crate) fn note_fallback(&self, name: &str, reason: Option<impl ToString>) {
        if let Some(reason) = reason {
            self.0.fallbacks.lock().insert(name.into(), reason.to_string());
        }
    }

    /// Drops the registrations of the foreign regions that a range touches, and counts those regions.
    ///
    /// It does not wait for the GPU: work that uses the registrations must have finished.
    pub fn invalidate(&self, address: usize, bytes: usize) -> Result<usize> {
        not_forked()?;
        Ok(self.0.cache.invalidate(&byte_range(address, bytes)?))
    }

    /// A dma-buf descriptor of the whole region at `address`, as `ibv_reg_dmabuf_mr` takes.
    ///
    /// The descriptor keeps the physical memory alive until it is closed.
    pub fn dma_buf(&self, address: usize) -> Result<DmaBuf> {
        let region = self.classify(address)?;
        if region.kind == MemoryKind::Host {
            return Err(Error::HostPointer { address });
        }
        let page = rustix::param::page_size();
        let base = region.base - region.base % page;
        let bytes = region.range().end.next_multiple_of(page) - base;
        let device = self.device(region.device.unwrap_or(0) as usize)?;
        let _current = device.context().enter()?;
        let fd = self.cuda().dma_buf(base, bytes).map_err(|error| match error.code {
            CudaError::NOT_SUPPORTED | CudaError::INVALID_VALUE => Error::Unsupported {
                what: "a dma-buf descriptor was asked for",
                cause: format!("for {}, {error}", region.kind),
                remedy: "It needs device memory, NVIDIA's open kernel modules and Linux 5.12 or later.",
            },
            _ => error.into(),
        })?;
        Ok(DmaBuf { fd, base, bytes })
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("simulated", &self.is_simulated()).finish_non_exhaustive()
    }
}

/// A region exported as a dma-buf.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The descriptor, closed on exec.
    pub fd: OwnedFd,
    /// The GPU address of its offset zero: the region's base, rounded down to a page.
    pub base: usize,
    /// Its size.
    pub bytes: usize,
}

/// One GPU, in one context of one runtime.
#[derive(Clone)]
pub struct Device {
    pub(crate) runtime: Runtime,
    pub(crate) gpu: Arc<Gpu>,
}

impl Device {
    /// A device of the default runtime, with its primary context.
    pub fn new(ordinal: usize) -> Result<Self> {
        Runtime::system()?.device(ordinal)
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// Its product name.
    pub fn name(&self) -> Result<String> {
        not_forked()?;
        Ok(self.runtime.cuda().device_name(self.gpu.ordinal())?)
    }

    /// Its runtime.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Its context.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.gpu.context
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.ordinal())
    }
}
