//! The users' two callbacks.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use dunnage::sys::{Cuda, Stream};
use dunnage::*;

use crate::common::*;
use crate::*;

with_hooks!(owned_memory_is_announced_once_each, foreign_memory_is_announced_whether_or_not_it_is_registered);

#[derive(Debug, PartialEq)]
enum News {
    Buffer(usize, usize),
    Region(usize, usize, Origin),
    /// The memory had already gone.
    Late,
}

struct Listener(Sender<News>, Arc<dyn Cuda>);

impl Listener {
    fn send(&self, address: usize, news: News) {
        self.0.send(if self.1.buffer_id(address).is_ok() { news } else { News::Late }).unwrap();
    }
}

impl Watcher for Listener {
    fn buffer_freeing(&self, address: usize, bytes: usize) {
        self.send(address, News::Buffer(address, bytes));
    }

    fn region_unmapping(&self, region: &PointerInfo) {
        self.send(region.base, News::Region(region.base, region.bytes, region.origin));
    }
}

fn listen(runtime: &Runtime) -> (Watch, impl Fn() -> Vec<News> + use<>) {
    let (sender, receiver): (_, Receiver<_>) = channel();
    (runtime.watch(Listener(sender, runtime.cuda().clone())).unwrap(), move || receiver.try_iter().collect())
}

fn owned_memory_is_announced_once_each(rig: &Rig) {
    for backing in [Backing::Vmm, Backing::MemAlloc] {
        let pool = rig.new_pool(PoolOptions::new().backing(backing));
        let runtime = pool.device().runtime();
        let bound = pool.bind(Stream::new(&rig.context).unwrap()).unwrap();
        let (plain, ordered) = (pool.alloc::<u8>(100).unwrap(), bound.alloc::<u8>(200).unwrap());
        let (chunk, (watch, news)) = (runtime.classify(plain.address()).unwrap(), listen(runtime));
        let expected = [News::Buffer(plain.address(), 100), News::Buffer(ordered.address(), 200)];
        drop((plain, ordered));
        assert_eq!(news(), expected);
        // SAFETY: the pool refuses an address that is not live.
        unsafe { pool.free_raw_on(chunk.base, &bound) }.unwrap_err();
        pool.trim(0).unwrap();
        assert_eq!(news(), [News::Region(chunk.base, chunk.bytes, Origin::Owned)]);
        drop(watch);
        drop(pool.alloc::<u8>(1).unwrap());
        assert_eq!(news(), []);
    }
}

fn foreign_memory_is_announced_whether_or_not_it_is_registered(rig: &Rig) {
    let ((runtime, _, registrar), _current) = (recording(rig), rig.context.enter().unwrap());
    let (_watch, news) = listen(&runtime);
    let both = |address, bytes| [News::Buffer(address, bytes), News::Region(address, bytes, Origin::Foreign)];
    for address in [registered(rig, &registrar, MIB), rig.cuda.alloc(MIB).unwrap()] {
        // SAFETY: the driver refuses an interior address.
        unsafe { rig.cuda.free(address + 512) }.unwrap_err();
        free(rig, address);
        assert_eq!(news(), both(address, MIB));
    }
    let vmm = Vmm::new(&rig.context, 2 * MIB);
    vmm.remap();
    assert_eq!(news(), both(vmm.address, vmm.bytes));
    runtime.about_to_free(vmm.address, vmm.bytes).unwrap();
    assert_eq!(news(), both(vmm.address, vmm.bytes));
}

#[test]
fn a_callback_may_panic_or_end_its_own_watch() {
    struct Once(Arc<Mutex<Option<Watch>>>);
    impl Watcher for Once {
        fn buffer_freeing(&self, _: usize, _: usize) {
            drop(self.0.lock().unwrap().take());
            panic!("a fault in the user's code");
        }
    }
    let rig = hooked_sim();
    let ((runtime, recorder, registrar), _current) = (recording(&rig), rig.context.enter().unwrap());
    let watch = Arc::new(Mutex::new(None));
    *watch.lock().unwrap() = Some(runtime.watch(Once(watch.clone())).unwrap());
    free(&rig, registered(&rig, &registrar, MIB));
    assert_eq!((Arc::strong_count(&watch), &recorder.log().undone[..]), (1, &[1][..]));
}
