//! Sharing between processes, and groups.

#[path = "../common/mod.rs"]
mod common;
mod descriptor;
mod sharing;
