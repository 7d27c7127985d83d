//! The program's communicators, each from its first use to its end.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Once};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use super::homes::Home;
use super::{Adopter, complain};
use crate::cache::Gate;
use crate::sync::Mutex;
use crate::sys::nccl::{from_functions, is_switched_off, version_text};
use crate::sys::{NcclApi, NcclError, RelaxedCapture};
use crate::{Error, Nccl, NcclOptions, RawComm, Result};

/// The first NCCL that maps registered memory into its peers, and the first whose operations are not known to be all
/// hooked.
const COVERED: Range<i32> = 22300..23300;

/// What is done about a communicator's operations.
#[derive(Clone)]
pub(super) enum Standing {
    Covered(Arc<Communicator>),
    /// They are passed on as they are, for a reason that holds on all ranks.
    LeftAlone(&'static str),
}

/// How the program made memory known to NCCL.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claim {
    Record(usize),
    /// Zero if NCCL had not made the window yet when its call returned.
    Window(usize),
}

pub(super) struct Communicator {
    pub(super) registrar: Nccl,
    pub(super) home: Arc<Home>,
    pub(super) rank: i32,
    pub(super) ranks: i32,
    /// Whether NCCL registers the operands of a captured operation by itself.
    pub(super) registers_in_captures: bool,
    api: Arc<dyn NcclApi>,
    comm: RawComm,
    claims: Mutex<Vec<(Claim, Range<usize>)>>,
}

impl Communicator {
    fn gate(&self) -> &Gate {
        self.registrar.core().gate().expect("an NCCL registrar has a gate")
    }

    /// Keeps other threads' deregistrations off the communicator until the result is dropped.
    pub(super) fn lock(self: &Arc<Self>) -> Result<Locked> {
        // A thread that holds one gate only tries another. Its holder is deregistering, and waits for no further gate.
        while !self.gate().enter() {
            if self.gate().is_abandoned() {
                return Err(Error::Closed(self.registrar.name().into()));
            }
            std::thread::yield_now();
        }
        Ok(Locked(self.clone()))
    }

    /// Registers the region that `range` lies in, for as long as its memory lives. The caller holds the lock.
    ///
    /// False if NCCL has a record there already, which a graph may have kept of earlier memory, and whose bytes it would
    /// move. The cache knows only of those that it made, and the program makes others, so NCCL is asked.
    pub(super) fn register(&self, range: &Range<usize>) -> Result<bool> {
        if self.registrar.lookup(range.start, range.len())?.is_some() {
            return Ok(true);
        }
        // Of the records that cover an operand, NCCL uses the one that starts lowest.
        let base = self.registrar.runtime().classify(range.start)?.base;
        let _relaxed = RelaxedCapture::new(&**self.home.context().cuda())?;
        if self.registrar.core().ops.share_a_record([base, base + rustix::param::page_size()])? {
            return Ok(false);
        }
        match self.registrar.acquire(range.start, range.len()) {
            // The communicator is ready, as it could be asked, so the cache has found such a record further in.
            Err(Error::Busy(_)) => Ok(false),
            lease => lease.map(|_| true),
        }
    }

    /// Notes memory that the program has registered, or put in a window.
    pub(super) fn claim(&self, claim: Claim, range: Range<usize>) {
        self.claims.lock().push((claim, range));
    }

    pub(super) fn disclaim(&self, claim: Claim) {
        let mut claims = self.claims.lock();
        // NCCL counts the ranges that share a record, and the first of them contains the others.
        match claims.iter().rposition(|known| known.0 == claim) {
            Some(at) => drop(claims.remove(at)),
            None if matches!(claim, Claim::Window(_)) => claims.retain(|known| known.0 != Claim::Window(0)),
            None => {}
        }
    }

    pub(super) fn is_claimed(&self, range: &Range<usize>) -> bool {
        self.claims.lock().iter().any(|(_, claimed)| claimed.start <= range.start && range.end <= claimed.end)
    }
}

/// This thread's hold on a communicator's lock.
pub(super) struct Locked(pub(super) Arc<Communicator>);

impl Locked {
    /// Waits until a non-blocking communicator has queued its operations, and tells whether it did.
    pub(super) fn await_launch(&self) -> bool {
        while !self.0.gate().is_abandoned() {
            // SAFETY: the communicator is live until it is abandoned, and we hold its gate.
            match unsafe { self.0.api.async_error(self.0.comm) } {
                Ok(NcclError::IN_PROGRESS) => std::thread::yield_now(),
                status => return status == Ok(0),
            }
        }
        false
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.gate().leave();
    }
}

#[derive(Default)]
pub(super) struct Communicators(DashMap<RawComm, Standing, FxBuildHasher>);

impl Communicators {
    pub(super) fn known(&self, comm: RawComm) -> Option<Standing> {
        self.0.get(&comm).map(|standing| standing.clone())
    }

    /// # Safety
    /// `comm` is a communicator that the program is passing to NCCL on this thread, and `functions` finds that NCCL's.
    pub(super) unsafe fn meet(
        &self,
        adopter: &Adopter,
        comm: RawComm,
        functions: impl Fn(&str) -> *mut c_void,
    ) -> Result<Standing> {
        if let Some(standing) = self.known(comm) {
            return Ok(standing);
        }
        // SAFETY: the contracts are the same.
        let standing = unsafe { Self::judge(adopter, comm, functions) }?;
        self.0.insert(comm, standing.clone());
        Ok(standing)
    }

    /// # Safety
    /// As for `meet`.
    unsafe fn judge(
        adopter: &Adopter,
        comm: RawComm,
        functions: impl Fn(&str) -> *mut c_void,
    ) -> Result<Standing> {
        // SAFETY: the caller vouches for the functions.
        let api = unsafe { from_functions(&functions) };
        let version = api.version()?;
        if version < COVERED.start {
            const WHY: &str = "zero copy needs NCCL 2.23 or later";
            static TOLD: Once = Once::new();
            TOLD.call_once(|| {
                complain(format_args!("NCCL {} is left alone, as {WHY}.", version_text(version)))
            });
            return Ok(Standing::LeftAlone(WHY));
        }
        if version >= COVERED.end {
            return Err(Error::invalid(format!(
                "NCCL {} is newer than 2.32, and may have operations that --zero-copy would miss, which can hang. Use \
                 an older NCCL or a newer dunnage, or run without --zero-copy.",
                version_text(version)
            )));
        }
        // SAFETY: the caller vouches for the communicator.
        let (rank, ranks, ordinal) = unsafe { (api.rank(comm)?, api.count(comm)?, api.device(comm)?) };
        if ranks == 1 {
            return Ok(Standing::LeftAlone("the communicator has one rank"));
        }
        let home = match adopter.homes.open(ordinal as usize) {
            Err(Error::Unsupported { .. }) => return Ok(Standing::LeftAlone("the device has no VMM memory")),
            home => home?,
        };
        // SAFETY: the hooks close the registrar before the communicator ends, and we hold its lock around enqueues.
        let registrar =
            unsafe { Nccl::with_options(&adopter.runtime, comm, NcclOptions::new().functions(functions)) }?;
        adopter.tally.note_rank(rank);
        let (claims, registers_in_captures) =
            (Mutex::default(), api.shares_vmm() && !is_switched_off("NCCL_GRAPH_REGISTER"));
        Ok(Standing::Covered(Arc::new(Communicator {
            registrar,
            home,
            rank,
            ranks,
            registers_in_captures,
            api,
            comm,
            claims,
        })))
    }

    /// The communicator is about to end, and the hooks have closed its registrar.
    pub(super) fn forget(&self, comm: RawComm) {
        self.0.remove(&comm);
    }
}
