//! What a decomposition library does for one rank: pack, exchange through NCCL, unpack.

use std::sync::Barrier;

use anyhow::{Result, ensure};
use dunnage::{Buffer, Group, Heap, Routes};

use crate::bindings::ranks::{self, Communicator};
use crate::bindings::{Piece, Queue, Strided};
use crate::grid::{Axis, Block, Complex, Decomposition};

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
    queue: Queue,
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
        let queue = Queue::new(group.pool().device().context())?;
        Ok(Self { decomposition, rank, row, column, everyone, queue, workspace, heap, routes })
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
        let route = if peers.len() > 1 { route } else { Route::Send };
        let queued = self.exchange(route, comm, [&sends, &receives], place, slot);
        queued.unwrap_or_else(|error| ranks::abort(self.rank, &error));
        self.meet()?;
        receives.iter().try_for_each(|piece| self.copy(&piece.block, piece, &output))?;
        self.queue.finish()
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
            Strided { address: *address, width: width * ELEMENT, height, origin: [x * ELEMENT, y, z] }
        };
        let [width, height, depth] = part.shape();
        // SAFETY: `part` lies within both arrays, whose buffers wait for the GPU when they are dropped.
        unsafe { self.queue.copy_3d(side(to), side(from), [width * ELEMENT, height, depth]) }
    }

    /// Piece `n` goes to, and comes from, rank `n` of the communicator, in which this rank is number `place`.
    fn exchange(
        &self,
        route: Route,
        comm: &Communicator,
        pieces: [&[Array]; 2],
        place: usize,
        slot: usize,
    ) -> Result<()> {
        let [sends, receives]: [Vec<Piece>; 2] =
            pieces.map(|side| side.iter().map(|it| (it.address, it.block.points() * ELEMENT)).collect());
        // SAFETY: only this thread uses the communicator, and on every rank the workspace has a slot for each peer.
        unsafe {
            match route {
                Route::Send => self.queue.send(comm, &sends, &receives),
                // The heap gives our slot the same offset on every rank.
                Route::Put => {
                    self.queue.put(comm, &sends, self.heap.window(receives[place].0, &comm.registrar)?)
                }
                // It moves whole slots, as all blocks must have one size.
                Route::Alltoall => self.queue.all_to_all(comm, [sends[0].0, receives[0].0], slot),
            }
        }
    }

    /// Waits until every rank has come here and its work has finished.
    pub fn meet(&self) -> Result<()> {
        self.queue.finish()?;
        self.everyone.wait();
        Ok(())
    }
}
