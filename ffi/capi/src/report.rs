//! Statistics, descriptions, leak lists, the snapshot and the doctor.

use std::ffi::{c_char, c_int};

use dunnage::{Backing, Diagnosis, System};

use crate::args::{self, Out, OutStructs, copied, fixed_text, unknown, versioned};
use crate::call::{call, dunnage_status, runtime};
use crate::pointer::{dunnage_buffer_info, handle_types};
use crate::pool::*;
use crate::registrar::dunnage_registrar;
use crate::{handle, log};

/// Text for people.
pub const DUNNAGE_FORMAT_TEXT: i32 = 0;
/// JSON.
pub const DUNNAGE_FORMAT_JSON: i32 = 1;

/// What a pool holds and has done.
#[repr(C)]
pub struct dunnage_pool_stats {
    struct_size: usize,
    /// Buffers that are not freed.
    live_buffers: usize,
    /// The bytes that were asked for in them.
    live_bytes: usize,
    /// The most that live_bytes has been, to within 8 MiB for each further stream.
    peak_live_bytes: usize,
    /// Chunks that the pool has of the driver.
    chunks: usize,
    /// Their bytes.
    reserved_bytes: usize,
    /// The most that reserved_bytes has been.
    peak_reserved_bytes: usize,
    /// The bytes of chunks with no buffer in them, which a trim releases unless they are leased.
    idle_bytes: usize,
    /// The largest buffer that could be allocated now, from the pool's free memory and what the device and the limit leave.
    obtainable_bytes: usize,
    /// Freed bytes that a graph still holds.
    graph_bytes: usize,
    /// The bytes of chunks that a lease holds.
    leased_bytes: usize,
    /// Buffers allocated.
    allocations: u64,
    /// Allocations from the driver.
    chunks_created: u64,
    /// Frees to the driver.
    chunks_released: u64,
    /// Calls that registered a chunk.
    registrations: u64,
    /// Calls that deregistered one.
    deregistrations: u64,
    /// The bytes of chunks that were exported. They get no new buffers, and go when their last is freed.
    exported_bytes: usize,
    /// The bytes of all exported chunks that have gone: the most that importers can still be holding.
    exported_bytes_released: u64,
}

/// What a pool's memory is.
#[repr(C)]
pub struct dunnage_pool_info {
    struct_size: usize,
    /// A number that no other pool has.
    id: u64,
    /// Its device.
    device: i32,
    /// One of DUNNAGE_BACKING_*.
    backing: i32,
    /// For DUNNAGE_BACKING_HOST_NUMA_NODE.
    numa_node: u32,
    /// A mask of DUNNAGE_HANDLE_TYPE_*.
    handle_types: u32,
    /// Bit n is set if the other device n can use its memory.
    peers: u64,
    /// The most bytes that it takes; SIZE_MAX if it has no limit.
    limit: usize,
    /// The most bytes of idle chunks that it keeps.
    max_idle: usize,
    /// Its name, cut to fit.
    name: [c_char; 128],
    /// Why it has no fabric handles although the policy would have taken them; otherwise empty.
    fabric_fallback: [c_char; 384],
}

/// What a registrar holds and has done.
#[repr(C)]
pub struct dunnage_registrar_stats {
    struct_size: usize,
    /// Registrations that exist now.
    entries: usize,
    /// The bytes that they take of the budget.
    bytes: usize,
    /// The most that `bytes` has been.
    peak_bytes: usize,
    /// How many of them are leased.
    leased: usize,
    /// Acquires and lookups that found a registration.
    hits: u64,
    /// Registrations made.
    registrations: u64,
    /// Registrations undone, for any reason.
    deregistrations: u64,
    /// Those undone to make room.
    evictions: u64,
    /// Those undone because their memory was freed by someone else.
    invalidations: u64,
    /// Attempts to register that failed.
    failures: u64,
}

/// What a registrar is.
#[repr(C)]
pub struct dunnage_registrar_info {
    struct_size: usize,
    /// A number that no other registrar has.
    id: u64,
    /// What errors and reports call it, cut to fit.
    name: [c_char; 128],
    /// Why registering has no effect, if that was found: NCCL's own settings can switch it off. Otherwise empty.
    fallback: [c_char; 384],
}
versioned!(dunnage_pool_stats, dunnage_pool_info, dunnage_registrar_stats, dunnage_registrar_info);

/// What a pool holds and has done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pool_get_stats(
    pool: *mut dunnage_pool,
    out: *mut dunnage_pool_stats,
) -> dunnage_status {
    call(|| {
        OutStructs::one(out, "out")?.put(copied!(dunnage_pool_stats, handle::get(pool)?.pool.stats(),
            live_buffers live_bytes peak_live_bytes chunks reserved_bytes peak_reserved_bytes idle_bytes
            obtainable_bytes graph_bytes leased_bytes allocations chunks_created chunks_released registrations
            deregistrations exported_bytes exported_bytes_released))
    })
}

/// What a pool's memory is, and which fallback it took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pool_get_info(
    pool: *mut dunnage_pool,
    out: *mut dunnage_pool_info,
) -> dunnage_status {
    call(|| {
        let (out, info) = (OutStructs::one(out, "out")?, handle::get(pool)?.pool.info());
        let (backing, numa_node) = match info.backing {
            Backing::Vmm => (DUNNAGE_BACKING_VMM, 0),
            Backing::MemAlloc => (DUNNAGE_BACKING_MEM_ALLOC, 0),
            Backing::HostNuma(None) => (DUNNAGE_BACKING_HOST_NUMA, 0),
            Backing::HostNuma(Some(node)) => (DUNNAGE_BACKING_HOST_NUMA_NODE, node),
            other => unreachable!("{other:?} has no C constant"),
        };
        out.put(dunnage_pool_info {
            struct_size: 0,
            id: info.id,
            device: info.device as i32,
            backing,
            numa_node,
            handle_types: handle_types(info.handles),
            peers: info.peers.iter().filter_map(|&peer| 1u64.checked_shl(peer as u32)).sum(),
            limit: info.limit.unwrap_or(usize::MAX),
            max_idle: info.max_idle,
            name: fixed_text(&info.name.unwrap_or_default()),
            fabric_fallback: fixed_text(&info.fabric_fallback.unwrap_or_default()),
        })
    })
}

/// Lists a pool's live buffers, by chunk and offset. Once all should have been freed, these are the leaks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pool_buffers(
    pool: *mut dunnage_pool,
    buffers: *mut dunnage_buffer_info,
    capacity: usize,
    total: *mut usize,
) -> dunnage_status {
    call(|| {
        let (list, total) = (OutStructs::array(buffers, capacity, "buffers")?, Out::new(total, "total")?);
        let pool = &handle::get(pool)?.pool;
        let live = pool.buffers();
        list.put_all(live.iter().map(|buffer| dunnage_buffer_info::new(pool.id(), buffer)));
        total.put(live.len())
    })
}

/// What a registrar holds and has done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_registrar_get_stats(
    registrar: *mut dunnage_registrar,
    out: *mut dunnage_registrar_stats,
) -> dunnage_status {
    call(|| {
        OutStructs::one(out, "out")?.put(copied!(dunnage_registrar_stats, handle::get(registrar)?.registrar.stats(),
            entries bytes peak_bytes leased hits registrations deregistrations evictions invalidations failures))
    })
}

/// What a registrar is, and which fallback it took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_registrar_get_info(
    registrar: *mut dunnage_registrar,
    out: *mut dunnage_registrar_info,
) -> dunnage_status {
    call(|| {
        let (out, registrar) = (OutStructs::one(out, "out")?, &handle::get(registrar)?.registrar);
        let (name, fallback) =
            (fixed_text(registrar.name()), fixed_text(&registrar.fallback().unwrap_or_default()));
        out.put(dunnage_registrar_info { struct_size: 0, id: registrar.id(), name, fallback })
    })
}

/// All pools, buffers, registrars and regions, as versioned JSON. Pass the string to free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_snapshot(out: *mut *mut c_char) -> dunnage_status {
    call(|| Out::new(out, "out")?.put_text(&runtime()?.snapshot()?.to_json()))
}

/// Blocking. What this machine gives, each thing found by trying it, in one of DUNNAGE_FORMAT_*. It works without a
/// driver. Pass the string to free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_doctor(format: c_int, out: *mut *mut c_char) -> dunnage_status {
    call(|| {
        let out = Out::new(out, "out")?;
        let write = match format {
            DUNNAGE_FORMAT_TEXT => Diagnosis::to_string,
            DUNNAGE_FORMAT_JSON => Diagnosis::to_json,
            other => return Err(unknown("format", other, "DUNNAGE_FORMAT_*")),
        };
        log::start().and_then(|()| out.put_text(&write(&Diagnosis::of(System))))
    })
}

/// Blocking. Whether one of the doctor's findings, such as "fabric" or "gdrcopy", says yes on every device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_doctor_works(name: *const c_char, out: *mut c_int) -> dunnage_status {
    call(|| {
        let (out, name) = (Out::new(out, "out")?, args::text(name).ok_or_else(|| args::null("name"))?);
        log::start().and_then(|()| out.put(Diagnosis::of(System).works(&name).into()))
    })
}
