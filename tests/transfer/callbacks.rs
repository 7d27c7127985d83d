//! The completion callback runs exactly once.

use std::sync::mpsc::{Receiver, channel};

use dunnage::sys::AsStream;
use dunnage::{ErrorKind, Result, Route, Source, Target};

use crate::common::{MIB, Rig, assert_fails};
use crate::site::{Kind, Site, pattern, sim};

on_both!(it_runs_after_the_copy, it_runs_at_once_when_nothing_is_queued,);

pub fn start(
    site: &Site<'_>,
    to: usize,
    from: usize,
    bytes: usize,
    stream: impl AsStream,
) -> Receiver<Result<Route>> {
    let (sender, receiver) = channel();
    let done = move |result| sender.send(result).unwrap();
    // SAFETY: the tests keep both ends until the callback, which only sends.
    unsafe { site.copier.copy_async(Target::raw(to, bytes), Source::raw(from, bytes), stream, done) };
    receiver
}

fn it_runs_after_the_copy(rig: &Rig) {
    let site = Site::new(rig);
    let (stream, data) = (site.stream(), pattern(1, 3 * MIB));
    let (from, to) = (site.alloc(Kind::Seamed, 3 * MIB), site.alloc(Kind::Pinned, 3 * MIB));
    rig.write(from.address, &data);
    rig.stall(&stream);
    let calls = start(&site, to.address, from.address, 3 * MIB, &stream);
    assert!(calls.try_recv().is_err());
    stream.synchronize().unwrap();
    assert_eq!(calls.iter().map(Result::unwrap).collect::<Vec<_>>(), [Route::CopyEngine]);
    assert!(rig.read(to.address, 3 * MIB) == data);
    assert_eq!(site.copier.stats().copies(Route::CopyEngine), 2, "one for each side of the seam");
}

fn it_runs_at_once_when_nothing_is_queued(rig: &Rig) {
    let site = Site::new(rig);
    let stream = site.stream();
    let [device, host, pinned] = [Kind::Pool, Kind::Host, Kind::Pinned].map(|kind| site.alloc(kind, 100));
    let at_once = |to, from, bytes| start(&site, to, from, bytes, &stream).try_recv().unwrap();
    assert_eq!(at_once(0, 0, 0).unwrap(), Route::None);
    assert_eq!(at_once(host.address, pinned.address, 100).unwrap(), Route::Memcpy);
    assert_fails(at_once(device.address, 0, 1), ErrorKind::InvalidArgument, "null");
    assert_fails(at_once(device.address, pinned.address, 101), ErrorKind::OutOfBounds, "101");
    rig.capture(&stream, || {
        assert_fails(
            at_once(device.address, pinned.address, 1),
            ErrorKind::InvalidArgument,
            "being captured",
        );
    });
}

#[test]
fn it_gets_the_fault_of_an_earlier_kernel() {
    let rig = sim("");
    let site = Site::new(&rig);
    let stream = site.stream();
    let [to, from] = [(); 2].map(|()| site.pool.alloc::<u8>(MIB).unwrap());
    site.sim().trap(stream.raw()).unwrap();
    let calls = start(&site, to.address(), from.address(), MIB, &stream);
    assert!(calls.try_recv().is_err() && stream.synchronize().is_err());
    assert_fails(calls.try_recv().unwrap(), ErrorKind::Cuda, "LAUNCH_FAILED");
}
