//! The calls that move data between ranks, as plain data.

use super::RawComm;
use crate::sys::cuda::RawStream;

/// `ncclUint8`.
pub(super) const BYTE: i32 = 1;

/// What an [`Operation`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "nccl.h documents these")]
pub enum Verb {
    Send,
    Recv,
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
}

impl Verb {
    /// NCCL's function.
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "ncclSend",
            Self::Recv => "ncclRecv",
            Self::AllReduce => "ncclAllReduce",
            Self::Broadcast => "ncclBroadcast",
            Self::Reduce => "ncclReduce",
            Self::AllGather => "ncclAllGather",
            Self::ReduceScatter => "ncclReduceScatter",
            Self::AllToAll => "ncclAlltoAll",
            Self::Gather => "ncclGather",
            Self::Scatter => "ncclScatter",
        }
    }

    /// Whether its function takes a reduction.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether its function takes a peer or a root.
    pub fn has_peer(self) -> bool {
        matches!(
            self,
            Self::Send | Self::Recv | Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }
}

/// One call's arguments. Those that its function does not take are ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Operation {
    /// Which function it is.
    pub verb: Verb,
    /// The send buffer.
    pub from: usize,
    /// The receive buffer.
    pub to: usize,
    /// The elements in one rank's block.
    pub count: usize,
    /// The `ncclDataType_t`.
    pub datatype: i32,
    /// The `ncclRedOp_t`.
    pub reduction: i32,
    /// The peer or the root.
    pub peer: i32,
    /// The communicator.
    pub comm: RawComm,
    /// The stream.
    pub stream: RawStream,
}

impl Operation {
    /// An operation on blocks of `bytes` unsigned bytes. It sums, and its peer or root is rank 0.
    pub fn new(verb: Verb, [from, to]: [usize; 2], bytes: usize, comm: RawComm, stream: RawStream) -> Self {
        Self { verb, from, to, count: bytes, datatype: BYTE, reduction: 0, peer: 0, comm, stream }
    }

    /// The bytes in one rank's block. `None` for an unknown type or an overflow.
    pub fn block(&self) -> Option<usize> {
        const SIZES: [usize; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];
        SIZES.get(self.datatype as usize)?.checked_mul(self.count)
    }

    /// How many bytes `rank` of `ranks` reads at `from`, and writes at `to`.
    pub fn extents(&self, rank: i32, ranks: i32) -> Option<[usize; 2]> {
        let (one, at_root) = (self.block()?, usize::from(rank == self.peer));
        let all = one.checked_mul(ranks as usize)?;
        Some(match self.verb {
            Verb::Send => [one, 0],
            Verb::Recv => [0, one],
            Verb::AllReduce => [one, one],
            Verb::Broadcast => [one * at_root, one],
            Verb::Reduce => [one, one * at_root],
            Verb::AllGather => [one, all],
            Verb::ReduceScatter => [all, one],
            Verb::AllToAll => [all, all],
            Verb::Gather => [one, all * at_root],
            Verb::Scatter => [all * at_root, one],
        })
    }
}
