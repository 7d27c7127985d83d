//! `libdunnage_adopt.so`, which answers calls in the driver's and NCCL's place if a setting asks for that.

use std::ffi::CStr;
use std::mem::transmute;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::functions::Function;
use crate::loader;
use crate::offer_abi::{Answer, Entry};

/// It is loaded if any of these has a value. What the values mean is its own business.
const SETTINGS: [&CStr; 2] = [c"DUNNAGE_ZERO_COPY", c"DUNNAGE_IPC"];

const UNKNOWN: usize = 1;

/// Keeps the address of a function, or zero for none. Threads that race find the same.
#[inline(always)]
fn remembered(place: &AtomicUsize, find: impl FnOnce() -> usize) -> usize {
    if place.load(Acquire) == UNKNOWN {
        place.store(find(), Release);
    }
    place.load(Acquire)
}

#[inline(always)]
pub fn answer(function: Function) -> Option<Answer> {
    static ANSWERS: [AtomicUsize; Function::COUNT] = [const { AtomicUsize::new(UNKNOWN) }; Function::COUNT];
    let address = remembered(&ANSWERS[usize::from(function.0)], || ask(function));
    // SAFETY: it is zero, or what the entry point gave.
    unsafe { transmute::<usize, Option<Answer>>(address) }
}

#[cold]
fn ask(function: Function) -> usize {
    static ENTRY: AtomicUsize = AtomicUsize::new(UNKNOWN);
    // SAFETY: it is zero or the entry point, and the name is a C string.
    let answer = unsafe {
        transmute::<usize, Option<Entry>>(remembered(&ENTRY, load))
            .and_then(|entry| entry(function.name().as_ptr()))
    };
    answer.map_or(0, |answer| answer as usize)
}

/// A rank that went on without it would hang the others, so that ends the process.
fn load() -> usize {
    // SAFETY: the name is a C string, and so is the value if there is one.
    let is_set =
        |name: &CStr| unsafe { libc::getenv(name.as_ptr()).as_ref() }.is_some_and(|&first| first != 0);
    if !SETTINGS.into_iter().any(is_set) {
        return 0;
    }
    loader::beside_us(c"libdunnage_adopt.so", c"dunnage_adopt_v1").unwrap_or_else(|| {
        let message =
            c"dunnage: %s. Keep libdunnage_adopt.so beside libdunnage_hooks.so, as ffi/install.sh does.\n";
        // SAFETY: the format takes one C string, which the failed call has left.
        unsafe {
            dprintf(libc::STDERR_FILENO, message.as_ptr(), libc::dlerror());
            libc::_exit(1)
        }
    })
}

unsafe extern "C" {
    fn dprintf(descriptor: i32, format: *const std::ffi::c_char, ...) -> i32;
}
