//! UCX's registration cache and memory-type cache, through benches/peers/ucx.c.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow, ensure};

use crate::common::{Shim, text};

type Status = *const c_char;

/// Both caches, holding the same regions.
pub struct Ucx<'a> {
    pub version: String,
    bases: &'a [usize],
    bytes: usize,
    cache: *mut c_void,
    registrations: Box<AtomicUsize>,
    acquire_release: unsafe extern "C" fn(*mut c_void, *const usize, usize, usize) -> Status,
    classify: unsafe extern "C" fn(*const usize, usize) -> Status,
    memtype_regions: extern "C" fn() -> usize,
    memtype_remove: extern "C" fn(usize, usize),
    destroy: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: UCX's caches are thread-safe.
unsafe impl Sync for Ucx<'_> {}

fn check(status: Status) -> Result<()> {
    // SAFETY: the shim returns null or a static string.
    if status.is_null() { Ok(()) } else { Err(anyhow!("UCX: {}", unsafe { text(status) })) }
}

impl<'a> Ucx<'a> {
    /// Enters a region of `bytes` at each base. The memory-type cache is global, so make one at a time.
    pub fn new(bases: &'a [usize], bytes: usize) -> Result<Self> {
        let shim = Shim::open("ucx")?;
        let registrations = Box::new(AtomicUsize::new(0));
        let mut cache = std::ptr::null_mut();
        // SAFETY: the types are those of ucx.c, and the counter outlives the cache.
        let (ucx, memtype_add) = unsafe {
            let create: unsafe extern "C" fn(*mut usize, &mut *mut c_void) -> Status =
                shim.function("peer_create")?;
            check(create(registrations.as_ptr(), &mut cache))?;
            let ucx = Self {
                version: shim.version()?,
                bases,
                bytes,
                cache,
                registrations,
                acquire_release: shim.function("peer_acquire_release")?,
                classify: shim.function("peer_classify")?,
                memtype_regions: shim.function("peer_memtype_regions")?,
                memtype_remove: shim.function("peer_memtype_remove")?,
                destroy: shim.function("peer_destroy")?,
            };
            (ucx, shim.function::<extern "C" fn(usize, usize)>("peer_memtype_add")?)
        };
        ucx.acquire_release(bases, bytes)?;
        bases.iter().for_each(|&base| memtype_add(base, bytes));
        Ok(ucx)
    }

    pub fn acquire_release(&self, addresses: &[usize], bytes: usize) -> Result<()> {
        // SAFETY: the cache is live, and the shim reads the slice but not the memory that it names.
        check(unsafe { (self.acquire_release)(self.cache, addresses.as_ptr(), addresses.len(), bytes) })
    }

    pub fn classify(&self, addresses: &[usize]) -> Result<()> {
        // SAFETY: the shim reads the slice but not the memory that it names.
        check(unsafe { (self.classify)(addresses.as_ptr(), addresses.len()) })
    }

    /// Fails if a lookup missed, or if regions were merged, as the work would then not be equal.
    pub fn check_regions(&self) -> Result<()> {
        let counts = [self.registrations.load(Ordering::Relaxed), (self.memtype_regions)()];
        let regions = self.bases.len();
        ensure!(counts == [regions; 2], "UCX has {counts:?} registrations and typed regions, not {regions}");
        Ok(())
    }
}

impl Drop for Ucx<'_> {
    fn drop(&mut self) {
        self.bases.iter().for_each(|&base| (self.memtype_remove)(base, self.bytes));
        // SAFETY: the cache is ours, and no region is held.
        unsafe { (self.destroy)(self.cache) };
    }
}
