//! The fuzz targets' model as seeded property tests.
//!
//! `MODEL_CASES` is the number of inputs for each test (300), `MODEL_SEED` the seed (1), and `MODEL_SHRINKS` how many
//! shorter inputs are tried after a failure (1,000). The shortest is run again with a trace. A fault that was found
//! goes into `found.rs` in that form.

mod found;
mod world;

use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};
use world::{Focus, STEP_BYTES};

fn setting(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

fn search(focus: Focus) {
    let mut runner = TestRunner::new(Config {
        cases: setting("MODEL_CASES", 300),
        rng_seed: RngSeed::Fixed(setting("MODEL_SEED", 1).into()),
        failure_persistence: None,
        max_shrink_iters: setting("MODEL_SHRINKS", 1000),
        ..Config::default()
    });
    let inputs = vec(any::<[u8; STEP_BYTES]>(), 1..150);
    let outcome = runner.run(&inputs, |steps| {
        world::run(focus, steps.as_flattened(), false);
        Ok(())
    });
    if let Err(TestError::Fail(_, steps)) = &outcome {
        eprintln!("the shortest input that was found to fail:");
        world::run(focus, steps.as_flattened(), true);
    }
    outcome.unwrap();
}

#[test]
fn the_cache_keeps_its_promises() {
    search(Focus::Cache);
}

#[test]
fn the_pool_keeps_its_promises() {
    search(Focus::Pool);
}

/// A failed search took over a block that another device still used, and a wait for the pool's context freed it.
#[test]
fn a_failed_search_does_not_lose_another_devices_use() {
    world::run(Focus::Pool, include_bytes!("other-device.bin"), false);
}

/// The last lease on memory that was freed in stream order ends while the driver cannot be asked about that free.
#[test]
fn a_release_that_cannot_query_its_event_leaves_the_rest_to_a_sweep() {
    world::run(Focus::Cache, include_bytes!("failed-query.bin"), false);
}

/// A free is announced of foreign memory that has the address of a chunk which a reset ended.
#[test]
fn a_dead_chunk_does_not_make_new_memory_ours() {
    world::run(Focus::Cache, include_bytes!("dead-chunk.bin"), false);
}
