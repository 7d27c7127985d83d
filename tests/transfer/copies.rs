//! What a copy moves, and what it refuses.

use dunnage::sys::cuda::RawContext;
use dunnage::{CopyOptions, ErrorKind, Pool, Route, Source, StreamRef, Target};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::common::{KIB, MIB, Rig, assert_fails};
use crate::site::{KINDS, Kind, Site, pattern, sim};

on_both!(
    any_range_between_any_kinds_moves_exactly_its_bytes,
    a_range_past_its_allocation_is_refused,
    every_buffer_of_a_crowded_chunk_has_its_own_bounds,
    a_buffer_that_was_copied_to_is_checked_again_after_its_free,
    overlaps_null_and_nothing,
    an_array_that_is_partly_pinned_is_copied_between_host_ends,
    a_copy_follows_its_stream_and_no_other,
    the_context_is_left_as_found,
    a_capture_survives,
    scatter_and_gather_enter_at_any_offset,
);

fn any_range_between_any_kinds_moves_exactly_its_bytes(rig: &Rig) {
    const SIZE: usize = 4 * MIB + 300 * KIB;
    const GUARD: usize = 64;
    let site = Site::new(rig);
    site.copier.open_second_context(&site.device).unwrap();
    let [sources, targets] = [(); 2].map(|()| KINDS.map(|kind| site.alloc(kind, SIZE)));
    let data = pattern(1, SIZE);
    sources.iter().for_each(|source| rig.write(source.address, &data));
    let near_an_edge = (prop::sample::select(vec![300, 64 * KIB, 2 * MIB]), 0..200usize);
    let offset = near_an_edge.prop_map(|(edge, before)| edge - before);
    let length = prop_oneof![4 => 1..400usize, 3 => 1..100 * KIB, 1 => 2 * MIB..2 * MIB + 999];
    let shapes = (offset.clone(), offset, length, any::<bool>(), any::<u8>());
    for (pair, (to, from)) in
        (0..KINDS.len()).flat_map(|to| (0..KINDS.len()).map(move |from| (to, from))).enumerate()
    {
        let (to_kind, from_kind) = (KINDS[to], KINDS[from]);
        let reachable = |kind: Kind| kind.on_host() || matches!(kind, Kind::Pool | Kind::Seamed);
        let can_be_safe =
            reachable(to_kind) && reachable(from_kind) && (to_kind.on_host() || from_kind.on_host());
        let config = Config {
            cases: 12,
            rng_seed: RngSeed::Fixed(pair as u64),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&shapes, |(to_offset, from_offset, bytes, safe, guard)| {
            let target = targets[to].address + to_offset;
            let mut expected = vec![guard; bytes + 2 * GUARD];
            rig.write(target - GUARD, &expected);
            let options = if safe && can_be_safe { CopyOptions::progress_safe() } else { CopyOptions::new() };
            let route = site.copy(target, sources[from].address + from_offset, bytes, options).unwrap();
            prop_assert_eq!(route == Route::Memcpy, to_kind.on_host() && from_kind.on_host());
            expected[GUARD..][..bytes].copy_from_slice(&data[from_offset..][..bytes]);
            prop_assert!(rig.read(target - GUARD, expected.len()) == expected);
            Ok(())
        });
        outcome.unwrap_or_else(|error| panic!("from {from_kind:?} to {to_kind:?}: {error}"));
    }
}

fn a_range_past_its_allocation_is_refused(rig: &Rig) {
    let site = Site::new(rig);
    let host = site.alloc(Kind::Host, 8 * MIB);
    for kind in KINDS.into_iter().filter(|&kind| kind != Kind::Host) {
        let bytes = if kind == Kind::Seamed { 4 * MIB } else { 4 * KIB };
        // Small allocations have their neighbours right behind them.
        let [memory, _neighbour] = [(); 2].map(|()| site.alloc(kind, bytes));
        let data = pattern(2, bytes);
        site.write(memory.address, &data, CopyOptions::new()).unwrap();
        for (offset, length) in [(0, bytes + 1), (bytes - 1, 2), (777, bytes)] {
            let inside = memory.address + offset;
            for (to, from) in [(inside, host.address), (host.address, inside)] {
                assert_fails(
                    site.copy(to, from, length, CopyOptions::new()),
                    ErrorKind::OutOfBounds,
                    "past the end",
                );
            }
        }
        assert!(rig.read(memory.address, bytes) == data, "{kind:?}");
    }
    let mut buffer = site.pool.alloc::<u32>(10).unwrap();
    assert_fails(site.copier.copy(&mut buffer, &[0u32; 11][..]), ErrorKind::OutOfBounds, "44 bytes");
    assert_fails(Source::from(&buffer).slice(8..=40), ErrorKind::OutOfBounds, "33 bytes");
    let address = buffer.address();
    drop(buffer);
    assert_fails(site.write(address, &[1], CopyOptions::new()), ErrorKind::UnknownPointer, "already freed");
}

fn every_buffer_of_a_crowded_chunk_has_its_own_bounds(rig: &Rig) {
    let site = Site::new(rig);
    let stream = site.stream();
    let mut random = fastrand::Rng::with_seed(3);
    let mut alloc = |index: usize| {
        let bytes =
            if index.is_multiple_of(10) { random.usize(100 * KIB..200 * KIB) } else { random.usize(1..3000) };
        if index.is_multiple_of(3) {
            site.pool.alloc_on::<u8>(bytes, &stream)
        } else {
            site.pool.alloc(bytes)
        }
        .unwrap()
    };
    // The second round puts other buffers where the thread remembers the first.
    for _ in 0..2 {
        for buffer in (0..40).map(&mut alloc).collect::<Vec<_>>() {
            let last = buffer.address() + buffer.bytes() - 1;
            assert_fails(site.write(last, &[1, 2], CopyOptions::new()), ErrorKind::OutOfBounds, "2 bytes");
            site.write(last, &[1], CopyOptions::new()).unwrap();
            let _ = buffer.into_raw();
        }
        // SAFETY: no `Buffer` owns these, and the copies are complete.
        site.pool.buffers().iter().for_each(|live| unsafe { site.pool.free_raw(live.address) }.unwrap());
    }
}

fn a_buffer_that_was_copied_to_is_checked_again_after_its_free(rig: &Rig) {
    // Only copies from a slice by the copy engine rely on what the thread remembers.
    let site = Site::with(rig, |_| dunnage::CopierOptions::new().write_threshold(0));
    let _current = site.device.context().enter().unwrap();
    let bound = site.pool.bind(site.stream()).unwrap();
    let write = |address, bytes| {
        // SAFETY: the copier can see the bounds of a pool's buffer.
        site.copier.copy(unsafe { dunnage::Target::raw(address, bytes) }, &vec![1u8; bytes][..])
    };
    for is_bound in [false, true] {
        let alloc = |bytes| if is_bound { bound.alloc::<u8>(bytes) } else { site.pool.alloc(bytes) }.unwrap();
        let first = alloc(1024);
        let address = first.address();
        (0..2).for_each(|_| _ = write(address, 1024).unwrap());
        assert_fails(write(address, 1025), ErrorKind::OutOfBounds, "past the end");
        drop(first);
        assert_fails(write(address, 1), ErrorKind::UnknownPointer, "already freed");
        let second = alloc(1000);
        assert_eq!(second.address(), address);
        assert_fails(write(address, 1024), ErrorKind::OutOfBounds, "past the end");
    }
}

fn an_array_that_is_partly_pinned_is_copied_between_host_ends(rig: &Rig) {
    const PINNED: usize = 64 * KIB;
    let site = Site::new(rig);
    let _current = rig.context.enter().unwrap();
    let (mut array, mut plain) = (pattern(4, MIB), vec![0u8; 4 * PINNED]);
    let skipped = array.as_ptr().align_offset(PINNED);
    let (start, other) = (array.as_mut_ptr() as usize + skipped, plain.as_mut_ptr() as usize);
    // SAFETY: the range lies in the array, and is unregistered below.
    unsafe { rig.cuda.host_register(start, PINNED) }.unwrap();
    let copy = |to, from, bytes| site.copy(to, from, bytes, CopyOptions::new());
    let (read, written) = (copy(other, start, 4 * PINNED), copy(start + 1, other, 4 * PINNED));
    let to_device = copy(site.alloc(Kind::Pool, MIB).address, start, 4 * PINNED);
    let endless = copy(start, 1 << 12, 1 << 40);
    // SAFETY: it was registered above, and the copies are complete.
    unsafe { rig.cuda.host_unregister(start) }.unwrap();
    assert_eq!((read.unwrap(), written.unwrap()), (Route::Memcpy, Route::Memcpy));
    assert!(plain == pattern(4, MIB)[skipped..][..4 * PINNED] && plain == array[skipped + 1..][..4 * PINNED]);
    assert_fails(to_device, ErrorKind::OutOfBounds, "past the end");
    assert_fails(endless, ErrorKind::OutOfBounds, "past the end");
}

fn overlaps_null_and_nothing(rig: &Rig) {
    let site = Site::new(rig);
    for kind in [Kind::Host, Kind::Pool] {
        let memory = site.alloc(kind, KIB);
        let copy = |to, from, bytes| {
            site.copy(memory.address + to, memory.address + from, bytes, CopyOptions::new())
        };
        assert_fails(copy(0, 99, 100), ErrorKind::InvalidArgument, "overlap");
        assert_fails(copy(99, 0, 100), ErrorKind::InvalidArgument, "overlap");
        assert_ne!(copy(100, 0, 100).unwrap(), Route::None);
        assert_eq!(copy(5, 5, 100).unwrap(), Route::None);
        assert_fails(copy(0, 8, usize::MAX - 4), ErrorKind::InvalidArgument, "not a range");
        assert_fails(site.copy(0, memory.address, 1, CopyOptions::new()), ErrorKind::InvalidArgument, "null");
    }
    assert_eq!(site.copy(0, 0, 0, CopyOptions::progress_safe()).unwrap(), Route::None);
    let mut empty = site.pool.alloc::<u8>(0).unwrap();
    assert_eq!(site.copier.copy(&mut empty, &[0u8; 0][..]).unwrap(), Route::None);
    let mut strange = rig.new_pool(Default::default()).alloc::<u8>(8).unwrap();
    assert_fails(
        site.copier.copy(&mut strange, &[0u8; 8][..]),
        ErrorKind::InvalidArgument,
        "another runtime",
    );
}

fn a_copy_follows_its_stream_and_no_other(rig: &Rig) {
    let site = Site::new(rig);
    let (stream, other) = (site.stream(), site.stream());
    let buffer = site.pool.alloc::<u8>(MIB).unwrap();
    let follows = |on: StreamRef<'_>, options, value, bytes| {
        rig.stall(on);
        rig.fill(on, buffer.address(), value, MIB);
        let mut read = vec![0; bytes];
        site.copier.copy_with(&mut read[..], Source::from(&buffer).slice(..bytes).unwrap(), options).unwrap();
        assert!(read == vec![value; bytes]);
    };
    (0..8).for_each(|_| rig.stall(&other));
    for (value, bytes) in [(1, 8), (3, MIB)] {
        follows(StreamRef::LEGACY, CopyOptions::new(), value, bytes);
        follows(dunnage::AsStream::as_stream(&stream), CopyOptions::after(&stream), value + 1, bytes);
    }
    assert!(site.is_busy(&other));
}

fn the_context_is_left_as_found(rig: &Rig) {
    let site = Site::new(rig);
    let cuda = &rig.cuda;
    let memory = [(); 3].map(|()| site.alloc(Kind::Seamed, MIB));
    let copier = &site.copier;
    let device = &site.device;
    std::thread::scope(|scope| {
        for (index, address) in memory.iter().map(|memory| memory.address).enumerate() {
            scope.spawn(move || {
                let _current = (index == 1).then(|| device.context().enter().unwrap());
                let own = (index == 2).then(|| cuda.context_create(0, 0).unwrap());
                let before = cuda.context_current().unwrap();
                assert_eq!(before == RawContext(0), index == 0);
                copier.open_second_context(device).unwrap();
                for options in [CopyOptions::new(), CopyOptions::progress_safe()].repeat(10) {
                    let (data, mut back) = (pattern(index as u64, MIB), vec![0u8; MIB]);
                    // SAFETY: the memory is live, and this thread's alone.
                    unsafe {
                        copier.copy_with(Target::raw(address, MIB), &data[..], options).unwrap();
                        copier.copy_with(&mut back[..], Source::raw(address, MIB), options).unwrap();
                    }
                    assert!(back == data);
                    assert_eq!(cuda.context_current().unwrap(), before);
                }
                // SAFETY: we made it.
                own.into_iter().for_each(|own| unsafe { cuda.context_destroy(own) }.unwrap());
            });
        }
    });
}

fn a_capture_survives(rig: &Rig) {
    let site = Site::new(rig);
    site.copier.open_second_context(&site.device).unwrap();
    let (captured, other) = (site.stream(), site.stream());
    let (buffer, data) = (site.pool.alloc::<u8>(MIB).unwrap(), pattern(4, MIB));
    let pinned = site.alloc(Kind::Pinned, 8);
    rig.capture(&captured, || {
        let write = |options| site.write(buffer.address(), &data, options);
        assert_fails(write(CopyOptions::after(&captured)), ErrorKind::InvalidArgument, "being captured");
        assert_fails(site.device.fence_release(&captured), ErrorKind::InvalidArgument, "being captured");
        write(CopyOptions::after(&other)).unwrap();
        let _current = site.device.context().enter().unwrap();
        for _ in 0..2 {
            let copy = |stream| site.copy(buffer.address(), pinned.address, 8, CopyOptions::after(stream));
            assert_fails(copy(&captured), ErrorKind::InvalidArgument, "being captured");
            copy(&other).unwrap();
        }
        write(CopyOptions::progress_safe()).unwrap();
        site.device.fence_release(&other).unwrap();
        site.device.fence_acquire().unwrap();
    });
}

fn scatter_and_gather_enter_at_any_offset(rig: &Rig) {
    let site = Site::new(rig);
    let parts = [(Kind::Pool, 100), (Kind::Host, 0), (Kind::Malloc, 7), (Kind::Pinned, 50)];
    let memory = parts.map(|(kind, bytes)| (site.alloc(kind, 128), bytes));
    // SAFETY: the memory is live, and no reference to it exists.
    let (mut targets, sources) = unsafe {
        (
            memory.each_ref().map(|(memory, bytes)| Target::raw(memory.address, *bytes)),
            memory.each_ref().map(|(memory, bytes)| Source::raw(memory.address, *bytes)),
        )
    };
    let mut model = vec![0u8; 157];
    site.copier.scatter(&mut targets, 0, &model[..], CopyOptions::new()).unwrap();
    for (offset, bytes) in
        [(0, 157), (1, 99), (99, 2), (100, 7), (103, 500), (157, 1), (usize::MAX, 1), (5, 0)]
    {
        let (data, mut back) = (pattern(offset as u64, bytes), vec![0; bytes]);
        let fits = bytes.min(157usize.saturating_sub(offset));
        assert_eq!(site.copier.scatter(&mut targets, offset, &data[..], CopyOptions::new()).unwrap(), fits);
        model[offset.min(157)..][..fits].copy_from_slice(&data[..fits]);
        assert_eq!(
            memory.iter().flat_map(|(memory, bytes)| rig.read(memory.address, *bytes)).collect::<Vec<_>>(),
            model
        );
        assert_eq!(site.copier.gather(&mut back[..], &sources, offset, CopyOptions::new()).unwrap(), fits);
        assert_eq!(back[..fits], data[..fits]);
    }
    // SAFETY: the copier sees that it is too long.
    targets[2] = unsafe { Target::raw(memory[2].0.address, 129) };
    assert_fails(
        site.copier.scatter(&mut targets, 0, &[9u8; 300][..], CopyOptions::new()),
        ErrorKind::OutOfBounds,
        "129",
    );
    assert_eq!(rig.read(memory[0].0.address, 100), model[..100]);
}

#[test]
fn with_one_device_the_context_is_not_asked_for_and_may_be_missing() {
    the_context_is_left_as_found(&sim("devices=1"));
    a_capture_survives(&sim("devices=1"));
}

#[test]
fn two_devices_copy_directly_or_not_at_all() {
    for peers in [true, false] {
        let rig = sim(&format!("peers={peers}"));
        let site = Site::new(&rig);
        let near = site.pool.alloc::<u8>(MIB).unwrap();
        let mut far = Pool::new(&site.runtime.device(1).unwrap()).unwrap().alloc::<u8>(MIB).unwrap();
        rig.fill(StreamRef::LEGACY, near.address(), 7, MIB);
        let copied = site.copier.copy(&mut far, &near);
        if peers {
            assert_eq!(copied.unwrap(), Route::CopyEngine);
            assert_eq!((site.sim().calls("cuMemcpyPeerAsync"), site.sim().calls("cuMemHostAlloc")), (1, 0));
            assert!(rig.read(far.address(), MIB) == vec![7; MIB]);
            let (sender, outcome) = std::sync::mpsc::channel();
            let (stream, done) = (site.stream(), move |route| sender.send(route).unwrap());
            rig.fill(&stream, near.address(), 8, MIB);
            // SAFETY: both buffers outlive the wait below, and the callback only sends.
            unsafe { site.copier.copy_async(&mut far, &near, &stream, done) };
            stream.synchronize().unwrap();
            assert_eq!(outcome.recv().unwrap().unwrap(), Route::CopyEngine);
            assert!(rig.read(far.address(), MIB) == vec![8; MIB]);
        } else {
            assert_fails(copied, ErrorKind::Unsupported, "through the host");
        }
    }
}

#[test]
fn a_smaller_successor_at_the_same_address_has_its_own_bounds() {
    let rig = sim("");
    let site = Site::new(&rig);
    let _current = site.device.context().enter().unwrap();
    let first = site.alloc(Kind::Malloc, 64 * KIB);
    let address = first.address;
    site.write(address, &[1; 64 * KIB], CopyOptions::new()).unwrap();
    drop(first);
    let second = site.alloc(Kind::Malloc, KIB);
    assert_eq!(second.address, address);
    assert_fails(
        site.write(address, &[1; 2 * KIB], CopyOptions::new()),
        ErrorKind::OutOfBounds,
        "past the end",
    );
}
