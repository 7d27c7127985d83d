//! Resetting and destroying contexts.

use std::sync::Arc;

use dunnage::sys::{Context, Stream};
use dunnage::*;

use crate::common::*;
use crate::*;

with_hooks!(
    a_reset_takes_the_contexts_memory_and_no_dead_stream_is_touched,
    destroying_a_context_takes_only_its_memory
);

fn a_reset_takes_the_contexts_memory_and_no_dead_stream_is_touched(rig: &Rig) {
    in_child(|| {
        let (runtime, recorder, registrar) = recording(rig);
        let (device, current) = (runtime.device(0).unwrap(), rig.context.enter().unwrap());
        device.trust_hooks().unwrap();
        let pool = Pool::new(&device).unwrap();
        let legacy = Pool::with_options(&device, PoolOptions::new().backing(Backing::MemAlloc)).unwrap();
        let stream = Arc::new(Stream::new(&rig.context).unwrap());
        let bound = pool.bind(stream.clone()).unwrap();
        let (kept, doomed) = (bound.alloc::<u8>(MIB).unwrap(), legacy.alloc::<u8>(MIB).unwrap());
        drop(bound.alloc::<u8>(MIB).unwrap());
        let (vmm, plain) = (Vmm::new(&rig.context, 2 * MIB), registered(rig, &registrar, MIB));
        for address in [vmm.address, kept.address(), doomed.address()] {
            drop(registrar.acquire(address, 1).unwrap());
        }
        // SAFETY: the process is ours alone, and only dunnage is given what the reset destroys.
        unsafe {
            let pending = rig.cuda.alloc_async(MIB, stream.raw()).unwrap();
            drop(registrar.acquire(pending, 1).unwrap());
            rig.stall(&stream);
            rig.cuda.free_async(pending, stream.raw()).unwrap();
            drop(current);
            rig.cuda.primary_reset(0).unwrap();
        }
        assert_eq!(recorder.log().live.keys().collect::<Vec<_>>(), [&2, &3], "VMM memory survives");
        assert!(registrar.lookup(plain, 1).unwrap().is_none());

        let device = runtime.device(0).unwrap();
        assert_fails(bound.alloc::<u8>(1), ErrorKind::ContextLost, "make a new one");
        assert_fails(pool.alloc_on::<u8>(1, &stream), ErrorKind::ContextLost, "make a new one");
        assert_fails(pool.alloc::<u8>(1), ErrorKind::ContextLost, "make a new one");
        assert_fails(kept.free(), ErrorKind::ContextLost, "make a new one");
        drop((doomed, legacy, bound, pool));
        assert_eq!(recorder.log().live.len(), 1);

        let fresh = Pool::new(&device).unwrap();
        fresh.attach(&registrar).unwrap();
        let _work = fresh.alloc::<u8>(MIB).unwrap();
        assert_eq!(recorder.log().live.len(), 2);
        device.test_hooks().unwrap();
    });
}

fn destroying_a_context_takes_only_its_memory(rig: &Rig) {
    let ((runtime, recorder, registrar), _current) = (recording(rig), rig.context.enter().unwrap());
    let outside = registered(rig, &registrar, MIB);
    let raw = rig.cuda.context_create(0, 0).unwrap();
    registered(rig, &registrar, MIB);
    // SAFETY: the context is ours, and hooks tell dunnage of its end.
    let pool = unsafe {
        let pool = Pool::new(&runtime.device_in(raw, ()).unwrap());
        rig.cuda.context_destroy(raw).unwrap();
        pool.unwrap()
    };
    assert_eq!(recorder.log().undone, [2]);
    assert_fails(pool.alloc::<u8>(1), ErrorKind::ContextLost, "destroyed");
    free(rig, outside);
}

#[test]
fn memory_that_goes_with_the_last_hold_on_its_context_is_not_trusted() {
    let rig = hooked_sim();
    let (runtime, recorder, registrar) = recording(&rig);
    runtime.device(0).unwrap().trust_hooks().unwrap();
    let other = Context::primary(&rig.cuda, 1).unwrap();
    let address = other.enter().map(|_current| registered(&rig, &registrar, MIB)).unwrap();
    drop(other);
    assert!(registrar.lookup(address, 1).unwrap().is_none());
    assert_eq!(recorder.log().undone, [1]);
}

#[test]
fn a_chunk_that_was_leased_across_a_failed_reset_stays_until_the_lease_ends() {
    let rig = hooked_sim();
    let (runtime, recorder, registrar) = recording(&rig);
    let options = PoolOptions::new().backing(Backing::MemAlloc);
    let pool = Pool::with_options(&runtime.device(0).unwrap(), options).unwrap();
    let lease = registrar.acquire(pool.alloc::<u8>(MIB).unwrap().address(), MIB).unwrap();
    let bytes = pool.stats().reserved_bytes;
    rig.sim.as_ref().unwrap().fail("cuDevicePrimaryCtxReset", 0, CudaError::NOT_PERMITTED);
    // SAFETY: it fails before it has any effect.
    unsafe { rig.cuda.primary_reset(0) }.unwrap_err();
    assert_eq!((pool.stats().leased_bytes, pool.trim(0).unwrap()), (bytes, 0));
    drop(lease);
    assert_eq!((pool.stats().leased_bytes, pool.trim(0).unwrap()), (0, bytes));
    assert!(recorder.log().live.is_empty());
}
