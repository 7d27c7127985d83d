//! Threads as the ranks of a job, with an all-gather between them.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use dunnage::sim::Sim;
use dunnage::sys::nccl::{RawComm, UniqueId};
use dunnage::{Error, ErrorKind, Group, Nccl, NcclOptions, Pool, Result, Runtime};

use crate::common::Rig;

#[derive(Default)]
struct Table {
    /// The round that is being filled, and the one before.
    slots: [Vec<Vec<u8>>; 2],
    arrivals: usize,
    abandoned: bool,
}

/// Where ranks meet. A rank that waits in vain gets an error, so no test hangs.
#[derive(Default)]
pub struct Hub {
    table: Mutex<Table>,
    changed: Condvar,
}

impl Hub {
    pub fn gather(&self, rank: usize, size: usize, mine: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let mut table = self.table.lock().unwrap();
        let round = table.arrivals / size;
        table.slots[round % 2].resize(size, Vec::new());
        table.slots[round % 2][rank] = mine.to_vec();
        table.arrivals += 1;
        let is_full = |table: &Table| table.arrivals / size > round;
        if is_full(&table) {
            self.changed.notify_all();
        }
        let waiting = |table: &mut Table| !is_full(table) && !table.abandoned;
        let (table, _) = self.changed.wait_timeout_while(table, Duration::from_secs(60), waiting).unwrap();
        if is_full(&table) { Ok(table.slots[round % 2].clone()) } else { Err("a rank never came".into()) }
    }

    /// The callback for a group.
    pub fn callback(
        self: &Arc<Self>,
        rank: usize,
        size: usize,
    ) -> impl FnMut(&[u8], &mut [u8]) -> Result<(), String> + use<> {
        let hub = self.clone();
        move |mine, all| hub.gather(rank, size, mine).map(|parts| all.copy_from_slice(&parts.concat()))
    }

    fn abandon(&self) {
        self.table.lock().unwrap().abandoned = true;
        self.changed.notify_all();
    }
}

/// One rank, on a simulator of its own.
pub struct Process {
    pub rank: usize,
    pub size: usize,
    pub pool: Pool,
    pub hub: Arc<Hub>,
    gathers: Arc<AtomicUsize>,
    /// For the test's own comparisons.
    aside: Arc<Hub>,
    comms: Mutex<Vec<RawComm>>,
    pub rig: Rig,
}

impl Process {
    pub fn sim(&self) -> &Sim {
        self.rig.sim.as_ref().unwrap()
    }

    pub fn try_group(&self, pool: &Pool) -> Result<Group> {
        let (mut gather, count) = (self.hub.callback(self.rank, self.size), self.gathers.clone());
        Group::new(pool, self.rank, self.size, move |mine, all| {
            count.fetch_add(1, Relaxed);
            gather(mine, all)
        })
    }

    pub fn group(&self) -> Group {
        self.try_group(&self.pool).unwrap()
    }

    /// What `call` gives, and how many all-gathers it made.
    pub fn counting<T>(&self, call: impl FnOnce() -> T) -> (T, usize) {
        let before = self.gathers.load(Relaxed);
        (call(), self.gathers.load(Relaxed) - before)
    }

    pub fn share(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        self.aside.gather(self.rank, self.size, mine).unwrap()
    }

    /// Asserts that all ranks have the same value. It is also a barrier.
    pub fn same<T: Debug>(&self, value: T) -> T {
        let mine = format!("{value:?}");
        self.share(mine.as_bytes()).iter().for_each(|other| assert_eq!(String::from_utf8_lossy(other), mine));
        value
    }

    /// Asserts that all ranks have the same error, of this kind and with these words.
    pub fn refused<T: Debug>(&self, outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
        let error = self.same(outcome.unwrap_err());
        assert_eq!(error.kind(), kind, "{error}");
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
        error
    }

    /// A communicator of all ranks, which is destroyed at the end.
    pub fn nccl(&self) -> Nccl {
        self.nccl_of(0..self.size)
    }

    /// All ranks call this, each with a range that it is in.
    pub fn nccl_of(&self, ranks: std::ops::Range<usize>) -> Nccl {
        self.nccl_among(|rank| ranks.contains(&rank))
    }

    /// All ranks call this, each with a test that it passes itself.
    pub fn nccl_among(&self, is_in: impl Fn(usize) -> bool) -> Nccl {
        self.nccl_with(is_in, NcclOptions::new())
    }

    pub fn nccl_with(&self, is_in: impl Fn(usize) -> bool, options: NcclOptions) -> Nccl {
        let ranks: Vec<_> = (0..self.size).filter(|&rank| is_in(rank)).collect();
        let (device, runtime) = (self.pool.device(), self.pool.device().runtime());
        let (api, _current) = (runtime.nccl().unwrap(), device.context().enter().unwrap());
        let id = UniqueId(self.share(&api.unique_id().unwrap().0)[ranks[0]][..].try_into().unwrap());
        let comm =
            api.init_rank(ranks.len() as i32, id, ranks.binary_search(&self.rank).unwrap() as i32).unwrap();
        self.comms.lock().unwrap().push(comm);
        // SAFETY: the communicator is destroyed after the test's body has dropped the registrar.
        unsafe { Nccl::with_options(runtime, comm, options) }.unwrap()
    }

    /// The communicator that was made last.
    pub fn last_comm(&self) -> RawComm {
        *self.comms.lock().unwrap().last().unwrap()
    }
}

/// Runs `body` on `size` ranks with the given profiles. Each simulator must end with no breach and no leak.
pub fn job<T: Send>(
    size: usize,
    profile: impl Fn(usize) -> String + Sync,
    body: impl Fn(&Process) -> T + Sync,
) -> Vec<T> {
    let (hub, aside, first_panic) = (Arc::new(Hub::default()), Arc::new(Hub::default()), Mutex::new(None));
    let run = |rank: usize| {
        let rig = Rig::sim(profile(rank).parse().unwrap());
        let runtime = Runtime::new(rig.platform.clone()).unwrap();
        let pool = Pool::new(&runtime.device(rank % 2).unwrap()).unwrap();
        let (gathers, comms) = Default::default();
        let process =
            Process { rank, size, pool, hub: hub.clone(), gathers, aside: aside.clone(), comms, rig };
        let result = body(&process);
        process.same(());
        runtime.check_invariants();
        for comm in process.comms.lock().unwrap().drain(..) {
            assert_eq!((process.sim().nccl_records(comm), process.sim().usage().nccl_windows), (vec![], 0));
            // SAFETY: its registrar is gone.
            unsafe { runtime.nccl().unwrap().destroy(comm) }.unwrap();
        }
        drop(runtime);
        result
    };
    let guarded = |rank| {
        let outcome = catch_unwind(AssertUnwindSafe(|| run(rank)));
        outcome
            .map_err(|panic| {
                _ = (first_panic.lock().unwrap().get_or_insert(panic), hub.abandon(), aside.abandon())
            })
            .ok()
    };
    let results: Option<Vec<T>> = thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || guarded(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    results.unwrap_or_else(|| resume_unwind(first_panic.into_inner().unwrap().unwrap()))
}

/// The same profile for all ranks.
pub fn all(profile: &'static str) -> impl Fn(usize) -> String + Sync {
    move |_| profile.into()
}

/// One rank's profile differs.
pub fn but(rank: usize, odd: &'static str, others: &'static str) -> impl Fn(usize) -> String + Sync {
    move |this| if this == rank { odd } else { others }.into()
}
