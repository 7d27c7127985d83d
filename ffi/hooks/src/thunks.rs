//! Functions that are handed out in place of an address that was looked up, and call that very address.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use crate::functions::Function;
use crate::loader;

type Thunk = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32;

const COUNT: usize = 128;
const FUNCTION_SHIFT: u32 = 56;

/// For each thunk that is in use, its target with its function in the top byte. They are never given back.
static SLOTS: [AtomicUsize; COUNT] = [const { AtomicUsize::new(0) }; COUNT];
/// A function for which no thunk was left.
static MISSED: AtomicU8 = AtomicU8::new(u8::MAX);

#[inline(never)]
unsafe extern "C" fn call(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, slot: usize) -> i32 {
    let word = SLOTS[slot].load(Acquire);
    // SAFETY: the program calls this thunk as the function that it looked up, whose address is in the slot.
    unsafe { Function((word >> FUNCTION_SHIFT) as u8).call(word % (1 << FUNCTION_SHIFT), [a, b, c, d, e, f]) }
}

unsafe extern "C" fn thunk<const ROW: usize, const COLUMN: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> i32 {
    // SAFETY: a thunk is handed out only once its slot is filled.
    unsafe { call(a, b, c, d, e, f, ROW * 8 + COLUMN) }
}

const fn row<const R: usize>() -> [Thunk; 8] {
    [
        thunk::<R, 0>,
        thunk::<R, 1>,
        thunk::<R, 2>,
        thunk::<R, 3>,
        thunk::<R, 4>,
        thunk::<R, 5>,
        thunk::<R, 6>,
        thunk::<R, 7>,
    ]
}

#[rustfmt::skip]
static THUNKS: [[Thunk; 8]; COUNT / 8] = [
    row::<0>(), row::<1>(), row::<2>(), row::<3>(), row::<4>(), row::<5>(), row::<6>(), row::<7>(),
    row::<8>(), row::<9>(), row::<10>(), row::<11>(), row::<12>(), row::<13>(), row::<14>(), row::<15>(),
];

/// What to hand out for `address`, where `function` was found.
pub fn wrap(function: Function, address: usize) -> usize {
    if address == 0 || loader::is_ours(address) {
        return address;
    }
    let word = usize::from(function.0) << FUNCTION_SHIFT | address;
    let claim = |slot: &AtomicUsize| {
        slot.compare_exchange(0, word, AcqRel, Acquire).err().is_none_or(|other| other == word)
    };
    match SLOTS.iter().position(claim) {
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
