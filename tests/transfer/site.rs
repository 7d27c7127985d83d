//! A runtime with a pool and a copier, and memory of every kind.

use dunnage::sim::{Profile, Sim};
use dunnage::sys::cuda::{AllocationProp, Location, RawStream, abi};
use dunnage::sys::{AsStream, Stream};
use dunnage::{
    Backing, Copier, CopierOptions, CopyOptions, Device, Pool, PoolOptions, Result, Route, Runtime, Source,
    Target,
};

use crate::common::{MIB, Rig};

pub struct Site<'a> {
    pub rig: &'a Rig,
    pub runtime: Runtime,
    pub device: Device,
    pub pool: Pool,
    pub copier: Copier,
}

pub fn sim(profile: &str) -> Rig {
    Rig::sim(profile.parse::<Profile>().unwrap())
}

/// Bytes that differ from one seed, and one offset, to the next.
pub fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut block = vec![0; bytes.min(4099)];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut all = block.repeat(bytes.div_ceil(4099));
    all.truncate(bytes);
    all
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Host,
    Pinned,
    HostPool,
    Managed,
    Malloc,
    Async,
    Pool,
    /// One reservation with a mapping for each 2 MiB.
    Seamed,
}

pub const KINDS: [Kind; 8] = {
    use Kind::*;
    [Host, Pinned, HostPool, Managed, Malloc, Async, Pool, Seamed]
};

impl Kind {
    pub fn on_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned | Self::HostPool)
    }
}

pub struct Memory<'a> {
    pub address: usize,
    free: Option<Box<dyn FnOnce() + 'a>>,
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        self.free.take().unwrap()();
    }
}

impl<'a> Site<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        Self::with(rig, |_| CopierOptions::new())
    }

    pub fn with(rig: &'a Rig, options: impl FnOnce(&Runtime) -> CopierOptions) -> Self {
        let runtime = rig.new_runtime();
        let device = runtime.device(0).unwrap();
        let copier = Copier::with_options(&runtime, options(&runtime)).unwrap();
        Self { rig, pool: Pool::new(&device).unwrap(), runtime, device, copier }
    }

    pub fn sim(&self) -> &Sim {
        self.rig.sim.as_ref().unwrap()
    }

    pub fn stream(&self) -> Stream {
        Stream::new(self.device.context()).unwrap()
    }

    pub fn is_busy(&self, stream: impl AsStream) -> bool {
        let _current = self.device.context().enter().unwrap();
        // SAFETY: the stream is borrowed.
        !unsafe { self.rig.cuda.stream_query(stream.as_stream().raw()) }.unwrap()
    }

    pub fn copy(&self, to: usize, from: usize, bytes: usize, options: CopyOptions<'_>) -> Result<Route> {
        // SAFETY: the tests pass live memory, or memory whose bounds the copier can see.
        unsafe { self.copier.copy_with(Target::raw(to, bytes), Source::raw(from, bytes), options) }
    }

    pub fn write(&self, to: usize, data: &[u8], options: CopyOptions<'_>) -> Result<Route> {
        self.copy(to, data.as_ptr() as usize, data.len(), options)
    }

    pub fn alloc(&self, kind: Kind, bytes: usize) -> Memory<'a> {
        let (rig, cuda) = (self.rig, &*self.rig.cuda);
        let _current = rig.context.enter().unwrap();
        let memory = |address: usize, free: Box<dyn FnOnce(usize) + 'a>| Memory {
            address,
            free: Some(Box::new(move || {
                let _current = rig.context.enter().unwrap();
                free(address);
            })),
        };
        let pooled = |pool: &Pool| {
            let buffer = pool.alloc::<u8>(bytes).unwrap();
            memory(buffer.address(), Box::new(|_| drop(buffer)))
        };
        // SAFETY: each address is freed once, by the call that matches its allocation.
        unsafe {
            let free = Box::new(move |address| cuda.free(address).unwrap());
            match kind {
                Kind::Host => {
                    let mut data = vec![0u8; bytes];
                    memory(data.as_mut_ptr() as usize, Box::new(|_| drop(data)))
                }
                Kind::Pinned => memory(
                    cuda.alloc_host(bytes).unwrap(),
                    Box::new(|address| cuda.free_host(address).unwrap()),
                ),
                Kind::HostPool => pooled(
                    &Pool::with_options(&self.device, PoolOptions::new().backing(Backing::HostNuma(None)))
                        .unwrap(),
                ),
                Kind::Managed => memory(cuda.alloc_managed(bytes).unwrap(), free),
                Kind::Malloc => memory(cuda.alloc(bytes).unwrap(), free),
                Kind::Async => {
                    let address = cuda.alloc_async(bytes, RawStream::LEGACY).unwrap();
                    cuda.stream_synchronize(RawStream::LEGACY).unwrap();
                    memory(address, free)
                }
                Kind::Pool => pooled(&self.pool),
                Kind::Seamed => {
                    let bytes = bytes.next_multiple_of(2 * MIB);
                    let base = cuda.address_reserve(bytes + 2 * MIB, 0, 0).unwrap();
                    let rdma = cuda.device_attribute(0, abi::ATTRIBUTE_RDMA_WITH_VMM).unwrap() != 0;
                    let prop = AllocationProp::new(Location::device(0), abi::HANDLE_POSIX_FD, rdma);
                    for address in (base..base + bytes).step_by(2 * MIB) {
                        let physical = cuda.create(2 * MIB, &prop).unwrap();
                        cuda.map(address, 2 * MIB, 0, physical).unwrap();
                        cuda.release(physical).unwrap();
                    }
                    cuda.set_access(base, bytes, &[prop.location]).unwrap();
                    let free = move |base| {
                        cuda.unmap(base, bytes).unwrap();
                        cuda.address_free(base, bytes + 2 * MIB).unwrap();
                    };
                    memory(base, Box::new(free))
                }
            }
        }
    }
}
