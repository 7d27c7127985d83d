//! Subscribing to `libdunnage_hooks.so`, if the process has it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;

use super::abi::Subscriber;
use super::{HookSource, PROCESS, after, before};
use crate::sys::library::{Shared, keep_loaded};

type Subscribe = unsafe extern "C" fn(*const Subscriber) -> c_int;
type Gap = unsafe extern "C" fn() -> *const c_char;

static SUBSCRIBER: Subscriber = Subscriber { before, after };

/// It takes no lock of ours, as it takes the loader's and may run in a library's constructor.
pub(in crate::sys) fn connect() {
    if PROCESS.source().is_some() {
        return;
    }
    let symbol = Shared::global().symbol("dunnage_hooks_subscribe_v1");
    // SAFETY: the symbol is null, or has this signature for good.
    let Some(subscribe) = (unsafe { transmute::<*mut c_void, Option<Subscribe>>(symbol) }) else { return };
    keep_loaded(before as *const () as usize);
    // SAFETY: the subscriber is static, and its library can no longer be unloaded.
    if unsafe { subscribe(&SUBSCRIBER) } == 0 {
        PROCESS.set_source(HookSource::Preload);
    }
}

/// A function whose calls can pass the preloaded library unseen.
pub(crate) fn gap() -> Option<String> {
    let symbol = Shared::global().symbol("dunnage_hooks_gap_v1");
    // SAFETY: the symbol is null or has this signature for good, and the function gives null or a static string.
    unsafe {
        let name = transmute::<*mut c_void, Option<Gap>>(symbol)?();
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// `cuMemFree` as the CUDA runtime finds it: through `cuGetProcAddress`.
pub(crate) fn fetch_free() -> Option<unsafe extern "C" fn(usize) -> c_int> {
    type Free = unsafe extern "C" fn(usize) -> c_int;
    type Fetch = unsafe extern "C" fn(*const c_char, *mut Option<Free>, c_int, u64, *mut c_int) -> c_int;
    let symbol = Shared::loaded("libcuda.so.1")?.symbol("cuGetProcAddress_v2");
    let (mut free, mut status) = (None, 0);
    // SAFETY: these are the signatures of the two functions in CUDA 12.0, and the outputs are our own.
    unsafe {
        let fetch = transmute::<*mut c_void, Option<Fetch>>(symbol)?;
        fetch(c"cuMemFree".as_ptr(), &raw mut free, 12000, 0, &raw mut status);
    }
    free
}
