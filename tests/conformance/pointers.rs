//! What the pointer queries say of every kind of memory.

use dunnage::sys::cuda::abi::{HANDLE_POSIX_FD, MEMORY_DEVICE, MEMORY_HOST};
use dunnage::sys::cuda::{AllocationProp, Location, RawContext, abi};
use dunnage::sys::{CudaError as E, Stream};

use crate::common::{KIB, MIB, Rig, Vmm};
use crate::facts::Facts;

#[derive(Debug, Default, PartialEq)]
struct Traits {
    memory_type: u32,
    has_context: bool,
    managed: bool,
    legacy_ipc: bool,
    handle_types: u32,
    rdma: bool,
    has_pool: bool,
}

/// Checks the first, an inner and the last byte of one allocation or mapping.
fn check(facts: &Facts, rig: &Rig, name: &str, (base, bytes): (usize, usize), expected: Traits) {
    let (cuda, first) = (&*rig.cuda, rig.cuda.pointer_attributes(base).unwrap());
    let found = Traits {
        memory_type: first.memory_type,
        has_context: first.context != RawContext(0),
        managed: first.managed,
        legacy_ipc: first.legacy_ipc,
        handle_types: first.handle_types,
        rdma: first.rdma,
        has_pool: first.mempool != 0,
    };
    let host_numa = expected.memory_type == MEMORY_HOST && !expected.has_context;
    facts.equal(name, found, expected);
    facts.equal(&format!("{name}, device"), first.device, 0);
    facts.equal(
        &format!("{name}, range"),
        (first.range_start.wrapping_sub(base), first.range_size),
        (0, bytes),
    );
    let range = |at| cuda.address_range(at);
    facts.gives(
        &format!("{name}, address range"),
        range(base),
        Ok((if host_numa { 0 } else { base }, bytes)),
    );
    let alike = |at| {
        (cuda.pointer_attributes(at), cuda.buffer_id(at), range(at))
            == (Ok(first), Ok(first.buffer_id), range(base))
    };
    facts.holds(
        &format!("{name}, alike throughout"),
        [base, base + bytes / 2, base + bytes - 1].into_iter().all(alike),
    );
}

fn every_kind_of_memory(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let rdma = cuda.device_attribute(0, abi::ATTRIBUTE_RDMA).unwrap() != 0;
    let vmm_rdma = cuda.device_attribute(0, abi::ATTRIBUTE_RDMA_WITH_VMM).unwrap() != 0;
    let device = || Traits { memory_type: MEMORY_DEVICE, ..Traits::default() };
    let host = || Traits { memory_type: MEMORY_HOST, ..Traits::default() };
    let stream = Stream::new(&rig.context).unwrap();
    let mut plain = vec![0u8; MIB];
    // SAFETY: each allocation is given back once, and no work uses it.
    unsafe {
        for bytes in [1000, 3 * MIB + 8] {
            let (at, name) = (cuda.alloc(bytes).unwrap(), format!("cuMemAlloc of {bytes}"));
            check(
                &facts,
                rig,
                &name,
                (at, bytes),
                Traits { has_context: true, legacy_ipc: true, rdma, ..device() },
            );
            facts.code(&format!("{name}, one past the end"), cuda.buffer_id(at + bytes), E::INVALID_VALUE);
            facts.code(&format!("{name}, retain"), cuda.retain(at), E::INVALID_VALUE);
            cuda.free(at).unwrap();
        }
        let at = cuda.alloc_async(1000, stream.raw()).unwrap();
        check(&facts, rig, "async pool", (at, 1000), Traits { has_pool: true, ..device() });
        facts.code("async pool, retain", cuda.retain(at), E::INVALID_VALUE);
        cuda.free_async(at, stream.raw()).and(cuda.stream_synchronize(stream.raw())).unwrap();
        let at = cuda.alloc_managed(MIB).unwrap();
        check(&facts, rig, "managed", (at, MIB), Traits { has_context: true, managed: true, ..device() });
        cuda.free(at).unwrap();
        let at = cuda.alloc_host(1000).unwrap();
        check(&facts, rig, "pinned", (at, 1000), Traits { has_context: true, ..host() });
        facts.code("pinned, retain", cuda.retain(at), E::INVALID_VALUE);
        facts.code("pinned, cuMemFree", cuda.free(at), E::INVALID_VALUE);
        cuda.free_host(at).unwrap();
        let at = (plain.as_mut_ptr() as usize).next_multiple_of(64 * KIB) + 8;
        cuda.host_register(at, 10_000).unwrap();
        check(&facts, rig, "registered", (at, 10_000), Traits { has_context: true, ..host() });
        facts.code("registering again", cuda.host_register(at + 8, 8), E::HOST_MEMORY_ALREADY_REGISTERED);
        cuda.host_unregister(at).unwrap();
        facts.code("unregistering again", cuda.host_unregister(at), E::HOST_MEMORY_NOT_REGISTERED);
    }
    let vmm = Vmm::new(&rig.context, 4 * MIB);
    check(
        &facts,
        rig,
        "VMM",
        (vmm.address, vmm.bytes),
        Traits { handle_types: HANDLE_POSIX_FD, rdma: vmm_rdma, ..device() },
    );
    let vmm = Vmm::with(&rig.context, 2 * MIB, AllocationProp::new(Location::device(0), 0, false));
    check(&facts, rig, "bare VMM", (vmm.address, vmm.bytes), device());
    let vmm =
        Vmm::with(&rig.context, 2 * MIB, AllocationProp::new(Location::host_numa(0), HANDLE_POSIX_FD, false));
    check(
        &facts,
        rig,
        "host NUMA",
        (vmm.address, vmm.bytes),
        Traits { handle_types: HANDLE_POSIX_FD, ..host() },
    );
}

fn nothing_is_known_of_other_addresses(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let (plain, reserved) = (vec![0u8; MIB], cuda.address_reserve(2 * MIB, 0, 0).unwrap());
    let freed = cuda.alloc(4 * MIB).unwrap();
    // SAFETY: nothing uses the allocation.
    unsafe { cuda.free(freed) }.unwrap();
    for (name, at) in
        [("plain", plain.as_ptr() as usize), ("null", 0), ("reserved", reserved), ("freed", freed)]
    {
        facts.code(&format!("{name}, buffer id"), cuda.buffer_id(at), E::INVALID_VALUE);
        facts.code(&format!("{name}, address range"), cuda.address_range(at), E::NOT_FOUND);
        let numbers =
            cuda.pointer_attributes(at).map(|it| (it.memory_type, it.buffer_id, it.range_size, it.device));
        let range = if at == reserved { 2 * MIB } else { 0 };
        facts.gives(&format!("{name}, type, id, range and device"), numbers, Ok((0, 0, range, -2)));
    }
    // SAFETY: the range is ours and empty.
    unsafe { cuda.address_free(reserved, 2 * MIB) }.unwrap();
}

fn host_numa_mappings_have_a_size_and_no_base(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let (prop, bytes) = (AllocationProp::new(Location::host_numa(0), 0, false), 2 * MIB);
    let (physical, base) =
        (cuda.create(bytes, &prop).unwrap(), cuda.address_reserve(2 * bytes, 0, 0).unwrap());
    let at = base + bytes;
    // SAFETY: the handle and the range are ours, and no work uses them.
    unsafe {
        cuda.map(at, bytes, 0, physical).unwrap();
        for (name, from) in [("the device", Location::device(0)), ("the CPU too", prop.location)] {
            cuda.set_access(at, bytes, &[from]).unwrap();
            facts.gives(&format!("open to {name}"), cuda.address_range(at + 8), Ok((0, bytes)));
        }
        facts.gives(
            "the range is the reservation",
            cuda.pointer_attributes(at).map(|it| (it.range_start, it.range_size)),
            Ok((base, 2 * bytes)),
        );
        facts.code("a retain", cuda.retain(at + 8).and_then(|it| cuda.release(it)), 0);
        cuda.unmap(at, bytes).and(cuda.release(physical)).and(cuda.address_free(base, 2 * bytes)).unwrap();
    }
}

fn addresses_are_reused_and_ids_are_not(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    // SAFETY: each allocation is given back once, and no work uses it.
    unsafe {
        let (a, b) = (cuda.alloc(100).unwrap(), cuda.alloc(100).unwrap());
        facts.equal("small neighbours lie apart by", b.abs_diff(a), 512);
        facts.holds("they have their own ids", cuda.buffer_id(a) != cuda.buffer_id(b));
        cuda.free(a).unwrap();
        facts.code("the id of a freed neighbour", cuda.buffer_id(a), E::INVALID_VALUE);
        facts.code("freeing twice", cuda.free(a), E::INVALID_VALUE);
        facts.code("freeing an inner address", cuda.free(b + 8), E::INVALID_VALUE);
        cuda.free(b).unwrap();
        let first = cuda.alloc(8 * MIB).unwrap();
        let id = cuda.buffer_id(first);
        cuda.free(first).unwrap();
        let second = cuda.alloc(8 * MIB).unwrap();
        facts.equal("a large allocation's misalignment", first % (2 * MIB), 0);
        facts.holds("the address comes back with a new id", second == first && cuda.buffer_id(second) != id);
        cuda.free(second).unwrap();
    }
}

fn async_pool_memory_after_its_free(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let stream = Stream::new(&rig.context).unwrap();
    // SAFETY: each allocation is given back once, in the order of its stream.
    unsafe {
        for bytes in [KIB, 64 * MIB] {
            let first = cuda.alloc_async(bytes, stream.raw()).unwrap();
            let id = cuda.buffer_id(first).unwrap();
            rig.stall(&stream);
            rig.fill(&stream, first, 1, KIB);
            cuda.free_async(first, stream.raw()).unwrap();
            facts.gives(
                "the same id after a free on a busy stream",
                cuda.buffer_id(first).map(|it| it == id),
                Err(E::INVALID_VALUE),
            );
            facts.code("its address range", cuda.address_range(first), E::NOT_FOUND);
            facts.gives("its memory type", cuda.pointer_attributes(first).map(|it| it.memory_type), Ok(0));
            let second = cuda.alloc_async(bytes, stream.raw()).unwrap();
            facts.holds("the same stream gets the address at once", second == first);
            facts.gives("with the same id", cuda.buffer_id(second).map(|it| it == id), Ok(false));
            facts.gives("all that left the stream idle", cuda.stream_query(stream.raw()), Ok(false));
            cuda.free_async(second, stream.raw()).unwrap();
            stream.synchronize().unwrap();
            facts.code("the id once the free has run", cuda.buffer_id(second), E::INVALID_VALUE);
        }
    }
}

crate::on_both!(
    every_kind_of_memory,
    host_numa_mappings_have_a_size_and_no_base,
    nothing_is_known_of_other_addresses,
    addresses_are_reused_and_ids_are_not,
    async_pool_memory_after_its_free
);
