//! Throwing PyTorch's C++ exceptions without being compiled against PyTorch.
//!
//! It follows the Itanium C++ ABI. A symbol's name spells out its signature, so a PyTorch that differs lacks the symbol,
//! and the package refuses it before the allocator is installed.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::libdunnage::{LIMIT_REACHED, OUT_OF_MEMORY, Pointer, Status, dunnage_last_error};

/// Several times the size of `c10::Error`, which is 128 bytes in PyTorch 2.11.
const ERROR_BYTES: usize = 1024;

/// `std::string`.
type Text = [usize; 4];

#[repr(C)]
#[derive(Clone, Copy)]
struct Class {
    type_info: usize,
    vtable: usize,
}

/// The addresses that `dunnage/torch.py` looks up, in its order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Symbols {
    allocate_exception: unsafe extern "C" fn(usize) -> *mut *const usize,
    throw: Throw,
    construct_text: unsafe extern "C" fn(*mut Text, *const c_char, &u8),
    destroy_text: unsafe extern "C" fn(*mut Text),
    /// `Error(std::string, Backtrace, const void *caller)`
    construct_error: unsafe extern "C" fn(*mut *const usize, *mut Text, &mut [usize; 2], Pointer),
    error: Class,
    out_of_memory: Class,
}

type Throw = unsafe extern "C-unwind" fn(*mut *const usize, usize, usize) -> !;

static SYMBOLS: OnceLock<Symbols> = OnceLock::new();

/// It comes before any allocation.
#[unsafe(no_mangle)]
pub extern "C" fn torch_set_symbols(symbols: &Symbols) {
    SYMBOLS.get_or_init(|| *symbols);
}

/// An exception that is ready to be thrown.
#[derive(Clone, Copy)]
pub struct Exception {
    throw: Throw,
    object: *mut *const usize,
    type_info: usize,
    destructor: usize,
}

impl Exception {
    /// For the call into libdunnage that has just failed on this thread.
    pub unsafe fn of(status: Status) -> Self {
        let symbols = SYMBOLS.get().expect("the package sets the symbols first");
        // Libraries that search for a batch size look for PyTorch's own words.
        let (class, start) = match status {
            OUT_OF_MEMORY | LIMIT_REACHED => (symbols.out_of_memory, "CUDA out of memory. dunnage: "),
            _ => (symbols.error, "dunnage: "),
        };
        let message = [start.as_bytes(), CStr::from_ptr(dunnage_last_error()).to_bytes()].concat();
        let (message, mut text) = (CString::from_vec_unchecked(message), Text::default());
        let object = (symbols.allocate_exception)(ERROR_BYTES);
        (symbols.construct_text)(&raw mut text, message.as_ptr(), &0);
        (symbols.construct_error)(object, &raw mut text, &mut [0; 2], null_mut());
        (symbols.destroy_text)(&raw mut text);
        // The derived class adds no field. Its methods begin at the table's third word, with the destructor.
        let methods = (class.vtable as *const usize).add(2);
        object.write(methods);
        Self { throw: symbols.throw, object, type_info: class.type_info, destructor: methods.read() }
    }
}

/// No Rust frame between here and PyTorch may have anything to drop. A portable build links an unwinder of its own,
/// which cannot run a clean-up for the C++ library's.
pub unsafe fn throw(exception: Exception) -> ! {
    (exception.throw)(exception.object, exception.type_info, exception.destructor)
}
