//! The default pools, and the entry points that PyTorch and CuPy call.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::{Mutex, PoisonError};

use dunnage::{AllocOptions, PoolOptions, Result};

use crate::args::{self, Out};
use crate::call::{self, call, dunnage_status};
use crate::handle;
use crate::owner::in_pool_of;
use crate::pool::{self, dunnage_pool};

/// The handle of each device's default pool. Taken before the table of handles, and never held over a driver call.
static DEFAULT_POOLS: Mutex<BTreeMap<c_int, usize>> = Mutex::new(BTreeMap::new());

fn default_pool(device: c_int) -> Result<*mut dunnage_pool> {
    let pools = || DEFAULT_POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    let open = |pools: &BTreeMap<c_int, usize>| {
        pools.get(&device).map(|&pool| pool as *mut dunnage_pool).filter(|&pool| handle::get(pool).is_ok())
    };
    let known = open(&pools());
    if let Some(pool) = known {
        if handle::get(pool).is_ok_and(|object| !object.pool.device().context().is_lost()) {
            return Ok(pool);
        }
        let _unless_another_thread_has = pool::give_up(pool);
    }
    let made = call::device(device)
        .and_then(|device| pool::create(&device, PoolOptions::for_frameworks(&device)))?;
    let mut pools = pools();
    let Some(other) = open(&pools) else {
        pools.insert(device, made as usize);
        return Ok(made);
    };
    drop(pools);
    handle::remove(made).map(|_| other)
}

/// These entry points return no status, so a failure is logged too.
pub(crate) fn log_failure(status: dunnage_status) {
    if status != 0 {
        // SAFETY: the message is always a string.
        tracing::error!("{}", unsafe { CStr::from_ptr(call::last_message()) }.to_string_lossy());
    }
}

fn or_null(allocate: impl FnOnce() -> Result<usize>) -> *mut c_void {
    let mut address = 0;
    log_failure(call(|| allocate().map(|allocated| address = allocated)));
    address as _
}

/// A device's default pool, which the entry points below use and the DUNNAGE_* settings shape. It is made on first
/// use, and again after it is destroyed or given up. After a reset of the device, the old one is given up here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_default_pool(device: c_int, out: *mut *mut dunnage_pool) -> dunnage_status {
    call(|| Out::new(out, "out")?.put(default_pool(device)?))
}

/// For PyTorch's MemPool: dunnage_alloc_async on the default pool. Before the pool grows, it gives the stream a fraction
/// of a second to finish with the chunks that the new one replaces. A failure gives NULL. This pair is not safe as the whole
/// allocator, which must also hear of record_stream and throw: use the Python package's dunnage.torch.install.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_torch_alloc(
    bytes: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    let options = AllocOptions::new().patient();
    or_null(|| {
        handle::get(default_pool(device)?)?.pool.alloc_raw_on_with(bytes, args::stream(stream), &options)
    })
}

/// For PyTorch: dunnage_free_async. If more than the pool's `max_idle` is idle then, it waits for the stream and gives
/// that back, because PyTorch expects other allocators to find what it has let go of.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_torch_free(
    ptr: *mut c_void,
    bytes: usize,
    device: c_int,
    stream: *mut c_void,
) {
    let _ = (bytes, device);
    log_failure(call(|| in_pool_of(ptr, |pool, address| pool.hand_back(address, args::stream(stream)))));
}

/// For CuPy's CFunctionAllocator: dunnage_alloc on `pool`, or on the default pool if that is NULL. A failure gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_cupy_alloc(pool: *mut dunnage_pool, bytes: usize, device: c_int) -> *mut c_void {
    or_null(|| handle::get(if pool.is_null() { default_pool(device)? } else { pool })?.pool.alloc_raw(bytes))
}

/// For CuPy, whose collector frees on any thread: dunnage_free, which leaves every capture valid. The memory is set
/// aside, and once that comes to 32 MiB, a free waits for the device and makes all of it available.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_cupy_free(pool: *mut dunnage_pool, ptr: *mut c_void, device: c_int) {
    let _ = (pool, device);
    log_failure(call(|| in_pool_of(ptr, |pool, address| pool.put_off_free(address))));
}
