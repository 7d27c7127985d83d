//! CUDA, NCCL and GDRCopy simulated on host memory, for tests on machines without a GPU.
//!
//! The simulator is stricter than the hardware. It reuses addresses and handles at once, runs stream work only
//! when something waits for it, and reports [breaches](Sim::breaches) and [leaks](Sim::leaks). Any call can be
//! [made to fail](Sim::fail). Its timings say nothing about a GPU's.
//!
//! ```
//! use dunnage::sim::{Profile, Sim};
//! use dunnage::{CudaError, Pool, Runtime};
//!
//! let sim = Sim::new(Profile::default());
//! let pool = Pool::new(&Runtime::new(sim.clone())?.device(0)?)?;
//! sim.fail("cuMemMap", 0, CudaError::UNKNOWN);
//! assert!(pool.alloc::<u8>(4096).is_err());
//! let _buffer = pool.alloc::<u8>(4096)?;
//! assert_eq!(sim.usage().mappings, 1);
//! # Ok::<(), dunnage::Error>(())
//! ```
//!
//! # Breaches
//!
//! - **CUDA:** freeing or unmapping memory that queued work uses; work on freed memory; a dead handle; freeing a
//!   reservation that is still mapped; a CUDA call from a host function or a user object's destructor; recording an
//!   event on a stream that another thread is capturing on, which crashes the driver if the capture begins or ends at
//!   that moment.
//! - **NCCL:** deregistering a record that queued work uses; a dead communicator; two threads inside one, where an open
//!   group counts as inside; using one whose last call is in progress; a stale record; a transfer over 16 KiB that uses
//!   records on one side only (reduce, reduce-scatter and in-place all-reduce use none, and gather and scatter only in
//!   a capture); unequal sizes; a new window while ranks have different ones open; a collective whose operands lie at
//!   different offsets among the windows, or in a window on some ranks only; a put past the end of its window; up to
//!   2.22, a receive into memory that the sending thread's device cannot reach; a rank that leaves, times out or is in
//!   another collective call. What hangs on hardware is reported and does not hang.
//! - **GDRCopy:** the wrong order; an unaligned pin; a pin past its physical handle; concurrent calls; a copy out of
//!   bounds or through a mapping whose memory is gone.
//!
//! # Known differences from hardware
//!
//! - Host functions and user objects' destructors run on whichever thread lets the work run, before its wait returns.
//!   The driver has its own thread, and may run a destructor after the synchronisation of the last launch has returned.
//! - Async-pool calls, host functions and pageable copies cannot be captured. A graph runs its nodes in the order of
//!   capture.
//! - A send never finishes before its receive has started, however small it is.
//! - A dma-buf descriptor stands for the whole physical allocation, and a dma-buf pin takes no descriptor.
//! - Nothing models the GPU's hardware queues, so a copy is never blocked by an unrelated kernel.
//! - After a kernel's fault, a reset gives a working context again. The CUDA 13.0 driver may refuse the process every
//!   new context.
//!
//! Ranks may be threads on one `Sim`, separate `Sim`s, or processes of one user on one machine. Each rank of a
//! communicator with several takes one local socket and two threads.

mod context;
mod faults;
mod gdrcopy;
mod memory;
mod nccl;
mod profile;
mod state;
mod usage;
mod work;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

pub use profile::{Addresses, Fabric, Gdrcopy, Profile};
pub use usage::Usage;

use crate::sys::cuda::{CudaError, RawStream};
use crate::sys::frees::Frees;
use crate::sys::nccl::RawComm;
use crate::sys::sealed::Sealed;
use crate::sys::{Cuda, GdrApi, NcclApi, Platform, not_forked, watch_forks};
use crate::{Error, Result};
use state::{Driver, Shared, this_thread};
use work::{Given, Jam, Work};

/// One simulated process's view of its GPUs. Clones share it; separate simulators share nothing but the memory
/// that they export and the communicators that they join.
#[derive(Clone)]
pub struct Sim(Arc<Shared>);

impl Sim {
    /// Makes a simulator of the given machine.
    pub fn new(profile: Profile) -> Self {
        Self(Arc::new(Shared::new(profile)))
    }

    /// The machine that it simulates.
    pub fn profile(&self) -> &Profile {
        &self.0.profile
    }

    /// Lets `skip` calls of the function `call` pass, and fails the next with `code` before it has any effect.
    /// The name is the C function's without a version suffix: `cuMemCreate`, `ncclCommRegister`, `gdr_map`.
    pub fn fail(&self, call: &str, skip: usize, code: i32) {
        self.0.lock().faults.arm(call, skip, code);
    }

    /// Lets `skip` calls pass, and fails the next with a plausible code. Calls that undo something or restore
    /// a thread's state are neither counted nor failed.
    pub fn fail_any(&self, skip: usize) {
        self.0.lock().faults.arm_any(skip);
    }

    /// Disarms all faults, and tells whether one had not fired yet.
    pub fn clear_faults(&self) -> bool {
        self.0.lock().faults.clear()
    }

    /// How often the function of this name was called, failed calls included.
    pub fn calls(&self, name: &str) -> u64 {
        self.0.lock().faults.calls(name)
    }

    /// How many calls were made in all.
    pub fn total_calls(&self) -> u64 {
        self.0.lock().faults.total_calls()
    }

    /// How many calls made the host wait for stream work, whether or not any was pending: the synchronising
    /// calls, and copies and frees that are synchronous.
    pub fn host_waits(&self) -> u64 {
        self.0.lock().queue.host_waits
    }

    /// What the program did that on hardware corrupts data, hangs or is undefined.
    pub fn breaches(&self) -> Vec<String> {
        self.0.lock().breaches.clone()
    }

    /// As [`breaches`](Self::breaches), and forgets them.
    pub fn take_breaches(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().breaches)
    }

    /// Everything that is still live, one line for each sort.
    pub fn leaks(&self) -> Vec<String> {
        self.usage().lines()
    }

    /// Everything that is still live, as counts and bytes.
    pub fn usage(&self) -> Usage {
        self.0.lock().usage()
    }

    /// The base and size of each record of a communicator, in whole pages and lowest first, without its windows.
    pub fn nccl_records(&self, comm: RawComm) -> Vec<(usize, usize)> {
        self.0.lock().nccl.ranges(comm)
    }

    /// How many NCCL transfers have finished between registered buffers. Each send and each receive counts as
    /// one, and an all-gather as one for each rank.
    pub fn zero_copy_transfers(&self) -> u64 {
        self.0.lock().nccl.zero_copy
    }

    /// How many other NCCL transfers have finished.
    pub fn staged_transfers(&self) -> u64 {
        self.0.lock().nccl.staged
    }

    /// How many regions were freed or unmapped under an NCCL record or a pin. Programs without hooks do that,
    /// so it is no breach.
    pub fn unmapped_while_registered(&self) -> u64 {
        self.0.lock().memory.unmapped_while_registered
    }

    /// Queues a kernel that touches no memory, so that the stream is busy until something waits for it.
    pub fn stall(&self, stream: RawStream) -> Result<(), CudaError> {
        self.launch(stream, Work::Nothing)
    }

    /// Queues a kernel that faults, so that waiting for it, or for work queued behind it, gives `LAUNCH_FAILED`.
    /// Unlike a GPU's, the context works again afterwards.
    pub fn trap(&self, stream: RawStream) -> Result<(), CudaError> {
        self.launch(stream, Work::Trap)
    }

    /// As [`trap`](Self::trap), but once the kernel has run, calls in its context fail until that is reset.
    #[doc(hidden)]
    pub fn crash(&self, stream: RawStream) -> Result<(), CudaError> {
        self.launch(stream, Work::Crash)
    }

    fn launch(&self, stream: RawStream, kernel: Work) -> Result<(), CudaError> {
        Driver(self.0.clone()).enqueue("cuLaunchKernel", stream, |call, stream| call.submit(stream, kernel))
    }

    /// Runs `body`, in which it is a breach for this thread to queue work, an event or a wait on any stream but
    /// these and those that `body` makes. An inner use replaces an outer one until it returns.
    #[doc(hidden)]
    pub fn confine<T>(&self, streams: &[RawStream], body: impl FnOnce() -> T) -> T {
        let outer = {
            let mut call = self.0.lock();
            let given = Given { handles: streams.to_vec(), last_id: call.new_id() };
            call.thread().given.replace(given)
        };
        let outcome = catch_unwind(AssertUnwindSafe(body));
        self.0.lock().thread().given = outer;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs `body` while the stream's launch queue is full, so that other threads' CUDA calls which queue work on it
    /// block. `body` gets a function that tells whether one has. It is a breach if `body` is held up itself.
    ///
    /// # Panics
    /// If the stream is not live, or another queue is full already.
    #[doc(hidden)]
    pub fn jam<T>(&self, stream: RawStream, body: impl FnOnce(&dyn Fn() -> bool) -> T) -> T {
        {
            let mut call = self.0.lock();
            let stream = call.stream(stream).expect("the stream is live");
            let earlier = call.queue.jam.replace(Jam { stream, thread: this_thread(), has_blocked: false });
            assert!(earlier.is_none(), "only one launch queue can be full at a time");
        }
        let has_blocked = || self.0.lock().queue.jam.as_ref().is_none_or(|jam| jam.has_blocked);
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&has_blocked)));
        let mut call = self.0.lock();
        call.queue.jam = None;
        call.notify();
        drop(call);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs all queued work.
    pub fn run_all(&self) {
        let mut call = self.0.lock();
        let pending = call.queue.select(|_| true);
        // It fails on a trap, or on a wait for another rank, which is reported as a breach.
        let _ = call.finish(&pending);
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(self.profile()).finish()
    }
}

fn absent(library: &'static str) -> Error {
    Error::LibraryMissing {
        library,
        cause: "the simulator's profile leaves it out".into(),
        remedy: "Choose a profile that has it.",
    }
}

impl Sealed for Sim {}

impl Platform for Sim {
    fn cuda(&self) -> Result<Arc<dyn Cuda>> {
        not_forked()?;
        watch_forks();
        Ok(Arc::new(Driver(self.0.clone())))
    }

    fn nccl(&self, _load: bool) -> Result<Arc<dyn NcclApi>> {
        self.profile().nccl.ok_or_else(|| absent("NCCL"))?;
        Ok(Arc::new(nccl::Nccl(self.0.clone())))
    }

    fn gdrcopy(&self) -> Result<Arc<dyn GdrApi>> {
        let settings = self.profile().gdrcopy.ok_or_else(|| absent("GDRCopy"))?;
        Ok(Arc::new(gdrcopy::Gdr(self.0.clone(), settings)))
    }

    fn frees(&self) -> &Frees {
        &self.0.frees
    }
}
