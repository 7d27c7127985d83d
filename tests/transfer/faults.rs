//! Every driver call fails in turn: nothing is left behind or still running, and the next call works.

use dunnage::{BounceOptions, BouncePool, CopyOptions, ErrorKind, Result, Source};

use crate::callbacks::start;
use crate::common::{KIB, MIB, assert_fails};
use crate::site::{Kind, Site, pattern, sim};
use crate::staging::relay;

/// `step` gets a target and a source, across a seam, and copies if it succeeds.
fn with_each_call_failing(profile: &str, bytes: usize, step: impl Fn(&Site<'_>, usize, usize) -> Result<()>) {
    let data = pattern(1, bytes);
    for skip in 0.. {
        let rig = sim(profile);
        let site = Site::new(&rig);
        let (to, from) = (site.alloc(Kind::Seamed, 4 * MIB), site.alloc(Kind::Pinned, bytes));
        let (to, from) = (to.address + 2 * MIB - 9, from.address);
        rig.write(from, &data);
        site.sim().fail_any(skip);
        let result = step(&site, to, from);
        let never_fired = site.sim().clear_faults();
        if result.is_err() {
            // A copy that was left queued would run after this.
            rig.write(to, &vec![0; bytes]);
            site.sim().run_all();
            assert!(rig.read(to, bytes) == vec![0; bytes], "call {skip}");
            step(&site, to, from).unwrap();
        }
        assert!(rig.read(to, bytes) == data, "call {skip}");
        if never_fired {
            return assert!(skip > 5 && result.is_ok());
        }
    }
}

#[test]
fn in_a_copy() {
    for (profile, options) in
        [("", CopyOptions::new()), ("no_gdrcopy", CopyOptions::new()), ("", CopyOptions::progress_safe())]
    {
        with_each_call_failing(profile, KIB, |site, to, from| site.copy(to, from, KIB, options).map(drop));
    }
}

#[test]
fn in_making_and_using_the_second_context() {
    with_each_call_failing("no_gdrcopy", KIB, |site, to, from| {
        site.copier.open_second_context(&site.device)?;
        site.copy(to, from, KIB, CopyOptions::progress_safe()).map(drop)
    });
}

#[test]
fn in_an_asynchronous_copy() {
    with_each_call_failing("", KIB, |site, to, from| {
        let calls = start(site, to, from, KIB, dunnage::StreamRef::LEGACY);
        let result = calls.try_recv().or_else(|_| {
            site.sim().run_all();
            calls.try_recv()
        });
        result.expect("the callback ran").map(drop)
    });
}

#[test]
fn in_a_pipeline() {
    with_each_call_failing("", KIB, |site, to, from| {
        let options = BounceOptions::new().buffer_bytes(400);
        let bounces = BouncePool::from_pool(&site.copier, &site.pool, options)?;
        // SAFETY: both ends are live.
        let (to, from) = unsafe { (dunnage::Target::raw(to, KIB), Source::raw(from, KIB)) };
        let result = relay(&bounces, to, from, CopyOptions::new());
        assert_eq!(bounces.stats().in_use, 0);
        result
    });
}

#[test]
fn after_a_reset_pinned_buffers_are_out_of_reach() {
    let rig = sim("");
    let site = Site::new(&rig);
    let bounces =
        BouncePool::pinned(&site.copier, &site.device, BounceOptions::new().buffer_bytes(8)).unwrap();
    let bounce = bounces.take().unwrap();
    // SAFETY: nothing is running.
    unsafe { rig.cuda.primary_reset(0) }.unwrap();
    assert!(bounce.as_slice().is_none());
    assert_fails(site.copier.copy(&mut [0u8; 8][..], &bounce), ErrorKind::InvalidArgument, "reset");
    assert_fails(bounces.take(), ErrorKind::ContextLost, "reset");
}
