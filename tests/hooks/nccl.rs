//! Hooks and communicators.

use dunnage::sys::NcclError;
use dunnage::*;

use crate::common::*;
use crate::*;

rig_tests!(
    sim_ranks,
    crate::hooked_sim(),
    #[cfg(test)],
    a_remap_is_right_without_asking_the_cache_again,
    a_running_exchange_finishes_before_its_buffer_is_deregistered
);
rig_tests!(
    gpu_ranks,
    crate::hooked_gpu(),
    #[ignore = "needs two NCCL ranks: two GPUs, or NCCL 2.30.3 or later"],
    a_remap_is_right_without_asking_the_cache_again,
    a_running_exchange_finishes_before_its_buffer_is_deregistered
);

/// Whether the exchange after the remap is right on each rank.
fn exchange_across_a_remap(rig: &Rig) -> Vec<bool> {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let (nccl, memory) = (rank.registrar(&runtime, NcclOptions::new()), Vmm::new(&rank.context, 8 * MIB));
        let _lease = nccl.acquire(memory.address, memory.bytes).unwrap();
        assert!(rank.exchange_is_right(rig, memory.address, memory.bytes, 0));
        rank.barrier();
        memory.remap();
        let right = rank.exchange_is_right(rig, memory.address, memory.bytes, 1);
        rank.barrier();
        right
    })
}

fn a_remap_is_right_without_asking_the_cache_again(rig: &Rig) {
    assert_eq!(exchange_across_a_remap(rig), [true, true]);
}

#[test]
fn without_hooks_the_same_remap_is_wrong() {
    let rig = Rig::sim(Default::default());
    assert_eq!(exchange_across_a_remap(&rig), [false, false]);
    rig.take_breaches();
}

fn a_running_exchange_finishes_before_its_buffer_is_deregistered(rig: &Rig) {
    let (runtime, bytes) = (rig.new_runtime(), 8 * MIB);
    rig.ranks(2, |rank| {
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        let [send, receive] = [(); 2].map(|()| Vmm::new(&rank.context, bytes));
        [&send, &receive].iter().for_each(|memory| drop(nccl.acquire(memory.address, bytes).unwrap()));
        rank.exchange(send.address, receive.address, bytes);
        rig.fill(&rank.stream, send.address, rank.index as u8 + 1, bytes);
        rig.stall(&rank.stream);
        rank.queue_exchange(send.address, receive.address, bytes);
        rank.barrier();
        drop(send);
        assert_eq!(nccl.stats().entries, 1);
        assert!(rig.read(receive.address, bytes) == vec![2 - rank.index as u8; bytes]);
        rank.barrier();
    });
}

#[test]
fn an_unmap_that_fails_leaves_the_nccl_record() {
    let rig = hooked_sim();
    let (runtime, sim) = (rig.new_runtime(), rig.sim.as_ref().unwrap());
    rig.ranks(1, |rank| {
        let (nccl, memory) = (rank.registrar(&runtime, NcclOptions::new()), Vmm::new(&rank.context, 2 * MIB));
        drop(nccl.acquire(memory.address, 1).unwrap());
        sim.fail("cuMemUnmap", 0, 999);
        // SAFETY: the call is made to fail.
        assert_eq!(unsafe { rig.cuda.unmap(memory.address, memory.bytes) }.unwrap_err().code, 999);
        assert_eq!(sim.nccl_records(rank.comm), [(memory.address, memory.bytes)]);
        drop(memory);
        assert_eq!((sim.nccl_records(rank.comm), sim.unmapped_while_registered()), (vec![], 0));
    });
}

#[test]
fn a_forgotten_registrar_is_closed_with_its_communicator() {
    let rig = hooked_sim();
    let (runtime, sim, _current) =
        (rig.new_runtime(), rig.sim.as_ref().unwrap(), rig.context.enter().unwrap());
    let (api, pool) = (runtime.nccl().unwrap(), Pool::new(&runtime.device(0).unwrap()).unwrap());
    let work = pool.alloc::<u8>(MIB).unwrap();
    // Each communicator gets the address of the one before.
    for (abort, deregistrations) in [(false, 1), (true, 1), (false, 2)] {
        let comm = api.init_rank(1, api.unique_id().unwrap(), 0).unwrap();
        // SAFETY: the communicator is ours, and hooks tell dunnage of its end.
        let nccl = unsafe { Nccl::with_options(&runtime, comm, NcclOptions::new()) }.unwrap();
        pool.attach(&nccl).unwrap();
        let lease = nccl.acquire(work.address(), 1).unwrap();
        // SAFETY: as above.
        let ended: Result<(), NcclError> = unsafe { if abort { api.abort(comm) } else { api.destroy(comm) } };
        ended.unwrap();
        assert_eq!(sim.calls("ncclCommDeregister"), deregistrations);
        assert!(lease.is_evicted());
        assert_fails(nccl.acquire(work.address(), 1), ErrorKind::Closed, "is closed");
        drop((lease, pool.alloc::<u8>(64 * MIB).unwrap()));
        pool.trim(0).unwrap();
        nccl.close().unwrap();
        assert_eq!(sim.calls("ncclCommDeregister"), deregistrations);
    }
}
