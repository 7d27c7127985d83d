//! The symmetric heap.

mod failures;
mod moving;
mod placement;
mod random;
mod registrars;
mod windows;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use dunnage::{Heap, PointerInfo, Register, Stream};

use crate::job::Process;

fn heap_of(process: &Process) -> Heap {
    Heap::new(&process.group()).unwrap()
}

fn stream_of(process: &Process) -> Stream {
    Stream::new(process.pool.device().context()).unwrap()
}

/// Queues work that sets a flag, so that a test sees whether anything has waited for the stream.
fn flag_on(process: &Process, stream: &Stream) -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let (set, _current) = (flag.clone(), process.pool.device().context().enter().unwrap());
    // SAFETY: the stream is borrowed.
    unsafe { process.rig.cuda.launch_host(stream.raw(), Box::new(move || set.store(true, SeqCst))) }.unwrap();
    flag
}

/// A collective registrar whose handles count its calls, so they name a chunk on all ranks.
#[derive(Clone, Default)]
struct Counter(Arc<Mutex<Calls>>);

#[derive(Default)]
struct Calls {
    made: usize,
    live: Vec<(usize, PointerInfo)>,
    undone: Vec<usize>,
    fails: bool,
}

impl Counter {
    fn calls(&self) -> std::sync::MutexGuard<'_, Calls> {
        self.0.lock().unwrap()
    }
}

impl Register for Counter {
    fn register(&self, chunk: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        let calls = &mut *self.calls();
        calls.made += 1;
        if calls.fails {
            return Err("no luck".into());
        }
        calls.live.push((calls.made, *chunk));
        Ok(calls.made)
    }

    fn deregister(&self, base: usize, bytes: usize, handle: usize) {
        let mut calls = self.calls();
        calls.live.retain(|(known, chunk)| (*known, chunk.base, chunk.bytes) != (handle, base, bytes));
        calls.undone.push(handle);
    }
}
