//! What a reader outside the stream sees.

use dunnage::{BounceOptions, BouncePool, CopyOptions, Fence, Source, StreamRef, Target};

use crate::common::{GIB, MIB, Rig};
use crate::site::{Site, sim};

on_both!(a_bare_copy_is_seen_stale_and_a_fenced_one_never, a_fence_waits_for_its_own_stream_alone);

/// The outside reader is a progress-safe copy, which like a NIC follows no stream.
fn a_bare_copy_is_seen_stale_and_a_fenced_one_never(rig: &Rig) {
    let site = Site::new(rig);
    site.copier.open_second_context(&site.device).unwrap();
    let (bytes, rounds) = if rig.sim.is_some() { (MIB, 20) } else { (4 * GIB, 1000) };
    let [mut from, to] = [(); 2].map(|()| site.pool.alloc::<u8>(bytes).unwrap());
    let places = [bytes - 8, bytes / 2, 0];
    let _current = rig.context.enter().unwrap();
    let mut stale_after = |round: u64, fence: &dyn Fn()| {
        for place in places {
            site.copier.copy(Target::from(&mut from).slice(place..).unwrap(), &[round][..]).unwrap();
        }
        // SAFETY: both buffers have this size, and outlive the copy.
        unsafe { rig.cuda.copy(to.address(), from.address(), bytes) }.unwrap();
        fence();
        places.into_iter().any(|place| {
            let (mut seen, word) = ([0u64], Source::from(&to).slice(place..place + 8).unwrap());
            site.copier.copy_with(&mut seen[..], word, CopyOptions::progress_safe()).unwrap();
            seen != [round]
        })
    };
    let bare = (1..=20).filter(|&round| stale_after(round, &|| ())).count();
    let fence = || site.device.fence_release(StreamRef::LEGACY).unwrap();
    let fenced = (100..100 + rounds).filter(|&round| stale_after(round, &fence)).count();
    println!("stale in {bare} of 20 bare rounds, and in {fenced} of {rounds} fenced ones");
    assert!(bare > 0 && fenced == 0);
}

fn a_fence_waits_for_its_own_stream_alone(rig: &Rig) {
    let site = Site::new(rig);
    site.copier.open_second_context(&site.device).unwrap();
    let (stream, unrelated) = (site.stream(), site.stream());
    let work = site.pool.alloc::<u8>(MIB).unwrap();
    let options = BounceOptions::new().buffers(1).buffer_bytes(MIB);
    let bounces = BouncePool::from_pool(&site.copier, &site.pool, options).unwrap();
    let outside = |source: Source<'_>| {
        let mut seen = vec![0u8; MIB];
        site.copier.copy_with(&mut seen[..], source, CopyOptions::progress_safe()).unwrap();
        seen
    };
    let produce = |value| {
        rig.stall(&stream);
        rig.fill(&stream, work.address(), value, MIB);
    };
    // The driver loads its own kernels when they are first used, which waits for the device.
    produce(9);
    bounces.stage(&work, &stream).unwrap().wait().unwrap();
    (0..10).for_each(|_| rig.stall(&unrelated));

    produce(1);
    let staged = bounces.stage(&work, &stream).unwrap();
    assert!(!staged.is_ready().unwrap());
    assert!(outside((&staged.wait().unwrap()).into()) == vec![1; MIB]);

    produce(2);
    let fence = Fence::release(&site.device, &stream).unwrap();
    assert!(!fence.has_passed().unwrap());
    fence.wait().unwrap();
    assert!(fence.has_passed().unwrap() && outside((&work).into()) == vec![2; MIB]);

    produce(3);
    site.device.fence_release(&stream).unwrap();
    assert!(outside((&work).into()) == vec![3; MIB]);
    println!("the acquire fence flushed: {}", site.device.fence_acquire().unwrap());
    assert!(site.is_busy(&unrelated));
}

#[test]
fn acquiring_flushes_only_where_the_device_needs_it() {
    for (profile, flushes) in [
        ("rdma_ordering=none", 1),
        ("rdma_ordering=owner", 0),
        ("rdma_ordering=all", 0),
        ("rdma_ordering=none,rdma=off", 0),
    ] {
        let rig = sim(profile);
        let site = Site::new(&rig);
        let calls = || site.sim().calls("cuFlushGPUDirectRDMAWrites");
        assert_eq!((site.device.fence_acquire().unwrap(), calls()), (flushes == 1, flushes), "{profile}");
        assert_eq!(site.sim().host_waits(), 0);

        let bounces =
            BouncePool::from_pool(&site.copier, &site.pool, BounceOptions::new().buffer_bytes(64)).unwrap();
        let mut work = site.pool.alloc::<u8>(64).unwrap();
        bounces.take().unwrap().unpack(.., &mut work, CopyOptions::new()).unwrap();
        let mut receiving = bounces.receive(&mut work, CopyOptions::new()).unwrap();
        let fragment = receiving.next_fragment().unwrap().unwrap();
        receiving.commit(fragment).unwrap();
        assert_eq!(calls(), 3 * flushes, "{profile}");
    }
}
