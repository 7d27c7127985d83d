//! The copies of dunnage in the process. None ever leaves: each keeps its own library from being unloaded.

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::abi::{Kind, OUT_OF_MEMORY, Subscriber};
use crate::functions::Function;
use crate::{exports, loader, thunks};

/// Filled from the front.
static ALL: [AtomicPtr<Subscriber>; 256] = [const { AtomicPtr::new(null_mut()) }; 256];

/// Tells every subscriber before `call`, and those that ask for it afterwards.
#[inline(always)]
pub fn around(kind: Kind, subject: usize, detail: usize, call: impl Fn() -> i32 + Copy) -> i32 {
    match next_token(0, kind, subject, detail) {
        None => call(),
        // A copy, or what `call` holds would be put in memory for the usual case too.
        Some(first) => with_token(first, kind, subject, detail, &{ call }),
    }
}

/// Repeats a `call` that ran out of memory: once subscribers have released what is ready, and once more after they
/// have waited for the rest.
#[cold]
pub fn retry(location: usize, may_wait: bool, call: &dyn Fn() -> i32) -> i32 {
    let mut results = (0..=usize::from(may_wait)).filter_map(|waits| {
        let first = next_token(0, Kind::Shortage, location, waits)?;
        Some(with_token(first, Kind::Shortage, location, waits, call))
    });
    results.find(|&result| result != OUT_OF_MEMORY).unwrap_or(OUT_OF_MEMORY)
}

/// A subscriber's place, and the token that it gave.
type Token = (usize, &'static Subscriber, usize);

#[inline(always)]
fn next_token(first: usize, kind: Kind, subject: usize, detail: usize) -> Option<Token> {
    for (index, slot) in ALL.iter().enumerate().skip(first) {
        // SAFETY: a subscriber stays valid for the life of the process.
        let subscriber = unsafe { slot.load(Acquire).as_ref() }?;
        let token = (subscriber.before)(kind as u32, subject, detail);
        if token != 0 {
            return Some((index, subscriber, token));
        }
    }
    None
}

/// The stack keeps the tokens.
#[cold]
fn with_token(
    (index, subscriber, token): Token,
    kind: Kind,
    subject: usize,
    detail: usize,
    call: &dyn Fn() -> i32,
) -> i32 {
    let result = match next_token(index + 1, kind, subject, detail) {
        None => call(),
        Some(next) => with_token(next, kind, subject, detail, call),
    };
    // SAFETY: the token is this subscriber's, from this thread, and is used once.
    unsafe { (subscriber.after)(token, result) };
    result
}

/// # Safety
/// `subscriber` and its functions stay valid for the life of the process.
#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_hooks_subscribe_v1(subscriber: *mut Subscriber) -> c_int {
    exports::find_driver();
    let has_place =
        ALL.iter().any(|slot| match slot.compare_exchange(null_mut(), subscriber, AcqRel, Acquire) {
            Ok(_) => true,
            Err(other) => other == subscriber,
        });
    c_int::from(!has_place || subscriber.is_null())
}

/// Linking to this library, or loading it late, leaves the driver's, NCCL's or libc's function in front of ours.
#[unsafe(no_mangle)]
extern "C" fn dunnage_hooks_gap_v1() -> *const c_char {
    let shadowed = Function::all()
        .filter(|function| function.is_wanted())
        .map(Function::name)
        .chain([c"dlsym"])
        .find(|name| loader::is_behind_original(name));
    shadowed.or_else(|| thunks::missed().map(Function::name)).map_or(null(), |name| name.as_ptr())
}
