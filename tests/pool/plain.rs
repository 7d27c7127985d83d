//! Plain allocation, statistics, limits and bad input.

use dunnage::sim::{Addresses, Profile};
use dunnage::*;

use crate::common::*;
use crate::on_both;

on_both!(
    small_buffers_share_chunks,
    filling_the_device_loses_nothing,
    bad_input_is_refused_and_the_pool_carries_on,
    options_and_queries_describe_a_buffer,
    the_limit_holds_and_idle_chunks_make_room,
    idle_memory_is_bounded_but_a_reservation_stays,
);

fn small_buffers_share_chunks(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new());
    let addresses: Vec<_> = (0..10_000).map(|_| pool.alloc_raw(4 * KIB).unwrap()).collect();
    let stats = pool.stats();
    assert_eq!(
        (stats.live_buffers, stats.live_bytes, stats.reserved_bytes),
        (10_000, 40_000 * KIB, 40 * MIB)
    );
    // SAFETY: the addresses are ours, and are freed once.
    addresses.into_iter().for_each(|address| unsafe { pool.free_raw(address) }.unwrap());
    let stats = pool.stats();
    assert_eq!((stats.live_bytes, stats.peak_live_bytes, stats.idle_bytes), (0, 40_000 * KIB, 40 * MIB));
    assert_eq!((stats.allocations, stats.chunks_created, stats.chunks_released), (10_000, 5, 0));
}

fn filling_the_device_loses_nothing(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new());
    drop(pool.alloc::<u8>(1).unwrap());
    pool.trim(0).unwrap();
    let (free, obtainable) = (rig.free_memory(), pool.stats().obtainable_bytes);
    let mut buffers = Vec::new();
    for bytes in [GIB, 16 * MIB] {
        buffers.extend(std::iter::from_fn(|| pool.alloc::<u8>(bytes).ok()));
    }
    assert_fails(pool.alloc::<u8>(GIB), ErrorKind::OutOfMemory, "Free some buffers");
    let full = pool.stats();
    assert!(
        obtainable.abs_diff(full.live_bytes) < obtainable / 100 && full.obtainable_bytes < 64 * MIB,
        "{obtainable} {full:?}"
    );
    drop(buffers);
    // The idle chunks are too small for this, and must make room, also for another pool.
    drop(Pool::new(pool.device()).unwrap().alloc::<u8>(free / 10 * 9).unwrap());
    pool.trim(0).unwrap();
    assert_eq!(rig.free_memory(), free);
}

fn bad_input_is_refused_and_the_pool_carries_on(rig: &Rig) {
    use ErrorKind::*;
    let pool = rig.new_pool(PoolOptions::new());
    let empty = pool.alloc::<f64>(0).unwrap();
    assert_eq!(
        (empty.address(), empty.bytes(), pool.alloc_raw(0).unwrap(), pool.stats().chunks),
        (0, 0, 0, 0)
    );
    assert_fails(pool.alloc::<f64>(usize::MAX / 4), InvalidArgument, "overflow");
    assert_fails(pool.alloc_raw(usize::MAX), InvalidArgument, "negative");
    assert_fails(pool.alloc_raw(1000 * GIB), OutOfMemory, "out of memory");
    for alignment in [0, 3, 768, 4 * MIB, usize::MAX] {
        assert_fails(
            pool.alloc_raw_with(1, &AllocOptions::new().alignment(alignment)),
            InvalidArgument,
            &format!("of {alignment} bytes"),
        );
    }
    assert_fails(pool.device().runtime().device(usize::MAX), NoDevice, "CUDA_VISIBLE_DEVICES");

    let (address, kept) = (pool.alloc_raw(1001).unwrap(), pool.alloc::<u8>(7).unwrap());
    let other = Pool::new(pool.device()).unwrap();
    // SAFETY: only `address` is really freed, and once.
    unsafe {
        assert_fails(pool.free_raw(address + 1000), InteriorPointer, &format!("{address:#x}"));
        assert_fails(pool.free_raw_on(address + 8, StreamRef::LEGACY), InteriorPointer, "start");
        assert_fails(other.free_raw(address), UnknownPointer, "this pool");
        assert_fails(pool.free_raw(&raw const address as usize), UnknownPointer, "never came from it");
        assert_fails(pool.free_raw(usize::MAX), UnknownPointer, "never came from it");
        pool.free_raw(0).unwrap();
        pool.free_raw(address).unwrap();
        assert_fails(pool.free_raw(address), UnknownPointer, "already freed");
        assert_fails(pool.free_raw_on(address, StreamRef::LEGACY), UnknownPointer, "already freed");
    }
    assert_eq!(pool.alloc::<u8>(1001).unwrap().address(), address);
    assert_eq!(pool.stats().live_bytes, kept.len());
    pool.device().runtime().check_invariants();
}

fn options_and_queries_describe_a_buffer(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new().name("fft"));
    let runtime = pool.device().runtime();
    let (_recorder, registrar) = Recorder::new(runtime, RegistrarOptions::new());
    pool.attach(&registrar).unwrap();
    let first = pool.alloc::<u8>(1).unwrap();
    let aligned = pool.alloc_with::<f32>(100, &AllocOptions::new().alignment(2 * MIB).label("halo")).unwrap();
    let alone = pool.alloc_with::<u8>(10, &AllocOptions::new().dedicated(true)).unwrap();
    let next = pool.alloc::<u8>(1).unwrap();
    assert_eq!((aligned.address() % (2 * MIB), next.address()), (0, first.address() + 256));

    let query = runtime.query(aligned.address() + 399).unwrap();
    let buffer = query.buffer.unwrap();
    assert_eq!(
        (buffer.address, buffer.bytes, buffer.chunk, buffer.offset),
        (aligned.address(), 400, 0, 2 * MIB)
    );
    assert_eq!((buffer.label.as_deref(), query.pool.unwrap().name.as_deref()), (Some("halo"), Some("fft")));
    assert_eq!((query.region.origin, query.region.handles.fd), (Origin::Owned, true));
    assert!(
        matches!(&query.registrations[..], [one] if one.registrar == registrar.id() && one.attached && !one.leased)
    );
    assert_eq!(runtime.query(aligned.address() + 400).unwrap().buffer, None);
    assert_eq!(
        runtime.query(alone.address()).unwrap().region.range(),
        alone.address()..alone.address() + 2 * MIB
    );
    assert_eq!(runtime.query(&raw const buffer as usize).unwrap().region.kind, MemoryKind::Host);
    assert_eq!(runtime.pool_of(next.address()).unwrap().id(), pool.id());

    let leaked = aligned.into_raw();
    drop((first, alone, next));
    assert_eq!(
        pool.buffers().iter().map(|leak| (leak.address, leak.label.as_deref())).collect::<Vec<_>>(),
        [(leaked, Some("halo"))]
    );
}

fn the_limit_holds_and_idle_chunks_make_room(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new().limit(65 * MIB));
    let small: Vec<_> = (0..16).map(|_| pool.alloc::<u8>(4 * MIB).unwrap()).collect();
    assert_fails(pool.alloc::<u8>(1), ErrorKind::LimitReached, "raise the limit");
    assert_eq!((pool.stats().obtainable_bytes, pool.stats().chunks), (0, 8));
    drop(small);
    assert_fails(pool.alloc::<u8>(66 * MIB), ErrorKind::LimitReached, "limit");
    assert_eq!(pool.stats().chunks, 8);
    let _all = pool.alloc::<u8>(64 * MIB).unwrap();
    assert_eq!((pool.stats().peak_reserved_bytes, pool.stats().chunks), (64 * MIB, 1));
}

fn idle_memory_is_bounded_but_a_reservation_stays(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new().max_idle(50 * MIB));
    drop([40, 30, 10].map(|mib| pool.alloc::<u8>(mib * MIB).unwrap()));
    assert_eq!(pool.stats().reserved_bytes, 50 * MIB);
    assert_eq!(pool.trim(20 * MIB).unwrap(), 40 * MIB);

    pool.reserve(200 * MIB).unwrap();
    pool.reserve(200 * MIB).unwrap();
    let reserved = pool.stats();
    assert_eq!((reserved.allocations, reserved.live_buffers), (3, 0));
    for _ in 0..2 {
        drop([100, 60, 40].map(|mib| pool.alloc::<u8>(mib * MIB).unwrap()));
    }
    assert_eq!((pool.stats().chunks_created, reserved.chunks_created), (4, 4));
    assert!(pool.trim(0).unwrap() >= 200 * MIB);
}

#[test]
fn ranks_that_make_the_same_calls_get_the_same_places() {
    let places = |addresses, on_stream: bool, finish_early: bool| {
        let rig = Rig::sim(Profile::default().with(|profile| profile.addresses = addresses));
        let pool = rig.new_pool(PoolOptions::new().max_idle(100 * MIB));
        let stream = dunnage::sys::Stream::new(&rig.context).unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let (mut live, mut places, mut bases) = (Vec::<Buffer<u8>>::new(), Vec::new(), Vec::new());
        for _ in 0..1000 {
            if live.len() > random.usize(..12) {
                let buffer = live.swap_remove(random.usize(..live.len()));
                rig.stall(&stream);
                if on_stream { buffer.free_on(&stream) } else { buffer.free() }.unwrap();
                if finish_early {
                    stream.synchronize().unwrap();
                }
            } else {
                let bytes = random.usize(256..512) << random.usize(..19);
                live.push(if on_stream { pool.alloc_on(bytes, &stream) } else { pool.alloc(bytes) }.unwrap());
                let buffer = pool.query(live[live.len() - 1].address()).unwrap().buffer.unwrap();
                places.push((buffer.chunk, buffer.offset));
                bases.push(buffer.address);
            }
        }
        (places, bases[0] < bases[bases.len() - 1])
    };
    for on_stream in [false, true] {
        let (rising, falling) =
            (places(Addresses::Rising, on_stream, true), places(Addresses::Falling, on_stream, false));
        assert_eq!(rising.0, falling.0);
        assert_ne!(rising.1, falling.1);
    }
}

#[test]
fn alternating_requests_settle_without_regrowing() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new());
    let round = || {
        drop(pool.alloc_with::<u8>(1, &AllocOptions::new().dedicated(true)).unwrap());
        drop(pool.alloc::<u8>(5 * MIB).unwrap());
        drop([pool.alloc::<u8>(100 * MIB).unwrap(), pool.alloc(60 * MIB).unwrap()]);
        pool.stats().chunks_created
    };
    let [.., settled, again] = [(); 4].map(|()| round());
    assert_eq!(again, settled);
}

#[test]
fn threads_share_a_tight_limit_without_false_failures() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new().limit(8 * MIB));
    for _ in 0..50 {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| drop(pool.alloc::<u8>(MIB).unwrap()));
            }
        });
        assert_eq!(pool.trim(0).unwrap(), 8 * MIB);
    }
}

#[test]
fn a_run_of_equal_buffers_wastes_little() {
    let rig = Rig::sim(Profile::default());
    for bytes in [3 * MIB, 11 * MIB, 17 * MIB, 33 * MIB] {
        let pool = rig.new_pool(PoolOptions::new());
        let _buffers = [(); 60].map(|()| pool.alloc::<u8>(bytes).unwrap());
        assert!(pool.stats().reserved_bytes <= 66 * bytes, "{bytes}: {:?}", pool.stats());
    }
}
