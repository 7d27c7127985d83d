//! Windows on several communicators, lookups and routes.

use dunnage::{Backing, ErrorKind, Group, Heap, HeapOptions, NcclOptions, Pool, PoolOptions, Routes};

use super::heap_of;
use crate::common::{KIB, MIB};
use crate::job::{all, but, job};

#[test]
fn rows_columns_and_part_of_the_group_come_and_go_under_live_buffers() {
    for is_attached in [false, true] {
        job(4, all(""), |process| {
            let (heap, rank) = (heap_of(process), process.rank);
            let (row, column) =
                (process.nccl_among(|it| it / 2 == rank / 2), process.nccl_among(|it| it % 2 == rank % 2));
            let most = Some(process.nccl_among(|it| (it == 0) == (rank == 0))).filter(|_| rank > 0);
            if is_attached {
                process.pool.attach(&row).unwrap();
            }
            let windows = || process.sim().usage().nccl_windows;
            heap.add_window(&row).unwrap();
            let [_, small, large] = [KIB, KIB, 40 * MIB].map(|bytes| heap.alloc::<u8>(bytes).unwrap());
            heap.add_window(&column).unwrap();
            heap.add_window(&most).unwrap();
            let _later = heap.alloc::<u8>(50 * MIB).unwrap();
            assert_eq!(windows(), if rank == 0 { 6 } else { 9 });
            let [by_row, by_column] =
                [&row, &column].map(|nccl| heap.window(small.address() + 8, nccl).unwrap());
            assert!(by_row.0 != by_column.0 && (by_row.1, by_column.1) == (KIB + 8, KIB + 8));
            assert_eq!(heap.window(large.address() + 40 * MIB - 1, &row).unwrap().1, 40 * MIB - 1);
            assert_eq!(heap.routes(&most).unwrap().why_not_put, None);

            assert_eq!(row.close().unwrap_err().kind(), ErrorKind::Busy);
            heap.remove_window(&row).unwrap();
            heap.remove_window(&most).unwrap();
            assert_eq!((windows(), row.stats().entries), (3, if is_attached { 3 } else { 0 }));
            assert!(heap.window(small.address(), &row).unwrap_err().to_string().contains("no windows on"));
            assert_eq!(heap.window(small.address() + 8, &column).unwrap(), by_column);
            row.close().unwrap();
        });
    }
}

#[test]
fn communicators_that_do_not_match_are_refused_before_nccl_waits() {
    job(4, all(""), |process| {
        let (heap, rank) = (heap_of(process), process.rank);
        let (world, row) = (process.nccl(), process.nccl_among(|it| it / 2 == rank / 2));
        let disagree = |outcome, words| process.refused::<()>(outcome, ErrorKind::RanksDisagree, &[words]);
        disagree(heap.add_window(Some(&world).filter(|_| rank > 0)), "not every rank");
        process.refused(heap.add_window(None), ErrorKind::InvalidArgument, &["no rank named"]);
        [&world, &row].into_iter().for_each(|nccl| heap.add_window(nccl).unwrap());
        assert!(heap.add_window(&row).unwrap_err().to_string().contains("already has windows"));
        disagree(heap.remove_window(if rank == 3 { &row } else { &world }), "added together");
        disagree(heap.remove_window(Some(&row).filter(|_| rank < 2)), "added together");
        let _buffer = heap.alloc::<u8>(1).unwrap();
        assert_eq!(process.sim().usage().nccl_windows, 2);
    });
}

#[test]
fn the_groups_own_communicator_can_have_windows_even_if_it_is_non_blocking() {
    for profile in ["", "nccl_blocking=off,polls=5"] {
        job(3, all(profile), |process| {
            let nccl = process.nccl();
            let heap = Heap::new(&Group::over_nccl(&process.pool, &nccl).unwrap()).unwrap();
            let early = heap.alloc::<u8>(KIB).unwrap();
            heap.add_window(&nccl).unwrap();
            let late = heap.alloc::<u8>(40 * MIB).unwrap();
            heap.window(early.address(), &nccl).and(heap.window(late.address(), &nccl)).unwrap();
            assert_eq!(heap.routes(&nccl).unwrap().why_not_put, None);
            heap.remove_window(&nccl).unwrap();
        });
    }
}

#[test]
fn the_heap_goes_on_after_a_communicator_is_aborted() {
    job(2, all(""), |process| {
        let (heap, device) = (heap_of(process), process.pool.device());
        let (api, _current) = (device.runtime().nccl().unwrap(), device.context().enter().unwrap());
        let comm = api.init_rank(1, api.unique_id().unwrap(), 0).unwrap();
        // SAFETY: it is abandoned before the communicator goes.
        let nccl =
            unsafe { dunnage::Nccl::with_options(device.runtime(), comm, NcclOptions::new()) }.unwrap();
        heap.add_window(&nccl).unwrap();
        let buffer = heap.alloc::<u8>(KIB).unwrap();
        nccl.abandon();
        // SAFETY: nothing uses it again.
        unsafe { api.abort(comm) }.unwrap();
        assert_eq!(heap.window(buffer.address(), &nccl).unwrap_err().kind(), ErrorKind::Closed);
        heap.alloc::<u8>(40 * MIB).unwrap();
        heap.remove_window(&nccl).unwrap();
    });
}

#[test]
fn lookups_do_not_wait_for_a_collective_call() {
    job(2, all(""), |process| {
        let (heap, nccl) = (heap_of(process), process.nccl());
        heap.add_window(&nccl).unwrap();
        let [buffer, spare] = [(); 2].map(|()| heap.alloc::<u8>(KIB).unwrap());
        std::thread::scope(|scope| {
            // Rank 0's call cannot end before rank 1 has passed the barrier below.
            let grow = || heap.alloc::<u8>(40 * MIB).unwrap();
            let early = (process.rank == 0).then(|| scope.spawn(grow));
            std::thread::sleep(std::time::Duration::from_millis(20));
            heap.window(buffer.address(), &nccl).and(heap.peer(buffer.address(), 1 - process.rank)).unwrap();
            drop(spare);
            process.same(heap.stats().live_buffers);
            early.map_or_else(grow, |thread| thread.join().unwrap());
        });
    });
}

#[test]
fn a_peer_is_reached_or_the_error_says_why() {
    job(
        4,
        |rank| format!("host={}", rank / 2),
        |process| {
            let (group, partner) = (process.group(), process.rank ^ 1);
            let heap = Heap::new(&group).unwrap();
            let [_, buffer] = [(); 2].map(|()| heap.alloc::<u8>(KIB).unwrap());
            process.rig.write(heap.peer(buffer.address() + 5, partner).unwrap(), &[process.rank as u8]);
            process.same(());
            assert_eq!(process.rig.read(buffer.address() + 5, 1), [partner as u8]);
            assert_eq!(
                heap.peer(buffer.address(), process.rank ^ 2).unwrap_err().kind(),
                ErrorKind::Unreachable
            );
            assert!(heap.routes(None).unwrap().why_not_direct.unwrap().contains("rank 0 cannot map"));

            let alone = Heap::with_options(&group, HeapOptions::new().peers([])).unwrap();
            let own = alone.alloc::<u8>(1).unwrap();
            assert!(alone.peer(own.address(), partner).unwrap_err().to_string().contains("not among"));
            assert!(
                alone.peer(buffer.address(), partner).unwrap_err().to_string().contains("not in this heap")
            );
        },
    );
}

/// For each route, words of its cause, or none where it is open.
fn expect_routes(profile: impl Fn(usize) -> String + Sync, options: HeapOptions, expected: [&str; 5]) {
    job(2, profile, |process| {
        let (heap, nccl) = (Heap::with_options(&process.group(), options.clone()).unwrap(), process.nccl());
        heap.add_window(&nccl).unwrap();
        let Routes {
            why_not_registered,
            why_not_window,
            why_not_copy_engine,
            why_not_put,
            why_not_direct,
            ..
        } = process.same(heap.routes(&nccl).unwrap());
        let buffer = heap.alloc::<u8>(1).unwrap();
        assert_eq!(heap.window(buffer.address(), &nccl).is_ok(), why_not_window.is_none());
        let causes = [why_not_registered, why_not_window, why_not_copy_engine, why_not_put, why_not_direct];
        for (cause, words) in causes.into_iter().zip(expected) {
            assert_eq!(cause.is_none(), words.is_empty(), "{cause:?} for {expected:?}");
            assert!(
                cause.as_ref().is_none_or(|cause| cause.contains(words) && cause.len() < 320),
                "{cause:?}"
            );
        }
    });
}

#[test]
fn each_closed_route_has_its_cause_on_all_ranks() {
    let (zero, none) = (|| HeapOptions::new().zero_cta_policy(true), "no symmetric memory");
    expect_routes(all(""), zero(), [""; 5]);
    expect_routes(all(""), HeapOptions::new(), ["", "", "NCCL_CTA_POLICY=2", "", ""]);
    expect_routes(all("nccl=2.28.9"), zero(), ["", "", "", "came with 2.29.2", ""]);
    expect_routes(all("nccl=2.27.5"), zero(), ["", "", "came with 2.28", "came with 2.29.2", ""]);
    expect_routes(all("nccl=2.22.3"), zero(), ["came with 2.23", "2.27", "2.27", "2.27", ""]);
    expect_routes(all("nccl_windows=off"), zero(), ["", none, none, none, ""]);
    expect_routes(all("nccl_local_register=off"), zero(), ["NCCL_LOCAL_REGISTER", "", "", "", ""]);
    expect_routes(but(1, "driver_version=12040", ""), zero(), ["", "", "on rank 1", "CUDA 12.5", ""]);
    expect_routes(but(1, "host=1", ""), zero(), ["", "", "NVLink domain", "NVLink domain", "share no node"]);
}

#[test]
fn memory_that_is_not_vmm_has_no_route_and_still_works() {
    job(2, all(""), |process| {
        let pool =
            Pool::with_options(process.pool.device(), PoolOptions::new().backing(Backing::MemAlloc)).unwrap();
        let heap = Heap::new(&process.try_group(&pool).unwrap()).unwrap();
        let nccl = process.nccl_with(|_| true, NcclOptions::new().allow_non_vmm(true));
        heap.add_window(&nccl).unwrap();
        let routes = heap.routes(&nccl).unwrap();
        assert!(
            routes.why_not_registered.unwrap().contains("VMM") && routes.why_not_put.unwrap().contains("VMM")
        );
        assert!(routes.why_not_direct.unwrap().contains("cuMemAlloc"));
        heap.alloc::<u8>(MIB).unwrap();
    });
}
