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

pub(crate) use blocks::BlockId;
pub(crate) use heap::{Heap, Run};
pub(super) use recent::{Recent, Unjoined};

/// Offsets and lengths count units of this many bytes.
pub(crate) const UNIT: usize = 256;
pub(crate) const MIB: usize = 1 << 20;
/// The largest chunk that units can measure.
pub(crate) const MOST_BYTES: usize = (1 << 40) - (1 << 30);

pub(crate) const fn units_of(bytes: usize) -> u32 {
    (if bytes < MOST_BYTES { bytes } else { MOST_BYTES }).div_ceil(UNIT) as u32
}

pub(crate) const fn bytes_of(units: u32) -> usize {
    units as usize * UNIT
}

/// Which buffers a chunk takes. A chunk is released whole, so a small buffer that stays must not lie in a large one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    /// Buffers under 1 MiB, which are often the ones that stay.
    Small,
    /// Larger buffers, in a chunk that is cheap to hold.
    Shared,
    /// Only buffers that are a good part of the chunk.
    Large,
    /// Any buffer, because the user asked for the chunk ahead.
    Reserved,
}

pub(crate) const TIERS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Chunk {
    /// Carried along to make addresses, and to tell chunks apart.
    pub(crate) base: usize,
    pub(crate) units: u32,
    pub(crate) tier: Tier,
}

/// Part of a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) chunk: Chunk,
    pub(crate) offset: u32,
    pub(crate) units: u32,
    /// When it was last freed, on the caller's clock. Joined blocks take the later stamp.
    pub(crate) stamp: u64,
}

impl Span {
    pub(crate) fn whole(chunk: Chunk) -> Self {
        Self { chunk, offset: 0, units: chunk.units, stamp: 0 }
    }

    pub(crate) fn stamped(self, stamp: u64) -> Self {
        Self { stamp, ..self }
    }

    pub(crate) fn address(&self) -> usize {
        self.chunk.base + bytes_of(self.offset)
    }

    pub(crate) fn end(&self) -> usize {
        self.address() + self.bytes()
    }

    pub(crate) fn bytes(&self) -> usize {
        bytes_of(self.units)
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.units == self.chunk.units
    }

    /// Its first `units`, and the rest if there is any.
    pub(crate) fn split(self, units: u32) -> (Self, Option<Self>) {
        let rest = || Self { offset: self.offset + units, units: self.units - units, ..self };
        (Self { units: self.units.min(units), ..self }, (units < self.units).then(rest))
    }
}

/// What free memory must be to hold a buffer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Need {
    pub(crate) units: u32,
    /// A power of two.
    pub(crate) alignment: u32,
    /// It must be a whole chunk, at most a quarter too large, and is not split.
    pub(crate) dedicated: bool,
    /// That chunk may not be too large at all.
    pub(crate) exact: bool,
}

impl Need {
    /// How many units it takes of free memory that starts at `offset`, with the padding that aligns it.
    #[inline]
    pub(crate) fn units_from(&self, offset: u32) -> u32 {
        self.units + (offset.wrapping_neg() & (self.alignment - 1))
    }

    /// The largest chunk that a dedicated buffer takes.
    pub(crate) fn largest_dedicated(&self) -> u32 {
        self.units.saturating_add(if self.exact { 0 } else { self.units / 4 })
    }

    #[inline]
    pub(crate) fn fits(&self, span: &Span) -> bool {
        match self.dedicated {
            true => span.is_whole() && (self.units..=self.largest_dedicated()).contains(&span.units),
            false => span.units >= self.units_from(span.offset),
        }
    }
}
