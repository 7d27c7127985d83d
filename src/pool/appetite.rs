//! The policy of sizes: which chunk a buffer may lie in, how large a new chunk is, and how much may stay idle.
//!
//! It sees only sizes and counts of calls, never the GPU's progress, so that equal calls get equal answers.
//!
//! A buffer may lie in a chunk of four times its size. While the pool can afford to replace chunks, it also keeps the
//! unused part under a quarter of the buffer or a 32nd of its own peak. A plain ratio of two makes more chunks and a
//! higher peak when the host runs ahead, and a plain ratio of four wastes too much beside the largest buffers.
//!
//! A pool grows by a quarter of what it has for such buffers, at least 8 MiB and at most 32 MiB, rounded down to a
//! whole number of the buffer that asked. Each replacement of an idle chunk costs a registration, so a program that
//! causes them often gets a higher peak instead.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use super::PoolOptions;
use super::placement::{MIB, MOST_BYTES, Need, Tier, bytes_of, units_of};

const SMALL_BELOW: usize = MIB;
/// The sizes of the chunks that buffers share. Any buffer may hold one.
const LEAST_SHARED: usize = 8 * MIB;
const MOST_SHARED: usize = 32 * MIB;
/// Beyond that, a buffer lies in a chunk of at most this many times its size.
const MOST_RATIO: usize = 4;

/// Replacing idle chunks by better-fitting ones keeps the peak low, but costs a registration each. So it is paid for
/// with frees: this many for a replacement, and more for a large chunk like one that keeps being replaced.
const REPLACEMENT_COST: u64 = 16;
const REPETITION_COST: u64 = 256;
const STARTING_CREDIT: u64 = 64;
const MOST_REMEMBERED: usize = 1024;

/// This much may stay idle however long it goes unused.
pub(super) const IDLE_FLOOR: usize = 256 * MIB;
/// The bounds of how many frees a chunk may go unused.
const LEAST_PATIENCE: u64 = 1 << 11;
const MOST_PATIENCE: u64 = 1 << 22;

/// A new chunk.
#[derive(Debug, Clone, Copy)]
pub(super) struct Growth {
    pub(super) wanted: usize,
    /// What will do if memory is short.
    pub(super) least: usize,
}

/// Idle memory that was given back. If the pool grows by as much again, that was a mistake to learn from.
#[derive(Default)]
struct Regret {
    given_up: usize,
    regrown: usize,
    /// The count of frees when the first of it became idle.
    since: u64,
}

pub(super) struct Appetite {
    granularity: usize,
    chunk_bytes: Option<usize>,
    /// The most bytes in service, and the largest chunk, since the last trim.
    peak: usize,
    largest: usize,
    /// What replacements have cost, and how often chunks of each size were replaced.
    spent: u64,
    replaced: FxHashMap<usize, u32>,
    max_idle: usize,
    /// False if the user chose `max_idle`. Then that is the one rule for idle memory.
    adapts: bool,
    /// How much more than `max_idle` may be idle, because it came back after it was given up.
    working_set: usize,
    over_bound: usize,
    patience: u64,
    unused: Regret,
}

impl Appetite {
    pub(super) fn new(options: &PoolOptions, granularity: usize, max_idle: usize) -> Self {
        Self {
            granularity,
            chunk_bytes: options.chunk_bytes.map(|bytes| bytes.min(MOST_BYTES).next_multiple_of(granularity)),
            peak: 0,
            largest: 0,
            spent: 0,
            replaced: FxHashMap::default(),
            max_idle,
            adapts: options.max_idle.is_none(),
            working_set: 0,
            over_bound: 0,
            patience: LEAST_PATIENCE,
            unused: Regret::default(),
        }
    }

    /// A user who chooses the size of chunks wants few of them, so small buffers then get none of their own.
    pub(super) fn small_below(&self) -> u32 {
        if self.chunk_bytes.is_some() { 0 } else { units_of(SMALL_BELOW) }
    }

    fn most_shared(&self) -> usize {
        self.chunk_bytes.unwrap_or(0).max(MOST_SHARED).next_multiple_of(self.granularity)
    }

    /// The tier that a chunk of `bytes` has while it serves such buffers.
    pub(super) fn tier(&self, need: Need, bytes: usize) -> Tier {
        match () {
            () if bytes > self.most_shared() => Tier::Large,
            () if need.units < self.small_below() => Tier::Small,
            () => Tier::Shared,
        }
    }

    /// The largest chunk that a buffer may hold for as long as it lives.
    pub(super) fn largest_tolerable(&self, need: Need) -> u32 {
        units_of(self.most_shared().max(MOST_RATIO * bytes_of(need.units)))
    }

    /// The largest chunk that a buffer should get. What it leaves unused adds to the peak, so that is kept to a small
    /// part of the buffer or of the pool, while the pool can afford to replace chunks.
    pub(super) fn largest_suitable(&self, need: Need, frees: u64) -> u32 {
        let bytes = bytes_of(need.units);
        let snug = units_of(self.most_shared().max(bytes + (bytes / 4).max(self.peak / 32)));
        match need.dedicated {
            true => need.largest_dedicated(),
            false if self.can_replace(frees) => snug.min(self.largest_tolerable(need)),
            false => self.largest_tolerable(need),
        }
    }

    fn can_replace(&self, frees: u64) -> bool {
        self.spent < STARTING_CREDIT + frees
    }

    /// Small pools stay small. A chunk holds a whole number of buffers like the one that it is made for, so that a run
    /// of those wastes nothing. `like` is the bytes of the chunks that serve such buffers now.
    pub(super) fn growth(&self, need: Need, like: usize) -> Growth {
        let buffer = bytes_of(need.units);
        let least = buffer.next_multiple_of(self.granularity);
        let usual = (like / 4).clamp(LEAST_SHARED, MOST_SHARED);
        let usual = usual - usual % self.granularity;
        let wanted = self.chunk_bytes.unwrap_or(usual - usual % buffer).next_multiple_of(self.granularity);
        Growth { wanted: if need.dedicated { least } else { wanted.max(least) }, least }
    }

    /// The bytes of idle chunks to give up before growing by `bytes`, so that the pool does not pass its peak.
    pub(super) fn excess(&self, serving: usize, bytes: usize, frees: u64) -> usize {
        let may_replace = bytes > self.largest || self.can_replace(frees);
        if may_replace { (serving + bytes).saturating_sub(self.peak) } else { 0 }
    }

    /// Idle chunks of these sizes make way for one of `bytes`.
    pub(super) fn note_replacement(&mut self, old: &[usize], bytes: usize) {
        if bytes > self.most_shared().max(self.peak / 16)
            && self.replaced.get(&bytes).is_some_and(|&times| times >= 2)
        {
            self.spent += REPETITION_COST;
        } else if bytes <= self.largest && !old.is_empty() {
            self.spent += REPLACEMENT_COST;
        }
        if self.replaced.len() > MOST_REMEMBERED {
            self.replaced.clear();
        }
        for same in old.chunk_by(usize::eq) {
            *self.replaced.entry(same[0]).or_default() += 1;
        }
    }

    pub(super) fn note_growth(&mut self, serving: usize, bytes: usize, frees: u64) {
        (self.peak, self.largest) = (self.peak.max(serving), self.largest.max(bytes));
        let returned = bytes.min(self.over_bound);
        (self.over_bound, self.working_set) = (self.over_bound - returned, self.working_set + returned);
        self.unused.regrown += bytes;
        if self.unused.given_up > 0 && 2 * self.unused.regrown >= self.unused.given_up {
            self.patience = (2 * (frees - self.unused.since)).clamp(self.patience, MOST_PATIENCE);
            self.unused = Regret::default();
        }
    }

    /// Whether it may hide the end of a chunk, which the bound on idle memory does not count.
    pub(super) fn may_hide(&self) -> bool {
        self.adapts
    }

    pub(super) fn idle_bound(&self) -> usize {
        self.max_idle.saturating_add(self.working_set)
    }

    /// A chunk is given up because too much is idle.
    pub(super) fn note_over_bound(&mut self, bytes: usize) {
        self.over_bound += if self.adapts { bytes } else { 0 };
    }

    /// Goes back to `max_idle`, for a caller that wants idle memory gone.
    pub(super) fn forget_working_set(&mut self) {
        (self.working_set, self.over_bound) = (0, 0);
    }

    /// Keeps nothing idle from now on.
    pub(super) fn give_up(&mut self) {
        (self.max_idle, self.adapts) = (0, false);
        self.forget_working_set();
    }

    /// The count of frees at which to look for unused chunks next.
    pub(super) fn next_review(&self, frees: u64) -> u64 {
        frees + self.patience / 4
    }

    /// Whether a chunk that became idle at the count `since` has gone unused for too long.
    pub(super) fn is_unused(&self, since: u64, frees: u64) -> bool {
        self.adapts && frees - since >= self.patience
    }

    /// A chunk is given up because it went unused.
    pub(super) fn note_unused(&mut self, bytes: usize, since: u64) {
        if self.unused.given_up == 0 {
            self.unused = Regret { since, ..Regret::default() };
        }
        self.unused.given_up += bytes;
        let no_longer_kept = bytes.min(self.working_set);
        (self.working_set, self.over_bound) =
            (self.working_set - no_longer_kept, self.over_bound + no_longer_kept);
    }

    /// A trim ends a phase of the program, so what was learnt from that no longer holds.
    pub(super) fn start_anew(&mut self, serving: usize, frees: u64) {
        (self.peak, self.largest, self.spent, self.patience) = (serving, 0, frees, LEAST_PATIENCE);
        self.replaced.clear();
        self.unused = Regret::default();
        self.forget_working_set();
    }
}
