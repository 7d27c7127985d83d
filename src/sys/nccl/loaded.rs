//! The real NCCL: the copy that the process already uses.

use std::ffi::c_void;
use std::path::Path;

use super::operation::BYTE;
use super::{
    NcclApi, NcclError, NcclResult, Operation, Properties, RawComm, RawProperties, Signals, UniqueId, Verb,
    is_switched_off,
};
use crate::sys::cuda::RawStream;
use crate::sys::library::{Shared, checked_call, file_of, function_table, loaded_files, output};
use crate::sys::sealed::Sealed;
use crate::{Error, Result};

/// What NCCL's versioned structs begin with, after their size.
const MAGIC: u32 = 0xcafe_beef;

/// `ncclConfig_t` as it was in 2.14. Later releases take their defaults for the rest.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

function_table!(Table {
    ncclGetVersion(*mut i32);
    ncclCommRegister(RawComm, usize, usize, *mut usize);
    ncclCommDeregister(RawComm, usize);
    ncclCommCuDevice(RawComm, *mut i32);
    ncclCommCount(RawComm, *mut i32);
    ncclCommUserRank(RawComm, *mut i32);
    ncclCommGetAsyncError(RawComm, *mut i32);
    ncclCommWindowRegister(RawComm, usize, usize, *mut usize, i32);
    ncclCommWindowDeregister(RawComm, usize);
    ncclGetUniqueId(*mut UniqueId);
    ncclCommInitRank(*mut RawComm, i32, UniqueId, i32);
    ncclCommInitRankConfig(*mut RawComm, i32, UniqueId, i32, *const Config);
    ncclCommSplit(RawComm, i32, i32, *mut RawComm, usize);
    ncclCommDestroy(RawComm);
    ncclCommAbort(RawComm);
    ncclGroupStart();
    ncclGroupEnd();
    ncclSend(usize, usize, i32, i32, RawComm, RawStream);
    ncclRecv(usize, usize, i32, i32, RawComm, RawStream);
    ncclAllGather(usize, usize, usize, i32, RawComm, RawStream);
    ncclAllReduce(usize, usize, usize, i32, i32, RawComm, RawStream);
    ncclBroadcast(usize, usize, usize, i32, i32, RawComm, RawStream);
    ncclReduce(usize, usize, usize, i32, i32, i32, RawComm, RawStream);
    ncclReduceScatter(usize, usize, usize, i32, i32, RawComm, RawStream);
    ncclAlltoAll(usize, usize, usize, i32, RawComm, RawStream);
    ncclGather(usize, usize, usize, i32, i32, RawComm, RawStream);
    ncclScatter(usize, usize, usize, i32, i32, RawComm, RawStream);
    ncclCommQueryProperties(RawComm, *mut RawProperties);
    ncclPutSignal(usize, usize, i32, i32, usize, usize, i32, i32, u32, RawComm, RawStream);
    ncclSignal(i32, i32, i32, u32, RawComm, RawStream);
    ncclWaitSignal(i32, *const Signals, RawComm, RawStream);
    ncclMemAlloc(*mut usize, usize);
    ncclMemFree(usize);
});

macro_rules! call {
    ($($call:tt)*) => { checked_call!(NcclError, $($call)*) };
}

pub(in crate::sys) struct Loaded {
    table: Table,
}

fn missing(cause: String, remedy: &'static str) -> Error {
    Error::LibraryMissing { library: "NCCL", cause, remedy }
}

impl Loaded {
    /// Finds the one NCCL in the process. A communicator must never reach another copy, so two are an error.
    pub(in crate::sys) fn find(load: bool) -> Result<Self> {
        let files = loaded_files();
        let named = files.iter().filter(|file| {
            Path::new(file).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libnccl"))
        });
        let mut copies: Vec<Shared> =
            named.filter_map(|file| Shared::loaded(file)).chain([Shared::global()]).collect();
        let identity = |library: &Shared| library.symbol("ncclGetVersion") as usize;
        copies.retain(|library| identity(library) != 0);
        copies.sort_by_key(identity);
        copies.dedup_by_key(|library| identity(library));
        if copies.len() > 1 {
            let files: Vec<_> = copies.iter().filter_map(|library| file_of(identity(library))).collect();
            return Err(missing(
                format!("this process has several copies ({})", files.join(", ")),
                "Load only one, or pass the functions of the copy that made the communicator.",
            ));
        }
        let library = match copies.pop() {
            Some(library) => library,
            None if load => Shared::open("libnccl.so.2").map_err(|cause| {
                missing(cause, "Install NCCL 2.19 or later, and put its folder on LD_LIBRARY_PATH.")
            })?,
            None => {
                return Err(missing(
                    "this process has no shared copy that could have made the communicator".into(),
                    "If NCCL is linked statically, pass its functions in the registrar's options.",
                ));
            }
        };
        // SAFETY: the symbols come from NCCL, which our handle keeps loaded.
        Ok(unsafe { Self::resolve(&|name| library.symbol(name)) })
    }

    /// # Safety
    /// `resolve` returns null or NCCL's function of that name, which stays loaded.
    pub(super) unsafe fn resolve(resolve: &dyn Fn(&str) -> *mut c_void) -> Self {
        // SAFETY: the caller's promise is the table's.
        Self { table: unsafe { Table::resolve(resolve) } }
    }
}

impl Sealed for Loaded {}

impl NcclApi for Loaded {
    fn version(&self) -> NcclResult<i32> {
        output(|out| call!(self.ncclGetVersion(out)))
    }

    fn path(&self) -> Option<String> {
        file_of(self.table.ncclGetVersion? as usize)
    }

    fn shares_vmm(&self) -> bool {
        !is_switched_off("NCCL_CUMEM_ENABLE")
    }

    unsafe fn register(&self, comm: RawComm, address: usize, bytes: usize) -> NcclResult<usize> {
        output(|out| call!(self.ncclCommRegister(comm, address, bytes, out)))
    }

    unsafe fn deregister(&self, comm: RawComm, handle: usize) -> NcclResult {
        call!(self.ncclCommDeregister(comm, handle))
    }

    unsafe fn device(&self, comm: RawComm) -> NcclResult<i32> {
        output(|out| call!(self.ncclCommCuDevice(comm, out)))
    }

    unsafe fn count(&self, comm: RawComm) -> NcclResult<i32> {
        output(|out| call!(self.ncclCommCount(comm, out)))
    }

    unsafe fn rank(&self, comm: RawComm) -> NcclResult<i32> {
        output(|out| call!(self.ncclCommUserRank(comm, out)))
    }

    unsafe fn async_error(&self, comm: RawComm) -> NcclResult<i32> {
        output(|out| call!(self.ncclCommGetAsyncError(comm, out)))
    }

    unsafe fn window_register(
        &self,
        comm: RawComm,
        address: usize,
        bytes: usize,
        window: *mut usize,
        flags: i32,
    ) -> NcclResult {
        call!(self.ncclCommWindowRegister(comm, address, bytes, window, flags))
    }

    unsafe fn window_deregister(&self, comm: RawComm, window: usize) -> NcclResult {
        call!(self.ncclCommWindowDeregister(comm, window))
    }

    fn unique_id(&self) -> NcclResult<UniqueId> {
        output(|out| call!(self.ncclGetUniqueId(out)))
    }

    fn init_rank(&self, ranks: i32, id: UniqueId, rank: i32) -> NcclResult<RawComm> {
        output(|out| call!(self.ncclCommInitRank(out, ranks, id, rank)))
    }

    fn init_rank_nonblocking(&self, ranks: i32, id: UniqueId, rank: i32) -> NcclResult<RawComm> {
        let config = Config { size: size_of::<Config>(), magic: MAGIC, version: 21400, blocking: 0 };
        output(|out| match call!(self.ncclCommInitRankConfig(out, ranks, id, rank, &config)) {
            Err(error) if error.code == NcclError::IN_PROGRESS => Ok(()),
            outcome => outcome,
        })
    }

    unsafe fn split(&self, comm: RawComm, color: i32, key: i32) -> NcclResult<RawComm> {
        output(|out| call!(self.ncclCommSplit(comm, color, key, out, 0)))
    }

    unsafe fn destroy(&self, comm: RawComm) -> NcclResult {
        call!(self.ncclCommDestroy(comm))
    }

    unsafe fn abort(&self, comm: RawComm) -> NcclResult {
        call!(self.ncclCommAbort(comm))
    }

    fn group_start(&self) -> NcclResult {
        call!(self.ncclGroupStart())
    }

    unsafe fn group_end(&self) -> NcclResult {
        call!(self.ncclGroupEnd())
    }

    unsafe fn enqueue(&self, operation: &Operation) -> NcclResult {
        let Operation { verb, from, to, count, datatype, reduction, peer, comm, stream } = *operation;
        match verb {
            Verb::Send => call!(self.ncclSend(from, count, datatype, peer, comm, stream)),
            Verb::Recv => call!(self.ncclRecv(to, count, datatype, peer, comm, stream)),
            Verb::AllReduce => call!(self.ncclAllReduce(from, to, count, datatype, reduction, comm, stream)),
            Verb::Broadcast => call!(self.ncclBroadcast(from, to, count, datatype, peer, comm, stream)),
            Verb::Reduce => call!(self.ncclReduce(from, to, count, datatype, reduction, peer, comm, stream)),
            Verb::AllGather => call!(self.ncclAllGather(from, to, count, datatype, comm, stream)),
            Verb::ReduceScatter => {
                call!(self.ncclReduceScatter(from, to, count, datatype, reduction, comm, stream))
            }
            Verb::AllToAll => call!(self.ncclAlltoAll(from, to, count, datatype, comm, stream)),
            Verb::Gather => call!(self.ncclGather(from, to, count, datatype, peer, comm, stream)),
            Verb::Scatter => call!(self.ncclScatter(from, to, count, datatype, peer, comm, stream)),
        }
    }

    unsafe fn properties(&self, comm: RawComm) -> NcclResult<Properties> {
        // NCCL fills in the fields of the version that it is given, and refuses one later than its own.
        let version = self.version()?.min(23000);
        if version < 22905 {
            return Err(NcclError::new("ncclCommQueryProperties", NcclError::MISSING));
        }
        let mut raw =
            RawProperties { size: size_of::<RawProperties>(), magic: MAGIC, version, ..Default::default() };
        call!(self.ncclCommQueryProperties(comm, &mut raw))?;
        Ok(Properties { is_one_domain: raw.domains == 1, has_puts: raw.has_puts != 0 })
    }

    unsafe fn put_signal(
        &self,
        from: usize,
        bytes: usize,
        peer: i32,
        (window, offset): (usize, usize),
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult {
        call!(self.ncclPutSignal(from, bytes, BYTE, peer, window, offset, 0, 0, 0, comm, stream))
    }

    unsafe fn signal(&self, peer: i32, comm: RawComm, stream: RawStream) -> NcclResult {
        call!(self.ncclSignal(peer, 0, 0, 0, comm, stream))
    }

    unsafe fn wait_signals(&self, signals: &[Signals], comm: RawComm, stream: RawStream) -> NcclResult {
        call!(self.ncclWaitSignal(signals.len() as i32, signals.as_ptr(), comm, stream))
    }

    fn mem_alloc(&self, bytes: usize) -> NcclResult<usize> {
        output(|out| call!(self.ncclMemAlloc(out, bytes)))
    }

    unsafe fn mem_free(&self, address: usize) -> NcclResult {
        call!(self.ncclMemFree(address))
    }
}
