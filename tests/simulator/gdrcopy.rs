//! Pins, CPU mappings and their misuse.

use std::sync::Arc;

use dunnage::sim::Sim;
use dunnage::sys::cuda::{AllocationProp, Location};
use dunnage::sys::gdrcopy::{ATTRIBUTE_DMA_BUF, ATTRIBUTE_PERSISTENT, PAGE, RawGdr};
use dunnage::sys::{GdrApi, Platform};

use crate::common::{MIB, Vmm, eventually};
use crate::{expect_breach, rig};

struct Opened(Arc<dyn GdrApi>, RawGdr);

impl Opened {
    fn new(sim: &Sim) -> Self {
        let api = sim.gdrcopy().unwrap();
        // SAFETY: the simulator reports concurrent calls rather than suffer from them.
        let gdr = unsafe { api.open() }.unwrap();
        Self(api, gdr)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { self.0.close(self.1) }.unwrap();
    }
}

#[test]
fn a_pin_keeps_or_loses_freed_memory() {
    for persistent in [true, false] {
        let (rig, sim) = rig(&format!("gdrcopy_persistent={persistent}"));
        let (memory, Opened(api, gdr)) = (Vmm::new(&rig.context, 2 * MIB), &Opened::new(&sim));
        let (at, mut seen) = (memory.address + PAGE, [0; 2]);
        // SAFETY: the host ends are local arrays, and the simulator checks the rest.
        unsafe {
            assert_eq!(api.attribute(*gdr, ATTRIBUTE_PERSISTENT), Ok(persistent.into()));
            let pin = api.pin(*gdr, at, 100).unwrap();
            let (cpu, info) = (api.map(*gdr, pin, 100).unwrap(), api.info(*gdr, pin).unwrap());
            assert_eq!((info.va, info.mapped_size, info.flags & 1), (at as u64, PAGE as u64, 1));
            rig.write(at, &[1]);
            api.copy_to(pin, cpu + 1, [2].as_ptr(), 1)
                .and(api.copy_from(pin, seen.as_mut_ptr(), cpu, 2))
                .unwrap();
            assert_eq!((seen, rig.read(at, 2)), ([1, 2], vec![1, 2]));

            memory.remap();
            assert_eq!(sim.unmapped_while_registered(), 1);
            assert_eq!(sim.usage().device_bytes, if persistent { 4 * MIB } else { 2 * MIB });
            assert_eq!(api.copy_to(pin, cpu, [3].as_ptr(), 1).is_ok(), persistent);
            assert_eq!(rig.read(at, 1), [0]);
            if !persistent {
                expect_breach(&sim, "SIGBUS");
            }
            api.unmap(*gdr, pin, cpu, 100).and(api.unpin(*gdr, pin)).unwrap();
        }
    }
}

#[test]
fn what_can_be_pinned_is_limited() {
    let (rig, sim) = rig("bar1=2M");
    let (_current, Opened(api, gdr)) = (rig.context.enter().unwrap(), &Opened::new(&sim));
    let bare = Vmm::with(&rig.context, 2 * MIB, AllocationProp::new(Location::device(0), 0, false));
    let (memory, managed) = (Vmm::new(&rig.context, 4 * MIB), rig.cuda.alloc_managed(2 * MIB).unwrap());
    // SAFETY: the simulator checks every handle and device address.
    unsafe {
        let refusal = |address| api.pin(*gdr, address, PAGE).unwrap_err().code;
        assert_eq!([bare.address, managed].map(refusal), [libc::EINVAL; 2]);
        let all = api.pin(*gdr, memory.address, 2 * MIB).unwrap();
        assert_eq!(refusal(memory.address + 2 * MIB), libc::ENOMEM);
        api.unpin(*gdr, all).unwrap();

        let (first, second) = (rig.cuda.alloc(8).unwrap(), rig.cuda.alloc(8).unwrap());
        rig.cuda.free(first).unwrap();
        api.unpin(*gdr, api.pin(*gdr, second / PAGE * PAGE, PAGE).expect("neighbours share a page")).unwrap();
        rig.cuda.free(second).and(rig.cuda.free(managed)).unwrap();
    }
}

#[test]
fn versions_and_paths_differ() {
    for (profile, dma_buf, maps) in [
        ("gdrcopy=2.4", Err(libc::ENOSYS), true),
        ("gdrcopy=2.5", Err(libc::EINVAL), true),
        ("gdrcopy=2.6", Ok(0), true),
        ("gdrcopy_dma_buf", Ok(1), true),
        ("gdrcopy_dma_buf,driver_version=13000", Ok(1), false),
    ] {
        let (rig, sim) = rig(profile);
        let (memory, Opened(api, gdr)) = (Vmm::new(&rig.context, 2 * MIB), &Opened::new(&sim));
        // SAFETY: the simulator checks every handle and device address.
        unsafe {
            assert_eq!(
                api.attribute(*gdr, ATTRIBUTE_DMA_BUF).map_err(|error| error.code),
                dma_buf,
                "{profile}"
            );
            let pin = api.pin(*gdr, memory.address, PAGE).unwrap();
            assert_eq!(
                api.map(*gdr, pin, PAGE).and_then(|cpu| api.unmap(*gdr, pin, cpu, PAGE)).is_ok(),
                maps
            );
            api.unpin(*gdr, pin).unwrap();
        }
    }
    for profile in ["gdrcopy_dma_buf,gdrcopy=2.5", "gdrcopy_dma_buf,dma_buf=off"] {
        // SAFETY: no other thread uses this simulator.
        assert_eq!(unsafe { rig(profile).1.gdrcopy().unwrap().open() }, None, "{profile}");
    }
}

#[test]
fn misuse_is_a_breach() {
    let (rig, sim) = rig("");
    let (memory, opened) = (Vmm::new(&rig.context, 2 * MIB), Opened::new(&sim));
    let (api, gdr) = (&opened.0, opened.1);
    // SAFETY: the simulator checks every handle, device address and mapping.
    unsafe {
        let odd = api.pin(gdr, memory.address + 8, 8).unwrap();
        api.map(gdr, odd, 8).unwrap_err();
        expect_breach(&sim, "not aligned");
        api.pin(gdr, memory.address, 4 * MIB).unwrap_err();
        expect_breach(&sim, "past its physical handle");
        let pin = api.pin(gdr, memory.address, PAGE).unwrap();
        let cpu = api.map(gdr, pin, PAGE).unwrap();
        api.map(gdr, pin, PAGE).unwrap_err();
        expect_breach(&sim, "already mapped");
        api.copy_to(pin, cpu + PAGE - 1, [0; 2].as_ptr(), 2).unwrap_err();
        expect_breach(&sim, "bounds");
        api.unpin(gdr, pin).unwrap();
        expect_breach(&sim, "still mapped");
        api.unmap(gdr, pin, cpu, PAGE).unwrap_err();
        expect_breach(&sim, "is dead");
    }
    drop(opened);
    expect_breach(&sim, "still has pins");

    let race = || {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..200).for_each(|_| drop(Opened::new(&sim))));
            }
        })
    };
    assert!(eventually(|| {
        race();
        !sim.breaches().is_empty()
    }));
    expect_breach(&sim, "two threads");
}
