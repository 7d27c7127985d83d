//! What an address is.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::IntoRawFd;

use dunnage::{BufferInfo, HandleTypes, MemoryKind, Origin, PointerInfo, RegistrationInfo};

use crate::args::{self, Out, OutStructs, fixed_text, versioned};
use crate::call::{call, dunnage_status, runtime};

/// Host memory that CUDA does not know, or an address where nothing is allocated.
pub const DUNNAGE_MEMORY_HOST: i32 = 1;
/// cudaMallocHost or cudaHostRegister.
pub const DUNNAGE_MEMORY_PINNED_HOST: i32 = 2;
/// cuMemCreate on a host NUMA node.
pub const DUNNAGE_MEMORY_HOST_VMM: i32 = 3;
/// cudaMallocManaged.
pub const DUNNAGE_MEMORY_MANAGED: i32 = 4;
/// cudaMalloc.
pub const DUNNAGE_MEMORY_DEVICE: i32 = 5;
/// cuMemCreate on a device, which ncclMemAlloc uses too.
pub const DUNNAGE_MEMORY_VMM: i32 = 6;
/// cudaMallocAsync.
pub const DUNNAGE_MEMORY_ASYNC_POOL: i32 = 7;

/// Allocated by anyone but this library.
pub const DUNNAGE_ORIGIN_FOREIGN: i32 = 1;
/// A chunk of a pool.
pub const DUNNAGE_ORIGIN_OWNED: i32 = 2;
/// Another process's memory, which this library mapped.
pub const DUNNAGE_ORIGIN_IMPORTED: i32 = 3;

/// A bit: it can be shared by a POSIX file descriptor, within one host.
pub const DUNNAGE_HANDLE_TYPE_FD: u32 = 1;
/// A bit: it can be shared by a fabric handle, within one fabric domain.
pub const DUNNAGE_HANDLE_TYPE_FABRIC: u32 = 2;
/// A bit: it can be shared by cudaIpcGetMemHandle.
pub const DUNNAGE_HANDLE_TYPE_LEGACY_IPC: u32 = 4;

/// The region that an address lies in.
#[repr(C)]
pub struct dunnage_pointer_info {
    struct_size: usize,
    /// Where the region starts; NULL for plain host memory.
    base: *mut c_void,
    /// Its size; zero for plain host memory.
    bytes: usize,
    /// One of DUNNAGE_MEMORY_*.
    kind: i32,
    /// One of DUNNAGE_ORIGIN_*.
    origin: i32,
    /// The device that it is on or was allocated for; -1 for plain host memory.
    device: i32,
    /// A mask of DUNNAGE_HANDLE_TYPE_*.
    handle_types: u32,
    /// Nonzero if GPUDirect RDMA can pin it.
    rdma: i64,
}

/// A live buffer.
#[repr(C)]
pub struct dunnage_buffer_info {
    struct_size: usize,
    /// Where it starts.
    ptr: *mut c_void,
    /// The size that was asked for.
    bytes: usize,
    /// Its pool's id.
    pool_id: u64,
    /// Its chunk. A pool numbers its chunks from zero, in the order it makes them.
    chunk: u64,
    /// Where it starts in that chunk.
    offset: usize,
    /// Its label, cut to fit.
    label: [c_char; 128],
}

/// One region's registration with one registrar.
#[repr(C)]
pub struct dunnage_registration_info {
    struct_size: usize,
    /// The registrar's id.
    registrar_id: u64,
    /// Where the registration starts.
    base: *mut c_void,
    /// Its size.
    bytes: usize,
    /// The registrar's handle. NCCL's is NULL if registration is switched off in its settings.
    handle: *mut c_void,
    /// Nonzero if a lease holds it.
    leased: i32,
    /// Nonzero if the registrar is attached to the region's pool.
    attached: i32,
    /// The registrar's name, cut to fit.
    name: [c_char; 128],
}
versioned!(dunnage_pointer_info, dunnage_buffer_info, dunnage_registration_info);

/// A range of addresses. Its size never changes.
#[repr(C)]
pub struct dunnage_range {
    pub(crate) base: *mut c_void,
    pub(crate) bytes: usize,
}

pub(crate) fn handle_types(types: HandleTypes) -> u32 {
    u32::from(types.fd) * DUNNAGE_HANDLE_TYPE_FD
        + u32::from(types.fabric) * DUNNAGE_HANDLE_TYPE_FABRIC
        + u32::from(types.legacy_ipc) * DUNNAGE_HANDLE_TYPE_LEGACY_IPC
}

#[inline]
fn memory_kind(kind: MemoryKind) -> i32 {
    match kind {
        MemoryKind::Host => DUNNAGE_MEMORY_HOST,
        MemoryKind::PinnedHost => DUNNAGE_MEMORY_PINNED_HOST,
        MemoryKind::HostVmm => DUNNAGE_MEMORY_HOST_VMM,
        MemoryKind::Managed => DUNNAGE_MEMORY_MANAGED,
        MemoryKind::Device => DUNNAGE_MEMORY_DEVICE,
        MemoryKind::Vmm => DUNNAGE_MEMORY_VMM,
        MemoryKind::AsyncPool => DUNNAGE_MEMORY_ASYNC_POOL,
        other => unreachable!("{other} has no C constant"),
    }
}

impl From<&PointerInfo> for dunnage_pointer_info {
    #[inline]
    fn from(info: &PointerInfo) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            base: info.base as _,
            bytes: info.bytes,
            kind: memory_kind(info.kind),
            origin: match info.origin {
                Origin::Owned => DUNNAGE_ORIGIN_OWNED,
                Origin::Imported => DUNNAGE_ORIGIN_IMPORTED,
                _ => DUNNAGE_ORIGIN_FOREIGN,
            },
            device: info.device.map_or(-1, |device| device as i32),
            handle_types: handle_types(info.handles),
            rdma: info.rdma.into(),
        }
    }
}

impl dunnage_buffer_info {
    pub(crate) fn new(pool_id: u64, buffer: &BufferInfo) -> Self {
        let BufferInfo { address, bytes, chunk, offset, .. } = *buffer;
        let label = fixed_text(buffer.label.as_deref().unwrap_or_default());
        Self { struct_size: 0, ptr: address as _, bytes, pool_id, chunk, offset, label }
    }
}

impl From<&RegistrationInfo> for dunnage_registration_info {
    fn from(info: &RegistrationInfo) -> Self {
        Self {
            struct_size: 0,
            registrar_id: info.registrar,
            base: info.base as _,
            bytes: info.bytes,
            handle: info.handle as _,
            leased: info.leased.into(),
            attached: info.attached.into(),
            name: fixed_text(&info.name),
        }
    }
}

/// What any address points to. For pool memory this takes no lock and calls no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_classify(
    ptr: *const c_void,
    out: *mut dunnage_pointer_info,
) -> dunnage_status {
    call(|| OutStructs::one(out, "out")?.put((&runtime()?.classify(ptr as usize)?).into()))
}

/// The live buffer that an address lies in, or DUNNAGE_ERROR_UNKNOWN_POINTER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_query_buffer(
    ptr: *const c_void,
    out: *mut dunnage_buffer_info,
) -> dunnage_status {
    call(|| {
        let (out, query) = (OutStructs::one(out, "out")?, runtime()?.query(ptr as usize)?);
        let (pool, buffer) =
            query.pool.zip(query.buffer).ok_or(dunnage::Error::unknown_pointer(ptr as usize))?;
        out.put(dunnage_buffer_info::new(pool.id, &buffer))
    })
}

/// Lists the registrations of the region that an address lies in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_query_registrations(
    ptr: *const c_void,
    registrations: *mut dunnage_registration_info,
    capacity: usize,
    total: *mut usize,
) -> dunnage_status {
    call(|| {
        let (list, total) =
            (OutStructs::array(registrations, capacity, "registrations")?, Out::new(total, "total")?);
        let found = runtime()?.query(ptr as usize)?.registrations;
        list.put_all(found.iter().map(Into::into));
        total.put(found.len())
    })
}

/// Lists the pieces of a range, cut at the seams between regions, so that each can be acquired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pieces(
    ptr: *const c_void,
    bytes: usize,
    pieces: *mut dunnage_range,
    capacity: usize,
    total: *mut usize,
) -> dunnage_status {
    call(|| {
        let (list, total) = (args::slice_mut(pieces, capacity, "pieces")?, Out::new(total, "total")?);
        let found = runtime()?.pieces(ptr as usize, bytes)?;
        for (piece, range) in list.iter_mut().zip(&found) {
            *piece = dunnage_range { base: range.start as _, bytes: range.len() };
        }
        total.put(found.len())
    })
}

/// A dma-buf descriptor of the whole region at `ptr`, as ibv_reg_dmabuf_mr takes, and the addresses that it covers.
/// It keeps the physical memory alive until you close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_dma_buf(
    ptr: *const c_void,
    fd: *mut c_int,
    range: *mut dunnage_range,
) -> dunnage_status {
    call(|| {
        let (fd, range) = (Out::new(fd, "fd")?, Out::new(range, "range")?);
        let exported = runtime()?.dma_buf(ptr as usize)?;
        range
            .put(dunnage_range { base: exported.base as _, bytes: exported.bytes })
            .and(fd.put(exported.fd.into_raw_fd()))
    })
}
