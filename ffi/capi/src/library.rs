//! The library as a whole: its version, the last error, and its devices.

use std::ffi::{c_char, c_int};

use crate::args::{Out, OutStructs, fixed_text, versioned};
use crate::call::{self, call, dunnage_status, runtime};

/// A device.
#[repr(C)]
pub struct dunnage_device_info {
    struct_size: usize,
    /// What the device has free.
    free_bytes: usize,
    /// All its memory.
    total_bytes: usize,
    /// Nonzero if the driver is the simulator's stand-in.
    simulated: i64,
    /// Its product name.
    name: [c_char; 128],
}
versioned!(dunnage_device_info);

/// The version of the library that is loaded, in the form of DUNNAGE_VERSION.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_version() -> c_int {
    let parts =
        [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    parts.iter().fold(0, |version, part| version * 100 + part.parse().unwrap_or(0))
}

/// What failed last on this thread, why, and what to do; empty if nothing has. It is never NULL, and a call that
/// succeeds leaves it alone.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_last_error() -> *const c_char {
    call::last_message()
}

/// How many devices this process sees.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_device_count(out: *mut c_int) -> dunnage_status {
    call(|| Out::new(out, "out")?.put(runtime()?.device_count()? as c_int))
}

/// Describes a device. This starts its primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_device_get_info(
    device: c_int,
    out: *mut dunnage_device_info,
) -> dunnage_status {
    call(|| {
        let (out, device) = (OutStructs::one(out, "out")?, call::device(device)?);
        let (free_bytes, total_bytes) = device.context().memory_info()?;
        let (simulated, name) = (device.runtime().is_simulated().into(), fixed_text(&device.name()?));
        out.put(dunnage_device_info { struct_size: 0, free_bytes, total_bytes, simulated, name })
    })
}
