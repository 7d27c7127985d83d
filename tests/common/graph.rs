//! Captured graphs that destroy themselves.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use dunnage::sys::cuda::{RawGraph, RawGraphExec, abi};
use dunnage::sys::{AsStream, Context};

use super::Rig;

pub struct Graph {
    context: Context,
    pub raw: RawGraph,
}

pub struct Executable {
    context: Context,
    pub raw: RawGraphExec,
}

impl Rig {
    /// Captures what `body` queues on `stream` in global mode, and asserts that the capture stayed valid.
    pub fn capture(&self, stream: impl AsStream, body: impl FnOnce()) -> Graph {
        self.capture_in(abi::MODE_GLOBAL, stream, body)
    }

    pub fn capture_in(&self, mode: i32, stream: impl AsStream, body: impl FnOnce()) -> Graph {
        // SAFETY: the stream is borrowed.
        self.on_stream(&stream, |raw| unsafe { self.cuda.begin_capture(raw, mode) }).unwrap();
        // A capture that a panic left open would fail the tests that follow.
        let outcome = catch_unwind(AssertUnwindSafe(body));
        let _current = self.context.enter().unwrap();
        // SAFETY: the stream is borrowed.
        let ended = unsafe { self.cuda.end_capture(stream.as_stream().raw()) };
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        Graph { context: self.context.clone(), raw: ended.expect("the capture stays valid") }
    }
}

impl Graph {
    pub fn instantiate(&self) -> Executable {
        let _current = self.context.enter().unwrap();
        // SAFETY: we own the graph.
        let raw = unsafe { self.context.cuda().graph_instantiate(self.raw) }.unwrap();
        Executable { context: self.context.clone(), raw }
    }

    /// Queues one launch, through an executable that is destroyed at once.
    pub fn launch(&self, stream: impl AsStream) {
        self.instantiate().launch(stream);
    }
}

impl Executable {
    pub fn launch(&self, stream: impl AsStream) {
        let _current = self.context.enter().unwrap();
        // SAFETY: we own the executable, and the stream is borrowed.
        unsafe { self.context.cuda().graph_launch(self.raw, stream.as_stream().raw()) }.unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: we own the graph.
        let _ = unsafe { self.context.cuda().graph_destroy(self.raw) };
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: we own the executable.
        let _ = unsafe { self.context.cuda().graph_exec_destroy(self.raw) };
    }
}
