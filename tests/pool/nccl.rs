//! Pools attached to NCCL.

use std::sync::Barrier;

use dunnage::sim::Profile;
use dunnage::sys::NcclError;
use dunnage::*;

use crate::common::*;
use crate::on_both_with_ranks;

on_both_with_ranks!(
    by_hand_a_remapped_address_moves_wrong_data,
    through_the_pool_a_thousand_rounds_are_right,
    attach_covers_present_and_future_chunks_for_communicators_that_come_and_go,
    wrong_memory_is_refused_with_the_reason,
    one_rank_alone_grows_trims_and_runs_out,
);

fn by_hand_a_remapped_address_moves_wrong_data(rig: &Rig) {
    let right = rig.ranks(2, |rank| {
        let memory = Vmm::new(&rank.context, 8 * MIB);
        // SAFETY: the communicator is this rank's.
        let handle = unsafe { rank.nccl.register(rank.comm, memory.address, memory.bytes) }.unwrap();
        assert!(rank.exchange_is_right(rig, memory.address, memory.bytes, 0));
        rank.barrier();
        memory.remap();
        let right = rank.exchange_is_right(rig, memory.address, memory.bytes, 1);
        // SAFETY: as above, and the exchange has finished.
        unsafe { rank.nccl.deregister(rank.comm, handle) }.unwrap();
        rank.barrier();
        right
    });
    assert_eq!(right, [false, false]);
    rig.take_breaches();
}

fn through_the_pool_a_thousand_rounds_are_right(rig: &Rig) {
    let runtime = rig.new_runtime();
    let most = if rig.sim.is_some() { 128 * KIB } else { 24 * MIB };
    rig.ranks(2, |rank| {
        let (pool, nccl) = rank.attached_pool(&runtime);
        let mut random = fastrand::Rng::with_seed(1);
        let mut round = |round| {
            let work = pool.alloc::<u8>(random.usize(80 * KIB..most)).unwrap();
            assert!(rank.exchange_is_right(rig, work.address(), work.len(), round), "round {round}");
            drop(work);
            pool.trim(0).unwrap();
            rank.barrier();
        };
        // NCCL makes its connections in the first exchanges.
        (0..10).for_each(&mut round);
        let free = rank.context.memory_info().unwrap().0;
        (0..1000).for_each(&mut round);
        assert_eq!(rank.context.memory_info().unwrap().0, free);
        rank.barrier();
        let stats = nccl.stats();
        assert_eq!((stats.registrations, stats.deregistrations), (1010, 1010));
    });
    if let Some(sim) = &rig.sim {
        assert_eq!((sim.staged_transfers(), sim.unmapped_while_registered()), (0, 0));
    }
}

fn attach_covers_present_and_future_chunks_for_communicators_that_come_and_go(rig: &Rig) {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let (pool, first) = rank.attached_pool(&runtime);
        let mut buffers = vec![pool.alloc::<u8>(8 * MIB).unwrap()];
        let handles = |buffer: &Buffer<u8>| {
            pool.query(buffer.address()).unwrap().registrations.iter().filter(|one| one.handle != 0).count()
        };
        for round in 0..2 {
            rank.barrier();
            // SAFETY: the registrar is closed before its communicator is destroyed.
            let (comm, second) = unsafe {
                let comm = rank.nccl.split(rank.comm, 0, rank.index as i32).unwrap();
                (comm, Nccl::with_options(&runtime, comm, NcclOptions::new()).unwrap())
            };
            assert!(second.lookup(buffers[0].address(), 1).unwrap().is_none());
            pool.attach(&second).unwrap();
            buffers.push(pool.alloc(8 * MIB).unwrap());
            assert!(buffers.iter().all(|buffer| handles(buffer) == 2));
            assert!(rank.exchange_is_right(rig, buffers[round].address(), 8 * MIB, round));
            second.close().unwrap();
            rank.barrier();
            // SAFETY: nothing uses it any more.
            unsafe { rank.nccl.destroy(comm) }.unwrap();
            assert_fails(second.acquire(buffers[0].address(), 1), ErrorKind::Closed, "closed");
            buffers.push(pool.alloc(8 * MIB).unwrap());
            assert!(buffers.iter().all(|buffer| handles(buffer) == 1));
        }
        pool.detach(&first).unwrap();
        assert!(buffers.iter().all(|buffer| handles(buffer) == 0));
    });
}

fn wrong_memory_is_refused_with_the_reason(rig: &Rig) {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let device = runtime.device(rank.context.ordinal()).unwrap();
        let legacy = Pool::with_options(&device, PoolOptions::new().backing(Backing::MemAlloc)).unwrap();
        let address = rig.cuda.alloc(4 * MIB).unwrap();
        // SAFETY: the stream is this rank's.
        let pooled = unsafe { rig.cuda.alloc_async(MIB, rank.stream.raw()) }.unwrap();

        let strict = rank.registrar(&runtime, NcclOptions::new());
        assert_fails(
            strict.acquire(&raw const address as usize, 8),
            ErrorKind::HostPointer,
            "not the address of the variable",
        );
        assert_fails(strict.acquire(address, 8), ErrorKind::Ineligible, "cudaMalloc memory");
        assert_fails(legacy.attach(&strict), ErrorKind::Ineligible, "VMM backing");
        // SAFETY: the communicator is live, and null is refused before it is used.
        unsafe {
            assert_fails(
                Nccl::with_options(&runtime, rank.comm, NcclOptions::new()),
                ErrorKind::InvalidArgument,
                "already has",
            );
            assert_fails(
                Nccl::with_options(&runtime, std::ptr::null_mut::<()>(), NcclOptions::new()),
                ErrorKind::InvalidArgument,
                "NULL",
            );
        }
        drop(strict);

        let lenient = rank.registrar(&runtime, NcclOptions::new().allow_non_vmm(true));
        assert_ne!(lenient.acquire(address, 8).unwrap().handle(), 0);
        legacy.attach(&lenient).unwrap();
        assert_fails(lenient.acquire(pooled, 8), ErrorKind::Ineligible, "async-pool");
        drop(lenient);
        // SAFETY: both are ours, and unused.
        unsafe { rig.cuda.free(address).and(rig.cuda.free_async(pooled, rank.stream.raw())) }.unwrap();
        rank.stream.synchronize().unwrap();
    });
}

fn one_rank_alone_grows_trims_and_runs_out(rig: &Rig) {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let (pool, nccl) = rank.attached_pool(&runtime);
        let work = pool.alloc::<u8>(8 * MIB).unwrap();
        assert!(rank.exchange_is_right(rig, work.address(), work.len(), 0));
        let handle = nccl.acquire(work.address(), 1).unwrap().handle();
        rank.barrier();
        if rank.index == 0 {
            let all: Vec<_> = std::iter::from_fn(|| pool.alloc::<u8>(4 * GIB).ok()).collect();
            assert!(!all.is_empty());
            assert_eq!(nccl.evict_idle().unwrap(), 0);
            drop(all);
            pool.trim(0).unwrap();
        }
        rank.barrier();
        assert_eq!(
            (nccl.stats().entries, nccl.lookup(work.address(), work.len()).unwrap().unwrap().handle()),
            (1, handle)
        );
        assert!(rank.exchange_is_right(rig, work.address(), work.len(), 1));
    });
}

#[test]
fn a_failed_attach_rolls_back() {
    let rig = Rig::sim(Profile::default());
    let (sim, runtime) = (rig.sim.as_ref().unwrap(), rig.new_runtime());
    rig.ranks(1, |rank| {
        let pool = Pool::new(&runtime.device(0).unwrap()).unwrap();
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        let _buffers = [(); 3].map(|()| pool.alloc::<u8>(8 * MIB).unwrap());
        sim.fail("ncclCommRegister", 2, NcclError::SYSTEM);
        assert_fails(pool.attach(&nccl), ErrorKind::RegistrationFailed, "ncclSystemError");
        let _later = pool.alloc::<u8>(8 * MIB).unwrap();
        assert_eq!(sim.nccl_records(rank.comm), []);
        pool.attach(&nccl).unwrap();
        assert_eq!(sim.nccl_records(rank.comm).len(), 4);
        let other_device = Pool::new(&runtime.device(1).unwrap()).unwrap();
        assert_fails(other_device.attach(&nccl), ErrorKind::Ineligible, "device 1");
        assert_fails(
            rig.new_pool(PoolOptions::new()).attach(&nccl),
            ErrorKind::InvalidArgument,
            "another runtime",
        );
    });
}

#[test]
fn registration_that_nccl_switched_off_is_reported_or_refused() {
    for (profile, reason) in
        [("nccl_local_register=off", "Unset NCCL_LOCAL_REGISTER"), ("nccl=2.19.3", "NVLS")]
    {
        let rig = Rig::sim(profile.parse().unwrap());
        let runtime = rig.new_runtime();
        rig.ranks(1, |rank| {
            let (pool, nccl) = rank.attached_pool(&runtime);
            let _buffer = pool.alloc::<u8>(1).unwrap();
            assert!(nccl.fallback().unwrap().contains(reason));
            drop(nccl);
            let strict = rank.registrar(&runtime, NcclOptions::new().require_registration(true));
            assert_fails(pool.attach(&strict), ErrorKind::RegistrationFailed, reason);
        });
    }
}

#[test]
fn an_old_nccl_is_refused() {
    let rig = Rig::sim("old_nccl".parse().unwrap());
    rig.ranks(1, |rank| {
        // SAFETY: the communicator is live.
        let nccl = unsafe { Nccl::with_options(&rig.new_runtime(), rank.comm, NcclOptions::new()) };
        assert_fails(nccl, ErrorKind::LibraryTooOld, "2.18.5");
    });
}

#[test]
fn an_aborted_communicator_is_forgotten_while_its_lock_is_held() {
    let rig = Rig::sim(Profile::default());
    let (sim, pool) = (rig.sim.as_ref().unwrap(), rig.new_pool(PoolOptions::new()));
    let (runtime, _current) = (pool.device().runtime(), rig.context.enter().unwrap());
    let api = runtime.nccl().unwrap();
    let buffer = pool.alloc::<u8>(1).unwrap();
    let mut addresses = Vec::new();
    for _ in 0..2 {
        let comm = api.init_rank(1, api.unique_id().unwrap(), 0).unwrap();
        addresses.push(comm);
        // SAFETY: the registrar is abandoned before the communicator is aborted.
        let nccl = unsafe { Nccl::with_options(runtime, comm, NcclOptions::new()) }.unwrap();
        assert!(nccl.lookup(buffer.address(), 1).unwrap().is_none());
        pool.attach(&nccl).unwrap();
        let lease = nccl.acquire(buffer.address(), 1).unwrap();
        let stuck = nccl.lock().unwrap();
        std::thread::scope(|scope| scope.spawn(|| nccl.abandon()).join().unwrap());
        // SAFETY: as above.
        unsafe { api.abort(comm) }.unwrap();
        assert!(lease.is_evicted());
        drop((stuck, lease));
    }
    assert_eq!((addresses[0], sim.calls("ncclCommDeregister")), (addresses[1], 0));
}

#[test]
fn a_thread_with_one_lock_only_tries_another() {
    let rig = Rig::sim(Profile::default().with(|profile| profile.devices = 1));
    let (sim, runtime) = (rig.sim.as_ref().unwrap(), rig.new_runtime());
    let pool = Pool::new(&runtime.device(0).unwrap()).unwrap();
    let step = Barrier::new(2);
    rig.ranks(2, |rank| {
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        pool.attach(&nccl).unwrap();
        pool.reserve(MIB).unwrap();
        step.wait();
        let outer = (nccl.lock().unwrap(), nccl.lock().unwrap());
        step.wait();
        if rank.index == 0 {
            assert_fails(pool.alloc::<u8>(64 * MIB), ErrorKind::Busy, "reserve ahead");
            pool.trim(0).unwrap();
        }
        step.wait();
        // The other rank's deregistration waits for its unlock, and the memory for that.
        assert_eq!(sim.nccl_records(rank.comm).is_empty(), rank.index == 0);
        assert_ne!(sim.usage().mappings, 0);
        step.wait();
        drop(outer);
        step.wait();
        assert_eq!((sim.usage().mappings, sim.unmapped_while_registered()), (0, 0));
        // SAFETY: no guard is left.
        assert_fails(unsafe { nccl.unlock() }, ErrorKind::InvalidArgument, "does not hold");
    });
}
