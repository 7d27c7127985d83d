//! Driver result codes, and what each usually means.

use std::fmt;

/// A driver call that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct CudaError {
    /// The function, without its version suffix.
    pub call: &'static str,
    /// The `CUresult`.
    pub code: i32,
}

macro_rules! codes {
    ($($name:ident = $code:literal $advice:literal,)*) => {
        impl CudaError {
            $(#[doc = concat!("`CUDA_ERROR_", stringify!($name), "`.")] pub const $name: i32 = $code;)*
        }
        const CODES: &[(i32, &str, &str)] = &[$(($code, stringify!($name), $advice),)*];
    };
}

codes! {
    INVALID_VALUE = 1 "",
    OUT_OF_MEMORY = 2 "Free some memory, or ask for less.",
    NOT_INITIALIZED = 3 "CUDA cannot be used before cuInit, nor after a fork.",
    DEINITIALIZED = 4 "The process is exiting and the driver has shut down.",
    STUB_LIBRARY = 34 "Take the toolkit's `stubs` folder off LD_LIBRARY_PATH.",
    NO_DEVICE = 100 "Check CUDA_VISIBLE_DEVICES and `nvidia-smi`.",
    INVALID_DEVICE = 101 "",
    INVALID_CONTEXT = 201 "",
    ALREADY_MAPPED = 208 "",
    PEER_ACCESS_UNSUPPORTED = 217 "",
    OPERATING_SYSTEM = 304 "Check the limit on open files.",
    INVALID_HANDLE = 400 "Was the stream or event destroyed, or made for another device?",
    ILLEGAL_STATE = 401 "",
    NOT_FOUND = 500 "The installed driver may be too old for this call.",
    NOT_READY = 600 "",
    ILLEGAL_ADDRESS = 700 "An earlier kernel faulted; find it with compute-sanitizer.",
    CONTEXT_IS_DESTROYED = 709 "The device was reset.",
    HOST_MEMORY_ALREADY_REGISTERED = 712 "",
    HOST_MEMORY_NOT_REGISTERED = 713 "",
    LAUNCH_FAILED = 719 "An earlier kernel faulted; find it with compute-sanitizer.",
    NOT_PERMITTED = 800 "",
    NOT_SUPPORTED = 801 "",
    SYSTEM_NOT_READY = 802 "Is nvidia-fabricmanager running?",
    SYSTEM_DRIVER_MISMATCH = 803 "libcuda and the kernel module differ in version; reboot or reinstall the driver.",
    STREAM_CAPTURE_UNSUPPORTED = 900 "A graph is being captured; use the stream-ordered form of this call.",
    STREAM_CAPTURE_INVALIDATED = 901 "An earlier call broke the capture; end it and begin again.",
    STREAM_CAPTURE_MERGE = 902 "",
    STREAM_CAPTURE_UNMATCHED = 903 "",
    STREAM_CAPTURE_UNJOINED = 904 "",
    STREAM_CAPTURE_ISOLATION = 905 "",
    STREAM_CAPTURE_IMPLICIT = 906 "The legacy default stream cannot be used while a blocking stream is captured.",
    CAPTURED_EVENT = 907 "",
    STREAM_CAPTURE_WRONG_THREAD = 908 "",
    UNKNOWN = 999 "",
}

impl CudaError {
    /// What a call gives when the library lacks its function.
    pub(crate) const MISSING: i32 = Self::NOT_FOUND;

    /// The failure of `call`, whose `_v2` or similar suffix is dropped.
    #[cold]
    #[doc(hidden)]
    pub fn new(call: &'static str, code: i32) -> Self {
        Self { call: call.split_once('_').map_or(call, |(name, _)| name), code }
    }

    /// The name of the code without `CUDA_ERROR_`, if dunnage knows it.
    pub fn name(&self) -> Option<&'static str> {
        self.row().map(|row| row.1)
    }

    fn row(&self) -> Option<&'static (i32, &'static str, &'static str)> {
        CODES.iter().find(|row| row.0 == self.code)
    }
}

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row() {
            Some((code, name, "")) => write!(f, "{} returned {name} ({code})", self.call),
            Some((code, name, advice)) => write!(f, "{} returned {name} ({code}). {advice}", self.call),
            None => write!(f, "{} returned CUresult {}", self.call, self.code),
        }
    }
}
