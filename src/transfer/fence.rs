//! Ordering between streams and what ignores them: a NIC, MPI, another process.

use std::sync::atomic::{Ordering, fence};

use super::engine::capturing;
use crate::sys::cuda::abi;
use crate::sys::{AsStream, Capture, Context, Event, RelaxedCapture, StreamRef};
use crate::{Device, Result};

/// A release fence that can be polled: it has passed once all that its stream had queued is visible to a reader
/// outside the stream.
#[derive(Debug)]
pub struct Fence(Event);

impl Fence {
    /// Queues a fence on `stream`. A default stream is that of `device`; a capturing one is refused.
    pub fn release(device: &Device, stream: impl AsStream) -> Result<Self> {
        let stream = stream.as_stream();
        device.check_running(stream)?;
        Self::in_context(&Context::of_stream(device.context(), stream)?, stream)
    }

    /// `context` is the stream's.
    pub(super) fn in_context(context: &Context, stream: StreamRef<'_>) -> Result<Self> {
        let event = Event::new(context)?;
        event.record_again(stream)?;
        Ok(Self(event))
    }

    /// Whether it has passed. This never waits.
    pub fn has_passed(&self) -> Result<bool> {
        self.0.is_finished()
    }

    /// Waits until it has passed.
    pub fn wait(&self) -> Result<()> {
        self.0.synchronize()
    }
}

impl Device {
    fn check_running(&self, stream: StreamRef<'_>) -> Result<()> {
        self.context().check()?;
        if stream.capture(self.context())? == Capture::None { Ok(()) } else { Err(capturing()) }
    }

    /// Waits until all that `stream` has queued is visible to a reader outside the stream. Call it before handing
    /// GPU memory to a NIC or to MPI.
    ///
    /// It waits for no other stream, but for those that CUDA itself puts before this one: the legacy default
    /// stream and streams made without the non-blocking flag follow each other. A capturing stream is refused.
    pub fn fence_release(&self, stream: impl AsStream) -> Result<()> {
        let stream = stream.as_stream();
        self.check_running(stream)?;
        let _relaxed = RelaxedCapture::new(&**self.context().cuda())?;
        stream.synchronize(self.context())
    }

    /// Makes what a NIC or the CPU has finished writing visible to this device's later kernels. It waits for no
    /// kernel, and says whether the device needed a flush.
    pub fn fence_acquire(&self) -> Result<bool> {
        let _current = self.context().enter()?;
        fence(Ordering::SeqCst);
        // A device that offers no flush orders outside writes when work is next submitted.
        let flush = self.gpu.attribute(abi::ATTRIBUTE_RDMA_WRITES_ORDERING)? < abi::ORDERING_OWNER
            && self.gpu.attribute(abi::ATTRIBUTE_RDMA_FLUSH_OPTIONS)? & abi::FLUSH_OPTION_HOST != 0;
        if flush {
            self.context().cuda().flush_rdma_writes(abi::ORDERING_OWNER)?;
        }
        Ok(flush)
    }
}
