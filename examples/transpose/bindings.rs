//! The calls to CUDA and NCCL, which your program would make through its own bindings.
//!
//! These go through `dunnage::sys`, so that the example also runs on the embedded simulator. That module is not part of
//! dunnage's interface, so copy nothing from this file: examples/exchange.rs shows bindings of your own.

#[path = "../common/ranks.rs"]
pub mod ranks;

use anyhow::Result;
use dunnage::sys::cuda::abi::{Copy3d, Copy3dSide};
use dunnage::sys::nccl::{Signals, UniqueId, version_text};
use dunnage::{Context, Runtime, Stream};

use ranks::Communicator;

/// An address, and a number of bytes there.
pub type Piece = (usize, usize);

/// One end of a strided copy. Widths and the x of `origin` are in bytes.
pub struct Strided {
    pub address: usize,
    pub width: usize,
    pub height: usize,
    pub origin: [usize; 3],
}

pub fn nccl_version(runtime: &Runtime) -> Result<String> {
    Ok(version_text(runtime.nccl()?.version()?))
}

pub fn unique_ids(runtime: &Runtime, count: usize) -> Result<Vec<UniqueId>> {
    (0..count).map(|_| Ok(runtime.nccl()?.unique_id()?)).collect()
}

/// A stream, and the work that can be queued on it.
///
/// # Safety
/// For each `unsafe` method, the memory that it names stays allocated until the work has finished, and no other thread is
/// using the communicator.
pub struct Queue {
    context: Context,
    stream: Stream,
}

impl Queue {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self { context: context.clone(), stream: Stream::new(context)? })
    }

    pub fn finish(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    pub unsafe fn fill(&self, (address, bytes): Piece, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { self.context.cuda().fill_async(address, value, bytes, self.stream.raw()) }?)
    }

    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { self.context.cuda().copy_async(to, from, bytes, self.stream.raw()) }?)
    }

    pub unsafe fn copy_3d(&self, to: Strided, from: Strided, shape: [usize; 3]) -> Result<()> {
        let [to, from] = [to, from].map(|it| Copy3dSide::new(it.address, it.width, it.height, it.origin));
        let [width_bytes, height, depth] = shape;
        let copy = Copy3d { from, to, width_bytes, height, depth };
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { self.context.cuda().copy_3d_async(&copy, self.stream.raw()) }?)
    }

    /// Piece `n` goes to, and comes from, rank `n` of the communicator.
    pub unsafe fn send(&self, comm: &Communicator, sends: &[Piece], receives: &[Piece]) -> Result<()> {
        let (api, stream) = (&comm.api, self.stream.raw());
        api.group_start()?;
        // SAFETY: the caller vouches for the memory and the communicator.
        unsafe {
            for (peer, (send, receive)) in (0..).zip(sends.iter().zip(receives)) {
                api.send(send.0, send.1, peer, comm.raw, stream)?;
                api.recv(receive.0, receive.1, peer, comm.raw, stream)?;
            }
            Ok(api.group_end()?)
        }
    }

    /// Writes piece `n` into rank `n`, at a window and offset.
    pub unsafe fn put(&self, comm: &Communicator, sends: &[Piece], target: (usize, usize)) -> Result<()> {
        let (api, stream) = (&comm.api, self.stream.raw());
        let from_all: Vec<_> = (0..sends.len() as i32).map(Signals::one).collect();
        // SAFETY: the caller vouches for the memory on every rank, and for the communicator.
        unsafe {
            // Nothing else holds a put back, so each rank first says that it has unpacked what came before.
            api.group_start()?;
            from_all.iter().try_for_each(|it| api.signal(it.peer, comm.raw, stream))?;
            api.group_end()?;
            api.wait_signals(&from_all, comm.raw, stream)?;

            api.group_start()?;
            for (peer, &(address, bytes)) in (0..).zip(sends) {
                api.put_signal(address, bytes, peer, target, comm.raw, stream)?;
            }
            api.group_end()?;
            Ok(api.wait_signals(&from_all, comm.raw, stream)?)
        }
    }

    /// Both buffers have `slot` bytes for each rank.
    pub unsafe fn all_to_all(&self, comm: &Communicator, [from, to]: [usize; 2], slot: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory and the communicator.
        Ok(unsafe { comm.api.all_to_all(from, to, slot, comm.raw, self.stream.raw()) }?)
    }
}
