//! The stand-in `libnccl.so.2`: NCCL's C functions on the simulator in the stand-in `libcuda.so.1`.
//!
//! # Safety
//! Each exported function has the contract of the real one.
#![allow(non_snake_case, reason = "these are NCCL's names")]
#![allow(unsafe_op_in_unsafe_fn, reason = "one contract, stated above")]

#[path = "../../attach.rs"]
mod attach;

use std::ffi::{CStr, c_char};
use std::sync::{Arc, LazyLock};

use dunnage::sys::cuda::RawStream;
use dunnage::sys::nccl::{NcclResult, Operation, RawComm, RawProperties, Signals, UniqueId, Verb};
use dunnage::sys::{NcclApi, NcclError};

static NCCL: LazyLock<Option<Arc<dyn NcclApi>>> = LazyLock::new(|| attach::platform()?.nccl(true).ok());

fn run(body: &dyn Fn(&dyn NcclApi) -> NcclResult) -> i32 {
    attach::status(NcclError::INTERNAL, || {
        body(NCCL.as_deref().ok_or(NcclError::SYSTEM)?).map_err(|error| match error.code {
            NcclError::MISSING => NcclError::INVALID_USAGE,
            code => code,
        })
    })
}

fn invalid() -> NcclError {
    NcclError::new("", NcclError::INVALID_ARGUMENT)
}

/// Makes a value, unless there is nowhere to put it.
unsafe fn put<T>(out: *mut T, make: impl FnOnce() -> NcclResult<T>) -> NcclResult {
    if out.is_null() { Err(invalid()) } else { make().map(|value| out.write(value)) }
}

/// Exports an operation's function. Its parameters are named as the fields of an [`Operation`].
macro_rules! operations {
    ($($name:ident = $verb:ident($($field:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($field: $type,)* comm: RawComm, stream: RawStream) -> i32 {
            run(&|nccl| nccl.enqueue(&Operation { $($field,)* ..Operation::new(Verb::$verb, [0; 2], 0, comm, stream) }))
        }
    )*};
}

operations! {
    ncclSend = Send(from: usize, count: usize, datatype: i32, peer: i32);
    ncclRecv = Recv(to: usize, count: usize, datatype: i32, peer: i32);
    ncclAllReduce = AllReduce(from: usize, to: usize, count: usize, datatype: i32, reduction: i32);
    ncclBroadcast = Broadcast(from: usize, to: usize, count: usize, datatype: i32, peer: i32);
    ncclReduce = Reduce(from: usize, to: usize, count: usize, datatype: i32, reduction: i32, peer: i32);
    ncclAllGather = AllGather(from: usize, to: usize, count: usize, datatype: i32);
    ncclReduceScatter = ReduceScatter(from: usize, to: usize, count: usize, datatype: i32, reduction: i32);
    ncclAlltoAll = AllToAll(from: usize, to: usize, count: usize, datatype: i32);
    ncclGather = Gather(from: usize, to: usize, count: usize, datatype: i32, peer: i32);
    ncclScatter = Scatter(from: usize, to: usize, count: usize, datatype: i32, peer: i32);
}

macro_rules! exports {
    (|$nccl:ident| $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            run(&|$nccl| $body)
        }
    )*};
}

exports! { |nccl|
    fn ncclGetVersion(out: *mut i32) { put(out, || nccl.version()) }
    fn ncclGetUniqueId(out: *mut UniqueId) { put(out, || nccl.unique_id()) }
    fn ncclCommInitRank(out: *mut RawComm, ranks: i32, id: UniqueId, rank: i32) { put(out, || nccl.init_rank(ranks, id, rank)) }
    fn ncclCommInitRankConfig(out: *mut RawComm, ranks: i32, id: UniqueId, rank: i32, _config: usize) {
        put(out, || nccl.init_rank(ranks, id, rank))
    }
    fn ncclCommSplit(comm: RawComm, color: i32, key: i32, out: *mut RawComm, _config: usize) { put(out, || nccl.split(comm, color, key)) }
    fn ncclCommFinalize(comm: RawComm) { nccl.async_error(comm).map(drop) }
    fn ncclCommDestroy(comm: RawComm) { nccl.destroy(comm) }
    fn ncclCommAbort(comm: RawComm) { nccl.abort(comm) }
    fn ncclCommCuDevice(comm: RawComm, out: *mut i32) { put(out, || nccl.device(comm)) }
    fn ncclCommCount(comm: RawComm, out: *mut i32) { put(out, || nccl.count(comm)) }
    fn ncclCommUserRank(comm: RawComm, out: *mut i32) { put(out, || nccl.rank(comm)) }
    fn ncclCommGetAsyncError(comm: RawComm, out: *mut i32) { put(out, || nccl.async_error(comm)) }

    fn ncclMemAlloc(out: *mut usize, size: usize) { put(out, || nccl.mem_alloc(size)) }
    fn ncclMemFree(address: usize) { nccl.mem_free(address) }
    fn ncclCommRegister(comm: RawComm, address: usize, size: usize, out: *mut usize) { put(out, || nccl.register(comm, address, size)) }
    fn ncclCommDeregister(comm: RawComm, handle: usize) { nccl.deregister(comm, handle) }
    fn ncclCommWindowRegister(comm: RawComm, address: usize, size: usize, out: *mut usize, flags: i32) {
        put(out, || Ok(0)).and_then(|()| nccl.window_register(comm, address, size, out, flags))
    }
    fn ncclCommWindowDeregister(comm: RawComm, window: usize) { nccl.window_deregister(comm, window) }

    fn ncclCommQueryProperties(comm: RawComm, out: *mut RawProperties) {
        let (out, properties) = (out.as_mut().ok_or_else(invalid)?, nccl.properties(comm)?);
        (out.domains, out.has_puts) = (if properties.is_one_domain { 1 } else { 2 }, properties.has_puts.into());
        Ok(())
    }
    fn ncclPutSignal(
        from: usize, count: usize, datatype: i32, peer: i32, window: usize, offset: usize, index: i32, context: i32,
        flags: u32, comm: RawComm, stream: RawStream
    ) {
        let bytes = Operation { datatype, ..Operation::new(Verb::Send, [from, 0], count, comm, stream) }.block();
        let bytes = bytes.filter(|_| (index, context, flags) == (0, 0, 0)).ok_or_else(invalid)?;
        nccl.put_signal(from, bytes, peer, (window, offset), comm, stream)
    }
    fn ncclSignal(peer: i32, index: i32, context: i32, flags: u32, comm: RawComm, stream: RawStream) {
        if (index, context, flags) == (0, 0, 0) { nccl.signal(peer, comm, stream) } else { Err(invalid()) }
    }
    fn ncclWaitSignal(count: i32, signals: *const Signals, comm: RawComm, stream: RawStream) {
        let count = usize::try_from(count).ok().filter(|_| !signals.is_null()).ok_or_else(invalid)?;
        nccl.wait_signals(std::slice::from_raw_parts(signals, count), comm, stream)
    }

    fn ncclGroupStart() { nccl.group_start() }
    fn ncclGroupEnd() { nccl.group_end() }
    fn ncclBcast(buffer: usize, count: usize, datatype: i32, root: i32, comm: RawComm, stream: RawStream) {
        nccl.enqueue(&Operation { datatype, peer: root, ..Operation::new(Verb::Broadcast, [buffer; 2], count, comm, stream) })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    const NAMES: [&CStr; 9] = [
        c"ncclSuccess",
        c"ncclUnhandledCudaError",
        c"ncclSystemError",
        c"ncclInternalError",
        c"ncclInvalidArgument",
        c"ncclInvalidUsage",
        c"ncclRemoteError",
        c"ncclInProgress",
        c"ncclTimeout",
    ];
    NAMES.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
}
