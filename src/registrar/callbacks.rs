//! A registrar made of the user's own functions: verbs, libfabric, UCX.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Registrar, registration_failed};
use crate::cache::{Budget, Discipline, Handles, RegistrarOps};
use crate::device::PointerInfo;
use crate::sys::not_forked;
use crate::{Error, Result, Runtime};

/// Pieces are multiples of this, the largest page that a host or a GPU pins.
const PAGE: usize = 64 << 10;

/// How to register a whole region with your own library.
///
/// The methods run on whichever thread needs them, several at once for different regions, and under none of
/// dunnage's locks. They may allocate, free and acquire; where that would have to wait for another thread, it
/// fails with [`Error::Busy`](crate::Error::Busy) instead.
pub trait Register: Send + Sync + 'static {
    /// Registers the region, and returns a handle that leases will carry. With
    /// [pieces](RegistrarOptions::piece_bytes), its base and size are those of one piece.
    fn register(&self, region: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>>;

    /// Undoes one successful `register`, exactly once. Foreign memory may already be gone.
    fn deregister(&self, base: usize, bytes: usize, handle: usize);

    /// Why the region cannot be registered, if that is known without trying.
    fn refusal(&self, _region: &PointerInfo) -> Option<String> {
        None
    }
}

/// Options for a custom registrar. By default it has no budget, and registers whole regions.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RegistrarOptions {
    budget: Budget,
    piece_bytes: Option<usize>,
}

impl RegistrarOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    budget_setters!();

    /// The most that one registration covers, a multiple of 64 KiB. Larger regions are registered in pieces, and one
    /// acquire can cover at most that much.
    pub fn piece_bytes(mut self, bytes: usize) -> Self {
        self.piece_bytes = Some(bytes);
        self
    }
}

const PANICKED: &str = "its callback panicked";

struct Callbacks<R> {
    name: String,
    user: R,
    piece_bytes: usize,
}

impl<R: Register> RegistrarOps for Callbacks<R> {
    fn refusal(&self, region: &PointerInfo) -> Option<String> {
        catch_unwind(AssertUnwindSafe(|| self.user.refusal(region))).unwrap_or_else(|_| Some(PANICKED.into()))
    }

    /// Pieces lie end to end from the region's base. A range across two gets one that overlaps both, at as round an
    /// offset as will do, so that its neighbours find it too.
    fn extent(&self, region: &PointerInfo, wanted: &Range<usize>) -> Result<Range<usize>> {
        let most = self.piece_bytes;
        let from = |step: usize| {
            let start = wanted.start - (wanted.start - region.base) % step;
            start..region.range().end.min(start.saturating_add(most))
        };
        [most, most / 2, PAGE, 1].map(from).into_iter().find(|piece| wanted.end <= piece.end).ok_or_else(|| {
            Error::invalid(format!(
                "{} registers at most {most} bytes in one piece, and {} were asked for. Acquire them in parts.",
                self.name,
                wanted.len()
            ))
        })
    }

    fn piece_bytes(&self) -> usize {
        self.piece_bytes
    }

    fn register(&self, region: &PointerInfo, range: &Range<usize>) -> Result<Handles> {
        let piece = PointerInfo { base: range.start, bytes: range.len(), ..*region };
        let register = || self.user.register(&piece).map_err(|error| error.to_string());
        let cause = match catch_unwind(AssertUnwindSafe(register)) {
            Ok(Ok(handle)) => return Ok(Handles { handle, mapping: 0 }),
            Ok(Err(cause)) => cause,
            Err(_) => PANICKED.into(),
        };
        Err(registration_failed(&self.name, range, cause))
    }

    fn deregister(&self, range: &Range<usize>, handles: Handles) {
        if catch_unwind(AssertUnwindSafe(|| self.user.deregister(range.start, range.len(), handles.handle)))
            .is_err()
        {
            tracing::warn!(registrar = self.name, "the deregister callback panicked");
        }
    }
}

/// A user's callbacks for whole regions, whose failures and panics are errors.
pub(crate) fn guarded(name: &str, user: impl Register) -> Box<dyn RegistrarOps> {
    Box::new(Callbacks { name: name.into(), user, piece_bytes: usize::MAX })
}

impl Registrar {
    /// A registrar that calls your functions. When `register` fails, dead and then idle registrations are
    /// evicted and it is tried again.
    pub fn custom(
        runtime: &Runtime,
        name: &str,
        user: impl Register,
        options: RegistrarOptions,
    ) -> Result<Self> {
        not_forked()?;
        if let Some(bytes) = options.piece_bytes.filter(|&bytes| bytes == 0 || !bytes.is_multiple_of(PAGE)) {
            return Err(Error::invalid(format!(
                "a piece of {bytes} bytes is not usable. Use a multiple of 64 KiB."
            )));
        }
        let ops =
            Callbacks { name: name.into(), user, piece_bytes: options.piece_bytes.unwrap_or(usize::MAX) };
        Ok(Self::new(runtime, name.into(), ops, Discipline::Cached(options.budget)))
    }
}
