//! PyTorch's whole allocator, on the default pools.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::c10;
use crate::libdunnage::{self, OK, Pointer};

struct Book {
    /// The devices that PyTorch has allocated on.
    devices: BTreeSet<c_int>,
    /// The streams that `record_stream` has named for each live buffer.
    users: BTreeMap<usize, BTreeSet<usize>>,
}

/// It is never held over a call into libdunnage.
fn book() -> MutexGuard<'static, Book> {
    static BOOK: Mutex<Book> = Mutex::new(Book { devices: BTreeSet::new(), users: BTreeMap::new() });
    BOOK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Not inlined, so that the frame of `torch_alloc` has nothing to clean up: see [`c10::throw`].
#[inline(never)]
unsafe fn alloc(bytes: usize, device: c_int, stream: Pointer) -> Result<Pointer, c10::Exception> {
    book().devices.insert(device);
    let ptr = libdunnage::dunnage_torch_alloc(bytes, device, stream);
    if !ptr.is_null() {
        return Ok(ptr);
    }
    // That entry point keeps the pool small while PyTorch runs ahead of the GPU, but gives no status.
    libdunnage::alloc(null_mut(), device, bytes, stream).map_err(|status| c10::Exception::of(status))
}

/// PyTorch does not look for null, so a failure is thrown.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn torch_alloc(bytes: usize, device: c_int, stream: Pointer) -> Pointer {
    match alloc(bytes, device, stream) {
        Ok(ptr) => ptr,
        Err(exception) => c10::throw(exception),
    }
}

/// PyTorch's promise covers the stream's work up to the free, so the mark is made then. It also reports tensors that
/// other libraries allocated, whose frees never come here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn torch_record_stream(ptr: Pointer, stream: Pointer) {
    let mut info = [0; 32];
    info[0] = size_of_val(&info);
    if libdunnage::dunnage_query_buffer(ptr, info.as_mut_ptr()) == OK {
        book().users.entry(ptr as usize).or_default().insert(stream as usize);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn torch_free(ptr: Pointer, _bytes: usize, _device: c_int, stream: Pointer) {
    let (users, devices) = {
        let mut book = book();
        (book.users.remove(&(ptr as usize)).unwrap_or_default(), book.devices.len())
    };
    // The default streams of all devices have the handle null, so among several it is unknown whose was meant.
    let is_marked = (devices == 1 || !users.contains(&0))
        && users.into_iter().all(|user| libdunnage::dunnage_mark_used(ptr, user as Pointer) == OK);
    libdunnage::free(ptr, is_marked.then_some(stream));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn torch_empty_cache() {
    let devices = book().devices.clone();
    for device in devices {
        let mut pool = null_mut();
        if libdunnage::dunnage_default_pool(device, &raw mut pool) == OK {
            libdunnage::dunnage_pool_trim(pool, 0);
        }
    }
}
