//! What a decomposition library does for one rank: pack, exchange through NCCL, unpack.

use std::sync::Barrier;

use anyhow::{Result, ensure};
use dunnage::sys::cuda::abi::{Copy3d, Copy3dSide};
use dunnage::{Buffer, Context, Device, Pool, Stream};

use crate::grid::{Axis, Block, Complex, Decomposition};
use crate::ranks::{self, Communicator};

const ELEMENT: usize = size_of::<Complex>();

/// One rank's means of transposing.
pub struct Plan<'a> {
    decomposition: Decomposition,
    rank: usize,
    row: &'a Communicator,
    column: &'a Communicator,
    everyone: &'a Barrier,
    context: Context,
    stream: Stream,
    /// What is sent, then what is received; each half holds the largest pencil.
    pub workspace: Buffer<Complex>,
}

/// A block of points that is stored without gaps at an address.
struct Array {
    address: usize,
    block: Block,
}

impl<'a> Plan<'a> {
    pub fn new(
        device: &Device,
        decomposition: Decomposition,
        rank: usize,
        [row, column]: &'a [Communicator; 2],
        everyone: &'a Barrier,
    ) -> Result<Self> {
        let pool = Pool::new(device)?;
        pool.attach(&row.registrar)?;
        pool.attach(&column.registrar)?;
        // VMM memory that is already registered with both, and is deregistered before it is unmapped.
        let workspace = pool.alloc::<Complex>(2 * decomposition.largest_pencil(rank))?;

        let context = device.context().clone();
        let stream = Stream::new(&context)?;
        Ok(Self { decomposition, rank, row, column, everyone, context, stream, workspace })
    }

    /// Turns the pencil along `from` in `input` into the one along `to` in `output`. Every rank calls this.
    pub fn transpose(
        &mut self,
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
        let sends = self.pieces(0, peers.iter().map(|&peer| grid.pencil(peer, to).overlap(&input.block)));
        let receives =
            self.pieces(1, peers.iter().map(|&peer| grid.pencil(peer, from).overlap(&output.block)));

        sends.iter().try_for_each(|piece| self.copy(&piece.block, &input, piece))?;
        // Ranks here may share one context. Anything that waits for it, such as a free or the loading of a
        // copy kernel, would wait for a peer's NCCL kernel that is waiting for us. So they meet on both sides
        // of the exchange, and do nothing else in between. Ranks with a GPU each need neither meeting.
        self.meet()?;
        self.exchange(comm, &sends, &receives).unwrap_or_else(|error| ranks::abort(self.rank, &error));
        self.meet()?;
        receives.iter().try_for_each(|piece| self.copy(&piece.block, piece, &output))?;
        Ok(self.stream.synchronize()?)
    }

    fn pencil(&self, axis: Axis, buffer: &Buffer<Complex>) -> Result<Array> {
        let block = self.decomposition.pencil(self.rank, axis);
        ensure!(buffer.len() >= block.points(), "the buffer is too small for the {axis:?} pencil");
        Ok(Array { address: buffer.address(), block })
    }

    /// Lays the blocks end to end in one half of the workspace.
    fn pieces(&self, half: usize, blocks: impl Iterator<Item = Block>) -> Vec<Array> {
        let mut next = self.workspace.address() + half * (self.workspace.len() / 2) * ELEMENT;
        let place = |block: Block| {
            let address = next;
            next += block.points() * ELEMENT;
            Array { address, block }
        };
        blocks.map(place).collect()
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

    /// An all-to-all: piece `n` goes to, and comes from, rank `n` of the communicator.
    fn exchange(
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

    /// Waits until every rank has come here and its work has finished.
    pub fn meet(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.everyone.wait();
        Ok(())
    }
}
