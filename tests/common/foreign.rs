//! VMM memory made by hand, as a program without dunnage would.

use std::sync::Arc;

use dunnage::sys::cuda::{AllocationProp, Location, abi};
use dunnage::sys::{Context, Cuda};

/// One reservation with one mapping over all of it. Dropping it waits for no work.
pub struct Vmm {
    cuda: Arc<dyn Cuda>,
    prop: AllocationProp,
    access: Vec<Location>,
    pub address: usize,
    pub bytes: usize,
}

impl Vmm {
    /// Memory of the context's device that can be exported as a descriptor, and pinned where RDMA is supported.
    pub fn new(context: &Context, bytes: usize) -> Self {
        let device = context.ordinal() as i32;
        let rdma = context.cuda().device_attribute(device, abi::ATTRIBUTE_RDMA_WITH_VMM).unwrap() != 0;
        Self::with(context, bytes, AllocationProp::new(Location::device(device), abi::HANDLE_POSIX_FD, rdma))
    }

    pub fn with(context: &Context, bytes: usize, prop: AllocationProp) -> Self {
        let cuda = context.cuda().clone();
        let mut access = vec![prop.location, Location::device(context.ordinal() as i32)];
        access.dedup();
        let vmm = Self { address: cuda.address_reserve(bytes, 0, 0).unwrap(), cuda, prop, access, bytes };
        vmm.map();
        vmm
    }

    fn map(&self) {
        let physical = self.cuda.create(self.bytes, &self.prop).unwrap();
        // SAFETY: the range is ours and empty, and the mapping keeps the memory once the handle is released.
        unsafe {
            self.cuda.map(self.address, self.bytes, 0, physical).unwrap();
            self.cuda.release(physical).unwrap();
            self.cuda.set_access(self.address, self.bytes, &self.access).unwrap();
        }
    }

    /// Puts new memory at the same address.
    pub fn remap(&self) {
        // SAFETY: the mapping is ours.
        unsafe { self.cuda.unmap(self.address, self.bytes) }.unwrap();
        self.map();
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        // SAFETY: the mapping and the range are ours. If this fails, the simulator reports the leak.
        unsafe {
            let _ = self.cuda.unmap(self.address, self.bytes);
            let _ = self.cuda.address_free(self.address, self.bytes);
        }
    }
}
