//! The host memory that a registered region costs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use dunnage::sys::cuda::{AllocationProp, Location, abi};

use crate::common::{Bound, Machine, Table, simulated};
use crate::regions::{REGION, Regions};

const COUNT: usize = 10_000;

/// The system's allocator, with a count of the bytes in use. A hit allocates nothing, so it costs them nothing.
struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's contract is the system's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's contract is the system's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// What `work` gives, and by how many bytes it grew the heap.
fn growth<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let before = HEAP.0.load(Ordering::Relaxed);
    let result = work()?;
    Ok((result, HEAP.0.load(Ordering::Relaxed) as f64 - before as f64))
}

/// What the simulator itself keeps for the driver calls behind that many chunks.
fn simulators_share() -> Result<f64> {
    let device = simulated()?.device(0)?;
    let (cuda, location) = (device.context().cuda(), Location::device(0));
    let prop = AllocationProp::new(location, abi::HANDLE_POSIX_FD, true);
    let map_one = |_| {
        let (physical, base) = (cuda.create(REGION, &prop)?, cuda.address_reserve(REGION, REGION, 0)?);
        // SAFETY: the range and the handle were just made, and they go with this simulator.
        unsafe {
            cuda.map(base, REGION, 0, physical)?;
            cuda.set_access(base, REGION, &[location])
        }
    };
    Ok(growth(|| Ok((0..COUNT).try_for_each(map_one)?))?.1)
}

/// This must run before anything else has had regions: dunnage would reuse their records, which would hide the cost.
pub fn table() -> Result<Table> {
    let runtimes = [simulated()?, simulated()?];
    let (owned, owned_bytes) = growth(|| Regions::owned(&runtimes[0], COUNT))?;
    let foreign = Regions::foreign(&runtimes[1], COUNT)?;
    let ((), foreign_bytes) = growth(|| foreign.register())?;
    let simulator = simulators_share()?;

    let title = format!("heap bytes per region with one registration, among {COUNT}");
    let mut table = Table::new(title, &Machine::of(&owned.device)?);
    for (row, bytes) in [
        ("owned, with its chunk and buffer", owned_bytes - simulator - owned.own_bytes() as f64),
        ("foreign", foreign_bytes),
    ] {
        table.row(row, vec![bytes / COUNT as f64]);
        table.compare(row, table.median(row), Bound::Under(512.0));
    }
    table.note(format!(
        "Left out: {:.0} bytes per owned region that are the simulator's.",
        simulator / COUNT as f64
    ));
    Ok(table)
}
