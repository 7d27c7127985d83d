//! The process's one simulator: its settings, its start, and what becomes of it at a fork and at exit.

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use dunnage::sim::{Profile, Sim};
use dunnage::sys::{Cuda, CudaError, Platform};

use crate::export::{Code, Outcome, require, status, valid};

/// The exit code of a program that breached a rule: `EX_SOFTWARE`.
const BREACHED: i32 = 70;

pub struct Process {
    pub sim: Sim,
    cuda: Arc<dyn Cuda>,
}

static PROCESS: OnceLock<Option<Process>> = OnceLock::new();
static INITIALISED: AtomicBool = AtomicBool::new(false);
static SHUT_DOWN: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);
pub static CALLS_AFTER_FORK: AtomicU64 = AtomicU64::new(0);

/// Tells dunnage that this driver is not a GPU's.
#[unsafe(export_name = "dunnage_sim_stand_in")]
static STAND_IN: i32 = 1;

/// Arms a comma list of `FUNCTION=CODE@SKIP` and `any@SKIP`, where `@SKIP` may be left out.
fn arm(sim: &Sim, list: &str) -> Result<(), String> {
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let wrong =
            || format!("`{item}`: expected FUNCTION=CODE@SKIP, such as cuMemCreate=2@1, or any@SKIP.");
        let (fault, skip) = item.split_once('@').unwrap_or((item, "0"));
        let skip = skip.trim().parse().map_err(|_| wrong())?;
        match fault.split_once('=') {
            None if fault.trim() == "any" => sim.fail_any(skip),
            Some((call, code)) => sim.fail(call.trim(), skip, code.trim().parse().map_err(|_| wrong())?),
            None => return Err(wrong()),
        }
    }
    Ok(())
}

fn start() -> Result<Process, String> {
    let variable = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let profile = variable("DUNNAGE_SIM_PROFILE").parse::<Profile>();
    let mut profile = profile.map_err(|error| format!("DUNNAGE_SIM_PROFILE: {error}"))?;
    profile.nccl_graph_register = variable("NCCL_GRAPH_REGISTER") != "0";
    let sim = Sim::new(profile);
    arm(&sim, &variable("DUNNAGE_SIM_FAULTS")).map_err(|error| format!("DUNNAGE_SIM_FAULTS: {error}"))?;
    let cuda = sim.cuda().map_err(|error| error.to_string())?;
    // SAFETY: both handlers are plain functions of a library that is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(shut_down);
    }
    Ok(Process { sim, cuda })
}

extern "C" fn in_child() {
    FORKED.store(true, Relaxed);
}

/// Exit handlers that were registered before the simulator started run after this, and find the driver gone.
extern "C" fn shut_down() {
    SHUT_DOWN.store(true, Relaxed);
    let breaches = process().map(|process| process.sim.take_breaches()).unwrap_or_default();
    if !breaches.is_empty() {
        breaches.iter().for_each(|breach| eprintln!("dunnage simulator: breach: {breach}"));
        // SAFETY: the process is exiting, and `exit` may not be called again.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(BREACHED);
        }
    }
}

/// Starts the simulator if need be. A forked child has none, as another thread may have held its lock.
pub fn process() -> Outcome<&'static Process> {
    require(!FORKED.load(Relaxed), CudaError::NOT_INITIALIZED)?;
    let started = || start().inspect_err(|error| eprintln!("dunnage simulator: {error}")).ok();
    PROCESS.get_or_init(started).as_ref().ok_or(Code(CudaError::INVALID_VALUE))
}

/// The driver, for a call of the function `name`.
pub fn driver(name: &str) -> Outcome<&'static dyn Cuda> {
    let process =
        process().inspect_err(|_| _ = CALLS_AFTER_FORK.fetch_add(FORKED.load(Relaxed).into(), Relaxed))?;
    require(!SHUT_DOWN.load(Relaxed), CudaError::DEINITIALIZED)?;
    require(INITIALISED.load(Relaxed) || name == "cuDriverGetVersion", CudaError::NOT_INITIALIZED)?;
    Ok(&*process.cuda)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: u32) -> i32 {
    status(|| {
        valid(flags == 0)?;
        require(process()?.sim.profile().devices > 0, CudaError::NO_DEVICE)?;
        INITIALISED.store(true, Relaxed);
        driver("cuInit").map(drop)
    })
}

/// For the other stand-ins. They initialise the driver, as the real libraries do.
#[unsafe(no_mangle)]
fn dunnage_sim_lend(build: TypeId) -> Option<&'static dyn Platform> {
    let process = process().ok().filter(|_| build == TypeId::of::<Sim>())?;
    INITIALISED.store(true, Relaxed);
    Some(&process.sim)
}
