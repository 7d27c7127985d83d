//! A call's cost does not grow with what it does not touch. Cost is counted in driver calls and heap bytes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dunnage::sys::Stream;
use dunnage::*;

use crate::common::*;

thread_local! {
    static HEAP_BYTES: Cell<u64> = const { Cell::new(0) };
}

/// Adds up what each thread asks of the heap.
struct Counting;

// SAFETY: every call goes to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as u64);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const STEPS: usize = 100;

/// The mean driver calls and heap bytes of `step`. The dearest few are left out, since a table may double in them.
fn cost(rig: &Rig, mut step: impl FnMut()) -> [u64; 2] {
    let counters = || [rig.sim.as_ref().unwrap().total_calls(), HEAP_BYTES.get()];
    let samples = [(); STEPS].map(|()| {
        let before = counters();
        step();
        let after = counters();
        [after[0] - before[0], after[1] - before[1]]
    });
    [0, 1].map(|counter| {
        let mut counts = samples.map(|sample| sample[counter]);
        counts.sort_unstable();
        let usual = &counts[..STEPS - 5];
        usual.iter().sum::<u64>() / usual.len() as u64
    })
}

/// `measure` sets up that many bystanders, and gives the [`cost`] of a step that has nothing to do with them.
/// The allowance is for the nodes of deeper trees.
#[track_caller]
fn assert_flat(counts: [usize; 2], measure: impl Fn(&Rig, usize) -> [u64; 2]) {
    let [few, many] = counts.map(|count| measure(&Rig::sim(Default::default()), count));
    assert!(
        many[0] <= 2 * few[0] + 2 && many[1] <= 2 * few[1] + 1024,
        "driver calls and heap bytes: {few:?} among {}, and {many:?} among {}",
        counts[0],
        counts[1]
    );
}

fn new_stream(rig: &Rig) -> Stream {
    Stream::new(&rig.context).unwrap()
}

/// Allocating on one stream and freeing on another.
fn hand_over(rig: &Rig, pool: &Pool, bytes: usize) -> [u64; 2] {
    let (from, to) = (new_stream(rig), new_stream(rig));
    cost(rig, || pool.alloc_on::<u8>(bytes, &from).unwrap().free_on(&to).unwrap())
}

#[test]
fn holes_do_not_slow_a_hand_over() {
    assert_flat([100, 5000], |rig, count| {
        let pool = rig.new_pool(PoolOptions::new());
        let pairs: Vec<_> = (0..count).map(|_| [(); 2].map(|()| pool.alloc::<u8>(KIB).unwrap())).collect();
        let _between_holes: Vec<_> = pairs.into_iter().map(|[kept, _]| kept).collect();
        hand_over(rig, &pool, 4 * MIB)
    });
}

#[test]
fn destroyed_streams_with_live_buffers_do_not_slow_a_hand_over() {
    assert_flat([10, 500], |rig, count| {
        let pool = rig.new_pool(PoolOptions::new());
        let _live: Vec<_> = (0..count).map(|_| pool.alloc_on::<u8>(4096, new_stream(rig)).unwrap()).collect();
        hand_over(rig, &pool, 4 * MIB)
    });
}

#[test]
fn busy_streams_with_free_memory_do_not_slow_a_hand_over() {
    assert_flat([2, 128], |rig, count| {
        let pool = rig.new_pool(PoolOptions::new());
        let streams: Vec<_> = (0..count).map(|_| new_stream(rig)).collect();
        for stream in &streams {
            let buffer = pool.alloc_on::<u8>(4096, stream).unwrap();
            rig.stall(stream);
            buffer.free_on(stream).unwrap();
        }
        hand_over(rig, &pool, 4 * MIB)
    });
}

#[test]
fn bound_streams_do_not_slow_a_free_on_another_stream() {
    assert_flat([2, 128], |rig, count| {
        let pool = rig.new_pool(PoolOptions::new());
        let bound: Vec<_> = (0..count).map(|_| pool.bind(new_stream(rig)).unwrap()).collect();
        let mut buffers: Vec<_> = (0..STEPS).map(|_| bound[count - 1].alloc::<u8>(4096).unwrap()).collect();
        cost(rig, || buffers.pop().unwrap().free_on(&bound[0]).unwrap())
    });
}

#[test]
fn a_graphs_temporaries_do_not_slow_a_plain_buffer() {
    assert_flat([100, 2000], |rig, count| {
        let (pool, stream) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
        let mut kept = Vec::new();
        let _graph = rig.capture(&stream, || {
            let allocate = || pool.alloc_on::<u8>(4096, &stream).unwrap();
            for (temporary, neighbour) in (0..count).map(|_| (allocate(), allocate())).collect::<Vec<_>>() {
                temporary.free_on(&stream).unwrap();
                kept.push(neighbour);
            }
        });
        cost(rig, || drop(pool.alloc::<u8>(KIB).unwrap()))
    });
}

#[test]
fn idle_chunks_do_not_slow_a_free_at_the_idle_bound() {
    assert_flat([20, 1000], |rig, count| {
        let pool = rig.new_pool(PoolOptions::new().max_idle(count * 2 * MIB));
        let chunk = |_| pool.alloc_with::<u8>(2 * MIB, &AllocOptions::new().dedicated(true)).unwrap();
        let mut buffers: Vec<_> = (0..count + STEPS).map(chunk).collect();
        buffers.truncate(STEPS);
        cost(rig, || drop(buffers.pop()))
    });
}

#[test]
fn bare_streams_that_pass_a_buffer_round_stop_recording_events() {
    let rig = Rig::sim(Default::default());
    let pool = rig.new_pool(PoolOptions::new());
    let streams = [(); 16].map(|()| new_stream(&rig));
    let pass_round = |laps: usize| {
        for step in (0..laps * 16).rev() {
            let buffer = pool.alloc_on::<u8>(MIB, &streams[step % 16]).unwrap();
            buffer.free_on(&streams[(step + 1) % 16]).unwrap();
            rig.sim.as_ref().unwrap().run_all();
        }
        rig.sim.as_ref().unwrap().calls("cuEventRecord")
    };
    assert_eq!(pass_round(200), pass_round(10));
}

#[test]
#[cfg(debug_assertions)]
fn a_chunks_other_buffers_do_not_slow_a_query_inside_one() {
    let [few, many] = [100, 5000].map(|count| {
        let rig = Rig::sim(Default::default());
        let pool = rig.new_pool(PoolOptions::new());
        let buffers: Vec<_> = (0..count).map(|_| pool.alloc::<u8>(KIB).unwrap()).collect();
        let query = || _ = pool.query(buffers[count - 1].address() + 512).unwrap();
        query();
        let before = steps();
        query();
        steps() - before
    });
    assert!(few > 0 && many <= few + 10, "{few} steps among few, and {many} among many");
}
