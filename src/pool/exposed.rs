//! Chunks that another process may have mapped.
//!
//! Every part of such a chunk is parked for good, the live ones when they are freed. So no new buffer is placed
//! there, and the chunk goes back to the driver once all of it is parked.

use std::collections::BTreeMap;

use super::Inner;
use super::parked::{Parked, Wait};
use super::placement::{Chunk, Span};

impl Inner {
    /// Takes the chunk at `base` out of service for good.
    pub(super) fn expose(&self, base: usize) {
        let Some(chunk) = self.chunks.lock().held.get_mut(base).and_then(|held| {
            let is_new = !std::mem::replace(&mut held.exposed, true);
            is_new.then_some(held.chunk())
        }) else {
            return;
        };
        // Other threads may be carrying parts between lanes. A marked part keeps its bounds, so it counts once.
        let mut marked = BTreeMap::new();
        loop {
            marked.extend(self.mark_parts(chunk).into_iter().map(|span| (span.offset, span.units)));
            if marked.values().sum::<u32>() == chunk.units || !self.is_serving(chunk) {
                return;
            }
            std::thread::yield_now();
        }
    }

    /// False only if the exported buffer was freed meanwhile, and its chunk has gone or is about to.
    fn is_serving(&self, chunk: Chunk) -> bool {
        let chunks = self.chunks.lock();
        chunks.held.get(chunk.base).is_some_and(|held| held.chunk() == chunk)
            && chunks.leaving.iter().all(|(span, _)| span.chunk != chunk)
    }

    /// Marks the parts of a chunk that are in a lane or parked, and lists them.
    fn mark_parts(&self, chunk: Chunk) -> Vec<Span> {
        let mut marked = Vec::new();
        for lane in self.all_lanes() {
            let mut state = lane.lock_settled();
            let mut free = Vec::new();
            for (block, is_free) in state.heap.blocks_of(chunk.number) {
                let span = state.heap.span(block);
                if is_free {
                    free.push(state.heap.remove(block));
                } else if let Some(extras) = state.extras_mut(span.address()) {
                    extras.wait_for(Wait::Importers);
                    marked.push(span);
                }
            }
            drop(state);
            free.into_iter().for_each(|span| _ = self.give(span, &lane, vec![Wait::Importers]));
        }
        for parked in self.parked.lock().iter_mut().filter(|parked| parked.span.chunk == chunk) {
            if !parked.is_exposed() {
                parked.waits.push(Wait::Importers);
            }
            marked.push(parked.span);
        }
        marked
    }

    /// Releases the chunks that are wholly among `parked` and that our own GPU work has finished with, and parks
    /// the rest again.
    #[cold]
    pub(super) fn release_exposed(&self, mut parked: Vec<Parked>) {
        let context = self.context();
        let is_finished = |part: &Parked| {
            part.waits.iter().all(|wait| matches!(wait, Wait::Importers) || wait.is_over(context))
                && part.lane.lock().timeline.poll(context, part.span.stamp)
        };
        parked.sort_by_key(|part| part.span.chunk.number);
        let finished: Vec<_> = (parked.chunk_by(|a, b| a.span.chunk == b.span.chunk))
            .filter(|parts| {
                parts.iter().map(|part| part.span.units).sum::<u32>() == parts[0].span.chunk.units
            })
            .filter(|parts| parts.iter().all(is_finished))
            .map(|parts| parts[0].span.chunk)
            .collect();
        parked.retain(|part| !finished.contains(&part.span.chunk));
        self.parked.lock().append(&mut parked);
        for span in finished.into_iter().map(Span::whole) {
            {
                let mut chunks = self.chunks.lock();
                chunks.serving -= span.bytes();
                chunks.in_flight += 1;
            }
            self.release(span);
            self.chunks.lock().in_flight -= 1;
        }
    }
}
