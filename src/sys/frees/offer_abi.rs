//! The C interface between `libdunnage_hooks.so` and `libdunnage_adopt.so`, which it loads from its own folder. Both
//! compile this file. They are installed together, so a change needs only a new name for the entry point.

use std::ffi::c_char;

/// A call's integer arguments: as many as x86-64's six registers and an IPC handle on its stack. No hooked function has
/// more, and passing on ones that a function does not have is harmless on both processors.
pub(crate) type Arguments = [usize; 14];

/// A call of the program's that has not been made yet.
#[repr(C)]
pub struct Offer {
    pub(crate) arguments: Arguments,
    /// The function that the program would have reached without the hooks.
    pub(crate) target: usize,
    /// The address that the call returns to.
    pub(crate) caller: usize,
    /// Finds the driver's or NCCL's own function of a name, in the library at `near` if that has one, or gives zero.
    pub(crate) find: unsafe extern "C" fn(near: usize, name: *const c_char) -> usize,
}

/// Makes the call, or does something in its place, and gives its result.
pub type Answer = unsafe extern "C" fn(offer: &Offer) -> i32;

/// `dunnage_adopt_v1`: what answers the calls of a hooked function, if anything does.
#[allow(dead_code, reason = "only the hooks library calls it")]
pub(crate) type Entry = unsafe extern "C" fn(name: *const c_char) -> Option<Answer>;

/// # Safety
/// `target` is a function that returns an `int`, and `arguments` are valid for it.
#[inline(always)]
pub(crate) unsafe fn invoke(target: usize, [a, b, c, d, e, f, g, h, i, j, k, l, m, n]: Arguments) -> i32 {
    type W = usize;
    type Target = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> i32;
    // SAFETY: the caller vouches for both.
    unsafe { std::mem::transmute::<usize, Target>(target)(a, b, c, d, e, f, g, h, i, j, k, l, m, n) }
}
