//! NCCL records that a captured operation keeps after we have deregistered.

use dunnage::sim::Profile;
use dunnage::*;

use crate::common::*;
use crate::on_both_with_ranks;

on_both_with_ranks!(
    a_chunk_under_a_record_stays_mapped_and_counted,
    a_chunk_whose_record_has_gone_makes_room_under_a_limit,
    a_dropped_pools_chunk_goes_in_a_sweep_after_its_record,
    a_detached_pools_chunk_stays_under_its_record,
    a_chunk_released_with_no_registrar_open_leaves_its_address_unused,
    a_record_that_nccl_made_by_itself_is_avoided,
    new_foreign_memory_under_a_record_is_refused_until_it_has_gone,
    foreign_memory_is_refused_by_a_registrar_made_again,
    a_record_of_the_same_memory_refuses_nothing,
);

const BYTES: usize = 8 * MIB;
/// More chunks than the quarantine holds addresses.
const CHURN: usize = 300;

/// Exchanges on the memory, and then captures an exchange in a graph that is never launched.
fn capture(rig: &Rig, rank: &Rank, address: usize) -> Graph {
    assert!(rank.exchange_is_right(rig, address, BYTES, 0));
    rank.barrier();
    let graph = rig.capture(&rank.stream, || {
        rank.barrier();
        rank.queue_exchange(address, address + BYTES / 2, BYTES / 2);
        rank.barrier();
    });
    rank.barrier();
    graph
}

/// Destroys a graph, and makes enough operations for NCCL to notice.
fn destroy(rank: &Rank, graph: Graph) {
    drop(graph);
    let mut memory = None;
    in_turn(rank, || memory = Some(Vmm::new(&rank.context, 2 * MIB)));
    let address = memory.as_ref().unwrap().address;
    (0..100).for_each(|_| rank.exchange(address, address + KIB, KIB));
}

/// Ranks are threads, which share their addresses. One at a time, each gets those that it expects.
fn in_turn(rank: &Rank, mut body: impl FnMut()) {
    for turn in 0..rank.size {
        rank.barrier();
        if turn == rank.index {
            body();
        }
    }
    rank.barrier();
}

fn is_mapped(runtime: &Runtime, address: usize) -> bool {
    runtime.classify(address).unwrap().kind != MemoryKind::Host
}

/// Makes and releases chunks until every address has come round. None may overlap the memory that was at `old`.
fn churn(rank: &Rank, pool: &Pool, old: usize) {
    in_turn(rank, || {
        for round in 0..CHURN {
            let address = pool.alloc::<u8>(BYTES).unwrap().address();
            assert!(!(old..old + BYTES).contains(&address), "the address came back in round {round}");
            pool.trim(0).unwrap();
        }
    });
}

fn a_new_buffer_is_right(rig: &Rig, rank: &Rank, pool: &Pool) {
    let buffer = pool.alloc::<u8>(BYTES).unwrap();
    assert!(rank.exchange_is_right(rig, buffer.address(), BYTES, 1));
    rank.barrier();
}

fn a_chunk_under_a_record_stays_mapped_and_counted(rig: &Rig) {
    rig.ranks(2, |rank| {
        let runtime = rig.new_runtime();
        let (pool, _nccl) = rank.attached_pool(&runtime);
        let buffer = pool.alloc::<u8>(BYTES).unwrap();
        let (old, graph) = (buffer.address(), capture(rig, rank, buffer.address()));
        drop(buffer);
        assert_eq!((pool.trim(0).unwrap(), pool.stats().reserved_bytes), (0, BYTES));
        churn(rank, &pool, old);
        a_new_buffer_is_right(rig, rank, &pool);
        runtime.check_invariants();
        assert!(is_mapped(&runtime, old));
        destroy(rank, graph);
        pool.trim(0).unwrap();
        assert_eq!((pool.stats().reserved_bytes, is_mapped(&runtime, old)), (0, false));
    });
}

fn a_chunk_whose_record_has_gone_makes_room_under_a_limit(rig: &Rig) {
    rig.ranks(2, |rank| {
        let runtime = rig.new_runtime();
        let device = runtime.device(rank.context.ordinal()).unwrap();
        let pool = Pool::with_options(&device, PoolOptions::new().limit(BYTES)).unwrap();
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        pool.attach(&nccl).unwrap();
        let buffer = pool.alloc::<u8>(BYTES).unwrap();
        let graph = capture(rig, rank, buffer.address());
        drop(buffer);
        pool.trim(0).unwrap();
        assert_fails(pool.alloc::<u8>(BYTES), ErrorKind::LimitReached, "limit");
        destroy(rank, graph);
        a_new_buffer_is_right(rig, rank, &pool);
    });
}

fn a_dropped_pools_chunk_goes_in_a_sweep_after_its_record(rig: &Rig) {
    rig.ranks(2, |rank| {
        let runtime = rig.new_runtime();
        let (pool, _nccl) = rank.attached_pool(&runtime);
        let buffer = pool.alloc::<u8>(BYTES).unwrap();
        let (old, graph) = (buffer.address(), capture(rig, rank, buffer.address()));
        drop((buffer, pool));
        runtime.sweep().unwrap();
        assert!(is_mapped(&runtime, old));
        destroy(rank, graph);
        runtime.sweep().unwrap();
        assert!(!is_mapped(&runtime, old));
    });
}

fn a_detached_pools_chunk_stays_under_its_record(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (pool, nccl) = rank.attached_pool(&rig.new_runtime());
        let buffer = pool.alloc::<u8>(BYTES).unwrap();
        let graph = capture(rig, rank, buffer.address());
        // The record is of this very memory, so attaching again is fine.
        pool.detach(&nccl).and_then(|()| pool.attach(&nccl)).unwrap();
        assert!(rank.exchange_is_right(rig, buffer.address(), BYTES, 1));
        pool.detach(&nccl).unwrap();
        drop(buffer);
        assert_eq!(pool.trim(0).unwrap(), 0);
        destroy(rank, graph);
        assert_eq!(pool.trim(0).unwrap(), BYTES);
    });
}

fn a_chunk_released_with_no_registrar_open_leaves_its_address_unused(rig: &Rig) {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let (pool, nccl) = rank.attached_pool(&runtime);
        let buffer = pool.alloc::<u8>(BYTES).unwrap();
        let (old, graph) = (buffer.address(), capture(rig, rank, buffer.address()));
        nccl.close().unwrap();
        drop(buffer);
        assert_eq!(pool.trim(0).unwrap(), BYTES);
        churn(rank, &pool, old);
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        pool.attach(&nccl).unwrap();
        churn(rank, &pool, old);
        a_new_buffer_is_right(rig, rank, &pool);
        destroy(rank, graph);
    });
}

fn a_record_that_nccl_made_by_itself_is_avoided(rig: &Rig) {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let pool = Pool::new(&runtime.device(rank.context.ordinal()).unwrap()).unwrap();
        let buffer = pool.alloc::<u8>(BYTES).unwrap();
        let (old, graph) = (buffer.address(), capture(rig, rank, buffer.address()));
        drop(buffer);
        pool.trim(0).unwrap();
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        pool.attach(&nccl).unwrap();
        churn(rank, &pool, old);
        a_new_buffer_is_right(rig, rank, &pool);
        destroy(rank, graph);
    });
}

/// `replace` puts new memory at the address, and may change the registrar.
fn foreign_is_refused(rig: &Rig, replace: impl Fn(&Rank, &Vmm, &mut Nccl) + Sync) {
    rig.ranks(2, |rank| {
        let mut nccl = rank.registrar(&rig.new_runtime(), NcclOptions::new());
        let memory = Vmm::new(&rank.context, BYTES);
        drop(nccl.acquire(memory.address, BYTES).unwrap());
        let graph = capture(rig, rank, memory.address);
        replace(rank, &memory, &mut nccl);
        for _ in 0..2 {
            assert_fails(nccl.acquire(memory.address, BYTES), ErrorKind::Busy, "Destroy that graph");
        }
        assert_eq!(nccl.stats().entries, 0);
        destroy(rank, graph);
        drop(nccl.acquire(memory.address, BYTES).unwrap());
        assert!(rank.exchange_is_right(rig, memory.address, BYTES, 1));
        drop(nccl);
    });
}

fn new_foreign_memory_under_a_record_is_refused_until_it_has_gone(rig: &Rig) {
    foreign_is_refused(rig, |_, memory, _| memory.remap());
    foreign_is_refused(rig, |_, memory, nccl| {
        nccl.runtime().about_to_free(memory.address, BYTES).unwrap();
        memory.remap();
    });
}

fn foreign_memory_is_refused_by_a_registrar_made_again(rig: &Rig) {
    for closes_first in [true, false] {
        foreign_is_refused(rig, |rank, memory, nccl| {
            (!closes_first).then(|| memory.remap());
            nccl.close().unwrap();
            closes_first.then(|| memory.remap());
            *nccl = rank.registrar(nccl.runtime(), NcclOptions::new());
        });
    }
}

#[test]
fn hooks_do_not_change_that_foreign_memory_is_refused() {
    foreign_is_refused(&Rig::sim("hooks".parse().unwrap()), |_, memory, nccl| {
        memory.remap();
        assert_eq!(nccl.stats().entries, 0);
    });
}

fn a_record_of_the_same_memory_refuses_nothing(rig: &Rig) {
    rig.ranks(2, |rank| {
        let runtime = rig.new_runtime();
        let (nccl, memory) = (rank.registrar(&runtime, NcclOptions::new()), Vmm::new(&rank.context, BYTES));
        // SAFETY: the communicator is this rank's.
        let own = unsafe { rank.nccl.register(rank.comm, memory.address, BYTES) }.unwrap();
        let graph = capture(rig, rank, memory.address);
        for round in 1..3 {
            drop(nccl.acquire(memory.address, BYTES).unwrap());
            assert!(rank.exchange_is_right(rig, memory.address, BYTES, round));
            runtime.invalidate(memory.address, BYTES).unwrap();
        }
        destroy(rank, graph);
        // SAFETY: as above, and no work uses the record.
        unsafe { rank.nccl.deregister(rank.comm, own) }.unwrap();
    });
}

/// Whether the communicator still lives is not known, so its addresses are avoided for good.
#[test]
fn each_avoided_address_is_tried_once() {
    let rig = Rig::sim(Profile::default());
    rig.ranks(1, |rank| {
        let (pool, nccl) = rank.attached_pool(&rig.new_runtime());
        let alloc = || pool.alloc_with::<u8>(2 * MIB, &AllocOptions::new().dedicated(true)).unwrap();
        let buffers: Vec<_> = (0..2 * CHURN).map(|_| alloc()).collect();
        for buffer in &buffers {
            // SAFETY: the communicator is this rank's, and frees the handle when it is destroyed.
            unsafe { rank.nccl.register(rank.comm, buffer.address(), 1) }.unwrap();
        }
        nccl.close().unwrap();
        drop(buffers);
        pool.trim(0).unwrap();
        let maps = || rig.sim.as_ref().unwrap().calls("cuMemMap") as usize;
        let before = maps();
        for _ in 0..2 * CHURN {
            drop(alloc());
            pool.trim(0).unwrap();
        }
        assert_eq!(maps() - before, 4 * CHURN);
    });
}

/// Small allocations share a page, and so a record.
#[test]
fn a_neighbours_record_refuses_nothing() {
    let rig = Rig::sim(Profile::default());
    rig.ranks(1, |rank| {
        let nccl = rank.registrar(&rig.new_runtime(), NcclOptions::new().allow_non_vmm(true));
        let neighbour = rig.cuda.alloc(512).unwrap();
        let _lease = nccl.acquire(neighbour, 1).unwrap();
        for bytes in [512, 512, 6 * KIB, 6 * KIB, 64 * KIB, 64 * KIB] {
            let address = rig.cuda.alloc(bytes).unwrap();
            drop(nccl.acquire(address, bytes).unwrap());
            // SAFETY: it is ours, and unused.
            unsafe { rig.cuda.free(address) }.unwrap();
        }
        // SAFETY: as above.
        unsafe { rig.cuda.free(neighbour) }.unwrap();
    });
}

#[test]
fn null_handles_are_no_record() {
    let rig = Rig::sim("nccl_local_register=off".parse().unwrap());
    rig.ranks(1, |rank| {
        let (pool, _nccl) = rank.attached_pool(&rig.new_runtime());
        drop(pool.alloc::<u8>(BYTES).unwrap());
        assert_eq!(pool.trim(0).unwrap(), BYTES);
    });
}

/// A deregistration that was left for the lock's holder must be done before that thread registers the successor,
/// which would otherwise share the old record.
#[test]
fn a_queued_deregistration_is_done_before_the_lock_holder_registers() {
    let rig = Rig::sim(Profile::default());
    rig.ranks(2, |rank| {
        let runtime = rig.new_runtime();
        let (nccl, memory) = (rank.registrar(&runtime, NcclOptions::new()), Vmm::new(&rank.context, BYTES));
        // SAFETY: the registrar is dropped before its communicator is destroyed.
        let (comm, other) = unsafe {
            let comm = rank.nccl.split(rank.comm, 0, 0).unwrap();
            (comm, Nccl::with_options(&runtime, comm, NcclOptions::new()).unwrap())
        };
        drop(nccl.acquire(memory.address, BYTES).unwrap());
        assert!(rank.exchange_is_right(&rig, memory.address, BYTES, 0));
        let guard = nccl.lock().unwrap();
        // A thread that holds another lock does not wait for ours.
        let invalidate = || other.lock().and_then(|_guard| runtime.invalidate(memory.address, BYTES));
        assert_eq!(std::thread::scope(|scope| scope.spawn(invalidate).join().unwrap()).unwrap(), 1);
        assert_eq!(nccl.stats().deregistrations, 0);
        memory.remap();
        drop(nccl.acquire(memory.address, BYTES).unwrap());
        assert!(rank.exchange_is_right(&rig, memory.address, BYTES, 1));
        drop(guard);
        drop(other);
        // SAFETY: nothing uses it any more.
        unsafe { rank.nccl.destroy(comm) }.unwrap();
    });
}
