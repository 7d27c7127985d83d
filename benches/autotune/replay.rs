//! One rank's replay of an autotuner, with each way of getting its buffers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dunnage::sys::Stream;
use dunnage::{Device, Group, Pool, WorkspaceOptions};

use crate::ranks::Communicator;
use crate::world::{RANKS, World};

/// The input, the output and scratch.
type Buffers = [usize; 3];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Memory that is registered and has been used before: what no allocator can save.
    Ready,
    Nccl,
    NcclKept,
    Resized,
    Reserved,
}

pub struct Rank<'a> {
    pub index: usize,
    pub world: World,
    pub device: &'a Device,
    pub comm: &'a Communicator,
    pub stream: Stream,
}

/// Three buffers from `ncclMemAlloc`, each registered.
pub struct ByHand {
    buffers: Buffers,
    handles: [usize; 3],
    bytes: usize,
}

impl ByHand {
    pub fn new(Communicator { api, raw, .. }: &Communicator, bytes: usize) -> Result<Self> {
        let (mut buffers, mut handles) = ([0; 3], [0; 3]);
        for (buffer, handle) in buffers.iter_mut().zip(&mut handles) {
            *buffer = api.mem_alloc(bytes)?;
            // SAFETY: only this thread uses the communicator.
            *handle = unsafe { api.register(*raw, *buffer, bytes) }?;
        }
        Ok(Self { buffers, handles, bytes })
    }

    pub fn free(self, Communicator { api, raw, .. }: &Communicator) -> Result<()> {
        for (buffer, handle) in self.buffers.into_iter().zip(self.handles) {
            // SAFETY: both are ours, and every exchange has been waited for.
            unsafe { api.deregister(*raw, handle).and_then(|()| api.mem_free(buffer)) }?;
        }
        Ok(())
    }
}

/// One replay's clock.
struct Run<'a> {
    rank: &'a Rank<'a>,
    check: bool,
    /// The time for which both ranks had queued an exchange, and only waited for it.
    waiting: Duration,
}

impl Rank<'_> {
    fn barrier(&self) {
        self.world.all_gather(self.index, &[0], &mut [0; RANKS]);
    }

    /// The whole time of a replay from nothing back to nothing, and the part of it that is not a wait for the GPU.
    /// With `check`, the data is checked instead of the time being of use.
    pub fn replay(&self, way: Way, sizes: &[usize], ready: &ByHand, check: bool) -> Result<[Duration; 2]> {
        let mut run = Run { rank: self, check, waiting: Duration::ZERO };
        self.barrier();
        let start = Instant::now();
        match way {
            Way::Ready => sizes.iter().try_for_each(|&bytes| run.exchange(ready.buffers, bytes)),
            Way::Nccl | Way::NcclKept => run.by_hand(sizes, way == Way::NcclKept),
            Way::Resized => run.with_workspaces(sizes, 0),
            Way::Reserved => run.with_workspaces(sizes, ready.bytes),
        }?;
        self.barrier();
        let whole = start.elapsed();
        Ok([whole, whole - run.waiting])
    }
}

impl Run<'_> {
    fn by_hand(&mut self, sizes: &[usize], keep: bool) -> Result<()> {
        let (comm, mut held) = (self.rank.comm, None::<ByHand>);
        for &bytes in sizes {
            held.take_if(|held| !keep || held.bytes < bytes).map(|old| old.free(comm)).transpose()?;
            let set = held.take().map_or_else(|| ByHand::new(comm, bytes), Ok)?;
            self.exchange(held.insert(set).buffers, bytes)?;
        }
        held.map_or(Ok(()), |last| last.free(comm))
    }

    fn with_workspaces(&mut self, sizes: &[usize], capacity: usize) -> Result<()> {
        let (index, world) = (self.rank.index, self.rank.world.clone());
        let pool = Pool::new(self.rank.device)?;
        let group = Group::new(&pool, index, RANKS, move |mine, all| {
            world.all_gather(index, mine, all);
            Ok(())
        })?;
        let options = WorkspaceOptions::new().register(&self.rank.comm.registrar).capacity(capacity);
        let new = || group.alloc_with::<u8>(0, &options);
        let mut three = [new()?, new()?, new()?];
        for &bytes in sizes {
            three.iter_mut().try_for_each(|workspace| workspace.resize(bytes))?;
            self.exchange(three.each_ref().map(|workspace| workspace.address()), bytes)?;
        }
        Ok(())
    }

    /// Sends all of the input to the other rank's output. NCCL maps a buffer at the peer when it first queues it.
    fn exchange(&mut self, [input, output, _]: Buffers, bytes: usize) -> Result<()> {
        let Rank { index, comm: Communicator { api, raw, .. }, stream, device, .. } = self.rank;
        let (peer, cuda) = (1 - index, device.context().cuda());
        let mark = |rank: usize| (bytes % 101 + 1 + rank) as u8;
        // SAFETY: the buffers have that size, and the communicator and the stream are this thread's.
        unsafe {
            if self.check {
                cuda.fill_async(input, mark(*index), bytes, stream.raw())?;
            }
            self.rank.barrier();
            api.group_start()?;
            api.send(input, bytes, peer as i32, *raw, stream.raw())?;
            api.recv(output, bytes, peer as i32, *raw, stream.raw())?;
            api.group_end()?;
        }
        self.rank.barrier();
        let queued = Instant::now();
        stream.synchronize()?;
        self.rank.barrier();
        self.waiting += queued.elapsed();
        for offset in [0, bytes / 2, bytes - 1].into_iter().filter(|_| self.check) {
            let mut byte = 0u8;
            // SAFETY: one byte inside the output goes to a local.
            unsafe { cuda.copy(&raw mut byte as usize, output + offset, 1) }?;
            ensure!(byte == mark(peer), "byte {offset} of {bytes} is wrong");
        }
        Ok(())
    }
}
