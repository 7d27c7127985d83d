//! Threads as NCCL ranks.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use dunnage::sys::nccl::RawComm;
use dunnage::sys::{Context, NcclApi, Stream};

use super::{Rig, spin};

/// One thread's part in a communicator. Its context is current.
pub struct Rank {
    pub index: usize,
    pub size: usize,
    /// The primary context of device `index`, wrapping around where there are fewer devices.
    pub context: Context,
    pub comm: RawComm,
    pub stream: Stream,
    pub nccl: Arc<dyn NcclApi>,
    meeting: Arc<Meeting>,
}

/// A barrier that a failed rank breaks.
#[derive(Default)]
struct Meeting {
    state: Mutex<Attendance>,
    changed: Condvar,
}

#[derive(Default)]
struct Attendance {
    arrivals: usize,
    failed: bool,
}

impl Meeting {
    /// False if a rank has failed.
    fn attend(&self, size: usize) -> bool {
        let mut state = self.state.lock().unwrap();
        state.arrivals += 1;
        let all = state.arrivals.next_multiple_of(size);
        self.changed.notify_all();
        self.changed.wait_while(state, |state| state.arrivals < all && !state.failed).unwrap().arrivals >= all
    }

    fn fail(&self) {
        self.state.lock().unwrap().failed = true;
        self.changed.notify_all();
    }
}

impl Rank {
    /// Waits on the host for all ranks.
    pub fn barrier(&self) {
        assert!(self.meeting.attend(self.size), "another rank failed");
    }

    /// Queues a send to the next rank and a receive from the one before.
    pub fn queue_exchange(&self, send: usize, receive: usize, bytes: usize) {
        let (next, before) = ((self.index + 1) % self.size, (self.index + self.size - 1) % self.size);
        self.nccl.group_start().unwrap();
        // SAFETY: the communicator and stream are this rank's, and the test vouches for the memory.
        unsafe {
            let sent = self.nccl.send(send, bytes, next as i32, self.comm, self.stream.raw());
            let received = self.nccl.recv(receive, bytes, before as i32, self.comm, self.stream.raw());
            sent.and(received).and(self.nccl.group_end()).unwrap();
        }
    }

    /// Meets the other ranks, exchanges, waits for that, and meets them again. Ranks that share a GPU need the
    /// meetings: a call that waits for the context would otherwise wait for a kernel that waits for this rank.
    pub fn exchange(&self, send: usize, receive: usize, bytes: usize) {
        self.barrier();
        self.queue_exchange(send, receive, bytes);
        self.stream.synchronize().unwrap();
        self.barrier();
    }
}

impl Rig {
    /// Runs `body` on `size` threads that share one communicator, and gives their results in rank order.
    /// A panic on any rank fails the test.
    pub fn ranks<T: Send>(&self, size: usize, body: impl Fn(&Rank) -> T + Sync) -> Vec<T> {
        let nccl = self.platform.nccl(true).unwrap();
        let id = nccl.unique_id().unwrap();
        let devices = self.cuda.device_count().unwrap() as usize;
        let contexts: Vec<_> =
            (0..size).map(|rank| Context::primary(&self.cuda, rank % devices).unwrap()).collect();
        if self.sim.is_none() {
            contexts.iter().for_each(spin::prepare);
        }
        let (meeting, first_panic) = (Arc::new(Meeting::default()), Mutex::new(None));
        let run = |index: usize| {
            let context = contexts[index].clone();
            let _current = contexts[index].enter().unwrap();
            let stream = Stream::new(&context).unwrap();
            let comm = nccl.init_rank(size as i32, id, index as i32).unwrap();
            let rank =
                Rank { index, size, context, comm, stream, nccl: nccl.clone(), meeting: meeting.clone() };
            let outcome = catch_unwind(AssertUnwindSafe(|| (body(&rank), rank.barrier()).0));
            let result = outcome.map_err(|panic| {
                first_panic.lock().unwrap().get_or_insert(panic);
                meeting.fail();
            });
            // SAFETY: the communicator is this rank's, and is not used again.
            unsafe { if result.is_ok() { nccl.destroy(comm) } else { nccl.abort(comm) } }.unwrap();
            result.ok()
        };
        let results: Option<Vec<T>> = thread::scope(|scope| {
            let threads: Vec<_> = (0..size).map(|index| scope.spawn(move || run(index))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        results.unwrap_or_else(|| resume_unwind(first_panic.into_inner().unwrap().unwrap()))
    }
}
