//! A context that we hold, and a guard that makes it current for a while.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cuda::{Cuda, CudaError, RawContext, RawStream, abi};
use super::{forked, not_forked};
use crate::{Error, Result};

/// A shared hold on one CUDA context. It notices when the device is reset.
#[derive(Clone)]
pub struct Context(Arc<Held>);

struct Held {
    cuda: Arc<dyn Cuda>,
    raw: RawContext,
    id: u64,
    ordinal: i32,
    /// A hook saw it being reset or destroyed.
    ended: AtomicBool,
    /// What keeps a borrowed context alive. `None` for a primary context that we retained.
    keeper: Option<Keeper>,
}

type Keeper = Box<dyn Any + Send + Sync>;

/// A context that we made.
struct Created {
    cuda: Arc<dyn Cuda>,
    raw: RawContext,
}

impl Drop for Created {
    fn drop(&mut self) {
        // SAFETY: we own the context, and all that was made in it held it.
        let _ = unsafe { self.cuda.context_destroy(self.raw) };
    }
}

impl Context {
    /// Retains the primary context of a device, the one that the CUDA runtime uses.
    #[doc(hidden)]
    pub fn primary(cuda: &Arc<dyn Cuda>, ordinal: usize) -> Result<Self> {
        not_forked()?;
        let count = cuda.device_count()? as usize;
        if ordinal >= count {
            return Err(Error::NoDevice { ordinal: ordinal as i64, count });
        }
        let ordinal = ordinal as i32;
        let raw = cuda.primary_retain(ordinal)?;
        // SAFETY: the context was retained just above.
        match unsafe { cuda.context_id(raw) } {
            Ok(id) => Ok(Self::hold(cuda, raw, id, ordinal, None)),
            Err(error) => {
                // SAFETY: this undoes our own retain.
                let _ = unsafe { cuda.primary_release(ordinal) };
                Err(error.into())
            }
        }
    }

    /// Uses a context that someone else made. `keeper` is dropped when dunnage has finished with it.
    ///
    /// # Safety
    /// `raw` is a context of `cuda` that is not destroyed while `keeper` lives.
    #[doc(hidden)]
    pub unsafe fn borrowed(
        cuda: &Arc<dyn Cuda>,
        raw: RawContext,
        keeper: impl Any + Send + Sync,
    ) -> Result<Self> {
        not_forked()?;
        // SAFETY: the caller vouches for `raw`.
        let (id, _current) = unsafe { (cuda.context_id(raw)?, Current::set(&**cuda, raw)?) };
        let ordinal = cuda.context_device()?;
        Ok(Self::hold(cuda, raw, id, ordinal, Some(Box::new(keeper))))
    }

    /// The same primary context, which now ends when others have released it. Its handle stays valid then, and every
    /// use checks by its id that it still is the same.
    pub(crate) fn without_hold(self) -> Self {
        Self::hold(self.cuda(), self.0.raw, self.0.id, self.0.ordinal, Some(Box::new(())))
    }

    fn hold(cuda: &Arc<dyn Cuda>, raw: RawContext, id: u64, ordinal: i32, keeper: Option<Keeper>) -> Self {
        Self(Arc::new(Held { cuda: cuda.clone(), raw, id, ordinal, ended: AtomicBool::new(false), keeper }))
    }

    /// Makes a context that will only copy, with no room for kernels' stacks, heap or output.
    pub(crate) fn for_copies(cuda: &Arc<dyn Cuda>, ordinal: usize) -> Result<Self> {
        not_forked()?;
        let created = Created { raw: cuda.context_create(ordinal as i32, 0)?, cuda: cuda.clone() };
        cuda.context_pop()?;
        // SAFETY: the keeper is what destroys the context.
        let context = unsafe { Self::borrowed(cuda, created.raw, created) }?;
        {
            let _current = context.enter()?;
            for limit in [abi::LIMIT_STACK, abi::LIMIT_PRINTF_FIFO, abi::LIMIT_MALLOC_HEAP] {
                cuda.context_set_limit(limit, 0)?;
            }
        }
        Ok(context)
    }

    /// The context that `stream` belongs to. A default stream is that of `ours`.
    pub(crate) fn of_stream(ours: &Self, stream: super::StreamRef<'_>) -> Result<Self> {
        match stream.owner(ours)? {
            owner if owner == ours.raw() => Ok(ours.clone()),
            // SAFETY: a live stream has a live context, and every later use checks by its id that it still is one.
            owner => unsafe { Self::borrowed(ours.cuda(), owner, ()) },
        }
    }

    /// The driver.
    #[inline]
    #[doc(hidden)]
    pub fn cuda(&self) -> &Arc<dyn Cuda> {
        &self.0.cuda
    }

    /// The `CUcontext`.
    pub fn raw(&self) -> RawContext {
        self.0.raw
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal as usize
    }

    /// What was given to [`borrowed`](Self::borrowed), if it is a `T`.
    #[doc(hidden)]
    pub fn keeper<T: Any>(&self) -> Option<&T> {
        self.0.keeper.as_ref()?.downcast_ref()
    }

    /// Fails if the context's streams, events and `cuMemAlloc` memory are gone: after a reset, a fork, or the
    /// driver's shutdown.
    pub fn check(&self) -> Result<()> {
        not_forked()?;
        self.not_ended()?;
        // SAFETY: the handle of a context that we hold stays valid, also across a reset.
        match unsafe { self.0.cuda.context_id(self.0.raw) } {
            Ok(id) if id == self.0.id => Ok(()),
            Err(error) if !ends_context(error) => Err(error.into()),
            _ => Err(Error::ContextLost { ordinal: self.ordinal() }),
        }
    }

    pub(crate) fn note_end(&self) {
        self.0.ended.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.0.ended.load(Ordering::Relaxed)
    }

    /// As `check`, for the ends that a hook saw. It calls no driver.
    #[inline]
    pub(super) fn not_ended(&self) -> Result<()> {
        match self.has_ended() {
            true => Err(Error::ContextLost { ordinal: self.ordinal() }),
            false => Ok(()),
        }
    }

    /// Whether the context is known to be gone, so that nothing can be running in it.
    pub fn is_lost(&self) -> bool {
        matches!(self.check(), Err(Error::ContextLost { .. } | Error::Forked))
    }

    /// Makes the context current on this thread until the guard is dropped.
    pub fn enter(&self) -> Result<Current<'_>> {
        self.check()?;
        // SAFETY: the context was live just above.
        unsafe { Current::set(&*self.0.cuda, self.0.raw) }
    }

    /// Whether `current`, which is this thread's context, is a green context that is part of this one.
    #[inline]
    pub(super) fn has_green(&self, current: RawContext) -> bool {
        let cuda = &self.0.cuda;
        if current == self.0.raw
            || current == RawContext::default()
            || cuda.context_device() != Ok(self.0.ordinal)
        {
            return false;
        }
        // SAFETY: default streams need only a current context.
        unsafe {
            // While a blocking stream is being captured, asking about the legacy stream would break that capture.
            // Only a green context refuses the question about its per-thread stream.
            match cuda.capture_status(RawStream::LEGACY) {
                Ok(_) => cuda.stream_primary(RawStream::LEGACY) == Ok(Some(self.0.raw)),
                Err(_) => cuda
                    .stream_primary(RawStream::PER_THREAD)
                    .map_or_else(|it| it.code == CudaError::INVALID_HANDLE, |it| it == Some(self.0.raw)),
            }
        }
    }

    /// Waits for all work in the context, its green contexts' too. A lost context has none. This breaks any graph
    /// capture in it.
    pub fn synchronize(&self) -> Result<()> {
        match self.enter() {
            Ok(_current) => Ok(self.0.cuda.context_synchronize()?),
            Err(Error::ContextLost { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// As `synchronize`, and it leaves captures valid. Of the driver's calls only a free, in relaxed mode, does both.
    pub(crate) fn wait_beside_captures(&self) -> Result<()> {
        let _current = match self.enter() {
            Err(Error::ContextLost { .. }) => return Ok(()),
            current => current?,
        };
        let _relaxed = super::RelaxedCapture::new(&*self.0.cuda)?;
        // SAFETY: nothing else knows of the allocation.
        Ok(unsafe { self.0.cuda.free(self.0.cuda.alloc(1)?) }?)
    }

    /// The free and total bytes of the device.
    pub fn memory_info(&self) -> Result<(usize, usize)> {
        let _current = self.enter()?;
        Ok(self.0.cuda.memory_info()?)
    }
}

fn ends_context(error: CudaError) -> bool {
    [CudaError::DEINITIALIZED, CudaError::CONTEXT_IS_DESTROYED, CudaError::INVALID_CONTEXT]
        .contains(&error.code)
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context(device {})", self.0.ordinal)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if forked() {
            std::mem::forget(self.keeper.take());
        } else if self.keeper.is_none() {
            // SAFETY: this undoes our own retain, which a reset leaves in place.
            let _ = unsafe { self.cuda.primary_release(self.ordinal) };
        }
    }
}

/// Puts back the thread's previous context when dropped, whatever was made current meanwhile.
#[must_use = "the context is current only while this lives"]
pub struct Current<'a> {
    cuda: &'a dyn Cuda,
    previous: RawContext,
    _this_thread: PhantomData<*const ()>,
}

impl<'a> Current<'a> {
    /// # Safety
    /// `context` is a live context of `cuda`.
    pub(crate) unsafe fn set(cuda: &'a dyn Cuda, context: RawContext) -> Result<Self> {
        let previous = cuda.context_current()?;
        if previous != context {
            // SAFETY: the caller vouches for `context`.
            unsafe { cuda.context_set_current(context) }?;
        }
        Ok(Self { cuda, previous, _this_thread: PhantomData })
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        if self.cuda.context_current() != Ok(self.previous) {
            // SAFETY: it was current on this thread when the guard was made, or is null.
            let _ = unsafe { self.cuda.context_set_current(self.previous) };
        }
    }
}
