//! Choosing a backing once, and creating regions from it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{GRANULE, Mapper, Memory, Quarantine};
use crate::device::{Gpu, HandleTypes, MemoryKind, Origin, PointerInfo};
use crate::sync::Thread;
use crate::sys::CudaError;
use crate::sys::cuda::{AllocationProp, Location, abi};
use crate::sys::vmm::{Allocation, Physical};
use crate::{Error, Result};

/// Where a pool's memory comes from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backing {
    /// Device memory from `cuMemCreate`: what NCCL needs for zero copy.
    #[default]
    Vmm,
    /// Device memory from `cuMemAlloc`, for MPI stacks that only have legacy IPC.
    MemAlloc,
    /// Host memory from `cuMemCreate`, which the CPU can use directly, on the given NUMA node or on the one
    /// nearest to the device.
    HostNuma(Option<u32>),
}

/// Which handle types VMM memory gets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HandlePolicy {
    /// Fabric and fd where fabric works, and otherwise fd alone, with the reason kept.
    #[default]
    Auto,
    /// Fabric and fd, or an error.
    Fabric,
    /// An fd alone, or an error. Fabric is not tried.
    Fd,
}

/// A backing, settled for one device.
pub(crate) struct Source {
    pub(crate) gpu: Arc<Gpu>,
    mapper: Arc<Mapper>,
    /// `None` for `cuMemAlloc`.
    prop: Option<AllocationProp>,
    /// The other devices that can use the memory.
    pub(crate) peers: Vec<i32>,
    /// Region sizes are multiples of this.
    pub(crate) granularity: usize,
    /// Why the memory has no fabric handles although they were wanted.
    pub(crate) fabric_fallback: Option<String>,
    /// What every region from here is, but for its range.
    pub(crate) template: PointerInfo,
}

fn unsupported(what: &'static str, cause: impl Into<String>, remedy: &'static str) -> Error {
    Error::Unsupported { what, cause: cause.into(), remedy }
}

impl Source {
    pub(crate) fn new(
        gpu: Arc<Gpu>,
        quarantine: Arc<Quarantine>,
        backing: Backing,
        policy: HandlePolicy,
        peer_access: bool,
    ) -> Result<Self> {
        gpu.context.check()?;
        let peers = if peer_access { gpu.peers()? } else { Vec::new() };
        let access = [gpu.ordinal()].iter().chain(&peers).map(|&device| Location::device(device)).collect();
        let mut source = Self {
            mapper: Arc::new(Mapper {
                cuda: gpu.context.cuda().clone(),
                quarantine,
                access,
                alignment: GRANULE,
            }),
            template: PointerInfo {
                origin: Origin::Owned,
                device: Some(gpu.ordinal() as u32),
                ..PointerInfo::HOST
            },
            gpu,
            prop: None,
            peers,
            granularity: GRANULE,
            fabric_fallback: None,
        };
        match backing {
            Backing::MemAlloc if policy != HandlePolicy::Auto || peer_access => {
                return Err(Error::invalid(
                    "cuMemAlloc memory has neither fabric nor fd handles, nor peer access of its own. Use the VMM \
                     backing, or leave those options alone and call cudaDeviceEnablePeerAccess.",
                ));
            }
            Backing::MemAlloc => {
                source.template.kind = MemoryKind::Device;
                source.template.handles.legacy_ipc = true;
                source.template.rdma = source.gpu.claims(abi::ATTRIBUTE_RDMA)?;
            }
            Backing::Vmm => {
                source.template.kind = MemoryKind::Vmm;
                source.template.rdma = source.gpu.claims(abi::ATTRIBUTE_RDMA_WITH_VMM)?;
                source.settle_vmm(Location::device(source.gpu.ordinal()), policy)?;
            }
            Backing::HostNuma(node) => {
                let node = match node {
                    Some(node) => i32::try_from(node).unwrap_or(i32::MAX),
                    None => source.gpu.attribute(abi::ATTRIBUTE_HOST_NUMA_ID)?.max(0),
                };
                source.template.kind = MemoryKind::HostVmm;
                source.mapper_mut().access.push(Location::host_numa(node));
                source.settle_vmm(Location::host_numa(node), policy)?;
            }
        }
        Ok(source)
    }

    fn mapper_mut(&mut self) -> &mut Mapper {
        Arc::get_mut(&mut self.mapper).expect("a source is settled before it maps anything")
    }

    fn settle_vmm(&mut self, location: Location, policy: HandlePolicy) -> Result<()> {
        let gpu = &self.gpu;
        if !gpu.claims(abi::ATTRIBUTE_VMM)? || !gpu.claims(abi::ATTRIBUTE_POSIX_FD)? {
            return Err(unsupported(
                "VMM memory was asked for",
                format!("device {} has no virtual memory management with POSIX fd handles", gpu.ordinal()),
                "Choose the cuMemAlloc backing, with which NCCL copies instead of using zero copy.",
            ));
        }
        let mut prop = AllocationProp::new(location, abi::HANDLE_POSIX_FD, self.template.rdma);
        let granularity = gpu.context.cuda().granularity(&prop).map_err(|error| match error.code {
            CudaError::INVALID_VALUE | CudaError::NOT_SUPPORTED
                if location.kind == abi::LOCATION_HOST_NUMA =>
            {
                unsupported(
                    "host NUMA memory was asked for",
                    format!("for node {}, {error}", location.id),
                    "Check the node with `numactl -H`; this backing needs CUDA 12.2 or later.",
                )
            }
            _ => error.into(),
        })?;
        self.granularity = granularity.max(GRANULE);
        if policy != HandlePolicy::Fd {
            match gpu.fabric_refusal(location)? {
                None => prop.handle_types |= abi::HANDLE_FABRIC,
                Some(cause) if policy == HandlePolicy::Fabric => {
                    return Err(unsupported(
                        "fabric handles were required",
                        cause,
                        "Ask for an IMEX channel, or allow the fd fallback.",
                    ));
                }
                Some(cause) => {
                    tracing::info!(device = gpu.ordinal(), %cause, "using fd handles without fabric");
                    self.fabric_fallback = Some(cause);
                }
            }
        }
        self.template.handles = HandleTypes::from_mask(prop.handle_types);
        self.prop = Some(prop);
        self.mapper_mut().alignment = self.granularity;
        Ok(())
    }

    /// Leaves a source that has fabric handles with those alone.
    pub(crate) fn without_fd(mut self) -> Self {
        self.prop.iter_mut().for_each(|prop| prop.handle_types &= !abi::HANDLE_POSIX_FD);
        self.template.handles.fd = false;
        self
    }

    /// Whether giving a region back waits for the whole context, as `cuMemFree` does.
    pub(crate) fn release_blocks(&self) -> bool {
        self.prop.is_none()
    }

    /// Makes a region of `bytes`, a multiple of the granularity.
    pub(crate) fn create(&self, bytes: usize) -> Result<(PointerInfo, Memory)> {
        let context = &self.gpu.context;
        let _current = context.enter()?;
        // Hooks leave a shortage alone in a call that other threads may be waiting for.
        let allocate = |bytes| Thread::calling(|| Allocation::new(context, bytes));
        let (base, memory) = match &self.prop {
            Some(prop) => {
                self.map(Thread::calling(|| Physical::create(context.cuda(), bytes, prop))?, bytes)?
            }
            None => {
                // Large allocations are aligned in practice, but only 256 bytes are promised.
                let mut allocation = allocate(bytes)?;
                if !allocation.base().is_multiple_of(GRANULE) {
                    drop(allocation);
                    allocation = allocate(bytes + GRANULE)?;
                }
                (allocation.base().next_multiple_of(GRANULE), Memory::MemAlloc { _allocation: allocation })
            }
        };
        Ok((PointerInfo { base, bytes, ..self.template }, memory))
    }

    /// Maps all `bytes` of `physical` at a new address, for the devices of this source.
    pub(crate) fn map(&self, physical: Physical, bytes: usize) -> Result<(usize, Memory)> {
        let (base, mapping) = self.mapper.map(&physical, bytes)?;
        Ok((base, Memory::Vmm { mapping, physical, mapper: self.mapper.clone() }))
    }
}
