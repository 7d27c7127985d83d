//! Handle types and peers, over nodes and fabric domains.

use dunnage::sys::CudaError;
use dunnage::{Backing, ErrorKind, HandlePolicy, Pool, PoolOptions, Workspace, WorkspaceOptions};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::{MIB, in_child};
use crate::job::{Process, all, but, job};
use crate::sharing::open_descriptors;

const IMPORT: &str = "cuMemImportFromShareableHandle";

fn all_peers() -> WorkspaceOptions {
    WorkspaceOptions::new().all_peers()
}

/// Every rank puts a byte into each workspace that it reaches. Gives the ranks whose byte arrived here.
fn put_everywhere(process: &Process, work: &Workspace<u8>) -> Vec<usize> {
    process.rig.write(work.address(), &vec![0; process.size]);
    process.same(());
    for address in (0..process.size).filter_map(|peer| work.peer(peer).ok()) {
        process.rig.write(address + process.rank, &[1]);
    }
    process.same(());
    let arrived = process.rig.read(work.address(), process.size);
    (0..process.size).filter(|&peer| arrived[peer] == 1).collect()
}

#[test]
fn fabric_reaches_its_domain_and_an_fd_its_node() {
    for (fabric, reach) in [("fabric", 4), ("fabric_refused", 2)] {
        job(
            8,
            |rank| format!("{fabric},host={},fabric_domain={}", rank / 2, rank / 4),
            |process| {
                let group = process.group();
                assert_eq!((group.handles().fabric, group.handles().fd), (reach == 4, reach == 2));
                assert_eq!(
                    process.same(group.fabric_fallback()).is_some_and(|why| why.contains("IMEX")),
                    reach == 2
                );
                let near: Vec<_> = (0..8).filter(|peer| peer / reach == process.rank / reach).collect();
                assert_eq!(Vec::from_iter((0..9).filter(|&peer| group.is_near(peer))), near);

                let work = group.alloc_with::<u8>(MIB, &all_peers()).unwrap();
                assert_eq!(put_everywhere(process, &work), near);
                assert_eq!(work.peer((process.rank + 4) % 8).unwrap_err().kind(), ErrorKind::Unreachable);
                let pair = format!("rank 0 cannot map the workspace of rank {reach}");
                assert!(process.same(work.peer_fallback()).unwrap().contains(&pair));
                let required = group.alloc_with::<u8>(MIB, &all_peers().require_peers(true));
                process.refused(required, ErrorKind::Unsupported, &[&pair]);
            },
        );
    }
}

#[test]
fn one_rank_without_fabric_takes_all_to_fds() {
    job(4, but(2, "fabric_refused", "fabric"), |process| {
        let group = process.group();
        let work = group.alloc_with::<u8>(MIB, &all_peers()).unwrap();
        assert!(
            work.handles().fd
                && process.same(work.fabric_fallback()).unwrap().contains("rank 2 has no fabric")
        );
        assert_eq!(put_everywhere(process, &work), [0, 1, 2, 3]);
        let required = group.alloc_with::<u8>(MIB, &WorkspaceOptions::new().require_fabric(true));
        process.refused(required, ErrorKind::Unsupported, &["rank 2", "IMEX"]);
    });
}

#[test]
fn a_pair_that_cannot_import_is_named_although_every_probe_passed() {
    job(4, but(3, "fabric,fabric_domain=1", "fabric"), |process| {
        assert!(process.pool.info().handles.fabric);
        let group = process.group();
        let reason = process.same(group.fabric_fallback()).unwrap();
        assert!(
            group.handles().fd && reason.contains("rank 3 cannot import the fabric handle of rank 0"),
            "{reason}"
        );
        assert_eq!(put_everywhere(process, &group.alloc_with(MIB, &all_peers()).unwrap()), [0, 1, 2, 3]);
    });
    job(4, all("fabric"), |process| {
        let group = process.group();
        if process.rank == 1 {
            process.sim().fail(IMPORT, 1, CudaError::NOT_PERMITTED);
        }
        let work = group.alloc_with::<u8>(MIB, &all_peers()).unwrap();
        let reason = process.same(work.fabric_fallback()).unwrap();
        assert!(
            work.handles().fd && reason.contains("rank 1 cannot import the fabric handle of rank 2"),
            "{reason}"
        );
        assert_eq!(put_everywhere(process, &work), [0, 1, 2, 3]);
        assert!(group.alloc_with::<u8>(MIB, &all_peers()).unwrap().handles().fabric);
    });
}

#[test]
fn gpus_without_peer_access_are_unreachable_and_not_an_error() {
    job(4, all("peers=off"), |process| {
        let work = process.group().alloc_with::<u8>(MIB, &all_peers()).unwrap();
        assert!(process.same(work.peer_fallback()).unwrap().contains("no peer access"));
        assert!(work.peer(process.rank ^ 2).is_ok());
        assert_eq!(work.peer(process.rank ^ 1).unwrap_err().kind(), ErrorKind::Unreachable);
    });
}

#[test]
fn other_backings_and_policies() {
    job(2, all("fabric"), |process| {
        let group = |options| {
            process.try_group(&Pool::with_options(process.pool.device(), options).unwrap()).unwrap()
        };
        let chosen = group(PoolOptions::new().handles(HandlePolicy::Fd));
        assert_eq!((chosen.handles().fd, chosen.fabric_fallback()), (true, None));
        let host = group(PoolOptions::new().backing(Backing::HostNuma(None)));
        assert_eq!(put_everywhere(process, &host.alloc_with(MIB, &all_peers()).unwrap()), [0, 1]);
        let legacy =
            group(PoolOptions::new().backing(Backing::MemAlloc)).alloc_with(MIB, &all_peers()).unwrap();
        assert!(legacy.peer_fallback().unwrap().contains("cuMemAlloc"));
        assert_eq!(put_everywhere(process, &legacy), [process.rank]);
    });
}

#[test]
fn only_peers_that_are_asked_for_are_mapped_or_exported() {
    job(4, all(""), |process| {
        let (group, sim) = (process.group(), process.sim());
        let plain = group.alloc::<u8>(MIB).unwrap();
        assert_eq!((sim.calls(IMPORT), sim.calls("cuMemExportToShareableHandle")), (0, 0));
        assert_eq!(plain.peer(process.rank ^ 1).unwrap_err().kind(), ErrorKind::InvalidArgument);
        let asked = WorkspaceOptions::new().peers((process.rank == 0).then_some(2));
        let work = group.alloc_with::<u8>(MIB, &asked).unwrap();
        assert_eq!((sim.calls(IMPORT), work.peer_fallback()), ((process.rank == 0).into(), None));
        assert_eq!(process.pool.stats().exported_bytes > 0, process.rank == 2);
    });
}

#[test]
fn all_gathers_and_mappings_do_not_grow_with_the_ranks() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    for (fabric, expected) in [("fabric", [3, 2, 4, 1]), ("fabric_refused", [2, 2, 6, 1])] {
        for size in [8, 64] {
            job(
                size,
                |rank| format!("{fabric},host={},fabric_domain={}", rank / 4, rank / 16),
                |process| {
                    let (group, joining) = process.counting(|| process.group());
                    let (_plain, plain) = process.counting(|| group.alloc::<u8>(MIB + process.rank).unwrap());
                    let partner = WorkspaceOptions::new().peers([process.rank ^ 1]);
                    let (mut work, with_peers) =
                        process.counting(|| group.alloc_with::<u8>(MIB, &partner).unwrap());
                    let ((), resizing) = process.counting(|| work.resize(process.rank * 1000).unwrap());
                    assert_eq!([joining, plain, with_peers, resizing], expected);
                    assert_eq!(process.sim().usage().mappings, 3);
                    assert_eq!(put_everywhere(process, &work), [process.rank & !1, process.rank | 1]);
                },
            );
        }
    }
}

#[test]
fn a_slow_peers_put_after_the_free_harms_nothing() {
    job(2, all(""), |process| {
        let work = process.group().alloc_with::<u8>(MIB, &all_peers()).unwrap();
        if process.rank == 0 {
            drop(work);
            let successor = process.pool.alloc::<u8>(MIB).unwrap();
            process.rig.write(successor.address(), b"mine");
            process.same("freed");
            process.same("put");
            assert_eq!(process.rig.read(successor.address(), 4), b"mine");
        } else {
            process.same("freed");
            process.rig.write(work.peer(0).unwrap(), b"late");
            process.same("put");
        }
    });
}

#[test]
fn workspaces_leave_no_descriptors() {
    in_child(|| {
        let before = open_descriptors();
        job(4, all(""), |process| {
            let group = process.group();
            (0..100).for_each(|_| drop(group.alloc_with::<u8>(MIB, &all_peers()).unwrap()));
            let _work = group.alloc_with::<u8>(MIB, &all_peers()).unwrap();
            process.same(());
            assert_eq!(open_descriptors().1, before.1);
            process.same(());
        });
        assert_eq!(open_descriptors(), before);
    });
}
