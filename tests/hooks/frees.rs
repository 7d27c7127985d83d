//! Which registrations a free takes with it, and when.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use dunnage::sys::cuda::{AllocationProp, Location};
use dunnage::sys::{Cuda, CudaError, Event, Stream};
use dunnage::*;

use crate::common::*;
use crate::*;

with_hooks!(
    each_kind_of_free_has_evicted_when_it_returns,
    gpu_work_then_the_registration_then_the_memory,
    one_unmap_takes_exactly_its_mappings,
    a_free_that_cannot_work_takes_nothing,
    an_asynchronous_free_does_not_wait_and_is_undone_after_its_event,
    a_lease_outlives_the_free,
    a_deregistration_may_wait_for_a_thread_that_frees,
    a_free_inside_a_deregistration_is_never_a_stale_hit,
);

fn each_kind_of_free_has_evicted_when_it_returns(rig: &Rig) {
    let (_, recorder, registrar) = recording(rig);
    let (cuda, _current) = (&rig.cuda, rig.context.enter().unwrap());
    let bystander = registered(rig, &registrar, 512);
    let evicts = |address: usize, free: &dyn Fn(usize)| {
        drop(registrar.acquire(address + 8, 8).unwrap());
        assert_eq!(recorder.log().live.len(), 2);
        free(address);
        assert_eq!(recorder.log().live.values().collect::<Vec<_>>(), [&(bystander, 512)]);
    };
    let host = vec![0u8; 3 * 65536];
    let page = (host.as_ptr() as usize).next_multiple_of(65536);
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    // SAFETY: all this memory is ours and unused.
    unsafe {
        evicts(cuda.alloc(512).unwrap(), &|address| cuda.free(address).unwrap());
        evicts(cuda.alloc_managed(MIB).unwrap(), &|address| cuda.free(address).unwrap());
        evicts(cuda.alloc_host(MIB).unwrap(), &|address| cuda.free_host(address).unwrap());
        cuda.host_register(page, 65536).unwrap();
        evicts(page, &|address| cuda.host_unregister(address).unwrap());
    }
    evicts(vmm.address, &|_| vmm.remap());
    free(rig, bystander);
    assert_eq!(registrar.stats().invalidations, 6);
}

/// A registrar that runs a function as it deregisters.
struct OnDeregister<F>(F);

impl<F: Fn(usize) + Send + Sync + 'static> Register for OnDeregister<F> {
    fn register(&self, _: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        Ok(1)
    }

    fn deregister(&self, base: usize, _: usize, _: usize) {
        self.0(base);
    }
}

fn on_deregister(runtime: &Runtime, function: impl Fn(usize) + Send + Sync + 'static) -> Registrar {
    Registrar::custom(runtime, "test", OnDeregister(function), RegistrarOptions::new()).unwrap()
}

fn gpu_work_then_the_registration_then_the_memory(rig: &Rig) {
    let (stream, work) = (Stream::new(&rig.context).unwrap(), Arc::new(Event::new(&rig.context).unwrap()));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let registrar = on_deregister(&rig.new_runtime(), {
        let (seen, work, cuda) = (seen.clone(), work.clone(), rig.cuda.clone());
        move |base| seen.lock().unwrap().push((work.is_finished().unwrap(), cuda.buffer_id(base).is_ok()))
    });
    // cuMemUnmap itself waits for nothing, and needs no current context.
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    drop(registrar.acquire(vmm.address, 1).unwrap());
    rig.stall(&stream);
    work.record(stream.as_stream()).unwrap();
    drop(vmm);
    assert_eq!(*seen.lock().unwrap(), [(true, true)]);
}

fn one_unmap_takes_exactly_its_mappings(rig: &Rig) {
    let ((_, recorder, registrar), cuda) = (recording(rig), &rig.cuda);
    let (size, location) = (2 * MIB, Location::device(0));
    let base = cuda.address_reserve(5 * size, 0, 0).unwrap();
    let live = || recorder.log().live.values().map(|(start, _)| (start - base) / size).collect::<Vec<_>>();
    // SAFETY: the range is ours, and nothing uses it.
    unsafe {
        for index in 0..5 {
            let physical = cuda.create(size, &AllocationProp::new(location, 0, false)).unwrap();
            cuda.map(base + index * size, size, 0, physical).and(cuda.release(physical)).unwrap();
            cuda.set_access(base + index * size, size, &[location]).unwrap();
            // The first of the three is not tracked, so a look at the start of the range is not enough.
            if index != 1 {
                drop(registrar.acquire(base + index * size, 1).unwrap());
            }
        }
        assert_eq!(cuda.unmap(base, size / 2).unwrap_err().code, CudaError::INVALID_VALUE);
        assert_eq!(live(), [0, 2, 3, 4]);
        cuda.unmap(base + size, 3 * size).unwrap();
        assert_eq!(live(), [0, 4]);
        cuda.unmap(base, size).and(cuda.unmap(base + 4 * size, size)).unwrap();
        cuda.address_free(base, 5 * size).unwrap();
    }
    assert_eq!(live(), [0; 0]);
}

fn a_free_that_cannot_work_takes_nothing(rig: &Rig) {
    let (runtime, recorder, registrar) = recording(rig);
    let (cuda, _current) = (&rig.cuda, rig.context.enter().unwrap());
    let (device, vmm) = (registered(rig, &registrar, MIB), Vmm::new(&rig.context, 2 * MIB));
    let owned = Pool::new(&runtime.device(0).unwrap()).unwrap().alloc::<u8>(1).unwrap();
    drop((registrar.acquire(vmm.address, 1).unwrap(), registrar.acquire(owned.address(), 1).unwrap()));
    // SAFETY: the driver refuses each of these, but for the null pointer.
    unsafe {
        cuda.free(0).unwrap();
        for result in [cuda.free(device + 512), cuda.free(vmm.address), cuda.free(owned.address())] {
            assert_eq!(result.unwrap_err().code, CudaError::INVALID_VALUE);
        }
        assert_eq!(cuda.free_host(device).unwrap_err().code, CudaError::INVALID_VALUE);
    }
    assert_eq!(recorder.log().undone, [0; 0]);
    free(rig, device);
}

fn an_asynchronous_free_does_not_wait_and_is_undone_after_its_event(rig: &Rig) {
    let (runtime, recorder, registrar) = recording(rig);
    let (stream, _current) = (Stream::new(&rig.context).unwrap(), rig.context.enter().unwrap());
    let free_behind_work = || {
        // SAFETY: the stream and the memory are ours.
        unsafe {
            let address = rig.cuda.alloc_async(MIB, stream.raw()).unwrap();
            drop(registrar.acquire(address, MIB).unwrap());
            rig.stall(&stream);
            rig.cuda.free_async(address, stream.raw()).unwrap();
            assert!(registrar.lookup(address, MIB).unwrap().is_none());
            runtime.sweep().unwrap();
            assert!(!rig.cuda.stream_query(stream.raw()).unwrap(), "something waited");
        }
        assert_eq!(recorder.log().live.len(), 1);
    };
    free_behind_work();
    stream.synchronize().unwrap();
    runtime.sweep().unwrap();
    assert_eq!(recorder.log().undone, [1]);

    free_behind_work();
    stream.synchronize().unwrap();
    free(rig, registered(rig, &registrar, MIB));
    assert_eq!(recorder.log().undone, [1, 2, 3], "a miss undoes it first");

    free_behind_work();
    registrar.close().unwrap();
    assert_eq!(recorder.log().undone, [1, 2, 3, 4], "closing waits for it");
    stream.synchronize().unwrap();
}

fn a_lease_outlives_the_free(rig: &Rig) {
    let ((_, recorder, registrar), _current) = (recording(rig), rig.context.enter().unwrap());
    let address = registered(rig, &registrar, MIB);
    let lease = registrar.acquire(address, 1).unwrap();
    free(rig, address);
    assert!(lease.is_evicted() && recorder.log().undone.is_empty());
    drop(lease);
    assert_eq!(recorder.log().undone, [1]);
}

fn a_deregistration_may_wait_for_a_thread_that_frees(rig: &Rig) {
    let ((runtime, recorder, inner), _current) = (recording(rig), rig.context.enter().unwrap());
    let theirs = [registered(rig, &inner, MIB), rig.cuda.alloc(MIB).unwrap()];
    let context = rig.context.clone();
    let outer = on_deregister(&runtime, move |_| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let _current = context.enter().unwrap();
                // SAFETY: the memory is ours and unused.
                theirs.iter().for_each(|&address| unsafe { context.cuda().free(address) }.unwrap());
            });
        });
    });
    free(rig, registered(rig, &outer, MIB));
    assert_eq!(recorder.log().undone, [1]);
}

fn a_free_inside_a_deregistration_is_never_a_stale_hit(rig: &Rig) {
    let ((runtime, recorder, inner), _current) = (recording(rig), rig.context.enter().unwrap());
    runtime.device(0).unwrap().trust_hooks().unwrap();
    let (theirs, cuda) = (registered(rig, &inner, MIB), rig.cuda.clone());
    // SAFETY: the memory is ours and unused.
    let outer = on_deregister(&runtime, move |_| unsafe { cuda.free(theirs) }.unwrap());
    free(rig, registered(rig, &outer, MIB));
    assert_eq!(recorder.log().undone, [1]);
    assert!(inner.lookup(theirs, 1).unwrap().is_none());
}

#[test]
fn a_free_that_fails_leaves_its_memory_registered() {
    let rig = hooked_sim();
    let ((runtime, recorder, registrar), sim) = (recording(&rig), rig.sim.as_ref().unwrap());
    let (stream, _current) = (Stream::new(&rig.context).unwrap(), rig.context.enter().unwrap());
    let address = registered(&rig, &registrar, MIB);
    type Call<'a> = &'a dyn Fn(&dyn Cuda) -> Result<(), CudaError>;
    let calls: [(&str, Call<'_>); 3] = [
        // SAFETY: the call is made to fail.
        ("cuMemFree", &|cuda| unsafe { cuda.free(address) }),
        // SAFETY: as above.
        ("cuMemFreeAsync", &|cuda| unsafe { cuda.free_async(address, stream.raw()) }),
        // SAFETY: as above.
        ("cuDevicePrimaryCtxReset", &|cuda| unsafe { cuda.primary_reset(0) }),
    ];
    for (name, call) in calls {
        sim.fail(name, 0, CudaError::NOT_PERMITTED);
        assert_eq!(call(&*rig.cuda).unwrap_err().code, CudaError::NOT_PERMITTED);
        runtime.sweep().unwrap();
        assert!(registrar.lookup(address, MIB).unwrap().is_some(), "{name}");
        assert_eq!(recorder.log().live.len(), 1, "{name}");
    }
    free(&rig, address);
}

#[test]
fn a_free_evicts_whichever_of_the_hooks_own_calls_fails() {
    for (asynchronous, skip) in
        [false, true].into_iter().flat_map(|mode| (0..24).map(move |skip| (mode, skip)))
    {
        let rig = hooked_sim();
        let ((runtime, recorder, registrar), sim) = (recording(&rig), rig.sim.as_ref().unwrap());
        runtime.device(0).unwrap().trust_hooks().unwrap();
        let (stream, _current) = (Stream::new(&rig.context).unwrap(), rig.context.enter().unwrap());
        let address = registered(&rig, &registrar, MIB);
        rig.stall(&stream);
        sim.fail_any(skip);
        // SAFETY: the stream and the memory are ours.
        unsafe {
            if asynchronous { rig.cuda.free_async(address, stream.raw()) } else { rig.cuda.free(address) }
        }
        .unwrap();
        sim.clear_faults();
        assert!(registrar.lookup(address, 1).unwrap().is_none());
        stream.synchronize().unwrap();
        runtime.sweep().unwrap();
        assert_eq!(recorder.log().undone, [1]);
    }
}

#[test]
fn a_budget_that_asynchronous_frees_fill_waits_for_them() {
    let rig = hooked_sim();
    let (recorder, registrar) = Recorder::new(&rig.new_runtime(), RegistrarOptions::new().max_entries(1));
    let (stream, _current) = (Stream::new(&rig.context).unwrap(), rig.context.enter().unwrap());
    let first = registered(&rig, &registrar, MIB);
    rig.stall(&stream);
    // SAFETY: the stream and the memory are ours.
    unsafe { rig.cuda.free_async(first, stream.raw()) }.unwrap();
    free(&rig, registered(&rig, &registrar, MIB));
    assert_eq!(recorder.log().undone, [1, 2]);
}

#[test]
fn a_free_of_untracked_memory_makes_no_call_and_waits_for_no_lock() {
    let rig = hooked_sim();
    let (runtime, sim) = (rig.new_runtime(), rig.sim.as_ref().unwrap());
    rig.ranks(1, |rank| {
        let (pool, nccl) = rank.attached_pool(&runtime);
        let (_work, _locked) = (pool.alloc::<u8>(1).unwrap(), nccl.lock().unwrap());
        let elsewhere = || {
            let _current = rig.context.enter().unwrap();
            let address = rig.cuda.alloc(MIB).unwrap();
            let calls = sim.total_calls();
            free(&rig, address);
            sim.total_calls() - calls
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap()), 1);
    });
}

#[test]
fn no_free_is_missed_while_other_threads_change_the_index() {
    let rig = hooked_sim();
    let (runtime, done) = (rig.new_runtime(), AtomicBool::new(false));
    let churn = |rounds: &dyn Fn(usize) -> bool| {
        let (recorder, registrar) = Recorder::new(&runtime, RegistrarOptions::new());
        let _current = rig.context.enter().unwrap();
        (0..).take_while(|&round| rounds(round)).all(|round| {
            free(&rig, registered(&rig, &registrar, 512 << (round % 4)));
            recorder.log().live.is_empty()
        })
    };
    let results = std::thread::scope(|scope| {
        let others = [(); 2].map(|()| scope.spawn(|| churn(&|_| !done.load(Ordering::Relaxed))));
        let ours = churn(&|round| round < 2000);
        done.store(true, Ordering::Relaxed);
        (ours, others.map(|other| other.join().unwrap()))
    });
    assert_eq!(results, (true, [true; 2]));
}
