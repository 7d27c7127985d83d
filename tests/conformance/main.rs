//! The same assertions on the simulator and on the real driver, so that the simulator cannot drift.

mod captures;
#[path = "../common/mod.rs"]
mod common;
mod contexts;
mod facts;
mod memory;
mod nccl;
mod pointers;
mod streams;
