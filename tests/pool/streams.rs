//! Stream-ordered allocation. A slow fill stands for the last use of a buffer, and must not hit its successor.

use std::sync::Arc;

use dunnage::sim::Profile;
use dunnage::sys::Stream;
use dunnage::*;

use crate::common::*;
use crate::on_both;

on_both!(
    dropping_a_buffer_waits_for_its_work,
    a_stream_reuses_its_own_blocks_and_others_grow,
    finished_blocks_move_before_the_pool_grows,
    at_the_limit_a_stream_waits_and_the_host_does_not,
    a_new_stream_with_an_old_handle_does_not_reuse_early,
    memory_follows_the_stream_that_frees_it,
    a_marked_buffer_waits_for_the_further_stream,
    trims_and_shortages_take_back_what_streams_hold,
    the_per_thread_stream_is_one_stream_per_thread,
);

const SIZE: usize = 8 * MIB;

pub fn new_stream(rig: &Rig) -> Arc<Stream> {
    Arc::new(Stream::new(&rig.context).unwrap())
}

pub fn slow_fill(rig: &Rig, stream: impl AsStream, buffer: &Buffer<u8>, value: u8) {
    rig.stall(&stream);
    rig.fill(&stream, buffer.address(), value, buffer.len());
}

/// Fills the buffer as early as its stream allows, and checks that no older work then writes to it.
#[track_caller]
pub fn assert_unshared(rig: &Rig, stream: impl AsStream, buffer: &Buffer<u8>) {
    rig.fill(&stream, buffer.address(), 0xEE, buffer.len());
    stream.as_stream().synchronize(&rig.context).unwrap();
    rig.context.synchronize().unwrap();
    assert!(
        rig.read(buffer.address(), buffer.len()) == vec![0xEE; buffer.len()],
        "older work overwrote the buffer"
    );
}

fn is_busy(rig: &Rig, stream: impl AsStream) -> bool {
    let _current = rig.context.enter().unwrap();
    // SAFETY: the stream is borrowed.
    !unsafe { rig.cuda.stream_query(stream.as_stream().raw()) }.unwrap()
}

/// Runs `body` with a new pool for each kind of stream, which it gets along with a second, bare one.
fn for_each_kind(rig: &Rig, options: PoolOptions, body: impl Fn(&Pool, StreamRef<'_>, &Stream)) {
    for (kind, bind) in [(0, false), (0, true), (1, false), (1, true), (2, false)] {
        let (pool, own) = (rig.new_pool(options.clone()), new_stream(rig));
        let stream = [own.as_stream(), StreamRef::LEGACY, StreamRef::PER_THREAD][kind];
        let _bound = bind
            .then(|| if kind == 0 { pool.bind(own.clone()) } else { pool.bind(StreamRef::LEGACY) }.unwrap());
        body(&pool, stream, &new_stream(rig));
        pool.device().runtime().check_invariants();
    }
}

/// Allocates, uses slowly and frees on `stream`, and returns the address.
fn use_slowly(rig: &Rig, pool: &Pool, stream: impl AsStream, bytes: usize) -> usize {
    let buffer = pool.alloc_on::<u8>(bytes, &stream).unwrap();
    let address = buffer.address();
    slow_fill(rig, &stream, &buffer, 1);
    buffer.free_on(&stream).unwrap();
    address
}

fn dropping_a_buffer_waits_for_its_work(rig: &Rig) {
    for max_idle in [GIB, 0] {
        let (pool, first, second) =
            (rig.new_pool(PoolOptions::new().max_idle(max_idle)), new_stream(rig), new_stream(rig));
        slow_fill(rig, &first, &pool.alloc(SIZE).unwrap(), 1);
        assert_unshared(rig, &second, &pool.alloc(SIZE).unwrap());
    }
}

fn a_stream_reuses_its_own_blocks_and_others_grow(rig: &Rig) {
    for_each_kind(rig, PoolOptions::new(), |pool, stream, other| {
        let address = use_slowly(rig, pool, stream, SIZE);
        assert_eq!(use_slowly(rig, pool, stream, SIZE), address);
        let (elsewhere, plain) = (pool.alloc_on(SIZE, other).unwrap(), pool.alloc(SIZE).unwrap());
        assert!(is_busy(rig, stream) && !is_busy(rig, other));
        assert_eq!(pool.stats().chunks, 3);
        assert_unshared(rig, other, &elsewhere);
        assert_unshared(rig, other, &plain);
    });
}

fn finished_blocks_move_before_the_pool_grows(rig: &Rig) {
    for_each_kind(rig, PoolOptions::new(), |pool, stream, other| {
        let address = use_slowly(rig, pool, stream, SIZE);
        stream.synchronize(&rig.context).unwrap();
        assert_eq!(pool.alloc_on::<u8>(SIZE, other).unwrap().address(), address);
    });
}

fn at_the_limit_a_stream_waits_and_the_host_does_not(rig: &Rig) {
    for_each_kind(rig, PoolOptions::new().limit(SIZE), |pool, stream, other| {
        let address = use_slowly(rig, pool, stream, SIZE);
        let buffer = pool.alloc_on(SIZE, other).unwrap();
        assert!(is_busy(rig, stream));
        assert_eq!(buffer.address(), address);
        assert_unshared(rig, other, &buffer);
    });
}

fn a_new_stream_with_an_old_handle_does_not_reuse_early(rig: &Rig) {
    for bind in [false, true] {
        let (pool, old) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
        let (handle, bound) = (old.raw(), bind.then(|| pool.bind(old.clone()).unwrap()));
        let address = use_slowly(rig, &pool, &old, SIZE);
        drop((bound, old));
        let new = new_stream(rig);
        assert!(rig.sim.is_none() || new.raw() == handle);
        let buffer = pool.alloc_on(SIZE, &new).unwrap();
        assert_unshared(rig, &new, &buffer);
        assert_eq!(pool.alloc_on::<u8>(SIZE, &new).unwrap().address(), address);
    }
}

fn memory_follows_the_stream_that_frees_it(rig: &Rig) {
    for_each_kind(rig, PoolOptions::new(), |pool, stream, other| {
        let buffer = pool.alloc_on::<u8>(SIZE, other).unwrap();
        let address = buffer.address();
        slow_fill(rig, stream, &buffer, 1);
        buffer.free_on(stream).unwrap();
        let next = pool.alloc_on(SIZE, other).unwrap();
        assert_eq!(use_slowly(rig, pool, stream, SIZE), address);
        assert_unshared(rig, other, &next);
    });
}

fn a_marked_buffer_waits_for_the_further_stream(rig: &Rig) {
    for limit in [GIB, SIZE] {
        for_each_kind(rig, PoolOptions::new().limit(limit), |pool, further, stream| {
            let buffer = pool.alloc_on::<u8>(SIZE, stream).unwrap();
            slow_fill(rig, further, &buffer, 1);
            buffer.mark_used(further).unwrap();
            buffer.free_on(stream).unwrap();
            let next = pool.alloc_on(SIZE, stream).unwrap();
            assert!(is_busy(rig, further));
            assert_unshared(rig, stream, &next);
        });
    }
    // A bound stream's mark also covers what is queued after it.
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), new_stream(rig));
    let further = pool.bind(new_stream(rig)).unwrap();
    let buffer = pool.alloc_on::<u8>(SIZE, &stream).unwrap();
    buffer.mark_used(&further).unwrap();
    slow_fill(rig, &further, &buffer, 1);
    buffer.free_on(&stream).unwrap();
    assert_unshared(rig, &stream, &pool.alloc_on(SIZE, &stream).unwrap());
}

fn trims_and_shortages_take_back_what_streams_hold(rig: &Rig) {
    for_each_kind(rig, PoolOptions::new().limit(2 * SIZE), |pool, stream, other| {
        use_slowly(rig, pool, stream, SIZE);
        assert_eq!(pool.trim(0).unwrap(), SIZE);
        for plain in [true, false] {
            use_slowly(rig, pool, stream, SIZE);
            use_slowly(rig, pool, other, SIZE);
            let large = if plain { pool.alloc(2 * SIZE) } else { pool.alloc_on(2 * SIZE, other) }.unwrap();
            assert_unshared(rig, other, &large);
            drop(large);
            pool.trim(0).unwrap();
        }
        assert_eq!(pool.stats().peak_reserved_bytes, 2 * SIZE);
    });
}

fn the_per_thread_stream_is_one_stream_per_thread(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new());
    assert_fails(pool.bind(StreamRef::PER_THREAD), ErrorKind::InvalidArgument, "bare stream");
    use_slowly(rig, &pool, StreamRef::PER_THREAD, SIZE);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_unshared(rig, StreamRef::PER_THREAD, &pool.alloc_on(SIZE, StreamRef::PER_THREAD).unwrap())
        });
    });
}

#[test]
fn a_stream_that_reuses_its_memory_soon_records_no_more_events_and_never_waits() {
    let rig = Rig::sim(Profile::default());
    let (sim, pool) = (rig.sim.as_ref().unwrap(), rig.new_pool(PoolOptions::new()));
    let (bound, bare) = (pool.bind(new_stream(&rig)).unwrap(), new_stream(&rig));
    let mut events = [0; 2];
    for round in &mut events {
        for bytes in 1..2000 {
            slow_fill(&rig, &bound, &bound.alloc(bytes).unwrap(), 1);
            use_slowly(&rig, &pool, &bare, bytes);
        }
        *round = sim.calls("cuEventRecord");
    }
    assert!(events[0] < 200 && events[1] == events[0], "{events:?}");
    assert_eq!((sim.host_waits(), pool.stats().allocations), (0, 4 * 1999));
}

#[test]
fn a_producer_gets_memory_back_from_a_consumer_that_is_never_idle() {
    let rig = Rig::sim(Profile::default());
    let (pool, producer, consumer) = (rig.new_pool(PoolOptions::new()), new_stream(&rig), new_stream(&rig));
    let mut behind = std::collections::VecDeque::new();
    for _ in 0..200 {
        let buffer = pool.alloc_on::<u8>(SIZE, &producer).unwrap();
        rig.stall(&consumer);
        buffer.free_on(&consumer).unwrap();
        rig.stall(&consumer);
        let event = dunnage::sys::Event::new(&rig.context).unwrap();
        event.record(consumer.as_stream()).unwrap();
        behind.push_back(event);
        if behind.len() > 3 {
            behind.pop_front().unwrap().synchronize().unwrap();
        }
    }
    assert!(pool.stats().peak_reserved_bytes <= 12 * SIZE, "{:?}", pool.stats());
}

#[test]
fn short_lived_streams_leave_nothing() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new());
    pool.reserve(4 * GIB).unwrap();
    for _ in 0..1000 {
        let stream = new_stream(&rig);
        pool.alloc_on::<u8>(KIB, &stream).unwrap().free_on(&stream).unwrap();
    }
    assert!(rig.sim.as_ref().unwrap().usage().events <= 128);
    assert_eq!((pool.stats().allocations, pool.stats().peak_live_bytes), (1000, KIB));
}

#[test]
fn stream_ordered_frees_keep_to_the_idle_bound() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new().max_idle(2 * SIZE));
    let bound = pool.bind(new_stream(&rig)).unwrap();
    let kept = bound.alloc::<u8>(1).unwrap();
    let buffers = [(); 4].map(|()| bound.alloc::<u8>(SIZE).unwrap());
    buffers.iter().for_each(|buffer| slow_fill(&rig, &bound, buffer, 1));
    drop(buffers);
    assert_eq!(pool.stats().reserved_bytes, 5 * SIZE);
    rig.context.synchronize().unwrap();
    (0..100).for_each(|_| drop(bound.alloc::<u8>(1).unwrap()));
    assert_eq!((pool.stats().reserved_bytes, pool.stats().live_bytes), (3 * SIZE, kept.len()));
}

#[test]
fn a_stream_s_small_buffer_fills_a_hole_and_leaves_an_idle_chunk_whole() {
    for (options, live) in [(PoolOptions::new().limit(96 * MIB), 32 * MIB), (PoolOptions::new(), 0)] {
        let rig = Rig::sim(Profile::default());
        let (pool, stream) = (rig.new_pool(options.chunk_bytes(32 * MIB)), new_stream(&rig));
        let _live = (pool.alloc_on::<u8>(live, &stream).unwrap(), pool.alloc::<u8>(31 * MIB).unwrap());
        let idle = pool.alloc::<u8>(32 * MIB).unwrap().address();
        let _small = pool.alloc_on::<u8>(KIB, &stream).unwrap();
        assert_eq!(pool.alloc::<u8>(32 * MIB).unwrap().address(), idle);
    }
}

#[test]
fn busy_streams_settle_instead_of_robbing_each_other() {
    let rig = Rig::sim(Profile::default());
    let (sim, pool) = (rig.sim.as_ref().unwrap(), rig.new_pool(PoolOptions::new()));
    let mut random = fastrand::Rng::with_seed(1);
    let mut streams = [(); 8].map(|()| (pool.bind(new_stream(&rig)).unwrap(), Vec::new()));
    let mut churn = |steps| {
        let before = (sim.calls("cuEventRecord"), sim.calls("cuMemCreate"));
        for _ in 0..steps {
            for (stream, live) in &mut streams {
                if live.len() == 1000 {
                    drop::<Buffer<u8>>(live.swap_remove(random.usize(..1000)));
                }
                live.push(stream.alloc(random.usize(256..512) << random.usize(..14)).unwrap());
            }
        }
        (sim.calls("cuEventRecord") - before.0, sim.calls("cuMemCreate") - before.1)
    };
    churn(4000);
    let (events, chunks) = churn(8000);
    assert!(events <= 64_000 / 250 && chunks <= 2 * 8, "{events} events and {chunks} chunks");
}

#[test]
fn when_growth_is_refused_a_stream_gives_up_its_spare_blocks() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new().chunk_bytes(32 * MIB));
    let (_, registrar) = Recorder::new(pool.device().runtime(), RegistrarOptions::new().max_entries(2));
    pool.attach(&registrar).unwrap();
    let [first, second] = [(); 2].map(|()| pool.bind(new_stream(&rig)).unwrap());
    let alloc = |stream: &dunnage::BoundStream, mib| stream.alloc::<u8>(mib * MIB);
    let live = [alloc(&first, 8), alloc(&second, 24), alloc(&first, 8)].map(Result::unwrap);
    let spare = alloc(&second, 24).unwrap();
    assert_eq!(spare.address(), live[2].address() + 8 * MIB);
    assert_fails(alloc(&second, 1), ErrorKind::BudgetExceeded, "2 entries");
}

#[test]
fn a_stream_keeps_spare_blocks_only_in_proportion_to_its_buffers() {
    for (live, chunks) in [(8, 1), (24, 2)] {
        let rig = Rig::sim(Profile::default());
        let pool = rig.new_pool(PoolOptions::new().chunk_bytes(32 * MIB));
        let [first, second] = [(); 2].map(|()| pool.bind(new_stream(&rig)).unwrap());
        let _live = (first.alloc::<u8>(live * MIB).unwrap(), second.alloc::<u8>(8 * MIB).unwrap());
        assert_eq!(pool.stats().chunks_created, chunks);
    }
}

#[test]
fn a_consumer_that_allocates_too_does_not_keep_all_that_it_frees() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new());
    let [producer, consumer] = [(); 2].map(|()| pool.bind(new_stream(&rig)).unwrap());
    let (mut random, mut notes) = (fastrand::Rng::with_seed(1), std::collections::VecDeque::new());
    for step in 0..2000 {
        // The notes live long enough to keep every chunk from becoming idle.
        notes.push_back(producer.alloc::<u8>(random.usize(256..64 * KIB)).unwrap());
        if notes.len() > 500 {
            notes.pop_front().unwrap().free_on(&consumer).unwrap();
        }
        producer.alloc::<u8>(random.usize(MIB..4 * MIB)).unwrap().free_on(&consumer).unwrap();
        drop(consumer.alloc::<u8>(if step % 50 == 0 { 9 * MIB } else { 256 }).unwrap());
        consumer.as_stream().synchronize(&rig.context).unwrap();
    }
    assert!(pool.stats().peak_reserved_bytes <= 512 * MIB, "{:?}", pool.stats());
}

#[test]
fn a_free_on_a_stream_that_the_driver_refuses_changes_nothing() {
    let rig = &Rig::sim(Default::default());
    let (sim, pool, stream) = (rig.sim.as_ref().unwrap(), rig.new_pool(PoolOptions::new()), new_stream(rig));
    let address = pool.alloc_raw_on(MIB, &stream).unwrap();
    (0..2).for_each(|_| sim.fail("cuStreamIsCapturing", 0, sys::CudaError::INVALID_HANDLE));
    // SAFETY: no `Buffer` owns it, and no work uses it.
    let free = || unsafe { pool.free_raw_on(address, &stream) };
    assert_fails(free(), ErrorKind::Cuda, "cuStreamIsCapturing");
    assert_eq!((pool.stats().live_buffers, sim.host_waits()), (1, 0));
    free().unwrap();
}
