//! One rank's part of a workspace, or of one of a heap's chunks: a dedicated chunk, so that the offset is zero on all ranks.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::peers::Peers;
use super::registered::Votes;
use super::survey::Route;
use super::window::Window;
use super::wire::Channel;
use super::{Group, WorkspaceOptions};
use crate::cache::Region;
use crate::pool::Claimed;
use crate::registrar::CommRef;
use crate::sys::forked;
use crate::{AllocOptions, Error, HandlePolicy, Pool, Result};

/// Where a rank's parts come from, and how the ranks share them.
#[derive(Clone)]
pub(super) struct Supply {
    pub(super) pool: Pool,
    route: Route,
}

impl Supply {
    pub(super) fn of(group: &Group) -> Self {
        Self { pool: group.pool().clone(), route: group.0.layout.route.clone() }
    }

    /// A supply whose memory has the one handle type of `policy`. It has the same pool, if that will do.
    pub(super) fn with_handles(&self, group: &Group, policy: HandlePolicy) -> Result<Self> {
        let refuse = |cause: &str, remedy| {
            Err(Error::Unsupported { what: "a registrar needs one handle type", cause: cause.into(), remedy })
        };
        let route = match (policy, &group.0.layout.route) {
            (HandlePolicy::Auto, _) => return Ok(self.clone()),
            (_, Route::None) => {
                return refuse("cuMemAlloc memory has none", "Use pools with the VMM backing.");
            }
            (HandlePolicy::Fabric, Route::Fd(cause)) => {
                let cause = cause.as_deref().unwrap_or("the pools have no fabric handles");
                return refuse(
                    cause,
                    "Give all ranks one IMEX channel, or have that library use fd handles.",
                );
            }
            (HandlePolicy::Fd, Route::Fabric) => {
                Route::Fd(Some("a heap's registrar needs fd handles".into()))
            }
            (_, route) => route.clone(),
        };
        let is_fit = self.pool.info().handles == route.handles();
        Ok(Self { pool: if is_fit { self.pool.clone() } else { group.pool().sibling(policy)? }, route })
    }
}

/// Dropping it undoes all of it, locally.
pub(super) struct Part {
    pub(super) window: Window,
    pub(super) peers: Peers,
    pub(super) registrations: Registrations,
    /// Last, as it frees the chunk.
    pub(super) buffer: Claimed,
}

/// A chunk's registrations for a workspace. They go with it, or a later buffer in that chunk would be registered on
/// this rank alone.
pub(super) struct Registrations {
    pub(super) chunk: Arc<Region>,
    comms: Vec<CommRef>,
}

impl Registrations {
    /// `None` stands for a communicator that this rank is not in.
    fn add<'a>(&mut self, comms: impl IntoIterator<Item = Option<&'a CommRef>>) -> Result<Votes> {
        let mut votes = Votes::default();
        for comm in comms {
            let Some(comm) = comm else {
                votes.cast(None)?;
                continue;
            };
            let lease = comm.acquire(&self.chunk)?;
            if !self.comms.iter().any(|known| known.id() == comm.id()) {
                self.comms.push(comm.clone());
            }
            votes.cast(Some(lease.handle() != 0))?;
        }
        Ok(votes)
    }

    /// **Collective.** Registers with further communicators on all ranks, or on none.
    pub(super) fn extend<'a>(
        &mut self,
        channel: &mut Channel,
        comms: impl IntoIterator<Item = Option<&'a CommRef>>,
    ) -> Result<()> {
        self.comms.retain(|comm| comm.check_open().is_ok());
        let before = self.comms.len();
        let agreed = channel.round(self.add(comms)).and_then(|all| Votes::tally(&all, "communicator"));
        agreed
            .map(drop)
            .inspect_err(|_| self.comms.drain(before..).for_each(|comm| comm.withdraw(&self.chunk)))
    }

    /// Undoes a registration and its window, whose work has finished.
    pub(super) fn remove(&mut self, comm: &CommRef) {
        self.comms.retain(|known| known.id() != comm.id());
        comm.withdraw(&self.chunk);
    }
}

impl Drop for Registrations {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        for comm in self.comms.iter().filter(|comm| comm.check_open().is_ok()) {
            match comm.context().synchronize() {
                Ok(()) => comm.withdraw(&self.chunk),
                Err(error) => {
                    tracing::warn!(%error, "keeping a registration, as GPU work could not be waited for")
                }
            }
        }
    }
}

impl Part {
    /// **Collective.** `bytes` is the same on all ranks, and not zero.
    pub(super) fn new(
        group: &Group,
        channel: &mut Channel,
        supply: &Supply,
        bytes: usize,
        options: &WorkspaceOptions,
    ) -> Result<Self> {
        supply.pool.undoing_growth(|| {
            let local = Self::local(supply, bytes, options);
            let ((mut part, _), votes) = channel.after(local, |(_, votes)| *votes)?;
            Votes::tally(&votes, "communicator")?;
            if let Some(wanted) = &options.peers {
                part.peers = Peers::map(group, channel, &part, wanted)?;
            }
            part.check_required(options)?;
            if let Some(comm) = &options.window {
                part.window = Window::open(group, channel, Some(comm), &part)?;
            }
            part.check_required(options)?;
            let runtime = group.pool().device().runtime();
            runtime.note_fallback("group_fabric", part.peers.addresses.route.fallback());
            runtime.note_fallback("peers", part.peers.fallback.as_ref());
            runtime.note_fallback("window", part.window.fallback());
            Ok(part)
        })
    }

    fn local(
        Supply { pool, route }: &Supply,
        bytes: usize,
        options: &WorkspaceOptions,
    ) -> Result<(Self, Votes)> {
        // For a window NCCL maps whole chunks, and symmetric ones must have one size.
        let dedicated =
            AllocOptions::new().dedicated(true).exact(options.is_exact || options.window.is_some());
        let labelled = options.label.iter().fold(dedicated, |options, label| options.label(label.clone()));
        let buffer = Claimed::new(pool.alloc_with(bytes, &labelled)?)?;
        let registrations = Registrations { chunk: pool.chunk_at(buffer.address())?, comms: Vec::new() };
        let mut part =
            Self { window: Window::Unasked, peers: Peers::none(route.clone()), registrations, buffer };
        part.registrations
            .add(options.comms.iter().chain(&options.window).map(Some))
            .map(|votes| (part, votes))
    }

    /// All ranks have the same fallbacks, so this needs no round.
    fn check_required(&self, options: &WorkspaceOptions) -> Result<()> {
        let route = &self.peers.addresses.route;
        let no_fabric = (!route.handles().fabric).then(|| route.fallback().unwrap_or("the pools have none"));
        let demands = [
            (
                no_fabric.filter(|_| options.require_fabric),
                "fabric handles were required",
                "Give all ranks one IMEX channel, or allow the fd fallback.",
            ),
            (
                self.peers.fallback.as_deref().filter(|_| options.require_peers),
                "all peers were required",
                "Ask only for peers that are near, and reach the others through NCCL or MPI.",
            ),
            (
                self.window.fallback().filter(|_| options.require_window),
                "a window was required",
                "Use the plain registration instead.",
            ),
        ];
        demands.into_iter().try_for_each(|(cause, what, remedy)| {
            cause.map_or(Ok(()), |cause| Err(Error::Unsupported { what, cause: cause.into(), remedy }))
        })
    }
}
