//! Devices: what each can do, and what a pointer is.

mod pointer;
mod probe;

use std::sync::Arc;

use dashmap::DashMap;
pub use pointer::{HandleTypes, MemoryKind, Origin, PointerInfo};

use crate::Result;
use crate::sync::Mutex;
use crate::sys::cuda::Location;
use crate::sys::{Context, Cuda};

/// One context, and what has been learnt about its device.
pub(crate) struct Gpu {
    pub(crate) context: Context,
    /// For each place that was probed, why fabric handles do not work there, if they do not.
    fabric: Mutex<Vec<(Location, Option<String>)>>,
}

impl Gpu {
    pub(crate) fn new(context: Context) -> Arc<Self> {
        Arc::new(Self { context, fabric: Mutex::default() })
    }
}

/// A driver's devices, each opened on first use.
pub(crate) struct Devices {
    pub(crate) cuda: Arc<dyn Cuda>,
    open: DashMap<usize, Arc<Gpu>>,
}

impl Devices {
    pub(crate) fn new(cuda: Arc<dyn Cuda>) -> Self {
        Self { cuda, open: DashMap::with_shard_amount(2) }
    }

    /// The device with its primary context, which is opened anew after a reset.
    pub(crate) fn primary(&self, ordinal: usize) -> Result<Arc<Gpu>> {
        crate::sys::not_forked()?;
        let known = self.open.get(&ordinal).map(|gpu| gpu.clone());
        if let Some(gpu) = known.filter(|gpu| !gpu.context.is_lost()) {
            return Ok(gpu);
        }
        let gpu = Gpu::new(Context::primary(&self.cuda, ordinal)?);
        self.open.insert(ordinal, gpu.clone());
        Ok(gpu)
    }
}
