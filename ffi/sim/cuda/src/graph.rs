//! Captures, graphs and user objects.

use std::sync::Arc;

use dunnage::sys::cuda::{RawGraph, RawGraphExec, RawStream, abi};
use dunnage::sys::{Cuda, CudaError};

use crate::export::{Code, Outcome, given, put, put_optional, valid};
use crate::stream::Callback;

/// A `CUuserObject` is an `Arc` of this.
struct UserObject {
    destroy: unsafe extern "C" fn(usize),
    data: usize,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the program gave this destructor and its argument.
        unsafe { (self.destroy)(self.data) }
    }
}

unsafe fn retain(object: *const UserObject, count: u32) -> Outcome {
    given(object).map(|_| (0..count).for_each(|_| Arc::increment_strong_count(object)))
}

unsafe fn release(object: *const UserObject, count: u32) -> Outcome {
    valid(!object.is_null()).map(|()| (0..count).for_each(|_| Arc::decrement_strong_count(object)))
}

/// The simulator's graphs have no nodes to show, so a capture has no dependencies.
unsafe fn describe(
    cuda: &dyn Cuda,
    stream: RawStream,
    status: *mut i32,
    id: *mut u64,
    graph: *mut RawGraph,
    count: *mut usize,
) -> Outcome {
    let Some(capture) = cuda.capture_info(stream)? else {
        return put(status, || cuda.capture_status(stream));
    };
    put(status, || Ok(abi::CAPTURE_ACTIVE))?;
    put_optional(id, capture.id).and(put_optional(graph, capture.graph)).and(put_optional(count, 0))
}

exports! { |cuda, null|
    fn cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: RawStream, out: *mut i32) {
        put(out, || cuda.capture_status(null.or(stream)))
    }
    fn cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2_ptsz(
        stream: RawStream, status: *mut i32, id: *mut u64, graph: *mut RawGraph, nodes: usize, count: *mut usize
    ) {
        describe(cuda, null.or(stream), status, id, graph, count)
    }
    fn cuStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3_ptsz(
        stream: RawStream, status: *mut i32, id: *mut u64, graph: *mut RawGraph, nodes: usize, edges: usize, count: *mut usize
    ) {
        describe(cuda, null.or(stream), status, id, graph, count)
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut i32) { put(mode, || cuda.exchange_capture_mode(*mode)) }
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: RawStream, mode: i32) {
        cuda.begin_capture(null.or(stream), mode)
    }
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: RawStream, out: *mut RawGraph) {
        put(out, || cuda.end_capture(null.or(stream)))
    }

    fn cuGraphInstantiateWithFlags(out: *mut RawGraphExec, graph: RawGraph, flags: u64) { put(out, || cuda.graph_instantiate(graph)) }
    fn cuGraphLaunch | cuGraphLaunch_ptsz(executable: RawGraphExec, stream: RawStream) { cuda.graph_launch(executable, null.or(stream)) }
    fn cuGraphDestroy(graph: RawGraph) { cuda.graph_destroy(graph) }
    fn cuGraphExecDestroy(executable: RawGraphExec) { cuda.graph_exec_destroy(executable) }

    fn cuUserObjectCreate(out: *mut *const UserObject, data: usize, destroy: Callback, count: u32, flags: u32) {
        let destroy = destroy.filter(|_| count > 0).ok_or(Code(CudaError::INVALID_VALUE))?;
        put(out, || Ok(Arc::into_raw(Arc::new(UserObject { destroy, data })))).and_then(|()| retain(*out, count - 1))
    }
    fn cuUserObjectRetain(object: *const UserObject, count: u32) { retain(object, count) }
    fn cuUserObjectRelease(object: *const UserObject, count: u32) { release(object, count) }
    fn cuGraphRetainUserObject(graph: RawGraph, object: *const UserObject, count: u32, flags: u32) {
        let held = retain(object, 1).map(|()| Arc::from_raw(object))?;
        cuda.graph_on_death(graph, Box::new(move || drop(held)))?;
        release(object, if flags & abi::USER_OBJECT_MOVE != 0 { count } else { 0 })
    }
}
