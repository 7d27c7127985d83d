//! CuPy's `CFunctionAllocator` in stream order. CuPy passes no stream, so each stream gets an allocator of its own, whose
//! parameter is a [`Source`].

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::libdunnage::{self, OK, Pointer, Status};

/// One thread's use of one stream. The allocator and each of its buffers hold a count.
pub struct Source {
    /// The handle of a pool and its device, or zero for the default pool of any device.
    pool: usize,
    device: c_int,
    stream: usize,
    thread: libc::pthread_t,
    /// Whether the stream is known to be alive.
    is_open: AtomicBool,
}

/// The failure when CuPy's current device is not the pool's. No status of libdunnage is negative.
const OTHER_DEVICE: Status = -1;

thread_local! {
    static FAILURE: Cell<Status> = const { Cell::new(OK) };
}

/// A source for this thread, which keeps the stream alive until it calls `cupy_close`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupy_open(pool: usize, device: c_int, stream: usize) -> *const Source {
    Arc::into_raw(Arc::new(Source {
        pool,
        device,
        stream,
        thread: libc::pthread_self(),
        is_open: true.into(),
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupy_close(source: *const Source) {
    Arc::from_raw(source).is_open.store(false, Relaxed);
}

/// A failure gives null, and `cupy_failure` then has its status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupy_alloc(source: *const Source, bytes: usize, device: c_int) -> Pointer {
    let Source { pool, stream, .. } = *source;
    let is_on_device = pool == 0 || device == (*source).device;
    (if is_on_device {
        libdunnage::alloc(pool as Pointer, device, bytes, stream as Pointer)
    } else {
        Err(OTHER_DEVICE)
    })
    .inspect(|_| Arc::increment_strong_count(source))
    .inspect_err(|&status| FAILURE.set(status))
    .unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
pub extern "C" fn cupy_failure() -> Status {
    FAILURE.get()
}

/// Another thread does not touch the stream: its owner may be beginning a capture, which would crash the driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupy_free(source: *const Source, ptr: Pointer, _device: c_int) {
    let source = Arc::from_raw(source);
    let is_ours = source.thread == libc::pthread_self() && source.is_open.load(Relaxed);
    libdunnage::free(ptr, is_ours.then_some(source.stream as Pointer));
}
