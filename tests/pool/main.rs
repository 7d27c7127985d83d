//! The pool, on the simulator and on a GPU.

#[path = "../common/mod.rs"]
mod common;

mod backing;
mod capture;
#[cfg(feature = "cudarc")]
mod interop;
mod nccl;
mod plain;
mod streams;
