//! What an address points to.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Devices;
use crate::Result;
use crate::sys::CudaError;
use crate::sys::cuda::{Location, abi};
use crate::sys::vmm::Physical;

/// How memory was allocated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemoryKind {
    /// Host memory that CUDA does not know, or an address where nothing is allocated.
    Host,
    /// `cudaMallocHost` or `cudaHostRegister`.
    PinnedHost,
    /// `cuMemCreate` on a host NUMA node.
    HostVmm,
    /// `cudaMallocManaged`.
    Managed,
    /// `cudaMalloc`.
    Device,
    /// `cuMemCreate` on a device, which `ncclMemAlloc` uses too.
    Vmm,
    /// `cudaMallocAsync`.
    AsyncPool,
}

impl MemoryKind {
    /// Whether it lives in a GPU's own memory.
    pub fn is_device(self) -> bool {
        matches!(self, Self::Device | Self::Vmm | Self::AsyncPool)
    }

    pub(crate) fn of_vmm(location: Location) -> Self {
        if location.is_host() { Self::HostVmm } else { Self::Vmm }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "plain host memory",
            Self::PinnedHost => "pinned host memory",
            Self::HostVmm => "host NUMA memory",
            Self::Managed => "managed memory",
            Self::Device => "cudaMalloc memory",
            Self::Vmm => "VMM memory",
            Self::AsyncPool => "async-pool memory",
        })
    }
}

/// Who allocated a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// Anyone but this runtime.
    Foreign,
    /// A pool of this runtime.
    Owned,
    /// Another process; this runtime mapped it.
    Imported,
}

/// The ways in which a region can be shared with another process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HandleTypes {
    /// A POSIX file descriptor, within one host.
    pub fd: bool,
    /// A fabric handle, within one fabric domain.
    pub fabric: bool,
    /// `cudaIpcGetMemHandle`.
    pub legacy_ipc: bool,
}

impl HandleTypes {
    pub(crate) fn from_mask(mask: u32) -> Self {
        Self {
            fd: mask & abi::HANDLE_POSIX_FD != 0,
            fabric: mask & abi::HANDLE_FABRIC != 0,
            legacy_ipc: false,
        }
    }
}

/// The region that an address lies in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PointerInfo {
    /// Where the region starts; zero for plain host memory.
    pub base: usize,
    /// Its size; zero for plain host memory.
    pub bytes: usize,
    /// How it was allocated.
    pub kind: MemoryKind,
    /// Who allocated it.
    pub origin: Origin,
    /// The device that it is on or was allocated for; `None` for plain host memory.
    pub device: Option<u32>,
    /// How it can be shared.
    pub handles: HandleTypes,
    /// Whether GPUDirect RDMA can pin it.
    pub rdma: bool,
}

impl PointerInfo {
    pub(crate) const HOST: Self = Self {
        base: 0,
        bytes: 0,
        kind: MemoryKind::Host,
        origin: Origin::Foreign,
        device: None,
        handles: HandleTypes { fd: false, fabric: false, legacy_ipc: false },
        rdma: false,
    };

    /// The region's addresses.
    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.bytes
    }
}

impl Devices {
    /// The buffer id at `address`, or `None` if CUDA has nothing there.
    #[inline]
    pub(crate) fn buffer_id(&self, address: usize) -> Result<Option<u64>> {
        match self.cuda.buffer_id(address) {
            Ok(id) => Ok(Some(id)),
            Err(error) if is_absent(error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Asks the driver for the region at `address`, and its buffer id. `None` is plain host memory.
    pub(crate) fn inspect(&self, address: usize) -> Result<Option<(PointerInfo, u64)>> {
        let found = self.cuda.pointer_attributes(address)?;
        if found.memory_type == 0 || found.buffer_id == 0 {
            return Ok(None);
        }
        let on_host = found.memory_type == abi::MEMORY_HOST;
        // An import from a GPU that this process does not see has no number here, and is used from the current one.
        let device = if found.device < 0 { self.cuda.context_device().unwrap_or(0) } else { found.device };
        let mut info = PointerInfo {
            base: found.range_start,
            bytes: found.range_size,
            kind: match () {
                () if found.managed => MemoryKind::Managed,
                () if found.mempool != 0 => MemoryKind::AsyncPool,
                () if on_host => MemoryKind::PinnedHost,
                () => MemoryKind::Device,
            },
            origin: Origin::Foreign,
            device: Some(device as u32),
            handles: HandleTypes {
                legacy_ipc: found.legacy_ipc,
                ..HandleTypes::from_mask(found.handle_types)
            },
            rdma: found.rdma,
        };
        // Under `dunnage run --ipc`, VMM memory claims legacy IPC too.
        let may_be_vmm = !found.legacy_ipc || found.handle_types != 0;
        if matches!(info.kind, MemoryKind::Device | MemoryKind::PinnedHost) && may_be_vmm {
            self.inspect_vmm(address, &mut info)?;
        }
        Ok(info.range().contains(&address).then_some((info, found.buffer_id)))
    }

    /// The attributes neither tell VMM memory apart nor give one mapping of it: they give the reservation.
    fn inspect_vmm(&self, address: usize, info: &mut PointerInfo) -> Result<()> {
        let prop = match Physical::behind(&self.cuda, address) {
            Err(error) if is_absent(error) || error.code == CudaError::NOT_SUPPORTED => return Ok(()),
            physical => physical?.properties()?,
        };
        info.kind = MemoryKind::of_vmm(prop.location);
        let range = match self.cuda.address_range(address) {
            Err(error) if error.code == CudaError::INVALID_CONTEXT => {
                let gpu = self.primary(info.device.unwrap_or(0) as usize)?;
                let _current = gpu.context.enter()?;
                self.cuda.address_range(address)
            }
            range => range,
        };
        (info.base, info.bytes) = range?;
        if info.base == 0 {
            info.base = self.mapping_start(address, info.bytes)?;
        }
        Ok(())
    }

    /// For host NUMA memory the driver gives the size of a mapping but no base. It is where the buffer id begins.
    fn mapping_start(&self, address: usize, bytes: usize) -> Result<usize> {
        let id = self.buffer_id(address)?;
        let (mut outside, mut inside) = (address.saturating_sub(bytes), address);
        while inside - outside > 1 {
            let middle = outside.midpoint(inside);
            *if self.buffer_id(middle)? == id { &mut inside } else { &mut outside } = middle;
        }
        Ok(inside)
    }
}

fn is_absent(error: CudaError) -> bool {
    [CudaError::INVALID_VALUE, CudaError::INVALID_CONTEXT, CudaError::DEINITIALIZED].contains(&error.code)
}
