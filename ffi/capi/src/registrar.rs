//! What all registrars share, and those made of the user's callbacks.

use std::ffi::{c_char, c_int, c_void};

use dunnage::{Gdrcopy, Nccl, PointerInfo, Register, Registrar, RegistrarOptions, Result};

use crate::args::{self, Out, null, put_optional, unless_zero, versioned};
use crate::call::{call, dunnage_status, invalid, runtime};
use crate::handle;
use crate::pointer::dunnage_pointer_info;

/// Something that memory is registered with: an NCCL communicator, GDRCopy, or your callbacks.
pub struct dunnage_registrar {
    pub(crate) registrar: Registrar,
    pub(crate) sort: Sort,
}

pub(crate) enum Sort {
    Nccl(Nccl),
    Gdrcopy(Gdrcopy),
    Custom,
}

impl dunnage_registrar {
    pub(crate) fn nccl(&self) -> Result<&Nccl> {
        match &self.sort {
            Sort::Nccl(nccl) => Ok(nccl),
            _ => Err(invalid(format!(
                "{} is not an NCCL registrar. Use one from dunnage_registrar_nccl.",
                self.registrar.name()
            ))),
        }
    }

    pub(crate) fn gdrcopy(&self) -> Result<&Gdrcopy> {
        match &self.sort {
            Sort::Gdrcopy(gdrcopy) => Ok(gdrcopy),
            _ => Err(invalid(format!(
                "{} is not GDRCopy. Use a registrar from dunnage_registrar_gdrcopy.",
                self.registrar.name()
            ))),
        }
    }
}

/// How to register a whole region with your own library. The callbacks run on whichever thread needs them, several
/// at once for different regions, and may call dunnage. The fields after the first two callbacks are optional.
#[repr(C)]
pub struct dunnage_registrar_ops {
    struct_size: usize,
    /// Returns 0 on success. After a failure, dead and then idle registrations are evicted and it is tried again.
    register_region: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            base: *mut c_void,
            bytes: usize,
            handle: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Undoes one registration, exactly once. Foreign memory may already be gone.
    deregister_region:
        Option<unsafe extern "C" fn(user: *mut c_void, base: *mut c_void, bytes: usize, handle: *mut c_void)>,
    /// Why a region cannot be registered, if that is known without trying; otherwise NULL.
    refusal:
        Option<unsafe extern "C" fn(user: *mut c_void, region: *const dunnage_pointer_info) -> *const c_char>,
    /// What errors and reports call the registrar.
    pub(crate) name: *const c_char,
    /// The most bytes to keep registered. The least recently used idle registrations make room.
    max_bytes: usize,
    /// The most registrations to keep.
    max_entries: usize,
    /// The most that one registration covers, a multiple of 64 KiB. Larger regions are registered in pieces, and one
    /// acquire can cover at most that much.
    piece_bytes: usize,
}
versioned!(dunnage_registrar_ops);

impl dunnage_registrar_ops {
    pub(crate) fn has_budget(&self) -> bool {
        [self.max_bytes, self.max_entries, self.piece_bytes] != [0; 3]
    }
}

pub(crate) struct Callbacks {
    register: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, *mut *mut c_void) -> c_int,
    deregister: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, *mut c_void),
    refusal: Option<unsafe extern "C" fn(*mut c_void, *const dunnage_pointer_info) -> *const c_char>,
    user: usize,
}

impl Callbacks {
    pub(crate) fn new(ops: &dunnage_registrar_ops, user: *mut c_void) -> Result<Self> {
        Ok(Self {
            register: ops.register_region.ok_or_else(|| null("ops->register_region"))?,
            deregister: ops.deregister_region.ok_or_else(|| null("ops->deregister_region"))?,
            refusal: ops.refusal,
            user: user as usize,
        })
    }
}

impl Register for Callbacks {
    fn register(&self, region: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the program gave this callback and its argument, to be called from any thread.
        match unsafe { (self.register)(self.user as _, region.base as _, region.bytes, &mut handle) } {
            0 => Ok(handle as usize),
            code => Err(format!("register_region returned {code}").into()),
        }
    }

    fn deregister(&self, base: usize, bytes: usize, handle: usize) {
        // SAFETY: as in `register`.
        unsafe { (self.deregister)(self.user as _, base as _, bytes, handle as _) }
    }

    fn refusal(&self, region: &PointerInfo) -> Option<String> {
        // SAFETY: as in `register`; it returns null or a string.
        unsafe { args::text(self.refusal?(self.user as _, &region.into())) }
    }
}

/// A registrar that calls your functions with `user`. `ops` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_registrar_custom(
    ops: *const dunnage_registrar_ops,
    user: *mut c_void,
    out: *mut *mut dunnage_registrar,
) -> dunnage_status {
    call(|| {
        let (out, ops) = (Out::new(out, "out")?, args::read(ops)?);
        let callbacks = Callbacks::new(&ops, user)?;
        let options = unless_zero(RegistrarOptions::new(), ops.max_bytes, RegistrarOptions::max_bytes);
        let options = unless_zero(options, ops.max_entries, RegistrarOptions::max_entries);
        let options = unless_zero(options, ops.piece_bytes, RegistrarOptions::piece_bytes);
        let name = args::text(ops.name).unwrap_or_else(|| "the custom registrar".into());
        let registrar = Registrar::custom(runtime()?, &name, callbacks, options)?;
        out.put(handle::insert(dunnage_registrar { registrar, sort: Sort::Custom })?)
    })
}

/// Detaches a registrar from every pool, undoes all its registrations and ends the handle. Under a lease it is
/// refused with DUNNAGE_ERROR_BUSY. For NCCL it is blocking, and comes before ncclCommDestroy. If others hold a shared
/// registrar too, it only ends this handle.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_registrar_close(registrar: *mut dunnage_registrar) -> dunnage_status {
    call(|| handle::get(registrar)?.registrar.close().and_then(|()| handle::remove(registrar).map(drop)))
}

/// Succeeds if the registrar takes the memory at `ptr`. Otherwise the error says why not.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_registrar_check_eligible(
    registrar: *mut dunnage_registrar,
    ptr: *const c_void,
) -> dunnage_status {
    call(|| handle::get(registrar)?.registrar.check_eligible(ptr as usize))
}

/// Undoes the registrations that are neither leased nor attached. NCCL's are never evicted. `evicted` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_registrar_evict_idle(
    registrar: *mut dunnage_registrar,
    evicted: *mut usize,
) -> dunnage_status {
    call(|| put_optional(evicted, handle::get(registrar)?.registrar.evict_idle()?))
}
