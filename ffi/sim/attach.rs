//! How the other stand-ins reach the process's one simulator, which lives in the stand-in `libcuda.so.1`.

use std::any::TypeId;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use dunnage::sim::Sim;
use dunnage::sys::Platform;

/// Its methods run in `libcuda.so.1`, and so share that library's thread state. `None` if the driver in this
/// process is not the stand-in of this build, or cannot start.
pub fn platform() -> Option<&'static dyn Platform> {
    type Lend = fn(TypeId) -> Option<&'static dyn Platform>;
    // SAFETY: a symbol of this name has this type, and checks by the type id that its build is ours.
    let lend = unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        let symbol = (!driver.is_null()).then(|| libc::dlsym(driver, c"dunnage_sim_lend".as_ptr()))?;
        std::mem::transmute::<*mut c_void, Option<Lend>>(symbol)?
    };
    lend(TypeId::of::<Sim>())
}

/// Gives the status of `body`, or `broken` if it panics.
pub fn status(broken: i32, body: impl FnOnce() -> Result<(), i32>) -> i32 {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(broken)).err().unwrap_or(0)
}
