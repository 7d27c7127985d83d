//! CUDA, NCCL and GDRCopy behind thin interfaces, loaded at run time.
//!
//! Apart from what the crate's root exports, this is **not part of the interface** and may change in any release. It is
//! public for our own C libraries, tests, benchmarks and examples, which so run on a GPU and on the simulator alike.

mod context;
pub mod cuda;
pub(crate) mod cupti;
mod fork;
pub(crate) mod frees;
pub mod gdrcopy;
mod library;
mod maps;
pub mod nccl;
mod stream;
pub(crate) mod vmm;

use std::sync::Arc;

pub use context::{Context, Current};
pub use cuda::{Cuda, CudaError};
pub use fork::not_forked;
pub(crate) use fork::{forked, watch as watch_forks};
pub use gdrcopy::{GdrApi, GdrError};
pub(crate) use library::{at_exit, file_of, is_called_from};
pub(crate) use maps::is_private_memory;
pub use nccl::{NcclApi, NcclError};
pub use stream::{AsStream, Event, Stream, StreamRef};
pub(crate) use stream::{Capture, RelaxedCapture, SharedStream};

use crate::Result;

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// Where a runtime gets its libraries: [`System`] or a [simulator](crate::sim::Sim). It is sealed.
pub trait Platform: sealed::Sealed + Send + Sync {
    /// The CUDA driver, initialised.
    #[doc(hidden)]
    fn cuda(&self) -> Result<Arc<dyn Cuda>>;
    /// The NCCL that the process has loaded. With `load`, one is loaded if there is none.
    #[doc(hidden)]
    fn nccl(&self, load: bool) -> Result<Arc<dyn NcclApi>>;
    /// GDRCopy's library.
    #[doc(hidden)]
    fn gdrcopy(&self) -> Result<Arc<dyn GdrApi>>;
    #[doc(hidden)]
    fn frees(&self) -> &frees::Frees;
}

/// The libraries installed on this machine.
#[derive(Debug, Clone, Copy, Default)]
pub struct System;

impl sealed::Sealed for System {}

impl Platform for System {
    fn cuda(&self) -> Result<Arc<dyn Cuda>> {
        let driver = cuda::Loaded::open()?;
        frees::preload::connect();
        Ok(Arc::new(driver))
    }

    fn nccl(&self, load: bool) -> Result<Arc<dyn NcclApi>> {
        Ok(Arc::new(nccl::Loaded::find(load)?))
    }

    fn gdrcopy(&self) -> Result<Arc<dyn GdrApi>> {
        Ok(Arc::new(gdrcopy::Loaded::open()?))
    }

    fn frees(&self) -> &frees::Frees {
        &frees::PROCESS
    }
}

impl<P: Platform + ?Sized> sealed::Sealed for Arc<P> {}

impl<P: Platform + ?Sized> Platform for Arc<P> {
    fn cuda(&self) -> Result<Arc<dyn Cuda>> {
        (**self).cuda()
    }

    fn nccl(&self, load: bool) -> Result<Arc<dyn NcclApi>> {
        (**self).nccl(load)
    }

    fn gdrcopy(&self) -> Result<Arc<dyn GdrApi>> {
        (**self).gdrcopy()
    }

    fn frees(&self) -> &frees::Frees {
        (**self).frees()
    }
}
