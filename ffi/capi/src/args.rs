//! Every pointer from C is checked here: outputs, structs that begin with their size, arrays and strings.
//!
//! # Safety
//! Each function takes a pointer that is null or valid as the crate's contract says.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use dunnage::{Error, Result, StreamRef};

use crate::call::invalid;
use crate::pool::{DUNNAGE_DEFAULT, DUNNAGE_OFF, DUNNAGE_ON};

/// No struct will ever be larger, so a `struct_size` above this was never set.
const LARGEST_STRUCT: usize = 4096;
const SIZE_FIELD: usize = size_of::<usize>();

#[cold]
pub(crate) fn null(name: &str) -> Error {
    invalid(format!("`{name}` is NULL. Pass a valid pointer."))
}

/// An output, known not to be null.
pub(crate) struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline]
    pub(crate) unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| null(name))
    }

    /// Returns `Ok`, so that it can end a body.
    #[inline]
    pub(crate) fn put(self, value: T) -> Result<()> {
        // SAFETY: the caller of `new` vouched for the pointer.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

/// Writes an output that the caller may leave out.
pub(crate) unsafe fn put_optional<T>(pointer: *mut T, value: T) -> Result<()> {
    NonNull::new(pointer).map_or(Ok(()), |pointer| Out(pointer).put(value))
}

impl Out<*mut c_char> {
    /// Gives a string that the caller passes to `free`.
    pub(crate) fn put_text(self, text: &str) -> Result<()> {
        // SAFETY: strndup reads at most that many bytes.
        let copy = unsafe { libc::strndup(text.as_ptr().cast(), text.len()) };
        assert!(!copy.is_null(), "the host is out of memory");
        self.put(copy)
    }
}

/// A `repr(C)` struct that later releases may lengthen.
///
/// # Safety
/// Its first field is `struct_size: usize`, and any bytes are a value of it: it has no `bool`, enum or reference.
pub(crate) unsafe trait Versioned: Sized {}

/// Declares structs [`Versioned`].
macro_rules! versioned {
    ($($name:ty),* $(,)?) => {$(
        const _: () = assert!(std::mem::offset_of!($name, struct_size) == 0);
        // SAFETY: the first field is checked above, and the C structs hold only numbers and pointers.
        unsafe impl $crate::args::Versioned for $name {}
    )*};
}
pub(crate) use versioned;

/// A C struct made of the Rust fields of the same names.
macro_rules! copied {
    ($name:ident, $from:expr, $($field:ident)*) => {{
        let from = $from;
        $name { struct_size: 0, $($field: from.$field,)* }
    }};
}
pub(crate) use copied;

/// The name of a type without its module.
pub(crate) fn c_name<T>() -> &'static str {
    std::any::type_name::<T>().rsplit("::").next().unwrap_or_default()
}

#[cold]
fn wrong_size(name: &str, size: usize) -> Error {
    invalid(format!("a {name} has a struct_size of {size}. Set it to sizeof({name})."))
}

#[inline]
unsafe fn struct_size<T: Versioned>(pointer: *const T) -> Result<usize> {
    let size = pointer.cast::<usize>().read_unaligned();
    if !(SIZE_FIELD..=LARGEST_STRUCT).contains(&size) || !size.is_multiple_of(SIZE_FIELD) {
        return Err(wrong_size(c_name::<T>(), size));
    }
    Ok(size)
}

/// Reads a struct from any release's header. Null, and fields that the caller's header lacks, are zero.
pub(crate) unsafe fn read<T: Versioned>(pointer: *const T) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    if !pointer.is_null() {
        let (size, bytes) = (struct_size(pointer)?, pointer.cast::<u8>());
        if (size_of::<T>()..size).any(|offset| bytes.add(offset).read() != 0) {
            let name = c_name::<T>();
            return Err(invalid(format!(
                "a {name} of {size} bytes sets fields that this libdunnage does not have. Upgrade it, or set struct_size to sizeof({name})."
            )));
        }
        bytes.copy_to_nonoverlapping(value.as_mut_ptr().cast(), size.min(size_of::<T>()));
    }
    Ok(value.assume_init())
}

/// Outputs that begin with their size: one struct, or an array whose first element gives the size of each.
pub(crate) struct OutStructs<T> {
    first: *mut T,
    size: usize,
    capacity: usize,
}

impl<T: Versioned> OutStructs<T> {
    pub(crate) unsafe fn one(pointer: *mut T, name: &str) -> Result<Self> {
        Self::array(pointer, 1, name)
    }

    pub(crate) unsafe fn array(first: *mut T, capacity: usize, name: &str) -> Result<Self> {
        let size = match capacity {
            0 => 0,
            _ if first.is_null() => return Err(null(name)),
            _ => struct_size(first)?,
        };
        Ok(Self { first, size, capacity })
    }

    #[inline]
    pub(crate) fn put(self, value: T) -> Result<()> {
        self.put_all([value]);
        Ok(())
    }

    /// Writes as many as fit. Each keeps the caller's `struct_size`, and fields that we lack are left alone.
    #[inline]
    pub(crate) fn put_all(self, values: impl IntoIterator<Item = T>) {
        for (position, value) in values.into_iter().take(self.capacity).enumerate() {
            // SAFETY: the caller of `array` vouched for `capacity` elements of `size` bytes.
            unsafe {
                let element = self.first.byte_add(position * self.size);
                match self.size < size_of::<T>() {
                    true => element.cast::<u8>().copy_from((&raw const value).cast(), self.size),
                    false => element.write_unaligned(value),
                }
                element.cast::<usize>().write_unaligned(self.size);
            }
        }
    }
}

/// An input array, which may be null if it is empty.
pub(crate) unsafe fn slice<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    check_array(first, count, name).map(|first| std::slice::from_raw_parts(first.as_ptr(), count))
}

/// An output array, which may be null if it is empty.
pub(crate) unsafe fn slice_mut<'a, T>(first: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    check_array(first, count, name).map(|first| std::slice::from_raw_parts_mut(first.as_ptr(), count))
}

fn check_array<T>(first: *const T, count: usize, name: &str) -> Result<NonNull<T>> {
    match NonNull::new(first.cast_mut()) {
        _ if count == 0 => Ok(NonNull::dangling()),
        Some(first) if first.is_aligned() && std::alloc::Layout::array::<T>(count).is_ok() => Ok(first),
        Some(_) => {
            Err(invalid(format!("`{name}` is misaligned, or cannot have {count} elements. Check both.")))
        }
        None => Err(null(name)),
    }
}

/// A string that may be null.
pub(crate) unsafe fn text(pointer: *const c_char) -> Option<String> {
    (!pointer.is_null()).then(|| CStr::from_ptr(pointer).to_string_lossy().into_owned())
}

/// As much of `text` as fits with its terminator, cut between characters.
pub(crate) fn fixed_text<const N: usize>(text: &str) -> [c_char; N] {
    let end = (0..N.min(text.len() + 1)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    std::array::from_fn(|at| if at < end { text.as_bytes()[at] as c_char } else { 0 })
}

/// A `cudaStream_t`.
#[inline]
pub(crate) unsafe fn stream(raw: *mut c_void) -> StreamRef<'static> {
    StreamRef::from_raw(raw)
}

/// Applies an option unless it is zero, which means the default.
pub(crate) fn unless_zero<O>(options: O, value: usize, set: impl FnOnce(O, usize) -> O) -> O {
    if value == 0 { options } else { set(options, value) }
}

/// An option that is on or off; `None` for the default.
#[inline]
pub(crate) fn switch(name: &str, value: impl Into<i64>) -> Result<Option<bool>> {
    let value = value.into();
    match value.try_into() {
        Ok(DUNNAGE_DEFAULT) => Ok(None),
        Ok(DUNNAGE_ON) => Ok(Some(true)),
        Ok(DUNNAGE_OFF) => Ok(Some(false)),
        _ => Err(unknown(name, value, "DUNNAGE_ON and DUNNAGE_OFF")),
    }
}

/// A [`switch`] that is off by default.
#[inline]
pub(crate) fn is_on(name: &str, value: impl Into<i64>) -> Result<bool> {
    Ok(switch(name, value)?.unwrap_or(false))
}

/// The error for a number that is none of its constants.
#[cold]
pub(crate) fn unknown(name: &str, value: impl std::fmt::Display, constants: &str) -> Error {
    invalid(format!("`{name}` is {value}. Use one of {constants}."))
}
