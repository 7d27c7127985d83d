//! Free hooks, the explicit "about to free" calls, and the user's callbacks.

use std::ffi::{c_char, c_int, c_void};

use dunnage::{HookSource, PointerInfo, Watch, Watcher};

use crate::args::{self, Out, OutStructs, fixed_text, null, versioned};
use crate::call::{self, call, dunnage_status, runtime};
use crate::handle;
use crate::pointer::dunnage_pointer_info;

/// Nothing tells dunnage of frees.
pub const DUNNAGE_HOOKS_NONE: i32 = 0;
/// libdunnage_hooks.so does.
pub const DUNNAGE_HOOKS_PRELOAD: i32 = 1;
/// CUPTI does.
pub const DUNNAGE_HOOKS_CUPTI: i32 = 2;

/// Whether dunnage hears of frees. Only dunnage_hooks_test proves that it does.
#[repr(C)]
pub struct dunnage_hooks_info {
    struct_size: usize,
    /// One of DUNNAGE_HOOKS_*.
    source: i32,
    /// Nonzero if hits on foreign memory skip their check.
    trusted: i32,
    /// If there is no source: what follows from that, and the remedy. Otherwise empty.
    fallback: [c_char; 384],
}

/// Callbacks with which another library's cache follows dunnage's. Either may be NULL. They run on the thread that
/// frees, several at once, while the memory is still there, and may call dunnage.
#[repr(C)]
pub struct dunnage_watcher_ops {
    struct_size: usize,
    /// A pool's buffer or a foreign allocation is about to be freed. GPU work may still be using it.
    buffer_freeing: Option<unsafe extern "C" fn(user: *mut c_void, ptr: *mut c_void, bytes: usize)>,
    /// A region is about to be unmapped. If it is a pool's chunk, its GPU work has finished.
    region_unmapping: Option<unsafe extern "C" fn(user: *mut c_void, region: *const dunnage_pointer_info)>,
}
versioned!(dunnage_hooks_info, dunnage_watcher_ops);

/// Subscribed callbacks.
pub struct dunnage_watcher {
    _watch: Watch,
}

struct Callbacks {
    ops: dunnage_watcher_ops,
    user: usize,
}

impl Watcher for Callbacks {
    fn buffer_freeing(&self, address: usize, bytes: usize) {
        if let Some(callback) = self.ops.buffer_freeing {
            // SAFETY: the program gave this callback and its argument, to be called from any thread.
            unsafe { callback(self.user as _, address as _, bytes) }
        }
    }

    fn region_unmapping(&self, region: &PointerInfo) {
        if let Some(callback) = self.ops.region_unmapping {
            // SAFETY: as above.
            unsafe { callback(self.user as _, &region.into()) }
        }
    }
}

/// Says whether dunnage hears of frees. The preloaded library is found by itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_hooks_get_info(out: *mut dunnage_hooks_info) -> dunnage_status {
    call(|| {
        let (out, status) = (OutStructs::one(out, "out")?, runtime()?.hooks());
        let source = match status.source {
            Some(HookSource::Preload) => DUNNAGE_HOOKS_PRELOAD,
            Some(HookSource::Cupti) => DUNNAGE_HOOKS_CUPTI,
            _ => DUNNAGE_HOOKS_NONE,
        };
        let fallback = fixed_text(&status.fallback.unwrap_or_default());
        out.put(dunnage_hooks_info { struct_size: 0, source, trusted: status.trusted.into(), fallback })
    })
}

/// Hears of frees through CUPTI from now on, unless there already is a source. If a profiler holds CUPTI, this gives
/// DUNNAGE_ERROR_UNSUPPORTED and lookups go on being checked.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_hooks_use_cupti() -> dunnage_status {
    call(|| runtime()?.use_cupti())
}

/// Blocking. Allocates, registers and frees memory of a device in each way, and succeeds if hooks evicted all of it.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_hooks_test(device: c_int) -> dunnage_status {
    call(|| call::device(device)?.test_hooks().map(drop))
}

/// Blocking. Runs dunnage_hooks_test, and if that passes, stops asking the driver on each hit whether foreign memory
/// is still the same, on all devices. Async-pool, graph and managed memory is still checked.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_hooks_trust(device: c_int) -> dunnage_status {
    call(|| call::device(device)?.trust_hooks())
}

/// Checks every hit on foreign memory again.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_hooks_distrust() -> dunnage_status {
    call(|| runtime().map(|runtime| runtime.distrust_hooks()))
}

/// Does what a hook does, for an allocator that is about to give a range back to the driver: it evicts every foreign
/// region that the range touches. If any is registered, it is blocking.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_about_to_free(ptr: *const c_void, bytes: usize) -> dunnage_status {
    call(|| runtime()?.about_to_free(ptr as usize, bytes).map(drop))
}

/// As dunnage_about_to_free, without waiting. Lookups miss at once, and a later miss, sweep or close deregisters
/// after the work queued on `stream` so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_about_to_free_async(
    ptr: *const c_void,
    bytes: usize,
    stream: *mut c_void,
) -> dunnage_status {
    call(|| runtime()?.about_to_free_on(ptr as usize, bytes, args::stream(stream)).map(drop))
}

/// Calls your functions with `user` for every pool's buffers and chunks, and for all foreign memory whose free a hook
/// sees or dunnage_about_to_free announces. `ops` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_watcher_create(
    ops: *const dunnage_watcher_ops,
    user: *mut c_void,
    out: *mut *mut dunnage_watcher,
) -> dunnage_status {
    call(|| {
        let out = Out::new(out, "out")?;
        let ops = if ops.is_null() { Err(null("ops")) } else { args::read(ops) }?;
        let watch = runtime()?.watch(Callbacks { ops, user: user as usize })?;
        out.put(handle::insert(dunnage_watcher { _watch: watch })?)
    })
}

/// Ends the callbacks. It waits for those under way, unless this thread is inside a callback itself or holds a
/// communicator's lock.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_watcher_destroy(watcher: *mut dunnage_watcher) -> dunnage_status {
    call(|| handle::remove(watcher).map(drop))
}
