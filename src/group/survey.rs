//! Finding out, once for each group, which ranks can share memory and by which handle type.
//!
//! No attribute tells which GPUs are in one fabric domain, so ranks import each other's handles. Each rank tries
//! the first rank of its node, and those try the nodes before theirs until one works.

use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::wire::{Channel, dissenter};
use crate::device::HandleTypes;
use crate::memory::Backing;
use crate::memory::socket::Name;
use crate::sys::CudaError;
use crate::sys::cuda::{FabricHandle, Location};
use crate::sys::vmm::Physical;
use crate::{Device, Error, Pool, PoolInfo, Result};

/// The handle type that all ranks use.
#[derive(Debug, Clone)]
pub(super) enum Route {
    Fabric,
    /// With the reason against fabric, unless no rank wanted it.
    Fd(Option<String>),
    /// `cuMemAlloc` memory.
    None,
}

impl Route {
    /// The fallback when `rank` cannot import from `peer`, although it should.
    pub(super) fn after_refusal(rank: usize, peer: usize, code: i32) -> Self {
        let error = CudaError::new("cuMemImportFromShareableHandle", code);
        Self::Fd(Some(format!("rank {rank} cannot import the fabric handle of rank {peer}: {error}")))
    }

    pub(super) fn handles(&self) -> HandleTypes {
        HandleTypes {
            fabric: matches!(self, Self::Fabric),
            fd: matches!(self, Self::Fd(_)),
            legacy_ipc: false,
        }
    }

    pub(super) fn fallback(&self) -> Option<&str> {
        if let Self::Fd(reason) = self { reason.as_deref() } else { None }
    }
}

/// Imports a fabric handle. The inner error is the driver's refusal; the outer, a failure of this rank.
pub(super) fn try_fabric(device: &Device, handle: [u8; 64]) -> Result<Result<Physical, i32>> {
    let _current = device.context().enter()?;
    match Physical::import_fabric(device.runtime().cuda(), &FabricHandle(handle)) {
        Err(error) if error.code == CudaError::OUT_OF_MEMORY => Err(error.into()),
        outcome => Ok(outcome.map_err(|error| error.code)),
    }
}

/// What processes must have in common to pass each other an fd.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
struct Node {
    boot: u128,
    network_namespace: u64,
    user: u32,
    simulated_host: u32,
}

impl Node {
    fn of(device: &Device) -> Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let host_name = |_| crc32fast::hash(rustix::system::uname().nodename().to_bytes()).into();
        let cuda = device.runtime().cuda();
        // The simulator's devices have its host's number in their UUIDs.
        let uuid = if cuda.is_simulated() { cuda.device_uuid(0)? } else { [0; 16] };
        Ok(Self {
            boot: u128::from_str_radix(&boot_id.trim().replace('-', ""), 16).unwrap_or_else(host_name),
            network_namespace: std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino()),
            user: rustix::process::geteuid().as_raw(),
            simulated_host: crc32fast::hash(&uuid),
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    node: Node,
    nonce: u64,
    device_bytes: u64,
    /// The length of the reason why the pool has no fabric handles.
    excuse: u64,
    backing: u32,
    fabric: u32,
}

impl Hello {
    fn new(device: &Device, pool: &PoolInfo) -> Result<Self> {
        Ok(Self {
            node: Node::of(device)?,
            nonce: bytemuck::pod_read_unaligned(&Name::random()?.0[..8]),
            device_bytes: device.runtime().cuda().device_total_memory(device.gpu.ordinal())? as u64,
            excuse: pool.fabric_fallback.as_ref().map_or(0, String::len) as u64,
            backing: match pool.backing {
                Backing::Vmm => 0,
                Backing::MemAlloc => 1,
                Backing::HostNuma(_) => 2,
            },
            fabric: pool.handles.fabric.into(),
        })
    }
}

/// A rank whose handle this one imported, or with a `refusal`, could not.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Link {
    peer: u32,
    refusal: i32,
}

/// What all ranks know of each other. Each node and fabric domain is named by its first rank.
pub(super) struct Layout {
    pub(super) route: Route,
    nodes: Vec<u32>,
    /// Empty unless the route is fabric.
    domains: Vec<u32>,
    /// The memory of the smallest device.
    pub(super) device_bytes: usize,
}

impl Layout {
    /// **Collective.**
    pub(super) fn survey(channel: &mut Channel, pool: &Pool) -> Result<Self> {
        let info = pool.info();
        let all = channel.round(Hello::new(pool.device(), &info))?;
        channel.group = all[0].nonce;
        if let Some(rank) = dissenter(&all, |hello| hello.backing) {
            return Err(Error::RanksDisagree(format!(
                "the pools of ranks 0 and {rank} have different backings. Make all with the same."
            )));
        }
        let mut firsts = FxHashMap::default();
        let mut layout = Self {
            route: Route::Fabric,
            nodes: (0..).zip(&all).map(|(rank, hello)| *firsts.entry(hello.node).or_insert(rank)).collect(),
            domains: Vec::new(),
            device_bytes: all.iter().map(|hello| hello.device_bytes).min().unwrap_or(0) as usize,
        };
        layout.route = match all.iter().position(|hello| hello.fabric == 0) {
            _ if info.backing == Backing::MemAlloc => Route::None,
            None => layout.find_domains(channel, pool.device())?,
            Some(_) if all.iter().all(|hello| hello.fabric == 0 && hello.excuse == 0) => Route::Fd(None),
            Some(rank) => {
                let heard =
                    channel.hear(rank, all[rank].excuse, &info.fabric_fallback.unwrap_or_default())?;
                let excuse = if heard.is_empty() { "its pool was made without them" } else { &heard };
                Route::Fd(Some(format!("rank {rank} has no fabric handles: {excuse}")))
            }
        };
        Ok(layout)
    }

    fn find_domains(&mut self, channel: &mut Channel, device: &Device) -> Result<Route> {
        let probe = || {
            let _current = device.context().enter()?;
            Ok(device.gpu.fabric_sample(Location::device(device.gpu.ordinal()))?)
        };
        let (_probe, handles) = channel.after(probe(), |(handle, _)| handle.0)?;
        let links = channel.round(self.link(channel.rank as u32, device, &handles))?;
        if let Some((rank, link)) = links.iter().enumerate().find(|(_, link)| link.refusal != 0) {
            return Ok(Route::after_refusal(rank, link.peer as usize, link.refusal));
        }
        for link in links {
            self.domains.push(self.domains.get(link.peer as usize).copied().unwrap_or(link.peer));
        }
        Ok(Route::Fabric)
    }

    /// Links `rank` to an earlier rank of its domain, or to itself if it is the first.
    fn link(&self, rank: u32, device: &Device, handles: &[[u8; 64]]) -> Result<Link> {
        let refusal =
            |peer: u32| try_fabric(device, handles[peer as usize]).map(|tried| tried.err().unwrap_or(0));
        let first = self.nodes[rank as usize];
        if first != rank {
            return Ok(Link { peer: first, refusal: refusal(first)? });
        }
        for peer in (0..rank).filter(|&peer| self.nodes[peer as usize] == peer) {
            if refusal(peer)? == 0 {
                return Ok(Link { peer, refusal: 0 });
            }
        }
        Ok(Link { peer: rank, refusal: 0 })
    }

    /// Whether two ranks can import each other's handles of that type.
    pub(super) fn joins(&self, route: &Route, a: usize, b: usize) -> bool {
        match route {
            Route::Fabric => self.domains[a] == self.domains[b],
            Route::Fd(_) => self.nodes[a] == self.nodes[b],
            Route::None => a == b,
        }
    }
}
