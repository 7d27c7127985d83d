//! Calls that the preloaded library offers to us, and the driver and NCCL as they are behind it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use super::offer_abi::{Offer, invoke};
use super::{Frees, PROCESS, preload};
use crate::Result;
use crate::sys::library::code_of;
use crate::sys::sealed::Sealed;
use crate::sys::{Cuda, CudaError, GdrApi, NcclApi, Platform, System, cuda};

impl Offer {
    /// Makes the call as the program asked for it.
    pub(crate) fn forward(&self) -> i32 {
        // SAFETY: an offer exists only while the program is making this call.
        unsafe { invoke(self.target, self.arguments) }
    }

    /// Makes the call with its first arguments replaced.
    ///
    /// # Safety
    /// They are valid for the function.
    pub(crate) unsafe fn forward_with(&self, first: &[usize]) -> i32 {
        let mut arguments = self.arguments;
        arguments[..first.len()].copy_from_slice(first);
        // SAFETY: the caller vouches for the new arguments, and the program for the rest.
        unsafe { invoke(self.target, arguments) }
    }

    /// Calls another function of the driver, past the hooks.
    ///
    /// # Safety
    /// The arguments are valid for it.
    pub(crate) unsafe fn call_driver(&self, name: &CStr, given: &[usize]) -> i32 {
        let mut arguments = self.arguments.map(|_| 0);
        arguments[..given.len()].copy_from_slice(given);
        // SAFETY: the name is a C string, and the caller vouches for the arguments.
        unsafe {
            match (self.find)(0, name.as_ptr()) {
                0 => CudaError::NOT_FOUND,
                function => invoke(function, arguments),
            }
        }
    }

    /// Whether a shared NCCL makes the call itself.
    pub(crate) fn is_from_nccl(&self) -> bool {
        static CALLERS: LazyLock<DashMap<usize, bool, FxBuildHasher>> = LazyLock::new(DashMap::default);
        let known = CALLERS.get(&self.caller).map(|known| *known);
        known.unwrap_or_else(|| {
            let is_nccl = code_of("libnccl").iter().any(|code| code.contains(&self.caller));
            CALLERS.insert(self.caller, is_nccl);
            is_nccl
        })
    }

    /// Finds the functions of the library that the call is for, past the hooks.
    pub(crate) fn neighbours(&self) -> impl Fn(&str) -> *mut c_void + use<> {
        finder(self.find, self.target)
    }

    /// The installed driver past the hooks, so that dunnage's own calls are not offered to it again. `None` until the
    /// program has initialised it.
    pub(crate) fn driver(&self) -> Option<Unhooked> {
        let mut context = 0usize;
        // SAFETY: the function writes one pointer.
        let status = unsafe { self.call_driver(c"cuCtxGetCurrent", &[&raw mut context as usize]) };
        (status == 0).then_some(Unhooked(self.find))
    }
}

type Find = unsafe extern "C" fn(usize, *const c_char) -> usize;

fn finder(find: Find, near: usize) -> impl Fn(&str) -> *mut c_void {
    // SAFETY: it takes any address, and the name is a C string.
    move |name| CString::new(name).map_or(0, |name| unsafe { find(near, name.as_ptr()) }) as *mut c_void
}

/// As [`System`], with a driver whose calls no hook sees. It hears of everyone else's frees.
pub(crate) struct Unhooked(Find);

impl Sealed for Unhooked {}

impl Platform for Unhooked {
    fn cuda(&self) -> Result<Arc<dyn Cuda>> {
        // SAFETY: the hooks library finds the driver's functions, and keeps it loaded.
        let driver = unsafe { cuda::Loaded::resolve(&finder(self.0, 0)) }?;
        preload::connect();
        Ok(Arc::new(driver))
    }

    fn nccl(&self, load: bool) -> Result<Arc<dyn NcclApi>> {
        System.nccl(load)
    }

    fn gdrcopy(&self) -> Result<Arc<dyn GdrApi>> {
        System.gdrcopy()
    }

    fn frees(&self) -> &Frees {
        &PROCESS
    }
}
