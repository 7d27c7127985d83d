//! Every allocator behind one interface, each on one stream.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use dunnage::sys::Stream;
use dunnage::sys::cuda::RawStream;
use dunnage::{BoundStream, Device, Pool};

use crate::common::{Shim, text};

pub const BOUND: &str = "dunnage, bound stream";
pub const BARE: &str = "dunnage, bare handle";
pub const TORCH: PeerKind = PeerKind { name: "PyTorch caching allocator", shim: "torch" };
pub const PEERS: [PeerKind; 4] = [
    TORCH,
    PeerKind { name: "cudaMallocAsync", shim: "malloc_async" },
    PeerKind { name: "RMM pool", shim: "rmm_pool" },
    PeerKind { name: "RMM arena", shim: "rmm_arena" },
];

/// An allocator and the stream that it is used on. Workloads are compiled for each, so ours is called directly
/// and a peer through one function pointer.
pub trait Allocator: Send {
    fn alloc(&self, bytes: usize) -> Result<usize>;

    /// # Safety
    /// `alloc(bytes)` gave `address`, and it is freed once.
    unsafe fn free(&self, address: usize, bytes: usize) -> Result<()>;
}

pub fn stream(device: &Device) -> Result<Arc<Stream>> {
    Ok(Arc::new(Stream::new(device.context())?))
}

impl Allocator for BoundStream {
    #[inline]
    fn alloc(&self, bytes: usize) -> Result<usize> {
        Ok(self.alloc_raw(bytes)?)
    }

    #[inline]
    unsafe fn free(&self, address: usize, _: usize) -> Result<()> {
        // SAFETY: the buffer is live, and no work uses it.
        Ok(unsafe { self.free_raw(address) }?)
    }
}

/// A pool that is given a stream handle with each call.
pub struct Bare<'a>(pub &'a Pool, pub Arc<Stream>);

impl Allocator for Bare<'_> {
    #[inline]
    fn alloc(&self, bytes: usize) -> Result<usize> {
        Ok(self.0.alloc_raw_on(bytes, &self.1)?)
    }

    #[inline]
    unsafe fn free(&self, address: usize, _: usize) -> Result<()> {
        // SAFETY: the buffer is live, and no work uses it.
        Ok(unsafe { self.0.free_raw_on(address, &self.1) }?)
    }
}

/// Does nothing, to show what the benchmark's own loop costs.
pub struct Empty;

impl Allocator for Empty {
    #[inline]
    fn alloc(&self, bytes: usize) -> Result<usize> {
        Ok(std::hint::black_box(bytes))
    }

    #[inline]
    unsafe fn free(&self, address: usize, _: usize) -> Result<()> {
        std::hint::black_box(address);
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct PeerKind {
    pub name: &'static str,
    shim: &'static str,
}

/// Another library's allocator, through the interface of benches/peers/allocator.hpp.
pub struct Peer {
    pub shim: Shim,
    handle: *mut c_void,
    error: extern "C" fn() -> *const c_char,
    destroy: unsafe extern "C" fn(*mut c_void) -> bool,
    alloc: unsafe extern "C" fn(*mut c_void, usize, RawStream, &mut usize) -> bool,
    free: unsafe extern "C" fn(*mut c_void, usize, usize, RawStream) -> bool,
    /// They outlive the allocator, which may keep their handles.
    streams: Vec<Stream>,
}

// SAFETY: each of these allocators may be called from any number of threads.
unsafe impl Sync for Peer {}

impl Peer {
    /// An allocator with `streams` streams of its own, which may reserve `capacity` bytes ahead.
    pub fn new(kind: PeerKind, device: &Device, capacity: usize, streams: usize) -> Result<Self> {
        ensure!(!device.context().cuda().is_simulated(), "it needs a GPU");
        let shim = Shim::open(kind.shim)?;
        let streams = (0..streams).map(|_| Stream::new(device.context())).collect::<Result<_, _>>()?;
        // SAFETY: the types are those of allocator.hpp.
        unsafe {
            let create: extern "C" fn(usize, &mut *mut c_void) -> bool = shim.function("peer_create")?;
            let mut peer = Self {
                handle: std::ptr::null_mut(),
                error: shim.function("peer_error")?,
                destroy: shim.function("peer_destroy")?,
                alloc: shim.function("peer_alloc")?,
                free: shim.function("peer_free")?,
                shim,
                streams,
            };
            let created = create(capacity, &mut peer.handle);
            peer.check(created).map(|()| peer)
        }
    }

    #[inline]
    fn check(&self, succeeded: bool) -> Result<()> {
        // SAFETY: the shim keeps this thread's last message.
        if succeeded { Ok(()) } else { Err(anyhow!(unsafe { text((self.error)()) })) }
    }

    pub fn on(&self, stream: usize) -> PeerStream<'_> {
        PeerStream(self, self.streams[stream].raw())
    }

    /// The most that it has held since it was made. Only PyTorch's shim says.
    pub fn peak_reserved(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the type is that of torch.cpp, and the handle is live.
        self.check(unsafe {
            let peak: unsafe extern "C" fn(*mut c_void, &mut usize) -> bool =
                self.shim.function("peer_peak_reserved")?;
            peak(self.handle, &mut bytes)
        })?;
        Ok(bytes)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: the handle is ours or null, and nothing borrows it any more.
        if let Err(error) = self.check(unsafe { (self.destroy)(self.handle) }) {
            eprintln!("a peer could not give its memory back: {error}");
        }
    }
}

pub struct PeerStream<'a>(&'a Peer, RawStream);

impl Allocator for PeerStream<'_> {
    #[inline]
    fn alloc(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the peer owns the handle and the stream.
        self.0.check(unsafe { (self.0.alloc)(self.0.handle, bytes, self.1, &mut address) })?;
        Ok(address)
    }

    #[inline]
    unsafe fn free(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the peer owns the handle and the stream, and the caller vouches for the buffer.
        self.0.check(unsafe { (self.0.free)(self.0.handle, address, bytes, self.1) })
    }
}

/// Steps that each free what is in a slot, and then allocate for it unless the size is zero. The sizes that are freed
/// are noted ahead, as keeping them in the slots would crowd the allocator out of the CPU's caches.
pub struct Steps<Size> {
    slots: usize,
    changes: Vec<(u32, Size)>,
    freed: Vec<Size>,
}

impl<Size: Copy + Default> Steps<Size> {
    pub fn new(slots: usize, changes: Vec<(u32, Size)>) -> Self {
        let mut sizes = vec![Size::default(); slots];
        let freed = changes.iter().map(|&(slot, bytes)| std::mem::replace(&mut sizes[slot as usize], bytes));
        Self { slots, freed: freed.collect(), changes }
    }
}

/// Numbered buffers of one allocator, on their way through the steps. Those still live at the end are freed.
pub struct Slots<'a, A: Allocator, Size: Copy + Into<u64>> {
    allocator: A,
    /// An empty slot's is zero.
    addresses: Vec<usize>,
    steps: &'a Steps<Size>,
    done: usize,
}

impl<'a, A: Allocator, Size: Copy + Into<u64>> Slots<'a, A, Size> {
    pub fn new(allocator: A, steps: &'a Steps<Size>) -> Self {
        Self { allocator, addresses: vec![0; steps.slots], steps, done: 0 }
    }

    /// Takes the next `count` steps.
    pub fn advance(&mut self, count: usize) -> Result<()> {
        let Steps { changes, freed, .. } = self.steps;
        for (&(slot, bytes), &freed) in changes[self.done..][..count].iter().zip(&freed[self.done..]) {
            let address = &mut self.addresses[slot as usize];
            if *address != 0 {
                // SAFETY: the slot held the only record of this buffer.
                unsafe { self.allocator.free(std::mem::take(address), freed.into() as usize) }?;
            }
            if bytes.into() != 0 {
                *address = self.allocator.alloc(bytes.into() as usize)?;
            }
            self.done += 1;
        }
        Ok(())
    }
}

impl<A: Allocator, Size: Copy + Into<u64>> Drop for Slots<'_, A, Size> {
    fn drop(&mut self) {
        for &(slot, bytes) in self.steps.changes[..self.done].iter().rev() {
            let address = std::mem::take(&mut self.addresses[slot as usize]);
            // SAFETY: the last step on a slot made the buffer that is in it.
            let freed =
                (address != 0).then(|| unsafe { self.allocator.free(address, bytes.into() as usize) });
            if let Some(Err(error)) = freed {
                return eprintln!("a buffer could not be freed: {error:#}");
            }
        }
    }
}
