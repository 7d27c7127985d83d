//! Non-blocking communicators, whose calls return before NCCL has finished them.

use dunnage::sys::NcclError;
use dunnage::{ErrorKind, Group, Nccl, NcclOptions, WorkspaceOptions};

use crate::common::{MIB, Rank, Rig, assert_fails, eventually};
use crate::job::{all, job};

const SOON_READY: &str = "nccl_blocking=off,polls=3";

/// Leaves the communicator in progress, as its owner's enqueue does.
fn begin_a_call(rank: &Rank, address: usize) {
    // SAFETY: the communicator and the stream are this rank's, and the wait below ends the use of the memory.
    let begun = unsafe { rank.nccl.all_gather(address, address + 8, 8, rank.comm, rank.stream.raw()) };
    assert_eq!(begun.unwrap_err().code, NcclError::IN_PROGRESS);
    rank.stream.synchronize().unwrap();
}

#[test]
fn windows_and_all_gathers_are_waited_for() {
    job(2, all(SOON_READY), |process| {
        let nccl = process.nccl();
        for group in [process.group(), Group::over_nccl(&process.pool, &nccl).unwrap()] {
            let work = group.alloc_with::<u8>(MIB, &WorkspaceOptions::new().window(&nccl)).unwrap();
            assert_eq!((work.window().is_some(), work.window_fallback()), (true, None));
            assert_eq!(process.sim().usage().nccl_windows, 1);
        }
    });
}

#[test]
fn making_a_registrar_needs_a_ready_communicator_and_deregistering_waits_for_one() {
    let rig = Rig::sim(SOON_READY.parse().unwrap());
    let (sim, runtime) = (rig.sim.as_ref().unwrap(), rig.new_runtime());
    rig.ranks(1, |rank| {
        let (pool, nccl) = rank.attached_pool(&runtime);
        let (kept, freed) = (pool.alloc::<u8>(8 * MIB).unwrap(), pool.alloc::<u8>(64 * MIB).unwrap());
        begin_a_call(rank, kept.address());
        // SAFETY: the communicator is this rank's.
        let early = unsafe { Nccl::with_options(&rig.new_runtime(), rank.comm, NcclOptions::new()) };
        assert_fails(early, ErrorKind::Busy, "not ready");
        drop(freed);
        pool.trim(0).unwrap();
        assert_eq!((nccl.stats().deregistrations, sim.nccl_records(rank.comm).len()), (1, 1));
        assert_eq!(sim.breaches(), [""; 0]);
    });
}

#[test]
fn abandoning_ends_a_wait_for_a_call_that_never_finishes() {
    let rig = Rig::sim("nccl_blocking=off,polls=4000000000".parse().unwrap());
    let (sim, pool) = (rig.sim.as_ref().unwrap(), rig.new_pool(Default::default()));
    let (runtime, _current) = (pool.device().runtime(), rig.context.enter().unwrap());
    let api = runtime.nccl().unwrap();
    let comm = api.init_rank(1, api.unique_id().unwrap(), 0).unwrap();
    // SAFETY: the registrar is abandoned before the communicator is aborted.
    let nccl = unsafe { Nccl::with_options(runtime, comm, NcclOptions::new()) }.unwrap();
    let gather = |mine: &[u8], all: &mut [u8]| {
        all.copy_from_slice(mine);
        Ok(())
    };
    let group = Group::new(&pool, 0, 1, gather).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| sim.usage().nccl_windows == 1);
            nccl.abandon();
        });
        let outcome = group.alloc_with::<u8>(MIB, &WorkspaceOptions::new().window(&nccl));
        assert_fails(outcome, ErrorKind::RankFailed, "is closed");
    });
    assert_eq!((sim.calls("ncclCommWindowRegister"), sim.calls("ncclCommDeregister")), (1, 0));
    // SAFETY: as above.
    unsafe { api.abort(comm) }.unwrap();
}
