//! What machine is simulated.

use std::str::FromStr;
use std::time::Duration;

use crate::parse::{Parsed, choice, number, plain, size, switch};
use crate::sys::cuda::abi;
use crate::{Error, Result};

/// How fabric handles behave.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fabric {
    /// They can be made, and imported within one fabric domain.
    Working,
    /// The device claims them and `cuMemCreate` gives `NOT_PERMITTED`, as without an IMEX channel.
    #[default]
    Refused,
    /// The device does not claim them.
    Absent,
}

/// Where new address ranges lie.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addresses {
    /// Above earlier ones.
    #[default]
    Rising,
    /// Below earlier ones.
    Falling,
}

/// The simulated GDRCopy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gdrcopy {
    /// Major and minor version; 2.5 by default.
    pub version: (i32, i32),
    /// Whether a pin keeps freed memory alive and writable, as it does by default.
    pub persistent: bool,
    /// Whether it goes through dma-buf instead of `gdrdrv`. That needs 2.6 and dma-buf export to open, and CUDA
    /// 13.3 to map.
    pub dma_buf: bool,
    /// How much can be pinned on each device; 64 GiB by default.
    pub bar1_bytes: usize,
}

impl Default for Gdrcopy {
    fn default() -> Self {
        Self { version: (2, 5), persistent: true, dma_buf: false, bar1_bytes: 64 << 30 }
    }
}

/// The simulated machine. Set its fields, or parse a comma list such as `"fabric=working,devices=4,bar1=256M"`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The number of devices; 2 by default.
    pub devices: usize,
    /// The memory of each; 16 GiB by default. Only what is written takes host memory.
    pub device_bytes: usize,
    /// Whether the devices are peers of each other, as they are by default.
    pub peers: bool,
    /// How fabric handles behave.
    pub fabric: Fabric,
    /// Whether VMM is supported, as it is by default.
    pub vmm: bool,
    /// Whether GPUDirect RDMA is supported, as it is by default.
    pub rdma: bool,
    /// Whether dma-buf export is supported, as it is by default.
    pub dma_buf: bool,
    /// Who sees RDMA writes without a flush: a `CUGPUDirectRDMAWritesOrdering`, the owner by default.
    pub rdma_ordering: i32,
    /// Where new address ranges lie.
    pub addresses: Addresses,
    /// NCCL's version code, or `None` for no NCCL; 23007 by default.
    pub nccl: Option<i32>,
    /// False stands for `NCCL_LOCAL_REGISTER=0`.
    pub nccl_local_register: bool,
    /// False stands for `NCCL_GRAPH_REGISTER=0`, from which the stand-ins set it.
    #[doc(hidden)]
    pub nccl_graph_register: bool,
    /// False stands for `NCCL_CUMEM_ENABLE=0`.
    pub nccl_cumem: bool,
    /// False stands for a machine where NCCL's windows are unsupported.
    pub nccl_windows: bool,
    /// False makes communicators non-blocking: after a group or a window, one is in progress for `polls` queries.
    pub nccl_blocking: bool,
    /// GDRCopy, which is present by default.
    pub gdrcopy: Option<Gdrcopy>,
    /// Whether runtimes hear of its frees, as they do of a driver's under hooks. By default they do not.
    pub hooks: bool,
    /// Descriptors can be imported only by simulators with the same number.
    pub host: u32,
    /// Fabric handles can be imported only by simulators with the same number.
    pub fabric_domain: u32,
    /// What `cuDriverGetVersion` gives; 13000 by default.
    pub driver_version: i32,
    /// How many queries find a piece of work unfinished before it runs; 10,000 by default.
    pub polls: u32,
    /// How long a rank waits in silence for another before that is an error and a breach; 60 s by default.
    pub timeout: Duration,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            devices: 2,
            device_bytes: 16 << 30,
            peers: true,
            fabric: Fabric::default(),
            vmm: true,
            rdma: true,
            dma_buf: true,
            rdma_ordering: abi::ORDERING_OWNER,
            addresses: Addresses::default(),
            nccl: Some(23007),
            nccl_local_register: true,
            nccl_graph_register: true,
            nccl_cumem: true,
            nccl_windows: true,
            nccl_blocking: true,
            gdrcopy: Some(Gdrcopy::default()),
            hooks: false,
            host: 0,
            fabric_domain: 0,
            driver_version: 13000,
            polls: 10_000,
            timeout: Duration::from_secs(60),
        }
    }
}

/// Names that stand for settings.
const NAMES: &[(&str, &str)] = &[
    ("default", ""),
    ("fabric", "fabric=working"),
    ("fabric_working", "fabric=working"),
    ("fabric_refused", "fabric=refused"),
    ("no_fabric", "fabric=absent"),
    ("hooks", "hooks=on"),
    ("no_vmm", "vmm=off"),
    ("no_nccl", "nccl=off"),
    ("old_nccl", "nccl=2.18.5"),
    ("no_gdrcopy", "gdrcopy=off"),
    ("small_bar1", "bar1=256m"),
    ("gdrcopy_dma_buf", "gdrcopy=2.6,gdrcopy_dma_buf=on,driver_version=13030"),
];

const KEYS: &str = "devices, device_bytes, peers, fabric, vmm, rdma, dma_buf, rdma_ordering, addresses, nccl, \
    nccl_local_register, nccl_cumem, nccl_windows, nccl_blocking, gdrcopy, gdrcopy_persistent, gdrcopy_dma_buf, bar1, \
    hooks, host, fabric_domain, driver_version, polls, timeout_ms";

fn version(text: &str) -> Parsed<Option<Vec<i32>>> {
    if switch(text) == Ok(false) {
        return Ok(None);
    }
    let parts = text.split('.').map(|part| part.parse::<u16>().map(i32::from));
    parts.collect::<Result<_, _>>().map(Some).map_err(|_| "a version or off".into())
}

impl Profile {
    /// This profile after `change`: `Profile::default().with(|profile| profile.devices = 4)`.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn apply(&mut self, list: &str) -> Result<()> {
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let plain = plain(item);
            let wrong =
                |expected| Error::invalid(format!("simulator profile `{item}`: expected {expected}."));
            match plain.split_once('=') {
                Some((key, value)) => self.set(key.trim(), value.trim()).map_err(wrong)?,
                None => self.apply(choice(&plain, NAMES).map_err(|e| wrong(e + " or key=value"))?)?,
            }
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str) -> Parsed<()> {
        match key {
            "devices" => self.devices = number::<u8>(value)?.into(),
            "device_bytes" => self.device_bytes = size(value)?,
            "peers" => self.peers = switch(value)?,
            "fabric" => {
                use Fabric::*;
                self.fabric =
                    choice(value, &[("working", Working), ("refused", Refused), ("absent", Absent)])?;
            }
            "vmm" => self.vmm = switch(value)?,
            "rdma" => self.rdma = switch(value)?,
            "dma_buf" => self.dma_buf = switch(value)?,
            "rdma_ordering" => {
                use abi::{ORDERING_ALL_DEVICES as ALL, ORDERING_NONE as NONE, ORDERING_OWNER as OWNER};
                self.rdma_ordering = choice(value, &[("none", NONE), ("owner", OWNER), ("all", ALL)])?;
            }
            "addresses" => {
                self.addresses =
                    choice(value, &[("rising", Addresses::Rising), ("falling", Addresses::Falling)])?;
            }
            "nccl" => {
                self.nccl = match version(value)?.as_deref() {
                    None => None,
                    Some(&[code]) => Some(code),
                    Some(&[major, minor]) => Some(major * 10000 + minor * 100),
                    Some(&[major, minor, patch]) => Some(major * 10000 + minor * 100 + patch),
                    Some(_) => return Err("a version such as 2.30.7, or off".into()),
                }
            }
            "nccl_local_register" => self.nccl_local_register = switch(value)?,
            "nccl_cumem" => self.nccl_cumem = switch(value)?,
            "nccl_windows" => self.nccl_windows = switch(value)?,
            "nccl_blocking" => self.nccl_blocking = switch(value)?,
            "gdrcopy" => match version(value)?.as_deref() {
                None => self.gdrcopy = None,
                Some(&[major, minor]) => self.gdrcopy.get_or_insert_default().version = (major, minor),
                Some(_) => return Err("a version such as 2.5, or off".into()),
            },
            "gdrcopy_persistent" => self.gdrcopy.get_or_insert_default().persistent = switch(value)?,
            "gdrcopy_dma_buf" => self.gdrcopy.get_or_insert_default().dma_buf = switch(value)?,
            "bar1" | "bar1_bytes" => self.gdrcopy.get_or_insert_default().bar1_bytes = size(value)?,
            "hooks" => self.hooks = switch(value)?,
            "host" => self.host = number(value)?,
            "fabric_domain" => self.fabric_domain = number(value)?,
            "driver_version" => self.driver_version = number(value)?,
            "polls" => self.polls = number(value)?,
            "timeout_ms" => self.timeout = Duration::from_millis(number(value)?),
            _ => return Err(format!("one of the keys {KEYS}")),
        }
        Ok(())
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut profile = Self::default();
        profile.apply(list).map(|()| profile)
    }
}
