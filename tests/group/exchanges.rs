//! Workspaces in use, on the simulator and on a GPU. The ranks are threads.

use std::sync::Arc;

use dunnage::{ErrorKind, Group, Nccl, NcclOptions, Pool, PoolOptions, Runtime, WorkspaceOptions};

use crate::common::{MIB, Rank, Rig};
use crate::job::Hub;

crate::on_both_with_ranks!(
    every_route_moves_the_right_bytes,
    a_group_over_nccl_agrees,
    one_rank_gets_a_window_or_the_reason
);

pub fn pool_and_registrar(rig: &Rig, rank: &Rank, options: PoolOptions) -> (Pool, Nccl) {
    let runtime = Runtime::new(rig.platform.clone()).unwrap();
    let pool = Pool::with_options(&runtime.device(rank.context.ordinal()).unwrap(), options).unwrap();
    // SAFETY: the communicator outlives the rank's body.
    (pool, unsafe { Nccl::with_options(&runtime, rank.comm, NcclOptions::new()) }.unwrap())
}

fn every_route_moves_the_right_bytes(rig: &Rig) {
    let hub = Arc::new(Hub::default());
    rig.ranks(2, |rank| {
        let (pool, nccl) = pool_and_registrar(rig, rank, PoolOptions::new().peer_access(true));
        let group = Group::new(&pool, rank.index, 2, hub.callback(rank.index, 2)).unwrap();
        let options = WorkspaceOptions::new().register(&nccl).all_peers().require_peers(true);
        let mut work = group.alloc_with::<u8>(0, &options).unwrap();
        for (round, half) in [(0, MIB), (10, 3 * MIB), (20, 9 * MIB)] {
            work.resize(2 * half).unwrap();
            let (ours, theirs) = (round + 1 + rank.index as u8, round + 2 - rank.index as u8);
            rig.fill(&rank.stream, work.address(), ours, 2 * half);
            rank.exchange(work.address(), work.address() + half, half);
            assert!(rig.read(work.address() + half, half) == vec![theirs; half]);

            rig.fill(&rank.stream, work.peer(1 - rank.index).unwrap(), ours, half);
            rank.stream.synchronize().unwrap();
            rank.barrier();
            assert!(rig.read(work.address(), half) == vec![theirs; half]);
        }
    });
    assert!(
        rig.sim.as_ref().is_none_or(|sim| sim.zero_copy_transfers() == 12 && sim.staged_transfers() == 0)
    );
}

fn a_group_over_nccl_agrees(rig: &Rig) {
    rig.ranks(2, |rank| {
        let limit = if rank.index == 1 { 4 * MIB } else { 64 * MIB };
        let (pool, nccl) = pool_and_registrar(rig, rank, PoolOptions::new().limit(limit));
        let group = Group::over_nccl(&pool, &nccl).unwrap();
        let error = group.alloc::<u8>(8 * MIB).unwrap_err();
        assert!(
            error.kind() == ErrorKind::LimitReached && error.to_string().starts_with("rank 1"),
            "{error}"
        );
        rank.barrier();
        let work = group.alloc::<u8>(MIB << rank.index).unwrap();
        assert_eq!(work.len(), 2 * MIB);
        rank.barrier();
    });
}

/// It needs one rank only, so it can be run by name with an NCCL that cannot put two on a GPU.
fn one_rank_gets_a_window_or_the_reason(rig: &Rig) {
    rig.ranks(1, |rank| {
        let (pool, nccl) = pool_and_registrar(rig, rank, PoolOptions::new());
        let group = Group::over_nccl(&pool, &nccl).unwrap();
        let mut work = group.alloc_with::<u8>(0, &WorkspaceOptions::new().window(&nccl)).unwrap();
        for (value, half) in [(1, MIB), (2, 9 * MIB)] {
            work.resize(2 * half).unwrap();
            assert_ne!(work.window().is_some(), work.window_fallback().is_some());
            rig.fill(&rank.stream, work.address(), value, half);
            rank.exchange(work.address(), work.address() + half, half);
            assert!(rig.read(work.address() + half, half) == vec![value; half]);
        }
        drop(work);
        let stats = nccl.stats();
        assert_eq!((stats.registrations, stats.deregistrations, nccl.fallback()), (2, 2, None));
    });
}
