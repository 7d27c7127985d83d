//! What becomes of an operation's operands.
//!
//! NCCL hangs if one side of a transfer uses a record and the other does not, and a rank cannot know what memory its
//! peers have. So every operand is registered, or staged through a buffer that is.
//!
//! All-reduce is different. NCCL's ring and tree use records only out of place, which each rank decides for itself, so
//! registering on all ranks is not enough. Its result is therefore written through an address that has no record.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::communicator::Communicator;
use crate::sys::Capture;
use crate::sys::nccl::{Operation, Verb};
use crate::{AllocOptions, Buffer, Error, MemoryKind, Origin, Result, StreamRef};

/// What became of an operand, and why.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    /// Ours, or else another allocator's.
    Registered {
        is_served: bool,
    },
    /// The program has registered it, or put it in a window.
    Claimed,
    Staged(&'static str),
    LeftAlone(&'static str),
}

const ALL_REDUCE: Fate = Fate::LeftAlone("with records, it would hang if only some ranks were in place");

/// A copy in the order of the operation's stream.
pub(super) struct Copy {
    pub(super) to: usize,
    pub(super) from: usize,
    pub(super) bytes: usize,
}

impl Copy {
    fn unless_needless(to: usize, from: usize, bytes: usize) -> Option<Self> {
        (to != from && bytes > 0).then_some(Self { to, from, bytes })
    }
}

/// An operation as NCCL is to get it, and what must happen around it.
pub(super) struct Plan {
    pub(super) operation: Operation,
    pub(super) before: Option<Copy>,
    pub(super) after: Option<Copy>,
    stages: Vec<Buffer<u8>>,
    /// Each with the operand's bytes.
    pub(super) fates: Vec<(Fate, usize)>,
}

impl Plan {
    fn unchanged(operation: Operation) -> Self {
        Self { operation, before: None, after: None, stages: Vec::new(), fates: Vec::new() }
    }

    /// Registers and allocates what `operation` needs, and queues nothing. The caller holds the communicator's lock.
    pub(super) fn new(
        communicator: &Communicator,
        operation: Operation,
        stream: StreamRef<'_>,
    ) -> Result<Self> {
        let mut planner = Planner { communicator, stream, plan: Self::unchanged(operation) };
        // NCCL refuses an operation that has no such ranges, and moves nothing for an empty one.
        let Some([from, to]) = ranges(&operation, communicator).filter(|_| operation.count > 0) else {
            return Ok(planner.plan);
        };
        match planner.operation(from, to) {
            Ok(()) => Ok(planner.plan),
            Err(error) => planner.plan.free_stages(stream).and(Err(error)),
        }
    }

    pub(super) fn has_copies(&self) -> bool {
        self.before.is_some() || self.has_stages()
    }

    pub(super) fn has_stages(&self) -> bool {
        !self.stages.is_empty()
    }

    /// Frees them in the stream's order.
    pub(super) fn free_stages(self, stream: StreamRef<'_>) -> Result<()> {
        let outcomes: Vec<_> = self.stages.into_iter().map(|stage| stage.free_on(stream)).collect();
        outcomes.into_iter().collect()
    }
}

/// What this rank reads and writes.
fn ranges(operation: &Operation, communicator: &Communicator) -> Option<[Range<usize>; 2]> {
    let [read, written] = operation.extents(communicator.rank, communicator.ranks)?;
    let range =
        |start: usize, bytes: usize| (start != 0 || bytes == 0).then_some(start..start.checked_add(bytes)?);
    Some([range(operation.from, read)?, range(operation.to, written)?])
}

struct Planner<'a> {
    communicator: &'a Communicator,
    stream: StreamRef<'a>,
    plan: Plan,
}

impl Planner<'_> {
    fn operation(&mut self, from: Range<usize>, to: Range<usize>) -> Result<()> {
        let Operation { verb, peer, .. } = self.plan.operation;
        if matches!(verb, Verb::Send | Verb::Recv) && peer == self.communicator.rank {
            self.plan.fates.push((Fate::LeftAlone("the rank is its own peer"), from.len() + to.len()));
            return Ok(());
        }
        if verb == Verb::AllReduce {
            return self.all_reduce(from, to);
        }
        self.register_or_stage(from, to)
    }

    fn register_or_stage(&mut self, from: Range<usize>, to: Range<usize>) -> Result<()> {
        let verb = self.plan.operation.verb;
        let (source, target) = if from.start < to.end && to.start < from.end {
            // In place, one operand lies inside the other, and NCCL must go on seeing that.
            let both = from.start.min(to.start)..from.end.max(to.end);
            let start = self.cover(&both)?;
            (start + (from.start - both.start), start + (to.start - both.start))
        } else {
            (self.cover(&from)?, self.cover(&to)?)
        };
        self.plan.before = Copy::unless_needless(source, from.start, from.len());
        // In place, the root of a broadcast or a scatter writes nothing, and the program may be reading its buffer.
        let is_written = !matches!(verb, Verb::Broadcast | Verb::Scatter) || !from.contains(&to.start);
        self.plan.after = Copy::unless_needless(to.start, target, to.len()).filter(|_| is_written);
        // Across nodes NCCL wants a record of a broadcast's send buffer on all ranks, though only the root's is read.
        self.plan.operation.from = if verb == Verb::Broadcast && from.is_empty() { target } else { source };
        self.plan.operation.to = target;
        Ok(())
    }

    /// Whether NCCL will register the operands by itself, and keep those records for a graph.
    fn is_registered_by_nccl(&self) -> Result<bool> {
        Ok(self.communicator.registers_in_captures
            && self.stream.capture(self.communicator.home.context())? != Capture::None)
    }

    fn all_reduce(&mut self, from: Range<usize>, to: Range<usize>) -> Result<()> {
        let is_in_place = from == to;
        if self.is_registered_by_nccl()? {
            // It would register a second address too, so all ranks have to be in place.
            self.register_or_stage(to.clone(), to)?;
            self.plan.before = Copy::unless_needless(self.plan.operation.to, from.start, from.len());
            return Ok(());
        }
        let is_claimed = self.judge(&to)? == Fate::Claimed;
        self.plan.operation.to = self.unregistered(&to)?;
        if is_in_place {
            self.plan.operation.from = self.plan.operation.to;
        } else if is_claimed {
            // The program has a record of the result, so one of ours for the source would complete the pair.
            self.plan.operation.from = self.unregistered(&from)?;
        }
        let fate = if is_claimed { Fate::Claimed } else { ALL_REDUCE };
        self.plan.fates.push((fate, to.len() + if is_in_place { 0 } else { from.len() }));
        Ok(())
    }

    /// Gives an address of an operand under which NCCL finds no record of ours.
    fn unregistered(&self, operand: &Range<usize>) -> Result<usize> {
        let Fate::Registered { .. } = self.judge(operand)? else { return Ok(operand.start) };
        let alias = self.communicator.home.aliases.acquire(operand.start, operand.len())?;
        Ok(alias.handle() + (operand.start - alias.base()))
    }

    /// Gives the registered address that NCCL is to use for an operand.
    fn cover(&mut self, operand: &Range<usize>) -> Result<usize> {
        if operand.is_empty() {
            return Ok(operand.start);
        }
        let fate = match self.judge(operand)? {
            Fate::Registered { .. } if !self.communicator.register(operand)? => {
                Fate::Staged("a graph has left NCCL a record of earlier memory at its address")
            }
            Fate::Registered { .. } if self.communicator.registrar.fallback().is_some() => {
                Fate::LeftAlone("NCCL_LOCAL_REGISTER or NCCL_CUMEM_ENABLE switches NCCL's use of records off")
            }
            fate => fate,
        };
        self.plan.fates.push((fate, operand.len()));
        let start = if matches!(fate, Fate::Staged(_)) { self.stage(operand.len())? } else { operand.start };
        if self.communicator.registrar.fallback().is_some() && self.is_registered_by_nccl()? {
            return Err(Error::invalid(
                "with NCCL_LOCAL_REGISTER=0, NCCL cannot be asked about the records that it keeps for graphs, and could \
                 move the bytes of freed memory. Unset it, or set NCCL_GRAPH_REGISTER=0.",
            ));
        }
        Ok(start)
    }

    /// Gives the address of a registered stage. One that lies under an earlier record is kept, so the next lies elsewhere.
    fn stage(&mut self, bytes: usize) -> Result<usize> {
        let mut options = AllocOptions::new();
        loop {
            let stage = self.communicator.home.stages.alloc_on_with::<u8>(bytes, self.stream, &options)?;
            let start = stage.address();
            self.plan.stages.push(stage);
            if self.communicator.register(&(start..start + bytes))? {
                return Ok(start);
            }
            options = options.dedicated(true);
        }
    }

    /// What would become of an operand.
    fn judge(&self, operand: &Range<usize>) -> Result<Fate> {
        let Communicator { registrar, home, .. } = self.communicator;
        let region = registrar.runtime().classify(operand.start)?;
        Ok(Fate::Staged(match region.kind {
            MemoryKind::Host | MemoryKind::PinnedHost | MemoryKind::HostVmm => "it is host memory",
            MemoryKind::Managed => "it is managed memory",
            MemoryKind::AsyncPool => "it is from cudaMallocAsync",
            MemoryKind::Device if region.handles.legacy_ipc => "it is cudaMalloc memory that was not served",
            MemoryKind::Device => "it is a __device__ variable, a graph's memory or an IPC import",
            MemoryKind::Vmm if region.device != Some(home.context().ordinal() as u32) => {
                "it is on another device"
            }
            MemoryKind::Vmm if !region.handles.fd || home.handles.fabric && !region.handles.fabric => {
                "it is VMM memory without the handle types that NCCL shares"
            }
            MemoryKind::Vmm if region.origin == Origin::Foreign && self.communicator.is_claimed(operand) => {
                return Ok(Fate::Claimed);
            }
            MemoryKind::Vmm if operand.end > region.range().end => "it spans several physical handles",
            MemoryKind::Vmm => return Ok(Fate::Registered { is_served: region.origin == Origin::Owned }),
        }))
    }
}
