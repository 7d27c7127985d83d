//! Fences.

use std::ffi::{c_int, c_void};

use dunnage::{Device, Fence, Result};

use crate::args::{self, Out};
use crate::call::{self, call, dunnage_status, runtime};
use crate::handle;

/// A release fence that can be polled.
pub struct dunnage_fence(Fence);

/// The device in the thread's own context if that is on it, as that is whose default stream the caller means.
fn device_here(ordinal: c_int) -> Result<Device> {
    let (runtime, cuda) = (runtime()?, runtime()?.cuda());
    if cuda.context_device() != Ok(ordinal) {
        return call::device(ordinal);
    }
    // SAFETY: a current context is live, and a fence checks that it still is before each use.
    unsafe { runtime.device_in(cuda.context_current()?, ()) }
}

/// Waits until all that a stream has queued is visible to a reader outside it, such as a NIC or MPI. It waits for no
/// other stream, but for those that CUDA itself puts before this one. A capturing stream is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_fence_release(device: c_int, stream: *mut c_void) -> dunnage_status {
    call(|| device_here(device)?.fence_release(args::stream(stream)))
}

/// Makes what a NIC or the CPU has finished writing visible to a device's later kernels. It waits for no kernel.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_fence_acquire(device: c_int) -> dunnage_status {
    call(|| device_here(device)?.fence_acquire().map(drop))
}

/// As dunnage_fence_release, but it queues the fence and does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_fence_create(
    device: c_int,
    stream: *mut c_void,
    out: *mut *mut dunnage_fence,
) -> dunnage_status {
    call(|| {
        let out = Out::new(out, "out")?;
        out.put(handle::insert(dunnage_fence(Fence::release(&device_here(device)?, args::stream(stream))?))?)
    })
}

/// Whether a fence has passed. This never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_fence_has_passed(
    fence: *mut dunnage_fence,
    out: *mut c_int,
) -> dunnage_status {
    call(|| Out::new(out, "out")?.put(handle::peek(fence)?.0.has_passed()?.into()))
}

/// Waits until a fence has passed.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_fence_wait(fence: *mut dunnage_fence) -> dunnage_status {
    call(|| handle::get(fence)?.0.wait())
}

/// Ends a fence, whether or not it has passed.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_fence_destroy(fence: *mut dunnage_fence) -> dunnage_status {
    call(|| handle::remove(fence).map(drop))
}
