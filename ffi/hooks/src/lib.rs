//! `libdunnage_hooks.so`: preloaded, it tells every copy of dunnage in the process of the calls that free, and of
//! the allocations that run out of memory. If a setting asks for it, it also offers calls to the [adopter].
//!
//! A program reaches the driver in three ways. It links to a function, and gets one of our [exports]; or it asks
//! `dlsym` or `cuGetProcAddress`, as the CUDA runtime does, and gets one of our [thunks] for the address that those
//! return. Every other function is reached as if we were not here.
//!
//! Nothing here has a constructor, a destructor, a lock, a thread-local or an allocation, so it works before `main`,
//! at exit, after a fork and inside the loader.
//!
//! `dlsym` passes other names on by a jump, which keeps `RTLD_NEXT` right for everyone. The interface to dunnage is in
//! `src/sys/frees/abi.rs` and never changes, so releases can be mixed. Only `libdunnage_adopt.so`, which is loaded from
//! the same folder, must be of the same release.

#[cfg(not(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("the hooks library needs Linux with glibc, on x86-64 or aarch64");

#[path = "../../../src/sys/frees/abi.rs"]
mod abi;
mod adopter;
mod exports;
mod functions;
mod loader;
#[path = "../../../src/sys/frees/offer_abi.rs"]
mod offer_abi;
mod subscribers;
mod thunks;
mod trampolines;
