//! Pooled CUDA VMM workspace with NCCL and GDRCopy registrations that are never stale.
//!
//! ```no_run
//! # fn main() -> dunnage::Result<()> {
//! # let (comm, n) = (std::ptr::null_mut::<()>(), 1 << 20);
//! use dunnage::{Device, Nccl, Pool};
//!
//! let pool = Pool::new(&Device::new(0)?)?;
//! let nccl = unsafe { Nccl::from_raw(comm) }?;
//! pool.attach(&nccl)?;
//! let work = pool.alloc::<f64>(n)?; // fabric or fd memory, already registered
//! # Ok(()) }
//! ```
//!
//! - A [`Pool`] cuts [`Buffer`]s from chunks that are registered once, plainly or in stream order.
//! - A [`Registrar`] is something that memory is registered with: [`Nccl`], [`Gdrcopy`], or your own [`Register`].
//!   It gives [`Lease`]s on pool memory and on anyone else's.
//! - A [`Group`] of ranks allocates a [`Workspace`] on all of them, or gives all the same error.
//! - A [`Heap`] gives them buffers at equal offsets, in windows that NCCL's puts and copy engines take.
//! - A [`Runtime`] has one driver: the installed one, or the [simulator](sim).
//!
//! What is documented here keeps working in later releases. Hidden items serve dunnage's own C libraries, tests and
//! benchmarks, and may change in any release.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("dunnage needs 64-bit little-endian Linux");

// Each module may use those above it, and never one below.
mod error;

mod parse;

mod sync;

#[cfg(not(doc))]
#[doc(hidden)]
pub mod sys;
// Private to rustdoc, whose JSON would otherwise leave out the items that are exported from it below.
#[cfg(doc)]
mod sys;

pub mod sim;

mod device;

mod memory;

mod settings;

mod cache;

mod runtime;

mod registrar;

mod hooks;

mod pool;

mod transfer;

mod group;

mod snapshot;

#[doc(hidden)]
pub mod adopt;

mod doctor;

pub use cache::{Lease, RegistrarStats, RegistrationInfo};
pub use device::{HandleTypes, MemoryKind, Origin, PointerInfo};
pub use doctor::{Diagnosis, Finding};
pub use error::{Error, ErrorKind, Result};
pub use group::{Group, Heap, HeapOptions, HeapStats, Likeness, Routes, Workspace, WorkspaceOptions};
pub use hooks::HooksInfo;
pub use memory::{Backing, Descriptor, HandlePolicy, Watch, Watcher};
pub use pool::{
    AllocOptions, BoundStream, Buffer, BufferInfo, ChunkInfo, Export, ExportOptions, Import, Pool, PoolInfo,
    PoolOptions, PoolSnapshot, PoolStats, Query,
};
pub use registrar::{
    CommGuard, CpuMapping, Gdrcopy, GdrcopyOptions, Nccl, NcclOptions, Register, Registrar, RegistrarOptions,
};
pub use runtime::{Device, DmaBuf, Runtime};
#[doc(hidden)]
pub use settings::Settings;
pub use snapshot::{RegionSnapshot, RegistrarSnapshot, Snapshot};
#[doc(hidden)]
pub use sync::steps;
pub use sys::cuda::{RawContext, RawStream};
pub use sys::frees::HookSource;
pub use sys::nccl::RawComm;
pub use sys::{
    AsStream, Context, CudaError, Current, GdrError, NcclError, Platform, Stream, StreamRef, System,
};
pub use transfer::{
    Bounce, BounceOptions, BouncePool, BounceStats, Copier, CopierOptions, CopyOptions, CopyStats, Fence,
    GdrcopyPolicy, Receiving, Route, Sending, Source, Staged, Target,
};
