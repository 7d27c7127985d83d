//! Copies, all made by one copier that lives as long as the process.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use dunnage::{Copier, CopierOptions, CopyOptions, Error, GdrcopyPolicy, Result, Route, Source, Target};

use crate::args::{
    self, Out, OutStructs, fixed_text, is_on, null, put_optional, switch, unknown, unless_zero, versioned,
};
use crate::call::{self, call, dunnage_status, invalid, runtime};
use crate::handle;
use crate::registrar::dunnage_registrar;

/// There was nothing to move: zero bytes, or a range onto itself.
pub const DUNNAGE_ROUTE_NONE: i32 = 0;
/// The CPU, between two host ends.
pub const DUNNAGE_ROUTE_MEMCPY: i32 = 1;
/// The CPU, through GDRCopy's mapping of device memory.
pub const DUNNAGE_ROUTE_GDRCOPY: i32 = 2;
/// The driver, in the program's context.
pub const DUNNAGE_ROUTE_COPY_ENGINE: i32 = 3;
/// The driver, in a context that runs none of the program's kernels.
pub const DUNNAGE_ROUTE_SECOND_CONTEXT: i32 = 4;

/// By their numbers.
const ROUTES: [Route; 5] =
    [Route::None, Route::Memcpy, Route::Gdrcopy, Route::CopyEngine, Route::SecondContext];

/// How all copies use GDRCopy. Zero is the default of each.
#[repr(C)]
pub struct dunnage_copier_options {
    struct_size: usize,
    /// A registrar from dunnage_registrar_gdrcopy, whose pins and budget are shared; by default copies open their own.
    registrar: *mut dunnage_registrar,
    /// The largest copy to a device that prefers GDRCopy; 32 KiB by default.
    write_threshold: usize,
    /// The largest copy from a device that prefers GDRCopy; 2 KiB by default.
    read_threshold: usize,
    /// DUNNAGE_OFF never loads GDRCopy; by default it is used where it works.
    gdrcopy: i32,
    /// DUNNAGE_ON makes every fallback from GDRCopy an error.
    require_gdrcopy: i32,
}

/// What one copy waits for, and which route it may take. Zero is the default of each.
#[repr(C)]
pub struct dunnage_copy_options {
    struct_size: usize,
    /// The stream whose work the copy follows; the legacy default stream by default.
    stream: *mut c_void,
    /// With DUNNAGE_ON the copy follows no stream and never waits for a running kernel, or it is refused. Between host
    /// and device that needs GDRCopy, or VMM memory and dunnage_second_context_open.
    progress_safe: i32,
    /// One of DUNNAGE_ROUTE_*, to take whatever the size or to fail; by default the best one.
    route: i32,
}

/// What all copies have done. A copy that was split at seams counts once for each piece.
#[repr(C)]
pub struct dunnage_copy_stats {
    struct_size: usize,
    /// The copies by each of DUNNAGE_ROUTE_*.
    copies: [u64; 8],
    /// Their bytes.
    bytes: [u64; 8],
    /// The copies that preferred GDRCopy and could not have it.
    gdrcopy_fallbacks: u64,
    /// Why GDRCopy is not in use, or else why the last of those copies fell back; otherwise empty.
    gdrcopy_fallback: [c_char; 512],
}
versioned!(dunnage_copier_options, dunnage_copy_options, dunnage_copy_stats);

/// One part of a scattered range. It has the layout of `struct iovec`.
#[repr(C)]
pub struct dunnage_part {
    ptr: *mut c_void,
    bytes: usize,
}

static COPIER: OnceLock<Copier> = OnceLock::new();

#[inline]
pub(crate) fn copier() -> Result<&'static Copier> {
    match COPIER.get() {
        Some(copier) => Ok(copier),
        None => Copier::new(runtime()?).map(|copier| COPIER.get_or_init(|| copier)),
    }
}

pub(crate) unsafe fn copy_options(options: *const dunnage_copy_options) -> Result<CopyOptions<'static>> {
    let given = args::read(options)?;
    let options = match is_on("progress_safe", given.progress_safe)? {
        false => args::stream(given.stream).into(),
        true if given.stream.is_null() => CopyOptions::progress_safe(),
        true => {
            return Err(invalid(
                "a progress-safe copy follows no stream. Set `stream` or `progress_safe`, not both.",
            ));
        }
    };
    match ROUTES.into_iter().find(|&route| route as i32 == given.route) {
        Some(Route::None) => Ok(options),
        Some(route) => Ok(options.require(route)),
        None => Err(unknown("route", given.route, "DUNNAGE_ROUTE_*")),
    }
}

#[inline]
pub(crate) unsafe fn source(ptr: *const c_void, bytes: usize) -> Source<'static> {
    Source::raw(ptr as usize, bytes)
}

#[inline]
pub(crate) unsafe fn target(ptr: *mut c_void, bytes: usize) -> Target<'static> {
    Target::raw(ptr as usize, bytes)
}

pub(crate) unsafe fn gather(
    to: Target<'_>,
    (parts, count): (*const dunnage_part, usize),
    offset: usize,
    options: CopyOptions<'_>,
) -> Result<usize> {
    let parts: Vec<_> =
        args::slice(parts, count, "parts")?.iter().map(|part| source(part.ptr, part.bytes)).collect();
    copier()?.gather(to, &parts, offset, options)
}

pub(crate) unsafe fn scatter(
    (parts, count): (*const dunnage_part, usize),
    offset: usize,
    from: Source<'_>,
    options: CopyOptions<'_>,
) -> Result<usize> {
    let mut parts: Vec<_> =
        args::slice(parts, count, "parts")?.iter().map(|part| target(part.ptr, part.bytes)).collect();
    copier()?.scatter(&mut parts, offset, from, options)
}

/// Sets how copies use GDRCopy. It may be called once, before any other function that copies or stages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_copy_configure(options: *const dunnage_copier_options) -> dunnage_status {
    call(|| {
        let given = args::read(options)?;
        let policy = match (
            switch("gdrcopy", given.gdrcopy)?.unwrap_or(true),
            is_on("require_gdrcopy", given.require_gdrcopy)?,
        ) {
            (true, false) => GdrcopyPolicy::Auto,
            (true, true) => GdrcopyPolicy::Required,
            (false, false) => GdrcopyPolicy::Off,
            (false, true) => return Err(invalid("GDRCopy is both switched off and required. Choose one.")),
        };
        let mut options = CopierOptions::new().gdrcopy_policy(policy);
        options = unless_zero(options, given.write_threshold, CopierOptions::write_threshold);
        options = unless_zero(options, given.read_threshold, CopierOptions::read_threshold);
        if !given.registrar.is_null() {
            options = options.gdrcopy(handle::get(given.registrar)?.gdrcopy()?);
        }
        let late = |_| {
            Error::Busy(
                "copies are already set up. Call dunnage_copy_configure once, before the first.".into(),
            )
        };
        COPIER.set(Copier::with_options(runtime()?, options)?).map_err(late)
    })
}

/// Blocking. Copies between any kinds of memory, after the work on the legacy default stream, as cudaMemcpy does.
/// The copy is complete on return, also between two device ends. Nothing is written if a range runs past its
/// allocation or its pool buffer, or if the two overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_copy(dst: *mut c_void, src: *const c_void, bytes: usize) -> dunnage_status {
    call(|| copier()?.copy(target(dst, bytes), source(src, bytes)).map(drop))
}

/// As dunnage_copy, with options. `route`, which may be NULL, gets one of DUNNAGE_ROUTE_*.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_copy_with(
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
    options: *const dunnage_copy_options,
    route: *mut i32,
) -> dunnage_status {
    call(|| {
        put_optional(
            route,
            copier()?.copy_with(target(dst, bytes), source(src, bytes), copy_options(options)?)? as i32,
        )
    })
}

/// Queues a copy on a stream, and calls `done` exactly once, however early the copy fails; in it,
/// dunnage_last_error() has the cause. This call itself fails only if `done` is NULL.
///
/// `done` runs on the driver's callback thread, or on this one if nothing was left queued. It may call neither CUDA
/// nor any other function of dunnage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_copy_async(
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
    stream: *mut c_void,
    done: Option<unsafe extern "C" fn(user: *mut c_void, status: dunnage_status, route: i32)>,
    user: *mut c_void,
) -> dunnage_status {
    let Some(done) = done else { return call::fail(null("done")) };
    let user = user as usize;
    let finish = move |result: Result<Route>| match result {
        Ok(route) => done(user as _, 0, route as i32),
        Err(error) => done(user as _, call::fail(error), DUNNAGE_ROUTE_NONE),
    };
    let status = call(|| {
        copier()?.copy_async(target(dst, bytes), source(src, bytes), args::stream(stream), finish);
        Ok(())
    });
    if status != 0 {
        done(user as _, status, DUNNAGE_ROUTE_NONE);
    }
    0
}

/// Fills `dst` from the parts, taken as one run of bytes and entered at `offset`. `copied` is less than `bytes` if
/// the run ends first. All parts are checked before any is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_gather(
    dst: *mut c_void,
    bytes: usize,
    parts: *const dunnage_part,
    count: usize,
    offset: usize,
    options: *const dunnage_copy_options,
    copied: *mut usize,
) -> dunnage_status {
    call(|| {
        Out::new(copied, "copied")?.put(gather(
            target(dst, bytes),
            (parts, count),
            offset,
            copy_options(options)?,
        )?)
    })
}

/// The inverse of dunnage_gather: spreads `src` over the parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_scatter(
    parts: *const dunnage_part,
    count: usize,
    offset: usize,
    src: *const c_void,
    bytes: usize,
    options: *const dunnage_copy_options,
    copied: *mut usize,
) -> dunnage_status {
    call(|| {
        Out::new(copied, "copied")?.put(scatter(
            (parts, count),
            offset,
            source(src, bytes),
            copy_options(options)?,
        )?)
    })
}

/// Blocking. Makes the context through which progress-safe copies reach a device's VMM memory where GDRCopy cannot.
/// It takes about 260 MiB of the device. Call it before any kernel can wait for the host; a second call does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_second_context_open(device: c_int) -> dunnage_status {
    call(|| copier()?.open_second_context(&call::device(device)?))
}

/// Blocking. Gives that context's memory back.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_second_context_close(device: c_int) -> dunnage_status {
    call(|| copier()?.close_second_context(&call::device(device)?))
}

/// How often each route was taken, and why GDRCopy was not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_copy_get_stats(out: *mut dunnage_copy_stats) -> dunnage_status {
    call(|| {
        let (out, copier) = (OutStructs::one(out, "out")?, copier()?);
        let stats = copier.stats();
        out.put(dunnage_copy_stats {
            struct_size: 0,
            copies: std::array::from_fn(|at| ROUTES.get(at).map_or(0, |&route| stats.copies(route))),
            bytes: std::array::from_fn(|at| ROUTES.get(at).map_or(0, |&route| stats.bytes(route))),
            gdrcopy_fallbacks: stats.gdrcopy_fallbacks(),
            gdrcopy_fallback: fixed_text(&copier.gdrcopy_fallback().unwrap_or_default()),
        })
    })
}
