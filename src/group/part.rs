//! One rank's part of a workspace: a dedicated chunk, so that the offset is zero on all ranks.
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
use crate::{AllocOptions, Error, Pool, Result};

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
    chunk: Arc<Region>,
    comms: Vec<CommRef>,
}

impl Registrations {
    fn add(&mut self, comms: &[CommRef]) -> Result<Votes> {
        let mut votes = Votes::default();
        for comm in comms {
            let lease = comm.acquire(&self.chunk)?;
            if !self.comms.iter().any(|known| known.id() == comm.id()) {
                self.comms.push(comm.clone());
            }
            votes.cast(Some(lease.handle() != 0))?;
        }
        Ok(votes)
    }

    /// **Collective.** Registers with further communicators on all ranks, or on none.
    pub(super) fn extend(&mut self, channel: &mut Channel, comms: &[CommRef]) -> Result<()> {
        self.comms.retain(|comm| comm.check_open().is_ok());
        let before = self.comms.len();
        let agreed = channel.round(self.add(comms)).and_then(|all| Votes::tally(&all, "communicator"));
        agreed
            .map(drop)
            .inspect_err(|_| self.comms.drain(before..).for_each(|comm| comm.withdraw(&self.chunk)))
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
        bytes: usize,
        options: &WorkspaceOptions,
    ) -> Result<Self> {
        group.pool().undoing_growth(|| {
            let local = Self::local(group.pool(), &group.0.layout.route, bytes, options);
            let ((mut part, _), votes) = channel.after(local, |(_, votes)| *votes)?;
            Votes::tally(&votes, "communicator")?;
            let chunk = &part.registrations.chunk;
            if let Some(wanted) = &options.peers {
                part.peers = Peers::map(group, channel, chunk, wanted)?;
            }
            part.check_required(options)?;
            if let Some(comm) = &options.window {
                part.window = Window::open(group, channel, comm, chunk, bytes)?;
            }
            part.check_required(options)?;
            let runtime = group.pool().device().runtime();
            runtime.note_fallback("group_fabric", part.peers.route.fallback());
            runtime.note_fallback("peers", part.peers.fallback.as_ref());
            runtime.note_fallback("window", part.window.fallback());
            Ok(part)
        })
    }

    fn local(pool: &Pool, route: &Route, bytes: usize, options: &WorkspaceOptions) -> Result<(Self, Votes)> {
        // For a window NCCL maps whole chunks, and symmetric ones must have one size.
        let dedicated = AllocOptions::new().dedicated(true).exact(options.window.is_some());
        let labelled = options.label.iter().fold(dedicated, |options, label| options.label(label.clone()));
        let buffer = Claimed::new(pool.alloc_with(bytes, &labelled)?)?;
        let registrations = Registrations { chunk: pool.chunk_at(buffer.address())?, comms: Vec::new() };
        let mut part =
            Self { window: Window::Unasked, peers: Peers::none(route.clone()), registrations, buffer };
        let comms: Vec<_> = options.comms.iter().chain(&options.window).cloned().collect();
        part.registrations.add(&comms).map(|votes| (part, votes))
    }

    /// All ranks have the same fallbacks, so this needs no round.
    fn check_required(&self, options: &WorkspaceOptions) -> Result<()> {
        let route = &self.peers.route;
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
