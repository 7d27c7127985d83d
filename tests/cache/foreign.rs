//! Memory that someone else allocates and frees, with no hook to tell us.

use dunnage::sim::Profile;
use dunnage::sys::Stream;
use dunnage::sys::cuda::{AllocationProp, Location, abi};
use dunnage::*;

use crate::common::*;
use crate::{on_both, on_both_with_ranks};

on_both!(
    every_kind_is_classified_and_never_stale,
    a_remapped_address_is_a_miss,
    slices_share_one_registration,
    ranges_over_regions_are_refused_and_can_be_listed,
    dead_entries_stay_bounded,
    a_region_has_a_dma_buf,
);
on_both_with_ranks!(a_thousand_remaps_without_a_hook_are_all_right);

fn setup(rig: &Rig) -> (Runtime, Recorder, Registrar) {
    let runtime = rig.new_runtime();
    let (recorder, registrar) = Recorder::new(&runtime, RegistrarOptions::new());
    (runtime, recorder, registrar)
}

fn every_kind_is_classified_and_never_stale(rig: &Rig) {
    use MemoryKind::*;
    let (runtime, recorder, registrar) = setup(rig);
    let (cuda, stream) = (&rig.cuda, Stream::new(&rig.context).unwrap());
    for (kind, bytes) in
        [(Device, 4 * MIB), (Device, 300), (AsyncPool, MIB), (Managed, MIB), (PinnedHost, 5000)]
    {
        let mut handles = Vec::new();
        for _ in 0..2 {
            let current = rig.context.enter().unwrap();
            let address = match kind {
                Device => cuda.alloc(bytes),
                // SAFETY: the stream is ours.
                AsyncPool => unsafe { cuda.alloc_async(bytes, stream.raw()) },
                Managed => cuda.alloc_managed(bytes),
                _ => cuda.alloc_host(bytes),
            }
            .unwrap();
            drop(current);
            let info = runtime.classify(address + bytes - 1).unwrap();
            assert_eq!(
                (info.kind, info.range(), info.origin, info.device),
                (kind, address..address + bytes, Origin::Foreign, Some(0))
            );
            assert!(registrar.lookup(address, 1).unwrap().is_none(), "{kind} was stale");
            let lease = registrar.acquire(address + 7, 100).unwrap();
            assert_eq!((lease.base(), lease.bytes()), (address, bytes));
            assert_eq!(registrar.lookup(address, bytes).unwrap().unwrap().handle(), lease.handle());
            assert_eq!(runtime.classify(address).unwrap(), info);
            handles.push(lease.handle());
            drop(lease);
            let _current = rig.context.enter().unwrap();
            // SAFETY: the memory and the stream are ours.
            unsafe {
                match kind {
                    AsyncPool => cuda.free_async(address, stream.raw()),
                    PinnedHost => cuda.free_host(address),
                    _ => cuda.free(address),
                }
            }
            .unwrap();
        }
        stream.synchronize().unwrap();
        runtime.sweep().unwrap();
        assert_eq!(
            recorder.log().undone.iter().filter(|handle| handles.contains(handle)).count(),
            2,
            "{kind}"
        );
    }
    let host = [0u8; 64];
    assert_eq!(runtime.classify(host.as_ptr() as usize).unwrap().kind, Host);
    assert_fails(registrar.acquire(host.as_ptr() as usize, 64), ErrorKind::HostPointer, "cudaHostRegister");
    assert_fails(registrar.check_eligible(0), ErrorKind::HostPointer, "0x0");
    assert_fails(registrar.acquire(4096, 0), ErrorKind::InvalidArgument, "at least one byte");
    assert_fails(registrar.acquire(usize::MAX, 2), ErrorKind::InvalidArgument, "length");
}

fn a_remapped_address_is_a_miss(rig: &Rig) {
    let (runtime, recorder, registrar) = setup(rig);
    let memory = Vmm::new(&rig.context, 4 * MIB);
    let old = registrar.acquire(memory.address, 1).unwrap();
    memory.remap();
    assert_eq!(registrar.acquire(memory.address + MIB, 1).unwrap().handle(), 2);
    assert!(old.is_evicted() && old.handle() == 1 && recorder.log().undone.is_empty());
    drop(old);
    assert_eq!(recorder.log().undone, [1]);
    assert_eq!(runtime.invalidate(memory.address + 5, 1).unwrap(), 1);
    assert_eq!(recorder.log().undone, [1, 2]);
    assert_eq!(registrar.stats().invalidations, 2);
}

fn slices_share_one_registration(rig: &Rig) {
    let (_runtime, recorder, registrar) = setup(rig);
    let memory = Vmm::new(&rig.context, 4 * MIB);
    drop((
        registrar.acquire(memory.address + 3, 1).unwrap(),
        registrar.acquire(memory.address, memory.bytes).unwrap(),
    ));
    let leases: Vec<_> =
        (0..10_000).map(|slice| registrar.acquire(memory.address + slice * 400, 400).unwrap()).collect();
    assert!(leases.iter().all(|lease| lease.handle() == 1));
    let stats = registrar.stats();
    assert_eq!((recorder.log().made, stats.hits, stats.leased, stats.bytes), (1, 10_001, 1, 4 * MIB));
}

fn ranges_over_regions_are_refused_and_can_be_listed(rig: &Rig) {
    let (runtime, _recorder, registrar) = setup(rig);
    let (cuda, piece) = (&rig.cuda, 2 * MIB);
    let base = cuda.address_reserve(3 * piece, 0, 0).unwrap();
    for address in [base, base + piece] {
        let physical = cuda
            .create(piece, &AllocationProp::new(Location::device(0), abi::HANDLE_POSIX_FD, false))
            .unwrap();
        // SAFETY: the range and the handle are ours.
        unsafe {
            cuda.map(address, piece, 0, physical).and(cuda.release(physical)).and(cuda.set_access(
                address,
                piece,
                &[Location::device(0)],
            ))
        }
        .unwrap();
    }
    assert_fails(
        registrar.acquire(base + 1, piece),
        ErrorKind::SpansRegions,
        &format!("{:#x}", base + piece),
    );
    assert_fails(registrar.acquire(base + piece, piece + 1), ErrorKind::OutOfBounds, "past the end");
    let pieces = runtime.pieces(base + 1, piece).unwrap();
    assert_eq!(pieces, [base + 1..base + piece, base + piece..base + piece + 1]);
    assert!(
        pieces.iter().all(|piece| registrar.acquire(piece.start, piece.len()).unwrap().bytes() == 2 * MIB)
    );
    assert!(registrar.lookup(base + 1, piece).unwrap().is_none());
    // SAFETY: as above.
    unsafe { cuda.unmap(base, 2 * piece).and(cuda.address_free(base, 3 * piece)) }.unwrap();
    assert_eq!(runtime.sweep().unwrap(), 2);
}

fn dead_entries_stay_bounded(rig: &Rig) {
    let (_runtime, recorder, registrar) = setup(rig);
    // Each range stays reserved, so that no address repeats.
    let _ranges: Vec<_> = (1..60)
        .map(|size| {
            let memory = Vmm::new(&rig.context, size * 2 * MIB);
            drop(registrar.acquire(memory.address, 1).unwrap());
            // SAFETY: the mapping is ours.
            unsafe { rig.cuda.unmap(memory.address, memory.bytes) }.unwrap();
            assert!(recorder.log().live.len() <= 5);
            memory
        })
        .collect();
}

fn a_region_has_a_dma_buf(rig: &Rig) {
    let pool = rig.new_pool(PoolOptions::new());
    let [_, buffer] = [(); 2].map(|()| pool.alloc::<u8>(100).unwrap());
    let runtime = pool.device().runtime();
    match runtime.dma_buf(buffer.address()) {
        Ok(exported) => {
            assert_eq!(
                exported.base..exported.base + exported.bytes,
                runtime.classify(buffer.address()).unwrap().range()
            );
            assert!(rustix::io::fcntl_getfd(&exported.fd).unwrap().contains(rustix::io::FdFlags::CLOEXEC));
        }
        refused => {
            assert_eq!(rig.cuda.device_attribute(0, abi::ATTRIBUTE_DMA_BUF).unwrap(), 0);
            assert_fails(refused, ErrorKind::Unsupported, "open kernel modules");
        }
    }
}

fn a_thousand_remaps_without_a_hook_are_all_right(rig: &Rig) {
    let runtime = rig.new_runtime();
    let used = if rig.sim.is_some() { 128 * KIB } else { 8 * MIB };
    rig.ranks(2, |rank| {
        let nccl = rank.registrar(&runtime, NcclOptions::new());
        let memory = Vmm::new(&rank.context, 8 * MIB);
        let mut _previous = None;
        for round in 0..1000 {
            memory.remap();
            // The lease on the dead memory is still held here, and must not keep NCCL's record.
            _previous = Some(nccl.acquire(memory.address, used).unwrap());
            assert!(rank.exchange_is_right(rig, memory.address, used, round), "round {round}");
            rank.barrier();
        }
        assert_eq!((nccl.stats().registrations, nccl.stats().deregistrations), (1000, 999));
    });
}

#[test]
fn dead_pins_are_swept_before_a_pool_runs_out_of_memory() {
    let rig = Rig::sim(Profile::default().with(|profile| profile.device_bytes = 64 * MIB));
    let pool = rig.new_pool(PoolOptions::new());
    let gdrcopy = Gdrcopy::with_options(pool.device().runtime(), GdrcopyOptions::new()).unwrap();
    let foreign = Vmm::new(&rig.context, 40 * MIB);
    drop(gdrcopy.acquire(foreign.address, foreign.bytes).unwrap());
    drop(foreign);
    assert_eq!(rig.free_memory(), 24 * MIB);
    pool.alloc::<u8>(60 * MIB).unwrap();
}

#[test]
fn a_new_chunk_evicts_the_dead_region_at_its_address() {
    let rig = Rig::sim(Profile::default());
    let (runtime, recorder, registrar) = setup(&rig);
    let foreign = Vmm::new(&rig.context, 8 * MIB);
    let address = foreign.address;
    drop((registrar.acquire(address, 1).unwrap(), foreign));
    let buffer = Pool::new(&runtime.device(0).unwrap()).unwrap().alloc::<u8>(1).unwrap();
    assert_eq!((buffer.address(), recorder.log().undone.clone()), (address, vec![1]));
    assert_eq!(runtime.invalidate(address, 1).unwrap(), 0);
}
