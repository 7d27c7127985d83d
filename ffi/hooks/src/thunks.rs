//! Functions that are handed out in place of an address that was looked up, and call that very address.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use crate::functions::Function;
use crate::loader;
use crate::offer_abi::Arguments;
use crate::trampolines::{Hook, enter};

type Thunk = unsafe extern "C" fn();

pub const COUNT: usize = 256;
const FUNCTION_SHIFT: u32 = 56;

/// For each thunk that is in use, its target with its function in the top byte. They are never given back.
static SLOTS: [AtomicUsize; COUNT] = [const { AtomicUsize::new(0) }; COUNT];
/// A function for which no thunk was left.
static MISSED: AtomicU8 = AtomicU8::new(u8::MAX);

/// The function and the target in a slot that is in use.
pub fn held_in(slot: usize) -> (Function, usize) {
    let word = SLOTS[slot].load(Acquire);
    (Function((word >> FUNCTION_SHIFT) as u8), word % (1 << FUNCTION_SHIFT))
}

/// The slot that holds these, unless none is left.
pub fn slot_for(function: Function, target: usize) -> Option<usize> {
    let word = usize::from(function.0) << FUNCTION_SHIFT | target;
    SLOTS.iter().position(|slot| {
        slot.compare_exchange(0, word, AcqRel, Acquire).err().is_none_or(|other| other == word)
    })
}

#[inline(never)]
unsafe fn call(arguments: &Arguments, caller: usize, slot: usize) -> i32 {
    let (function, target) = held_in(slot);
    // SAFETY: the program calls this thunk as the function that it looked up, whose address is in the slot.
    unsafe { function.call(target, *arguments, caller) }
}

struct Slot<const ROW: usize, const COLUMN: usize>;

impl<const ROW: usize, const COLUMN: usize> Hook for Slot<ROW, COLUMN> {
    #[inline(always)]
    unsafe fn call(arguments: Arguments, caller: usize) -> i32 {
        // SAFETY: a thunk is handed out only once its slot is filled.
        unsafe { call(&arguments, caller, ROW * 16 + COLUMN) }
    }
}

#[unsafe(naked)]
unsafe extern "C" fn thunk<const ROW: usize, const COLUMN: usize>() {
    enter!(Slot<ROW, COLUMN>)
}

macro_rules! square {
    ($($index:literal)*) => {{
        const fn row<const ROW: usize>() -> [Thunk; 16] {
            [$(thunk::<ROW, $index>),*]
        }
        [$(row::<$index>()),*]
    }};
}

static THUNKS: [[Thunk; 16]; COUNT / 16] = square!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// What to hand out for `address`, where `function` was found.
pub fn wrap(function: Function, address: usize) -> usize {
    if address == 0 || !function.is_wanted() || loader::is_ours(address) {
        return address;
    }
    match slot_for(function, address) {
        Some(slot) => THUNKS.as_flattened()[slot] as usize,
        None => {
            MISSED.store(function.0, Relaxed);
            address
        }
    }
}

pub fn missed() -> Option<Function> {
    Function::all().nth(MISSED.load(Relaxed).into())
}
