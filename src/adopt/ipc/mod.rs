//! Legacy IPC for VMM memory, which the driver refuses.
//!
//! A handle names a socket of the exporter, and a mapping there. The importer fetches a descriptor of that mapping's
//! memory over the socket, and maps all of it. The exporter keeps nothing for a handle, so the memory goes back to the
//! driver once it has been freed and the importers have closed it.
//!
//! MPI closes a peer's freed memory only when new memory takes its address, so under this flag pools keep no released
//! addresses out of use. The memory reports its device's primary context, and that it is capable of legacy IPC. Memory
//! with fabric handles does not claim the latter, because UCX then has a way that also works between nodes. NCCL is
//! told the truth. Setting `SYNC_MEMOPS` on it sets that for the whole context, which needs CUDA 12.1.
#![forbid(unsafe_code)]

mod exporter;
mod importer;

use bytemuck::{Pod, Zeroable};
pub(super) use exporter::{Exporter, Mapped};
pub(super) use importer::Importer;

use crate::memory::socket::Name;

/// A later layout gets another.
const MAGIC: [u8; 8] = *b"dunnage\x01";

/// What an importer sends to get a descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
struct Voucher {
    base: usize,
    buffer_id: u64,
    /// A keyed hash of the two, so that memory which was never exported cannot be asked for.
    proof: u64,
}

/// A `CUipcMemHandle` of ours. It is the same every time, as MPI compares handles to keep its imports.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Handle {
    magic: [u8; 8],
    socket: Name,
    voucher: Voucher,
    /// The size of the mapping, and where in it the importer's pointer goes.
    bytes: usize,
    offset: usize,
}

impl Handle {
    /// False for one of the driver's own.
    pub(super) fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }
}
