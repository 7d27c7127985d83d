//! Copies, fences and staging.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod callbacks;
mod copies;
mod faults;
mod fences;
mod jam;
mod progress;
mod routes;
mod site;
mod staging;
