//! The driver's functions, found through the preloaded library or behind its back.

use std::ffi::{CStr, c_char, c_void};
use std::mem::{transmute, transmute_copy};

use anyhow::{Result, ensure};
use dunnage::sys::CudaError;
use dunnage::sys::cuda::{RawStream, abi};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Fetch = unsafe extern "C" fn(*const c_char, *mut usize, i32, u64, *mut i32) -> i32;

#[derive(Clone, Copy)]
pub struct Functions {
    alloc_async: unsafe extern "C" fn(*mut usize, usize, RawStream) -> i32,
    free_async: unsafe extern "C" fn(usize, RawStream) -> i32,
    free: unsafe extern "C" fn(usize) -> i32,
    attribute: unsafe extern "C" fn(*mut u64, i32, usize) -> i32,
}

/// # Safety
/// `F` is the type of the function `name` in CUDA 12.0.
unsafe fn fetched<F>(fetch: Fetch, name: &CStr) -> Result<F> {
    let (mut address, mut status) = (0, 0);
    // SAFETY: the outputs are our own.
    let code = unsafe { fetch(name.as_ptr(), &mut address, 12000, 0, &mut status) };
    ensure!(code == 0 && address != 0, "the driver has no {name:?}");
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { transmute_copy(&address) })
}

impl Functions {
    pub fn as_the_runtime_finds_them() -> Result<Self> {
        Self::through(libc::dlsym)
    }

    /// A versioned lookup gives glibc's own `dlsym`.
    pub fn bare() -> Result<Self> {
        let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
        // SAFETY: the arguments are C strings.
        let dlsym = unsafe { libc::dlvsym(libc::RTLD_DEFAULT, c"dlsym".as_ptr(), version.as_ptr()) };
        ensure!(!dlsym.is_null(), "it needs glibc");
        // SAFETY: this is `dlsym`.
        Self::through(unsafe { transmute::<*mut c_void, Dlsym>(dlsym) })
    }

    fn through(dlsym: Dlsym) -> Result<Self> {
        // SAFETY: the driver is loaded already, and the types are those of its functions.
        unsafe {
            let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
            let fetch = dlsym(driver, c"cuGetProcAddress_v2".as_ptr());
            ensure!(!driver.is_null() && !fetch.is_null(), "the driver has no cuGetProcAddress_v2");
            let fetch = transmute::<*mut c_void, Fetch>(fetch);
            Ok(Self {
                alloc_async: fetched(fetch, c"cuMemAllocAsync")?,
                free_async: fetched(fetch, c"cuMemFreeAsync")?,
                free: fetched(fetch, c"cuMemFree")?,
                attribute: fetched(fetch, c"cuPointerGetAttribute")?,
            })
        }
    }

    pub fn churn(&self, stream: RawStream) -> bool {
        let mut address = 0;
        // SAFETY: the stream is live, and the memory is never used.
        unsafe {
            (self.alloc_async)(&mut address, 1 << 20, stream) == 0 && (self.free_async)(address, stream) == 0
        }
    }

    pub fn is_refused(&self, interior: usize) -> bool {
        // SAFETY: no allocation starts there, so nothing is freed.
        unsafe { (self.free)(interior) == CudaError::INVALID_VALUE }
    }

    pub fn has_id(&self, address: usize) -> bool {
        let mut id = 0;
        // SAFETY: the output is our own.
        unsafe { (self.attribute)(&mut id, abi::POINTER_BUFFER_ID, address) == 0 }
    }
}
