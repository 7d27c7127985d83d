//! A program that uses pools and registrars in ways decoded from bytes, and knows what it was promised.
//!
//! It sees the library only through its public API, and takes the truth from the simulator. To add an operation,
//! write a `fn(&mut World, &mut Input) -> Step` that makes its library call through [`World::call`], or `World::call_on` if
//! it is given a stream, and list it at the end of [`OPERATIONS`]. What must hold after every step goes in [`World::check`].
//!
//! An input is a single-threaded program: 16 bytes choose the machine, and each further 16 bytes are one step. The
//! `cache` and `pool` targets draw on the same operations with different weights.
//!
//! | area | what the program does |
//! |---|---|
//! | Pools | Makes and drops up to four on one device, with limits, small devices and the VMM and `cuMemAlloc` backings; reserves; trims. |
//! | Buffers | Allocates and frees plainly and on bare, bound, legacy and per-thread streams; frees on other streams, or as finished; marks; frees wrongly. |
//! | Streams | Destroys them while busy; binds and unbinds; captures, launches and destroys graphs, some with NCCL operations; uses a second device. |
//! | The device | Resets it under live pools, buffers and leases, also after a kernel fault. |
//! | Foreign memory | Allocates VMM, `cuMemAlloc`, async-pool, managed and pinned memory; frees and replaces it, with and without notice. |
//! | Registrars | Makes, attaches, detaches, closes, drops and abandons custom, NCCL and GDRCopy ones, with budgets. |
//! | Leases | Acquires, looks up, holds, releases, and passes tokens. |
//! | Disturbances | During any call, driver calls may fail, and callbacks may fail, panic or call back into dunnage. |
//!
//! It checks that:
//!
//! - A lease is of the memory that is at its address now, and stays registered while it is held.
//! - Each registration is undone once, and before its chunk is unmapped. Live memory keeps its NCCL record.
//! - A chunk stays mapped under a record that a graph left in NCCL, and new memory is not registered under one.
//! - Budgets hold, eviction goes oldest first, and a budget refuses only when there is no room.
//! - An allocation is refused only if no free block fits, and releasing the idle chunks of every pool would not make
//!   room. In stream order, a chunk with memory that no event covers yet does not count. In a capture, a refusal is
//!   checked only when all queued work has finished.
//! - A call queues work only on a stream that it was given, or that a mark on that buffer named.
//! - Buffers are aligned, do not overlap, lie in one region, and are registered with all that is attached.
//! - Memory is neither reused nor released before the work and graphs that use it have ended.
//! - Stream-ordered calls do not block where they promise not to, and captures stay valid.
//! - The caller's context and capture mode are as they were, the library's own invariants hold, and the simulator has
//!   seen no breach. At the end nothing has leaked.
//!
//! The simulator runs work only when something waits for it. Each use of a buffer queues a host function that sets a
//! flag, and the next owner of that memory queues one that looks at the flag, so a missing wait shows.
//!
//!
//! Not modelled: forks, host NUMA pools, sharing, groups, transfers, and more than one NCCL rank.

/// Prints a line of the trace, if one was asked for.
macro_rules! note {
    ($world:expr, $($text:tt)*) => {
        if $world.trace {
            eprintln!("    {}", format_args!($($text)*));
        }
    };
}

mod buffers;
mod disturb;
mod foreign;
mod hooks;
mod input;
mod leases;
mod ledger;
mod lingering;
mod pools;
mod refusals;
mod registrars;
mod reset;
mod streams;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use disturb::Disturbance;
use dunnage::sim::{Addresses, Profile, Sim};
use dunnage::sys::cuda::abi;
use dunnage::sys::{AsStream, Cuda, Stream};
use dunnage::{Device, Runtime};
use input::Input;
use ledger::Ledger;

/// The machine and each step take this many bytes, so that changing one step leaves the others as they were.
pub const STEP_BYTES: usize = 16;
const MIB: usize = 1 << 20;

/// Which operations are frequent.
#[derive(Debug, Clone, Copy)]
#[allow(dead_code, reason = "each fuzz target has one")]
pub enum Focus {
    Cache,
    Pool,
}

/// `None` if there was nothing to do it to.
type Step = Option<()>;
type Operation = fn(&mut World, &mut Input) -> Step;

/// Each operation, with its weight for each [`Focus`]. The stored inputs rely on new ones being added at the end.
const OPERATIONS: &[(&str, [usize; 2], Operation)] = &[
    ("new pool", [2, 2], World::new_pool),
    ("drop pool", [1, 1], World::drop_pool),
    ("reserve", [1, 1], World::reserve),
    ("trim", [3, 2], World::trim),
    ("allocate", [8, 30], World::allocate),
    ("free", [6, 24], World::free),
    ("free wrongly", [0, 1], World::free_wrongly),
    ("use", [1, 16], World::use_buffer),
    ("query", [1, 1], World::query),
    ("new stream", [1, 3], World::new_stream),
    ("destroy stream", [0, 2], World::destroy_stream),
    ("many streams", [0, 1], World::many_streams),
    ("bind or unbind", [1, 5], World::toggle_binding),
    ("synchronize", [1, 3], World::synchronize),
    ("begin or end a capture", [1, 4], World::toggle_capture),
    ("launch graph", [0, 1], World::launch_graph),
    ("destroy graph", [1, 2], World::destroy_graph),
    ("allocate foreign", [12, 1], World::allocate_foreign),
    ("free or replace foreign", [12, 1], World::free_foreign),
    ("invalidate", [2, 0], World::invalidate),
    ("sweep", [2, 1], World::sweep),
    ("new registrar", [6, 1], World::new_registrar),
    ("end registrar", [3, 1], World::end_registrar),
    ("attach", [4, 2], World::attach),
    ("detach", [2, 0], World::detach),
    ("evict", [2, 0], World::evict),
    ("lock or unlock", [1, 0], World::toggle_lock),
    ("acquire", [36, 2], World::acquire),
    ("look up", [5, 0], World::look_up),
    ("acquire wrongly", [2, 0], World::acquire_wrongly),
    ("release", [12, 2], World::release),
    ("pass a token", [2, 0], World::pass_token),
    ("fail to free foreign", [2, 0], World::fail_to_free),
    ("announce a free", [2, 0], World::announce_free),
    ("trust or distrust hooks", [3, 0], World::toggle_trust),
    ("forget a registrar", [1, 0], World::forget_registrar),
    ("free many times", [0, 4], World::free_many_times),
    ("run or capture a collective", [8, 4], World::run_collective),
    ("reset the device", [1, 1], World::reset_device),
    ("free as finished", [1, 6], World::free_finished),
];

struct World {
    trace: bool,
    sim: Sim,
    cuda: Arc<dyn Cuda>,
    runtime: Runtime,
    device: Device,
    /// For the driver's async pool and the model's own copies. Nothing on it waits for other streams.
    copies: Stream,
    /// What callbacks allocate on.
    errands: Arc<Stream>,
    ledger: Ledger,
    disturbance: Disturbance,
    /// How many regions the program itself freed under a registration.
    freed_while_registered: u64,
    streams: streams::Streams,
    pools: Vec<pools::Pool>,
    foreign: Vec<foreign::Foreign>,
    registrars: Vec<registrars::Registrar>,
    leases: Vec<leases::Lease>,
    spent_tokens: Vec<[u64; 2]>,
    operands: Vec<lingering::Operand>,
}

/// Runs the program that `data` stands for, and panics if a promise is broken.
pub fn run(focus: Focus, data: &[u8], trace: bool) {
    let mut steps = data.chunks(STEP_BYTES).map(Input::new);
    let Some(mut machine) = steps.next() else { return };
    // Tidying up after a failure could hang, or hide it behind a second panic.
    let mut world = ManuallyDrop::new(World::new(&mut machine, trace));
    world.new_pool(&mut machine);
    world.new_stream(&mut machine);
    let sim = world.sim.clone();
    let weight = |index: usize| OPERATIONS[index].1[focus as usize];
    let choices: Vec<_> = (0..OPERATIONS.len()).flat_map(|index| vec![index; weight(index)]).collect();
    for mut input in steps {
        let (name, _, operation) = OPERATIONS[input.choose(&choices)];
        if trace {
            eprintln!("{name}");
        }
        // Whatever queues work, the library or the program, has to name its streams.
        sim.confine(&[], || {
            world.plan_disturbance(&mut input);
            operation(&mut world, &mut input);
            world.disturbance = Disturbance::default();
            world.check();
        });
    }
    sim.confine(&[], || world.wind_down());
    drop(ManuallyDrop::into_inner(world));
    assert_eq!(sim.breaches(), [""; 0], "the simulator saw breaches");
    assert_eq!(sim.leaks(), [""; 0], "the simulator saw leaks");
}

impl World {
    fn new(input: &mut Input, trace: bool) -> Self {
        let mut profile = Profile::default();
        profile.device_bytes = input.choose(&[16 << 30, 16 << 30, 48 * MIB, 20 * MIB]);
        profile.addresses = input.choose(&[Addresses::Rising, Addresses::Falling]);
        profile.polls = input.choose(&[u32::MAX, u32::MAX, 60, 2]);
        if let Some(gdrcopy) = &mut profile.gdrcopy {
            (gdrcopy.persistent, gdrcopy.bar1_bytes) =
                input.choose(&[(true, 64 << 30), (false, 64 << 30), (true, 9 * MIB)]);
        }
        profile.hooks = input.one_in(2);
        if trace {
            eprintln!("{profile:?}");
        }
        let sim = Sim::new(profile);
        let runtime = Runtime::new(sim.clone()).unwrap();
        let device = runtime.device(0).unwrap();
        Self {
            trace,
            cuda: runtime.cuda().clone(),
            copies: Stream::new(device.context()).unwrap(),
            errands: Arc::new(Stream::new(device.context()).unwrap()),
            ledger: Ledger::new(sim.clone(), runtime.cuda().clone()),
            disturbance: Disturbance::default(),
            freed_while_registered: 0,
            streams: streams::Streams::new(&device),
            pools: Vec::new(),
            foreign: Vec::new(),
            registrars: Vec::new(),
            leases: Vec::new(),
            spent_tokens: Vec::new(),
            operands: Vec::new(),
            sim,
            runtime,
            device,
        }
    }

    /// Makes the program's own driver calls: in the context of device 0, and without disturbing a capture.
    fn driver<T>(&self, calls: impl FnOnce(&dyn Cuda) -> T) -> T {
        let _current = self.device.context().enter().unwrap();
        let mode = self.cuda.exchange_capture_mode(abi::MODE_RELAXED).unwrap();
        let result = calls(&*self.cuda);
        self.cuda.exchange_capture_mode(mode).unwrap();
        result
    }

    /// As `driver`, for calls that queue work on `stream`.
    fn driver_on<T>(&self, stream: impl AsStream, calls: impl FnOnce(&dyn Cuda) -> T) -> T {
        self.sim.confine(&[stream.as_stream().raw()], || self.driver(calls))
    }

    fn check(&mut self) {
        assert_eq!(self.sim.breaches(), [""; 0], "the simulator saw breaches");
        assert_eq!(self.ledger.lock().broken, [""; 0], "a promise was broken");
        self.check_lingering();
        assert_eq!(
            self.sim.unmapped_while_registered(),
            self.freed_while_registered,
            "a chunk was unmapped before it was deregistered"
        );
        assert_eq!(self.cuda.context_current().unwrap().0, 0, "a context was left current");
        let mode = self.cuda.exchange_capture_mode(abi::MODE_GLOBAL).unwrap();
        assert_eq!(mode, abi::MODE_GLOBAL, "the capture mode was left changed");
        self.runtime.check_invariants();
        self.check_streams();
        self.check_registrars();
        self.check_leases();
    }

    /// Ends everything as a tidy program would, after which nothing may be left.
    fn wind_down(&mut self) {
        note!(self, "winding down");
        self.end_capture();
        while !self.pools.is_empty() {
            self.remove_pool(0);
            self.check();
        }
        self.registrars.clear();
        self.check();
        self.leases.clear();
        self.destroy_graphs();
        self.sim.run_all();
        while let Some(foreign) = self.foreign.pop() {
            self.give_back(&foreign);
        }
        self.runtime.sweep().unwrap();
        self.check();
        assert_eq!(self.ledger.lock().handles.len(), 0, "a registration was never undone");
        assert_eq!(self.runtime.snapshot().unwrap().regions, [], "a region is still tracked");
    }
}
