//! The copies of dunnage in the process. None ever leaves: each keeps its own library from being unloaded.

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::abi::{Kind, Subscriber};
use crate::functions::Function;
use crate::{exports, loader, thunks};

/// Filled from the front.
static ALL: [AtomicPtr<Subscriber>; 256] = [const { AtomicPtr::new(null_mut()) }; 256];

/// Tells every subscriber before `call`, and those that ask for it afterwards.
#[inline]
pub fn around(kind: Kind, subject: usize, detail: usize, call: impl FnOnce() -> i32) -> i32 {
    around_from(0, (kind, subject, detail), call)
}

fn around_from(first: usize, news: (Kind, usize, usize), call: impl FnOnce() -> i32) -> i32 {
    for (index, slot) in ALL.iter().enumerate().skip(first) {
        // SAFETY: a subscriber stays valid for the life of the process.
        let Some(subscriber) = (unsafe { slot.load(Acquire).as_ref() }) else { break };
        let token = (subscriber.before)(news.0 as u32, news.1, news.2);
        if token != 0 {
            let result = around_from(index + 1, news, call);
            // SAFETY: the token is this subscriber's, from this thread, and is used once.
            unsafe { (subscriber.after)(token, result) };
            return result;
        }
    }
    call()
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

/// Linking to this library, or loading it late, leaves the driver's or libc's own function in front of ours.
#[unsafe(no_mangle)]
extern "C" fn dunnage_hooks_gap_v1() -> *const c_char {
    let of_driver = Function::all().filter(|function| !function.is_nccl()).map(Function::name);
    let shadowed = of_driver.chain([c"dlsym"]).find(|name| loader::is_behind_original(name));
    shadowed.or_else(|| thunks::missed().map(Function::name)).map_or(null(), |name| name.as_ptr())
}
