//! Someone else's allocation has run out of memory, so the pools give back what they have idle.
//!
//! If that is not enough for `cuMemAlloc`, `cuMemAllocPitch` or `cuMemCreate`, it waits for the work on chunks that
//! were freed in stream order, by events alone. `cuMemAllocAsync` never waits.

use crate::runtime::Shared;
use crate::sync::Thread;
use crate::sys::cuda::abi;
use crate::sys::frees::{Afterwards, Call};
use crate::sys::is_called_from;

/// Gives a result if the allocation is worth another try.
pub(super) fn relieve(runtime: &Shared, call: Call) -> Option<Afterwards> {
    // A pool that is growing, in the driver or in a registrar's callback, makes room by its own rules.
    if Thread::current().calls > 0 || runtime.pools.is_empty() {
        return None;
    }
    // NCCL cannot be asked to deregister from within itself, and the GPU may be waiting for its threads.
    let is_in_nccl = is_called_from("libnccl");
    if is_in_nccl && !runtime.communicators.is_empty() {
        return None;
    }
    let site = match call.location() {
        None => Some(runtime.cache.devices.cuda.context_device().ok()? as usize),
        Some(location) => (location.kind == abi::LOCATION_DEVICE).then_some(location.id as usize),
    };
    let has_pools = runtime.pools.relieve_for_outsider(site, call.detail == 1 && !is_in_nccl);
    has_pools.then(|| Box::new(|_| ()) as Afterwards)
}
