//! What each end of a copy is, whether it stays inside its allocation, and where the copy is split.
//!
//! All of this is checked before a byte moves:
//!
//! | the range starts in | it must end within |
//! |---|---|
//! | a pool's chunk | the live buffer at that address, by the size that was asked for; a freed buffer is an error |
//! | `cudaMalloc`, async-pool, managed or pinned memory | that allocation, even if another lies right behind it |
//! | the part of your own array that `cudaHostRegister` pinned, if the other end is on the host too | the process's private memory. Running past the pinned part costs a look at `/proc/self/maps`. |
//! | other VMM memory | mappings that follow without a gap in one reservation; the copy is split at their seams |
//! | plain host memory | nothing can be checked, and an address that CUDA has freed looks the same |
//!
//! Null and overlapping ranges are errors; zero bytes succeed at any address. A raw address in a pool is checked in
//! constant time if it lies in the first 64 KiB of its buffer, or if that buffer is among the last 16 allocations that
//! the thread met. Otherwise its chunk is walked once. A Rust `Buffer` needs no search.

use std::ops::Range;

use super::copier::Inner;
use super::recent::{self, Recent};
use super::span::{Known, Span};
use crate::cache::{Sighting, byte_range};
use crate::device::{MemoryKind, Origin, PointerInfo};
use crate::pool::watched_frees;
use crate::sys::is_private_memory;
use crate::{Error, Result};

/// A place in one region.
#[derive(Debug, Clone, Copy)]
pub(super) struct End {
    pub(super) address: usize,
    pub(super) region: PointerInfo,
}

/// Who reaches memory directly, which decides the route.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Cpu,
    Gpu(u32),
    /// Managed memory, and someone else's host VMM memory, which may be mapped for GPUs alone.
    Driver,
}

impl Place {
    #[inline(always)]
    fn of(region: &PointerInfo) -> Self {
        match (region.kind, region.device) {
            (MemoryKind::Host | MemoryKind::PinnedHost, _) => Self::Cpu,
            (MemoryKind::HostVmm, _) if region.origin == Origin::Owned => Self::Cpu,
            (kind, Some(device)) if kind.is_device() => Self::Gpu(device),
            _ => Self::Driver,
        }
    }
}

impl End {
    /// Whether the CPU can use the address.
    pub(super) fn on_host(&self) -> bool {
        Place::of(&self.region) == Place::Cpu
    }

    /// The device whose own memory this is.
    pub(super) fn gpu(&self) -> Option<u32> {
        if let Place::Gpu(device) = Place::of(&self.region) { Some(device) } else { None }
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

impl Inner {
    /// Where `bytes` of a span are, if they lie in one region or buffer that was met before. `None` proves nothing.
    #[inline(always)]
    pub(super) fn recognise(&self, span: &Span, bytes: usize) -> Option<Place> {
        let address = span.address;
        let is_ours = match &span.known {
            Known::Region(region) if !region.kind.is_device() => return Some(Place::of(region)),
            Known::Region(_) | Known::Buffer => true,
            Known::Nothing => false,
        };
        let holds = |info: &PointerInfo| bytes <= info.base + info.bytes - address;
        let (place, check) = match self.runtime.0.cache.sighting(address) {
            Some(seen) => {
                let is_in_buffer = |recent: &Recent| {
                    recent.seen.pool == seen.pool
                        && recent.frees == watched_frees()
                        && holds(&recent.seen.info)
                };
                let fits = match seen.pool {
                    0 => !is_ours && holds(&seen.info),
                    _ => is_ours || recent::recall(self.id, address, |_, recent| is_in_buffer(recent))?,
                };
                fits.then_some((Place::of(&seen.info), seen.check))?
            }
            None => recent::recall(self.id, address, |_, Recent { seen, .. }| {
                (!is_ours && seen.check != 0 && holds(&seen.info))
                    .then(|| (Place::of(&seen.info), seen.check))
            })??,
        };
        (check == 0 || self.runtime.cuda().buffer_id(address) == Ok(check)).then_some(place)
    }

    /// The live region at `address`, or `None` for plain host memory. Asking the driver all about a region takes
    /// a good part of a small copy's time, so one that was met before only has its buffer id checked.
    fn sight(&self, address: usize) -> Result<Option<Sighting>> {
        let cache = &self.runtime.0.cache;
        let indexed = cache.sighting(address);
        if indexed.is_some_and(|seen| seen.check == 0) {
            return Ok(indexed);
        }
        let recent = recent::recall(self.id, address, |slot, recent| (slot, recent.seen));
        let candidates = [indexed, recent.map(|(_, seen)| seen).filter(|seen| seen.check != 0)];
        if candidates.iter().any(Option::is_some) {
            let id = cache.devices.buffer_id(address)?;
            if let Some(seen) = candidates.into_iter().flatten().find(|seen| Some(seen.check) == id) {
                return Ok(Some(seen));
            }
        }
        let Some((info, check)) = cache.devices.inspect(address)? else { return Ok(None) };
        // The index may miss a region while it is being changed.
        let seen = cache
            .region_at(address)
            .map(|region| region.seen)
            .filter(|seen| [0, check].contains(&seen.check));
        let seen = seen.unwrap_or(Sighting { info, check, pool: 0 });
        if seen.pool == 0 {
            recent::remember(recent.map(|(slot, _)| slot), Recent { copier: self.id, seen, frees: 0 });
        }
        Ok(Some(seen))
    }

    /// The live buffer of a pool's chunk at `address`.
    fn buffer(&self, chunk: &Sighting, address: usize) -> Result<Range<usize>> {
        let frees = watched_frees();
        let slot = recent::recall(self.id, address, |slot, _| slot);
        let buffer = self.runtime.buffer_around(chunk, address).ok_or(Error::UnknownPointer { address })?;
        let info = PointerInfo { base: buffer.start, bytes: buffer.len(), ..chunk.info };
        recent::remember(
            slot,
            Recent { copier: self.id, seen: Sighting { info, check: 0, ..*chunk }, frees },
        );
        Ok(buffer)
    }

    /// Where a span starts, once all of it is known to lie in one allocation.
    #[inline]
    pub(super) fn locate(&self, Span { address, bytes, known }: Span) -> Result<End> {
        let seen = match known {
            Known::Region(region) if !region.kind.is_device() => return Ok(End { address, region }),
            _ if address == 0 => return Err(null()),
            Known::Buffer | Known::Region(_) => {
                let chunk = self.sight(address)?.filter(|seen| seen.pool != 0).ok_or_else(stranger)?;
                return Ok(End { address, region: chunk.info });
            }
            Known::Nothing => self.sight(address)?,
        };
        let wanted = byte_range(address, bytes)?;
        let Some(seen) = seen else { return Ok(End { address, region: PointerInfo::HOST }) };
        let end = match seen.pool {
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

    /// A copy between host ends, of which one or both start in the pinned part of a larger array. What the driver
    /// allocates is mapped as shared, so private memory can only have been pinned with `cuMemHostRegister`.
    #[cold]
    fn between_arrays(&self, to: Span, from: Span) -> Option<Piece> {
        let end = |span: Span| {
            self.locate(span).ok().filter(End::on_host).or_else(|| {
                let End { address, region } = self.locate(span.part(0, 1)).ok()?;
                let range = byte_range(address, span.bytes).ok()?;
                let array = PointerInfo { base: address, bytes: span.bytes, ..region };
                (region.kind == MemoryKind::PinnedHost && is_private_memory(range))
                    .then_some(End { address, region: array })
            })
        };
        Some(Piece { to: end(to)?, from: end(from)?, bytes: from.bytes })
    }

    /// Checks a copy of all of `from`, and gives it whole. `None` if there is nothing to move.
    #[inline]
    pub(super) fn plan(&self, to: Span, from: Span) -> Result<Option<Piece>> {
        crate::sys::not_forked()?;
        let (to, bytes) = (to.slice(..from.bytes)?, from.bytes);
        if bytes == 0 {
            return Ok(None);
        }
        let whole = match self.locate(to).and_then(|to| Ok(Piece { to, from: self.locate(from)?, bytes })) {
            Err(error @ Error::OutOfBounds { .. }) => self.between_arrays(to, from).ok_or(error)?,
            whole => whole?,
        };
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
