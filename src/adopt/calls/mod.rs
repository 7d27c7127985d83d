//! The hooked calls that are answered, by name. A function is offered only if `ffi/hooks` lists and exports it.
//!
//! # Safety
//! Each `unsafe` function here takes an offer of a call of the function that it is listed for, so its arguments keep
//! that function's contract.

mod ipc;
mod memory;
mod nccl;

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::SETTINGS;
use crate::sys::frees::{Answer, Offer};
use crate::sys::nccl::Verb;
use crate::sys::{CudaError, NcclError};

/// Makes an [`Answer`] of an expression, which gives `$broken` if it panics.
macro_rules! answer {
    ($broken:expr, |$offer:ident| $body:expr) => {{
        unsafe extern "C" fn answer($offer: &Offer) -> i32 {
            // SAFETY: the hooks library offers it only the calls of the function that it was asked about.
            #[allow(unused_unsafe, reason = "some answers read no argument")]
            catch_unwind(AssertUnwindSafe(|| unsafe { $body })).unwrap_or($broken)
        }
        answer as Answer
    }};
}

macro_rules! driver {
    ($($answer:tt)*) => { answer!(CudaError::UNKNOWN, $($answer)*) };
}

macro_rules! nccl {
    (|$offer:ident| $body:expr) => {
        answer!(NcclError::INTERNAL, |$offer| nccl::unless_nested($offer, || $body))
    };
}

/// What answers the calls of a function under the process's settings, if anything does.
pub fn answer_to(name: &str) -> Option<Answer> {
    let for_ipc = SETTINGS.answers_ipc().then(|| for_ipc(name)).flatten();
    for_ipc.or_else(|| (SETTINGS.zero_copy == Some(true)).then(|| for_zero_copy(name)).flatten())
}

fn for_ipc(name: &str) -> Option<Answer> {
    Some(match name {
        "cuIpcGetMemHandle" => driver!(|offer| ipc::get_handle(offer)),
        "cuIpcOpenMemHandle" | "cuIpcOpenMemHandle_v2" => driver!(|offer| ipc::open(offer)),
        "cuIpcCloseMemHandle" => driver!(|offer| ipc::close(offer)),
        "cuPointerGetAttribute" => driver!(|offer| ipc::attribute(offer)),
        "cuPointerGetAttributes" => driver!(|offer| ipc::attributes(offer)),
        "cuPointerSetAttribute" => driver!(|offer| ipc::set_attribute(offer)),
        "cuDevicePrimaryCtxReset"
        | "cuDevicePrimaryCtxReset_v2"
        | "cuDevicePrimaryCtxRelease"
        | "cuDevicePrimaryCtxRelease_v2" => driver!(|offer| memory::end_context(offer)),
        _ => return None,
    })
}

fn for_zero_copy(name: &str) -> Option<Answer> {
    Some(match name.trim_end_matches("Config") {
        "cuDevicePrimaryCtxRetain" if SETTINGS.report.is_some() => {
            driver!(|offer| memory::begin_context(offer))
        }
        "cuMemAlloc_v2" => driver!(|offer| memory::alloc(offer)),
        "cuMemAllocPitch_v2" => driver!(|offer| memory::alloc_pitched(offer)),
        "cuMemFree_v2" => driver!(|offer| memory::free(offer, None)),
        "cuMemFreeAsync" => driver!(|offer| memory::free(offer, Some(crate::RawStream::LEGACY))),
        "cuMemFreeAsync_ptsz" => driver!(|offer| memory::free(offer, Some(crate::RawStream::PER_THREAD))),
        "cuMemCreate" => driver!(|offer| memory::create(offer)),
        "cuMemGetInfo_v2" => driver!(|offer| memory::info(offer)),
        "cuMemGetAddressRange_v2" => driver!(|offer| memory::address_range(offer)),

        "ncclCommFinalize" | "ncclCommDestroy" | "ncclCommRevoke" | "ncclCommAbort" => {
            nccl!(|offer| nccl::end(offer))
        }
        "ncclCommRegister" => nccl!(|offer| nccl::register(offer, false)),
        "ncclCommWindowRegister" => nccl!(|offer| nccl::register(offer, true)),
        "ncclCommDeregister" => nccl!(|offer| nccl::deregister(offer, false)),
        "ncclCommWindowDeregister" => nccl!(|offer| nccl::deregister(offer, true)),
        "ncclGroupStart" => nccl!(|offer| nccl::start_group(offer)),
        "ncclGroupEnd" => nccl!(|offer| nccl::end_group(offer)),
        "ncclGroupSimulateEnd" => nccl!(|offer| nccl::simulate_group(offer)),
        "ncclSend" => nccl!(|offer| nccl::operation(offer, Verb::Send, 1)),
        "ncclRecv" => nccl!(|offer| nccl::operation(offer, Verb::Recv, 1)),
        "ncclBcast" => nccl!(|offer| nccl::operation(offer, Verb::Broadcast, 1)),
        "ncclBroadcast" => nccl!(|offer| nccl::operation(offer, Verb::Broadcast, 2)),
        "ncclAllReduce" => nccl!(|offer| nccl::operation(offer, Verb::AllReduce, 2)),
        "ncclReduce" => nccl!(|offer| nccl::operation(offer, Verb::Reduce, 2)),
        "ncclAllGather" => nccl!(|offer| nccl::operation(offer, Verb::AllGather, 2)),
        "ncclReduceScatter" => nccl!(|offer| nccl::operation(offer, Verb::ReduceScatter, 2)),
        "ncclAlltoAll" => nccl!(|offer| nccl::operation(offer, Verb::AllToAll, 2)),
        "ncclGather" => nccl!(|offer| nccl::operation(offer, Verb::Gather, 2)),
        "ncclScatter" => nccl!(|offer| nccl::operation(offer, Verb::Scatter, 2)),
        _ => return None,
    })
}
