//! What works before `cuInit`: finding functions by name, and naming errors.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::{LazyLock, Mutex, PoisonError};

use dunnage::sys::CudaError;

use crate::export::{Code, Exports, given, put, put_optional, require, status};
use crate::{context, copy, graph, memory, process, stream, vmm};

const PER_THREAD_FLAG: u64 = 2;
const FOUND: i32 = 0;
const NOT_FOUND: i32 = 1;

/// The CUDA version from which a form is the one meant. Older forms than those exported are not simulated.
const SINCE: &[(&str, i32)] = &[
    ("cuCtxCreate_v3", 11040),
    ("cuCtxCreate_v4", 12050),
    ("cuCtxGetDevice_v2", 13000),
    ("cuCtxSynchronize_v2", 13000),
    ("cuGetProcAddress_v2", 12000),
    ("cuLaunchHostFunc_v2", 13010),
    ("cuStreamBeginCapture_v2", 10010),
    ("cuStreamGetCaptureInfo_v2", 11030),
    ("cuStreamGetCaptureInfo_v3", 12030),
    ("cuStreamGetCtx_v2", 12050),
];

static EXPORTS: LazyLock<Exports> = LazyLock::new(|| {
    let own = [
        ("cuInit", process::cuInit as *const ()),
        ("cuGetErrorName", cuGetErrorName as _),
        ("cuGetErrorString", cuGetErrorString as _),
        ("cuGetProcAddress", cuGetProcAddress as _),
        ("cuGetProcAddress_v2", cuGetProcAddress_v2 as _),
    ];
    let modules =
        [context::exports, copy::exports, graph::exports, memory::exports, stream::exports, vmm::exports];
    modules
        .iter()
        .flat_map(|exports| exports())
        .chain(own.map(|(name, address)| (name, address as usize)))
        .collect()
});

/// The newest form of `base` that `version` has, and its per-thread form if there is one and it is asked for.
fn find(base: &str, version: i32, per_thread: bool) -> Option<usize> {
    let forms = EXPORTS.iter().filter_map(|&(name, address)| {
        let legacy = name.trim_end_matches("_ptsz").trim_end_matches("_ptds");
        let since = SINCE.iter().find(|row| row.0 == legacy).map_or(0, |row| row.1);
        let fits = name.split('_').next() == Some(base) && since <= version && (per_thread || legacy == name);
        fits.then_some((legacy, name, address))
    });
    forms.max().map(|form| form.2)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    out: *mut usize,
    version: i32,
    flags: u64,
    result: *mut i32,
) -> i32 {
    status(|| {
        let name = given(name).map(|_| CStr::from_ptr(name).to_string_lossy())?;
        let address = find(&name, version, flags & PER_THREAD_FLAG != 0);
        put(out, || Ok(address.unwrap_or(0)))?;
        put_optional(result, if address.is_some() { FOUND } else { NOT_FOUND })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(name: *const c_char, out: *mut usize, version: i32, flags: u64) -> i32 {
    let mut result = FOUND;
    match cuGetProcAddress_v2(name, out, version, flags, &mut result) {
        0 => status(|| require(result == FOUND, CudaError::NOT_FOUND)),
        code => code,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: i32, out: *mut *const c_char) -> i32 {
    static NAMES: Mutex<BTreeMap<i32, CString>> = Mutex::new(BTreeMap::new());
    status(|| {
        put(out, || Ok(std::ptr::null()))?;
        let name = match code {
            0 => "CUDA_SUCCESS".into(),
            _ => format!(
                "CUDA_ERROR_{}",
                CudaError::new("", code).name().ok_or(Code(CudaError::INVALID_VALUE))?
            ),
        };
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        put(out, || Ok(names.entry(code).or_insert(CString::new(name).unwrap_or_default()).as_ptr()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: i32, out: *mut *const c_char) -> i32 {
    cuGetErrorName(code, out)
}
