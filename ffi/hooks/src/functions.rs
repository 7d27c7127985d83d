//! The functions that are hooked, and what a hook does around each.

use std::ffi::{CStr, c_char};

use crate::abi::{Kind, OUT_OF_MEMORY, location_in};
use crate::offer_abi::{Arguments, Offer, invoke};
use crate::{adopter, loader, subscribers, thunks};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: usize = 2;

#[derive(Clone, Copy)]
enum Role {
    Tell(Kind),
    /// It allocates on the current device.
    Allocate {
        may_wait: bool,
    },
    /// `cuMemCreate(&handle, bytes, &prop, flags)`.
    Create,
    /// `cuGetProcAddress(name, &function, version, flags, ...)`.
    Fetch,
    /// It is hooked only for the adopter, which is offered the calls of every role.
    Pass,
}

const ALL: &[(&CStr, Role)] = {
    use Kind::*;
    use Role::*;
    &[
        // Its address has only 32 bits, so it names nothing.
        (c"cuMemFree", Tell(Release)),
        (c"cuMemFree_v2", Tell(Free)),
        (c"cuMemFreeAsync", Tell(FreeAsync)),
        (c"cuMemFreeAsync_ptsz", Tell(FreeAsyncPerThread)),
        (c"cuMemFreeHost", Tell(FreeHost)),
        (c"cuMemHostUnregister", Tell(FreeHost)),
        (c"cuMemUnmap", Tell(Unmap)),
        (c"cuIpcCloseMemHandle", Tell(IpcClose)),
        (c"cuMemPoolDestroy", Tell(PoolDestroy)),
        (c"cuDevicePrimaryCtxReset", Tell(ContextReset)),
        (c"cuDevicePrimaryCtxReset_v2", Tell(ContextReset)),
        (c"cuCtxDestroy", Tell(ContextDestroy)),
        (c"cuCtxDestroy_v2", Tell(ContextDestroy)),
        (c"cuDevicePrimaryCtxRelease", Tell(Release)),
        (c"cuDevicePrimaryCtxRelease_v2", Tell(Release)),
        (c"cuCtxDetach", Tell(Release)),
        (c"cuMemAlloc_v2", Allocate { may_wait: true }),
        (c"cuMemAllocPitch_v2", Allocate { may_wait: true }),
        (c"cuMemAllocAsync", Allocate { may_wait: false }),
        (c"cuMemAllocAsync_ptsz", Allocate { may_wait: false }),
        (c"cuMemCreate", Create),
        (c"cuGetProcAddress", Fetch),
        (c"cuGetProcAddress_v2", Fetch),
        (c"cuDevicePrimaryCtxRetain", Pass),
        (c"cuMemGetInfo_v2", Pass),
        (c"cuMemGetAddressRange_v2", Pass),
        (c"cuPointerGetAttribute", Pass),
        (c"cuPointerGetAttributes", Pass),
        (c"cuPointerSetAttribute", Pass),
        (c"cuIpcGetMemHandle", Pass),
        (c"cuIpcOpenMemHandle", Pass),
        (c"cuIpcOpenMemHandle_v2", Pass),
        (c"ncclCommFinalize", Tell(CommEnd)),
        (c"ncclCommDestroy", Tell(CommEnd)),
        (c"ncclCommRevoke", Tell(CommAbort)),
        (c"ncclCommAbort", Tell(CommAbort)),
        (c"ncclCommRegister", Pass),
        (c"ncclCommDeregister", Pass),
        (c"ncclCommWindowRegister", Pass),
        (c"ncclCommWindowDeregister", Pass),
        (c"ncclGroupStart", Pass),
        (c"ncclGroupEnd", Pass),
        (c"ncclGroupSimulateEnd", Pass),
        (c"ncclSend", Pass),
        (c"ncclRecv", Pass),
        (c"ncclBcast", Pass),
        (c"ncclAllReduce", Pass),
        (c"ncclBroadcast", Pass),
        (c"ncclReduce", Pass),
        (c"ncclAllGather", Pass),
        (c"ncclReduceScatter", Pass),
        (c"ncclAlltoAll", Pass),
        (c"ncclGather", Pass),
        (c"ncclScatter", Pass),
        (c"ncclAllReduceConfig", Pass),
        (c"ncclBroadcastConfig", Pass),
        (c"ncclReduceConfig", Pass),
        (c"ncclAllGatherConfig", Pass),
        (c"ncclReduceScatterConfig", Pass),
        (c"ncclAlltoAllConfig", Pass),
        (c"ncclGatherConfig", Pass),
        (c"ncclScatterConfig", Pass),
    ]
};

/// One of the hooked functions.
#[derive(Clone, Copy)]
pub struct Function(pub u8);

impl Function {
    pub const COUNT: usize = ALL.len();

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub const fn named(name: &[u8]) -> Option<Self> {
        let mut index = 0;
        while index < Self::COUNT {
            let known = ALL[index].0.to_bytes();
            let mut same = 0;
            while known.len() == name.len() && same < name.len() && known[same] == name[same] {
                same += 1;
            }
            if same == known.len() {
                return Some(Self(index as u8));
            }
            index += 1;
        }
        None
    }

    /// What `cuGetProcAddress` means by a name, which it takes without a suffix.
    fn fetched(name: &[u8], version: i32, flags: usize) -> Option<Self> {
        Self::named(match name {
            b"cuMemFree" if version >= 3020 => b"cuMemFree_v2",
            b"cuMemFreeAsync" if flags & PER_THREAD != 0 => b"cuMemFreeAsync_ptsz",
            b"cuMemAlloc" if version >= 3020 => b"cuMemAlloc_v2",
            b"cuMemAllocPitch" if version >= 3020 => b"cuMemAllocPitch_v2",
            b"cuMemAllocAsync" if flags & PER_THREAD != 0 => b"cuMemAllocAsync_ptsz",
            b"cuMemGetInfo" if version >= 3020 => b"cuMemGetInfo_v2",
            b"cuMemGetAddressRange" if version >= 3020 => b"cuMemGetAddressRange_v2",
            _ => name,
        })
    }

    pub fn name(self) -> &'static CStr {
        ALL[usize::from(self.0)].0
    }

    pub const fn is_nccl(self) -> bool {
        matches!(ALL[self.0 as usize].0.to_bytes(), [b'n', b'c', b'c', b'l', ..])
    }

    /// Whether anyone may want to hear of its calls.
    pub fn is_wanted(self) -> bool {
        !matches!(ALL[usize::from(self.0)].1, Role::Pass) || adopter::answer(self).is_some()
    }

    /// Calls `target` and returns its result.
    ///
    /// # Safety
    /// `target` is this function, and `arguments` are valid for it.
    #[inline]
    pub unsafe fn call(self, target: usize, arguments: Arguments, caller: usize) -> i32 {
        let ([a, b, c, d, ..], answer) = (arguments, adopter::answer(self));
        // SAFETY: the caller vouches for both.
        let call = move || unsafe {
            match answer {
                None => invoke(target, arguments),
                Some(answer) => answer(&Offer { arguments, target, caller, find: loader::find }),
            }
        };
        match ALL[usize::from(self.0)].1 {
            Role::Pass => call(),
            Role::Tell(kind) => subscribers::around(kind, a, b, call),
            Role::Allocate { may_wait } => match call() {
                OUT_OF_MEMORY => subscribers::retry(0, may_wait, &{ call }),
                result => result,
            },
            Role::Create => match call() {
                // SAFETY: the driver has just read the properties.
                OUT_OF_MEMORY => subscribers::retry(unsafe { location_in(c) }, true, &{ call }),
                result => result,
            },
            Role::Fetch => {
                let result = call();
                if result == 0 && a != 0 && b != 0 {
                    // SAFETY: the driver has just read the one as a string and written an address to the other.
                    unsafe { swap_fetched(a as _, b as _, c as i32, d) };
                }
                result
            }
        }
    }
}

/// Hands out a thunk for what `cuGetProcAddress` found, if that is a hooked function.
///
/// # Safety
/// `name` is a C string, and `found` can be written.
#[cold]
unsafe fn swap_fetched(name: *const c_char, found: *mut usize, version: i32, flags: usize) {
    // SAFETY: the caller vouches for both.
    let (name, found) = unsafe { (CStr::from_ptr(name), &mut *found) };
    if let Some(function) = Function::fetched(name.to_bytes(), version, flags) {
        *found = thunks::wrap(function, *found);
    }
}
