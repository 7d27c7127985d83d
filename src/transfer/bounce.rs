//! A bounded pool of registered bounce buffers, and the eager protocol.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, PoisonError};

use super::span::{Known, Span};
use super::{BounceOptions, Copier, CopyOptions, Route, Source, Target};
use crate::device::{MemoryKind, PointerInfo};
use crate::sync::{Condvar, Mutex};
use crate::sys::vmm::Pinned;
use crate::sys::{forked, not_forked};
use crate::{Buffer, Device, Error, Lease, Pool, Result};

/// Buffers start at multiples of this, as a pool's do.
const ALIGNMENT: usize = 256;

/// What a [`BouncePool`] holds and has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BounceStats {
    /// The size of each buffer.
    pub buffer_bytes: usize,
    /// How many there are.
    pub buffers: usize,
    /// How many are taken.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak_in_use: usize,
    /// How often one was wanted and none was free.
    pub shortages: u64,
}

/// A fixed number of equal buffers to stage messages in. Clones are the same pool, and any thread may use it.
///
/// It never grows: when all buffers are taken, taking waits. Dropping the last of the pool and its buffers is
/// **blocking**.
#[derive(Clone)]
pub struct BouncePool(pub(super) Arc<Shared>);

enum Storage {
    Pinned { _memory: Pinned },
    Pooled { _buffer: Buffer<u8> },
}

pub(super) struct Shared {
    pub(super) copier: Copier,
    pub(super) device: Device,
    pub(super) buffer_bytes: usize,
    pub(super) depth: usize,
    timeout: std::time::Duration,
    region: PointerInfo,
    lease: Option<Lease>,
    /// Nothing else is locked or called under it.
    shelf: Mutex<Shelf>,
    returned: Condvar,
    _storage: Storage,
}

struct Shelf {
    /// The addresses of the free buffers. The one returned last goes out first, as it may still be cached.
    free: Vec<usize>,
    stats: BounceStats,
}

impl BouncePool {
    /// **Blocking.** Buffers of pinned host memory, for messages to and from `device`.
    pub fn pinned(copier: &Copier, device: &Device, options: BounceOptions) -> Result<Self> {
        Self::new(copier, device, options, |bytes| {
            let memory = Pinned::new(device.context(), bytes)?;
            Ok((memory.base(), Storage::Pinned { _memory: memory }))
        })
    }

    /// Buffers in one allocation from `pool`: device memory, for a NIC or an MPI that can reach it.
    pub fn from_pool(copier: &Copier, pool: &Pool, options: BounceOptions) -> Result<Self> {
        Self::new(copier, pool.device(), options, |bytes| {
            let buffer = pool.alloc::<u8>(bytes)?;
            Ok((buffer.address(), Storage::Pooled { _buffer: buffer }))
        })
    }

    fn new(
        copier: &Copier,
        device: &Device,
        options: BounceOptions,
        allocate: impl FnOnce(usize) -> Result<(usize, Storage)>,
    ) -> Result<Self> {
        let BounceOptions { buffer_bytes, buffers, depth, timeout, registrar } = options;
        copier.0.check_runtime(device.runtime(), "memory")?;
        registrar
            .iter()
            .try_for_each(|registrar| copier.0.check_runtime(registrar.runtime(), "registrar"))?;
        let depth = depth.unwrap_or((buffers / 2).saturating_sub(1).max(1));
        let total =
            buffer_bytes.checked_next_multiple_of(ALIGNMENT).and_then(|stride| stride.checked_mul(buffers));
        let Some(total) = total.filter(|&total| total > 0 && (1..=buffers).contains(&depth)) else {
            return Err(Error::invalid(format!(
                "{buffers} bounce buffers of {buffer_bytes} bytes with a depth of {depth} are not possible. Make each \
                 at least one, and the depth at most the number of buffers."
            )));
        };
        let (base, storage) = allocate(total)?;
        let free = (base..base + total).step_by(total / buffers).rev().collect();
        let stats = BounceStats { buffer_bytes, buffers, ..BounceStats::default() };
        Ok(Self(Arc::new(Shared {
            region: device.runtime().classify(base)?,
            lease: registrar.map(|registrar| registrar.acquire(base, total)).transpose()?,
            copier: copier.clone(),
            device: device.clone(),
            buffer_bytes,
            depth,
            timeout,
            shelf: Mutex::new(Shelf { free, stats }),
            returned: Condvar::new(),
            _storage: storage,
        })))
    }

    /// The size of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes
    }

    /// What it holds and has done.
    pub fn stats(&self) -> BounceStats {
        if forked() { BounceStats::default() } else { self.0.shelf.lock().stats }
    }

    /// A buffer to receive into. If none is free this waits, up to the pool's [timeout](BounceOptions::timeout).
    pub fn take(&self) -> Result<Bounce> {
        self.take_within(true)?.ok_or_else(|| {
            Error::Busy(format!(
                "all bounce buffers were still taken after {:?}. Give some back as their messages complete, or make \
                 the pool larger.",
                self.0.timeout
            ))
        })
    }

    /// A buffer, if one is free now.
    pub fn try_take(&self) -> Result<Option<Bounce>> {
        self.take_within(false)
    }

    fn take_within(&self, wait: bool) -> Result<Option<Bounce>> {
        self.0.device.context().check()?;
        let mut shelf = self.0.shelf.lock();
        shelf.stats.shortages += u64::from(shelf.free.is_empty());
        if wait {
            let woken =
                self.0.returned.wait_timeout_while(shelf, self.0.timeout, |shelf| shelf.free.is_empty());
            shelf = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        let Some(address) = shelf.free.pop() else { return Ok(None) };
        shelf.stats.in_use += 1;
        shelf.stats.peak_in_use = shelf.stats.peak_in_use.max(shelf.stats.in_use);
        Ok(Some(Bounce { pool: self.clone(), address, bytes: self.0.buffer_bytes, offset: 0, message: 0 }))
    }

    /// Takes a buffer for a whole message.
    pub(super) fn take_for(&self, bytes: usize) -> Result<Bounce> {
        if bytes > self.0.buffer_bytes {
            return Err(Error::invalid(format!(
                "a message of {bytes} bytes does not fit a bounce buffer of {}. Send it through a pipeline.",
                self.0.buffer_bytes
            )));
        }
        let mut bounce = self.take()?;
        bounce.truncate(bytes);
        Ok(bounce)
    }

    /// The sender's half of the eager protocol: a buffer that holds all of `from`, ready to send.
    pub fn pack<'a>(&self, from: impl Into<Source<'a>>, options: CopyOptions<'_>) -> Result<Bounce> {
        let from = from.into();
        let bounce = self.take_for(from.bytes())?;
        self.0.copier.0.copy(bounce.span(), from.0, options)?;
        Ok(bounce)
    }
}

impl fmt::Debug for BouncePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BouncePool({} bytes each, {})", self.0.buffer_bytes, self.0.region.kind)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.lease = None;
        // The cache takes pinned memory for foreign, and would learn only later that it is gone.
        if self.region.kind == MemoryKind::PinnedHost && !self.device.context().is_lost() {
            let _ = self.device.runtime().invalidate(self.region.base, self.region.bytes);
        }
    }
}

/// One of a [`BouncePool`]'s buffers, which no stream is using: an outside reader or writer may have it.
/// Dropping it gives it back, so keep it until that send or receive has completed.
pub struct Bounce {
    pub(super) pool: BouncePool,
    address: usize,
    bytes: usize,
    pub(super) offset: usize,
    /// The id of the receiving pipeline that handed it out, or zero.
    pub(super) message: u64,
}

impl Bounce {
    /// Its address.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The size of its message or fragment; for a buffer that was just taken, all of it.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where a pipeline's fragment lies in its message; otherwise zero.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Its [handle](Lease::handle) with the pool's [registrar](BounceOptions::registrar), if there is one.
    pub fn handle(&self) -> Option<usize> {
        self.pool.0.lease.as_ref().map(Lease::handle)
    }

    /// Shortens it to the bytes that were received. A larger size changes nothing.
    pub fn truncate(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
    }

    /// Whether it can be a slice. A reset frees pinned memory, and a forked child does not inherit it. A pool's host
    /// memory cannot: work on an earlier buffer that was freed on the wrong stream may still be writing to it.
    fn is_pinned(&self) -> bool {
        let Shared { region, device, .. } = &*self.pool.0;
        region.kind == MemoryKind::PinnedHost && !device.context().is_lost()
    }

    /// Its bytes, if its pool is [pinned](BouncePool::pinned).
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the pool keeps the memory, and no copy uses a buffer while it is handed out.
        self.is_pinned().then(|| unsafe { std::slice::from_raw_parts(self.address as _, self.bytes) })
    }

    /// Its bytes, if its pool is [pinned](BouncePool::pinned).
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `as_slice`, and it is handed out only once.
        self.is_pinned().then(|| unsafe { std::slice::from_raw_parts_mut(self.address as _, self.bytes) })
    }

    /// The receiver's half of the eager protocol: copies a range of its bytes, such as those behind your header,
    /// straight into `to`. Outside writes to the buffer are acquired first, and the copy is complete on return.
    pub fn unpack<'a>(
        &self,
        range: impl RangeBounds<usize>,
        to: impl Into<Target<'a>>,
        options: CopyOptions<'_>,
    ) -> Result<Route> {
        self.acquire()?;
        self.pool.0.copier.0.copy(to.into().0, self.span().slice(range)?, options)
    }

    /// The acquire fence, which only a buffer in device memory needs.
    pub(super) fn acquire(&self) -> Result<()> {
        not_forked()?;
        if self.pool.0.region.kind.is_device() {
            self.pool.0.device.fence_acquire()?;
        }
        Ok(())
    }

    pub(super) fn span(&self) -> Span {
        let Shared { region, device, .. } = &*self.pool.0;
        let known = if device.context().is_lost() { Known::Buffer } else { Known::Region(*region) };
        Span { address: self.address, bytes: self.bytes, known }
    }
}

impl<'a> From<&'a Bounce> for Source<'a> {
    fn from(bounce: &'a Bounce) -> Self {
        Self::new(bounce.span())
    }
}

impl<'a> From<&'a mut Bounce> for Target<'a> {
    fn from(bounce: &'a mut Bounce) -> Self {
        Self::new(bounce.span())
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        if !forked() {
            let mut shelf = self.pool.0.shelf.lock();
            shelf.free.push(self.address);
            shelf.stats.in_use -= 1;
            self.pool.0.returned.notify_one();
        }
    }
}

impl fmt::Debug for Bounce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bounce({} bytes at {:#x})", self.bytes, self.address)
    }
}
