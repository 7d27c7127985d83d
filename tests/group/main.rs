//! Sharing between processes, and groups.

mod agreement;
#[path = "../common/mod.rs"]
mod common;
mod descriptor;
mod exchanges;
mod heap;
mod job;
mod nonblocking;
mod sharing;
mod topology;
mod windows;
mod zero_copy;
