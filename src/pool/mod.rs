//! Buffers, cut from registered chunks.

mod appetite;
mod bound;
mod buffer;
mod calls;
#[cfg(feature = "cudarc")]
mod cudarc;
mod executor;
mod export;
mod import;
mod lane;
mod ledger;
mod live;
mod options;
pub(crate) mod placement;
mod plan;
mod registry;
mod report;
mod search;
mod spin;
mod streams;
mod tenant;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub use bound::BoundStream;
pub use buffer::Buffer;
pub(crate) use buffer::Claimed;
use bytemuck::Pod;
pub use export::{Export, ExportOptions};
pub use import::Import;
pub(crate) use live::watched_frees;
pub use options::{AllocOptions, PoolOptions};
pub(crate) use registry::Registry;
pub use report::{BufferInfo, ChunkInfo, PoolInfo, PoolSnapshot, PoolStats, Query};
pub(crate) use report::{check_invariants, snapshot_of};
pub(crate) use tenant::{After, Tenant};

use crate::memory::{HandlePolicy, Source};
use crate::sys::{AsStream, SharedStream, forked, not_forked};
use crate::{Device, Error, Registrar, Result, Runtime};
use buffer::Keeper;
use calls::On;
use executor::Executor;
use ledger::{Goal, Readiness};
use plan::{Amount, Taker};

/// How many bytes of put-off frees are worth a wait for the device.
const MOST_PUT_OFF: usize = 32 << 20;

/// GPU workspace that is registered before it is handed out. Clones are the same pool, and any thread may use it.
///
/// Only what is documented as **blocking** waits for the whole context, as `cudaFree` does, and so may break a graph
/// capture. Dropping the last of the pool, its buffers and its bound streams is blocking, and frees raw buffers,
/// unless the pool was [given up](Self::give_up).
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

/// What the user's handles share. The pool ends on the thread that drops the last of them, as other threads that look
/// into a pool hold only its executor.
struct Inner {
    executor: Arc<Executor>,
    device: Device,
    /// False once the pool is given up, and for a handle that was only made to reach a buffer's pool.
    ends_pool: AtomicBool,
    /// The bytes of the frees that were put off since one of them last waited.
    put_off: AtomicUsize,
    #[cfg(feature = "cudarc")]
    cudarc_stream: std::sync::OnceLock<Arc<::cudarc::driver::CudaStream>>,
}

impl Inner {
    fn new(executor: Arc<Executor>, device: Device, ends_pool: bool) -> Arc<Self> {
        Arc::new(Self {
            executor,
            device,
            ends_pool: ends_pool.into(),
            put_off: 0.into(),
            #[cfg(feature = "cudarc")]
            cudarc_stream: Default::default(),
        })
    }

    /// **Blocking.** Frees the buffers that are left, and gives back every chunk that no graph uses.
    fn end(&self) {
        let pool = &self.executor;
        pool.lock().give_up();
        for leak in report::buffers(pool) {
            pool.watchers.buffer_freeing(leak.address, leak.bytes);
            let label = leak.label.as_deref();
            tracing::warn!(pool = pool.id, leak.address, leak.bytes, label, "buffer was never freed");
            let _freed_by_a_watcher = calls::abandon(pool, leak.address);
        }
        self.release_all();
        pool.cache.remove_pool(pool.id);
        self.device.runtime.0.pools.end(pool);
    }

    /// **Blocking.** Gives back every chunk that no buffer or graph uses.
    fn release_all(&self) {
        let pool = &self.executor;
        if let Err(error) = self.release_all_but(0, Readiness::AfterWaiting) {
            tracing::warn!(pool = pool.id, %error, "keeping the pool's memory until its device is reset, as its GPU work could not be waited for");
        }
        // A free on another thread may be giving a chunk back. Inside a callback, this thread leaves it to that.
        let _ = pool.await_pending(pool.lock(), false);
        let _destroyed_after_unlocking = pool.lock().streams_mut().take_unused_events();
    }

    /// **Blocking.** Returns the bytes that went back to the driver.
    fn release_all_but(&self, keep: usize, by: Readiness) -> Result<usize> {
        let pool = &self.executor;
        pool.tenants.tidy();
        self.device.runtime.0.pools.tidy(true);
        if pool.lock().chunks.counts().reserved == 0 {
            return Ok(0);
        }
        let stamp = pool.synchronize()?;
        pool.lock().finish_all(stamp);
        Ok(pool.shrink(Amount::AllBut(keep), Taker::Plain, by)?.0)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if forked() {
            std::mem::forget((self.device.runtime.clone(), self.executor.clone()));
        } else if *self.ends_pool.get_mut() {
            self.end();
        } else if self.executor.lock().is_given_up() {
            self.device.runtime.0.pools.end(&self.executor);
        }
    }
}

impl Pool {
    /// A pool of VMM memory with the default options. It takes no memory until it is used.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, PoolOptions::new())
    }

    /// A pool with the given options.
    pub fn with_options(device: &Device, options: PoolOptions) -> Result<Self> {
        not_forked()?;
        let runtime = &device.runtime.0;
        runtime.pools.tidy(false);
        let options = options.or(&runtime.settings);
        let source = Source::new(
            device.gpu.clone(),
            runtime.quarantine.get(),
            options.backing.unwrap_or_default(),
            options.handles.unwrap_or_default(),
            options.peer_access.unwrap_or_default(),
        )?;
        let source = if options.is_without_fd { source.without_fd() } else { source };
        let executor = Executor::new(source, options, &runtime.cache, &runtime.pools)?;
        let inner = Inner::new(Arc::new(executor), device.clone(), true);
        runtime.pools.add(&inner);
        Ok(Self(inner))
    }

    /// A number that no other pool has.
    pub fn id(&self) -> u64 {
        self.0.executor.id
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Registers all chunks, present and future, until the registrar is detached, closed or dropped.
    ///
    /// If this fails, nothing has changed. While it is attached, growth that it cannot register fails too.
    pub fn attach(&self, registrar: &Registrar) -> Result<()> {
        if !Arc::ptr_eq(&registrar.runtime().0, &self.0.device.runtime.0) {
            return Err(Error::invalid(
                "the registrar belongs to another runtime than the pool. Make both from one.",
            ));
        }
        registrar.core().admit(&self.0.executor.source.template)?;
        self.0.executor.cache.attach(self.0.executor.id, registrar.core())
    }

    /// Undoes the registrations of all chunks with one registrar, or none if one is leased. For NCCL it is
    /// **blocking**.
    pub fn detach(&self, registrar: &Registrar) -> Result<()> {
        self.0.executor.cache.detach(self.0.executor.id, registrar.core())
    }

    /// A buffer of `len` elements with unspecified contents, ready for any stream.
    ///
    /// It is **blocking** only at the pool's limit, when the device is out of memory, or when a pool with the
    /// `MemAlloc` backing grows.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, AllocOptions::DEFAULT)
    }

    /// As [`alloc`](Self::alloc), with options.
    pub fn alloc_with<T: Pod>(&self, len: usize, options: &AllocOptions) -> Result<Buffer<T>> {
        Buffer::new(Keeper::Pool(self.0.clone()), len, options, None)
    }

    /// A buffer for work queued on `stream` from now on. Other streams must be ordered after that point.
    ///
    /// It waits, for streams alone, only at the limit or when out of memory, and never in a capture. Memory that is
    /// allocated in a capture belongs to that graph until it and its executables are gone.
    pub fn alloc_on<T: Pod>(&self, len: usize, stream: impl AsStream) -> Result<Buffer<T>> {
        self.alloc_on_with(len, stream, AllocOptions::DEFAULT)
    }

    /// As [`alloc_on`](Self::alloc_on), with options.
    pub fn alloc_on_with<T: Pod>(
        &self,
        len: usize,
        stream: impl AsStream,
        options: &AllocOptions,
    ) -> Result<Buffer<T>> {
        Buffer::new(Keeper::Pool(self.0.clone()), len, options, Some(On::bare(stream.as_stream())))
    }

    /// As [`alloc`](Self::alloc), giving an address that you free. Zero bytes give the address zero.
    pub fn alloc_raw(&self, bytes: usize) -> Result<usize> {
        self.alloc_raw_with(bytes, AllocOptions::DEFAULT)
    }

    /// As [`alloc_raw`](Self::alloc_raw), with options.
    pub fn alloc_raw_with(&self, bytes: usize, options: &AllocOptions) -> Result<usize> {
        calls::alloc(&self.0.executor, bytes, 1, options, None)
    }

    /// As [`alloc_on`](Self::alloc_on), giving an address that you free.
    #[inline]
    pub fn alloc_raw_on(&self, bytes: usize, stream: impl AsStream) -> Result<usize> {
        self.alloc_raw_on_with(bytes, stream, AllocOptions::DEFAULT)
    }

    /// As [`alloc_raw_on`](Self::alloc_raw_on), with options.
    #[inline]
    pub fn alloc_raw_on_with(
        &self,
        bytes: usize,
        stream: impl AsStream,
        options: &AllocOptions,
    ) -> Result<usize> {
        calls::alloc(&self.0.executor, bytes, 1, options, Some(On::bare(stream.as_stream())))
    }

    /// **Blocking.** Frees a buffer after all work in the context. The address zero is fine; an address that is not
    /// the start of a live buffer is an error. After any error the pool is as it was.
    ///
    /// # Safety
    /// No [`Buffer`] owns the address, and nothing uses the memory afterwards.
    pub unsafe fn free_raw(&self, address: usize) -> Result<()> {
        calls::free(&self.0.executor, address)
    }

    /// Frees a buffer after the work queued on `stream` so far, without waiting. The stream may be destroyed at once.
    ///
    /// As with `cudaFreeAsync`, that point must come after the allocation and after all use on other streams, unless
    /// those were [marked](Self::mark_used). Memory freed in a capture stays with that graph while it lives.
    ///
    /// # Safety
    /// As for [`free_raw`](Self::free_raw).
    #[inline]
    pub unsafe fn free_raw_on(&self, address: usize, stream: impl AsStream) -> Result<()> {
        calls::free_on(&self.0.executor, address, On::bare(stream.as_stream()))
    }

    /// Frees a buffer whose work you know to have finished. It waits for nothing, needs no stream, and leaves any
    /// capture valid. Its [marks](Self::mark_used), and a graph that holds it, still count.
    ///
    /// # Safety
    /// As for [`free_raw`](Self::free_raw), and all GPU work that uses the buffer has finished or was marked.
    pub unsafe fn free_raw_finished(&self, address: usize) -> Result<()> {
        calls::free_finished(&self.0.executor, address)
    }

    /// For libdunnage, whose frameworks expect what they free to be there for other allocators: as
    /// [`free_raw_on`](Self::free_raw_on), and waits until the idle chunks beyond `max_idle` are back with the driver.
    ///
    /// # Safety
    /// As for [`free_raw`](Self::free_raw).
    #[doc(hidden)]
    pub unsafe fn hand_back(&self, address: usize, stream: impl AsStream) -> Result<()> {
        calls::hand_back(&self.0.executor, address, stream.as_stream())
    }

    /// For libdunnage, whose frameworks free on a collector's thread and name no stream: as
    /// [`free_raw`](Self::free_raw), and it leaves every capture valid. The memory is set aside, and now and then a free
    /// waits for the device and makes all of that available.
    ///
    /// # Safety
    /// As for [`free_raw`](Self::free_raw).
    #[doc(hidden)]
    pub unsafe fn put_off_free(&self, address: usize) -> Result<()> {
        // Another thread may destroy the pool as soon as it has no buffers.
        let inner = self.0.clone();
        let bytes = calls::put_off_free(&inner.executor, address)?;
        if inner.put_off.fetch_add(bytes, Relaxed) + bytes >= MOST_PUT_OFF || !inner.ends_pool.load(Relaxed) {
            match calls::finish_put_off(&inner.executor) {
                Ok(()) => inner.put_off.store(0, Relaxed),
                Err(error) => {
                    tracing::debug!(pool = inner.executor.id, %error, "the next free will wait for the device")
                }
            }
        }
        Ok(())
    }

    /// Says that a further stream, of any device, uses the buffer at `address`, so that it is not reused too early.
    ///
    /// For a [bound](Self::bind) stream this covers all work queued up to the free. A bare stream may be gone by
    /// then, so this covers the work queued so far: call it after the last use. A capturing stream ties the buffer
    /// to its graph.
    pub fn mark_used(&self, address: usize, stream: impl AsStream) -> Result<()> {
        calls::mark_used(&self.0.executor, address, stream.as_stream())
    }

    /// Keeps the memory of the buffer at `address`, even after it is freed, until the graph that `stream` is
    /// capturing and all its executables are gone.
    pub fn tie_to_graph(&self, address: usize, stream: impl AsStream) -> Result<()> {
        calls::tie_to_graph(&self.0.executor, address, stream.as_stream())
    }

    /// Keeps a stream alive so that allocating and freeing on it need not ask the driver which stream it is.
    pub fn bind(&self, stream: impl AsStream + Send + Sync + 'static) -> Result<BoundStream> {
        BoundStream::new(self.0.clone(), SharedStream::new(stream))
    }

    /// Makes sure that `bytes` in one piece are free and registered, so that allocations which fit in them call
    /// neither the driver nor a registrar. That chunk stays until a trim, or until the pool is short of memory.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.0.executor.context().check()?;
        let Some(request) = AllocOptions::DEFAULT.request(bytes, 1)? else { return Ok(()) };
        search::Search::run(&self.0.executor, Goal::Reservation(request.need), Taker::Plain).map(drop)
    }

    /// **Blocking.** Gives idle chunks back to the driver until at most `keep_bytes` of them are left, and returns
    /// the bytes released. Chunks that a lease or a graph holds stay, and the [statistics](Self::stats) show them.
    pub fn trim(&self, keep_bytes: usize) -> Result<usize> {
        not_forked()?;
        let released = self.0.release_all_but(keep_bytes, Readiness::Now)?;
        self.0.executor.lock().start_anew();
        Ok(released)
    }

    /// **Blocking.** Lets go of a pool whose buffers may still be live, raw ones too. It gives back its idle chunks,
    /// keeps none from now on, and goes with the last of its buffers and clones, without blocking again.
    ///
    /// Its chunks stay registered. [`Runtime::pool_of`] finds it to free a raw buffer. A chunk whose last buffer is
    /// freed in stream order goes once that work has finished: at a later free in this pool, when any pool is made,
    /// trimmed or ended, or when memory is short.
    pub fn give_up(self) {
        if !forked() {
            self.0.ends_pool.store(false, Relaxed);
            self.0.executor.lock().give_up();
            self.0.release_all();
            self.0.device.runtime.0.pools.end(&self.0.executor);
        }
    }

    /// For libdunnage: frees the chunks of heaps that have ended, which count as live buffers. If there are any, it is
    /// **blocking**.
    #[doc(hidden)]
    pub fn free_ended_heaps(&self) {
        self.0.executor.tenants.tidy();
    }

    /// For libdunnage: whether any buffer is live. It calls no driver.
    #[doc(hidden)]
    pub fn has_buffers(&self) -> bool {
        report::has_buffers(&self.0.executor)
    }

    /// **Blocking.** Waits for every context that can use its memory.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.0.executor.synchronize().map(drop)
    }

    /// A new pool like this one, whose memory has the one handle type of `policy`.
    pub(crate) fn sibling(&self, policy: HandlePolicy) -> Result<Self> {
        let options = self.0.executor.options.clone().handles(policy);
        Self::with_options(
            self.device(),
            PoolOptions { is_without_fd: policy == HandlePolicy::Fabric, ..options },
        )
    }

    /// Gives the chunk at `base` back to the driver, if it is idle and not a reservation.
    pub(crate) fn release_chunk(&self, base: usize) {
        let pool = &self.0.executor;
        let mut ledger = pool.lock();
        let idle = Amount::ForNeighbour.choose(&ledger, Taker::Plain, Readiness::Now);
        idle.iter().find(|pieces| pieces[0].span.address() == base).and_then(|pieces| ledger.dismiss(pieces));
        drop(ledger);
        pool.release(false);
    }

    /// Runs `attempt`, which frees what it allocated if it fails. Then the chunks that it grew by go too.
    pub(crate) fn undoing_growth<T>(&self, attempt: impl FnOnce() -> Result<T>) -> Result<T> {
        let pool = &self.0.executor;
        let first = pool.lock().chunks.next_number();
        attempt().inspect_err(|_| {
            pool.lock().dismiss_from(first);
            pool.release(false);
        })
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} on device {})", self.0.executor.id, self.0.device.ordinal())
    }
}

impl Runtime {
    /// For libdunnage: the id of the pool whose chunk holds `address`, if that can be seen without a lock or a write.
    #[doc(hidden)]
    #[inline]
    pub fn pool_id_of(&self, address: usize) -> Option<u64> {
        self.0.cache.sighting(address).map(|seen| seen.pool).filter(|&pool| pool != 0)
    }

    fn executor_of(&self, address: usize) -> Result<Arc<Executor>> {
        not_forked()?;
        let seen = match self.0.cache.sighting(address) {
            Some(seen) => Some(seen),
            None => self.0.cache.live_region(address)?.map(|region| region.seen),
        };
        seen.and_then(|seen| self.0.pools.get(seen.pool)).ok_or(Error::UnknownPointer { address })
    }

    /// The pool whose chunk holds `address`, to free a buffer without knowing where it came from.
    pub fn pool_of(&self, address: usize) -> Result<Pool> {
        let executor = self.executor_of(address)?;
        let handle = self.0.pools.handle(executor.id).or_else(|| {
            // It was given up, and only raw buffers keep it.
            report::has_buffers(&executor).then(|| self.0.pools.revive(self.reach(executor)))?
        });
        handle.map(Pool).ok_or(Error::UnknownPointer { address })
    }

    /// For libdunnage: as [`pool_of`](Self::pool_of), with a handle that does not keep the pool from ending.
    #[doc(hidden)]
    pub fn reach_pool_of(&self, address: usize) -> Result<Pool> {
        Ok(Pool(self.reach(self.executor_of(address)?)))
    }

    fn reach(&self, executor: Arc<Executor>) -> Arc<Inner> {
        let device = Device { runtime: self.clone(), gpu: executor.source.gpu.clone() };
        Inner::new(executor, device, false)
    }
}
