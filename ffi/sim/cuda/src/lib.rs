//! The stand-in `libcuda.so.1`: the driver's C functions on the simulator, which all stand-ins share.
//!
//! # Safety
//! Each exported function has the contract of the real one.
#![allow(non_snake_case, reason = "these are the driver's names")]
#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "one contract, stated above")]

#[macro_use]
mod export;

mod context;
mod copy;
mod graph;
mod inspect;
mod lookup;
mod memory;
mod process;
mod stream;
mod vmm;
