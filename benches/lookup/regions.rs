//! Regions to look up, and the registrar that they are registered with.

use anyhow::Result;
use dunnage::{AllocOptions, Buffer, Device, Pool, Registrar, Runtime};

use crate::common::{MIB, Registrations, counting_registrar};

pub const REGION: usize = 2 * MIB;

pub struct Regions {
    pub device: Device,
    pub registrar: Registrar,
    pub registrations: Registrations,
    pub bases: Vec<usize>,
    /// Empty if the regions are foreign.
    buffers: Vec<Buffer<u8>>,
}

impl Regions {
    fn none(runtime: &Runtime, count: usize) -> Result<Self> {
        let (registrar, registrations) = counting_registrar(runtime)?;
        let (device, bases) = (runtime.device(0)?, Vec::with_capacity(count));
        Ok(Self { device, registrar, registrations, bases, buffers: Vec::new() })
    }

    /// Dedicated chunks of one pool, registered.
    pub fn owned(runtime: &Runtime, count: usize) -> Result<Self> {
        let mut regions = Self::none(runtime, count)?;
        let (pool, dedicated) = (Pool::new(&regions.device)?, AllocOptions::new().dedicated(true));
        regions.buffers.reserve_exact(count);
        for _ in 0..count {
            let buffer = pool.alloc_with::<u8>(REGION, &dedicated)?;
            regions.bases.push(buffer.address());
            regions.buffers.push(buffer);
        }
        regions.register().map(|()| regions)
    }

    /// Memory from `cuMemAlloc`, which dunnage has not seen yet.
    pub fn foreign(runtime: &Runtime, count: usize) -> Result<Self> {
        let mut regions = Self::none(runtime, count)?;
        let context = regions.device.context().clone();
        let _current = context.enter()?;
        for _ in 0..count {
            regions.bases.push(runtime.cuda().alloc(REGION)?);
        }
        Ok(regions)
    }

    pub fn register(&self) -> Result<()> {
        Ok(self.bases.iter().try_for_each(|&base| self.registrar.acquire(base, REGION).map(drop))?)
    }

    /// The heap that these lists take, which is the benchmark's and not dunnage's.
    pub fn own_bytes(&self) -> usize {
        size_of_val(&*self.bases) + size_of_val(&*self.buffers)
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        let context = self.device.context();
        if let (true, Ok(()), Ok(_current)) =
            (self.buffers.is_empty(), self.registrar.close(), context.enter())
        {
            for &base in &self.bases {
                // SAFETY: the allocation is ours, and no work uses it.
                let _ = unsafe { context.cuda().free(base) };
            }
        }
    }
}
