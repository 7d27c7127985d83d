//! CUPTI's callbacks on the driver's calls, as a source of frees.
//!
//! It takes one subscriber, so a profiler that comes later is refused. `libcupti.so` is taken from the process, the
//! library path or `$CUDA_HOME`.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use super::frees::{self, HookSource, Kind, PROCESS};
use super::library::{Shared, function_table, keep_loaded, loaded_files};
use crate::{Error, Result};

const DOMAIN_DRIVER_API: u32 = 1;
const SITE_ENTER: u32 = 0;
const MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: c_int = 39;

/// `CUpti_driver_api_trace_cbid`, whose numbers never change.
const CALLS: [(u32, Kind); 16] = [
    (11, Kind::ContextDestroy),      // cuCtxDestroy
    (13, Kind::Release),             // cuCtxDetach
    (33, Kind::Release),             // cuMemFree, whose address has only 32 bits
    (38, Kind::FreeHost),            // cuMemFreeHost
    (245, Kind::Free),               // cuMemFree_v2
    (302, Kind::FreeHost),           // cuMemHostUnregister
    (322, Kind::ContextDestroy),     // cuCtxDestroy_v2
    (330, Kind::IpcClose),           // cuIpcCloseMemHandle
    (387, Kind::Release),            // cuDevicePrimaryCtxRelease
    (389, Kind::ContextReset),       // cuDevicePrimaryCtxReset
    (544, Kind::Release),            // cuDevicePrimaryCtxRelease_v2
    (545, Kind::ContextReset),       // cuDevicePrimaryCtxReset_v2
    (552, Kind::Unmap),              // cuMemUnmap
    (600, Kind::FreeAsync),          // cuMemFreeAsync
    (601, Kind::FreeAsyncPerThread), // cuMemFreeAsync_ptsz
    (608, Kind::PoolDestroy),        // cuMemPoolDestroy
];

const MEM_CREATE: u32 = 549;

/// The calls that can run out of memory, and whether each may wait for the GPU.
const ALLOCATIONS: [(u32, bool); 5] = [
    (243, true), // cuMemAlloc_v2
    (244, true), // cuMemAllocPitch_v2
    (MEM_CREATE, true),
    (598, false), // cuMemAllocAsync
    (599, false), // cuMemAllocAsync_ptsz
];

/// The start of `CUpti_CallbackData`.
#[repr(C)]
pub(super) struct CallbackData {
    site: u32,
    function_name: *const c_char,
    /// A struct of the call's arguments.
    arguments: *const usize,
    result: *const i32,
    symbol_name: *const c_char,
    context: usize,
    context_id: u32,
    /// A word that is kept from a call's entry to its exit.
    correlation: *mut usize,
}

type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const CallbackData);

function_table!(Table {
    cuptiSubscribe(*mut usize, Callback, *mut c_void);
    cuptiEnableCallback(u32, usize, u32, u32);
    cuptiUnsubscribe(usize);
});

thread_local! {
    /// How many calls on this thread have been entered with a token and not left. An exit can come without its
    /// entry while callbacks are being switched on, and its correlation word is then undefined.
    static OPEN: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

/// A callback cannot repeat a call or change its result, so the memory is there only for the caller's next try.
///
/// # Safety
/// `data` is that of the call `id`.
unsafe fn note_shortage(id: u32, may_wait: bool, data: &CallbackData) {
    // SAFETY: a call that has ended has a result, the third argument of `cuMemCreate` is its properties, and the
    // token is used once.
    unsafe {
        if data.site != SITE_ENTER && *data.result == frees::OUT_OF_MEMORY {
            let location = if id == MEM_CREATE { frees::location_in(*data.arguments.add(2)) } else { 0 };
            let token = frees::before(Kind::Shortage as u32, location, may_wait.into());
            if token != 0 {
                frees::after(token, frees::OUT_OF_MEMORY);
            }
        }
    }
}

unsafe extern "C" fn callback(_: *mut c_void, domain: u32, id: u32, data: *const CallbackData) {
    if domain != DOMAIN_DRIVER_API {
        return;
    }
    if let Some(&(_, may_wait)) = ALLOCATIONS.iter().find(|call| call.0 == id) {
        // SAFETY: in this domain `data` is the call's `CUpti_CallbackData`.
        return unsafe { note_shortage(id, may_wait, &*data) };
    }
    let Some(&(_, kind)) = CALLS.iter().find(|call| call.0 == id) else { return };
    // SAFETY: in this domain `data` is a `CUpti_CallbackData`, and each kind reads only the arguments that it has.
    unsafe {
        let CallbackData { site, arguments, result, correlation, .. } = *data;
        if site == SITE_ENTER {
            let (subject, detail) = match kind {
                Kind::Release => (0, 0),
                Kind::ContextReset => (*arguments.cast::<u32>() as usize, 0),
                Kind::FreeAsync | Kind::FreeAsyncPerThread | Kind::Unmap => (*arguments, *arguments.add(1)),
                _ => (*arguments, 0),
            };
            *correlation = frees::before(kind as u32, subject, detail);
            if *correlation != 0 {
                OPEN.set(OPEN.get() + 1);
            }
        } else if *correlation != 0 && OPEN.get() > 0 {
            OPEN.set(OPEN.get() - 1);
            frees::after(*correlation, *result);
        }
    }
}

/// The copy that the process has, as two would not know of each other's subscribers, or else an installed one.
fn open() -> Result<Shared> {
    let is_cupti = |file: &&String| {
        Path::new(file).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libcupti"))
    };
    if let Some(library) = loaded_files().iter().filter(is_cupti).find_map(|file| Shared::loaded(file)) {
        return Ok(library);
    }
    let toolkit = std::env::var("CUDA_HOME").unwrap_or_else(|_| "/usr/local/cuda".into());
    let folders = [String::new(), format!("{toolkit}/lib64/"), format!("{toolkit}/extras/CUPTI/lib64/")];
    let names = ["libcupti.so.13", "libcupti.so.12", "libcupti.so"];
    let mut paths = folders.iter().flat_map(|folder| names.map(|name| format!("{folder}{name}")));
    paths.find_map(|path| Shared::open(&path).ok()).ok_or_else(|| Error::LibraryMissing {
        library: "CUPTI",
        cause: format!("no libcupti.so is on the library path or under {toolkit}"),
        remedy: "Put the folder that has it on LD_LIBRARY_PATH, set CUDA_HOME, or start the program with `dunnage run`.",
    })
}

fn refusal(call: &str, code: c_int) -> Error {
    Error::Unsupported {
        what: "CUPTI cannot report frees",
        cause: match code {
            MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED => {
                "it takes one subscriber, and a profiler or another copy of dunnage has that place".into()
            }
            _ => format!("{call} returned {code}"),
        },
        remedy: "Lookups go on being checked. For hooks, start the program with `dunnage run`.",
    }
}

/// Makes CUPTI the source of the installed driver's frees, unless there is one.
pub(crate) fn subscribe() -> Result<()> {
    static SUBSCRIBING: Mutex<()> = Mutex::new(());
    if PROCESS.source().is_some() {
        return Ok(());
    }
    let library = open()?;
    // SAFETY: the symbols come from CUPTI, which is never unloaded.
    let table = unsafe { Table::resolve(&|name| library.symbol(name)) };
    let Table {
        cuptiSubscribe: Some(subscribe),
        cuptiEnableCallback: Some(enable),
        cuptiUnsubscribe: Some(leave),
    } = table
    else {
        return Err(Error::LibraryMissing {
            library: "CUPTI",
            cause: "the library that was found has no callback functions".into(),
            remedy: "Put the CUDA toolkit's CUPTI first on LD_LIBRARY_PATH.",
        });
    };
    keep_loaded(callback as *const () as usize);
    let _one_at_a_time = SUBSCRIBING.lock().unwrap_or_else(PoisonError::into_inner);
    if PROCESS.source().is_some() {
        return Ok(());
    }
    let mut subscriber = 0;
    // SAFETY: the callback has CUPTI's signature and stays loaded, and the subscriber is the one just made.
    unsafe {
        match subscribe(&raw mut subscriber, callback, null_mut()) {
            0 => {}
            code => return Err(refusal("cuptiSubscribe", code)),
        }
        let ids = CALLS.iter().map(|call| call.0).chain(ALLOCATIONS.iter().map(|call| call.0));
        let mut codes = ids.map(|id| enable(1, subscriber, DOMAIN_DRIVER_API, id));
        if let Some(code) = codes.find(|&code| code != 0) {
            leave(subscriber);
            return Err(refusal("cuptiEnableCallback", code));
        }
    }
    PROCESS.set_source(HookSource::Cupti);
    Ok(())
}
