//! Mapping other ranks' parts, for direct puts.
//!
//! Rounds separate connecting, sending and receiving an fd. So no rank ever waits on a socket, and a rank that
//! fails is not mistaken for its peers' failure.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::Group;
use super::options::Wanted;
use super::part::Part;
use super::survey::{Route, try_fabric};
use super::wire::Channel;
use crate::cache::Region;
use crate::memory::socket::{Connection, Deadline, Listener, Name};
use crate::sys::CudaError;
use crate::sys::vmm::Physical;
use crate::{Error, Import, Pool, Result};

/// Only a socket whose queue is full makes a rank wait.
const PATIENCE: Duration = Duration::from_secs(10);
/// How the driver says that two GPUs have no path between them.
const NO_PATH: [i32; 3] =
    [CudaError::INVALID_DEVICE, CudaError::NOT_SUPPORTED, CudaError::PEER_ACCESS_UNSUPPORTED];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    chunk_bytes: u64,
    /// Whichever the route uses.
    fabric: [u8; 64],
    socket: Name,
}

/// One rank's first problem of each sort. A `peer` of zero is none, and otherwise the rank plus one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Outcome {
    unmapped_peer: u32,
    refusing_peer: u32,
    refusal: i32,
}

/// Where this rank has its peers' parts.
pub(super) struct Addresses {
    pub(super) route: Route,
    /// The near ones that were asked for; `None` where the GPUs have no path.
    near: BTreeMap<usize, Option<usize>>,
}

pub(super) struct Peers {
    pub(super) addresses: Arc<Addresses>,
    /// The first pair of all that is not mapped.
    pub(super) fallback: Option<String>,
    _imports: Vec<Import>,
}

/// One rank's attempt to map its peers by one route.
struct Attempt<'a> {
    group: &'a Group,
    pool: &'a Pool,
    chunk: &'a Region,
    wanted: &'a [usize],
    addresses: Addresses,
    imports: Vec<Import>,
}

fn with_peer(peer: usize) -> impl Fn(Error) -> Error {
    move |error| match error.is_shortage() {
        true => error,
        false => Error::Sharing(format!("it could not map the workspace of rank {peer}: {error}")),
    }
}

impl Attempt<'_> {
    fn near(&self) -> Vec<usize> {
        let is_near =
            |&peer: &usize| self.group.0.layout.joins(&self.addresses.route, self.group.rank(), peer);
        self.wanted.iter().copied().filter(is_near).collect()
    }

    fn offer(&self) -> Offer {
        Offer { chunk_bytes: self.chunk.seen.info.bytes as u64, ..Offer::zeroed() }
    }

    fn map(&mut self, peer: usize, physical: Result<Physical>, bytes: u64) -> Result<()> {
        let device = self.group.pool().device();
        let import = match physical.and_then(|physical| Import::map(device, physical, bytes as usize)) {
            Err(Error::Cuda(error)) if NO_PATH.contains(&error.code) => None,
            import => Some(import.map_err(with_peer(peer))?),
        };
        self.addresses.near.insert(peer, import.as_ref().map(Import::address));
        self.imports.extend(import);
        Ok(())
    }

    fn outcome(&self) -> Outcome {
        let unmapped =
            self.wanted.iter().find(|peer| self.addresses.near.get(peer).is_none_or(Option::is_none));
        Outcome { unmapped_peer: unmapped.map_or(0, |&peer| peer as u32 + 1), ..Outcome::zeroed() }
    }

    fn by_fabric(&mut self, channel: &mut Channel) -> Result<Vec<Outcome>> {
        let (group, pool) = (self.group, self.pool);
        let is_alone = (0..group.size()).all(|rank| rank == group.rank() || !group.is_near(rank));
        let export = || pool.share(self.chunk, Physical::export_fabric).map(|handle| handle.0);
        let handle = if is_alone { Ok([0; 64]) } else { export() };
        let offers = channel.round(handle.map(|fabric| Offer { fabric, ..self.offer() }))?;
        let mut import = || {
            for peer in self.near() {
                match try_fabric(pool.device(), offers[peer].fabric)? {
                    Ok(physical) => self.map(peer, Ok(physical), offers[peer].chunk_bytes)?,
                    Err(refusal) => {
                        return Ok(Outcome { refusing_peer: peer as u32 + 1, refusal, unmapped_peer: 0 });
                    }
                }
            }
            Ok(self.outcome())
        };
        channel.round(import())
    }

    fn by_fd(&mut self, channel: &mut Channel) -> Result<Vec<Outcome>> {
        let (listener, offers) =
            channel.after(Listener::new(), |listener| Offer { socket: listener.name, ..self.offer() })?;
        let deadline = Deadline::after(PATIENCE);
        let connect =
            |peer: usize| Ok((peer, Connection::to(offers[peer].socket, deadline).map_err(with_peer(peer))?));
        let connected: Result<Vec<_>> = self.near().into_iter().map(connect).collect();
        let (exporters, _) = channel.after(connected, |_| ())?;
        channel.round(self.serve(&listener))?;
        let device = self.group.pool().device();
        let imported = exporters.into_iter().try_for_each(|(peer, exporter)| {
            let physical = exporter.receive_fd(Deadline::after(PATIENCE)).and_then(|fd| {
                let fd =
                    fd.ok_or_else(|| Error::Sharing("it sent nothing. Run all ranks as one user.".into()))?;
                let _current = device.context().enter()?;
                Ok(Physical::import_fd(device.runtime().cuda(), fd.as_fd())?)
            });
            self.map(peer, physical, offers[peer].chunk_bytes)
        });
        channel.round(imported.map(|()| self.outcome()))
    }

    /// Memory that no rank asks for is not exported, and so can be reused.
    fn serve(&self, listener: &Listener) -> Result<()> {
        let mut next = listener.waiting()?;
        if next.is_some() {
            let fd = self.pool.share(self.chunk, Physical::export_fd)?;
            while let Some(importer) = next {
                importer.send(Some(fd.as_fd()))?;
                next = listener.waiting()?;
            }
        }
        Ok(())
    }
}

impl Peers {
    pub(super) fn none(route: Route) -> Self {
        Self { addresses: Arc::new(Addresses::none(route)), fallback: None, _imports: Vec::new() }
    }

    /// **Collective.** If any near pair cannot use fabric handles, all ranks start again with fds.
    pub(super) fn map(group: &Group, channel: &mut Channel, part: &Part, wanted: &Wanted) -> Result<Self> {
        let mut wanted = match wanted {
            Wanted::All => (0..group.size()).collect(),
            Wanted::Only(ranks) => ranks.clone(),
        };
        wanted.retain(|&peer| peer != group.rank());
        let (pool, chunk, wanted) = (&part.buffer.pool(), &part.registrations.chunk, &wanted);
        let mut route = part.peers.addresses.route.clone();
        loop {
            let mut attempt = Attempt {
                group,
                pool,
                chunk,
                wanted,
                addresses: Addresses::none(route),
                imports: Vec::new(),
            };
            let outcomes = match attempt.addresses.route {
                Route::Fabric => attempt.by_fabric(channel),
                Route::Fd(_) => attempt.by_fd(channel),
                Route::None => channel.round(Ok(attempt.outcome())),
            }?;
            let first = |peer: fn(&Outcome) -> u32| {
                let mut all = outcomes.iter().enumerate();
                all.find_map(|(rank, outcome)| Some((rank, peer(outcome).checked_sub(1)? as usize)))
            };
            let Some((rank, peer)) = first(|outcome| outcome.refusing_peer) else {
                let Attempt { addresses, imports, .. } = attempt;
                let fallback =
                    first(|outcome| outcome.unmapped_peer).map(|pair| addresses.obstacle(group, pair));
                return Ok(Self { addresses: Arc::new(addresses), fallback, _imports: imports });
            };
            route = Route::after_refusal(rank, peer, outcomes[rank].refusal);
        }
    }
}

impl Addresses {
    fn none(route: Route) -> Self {
        Self { route, near: BTreeMap::new() }
    }

    /// Where the part of `peer`, which is another rank, starts, or why this rank has no address for it.
    #[inline]
    pub(super) fn of(&self, group: &Group, peer: usize) -> Result<usize> {
        let (rank, mapped) = (group.rank(), self.near.get(&peer));
        if let Some(&Some(address)) = mapped {
            return Ok(address);
        }
        group.check_rank(peer)?;
        if mapped.is_none() && group.0.layout.joins(&self.route, rank, peer) {
            return Err(Error::invalid(format!(
                "rank {peer} is not among this workspace's peers. Name it in the options."
            )));
        }
        Err(Error::Unreachable(format!(
            "{}. Reach it through NCCL or MPI.",
            self.obstacle(group, (rank, peer))
        )))
    }

    fn obstacle(&self, group: &Group, (rank, peer): (usize, usize)) -> String {
        let why = match &self.route {
            route if group.0.layout.joins(route, rank, peer) => {
                "their GPUs have no peer access, or its process does not see the other's"
            }
            Route::Fabric => "they are in different fabric domains",
            Route::Fd(_) => "they share no node, network namespace and user, which fd handles need",
            Route::None => "cuMemAlloc memory has no handle to share",
        };
        format!("rank {rank} cannot map the workspace of rank {peer}: {why}")
    }
}
