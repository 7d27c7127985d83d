//! Memory that changes hands around captures, reused lanes and recalled chunks.

use std::sync::{Arc, Barrier};

use dunnage::sim::Profile;
use dunnage::sys::{AsStream, Event, Stream};
use dunnage::{AllocOptions, ExportOptions, Pool, PoolOptions};

use crate::common::*;

crate::on_both!(
    a_dedicated_buffer_gets_no_chunk_with_a_hidden_end,
    a_free_on_a_forked_stream_waits_for_work_from_before_the_capture,
    a_mark_in_a_capture_covers_work_from_before_it,
    a_neighbour_freed_in_a_capture_does_not_follow_a_buffer_to_another_stream,
    the_rest_of_a_large_chunk_follows_its_buffer_to_another_stream,
);

fn pool_and_streams<const COUNT: usize>(rig: &Rig) -> (Pool, [Stream; COUNT]) {
    (rig.new_pool(PoolOptions::new()), [(); COUNT].map(|()| Stream::new(&rig.context).unwrap()))
}

fn event_on(rig: &Rig, stream: &Stream) -> Event {
    let event = Event::new(&rig.context).unwrap();
    event.record(stream.as_stream()).unwrap();
    event
}

/// Queues a kernel, and gives an event that is unfinished while that is.
fn busy(rig: &Rig, stream: &Stream) -> Event {
    rig.stall(stream);
    event_on(rig, stream)
}

fn order(rig: &Rig, first: &Stream, then: &Stream) {
    then.as_stream().wait(&rig.context, &event_on(rig, first)).unwrap();
}

/// Leaves `stream` a free chunk of 200 MiB, in a pool so large that half of that suits a buffer. Gives its base.
fn with_a_large_chunk(rig: &Rig, pool: &Pool, stream: &Stream) -> (usize, impl Sized + use<>) {
    let peak = pool.alloc::<u8>(8192 * MIB).unwrap();
    let whole = pool.alloc_on::<u8>(200 * MIB, stream).unwrap();
    let base = whole.as_ptr() as usize;
    rig.stall(stream);
    whole.free_on(stream).unwrap();
    (base, peak)
}

#[test]
fn an_event_is_not_finished_by_the_last_user_of_its_lane() {
    let rig = &Rig::sim(Profile::default());
    let (sim, (pool, [t, u])) = (rig.sim.as_ref().unwrap(), pool_and_streams(rig));
    let (x, z) = (pool.alloc::<u8>(40 * MIB).unwrap(), pool.alloc::<u8>(40 * MIB).unwrap());
    // Leaves spare events, as the jam also blocks cuEventCreate.
    (0..4).for_each(|_| z.mark_used(&u).unwrap());
    u.synchronize().unwrap();
    let _a = pool.alloc::<u8>(40 * MIB).unwrap();
    let (address, work) = (x.address(), busy(rig, &t));
    let mut _b = None;
    std::thread::scope(|scope| {
        sim.jam(t.raw(), |has_blocked| {
            scope.spawn(|| x.free_on(&t).unwrap()); // held in cuEventRecord, after its tick
            while !has_blocked() {
                std::thread::yield_now()
            }
            z.mark_used(&u).unwrap(); // a later stamp
            u.synchronize().unwrap();
            _b = Some(pool.alloc::<u8>(40 * MIB).unwrap()); // the miss visits and retires u's lane
        });
    });
    let y = pool.alloc::<u8>(40 * MIB).unwrap();
    assert!(y.address() != address || work.is_finished().unwrap());
}

#[test]
fn a_plain_frees_wait_does_not_finish_work_that_was_queued_during_it() {
    let rig = &Rig::sim(Profile::default());
    let (pool, [earlier, later]) = pool_and_streams(rig);
    let (plain, ordered) = (pool.alloc::<u8>(1).unwrap(), pool.alloc_on::<u8>(40 * MIB, &later).unwrap());
    let (address, in_the_wait) = (ordered.address(), Arc::new(Barrier::new(2)));
    let barrier = in_the_wait.clone();
    // The simulator runs this when the free waits, and so holds that wait open between the two meetings.
    let hold = move || (0..2).for_each(|_| _ = barrier.wait());
    // SAFETY: the stream is borrowed.
    unsafe { rig.cuda.launch_host(earlier.raw(), Box::new(hold)) }.unwrap();
    let work = std::thread::scope(|scope| {
        scope.spawn(|| drop(plain));
        in_the_wait.wait();
        let work = busy(rig, &later);
        ordered.free_on(&later).unwrap();
        in_the_wait.wait();
        work
    });
    let next = pool.alloc::<u8>(40 * MIB).unwrap();
    assert!(!work.is_finished().unwrap() && next.address() != address);
}

fn a_dedicated_buffer_gets_no_chunk_with_a_hidden_end(rig: &Rig) {
    let (pool, [s]) = pool_and_streams(rig);
    let big = pool.alloc_on::<u8>(100 * MIB, &s).unwrap();
    rig.stall(&s);
    big.free_on(&s).unwrap();
    pool.alloc_on::<u8>(52 * MIB, &s).unwrap().free_on(&s).unwrap();
    let alone = pool.alloc_on_with::<u8>(52 * MIB, &s, &AllocOptions::new().dedicated(true)).unwrap();
    pool.export(alone.address(), &ExportOptions::new()).unwrap();
    pool.trim(0).unwrap();
    let _peak = pool.alloc::<u8>(2048 * MIB).unwrap();
    let other = pool.alloc::<u8>(40 * MIB).unwrap();
    let base = |address| pool.device().runtime().classify(address).unwrap().base;
    assert_ne!(base(alone.address()), base(other.address()));
}

#[test]
fn a_given_up_pool_goes_with_a_streams_last_buffer() {
    let rig = &Rig::sim(Profile::default());
    let (pool, [s]) = pool_and_streams(rig);
    let (_runtime, before) = (pool.device().runtime().clone(), rig.free_memory());
    let x = pool.alloc_on::<u8>(2 * MIB, &s).unwrap();
    pool.give_up();
    drop(x);
    assert_eq!(rig.free_memory(), before);
}

fn a_free_on_a_forked_stream_waits_for_work_from_before_the_capture(rig: &Rig) {
    let (pool, [a, b]) = pool_and_streams(rig);
    let _bound = pool.alloc_on::<u8>(1, &b).unwrap();
    let x = pool.alloc_on::<u8>(40 * MIB, &a).unwrap();
    let (address, work) = (x.address(), busy(rig, &a));
    rig.capture(&a, || {
        order(rig, &a, &b);
        x.free_on(&b).unwrap();
        order(rig, &b, &a);
    });
    let y = pool.alloc_on::<u8>(40 * MIB, &b).unwrap();
    b.synchronize().unwrap();
    assert!(y.address() != address || work.is_finished().unwrap());
}

fn a_mark_in_a_capture_covers_work_from_before_it(rig: &Rig) {
    let (pool, [a, b]) = pool_and_streams(rig);
    let b = std::sync::Arc::new(b);
    let bound = pool.bind(b.clone()).unwrap();
    let x = pool.alloc::<u8>(40 * MIB).unwrap();
    let (address, work) = (x.address(), busy(rig, &b));
    rig.capture(&b, || x.mark_used(&bound).unwrap());
    x.free_on(&a).unwrap();
    let y = pool.alloc_on::<u8>(40 * MIB, &a).unwrap();
    a.synchronize().unwrap();
    assert!(y.address() != address || work.is_finished().unwrap());
}

fn a_neighbour_freed_in_a_capture_does_not_follow_a_buffer_to_another_stream(rig: &Rig) {
    let (pool, [s, t]) = pool_and_streams(rig);
    let (base, _peak) = with_a_large_chunk(rig, &pool, &s);
    let x = pool.alloc_on::<u8>(100 * MIB, &s).unwrap();
    let y = pool.alloc_on::<u8>(100 * MIB, &s).unwrap();
    rig.capture(&s, || x.free_on(&s).unwrap());
    let b = pool.alloc_on::<u8>(100 * MIB, &s).unwrap();
    order(rig, &s, &t);
    let work = busy(rig, &s); // uses y
    rig.capture(&s, || y.free_on(&s).unwrap());
    b.free_on(&t).unwrap();
    let all = pool.alloc_on::<u8>(200 * MIB, &t).unwrap();
    t.synchronize().unwrap();
    assert!(all.address() != base || work.is_finished().unwrap());
}

fn the_rest_of_a_large_chunk_follows_its_buffer_to_another_stream(rig: &Rig) {
    let (pool, [s, t]) = pool_and_streams(rig);
    let (base, _peak) = with_a_large_chunk(rig, &pool, &s);
    let half = pool.alloc_on::<u8>(100 * MIB, &s).unwrap();
    order(rig, &s, &t);
    half.free_on(&t).unwrap();
    assert_eq!(pool.alloc_on::<u8>(200 * MIB, &t).unwrap().address(), base);
}

/// A pool on a device of 128 MiB, with a chunk of 100 MiB that is leaving behind the stream's work.
fn with_a_leaving_chunk(test: impl FnOnce(&Pool, &Stream)) {
    let rig = &Rig::sim(Profile::default().with(|profile| profile.device_bytes = 128 * MIB));
    let (pool, [s]) = pool_and_streams(rig);
    let large = pool.alloc_on::<u8>(100 * MIB, &s).unwrap();
    rig.stall(&s);
    large.free_on(&s).unwrap();
    test(&pool, &s);
}

#[test]
fn a_shortage_gets_the_hidden_end_of_a_recalled_chunk() {
    with_a_leaving_chunk(|pool, s| {
        let _buffers = [52, 40].map(|size| pool.alloc_on::<u8>(size * MIB, s).unwrap());
        assert_eq!(pool.stats().chunks_created, 1);
    });
}

#[test]
fn a_dedicated_buffer_does_not_recall_a_larger_chunk() {
    with_a_leaving_chunk(|pool, s| {
        let alone = pool.alloc_on_with::<u8>(52 * MIB, s, &AllocOptions::new().dedicated(true)).unwrap();
        assert_eq!(pool.query(alone.address()).unwrap().region.bytes, 52 * MIB);
    });
}
