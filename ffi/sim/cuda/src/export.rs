//! Declaring driver functions, and what their bodies share.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dunnage::sys::cuda::RawStream;
use dunnage::sys::{Cuda, CudaError};

use crate::process;

/// A `CUresult` that is not success.
pub struct Code(pub i32);

impl From<CudaError> for Code {
    fn from(error: CudaError) -> Self {
        Self(error.code)
    }
}

pub type Outcome<T = ()> = Result<T, Code>;

/// Exported names, and the addresses of their functions.
pub type Exports = Vec<(&'static str, usize)>;

/// Exports functions, and lists them in `exports()` for `cuGetProcAddress`. A name after `|` is the form for the
/// per-thread default stream. Bodies get the driver, and the [`Null`] of their form.
macro_rules! exports {
    (|$cuda:ident, $null:ident| $(fn $name:ident $(| $per_thread:ident)? ($($arguments:tt)*) $body:block)*) => {
        $(exports!(@forms $cuda $null ($($arguments)*) $body $name $($per_thread)?);)*

        pub fn exports() -> $crate::export::Exports {
            vec![$((stringify!($name), $name as *const () as usize), $((stringify!($per_thread), $per_thread as *const () as usize),)?)*]
        }
    };
    (@forms $cuda:ident $null:ident $arguments:tt $body:block $name:ident $($per_thread:ident)?) => {
        exports!(@one $cuda $null LEGACY $arguments $body $name);
        $(exports!(@one $cuda $null PER_THREAD $arguments $body $per_thread);)?
    };
    (@one $cuda:ident $null:ident $stream:ident $arguments:tt $body:block $name:ident) => {
        #[unsafe(no_mangle)]
        #[allow(unused_variables, reason = "not every body needs the driver and the default stream")]
        unsafe extern "C" fn $name $arguments -> i32 {
            let $null = $crate::export::Null(dunnage::sys::cuda::RawStream::$stream);
            $crate::export::run(stringify!($name), &mut |$cuda| {
                let _ = $body?;
                Ok(())
            })
        }
    };
}

/// The stream that the null stream stands for.
#[derive(Clone, Copy)]
pub struct Null(pub RawStream);

impl Null {
    pub fn or(self, stream: RawStream) -> RawStream {
        if stream == RawStream::NULL { self.0 } else { stream }
    }
}

pub fn run(name: &str, body: &mut dyn FnMut(&dyn Cuda) -> Outcome) -> i32 {
    status(|| body(process::driver(name)?))
}

pub fn status(body: impl FnOnce() -> Outcome) -> i32 {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or(Err(Code(CudaError::UNKNOWN)))
        .map_or_else(|code| code.0, |()| 0)
}

pub fn require(condition: bool, code: i32) -> Outcome {
    if condition { Ok(()) } else { Err(Code(code)) }
}

pub fn valid(condition: bool) -> Outcome {
    require(condition, CudaError::INVALID_VALUE)
}

/// Makes a value, unless there is nowhere to put it.
pub unsafe fn put<T>(out: *mut T, make: impl FnOnce() -> Result<T, CudaError>) -> Outcome {
    valid(!out.is_null())?;
    out.write_unaligned(make()?);
    Ok(())
}

pub unsafe fn put_optional<T>(out: *mut T, value: T) -> Outcome {
    if out.is_null() { Ok(()) } else { put(out, || Ok(value)) }
}

pub unsafe fn given<'a, T>(pointer: *const T) -> Outcome<&'a T> {
    pointer.as_ref().ok_or(Code(CudaError::INVALID_VALUE))
}
