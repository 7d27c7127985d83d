//! Streams and events.

use dunnage::sys::cuda::{RawContext, RawEvent, RawStream};
use dunnage::sys::{Cuda, CudaError};

use crate::export::{Code, Outcome, put, put_optional, require};

pub type Callback = Option<unsafe extern "C" fn(usize)>;
type StreamCallback = Option<unsafe extern "C" fn(RawStream, i32, usize)>;

unsafe fn launch_host(cuda: &dyn Cuda, stream: RawStream, function: Callback, data: usize) -> Outcome {
    let function = function.ok_or(Code(CudaError::INVALID_VALUE))?;
    Ok(cuda.launch_host(stream, Box::new(move || function(data)))?)
}

exports! { |cuda, null|
    fn cuStreamCreate(out: *mut RawStream, flags: u32) { put(out, || cuda.stream_create(flags, 0)) }
    fn cuStreamCreateWithPriority(out: *mut RawStream, flags: u32, priority: i32) { put(out, || cuda.stream_create(flags, priority)) }
    fn cuStreamDestroy_v2(stream: RawStream) { cuda.stream_destroy(stream) }
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: RawStream) { cuda.stream_synchronize(null.or(stream)) }
    fn cuStreamQuery | cuStreamQuery_ptsz(stream: RawStream) { require(cuda.stream_query(null.or(stream))?, CudaError::NOT_READY) }
    fn cuStreamGetId | cuStreamGetId_ptsz(stream: RawStream, out: *mut u64) { put(out, || cuda.stream_id(null.or(stream))) }
    fn cuStreamGetCtx | cuStreamGetCtx_ptsz(stream: RawStream, out: *mut RawContext) {
        put(out, || cuda.stream_context(null.or(stream)))
    }
    fn cuStreamGetCtx_v2 | cuStreamGetCtx_v2_ptsz(stream: RawStream, out: *mut RawContext, green: *mut usize) {
        let context = cuda.stream_context(null.or(stream))?;
        put_optional(out, context).and(put_optional(green, 0))
    }
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: RawStream, event: RawEvent, flags: u32) {
        require(flags == 0, CudaError::NOT_SUPPORTED)?;
        cuda.stream_wait(null.or(stream), event)
    }
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: RawStream, function: Callback, data: usize) {
        launch_host(cuda, null.or(stream), function, data)
    }
    fn cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz(stream: RawStream, function: Callback, data: usize, waiting: u32) {
        launch_host(cuda, null.or(stream), function, data)
    }
    fn cuStreamAddCallback | cuStreamAddCallback_ptsz(stream: RawStream, function: StreamCallback, data: usize, flags: u32) {
        let function = function.filter(|_| flags == 0).ok_or(Code(CudaError::INVALID_VALUE))?;
        cuda.add_callback(null.or(stream), Box::new(move |status| function(stream, status.map_or_else(|error| error.code, |()| 0), data)))
    }

    fn cuEventCreate(out: *mut RawEvent, flags: u32) { put(out, || cuda.event_create(flags)) }
    fn cuEventDestroy_v2(event: RawEvent) { cuda.event_destroy(event) }
    fn cuEventRecord | cuEventRecord_ptsz(event: RawEvent, stream: RawStream) { cuda.event_record(event, null.or(stream)) }
    fn cuEventQuery(event: RawEvent) { require(cuda.event_query(event)?, CudaError::NOT_READY) }
    fn cuEventSynchronize(event: RawEvent) { cuda.event_synchronize(event) }
}
