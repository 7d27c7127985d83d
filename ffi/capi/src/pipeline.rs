//! The pipelined protocol.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dunnage::{BouncePool, CopyOptions, Receiving, Result, Sending};

use crate::args::Out;
use crate::bounce::{dunnage_bounce, dunnage_bounce_pool, would_wait};
use crate::call::{call, dunnage_status, invalid};
use crate::copy::{copy_options, dunnage_copy_options, source, target};
use crate::handle;

enum Direction {
    Sending(Sending<'static>),
    Receiving(Receiving<'static>),
}

/// One large message on its way through a bounce pool, in fragments.
pub struct dunnage_pipeline(Mutex<Option<Direction>>);

impl dunnage_pipeline {
    /// Starts a pipeline in either direction.
    unsafe fn open(
        bounces: *mut dunnage_bounce_pool,
        options: *const dunnage_copy_options,
        out: *mut *mut Self,
        start: impl FnOnce(&BouncePool, CopyOptions<'static>) -> Result<Direction>,
    ) -> dunnage_status {
        call(|| {
            let out = Out::new(out, "out")?;
            let direction = start(&handle::get(bounces)?.0, copy_options(options)?)?;
            out.put(handle::insert(Self(Mutex::new(Some(direction))))?)
        })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Direction>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Starts cutting `src` into fragments. Their copies are queued on the options' stream, which like `src` must live
/// until dunnage_pipeline_finish. Progress-safe ones are made as each fragment is asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pipeline_send(
    bounces: *mut dunnage_bounce_pool,
    src: *const c_void,
    bytes: usize,
    options: *const dunnage_copy_options,
    out: *mut *mut dunnage_pipeline,
) -> dunnage_status {
    dunnage_pipeline::open(bounces, options, out, |bounces, options| {
        bounces.send(source(src, bytes), options).map(Direction::Sending)
    })
}

/// The inverse of dunnage_pipeline_send: starts filling `dst` from fragments.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pipeline_receive(
    bounces: *mut dunnage_bounce_pool,
    dst: *mut c_void,
    bytes: usize,
    options: *const dunnage_copy_options,
    out: *mut *mut dunnage_pipeline,
) -> dunnage_status {
    dunnage_pipeline::open(bounces, options, out, |bounces, options| {
        bounces.receive(target(dst, bytes), options).map(Direction::Receiving)
    })
}

/// The next fragment, or one of zero bytes after the last. A sender sends it and then releases it; a receiver receives
/// into it and then commits it.
///
/// DUNNAGE_ERROR_BUSY means that it may be asked for again: `wait` was zero and it is not ready, or every buffer stayed
/// taken for the pool's timeout. Any failure of a copy is final.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pipeline_next(
    pipeline: *mut dunnage_pipeline,
    wait: c_int,
    out: *mut dunnage_bounce,
) -> dunnage_status {
    call(|| {
        let out = Out::new(out, "out")?;
        let (fragment, remaining) = match &mut *handle::peek(pipeline)?.lock() {
            Some(Direction::Sending(it)) => {
                (if wait != 0 { it.next_fragment() } else { it.try_next_fragment() }?, it.remaining())
            }
            Some(Direction::Receiving(it)) => {
                (if wait != 0 { it.next_fragment() } else { it.try_next_fragment() }?, it.remaining())
            }
            None => (None, 0),
        };
        match fragment {
            Some(fragment) => out.put(dunnage_bounce::new(fragment)?),
            None if remaining == 0 => out.put(dunnage_bounce::NONE),
            None => Err(would_wait()),
        }
    })
}

/// Takes back a fragment that has arrived, in any order, starts its copy, and clears the struct.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pipeline_commit(
    pipeline: *mut dunnage_pipeline,
    fragment: *mut dunnage_bounce,
) -> dunnage_status {
    call(|| match &mut *handle::peek(pipeline)?.lock() {
        Some(Direction::Receiving(receiving)) => receiving.commit(dunnage_bounce::redeem(fragment)?),
        _ => {
            Err(invalid("only a receiving pipeline takes fragments back. Release a fragment that was sent."))
        }
    })
}

/// Waits for a pipeline's copies and ends it, whatever the result. A receive fails unless all of it was committed.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pipeline_finish(pipeline: *mut dunnage_pipeline) -> dunnage_status {
    call(|| match handle::remove(pipeline)?.lock().take() {
        Some(Direction::Receiving(receiving)) => receiving.finish(),
        _ => Ok(()),
    })
}
