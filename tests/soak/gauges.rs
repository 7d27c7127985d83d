//! GPU memory, host memory and descriptors, and how far each may be from where it began.
//!
//! | figure | on the simulator | on a GPU |
//! |---|---|---|
//! | GPU memory | 0 | 8 MiB |
//! | Rust's heap, which has all of dunnage's | 192 KiB and 96 blocks | the same |
//! | Rust's heap between the first round and the last, while the pool lives | 1 MiB | the same |
//! | `malloc`'s heap | 1 MiB | 16 MiB |
//! | Resident memory | 64 MiB | the same |
//! | Descriptors | 0 | 0 |
//!
//! On a GPU the soak then makes four communicators without dunnage. What NCCL and the driver keep of each is printed,
//! and is allowed for each communicator of the soak, though not in Rust's heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::Site;
use crate::common::{KIB, MIB};
use crate::watchdog::task;

/// How many communicators are made without dunnage, to see what NCCL and the driver keep of each by themselves.
pub const CONTROLS: i64 = 4;

/// Counts Rust's heap, which has all of dunnage's and none of CUDA's or NCCL's.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static BYTES: AtomicI64 = AtomicI64::new(0);
static BLOCKS: AtomicI64 = AtomicI64::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size() as i64, Relaxed);
        BLOCKS.fetch_add(1, Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size() as i64, Relaxed);
        BLOCKS.fetch_sub(1, Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

struct Gauge {
    name: &'static str,
    /// How much it may rise on the simulator and on a GPU, as tables keep the size of their busiest moment.
    slack: [usize; 2],
    /// Whether NCCL and the driver have a part in it.
    shared: bool,
}

const GAUGES: [Gauge; 6] = [
    Gauge { name: "GPU bytes", slack: [0, 8 * MIB], shared: true },
    Gauge { name: "Rust heap bytes", slack: [192 * KIB; 2], shared: false },
    Gauge { name: "Rust heap blocks", slack: [96; 2], shared: false },
    Gauge { name: "malloc bytes", slack: [MIB, 16 * MIB], shared: true },
    Gauge { name: "resident bytes", slack: [64 * MIB; 2], shared: true },
    Gauge { name: "descriptors", slack: [0; 2], shared: true },
];

pub struct Gauges {
    values: [i64; GAUGES.len()],
    /// What each descriptor is, a line each.
    descriptors: String,
}

impl Gauges {
    /// Both ranks stand still for this, as they can share the GPU.
    pub fn read(site: &Site) -> Self {
        task("measuring");
        site.rig.context.synchronize().unwrap();
        site.peer.meet("the start of a measurement");
        let (bytes, blocks) = (BYTES.load(Relaxed), BLOCKS.load(Relaxed));
        // SAFETY: neither call has a precondition.
        let malloc = unsafe { (libc::malloc_trim(0), libc::mallinfo2()).1 };
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = statm.split(' ').nth(1).unwrap().parse().unwrap();
        let entries = std::fs::read_dir("/proc/self/fd").unwrap();
        let targets = entries.filter_map(|entry| entry.ok()?.path().read_link().ok());
        let descriptors: String = targets.map(|target| format!("{}\n", target.display())).collect();
        let (free, total) = site.rig.context.memory_info().unwrap();
        site.peer.meet("the end of a measurement");
        let values = [
            (total - free) as i64,
            bytes,
            blocks,
            (malloc.uordblks + malloc.hblkhd) as i64,
            (pages * rustix::param::page_size()) as i64,
            descriptors.lines().count() as i64,
        ];
        Self { values, descriptors }
    }

    pub fn rust_heap(&self) -> i64 {
        self.values[1]
    }

    pub fn line(&self) -> String {
        let parts = GAUGES.iter().zip(self.values).map(|(gauge, value)| format!("{value} {}", gauge.name));
        parts.collect::<Vec<_>>().join(", ")
    }
}

/// Prints all figures, and gives the faults.
pub fn report([begin, end, control]: [&Gauges; 3], communicators: u64, simulated: bool) -> Vec<String> {
    let mut faults = Vec::new();
    println!(
        "{:18}{:>13}{:>13}{:>13}{:>13}{:>20}",
        "", "begin", "end", "rise", "allowed", "NCCL alone, each"
    );
    for (index, Gauge { name, slack, shared }) in GAUGES.iter().enumerate() {
        let [begin, end, control] = [begin, end, control].map(|gauges| gauges.values[index]);
        let each = if *shared && !simulated { (control - end).max(0) / CONTROLS } else { 0 };
        let (rise, allowed) =
            (end - begin, slack[usize::from(!simulated)] as i64 + each * communicators as i64);
        println!("{name:18}{begin:13}{end:13}{rise:13}{allowed:13}{each:20}");
        if rise > allowed {
            faults.push(format!("{name} rose by {rise}, and {allowed} are allowed"));
        }
    }
    if end.descriptors.lines().count() != begin.descriptors.lines().count() {
        for (when, gauges) in [("begin", begin), ("end", end)] {
            println!("descriptors at the {when}: {}", gauges.descriptors.replace('\n', " "));
        }
    }
    faults
}
