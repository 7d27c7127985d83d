//! The GDRCopy registrar: pins GPU memory and maps it for the CPU.
//!
//! Through dma-buf, a small `cudaMalloc` allocation cannot be pinned while the start of its host page belongs to a
//! neighbour that was freed. The error says so, and a copier then takes another route. Pool memory is never in that
//! position.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Registrar, registration_failed};
use crate::cache::{Budget, Discipline, Handles, Lease, RegistrarOps};
use crate::device::{Devices, MemoryKind, PointerInfo};
use crate::sync::Mutex;
use crate::sys::gdrcopy::{ATTRIBUTE_DMA_BUF, GdrResult, PAGE, RawGdr, RawPin, full_fence};
use crate::sys::{GdrApi, forked, not_forked};
use crate::{Error, Result, Runtime};

/// libgdrapi has process-wide state and no lock. Nothing but its own calls run under this one; copies need none.
static LIBRARY: Mutex<()> = Mutex::new(());

/// Options for [`Gdrcopy`].
#[derive(Debug, Clone)]
#[must_use]
pub struct GdrcopyOptions {
    budget: Budget,
    window: usize,
}

impl Default for GdrcopyOptions {
    fn default() -> Self {
        // BAR1 can be as small as 256 MiB, of which the driver keeps 32. Through dma-buf, each pin is a descriptor.
        Self { budget: Budget { bytes: Some(224 << 20), entries: Some(256) }, window: 8 << 20 }
    }
}

impl GdrcopyOptions {
    /// The defaults, with a budget of 224 MiB of BAR1 space and 256 pins.
    pub fn new() -> Self {
        Self::default()
    }

    budget_setters!();

    /// Regions are pinned in pieces of this size, a multiple of 64 KiB; 8 MiB by default.
    pub fn window(mut self, bytes: usize) -> Self {
        self.window = bytes;
        self
    }
}

struct Connection {
    api: Arc<dyn GdrApi>,
    gdr: RawGdr,
    window: usize,
    /// Whether it pins through dma-buf, and not through `gdrdrv`.
    is_dma_buf: bool,
    /// Pinning through dma-buf needs a current context.
    devices: Devices,
}

/// The pages that hold `range`. Small allocations share theirs with neighbours.
fn pages(range: &Range<usize>, page: usize) -> Range<usize> {
    range.start - range.start % page..range.end.next_multiple_of(page)
}

impl Connection {
    /// What is pinned for `range`. A pin through dma-buf fails if nothing is allocated at its first byte, so it takes
    /// in as little of the neighbours as it can: the host's pages.
    fn pinned(&self, range: &Range<usize>) -> Range<usize> {
        pages(range, if self.is_dma_buf { rustix::param::page_size() } else { PAGE })
    }

    fn advice(&self, range: &Range<usize>) -> &'static str {
        match self.is_dma_buf && matches!(self.devices.buffer_id(self.pinned(range).start), Ok(None)) {
            true => {
                "It shares its first page with memory that was freed, which dma-buf cannot pin. Allocate it from a pool."
            }
            false => "If BAR1 is full (`nvidia-smi -q -d MEMORY`), release some leases or lower the budget.",
        }
    }

    fn pin_and_map(&self, range: &Range<usize>) -> GdrResult<Handles> {
        let (api, gdr, pages) = (&self.api, self.gdr, self.pinned(range));
        let _alone = LIBRARY.lock();
        // SAFETY: the connection is open, we hold the library's lock, and each handle is used only while it is live.
        unsafe {
            let pin = api.pin(gdr, pages.start, pages.len())?;
            let mapped = api.map(gdr, pin, pages.len()).and_then(|mapping| match api.info(gdr, pin) {
                Ok(info) => Ok(mapping + (range.start - info.va as usize)),
                Err(error) => api.unmap(gdr, pin, mapping, pages.len()).and(Err(error)),
            });
            match mapped {
                Ok(mapping) => Ok(Handles { handle: pin.0, mapping }),
                Err(error) => api.unpin(gdr, pin).and(Err(error)),
            }
        }
    }
}

impl RegistrarOps for Connection {
    fn refusal(&self, region: &PointerInfo) -> Option<String> {
        match region.kind {
            MemoryKind::Device => None,
            MemoryKind::Vmm | MemoryKind::AsyncPool if region.rdma => None,
            MemoryKind::Vmm | MemoryKind::AsyncPool => Some(format!(
                "this {} was created without the GPUDirect RDMA flag. Allocate from a dunnage pool on a device that has RDMA.",
                region.kind
            )),
            kind => Some(format!(
                "it is {kind}, and only device memory can be pinned. The CPU can use it directly."
            )),
        }
    }

    fn extent(&self, region: &PointerInfo, wanted: &Range<usize>) -> Result<Range<usize>> {
        let start = (wanted.start - region.base) / self.window * self.window;
        let end = (wanted.end - region.base).next_multiple_of(self.window).min(region.bytes);
        Ok(region.base + start..region.base + end)
    }

    fn cost(&self, range: &Range<usize>) -> usize {
        pages(range, PAGE).len()
    }

    fn register(&self, region: &PointerInfo, range: &Range<usize>) -> Result<Handles> {
        let gpu = self.devices.primary(region.device.unwrap_or(0) as usize)?;
        let _current = gpu.context.enter()?;
        self.pin_and_map(range)
            .map_err(|error| registration_failed("GDRCopy", range, format!("{error} {}", self.advice(range))))
    }

    fn deregister(&self, range: &Range<usize>, Handles { handle, mapping }: Handles) {
        let (pin, pages) = (RawPin(handle), self.pinned(range));
        let mapping = mapping - (range.start - pages.start);
        let result = {
            let _alone = LIBRARY.lock();
            // SAFETY: the pin and its mapping are ours, no lease is left to copy through them, and we hold the lock.
            unsafe { self.api.unmap(self.gdr, pin, mapping, pages.len()).and(self.api.unpin(self.gdr, pin)) }
        };
        if let Err(error) = result {
            tracing::warn!(%error, "could not unpin");
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !forked() {
            let _alone = LIBRARY.lock();
            // SAFETY: every registration keeps the connection alive, so no pin is left.
            let _ = unsafe { self.api.close(self.gdr) };
        }
    }
}

/// The [`Registrar`] for GDRCopy, which lets the CPU read and write GPU memory directly.
#[derive(Clone)]
pub struct Gdrcopy {
    registrar: Registrar,
    api: Arc<dyn GdrApi>,
}

impl Gdrcopy {
    /// Opens GDRCopy in the default runtime. Where it is missing, the error says why.
    pub fn new() -> Result<Self> {
        Self::with_options(Runtime::system()?, GdrcopyOptions::new())
    }

    /// Opens GDRCopy in any runtime.
    pub fn with_options(runtime: &Runtime, options: GdrcopyOptions) -> Result<Self> {
        not_forked()?;
        let window = options.window;
        if window == 0 || !window.is_multiple_of(PAGE) || window > 1 << 48 {
            return Err(Error::invalid(format!(
                "a GDRCopy window of {window} bytes is not usable. Use a multiple of 64 KiB."
            )));
        }
        let api = runtime.0.platform.gdrcopy()?;
        let (major, minor) = api.version();
        if (major, minor) < (2, 4) {
            return Err(Error::LibraryTooOld {
                library: "GDRCopy",
                found: format!("{major}.{minor}"),
                needed: "2.4",
            });
        }
        let opened = {
            let _alone = LIBRARY.lock();
            // SAFETY: we hold the library's lock.
            unsafe { api.open() }
        };
        let gdr = opened.ok_or_else(|| Error::Unsupported {
            what: "GDRCopy could not be opened",
            cause: match std::fs::File::options().read(true).write(true).open("/dev/gdrdrv") {
                Ok(_) => "gdr_open failed although /dev/gdrdrv opens, so the module may not match the library".into(),
                Err(error) => format!("gdr_open failed, and /dev/gdrdrv gives: {error}"),
            },
            remedy: "Load the gdrdrv module and give this process its device, or use GDRCopy 2.6 with a CUDA 13.3 driver.",
        })?;
        let devices = Devices::new(runtime.cuda().clone());
        let mut ops = Connection { api: api.clone(), gdr, window, is_dma_buf: false, devices };
        // SAFETY: the connection is open.
        ops.is_dma_buf = (major, minor) >= (2, 6) && unsafe { api.attribute(gdr, ATTRIBUTE_DMA_BUF) }? != 0;
        Ok(Self {
            registrar: Registrar::new(runtime, "GDRCopy".into(), ops, Discipline::Cached(options.budget)),
            api,
        })
    }

    /// Maps a range inside one region for the CPU. For a pool buffer, [`Buffer::map`](crate::Buffer::map) is safe.
    ///
    /// # Safety
    /// The memory is not freed while the mapping is used: without persistent mappings that raises SIGBUS.
    pub unsafe fn map(&self, address: usize, bytes: usize) -> Result<CpuMapping<'_>> {
        // SAFETY: the lease is ours and covers the range, and the caller vouches for the memory.
        Ok(unsafe { self.mapping_of(self.registrar.acquire(address, bytes)?, address, bytes) })
    }

    /// # Safety
    /// As for [`map`](Self::map), and `lease` is this registrar's and covers the range.
    pub(crate) unsafe fn mapping_of(&self, lease: Lease, address: usize, bytes: usize) -> CpuMapping<'_> {
        let cpu = lease.mapping() + (address - lease.base());
        CpuMapping { api: &*self.api, lease, cpu, address, bytes, _memory: PhantomData }
    }
}

impl Deref for Gdrcopy {
    type Target = Registrar;

    fn deref(&self) -> &Registrar {
        &self.registrar
    }
}

impl fmt::Debug for Gdrcopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.registrar.fmt(f)
    }
}

/// GPU memory that the CPU reaches through GDRCopy. Its copies are not ordered against kernels already launched.
pub struct CpuMapping<'a> {
    api: &'a dyn GdrApi,
    lease: Lease,
    cpu: usize,
    address: usize,
    bytes: usize,
    _memory: PhantomData<&'a mut [u8]>,
}

impl CpuMapping<'_> {
    /// The size of the mapped range.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The CPU address of the mapped range. It is write-combined: prefer `read` and `write`.
    pub fn as_ptr(&self) -> *mut u8 {
        self.cpu as *mut u8
    }

    fn locate(&self, offset: usize, bytes: usize) -> Result<usize> {
        not_forked()?;
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let address = self.address.saturating_add(offset);
            return Err(Error::OutOfBounds { address, bytes, end: self.address + self.bytes });
        }
        if self.lease.is_evicted() {
            return Err(Error::UnknownPointer { address: self.address });
        }
        Ok(self.cpu + offset)
    }

    /// Copies `data` to the GPU, at `offset` in the mapped range. It has arrived once a later `read` returns.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        let to = self.locate(offset, data.len())?;
        // SAFETY: the lease keeps the mapping, and the range was checked to lie inside it.
        unsafe { self.api.copy_to(RawPin(self.lease.handle()), to, data.as_ptr(), data.len()) }?;
        full_fence();
        Ok(())
    }

    /// Fills `data` from the GPU, from `offset` in the mapped range.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, data.len())?;
        // SAFETY: the lease keeps the mapping, and the range was checked to lie inside it.
        Ok(unsafe { self.api.copy_from(RawPin(self.lease.handle()), data.as_mut_ptr(), from, data.len()) }?)
    }
}

impl fmt::Debug for CpuMapping<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuMapping({} bytes at {:#x})", self.bytes, self.address)
    }
}
