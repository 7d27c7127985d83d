//! Misuse that needs no `unsafe`. What must not compile is in the documentation tests.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dunnage::sim::{Profile, Sim};
use dunnage::*;

struct Machine {
    sim: Sim,
    device: Device,
    pool: Pool,
    copier: Copier,
}

impl Machine {
    fn new() -> Self {
        let sim = Sim::new(Profile::default());
        let device = Runtime::new(sim.clone()).unwrap().device(0).unwrap();
        let (pool, copier) = (Pool::new(&device).unwrap(), Copier::new(device.runtime()).unwrap());
        Self { sim, device, pool, copier }
    }

    fn stream(&self) -> Stream {
        Stream::new(self.device.context()).unwrap()
    }

    fn bounces(&self) -> BouncePool {
        BouncePool::pinned(&self.copier, &self.device, small()).unwrap()
    }

    fn assert_no_breach(&self) {
        self.sim.run_all();
        assert_eq!(self.sim.breaches(), [""; 0]);
    }
}

fn small() -> BounceOptions {
    BounceOptions::new().buffer_bytes(64 << 10).buffers(2)
}

#[test]
fn a_bound_stream_is_asked_for_its_handle_once() {
    struct Fickle(Stream, Arc<AtomicUsize>);
    impl AsStream for Fickle {
        fn as_stream(&self) -> StreamRef<'_> {
            if self.1.fetch_add(1, Relaxed) == 0 { self.0.as_stream() } else { StreamRef::PER_THREAD }
        }
    }
    let (machine, asked) = (Machine::new(), Arc::new(AtomicUsize::new(0)));
    let stream = machine.stream();
    let raw = stream.raw();
    let bound = machine.pool.bind(Fickle(stream, asked.clone())).unwrap();
    drop(bound.alloc::<u8>(1).unwrap());
    assert_eq!(bound.as_stream().raw(), raw);
    drop(bound);
    assert_eq!(asked.load(Relaxed), 1);
}

#[test]
fn another_drivers_memory_is_refused() {
    let (ours, theirs) = (Machine::new(), Machine::new());
    let mut buffer = theirs.pool.alloc::<u8>(64 << 10).unwrap();
    let mut bounce = BouncePool::from_pool(&theirs.copier, &theirs.pool, small()).unwrap().take().unwrap();
    let mut host = vec![0u8; 64 << 10];
    let outcomes = [
        ours.copier.copy(&mut host[..], &buffer),
        ours.copier.copy(&mut buffer, &host[..]),
        ours.copier.copy(&mut host[..], &bounce),
        ours.copier.copy(&mut bounce, &host[..]),
    ];
    for outcome in outcomes {
        assert!(outcome.unwrap_err().to_string().contains("another runtime"));
    }
    let gdrcopy = Gdrcopy::with_options(ours.device.runtime(), GdrcopyOptions::new()).unwrap();
    assert_eq!(buffer.map(&gdrcopy).unwrap_err().kind(), ErrorKind::HostPointer);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_refuses_a_simulators_stream() {
    let (stream, device) = (Machine::new().stream(), Device::new(0).unwrap());
    let (pool, copier) = (Pool::new(&device).unwrap(), Copier::new(device.runtime()).unwrap());
    let mut buffer = pool.alloc::<u8>(1 << 20).unwrap();
    let errors = [
        pool.alloc_on::<u8>(1, &stream).err(),
        buffer.mark_used(&stream).err(),
        copier.copy_with(&mut buffer, &[0u8; 8][..], CopyOptions::after(&stream)).err(),
        device.fence_release(&stream).err(),
        pool.bind(stream).err(),
    ];
    for error in errors {
        assert!(
            matches!(error, Some(Error::Cuda(CudaError { code: CudaError::INVALID_HANDLE, .. }))),
            "{error:?}"
        );
    }
}

/// Leaves a copy of ones into `buffer` queued on `stream`, with nothing left to wait for it.
fn forget_a_copy(machine: &Machine, buffer: &mut Buffer<u8>, stream: &Stream) {
    let mut receiving = machine.bounces().receive(buffer, CopyOptions::after(stream)).unwrap();
    let mut fragment = receiving.next_fragment().unwrap().unwrap();
    fragment.as_mut_slice().unwrap().fill(1);
    receiving.commit(fragment).unwrap();
    std::mem::forget(receiving);
}

#[test]
fn a_forgotten_copy_keeps_both_ends_mapped() {
    let machine = Machine::new();
    let (stream, other) = (machine.stream(), machine.stream());
    let pool = Pool::with_options(&machine.device, PoolOptions::new().max_idle(0)).unwrap();
    let mut buffer = pool.alloc::<u8>(64 << 10).unwrap();
    forget_a_copy(&machine, &mut buffer, &stream);
    buffer.free_on(&other).unwrap();
    other.synchronize().unwrap();
    drop((pool.alloc_on::<u8>(64 << 20, &other).unwrap(), pool, stream));
    machine.assert_no_breach();
}

/// Work that was queued on a buffer before it was freed on another stream can still write to its successor.
#[test]
fn a_pools_memory_is_never_a_slice() {
    let machine = Machine::new();
    let pool =
        Pool::with_options(&machine.device, PoolOptions::new().backing(Backing::HostNuma(None))).unwrap();
    let mut bounce = BouncePool::from_pool(&machine.copier, &pool, small()).unwrap().take().unwrap();
    assert!(bounce.as_slice().is_none() && bounce.as_mut_slice().is_none());
}

#[test]
fn a_forgotten_mapping_keeps_its_chunk() {
    let machine = Machine::new();
    let gdrcopy = Gdrcopy::with_options(machine.device.runtime(), GdrcopyOptions::new()).unwrap();
    let mut buffer = machine.pool.alloc::<u8>(1).unwrap();
    std::mem::forget(buffer.map(&gdrcopy).unwrap());
    drop(buffer);
    assert_eq!(machine.pool.trim(0).unwrap(), 0);
    assert_eq!(gdrcopy.close().unwrap_err().kind(), ErrorKind::Busy);
    machine.assert_no_breach();
}

#[test]
fn a_mapping_outlasts_every_safe_eviction() {
    let machine = Machine::new();
    let runtime = machine.device.runtime();
    let gdrcopy = Gdrcopy::with_options(runtime, GdrcopyOptions::new()).unwrap();
    let mut buffer = machine.pool.alloc::<u8>(8).unwrap();
    let address = buffer.address();
    let mut mapping = buffer.map(&gdrcopy).unwrap();
    assert_eq!(runtime.invalidate(address, 8).unwrap(), 0);
    assert_eq!(runtime.about_to_free(address, 8).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(gdrcopy.evict_idle().unwrap() + machine.pool.trim(0).unwrap(), 0);
    mapping.write(0, &[7; 8]).unwrap();
    assert_eq!(mapping.write(usize::MAX, &[7; 8]).unwrap_err().kind(), ErrorKind::OutOfBounds);
    machine.assert_no_breach();
}

#[test]
fn a_registrar_that_panics_leaves_the_books_sound() {
    #[derive(Debug)]
    struct Unprintable;
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("in the error's message")
        }
    }
    impl std::error::Error for Unprintable {}

    struct Panicking(Arc<AtomicUsize>);
    impl Register for Panicking {
        fn refusal(&self, _: &PointerInfo) -> Option<String> {
            assert_ne!(self.0.load(Relaxed), 0, "in `refusal`");
            None
        }
        fn register(&self, _: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
            if self.0.load(Relaxed) == 1 { Err(Unprintable.into()) } else { Ok(7) }
        }
        fn deregister(&self, _: usize, _: usize, _: usize) {}
    }

    let (machine, step) = (Machine::new(), Arc::new(AtomicUsize::new(0)));
    let (runtime, buffer) = (machine.device.runtime(), machine.pool.alloc::<u8>(1).unwrap());
    let registrar =
        Registrar::custom(runtime, "it", Panicking(step.clone()), RegistrarOptions::new()).unwrap();
    for kind in [ErrorKind::Ineligible, ErrorKind::RegistrationFailed] {
        assert_eq!(registrar.acquire(buffer.address(), 1).unwrap_err().kind(), kind);
        step.fetch_add(1, Relaxed);
    }
    assert_eq!(registrar.acquire(buffer.address(), 1).unwrap().handle(), 7);
    runtime.check_invariants();
}
