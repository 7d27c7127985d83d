//! Allocating, freeing, growing and shrinking.

use std::sync::atomic::Ordering::SeqCst;

use dunnage::{ErrorKind, ExportOptions, Heap, HeapOptions, Nccl, NcclOptions};

use super::{flag_on, heap_of, stream_of};
use crate::common::{GIB, KIB, MIB};
use crate::job::{all, but, job};

#[test]
fn all_get_the_largest_size_and_small_buffers_share_a_chunk() {
    job(4, but(1, "addresses=falling", ""), |process| {
        let (_own_history, heap) = (process.pool.alloc::<u8>(process.rank * MIB).unwrap(), heap_of(process));
        let first = heap.alloc::<f64>([0, 700, 5, 100][process.rank]).unwrap();
        let calls = process.sim().calls("cuMemCreate");
        let (second, gathers) = process.counting(|| heap.alloc::<u8>(MIB).unwrap());
        assert_eq!((first.len(), second.address() - first.address()), (700, 5632));
        assert_eq!((gathers, process.sim().calls("cuMemCreate"), heap.stats().chunks), (1, calls, 1));
        assert_eq!(heap.alloc::<u8>(0).unwrap().address(), 0);
    });
}

#[test]
fn a_block_is_reused_only_once_every_rank_has_freed_it() {
    job(3, all(""), |process| {
        let heap = heap_of(process);
        let first = heap.alloc::<u8>(KIB).unwrap();
        let (address, kept) = (first.address(), Some(first).filter(|_| process.rank == 2));
        let second = heap.alloc::<u8>(KIB).unwrap();
        assert_ne!(second.address(), address);
        assert_eq!(heap.stats().waiting_bytes, if kept.is_some() { 0 } else { KIB });
        drop(kept);
        assert_eq!(heap.alloc::<u8>(KIB).unwrap().address(), address);
    });
}

#[test]
fn a_slow_stream_is_left_alone_while_there_is_room_and_waited_for_before_growing() {
    job(2, all(""), |process| {
        let (heap, stream) = (heap_of(process), stream_of(process));
        heap.reserve(128 * MIB).unwrap();
        let (mut addresses, mut flags) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let buffer = heap.alloc::<u8>(64 * MIB).unwrap();
            addresses.push(buffer.address());
            flags.push(flag_on(process, &stream));
            buffer.free_on(&stream).unwrap();
        }
        assert!(addresses[0] == addresses[2] && addresses[0] != addresses[1]);
        assert_eq!(flags.iter().map(|flag| flag.load(SeqCst)).collect::<Vec<_>>(), [true, false, false]);
        assert_eq!(heap.stats().chunks, 1);
    });
}

#[test]
fn more_frees_than_a_round_holds_are_all_heard_before_growing() {
    job(2, all(""), |process| {
        let heap = heap_of(process);
        let mut buffers: Vec<_> = (0..512).map(|_| heap.alloc::<u8>(64 * KIB).unwrap()).collect();
        fastrand::Rng::with_seed(process.rank as u64).shuffle(&mut buffers);
        drop(buffers);
        let _whole = heap.alloc::<u8>(32 * MIB).unwrap();
        assert_eq!(process.pool.stats().chunks_created, 1);
    });
}

#[test]
fn an_allocation_asks_about_few_of_many_running_frees() {
    job(2, all(""), |process| {
        let (heap, stream) = (heap_of(process), stream_of(process));
        process.rig.stall(&stream);
        (0..300).for_each(|_| heap.alloc::<u8>(KIB).unwrap().free_on(&stream).unwrap());
        let (queries, waits) = (process.sim().calls("cuEventQuery"), process.sim().host_waits());
        let (_buffer, gathers) = process.counting(|| heap.alloc::<u8>(KIB).unwrap());
        assert!(process.sim().calls("cuEventQuery") - queries <= 4);
        assert_eq!((gathers, process.sim().host_waits()), (1, waits));
    });
}

#[test]
fn a_mark_covers_work_up_to_the_free() {
    job(2, all(""), |process| {
        let (heap, [first, second]) = (heap_of(process), [(); 2].map(|()| stream_of(process)));
        let buffer = heap.alloc::<u8>(32 * MIB).unwrap();
        let address = buffer.address();
        buffer.mark_used(&second).unwrap();
        let flag = flag_on(process, &second);
        buffer.free_on(&first).unwrap();
        let next = heap.alloc::<u8>(32 * MIB).unwrap();
        assert!(next.address() == address && flag.load(SeqCst));
    });
}

#[test]
fn a_graph_holds_what_is_freed_in_its_capture_or_tied_to_it() {
    for is_tied in [false, true] {
        job(2, all(""), |process| {
            let (heap, stream) = (heap_of(process), stream_of(process));
            let mut buffer = heap.alloc::<u8>(32 * MIB).ok();
            let address = buffer.as_ref().unwrap().address();
            let graph = (process.rank == 0).then(|| {
                process.rig.capture(&stream, || match is_tied {
                    true => buffer.as_ref().unwrap().tie_to_graph(&stream).unwrap(),
                    false => buffer.take().unwrap().free_on(&stream).unwrap(),
                })
            });
            drop(buffer);
            assert_eq!(heap.trim(0).unwrap(), 0);
            let other = heap.alloc::<u8>(32 * MIB).unwrap();
            drop(graph);
            assert!(other.address() != address && heap.alloc::<u8>(32 * MIB).unwrap().address() == address);
        });
    }
}

#[test]
fn what_is_held_follows_what_is_live() {
    job(2, all(""), |process| {
        let heap = heap_of(process);
        (1..=12).for_each(|step| drop(heap.alloc::<u8>(step * 40 * MIB).unwrap()));
        assert_eq!((heap.stats().chunks, heap.stats().reserved_bytes), (1, 480 * MIB));
        let small = heap.alloc::<u8>(MIB).unwrap();
        assert_eq!(heap.trim(if process.rank == 0 { 0 } else { GIB }).unwrap(), 0);
        assert_eq!((heap.trim(0).unwrap(), heap.stats().reserved_bytes), (480 * MIB, 32 * MIB));
        drop(small);
        heap.reserve(20 * MIB).unwrap();
        assert_eq!(process.pool.stats().chunks, 1);
        heap.trim(0).unwrap();
        assert_eq!(process.sim().usage().device_bytes, 0);
    });
}

#[test]
fn a_shortage_on_one_rank_takes_the_idle_chunks_and_then_is_everyones_error() {
    job(3, but(1, "device_bytes=100M", ""), |process| {
        let heap = heap_of(process);
        drop([30, 30].map(|mib| heap.alloc::<u8>(mib * MIB).unwrap()));
        let large = heap.alloc::<u8>(90 * MIB).unwrap();
        let small = heap.alloc::<u8>(KIB).unwrap();
        let before = heap.stats();
        assert_eq!((before.chunks, before.reserved_bytes), (2, 92 * MIB));
        process.refused(heap.alloc::<u8>(20 * MIB), ErrorKind::OutOfMemory, &["rank 1 failed"]);
        assert_eq!((heap.stats(), process.pool.stats().reserved_bytes), (before, 92 * MIB));
        drop((large, small));
        heap.alloc::<u8>(20 * MIB).unwrap();
    });
}

#[test]
fn a_full_device_puts_a_small_buffer_in_a_large_chunk() {
    job(2, but(1, "device_bytes=100M", ""), |process| {
        let heap = heap_of(process);
        heap.alloc::<u8>(100 * MIB).unwrap();
        let half = heap.alloc::<u8>(50 * MIB).unwrap();
        assert_eq!(heap.alloc::<u8>(KIB).unwrap().address(), half.address() + 50 * MIB);
    });
}

#[test]
fn mistakes_are_named_and_lose_no_free() {
    job(2, all(""), |process| {
        let (group, odd) = (process.group(), process.rank == 1);
        let labelled = HeapOptions::new().label(if odd { "a" } else { "b" });
        process.refused(Heap::with_options(&group, labelled), ErrorKind::RanksDisagree, &["label"]);
        let [heap, other] = [(); 2].map(|()| Heap::new(&group).unwrap());
        let buffer = heap.alloc::<u8>(KIB).unwrap();
        let address = buffer.address();
        assert!(buffer.export(&ExportOptions::new()).unwrap_err().to_string().contains("is in a heap"));
        drop(buffer);
        // SAFETY: the free is refused.
        assert_eq!(unsafe { process.pool.free_raw(address) }.unwrap_err().kind(), ErrorKind::UnknownPointer);

        let outcome = if odd { &other } else { &heap }.alloc::<u8>(1);
        process.refused(outcome, ErrorKind::RanksDisagree, &["different heaps"]);
        let outcome = if odd { heap.reserve(1) } else { heap.trim(0).map(drop) };
        process.refused(outcome, ErrorKind::RanksDisagree, &["trimming a heap", "reserving in a heap"]);
        let outcome = heap.alloc::<f64>(if odd { usize::MAX } else { 1 });
        process.refused(outcome, ErrorKind::RankFailed, &["rank 1 failed", "overflow"]);
        assert_eq!(heap.alloc::<u8>(KIB).unwrap().address(), address);
    });
}

#[test]
fn a_graph_that_was_destroyed_while_running_is_waited_for() {
    for is_trimmed in [true, false] {
        job(2, all(""), |process| {
            let (heap, stream) = (heap_of(process), stream_of(process));
            let buffer = heap.alloc::<u8>(KIB).unwrap();
            let graph = process.rig.capture(&stream, || {
                process.rig.fill(&stream, buffer.address(), 1, KIB);
                buffer.tie_to_graph(&stream).unwrap();
            });
            graph.launch(&stream);
            drop(graph);
            buffer.free_on(&stream).unwrap();
            match is_trimmed {
                true => assert_eq!(heap.trim(0).unwrap(), 32 * MIB),
                false => drop(heap),
            }
            assert_eq!(process.pool.stats().live_buffers, 0);
        });
    }
}

#[test]
fn a_dropped_heap_goes_with_its_last_buffer_or_graph() {
    job(2, all(""), |process| {
        let (heap, stream) = (heap_of(process), stream_of(process));
        let buffer = heap.alloc::<u8>(KIB).unwrap();
        drop(heap);
        process.rig.fill(&stream, buffer.address(), 1, KIB);
        if process.rank == 0 {
            let graph = process.rig.capture(&stream, || buffer.free_on(&stream).unwrap());
            process.pool.trim(0).unwrap();
            assert_eq!(process.pool.stats().chunks, 1);
            drop(graph);
            process.pool.trim(0).unwrap();
        } else {
            buffer.free_on(&stream).unwrap();
        }
        assert_eq!(process.sim().usage().mappings, 0);
    });
}

#[test]
fn a_heap_that_ended_under_a_graph_costs_a_trim_one_wait_and_a_sharing_library_none() {
    job(2, all(""), |process| {
        let (nccl, heap, stream) = (process.nccl(), heap_of(process), stream_of(process));
        let buffers = [(); 3].map(|()| heap.alloc::<u8>(32 * MIB).unwrap());
        let graph =
            process.rig.capture(&stream, || buffers.into_iter().for_each(|it| it.free_on(&stream).unwrap()));
        drop(heap);
        let waits_in = |call: &dyn Fn()| {
            let before = process.sim().host_waits();
            call();
            process.sim().host_waits() - before
        };
        let (runtime, shared) = (process.pool.device().runtime(), NcclOptions::new().shared(true));
        // SAFETY: the communicator outlives the test's body.
        let other = unsafe { Nccl::with_options(runtime, process.last_comm(), shared) }.unwrap();
        let waits = [waits_in(&|| other.close().unwrap()), waits_in(&|| _ = process.pool.trim(0).unwrap())];
        // A trim's other wait is its own.
        assert_eq!((waits, process.pool.stats().chunks), ([0, 2], 3));
        drop(graph);
        nccl.close().unwrap();
        assert_eq!(process.pool.stats().live_buffers, 0);
    });
}
