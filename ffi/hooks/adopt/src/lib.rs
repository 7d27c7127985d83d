//! `libdunnage_adopt.so`: the copy of dunnage that answers an unmodified program's calls. It is apart from libdunnage,
//! so it shares no state with a copy that the program links to.

use std::ffi::{CStr, c_char};

use dunnage::adopt::{Answer, answer_to};

/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_adopt_v1(name: *const c_char) -> Option<Answer> {
    // SAFETY: the caller vouches for it.
    answer_to(unsafe { CStr::from_ptr(name) }.to_str().ok()?)
}
