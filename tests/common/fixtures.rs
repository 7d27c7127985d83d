//! What tests of the library proper start from: runtimes, pools, and a registrar that remembers its calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use dunnage::{
    Nccl, NcclOptions, PointerInfo, Pool, PoolOptions, Register, Registrar, RegistrarOptions, Runtime,
};

use super::{Rank, Rig};

#[derive(Default)]
pub struct Log {
    /// Base and size by handle.
    pub live: BTreeMap<usize, (usize, usize)>,
    pub made: usize,
    /// Handles, in the order they were undone.
    pub undone: Vec<usize>,
    /// Registering fails while this many are live.
    pub capacity: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Log>>);

impl Recorder {
    pub fn new(runtime: &Runtime, options: RegistrarOptions) -> (Self, Registrar) {
        let recorder = Self::default();
        (recorder.clone(), Registrar::custom(runtime, "recorder", recorder, options).unwrap())
    }

    /// A deregistration that is wrong poisons the log, so the next look at it fails the test.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap()
    }
}

impl Register for Recorder {
    fn register(&self, region: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        let mut log = self.log();
        if log.capacity.is_some_and(|capacity| log.live.len() >= capacity) {
            return Err("the table is full".into());
        }
        log.made += 1;
        let handle = log.made;
        log.live.insert(handle, (region.base, region.bytes));
        Ok(handle)
    }

    fn deregister(&self, base: usize, bytes: usize, handle: usize) {
        let mut log = self.log();
        assert_eq!(log.live.remove(&handle), Some((base, bytes)));
        log.undone.push(handle);
    }
}

impl Rig {
    pub fn new_runtime(&self) -> Runtime {
        Runtime::new(self.platform.clone()).unwrap()
    }

    /// A pool on device 0 of a new runtime.
    pub fn new_pool(&self, options: PoolOptions) -> Pool {
        Pool::with_options(&self.new_runtime().device(0).unwrap(), options).unwrap()
    }
}

impl Rank {
    /// Sends the first half of a buffer and receives into the second. Says whether the peer's bytes arrived.
    pub fn exchange_is_right(&self, rig: &Rig, address: usize, bytes: usize, round: usize) -> bool {
        let (half, value) = (bytes / 2, |index: usize| (round % 100 * 2 + index + 1) as u8);
        rig.fill(&self.stream, address, value(self.index), half);
        rig.fill(&self.stream, address + half, 0, half);
        self.exchange(address, address + half, half);
        rig.read(address + half, half) == vec![value(1 - self.index); half]
    }

    pub fn registrar(&self, runtime: &Runtime, options: NcclOptions) -> Nccl {
        // SAFETY: the communicator is this thread's, and outlives the body of `Rig::ranks`.
        unsafe { Nccl::with_options(runtime, self.comm, options) }.unwrap()
    }

    pub fn attached_pool(&self, runtime: &Runtime) -> (Pool, Nccl) {
        let pool = Pool::new(&runtime.device(self.context.ordinal()).unwrap()).unwrap();
        let nccl = self.registrar(runtime, NcclOptions::new());
        pool.attach(&nccl).unwrap();
        (pool, nccl)
    }
}

/// Asserts the kind of an error and some words of its message.
#[track_caller]
pub fn assert_fails<T>(result: dunnage::Result<T>, kind: dunnage::ErrorKind, words: &str) {
    let Err(error) = result else { panic!("expected {kind:?}, and it succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "`{words}` is not in: {error}");
}
