//! The "about to free" calls, which need no hook.

use dunnage::sys::Stream;
use dunnage::*;

use crate::common::*;
use crate::*;

on_both!(
    it_waits_for_the_gpu_and_evicts,
    on_a_stream_it_waits_for_nothing,
    misses_elsewhere_deregister_after_the_stream,
    pool_memory_and_captures_are_refused
);

fn is_idle(rig: &Rig, stream: &Stream) -> bool {
    // SAFETY: the stream is borrowed.
    unsafe { rig.cuda.stream_query(stream.raw()) }.unwrap()
}

fn it_waits_for_the_gpu_and_evicts(rig: &Rig) {
    let ((runtime, recorder, registrar), stream) = (recording(rig), Stream::new(&rig.context).unwrap());
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    rig.stall(&stream);
    assert_eq!(runtime.about_to_free(vmm.address, vmm.bytes).unwrap(), 0);
    assert!(!is_idle(rig, &stream), "it waited for memory that is not registered");
    drop(registrar.acquire(vmm.address, 1).unwrap());
    assert_eq!(runtime.about_to_free(vmm.address, 1000).unwrap(), 1);
    assert!(is_idle(rig, &stream));
    assert_eq!(recorder.log().undone, [1]);
}

fn on_a_stream_it_waits_for_nothing(rig: &Rig) {
    let ((runtime, recorder, registrar), stream) = (recording(rig), Stream::new(&rig.context).unwrap());
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    let lease = registrar.acquire(vmm.address, 1).unwrap();
    rig.stall(&stream);
    assert_eq!(runtime.about_to_free_on(vmm.address, vmm.bytes, &stream).unwrap(), 1);
    assert!(lease.is_evicted());
    drop(lease);
    assert!(!is_idle(rig, &stream) && recorder.log().undone.is_empty());
    drop(registrar);
    assert_eq!(recorder.log().undone, [1]);
    assert!(eventually(|| is_idle(rig, &stream)));
}

fn misses_elsewhere_deregister_after_the_stream(rig: &Rig) {
    let ((runtime, recorder, registrar), stream) = (recording(rig), Stream::new(&rig.context).unwrap());
    let memory = [(); 43].map(|()| Vmm::new(&rig.context, 2 * MIB));
    let (freed, others) = memory.split_at(40);
    let register = |vmm: &Vmm| drop(registrar.acquire(vmm.address, 1).unwrap());
    freed.iter().for_each(register);
    let busy = Stream::new(&rig.context).unwrap();
    rig.stall_for(&busy, std::time::Duration::from_millis(300));
    // A miss looks at only a few, so those that are still busy must not keep it from the rest.
    for (index, vmm) in freed.iter().enumerate() {
        runtime.about_to_free_on(vmm.address, 1, if index % 2 == 0 { &busy } else { &stream }).unwrap();
    }
    stream.synchronize().unwrap();
    others.iter().for_each(register);
    assert!(recorder.log().undone.len() >= 20);
    busy.synchronize().unwrap();
}

fn pool_memory_and_captures_are_refused(rig: &Rig) {
    let ((runtime, recorder, registrar), stream) = (recording(rig), Stream::new(&rig.context).unwrap());
    let owned = Pool::new(&runtime.device(0).unwrap()).unwrap().alloc::<u8>(1).unwrap();
    assert_fails(runtime.about_to_free(owned.address(), 1), ErrorKind::InvalidArgument, "through its pool");
    assert_fails(runtime.about_to_free(8, 0), ErrorKind::InvalidArgument, "at least one byte");
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    drop(registrar.acquire(vmm.address, 1).unwrap());
    rig.capture(&stream, || {
        assert_fails(runtime.about_to_free_on(vmm.address, 1, &stream), ErrorKind::Busy, "capturing");
    });
    assert_eq!(recorder.log().undone, [0; 0]);
}
