//! Bounce pools, and the eager and pipelined protocols.

use std::time::Duration;

use dunnage::{
    BounceOptions, BouncePool, CopyOptions, ErrorKind, RegistrarOptions, Result, Route, Source, Target,
};

use crate::common::{KIB, MIB, Recorder, Rig, assert_fails, eventually};
use crate::site::{Site, pattern, sim};

on_both!(
    a_pipeline_carries_any_length_through_any_pool,
    an_eager_message_goes_straight_into_device_memory,
    the_pool_is_registered_once_and_never_grows,
);

/// Sends `from` and receives it into `to`, with a copy between bounce buffers for the wire.
pub fn relay(bounces: &BouncePool, to: Target<'_>, from: Source<'_>, options: CopyOptions<'_>) -> Result<()> {
    let (mut sending, mut receiving) = (bounces.send(from, options)?, bounces.receive(to, options)?);
    while let Some(sent) = sending.next_fragment()? {
        let mut landing = receiving.next_fragment()?.unwrap();
        assert_eq!((landing.offset(), landing.bytes()), (sent.offset(), sent.bytes()));
        sent.unpack(.., &mut landing, options)?;
        receiving.commit(landing)?;
    }
    assert!(receiving.next_fragment()?.is_none() && sending.remaining() == 0);
    receiving.finish()
}

fn a_pipeline_carries_any_length_through_any_pool(rig: &Rig) {
    const FRAGMENT: usize = 100 * KIB + 1;
    let site = Site::new(rig);
    site.copier.open_second_context(&site.device).unwrap();
    let stream = site.stream();
    let options = |buffers| BounceOptions::new().buffer_bytes(FRAGMENT).buffers(buffers);
    let pinned = |buffers| BouncePool::pinned(&site.copier, &site.device, options(buffers)).unwrap();
    for (bounces, options) in [
        (pinned(8), CopyOptions::after(&stream)),
        (pinned(2), CopyOptions::new()),
        (pinned(4), CopyOptions::progress_safe()),
        (BouncePool::from_pool(&site.copier, &site.pool, options(8)).unwrap(), CopyOptions::after(&stream)),
    ] {
        for bytes in [0, 1, FRAGMENT, FRAGMENT + 1, 20 * FRAGMENT - 1] {
            let [mut from, mut to] = [(); 2].map(|()| site.pool.alloc::<u8>(bytes).unwrap());
            let data = pattern(fastrand::u64(..), bytes);
            site.copier.copy(&mut from, &data[..]).unwrap();
            relay(&bounces, (&mut to).into(), (&from).into(), options).unwrap();
            assert!(bytes == 0 || rig.read(to.address(), bytes) == data, "{bounces:?}, {bytes} bytes");
        }
        assert_eq!(bounces.stats().in_use, 0);
    }
}

fn an_eager_message_goes_straight_into_device_memory(rig: &Rig) {
    let site = Site::new(rig);
    site.copier.open_second_context(&site.device).unwrap();
    let bounces =
        BouncePool::pinned(&site.copier, &site.device, BounceOptions::new().buffer_bytes(KIB)).unwrap();
    let [mut from, mut to] = [(); 2].map(|()| site.pool.alloc::<u8>(100).unwrap());
    let (data, safe) = (pattern(1, 100), CopyOptions::progress_safe());
    site.copier.copy(&mut from, &data[..]).unwrap();
    let sent = bounces.pack(&from, safe).unwrap();
    let mut landing = bounces.take().unwrap();
    landing.as_mut_slice().unwrap()[16..116].copy_from_slice(sent.as_slice().unwrap());
    assert_fails(landing.unpack(16.., &mut to, safe), ErrorKind::OutOfBounds, "1008 bytes");
    landing.truncate(116);
    let route = if site.copier.gdrcopy_fallback().is_none() { Route::Gdrcopy } else { Route::SecondContext };
    assert_eq!(landing.unpack(16.., &mut to, safe).unwrap(), route);
    assert_eq!(rig.read(to.address(), 100), data);
    assert_fails(bounces.pack(&[0u8; KIB + 1][..], safe), ErrorKind::InvalidArgument, "pipeline");
}

fn the_pool_is_registered_once_and_never_grows(rig: &Rig) {
    let site = Site::new(rig);
    let (recorder, registrar) = Recorder::new(&site.runtime, RegistrarOptions::new());
    let options = BounceOptions::new().buffer_bytes(1000).buffers(3).registrar(&registrar);
    let bounces = BouncePool::pinned(&site.copier, &site.device, options).unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| bounces.try_take().unwrap()).collect();
    let (base, bytes) = recorder.log().live[&1];
    assert_eq!(taken.iter().map(|bounce| bounce.address() - base).collect::<Vec<_>>(), [0, 1024, 2048]);
    assert!(bytes >= 3048 && taken.iter().all(|bounce| bounce.handle() == Some(1)));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| bounces.take().unwrap().address());
        assert!(eventually(|| bounces.stats().shortages == 2) && !waiter.is_finished());
        taken.remove(1);
        assert_eq!(waiter.join().unwrap(), base + 1024);
    });
    assert_eq!((bounces.stats().in_use, bounces.stats().peak_in_use), (2, 3));
    drop(bounces);
    assert_eq!(recorder.log().undone, [0; 0]);
    drop(taken);
    let log = recorder.log();
    assert_eq!((log.made, log.live.len()), (1, 0));
}

#[test]
fn a_sender_copies_ahead_and_stops_at_the_bound() {
    let rig = sim("");
    let site = Site::new(&rig);
    let options = BounceOptions::new().buffer_bytes(KIB).buffers(4).depth(3).timeout(Duration::ZERO);
    let bounces = BouncePool::pinned(&site.copier, &site.device, options).unwrap();
    let (work, stream) = (site.pool.alloc::<u8>(MIB).unwrap(), site.stream());
    rig.fill(&stream, work.address(), 6, MIB);
    let mut sending = bounces.send(&work, CopyOptions::after(&stream)).unwrap();
    assert!(sending.try_next_fragment().unwrap().is_none());
    assert_eq!((site.sim().calls("cuMemcpyAsync"), site.sim().host_waits()), (3, 0));
    let mut held = vec![sending.next_fragment().unwrap().unwrap()];
    assert!(site.is_busy(&stream), "later fragments are still being copied");
    held.extend((0..3).map(|_| sending.next_fragment().unwrap().unwrap()));
    assert_fails(sending.next_fragment(), ErrorKind::Busy, "still taken");
    assert!(held.drain(..).all(|fragment| fragment.as_slice().unwrap() == [6; KIB]));
    assert_eq!(sending.next_fragment().unwrap().unwrap().offset(), 4 * KIB);
    drop(sending);
    assert!(!site.is_busy(&stream) && bounces.stats().in_use == 0);
}

#[test]
fn a_receiver_takes_fragments_in_any_order_and_misses_none() {
    let rig = sim("");
    let site = Site::new(&rig);
    let bounces =
        BouncePool::pinned(&site.copier, &site.device, BounceOptions::new().buffer_bytes(4)).unwrap();
    let (mut work, stream) = (site.pool.alloc::<u8>(10).unwrap(), site.stream());
    let mut receiving = bounces.receive(&mut work, CopyOptions::after(&stream)).unwrap();
    let posted: Vec<_> = std::iter::from_fn(|| receiving.try_next_fragment().unwrap()).collect();
    assert_fails(receiving.commit(bounces.take().unwrap()), ErrorKind::InvalidArgument, "not a fragment");
    for mut fragment in posted.into_iter().rev() {
        let value = fragment.offset() as u8;
        fragment.as_mut_slice().unwrap().fill(value);
        receiving.commit(fragment).unwrap();
    }
    assert_eq!(site.sim().host_waits(), 0);
    receiving.finish().unwrap();
    assert_eq!(rig.read(work.address(), 10), [0, 0, 0, 0, 4, 4, 4, 4, 8, 8]);
    let mut receiving = bounces.receive(&mut work, CopyOptions::new()).unwrap();
    drop(receiving.next_fragment().unwrap());
    assert_fails(receiving.finish(), ErrorKind::InvalidArgument, "only 0 of");
}

#[test]
fn impossible_pools_are_refused() {
    let rig = sim("");
    let site = Site::new(&rig);
    let options = BounceOptions::new;
    for options in [
        options().buffers(0),
        options().buffer_bytes(0),
        options().buffer_bytes(usize::MAX),
        options().depth(0),
        options().depth(9),
    ] {
        assert_fails(
            BouncePool::pinned(&site.copier, &site.device, options),
            ErrorKind::InvalidArgument,
            "not possible",
        );
    }
}
