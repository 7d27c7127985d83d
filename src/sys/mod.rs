//! CUDA, NCCL and GDRCopy behind thin interfaces, loaded at run time.
//!
//! Most programs never name this module. It is public so that code written against it, such as the examples,
//! runs unchanged on a GPU and on the [simulator](crate::sim). The traits are sealed: they may gain methods.

mod context;
pub mod cuda;
pub(crate) mod cupti;
mod fork;
pub(crate) mod frees;
pub mod gdrcopy;
mod library;
pub mod nccl;
mod stream;
pub(crate) mod vmm;

use std::sync::Arc;

pub use context::{Context, Current};
pub use cuda::{Cuda, CudaError};
pub use fork::not_forked;
pub(crate) use fork::{forked, watch as watch_forks};
pub use gdrcopy::{GdrApi, GdrError};
pub use nccl::{NcclApi, NcclError};
pub use stream::{AsStream, Event, Stream, StreamRef};
pub(crate) use stream::{Capture, RelaxedCapture};

use crate::Result;

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// Where a runtime gets its libraries: [`System`] or a simulator.
pub trait Platform: sealed::Sealed + Send + Sync {
    /// The CUDA driver, initialised.
    fn cuda(&self) -> Result<Arc<dyn Cuda>>;
    /// The NCCL that the process has loaded. With `load`, one is loaded if there is none.
    fn nccl(&self, load: bool) -> Result<Arc<dyn NcclApi>>;
    /// GDRCopy's library.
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
