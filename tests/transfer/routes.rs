//! Which route is taken, and what is said when GDRCopy is not.

use dunnage::{Copier, CopierOptions, CopyOptions, ErrorKind, Gdrcopy, GdrcopyOptions, GdrcopyPolicy, Route};

use crate::common::{GIB, KIB, MIB, Rig, Vmm, assert_fails};
use crate::site::{Kind, Site, pattern, sim};

on_both!(each_route_is_taken_and_counted);

const ROUTES: [Route; 4] = [Route::Memcpy, Route::Gdrcopy, Route::CopyEngine, Route::SecondContext];

fn each_route_is_taken_and_counted(rig: &Rig) {
    let site = Site::new(rig);
    let before = rig.free_memory();
    site.copier.open_second_context(&site.device).unwrap();
    println!("the second context took {} MiB", before.saturating_sub(rig.free_memory()) / MIB);
    let (pinned, device) = (site.alloc(Kind::Pinned, MIB), site.alloc(Kind::Pool, MIB));
    let no_gdrcopy = site.copier.gdrcopy_fallback();
    for (route, to, bytes, options) in [
        (Route::Memcpy, &pinned, 100, CopyOptions::new()),
        (Route::Gdrcopy, &device, 200, CopyOptions::new()),
        (Route::CopyEngine, &device, MIB, CopyOptions::new()),
        (Route::SecondContext, &device, MIB - 1, CopyOptions::progress_safe()),
    ] {
        let data = pattern(bytes as u64, bytes);
        if let (Route::Gdrcopy, Some(reason)) = (route, &no_gdrcopy) {
            assert_eq!(
                site.write(to.address, &data, options.require(route)).unwrap_err().to_string(),
                *reason
            );
            continue;
        }
        assert_eq!(site.write(to.address, &data, options).unwrap(), route);
        assert!(rig.read(to.address, bytes) == data);
        assert_eq!((site.copier.stats().copies(route), site.copier.stats().bytes(route)), (1, bytes as u64));
    }
    println!("{:?}; GDRCopy: {no_gdrcopy:?}", ROUTES.map(|route| (route, site.copier.stats().copies(route))));
    if let Some(sim) = &rig.sim {
        assert_eq!((sim.calls("gdr_copy_to_mapping"), sim.calls("cuCtxCreate")), (1, 1));
    }
}

#[test]
fn each_direction_has_its_threshold_and_a_required_route_ignores_it() {
    let rig = sim("");
    let site = Site::with(&rig, |_| CopierOptions::new().write_threshold(1000).read_threshold(10));
    let (host, device) = (site.alloc(Kind::Host, MIB), site.alloc(Kind::Malloc, MIB));
    let (host, device, options) = (host.address, device.address, CopyOptions::new());
    for (to, from, most) in [(device, host, 1000), (host, device, 10)] {
        assert_eq!(site.copy(to, from, most, options).unwrap(), Route::Gdrcopy);
        assert_eq!(site.copy(to, from, most + 1, options).unwrap(), Route::CopyEngine);
        for (route, bytes) in [(Route::Gdrcopy, MIB), (Route::CopyEngine, 1)] {
            assert_eq!(site.copy(to, from, bytes, options.require(route)).unwrap(), route);
        }
        let refused =
            |options, words| assert_fails(site.copy(to, from, 1, options), ErrorKind::Unsupported, words);
        refused(options.require(Route::Memcpy), "memcpy cannot copy");
        refused(options.require(Route::SecondContext), "only for VMM");
        refused(CopyOptions::progress_safe().require(Route::CopyEngine), "running kernel");
    }
    assert_eq!((site.copier.stats().gdrcopy_fallbacks(), site.copier.gdrcopy_fallback()), (0, None));
}

#[test]
fn a_fallback_is_counted_and_explained_or_is_an_error() {
    let required = || CopierOptions::new().gdrcopy_policy(GdrcopyPolicy::Required);
    for (profile, kind, words) in [
        ("no_gdrcopy", ErrorKind::LibraryMissing, "GDRCopy could not be loaded"),
        ("rdma=off", ErrorKind::Ineligible, "RDMA flag"),
        ("bar1=64k", ErrorKind::RegistrationFailed, "BAR1"),
    ] {
        let rig = sim(profile);
        let site = Site::new(&rig);
        let mut buffer = site.pool.alloc::<u8>(8).unwrap();
        for _ in 0..100 {
            assert_eq!(site.copier.copy(&mut buffer, &[5u8; 8][..]).unwrap(), Route::CopyEngine);
        }
        assert_eq!(site.copier.stats().gdrcopy_fallbacks(), 100);
        assert!(site.copier.gdrcopy_fallback().unwrap().contains(words));
        assert!(site.sim().calls("gdr_pin_buffer") < 10, "a pin that keeps failing is tried rarely");
        let strict = Copier::with_options(&site.runtime, required());
        assert_fails(strict.and_then(|copier| copier.copy(&mut buffer, &[5u8; 8][..])), kind, words);
    }
    let rig = sim("");
    let site = Site::with(&rig, |_| CopierOptions::new().gdrcopy_policy(GdrcopyPolicy::Off));
    let mut buffer = site.pool.alloc::<u8>(8).unwrap();
    assert_eq!(site.copier.copy(&mut buffer, &[5u8; 8][..]).unwrap(), Route::CopyEngine);
    assert_eq!((site.sim().calls("gdr_open"), site.copier.stats().gdrcopy_fallbacks()), (0, 0));
}

#[test]
fn bytes_land_in_the_successor_of_pinned_memory() {
    let rig = sim("");
    let site = Site::new(&rig);
    let memory = Vmm::new(&rig.context, 2 * MIB);
    for (value, options) in
        [(1, CopyOptions::new()), (2, CopyOptions::progress_safe()), (3, CopyOptions::new())]
    {
        memory.remap();
        assert_eq!(site.write(memory.address + 9, &[value; 8], options).unwrap(), Route::Gdrcopy);
        assert_eq!(rig.read(memory.address + 9, 8), [value; 8]);
    }
    assert_eq!(site.sim().usage().pins, 1);
}

#[test]
fn a_workspace_larger_than_bar1_is_reached_unless_all_pins_are_held() {
    let rig = sim("small_bar1");
    let mut shared = None;
    let site = Site::with(&rig, |runtime| {
        CopierOptions::new()
            .gdrcopy(shared.insert(Gdrcopy::with_options(runtime, GdrcopyOptions::new()).unwrap()))
    });
    let (gdrcopy, work) = (shared.unwrap(), site.pool.alloc::<u8>(GIB).unwrap());
    let windows = (work.address()..work.address() + GIB).step_by(8 * MIB);
    for address in windows.clone() {
        assert_eq!(site.write(address, &[1; KIB], CopyOptions::new()).unwrap(), Route::Gdrcopy);
    }
    let _held: Vec<_> = windows.skip(1).map_while(|address| gdrcopy.acquire(address, 1).ok()).collect();
    assert_eq!(site.write(work.address(), &[2; KIB], CopyOptions::new()).unwrap(), Route::CopyEngine);
    assert!(site.copier.gdrcopy_fallback().unwrap().contains("budget"));
    assert_fails(
        site.write(work.address(), &[2], CopyOptions::progress_safe()),
        ErrorKind::Unsupported,
        "budget",
    );
}
