//! The stand-in `libgdrapi.so.2`: GDRCopy's C functions on the simulator in the stand-in `libcuda.so.1`.
//!
//! # Safety
//! Each exported function has the contract of the real one.
#![allow(unsafe_op_in_unsafe_fn, reason = "one contract, stated above")]

#[path = "../../attach.rs"]
mod attach;

use std::sync::{Arc, LazyLock};

use dunnage::sys::gdrcopy::{GdrResult, PinInfo, RawGdr, RawPin};
use dunnage::sys::{GdrApi, GdrError};

static GDRCOPY: LazyLock<Option<Arc<dyn GdrApi>>> = LazyLock::new(|| attach::platform()?.gdrcopy().ok());

fn run(body: &dyn Fn(&dyn GdrApi) -> GdrResult) -> i32 {
    attach::status(libc::EIO, || body(GDRCOPY.as_deref().ok_or(libc::ENODEV)?).map_err(|error| error.code))
}

/// Makes a value, unless there is nowhere to put it.
unsafe fn put<T>(out: *mut T, make: impl FnOnce() -> GdrResult<T>) -> GdrResult {
    if out.is_null() { Err(GdrError::new("", libc::EINVAL)) } else { make().map(|value| out.write(value)) }
}

macro_rules! exports {
    (|$api:ident| $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            run(&|$api| $body)
        }
    )*};
}

exports! { |api|
    fn gdr_close(gdr: RawGdr) { api.close(gdr) }
    fn gdr_get_attribute(gdr: RawGdr, attribute: i32, out: *mut i32) { put(out, || api.attribute(gdr, attribute)) }
    fn gdr_pin_buffer(gdr: RawGdr, address: usize, bytes: usize, _token: u64, _space: u32, out: *mut RawPin) {
        put(out, || api.pin(gdr, address, bytes))
    }
    fn gdr_pin_buffer_v2(gdr: RawGdr, address: usize, bytes: usize, _flags: u32, out: *mut RawPin) {
        put(out, || api.pin(gdr, address, bytes))
    }
    fn gdr_unpin_buffer(gdr: RawGdr, pin: RawPin) { api.unpin(gdr, pin) }
    fn gdr_map(gdr: RawGdr, pin: RawPin, out: *mut usize, bytes: usize) { put(out, || api.map(gdr, pin, bytes)) }
    fn gdr_map_v2(gdr: RawGdr, pin: RawPin, out: *mut usize, bytes: usize, _flags: i32) { put(out, || api.map(gdr, pin, bytes)) }
    fn gdr_unmap(gdr: RawGdr, pin: RawPin, mapping: usize, bytes: usize) { api.unmap(gdr, pin, mapping, bytes) }
    fn gdr_get_info_v2(gdr: RawGdr, pin: RawPin, out: *mut PinInfo) { put(out, || api.info(gdr, pin)) }
    fn gdr_copy_to_mapping(pin: RawPin, mapped: usize, from: *const u8, bytes: usize) { api.copy_to(pin, mapped, from, bytes) }
    fn gdr_copy_from_mapping(pin: RawPin, to: *mut u8, mapped: usize, bytes: usize) { api.copy_from(pin, to, mapped, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_open() -> RawGdr {
    GDRCOPY.as_ref().and_then(|api| api.open()).unwrap_or_default()
}

/// A profile without GDRCopy stands for a machine that has the library but not its kernel module.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_runtime_get_version(major: *mut i32, minor: *mut i32) {
    (*major, *minor) = GDRCOPY.as_ref().map_or(dunnage::sim::Gdrcopy::default().version, |api| api.version());
}
