//! Options for a workspace.

use std::sync::Arc;

use crate::registrar::CommRef;
use crate::{Group, Nccl, Result};

/// Whose memory a rank wants mapped.
#[derive(Debug, Clone)]
pub(super) enum Wanted {
    All,
    /// Sorted.
    Only(Vec<usize>),
}

/// Options for a [`Workspace`](crate::Workspace). All ranks pass the same ones, but for the capacity, the lists of
/// peers and which communicators they name.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct WorkspaceOptions {
    pub(super) label: Option<Arc<str>>,
    pub(super) capacity: usize,
    pub(super) comms: Vec<CommRef>,
    pub(super) window: Option<CommRef>,
    pub(super) peers: Option<Wanted>,
    pub(super) require_window: bool,
    pub(super) require_peers: bool,
    pub(super) require_fabric: bool,
    /// The chunk has just the size that is asked for, even without a window, as it may get one later.
    pub(super) is_exact: bool,
}

impl WorkspaceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What reports call the workspace. Ranks compare labels, which catches allocations in a different order.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Takes room for `bytes` at once, so that resizing up to that never moves the workspace.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = bytes;
        self
    }

    /// Registers the workspace with one more communicator, until that registrar is closed or the workspace freed.
    pub fn register(mut self, nccl: &Nccl) -> Self {
        self.comms.push(CommRef::new(nccl));
        self
    }

    /// Makes the workspace a symmetric window of a communicator, all of whose ranks are in the group. The workspace
    /// then holds a lease on that registrar.
    pub fn window(mut self, nccl: &Nccl) -> Self {
        self.window = Some(CommRef::new(nccl));
        self
    }

    /// Maps the workspaces of those of `ranks` that this rank can reach. The list may be empty.
    pub fn peers(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        ranks.dedup();
        self.peers = Some(Wanted::Only(ranks));
        self
    }

    /// Maps the workspaces of all ranks that this rank can reach.
    pub fn all_peers(mut self) -> Self {
        self.peers = Some(Wanted::All);
        self
    }

    /// Fails where NCCL has no windows, instead of [reporting](crate::Workspace::window_fallback) that.
    pub fn require_window(mut self, require: bool) -> Self {
        self.require_window = require;
        self
    }

    /// Fails if any rank cannot reach a peer it asked for, instead of [reporting](crate::Workspace::peer_fallback) that.
    pub fn require_peers(mut self, require: bool) -> Self {
        self.require_peers = require;
        self
    }

    /// Fails unless the ranks agree on fabric handles, instead of [reporting](crate::Workspace::fabric_fallback) that.
    pub fn require_fabric(mut self, require: bool) -> Self {
        self.require_fabric = require;
        self
    }

    pub(super) fn check_peers(&self, group: &Group) -> Result<()> {
        match &self.peers {
            Some(Wanted::Only(ranks)) => ranks.iter().try_for_each(|&rank| group.check_rank(rank)),
            _ => Ok(()),
        }
    }
}
