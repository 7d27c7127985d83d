//! Exports and imports between simulators and processes.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::Stdio;

use dunnage::sys::cuda::{AllocationProp, FabricHandle, Location, RawPhysical, abi};

use crate::common::{MIB, Rig, Vmm, child_role, eventually, this_test_as};
use crate::rig;

const BYTES: usize = 2 * MIB;

/// Memory that holds `[1, 2]`, and a reference to it.
fn exported(rig: &Rig) -> (Vmm, RawPhysical) {
    let prop = AllocationProp::new(Location::device(0), abi::HANDLE_POSIX_FD | abi::HANDLE_FABRIC, false);
    let memory = Vmm::with(&rig.context, BYTES, prop);
    rig.write(memory.address, &[1, 2]);
    let physical = rig.cuda.retain(memory.address).unwrap();
    (memory, physical)
}

/// Adds one to the first byte of an import, and releases it.
fn increment(rig: &Rig, physical: RawPhysical) {
    let (cuda, base) = (&*rig.cuda, rig.cuda.address_reserve(BYTES, 0, 0).unwrap());
    // SAFETY: the handle and the range are ours, and the copies have finished before they go.
    unsafe {
        cuda.map(base, BYTES, 0, physical).and(cuda.set_access(base, BYTES, &[Location::device(0)])).unwrap();
        rig.write(base, &[rig.read(base, 1)[0] + 1]);
        cuda.unmap(base, BYTES).and(cuda.release(physical)).and(cuda.address_free(base, BYTES)).unwrap();
    }
}

#[test]
fn descriptors_stay_on_a_host_and_fabric_handles_in_a_domain() {
    let (home, _) = rig("fabric");
    let (memory, physical) = exported(&home);
    // SAFETY: the handle is ours.
    let (fd, handle) =
        unsafe { (home.cuda.export_fd(physical).unwrap(), home.cuda.export_fabric(physical).unwrap()) };
    for (profile, expected) in [
        ("fabric", [true, true]),
        ("fabric,host=1", [false, true]),
        ("fabric,fabric_domain=1", [true, false]),
        ("fabric_refused", [true, false]),
    ] {
        let (away, _) = rig(profile);
        let imports = [away.cuda.import_fd(fd.as_fd()), away.cuda.import_fabric(&handle)];
        assert_eq!(
            imports.map(|import| import.map(|it| increment(&away, it)).is_ok()),
            expected,
            "{profile}"
        );
    }
    assert_eq!(home.read(memory.address, 2), [6, 2]);
    // SAFETY: the handle is ours.
    unsafe { home.cuda.release(physical) }.unwrap();
    drop((memory, fd));
    assert!(eventually(|| home.free_memory() == home.cuda.device_total_memory(0).unwrap()));
    assert!(home.cuda.import_fabric(&handle).is_err());
}

#[test]
fn memory_returns_when_its_importer_dies() {
    let (rig, sim) = rig("fabric");
    if child_role().is_some() {
        let mut handle = FabricHandle::default();
        io::stdin().read_exact(&mut handle.0).unwrap();
        let _held = rig.cuda.import_fabric(&handle).unwrap();
        increment(&rig, rig.cuda.import_fabric(&handle).unwrap());
        io::stdin().read_exact(&mut [0]).unwrap();
    }
    let (memory, physical) = exported(&rig);
    let mut child = this_test_as("importer").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    // SAFETY: the handle is ours.
    unsafe {
        child.stdin.as_ref().unwrap().write_all(&rig.cuda.export_fabric(physical).unwrap().0).unwrap();
        rig.cuda.release(physical).unwrap();
    }
    assert!(eventually(|| rig.read(memory.address, 2) == [2, 2]));
    drop(memory);
    assert_eq!((sim.usage().device_bytes, sim.usage().exports), (BYTES, 1));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(eventually(|| sim.usage().device_bytes == 0));
}
