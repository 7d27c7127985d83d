//! What each end of a copy is, whether it stays inside its allocation, and where the copy is split.

use std::cell::Cell;
use std::ops::Range;

use super::copier::Inner;
use super::span::{Known, Span};
use crate::cache::{Sighting, byte_range};
use crate::device::{MemoryKind, Origin, PointerInfo};
use crate::{Error, Result};

/// A place in one region.
#[derive(Debug, Clone, Copy)]
pub(super) struct End {
    pub(super) address: usize,
    pub(super) region: PointerInfo,
}

impl End {
    /// Whether the CPU can use the address. Someone else's host VMM memory may be mapped for GPUs alone.
    pub(super) fn on_host(&self) -> bool {
        match self.region.kind {
            MemoryKind::Host | MemoryKind::PinnedHost => true,
            MemoryKind::HostVmm => self.region.origin == Origin::Owned,
            _ => false,
        }
    }

    /// The device whose own memory this is.
    pub(super) fn gpu(&self) -> Option<u32> {
        self.region.device.filter(|_| self.region.kind.is_device())
    }

    /// How far the region goes from here.
    fn reach(&self) -> usize {
        if self.region.kind == MemoryKind::Host { usize::MAX } else { self.region.range().end - self.address }
    }
}

/// A part of a copy that lies in one region at each end.
#[derive(Debug, Clone, Copy)]
pub(super) struct Piece {
    pub(super) to: End,
    pub(super) from: End,
    pub(super) bytes: usize,
}

/// A foreign region or a pool buffer that this thread has copied to or from. It is checked before every use.
#[derive(Clone, Copy)]
struct Recent {
    copier: u64,
    seen: Sighting,
}

const RECENT_PLACES: usize = 16;

thread_local! {
    static RECENT: [Cell<Option<Recent>>; RECENT_PLACES] = const { [const { Cell::new(None) }; RECENT_PLACES] };
    static OLDEST: Cell<usize> = const { Cell::new(0) };
}

impl Inner {
    fn recall(&self, address: usize) -> Option<(usize, Sighting)> {
        RECENT.with(|all| {
            all.iter().enumerate().find_map(|(place, recent)| {
                let Recent { copier, seen } = recent.get()?;
                (copier == self.id && seen.info.range().contains(&address)).then_some((place, seen))
            })
        })
    }

    fn remember(&self, place: Option<usize>, seen: Sighting) {
        let place = place.unwrap_or_else(|| OLDEST.replace((OLDEST.get() + 1) % RECENT_PLACES));
        RECENT.with(|all| all[place].set(Some(Recent { copier: self.id, seen })));
    }

    /// The live region at `address`, or `None` for plain host memory. Asking the driver all about a region takes
    /// a good part of a small copy's time, so one that was met before only has its buffer id checked.
    fn sight(&self, address: usize) -> Result<Option<Sighting>> {
        let cache = &self.runtime.0.cache;
        let indexed = cache.sighting(address);
        if indexed.is_some_and(|seen| seen.check == 0) {
            return Ok(indexed);
        }
        let recent = self.recall(address).filter(|(_, seen)| seen.check != 0);
        let candidates = [indexed, recent.map(|(_, seen)| seen)];
        if candidates.iter().any(Option::is_some) {
            let id = cache.devices.buffer_id(address)?;
            if let Some(seen) = candidates.into_iter().flatten().find(|seen| Some(seen.check) == id) {
                return Ok(Some(seen));
            }
        }
        let Some((info, check)) = cache.devices.inspect(address)? else { return Ok(None) };
        // The index may miss a region while it is being changed.
        let seen =
            cache.live_region(address)?.map_or(Sighting { info, check, owner: 0 }, |region| region.seen);
        if seen.owner == 0 {
            self.remember(recent.map(|(place, _)| place), seen);
        }
        Ok(Some(seen))
    }

    /// The live buffer of a pool's chunk at `address`.
    fn buffer(&self, chunk: &Sighting, address: usize) -> Result<Range<usize>> {
        let recent = self.recall(address);
        let guess = recent.map(|(_, seen)| seen.info.base);
        let buffer =
            self.runtime.buffer_around(chunk, address, guess).ok_or(Error::UnknownPointer { address })?;
        if recent.is_none_or(|(_, seen)| seen.info.range() != buffer) {
            let info = PointerInfo { base: buffer.start, bytes: buffer.len(), ..chunk.info };
            self.remember(recent.map(|(place, _)| place), Sighting { info, check: 0, ..*chunk });
        }
        Ok(buffer)
    }

    /// Where a span starts, once all of it is known to lie in one allocation.
    #[inline]
    pub(super) fn locate(&self, Span { address, bytes, known }: Span) -> Result<End> {
        let seen = match known {
            Known::Region(region) if !region.kind.is_device() => return Ok(End { address, region }),
            _ if address == 0 => return Err(null()),
            Known::Buffer | Known::Region(_) => {
                let chunk = self.sight(address)?.filter(|seen| seen.owner != 0).ok_or_else(stranger)?;
                return Ok(End { address, region: chunk.info });
            }
            Known::Nothing => self.sight(address)?,
        };
        let wanted = byte_range(address, bytes)?;
        let Some(seen) = seen else { return Ok(End { address, region: PointerInfo::HOST }) };
        let end = match seen.owner {
            0 => self.mapped_until(seen.info, wanted.end)?,
            _ => self.buffer(&seen, address)?.end,
        };
        if wanted.end > end {
            return Err(Error::OutOfBounds { address, bytes, end });
        }
        Ok(End { address, region: seen.info })
    }

    /// How far towards `goal` the allocation of `region` goes. Only VMM mappings in one reservation continue each
    /// other: any other neighbour is another allocation.
    fn mapped_until(&self, region: PointerInfo, goal: usize) -> Result<usize> {
        let mut end = region.range().end;
        if end < goal && matches!(region.kind, MemoryKind::Vmm | MemoryKind::HostVmm) {
            let reservation = self.runtime.cuda().pointer_attributes(region.base)?;
            while end < goal.min(reservation.range_start + reservation.range_size)
                && let Some(next) = self.sight(end)?
            {
                end = next.info.range().end;
            }
        }
        Ok(end)
    }

    /// Checks a copy of all of `from`, and gives it whole. `None` if there is nothing to move.
    #[inline]
    pub(super) fn plan(&self, to: Span, from: Span) -> Result<Option<Piece>> {
        crate::sys::not_forked()?;
        let (to, bytes) = (to.slice(..from.bytes)?, from.bytes);
        if bytes == 0 {
            return Ok(None);
        }
        let whole = Piece { to: self.locate(to)?, from: self.locate(from)?, bytes };
        match to.address.abs_diff(from.address) {
            0 => Ok(None),
            apart if apart < bytes => Err(overlapping(&whole)),
            _ => Ok(Some(whole)),
        }
    }

    /// Calls `each` for the pieces of a checked copy, and gives its last answer.
    #[inline]
    pub(super) fn split<T>(&self, mut rest: Piece, mut each: impl FnMut(&Piece) -> Result<T>) -> Result<T> {
        loop {
            let bytes = rest.bytes.min(rest.to.reach()).min(rest.from.reach());
            let answer = each(&Piece { bytes, ..rest })?;
            if bytes == rest.bytes {
                return Ok(answer);
            }
            let (to, from) = (self.advance(rest.to, bytes)?, self.advance(rest.from, bytes)?);
            rest = Piece { to, from, bytes: rest.bytes - bytes };
        }
    }

    fn advance(&self, end: End, bytes: usize) -> Result<End> {
        let address = end.address + bytes;
        if bytes < end.reach() {
            return Ok(End { address, ..end });
        }
        Ok(End { address, region: self.sight(address)?.ok_or(Error::HostPointer { address })?.info })
    }
}

#[cold]
fn null() -> Error {
    Error::invalid("one end of the copy is a null pointer. Check that its allocation succeeded.")
}

#[cold]
fn stranger() -> Error {
    Error::invalid(
        "this buffer belongs to another runtime than the copier, or its device was reset. Make both from one runtime.",
    )
}

#[cold]
fn overlapping(Piece { to, from, bytes }: &Piece) -> Error {
    Error::invalid(format!(
        "the {bytes} bytes at {:#x} overlap their destination at {:#x}. Copy through a third buffer.",
        from.address, to.address
    ))
}
