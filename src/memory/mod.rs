//! Regions that we create, import and map.

mod descriptor;
mod quarantine;
pub(crate) mod socket;
mod source;

use std::sync::Arc;

pub use descriptor::Descriptor;
pub(crate) use descriptor::Ticket;
pub(crate) use quarantine::Quarantine;
pub(crate) use source::Source;
pub use source::{Backing, HandlePolicy};

use crate::sys::vmm::{Allocation, Mapping, Physical};

/// Regions start at a multiple of this, and their sizes are multiples of it.
pub(crate) const GRANULE: usize = 2 << 20;

/// The memory behind a region that we mapped. Dropping it gives the memory back and waits for no kernel.
pub(crate) enum Memory {
    Vmm { mapping: Mapping, physical: Physical, quarantine: Arc<Quarantine> },
    MemAlloc { _allocation: Allocation },
}

impl Memory {
    /// The physical handle of VMM memory.
    pub(crate) fn physical(&self) -> Option<&Physical> {
        match self {
            Self::Vmm { physical, .. } => Some(physical),
            Self::MemAlloc { .. } => None,
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Self::Vmm { mapping, quarantine, .. } = self
            && let Some(range) = mapping.unmap()
        {
            quarantine.admit(range);
        }
    }
}
