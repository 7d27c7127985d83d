//! What a decomposition library does for one rank: pack, exchange through NCCL, unpack.

use std::sync::Barrier;

use anyhow::{Result, ensure};
use dunnage::sys::cuda::abi::{Copy3d, Copy3dSide};
use dunnage::sys::nccl::Signals;
use dunnage::{Buffer, Context, Group, Heap, Routes, Stream};

use crate::grid::{Axis, Block, Complex, Decomposition};
use crate::ranks::{self, Communicator};

const ELEMENT: usize = size_of::<Complex>();

/// How the packed blocks get to the other ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Route {
    /// ncclSend and ncclRecv, on registered memory
    Send,
    /// ncclPutSignal, into the peers' windows
    Put,
    /// ncclAlltoAll by the copy engines, with uneven blocks padded
    Alltoall,
}

/// One rank's means of transposing.
pub struct Plan<'a> {
    decomposition: Decomposition,
    rank: usize,
    row: &'a Communicator,
    column: &'a Communicator,
    everyone: &'a Barrier,
    context: Context,
    stream: Stream,
    /// What is sent, and what is received. Each has a slot for every rank of a row or a column.
    pub workspace: [Buffer<Complex>; 2],
    heap: Heap,
    /// Those of the row and the column, if they have another rank.
    routes: Vec<Routes>,
}

/// A block of points that is stored without gaps at an address.
struct Array {
    address: usize,
    block: Block,
}

impl<'a> Plan<'a> {
    pub fn new(
        group: &Group,
        decomposition: Decomposition,
        [row, column]: &'a [Communicator; 2],
        everyone: &'a Barrier,
    ) -> Result<Self> {
        let heap = Heap::new(group)?;
        heap.add_window(&row.registrar)?;
        heap.add_window(&column.registrar)?;
        // Registered with both, in a window of each, and at the same offsets on all ranks.
        let points = decomposition.largest_exchange();
        let workspace = [heap.alloc(points)?, heap.alloc(points)?];

        let sides = [(row, decomposition.columns), (column, decomposition.rows)];
        let routes = sides.iter().filter(|side| side.1 > 1).map(|side| heap.routes(&side.0.registrar));
        let (routes, rank) = (routes.collect::<Result<_, _>>()?, group.rank());
        let context = group.pool().device().context().clone();
        let stream = Stream::new(&context)?;
        Ok(Self { decomposition, rank, row, column, everyone, context, stream, workspace, heap, routes })
    }

    /// Why a route cannot be taken. All ranks get the same answer. Sending always works, if need be by copying.
    pub fn why_not(&self, route: Route) -> Option<&str> {
        self.routes.iter().find_map(|routes| match route {
            Route::Send => None,
            Route::Put => routes.why_not_put.as_deref(),
            Route::Alltoall => routes.why_not_copy_engine.as_deref(),
        })
    }

    /// Turns the pencil along `from` in `input` into the one along `to` in `output`. Every rank calls this.
    pub fn transpose(
        &mut self,
        route: Route,
        (from, input): (Axis, &Buffer<Complex>),
        (to, output): (Axis, &mut Buffer<Complex>),
    ) -> Result<()> {
        let grid = &self.decomposition;
        let (comm, peers) = match (from, to) {
            (Axis::X, Axis::Y) | (Axis::Y, Axis::X) => (self.column, grid.column_of(self.rank)),
            (Axis::Y, Axis::Z) | (Axis::Z, Axis::Y) => (self.row, grid.row_of(self.rank)),
            _ => anyhow::bail!("there is no direct transpose from {from:?} to {to:?}"),
        };
        let (input, output) = (self.pencil(from, input)?, self.pencil(to, output)?);
        let slot = grid.largest_block(from, to) * ELEMENT;
        let sends =
            self.pieces(0, slot, peers.iter().map(|&peer| grid.pencil(peer, to).overlap(&input.block)));
        let receives =
            self.pieces(1, slot, peers.iter().map(|&peer| grid.pencil(peer, from).overlap(&output.block)));
        let place = peers.partition_point(|&peer| peer < self.rank);

        sends.iter().try_for_each(|piece| self.copy(&piece.block, &input, piece))?;
        // Ranks here may share one context. Anything that waits for it, such as a free or the loading of a
        // copy kernel, would wait for a peer's NCCL kernel that is waiting for us. So they meet on both sides
        // of the exchange, and do nothing else in between. Ranks with a GPU each need neither meeting.
        self.meet()?;
        let queued = match route {
            Route::Put if peers.len() > 1 => self.put(comm, &sends, receives[place].address),
            Route::Alltoall if peers.len() > 1 => self.all_to_all(comm, slot),
            _ => self.send(comm, &sends, &receives),
        };
        queued.unwrap_or_else(|error| ranks::abort(self.rank, &error));
        self.meet()?;
        receives.iter().try_for_each(|piece| self.copy(&piece.block, piece, &output))?;
        Ok(self.stream.synchronize()?)
    }

    fn pencil(&self, axis: Axis, buffer: &Buffer<Complex>) -> Result<Array> {
        let block = self.decomposition.pencil(self.rank, axis);
        ensure!(buffer.len() >= block.points(), "the buffer is too small for the {axis:?} pencil");
        Ok(Array { address: buffer.address(), block })
    }

    /// Gives each block a slot of `slot` bytes in one of the workspace's buffers.
    fn pieces(&self, buffer: usize, slot: usize, blocks: impl Iterator<Item = Block>) -> Vec<Array> {
        let addresses = (self.workspace[buffer].address()..).step_by(slot);
        blocks.zip(addresses).map(|(block, address)| Array { address, block }).collect()
    }

    /// Queues a strided copy of the points of `part`, which both arrays hold.
    fn copy(&self, part: &Block, from: &Array, to: &Array) -> Result<()> {
        let side = |Array { address, block }: &Array| {
            let [x, y, z] = std::array::from_fn(|axis| part.0[axis].start - block.0[axis].start);
            let [width, height, _] = block.shape();
            Copy3dSide::new(*address, width * ELEMENT, height, [x * ELEMENT, y, z])
        };
        let [width, height, depth] = part.shape();
        let copy = Copy3d { from: side(from), to: side(to), width_bytes: width * ELEMENT, height, depth };
        // SAFETY: `part` lies within both arrays, whose buffers wait for the GPU when they are dropped.
        Ok(unsafe { self.context.cuda().copy_3d_async(&copy, self.stream.raw()) }?)
    }

    /// Piece `n` goes to, and comes from, rank `n` of the communicator.
    fn send(
        &self,
        Communicator { api, raw, .. }: &Communicator,
        sends: &[Array],
        receives: &[Array],
    ) -> Result<()> {
        let stream = self.stream.raw();
        api.group_start()?;
        // SAFETY: only this thread uses the communicator, and the pieces lie within the workspace.
        unsafe {
            for (peer, (send, receive)) in (0..).zip(sends.iter().zip(receives)) {
                api.send(send.address, send.block.points() * ELEMENT, peer, *raw, stream)?;
                api.recv(receive.address, receive.block.points() * ELEMENT, peer, *raw, stream)?;
            }
            Ok(api.group_end()?)
        }
    }

    /// Writes piece `n` into rank `n`, in the slot that is at `our_slot` here.
    fn put(
        &self,
        Communicator { api, raw, registrar }: &Communicator,
        sends: &[Array],
        our_slot: usize,
    ) -> Result<()> {
        let (stream, target) = (self.stream.raw(), self.heap.window(our_slot, registrar)?);
        let from_all: Vec<_> = (0..sends.len() as i32).map(Signals::one).collect();
        // SAFETY: only this thread uses the communicator, and the pieces lie within the workspace on every rank.
        unsafe {
            // Nothing else holds a put back, so each rank first says that it has unpacked what came before.
            api.group_start()?;
            from_all.iter().try_for_each(|it| api.signal(it.peer, *raw, stream))?;
            api.group_end()?;
            api.wait_signals(&from_all, *raw, stream)?;

            api.group_start()?;
            for (peer, send) in (0..).zip(sends) {
                api.put_signal(send.address, send.block.points() * ELEMENT, peer, target, *raw, stream)?;
            }
            api.group_end()?;
            Ok(api.wait_signals(&from_all, *raw, stream)?)
        }
    }

    /// Moves whole slots, as all blocks must have one size.
    fn all_to_all(&self, Communicator { api, raw, .. }: &Communicator, slot: usize) -> Result<()> {
        let [from, to] = self.workspace.each_ref().map(Buffer::address);
        // SAFETY: only this thread uses the communicator, and both buffers have a slot for each of its ranks.
        Ok(unsafe { api.all_to_all(from, to, slot, *raw, self.stream.raw()) }?)
    }

    /// Waits until every rank has come here and its work has finished.
    pub fn meet(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.everyone.wait();
        Ok(())
    }
}
