//! The rules of VMM, sharing, and when memory returns to the device.

use std::os::fd::AsFd;

use dunnage::sys::cuda::{AllocationProp, FabricHandle, Location, abi};
use dunnage::sys::{CudaError as E, Stream};

use crate::common::{GIB, MIB, Rig, Vmm, eventually};
use crate::facts::{Facts, code};

const PAGE: usize = 2 * MIB;

fn prop(handle_types: u32) -> AllocationProp {
    AllocationProp::new(Location::device(0), handle_types, false)
}

fn bad_sizes_are_refused(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    facts.code("cuMemCreate of nothing", cuda.create(0, &prop(0)), E::INVALID_VALUE);
    facts.code("cuMemCreate of half a page", cuda.create(MIB, &prop(0)), E::INVALID_VALUE);
    facts.code("cuMemCreate of 4 TiB", cuda.create(4096 * GIB, &prop(0)), E::OUT_OF_MEMORY);
    let elsewhere = AllocationProp::new(Location::device(99), 0, false);
    facts.code("cuMemCreate on device 99", cuda.create(PAGE, &elsewhere), E::INVALID_DEVICE);
    facts.code("cuMemAlloc of nothing", cuda.alloc(0), E::INVALID_VALUE);
    facts.code("cuMemAlloc of 4 TiB", cuda.alloc(4096 * GIB), E::OUT_OF_MEMORY);
    facts.code("reserving nothing", cuda.address_reserve(0, 0, 0), E::INVALID_VALUE);
    facts.code("reserving at an odd alignment", cuda.address_reserve(PAGE, 3 * PAGE, 0), E::INVALID_VALUE);
    facts.code("reserving 2^60 bytes", cuda.address_reserve(1 << 60, 0, 0), E::OUT_OF_MEMORY);
    // SAFETY: null is no allocation, and the range is ours and empty.
    unsafe {
        facts.code("freeing null", cuda.free(0), 0);
        let aligned = cuda.address_reserve(PAGE, GIB, 0).unwrap();
        facts.equal("a reservation's misalignment", aligned % GIB, 0);
        cuda.address_free(aligned, PAGE).unwrap();
    }
}

fn a_mapping_is_one_whole_handle(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let [a, b] = [(); 2].map(|()| cuda.create(2 * PAGE, &prop(0)).unwrap());
    let (base, access) = (cuda.address_reserve(6 * PAGE, 0, 0).unwrap(), [Location::device(0)]);
    let second = base + 2 * PAGE;
    // SAFETY: the handles and the range are ours, and all copies have finished before they go.
    unsafe {
        facts.code("mapping at an offset", cuda.map(base, PAGE, PAGE, a), E::NOT_SUPPORTED);
        facts.code("mapping part of a handle", cuda.map(base, PAGE, 0, a), E::NOT_SUPPORTED);
        cuda.map(base, 2 * PAGE, 0, a).and(cuda.map(second, 2 * PAGE, 0, b)).unwrap();
        facts.code("mapping over a mapping", cuda.map(base, 2 * PAGE, 0, b), E::INVALID_VALUE);
        facts.code("the id before access is set", cuda.buffer_id(base), 0);
        let id = cuda.buffer_id(base);
        facts.code("setting access over both", cuda.set_access(base, 4 * PAGE, &access), 0);
        facts.holds("that keeps the id", cuda.buffer_id(base) == id);
        facts.holds("each mapping has its own id", cuda.buffer_id(second) != id);
        facts.holds(
            "the address range is one mapping",
            cuda.address_range(second + 8) == Ok((second, 2 * PAGE)),
        );
        let attributes = cuda.pointer_attributes(second).unwrap();
        facts.equal(
            "the range is the reservation",
            (attributes.range_start - base, attributes.range_size),
            (0, 6 * PAGE),
        );
        let retained = cuda.retain(second + 8).unwrap();
        facts.holds("a retain gives the same handle", retained == b);
        cuda.release(retained).unwrap();
        facts.code("exporting without the handle type", cuda.export_fd(a), E::INVALID_VALUE);
        rig.write(second - 2, &[1, 2, 3, 4]);
        facts.equal("a copy over the seam", rig.read(second - 2, 4), vec![1, 2, 3, 4]);
        facts.code("cuMemFree", cuda.free(base), E::INVALID_VALUE);
        facts.code("unmapping part of a mapping", cuda.unmap(base, PAGE), E::INVALID_VALUE);
        facts.code("unmapping both at once", cuda.unmap(base, 4 * PAGE), 0);
        facts.code("the id afterwards", cuda.buffer_id(base), E::INVALID_VALUE);
        cuda.map(base, 2 * PAGE, 0, a).and(cuda.set_access(base, 2 * PAGE, &access)).unwrap();
        facts.holds("the same handle at the same address has a new id", cuda.buffer_id(base) != id);
        facts.equal("and its old contents", rig.read(second - 2, 2), vec![1, 2]);

        cuda.unmap(base, 2 * PAGE).and(cuda.release(a)).and(cuda.release(b)).unwrap();
        cuda.address_free(base, 6 * PAGE).unwrap();
    }
}

fn unmapping_skips_holes(rig: &Rig) {
    let (facts, cuda, bytes) = (Facts::default(), &*rig.cuda, 2 * PAGE);
    let (physical, base) = (cuda.create(PAGE, &prop(0)).unwrap(), cuda.address_reserve(bytes, 0, 0).unwrap());
    // SAFETY: the handle and the range are ours, and no work uses them.
    unsafe {
        facts.code("nothing mapped", cuda.unmap(base, PAGE), 0);
        cuda.map(base, PAGE, 0, physical).and(cuda.release(physical)).unwrap();
        facts.code("a mapping and a hole", cuda.unmap(base, bytes), 0);
        facts.code("the mapping's id afterwards", cuda.buffer_id(base), E::INVALID_VALUE);
        cuda.address_free(base, bytes).unwrap();
    }
}

fn fabric_works_or_is_refused(rig: &Rig) {
    let (facts, cuda) = (Facts::default(), &*rig.cuda);
    let [alone, with_fd] = [0, abi::HANDLE_POSIX_FD].map(|fd| {
        // SAFETY: the handle is ours.
        code(cuda.create(PAGE, &prop(abi::HANDLE_FABRIC | fd)).and_then(|it| unsafe { cuda.release(it) }))
    });
    facts.equal("asking for fd too changes nothing", with_fd, alone);
    facts.holds("the code is known", [0, E::NOT_PERMITTED, E::NOT_SUPPORTED].contains(&alone));
    facts.holds("a blank handle is refused", cuda.import_fabric(&FabricHandle::default()).is_err());
}

fn memory_returns_with_its_last_holder(rig: &Rig) {
    let (facts, cuda, bytes) = (Facts::default(), &*rig.cuda, 64 * MIB);
    let before = rig.free_memory();
    let taken = || (before.saturating_sub(rig.free_memory()) + bytes / 2) / bytes;
    let vmm = Vmm::new(&rig.context, bytes);
    rig.write(vmm.address + bytes - 4, &[5; 4]);
    facts.equal("held by a mapping", taken(), 1);
    let (physical, base) = (cuda.retain(vmm.address).unwrap(), cuda.address_reserve(bytes, 0, 0).unwrap());
    drop(vmm);
    facts.equal("held by a retained handle", taken(), 1);
    // SAFETY: the handles and the range are ours, and all copies have finished before they go.
    unsafe {
        let fd = cuda.export_fd(physical).unwrap();
        cuda.release(physical).unwrap();
        facts.equal("held by a descriptor", taken(), 1);
        let imported = cuda.import_fd(fd.as_fd()).unwrap();
        drop(fd);
        facts.equal("held by an import", taken(), 1);
        facts.equal("an import's properties", cuda.properties(imported), Ok(prop(0)));
        facts.code("exporting an import", cuda.export_fd(imported), E::INVALID_VALUE);
        facts.code(
            "mapping more than was exported",
            cuda.map(base, 2 * bytes, 0, imported),
            E::NOT_SUPPORTED,
        );
        cuda.map(base, bytes, 0, imported).and(cuda.set_access(base, bytes, &[Location::device(0)])).unwrap();
        cuda.release(imported).unwrap();
        facts.gives(
            "its handle types, RDMA and device",
            cuda.pointer_attributes(base).map(|it| (it.handle_types, it.rdma, it.device)),
            Ok((0, false, 0)),
        );
        facts.equal("its contents", rig.read(base + bytes - 4, 4), vec![5; 4]);
        cuda.unmap(base, bytes).and(cuda.address_free(base, bytes)).unwrap();
    }
    facts.holds("back in the end", eventually(|| taken() == 0));
    let other = std::fs::File::open("/dev/null").unwrap();
    facts.code("importing another file", cuda.import_fd(other.as_fd()), E::UNKNOWN);
}

fn dma_buf_takes_whole_pages(rig: &Rig) {
    let (facts, cuda, _current) = (Facts::default(), &*rig.cuda, rig.context.enter().unwrap());
    let vmm = Vmm::new(&rig.context, PAGE);
    let supported = cuda.device_attribute(0, abi::ATTRIBUTE_DMA_BUF).unwrap() != 0;
    facts.equal("a whole mapping", cuda.dma_buf(vmm.address, PAGE).is_ok(), supported);
    facts.holds("an odd range is refused", cuda.dma_buf(vmm.address + 8, 100).is_err());
    let small = cuda.alloc(1000).unwrap();
    facts.equal(
        "the GPU page of a small allocation",
        cuda.dma_buf(small & !0xffff, 64 << 10).is_ok(),
        supported,
    );
    // SAFETY: the allocation is ours, and no work uses it.
    unsafe { cuda.free(small) }.unwrap();
}

fn host_numa_memory_is_open_to_the_cpu(rig: &Rig) {
    let vmm = Vmm::with(&rig.context, PAGE, AllocationProp::new(Location::host_numa(0), 0, false));
    let (stream, cpu) = (Stream::new(&rig.context).unwrap(), vmm.address as *mut [u8; 4]);
    // SAFETY: the memory is mapped for the CPU, and no work is using it.
    unsafe { cpu.write_volatile([1; 4]) };
    rig.fill(&stream, vmm.address + 2, 2, 2);
    stream.synchronize().unwrap();
    // SAFETY: as above.
    assert_eq!(unsafe { cpu.read_volatile() }, [1, 1, 2, 2]);
}

crate::on_both!(
    bad_sizes_are_refused,
    a_mapping_is_one_whole_handle,
    unmapping_skips_holes,
    fabric_works_or_is_refused,
    memory_returns_with_its_last_holder,
    dma_buf_takes_whole_pages,
    host_numa_memory_is_open_to_the_cpu
);
