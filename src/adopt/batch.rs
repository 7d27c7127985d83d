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
use crate::sys::NcclError;
use crate::sys::nccl::Operation;
use crate::{Error, Result, StreamRef};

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
    /// Those that have copies.
    plans: Vec<(Arc<Home>, Plan)>,
}

fn stream_of(operation: &Operation) -> StreamRef<'static> {
    // SAFETY: NCCL uses the stream until the operation's group has ended, and so do we.
    unsafe { StreamRef::from_raw(operation.stream.0 as *mut _) }
}

fn queue(home: &Home, operation: &Operation, copy: &Option<Copy>) -> Result<()> {
    let Some(Copy { to, from, bytes }) = *copy else { return Ok(()) };
    let _current = home.context().enter()?;
    // SAFETY: each end is a live stage, or an operand that the program keeps until the operation has finished.
    Ok(unsafe { home.context().cuda().copy_async(to, from, bytes, stream_of(operation).raw()) }?)
}

pub(super) fn is_accepted(status: i32) -> bool {
    status == 0 || status == NcclError::IN_PROGRESS
}

pub(super) fn start_group() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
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
    let (lock, stream) = ((!is_held).then(|| communicator.lock()).transpose()?, stream_of(&operation));
    let plan = Plan::new(communicator, operation, stream)?;
    if GROUP.with_borrow(|group| group.depth == 0) {
        if !plan.has_copies() {
            return Ok(call(&plan));
        }
        let batch = Batch { locks: Vec::from_iter(lock), plans: vec![(communicator.home.clone(), plan)] };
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
        if plan.has_copies() {
            batch.plans.push((communicator.home.clone(), plan));
        }
    });
    Ok(status)
}

impl Batch {
    fn copy_in(&self) -> Result<()> {
        self.plans.iter().try_for_each(|(home, plan)| queue(home, &plan.operation, &plan.before))
    }

    /// Has `end` close the group, which it does even after a failure, with the copies around it.
    pub(super) fn launch(self, end: impl FnOnce() -> i32) -> Result<i32> {
        let (copied, status) = (self.copy_in(), end());
        let status = self.finish(Ok(status));
        copied.and(status)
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
        let mut outcome = Ok::<_, Error>(());
        for (home, plan) in self.plans {
            let copied = if is_queued { queue(&home, &plan.operation, &plan.after) } else { Ok(()) };
            let stream = stream_of(&plan.operation);
            outcome = outcome.and(copied).and(plan.free_stages(stream));
        }
        status.and_then(|status| if is_accepted(status) { outcome.map(|()| status) } else { Ok(status) })
    }

    /// For a group that NCCL drops without queuing it.
    pub(super) fn discard(self) {
        let _ = self.finish(Ok(NcclError::INVALID_USAGE));
    }
}
