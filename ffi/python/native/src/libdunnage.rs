//! The part of `dunnage.h` that the adapters call.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

pub type Status = i32;
pub type Pointer = *mut c_void;

pub const OK: Status = 0;
pub const OUT_OF_MEMORY: Status = 7;
pub const LIMIT_REACHED: Status = 8;

unsafe extern "C" {
    pub safe fn dunnage_last_error() -> *const c_char;
    pub fn dunnage_default_pool(device: c_int, out: *mut Pointer) -> Status;
    pub fn dunnage_pool_trim(pool: Pointer, keep_bytes: usize) -> Status;
    pub fn dunnage_mark_used(ptr: Pointer, stream: Pointer) -> Status;
    pub fn dunnage_query_buffer(ptr: Pointer, out: *mut usize) -> Status;
    pub fn dunnage_torch_alloc(bytes: usize, device: c_int, stream: Pointer) -> Pointer;
    fn dunnage_alloc_async(pool: Pointer, bytes: usize, stream: Pointer, out: *mut Pointer) -> Status;
    fn dunnage_free_async(ptr: Pointer, stream: Pointer) -> Status;
    fn dunnage_cupy_free(pool: Pointer, ptr: Pointer, device: c_int);
}

/// A buffer in stream order, from `pool` or, if that is null, from the device's default pool.
pub unsafe fn alloc(
    mut pool: Pointer,
    device: c_int,
    bytes: usize,
    stream: Pointer,
) -> Result<Pointer, Status> {
    let check = |status| if status == OK { Ok(()) } else { Err(status) };
    if pool.is_null() {
        check(dunnage_default_pool(device, &raw mut pool))?;
    }
    let mut ptr = null_mut();
    check(dunnage_alloc_async(pool, bytes, stream, &raw mut ptr))?;
    Ok(ptr)
}

/// Frees a buffer after the work of `stream`. Without one, or if that fails, the buffer is set aside until the next wait
/// for the device, which is right whatever uses it.
pub unsafe fn free(ptr: Pointer, stream: Option<Pointer>) {
    if stream.is_none_or(|stream| dunnage_free_async(ptr, stream) != OK) {
        dunnage_cupy_free(null_mut(), ptr, 0);
    }
}
