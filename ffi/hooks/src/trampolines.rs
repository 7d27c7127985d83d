//! The two things that need assembly: knowing a function's caller, and not becoming `dlsym`'s.
//!
//! `dlsym` gives `RTLD_NEXT` and `RTLD_DEFAULT` their meaning by its return address. So ours only asks
//! [`route`] where to go, and jumps there with the arguments and the return address as they came. The
//! return address is also passed as a third argument.

use std::arch::naked_asm;

use crate::loader::route;
use crate::offer_abi::Arguments;

/// What a hooked function does.
pub trait Hook {
    /// # Safety
    /// The arguments are valid for that function.
    unsafe fn call(arguments: Arguments, caller: usize) -> i32;
}

/// Where [`enter`] jumps to. No hooked function takes a floating-point argument, so the first such register is free to
/// carry the return address.
#[allow(clippy::too_many_arguments, reason = "these are the hooked function's")]
pub unsafe extern "C" fn entered<H: Hook>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
    i: usize,
    j: usize,
    k: usize,
    l: usize,
    m: usize,
    n: usize,
    caller: f64,
) -> i32 {
    // SAFETY: they are what the program passed.
    unsafe { H::call([a, b, c, d, e, f, g, h, i, j, k, l, m, n], caller.to_bits() as usize) }
}

/// The body of a naked function that is this hook.
#[cfg(target_arch = "x86_64")]
macro_rules! enter {
    ($hook:ty) => {
        std::arch::naked_asm!("endbr64", "movq xmm0, qword ptr [rsp]", "jmp {}", sym crate::trampolines::entered::<$hook>)
    };
}

/// The body of a naked function that is this hook.
#[cfg(target_arch = "aarch64")]
macro_rules! enter {
    ($hook:ty) => {
        std::arch::naked_asm!("hint #34", "fmov d0, x30", "b {}", sym crate::trampolines::entered::<$hook>)
    };
}

pub(crate) use enter;

#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym() {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {route}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "mov rdx, [rsp + 24]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        route = sym route,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym() {
    naked_asm!(
        ".cfi_startproc",
        "hint #34", // bti c
        "stp x29, x30, [sp, #-32]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x29, -32",
        ".cfi_offset x30, -24",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "bl {route}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "mov x2, x30",
        "br x16",
        ".cfi_endproc",
        route = sym route,
    )
}
