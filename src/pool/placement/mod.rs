//! Where buffers go inside chunks.
//!
//! Nothing here knows the driver, and no choice depends on an address. So equal calls give equal offsets on every rank.
#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used)]

mod blocks;
mod classes;
mod heap;
mod recent;
#[cfg(all(test, not(shuttle)))]
mod tests;

pub(super) use blocks::BlockId;
pub(super) use heap::{Heap, Run};
pub(super) use recent::{Recent, Unjoined};

/// Offsets and lengths count units of this many bytes.
pub(super) const UNIT: usize = 256;
pub(super) const MIB: usize = 1 << 20;
/// The largest chunk that units can measure.
pub(super) const MOST_BYTES: usize = (1 << 40) - (1 << 30);

pub(super) const fn units_of(bytes: usize) -> u32 {
    (if bytes < MOST_BYTES { bytes } else { MOST_BYTES }).div_ceil(UNIT) as u32
}

pub(super) const fn bytes_of(units: u32) -> usize {
    units as usize * UNIT
}

/// Which buffers a chunk takes. A chunk is released whole, so a small buffer that stays must not lie in a large one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    /// Buffers under 1 MiB, which are often the ones that stay.
    Small,
    /// Larger buffers, in a chunk that is cheap to hold.
    Shared,
    /// Only buffers that are a good part of the chunk.
    Large,
    /// Any buffer, because the user asked for the chunk ahead.
    Reserved,
}

pub(super) const TIERS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Chunk {
    /// Carried along to make addresses, and to tell chunks apart.
    pub(super) base: usize,
    pub(super) units: u32,
    pub(super) tier: Tier,
}

/// Part of a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) chunk: Chunk,
    pub(super) offset: u32,
    pub(super) units: u32,
    /// When it was last freed, on the caller's clock. Joined blocks take the later stamp.
    pub(super) stamp: u64,
}

impl Span {
    pub(super) fn whole(chunk: Chunk) -> Self {
        Self { chunk, offset: 0, units: chunk.units, stamp: 0 }
    }

    pub(super) fn stamped(self, stamp: u64) -> Self {
        Self { stamp, ..self }
    }

    pub(super) fn address(&self) -> usize {
        self.chunk.base + bytes_of(self.offset)
    }

    pub(super) fn end(&self) -> usize {
        self.address() + self.bytes()
    }

    pub(super) fn bytes(&self) -> usize {
        bytes_of(self.units)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.units == self.chunk.units
    }

    /// Its first `units`, and the rest if there is any.
    pub(super) fn split(self, units: u32) -> (Self, Option<Self>) {
        let rest = || Self { offset: self.offset + units, units: self.units - units, ..self };
        (Self { units: self.units.min(units), ..self }, (units < self.units).then(rest))
    }
}

/// What free memory must be to hold a buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Need {
    pub(super) units: u32,
    /// A power of two.
    pub(super) alignment: u32,
    /// It must be a whole chunk, at most a quarter too large, and is not split.
    pub(super) dedicated: bool,
    /// That chunk may not be too large at all.
    pub(super) exact: bool,
}

impl Need {
    /// How many units it takes of free memory that starts at `offset`, with the padding that aligns it.
    #[inline]
    pub(super) fn units_from(&self, offset: u32) -> u32 {
        self.units + (offset.wrapping_neg() & (self.alignment - 1))
    }

    /// The largest chunk that a dedicated buffer takes.
    pub(super) fn largest_dedicated(&self) -> u32 {
        self.units.saturating_add(if self.exact { 0 } else { self.units / 4 })
    }

    #[inline]
    pub(super) fn fits(&self, span: &Span) -> bool {
        match self.dedicated {
            true => span.is_whole() && (self.units..=self.largest_dedicated()).contains(&span.units),
            false => span.units >= self.units_from(span.offset),
        }
    }
}
