//! What a machine gives, each thing found by trying it.

mod mpi;

use std::fmt;
use std::os::fd::AsFd;

use serde::Serialize;

use crate::group::ruled_out;
use crate::registrar::check_nccl_version;
use crate::sys::Platform;
use crate::sys::nccl::version_text;
use crate::sys::vmm::Physical;
use crate::{
    Backing, Buffer, Device, Error, Gdrcopy, GdrcopyOptions, HandlePolicy, HookSource, Pool, PoolOptions,
    Result, Runtime, Settings,
};

/// NCCL maps registered buffers into the other ranks of a node since 2.23.
const ZERO_COPY_IN_A_NODE: i32 = 22300;

type Trial = fn(&Device) -> Result<String>;

/// One thing that works, or does not.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `driver`, `nccl`, `window`, `copy_engine`, `put`, `settings`, `mpi`, `device`, `vmm`, `fd`, `fabric`, `rdma`,
    /// `dma_buf`, `host_numa`, `gdrcopy` or `hooks`.
    pub name: &'static str,
    /// The device that it was tried on, if it is about one.
    pub device: Option<usize>,
    /// Whether it works.
    pub ok: bool,
    /// What was found, or the cause and the remedy.
    pub detail: String,
}

/// The findings for one machine.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Whether they describe the simulator.
    pub simulated: bool,
    /// NCCL's version code, such as 23007, if there is a usable one.
    pub nccl_version: Option<i32>,
    /// The file that NCCL was loaded from.
    pub nccl_path: Option<String>,
    /// The number of devices.
    pub devices: usize,
    /// Those about the machine, and then those about each device.
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    /// Tries everything on every device of `platform`, usually [`System`](crate::System). It is **blocking**.
    pub fn of(platform: impl Platform + 'static) -> Self {
        let mut diagnosis = Self::default();
        let nccl = platform.nccl(true).and_then(|api| Ok((check_nccl_version(&*api)?, api.path())));
        let runtime = Runtime::new(platform);
        let driver = runtime.clone().and_then(|runtime| {
            let version = runtime.cuda().driver_version()?;
            diagnosis.simulated = runtime.cuda().is_simulated();
            diagnosis.devices = runtime.device_count()?;
            Ok(format!("CUDA {}.{}, {} device(s)", version / 1000, version % 1000 / 10, diagnosis.devices))
        });
        diagnosis.note("driver", None, driver);
        let nccl = nccl.map(|(version, path)| {
            (diagnosis.nccl_version, diagnosis.nccl_path) = (Some(version), path.clone());
            let limit = match version < ZERO_COPY_IN_A_NODE {
                true => {
                    "; its sends and receives within a node copy even registered memory, so use 2.23 or later"
                }
                false => "",
            };
            format!("{} from {}{limit}", version_text(version), path.as_deref().unwrap_or("this process"))
        });
        diagnosis.note("nccl", None, nccl);
        let driver = runtime.as_ref().ok().and_then(|runtime| runtime.cuda().driver_version().ok());
        diagnosis
            .nccl_version
            .zip(driver)
            .into_iter()
            .for_each(|(nccl, driver)| diagnosis.note_routes(nccl, driver));
        diagnosis.note("settings", None, try_settings(runtime.as_ref().ok()));
        if let Ok(runtime) = runtime {
            // What is installed on this machine says nothing about an embedded simulator.
            if runtime.0.platform.frees().is_installed() {
                diagnosis.note("mpi", None, runtime.device(0).and_then(|device| mpi::try_sharing(&device)));
            }
            (0..diagnosis.devices).for_each(|ordinal| diagnosis.examine(&runtime, ordinal));
        }
        diagnosis
    }

    /// Whether `name` works, on every device if it is about devices.
    pub fn works(&self, name: &str) -> bool {
        let mut named = self.findings.iter().filter(|finding| finding.name == name).peekable();
        named.peek().is_some() && named.all(|finding| finding.ok)
    }

    /// The findings as JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("plain data always serialises")
    }

    fn note(&mut self, name: &'static str, device: Option<usize>, result: Result<String>) {
        let ok = result.is_ok();
        self.findings.push(Finding {
            name,
            device,
            ok,
            detail: result.unwrap_or_else(|error| error.to_string()),
        });
    }

    /// Trying a heap's routes takes a communicator of several ranks, so this goes by versions and settings.
    fn note_routes(&mut self, nccl: i32, driver: i32) {
        let routes = ruled_out(nccl, driver, false);
        for (name, cause) in [
            ("window", routes.why_not_window),
            ("copy_engine", routes.why_not_copy_engine),
            ("put", routes.why_not_put),
        ] {
            let allowed = || {
                Ok("the versions and settings allow it; a heap's routes tell for each communicator".into())
            };
            self.note(name, None, cause.map_or_else(allowed, |cause| Err(Error::invalid(cause))));
        }
    }

    fn examine(&mut self, runtime: &Runtime, ordinal: usize) {
        let device = runtime.device(ordinal);
        let described = device.clone().and_then(|device| {
            let (free, total) = device.context().memory_info()?;
            Ok(format!("{}, {} of {} MiB free", device.name()?, free >> 20, total >> 20))
        });
        self.note("device", Some(ordinal), described);
        let Ok(device) = device else { return };
        let trials: [(&str, Trial); 8] = [
            ("vmm", vmm),
            ("fd", fd),
            ("fabric", fabric),
            ("rdma", rdma),
            ("dma_buf", dma_buf),
            ("host_numa", host_numa),
            ("gdrcopy", gdrcopy),
            ("hooks", hooks),
        ];
        for (name, trial) in trials {
            self.note(name, Some(ordinal), trial(&device));
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.simulated {
            writeln!(f, "This is the simulator, not a GPU.")?;
        }
        for Finding { name, device, ok, detail } in &self.findings {
            let name = match device {
                Some(ordinal) if *name == "device" => format!("device {ordinal}"),
                Some(_) => format!("  {name}"),
                None => (*name).into(),
            };
            writeln!(f, "{name:<12} {:<4} {detail}", if *ok { "yes" } else { "no" })?;
        }
        Ok(())
    }
}

fn try_settings(runtime: Option<&Runtime>) -> Result<String> {
    let lacks_hooks = |runtime: &Runtime| {
        runtime.0.platform.frees().is_installed() && runtime.hooks().source != Some(HookSource::Preload)
    };
    if Settings::from_env()?.answers_ipc() && runtime.is_some_and(lacks_hooks) {
        return Err(Error::invalid(
            "DUNNAGE_ZERO_COPY or DUNNAGE_IPC is on, but has no effect, as the hooks library is not preloaded. Start \
             programs with `dunnage run --`, or put it in LD_PRELOAD.",
        ));
    }
    Ok(match Settings::unknown_variables().join(", ").as_str() {
        "" => "every DUNNAGE_* variable is valid or unset".into(),
        unknown => format!("these are not settings and have no effect, so check their spelling: {unknown}"),
    })
}

fn sample(device: &Device, options: PoolOptions) -> Result<Buffer<u8>> {
    Pool::with_options(device, options.chunk_bytes(1))?.alloc(4096)
}

fn fd_sample(device: &Device) -> Result<Buffer<u8>> {
    sample(device, PoolOptions::new().handles(HandlePolicy::Fd))
}

fn vmm(device: &Device) -> Result<String> {
    fd_sample(device).map(|_| "created and mapped".into())
}

fn fd(device: &Device) -> Result<String> {
    let (buffer, cuda) = (fd_sample(device)?, device.runtime().cuda());
    let _current = device.context().enter()?;
    let shared = Physical::behind(cuda, buffer.address())?
        .export_fd()
        .and_then(|fd| Physical::import_fd(cuda, fd.as_fd()));
    shared.map(|_| "exported and imported".into()).map_err(|error| Error::Unsupported {
        what: "POSIX fd handles do not work",
        cause: error.to_string(),
        remedy: "Check the limit on open files, and that the container has all of /dev/nvidia*.",
    })
}

fn fabric(device: &Device) -> Result<String> {
    match sample(device, PoolOptions::new())?.pool().info().fabric_fallback {
        None => Ok("created, exported and imported in this process".into()),
        Some(cause) => Err(Error::Unsupported {
            what: "pools fall back to fd handles",
            cause,
            remedy: "That is enough within one host. For multi-node NVLink, run nvidia-imex and ask for an IMEX channel.",
        }),
    }
}

fn rdma(device: &Device) -> Result<String> {
    let buffer = fd_sample(device)?;
    match device.runtime().cuda().pointer_attributes(buffer.address())?.rdma {
        true => Ok("memory was created with the GPUDirect RDMA flag (no NIC was tried)".into()),
        false => Err(Error::Unsupported {
            what: "NICs and GDRCopy cannot pin pool memory",
            cause: "the device has no GPUDirect RDMA for VMM memory".into(),
            remedy: "It needs a data-centre GPU; without one, stage through pinned host memory.",
        }),
    }
}

fn dma_buf(device: &Device) -> Result<String> {
    let buffer = fd_sample(device)?;
    device.runtime().dma_buf(buffer.address()).map(|_| "exported".into())
}

fn host_numa(device: &Device) -> Result<String> {
    sample(device, PoolOptions::new().backing(Backing::HostNuma(None))).map(|_| "created and mapped".into())
}

fn hooks(device: &Device) -> Result<String> {
    device.test_hooks().map(|source| format!("{source} evicted registered memory in each kind of free"))
}

/// Opening and pinning can succeed where mapping fails, so this goes all the way.
fn gdrcopy(device: &Device) -> Result<String> {
    let gdrcopy = Gdrcopy::with_options(device.runtime(), GdrcopyOptions::new())?;
    let mut buffer = fd_sample(device)?;
    let mut mapping = buffer.map(&gdrcopy)?;
    let mut seen = [0; 7];
    mapping.write(0, b"dunnage")?;
    mapping.read(0, &mut seen)?;
    if &seen != b"dunnage" {
        return Err(Error::Unsupported {
            what: "GDRCopy is not usable",
            cause: "bytes written through it did not read back".into(),
            remedy: "Run gdrcopy_sanity, and rebuild gdrdrv for this driver.",
        });
    }
    let api = device.runtime().0.platform.gdrcopy()?;
    let (major, minor) = api.version();
    Ok(format!(
        "{major}.{minor} from {}: pinned, mapped, written and read",
        api.path().as_deref().unwrap_or("this process")
    ))
}
