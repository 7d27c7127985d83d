//! Pooled CUDA VMM workspace with NCCL and GDRCopy registrations that are never stale.

mod error;
pub mod sim;
pub mod sys;

pub use error::{Error, ErrorKind, Result};
