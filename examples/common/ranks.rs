//! Threads as NCCL ranks, so that a multi-rank program runs without a launcher.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Result, ensure};
use dunnage::sys::NcclApi;
use dunnage::sys::nccl::{RawComm, UniqueId, version_text};
use dunnage::{Device, Nccl, NcclOptions, Runtime};

/// The first NCCL that lets two ranks share a GPU.
const SHARES_A_GPU: i32 = 23003;

/// Sets what ranks that are threads of one process need, on one GPU too. What the user has set stays.
///
/// # Safety
/// No other thread is running yet.
pub unsafe fn set_environment() {
    let settings = [
        ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
        // ZERO, which lets collectives in windows use the copy engines.
        ("NCCL_CTA_POLICY", "2"),
        // Streams that share a hardware queue can leave one rank's kernel behind the one that waits for it.
        ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ];
    for (name, value) in settings.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        // SAFETY: no other thread can be reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Fails with the reason if this machine cannot run that many ranks.
pub fn check_room(runtime: &Runtime, ranks: usize) -> Result<()> {
    let gpus = runtime.device_count()?;
    let version = runtime.nccl()?.version()?;
    // The kernels of all ranks must run at once, and a GPU holds only so many.
    ensure!(ranks <= 2 * gpus, "{ranks} ranks need {} GPUs, and there are {gpus}", ranks.div_ceil(2));
    ensure!(
        ranks <= gpus || version >= SHARES_A_GPU,
        "{ranks} ranks on {gpus} GPU(s) need NCCL {} or later, and this is {}",
        version_text(SHARES_A_GPU),
        version_text(version)
    );
    Ok(())
}

/// Runs `work` on a thread for each rank, with that rank's device current, and returns the results in order.
///
/// A rank that fails ends the process, as `MPI_Abort` would: the others would wait for it for ever.
pub fn launch<T: Send>(
    runtime: &Runtime,
    ranks: usize,
    work: impl Fn(usize, &Device) -> Result<T> + Sync,
) -> Vec<T> {
    let run = |rank: usize| {
        let device = runtime.device(rank % runtime.device_count()?)?;
        let _current = device.context().enter()?;
        work(rank, &device)
    };
    let run_or_abort = |rank| match catch_unwind(AssertUnwindSafe(|| run(rank))) {
        Ok(Ok(result)) => result,
        Ok(Err(error)) => abort(rank, &error),
        Err(_) => abort(rank, &anyhow::anyhow!("it panicked")),
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || run_or_abort(rank))).collect();
        threads.into_iter().map(|thread| thread.join().expect("panics were caught")).collect()
    })
}

/// Ends the process at once. A rank calls this before it drops anything that waits for the GPU, where another
/// rank's kernel may be waiting for it.
pub fn abort(rank: usize, error: &anyhow::Error) -> ! {
    eprintln!("error: rank {rank}: {error:#}");
    // SAFETY: `_exit` can always be called. It skips the driver's exit handlers, which also wait for the GPU.
    unsafe { libc::_exit(1) }
}

/// An NCCL communicator, and the registrar that stands for it.
pub struct Communicator {
    pub api: Arc<dyn NcclApi>,
    pub raw: RawComm,
    pub registrar: Nccl,
}

impl Communicator {
    /// Joins the communicator `id` on the current device. This is collective.
    pub fn join(runtime: &Runtime, id: UniqueId, ranks: usize, rank: usize) -> Result<Self> {
        let api = runtime.nccl()?;
        let raw = api.init_rank(ranks as i32, id, rank as i32)?;
        // SAFETY: the communicator is from this runtime's NCCL, and `destroy` closes the registrar first.
        // A program with its own NCCL and the default runtime writes `Nccl::from_raw(comm)`.
        let registrar = unsafe { Nccl::with_options(runtime, raw, NcclOptions::new()) }?;
        Ok(Self { api, raw, registrar })
    }

    /// Call this once no rank has work or registrations left on the communicator.
    pub fn destroy(self) -> Result<()> {
        self.registrar.close()?;
        // SAFETY: the communicator is ours, and nothing refers to it any more.
        Ok(unsafe { self.api.destroy(self.raw) }?)
    }
}
