//! NCCL's calls.

use std::cell::Cell;

use crate::adopt::communicator::{Claim, Standing};
use crate::adopt::operands::Fate;
use crate::adopt::{Adopter, batch, complain};
use crate::sys::NcclError;
use crate::sys::frees::Offer;
use crate::sys::nccl::{Operation, Verb};
use crate::{Error, RawComm, RawStream, Result};

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// NCCL reaches some of its own functions through our exports, on the caller's thread and on its own.
pub(super) fn unless_nested(offer: &Offer, answer: impl FnOnce() -> i32) -> i32 {
    if crate::sys::forked() || IS_INSIDE.get() || offer.is_from_nccl() {
        return offer.forward();
    }
    IS_INSIDE.set(true);
    let status = answer();
    IS_INSIDE.set(false);
    status
}

/// The status that the program gets. NCCL has its own log for its own errors.
fn status(call: &str, result: Result<i32>) -> i32 {
    result.unwrap_or_else(|error| match error {
        Error::Nccl(error) if error.code > 0 => error.code,
        _ => {
            complain(format_args!("{call} fails: {error}"));
            match error {
                Error::Cuda(_) | Error::OutOfMemory { .. } | Error::ContextLost { .. } => {
                    NcclError::UNHANDLED_CUDA
                }
                _ => NcclError::INVALID_USAGE,
            }
        }
    })
}

/// The standing of a communicator that the program is passing to NCCL. `None` if NCCL is sure to refuse it.
unsafe fn meet(offer: &Offer, comm: RawComm) -> Option<(&'static Adopter, Result<Standing>)> {
    let adopter = (comm.0 != 0).then(|| Adopter::start(offer))??;
    // SAFETY: the offer is of a call of this NCCL, with this communicator.
    Some((adopter, unsafe { adopter.communicators.meet(adopter, comm, offer.neighbours()) }))
}

/// A send, a receive or a collective. Its arguments are one or two `buffers`, the count, the type, a reduction and a
/// peer if it has them, the communicator and the stream.
pub(super) unsafe fn operation(offer: &Offer, verb: Verb, buffers: usize) -> i32 {
    let mut rest = offer.arguments[buffers..].iter().copied();
    let mut next = |is_taken: bool| is_taken.then(|| rest.next()).flatten().unwrap_or(0);
    let operation = Operation {
        verb,
        from: offer.arguments[0],
        to: offer.arguments[buffers - 1],
        count: next(true),
        datatype: next(true) as i32,
        reduction: next(verb.reduces()) as i32,
        peer: next(verb.has_peer()) as i32,
        comm: RawComm(next(true)),
        stream: RawStream(next(true)),
    };
    // SAFETY: the contracts are the same.
    let Some((adopter, standing)) = (unsafe { meet(offer, operation.comm) }) else { return offer.forward() };
    let result = standing.and_then(|standing| match standing {
        Standing::LeftAlone(why) => {
            adopter.tally.note_operation(verb, &[(Fate::LeftAlone(why), operation.block().unwrap_or(0))]);
            Ok(offer.forward())
        }
        Standing::Covered(communicator) => batch::enqueue(&communicator, operation, |plan| {
            let both = [plan.operation.from, plan.operation.to];
            adopter.tally.note_operation(verb, &plan.fates);
            // SAFETY: each operand is the program's, or as large a stage or second address.
            unsafe { offer.forward_with(if verb == Verb::Send { &both[..1] } else { &both[2 - buffers..] }) }
        }),
    });
    let is_refused = result.is_err();
    let status = status(verb.name(), result);
    if is_refused {
        batch::note_refusal(status);
    }
    status
}

pub(super) fn start_group(offer: &Offer) -> i32 {
    let status = offer.forward();
    if status == 0 {
        batch::start_group();
    }
    status
}

pub(super) fn end_group(offer: &Offer) -> i32 {
    status("ncclGroupEnd", batch::end_group().launch(|| offer.forward()))
}

/// `ncclGroupSimulateEnd`.
pub(super) fn simulate_group(offer: &Offer) -> i32 {
    let (batch, status) = (batch::end_group(), offer.forward());
    batch.discard();
    status
}

fn claim(handle: usize, is_window: bool) -> Claim {
    if is_window { Claim::Window(handle) } else { Claim::Record(handle) }
}

/// `ncclCommRegister(comm, address, bytes, &handle)`, or the same for a window.
pub(super) unsafe fn register(offer: &Offer, is_window: bool) -> i32 {
    let [comm, address, bytes, out, ..] = offer.arguments;
    // SAFETY: the contracts are the same.
    let Some((adopter, Ok(Standing::Covered(communicator)))) = (unsafe { meet(offer, RawComm(comm)) }) else {
        return offer.forward();
    };
    let _lock = communicator.lock();
    // A record of the whole chunk goes first. The program then shares that one, so the cache knows of all there are.
    if adopter.served.find(address).is_some() {
        let _the_program_hears_from_nccl = communicator.register(&(address..address + 1));
    }
    let status = offer.forward();
    // SAFETY: it is the program's variable for the handle, which NCCL's own thread may write at any time.
    let handle =
        (batch::is_accepted(status) && out != 0).then(|| unsafe { (out as *const usize).read_volatile() });
    if let Some(handle) = handle.filter(|&handle| handle != 0 || is_window) {
        communicator.claim(claim(handle, is_window), address..address.saturating_add(bytes));
    }
    status
}

/// `ncclCommDeregister(comm, handle)`, or the same for a window.
pub(super) fn deregister(offer: &Offer, is_window: bool) -> i32 {
    let [comm, handle, ..] = offer.arguments;
    let standing = Adopter::started().and_then(|adopter| adopter.communicators.known(RawComm(comm)));
    let Some(Standing::Covered(communicator)) = standing else { return offer.forward() };
    let _lock = communicator.lock();
    communicator.disclaim(claim(handle, is_window));
    offer.forward()
}

/// Any call that ends a communicator, which is its first argument.
pub(super) fn end(offer: &Offer) -> i32 {
    if let Some(adopter) = Adopter::started() {
        adopter.communicators.forget(RawComm(offer.arguments[0]));
    }
    offer.forward()
}
