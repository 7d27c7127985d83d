//! The driver's memory calls.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::{Kind, share};
use crate::sim::state::Driver;
use crate::sys::CudaError as E;
use crate::sys::cuda::{
    AllocationProp, CudaResult, FabricHandle, IpcHandle, Location, Memory, PointerAttributes, RawPhysical,
    RawStream, abi,
};
use crate::sys::frees::Kind as Hook;

impl Driver {
    fn allocate(&self, name: &'static str, kind: Kind, bytes: usize) -> CudaResult<usize> {
        self.call(name, |call| {
            let context = call.current()?;
            call.unsafe_in_capture()?;
            call.allocate(kind, bytes, context)
        })
    }

    fn free_unless_null(&self, name: &'static str, hook: Hook, address: usize, kinds: &[Kind]) -> CudaResult {
        self.hooked(
            name,
            hook,
            [address, 0],
            |call| if address == 0 { Ok(()) } else { call.free(address, kinds) },
        )
    }
}

impl Memory for Driver {
    fn memory_info(&self) -> CudaResult<(usize, usize)> {
        self.call("cuMemGetInfo", |call| {
            let device = call.current_device()?;
            Ok((call.memory.ledger.free(device), call.profile.device_bytes))
        })
    }

    fn alloc(&self, bytes: usize) -> CudaResult<usize> {
        self.0.frees.retrying(None, true, || self.allocate("cuMemAlloc", Kind::Device, bytes))
    }

    fn alloc_managed(&self, bytes: usize) -> CudaResult<usize> {
        self.allocate("cuMemAllocManaged", Kind::Managed, bytes)
    }

    unsafe fn free(&self, address: usize) -> CudaResult {
        self.free_unless_null("cuMemFree", Hook::Free, address, &[Kind::Device, Kind::Pool, Kind::Managed])
    }

    unsafe fn alloc_async(&self, bytes: usize, stream: RawStream) -> CudaResult<usize> {
        let allocate = || self.call("cuMemAllocAsync", |call| call.allocate_async(bytes, stream));
        self.0.frees.retrying(None, false, allocate)
    }

    unsafe fn free_async(&self, address: usize, stream: RawStream) -> CudaResult {
        self.hooked("cuMemFreeAsync", Hook::FreeAsync, [address, stream.0], |call| {
            call.free_async(address, stream)
        })
    }

    fn alloc_host(&self, bytes: usize) -> CudaResult<usize> {
        self.allocate("cuMemHostAlloc", Kind::Pinned, bytes)
    }

    unsafe fn free_host(&self, address: usize) -> CudaResult {
        self.free_unless_null("cuMemFreeHost", Hook::FreeHost, address, &[Kind::Pinned])
    }

    unsafe fn host_register(&self, address: usize, bytes: usize) -> CudaResult {
        self.call("cuMemHostRegister", |call| call.register_host(address, bytes))
    }

    unsafe fn host_unregister(&self, address: usize) -> CudaResult {
        self.hooked("cuMemHostUnregister", Hook::FreeHost, [address, 0], |call| {
            call.current()?;
            call.memory.region(address).ok_or(E::HOST_MEMORY_NOT_REGISTERED)?;
            call.free(address, &[Kind::Registered])
        })
    }

    fn granularity(&self, prop: &AllocationProp) -> CudaResult<usize> {
        self.call("cuMemGetAllocationGranularity", |call| call.granularity(prop))
    }

    fn create(&self, bytes: usize, prop: &AllocationProp) -> CudaResult<RawPhysical> {
        let create = || self.call("cuMemCreate", |call| call.create(bytes, prop));
        self.0.frees.retrying(Some(prop.location), true, create)
    }

    unsafe fn release(&self, physical: RawPhysical) -> CudaResult {
        self.call("cuMemRelease", |call| call.release(physical))
    }

    fn address_reserve(&self, bytes: usize, alignment: usize, hint: usize) -> CudaResult<usize> {
        self.call("cuMemAddressReserve", |call| call.reserve(bytes, alignment, hint))
    }

    unsafe fn address_free(&self, address: usize, bytes: usize) -> CudaResult {
        self.call("cuMemAddressFree", |call| call.unreserve(address, bytes))
    }

    unsafe fn map(&self, address: usize, bytes: usize, offset: usize, physical: RawPhysical) -> CudaResult {
        self.call("cuMemMap", |call| call.map(address, bytes, offset, physical))
    }

    unsafe fn unmap(&self, address: usize, bytes: usize) -> CudaResult {
        self.hooked("cuMemUnmap", Hook::Unmap, [address, bytes], |call| call.unmap(address, bytes))
    }

    unsafe fn set_access(&self, address: usize, bytes: usize, from: &[Location]) -> CudaResult {
        self.call("cuMemSetAccess", |call| call.set_access(address, bytes, from))
    }

    fn retain(&self, address: usize) -> CudaResult<RawPhysical> {
        self.call("cuMemRetainAllocationHandle", |call| call.retain(address))
    }

    unsafe fn properties(&self, physical: RawPhysical) -> CudaResult<AllocationProp> {
        self.call("cuMemGetAllocationPropertiesFromHandle", |call| Ok(call.physical(physical)?.prop))
    }

    unsafe fn export_fd(&self, physical: RawPhysical) -> CudaResult<OwnedFd> {
        self.call("cuMemExportToShareableHandle", |call| call.export_fd(physical))
    }

    unsafe fn export_fabric(&self, physical: RawPhysical) -> CudaResult<FabricHandle> {
        self.call("cuMemExportToShareableHandle", |call| call.export_fabric(physical))
    }

    fn import_fd(&self, fd: BorrowedFd<'_>) -> CudaResult<RawPhysical> {
        self.call("cuMemImportFromShareableHandle", |call| {
            call.import(share::hold_fd(fd), abi::HANDLE_POSIX_FD)
        })
    }

    fn import_fabric(&self, handle: &FabricHandle) -> CudaResult<RawPhysical> {
        self.call("cuMemImportFromShareableHandle", |call| {
            call.import(share::hold_fabric(handle), abi::HANDLE_FABRIC)
        })
    }

    fn ipc_handle(&self, address: usize) -> CudaResult<IpcHandle> {
        self.call("cuIpcGetMemHandle", |call| call.ipc_handle(address))
    }

    fn ipc_open(&self, handle: &IpcHandle) -> CudaResult<usize> {
        self.call("cuIpcOpenMemHandle", |call| call.ipc_open(handle))
    }

    unsafe fn ipc_close(&self, address: usize) -> CudaResult {
        self.hooked("cuIpcCloseMemHandle", Hook::IpcClose, [address, 0], |call| call.ipc_close(address))
    }

    fn dma_buf(&self, address: usize, bytes: usize) -> CudaResult<OwnedFd> {
        self.call("cuMemGetHandleForAddressRange", |call| call.dma_buf(address, bytes))
    }

    fn buffer_id(&self, address: usize) -> CudaResult<u64> {
        self.call("cuPointerGetAttribute", |call| Ok(call.memory.region(address).ok_or(E::INVALID_VALUE)?.id))
    }

    fn pointer_attributes(&self, address: usize) -> CudaResult<PointerAttributes> {
        self.call("cuPointerGetAttributes", |call| Ok(call.memory.attributes(address)))
    }

    fn address_range(&self, address: usize) -> CudaResult<(usize, usize)> {
        self.call("cuMemGetAddressRange", |call| {
            call.current()?;
            let region = call.memory.region(address).ok_or(E::NOT_FOUND)?;
            // The driver gives a null base for host NUMA memory.
            let host_numa = region.kind == Kind::Mapped && !region.on_device();
            Ok((if host_numa { 0 } else { region.base }, region.bytes))
        })
    }
}
