//! Virtual memory management, and sharing between processes.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, IntoRawFd};

use dunnage::sys::CudaError;
use dunnage::sys::cuda::abi::{self, AccessDesc};
use dunnage::sys::cuda::{AllocationProp, FabricHandle, RawPhysical};

use crate::export::{Code, given, put, require, valid};

exports! { |cuda, null|
    fn cuMemGetAllocationGranularity(out: *mut usize, prop: *const AllocationProp, option: u32) {
        given(prop).and_then(|prop| put(out, || cuda.granularity(prop)))
    }
    fn cuMemCreate(out: *mut RawPhysical, bytes: usize, prop: *const AllocationProp, flags: u64) {
        given(prop).and_then(|prop| put(out, || cuda.create(bytes, prop)))
    }
    fn cuMemRelease(physical: RawPhysical) { cuda.release(physical) }
    fn cuMemAddressReserve(out: *mut usize, bytes: usize, alignment: usize, hint: usize, flags: u64) {
        put(out, || cuda.address_reserve(bytes, alignment, hint))
    }
    fn cuMemAddressFree(address: usize, bytes: usize) { cuda.address_free(address, bytes) }
    fn cuMemMap(address: usize, bytes: usize, offset: usize, physical: RawPhysical, flags: u64) {
        cuda.map(address, bytes, offset, physical)
    }
    fn cuMemUnmap(address: usize, bytes: usize) { cuda.unmap(address, bytes) }
    fn cuMemSetAccess(address: usize, bytes: usize, access: *const AccessDesc, count: usize) {
        let access = given(access).map(|_| std::slice::from_raw_parts(access, count))?;
        require(access.iter().all(|access| access.flags == abi::ACCESS_READ_WRITE), CudaError::NOT_SUPPORTED)?;
        cuda.set_access(address, bytes, &access.iter().map(|access| access.location).collect::<Vec<_>>())
    }
    fn cuMemRetainAllocationHandle(out: *mut RawPhysical, address: usize) { put(out, || cuda.retain(address)) }
    fn cuMemGetAllocationPropertiesFromHandle(out: *mut AllocationProp, physical: RawPhysical) {
        put(out, || cuda.properties(physical))
    }
    fn cuMemExportToShareableHandle(out: *mut c_void, physical: RawPhysical, sort: u32, flags: u64) {
        match sort {
            abi::HANDLE_POSIX_FD => put(out.cast(), || cuda.export_fd(physical).map(IntoRawFd::into_raw_fd)),
            abi::HANDLE_FABRIC => put(out.cast(), || cuda.export_fabric(physical)),
            _ => Err(Code(CudaError::INVALID_VALUE)),
        }
    }
    fn cuMemImportFromShareableHandle(out: *mut RawPhysical, handle: *const FabricHandle, sort: u32) {
        match (sort, handle as usize as i32) {
            (abi::HANDLE_POSIX_FD, fd @ 0..) => put(out, || cuda.import_fd(BorrowedFd::borrow_raw(fd))),
            (abi::HANDLE_FABRIC, _) => given(handle).and_then(|handle| put(out, || cuda.import_fabric(handle))),
            _ => Err(Code(CudaError::INVALID_VALUE)),
        }
    }
    fn cuMemGetHandleForAddressRange(out: *mut i32, address: usize, bytes: usize, sort: u32, flags: u64) {
        valid(sort == abi::RANGE_HANDLE_DMA_BUF)?;
        put(out, || cuda.dma_buf(address, bytes).map(IntoRawFd::into_raw_fd))
    }
}
