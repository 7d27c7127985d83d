//! Each device's pools, and how much idle memory they may keep from a program that does not know of them.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::aliases;
use crate::memory::GRANULE;
use crate::sync::{Mutex, Thread};
use crate::sys::Context;
use crate::{Device, Error, HandleTypes, Pool, PoolOptions, Registrar, Result, Runtime, Settings};

/// Freed memory is kept up to this part of the device, because other processes cannot take it back.
const IDLE_PART: usize = 64;
/// None is kept while less than this part of the device is free, because NCCL and the driver's own allocations cannot
/// take it back either.
const SCARCE_PART: usize = 8;

/// What dunnage keeps in one life of a device's primary context.
pub(super) struct Home {
    /// For `cuMemAlloc`.
    pub(super) served: Pool,
    /// Whether a setting has asked for larger chunks. Otherwise, as with the driver, small buffers share 2 MiB and each larger
    /// one has a chunk of its own. A program that fitted the device then still does, however its frees leave holes.
    pub(super) shares_chunks: bool,
    /// For the copies of operands that cannot be registered.
    pub(super) stages: Pool,
    /// A lease's handle is a second address of its region.
    pub(super) aliases: Registrar,
    /// What the pools' memory has, and so what NCCL is sure to be able to share.
    pub(super) handles: HandleTypes,
    /// Whether all other devices can use the pools' memory. The driver copies only `cuMemAlloc` memory to one that cannot.
    pub(super) is_reachable: bool,
    /// The bytes that were allocated or freed since the driver was last asked what is free.
    traffic: AtomicUsize,
}

impl Home {
    fn new(device: &Device, settings: &Settings) -> Result<Self> {
        let mut options = PoolOptions::new().peer_access(true);
        if let Some(bytes) = settings.pool_chunk_bytes {
            options = options.chunk_bytes(bytes);
        }
        let total = device.runtime.cuda().device_total_memory(device.ordinal() as i32)?;
        let served = (options.clone().name("cudaMalloc"))
            .chunk_bytes(settings.pool_chunk_bytes.unwrap_or(GRANULE))
            .limit(settings.pool_limit.unwrap_or(usize::MAX))
            .max_idle(settings.pool_max_idle.unwrap_or(total / IDLE_PART));
        let stages = settings.pool_max_idle.into_iter().fold(options.name("staging"), PoolOptions::max_idle);
        let stages = Pool::with_options(device, stages)?;
        Ok(Self {
            served: Pool::with_options(device, served)?,
            shares_chunks: settings.pool_chunk_bytes.is_some(),
            aliases: aliases::registrar(device)?,
            handles: stages.info().handles,
            is_reachable: stages.info().peers.len() + 1 == device.runtime.device_count()?,
            stages,
            traffic: 0.into(),
        })
    }

    pub(super) fn context(&self) -> &Context {
        self.served.device().context()
    }

    /// Gives the idle chunks back. It waits for nothing, and leaves captures valid.
    pub(super) fn give_back(&self) {
        let device = self.served.device();
        Thread::calling(|| device.runtime.0.pools.relieve_for_outsider(Some(device.ordinal()), false));
    }

    /// Notes that `bytes` were allocated or freed, and gives the idle chunks back if memory is now scarce. Asking the
    /// driver takes longer than a small allocation, so those are added up.
    pub(super) fn note_traffic(&self, bytes: usize) {
        if self.traffic.fetch_add(bytes, Relaxed) + bytes < GRANULE {
            return;
        }
        self.traffic.store(0, Relaxed);
        if self.context().memory_info().is_ok_and(|(free, total)| free < total / SCARCE_PART) {
            self.give_back();
        }
    }
}

pub(super) struct Homes {
    runtime: Runtime,
    settings: Settings,
    all: Mutex<Vec<Arc<Home>>>,
}

impl Homes {
    pub(super) fn new(runtime: &Runtime, settings: &Settings) -> Self {
        Self { runtime: runtime.clone(), settings: settings.clone(), all: Mutex::default() }
    }

    /// That of a device, if it has one.
    pub(super) fn of(&self, ordinal: usize) -> Option<Arc<Home>> {
        let is_it = |home: &&Arc<Home>| home.context().ordinal() == ordinal && !home.context().is_lost();
        self.all.lock().iter().find(is_it).cloned()
    }

    /// That of the current context, which must be a primary one.
    pub(super) fn current(&self) -> Result<Arc<Home>> {
        let cuda = self.runtime.cuda();
        let (current, ordinal) = (cuda.context_current()?, cuda.context_device()? as usize);
        let home = match self.of(ordinal) {
            None if cuda.primary_active(ordinal as i32)? => Some(self.open(ordinal)?),
            home => home,
        };
        home.filter(|home| home.context().raw() == current)
            .ok_or_else(|| Error::invalid("the current context is not the device's primary one"))
    }

    /// That of a device whose primary context the program holds.
    pub(super) fn open(&self, ordinal: usize) -> Result<Arc<Home>> {
        if let Some(home) = self.of(ordinal) {
            return Ok(home);
        }
        let context = Context::primary(self.runtime.cuda(), ordinal)?.without_hold();
        let device =
            Device { runtime: self.runtime.clone(), gpu: self.runtime.0.cache.devices.in_context(context) };
        let home = Arc::new(Home::new(&device, &self.settings)?);
        // Of those that threads make at once, all use the first.
        self.all.lock().push(home.clone());
        Ok(self.of(ordinal).unwrap_or(home))
    }

    /// Lets go of those whose contexts have ended, and tells whether there were any.
    pub(super) fn forget_lost(&self) -> bool {
        let lost: Vec<_> = self.all.lock().extract_if(.., |home| home.context().is_lost()).collect();
        !lost.is_empty()
    }
}
