//! Bounce pools and the eager protocol.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use dunnage::{Bounce, BounceOptions, BouncePool, Error, Result};

use crate::args::{self, Out, OutStructs, copied, null, put_optional, unless_zero, versioned};
use crate::call::{self, call, dunnage_status, invalid};
use crate::copy::{copier, copy_options, dunnage_copy_options, source, target};
use crate::handle;
use crate::pool::dunnage_pool;
use crate::registrar::dunnage_registrar;

/// A fixed number of equal buffers to stage messages in. It never grows.
pub struct dunnage_bounce_pool(pub(crate) BouncePool);

/// What a dunnage_bounce stands for.
pub struct dunnage_bounce_token(Bounce);

/// Options for a bounce pool. Zero is the default of each.
#[repr(C)]
pub struct dunnage_bounce_options {
    struct_size: usize,
    /// The size of each buffer, and so of a fragment and of the largest eager message; 4 MiB by default.
    buffer_bytes: usize,
    /// How many buffers there are; 8 by default.
    buffers: usize,
    /// The most buffers that one pipeline keeps busy with copies; by default one less than half, and at least one.
    depth: usize,
    /// How long to wait for another thread to give a buffer back; 10,000 by default.
    timeout_ms: usize,
    /// A pool of the device to take the buffers from; by default they are pinned host memory.
    pool: *mut dunnage_pool,
    /// Registers the buffers once. The bounce pool holds a lease on it.
    registrar: *mut dunnage_registrar,
}

/// What a bounce pool holds and has done.
#[repr(C)]
pub struct dunnage_bounce_stats {
    struct_size: usize,
    buffer_bytes: usize,
    buffers: usize,
    /// How many are taken.
    in_use: usize,
    peak_in_use: usize,
    /// How often one was wanted and none was free.
    shortages: u64,
}
versioned!(dunnage_bounce_options, dunnage_bounce_stats);

/// A bounce buffer that no stream is using, so that an outside reader or writer may have it. Its size is fixed.
#[repr(C)]
pub struct dunnage_bounce {
    ptr: *mut c_void,
    /// The size of its message or fragment; for a buffer that was just taken, all of it.
    bytes: usize,
    /// Where a pipeline's fragment lies in its message; otherwise zero.
    offset: usize,
    /// Its handle with the pool's registrar, or NULL.
    handle: *mut c_void,
    /// Private.
    token: *mut dunnage_bounce_token,
}

impl dunnage_bounce {
    pub(crate) const NONE: Self = {
        let null = std::ptr::null_mut();
        Self { ptr: null, bytes: 0, offset: 0, handle: null, token: null.cast() }
    };

    pub(crate) fn new(bounce: Bounce) -> Result<Self> {
        Ok(Self {
            ptr: bounce.address() as _,
            bytes: bounce.bytes(),
            offset: bounce.offset(),
            handle: bounce.handle().unwrap_or(0) as _,
            token: handle::insert(dunnage_bounce_token(bounce))?,
        })
    }

    unsafe fn token(this: *const Self) -> Result<*mut dunnage_bounce_token> {
        if this.is_null() { Err(null("bounce")) } else { Ok(this.read_unaligned().token) }
    }

    /// Takes the buffer back from C, and clears the struct.
    pub(crate) unsafe fn redeem(this: *mut Self) -> Result<Bounce> {
        let token = handle::remove(Self::token(this)?)?;
        this.write_unaligned(Self::NONE);
        let in_use =
            || Error::Busy("another thread is using this bounce buffer. Give it back after that.".into());
        Arc::into_inner(token).map(|token| token.0).ok_or_else(in_use)
    }
}

pub(crate) fn would_wait() -> Error {
    Error::Busy("no bounce buffer is ready. Try again, or let the call wait.".into())
}

/// Blocking. Makes a bounce pool for messages to and from a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_bounce_pool_create(
    device: c_int,
    options: *const dunnage_bounce_options,
    out: *mut *mut dunnage_bounce_pool,
) -> dunnage_status {
    call(|| {
        let (out, given) = (Out::new(out, "out")?, args::read(options)?);
        let mut options = unless_zero(BounceOptions::new(), given.buffer_bytes, BounceOptions::buffer_bytes);
        options = unless_zero(options, given.buffers, BounceOptions::buffers);
        options = unless_zero(options, given.depth, BounceOptions::depth);
        options = unless_zero(options, given.timeout_ms, |options, ms| {
            options.timeout(Duration::from_millis(ms as u64))
        });
        if !given.registrar.is_null() {
            options = options.registrar(&handle::get(given.registrar)?.registrar);
        }
        let bounces = match (!given.pool.is_null()).then(|| handle::get(given.pool)).transpose()? {
            None => BouncePool::pinned(copier()?, &call::device(device)?, options),
            Some(given) => match given.pool.device().ordinal() as c_int {
                actual if actual == device => BouncePool::from_pool(copier()?, &given.pool, options),
                actual => {
                    Err(invalid(format!("the pool is on device {actual}, not {device}. Pass that number.")))
                }
            },
        }?;
        out.put(handle::insert(dunnage_bounce_pool(bounces))?)
    })
}

/// Blocking. Refused with DUNNAGE_ERROR_BUSY while a buffer is taken.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_bounce_pool_destroy(bounces: *mut dunnage_bounce_pool) -> dunnage_status {
    call(|| match handle::get(bounces)?.0.stats().in_use {
        0 => handle::remove(bounces).map(drop),
        taken => Err(Error::Busy(format!(
            "{taken} bounce buffers are taken. Release them, and finish the pipelines."
        ))),
    })
}

/// What a bounce pool holds and has done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_bounce_pool_get_stats(
    bounces: *mut dunnage_bounce_pool,
    out: *mut dunnage_bounce_stats,
) -> dunnage_status {
    call(|| {
        OutStructs::one(out, "out")?.put(copied!(dunnage_bounce_stats, handle::get(bounces)?.0.stats(),
            buffer_bytes buffers in_use peak_in_use shortages))
    })
}

/// Takes a buffer to receive into. If none is free this gives DUNNAGE_ERROR_BUSY: at once if `wait` is zero, and
/// otherwise after the pool's timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_bounce_take(
    bounces: *mut dunnage_bounce_pool,
    wait: c_int,
    out: *mut dunnage_bounce,
) -> dunnage_status {
    call(|| {
        let (out, bounces) = (Out::new(out, "out")?, &handle::peek(bounces)?.0);
        out.put(dunnage_bounce::new(if wait != 0 {
            bounces.take()?
        } else {
            bounces.try_take()?.ok_or_else(would_wait)?
        })?)
    })
}

/// Gives a buffer back, once its send or receive has completed, and clears the struct.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_bounce_release(bounce: *mut dunnage_bounce) -> dunnage_status {
    call(|| dunnage_bounce::redeem(bounce).map(drop))
}

/// The sender's half of the eager protocol: takes a buffer, waiting if need be, and copies `src` into it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_bounce_pack(
    bounces: *mut dunnage_bounce_pool,
    src: *const c_void,
    bytes: usize,
    options: *const dunnage_copy_options,
    out: *mut dunnage_bounce,
) -> dunnage_status {
    call(|| {
        let (out, bounces) = (Out::new(out, "out")?, &handle::peek(bounces)?.0);
        out.put(dunnage_bounce::new(bounces.pack(source(src, bytes), copy_options(options)?)?)?)
    })
}

/// The receiver's half: acquires outside writes to the buffer, and copies `bytes` of it from `skip`, the size of your
/// header, straight into `dst`. The buffer stays taken. `route` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_bounce_unpack(
    bounce: *const dunnage_bounce,
    skip: usize,
    dst: *mut c_void,
    bytes: usize,
    options: *const dunnage_copy_options,
    route: *mut i32,
) -> dunnage_status {
    call(|| {
        let bounce = &handle::peek(dunnage_bounce::token(bounce)?)?.0;
        let taken =
            bounce.unpack(skip..skip.saturating_add(bytes), target(dst, bytes), copy_options(options)?)?;
        put_optional(route, taken as i32)
    })
}
