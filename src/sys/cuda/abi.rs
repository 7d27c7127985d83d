//! The driver's handles, constants and struct layouts. A test holds them against cudarc's.
//!
//! Enums are plain integers here, so that a value from a newer driver is never undefined behaviour.
#![allow(missing_docs, reason = "cuda.h documents these under nearly the same names")]

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}

handles! {
    /// `CUcontext`.
    RawContext,
    /// `CUstream`, which is also `cudaStream_t`.
    RawStream,
    /// `CUevent`.
    RawEvent,
    /// `CUgraph`.
    RawGraph,
    /// `CUgraphExec`.
    RawGraphExec,
    /// `CUmemGenericAllocationHandle`.
    RawPhysical,
}

impl RawStream {
    /// The null stream, which means the legacy default stream.
    pub const NULL: Self = Self(0);
    /// `CU_STREAM_LEGACY`.
    pub const LEGACY: Self = Self(1);
    /// `CU_STREAM_PER_THREAD`.
    pub const PER_THREAD: Self = Self(2);

    /// Whether this names a default stream, whose meaning depends on the current context.
    #[inline]
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

pub const ATTRIBUTE_VMM: i32 = 102;
pub const ATTRIBUTE_POSIX_FD: i32 = 103;
pub const ATTRIBUTE_RDMA_WITH_VMM: i32 = 110;
pub const ATTRIBUTE_MEMORY_POOLS: i32 = 115;
pub const ATTRIBUTE_RDMA: i32 = 116;
pub const ATTRIBUTE_RDMA_FLUSH_OPTIONS: i32 = 117;
pub const ATTRIBUTE_RDMA_WRITES_ORDERING: i32 = 118;
pub const ATTRIBUTE_DMA_BUF: i32 = 124;
pub const ATTRIBUTE_FABRIC: i32 = 128;
pub const ATTRIBUTE_HOST_NUMA_ID: i32 = 134;

pub const POINTER_CONTEXT: i32 = 1;
pub const POINTER_MEMORY_TYPE: i32 = 2;
pub const POINTER_BUFFER_ID: i32 = 7;
pub const POINTER_IS_MANAGED: i32 = 8;
pub const POINTER_DEVICE_ORDINAL: i32 = 9;
pub const POINTER_LEGACY_IPC: i32 = 10;
pub const POINTER_RANGE_START: i32 = 11;
pub const POINTER_RANGE_SIZE: i32 = 12;
pub const POINTER_HANDLE_TYPES: i32 = 14;
pub const POINTER_RDMA: i32 = 15;
pub const POINTER_MEMPOOL: i32 = 17;

pub const MEMORY_HOST: u32 = 1;
pub const MEMORY_DEVICE: u32 = 2;
pub const MEMORY_UNIFIED: u32 = 4;

pub const HANDLE_POSIX_FD: u32 = 1;
pub const HANDLE_FABRIC: u32 = 8;
pub const RANGE_HANDLE_DMA_BUF: u32 = 1;

pub const LOCATION_DEVICE: u32 = 1;
pub const LOCATION_HOST: u32 = 2;
pub const LOCATION_HOST_NUMA: u32 = 3;
pub const LOCATION_HOST_NUMA_CURRENT: u32 = 4;
pub const ALLOCATION_PINNED: u32 = 1;
pub const ACCESS_READ_WRITE: u32 = 3;
pub const GRANULARITY_RECOMMENDED: u32 = 1;
pub const ATTACH_GLOBAL: u32 = 1;
pub const HOST_PORTABLE_MAPPED: u32 = 3;

pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;

pub const CAPTURE_NONE: i32 = 0;
pub const CAPTURE_ACTIVE: i32 = 1;
pub const CAPTURE_INVALIDATED: i32 = 2;
pub const MODE_GLOBAL: i32 = 0;
pub const MODE_THREAD_LOCAL: i32 = 1;
pub const MODE_RELAXED: i32 = 2;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
pub const USER_OBJECT_MOVE: u32 = 1;

pub const LIMIT_STACK: i32 = 0;
pub const LIMIT_PRINTF_FIFO: i32 = 1;
pub const LIMIT_MALLOC_HEAP: i32 = 2;

pub const FLUSH_OPTION_HOST: i32 = 1;
pub const ORDERING_NONE: i32 = 0;
pub const ORDERING_OWNER: i32 = 100;
pub const ORDERING_ALL_DEVICES: i32 = 200;

/// `CUmemLocation`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    /// The kind for a part of a device, which is newer than the bindings that the other constants are held against.
    pub const LOCALITY_DOMAIN: u32 = 6;

    pub fn device(ordinal: i32) -> Self {
        Self { kind: LOCATION_DEVICE, id: ordinal }
    }

    pub fn host_numa(node: i32) -> Self {
        Self { kind: LOCATION_HOST_NUMA, id: node }
    }

    /// Every other kind is a GPU's memory: a device, a part of one, or one that this process does not see.
    pub fn is_host(self) -> bool {
        (LOCATION_HOST..=LOCATION_HOST_NUMA_CURRENT).contains(&self.kind)
    }

    /// The device or NUMA node. A locality domain has its device in the first byte, and its own number in the second.
    pub fn ordinal(self) -> i32 {
        if self.kind == Self::LOCALITY_DOMAIN { self.id & 0xff } else { self.id }
    }
}

/// `CUmemAllocationProp`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct AllocationProp {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

impl AllocationProp {
    pub fn new(location: Location, handle_types: u32, rdma: bool) -> Self {
        Self { kind: ALLOCATION_PINNED, handle_types, location, rdma: rdma.into(), ..Self::default() }
    }
}

/// `CUmemAccessDesc`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct AccessDesc {
    pub location: Location,
    pub flags: u32,
}

/// `CUmemFabricHandle`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct FabricHandle(pub [u8; 64]);

impl Default for FabricHandle {
    fn default() -> Self {
        Self([0; 64])
    }
}

/// `CUipcMemHandle`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// The source or destination half of `CUDA_MEMCPY3D`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Copy3dSide {
    pub x_bytes: usize,
    pub y: usize,
    pub z: usize,
    pub lod: usize,
    pub memory_type: u32,
    pub host: usize,
    pub device: usize,
    pub array: usize,
    pub reserved: usize,
    pub pitch: usize,
    pub height: usize,
}

impl Copy3dSide {
    /// An array at `address` with rows of `pitch` bytes and planes of `height` rows, entered at `[x_bytes, y, z]`.
    pub fn new(address: usize, pitch: usize, height: usize, [x_bytes, y, z]: [usize; 3]) -> Self {
        Self { x_bytes, y, z, memory_type: MEMORY_UNIFIED, device: address, pitch, height, ..Self::default() }
    }
}

/// `CUDA_MEMCPY3D`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Copy3d {
    pub from: Copy3dSide,
    pub to: Copy3dSide,
    pub width_bytes: usize,
    pub height: usize,
    pub depth: usize,
}
