//! Simulated NCCL.

mod comm;
mod link;
mod records;
mod reduction;
mod transfer;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::rand::{GetRandomFlags, getrandom};

pub(super) use transfer::{Group, Leg};

use super::memory::{GRANULARITY, Kind};
use super::state::{Call, Handles, Outcome, Shared, State, require};
use super::work::Ticket;
use super::{Fabric, Usage};
use crate::sys::NcclError as E;
use crate::sys::cuda::{AllocationProp, Location, RawStream, abi};
use crate::sys::frees::Kind as Hook;
use crate::sys::nccl::{NcclApi, NcclResult, Operation, Properties, RawComm, Signals, UniqueId, Verb};
use crate::sys::sealed::Sealed;
use comm::Comm;
use link::Token;
use records::Record;

#[derive(Default)]
pub(super) struct NcclTable {
    comms: FxHashMap<u64, Comm>,
    handles: Handles<u64, 6>,
    records: Handles<Record, 7>,
    /// The sequence number of each leg of queued work.
    sequences: FxHashMap<Ticket, Vec<u64>>,
    pub zero_copy: u64,
    pub staged: u64,
}

impl NcclTable {
    pub(super) fn count(&self, usage: &mut Usage) {
        usage.communicators = self.comms.len();
        usage.nccl_windows = self.records.values().filter(|record| record.window).count();
        usage.nccl_records = self.records.0.len() - usage.nccl_windows;
    }

    pub(super) fn ranges(&self, comm: RawComm) -> Vec<(usize, usize)> {
        let Some(&id) = self.handles.get(comm.0) else { return Vec::new() };
        let records = self.records_at(id, &(0..usize::MAX)).filter(|(_, record)| !record.window);
        records.map(|(_, record)| (record.pages.start, record.pages.len())).collect()
    }
}

impl State {
    fn nccl_since(&self, version: i32) -> bool {
        self.profile.nccl >= Some(version)
    }

    /// What `ncclMemAlloc` does, with the driver's codes.
    fn allocate_for_nccl(&mut self, bytes: usize) -> Outcome<usize> {
        let (context, device) = (self.current()?, self.current_device()?);
        if !self.profile.vmm {
            return self.allocate(Kind::Device, bytes, context);
        }
        let fabric = if self.profile.fabric == Fabric::Working { abi::HANDLE_FABRIC } else { 0 };
        let prop =
            AllocationProp::new(Location::device(device), abi::HANDLE_POSIX_FD | fabric, self.profile.rdma);
        let peers = (0..self.profile.devices as i32).filter(|&peer| peer == device || self.profile.peers);
        let access: Vec<_> = peers.map(Location::device).collect();
        let bytes = bytes.checked_next_multiple_of(GRANULARITY).unwrap_or(0);
        let physical = self.create(bytes, &prop)?;
        let mapped = self.reserve(bytes, 0, 0).and_then(|base| {
            self.map(base, bytes, 0, physical)
                .and_then(|()| self.set_access(base, bytes, &access))
                .map(|()| base)
        });
        self.release(physical).and(mapped)
    }
}

pub(super) struct Nccl(pub Arc<Shared>);

impl Sealed for Nccl {}

impl Nccl {
    /// A call that NCCL has had since the version `since`.
    fn call<T>(
        &self,
        name: &'static str,
        since: i32,
        body: impl FnOnce(&mut Call<'_>) -> Outcome<T>,
    ) -> NcclResult<T> {
        let result =
            self.0.call(name, |call| require(call.nccl_since(since), E::MISSING).and_then(|()| body(call)));
        result.map_err(|code| E::new(name, code))
    }

    /// A question that any thread may ask of a communicator that is ready.
    fn ask(&self, name: &'static str, comm: RawComm, field: fn(&Comm) -> i32) -> NcclResult<i32> {
        self.call(name, 0, |call| {
            let id = call.comm_id(comm)?;
            let comm = call.comm(id)?;
            require(comm.unfinished.is_none(), E::INVALID_ARGUMENT).map(|()| field(comm))
        })
    }

    /// A call that needs the communicator to itself. `body` gets its id.
    fn inside<T>(
        &self,
        (name, since): (&'static str, i32),
        comm: RawComm,
        body: impl FnOnce(&mut Call<'_>, u64) -> Outcome<T>,
    ) -> NcclResult<T> {
        self.call(name, since, |call| {
            let id = call.comm_id(comm)?;
            call.enter(id)?;
            let result = body(call, id);
            call.leave(id);
            result
        })
    }

    fn one_sided(
        &self,
        name: &'static str,
        comm: RawComm,
        legs: impl FnOnce(&mut Call<'_>, u64) -> Outcome,
    ) -> NcclResult {
        self.call(name, 22902, |call| call.comm_id(comm).and_then(|id| call.grouped(|call| legs(call, id))))
    }
}

impl NcclApi for Nccl {
    fn version(&self) -> NcclResult<i32> {
        self.call("ncclGetVersion", 0, |call| call.profile.nccl.ok_or(E::MISSING))
    }

    fn path(&self) -> Option<String> {
        None
    }

    fn shares_vmm(&self) -> bool {
        self.0.profile.nccl_cumem
    }

    unsafe fn register(&self, comm: RawComm, address: usize, bytes: usize) -> NcclResult<usize> {
        self.inside(("ncclCommRegister", 21900), comm, |call, id| call.register(id, address, bytes))
    }

    unsafe fn deregister(&self, comm: RawComm, handle: usize) -> NcclResult {
        self.inside(("ncclCommDeregister", 21900), comm, |call, id| call.deregister(id, handle, false))
    }

    unsafe fn device(&self, comm: RawComm) -> NcclResult<i32> {
        self.ask("ncclCommCuDevice", comm, |comm| comm.device)
    }

    unsafe fn count(&self, comm: RawComm) -> NcclResult<i32> {
        self.ask("ncclCommCount", comm, |comm| comm.size)
    }

    unsafe fn rank(&self, comm: RawComm) -> NcclResult<i32> {
        self.ask("ncclCommUserRank", comm, |comm| comm.rank)
    }

    unsafe fn async_error(&self, comm: RawComm) -> NcclResult<i32> {
        self.call("ncclCommGetAsyncError", 0, |call| {
            call.comm_id(comm).and_then(|id| Ok(call.comm(id)?.poll()))
        })
    }

    unsafe fn window_register(
        &self,
        comm: RawComm,
        address: usize,
        bytes: usize,
        window: *mut usize,
        _flags: i32,
    ) -> NcclResult {
        self.inside(("ncclCommWindowRegister", 22700), comm, |call, id| {
            let made = call.register_window(id, address, bytes)?;
            match call.conclude(id, Some((window as usize, made))) {
                Err(E::IN_PROGRESS) if call.nccl_since(22800) => Ok(()),
                concluded => concluded,
            }
        })
    }

    unsafe fn window_deregister(&self, comm: RawComm, window: usize) -> NcclResult {
        self.inside(("ncclCommWindowDeregister", 22700), comm, |call, id| {
            let real = call.has_windows();
            call.deregister(id, window, real)
        })
    }

    fn unique_id(&self) -> NcclResult<UniqueId> {
        self.call("ncclGetUniqueId", 0, |_| {
            let mut id = UniqueId::default();
            getrandom(&mut id.0[..16], GetRandomFlags::empty()).map(drop).map_err(|_| E::SYSTEM).map(|()| id)
        })
    }

    fn init_rank(&self, ranks: i32, id: UniqueId, rank: i32) -> NcclResult<RawComm> {
        self.call("ncclCommInitRank", 0, |call| {
            let [name, secret]: [u64; 2] = bytemuck::pod_read_unaligned(&id.0[..16]);
            require(name != 0 || ranks == 1, E::INVALID_ARGUMENT)?;
            let context = call.current().map_err(|_| E::UNHANDLED_CUDA)?;
            call.join(Token { name, secret }, ranks, rank, context)
        })
    }

    fn init_rank_nonblocking(&self, ranks: i32, id: UniqueId, rank: i32) -> NcclResult<RawComm> {
        let comm = self.init_rank(ranks, id, rank)?;
        self.call("ncclCommInitRankConfig", 0, |call| {
            let id = call.comm_id(comm)?;
            call.comm(id)?.is_blocking = false;
            call.conclude(id, None).or(Ok(())).map(|()| comm)
        })
    }

    unsafe fn split(&self, comm: RawComm, color: i32, key: i32) -> NcclResult<RawComm> {
        self.inside(("ncclCommSplit", 21800), comm, |call, id| call.split(id, color, key))
    }

    unsafe fn destroy(&self, comm: RawComm) -> NcclResult {
        self.0.frees.around(Hook::CommEnd, [comm.0, 0], || match comm {
            RawComm(0) => self.call("ncclCommDestroy", 0, |_| Ok(())),
            _ => self.inside(("ncclCommDestroy", 0), comm, |call, id| call.destroy(id)),
        })
    }

    unsafe fn abort(&self, comm: RawComm) -> NcclResult {
        self.0.frees.around(Hook::CommAbort, [comm.0, 0], || {
            self.call("ncclCommAbort", 0, |call| match comm {
                RawComm(0) => Ok(()),
                _ => call.comm_id(comm).map(|id| call.dissolve(id)),
            })
        })
    }

    fn group_start(&self) -> NcclResult {
        self.call("ncclGroupStart", 0, |call| {
            call.thread().group.depth += 1;
            Ok(())
        })
    }

    unsafe fn group_end(&self) -> NcclResult {
        let mut ended = false;
        let result = self.call("ncclGroupEnd", 0, |call| {
            ended = true;
            call.end_group(true)
        });
        if !ended {
            // The group is over even when this call is made to fail.
            let _ = self.0.lock().end_group(false);
        }
        result
    }

    unsafe fn enqueue(&self, operation: &Operation) -> NcclResult {
        let since =
            if matches!(operation.verb, Verb::AllToAll | Verb::Gather | Verb::Scatter) { 22800 } else { 0 };
        self.call(operation.verb.name(), since, |call| {
            let id = call.comm_id(operation.comm)?;
            call.grouped(|call| call.add_operation(id, operation))
        })
    }

    unsafe fn properties(&self, comm: RawComm) -> NcclResult<Properties> {
        self.inside(("ncclCommQueryProperties", 22905), comm, |call, id| call.properties(id))
    }

    unsafe fn put_signal(
        &self,
        from: usize,
        bytes: usize,
        peer: i32,
        to: (usize, usize),
        comm: RawComm,
        stream: RawStream,
    ) -> NcclResult {
        let from = from..from.saturating_add(bytes);
        self.one_sided("ncclPutSignal", comm, |call, id| call.add_put((id, stream), peer, Some((from, to))))
    }

    unsafe fn signal(&self, peer: i32, comm: RawComm, stream: RawStream) -> NcclResult {
        self.one_sided("ncclSignal", comm, |call, id| call.add_put((id, stream), peer, None))
    }

    unsafe fn wait_signals(&self, signals: &[Signals], comm: RawComm, stream: RawStream) -> NcclResult {
        self.one_sided("ncclWaitSignal", comm, |call, id| {
            let is_valid = |it: &Signals| it.count > 0 && (it.index, it.context) == (0, 0);
            require(!signals.is_empty() && signals.iter().all(is_valid), E::INVALID_ARGUMENT)?;
            signals
                .iter()
                .try_for_each(|it| (0..it.count).try_for_each(|_| call.add_wait((id, stream), it.peer)))
        })
    }

    fn mem_alloc(&self, bytes: usize) -> NcclResult<usize> {
        self.call("ncclMemAlloc", 21900, |call| call.allocate_for_nccl(bytes).map_err(|_| E::UNHANDLED_CUDA))
    }

    unsafe fn mem_free(&self, address: usize) -> NcclResult {
        let region = self.0.lock().memory.region(address).map(|region| (region.kind, region.bytes));
        let (hook, bytes) = match region {
            Some((Kind::Mapped, bytes)) => (Hook::Unmap, bytes),
            _ => (Hook::Free, 0),
        };
        let free = || {
            self.call("ncclMemFree", 21900, |call| {
                let freed = match region {
                    None if address == 0 => Ok(()),
                    Some((Kind::Mapped, bytes)) => {
                        call.unmap(address, bytes).and_then(|()| call.unreserve(address, bytes))
                    }
                    _ => call.free(address, &[Kind::Device]),
                };
                freed.map_err(|_| E::UNHANDLED_CUDA)
            })
        };
        self.0.frees.around(hook, [address, bytes], free)
    }
}
