//! The model of tests/model, with most of its steps on the cache.
#![no_main]

#[path = "../../tests/model/world/mod.rs"]
mod world;

libfuzzer_sys::fuzz_target!(|data: &[u8]| world::run(world::Focus::Cache, data, false));
