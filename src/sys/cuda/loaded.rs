//! The real driver, from `libcuda.so.1`.

use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{from_ref, null_mut};

use super::abi::*;
use super::table::Table;
use super::{
    CaptureInfo, Contexts, CudaError, CudaResult, HostFn, Memory, PointerAttributes, StatusFn, Streams,
};
use crate::sys::library::{Shared, checked_call, output};
use crate::sys::{fork, sealed::Sealed};
use crate::{Error, Result};

/// CUDA 12.0 brought the stream and context ids that tell a reused handle from the old one.
const OLDEST: i32 = 12000;

macro_rules! call {
    ($($call:tt)*) => { checked_call!(CudaError, $($call)*) };
}

pub(in crate::sys) struct Loaded {
    table: Table,
    simulated: bool,
}

impl Loaded {
    pub(in crate::sys) fn open() -> Result<Self> {
        fork::not_forked()?;
        let library = Shared::open("libcuda.so.1").map_err(|cause| Error::LibraryMissing {
            library: "the CUDA driver",
            cause,
            remedy: "Install the NVIDIA driver, or give the container access to the GPU. Without a GPU, use the simulator: \
                     `dunnage::sim` in Rust, or LD_LIBRARY_PATH=$(dunnage paths sim).",
        })?;
        // SAFETY: the symbols come from the driver, which is never unloaded.
        unsafe { Self::resolve(&|name| library.symbol(name)) }
    }

    /// # Safety
    /// `resolve` returns null or the driver's function of that name, which stays loaded.
    pub(in crate::sys) unsafe fn resolve(resolve: &dyn Fn(&str) -> *mut c_void) -> Result<Self> {
        let driver = Self {
            // SAFETY: the caller's promise is the table's.
            table: unsafe { Table::resolve(resolve) },
            simulated: !resolve("dunnage_sim_stand_in").is_null(),
        };
        call!(driver.cuInit(0)).map_err(|error| match error.code {
            CudaError::STUB_LIBRARY => Error::StubDriver,
            CudaError::NO_DEVICE => Error::NoDevice { ordinal: 0, count: 0 },
            _ => error.into(),
        })?;
        let version = driver.driver_version()?;
        if version < OLDEST {
            let found = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
            return Err(Error::LibraryTooOld {
                library: "the NVIDIA driver",
                found,
                needed: "CUDA 12.0 (driver 525)",
            });
        }
        fork::watch();
        Ok(driver)
    }

    /// Refuses a stream of the embedded simulator, which safe code can pass and the driver would follow as a pointer.
    #[inline(always)]
    fn real(&self, stream: RawStream) -> CudaResult<RawStream> {
        match stream.0.is_multiple_of(2) || stream.is_default() || self.simulated {
            true => Ok(stream),
            false => Err(CudaError::new("a call on a simulator's stream", CudaError::INVALID_HANDLE)),
        }
    }
}

fn finished(result: CudaResult) -> CudaResult<bool> {
    match result {
        Err(error) if error.code == CudaError::NOT_READY => Ok(false),
        other => other.map(|()| true),
    }
}

/// Takes a descriptor that the driver has just made, and keeps it from leaking into child programs.
fn own(fd: i32) -> OwnedFd {
    // SAFETY: a successful export hands the caller a new descriptor.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    let _ = rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC);
    fd
}

/// Hands `function` to the driver through `submit`, and takes it back if that fails.
fn hand_over<F, T>(function: F, submit: impl FnOnce(*mut c_void) -> CudaResult<T>) -> CudaResult<T> {
    let data = Box::into_raw(Box::new(function));
    // SAFETY: after a failure the driver never calls `run`, so the box is still ours.
    submit(data.cast()).inspect_err(|_| drop(unsafe { Box::from_raw(data) }))
}

unsafe extern "C" fn run(data: *mut c_void) {
    // SAFETY: `data` came from `hand_over`, and the driver calls this once.
    let function = unsafe { Box::from_raw(data.cast::<HostFn>()) };
    let _ = catch_unwind(AssertUnwindSafe(function));
}

unsafe extern "C" fn run_with_status(_: RawStream, code: i32, data: *mut c_void) {
    // SAFETY: `data` came from `hand_over`, and the driver calls this once.
    let function = unsafe { Box::from_raw(data.cast::<StatusFn>()) };
    let status = if code == 0 { Ok(()) } else { Err(CudaError::new("the stream's work", code)) };
    let _ = catch_unwind(AssertUnwindSafe(|| function(status)));
}

impl Sealed for Loaded {}

impl Contexts for Loaded {
    fn is_simulated(&self) -> bool {
        self.simulated
    }

    fn driver_version(&self) -> CudaResult<i32> {
        output(|out| call!(self.cuDriverGetVersion(out)))
    }

    fn device_count(&self) -> CudaResult<i32> {
        output(|out| call!(self.cuDeviceGetCount(out)))
    }

    fn device_name(&self, device: i32) -> CudaResult<String> {
        let mut name = [0u8; 256];
        call!(self.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    fn device_uuid(&self, device: i32) -> CudaResult<[u8; 16]> {
        output(|out| call!(self.cuDeviceGetUuid_v2(out, device)))
    }

    fn device_total_memory(&self, device: i32) -> CudaResult<usize> {
        output(|out| call!(self.cuDeviceTotalMem_v2(out, device)))
    }

    fn device_attribute(&self, device: i32, attribute: i32) -> CudaResult<i32> {
        output(|out| call!(self.cuDeviceGetAttribute(out, attribute, device)))
    }

    fn can_access_peer(&self, device: i32, peer: i32) -> CudaResult<bool> {
        output(|out| call!(self.cuDeviceCanAccessPeer(out, device, peer))).map(|can| can != 0)
    }

    fn primary_retain(&self, device: i32) -> CudaResult<RawContext> {
        output(|out| call!(self.cuDevicePrimaryCtxRetain(out, device)))
    }

    unsafe fn primary_release(&self, device: i32) -> CudaResult {
        call!(self.cuDevicePrimaryCtxRelease_v2(device))
    }

    unsafe fn primary_reset(&self, device: i32) -> CudaResult {
        call!(self.cuDevicePrimaryCtxReset_v2(device))
    }

    fn primary_active(&self, device: i32) -> CudaResult<bool> {
        output(|out| call!(self.cuDevicePrimaryCtxGetState(device, &mut 0, out))).map(|active| active != 0)
    }

    fn context_create(&self, device: i32, flags: u32) -> CudaResult<RawContext> {
        output(|out| call!(self.cuCtxCreate_v2(out, flags, device)))
    }

    unsafe fn context_destroy(&self, context: RawContext) -> CudaResult {
        call!(self.cuCtxDestroy_v2(context))
    }

    fn green_create(&self, device: i32) -> CudaResult<(usize, RawContext)> {
        const RESOURCE_SM: i32 = 1;
        const DEFAULT_STREAM: u32 = 1;
        // Each has room to spare for a `CUdevResource`.
        let [mut all, mut part, mut rest] = [[0u64; 64]; 3];
        let (all, part, rest) = (all.as_mut_ptr(), part.as_mut_ptr(), rest.as_mut_ptr());
        call!(self.cuDeviceGetDevResource(device, all, RESOURCE_SM))?;
        call!(self.cuDevSmResourceSplitByCount(part, &mut 1, all, rest, 0, 16))?;
        let description = output(|out| call!(self.cuDevResourceGenerateDesc(out, part, 1)))?;
        let green = output(|out| call!(self.cuGreenCtxCreate(out, description, device, DEFAULT_STREAM)))?;
        Ok((green, output(|out| call!(self.cuCtxFromGreenCtx(out, green)))?))
    }

    unsafe fn green_destroy(&self, green: usize) -> CudaResult {
        call!(self.cuGreenCtxDestroy(green))
    }

    fn context_current(&self) -> CudaResult<RawContext> {
        output(|out| call!(self.cuCtxGetCurrent(out)))
    }

    unsafe fn context_set_current(&self, context: RawContext) -> CudaResult {
        call!(self.cuCtxSetCurrent(context))
    }

    unsafe fn context_push(&self, context: RawContext) -> CudaResult {
        call!(self.cuCtxPushCurrent_v2(context))
    }

    fn context_pop(&self) -> CudaResult<RawContext> {
        output(|out| call!(self.cuCtxPopCurrent_v2(out)))
    }

    unsafe fn context_id(&self, context: RawContext) -> CudaResult<u64> {
        output(|out| call!(self.cuCtxGetId(context, out)))
    }

    fn context_device(&self) -> CudaResult<i32> {
        output(|out| call!(self.cuCtxGetDevice(out)))
    }

    fn context_set_limit(&self, limit: i32, value: usize) -> CudaResult {
        call!(self.cuCtxSetLimit(limit, value))
    }

    fn context_flags(&self) -> CudaResult<u32> {
        output(|out| call!(self.cuCtxGetFlags(out)))
    }

    fn context_set_flags(&self, flags: u32) -> CudaResult {
        call!(self.cuCtxSetFlags(flags))
    }

    fn context_synchronize(&self) -> CudaResult {
        call!(self.cuCtxSynchronize())
    }

    fn flush_rdma_writes(&self, scope: i32) -> CudaResult {
        call!(self.cuFlushGPUDirectRDMAWrites(0, scope))
    }
}

impl Memory for Loaded {
    fn memory_info(&self) -> CudaResult<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        call!(self.cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free, total))
    }

    fn alloc(&self, bytes: usize) -> CudaResult<usize> {
        output(|out| call!(self.cuMemAlloc_v2(out, bytes)))
    }

    fn alloc_managed(&self, bytes: usize) -> CudaResult<usize> {
        output(|out| call!(self.cuMemAllocManaged(out, bytes, ATTACH_GLOBAL)))
    }

    unsafe fn free(&self, address: usize) -> CudaResult {
        call!(self.cuMemFree_v2(address))
    }

    unsafe fn alloc_async(&self, bytes: usize, stream: RawStream) -> CudaResult<usize> {
        output(|out| call!(self.cuMemAllocAsync(out, bytes, self.real(stream)?)))
    }

    unsafe fn free_async(&self, address: usize, stream: RawStream) -> CudaResult {
        call!(self.cuMemFreeAsync(address, self.real(stream)?))
    }

    fn alloc_host(&self, bytes: usize) -> CudaResult<usize> {
        output(|out| call!(self.cuMemHostAlloc(out, bytes, HOST_PORTABLE_MAPPED)))
    }

    unsafe fn free_host(&self, address: usize) -> CudaResult {
        call!(self.cuMemFreeHost(address))
    }

    unsafe fn host_register(&self, address: usize, bytes: usize) -> CudaResult {
        call!(self.cuMemHostRegister_v2(address, bytes, HOST_PORTABLE_MAPPED))
    }

    unsafe fn host_unregister(&self, address: usize) -> CudaResult {
        call!(self.cuMemHostUnregister(address))
    }

    fn granularity(&self, prop: &AllocationProp) -> CudaResult<usize> {
        output(|out| call!(self.cuMemGetAllocationGranularity(out, prop, GRANULARITY_RECOMMENDED)))
    }

    fn create(&self, bytes: usize, prop: &AllocationProp) -> CudaResult<RawPhysical> {
        output(|out| call!(self.cuMemCreate(out, bytes, prop, 0)))
    }

    unsafe fn release(&self, physical: RawPhysical) -> CudaResult {
        call!(self.cuMemRelease(physical))
    }

    fn address_reserve(&self, bytes: usize, alignment: usize, hint: usize) -> CudaResult<usize> {
        output(|out| call!(self.cuMemAddressReserve(out, bytes, alignment, hint, 0)))
    }

    unsafe fn address_free(&self, address: usize, bytes: usize) -> CudaResult {
        call!(self.cuMemAddressFree(address, bytes))
    }

    unsafe fn map(&self, address: usize, bytes: usize, offset: usize, physical: RawPhysical) -> CudaResult {
        call!(self.cuMemMap(address, bytes, offset, physical, 0))
    }

    unsafe fn unmap(&self, address: usize, bytes: usize) -> CudaResult {
        call!(self.cuMemUnmap(address, bytes))
    }

    unsafe fn set_access(&self, address: usize, bytes: usize, from: &[Location]) -> CudaResult {
        let access: Vec<_> =
            from.iter().map(|&location| AccessDesc { location, flags: ACCESS_READ_WRITE }).collect();
        call!(self.cuMemSetAccess(address, bytes, access.as_ptr(), access.len()))
    }

    fn retain(&self, address: usize) -> CudaResult<RawPhysical> {
        output(|out| call!(self.cuMemRetainAllocationHandle(out, address)))
    }

    unsafe fn properties(&self, physical: RawPhysical) -> CudaResult<AllocationProp> {
        output(|out| call!(self.cuMemGetAllocationPropertiesFromHandle(out, physical)))
    }

    unsafe fn export_fd(&self, physical: RawPhysical) -> CudaResult<OwnedFd> {
        output(|out: *mut i32| {
            call!(self.cuMemExportToShareableHandle(out.cast(), physical, HANDLE_POSIX_FD, 0))
        })
        .map(own)
    }

    unsafe fn export_fabric(&self, physical: RawPhysical) -> CudaResult<FabricHandle> {
        output(|out: *mut FabricHandle| {
            call!(self.cuMemExportToShareableHandle(out.cast(), physical, HANDLE_FABRIC, 0))
        })
    }

    fn import_fd(&self, fd: BorrowedFd<'_>) -> CudaResult<RawPhysical> {
        output(|out| {
            call!(self.cuMemImportFromShareableHandle(out, fd.as_raw_fd() as usize, HANDLE_POSIX_FD))
        })
    }

    fn import_fabric(&self, handle: &FabricHandle) -> CudaResult<RawPhysical> {
        output(|out| {
            call!(self.cuMemImportFromShareableHandle(out, from_ref(handle) as usize, HANDLE_FABRIC))
        })
    }

    fn ipc_handle(&self, address: usize) -> CudaResult<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        call!(self.cuIpcGetMemHandle(&mut handle, address)).map(|()| handle)
    }

    fn ipc_open(&self, handle: &IpcHandle) -> CudaResult<usize> {
        const LAZY_PEER_ACCESS: u32 = 1;
        output(|out| call!(self.cuIpcOpenMemHandle_v2(out, *handle, LAZY_PEER_ACCESS)))
    }

    unsafe fn ipc_close(&self, address: usize) -> CudaResult {
        call!(self.cuIpcCloseMemHandle(address))
    }

    fn dma_buf(&self, address: usize, bytes: usize) -> CudaResult<OwnedFd> {
        output(|out| call!(self.cuMemGetHandleForAddressRange(out, address, bytes, RANGE_HANDLE_DMA_BUF, 0)))
            .map(own)
    }

    fn buffer_id(&self, address: usize) -> CudaResult<u64> {
        output(|out| call!(self.cuPointerGetAttribute(out, POINTER_BUFFER_ID, address)))
    }

    fn pointer_attributes(&self, address: usize) -> CudaResult<PointerAttributes> {
        const ASKED: [i32; 11] = [
            POINTER_CONTEXT,
            POINTER_MEMORY_TYPE,
            POINTER_BUFFER_ID,
            POINTER_IS_MANAGED,
            POINTER_DEVICE_ORDINAL,
            POINTER_LEGACY_IPC,
            POINTER_RANGE_START,
            POINTER_RANGE_SIZE,
            POINTER_HANDLE_TYPES,
            POINTER_RDMA,
            POINTER_MEMPOOL,
        ];
        // The answers are one to eight bytes wide; a zeroed little-endian word holds any of them.
        let mut answers = [0u64; ASKED.len()];
        let slots = answers.each_mut().map(std::ptr::from_mut);
        call!(self.cuPointerGetAttributes(ASKED.len() as u32, ASKED.as_ptr(), slots.as_ptr(), address))?;
        let [context, memory_type, buffer_id, managed, device, ipc, start, size, handles, rdma, mempool] =
            answers;
        Ok(PointerAttributes {
            context: RawContext(context as usize),
            memory_type: memory_type as u32,
            buffer_id,
            managed: managed != 0,
            device: device as i32,
            legacy_ipc: ipc != 0,
            range_start: start as usize,
            range_size: size as usize,
            handle_types: handles as u32,
            rdma: rdma != 0,
            mempool: mempool as usize,
        })
    }

    fn address_range(&self, address: usize) -> CudaResult<(usize, usize)> {
        let (mut base, mut bytes) = (0, 0);
        call!(self.cuMemGetAddressRange_v2(&mut base, &mut bytes, address)).map(|()| (base, bytes))
    }
}

impl Streams for Loaded {
    fn stream_create(&self, flags: u32, priority: i32) -> CudaResult<RawStream> {
        output(|out| call!(self.cuStreamCreateWithPriority(out, flags, priority)))
    }

    unsafe fn stream_destroy(&self, stream: RawStream) -> CudaResult {
        call!(self.cuStreamDestroy_v2(self.real(stream)?))
    }

    unsafe fn stream_synchronize(&self, stream: RawStream) -> CudaResult {
        call!(self.cuStreamSynchronize(self.real(stream)?))
    }

    unsafe fn stream_query(&self, stream: RawStream) -> CudaResult<bool> {
        finished(call!(self.cuStreamQuery(self.real(stream)?)))
    }

    unsafe fn stream_id(&self, stream: RawStream) -> CudaResult<u64> {
        output(|out| call!(self.cuStreamGetId(self.real(stream)?, out)))
    }

    unsafe fn stream_context(&self, stream: RawStream) -> CudaResult<RawContext> {
        output(|out| call!(self.cuStreamGetCtx(self.real(stream)?, out)))
    }

    unsafe fn stream_primary(&self, stream: RawStream) -> CudaResult<Option<RawContext>> {
        let (mut context, mut green) = (RawContext(0), 0);
        call!(self.cuStreamGetCtx_v2(self.real(stream)?, &mut context, &mut green))?;
        Ok((green != 0).then_some(context))
    }

    unsafe fn stream_wait(&self, stream: RawStream, event: RawEvent) -> CudaResult {
        call!(self.cuStreamWaitEvent(self.real(stream)?, event, 0))
    }

    unsafe fn launch_host(&self, stream: RawStream, function: HostFn) -> CudaResult {
        hand_over(function, |data| call!(self.cuLaunchHostFunc(self.real(stream)?, run, data)))
    }

    unsafe fn add_callback(&self, stream: RawStream, function: StatusFn) -> CudaResult {
        hand_over(function, |data| {
            call!(self.cuStreamAddCallback(self.real(stream)?, run_with_status, data, 0))
        })
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> CudaResult {
        call!(self.cuMemcpy(to, from, bytes))
    }

    unsafe fn copy_async(&self, to: usize, from: usize, bytes: usize, stream: RawStream) -> CudaResult {
        call!(self.cuMemcpyAsync(to, from, bytes, self.real(stream)?))
    }

    unsafe fn copy_peer_async(
        &self,
        to: (usize, RawContext),
        from: (usize, RawContext),
        bytes: usize,
        stream: RawStream,
    ) -> CudaResult {
        call!(self.cuMemcpyPeerAsync(to.0, to.1, from.0, from.1, bytes, self.real(stream)?))
    }

    unsafe fn copy_3d_async(&self, copy: &Copy3d, stream: RawStream) -> CudaResult {
        call!(self.cuMemcpy3DAsync_v2(copy, self.real(stream)?))
    }

    unsafe fn fill_async(&self, to: usize, value: u8, bytes: usize, stream: RawStream) -> CudaResult {
        call!(self.cuMemsetD8Async(to, value, bytes, self.real(stream)?))
    }

    fn event_create(&self, flags: u32) -> CudaResult<RawEvent> {
        output(|out| call!(self.cuEventCreate(out, flags)))
    }

    unsafe fn event_destroy(&self, event: RawEvent) -> CudaResult {
        call!(self.cuEventDestroy_v2(event))
    }

    unsafe fn event_record(&self, event: RawEvent, stream: RawStream) -> CudaResult {
        call!(self.cuEventRecord(event, self.real(stream)?))
    }

    unsafe fn event_query(&self, event: RawEvent) -> CudaResult<bool> {
        finished(call!(self.cuEventQuery(event)))
    }

    unsafe fn event_synchronize(&self, event: RawEvent) -> CudaResult {
        call!(self.cuEventSynchronize(event))
    }

    unsafe fn capture_status(&self, stream: RawStream) -> CudaResult<i32> {
        output(|out| call!(self.cuStreamIsCapturing(self.real(stream)?, out)))
    }

    unsafe fn capture_info(&self, stream: RawStream) -> CudaResult<Option<CaptureInfo>> {
        let (mut status, mut id, mut graph) = (0, 0, RawGraph(0));
        call!(self.cuStreamGetCaptureInfo_v2(
            self.real(stream)?,
            &mut status,
            &mut id,
            &mut graph,
            null_mut(),
            null_mut()
        ))?;
        Ok((status == CAPTURE_ACTIVE).then_some(CaptureInfo { id, graph }))
    }

    fn exchange_capture_mode(&self, mut mode: i32) -> CudaResult<i32> {
        call!(self.cuThreadExchangeStreamCaptureMode(&mut mode)).map(|()| mode)
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: i32) -> CudaResult {
        call!(self.cuStreamBeginCapture_v2(self.real(stream)?, mode))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> CudaResult<RawGraph> {
        output(|out| call!(self.cuStreamEndCapture(self.real(stream)?, out)))
    }

    unsafe fn graph_on_death(&self, graph: RawGraph, function: HostFn) -> CudaResult {
        let object = hand_over(function, |data| {
            output(|out| call!(self.cuUserObjectCreate(out, data, run, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC)))
        })?;
        call!(self.cuGraphRetainUserObject(graph, object, 1, USER_OBJECT_MOVE)).inspect_err(|_| {
            let _ = call!(self.cuUserObjectRelease(object, 1));
        })
    }

    unsafe fn graph_instantiate(&self, graph: RawGraph) -> CudaResult<RawGraphExec> {
        output(|out| call!(self.cuGraphInstantiateWithFlags(out, graph, 0)))
    }

    unsafe fn graph_launch(&self, executable: RawGraphExec, stream: RawStream) -> CudaResult {
        call!(self.cuGraphLaunch(executable, self.real(stream)?))
    }

    unsafe fn graph_destroy(&self, graph: RawGraph) -> CudaResult {
        call!(self.cuGraphDestroy(graph))
    }

    unsafe fn graph_exec_destroy(&self, executable: RawGraphExec) -> CudaResult {
        call!(self.cuGraphExecDestroy(executable))
    }
}
