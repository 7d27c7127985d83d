//! The chunks that have no buffer and stay in service. Lanes hand them in, so that any request can find one.
//!
//! The bound on idle memory sees a chunk once all of it is free in one place. One whose parts lie with several streams
//! waits until a stream runs short, or for a trim.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::pool::lane::LaneId;
use crate::pool::placement::Span;

#[derive(Debug, Clone, Copy)]
pub(super) struct IdleChunk {
    /// The chunk's number. Unlike its address it is the same on every rank, so it breaks ties.
    pub(super) number: u64,
    pub(super) span: Span,
    /// The lane whose stream can use it at once. Others can when its stamp has finished there.
    pub(super) lane: LaneId,
    /// The pool's count of frees when it became idle.
    pub(super) since: u64,
}

#[derive(Default)]
pub(super) struct Idle {
    by_number: BTreeMap<u64, IdleChunk>,
    by_lane: BTreeSet<(LaneId, u32, u64)>,
    by_size: BTreeSet<(u32, u64)>,
    by_age: BTreeSet<(u64, u64)>,
    bytes: usize,
}

impl Idle {
    pub(super) fn insert(&mut self, chunk: IdleChunk) {
        self.by_lane.insert((chunk.lane, chunk.span.units, chunk.number));
        self.by_size.insert((chunk.span.units, chunk.number));
        self.by_age.insert((chunk.since, chunk.number));
        self.bytes += chunk.span.bytes();
        self.by_number.insert(chunk.number, chunk);
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<IdleChunk> {
        let chunk = self.by_number.remove(&number)?;
        self.by_lane.remove(&(chunk.lane, chunk.span.units, number));
        self.by_size.remove(&(chunk.span.units, number));
        self.by_age.remove(&(chunk.since, number));
        self.bytes -= chunk.span.bytes();
        Some(chunk)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// One lane's chunks that have such a size, smallest first.
    pub(super) fn of(
        &self,
        lane: LaneId,
        units: RangeInclusive<u32>,
    ) -> impl DoubleEndedIterator<Item = IdleChunk> {
        let keys = self.by_lane.range((lane, *units.start(), 0)..=(lane, *units.end(), u64::MAX));
        keys.map(|key| self.by_number[&key.2])
    }

    /// The smallest chunk that has `units`, or else the largest.
    pub(super) fn nearest(&self, units: u32) -> Option<IdleChunk> {
        let key = self.by_size.range((units, 0)..).next().or(self.by_size.last())?;
        Some(self.by_number[&key.1])
    }

    pub(super) fn oldest(&self) -> Option<IdleChunk> {
        Some(self.by_number[&self.by_age.first()?.1])
    }

    /// The chunks from a number on.
    pub(super) fn numbered_from(&self, first: u64) -> impl Iterator<Item = IdleChunk> {
        self.by_number.range(first..).map(|(_, &chunk)| chunk)
    }
}
