//! The pool and CUDA graphs. `Rig::capture` asserts that the capture stayed valid.

use dunnage::*;

use crate::common::*;
use crate::streams::{assert_unshared, new_stream, slow_fill};
use crate::{on_both, on_both_with_ranks};

on_both!(
    memory_that_a_graph_uses_is_kept_until_it_and_its_executables_are_gone,
    an_earlier_buffer_can_be_tied_to_a_graph,
    a_capture_takes_nothing_that_earlier_work_still_uses,
    another_threads_capture_stays_valid,
    a_shortage_in_a_capture_is_an_error_and_no_wait,
    a_graph_outlives_its_pool,
    a_branch_that_inherits_a_streams_handle_is_ordered_after_its_frees,
);
on_both_with_ranks!(growing_an_attached_pool_in_a_capture_registers);

const SIZE: usize = 8 * MIB;

fn memory_that_a_graph_uses_is_kept_until_it_and_its_executables_are_gone(rig: &Rig) {
    for (bind, made_inside, freed_inside) in [
        (false, true, true),
        (true, true, true),
        (false, false, true),
        (true, false, true),
        (false, true, false),
    ] {
        let (pool, stream) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
        let _bound = bind.then(|| pool.bind(stream.clone()).unwrap());
        let alloc = || pool.alloc_on::<u8>(SIZE, &stream).unwrap();
        let mut buffer = (!made_inside).then(alloc);
        let graph = rig.capture(&stream, || {
            slow_fill(rig, &stream, buffer.get_or_insert_with(alloc), 1);
            buffer.take_if(|_| freed_inside).into_iter().for_each(|buffer| buffer.free_on(&stream).unwrap());
        });
        drop(buffer);
        let executable = graph.instantiate();
        drop(graph);
        assert_eq!((pool.trim(0).unwrap(), pool.stats().graph_bytes), (0, SIZE));

        let next = alloc();
        rig.fill(&stream, next.address(), 2, SIZE);
        executable.launch(&stream);
        drop(executable);
        assert_unshared(rig, new_stream(rig), &pool.alloc(SIZE).unwrap());
        assert!(rig.read(next.address(), SIZE) == vec![2; SIZE]);
        drop(next);
        assert!(eventually(|| pool.stats().graph_bytes == 0));
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().reserved_bytes, 0);
    }
}

fn an_earlier_buffer_can_be_tied_to_a_graph(rig: &Rig) {
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
    let buffer = pool.alloc::<u8>(SIZE).unwrap();
    let address = buffer.address();
    assert_fails(buffer.tie_to_graph(&stream), ErrorKind::InvalidArgument, "not capturing");
    let graph = rig.capture(&stream, || {
        assert_fails(pool.bind(stream.clone()), ErrorKind::Busy, "Bind it before");
        buffer.tie_to_graph(&stream).unwrap();
        rig.fill(&stream, address, 1, SIZE);
    });
    drop(buffer);
    let other = pool.alloc::<u8>(SIZE).unwrap();
    assert_ne!(other.address(), address);
    drop(graph);
    assert!(eventually(|| pool.stats().graph_bytes == 0));
    assert_eq!(pool.alloc::<u8>(SIZE).unwrap().address(), address);
}

fn a_capture_takes_nothing_that_earlier_work_still_uses(rig: &Rig) {
    for bind in [false, true] {
        let (pool, stream, other) = (rig.new_pool(PoolOptions::new()), new_stream(rig), new_stream(rig));
        let _bound = bind.then(|| pool.bind(stream.clone()).unwrap());
        let [freed_before, freed_inside] = [(); 2].map(|()| pool.alloc_on::<u8>(SIZE, &stream).unwrap());
        slow_fill(rig, &stream, &freed_before, 1);
        slow_fill(rig, &stream, &freed_inside, 1);
        freed_before.free_on(&stream).unwrap();
        let mut captured = None;
        drop(rig.capture(&stream, || {
            freed_inside.free_on(&stream).unwrap();
            captured = Some(pool.alloc_on::<u8>(SIZE, &stream).unwrap());
        }));
        let after = pool.alloc_on::<u8>(SIZE, &other).unwrap();
        rig.fill(&other, after.address(), 3, SIZE);
        assert_unshared(rig, &other, &captured.unwrap());
        assert!(rig.read(after.address(), SIZE) == vec![3; SIZE]);
    }
}

fn another_threads_capture_stays_valid(rig: &Rig) {
    for backing in [Backing::Vmm, Backing::MemAlloc] {
        let pool = rig.new_pool(PoolOptions::new().backing(backing).limit(4 * SIZE).max_idle(SIZE));
        let capturing = pool.bind(new_stream(rig)).unwrap();
        slow_fill(rig, &capturing, &capturing.alloc(SIZE).unwrap(), 1);
        let (first, second) = (new_stream(rig), new_stream(rig));
        rig.capture(&capturing, || {
            let work = || {
                let bound = pool.bind(second.clone()).unwrap();
                for bytes in [SIZE, KIB, 2 * SIZE, SIZE, 3 * SIZE] {
                    let buffer = pool.alloc_on::<u8>(bytes, &first).unwrap();
                    buffer.mark_used(&bound).unwrap();
                    buffer.free_on(&first).unwrap();
                    drop(bound.alloc::<u8>(bytes).unwrap());
                }
                pool.alloc_on::<u8>(KIB, StreamRef::LEGACY).unwrap().free_on(StreamRef::LEGACY).unwrap();
                assert_eq!(pool.stats().live_bytes, 0);
            };
            std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        });
    }
}

fn a_shortage_in_a_capture_is_an_error_and_no_wait(rig: &Rig) {
    let (pool, stream, other) =
        (rig.new_pool(PoolOptions::new().limit(SIZE)), new_stream(rig), new_stream(rig));
    let buffer = pool.alloc_on::<u8>(SIZE, &other).unwrap();
    slow_fill(rig, &other, &buffer, 1);
    buffer.free_on(&other).unwrap();
    rig.capture(&stream, || {
        assert_fails(pool.alloc_on::<u8>(SIZE, &stream), ErrorKind::LimitReached, "limit")
    });
    assert_unshared(rig, &stream, &pool.alloc_on(SIZE, &stream).unwrap());
}

fn a_graph_outlives_its_pool(rig: &Rig) {
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
    let runtime = pool.device().runtime().clone();
    let mut address = 0;
    let graph = rig.capture(&stream, || {
        address = pool.alloc_raw_on(SIZE, &stream).unwrap();
        rig.fill(&stream, address, 1, SIZE);
    });
    drop(pool);
    graph.launch(&stream);
    stream.synchronize().unwrap();
    assert_eq!(rig.read(address, 4), [1; 4]);
    drop(graph);
    assert!(eventually(
        || runtime.sweep().is_ok() && runtime.classify(address).unwrap().kind == MemoryKind::Host
    ));
}

fn growing_an_attached_pool_in_a_capture_registers(rig: &Rig) {
    let runtime = rig.new_runtime();
    rig.ranks(2, |rank| {
        let (pool, nccl) = rank.attached_pool(&runtime);
        let used = pool.alloc::<u8>(SIZE).unwrap();
        assert!(rank.exchange_is_right(rig, used.address(), SIZE, 0));
        drop(used);
        rank.barrier();
        if rank.index == 0 {
            // This growth also releases the idle chunk, which NCCL has really used.
            rig.capture(&rank.stream, || {
                let buffer = pool.alloc_on::<u8>(2 * SIZE, &rank.stream).unwrap();
                assert!(nccl.lookup(buffer.address(), 2 * SIZE).unwrap().is_some());
                buffer.free_on(&rank.stream).unwrap();
            });
            assert_eq!(nccl.stats().deregistrations, 1);
        }
        rank.barrier();
        assert!(eventually(|| pool.stats().graph_bytes == 0));
    });
}

fn a_branch_that_inherits_a_streams_handle_is_ordered_after_its_frees(rig: &Rig) {
    let (pool, origin) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
    let [fork, first, second] = [(); 3].map(|()| sys::Event::new(&rig.context).unwrap());
    // If they share memory, only the second branch is joined. The capture is then valid only if that follows the first.
    rig.capture(&origin, || {
        fork.record(origin.as_stream()).unwrap();
        let addresses = [&first, &second].map(|join| {
            let side = new_stream(rig);
            side.as_stream().wait(&rig.context, &fork).unwrap();
            let temporary = pool.alloc_on::<u8>(SIZE, &side).unwrap();
            let address = temporary.address();
            rig.fill(&side, address, 1, SIZE);
            temporary.free_on(&side).unwrap();
            join.record(side.as_stream()).unwrap();
            address
        });
        if addresses[0] != addresses[1] {
            // The real driver does not always reuse the handle.
            assert!(rig.sim.is_none());
            origin.as_stream().wait(&rig.context, &first).unwrap();
        }
        origin.as_stream().wait(&rig.context, &second).unwrap();
    });
}

#[test]
fn captures_that_come_and_go_leave_no_events() {
    let rig = Rig::sim(Default::default());
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), new_stream(&rig));
    for _ in 0..200 {
        drop(rig.capture(&stream, || pool.alloc_on::<u8>(MIB, &stream).unwrap().free_on(&stream).unwrap()));
    }
    let events = rig.sim.as_ref().unwrap().usage().events;
    assert!(events < 20, "{events} events");
}
