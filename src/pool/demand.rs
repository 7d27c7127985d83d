//! Whether a stream needs the free memory that it holds.
//!
//! Busy streams that took each other's spare blocks would cut their chunks into scraps, and miss in turn for ever.

/// A needy stream counts as stopped once the pool has made this many chunks without its allocating. So that is
/// about the most growth that a stopped stream can cause.
const GROWTH: u64 = 2;

/// Whether a stream that holds these bytes has more than twice as many spare as live. One that frees what others
/// allocated could otherwise keep all of it, and so could each of many streams that have ended.
pub(super) fn is_plenty(held: usize, live: usize) -> bool {
    held > 3 * live
}

#[derive(Default, Clone, Copy)]
enum Stage {
    #[default]
    Unknown,
    /// Another lane took from it.
    Lost,
    /// It ran short after that.
    Needy,
}

#[derive(Default)]
pub(super) struct Demand {
    stage: Stage,
    /// Its allocations when it was last seen at work, and the pool's count of chunks made by then.
    seen: (u64, u64),
    /// Its own searches that are under way.
    pub(super) searches: u32,
}

impl Demand {
    pub(super) fn note_loss(&mut self) {
        if matches!(self.stage, Stage::Unknown) {
            self.stage = Stage::Lost;
        }
    }

    pub(super) fn note_miss(&mut self) {
        if matches!(self.stage, Stage::Lost) {
            self.stage = Stage::Needy;
        }
    }

    /// Whether it is short of memory now, or ran short after losing some and has neither plenty nor stopped since.
    pub(super) fn is_needy(&mut self, allocations: u64, chunks_created: u64, has_plenty: bool) -> bool {
        if self.searches > 0 || self.seen.0 != allocations {
            self.seen = (allocations, chunks_created);
        } else if matches!(self.stage, Stage::Needy) && chunks_created >= self.seen.1 + GROWTH {
            self.stage = Stage::Unknown;
        }
        self.searches > 0 || (matches!(self.stage, Stage::Needy) && !has_plenty)
    }
}
