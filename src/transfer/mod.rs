//! Copies, fences and staging: moving bytes between the host and the GPU for a communication library.

mod bounce;
mod copier;
mod engine;
mod fence;
mod locate;
mod mapped;
mod options;
mod pipeline;
mod recent;
mod route;
mod second;
mod span;
mod staged;
mod vectored;

pub use bounce::{Bounce, BouncePool, BounceStats};
pub use copier::Copier;
pub use fence::Fence;
pub use options::{BounceOptions, CopierOptions, CopyOptions, GdrcopyPolicy};
pub use pipeline::{Receiving, Sending};
pub use route::{CopyStats, Route};
pub use span::{Source, Target};
pub use staged::Staged;
