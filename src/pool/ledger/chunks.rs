//! The chunks that a pool has of the driver, and the steps under way that add or release one.
//!
//! An idle chunk leaves service at once, and goes back to the driver when its stamp has finished. If its stream takes
//! it back before that, it gets the number and seems to have the size that a new chunk would. So placement does not
//! depend on how far the GPU has got. The end that is hidden like this shows again when memory is short.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::waiting::Wait;
use crate::cache::Region;
use crate::pool::placement::{Chunk, Span, TIERS, Tier, bytes_of, units_of};

pub(in crate::pool) struct ChunkRecord {
    pub(in crate::pool) number: u64,
    /// As placement sees it. A chunk that a stream took back can seem smaller than it is.
    pub(in crate::pool) chunk: Chunk,
    /// Its real size.
    pub(in crate::pool) bytes: usize,
    pub(in crate::pool) region: Arc<Region>,
    /// Out of service, and on its way back to the driver.
    pub(in crate::pool) is_leaving: bool,
    /// NCCL had a record of it when it was last asked.
    pub(in crate::pool) is_lingering: bool,
    /// If another process may have it mapped, it gets no new buffers. These units of it have no more work.
    pub(in crate::pool) exposed: Option<u32>,
}

/// A step that was written down, and that its thread carries out with no lock held.
#[must_use = "searches wait until the step is committed"]
pub(in crate::pool) struct Pending {
    number: u64,
    pub(in crate::pool) bytes: usize,
}

#[derive(Debug, Clone, Copy, Default)]
pub(in crate::pool) struct ChunkCounts {
    /// The bytes that we have of the driver or are asking it for.
    pub(in crate::pool) reserved: usize,
    pub(in crate::pool) peak_reserved: usize,
    pub(in crate::pool) created: u64,
    pub(in crate::pool) released: u64,
    pub(in crate::pool) released_exposed_bytes: u64,
    /// How many are leaving, apart from those that linger.
    pub(in crate::pool) leaving: usize,
}

#[derive(Default)]
pub(in crate::pool) struct Chunks {
    by_base: BTreeMap<usize, ChunkRecord>,
    /// For each chunk that seems smaller than it is, the work that its hidden end waits for.
    hidden: BTreeMap<usize, Wait>,
    /// The bytes in service, as placement sees them.
    serving: [usize; TIERS],
    next_number: u64,
    counts: ChunkCounts,
    /// The pending steps by number, and those of them that calls on other pools make.
    pending: BTreeMap<u64, usize>,
    visiting: BTreeSet<u64>,
    steps: u64,
}

impl Chunks {
    pub(in crate::pool) fn get(&self, base: usize) -> Option<&ChunkRecord> {
        self.by_base.get(&base)
    }

    /// The chunk of memory that the pool has.
    pub(in crate::pool) fn of(&self, span: &Span) -> &ChunkRecord {
        &self.by_base[&span.chunk.base]
    }

    pub(in crate::pool) fn iter(&self) -> impl ExactSizeIterator<Item = &ChunkRecord> {
        self.by_base.values()
    }

    pub(in crate::pool) fn counts(&self) -> ChunkCounts {
        self.counts
    }

    pub(in crate::pool) fn next_number(&self) -> u64 {
        self.next_number
    }

    pub(in crate::pool) fn serving(&self, tier: Tier) -> usize {
        self.serving[tier as usize]
    }

    pub(super) fn all_serving(&self) -> usize {
        self.serving.iter().sum()
    }

    /// Changes a record, and keeps the sums right.
    pub(super) fn change<T>(&mut self, base: usize, change: impl FnOnce(&mut ChunkRecord) -> T) -> T {
        let mut record = self.remove(base);
        let result = change(&mut record);
        self.insert(record);
        result
    }

    fn insert(&mut self, record: ChunkRecord) {
        match record.is_leaving {
            true => self.counts.leaving += usize::from(!record.is_lingering),
            false => self.serving[record.chunk.tier as usize] += bytes_of(record.chunk.units),
        }
        self.by_base.insert(record.chunk.base, record);
    }

    fn remove(&mut self, base: usize) -> ChunkRecord {
        let record = self.by_base.remove(&base).expect("the pool has the chunk of its memory");
        match record.is_leaving {
            true => self.counts.leaving -= usize::from(!record.is_lingering),
            false => self.serving[record.chunk.tier as usize] -= bytes_of(record.chunk.units),
        }
        record
    }

    /// Takes a chunk that has no buffer out of service, and returns all of it.
    pub(super) fn dismiss(&mut self, base: usize) -> Span {
        self.hidden.remove(&base);
        self.change(base, |record| {
            (record.is_leaving, record.chunk.units) = (true, units_of(record.bytes));
            Span::whole(record.chunk)
        })
    }

    /// Puts a leaving chunk back in service, as if it were a new one of `units`. Whether it was still there depends on
    /// how far the GPU has got, and placement must not.
    pub(super) fn recall(&mut self, base: usize, units: u32, tier: Tier, wait: Wait) -> Chunk {
        let (number, chunk) = (self.next_number, Chunk { base, units, tier });
        self.next_number += 1;
        let bytes = self.change(base, |record| {
            (record.number, record.chunk, record.is_leaving) = (number, chunk, false);
            record.bytes
        });
        self.hidden.extend((bytes > bytes_of(units)).then_some((base, wait)));
        chunk
    }

    pub(in crate::pool) fn is_partly_hidden(&self, base: usize) -> bool {
        self.hidden.contains_key(&base)
    }

    pub(super) fn partly_hidden(&self) -> Vec<usize> {
        self.hidden.keys().copied().collect()
    }

    /// Gives a chunk its real size, and returns the end that was hidden, with its wait.
    pub(super) fn reveal(&mut self, base: usize) -> Option<(Span, Wait)> {
        let wait = self.hidden.remove(&base)?;
        let end = self.change(base, |record| {
            let seemed = std::mem::replace(&mut record.chunk.units, units_of(record.bytes));
            Span::whole(record.chunk).split(seemed).1
        });
        Some((end?, wait))
    }

    fn begin(&mut self, bytes: usize) -> Pending {
        self.steps += 1;
        self.pending.insert(self.steps, bytes);
        Pending { number: self.steps, bytes }
    }

    fn commit(&mut self, pending: Pending) {
        self.pending.remove(&pending.number);
        self.visiting.remove(&pending.number);
    }

    pub(in crate::pool) fn begin_growth(&mut self, bytes: usize) -> Pending {
        self.counts.reserved += bytes;
        self.begin(bytes)
    }

    pub(in crate::pool) fn fail_growth(&mut self, pending: Pending) {
        self.counts.reserved -= pending.bytes;
        self.commit(pending);
    }

    pub(super) fn commit_growth(&mut self, pending: Pending, region: Arc<Region>, tier: Tier) -> Chunk {
        let chunk = Chunk { base: region.range().start, units: units_of(pending.bytes), tier };
        self.insert(ChunkRecord {
            number: self.next_number,
            chunk,
            bytes: pending.bytes,
            region,
            is_leaving: false,
            is_lingering: false,
            exposed: None,
        });
        self.next_number += 1;
        self.counts.created += 1;
        self.counts.peak_reserved = self.counts.peak_reserved.max(self.counts.reserved);
        self.commit(pending);
        chunk
    }

    /// The record goes with the step: once the chunk is unmapped, another thread's new one can get its address.
    pub(super) fn begin_release(&mut self, base: usize, is_visit: bool) -> (Pending, ChunkRecord) {
        let record = self.remove(base);
        let pending = self.begin(record.bytes);
        self.visiting.extend(is_visit.then_some(pending.number));
        (pending, record)
    }

    pub(super) fn fail_release(&mut self, pending: Pending, record: ChunkRecord) {
        self.insert(record);
        self.commit(pending);
    }

    pub(in crate::pool) fn commit_release(&mut self, pending: Pending, was_exposed: bool) {
        self.counts.reserved -= pending.bytes;
        self.counts.released += 1;
        self.counts.released_exposed_bytes += if was_exposed { pending.bytes as u64 } else { 0 };
        self.commit(pending);
    }

    /// The bytes of the chunks that are being added or released.
    pub(in crate::pool) fn pending_bytes(&self) -> usize {
        self.pending.values().sum()
    }

    /// A number for the steps that have begun so far.
    pub(in crate::pool) fn latest_step(&self) -> u64 {
        self.steps
    }

    /// Whether one of the steps up to `latest` is pending. Those of calls on other pools count only `with_visits`.
    pub(in crate::pool) fn is_pending(&self, latest: u64, with_visits: bool) -> bool {
        self.pending.range(..=latest).any(|(number, _)| with_visits || !self.visiting.contains(number))
    }
}
