//! The JSON snapshot.

use dunnage::sim::Profile;
use dunnage::*;

use crate::common::*;

#[test]
fn a_snapshot_has_regions_buffers_and_registrations() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new().name("fft"));
    let runtime = pool.device().runtime();
    let (_recorder, registrar) = Recorder::new(runtime, RegistrarOptions::new());
    pool.attach(&registrar).unwrap();
    let _buffer = pool.alloc_with::<u8>(100, &AllocOptions::new().label("a \"pencil\"")).unwrap();
    let foreign = Vmm::new(&rig.context, 2 * MIB);
    let _lease = registrar.acquire(foreign.address, 1).unwrap();

    let snapshot = runtime.snapshot().unwrap();
    assert_eq!(Snapshot::from_json(&snapshot.to_json()).unwrap(), snapshot);
    check(&snapshot);
}

#[test]
fn version_1_opens() {
    check(&Snapshot::from_json(include_str!("snapshot-v1.json")).unwrap());
}

fn check(snapshot: &Snapshot) {
    let pool = &snapshot.pools[0];
    assert_eq!(
        (pool.info.name.as_deref(), pool.stats.live_bytes, pool.chunks[0].bytes),
        (Some("fft"), 100, 8 * MIB)
    );
    assert_eq!(pool.buffers[0].label.as_deref(), Some("a \"pencil\""));
    assert!(snapshot.simulated && pool.info.fabric_fallback.as_ref().unwrap().contains("IMEX"));
    let regions = snapshot
        .regions
        .iter()
        .map(|region| (region.pool, region.info.origin, region.registrations[0].leased));
    assert!(regions.eq([(Some(pool.info.id), Origin::Owned, false), (None, Origin::Foreign, true)]));
    assert_eq!((snapshot.registrars[0].name.as_str(), snapshot.registrars[0].stats.entries), ("recorder", 2));
}

#[test]
fn a_damaged_or_newer_snapshot_is_refused() {
    let sample = include_str!("snapshot-v1.json");
    assert_fails(Snapshot::from_json(&sample[..sample.len() / 2]), ErrorKind::InvalidArgument, "not a whole");
    assert_fails(Snapshot::from_json(r#"{"version": 99}"#), ErrorKind::InvalidArgument, "Upgrade");
}
