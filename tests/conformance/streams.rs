//! The order of work on streams, and which calls wait for it.

use std::sync::mpsc;

use dunnage::sys::AsStream;
use dunnage::sys::cuda::abi::Copy3dSide;
use dunnage::sys::cuda::{Copy3d, RawStream, abi};
use dunnage::sys::{CudaError as E, Event, Stream, StreamRef};

use crate::common::{MIB, Rig, Vmm};
use crate::facts::Facts;

fn events_order_streams(rig: &Rig) {
    let (facts, memory) = (Facts::default(), Vmm::new(&rig.context, 2 * MIB));
    let [a, b] = [(); 2].map(|()| Stream::new(&rig.context).unwrap());
    let (event, at) = (Event::new(&rig.context).unwrap(), memory.address);
    rig.write(at, &[0; 2]);
    facts.holds("a new event is finished", event.is_finished().unwrap());
    rig.stall(&a);
    rig.fill(&a, at, 1, 2);
    event.record(a.as_stream()).unwrap();
    b.as_stream().wait(&rig.context, &event).unwrap();
    rig.fill(&b, at + 1, 2, 1);
    facts.holds("an event behind a kernel is not", !event.is_finished().unwrap());
    facts.equal("before any wait", rig.read(at, 2), vec![0, 0]);
    // The wait above keeps what the event stood for then.
    event.record(Stream::new(&rig.context).unwrap().as_stream()).unwrap();
    b.synchronize().unwrap();
    facts.equal("after the second stream", rig.read(at, 2), vec![1, 2]);
}

fn the_legacy_stream_orders_blocking_streams(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let (blocking, apart) =
        (cuda.stream_create(0, 0).unwrap(), cuda.stream_create(abi::STREAM_NON_BLOCKING, 0).unwrap());
    let (legacy, event) = (RawStream::LEGACY, cuda.event_create(abi::EVENT_DISABLE_TIMING).unwrap());
    // SAFETY: the streams and the event are ours until the end.
    unsafe {
        let stall = |stream: RawStream| rig.stall(StreamRef::from_raw(stream.0 as _));
        for (name, stream, ordered) in [
            ("blocking", blocking, true),
            ("per-thread", RawStream::PER_THREAD, true),
            ("non-blocking", apart, false),
        ] {
            for (order, first, then) in [("before", stream, legacy), ("after", legacy, stream)] {
                stall(first);
                cuda.event_record(event, then).and(cuda.event_synchronize(event)).unwrap();
                facts.gives(&format!("{name} {order} legacy"), cuda.stream_query(first), Ok(ordered));
                cuda.context_synchronize().unwrap();
            }
            stall(stream);
            facts.gives(&format!("legacy is idle beside {name}"), cuda.stream_query(legacy), Ok(!ordered));
            cuda.stream_synchronize(legacy).unwrap();
            facts.gives(
                &format!("synchronising legacy waits for {name}"),
                cuda.stream_query(stream),
                Ok(ordered),
            );
            cuda.context_synchronize().unwrap();
        }
        facts.holds("null is the legacy stream", cuda.stream_id(RawStream::NULL) == cuda.stream_id(legacy));
        let own_id = || {
            let _current = rig.context.enter().unwrap();
            cuda.stream_id(RawStream::PER_THREAD).unwrap()
        };
        facts.holds(
            "each thread has its own",
            own_id() != std::thread::scope(|scope| scope.spawn(own_id).join().unwrap()),
        );
        cuda.event_destroy(event).and(cuda.stream_destroy(blocking)).and(cuda.stream_destroy(apart)).unwrap();
    }
}

fn a_destroyed_streams_work_still_runs(rig: &Rig) {
    let (facts, memory, old) =
        (Facts::default(), Vmm::new(&rig.context, 2 * MIB), Stream::new(&rig.context).unwrap());
    // SAFETY: the stream is borrowed.
    let id = |stream: &Stream| unsafe { rig.cuda.stream_id(stream.raw()) }.unwrap();
    let (handle, old_id, event) = (old.raw(), id(&old), Event::new(&rig.context).unwrap());
    rig.write(memory.address, &[0]);
    rig.stall(&old);
    rig.fill(&old, memory.address, 1, 1);
    event.record(old.as_stream()).unwrap();
    drop(old);
    let new = Stream::new(&rig.context).unwrap();
    facts.holds("the next stream gets its handle", new.raw() == handle);
    facts.holds("but not its id", id(&new) != old_id);
    facts.holds("its work is still running", !event.is_finished().unwrap());
    rig.context.synchronize().unwrap();
    facts.equal("and ends", rig.read(memory.address, 1), vec![1]);
}

fn some_calls_wait_for_other_work(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let (stream, memory) = (Stream::new(&rig.context).unwrap(), Vmm::new(&rig.context, 2 * MIB));
    let (at, mut plain) = (memory.address, vec![0u8; MIB]);
    let host = plain.as_mut_ptr() as usize;
    // SAFETY: each allocation is given back once, and memory outlives the copies.
    unsafe {
        let waits = |what: &str, busy: StreamRef<'_>, call: &dyn Fn(), expected: bool| {
            rig.stall(busy);
            call();
            facts.gives(&format!("{what} waits"), cuda.stream_query(busy.raw()), Ok(expected));
            cuda.context_synchronize().unwrap();
        };
        let (own, legacy, raw) = (stream.as_stream(), StreamRef::LEGACY, stream.raw());
        let (device, pinned, managed) =
            (cuda.alloc(MIB).unwrap(), cuda.alloc_host(MIB).unwrap(), cuda.alloc_managed(MIB).unwrap());
        let pooled = cuda.alloc_async(MIB, raw).unwrap();
        waits("cuMemcpy within the device", legacy, &|| cuda.copy(at, device, 64).unwrap(), false);
        waits("cuMemcpy from pinned memory", legacy, &|| cuda.copy(at, pinned, 64).unwrap(), true);
        waits("cuMemcpy to pageable memory", legacy, &|| cuda.copy(host, at, 64).unwrap(), true);
        waits("cuMemcpy beside a non-blocking stream", own, &|| cuda.copy(host, at, 64).unwrap(), false);
        waits(
            "cuMemcpyAsync to pinned memory",
            own,
            &|| cuda.copy_async(pinned, at, 64, raw).unwrap(),
            false,
        );
        waits(
            "cuMemcpyAsync from pageable memory",
            own,
            &|| cuda.copy_async(at, host, 64, raw).unwrap(),
            false,
        );
        waits("cuMemcpyAsync to pageable memory", own, &|| cuda.copy_async(host, at, 64, raw).unwrap(), true);
        waits(
            "cuMemcpyAsync within pinned memory",
            own,
            &|| cuda.copy_async(pinned, pinned + 64, 64, raw).unwrap(),
            true,
        );
        waits("cuMemFree", own, &|| cuda.free(device).unwrap(), true);
        waits("cuMemFree of managed memory", own, &|| cuda.free(managed).unwrap(), true);
        waits("cuMemFree of async-pool memory", own, &|| cuda.free(pooled).unwrap(), false);
        waits("cuMemFreeHost", own, &|| cuda.free_host(pinned).unwrap(), true);
        cuda.host_register(host, MIB).unwrap();
        waits("cuMemHostUnregister", own, &|| cuda.host_unregister(host).unwrap(), true);
        waits("remapping VMM memory", own, &|| memory.remap(), false);
    }
}

fn copies_are_strided_and_bounded(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let (stream, from, to) =
        (Stream::new(&rig.context).unwrap(), cuda.alloc(64).unwrap(), cuda.alloc(8).unwrap());
    rig.write(from, &(0..64).collect::<Vec<u8>>());
    let (source, target) = (Copy3dSide::new(from, 4, 4, [1, 2, 1]), Copy3dSide::new(to, 2, 2, [0; 3]));
    let copy = Copy3d { from: source, to: target, width_bytes: 2, height: 2, depth: 2 };
    // SAFETY: the allocations are ours, and the driver refuses what does not fit them.
    unsafe {
        cuda.copy_3d_async(&copy, stream.raw()).and(cuda.stream_synchronize(stream.raw())).unwrap();
        facts.equal("a box", rig.read(to, 8), vec![25, 26, 29, 30, 41, 42, 45, 46]);
        facts.code("an empty box", cuda.copy_3d_async(&Copy3d { depth: 0, ..copy }, stream.raw()), 0);
        facts.code(
            "a box wider than its rows",
            cuda.copy_3d_async(&Copy3d { width_bytes: 3, ..copy }, stream.raw()),
            E::INVALID_VALUE,
        );
        facts.code("a copy past the end", cuda.copy_async(to, from, 9, stream.raw()), E::INVALID_VALUE);
        facts.code("a fill past the end", cuda.fill_async(to, 0, 9, stream.raw()), E::INVALID_VALUE);
        facts.code("an empty copy", cuda.copy_async(to, from, 0, stream.raw()), 0);
        cuda.free(from).and(cuda.free(to)).unwrap();
    }
}

fn host_functions_run_in_order(rig: &Rig) {
    let (facts, stream, (sender, ran)) =
        (Facts::default(), Stream::new(&rig.context).unwrap(), mpsc::channel());
    rig.stall(&stream);
    for number in 0..3 {
        let sender = sender.clone();
        // SAFETY: the stream is ours.
        unsafe { rig.cuda.launch_host(stream.raw(), Box::new(move || sender.send(number).unwrap())) }
            .unwrap();
    }
    facts.equal("behind a kernel", ran.try_iter().count(), 0);
    // SAFETY: the stream is ours.
    while !unsafe { rig.cuda.stream_query(stream.raw()) }.unwrap() {}
    facts.equal("after polling", ran.try_iter().collect(), vec![0, 1, 2]);
}

crate::on_both!(
    events_order_streams,
    the_legacy_stream_orders_blocking_streams,
    a_destroyed_streams_work_still_runs,
    some_calls_wait_for_other_work,
    copies_are_strided_and_bounded,
    host_functions_run_in_order
);
