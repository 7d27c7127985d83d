//! The copy engine's route, waited for or not.
//!
//! A default stream is that of the thread's context if that is on the memory's device, and otherwise that of the
//! primary context. A copy of up to 64 KiB may be polled for some microseconds before it is waited for, even in a
//! context that is set to block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::copier::Inner;
use super::locate::{Piece, Place};
use super::span::Span;
use super::{Copier, CopyOptions, Route, Source, Target};
use crate::device::MemoryKind;
use crate::sync::Mutex;
use crate::sys::cuda::{CudaResult, RawStream, abi};
use crate::sys::{AsStream, Cuda, CudaError, RelaxedCapture, Stream, StreamRef, forked};
use crate::{Error, Result};

/// A copy of up to this many bytes is polled this often before it is waited for, which returns a little sooner.
const SMALL: usize = 64 << 10;
const POLLS: usize = 200;

/// Waits for a stream of the current context that has one of our copies on it. Even after a failure, that copy
/// is no longer running: it may not outlive the borrows of its ends.
///
/// # Safety
/// The stream is live.
#[inline]
pub(super) unsafe fn drain(cuda: &dyn Cuda, stream: RawStream) -> CudaResult {
    // SAFETY: the caller vouches for the stream.
    let wait = || unsafe { cuda.stream_synchronize(stream) };
    // A failure that repeats is a fault of the context, in which nothing runs any more.
    wait().inspect_err(|_| _ = wait())
}

pub(super) fn capturing() -> Error {
    Error::invalid(
        "this stream is being captured, so its work does not run and cannot be waited for. Use another stream, or \
         capture cudaMemcpyAsync.",
    )
}

/// Fails, leaving the capture valid, if work queued on `stream` would not run. The driver sees to the legacy one.
#[inline]
fn not_capturing(cuda: &dyn Cuda, stream: StreamRef<'_>) -> Result<()> {
    // SAFETY: the stream is live while it is borrowed.
    if stream != StreamRef::LEGACY && unsafe { cuda.capture_status(stream.raw()) }? != abi::CAPTURE_NONE {
        return Err(capturing());
    }
    Ok(())
}

impl Inner {
    /// Runs `body` in the thread's own context if that is on `device`, and otherwise in the device's primary one.
    #[inline]
    fn on_device<T>(&self, device: u32, body: impl FnOnce(&dyn Cuda) -> Result<T>) -> Result<T> {
        let cuda = &**self.runtime.cuda();
        let _relaxed = RelaxedCapture::new(cuda)?;
        if cuda.context_device() == Ok(device as i32) {
            return body(cuda);
        }
        let gpu = self.runtime.0.cache.devices.primary(device as usize)?;
        let _current = gpu.context.enter()?;
        body(cuda)
    }

    /// Runs `body` where the default streams that order this piece are, if CUDA knows either end.
    #[inline]
    fn beside(
        &self,
        piece: &Piece,
        stream: StreamRef<'_>,
        body: impl FnOnce(&dyn Cuda) -> Result<()>,
    ) -> Result<()> {
        let anywhere = || {
            let home = piece.to.region.device.or(piece.from.region.device)?;
            Some(self.runtime.cuda().context_device().map_or(home, |current| current as u32))
        };
        let Some(device) = piece.to.gpu().or(piece.from.gpu()).or_else(anywhere) else { return Ok(()) };
        self.on_device(device, |cuda| not_capturing(cuda, stream).and_then(|()| body(cuda)))
    }

    /// Waits for the stream that a piece follows. A default stream is taken on the device at each end.
    pub(super) fn wait_for(&self, piece: &Piece, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the stream is live while it is borrowed.
        self.beside(piece, stream, |cuda| Ok(unsafe { cuda.stream_synchronize(stream.raw()) }?))
    }

    /// The source's device, if the piece goes from one device to another. They must be peers, or the driver
    /// would copy through the host.
    #[inline]
    fn other_device(&self, piece: &Piece) -> Result<Option<u32>> {
        let Some((to, from)) = piece.to.gpu().zip(piece.from.gpu()).filter(|(to, from)| to != from) else {
            return Ok(None);
        };
        if !self.runtime.cuda().can_access_peer(to as i32, from as i32)? {
            return Err(Error::Unsupported {
                what: "a copy between two devices was asked for",
                cause: format!(
                    "device {to} cannot reach the memory of device {from}, so it would go through the host"
                ),
                remedy: "Check `nvidia-smi topo -p2p r`, or make two copies through a pinned buffer.",
            });
        }
        Ok(Some(from))
    }

    /// Queues a piece, whose `source` is as `other_device` gave it. VMM memory is mapped for its own device alone unless
    /// its maker asked for more, so between two devices only a peer copy is sure to reach both ends.
    ///
    /// # Safety
    /// Both ends stay alive until the stream has finished the copy.
    #[inline]
    unsafe fn queue(&self, piece: &Piece, source: Option<u32>, stream: StreamRef<'_>) -> Result<()> {
        let (cuda, Piece { to, from, bytes }) = (self.runtime.cuda(), piece);
        let has_vmm = [to, from].iter().any(|end| end.region.kind == MemoryKind::Vmm);
        let Some((target, source)) = to.gpu().zip(source).filter(|_| has_vmm) else {
            // SAFETY: the stream is borrowed, and the caller vouches for the ends.
            return Ok(unsafe { cuda.copy_async(to.address, from.address, *bytes, stream.raw()) }?);
        };
        let devices = &self.runtime.0.cache.devices;
        let (target, source) = (devices.primary(target as usize)?, devices.primary(source as usize)?);
        let (to, from) = ((to.address, target.context.raw()), (from.address, source.context.raw()));
        // SAFETY: as above, and we hold both contexts.
        Ok(unsafe { cuda.copy_peer_async(to, from, *bytes, stream.raw()) }?)
    }

    /// Copies on a new stream, which follows no other. It may still meet their copies in the hardware's queues.
    pub(super) fn copy_on_own_stream(&self, piece: &Piece) -> Result<()> {
        let Piece { to, from, .. } = piece;
        let device = to.gpu().or(from.gpu()).or(to.region.device).or(from.region.device).unwrap_or(0);
        let gpu = self.runtime.0.cache.devices.primary(device as usize)?;
        let _current = gpu.context.enter()?;
        self.copy_by_engine(piece, Stream::new(&gpu.context)?.as_stream())
    }

    #[inline]
    pub(super) fn copy_by_engine(&self, piece: &Piece, stream: StreamRef<'_>) -> Result<()> {
        let source = self.other_device(piece)?;
        if let Some(source) = source.filter(|_| stream.raw().is_default()) {
            self.on_device(source, |cuda| {
                not_capturing(cuda, stream)?;
                // SAFETY: a default stream is always live.
                Ok(unsafe { cuda.stream_synchronize(stream.raw()) }?)
            })?;
        }
        self.beside(piece, stream, |cuda| {
            // SAFETY: the stream is borrowed, and the copy ends before the borrows of its ends do.
            unsafe {
                self.queue(piece, source, stream)?;
                Ok(drain(cuda, stream.raw())?)
            }
        })
    }

    /// The usual case of `copy`: ends that were met before, on the thread's own device. The smallest copy takes 6 µs,
    /// so it is counted while it runs. `None` if it has done nothing.
    #[inline(always)]
    pub(super) fn copy_at_once(&self, to: &Span, from: &Span, stream: StreamRef<'_>) -> Option<CudaResult> {
        let (cuda, bytes) = (&**self.runtime.cuda(), from.bytes);
        if forked() || !(1..=to.bytes.min(to.address.abs_diff(from.address))).contains(&bytes) {
            return None;
        }
        let (device, wants_gdrcopy) = match (self.recognise(to, bytes)?, self.recognise(from, bytes)?) {
            (Place::Gpu(device), Place::Cpu) => (device, self.mapped.prefers(bytes, false)),
            (Place::Cpu, Place::Gpu(device)) => (device, self.mapped.prefers(bytes, true)),
            (Place::Gpu(device), Place::Gpu(source)) if source == device => (device, false),
            _ => return None,
        };
        let is_usual = !(wants_gdrcopy && self.mapped.is_open())
            && (self.has_one_device || cuda.context_device() == Ok(device as i32))
            && not_capturing(cuda, stream).is_ok();
        let _relaxed = is_usual.then(|| RelaxedCapture::new(cuda))?.ok()?;
        // SAFETY: the stream is borrowed, and the copy ends before the borrows of its ends do.
        match unsafe { cuda.copy_async(to.address, from.address, bytes, stream.raw()) } {
            Err(CudaError { code: CudaError::INVALID_CONTEXT | CudaError::CONTEXT_IS_DESTROYED, .. }) => {
                return None;
            }
            Err(error) => return Some(Err(error)),
            Ok(()) => self.counters.count(Route::CopyEngine, bytes),
        };
        if wants_gdrcopy {
            self.fell_back();
        }
        // SAFETY: the stream is borrowed.
        let finished = unsafe {
            let is_done = bytes <= SMALL && (0..POLLS).any(|_| cuda.stream_query(stream.raw()) == Ok(true));
            if is_done { Ok(()) } else { drain(cuda, stream.raw()) }
        };
        Some(finished.inspect_err(|_| self.counters.uncount(Route::CopyEngine, bytes)))
    }

    /// Queues a checked copy, and then runs `then` in the same context. If anything fails, what was queued is
    /// waited for.
    ///
    /// # Safety
    /// Both ends stay alive until the stream has finished the copy.
    pub(super) unsafe fn enqueue(
        &self,
        whole: Piece,
        stream: StreamRef<'_>,
        then: impl FnOnce(&dyn Cuda) -> Result<()>,
    ) -> Result<()> {
        self.beside(&whole, stream, |cuda| {
            let queued = self.split(whole, |piece| {
                let source = self.other_device(piece)?;
                // SAFETY: the stream is borrowed, and the caller vouches for the ends.
                unsafe { self.queue(piece, source, stream) }?;
                Ok(self.counters.count(Route::CopyEngine, piece.bytes))
            });
            // SAFETY: the stream is borrowed.
            queued.and_then(|_| then(cuda)).inspect_err(|_| _ = unsafe { drain(cuda, stream.raw()) })
        })
    }
}

impl Copier {
    /// Queues a copy on `stream`, and calls `done` exactly once: when the copy has finished, or with the error
    /// that stopped it, however early. From then on neither end is in use.
    ///
    /// `done` runs on the driver's callback thread, or on this one before the call returns if nothing was left
    /// queued: after an early error, for zero bytes, or between two host ends. Later work on the stream waits for
    /// it. The driver blocks this call on plain host memory, as it does `cudaMemcpyAsync`.
    ///
    /// # Safety
    /// Both ends stay valid, as if still borrowed, until `done` is called. `done` makes no CUDA call, whether itself,
    /// through dunnage or by dropping what it captured.
    pub unsafe fn copy_async<'a>(
        &self,
        to: impl Into<Target<'a>>,
        from: impl Into<Source<'a>>,
        stream: impl AsStream,
        done: impl FnOnce(Result<Route>) + Send + 'static,
    ) {
        let (copier, stream) = (&self.0, stream.as_stream());
        let done = Arc::new(Mutex::new(Some(done)));
        let finish = move |result| {
            let done = done.lock().take();
            if catch_unwind(AssertUnwindSafe(|| done.map(|done| done(result)))).is_err() {
                tracing::warn!("a copy's completion callback panicked");
            }
        };
        let whole = match copier.plan(to.into().0, from.into().0) {
            Ok(Some(whole)) if !whole.on_host() => whole,
            plan => return finish(plan.and_then(|plan| copier.run(plan, CopyOptions::after(&stream)))),
        };
        let later = finish.clone();
        let callback = Box::new(move |status: CudaResult| {
            later(status.map(|()| Route::CopyEngine).map_err(Error::from))
        });
        // SAFETY: the stream is borrowed, and the caller keeps both ends until the callback that follows the copy.
        let queued =
            unsafe { copier.enqueue(whole, stream, |cuda| Ok(cuda.add_callback(stream.raw(), callback)?)) };
        if let Err(error) = queued {
            finish(Err(error));
        }
    }
}
