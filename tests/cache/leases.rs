//! What leases keep alive, and registrars that block, re-enter or panic.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, OnceLock};

use dunnage::sim::Profile;
use dunnage::*;

use crate::common::*;

struct With<F>(F);

impl<F: Fn(&PointerInfo) + Send + Sync + 'static> Register for With<F> {
    fn register(&self, region: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        self.0(region);
        Ok(region.base)
    }

    fn deregister(&self, _: usize, _: usize, _: usize) {}
}

fn registrar_with(runtime: &Runtime, register: impl Fn(&PointerInfo) + Send + Sync + 'static) -> Registrar {
    Registrar::custom(runtime, "test", With(register), RegistrarOptions::new()).unwrap()
}

#[test]
fn a_lease_keeps_its_chunk_and_its_registrar() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new());
    let (recorder, registrar) = Recorder::new(pool.device().runtime(), RegistrarOptions::new());
    pool.attach(&registrar).unwrap();
    let lease = registrar.acquire(pool.alloc::<u8>(1).unwrap().address(), 1).unwrap();
    assert_eq!((pool.trim(0).unwrap(), pool.stats().leased_bytes), (0, 8 * MIB));
    assert_fails(registrar.close(), ErrorKind::Busy, "lease");
    assert_fails(pool.detach(&registrar), ErrorKind::Busy, "lease");
    assert_eq!(pool.alloc::<u8>(1).unwrap().address(), lease.base());
    drop((pool, registrar));
    rig.write(lease.base(), &[1]);
    assert_eq!(recorder.log().live.len(), 1);
    std::thread::spawn(move || drop(lease)).join().unwrap();
    assert_eq!((recorder.log().undone.clone(), rig.sim.as_ref().unwrap().usage().mappings), (vec![1], 0));
}

#[test]
fn many_misses_cause_one_registration_while_hits_go_on() {
    let rig = Rig::sim(Profile::default());
    let [slow, ready] = [(); 2].map(|()| Vmm::new(&rig.context, 2 * MIB));
    let (inside, calls) = (Arc::new(Barrier::new(2)), Arc::new(AtomicUsize::new(0)));
    let registrar = registrar_with(&rig.new_runtime(), {
        let (inside, calls, slow) = (inside.clone(), calls.clone(), slow.address);
        move |region| {
            if region.base == slow && calls.fetch_add(1, Ordering::SeqCst) == 0 {
                inside.wait();
                inside.wait();
            }
        }
    });
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(registrar.acquire(slow.address, 1).unwrap().handle(), slow.address));
        }
        inside.wait();
        (0..1000).for_each(|_| drop(registrar.acquire(ready.address, 1).unwrap()));
        inside.wait();
    });
    assert_eq!(calls.load(Ordering::SeqCst), 1);
}

#[test]
fn a_callback_may_come_back_in() {
    let rig = Rig::sim(Profile::default());
    let pool = rig.new_pool(PoolOptions::new());
    let [outer, inner] = [(); 2].map(|()| Vmm::new(&rig.context, 2 * MIB));
    let this = Arc::new(OnceLock::<Registrar>::new());
    let registrar = registrar_with(pool.device().runtime(), {
        let (this, pool, outer, inner) = (Arc::downgrade(&this), pool.clone(), outer.address, inner.address);
        move |region| {
            let this = this.upgrade().unwrap();
            let this = this.get().unwrap();
            if region.base == outer {
                assert_fails(this.acquire(outer, 1), ErrorKind::Busy, "callback");
                assert_fails(this.close(), ErrorKind::Busy, "being called");
                drop((this.acquire(inner, 1).unwrap(), pool.alloc::<u8>(1).unwrap()));
                pool.trim(0).unwrap();
            }
        }
    });
    this.set(registrar.clone()).unwrap();
    drop(registrar.acquire(outer.address, 1).unwrap());
    assert_eq!(registrar.stats().entries, 2);
}

#[test]
fn a_panic_in_a_callback_is_a_failed_registration() {
    let rig = Rig::sim(Profile::default());
    let memory = Vmm::new(&rig.context, 2 * MIB);
    let registrar = registrar_with(&rig.new_runtime(), |_| panic!("on purpose"));
    assert_fails(registrar.acquire(memory.address, 1), ErrorKind::RegistrationFailed, "panicked");
    registrar.close().unwrap();
}

#[test]
fn a_failed_attach_does_not_undo_another_threads() {
    let rig = Rig::sim(Profile::default());
    for _ in 0..20 {
        let pool = rig.new_pool(PoolOptions::new());
        let _buffers = [(); 4].map(|()| pool.alloc::<u8>(8 * MIB).unwrap());
        let (inside, calls) = (Arc::new(Barrier::new(2)), AtomicUsize::new(0));
        let registrar = registrar_with(pool.device().runtime(), {
            let inside = inside.clone();
            move |_| {
                if calls.fetch_add(1, Ordering::SeqCst) == 1 {
                    inside.wait();
                    std::thread::sleep(std::time::Duration::from_millis(2));
                    panic!("on purpose");
                }
            }
        });
        std::thread::scope(|scope| {
            scope.spawn(|| drop(pool.attach(&registrar)));
            inside.wait();
            pool.attach(&registrar).unwrap();
        });
        let later = pool.alloc::<u8>(8 * MIB).unwrap();
        assert!(registrar.lookup(later.address(), 1).unwrap().is_some());
        pool.device().runtime().check_invariants();
    }
}
