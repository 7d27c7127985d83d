//! Allocating memory, and asking what an address is.

use std::ffi::c_void;

use dunnage::sys::CudaError;
use dunnage::sys::cuda::{IpcHandle, PointerAttributes, RawStream, abi};

use crate::export::{Code, Outcome, put, put_optional, valid};

const POINTER_DEVICE_POINTER: i32 = 3;
const POINTER_HOST_POINTER: i32 = 4;
const POINTER_SYNC_MEMOPS: i32 = 6;

/// Writes one attribute, as wide as the driver writes it.
unsafe fn put_attribute(
    out: *mut c_void,
    attribute: i32,
    address: usize,
    found: &PointerAttributes,
) -> Outcome {
    let (wide, narrow) =
        (|value: usize| put(out.cast(), || Ok(value)), |value: u32| put(out.cast(), || Ok(value)));
    match attribute {
        abi::POINTER_CONTEXT => wide(found.context.0),
        abi::POINTER_MEMORY_TYPE => narrow(found.memory_type),
        POINTER_DEVICE_POINTER => wide(if found.memory_type == 0 { 0 } else { address }),
        POINTER_HOST_POINTER => {
            wide(if found.managed || found.memory_type != abi::MEMORY_DEVICE { address } else { 0 })
        }
        abi::POINTER_BUFFER_ID => wide(found.buffer_id as usize),
        abi::POINTER_IS_MANAGED => narrow(found.managed.into()),
        abi::POINTER_DEVICE_ORDINAL => narrow(found.device as u32),
        abi::POINTER_LEGACY_IPC => narrow(found.legacy_ipc.into()),
        abi::POINTER_RANGE_START => wide(found.range_start),
        abi::POINTER_RANGE_SIZE => wide(found.range_size),
        abi::POINTER_HANDLE_TYPES => narrow(found.handle_types),
        abi::POINTER_RDMA => narrow(found.rdma.into()),
        abi::POINTER_MEMPOOL => wide(found.mempool),
        _ => Err(Code(CudaError::NOT_SUPPORTED)),
    }
}

exports! { |cuda, null|
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        let info = cuda.memory_info()?;
        put_optional(free, info.0).and(put_optional(total, info.1))
    }
    fn cuMemAlloc_v2(out: *mut usize, bytes: usize) { put(out, || cuda.alloc(bytes)) }
    fn cuMemAllocPitch_v2(out: *mut usize, pitch: *mut usize, width: usize, height: usize, element_bytes: u32) {
        valid(matches!(element_bytes, 4 | 8 | 16))?;
        let row = width.checked_next_multiple_of(512).unwrap_or(usize::MAX);
        put(pitch, || Ok(row)).and_then(|()| put(out, || cuda.alloc(row.saturating_mul(height))))
    }
    fn cuMemAllocManaged(out: *mut usize, bytes: usize, flags: u32) { put(out, || cuda.alloc_managed(bytes)) }
    fn cuMemFree_v2(address: usize) { cuda.free(address) }
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: *mut usize, bytes: usize, stream: RawStream) {
        put(out, || cuda.alloc_async(bytes, null.or(stream)))
    }
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: usize, stream: RawStream) { cuda.free_async(address, null.or(stream)) }
    fn cuMemHostAlloc(out: *mut usize, bytes: usize, flags: u32) { put(out, || cuda.alloc_host(bytes)) }
    fn cuMemAllocHost_v2(out: *mut usize, bytes: usize) { put(out, || cuda.alloc_host(bytes)) }
    fn cuMemFreeHost(address: usize) { cuda.free_host(address) }
    fn cuMemHostRegister_v2(address: usize, bytes: usize, flags: u32) { cuda.host_register(address, bytes) }
    fn cuMemHostUnregister(address: usize) { cuda.host_unregister(address) }
    fn cuMemHostGetDevicePointer_v2(out: *mut usize, address: usize, flags: u32) {
        valid(cuda.pointer_attributes(address)?.memory_type == abi::MEMORY_HOST).and_then(|()| put(out, || Ok(address)))
    }

    fn cuIpcGetMemHandle(out: *mut IpcHandle, address: usize) { put(out, || cuda.ipc_handle(address)) }
    fn cuIpcOpenMemHandle_v2(out: *mut usize, handle: IpcHandle, flags: u32) { put(out, || cuda.ipc_open(&handle)) }
    fn cuIpcCloseMemHandle(address: usize) { cuda.ipc_close(address) }

    fn cuMemGetAddressRange_v2(base: *mut usize, bytes: *mut usize, address: usize) {
        let range = cuda.address_range(address)?;
        put_optional(base, range.0).and(put_optional(bytes, range.1))
    }
    fn cuPointerGetAttribute(out: *mut c_void, attribute: i32, address: usize) {
        if attribute == abi::POINTER_BUFFER_ID {
            return put(out.cast(), || cuda.buffer_id(address));
        }
        let found = cuda.pointer_attributes(address)?;
        valid(found.memory_type != 0).and_then(|()| put_attribute(out, attribute, address, &found))
    }
    fn cuPointerGetAttributes(count: u32, attributes: *const i32, out: *const *mut c_void, address: usize) {
        valid(!attributes.is_null() && !out.is_null())?;
        let found = cuda.pointer_attributes(address)?;
        (0..count as usize).try_for_each(|at| put_attribute(*out.add(at), *attributes.add(at), address, &found))
    }
    fn cuPointerSetAttribute(value: *const c_void, attribute: i32, address: usize) {
        let found = cuda.pointer_attributes(address)?;
        valid(attribute == POINTER_SYNC_MEMOPS && found.memory_type != 0)?;
        crate::export::require(found.context.0 != 0, CudaError::NOT_SUPPORTED)
    }
}
