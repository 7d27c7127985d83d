//! The operations that NCCL queues together: those of a thread's outermost group, or one outside any group.
//!
//! NCCL queues them only as the group ends, after whatever the program has queued meanwhile. So that is when the copies
//! around them are queued too.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::communicator::{Communicator, Locked};
use super::homes::Home;
use super::operands::{Copy, Plan};
use crate::sys::nccl::Operation;
use crate::sys::{Event, NcclError};
use crate::{RawComm, RawStream, Result, StreamRef};

#[derive(Default)]
struct Group {
    depth: usize,
    batch: Batch,
}

thread_local! {
    /// It has no destructor, so that exit handlers can call NCCL. Outside a group it owns nothing.
    static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default();
}

#[derive(Default)]
pub(super) struct Batch {
    locks: Vec<Locked>,
    /// The streams of a group, each once for each communicator.
    streams: Vec<(RawComm, RawStream)>,
    /// The status of the first operation that never reached NCCL. As with NCCL's own errors, it is the group's too.
    refusal: Option<i32>,
    /// Those that have copies.
    plans: Vec<(Arc<Home>, Plan)>,
}

/// `stream` is that of an operation in this batch.
fn borrow(stream: RawStream) -> StreamRef<'static> {
    // SAFETY: NCCL uses the stream until the operation's group has ended, and so do we.
    unsafe { StreamRef::from_raw(stream.0 as *mut _) }
}

/// Makes later work on `waiter` follow the work that `leader` has now.
fn follow(home: &Home, waiter: RawStream, leader: RawStream) -> Result<()> {
    let event = Event::new(home.context())?;
    event.record(borrow(leader)).and_then(|()| borrow(waiter).wait(home.context(), &event))
}

fn queue(home: &Home, operation: &Operation, &Copy { to, from, bytes }: &Copy) -> Result<()> {
    let _current = home.context().enter()?;
    // SAFETY: each end is a live stage, or an operand that the program keeps until the operation has finished.
    Ok(unsafe { home.context().cuda().copy_async(to, from, bytes, operation.stream) }?)
}

pub(super) fn is_accepted(status: i32) -> bool {
    status == 0 || status == NcclError::IN_PROGRESS
}

pub(super) fn start_group() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

/// Notes that an operation has failed before it reached NCCL.
pub(super) fn note_refusal(status: i32) {
    GROUP.with_borrow_mut(|group| {
        if group.depth > 0 {
            group.batch.refusal.get_or_insert(status);
        }
    });
}

/// Gives the group's operations if it is the outermost.
pub(super) fn end_group() -> Batch {
    GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.saturating_sub(1);
        if group.depth == 0 { std::mem::take(&mut group.batch) } else { Batch::default() }
    })
}

/// Covers an operation's operands, and has `call` pass the plan's form of it to NCCL. Gives NCCL's status.
pub(super) fn enqueue(
    communicator: &Arc<Communicator>,
    operation: Operation,
    call: impl FnOnce(&Plan) -> i32,
) -> Result<i32> {
    let is_held =
        GROUP.with_borrow(|group| group.batch.locks.iter().any(|held| Arc::ptr_eq(&held.0, communicator)));
    let (lock, stream) = ((!is_held).then(|| communicator.lock()).transpose()?, borrow(operation.stream));
    let plan = Plan::new(communicator, operation, stream)?;
    if GROUP.with_borrow(|group| group.depth == 0) {
        if !plan.has_copies() {
            return Ok(call(&plan));
        }
        let plans = vec![(communicator.home.clone(), plan)];
        let batch = Batch { locks: Vec::from_iter(lock), plans, ..Batch::default() };
        let status = batch.copy_in().map(|()| call(&batch.plans[0].1));
        return batch.finish(status);
    }
    let status = call(&plan);
    if !is_accepted(status) {
        return plan.free_stages(stream).map(|()| status);
    }
    GROUP.with_borrow_mut(|group| {
        let batch = &mut group.batch;
        batch.locks.extend(lock);
        if !batch.streams.contains(&(operation.comm, operation.stream)) {
            batch.streams.push((operation.comm, operation.stream));
        }
        if plan.has_copies() {
            batch.plans.push((communicator.home.clone(), plan));
        }
    });
    Ok(status)
}

impl Batch {
    /// The other streams of an operation's communicator. NCCL orders the operation as if it were on all of them, so its
    /// copies must be ordered like that too.
    fn others(&self, operation: &Operation) -> impl Iterator<Item = RawStream> {
        let is_other = |&&(comm, stream): &&_| comm == operation.comm && stream != operation.stream;
        self.streams.iter().filter(is_other).map(|&(_, stream)| stream)
    }

    fn copy_in(&self) -> Result<()> {
        self.plans.iter().try_for_each(|(home, plan)| {
            let Some(copy) = &plan.before else { return Ok(()) };
            self.others(&plan.operation).try_for_each(|other| follow(home, plan.operation.stream, other))?;
            queue(home, &plan.operation, copy)
        })
    }

    fn copy_out(&self) -> Result<()> {
        self.plans.iter().try_for_each(|(home, plan)| {
            let Some(copy) = &plan.after else { return Ok(()) };
            queue(home, &plan.operation, copy)?;
            self.others(&plan.operation).try_for_each(|other| follow(home, other, plan.operation.stream))
        })
    }

    /// Has `end` close the group, which it does even after a failure, with the copies around it.
    pub(super) fn launch(self, end: impl FnOnce() -> i32) -> Result<i32> {
        let (refusal, copied, status) = (self.refusal, self.copy_in(), end());
        let status = self.finish(Ok(status));
        copied.and(status).map(|status| refusal.unwrap_or(status))
    }

    /// Queues what follows the operations, if NCCL's `status` says that it has them.
    fn finish(self, status: Result<i32>) -> Result<i32> {
        let has_stages = self.plans.iter().any(|(_, plan)| plan.has_stages());
        let is_queued = match status {
            Ok(0) => true,
            Ok(NcclError::IN_PROGRESS) if has_stages => {
                self.locks.iter().map(Locked::await_launch).fold(true, |all, one| all & one)
            }
            _ => false,
        };
        let mut outcome = if is_queued { self.copy_out() } else { Ok(()) };
        for (_, plan) in self.plans {
            let stream = borrow(plan.operation.stream);
            outcome = outcome.and(plan.free_stages(stream));
        }
        status.and_then(|status| if is_accepted(status) { outcome.map(|()| status) } else { Ok(status) })
    }

    /// For a group that NCCL drops without queuing it.
    pub(super) fn discard(self) {
        let _ = self.finish(Ok(NcclError::INVALID_USAGE));
    }
}
