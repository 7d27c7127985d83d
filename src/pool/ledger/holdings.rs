//! Which lane has which addresses. Memory enters and leaves a lane only through here.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::pool::lane::{Lane, LaneId};
use crate::pool::placement::{BlockId, Run, Span};

/// One run of a lane's heap.
#[derive(Debug, Clone, Copy)]
pub(in crate::pool) struct Holding {
    pub(in crate::pool) end: usize,
    pub(in crate::pool) lane: LaneId,
    pub(in crate::pool) run: Run,
}

/// By the address where each starts.
#[derive(Default)]
pub(in crate::pool) struct Holdings(BTreeMap<usize, Holding>);

impl Holdings {
    /// The holding around `address`, with its start.
    pub(in crate::pool) fn at(&self, address: usize) -> Option<(usize, Holding)> {
        let (&start, &holding) = self.0.range(..=address).next_back()?;
        (address < holding.end).then_some((start, holding))
    }

    /// Those that start in `range`, each with its start.
    pub(in crate::pool) fn within(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Holding)> {
        self.0.range(range).map(|(&start, &holding)| (start, holding))
    }

    /// Adds free memory to the locked lane `id`, and returns the free block that it becomes a part of.
    pub(in crate::pool) fn add(&mut self, id: LaneId, lane: &mut Lane, span: Span) -> BlockId {
        // The chunk next door may lie right beside this one, and must not be joined with it.
        let has_right = span.offset + span.units < span.chunk.units;
        let mut below = self.0.range_mut(..span.end() + usize::from(has_right)).rev().peekable();
        let right = below.next_if(|(start, _)| **start == span.end()).map(|(_, right)| *right);
        let right = right.filter(|right| right.lane == id);
        let left = below.next().map(|(_, left)| left);
        let left = left.filter(|left| left.end == span.address() && left.lane == id && span.offset > 0);
        let (run, block) = lane.heap_mut().add(span, left.as_ref().map(|it| it.run), right.map(|it| it.run));
        let joined = Holding { end: right.map_or(span.end(), |right| right.end), lane: id, run };
        match left {
            Some(left) => *left = joined,
            None => _ = self.0.insert(span.address(), joined),
        }
        if right.is_some() {
            self.0.remove(&span.end());
        }
        block
    }

    /// Takes a free block, or the block of an ended buffer, out of the locked lane.
    pub(in crate::pool) fn remove(&mut self, lane: &mut Lane, block: BlockId) -> Span {
        const HELD: &str = "a lane's block is held";
        let (span, starts_run) = (lane.heap().span(block), lane.heap().starts_run(block));
        let mut take_out = |whole: Holding| (whole, lane.heap_mut().remove(block, whole.run));
        let (whole, [_, right]) = if starts_run {
            take_out(self.0.remove(&span.address()).expect(HELD))
        } else {
            let (_, holding) = self.0.range_mut(..span.address()).next_back().expect(HELD);
            let (whole, rests) = take_out(*holding);
            *holding = Holding { end: span.address(), run: rests[0].expect(HELD), ..whole };
            (whole, rests)
        };
        self.0.extend(right.map(|run| (span.end(), Holding { run, ..whole })));
        span
    }
}
