//! libdunnage: the C ABI. Each exported function is a few lines that call the safe API.
//!
//! `cargo run -p dunnage-generate` writes `dunnage.h`, the Fortran module and Python's raw binding from this crate.
//! Doc comments on `pub` items become the header's, so they speak C.
//! The status codes are the numbers of [`dunnage::ErrorKind`].
//!
//! To add a function, follow one in `pool.rs`:
//! - Its body is one [`call::call`], which stops panics and keeps the message.
//! - It checks every output through [`args`] before it does anything, and writes them last.
//! - Objects cross as [`handle`]s. Structs begin with `struct_size`, have no padding at their end, and only grow.
//! - For Fortran, a pointer named `options` is optional, and one followed by `capacity` or a name that ends in `count` is an array.
//!
//! # Safety
//! One contract holds for every exported function: each pointer that is not a handle is null or valid for what the
//! header says is done with it, and streams, contexts and communicators are live.
#![allow(non_camel_case_types, reason = "these are the C names")]
#![allow(clippy::not_unsafe_ptr_arg_deref, reason = "handles are never followed")]
#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "one contract, stated above")]

mod args;
mod call;
mod handle;
/// cbindgen:ignore
mod libfabric;
mod owner;

// The header has the functions in this order.
pub mod library;

pub mod log;

pub mod pool;

pub mod alloc;

pub mod stream;

pub mod registrar;

pub mod nccl;

pub mod gdrcopy;

pub mod lease;

pub mod hooks;

pub mod pointer;

pub mod copy;

pub mod fence;

pub mod bounce;

pub mod pipeline;

pub mod sharing;

pub mod group;

pub mod workspace;

pub mod heap;

pub mod report;

pub mod frameworks;
