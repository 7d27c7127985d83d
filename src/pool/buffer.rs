//! A typed buffer that frees itself.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::bound::Binding;
use super::calls::{self, On};
use super::executor::Executor;
use super::{AllocOptions, Inner, Pool, Tenant};
use crate::registrar::{CpuMapping, Gdrcopy};
use crate::sys::AsStream;
use crate::{Error, Result};

/// What a buffer keeps alive, and is freed through.
pub(super) enum Keeper {
    Pool(Arc<Inner>),
    Stream(Arc<Binding>),
}

impl Keeper {
    #[inline]
    pub(super) fn pool(&self) -> &Arc<Inner> {
        match self {
            Self::Pool(pool) => pool,
            Self::Stream(binding) => &binding.pool,
        }
    }

    #[inline]
    pub(super) fn executor(&self) -> &Arc<Executor> {
        match self {
            Self::Pool(pool) => &pool.executor,
            Self::Stream(binding) => &binding.executor,
        }
    }
}

/// `len` elements of GPU memory from a [`Pool`] or a [`Heap`](crate::Heap), which it keeps alive.
///
/// Dropping a buffer from a [`BoundStream`](crate::BoundStream) frees it in that stream's order. Dropping any other is
/// **blocking**: use [`free_on`](Self::free_on) to avoid that.
pub struct Buffer<T> {
    /// Zero when empty. Kernel launches read it in place.
    pub(super) address: usize,
    len: usize,
    pub(super) keeper: Keeper,
    _elements: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    #[inline]
    pub(super) fn new(
        keeper: Keeper,
        len: usize,
        options: &AllocOptions,
        on: Option<On<'_>>,
    ) -> Result<Self> {
        let Some(bytes) = len.checked_mul(size_of::<T>()) else {
            return Err(Error::invalid(format!(
                "{len} elements of {} bytes overflow the address space. Check the length.",
                size_of::<T>()
            )));
        };
        let address = calls::alloc(keeper.executor(), bytes, align_of::<T>(), options, on)?;
        Ok(Self { address, len, keeper, _elements: PhantomData })
    }
}

impl<T> Buffer<T> {
    /// One that a [`Tenant`] of the pool's runtime has cut.
    pub(crate) fn of_tenant(pool: &Pool, address: usize, len: usize) -> Self {
        Self { address, len, keeper: Keeper::Pool(pool.0.clone()), _elements: PhantomData }
    }

    /// Its GPU address; zero if it is empty.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its GPU address as a pointer, for C libraries.
    pub fn as_ptr(&self) -> *mut T {
        self.address as *mut T
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Its pool.
    pub fn pool(&self) -> Pool {
        Pool(self.keeper.pool().clone())
    }

    /// See [`Pool::mark_used`].
    pub fn mark_used(&self, stream: impl AsStream) -> Result<()> {
        calls::mark_used(self.keeper.executor(), self.address, stream.as_stream())
    }

    /// See [`Pool::tie_to_graph`].
    pub fn tie_to_graph(&self, stream: impl AsStream) -> Result<()> {
        calls::tie_to_graph(self.keeper.executor(), self.address, stream.as_stream())
    }

    /// Maps the buffer for the CPU, pinning it if need be.
    pub fn map<'a>(&'a mut self, gdrcopy: &'a Gdrcopy) -> Result<CpuMapping<'a>> {
        // SAFETY: the mapping borrows the buffer, which cannot be freed meanwhile.
        unsafe { gdrcopy.map(self.address, self.bytes()) }
    }

    /// Frees it as dropping does, and reports what went wrong.
    pub fn free(mut self) -> Result<()> {
        self.end(None)
    }

    /// Frees it in the order of `stream`, as [`Pool::free_raw_on`] does.
    pub fn free_on(mut self, stream: impl AsStream) -> Result<()> {
        self.end(Some(On::bare(stream.as_stream())))
    }

    /// Frees it without waiting, as [`Pool::free_raw_finished`] does.
    ///
    /// # Safety
    /// No GPU work that uses the buffer is still queued or running.
    pub unsafe fn free_finished(mut self) -> Result<()> {
        calls::free_finished(self.keeper.executor(), self.address).map(|()| self.address = 0)
    }

    /// Gives up ownership. Free the address through the pool, which you keep alive.
    #[must_use = "the memory is leaked unless the address is freed"]
    pub fn into_raw(mut self) -> usize {
        std::mem::take(&mut self.address)
    }

    /// If freeing fails, the memory is set aside until the pool next waits for the context.
    #[inline]
    fn end(&mut self, on: Option<On<'_>>) -> Result<()> {
        let address = std::mem::take(&mut self.address);
        let pool = self.keeper.executor();
        let result = match (on, &self.keeper) {
            _ if address == 0 => Ok(()),
            (Some(on), _) => calls::free_on(pool, address, on),
            (None, Keeper::Stream(binding)) => calls::free_on(pool, address, binding.on()),
            (None, Keeper::Pool(_)) => calls::free(pool, address),
        };
        result.inspect_err(|_| drop(calls::abandon(pool, address)))
    }
}

impl<T> Drop for Buffer<T> {
    #[inline]
    fn drop(&mut self) {
        match self.end(None) {
            Ok(()) | Err(Error::Forked) => {}
            Err(error) => tracing::warn!(%error, "could not free a buffer"),
        }
    }
}

/// A buffer that cannot be freed by its address, as C programs are handed that too.
pub(crate) struct Claimed(Buffer<u8>);

impl Claimed {
    pub(crate) fn new(buffer: Buffer<u8>) -> Result<Self> {
        buffer.keeper.executor().lock().notes_mut(buffer.address)?.is_claimed = true;
        Ok(Self(buffer))
    }

    /// From now on, frees and marks of its addresses go to `tenant`, which is kept until this is dropped.
    pub(crate) fn sublet(&self, tenant: Arc<dyn Tenant>) {
        self.keeper.executor().tenants.add(self.address..self.address + self.bytes(), tenant);
    }
}

impl std::ops::Deref for Claimed {
    type Target = Buffer<u8>;

    fn deref(&self) -> &Buffer<u8> {
        &self.0
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        if !crate::sys::forked() {
            self.keeper.executor().tenants.remove(self.address);
            let _ =
                self.keeper.executor().lock().notes_mut(self.address).map(|notes| notes.is_claimed = false);
        }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>({} at {:#x})", std::any::type_name::<T>(), self.len, self.address)
    }
}
