//! The driver's and NCCL's own names, for programs that link to them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::functions::Function;
use crate::offer_abi::Arguments;
use crate::trampolines::{Hook, enter};
use crate::{loader, thunks};

/// `CUDA_ERROR_NOT_INITIALIZED` and `ncclInternalError`, for a call when the process has no such function.
const ABSENT: i32 = 3;

/// Where the driver's functions are, once found. A process has one driver, which is then kept loaded.
static DRIVER: [AtomicUsize; Function::COUNT] = [const { AtomicUsize::new(0) }; Function::COUNT];

/// The places from which NCCL was called, as an open-addressed set. Each is above the slot of the thunk for its target.
static CALL_SITES: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];

/// Finds them all at once, so that no later free needs the loader's lock.
#[cold]
pub fn find_driver() {
    for function in Function::all().filter(|function| !function.is_nccl()) {
        let target = &DRIVER[usize::from(function.0)];
        if target.load(Acquire) == 0 {
            target.store(loader::keep(loader::original(function.name(), 0)), Release);
        }
    }
    loader::clear_error();
}

#[inline(always)]
fn in_driver(function: Function) -> usize {
    let target = &DRIVER[usize::from(function.0)];
    if target.load(Acquire) == 0 {
        find_driver();
    }
    target.load(Acquire)
}

/// A process may have several copies of NCCL, so each call goes to the one that its caller would have got. Asking the
/// loader can take a millisecond, so the answer is kept for each call site, and that copy stays loaded.
fn in_nccl(function: Function, caller: usize) -> usize {
    let places =
        || (0..16).map(|step| &CALL_SITES[(caller + usize::from(function.0) + step) % CALL_SITES.len()]);
    let words = places().map(|place| place.load(Acquire)).take_while(|&word| word != 0);
    let mut known =
        words.filter(|word| word / thunks::COUNT == caller).map(|word| thunks::held_in(word % thunks::COUNT));
    if let Some((_, target)) = known.find(|(held, _)| held.0 == function.0) {
        return target;
    }
    let target = loader::keep(loader::original(function.name(), caller));
    if let Some(slot) = (target != 0).then(|| thunks::slot_for(function, target)).flatten() {
        places()
            .any(|place| place.compare_exchange(0, caller * thunks::COUNT + slot, AcqRel, Acquire).is_ok());
    }
    target
}

struct Export<const FUNCTION: u8>;

impl<const FUNCTION: u8> Hook for Export<FUNCTION> {
    #[inline(always)]
    unsafe fn call(arguments: Arguments, caller: usize) -> i32 {
        let function = Function(FUNCTION);
        match if const { Function(FUNCTION).is_nccl() } {
            in_nccl(function, caller)
        } else {
            in_driver(function)
        } {
            0 => ABSENT,
            // SAFETY: the program called this function by its name, with these arguments.
            target => unsafe { function.call(target, arguments, caller) },
        }
    }
}

macro_rules! exports {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            enter!(Export<{ Function::named(stringify!($name).as_bytes()).expect("every export is in the table").0 }>)
        }
    )*};
}

exports! {
    cuMemFree cuMemFree_v2 cuMemFreeAsync cuMemFreeAsync_ptsz cuMemFreeHost cuMemHostUnregister cuMemUnmap
    cuIpcCloseMemHandle cuMemPoolDestroy cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2 cuCtxDestroy
    cuCtxDestroy_v2 cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 cuCtxDetach
    cuMemAlloc_v2 cuMemAllocPitch_v2 cuMemAllocAsync cuMemAllocAsync_ptsz cuMemCreate
    cuGetProcAddress cuGetProcAddress_v2
    cuDevicePrimaryCtxRetain
    cuMemGetInfo_v2 cuMemGetAddressRange_v2 cuPointerGetAttribute cuPointerGetAttributes cuPointerSetAttribute
    cuIpcGetMemHandle cuIpcOpenMemHandle cuIpcOpenMemHandle_v2

    ncclCommFinalize ncclCommDestroy ncclCommRevoke ncclCommAbort
    ncclCommRegister ncclCommDeregister ncclCommWindowRegister ncclCommWindowDeregister
    ncclGroupStart ncclGroupEnd ncclGroupSimulateEnd ncclSend ncclRecv ncclBcast
    ncclAllReduce ncclBroadcast ncclReduce ncclAllGather ncclReduceScatter ncclAlltoAll ncclGather ncclScatter
    ncclAllReduceConfig ncclBroadcastConfig ncclReduceConfig ncclAllGatherConfig ncclReduceScatterConfig
    ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig
}
