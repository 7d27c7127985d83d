//! The one way in: no panic leaves, a forked child does nothing, and each failure leaves its message.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use dunnage::{Device, Error, Result, Runtime};

use crate::args::fixed_text;

/// DUNNAGE_OK, or one of DUNNAGE_ERROR_*. Later releases may add errors.
pub type dunnage_status = i32;

thread_local! {
    /// It has no destructor, so exit handlers can use it.
    static MESSAGE: UnsafeCell<[c_char; 2048]> = const { UnsafeCell::new([0; 2048]) };
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> dunnage_status {
    let checked = || dunnage::sys::not_forked().and_then(|()| body()).map_or_else(fail, |()| 0);
    catch_unwind(AssertUnwindSafe(checked)).unwrap_or_else(panicked)
}

/// Makes `error` this thread's last, and gives its status.
#[cold]
pub(crate) fn fail(error: Error) -> dunnage_status {
    let text = fixed_text(&error.to_string());
    // SAFETY: only this thread reaches the cell, and no reference to it is kept.
    MESSAGE.with(|message| unsafe { message.get().write(text) });
    error.kind() as dunnage_status
}

#[cold]
fn panicked(payload: Box<dyn Any + Send>) -> dunnage_status {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    fail(Error::Internal(text.unwrap_or("a panic").into()))
}

pub(crate) fn last_message() -> *const c_char {
    MESSAGE.with(|message| message.get().cast_const().cast())
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::InvalidArgument(message.into())
}

/// The runtime behind every C call.
#[inline]
pub(crate) fn runtime() -> Result<&'static Runtime> {
    static STARTED: OnceLock<&Runtime> = OnceLock::new();
    #[cold]
    fn start() -> Result<&'static Runtime> {
        crate::log::start()?;
        Runtime::system().map(|runtime| *STARTED.get_or_init(|| runtime))
    }
    STARTED.get().map_or_else(start, |runtime| Ok(runtime))
}

/// A device with its primary context.
pub(crate) fn device(ordinal: i32) -> Result<Device> {
    let negative = |_| invalid(format!("the device number {ordinal} is negative. Devices count from 0."));
    runtime()?.device(ordinal.try_into().map_err(negative)?)
}
