//! Second addresses for registered memory, under which NCCL finds no record of it.
//!
//! NCCL's ring and tree use an all-reduce's records only if it is out of place, and on a GPU two registered ranks hang
//! if only one is in place. So its result goes through a second mapping of its region, and NCCL finds no record on any
//! rank. That gives up a gain of about a fifth for large all-reduces that are out of place, and in return none is
//! staged.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use crate::memory::{Memory, Source};
use crate::sync::Mutex;
use crate::sys::vmm::Physical;
use crate::{Backing, Device, HandlePolicy, PointerInfo, Register, Registrar, RegistrarOptions, Result};

struct Aliases {
    source: Source,
    mapped: Mutex<FxHashMap<usize, Memory>>,
}

impl Register for Aliases {
    fn register(&self, region: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        let context = &self.source.gpu.context;
        let _current = context.enter()?;
        let (base, memory) = self.source.map(Physical::behind(context.cuda(), region.base)?, region.bytes)?;
        self.mapped.lock().insert(base, memory);
        Ok(base)
    }

    fn deregister(&self, _: usize, _: usize, alias: usize) {
        let _unmapped_after_unlocking = self.mapped.lock().remove(&alias);
    }
}

/// A registrar whose handles are second addresses of VMM regions. The cache unmaps each before its region goes.
pub(super) fn registrar(device: &Device) -> Result<Registrar> {
    let quarantine = device.runtime.0.quarantine.get();
    let source = Source::new(device.gpu.clone(), quarantine, Backing::Vmm, HandlePolicy::Fd, false)?;
    let aliases = Aliases { source, mapped: Mutex::default() };
    Registrar::custom(&device.runtime, "second addresses for all-reduce", aliases, RegistrarOptions::new())
}
