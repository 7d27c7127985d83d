//! Making, attaching, trimming and destroying pools.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use dunnage::{Backing, Device, Error, HandlePolicy, Pool, PoolOptions, RawContext, Result};

use crate::args::{self, Out, switch, unknown, unless_zero, versioned};
use crate::call::{self, call, dunnage_status, invalid, runtime};
use crate::registrar::dunnage_registrar;
use crate::{handle, owner};

/// GPU workspace that is registered before it is handed out.
pub struct dunnage_pool {
    pub(crate) pool: Pool,
    /// Each bound stream holds a clone.
    pub(crate) bindings: Arc<()>,
}

/// In any option: what the DUNNAGE_* settings say, or else the documented default.
pub const DUNNAGE_DEFAULT: i32 = 0;
/// Switches an option on.
pub const DUNNAGE_ON: i32 = 1;
/// Switches an option off, whatever the settings say.
pub const DUNNAGE_OFF: i32 = -1;

/// Device memory from cuMemCreate: what NCCL needs for zero copy.
pub const DUNNAGE_BACKING_VMM: i32 = 1;
/// Device memory from cuMemAlloc, for MPI stacks that only have legacy IPC.
pub const DUNNAGE_BACKING_MEM_ALLOC: i32 = 2;
/// Host memory from cuMemCreate, on the NUMA node nearest to the device.
pub const DUNNAGE_BACKING_HOST_NUMA: i32 = 3;
/// The same, on the node `numa_node`.
pub const DUNNAGE_BACKING_HOST_NUMA_NODE: i32 = 4;

/// Fabric and fd handles where fabric works, and otherwise fd alone, with the reason kept.
pub const DUNNAGE_HANDLES_AUTO: i32 = 1;
/// Fabric and fd handles, or an error.
pub const DUNNAGE_HANDLES_FABRIC: i32 = 2;
/// An fd handle alone. Fabric is not tried.
pub const DUNNAGE_HANDLES_FD: i32 = 3;

/// Options for a pool. Zero is the default of each.
#[repr(C)]
pub struct dunnage_pool_options {
    struct_size: usize,
    /// What reports call the pool.
    name: *const c_char,
    /// One of DUNNAGE_BACKING_*; VMM by default.
    backing: i32,
    /// For DUNNAGE_BACKING_HOST_NUMA_NODE.
    numa_node: u32,
    /// One of DUNNAGE_HANDLES_*; AUTO by default.
    handles: i32,
    /// DUNNAGE_ON lets every device that can reach this one use the memory; off by default.
    peer_access: i32,
    /// The most bytes to take from the driver; unlimited by default, and with SIZE_MAX.
    limit: usize,
    /// The most bytes of idle chunks to keep; 1 keeps none. By default it is a quarter of the device, and the pool also
    /// keeps a working set that returns at every step, and gives back what goes unused.
    max_idle: usize,
    /// The least that the pool grows by. By default that rises with the pool, from 8 MiB to 32 MiB.
    chunk_bytes: usize,
    /// A CUcontext of the device that outlives the pool; the primary context by default.
    context: *mut c_void,
}
versioned!(dunnage_pool_options);

/// `None` for the default.
pub(crate) fn handle_policy(handles: i32) -> Result<Option<HandlePolicy>> {
    match handles {
        DUNNAGE_DEFAULT => Ok(None),
        DUNNAGE_HANDLES_AUTO => Ok(Some(HandlePolicy::Auto)),
        DUNNAGE_HANDLES_FABRIC => Ok(Some(HandlePolicy::Fabric)),
        DUNNAGE_HANDLES_FD => Ok(Some(HandlePolicy::Fd)),
        other => Err(unknown("handles", other, "DUNNAGE_HANDLES_*")),
    }
}

impl dunnage_pool_options {
    unsafe fn options(&self) -> Result<PoolOptions> {
        let mut options = args::text(self.name).into_iter().fold(PoolOptions::new(), PoolOptions::name);
        options = match self.backing {
            DUNNAGE_DEFAULT => options,
            DUNNAGE_BACKING_VMM => options.backing(Backing::Vmm),
            DUNNAGE_BACKING_MEM_ALLOC => options.backing(Backing::MemAlloc),
            DUNNAGE_BACKING_HOST_NUMA => options.backing(Backing::HostNuma(None)),
            DUNNAGE_BACKING_HOST_NUMA_NODE => options.backing(Backing::HostNuma(Some(self.numa_node))),
            other => return Err(unknown("backing", other, "DUNNAGE_BACKING_*")),
        };
        options = handle_policy(self.handles)?.into_iter().fold(options, PoolOptions::handles);
        options =
            switch("peer_access", self.peer_access)?.into_iter().fold(options, PoolOptions::peer_access);
        options = unless_zero(options, self.limit, PoolOptions::limit);
        options = unless_zero(options, self.max_idle, PoolOptions::max_idle);
        Ok(unless_zero(options, self.chunk_bytes, PoolOptions::chunk_bytes))
    }

    unsafe fn device(&self, ordinal: c_int) -> Result<Device> {
        if self.context.is_null() {
            return call::device(ordinal);
        }
        let device = runtime()?.device_in(RawContext(self.context as usize), ())?;
        match device.ordinal() as c_int {
            actual if actual == ordinal => Ok(device),
            actual => {
                Err(invalid(format!("the context is of device {actual}, not {ordinal}. Pass that number.")))
            }
        }
    }
}

pub(crate) fn create(device: &Device, options: PoolOptions) -> Result<*mut dunnage_pool> {
    let pool = Pool::with_options(device, options)?;
    let id = pool.id();
    handle::insert(dunnage_pool { pool, bindings: Arc::default() })
        .inspect(|&handle| owner::remember(id, handle))
}

impl Drop for dunnage_pool {
    fn drop(&mut self) {
        owner::forget(self.pool.id());
    }
}

pub(crate) fn give_up(pool: *mut dunnage_pool) -> Result<()> {
    let retired = handle::retire(pool)?;
    owner::forget(retired.object.pool.id());
    retired.object.pool.clone().give_up();
    owner::keep_for_buffers(Some(retired));
    Ok(())
}

/// Makes a pool on a device. It takes no memory until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_pool_create(
    device: c_int,
    options: *const dunnage_pool_options,
    out: *mut *mut dunnage_pool,
) -> dunnage_status {
    call(|| {
        let (out, given) = (Out::new(out, "out")?, args::read(options)?);
        let options = given.options()?;
        out.put(create(&given.device(device)?, options)?)
    })
}

/// Blocking. Deregisters the pool's chunks and gives them back. It is refused with DUNNAGE_ERROR_BUSY while a buffer
/// is live, a stream is bound or a lease holds a chunk. A group goes on allocating from it, and each of its chunks
/// then goes back as it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pool_destroy(pool: *mut dunnage_pool) -> dunnage_status {
    call(|| {
        let object = handle::get(pool)?;
        object.pool.free_ended_heaps();
        let stats = object.pool.stats();
        let (count, what) =
            match (stats.live_buffers, Arc::strong_count(&object.bindings) - 1, stats.leased_bytes) {
                (0, 0, 0) => return give_up(pool),
                (0, 0, bytes) => (bytes, "bytes under a lease. Release the leases first"),
                (0, streams, _) => (streams, "bound stream(s). Unbind them first"),
                (buffers, ..) => {
                    (buffers, "live buffer(s). Free them first; dunnage_pool_buffers lists them")
                }
            };
        Err(Error::Busy(format!("the pool cannot be destroyed: it has {count} {what}.")))
    })
}

/// Blocking. Ends the handle of a pool that may still be in use, and gives its idle chunks back. Its buffers, workspaces
/// and bound streams go on working and stay registered. It keeps nothing idle, and goes with the last of them.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pool_give_up(pool: *mut dunnage_pool) -> dunnage_status {
    call(|| give_up(pool))
}

/// Registers all the pool's chunks, present and future, until the registrar is detached or closed. If this fails,
/// nothing has changed. While it is attached, growth that it cannot register fails too.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pool_attach(
    pool: *mut dunnage_pool,
    registrar: *mut dunnage_registrar,
) -> dunnage_status {
    call(|| handle::get(pool)?.pool.attach(&handle::get(registrar)?.registrar))
}

/// Undoes the registrations of all chunks with one registrar, or none if one is leased. For NCCL it is blocking.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pool_detach(
    pool: *mut dunnage_pool,
    registrar: *mut dunnage_registrar,
) -> dunnage_status {
    call(|| handle::get(pool)?.pool.detach(&handle::get(registrar)?.registrar))
}

/// Makes sure that `bytes` in one piece are free and registered, so that allocations which fit in them call neither
/// the driver nor a registrar.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pool_reserve(pool: *mut dunnage_pool, bytes: usize) -> dunnage_status {
    call(|| handle::get(pool)?.pool.reserve(bytes))
}

/// Blocking. Gives idle chunks back to the driver until at most `keep_bytes` of them are left. Chunks that a lease
/// or a graph holds stay, and the statistics show them.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_pool_trim(pool: *mut dunnage_pool, keep_bytes: usize) -> dunnage_status {
    call(|| handle::get(pool)?.pool.trim(keep_bytes).map(drop))
}
