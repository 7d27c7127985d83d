//! Groups, and what their ranks agree on.

use std::ffi::{c_char, c_int, c_void};

use dunnage::{Group, Result};

use crate::args::{self, Out, OutStructs, fixed_text, null, versioned};
use crate::call::{call, dunnage_status, invalid, last_message};
use crate::handle;
use crate::pointer::{dunnage_range, handle_types};
use crate::pool::dunnage_pool;
use crate::registrar::dunnage_registrar;

/// Ranks that allocate together. A collective call must be made by all of them in the same order, and is blocking. It
/// gives the same status and message on all, and after a failure everything is as it was.
pub struct dunnage_group(pub(crate) Group);

/// Puts the `bytes` at `mine` of every rank into `all` in rank order, as MPI_Allgather does, and returns 0. It runs only
/// inside collective calls, on the caller's thread.
pub type dunnage_all_gather = Option<
    unsafe extern "C" fn(user: *mut c_void, mine: *const c_void, all: *mut c_void, bytes: usize) -> c_int,
>;

/// What a group is. All but `rank` is the same on all ranks.
#[repr(C)]
pub struct dunnage_group_info {
    struct_size: usize,
    /// This rank's number.
    rank: i32,
    /// The number of ranks.
    size: i32,
    /// The one DUNNAGE_HANDLE_TYPE_* that the ranks agreed on; zero for cuMemAlloc memory.
    handle_types: u64,
    /// Why that is not fabric, naming the rank or the pair of ranks; otherwise empty.
    fabric_fallback: [c_char; 384],
}

/// How the buffers of all ranks compare. It is the same on all ranks.
#[repr(C)]
pub struct dunnage_likeness {
    struct_size: usize,
    /// Nonzero if every buffer is registered on every rank, as zero copy needs.
    registered: i32,
    /// Nonzero if all ranks have their buffers at the same offsets in their regions, as NVLS needs.
    same_offsets: i32,
}
versioned!(dunnage_group_info, dunnage_likeness);

/// Passes on the arguments of a collective call. If they are bad, it takes that call's place and tells all ranks.
pub(crate) fn checked<T>(group: &Group, arguments: impl FnOnce() -> Result<T>) -> Result<T> {
    arguments().or_else(|error| group.agree(Err(error)))
}

pub(crate) fn rank_of(number: c_int) -> Result<usize> {
    number.try_into().map_err(|_| invalid(format!("the rank or size {number} is negative. Count from zero.")))
}

/// Collective. Makes a group of `size` ranks that each allocate from their own pool. `user` must stay valid while the
/// group or one of its workspaces is in use. dunnage_mpi.h has the form for MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_group_create(
    pool: *mut dunnage_pool,
    rank: c_int,
    size: c_int,
    all_gather: dunnage_all_gather,
    user: *mut c_void,
    out: *mut *mut dunnage_group,
) -> dunnage_status {
    call(|| {
        let (out, callback) = (Out::new(out, "out")?, all_gather.ok_or_else(|| null("all_gather"))?);
        let user = user as usize;
        let gather = move |mine: &[u8], all: &mut [u8]| match callback(
            user as _,
            mine.as_ptr().cast(),
            all.as_mut_ptr().cast(),
            mine.len(),
        ) {
            0 => Ok(()),
            code => Err(format!("the callback returned {code}")),
        };
        let group = Group::new(&handle::get(pool)?.pool, rank_of(rank)?, rank_of(size)?, gather)?;
        out.put(handle::insert(dunnage_group(group))?)
    })
}

/// Collective. The group of an NCCL registrar's ranks, for as long as that is open. It takes its scratch memory now.
/// If it fails on one rank before the first all-gather, nothing can tell the others: abort the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_group_nccl(
    pool: *mut dunnage_pool,
    registrar: *mut dunnage_registrar,
    out: *mut *mut dunnage_group,
) -> dunnage_status {
    call(|| {
        let out = Out::new(out, "out")?;
        let group = Group::over_nccl(&handle::get(pool)?.pool, handle::get(registrar)?.nccl()?)?;
        out.put(handle::insert(dunnage_group(group))?)
    })
}

/// Ends the handle, on this rank alone. The group's workspaces go on working.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_group_destroy(group: *mut dunnage_group) -> dunnage_status {
    call(|| handle::remove(group).map(drop))
}

/// What a group is, and which fallback it took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_group_get_info(
    group: *mut dunnage_group,
    out: *mut dunnage_group_info,
) -> dunnage_status {
    call(|| {
        let (out, group) = (OutStructs::one(out, "out")?, &handle::get(group)?.0);
        out.put(dunnage_group_info {
            struct_size: 0,
            rank: group.rank() as i32,
            size: group.size() as i32,
            handle_types: handle_types(group.handles()).into(),
            fabric_fallback: fixed_text(group.fabric_fallback().unwrap_or_default()),
        })
    })
}

/// Gives 1 if `rank` is in this rank's fabric domain or, with fd handles, on its node, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_group_is_near(
    group: *mut dunnage_group,
    rank: c_int,
    out: *mut c_int,
) -> dunnage_status {
    call(|| Out::new(out, "out")?.put(handle::get(group)?.0.is_near(rank_of(rank)?).into()))
}

/// Collective. Gives DUNNAGE_ERROR_RANK_FAILED on all ranks if any passes a nonzero `failed`, with that rank's
/// `message`. NULL or an empty message stands for its dunnage_last_error().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_group_agree(
    group: *mut dunnage_group,
    failed: c_int,
    message: *const c_char,
) -> dunnage_status {
    call(|| {
        let text =
            || args::text(message).filter(|text| !text.is_empty()).or_else(|| args::text(last_message()));
        handle::get(group)?.0.agree(if failed == 0 {
            Ok(())
        } else {
            Err(invalid(text().unwrap_or_default()))
        })
    })
}

/// Collective. Compares up to 64 buffers with those of the other ranks. It fails if one is registered with the NCCL
/// registrar on some ranks and not on others, which can hang NCCL. A buffer of zero bytes matches anything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_group_check_registered(
    group: *mut dunnage_group,
    registrar: *mut dunnage_registrar,
    buffers: *const dunnage_range,
    count: usize,
    out: *mut dunnage_likeness,
) -> dunnage_status {
    call(|| {
        let group = &handle::get(group)?.0;
        let (out, nccl, buffers) = checked(group, || {
            let nccl = handle::get(registrar)?.nccl()?.clone();
            Ok((OutStructs::one(out, "out")?, nccl, args::slice(buffers, count, "buffers")?))
        })?;
        let buffers: Vec<_> = buffers.iter().map(|range| (range.base as usize, range.bytes)).collect();
        let all = group.check_registered(&nccl, &buffers)?;
        out.put(dunnage_likeness {
            struct_size: 0,
            registered: all.registered.into(),
            same_offsets: all.same_offsets.into(),
        })
    })
}
