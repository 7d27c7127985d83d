//! The self-test, and hits that skip their check.

use dunnage::sys::cuda::RawStream;
use dunnage::*;

use crate::common::*;
use crate::*;

with_hooks!(a_trusted_hit_is_never_stale);

fn a_trusted_hit_is_never_stale(rig: &Rig) {
    let ((runtime, _, registrar), _current) = (recording(rig), rig.context.enter().unwrap());
    runtime.device(0).unwrap().trust_hooks().unwrap();
    let status = runtime.hooks();
    assert!(status.trusted && status.source.is_some() && status.fallback.is_none());
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    for round in 0..50 {
        let address = rig.cuda.alloc(MIB).unwrap();
        let handles = [address, vmm.address].map(|address| registrar.acquire(address, 1).unwrap().handle());
        assert_eq!(handles, [2 * round + 1, 2 * round + 2]);
        free(rig, address);
        vmm.remap();
    }
}

#[test]
fn only_memory_whose_end_hooks_see_goes_unchecked() {
    let rig = hooked_sim();
    let ((runtime, _, registrar), _current) = (recording(&rig), rig.context.enter().unwrap());
    let calls_of_a_hit = |address| {
        drop(registrar.acquire(address, 1).unwrap());
        let before = rig.sim.as_ref().unwrap().total_calls();
        drop((registrar.acquire(address, 1).unwrap(), runtime.classify(address).unwrap()));
        rig.sim.as_ref().unwrap().total_calls() - before
    };
    // SAFETY: a default stream is always live.
    let (plain, pooled) =
        (rig.cuda.alloc(MIB).unwrap(), unsafe { rig.cuda.alloc_async(MIB, RawStream::LEGACY) }.unwrap());
    assert_eq!([plain, pooled].map(calls_of_a_hit), [2, 2]);
    for _ in 0..2 {
        runtime.device(0).unwrap().trust_hooks().unwrap();
        free(&rig, registered(&rig, &registrar, MIB));
        assert_eq!([plain, pooled].map(calls_of_a_hit), [0, 2]);
    }
    runtime.distrust_hooks();
    assert_eq!([plain, pooled].map(calls_of_a_hit), [2, 2]);
    [plain, pooled].into_iter().for_each(|address| free(&rig, address));
}

#[test]
fn without_hooks_there_is_no_trust_and_the_status_says_why() {
    let rig = Rig::sim(Default::default());
    let runtime = rig.new_runtime();
    assert_fails(runtime.device(0).unwrap().trust_hooks(), ErrorKind::Unsupported, "Add `hooks`");
    assert_fails(runtime.use_cupti(), ErrorKind::Unsupported, "Add `hooks`");
    let status = runtime.hooks();
    assert!(
        !status.trusted && status.source.is_none() && status.fallback.unwrap().contains("stays registered")
    );
}

#[test]
fn doctor_runs_the_self_test() {
    assert!(Diagnosis::of(hooked_sim().platform.clone()).works("hooks"));
    assert!(!Diagnosis::of(Rig::sim(Default::default()).platform.clone()).works("hooks"));
}

#[test]
fn a_self_test_that_fails_at_any_step_leaves_nothing_behind() {
    for skip in 0.. {
        let rig = hooked_sim();
        let (device, sim) = (rig.new_runtime().device(0).unwrap(), rig.sim.as_ref().unwrap());
        sim.fail_any(skip);
        let result = device.trust_hooks();
        let is_past_the_end = sim.clear_faults();
        assert_eq!(device.runtime().hooks().trusted, result.is_ok());
        device.test_hooks().unwrap();
        if is_past_the_end {
            return result.unwrap();
        }
    }
}
