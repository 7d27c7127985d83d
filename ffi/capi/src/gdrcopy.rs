//! The GDRCopy registrar and its CPU mappings.

use std::ffi::c_void;
use std::sync::{PoisonError, RwLock};

use dunnage::{CpuMapping, Gdrcopy, GdrcopyOptions};

use crate::args::{self, Out, unless_zero, versioned};
use crate::call::{call, dunnage_status, runtime};
use crate::handle;
use crate::registrar::{Sort, dunnage_registrar};

/// Options for the GDRCopy registrar. Zero is the default of each.
#[repr(C)]
pub struct dunnage_gdrcopy_options {
    struct_size: usize,
    /// The most BAR1 space to take; 224 MiB by default.
    max_bytes: usize,
    /// The most pins to keep; 256 by default.
    max_entries: usize,
    /// Regions are pinned in pieces of this size, a multiple of 64 KiB; 8 MiB by default.
    window: usize,
}
versioned!(dunnage_gdrcopy_options);

/// GPU memory that the CPU reaches through GDRCopy. Its copies are not ordered against kernels already launched.
pub struct dunnage_mapping {
    /// Borrows from the library that `_gdrcopy` keeps, so it comes first.
    mapping: RwLock<CpuMapping<'static>>,
    _gdrcopy: Box<Gdrcopy>,
}

/// Opens GDRCopy. Where it is missing, the error says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_registrar_gdrcopy(
    options: *const dunnage_gdrcopy_options,
    out: *mut *mut dunnage_registrar,
) -> dunnage_status {
    call(|| {
        let (out, given) = (Out::new(out, "out")?, args::read(options)?);
        let options = unless_zero(GdrcopyOptions::new(), given.max_bytes, GdrcopyOptions::max_bytes);
        let options = unless_zero(options, given.max_entries, GdrcopyOptions::max_entries);
        let gdrcopy =
            Gdrcopy::with_options(runtime()?, unless_zero(options, given.window, GdrcopyOptions::window))?;
        out.put(handle::insert(dunnage_registrar {
            registrar: (*gdrcopy).clone(),
            sort: Sort::Gdrcopy(gdrcopy),
        })?)
    })
}

/// Maps a range inside one region for the CPU. The mapping is a lease, and the memory may not be freed while it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_mapping_open(
    registrar: *mut dunnage_registrar,
    ptr: *mut c_void,
    bytes: usize,
    out: *mut *mut dunnage_mapping,
) -> dunnage_status {
    call(|| {
        let (out, gdrcopy) = (Out::new(out, "out")?, Box::new(handle::get(registrar)?.gdrcopy()?.clone()));
        let mapping =
            std::mem::transmute::<CpuMapping<'_>, CpuMapping<'static>>(gdrcopy.map(ptr as usize, bytes)?);
        out.put(handle::insert(dunnage_mapping { mapping: RwLock::new(mapping), _gdrcopy: gdrcopy })?)
    })
}

/// Ends a mapping. The pin stays cached.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_mapping_close(mapping: *mut dunnage_mapping) -> dunnage_status {
    call(|| handle::remove(mapping).map(drop))
}

/// The CPU address of the mapped range. It is write-combined: prefer dunnage_mapping_write and dunnage_mapping_read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_mapping_address(
    mapping: *mut dunnage_mapping,
    out: *mut *mut c_void,
) -> dunnage_status {
    call(|| {
        let mapping = handle::peek(mapping)?.mapping.read().unwrap_or_else(PoisonError::into_inner);
        Out::new(out, "out")?.put(mapping.as_ptr().cast())
    })
}

/// Copies host memory to the GPU, at `offset` in the mapped range.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_mapping_write(
    mapping: *mut dunnage_mapping,
    offset: usize,
    src: *const c_void,
    bytes: usize,
) -> dunnage_status {
    call(|| {
        let mut mapping = handle::peek(mapping)?.mapping.write().unwrap_or_else(PoisonError::into_inner);
        mapping.write(offset, args::slice(src.cast(), bytes, "src")?)
    })
}

/// Copies from the GPU, at `offset` in the mapped range, to host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_mapping_read(
    mapping: *mut dunnage_mapping,
    offset: usize,
    dst: *mut c_void,
    bytes: usize,
) -> dunnage_status {
    call(|| {
        let mapping = handle::peek(mapping)?.mapping.read().unwrap_or_else(PoisonError::into_inner);
        mapping.read(offset, args::slice_mut(dst.cast(), bytes, "dst")?)
    })
}
