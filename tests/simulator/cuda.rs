//! Profiles, faults, laziness, breaches and leaks.

use std::sync::mpsc;

use dunnage::sim::{Addresses, Fabric, Profile, Sim, Usage};
use dunnage::sys::cuda::{AllocationProp, Location, abi};
use dunnage::sys::{AsStream, CudaError as E, Event, Platform, Stream};
use dunnage::{Backing, Pool, PoolOptions};

use crate::common::{GIB, MIB, Vmm, in_child};
use crate::{expect_breach, rig};

#[test]
fn a_profile_is_parsed() {
    let expected = Profile::default().with(|it| {
        (it.devices, it.device_bytes, it.fabric, it.vmm) = (4, 2 * GIB, Fabric::Working, false);
        (it.nccl, it.addresses) = (Some(22703), Addresses::Falling);
        it.gdrcopy.as_mut().unwrap().bar1_bytes = 256 * MIB;
    });
    let text = "devices=4, device_bytes=2GiB,fabric,no-vmm,NCCL=2.27.3,addresses=falling,small_bar1";
    assert_eq!(text.parse::<Profile>().unwrap(), expected);
    assert_eq!("".parse::<Profile>().unwrap(), Profile::default());
    for bad in
        ["fabrik", "devices=-1", "bar1=1x", "device_bytes=99999999999t", "nccl=2.x", "colour=red", "vmm="]
    {
        assert!(bad.parse::<Profile>().unwrap_err().to_string().contains(bad));
    }
}

#[test]
fn a_profile_takes_things_away() {
    let create = |profile, types| {
        let prop = AllocationProp::new(Location::device(0), types, false);
        rig(profile).0.cuda.create(2 * MIB, &prop).unwrap_err().code
    };
    assert_eq!(create("", abi::HANDLE_FABRIC), E::NOT_PERMITTED);
    assert_eq!(create("no_fabric", abi::HANDLE_FABRIC), E::NOT_SUPPORTED);
    assert_eq!(create("no_vmm", 0), E::NOT_SUPPORTED);
    assert_eq!(create("device_bytes=1M", 0), E::OUT_OF_MEMORY);
    let (_rig, sim) = rig("no_nccl,no_gdrcopy");
    assert!(sim.nccl(true).is_err() && sim.gdrcopy().is_err());
}

#[test]
fn addresses_rise_or_fall_and_come_back() {
    for (profile, rising) in [("addresses=rising", true), ("addresses=falling", false)] {
        let (rig, _) = rig(profile);
        let [first, second, third] = [(); 3].map(|()| Vmm::new(&rig.context, 2 * MIB));
        assert_eq!([first.address < second.address, second.address < third.address], [rising; 2]);
        let last = third.address;
        drop((first, third));
        assert_eq!(Vmm::new(&rig.context, 2 * MIB).address, last);
    }
}

#[test]
fn a_named_fault_fires_once_and_has_no_effect() {
    let (rig, sim) = rig("");
    let _current = rig.context.enter().unwrap();
    sim.fail("cuMemAlloc", 1, 1234);
    sim.fail("cuMemFree", 0, E::UNKNOWN);
    let results = [(); 3].map(|()| rig.cuda.alloc(8));
    assert_eq!(results[1], Err(E::new("cuMemAlloc", 1234)));
    assert_eq!((sim.calls("cuMemAlloc"), sim.usage().allocations), (3, 2));
    // SAFETY: nothing uses the memory.
    let freed = [0, 0, 2].map(|index| unsafe { rig.cuda.free(results[index].unwrap()) }.is_ok());
    assert_eq!(freed, [false, true, true]);
    assert!(!sim.clear_faults());
    sim.fail("cuMemCreate", 0, 1);
    assert!(sim.clear_faults());
}

#[test]
fn a_fault_in_any_call_spares_those_that_undo() {
    let (rig, sim) = rig("");
    let before = sim.total_calls();
    sim.fail_any(1);
    let base = rig.cuda.address_reserve(2 * MIB, 0, 0).unwrap();
    // SAFETY: the range is ours and empty.
    unsafe { rig.cuda.address_free(base, 2 * MIB) }.and(rig.cuda.context_current()).unwrap();
    assert_eq!(rig.cuda.address_reserve(2 * MIB, 0, 0).unwrap_err().code, E::OUT_OF_MEMORY);
    assert_eq!((sim.total_calls() - before, sim.clear_faults()), (4, false));
}

#[test]
fn a_wait_runs_only_what_it_depends_on() {
    let (rig, sim) = rig("polls=5");
    let (memory, event) = (Vmm::new(&rig.context, 2 * MIB), Event::new(&rig.context).unwrap());
    let [a, b] = [(); 2].map(|()| Stream::new(&rig.context).unwrap());
    rig.fill(&b, memory.address, 1, 1);
    rig.fill(&a, memory.address + 1, 1, 1);
    event.record(a.as_stream()).unwrap();
    rig.fill(&a, memory.address + 2, 1, 1);
    assert_eq!(sim.host_waits(), 0);
    event.synchronize().unwrap();
    assert_eq!((sim.host_waits(), rig.read(memory.address, 3)), (1, vec![0, 1, 0]));
    event.record(a.as_stream()).unwrap();
    assert_eq!((0..10).position(|_| event.is_finished().unwrap()), Some(5));
    assert_eq!(rig.read(memory.address, 3), [0, 1, 1]);
    sim.run_all();
    assert_eq!(rig.read(memory.address, 3), [1, 1, 1]);
}

#[test]
fn a_blocked_host_function_stops_no_other_stream() {
    let (rig, _) = rig("");
    let ((entered, inside), (release, gate)) = (mpsc::channel(), mpsc::channel());
    let [blocked, other] = [(); 2].map(|()| Stream::new(&rig.context).unwrap());
    let function = move || entered.send(()).map(|()| gate.recv().unwrap()).unwrap();
    // SAFETY: the stream is ours.
    unsafe { rig.cuda.launch_host(blocked.raw(), Box::new(function)) }.unwrap();
    std::thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| blocked.synchronize().unwrap()));
        inside.recv().unwrap();
        rig.stall(&other);
        other.synchronize().unwrap();
        assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
        release.send(()).unwrap();
    });
}

#[test]
fn misuse_is_a_breach() {
    let (rig, sim) = rig("");
    let (memory, stream) = (Vmm::new(&rig.context, 2 * MIB), Stream::new(&rig.context).unwrap());
    rig.fill(&stream, memory.address, 1, 1);
    memory.remap();
    expect_breach(&sim, "queued work still uses");
    stream.synchronize().unwrap();
    assert_eq!(rig.read(memory.address, 1), [1], "the old work lands in the new memory");

    let (address, raw, cuda) = (memory.address, stream.raw(), rig.cuda.clone());
    drop(memory);
    // SAFETY: the simulator checks every handle and device address.
    unsafe {
        rig.cuda.fill_async(address, 0, 1, raw).unwrap_err();
        expect_breach(&sim, "not allocated");
        rig.cuda.launch_host(raw, Box::new(move || _ = cuda.device_count())).unwrap();
        stream.synchronize().unwrap();
        expect_breach(&sim, "no CUDA call");
        let (_current, event) = (rig.context.enter().unwrap(), Event::new(&rig.context).unwrap());
        rig.cuda.primary_reset(0).unwrap();
        assert_eq!(rig.cuda.stream_query(raw).unwrap_err().code, E::INVALID_HANDLE);
        expect_breach(&sim, "is dead");
        assert!(event.is_finished().unwrap());
    }
}

#[test]
fn whatever_lives_is_a_leak() {
    let sim = Sim::new(Profile::default());
    let cuda = sim.cuda().unwrap();
    assert_eq!((sim.usage(), sim.leaks().len()), (Usage::default(), 0));
    // SAFETY: the context is retained.
    unsafe { cuda.context_set_current(cuda.primary_retain(1).unwrap()) }.unwrap();
    cuda.alloc(1).and(cuda.event_create(0)).and(cuda.stream_create(0, 0)).unwrap();
    let expected =
        ["2097152 bytes of device memory", "1 allocations", "1 streams", "1 events", "1 created contexts"];
    assert_eq!(sim.leaks().len(), expected.len());
    assert!(
        sim.leaks().iter().zip(expected).all(|(line, start)| line.starts_with(start)),
        "{:?}",
        sim.leaks()
    );
}

/// This process's descriptors, threads and mapped bytes in GiB.
fn process_usage() -> [usize; 3] {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
    [entries("/proc/self/fd"), entries("/proc/self/task"), pages / (GIB / 4096)]
}

#[test]
fn a_dropped_simulator_leaves_nothing_in_the_process() {
    in_child(|| {
        let before = process_usage();
        for _ in 0..20 {
            let sim = Sim::new(Profile::default());
            let (cuda, nccl) = (sim.cuda().unwrap(), sim.nccl(true).unwrap());
            // SAFETY: the simulator checks every handle.
            unsafe {
                cuda.context_set_current(cuda.primary_retain(0).unwrap()).unwrap();
                cuda.export_fd(cuda.retain(nccl.mem_alloc(GIB).unwrap()).unwrap()).unwrap();
                let id = nccl.unique_id().unwrap();
                nccl.group_start().unwrap();
                nccl.init_rank(2, id, 0).and(nccl.init_rank(2, id, 1)).and(nccl.group_end()).unwrap();
            }
            assert_eq!(sim.usage().communicators, 2);
        }
        assert!(
            crate::common::eventually(|| process_usage() == before),
            "{:?}, not {before:?}",
            process_usage()
        );
    });
}

#[test]
fn many_mappings_take_no_descriptors() {
    in_child(|| {
        let (rig, sim) = rig("device_bytes=256G");
        let (stream, before) = (Stream::new(&rig.context).unwrap(), process_usage()[0]);
        let all: Vec<_> = (0..100_000).map(|_| Vmm::new(&rig.context, 2 * MIB)).collect();
        all.iter().step_by(50).for_each(|memory| rig.fill(&stream, memory.address, 1, 1));
        stream.synchronize().unwrap();
        assert_eq!((sim.usage().mappings, process_usage()[0]), (100_000, before));
    });
}

#[test]
fn an_old_driver_lacks_what_came_later() {
    for (version, host_numa, fabric) in [(12000, false, false), (12020, true, false), (12030, true, true)] {
        let (rig, _) = rig(&format!("fabric,driver_version={version}"));
        let pool = rig.new_pool(PoolOptions::new());
        assert_eq!((pool.alloc::<u8>(1).is_ok(), pool.info().handles.fabric), (true, fabric));
        let on_host = PoolOptions::new().backing(Backing::HostNuma(None));
        match Pool::with_options(pool.device(), on_host) {
            Ok(_) => assert!(host_numa),
            Err(error) => assert!(!host_numa && error.to_string().contains("CUDA 12.2"), "{error}"),
        }
        let made =
            rig.cuda.create(2 * MIB, &AllocationProp::new(Location::device(0), abi::HANDLE_FABRIC, false));
        // SAFETY: the handle is ours.
        assert_eq!(made.and_then(|handle| unsafe { rig.cuda.release(handle) }).is_ok(), fabric);
    }
}
