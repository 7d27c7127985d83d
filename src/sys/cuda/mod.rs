//! The part of the CUDA driver API that dunnage, its examples and its tests use.
//!
//! Each method is the driver function that its documentation names, with the same behaviour.
//!
//! # Safety
//! An `unsafe` method has its C function's contract: handles are live and from this driver, memory is valid
//! for as long as the call or the work it queues uses it, and nothing still in use is freed or unmapped.
#![allow(clippy::missing_safety_doc, reason = "one contract, stated above, holds for every method")]

pub mod abi;
mod error;
mod loaded;
mod table;

use std::os::fd::{BorrowedFd, OwnedFd};

pub use abi::{
    AllocationProp, Copy3d, FabricHandle, IpcHandle, Location, RawContext, RawEvent, RawGraph, RawGraphExec,
    RawPhysical, RawStream,
};
pub use error::CudaError;
pub(super) use loaded::Loaded;

/// The result of a driver call.
pub type CudaResult<T = ()> = Result<T, CudaError>;

/// A function that the driver calls later, on a thread of its own. It may make no CUDA call.
pub type HostFn = Box<dyn FnOnce() + Send>;

/// As [`HostFn`], and told whether the work before it succeeded.
pub type StatusFn = Box<dyn FnOnce(CudaResult) + Send>;

/// A CUDA driver, real or simulated.
pub trait Cuda: Contexts + Memory + Streams {}

impl<T: Contexts + Memory + Streams> Cuda for T {}

/// What `cuPointerGetAttributes` says of an address. For plain host memory, all but `device` is zero; an
/// address that is reserved and not mapped also has its range.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerAttributes {
    /// The context that owns the allocation; null for VMM and async-pool memory.
    pub context: RawContext,
    /// [`abi::MEMORY_HOST`], [`abi::MEMORY_DEVICE`] or zero.
    pub memory_type: u32,
    /// Unique to this allocation or mapping for the life of the process.
    pub buffer_id: u64,
    /// Whether it is managed memory.
    pub managed: bool,
    /// The device that it was allocated on or for. Meaningless for plain host memory.
    pub device: i32,
    /// Whether `cuIpcGetMemHandle` takes it.
    pub legacy_ipc: bool,
    /// The start of the allocation, or of the whole reservation for VMM memory.
    pub range_start: usize,
    /// The size of that range.
    pub range_size: usize,
    /// A mask of `abi::HANDLE_*`.
    pub handle_types: u32,
    /// Whether GPUDirect RDMA can pin it.
    pub rdma: bool,
    /// The async pool that it came from, or zero.
    pub mempool: usize,
}

/// A capture that a stream is part of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct CaptureInfo {
    /// Unique to this capture for the life of the process.
    pub id: u64,
    /// The graph being built.
    pub graph: RawGraph,
}

/// Devices and contexts.
pub trait Contexts: super::sealed::Sealed + Send + Sync {
    /// Whether this is the simulator, embedded or as a stand-in library.
    fn is_simulated(&self) -> bool;
    /// `cuDriverGetVersion`: 13000 is CUDA 13.0.
    fn driver_version(&self) -> CudaResult<i32>;
    /// `cuDeviceGetCount`.
    fn device_count(&self) -> CudaResult<i32>;
    /// `cuDeviceGetName`.
    fn device_name(&self, device: i32) -> CudaResult<String>;
    /// `cuDeviceGetUuid`.
    fn device_uuid(&self, device: i32) -> CudaResult<[u8; 16]>;
    /// `cuDeviceTotalMem`.
    fn device_total_memory(&self, device: i32) -> CudaResult<usize>;
    /// `cuDeviceGetAttribute`, with one of `abi::ATTRIBUTE_*`.
    fn device_attribute(&self, device: i32, attribute: i32) -> CudaResult<i32>;
    /// `cuDeviceCanAccessPeer`.
    fn can_access_peer(&self, device: i32, peer: i32) -> CudaResult<bool>;
    /// `cuDevicePrimaryCtxRetain`.
    fn primary_retain(&self, device: i32) -> CudaResult<RawContext>;
    /// `cuDevicePrimaryCtxRelease`.
    unsafe fn primary_release(&self, device: i32) -> CudaResult;
    /// `cuDevicePrimaryCtxReset`, which is what `cudaDeviceReset` calls.
    unsafe fn primary_reset(&self, device: i32) -> CudaResult;
    /// `cuDevicePrimaryCtxGetState`: whether the primary context is active.
    fn primary_active(&self, device: i32) -> CudaResult<bool>;
    /// `cuCtxCreate`. The new context is pushed on this thread's stack.
    fn context_create(&self, device: i32, flags: u32) -> CudaResult<RawContext>;
    /// `cuCtxDestroy`.
    unsafe fn context_destroy(&self, context: RawContext) -> CudaResult;
    /// `cuGreenCtxCreate`, with a few of the device's SMs. It gives the `CUgreenCtx`, and that as a context.
    fn green_create(&self, device: i32) -> CudaResult<(usize, RawContext)>;
    /// `cuGreenCtxDestroy`.
    unsafe fn green_destroy(&self, green: usize) -> CudaResult;
    /// `cuCtxGetCurrent`; null if there is none.
    fn context_current(&self) -> CudaResult<RawContext>;
    /// `cuCtxSetCurrent`: replaces the top of this thread's stack, and null pops it.
    unsafe fn context_set_current(&self, context: RawContext) -> CudaResult;
    /// `cuCtxPushCurrent`.
    unsafe fn context_push(&self, context: RawContext) -> CudaResult;
    /// `cuCtxPopCurrent`.
    fn context_pop(&self) -> CudaResult<RawContext>;
    /// `cuCtxGetId`. A primary context has a new id after a reset.
    unsafe fn context_id(&self, context: RawContext) -> CudaResult<u64>;
    /// `cuCtxGetDevice`.
    fn context_device(&self) -> CudaResult<i32>;
    /// `cuCtxSetLimit`, with one of `abi::LIMIT_*`.
    fn context_set_limit(&self, limit: i32, value: usize) -> CudaResult;
    /// `cuCtxGetFlags`.
    fn context_flags(&self) -> CudaResult<u32>;
    /// `cuCtxSetFlags`, from CUDA 12.1.
    fn context_set_flags(&self, flags: u32) -> CudaResult;
    /// `cuCtxSynchronize`.
    fn context_synchronize(&self) -> CudaResult;
    /// `cuFlushGPUDirectRDMAWrites` for the current context, with one of `abi::ORDERING_*` as the scope.
    fn flush_rdma_writes(&self, scope: i32) -> CudaResult;
}

/// Allocating, mapping, sharing and asking about memory.
pub trait Memory: super::sealed::Sealed + Send + Sync {
    /// `cuMemGetInfo`: free and total bytes.
    fn memory_info(&self) -> CudaResult<(usize, usize)>;
    /// `cuMemAlloc`.
    fn alloc(&self, bytes: usize) -> CudaResult<usize>;
    /// `cuMemAllocManaged`, attached globally.
    fn alloc_managed(&self, bytes: usize) -> CudaResult<usize>;
    /// `cuMemFree`.
    unsafe fn free(&self, address: usize) -> CudaResult;
    /// `cuMemAllocAsync`.
    unsafe fn alloc_async(&self, bytes: usize, stream: RawStream) -> CudaResult<usize>;
    /// `cuMemFreeAsync`.
    unsafe fn free_async(&self, address: usize, stream: RawStream) -> CudaResult;
    /// `cuMemHostAlloc`, portable and mapped.
    fn alloc_host(&self, bytes: usize) -> CudaResult<usize>;
    /// `cuMemFreeHost`.
    unsafe fn free_host(&self, address: usize) -> CudaResult;
    /// `cuMemHostRegister`, portable and mapped.
    unsafe fn host_register(&self, address: usize, bytes: usize) -> CudaResult;
    /// `cuMemHostUnregister`.
    unsafe fn host_unregister(&self, address: usize) -> CudaResult;
    /// `cuMemGetAllocationGranularity`, the recommended one.
    fn granularity(&self, prop: &AllocationProp) -> CudaResult<usize>;
    /// `cuMemCreate`.
    fn create(&self, bytes: usize, prop: &AllocationProp) -> CudaResult<RawPhysical>;
    /// `cuMemRelease`.
    unsafe fn release(&self, physical: RawPhysical) -> CudaResult;
    /// `cuMemAddressReserve`. An `alignment` or `hint` of zero leaves the choice to the driver.
    fn address_reserve(&self, bytes: usize, alignment: usize, hint: usize) -> CudaResult<usize>;
    /// `cuMemAddressFree`.
    unsafe fn address_free(&self, address: usize, bytes: usize) -> CudaResult;
    /// `cuMemMap`.
    unsafe fn map(&self, address: usize, bytes: usize, offset: usize, physical: RawPhysical) -> CudaResult;
    /// `cuMemUnmap`.
    unsafe fn unmap(&self, address: usize, bytes: usize) -> CudaResult;
    /// `cuMemSetAccess`, for reading and writing.
    unsafe fn set_access(&self, address: usize, bytes: usize, from: &[Location]) -> CudaResult;
    /// `cuMemRetainAllocationHandle`. It fails on anything but VMM memory.
    fn retain(&self, address: usize) -> CudaResult<RawPhysical>;
    /// `cuMemGetAllocationPropertiesFromHandle`. An import has no handle types and no RDMA flag.
    unsafe fn properties(&self, physical: RawPhysical) -> CudaResult<AllocationProp>;
    /// `cuMemExportToShareableHandle`, as a POSIX descriptor.
    unsafe fn export_fd(&self, physical: RawPhysical) -> CudaResult<OwnedFd>;
    /// `cuMemExportToShareableHandle`, as a fabric handle.
    unsafe fn export_fabric(&self, physical: RawPhysical) -> CudaResult<FabricHandle>;
    /// `cuMemImportFromShareableHandle`, from a POSIX descriptor.
    fn import_fd(&self, fd: BorrowedFd<'_>) -> CudaResult<RawPhysical>;
    /// `cuMemImportFromShareableHandle`, from a fabric handle.
    fn import_fabric(&self, handle: &FabricHandle) -> CudaResult<RawPhysical>;
    /// `cuIpcGetMemHandle`.
    fn ipc_handle(&self, address: usize) -> CudaResult<IpcHandle>;
    /// `cuIpcOpenMemHandle`, with lazy peer access.
    fn ipc_open(&self, handle: &IpcHandle) -> CudaResult<usize>;
    /// `cuIpcCloseMemHandle`.
    unsafe fn ipc_close(&self, address: usize) -> CudaResult;
    /// `cuMemGetHandleForAddressRange`, as a dma-buf descriptor.
    fn dma_buf(&self, address: usize, bytes: usize) -> CudaResult<OwnedFd>;
    /// `cuPointerGetAttribute` for the buffer id. It fails where nothing is allocated.
    fn buffer_id(&self, address: usize) -> CudaResult<u64>;
    /// `cuPointerGetAttributes`.
    fn pointer_attributes(&self, address: usize) -> CudaResult<PointerAttributes>;
    /// `cuMemGetAddressRange`: the base and size of one allocation or one mapping. For host NUMA memory the
    /// base is zero.
    fn address_range(&self, address: usize) -> CudaResult<(usize, usize)>;
}

/// Streams, the work that is queued on them, events and graphs.
pub trait Streams: super::sealed::Sealed + Send + Sync {
    /// `cuStreamCreateWithPriority`, with zero or [`abi::STREAM_NON_BLOCKING`].
    fn stream_create(&self, flags: u32, priority: i32) -> CudaResult<RawStream>;
    /// `cuStreamDestroy`.
    unsafe fn stream_destroy(&self, stream: RawStream) -> CudaResult;
    /// `cuStreamSynchronize`.
    unsafe fn stream_synchronize(&self, stream: RawStream) -> CudaResult;
    /// `cuStreamQuery`: whether all its work has finished.
    unsafe fn stream_query(&self, stream: RawStream) -> CudaResult<bool>;
    /// `cuStreamGetId`.
    unsafe fn stream_id(&self, stream: RawStream) -> CudaResult<u64>;
    /// `cuStreamGetCtx`.
    unsafe fn stream_context(&self, stream: RawStream) -> CudaResult<RawContext>;
    /// `cuStreamGetCtx_v2`, of CUDA 12.5: for a stream of a green context, the primary context that this is part of.
    unsafe fn stream_primary(&self, stream: RawStream) -> CudaResult<Option<RawContext>>;
    /// `cuStreamWaitEvent`.
    unsafe fn stream_wait(&self, stream: RawStream, event: RawEvent) -> CudaResult;
    /// `cuLaunchHostFunc`, outside a capture. If this fails, `function` is dropped without being called.
    unsafe fn launch_host(&self, stream: RawStream, function: HostFn) -> CudaResult;
    /// `cuStreamAddCallback`, outside a capture: unlike a host function, `function` also runs after a fault. If
    /// this fails, it is dropped without being called.
    unsafe fn add_callback(&self, stream: RawStream, function: StatusFn) -> CudaResult;
    /// `cuMemcpy`.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> CudaResult;
    /// `cuMemcpyAsync`.
    unsafe fn copy_async(&self, to: usize, from: usize, bytes: usize, stream: RawStream) -> CudaResult;
    /// `cuMemcpyPeerAsync`. Each end is an address and a context of its device.
    unsafe fn copy_peer_async(
        &self,
        to: (usize, RawContext),
        from: (usize, RawContext),
        bytes: usize,
        stream: RawStream,
    ) -> CudaResult;
    /// `cuMemcpy3DAsync`, on unified addresses.
    unsafe fn copy_3d_async(&self, copy: &Copy3d, stream: RawStream) -> CudaResult;
    /// `cuMemsetD8Async`.
    unsafe fn fill_async(&self, to: usize, value: u8, bytes: usize, stream: RawStream) -> CudaResult;
    /// `cuEventCreate`, with a mask of `abi::EVENT_*`.
    fn event_create(&self, flags: u32) -> CudaResult<RawEvent>;
    /// `cuEventDestroy`.
    unsafe fn event_destroy(&self, event: RawEvent) -> CudaResult;
    /// `cuEventRecord`.
    unsafe fn event_record(&self, event: RawEvent, stream: RawStream) -> CudaResult;
    /// `cuEventQuery`: whether the recorded work has finished.
    unsafe fn event_query(&self, event: RawEvent) -> CudaResult<bool>;
    /// `cuEventSynchronize`.
    unsafe fn event_synchronize(&self, event: RawEvent) -> CudaResult;
    /// `cuStreamIsCapturing`: one of `abi::CAPTURE_NONE`, `_ACTIVE` and `_INVALIDATED`.
    unsafe fn capture_status(&self, stream: RawStream) -> CudaResult<i32>;
    /// `cuStreamGetCaptureInfo`; `None` unless the capture is active.
    unsafe fn capture_info(&self, stream: RawStream) -> CudaResult<Option<CaptureInfo>>;
    /// `cuThreadExchangeStreamCaptureMode`, with one of `abi::MODE_*`. Returns the previous mode.
    fn exchange_capture_mode(&self, mode: i32) -> CudaResult<i32>;
    /// `cuStreamBeginCapture`, with one of `abi::MODE_*`.
    unsafe fn begin_capture(&self, stream: RawStream, mode: i32) -> CudaResult;
    /// `cuStreamEndCapture`.
    unsafe fn end_capture(&self, stream: RawStream) -> CudaResult<RawGraph>;
    /// `cuUserObjectCreate` and `cuGraphRetainUserObject`: `function` runs once the graph, its executables and
    /// their launches are all gone. If this fails, it may run or be dropped.
    unsafe fn graph_on_death(&self, graph: RawGraph, function: HostFn) -> CudaResult;
    /// `cuGraphInstantiateWithFlags`.
    unsafe fn graph_instantiate(&self, graph: RawGraph) -> CudaResult<RawGraphExec>;
    /// `cuGraphLaunch`.
    unsafe fn graph_launch(&self, executable: RawGraphExec, stream: RawStream) -> CudaResult;
    /// `cuGraphDestroy`.
    unsafe fn graph_destroy(&self, graph: RawGraph) -> CudaResult;
    /// `cuGraphExecDestroy`.
    unsafe fn graph_exec_destroy(&self, executable: RawGraphExec) -> CudaResult;
}
