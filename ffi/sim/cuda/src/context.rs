//! Devices and contexts.

use dunnage::sys::cuda::RawContext;
use dunnage::sys::{Cuda, CudaError};

use crate::export::{Outcome, put, put_optional, require, valid};

/// Attributes that programs print or check at start-up, and that mean nothing to the simulator: the warp size,
/// multiprocessors, mapping of host memory, compute mode, unified addressing, compute capability 9.0, managed memory,
/// and access through the host's page tables.
const DESCRIPTION: &[(i32, i32)] =
    &[(10, 32), (16, 1), (19, 1), (20, 0), (41, 1), (75, 9), (76, 0), (83, 1), (100, 0)];

fn device_exists(cuda: &dyn Cuda, device: i32) -> Outcome {
    require((0..cuda.device_count()?).contains(&device), CudaError::INVALID_DEVICE)
}

/// Runs `body` in `context`, or in the current one if that is null.
unsafe fn inside(cuda: &dyn Cuda, context: RawContext, body: impl FnOnce() -> Outcome) -> Outcome {
    if context.0 == 0 {
        return body();
    }
    cuda.context_push(context)?;
    let result = body();
    cuda.context_pop()?;
    result
}

exports! { |cuda, null|
    fn cuDriverGetVersion(out: *mut i32) { put(out, || cuda.driver_version()) }
    fn cuDeviceGetCount(out: *mut i32) { put(out, || cuda.device_count()) }
    fn cuDeviceGet(out: *mut i32, ordinal: i32) { device_exists(cuda, ordinal).and_then(|()| put(out, || Ok(ordinal))) }
    fn cuDeviceGetName(out: *mut u8, capacity: i32, device: i32) {
        valid(!out.is_null() && capacity > 0)?;
        let name = cuda.device_name(device)?;
        let length = name.len().min(capacity as usize - 1);
        out.copy_from(name.as_ptr(), length);
        put(out.add(length), || Ok(0))
    }
    fn cuDeviceGetUuid(out: *mut [u8; 16], device: i32) { put(out, || cuda.device_uuid(device)) }
    fn cuDeviceGetUuid_v2(out: *mut [u8; 16], device: i32) { put(out, || cuda.device_uuid(device)) }
    fn cuDeviceTotalMem_v2(out: *mut usize, device: i32) { put(out, || cuda.device_total_memory(device)) }
    fn cuDeviceGetAttribute(out: *mut i32, attribute: i32, device: i32) {
        let fixed = DESCRIPTION.iter().find(|row| row.0 == attribute).map(|row| row.1);
        device_exists(cuda, device)?;
        put(out, || fixed.map_or_else(|| cuda.device_attribute(device, attribute), Ok))
    }
    fn cuDeviceCanAccessPeer(out: *mut i32, device: i32, peer: i32) { put(out, || cuda.can_access_peer(device, peer).map(i32::from)) }

    fn cuDevicePrimaryCtxRetain(out: *mut RawContext, device: i32) { put(out, || cuda.primary_retain(device)) }
    fn cuDevicePrimaryCtxRelease(device: i32) { cuda.primary_release(device) }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) { cuda.primary_release(device) }
    fn cuDevicePrimaryCtxReset(device: i32) { cuda.primary_reset(device) }
    fn cuDevicePrimaryCtxReset_v2(device: i32) { cuda.primary_reset(device) }
    fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) { device_exists(cuda, device) }
    fn cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32) {
        put(active, || cuda.primary_active(device).map(i32::from)).and_then(|()| put_optional(flags, 0))
    }

    fn cuCtxCreate_v2(out: *mut RawContext, flags: u32, device: i32) { put(out, || cuda.context_create(device, flags)) }
    fn cuCtxCreate_v3(out: *mut RawContext, affinity: usize, count: i32, flags: u32, device: i32) {
        put(out, || cuda.context_create(device, flags))
    }
    fn cuCtxCreate_v4(out: *mut RawContext, parameters: usize, flags: u32, device: i32) {
        put(out, || cuda.context_create(device, flags))
    }
    fn cuCtxDestroy(context: RawContext) { cuda.context_destroy(context) }
    fn cuCtxDestroy_v2(context: RawContext) { cuda.context_destroy(context) }
    fn cuCtxGetCurrent(out: *mut RawContext) { put(out, || cuda.context_current()) }
    fn cuCtxSetCurrent(context: RawContext) { cuda.context_set_current(context) }
    fn cuCtxPushCurrent_v2(context: RawContext) { cuda.context_push(context) }
    fn cuCtxPopCurrent_v2(out: *mut RawContext) { put_optional(out, cuda.context_pop()?) }
    fn cuCtxGetId(context: RawContext, out: *mut u64) { put(out, || cuda.context_id(context)) }
    fn cuCtxGetDevice(out: *mut i32) { put(out, || cuda.context_device()) }
    fn cuCtxGetDevice_v2(out: *mut i32, context: RawContext) { inside(cuda, context, || put(out, || cuda.context_device())) }
    fn cuCtxGetFlags(out: *mut u32) { put(out, || cuda.context_flags()) }
    fn cuCtxSetFlags(flags: u32) { cuda.context_set_flags(flags) }
    fn cuCtxSetLimit(limit: i32, value: usize) { cuda.context_set_limit(limit, value) }
    fn cuCtxSynchronize() { cuda.context_synchronize() }
    fn cuCtxSynchronize_v2(context: RawContext) { inside(cuda, context, || Ok(cuda.context_synchronize()?)) }
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) { put_optional(least, 0).and(put_optional(greatest, -5)) }
    fn cuFlushGPUDirectRDMAWrites(target: i32, scope: i32) { cuda.flush_rdma_writes(scope) }
}
