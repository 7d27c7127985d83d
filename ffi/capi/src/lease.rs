//! Leases, and dropping the registrations of foreign memory.

use std::ffi::{c_int, c_void};

use dunnage::{Lease, Result};

use crate::args::{Out, null, put_optional};
use crate::call::{call, dunnage_status, runtime};
use crate::handle;
use crate::registrar::dunnage_registrar;

/// A hold on a registration, which cannot be evicted until it is released. It may be moved, and any thread may
/// release it, once. Its size never changes.
#[repr(C)]
pub struct dunnage_lease {
    /// What the registrar gave for the region: NCCL's handle, GDRCopy's, or your callback's.
    handle: *mut c_void,
    /// Where the registration starts.
    base: *mut c_void,
    /// Its size, which covers what was asked for.
    bytes: usize,
    /// Private.
    token: [u64; 2],
}

impl From<Lease> for dunnage_lease {
    #[inline]
    fn from(lease: Lease) -> Self {
        Self {
            handle: lease.handle() as _,
            base: lease.base() as _,
            bytes: lease.bytes(),
            token: lease.into_token(),
        }
    }
}

#[inline]
unsafe fn redeem(lease: *mut dunnage_lease) -> Result<Lease> {
    Lease::from_token(lease.as_ref().ok_or_else(|| null("lease"))?.token)
}

/// Leases the registration that covers a range inside one region, registering the region if need be. It is never a
/// registration of memory that was freed or remapped before this call began.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_acquire(
    registrar: *mut dunnage_registrar,
    ptr: *const c_void,
    bytes: usize,
    out: *mut dunnage_lease,
) -> dunnage_status {
    call(|| {
        Out::new(out, "out")?.put(handle::peek(registrar)?.registrar.acquire(ptr as usize, bytes)?.into())
    })
}

/// As dunnage_acquire, but it never registers. `out` is written only if `found` is set to 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_lookup(
    registrar: *mut dunnage_registrar,
    ptr: *const c_void,
    bytes: usize,
    out: *mut dunnage_lease,
    found: *mut c_int,
) -> dunnage_status {
    call(|| {
        let (out, found) = (Out::new(out, "out")?, Out::new(found, "found")?);
        match handle::peek(registrar)?.registrar.lookup(ptr as usize, bytes)? {
            Some(lease) => out.put(lease.into()).and(found.put(1)),
            None => found.put(0),
        }
    })
}

/// Ends a lease. Releasing it again, or a copy of it, gives DUNNAGE_ERROR_STALE_LEASE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_release(lease: *mut dunnage_lease) -> dunnage_status {
    call(|| redeem(lease).map(drop))
}

/// Whether a leased registration has left the cache, because its memory is known to be freed or its registrar was
/// abandoned. This renews the lease in place, so earlier copies of it become stale.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_lease_is_evicted(
    lease: *mut dunnage_lease,
    out: *mut c_int,
) -> dunnage_status {
    call(|| {
        let (out, held) = (Out::new(out, "out")?, redeem(lease)?);
        let is_evicted = held.is_evicted();
        (*lease).token = held.into_token();
        out.put(is_evicted.into())
    })
}

/// Drops the registrations of foreign memory that is gone. This also happens by itself: as new regions appear, and
/// before anything fails for lack of memory.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_sweep() -> dunnage_status {
    call(|| runtime()?.sweep().map(drop))
}

/// Drops the registrations of the foreign regions that a range touches. It does not wait for the GPU: work that uses
/// them must have finished. `regions`, which may be NULL, gets their number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_invalidate(
    ptr: *const c_void,
    bytes: usize,
    regions: *mut usize,
) -> dunnage_status {
    call(|| put_optional(regions, runtime()?.invalidate(ptr as usize, bytes)?))
}
