//! A symmetric heap in the session's pool. The thread that has the wire makes its collective calls, and any frees.

use std::ops::Deref;

use dunnage::{Buffer, Group, Heap};

use crate::session::Session;
use crate::watchdog::step;

pub const HEAP_CHUNKS: &str = "heap chunks made and released";

pub struct Symmetric(Heap);

impl Symmetric {
    pub fn new(session: &Session) -> Self {
        let peer = &session.site.peer;
        Self(Heap::new(&Group::new(&session.pool, peer.rank, 2, peer.all_gather()).unwrap()).unwrap())
    }

    /// Rank 0 asks for less, and must get as much as rank 1.
    pub fn take(&self, session: &Session, bytes: usize) -> Buffer<u8> {
        let asked = if session.site.peer.rank == 0 { bytes / 2 } else { bytes };
        let buffer = session.rooms.blocking("a heap's allocation", || self.alloc(asked).unwrap());
        assert_eq!(buffer.len(), bytes);
        buffer
    }

    /// With all threads at rest and all buffers freed.
    pub fn empty(&self, session: &Session) {
        step("in", "a heap's trim");
        session.count(HEAP_CHUNKS, self.stats().chunks as u64);
        self.trim(0).unwrap();
        assert_eq!(self.stats(), Default::default());
    }
}

impl Deref for Symmetric {
    type Target = Heap;

    fn deref(&self) -> &Heap {
        &self.0
    }
}
