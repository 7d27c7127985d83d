//! Options for pools and buffers.

use std::sync::Arc;

use super::placement::{MOST_BYTES, Need, UNIT};
use crate::memory::{Backing, GRANULE, HandlePolicy};
use crate::{Error, Result, Settings};

/// Options for a [`Pool`](crate::Pool). In the default runtime, the `DUNNAGE_*` settings replace the defaults given here.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions {
    pub(super) name: Option<String>,
    pub(super) backing: Option<Backing>,
    pub(super) handles: Option<HandlePolicy>,
    pub(super) peer_access: Option<bool>,
    pub(super) limit: Option<usize>,
    pub(super) max_idle: Option<usize>,
    pub(super) chunk_bytes: Option<usize>,
    /// For a library that takes only memory with just a fabric handle.
    pub(super) is_without_fd: bool,
}

impl PoolOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What reports call the pool.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Where the memory comes from; VMM on the device by default.
    pub fn backing(mut self, backing: Backing) -> Self {
        self.backing = Some(backing);
        self
    }

    /// Which handle types the memory gets; by default fabric where it works, and always an fd.
    pub fn handles(mut self, policy: HandlePolicy) -> Self {
        self.handles = Some(policy);
        self
    }

    /// Lets every device that can reach this one use the memory; off by default.
    pub fn peer_access(mut self, enable: bool) -> Self {
        self.peer_access = Some(enable);
        self
    }

    /// The most bytes to take from the driver; unlimited by default. Chunks are multiples of 2 MiB.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// The most bytes of idle chunks to keep. Chunks that were [reserved](crate::Pool::reserve) do not count.
    ///
    /// By default it is a quarter of the device's memory, and the pool adapts: it keeps a larger working set that
    /// returns at every step, and gives back what goes unused.
    pub fn max_idle(mut self, bytes: usize) -> Self {
        self.max_idle = Some(bytes);
        self
    }

    /// The least that the pool grows by. By default that rises with the pool, from 8 MiB to 32 MiB. Buffers of all
    /// sizes share chunks of a size that is set here.
    pub fn chunk_bytes(mut self, bytes: usize) -> Self {
        self.chunk_bytes = Some(bytes);
        self
    }

    /// For libdunnage's default pools. PyTorch and CuPy copy between devices as if all memory were `cudaMalloc`'s, so
    /// peer access is on unless the settings say otherwise.
    #[doc(hidden)]
    pub fn for_frameworks(device: &crate::Device) -> Self {
        let Settings { peer_access, backing, .. } = device.runtime.0.settings;
        Self::new().name("default").peer_access(peer_access.unwrap_or(backing != Some(Backing::MemAlloc)))
    }

    /// Fills in what was left unset.
    pub(super) fn or(self, settings: &Settings) -> Self {
        Self {
            backing: self.backing.or(settings.backing),
            handles: self.handles.or(settings.handles),
            peer_access: self.peer_access.or(settings.peer_access),
            limit: self.limit.or(settings.pool_limit).filter(|&limit| limit != usize::MAX),
            max_idle: self.max_idle.or(settings.pool_max_idle),
            chunk_bytes: self.chunk_bytes.or(settings.pool_chunk_bytes),
            ..self
        }
    }
}

/// Options for one buffer.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct AllocOptions {
    alignment: Option<usize>,
    pub(super) label: Option<Arc<str>>,
    dedicated: bool,
    exact: bool,
    patient: bool,
}

impl AllocOptions {
    pub(super) const DEFAULT: &'static Self =
        &Self { alignment: None, label: None, dedicated: false, exact: false, patient: false };

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A power of two up to 2 MiB. Every buffer is aligned to at least 256 bytes.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.alignment = Some(bytes);
        self
    }

    /// What queries, leak lists and reports call the buffer.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Gives the buffer a chunk of its own, at offset zero.
    pub fn dedicated(mut self, dedicated: bool) -> Self {
        self.dedicated = dedicated;
        self
    }

    #[inline]
    pub(super) fn is_default(&self) -> bool {
        matches!(self, Self { alignment: None, label: None, dedicated: false, exact: false, patient: _ })
    }

    /// Keeps a dedicated buffer out of idle chunks that are larger than a new one would be.
    pub(crate) fn exact(mut self, exact: bool) -> Self {
        self.exact = exact;
        self
    }

    /// For libdunnage, whose frameworks run far ahead of the GPU with ever new sizes. Before the pool grows, the call gives
    /// its stream a fraction of a second to finish with the chunks that the new one replaces.
    #[doc(hidden)]
    pub fn patient(mut self) -> Self {
        self.patient = true;
        self
    }

    /// `None` for an empty buffer. `least_alignment` is that of the element type.
    #[inline]
    pub(super) fn request(&self, bytes: usize, least_alignment: usize) -> Result<Option<Request>> {
        let asked = self.alignment.unwrap_or(UNIT);
        let alignment = asked.max(least_alignment).max(UNIT);
        if !asked.is_power_of_two() || alignment > GRANULE {
            return Err(bad_alignment(asked.max(least_alignment * usize::from(alignment > GRANULE))));
        }
        if bytes > MOST_BYTES {
            return Err(too_large(bytes));
        }
        let size = if self.dedicated { bytes.next_multiple_of(GRANULE) } else { bytes };
        let need = Need {
            units: size.div_ceil(UNIT) as u32,
            alignment: (alignment / UNIT) as u32,
            dedicated: self.dedicated,
            exact: self.exact,
        };
        Ok((bytes > 0).then_some(Request { bytes, need, is_patient: self.patient }))
    }
}

#[cold]
fn bad_alignment(alignment: usize) -> Error {
    Error::invalid(format!(
        "an alignment of {alignment} bytes is not possible. Use a power of two up to 2 MiB."
    ))
}

#[cold]
fn too_large(bytes: usize) -> Error {
    Error::invalid(format!(
        "a buffer of {bytes} bytes is larger than a chunk can be (1023 GiB). Check the size for a negative number or an overflow."
    ))
}

/// A buffer that is being asked for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Request {
    pub(super) bytes: usize,
    pub(super) need: Need,
    pub(super) is_patient: bool,
}

impl Request {
    /// What the default options ask for, unless it is empty or too large.
    #[inline(always)]
    pub(super) fn ordinary(bytes: usize) -> Option<Self> {
        let need = Need { units: bytes.div_ceil(UNIT) as u32, alignment: 1, dedicated: false, exact: false };
        (1..=MOST_BYTES).contains(&bytes).then_some(Self { bytes, need, is_patient: false })
    }
}
