//! What a pool holds stays in proportion to what is live.

use std::time::Duration;

use dunnage::sim::Profile;
use dunnage::sys::Stream;
use dunnage::*;
use fastrand::Rng;

use crate::common::*;
use crate::on_both;

on_both!(
    a_stream_that_runs_ahead_reuses_its_working_set,
    a_working_set_that_returns_is_kept,
    memory_that_was_used_once_goes_back,
    a_small_buffer_does_not_keep_a_large_chunk,
    small_buffers_that_outlive_a_churn_keep_little,
    a_graph_holds_the_peak_of_its_temporaries,
    a_stream_waits_for_what_it_freed_in_another_pool,
    more_streams_are_not_refused_more_often,
);

fn new_streams(rig: &Rig, count: usize) -> Vec<Stream> {
    (0..count).map(|_| Stream::new(&rig.context).unwrap()).collect()
}

/// From `least` bytes up to `least << doublings`, with each doubling as likely as the next.
fn size(rng: &mut Rng, least: usize, doublings: usize) -> usize {
    rng.usize(least..2 * least) << rng.usize(..doublings)
}

/// Four times over, allocates 45% of the device, queues work and frees it all. Checks the peak, and gives the
/// number of chunks made in the last two steps.
fn cycle_working_set(rig: &Rig, options: PoolOptions, end_step: impl Fn(&Stream)) -> u64 {
    const BUFFER: usize = 256 * MIB;
    let (pool, stream) = (rig.new_pool(options.clone()), &new_streams(rig, 1)[0]);
    let count = rig.free_memory() / 100 * 45 / BUFFER;
    let made = [(); 4].map(|()| {
        let buffers: Vec<_> = (0..count).map(|_| pool.alloc_on::<u8>(BUFFER, stream).unwrap()).collect();
        rig.stall(stream);
        buffers.into_iter().for_each(|buffer| buffer.free_on(stream).unwrap());
        end_step(stream);
        pool.stats().chunks_created
    });
    let (peak, needed) = (pool.stats().peak_reserved_bytes / MIB, count * BUFFER / MIB);
    assert!(peak <= needed * 105 / 100, "{peak} MiB for a working set of {needed} MiB, with {options:?}");
    made[3] - made[1]
}

fn a_stream_that_runs_ahead_reuses_its_working_set(rig: &Rig) {
    // A GPU's host may not have that much memory to pin.
    let host = rig.sim.as_ref().map(|_| Backing::HostNuma(None));
    for backing in [Backing::Vmm, Backing::MemAlloc].into_iter().chain(host) {
        for max_idle in [None, Some(0), Some(GIB), Some(usize::MAX)] {
            let options =
                max_idle.into_iter().fold(PoolOptions::new().backing(backing), PoolOptions::max_idle);
            let made = cycle_working_set(rig, options, |_| {});
            // A GPU may finish a step's work early, and then a low bound rightly releases its chunks.
            let may_release = rig.sim.is_none() && max_idle.is_some_and(|bytes| bytes <= GIB);
            assert!(made == 0 || may_release, "{made} chunks were made late: {backing:?}, {max_idle:?}");
        }
    }
}

fn a_working_set_that_returns_is_kept(rig: &Rig) {
    assert_eq!(cycle_working_set(rig, PoolOptions::new(), |stream| stream.synchronize().unwrap()), 0);
}

fn memory_that_was_used_once_goes_back(rig: &Rig) {
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), &new_streams(rig, 1)[0]);
    let buffers = [(); 3].map(|()| pool.alloc_on::<u8>(GIB, stream).unwrap());
    buffers.into_iter().for_each(|buffer| buffer.free_on(stream).unwrap());
    stream.synchronize().unwrap();
    let has_gone_back = (0..200).any(|_| {
        (0..1000).for_each(|_| pool.alloc_on::<u8>(4 * MIB, stream).unwrap().free_on(stream).unwrap());
        pool.stats().reserved_bytes < GIB
    });
    assert!(has_gone_back, "{} MiB are still held", pool.stats().reserved_bytes / MIB);
}

fn a_small_buffer_does_not_keep_a_large_chunk(rig: &Rig) {
    for bytes in [256, MIB, 16 * MIB] {
        let pool = rig.new_pool(PoolOptions::new().limit(4 * GIB));
        drop(pool.alloc::<u8>(3 * GIB).unwrap());
        let _small = pool.alloc::<u8>(bytes).unwrap();
        pool.trim(0).unwrap();
        let held = pool.stats().reserved_bytes / MIB;
        assert!(held <= 32, "{bytes} bytes keep {held} MiB");
        pool.alloc::<u8>(3 * GIB).unwrap();
    }
}

fn small_buffers_that_outlive_a_churn_keep_little(rig: &Rig) {
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), &new_streams(rig, 1)[0]);
    let (mut rng, room) = (Rng::with_seed(1), rig.free_memory());
    let (mut churning, mut staying) = (Vec::<Buffer<u8>>::new(), Vec::new());
    for step in 0..10_000 {
        if churning.len() == room / (64 * MIB) {
            churning.swap_remove(rng.usize(..churning.len())).free_on(stream).unwrap();
        }
        churning.push(pool.alloc_on(size(&mut rng, 256, 20), stream).unwrap());
        if step % 20 == 0 {
            staying.push(pool.alloc_on::<u8>(4096, stream).unwrap());
        }
    }
    churning.into_iter().for_each(|buffer| buffer.free_on(stream).unwrap());
    pool.trim(0).unwrap();
    let stats = pool.stats();
    assert!(
        stats.reserved_bytes < GIB / 2,
        "{} bytes keep {} MiB",
        stats.live_bytes,
        stats.reserved_bytes / MIB
    );
    pool.alloc_on::<u8>(room / 10 * 9, stream).unwrap();
}

fn a_graph_holds_the_peak_of_its_temporaries(rig: &Rig) {
    const TEMPORARY: usize = 64 * MIB;
    const COUNT: usize = 1000;
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), &new_streams(rig, 1)[0]);
    let results = pool.alloc::<u8>(COUNT).unwrap();
    let before = pool.stats().reserved_bytes;
    let graph = rig.capture(stream, || {
        // Each temporary is read only after the next has been written, so two are live at a time.
        let mut earlier: Option<Buffer<u8>> = None;
        for index in 0..=COUNT {
            let temporary = pool.alloc_on::<u8>(TEMPORARY, stream).unwrap();
            rig.fill(stream, temporary.address(), index as u8, 1);
            let Some(earlier) = earlier.replace(temporary) else { continue };
            let _current = rig.context.enter().unwrap();
            // SAFETY: both bytes are in live buffers, and the stream is borrowed.
            unsafe { rig.cuda.copy_async(results.address() + index - 1, earlier.address(), 1, stream.raw()) }
                .unwrap();
            earlier.free_on(stream).unwrap();
        }
        earlier.unwrap().free_on(stream).unwrap();
    });
    let stats = pool.stats();
    assert_eq!(stats.graph_bytes, 2 * TEMPORARY);
    assert!(stats.peak_reserved_bytes - before <= 4 * TEMPORARY, "{stats:?}");
    graph.launch(stream);
    stream.synchronize().unwrap();
    assert!(rig.read(results.address(), COUNT).into_iter().eq((0..COUNT).map(|index| index as u8)));
    drop(graph);
    assert!(eventually(|| pool.trim(0).is_ok() && pool.stats().reserved_bytes == before));
}

fn a_stream_waits_for_what_it_freed_in_another_pool(rig: &Rig) {
    let (first, stream) = (rig.new_pool(PoolOptions::new()), &new_streams(rig, 1)[0]);
    let second = Pool::new(first.device()).unwrap();
    let bytes = rig.free_memory() / 10 * 6;
    for pool in [&first, &second, &first] {
        let buffer = pool.alloc_on::<u8>(bytes, stream).unwrap();
        rig.stall(stream);
        rig.fill(stream, buffer.address(), 1, 1);
        buffer.free_on(stream).unwrap();
    }
    assert_eq!(second.stats().reserved_bytes, 0);
}

fn more_streams_are_not_refused_more_often(rig: &Rig) {
    const LIMIT: usize = GIB;
    const REQUESTS: usize = 3000;
    let refusals = [1, 2, 16].map(|count| {
        let (pool, streams) = (rig.new_pool(PoolOptions::new().limit(LIMIT)), new_streams(rig, count));
        let (mut rng, mut live, mut refusals) = (Rng::with_seed(1), Vec::<(Buffer<u8>, &Stream)>::new(), 0);
        for _ in 0..REQUESTS {
            let (bytes, stream) = (size(&mut rng, 64 * KIB, 10), &streams[rng.usize(..16) % count]);
            while live.iter().map(|(buffer, _)| buffer.len()).sum::<usize>() + bytes > LIMIT / 10 * 6 {
                let (buffer, stream) = live.swap_remove(rng.usize(..live.len()));
                rig.stall_for(stream, Duration::from_micros(20));
                buffer.free_on(stream).unwrap();
            }
            match pool.alloc_on(bytes, stream) {
                Ok(buffer) => live.push((buffer, stream)),
                Err(error) if error.kind() == ErrorKind::LimitReached => refusals += 1,
                Err(error) => panic!("{error}"),
            }
        }
        refusals
    });
    let allowed = refusals[0] * 3 / 2 + REQUESTS / 200;
    assert!(refusals.iter().all(|&count| count <= allowed), "{refusals:?} refusals on 1, 2 and 16 streams");
}

#[test]
fn after_a_trim_what_is_held_is_in_proportion_to_what_is_live() {
    for seed in 0..12 {
        let (rig, mut rng) = (Rig::sim("device_bytes=80G".parse().unwrap()), Rng::with_seed(seed));
        let (pool, streams) = (rig.new_pool(PoolOptions::new()), new_streams(&rig, rng.usize(2..=6)));
        let (mut large, mut staying) = (Vec::<(Buffer<u8>, &Stream)>::new(), Vec::<Buffer<u8>>::new());
        for _ in 0..4 {
            for _ in 0..150 {
                let stream = &streams[rng.usize(..streams.len())];
                match rng.usize(..40) {
                    0 => staying.push(pool.alloc_on(size(&mut rng, MIB, 6), stream).unwrap()),
                    1..5 => staying.push(pool.alloc_on(size(&mut rng, 256, 10), stream).unwrap()),
                    5..10 => stream.synchronize().unwrap(),
                    _ if rng.usize(..16) < large.len() => {
                        let (buffer, stream) = large.swap_remove(rng.usize(..large.len()));
                        rig.stall(stream);
                        buffer.free_on(stream).unwrap();
                    }
                    _ => large.push((pool.alloc_on(size(&mut rng, 64 * MIB, 5), stream).unwrap(), stream)),
                }
            }
            large.drain(..).for_each(|(buffer, stream)| buffer.free_on(stream).unwrap());
            pool.trim(0).unwrap();
            // A small buffer shares its chunk with small ones alone. Any other may keep a chunk by itself.
            let share = |bytes: usize| if bytes < MIB { 2 * bytes } else { (4 * bytes).max(32 * MIB) };
            let allowed = 32 * MIB + staying.iter().map(|buffer| share(buffer.len())).sum::<usize>();
            let stats = pool.stats();
            assert!(stats.reserved_bytes <= allowed, "seed {seed}: over {allowed} bytes in {stats:?}");
        }
    }
}

/// The peak in MiB of ever larger buffers, each freed behind work that has not run.
fn peak_of_growing_buffers(options: &AllocOptions, polls: u32) -> usize {
    let rig = Rig::sim(Profile::default().with(|it| it.polls = polls));
    let (pool, stream) = (rig.new_pool(PoolOptions::new()), &new_streams(&rig, 1)[0]);
    for mib in [100, 200, 300] {
        let buffer = pool.alloc_on_with::<u8>(mib * MIB, stream, options).unwrap();
        rig.stall(stream);
        buffer.free_on(stream).unwrap();
    }
    pool.stats().peak_reserved_bytes / MIB
}

#[test]
fn a_patient_allocation_lets_outgrown_chunks_go_first_but_not_for_ever() {
    assert_eq!(peak_of_growing_buffers(&AllocOptions::new(), 10_000), 600);
    assert_eq!(peak_of_growing_buffers(&AllocOptions::new().patient(), 10_000), 300);
    assert_eq!(peak_of_growing_buffers(&AllocOptions::new().patient(), u32::MAX), 600);
}

#[test]
fn obtainable_bytes_is_the_most_that_an_allocation_can_get() {
    for seed in 0..20 {
        let (device, options) = match seed % 2 {
            0 => ("device_bytes=256M", PoolOptions::new()),
            _ => ("", PoolOptions::new().limit(255 * MIB)),
        };
        let (rig, mut rng) = (Rig::sim(device.parse().unwrap()), Rng::with_seed(seed));
        let (pool, stream) = (rig.new_pool(options), &new_streams(&rig, 1)[0]);
        let requests = (0..rng.usize(20..200)).map(|_| size(&mut rng, 16 * KIB, 11));
        let mut live: Vec<_> = requests.filter_map(|bytes| pool.alloc_on::<u8>(bytes, stream).ok()).collect();
        rig.stall(stream);
        live.extract_if(.., |_| rng.bool()).for_each(|buffer| buffer.free_on(stream).unwrap());
        let obtainable = pool.stats().obtainable_bytes;
        pool.alloc::<u8>(obtainable).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(
            pool.alloc::<u8>(obtainable + 2 * MIB).is_err(),
            "seed {seed}: more than {obtainable} bytes fit"
        );
    }
}
