//! The real cache and pool under shuttle, which picks the thread that runs at each atomic access and lock.
//! It is empty without `--cfg shuttle`; docs/testing.md has the command.
//!
//! The schedules are a sample and not a proof: the race in `a_late_reader_against_another_registrar` takes thousands.
//! shuttle has ordinary fences in place of `membarrier`, and a mutex in place of a lane's spin lock.
#![cfg(shuttle)]

mod machine;
mod schedule;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dunnage::{ErrorKind, Lease, Origin};
use machine::{MIB, Machine, together};
use shuttle::thread::yield_now;

/// Makes a test of each scenario.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod explore {
            $(#[test] fn $name() { crate::schedule::explore(super::$name) })*
        }
    };
}

mod pool;

scenarios! {
    acquire_against_a_trim,
    acquire_against_a_foreign_free,
    acquire_against_eviction,
    misses_on_live_memory_against_eviction,
    a_failed_registration_against_an_eviction,
    acquire_against_close,
    two_misses_on_one_region,
    last_leases_against_an_invalidation,
    a_token_is_redeemed_once,
    attach_against_growth,
    a_lookup_against_changes_beside_it,
    a_late_reader_against_another_registrar,
    two_communicator_locks,
    a_lock_holder_against_an_invalidation,
    closing_a_communicator_against_an_invalidation,
}

fn acquire_against_a_trim(machine: &Machine) {
    let (registrar, buffer) = (machine.registrar(usize::MAX), machine.chunk());
    let address = buffer.address();
    machine.use_lease(registrar.acquire(address, 1).unwrap(), address);
    drop(buffer);
    let reader = || {
        if let Some(lease) = registrar.lookup(address, 1).unwrap() {
            machine.use_lease(lease, address);
        }
    };
    together(&[&reader, &|| _ = machine.pool.trim(0).unwrap()]);
    machine.pool.trim(0).unwrap();
    assert_eq!((machine.memory_at(address), registrar.stats().entries), (0, 0));
}

/// No notice is given. An acquire that begins after the free gets the successor's registration.
fn acquire_against_a_foreign_free(machine: &Machine) {
    let (registrar, address) = (machine.registrar(usize::MAX), machine.foreign());
    drop(registrar.acquire(address, 1).unwrap());
    let successor = AtomicU64::new(0);
    let reader = || {
        let least = successor.load(Relaxed);
        let lease = registrar.acquire(address, 1).unwrap();
        yield_now();
        assert!(machine.memory_of(&lease) >= least, "a stale hit");
    };
    let replacer = || {
        successor.store(machine.replace(address), Relaxed);
        reader();
    };
    together(&[&reader, &replacer, &reader]);
    assert_eq!(registrar.stats().entries, 1);
}

/// The budget is one entry, so the evicted one is used again at once, for the other region.
fn acquire_against_eviction(machine: &Machine) {
    let (registrar, chunks) = (machine.registrar(1), [machine.chunk(), machine.chunk()]);
    drop(registrar.acquire(chunks[0].address(), 1).unwrap());
    let acquire = |index: usize| match registrar.acquire(chunks[index].address(), 1) {
        Ok(lease) => machine.use_lease(lease, chunks[index].address()),
        Err(error) => assert_eq!(error.kind(), ErrorKind::BudgetExceeded),
    };
    together(&[&|| acquire(0), &|| acquire(1), &|| _ = registrar.evict_idle().unwrap()]);
}

/// Evicting a foreign region's last entry forgets the region, which another miss may just have found in its way.
fn misses_on_live_memory_against_eviction(machine: &Machine) {
    let (registrar, address) = (machine.registrar(2), machine.foreign());
    let worker = || {
        for _ in 0..3 {
            drop(registrar.acquire(address, 1).expect("the memory lives, and the budget has room"));
            registrar.evict_idle().unwrap();
        }
    };
    together(&[&worker, &worker, &worker]);
}

/// The library behind the registrar takes one registration, and another thread is undoing that one.
fn a_failed_registration_against_an_eviction(machine: &Machine) {
    let (registrar, chunks) = (machine.registrar(usize::MAX), [machine.chunk(), machine.chunk()]);
    machine.limit_handles(1);
    drop(registrar.acquire(chunks[0].address(), 1).unwrap());
    let acquire = || drop(registrar.acquire(chunks[1].address(), 1).expect("nothing is leased"));
    together(&[&acquire, &|| _ = registrar.evict_idle().unwrap()]);
}

fn acquire_against_close(machine: &Machine) {
    let (registrar, chunks) = (machine.registrar(usize::MAX), [machine.chunk(), machine.chunk()]);
    drop(registrar.acquire(chunks[0].address(), 1).unwrap());
    let acquire = |index: usize| match registrar.acquire(chunks[index].address(), 1) {
        Ok(lease) => machine.use_lease(lease, chunks[index].address()),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Closed),
    };
    let closer = || match registrar.close() {
        Ok(()) => machine.forbid_calls(),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Busy),
    };
    together(&[&|| acquire(0), &|| acquire(1), &closer]);
}

fn two_misses_on_one_region(machine: &Machine) {
    let (registrar, nccl, address) = (machine.registrar(usize::MAX), machine.nccl(), machine.foreign());
    let reader = || {
        machine.use_lease(registrar.acquire(address, 1).unwrap(), address);
        drop(nccl.acquire(address + MIB, 1).unwrap());
    };
    together(&[&reader, &reader]);
    assert_eq!((registrar.stats().registrations, machine.sim.calls("ncclCommRegister")), (1, 1));
}

fn last_leases_against_an_invalidation(machine: &Machine) {
    let (registrar, address) = (machine.registrar(usize::MAX), machine.foreign());
    let [first, second] = [(); 2].map(|()| registrar.acquire(address, 1).unwrap().into_token());
    let end = |token| machine.use_lease(Lease::from_token(token).unwrap(), address);
    together(&[&|| end(first), &|| end(second), &|| _ = machine.runtime.invalidate(address, 1).unwrap()]);
    assert_eq!((registrar.stats().entries, registrar.stats().deregistrations), (0, 1));
}

fn a_token_is_redeemed_once(machine: &Machine) {
    let (registrar, chunk) = (machine.registrar(usize::MAX), machine.chunk());
    let (token, redeemed) = (registrar.acquire(chunk.address(), 1).unwrap().into_token(), AtomicU64::new(0));
    let redeemer = || {
        redeemed.fetch_add(Lease::from_token(token).is_ok().into(), Relaxed);
        let next = registrar.acquire(chunk.address(), 1).unwrap().into_token();
        drop(Lease::from_token(next).unwrap());
    };
    together(&[&redeemer, &redeemer]);
    assert_eq!((redeemed.into_inner(), registrar.stats().leased), (1, 0));
}

fn attach_against_growth(machine: &Machine) {
    let (registrar, nccl, address) = (machine.registrar(usize::MAX), machine.nccl(), AtomicU64::new(0));
    let grower = || address.store(machine.chunk().into_raw() as u64, Relaxed);
    together(&[&grower, &|| machine.pool.attach(&registrar).unwrap(), &|| {
        machine.pool.attach(&nccl).unwrap()
    }]);
    for registrar in [&registrar, &*nccl] {
        assert!(registrar.lookup(address.load(Relaxed) as usize, 1).unwrap().is_some(), "a chunk slipped by");
        assert_eq!(registrar.stats().registrations, 1);
    }
}

/// A neighbour splits the index's nodes above a chunk, and leaves again.
fn a_lookup_against_changes_beside_it(machine: &Machine) {
    let (registrar, chunk, neighbour) = (machine.registrar(usize::MAX), machine.chunk(), machine.foreign());
    let reader = || {
        for _ in 0..3 {
            let info = machine.runtime.classify(chunk.address() + MIB).unwrap();
            assert_eq!((info.base, info.origin), (chunk.address(), Origin::Owned));
            assert_eq!(machine.runtime.classify(neighbour).unwrap().base, neighbour);
        }
    };
    let writer = || {
        drop(registrar.acquire(neighbour, 1).unwrap());
        machine.runtime.invalidate(neighbour, 1).unwrap();
    };
    together(&[&reader, &writer]);
}

/// A reader that holds an entry for a moment after its eviction must not look like a lease of another registrar.
fn a_late_reader_against_another_registrar(machine: &Machine) {
    let (first, second, chunk) =
        (machine.registrar(usize::MAX), machine.registrar(usize::MAX), machine.chunk());
    drop(first.acquire(chunk.address(), 1).unwrap());
    let writer = || {
        first.evict_idle().unwrap();
        drop(second.acquire(chunk.address(), 1).unwrap());
        yield_now();
        second.close().expect("nothing leases the second registrar");
    };
    together(&[&|| drop(first.lookup(chunk.address(), 1).unwrap()), &writer]);
}

/// Each thread holds one lock, and then does all that needs both.
fn two_communicator_locks(machine: &Machine) {
    let (nccls, address) = ([machine.nccl(), machine.nccl()], machine.foreign());
    for nccl in &nccls {
        machine.pool.attach(nccl).unwrap();
        drop(nccl.acquire(address, 1).unwrap());
    }
    let worker = |own: usize| {
        let _guard = nccls[own].lock().unwrap();
        let records = machine.records(own);
        yield_now();
        assert_eq!(machine.records(own), records, "another thread used a locked communicator");
        let outcomes = [nccls[1 - own].lock().map(drop), machine.pool.alloc_raw(8 * MIB).map(drop)];
        assert!(
            outcomes
                .iter()
                .all(|outcome| outcome.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::Busy))
        );
        machine.runtime.invalidate(address, 1).unwrap();
    };
    together(&[&|| worker(0), &|| worker(1)]);
    let chunks = machine.pool.stats().chunks;
    assert_eq!([0, 1].map(|index| machine.records(index).len()), [chunks; 2]);
}

/// The invalidation needs the lock, and the lock's holder needs the room that the invalidation gives back.
fn a_lock_holder_against_an_invalidation(machine: &Machine) {
    let (registrar, nccl) = (machine.registrar(1), machine.nccl());
    let (address, chunk) = (machine.foreign(), machine.chunk());
    drop((registrar.acquire(address, 1).unwrap(), nccl.acquire(address, 1).unwrap()));
    let holder = || {
        let _guard = nccl.lock().unwrap();
        yield_now();
        machine.use_lease(registrar.acquire(chunk.address(), 1).unwrap(), chunk.address());
    };
    together(&[&holder, &|| _ = machine.runtime.invalidate(address, 1).unwrap()]);
    assert_eq!(machine.records(0), []);
}

fn closing_a_communicator_against_an_invalidation(machine: &Machine) {
    let (nccl, address) = (machine.nccl(), machine.foreign());
    drop(nccl.acquire(address, 1).unwrap());
    let closer = || {
        nccl.close().expect("nothing leases it");
        assert_eq!(machine.records(0), [], "a record outlived the close");
    };
    together(&[&closer, &|| _ = machine.runtime.invalidate(address, 1).unwrap()]);
}
