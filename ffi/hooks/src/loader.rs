//! Asking the dynamic loader, and answering `dlsym` for the names that are hooked.

use std::ffi::{CStr, c_char, c_void};
use std::mem::{MaybeUninit, transmute};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Dl_info, RTLD_DEFAULT, RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};

use crate::functions::Function;
use crate::thunks;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> usize;

/// The first version of `dlsym`, which every glibc has.
const VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// glibc's own.
fn libc_dlsym() -> Dlsym {
    // SAFETY: the arguments are C strings.
    let find = |handle| unsafe { libc::dlvsym(handle, c"dlsym".as_ptr(), VERSION.as_ptr()) };
    // glibc comes after us, unless the program links to it first.
    let found = Some(find(RTLD_NEXT)).filter(|found| !found.is_null()).unwrap_or_else(|| find(RTLD_DEFAULT));
    // SAFETY: this is `dlsym`, which the library links to, so it is there.
    unsafe { transmute::<*mut c_void, Dlsym>(found) }
}

/// The one that the program would call without us, which may be another interposer's.
fn next_dlsym() -> Dlsym {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if NEXT.load(Relaxed) == 0 {
        let libc = libc_dlsym();
        // SAFETY: the name is a C string.
        let next = unsafe { libc(RTLD_NEXT, c"dlsym".as_ptr()) };
        NEXT.store(if next == 0 { libc as usize } else { next }, Relaxed);
    }
    // SAFETY: it is the address of a `dlsym`.
    unsafe { transmute::<usize, Dlsym>(NEXT.load(Relaxed)) }
}

/// Looks up on our own behalf. The result is kept from being a tail call, which would make it our caller's.
fn look_up(handle: *mut c_void, name: &CStr) -> usize {
    // SAFETY: the handle is a pseudo-handle, one that we hold, or the program's, and the name is a C string.
    std::hint::black_box(unsafe { libc_dlsym()(handle, name.as_ptr()) })
}

fn library_at(address: usize) -> Option<Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: dladdr takes any address, and fills `info` if it succeeds.
    unsafe { (libc::dladdr(address as *const c_void, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

pub fn is_ours(address: usize) -> bool {
    let base = |address| library_at(address).map(|library| library.dli_fbase);
    base(address) == base(library_at as *const () as usize)
}

/// A handle, if the library is loaded.
fn open_loaded(file: *const c_char) -> Option<*mut c_void> {
    // SAFETY: the name is a C string, and nothing is loaded, so no initialiser runs.
    Some(unsafe { libc::dlopen(file, RTLD_LAZY | RTLD_NOLOAD) }).filter(|handle| !handle.is_null())
}

/// Keeps the library at `address` loaded, and returns the address.
pub fn keep(address: usize) -> usize {
    library_at(address).and_then(|library| open_loaded(library.dli_fname));
    address
}

pub fn clear_error() {
    // SAFETY: it has no precondition.
    unsafe { libc::dlerror() };
}

/// A function of a library that is loaded, unless it is ours.
fn within(file: *const c_char, name: &CStr) -> Option<usize> {
    let handle = open_loaded(file)?;
    let found = look_up(handle, name);
    // SAFETY: this undoes our own open, and whoever loaded the library still has it.
    unsafe { libc::dlclose(handle) };
    (found != 0 && !is_ours(found)).then_some(found)
}

fn within_library_at(address: usize, name: &CStr) -> Option<usize> {
    within(library_at(address)?.dli_fname, name)
}

fn within_usual(name: &CStr) -> Option<usize> {
    within(
        if name.to_bytes().starts_with(b"nccl") { c"libnccl.so.2" } else { c"libcuda.so.1" }.as_ptr(),
        name,
    )
}

/// The function that code at `caller` would reach without us, or zero: the next in the global scope, or one in a
/// library that was loaded with `RTLD_LOCAL`.
pub fn original(name: &CStr, caller: usize) -> usize {
    Some(look_up(RTLD_NEXT, name))
        .filter(|&found| found != 0)
        .or_else(|| within_library_at(caller, name))
        .or_else(|| within_usual(name))
        .unwrap_or(0)
}

/// An [offer](crate::offer_abi::Offer)'s `find`.
///
/// # Safety
/// `name` is a C string.
pub unsafe extern "C" fn find(near: usize, name: *const c_char) -> usize {
    // SAFETY: the caller vouches for it.
    let name = unsafe { CStr::from_ptr(name) };
    let found = within_library_at(near, name).or_else(|| within_usual(name)).map_or(0, keep);
    clear_error();
    found
}

/// Loads a library from our own folder for good, and finds a function in it. `$ORIGIN` would name another folder under a
/// sanitizer, which makes the call for us.
pub fn beside_us(file: &CStr, name: &CStr) -> Option<usize> {
    let mut path = [0; libc::PATH_MAX as usize];
    // SAFETY: the loader's name for us is a C string, the path is cut to fit, and the library has no initialiser.
    let handle = unsafe {
        let ours = CStr::from_ptr(library_at(library_at as *const () as usize)?.dli_fname);
        let folder = ours.to_bytes().iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        libc::snprintf(
            path.as_mut_ptr(),
            path.len(),
            c"%.*s%s".as_ptr(),
            folder as i32,
            ours.as_ptr(),
            file.as_ptr(),
        );
        libc::dlopen(path.as_ptr(), libc::RTLD_NOW)
    };
    (!handle.is_null()).then(|| look_up(handle, name)).filter(|&found| found != 0)
}

/// Whether a program that links to `name` gets the driver's, NCCL's or glibc's function without passing ours.
pub fn is_behind_original(name: &CStr) -> bool {
    let first = look_up(RTLD_DEFAULT, name);
    let is_first_in =
        |file: &CStr| open_loaded(file.as_ptr()).is_some_and(|library| first == look_up(library, name));
    let is_behind = first == 0
        || first == libc_dlsym() as usize
        || [c"libcuda.so.1", c"libnccl.so.2"].into_iter().any(is_first_in);
    clear_error();
    is_behind
}

/// Where a call of `dlsym` goes on.
///
/// # Safety
/// `name` is null or a C string.
pub unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char) -> usize {
    // SAFETY: the caller vouches for it.
    let function = (!name.is_null()).then(|| Function::named(unsafe { CStr::from_ptr(name) }.to_bytes()));
    match function.flatten() {
        // What comes after a caller that is before us is our export, and one after us was called by it.
        Some(_) if handle == RTLD_NEXT => next_dlsym() as usize,
        Some(_) => hooked_dlsym as *const () as usize,
        None => next_dlsym() as usize,
    }
}

/// Whether the code at `caller` is UCX's, which looks the driver's functions up in order to patch their code. It must get
/// the driver's own, which every call reaches, ours too. It cannot patch ours, and then caches no GPU registration at all.
fn is_patcher(caller: usize) -> bool {
    library_at(caller).is_some_and(|library| {
        // SAFETY: the loader's name for a library is a C string.
        let path = unsafe { CStr::from_ptr(library.dli_fname) }.to_bytes();
        path.rsplit(|&byte| byte == b'/').next().is_some_and(|file| file.starts_with(b"libucm"))
    })
}

unsafe extern "C" fn hooked_dlsym(handle: *mut c_void, name: *const c_char, caller: usize) -> usize {
    // SAFETY: `route` has read it as a C string, and the handle is the program's.
    let (name, found) = unsafe { (CStr::from_ptr(name), next_dlsym()(handle, name)) };
    let Some(function) = Function::named(name.to_bytes()) else { return found };
    match is_ours(found).then(|| original(name, caller)) {
        // A program that probes for CUDA or NCCL must not find them in us. This sets the error for `dlerror` too.
        Some(0) => look_up(RTLD_NEXT, name),
        behind_ours if is_patcher(caller) => behind_ours.unwrap_or(found),
        _ => thunks::wrap(function, found),
    }
}
