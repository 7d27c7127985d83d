//! The two ends of a copy. Making one from a raw address is the only `unsafe` step in using this module.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use crate::device::PointerInfo;
use crate::{Buffer, Error, Result};

/// What the maker of a span knew about it.
#[derive(Debug, Clone, Copy)]
pub(super) enum Known {
    Nothing,
    /// It lies in a borrowed [`Buffer`], of this runtime or another.
    Buffer,
    /// It lies in this live region, of this runtime or another. A slice counts as plain host memory.
    Region(PointerInfo),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    pub(super) address: usize,
    pub(super) bytes: usize,
    pub(super) known: Known,
}

impl Span {
    /// `bytes` of it from `offset`, which the caller has checked.
    pub(super) fn part(self, offset: usize, bytes: usize) -> Self {
        Self { address: self.address.saturating_add(offset), bytes, ..self }
    }

    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.bytes.max(start),
        };
        if start > end {
            return Err(Error::invalid(format!("the range {start}..{end} ends before it starts. Check it.")));
        }
        if end > self.bytes {
            return Err(Error::OutOfBounds {
                address: self.address.saturating_add(start),
                bytes: end - start,
                end: self.address.saturating_add(self.bytes),
            });
        }
        Ok(self.part(start, end - start))
    }
}

/// Bytes to copy from: a slice, a [`Buffer`], a [`Bounce`](crate::Bounce), or [any address](Self::raw).
#[derive(Debug, Clone, Copy)]
pub struct Source<'a>(pub(super) Span, PhantomData<&'a [u8]>);

/// Bytes to copy to: a slice, a [`Buffer`], a [`Bounce`](crate::Bounce), or [any address](Self::raw).
#[derive(Debug)]
pub struct Target<'a>(pub(super) Span, PhantomData<&'a mut [u8]>);

impl Source<'_> {
    /// Memory of any kind.
    ///
    /// # Safety
    /// It is not freed while this, or a copy from it, is in use. If it is plain host memory, whose end cannot be
    /// checked, all of it is readable. If it is copied to a slice, it is initialised.
    #[inline]
    pub unsafe fn raw(address: usize, bytes: usize) -> Self {
        Self::new(Span { address, bytes, known: Known::Nothing })
    }

    pub(super) fn new(span: Span) -> Self {
        Self(span, PhantomData)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// A range of its bytes.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self::new)
    }
}

impl Target<'_> {
    /// Memory of any kind.
    ///
    /// # Safety
    /// It is neither freed nor reached through a Rust reference while this, or a copy to it, is in use. If it is
    /// plain host memory, whose end cannot be checked, all of it is writable.
    #[inline]
    pub unsafe fn raw(address: usize, bytes: usize) -> Self {
        Self::new(Span { address, bytes, known: Known::Nothing })
    }

    pub(super) fn new(span: Span) -> Self {
        Self(span, PhantomData)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// A range of its bytes.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self::new)
    }
}

fn host(address: usize, bytes: usize) -> Span {
    Span { address, bytes, known: Known::Region(PointerInfo::HOST) }
}

impl<'a, T: Pod> From<&'a [T]> for Source<'a> {
    fn from(slice: &'a [T]) -> Self {
        Self::new(host(slice.as_ptr() as usize, size_of_val(slice)))
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for Target<'a> {
    fn from(slice: &'a mut [T]) -> Self {
        Self::new(host(slice.as_mut_ptr() as usize, size_of_val(slice)))
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for Source<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self::new(Span { address: buffer.address(), bytes: buffer.bytes(), known: Known::Buffer })
    }
}

impl<'a, T: Pod> From<&'a mut Buffer<T>> for Target<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self::new(Source::from(&*buffer).0)
    }
}
