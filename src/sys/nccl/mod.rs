//! The part of NCCL that dunnage, its examples and its tests use. Outside an [`Operation`], counts are in bytes.
//!
//! # Safety
//! An `unsafe` method has its C function's contract: the communicator is live, from this copy of NCCL and used
//! by one thread at a time, and memory is valid until the queued work has finished.
#![allow(clippy::missing_safety_doc, reason = "one contract, stated above, holds for every method")]

mod loaded;
mod operation;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

pub(super) use loaded::Loaded;
pub use operation::{Operation, Verb};

use super::cuda::RawStream;

/// The result of an NCCL call.
pub type NcclResult<T = ()> = Result<T, NcclError>;

/// `NCCL_WIN_COLL_SYMMETRIC`.
pub const WINDOW_SYMMETRIC: i32 = 1;

/// `ncclComm_t`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawComm(pub usize);

impl<T> From<*mut T> for RawComm {
    fn from(comm: *mut T) -> Self {
        Self(comm as usize)
    }
}

/// `ncclUniqueId`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

impl Default for UniqueId {
    fn default() -> Self {
        Self([0; 128])
    }
}

/// `ncclWaitSignalDesc_t`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Signals {
    /// How many to wait for.
    pub count: i32,
    /// The rank that sends them.
    pub peer: i32,
    /// NCCL has only index 0.
    pub index: i32,
    /// NCCL has only context 0.
    pub context: i32,
}

impl Signals {
    /// The next signal from `peer`.
    pub fn one(peer: i32) -> Self {
        Self { count: 1, peer, ..Self::default() }
    }
}

/// The part of `ncclCommProperties_t` that decides a communicator's routes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Properties {
    /// Whether all its ranks can map each other's memory.
    pub is_one_domain: bool,
    /// Whether it has puts and signals.
    pub has_puts: bool,
}

/// `ncclCommProperties_t` as it was in 2.30.
#[derive(Default)]
#[repr(C)]
#[allow(missing_docs, reason = "NCCL's headers document these")]
pub struct RawProperties {
    pub size: usize,
    pub magic: u32,
    pub version: i32,
    pub unused: [i32; 6],
    pub domains: i32,
    pub has_puts: u8,
    pub railed_network: i32,
}

/// An NCCL call that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct NcclError {
    /// The function.
    pub call: &'static str,
    /// The `ncclResult_t`.
    pub code: i32,
}

#[allow(missing_docs, reason = "nccl.h documents these")]
impl NcclError {
    pub const UNHANDLED_CUDA: i32 = 1;
    pub const SYSTEM: i32 = 2;
    pub const INTERNAL: i32 = 3;
    pub const INVALID_ARGUMENT: i32 = 4;
    pub const INVALID_USAGE: i32 = 5;
    pub const REMOTE: i32 = 6;
    pub const IN_PROGRESS: i32 = 7;
    pub const TIMEOUT: i32 = 8;
    /// Not NCCL's: what a call gives when the library lacks its function.
    pub const MISSING: i32 = -1;

    /// The failure of `call`.
    #[doc(hidden)]
    pub fn new(call: &'static str, code: i32) -> Self {
        Self { call, code }
    }
}

impl fmt::Display for NcclError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, code } = *self;
        let name = match code {
            Self::MISSING => {
                return write!(f, "this NCCL has no {call}. Upgrade it, or pass that function too.");
            }
            Self::UNHANDLED_CUDA => "ncclUnhandledCudaError",
            Self::SYSTEM => "ncclSystemError",
            Self::INTERNAL => "ncclInternalError",
            Self::INVALID_ARGUMENT => "ncclInvalidArgument",
            Self::INVALID_USAGE => "ncclInvalidUsage",
            Self::REMOTE => "ncclRemoteError",
            Self::IN_PROGRESS => "ncclInProgress",
            Self::TIMEOUT => "ncclTimeout",
            _ => "an error",
        };
        write!(f, "{call} returned {name} ({code}). Run with NCCL_DEBUG=WARN for the cause.")
    }
}

/// A version code as people write it: 23007 is `2.30.7`.
pub fn version_text(code: i32) -> String {
    let major = if code < 10000 { 1000 } else { 10000 };
    format!("{}.{}.{}", code / major, code % major / 100, code % 100)
}

/// Whether one of NCCL's switches is set to zero. NCCL copies those of its configuration files into the environment.
pub(crate) fn is_switched_off(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value.trim().parse() == Ok(0))
}

/// An NCCL made of the given functions, for a program that links it statically.
///
/// # Safety
/// `resolve` returns null or the NCCL function of that name, all from one copy that stays loaded.
pub(crate) unsafe fn from_functions(resolve: &dyn Fn(&str) -> *mut c_void) -> Arc<dyn NcclApi> {
    // SAFETY: the caller's promise is the table's.
    Arc::new(unsafe { Loaded::resolve(resolve) })
}

/// One copy of NCCL, real or simulated.
pub trait NcclApi: super::sealed::Sealed + Send + Sync {
    /// `ncclGetVersion`.
    fn version(&self) -> NcclResult<i32>;
    /// The file that it was loaded from.
    fn path(&self) -> Option<String>;
    /// False under `NCCL_CUMEM_ENABLE=0`, with which it maps no VMM memory into other ranks.
    fn shares_vmm(&self) -> bool;
    /// `ncclCommRegister`. The handle is zero if NCCL chose to register nothing.
    unsafe fn register(&self, comm: RawComm, address: usize, bytes: usize) -> NcclResult<usize>;
    /// `ncclCommDeregister`.
    unsafe fn deregister(&self, comm: RawComm, handle: usize) -> NcclResult;
    /// `ncclCommCuDevice`.
    unsafe fn device(&self, comm: RawComm) -> NcclResult<i32>;
    /// `ncclCommCount`.
    unsafe fn count(&self, comm: RawComm) -> NcclResult<i32>;
    /// `ncclCommUserRank`.
    unsafe fn rank(&self, comm: RawComm) -> NcclResult<i32>;
    /// `ncclCommGetAsyncError`: zero when the communicator is ready.
    unsafe fn async_error(&self, comm: RawComm) -> NcclResult<i32>;
    /// `ncclCommWindowRegister`, which is collective. `window` is zero or untouched where unsupported. In a group
    /// or on a non-blocking communicator NCCL writes it after the return, so it must stay valid until then. Since
    /// 2.28 the call then succeeds, and only `async_error` shows that it is in progress.
    unsafe fn window_register(
        &self,
        comm: RawComm,
        address: usize,
        bytes: usize,
        window: *mut usize,
        flags: i32,
    ) -> NcclResult;
    /// `ncclCommWindowDeregister`.
    unsafe fn window_deregister(&self, comm: RawComm, window: usize) -> NcclResult;
    /// `ncclGetUniqueId`.
    fn unique_id(&self) -> NcclResult<UniqueId>;
    /// `ncclCommInitRank`, on the device of the current context.
    fn init_rank(&self, ranks: i32, id: UniqueId, rank: i32) -> NcclResult<RawComm>;
    /// `ncclCommInitRankConfig` for a non-blocking communicator, which may still be in progress.
    fn init_rank_nonblocking(&self, ranks: i32, id: UniqueId, rank: i32) -> NcclResult<RawComm>;
    /// `ncclCommSplit`.
    unsafe fn split(&self, comm: RawComm, color: i32, key: i32) -> NcclResult<RawComm>;
    /// `ncclCommDestroy`.
    unsafe fn destroy(&self, comm: RawComm) -> NcclResult;
    /// `ncclCommAbort`.
    unsafe fn abort(&self, comm: RawComm) -> NcclResult;
    /// `ncclGroupStart`.
    fn group_start(&self) -> NcclResult;
    /// `ncclGroupEnd`.
    unsafe fn group_end(&self) -> NcclResult;
    /// Any send, receive or collective.
    unsafe fn enqueue(&self, operation: &Operation) -> NcclResult;
    /// `ncclSend`.
    unsafe fn send(
        &self,
        from: usize,
        bytes: usize,
        peer: i32,
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult {
        // SAFETY: the contracts are the same.
        unsafe {
            self.enqueue(&Operation { peer, ..Operation::new(Verb::Send, [from, 0], bytes, comm, stream) })
        }
    }
    /// `ncclRecv`.
    unsafe fn recv(
        &self,
        to: usize,
        bytes: usize,
        peer: i32,
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult {
        // SAFETY: the contracts are the same.
        unsafe {
            self.enqueue(&Operation { peer, ..Operation::new(Verb::Recv, [0, to], bytes, comm, stream) })
        }
    }
    /// `ncclAllGather`, of `bytes` from each rank.
    unsafe fn all_gather(
        &self,
        from: usize,
        to: usize,
        bytes: usize,
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult {
        // SAFETY: the contracts are the same.
        unsafe { self.enqueue(&Operation::new(Verb::AllGather, [from, to], bytes, comm, stream)) }
    }
    /// `ncclAlltoAll`, of `bytes` for each rank. It came with 2.28.
    unsafe fn all_to_all(
        &self,
        from: usize,
        to: usize,
        bytes: usize,
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult {
        // SAFETY: the contracts are the same.
        unsafe { self.enqueue(&Operation::new(Verb::AllToAll, [from, to], bytes, comm, stream)) }
    }
    /// `ncclCommQueryProperties`, which tells these since 2.29.5.
    unsafe fn properties(&self, comm: RawComm) -> NcclResult<Properties>;
    /// `ncclPutSignal`, which came with 2.29.2, to an offset in the peer's part of a window.
    unsafe fn put_signal(
        &self,
        from: usize,
        bytes: usize,
        peer: i32,
        window_and_offset: (usize, usize),
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult;
    /// `ncclSignal`.
    unsafe fn signal(&self, peer: i32, comm: RawComm, stream: RawStream) -> NcclResult;
    /// `ncclWaitSignal`.
    unsafe fn wait_signals(&self, signals: &[Signals], comm: RawComm, stream: RawStream) -> NcclResult;
    /// `ncclMemAlloc`.
    fn mem_alloc(&self, bytes: usize) -> NcclResult<usize>;
    /// `ncclMemFree`.
    unsafe fn mem_free(&self, address: usize) -> NcclResult;
}
