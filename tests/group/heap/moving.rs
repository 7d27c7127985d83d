//! A heap's data by every route, on the simulator and on a GPU. The ranks are threads.

use std::sync::Arc;
use std::time::Duration;

use dunnage::sys::nccl::Signals;
use dunnage::{Group, Heap, PoolOptions};

use crate::common::{KIB, MIB, Rank, Rig};
use crate::exchanges::pool_and_registrar;
use crate::job::Hub;

crate::on_both_with_ranks!(
    every_route_moves_the_right_bytes,
    a_slow_peers_put_lands_before_its_block_is_reused
);

fn with_heap(rig: &Rig, body: impl Fn(&Rank, &Heap, &dunnage::Nccl) + Sync) {
    let hub = Arc::new(Hub::default());
    rig.ranks(2, |rank| {
        let (pool, nccl) = pool_and_registrar(rig, rank, PoolOptions::new());
        let heap =
            Heap::new(&Group::new(&pool, rank.index, 2, hub.callback(rank.index, 2)).unwrap()).unwrap();
        heap.add_window(&nccl).unwrap();
        let routes = heap.routes(&nccl).unwrap();
        assert_eq!(
            [routes.why_not_registered, routes.why_not_put, routes.why_not_direct],
            [None, None, None]
        );
        body(rank, &heap, &nccl);
        heap.remove_window(&nccl).unwrap();
    });
}

fn every_route_moves_the_right_bytes(rig: &Rig) {
    with_heap(rig, |rank, heap, nccl| {
        let (api, comm, stream, peer) = (&rank.nccl, rank.comm, rank.stream.raw(), 1 - rank.index);
        for (round, bytes) in [(0, 3 * KIB), (10, MIB), (20, 3 * MIB)] {
            let [from, to] = [2, 5].map(|blocks| heap.alloc::<u8>(blocks * bytes).unwrap());
            let (block, values) = (|index| to.address() + index * bytes, [round + 1, round + 2]);
            rig.fill(&rank.stream, from.address(), values[rank.index], from.len());
            rig.fill(&rank.stream, heap.peer(block(2), peer).unwrap(), values[rank.index], bytes);
            rank.exchange(from.address(), block(3), bytes);
            // SAFETY: the communicator is this thread's, and the work finishes below.
            unsafe {
                api.all_to_all(from.address(), block(0), bytes, comm, stream).unwrap();
                let target = heap.window(block(4), nccl).unwrap();
                api.put_signal(from.address(), bytes, peer as i32, target, comm, stream).unwrap();
                api.wait_signals(&[Signals::one(peer as i32)], comm, stream).unwrap();
            }
            rank.stream.synchronize().unwrap();
            rank.barrier();
            let expected = [0, 1, peer, peer, peer].map(|sender| vec![values[sender]; bytes]).concat();
            assert!(rig.read(to.address(), to.len()) == expected);
            rank.barrier();
        }
    });
}

fn a_slow_peers_put_lands_before_its_block_is_reused(rig: &Rig) {
    with_heap(rig, |rank, heap, nccl| {
        let (peer, stream, bytes) = (1 - rank.index as i32, rank.stream.raw(), 32 * MIB);
        let first = heap.alloc::<u8>(bytes).unwrap();
        let address = first.address();
        // NCCL's first one-sided call is collective.
        // SAFETY: the communicator is this thread's, and the buffer is freed after the put.
        unsafe {
            rank.nccl.signal(peer, rank.comm, stream).unwrap();
            rank.stream.synchronize().unwrap();
            rank.barrier();
            if rank.index == 1 {
                rig.fill(&rank.stream, address, 0xee, KIB);
                rig.stall_for(&rank.stream, Duration::from_millis(200));
                rank.nccl
                    .put_signal(address, KIB, peer, heap.window(address, nccl).unwrap(), rank.comm, stream)
                    .unwrap();
            }
        }
        first.free_on(&rank.stream).unwrap();
        let second = heap.alloc::<u8>(bytes).unwrap();
        rig.write(second.address(), &[1; KIB]);
        rank.stream.synchronize().unwrap();
        rank.barrier();
        assert_eq!((second.address(), rig.read(address, KIB)), (address, vec![1; KIB]));
    });
}
