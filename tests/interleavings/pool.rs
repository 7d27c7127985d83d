//! The pool's ledger and lanes. Every allocation here has room at every moment, so any refusal is a false one.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use dunnage::{Buffer, Pool, PoolOptions, Stream};

use crate::machine::{MIB, Machine, together};

scenarios! {
    two_streams_against_a_trim,
    all_of_a_limit_against_the_trim_of_half,
    threads_grow_into_one_tight_chunk,
    a_large_request_against_streams_that_take_turns,
    allocation_against_a_mark_and_plain_frees,
    a_plain_free_against_a_free_in_stream_order,
    a_fast_path_against_a_visit_and_a_trim,
    a_bound_mark_against_unbinding,
    two_frees_of_one_buffer,
    a_full_device_against_a_neighbours_trim,
    a_full_device_against_a_neighbours_end,
}

/// A pool, and the work that was queued on its memory. The simulator runs work only when something waits for it.
struct Site<'a> {
    machine: &'a Machine,
    pool: Pool,
    work: Mutex<Vec<(Range<usize>, Arc<AtomicBool>)>>,
    overlapped: Arc<AtomicBool>,
}

impl<'a> Site<'a> {
    fn new(machine: &'a Machine, options: PoolOptions) -> Self {
        let pool = Pool::with_options(machine.pool.device(), options).unwrap();
        Self { machine, pool, work: Mutex::default(), overlapped: Arc::default() }
    }

    fn limited(machine: &'a Machine, mib: usize) -> Self {
        Self::new(machine, PoolOptions::new().limit(mib * MIB))
    }

    fn stream(&self) -> Arc<Stream> {
        Arc::new(Stream::new(self.pool.device().context()).unwrap())
    }

    /// Queues work that notices if earlier work on that memory has not run before it.
    fn queue(&self, stream: &Stream, buffer: &Buffer<u8>) {
        let (range, done) = (buffer.address()..buffer.address() + buffer.len(), Arc::<AtomicBool>::default());
        let mut work = self.work.lock().unwrap();
        let earlier = work.iter().filter(|(other, _)| other.start < range.end && range.start < other.end);
        let (earlier, overlapped) =
            (Vec::from_iter(earlier.map(|(_, done)| done.clone())), self.overlapped.clone());
        work.push((range, done.clone()));
        let function = move || {
            overlapped.fetch_or(!earlier.iter().all(|done| done.load(SeqCst)), SeqCst);
            done.store(true, SeqCst);
        };
        // SAFETY: the stream is borrowed.
        unsafe { self.machine.runtime.cuda().launch_host(stream.raw(), Box::new(function)) }.unwrap();
    }

    /// Allocates, uses and frees on a stream, and leaves it busy.
    fn pass_through(&self, stream: &Stream, bytes: usize) {
        let buffer = self.pool.alloc_on(bytes, stream).unwrap();
        self.queue(stream, &buffer);
        buffer.free_on(stream).unwrap();
    }

    /// Allocates plainly or on a new stream, and has that stream use the buffer at once.
    fn take(&self, bytes: usize, is_plain: bool) -> Buffer<u8> {
        let stream = self.stream();
        let buffer =
            if is_plain { self.pool.alloc(bytes) } else { self.pool.alloc_on(bytes, &stream) }.unwrap();
        self.queue(&stream, &buffer);
        stream.synchronize().unwrap();
        assert!(!self.overlapped.load(SeqCst), "memory was reused early");
        buffer
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.machine.runtime.check_invariants();
            self.pool.trim(0).unwrap();
            assert_eq!((self.pool.stats().reserved_bytes, self.overlapped.load(SeqCst)), (0, false));
        }
    }
}

fn two_streams_against_a_trim(machine: &Machine) {
    let site = Site::limited(machine, 8);
    let streams = [site.stream(), site.stream()];
    let worker = || streams.iter().cycle().take(3).for_each(|stream| site.pass_through(stream, 8 * MIB));
    together(&[&worker, &|| {
        [0, usize::MAX, 0].into_iter().for_each(|keep| _ = site.pool.trim(keep).unwrap())
    }]);
}

fn all_of_a_limit_against_the_trim_of_half(machine: &Machine) {
    let site = Site::limited(machine, 16);
    drop(site.take(8 * MIB, true));
    together(&[&|| drop(site.take(16 * MIB, true)), &|| _ = site.pool.trim(0).unwrap()]);
}

fn threads_grow_into_one_tight_chunk(machine: &Machine) {
    let site = Site::limited(machine, 8);
    let registrar = machine.registrar(usize::MAX);
    site.pool.attach(&registrar).unwrap();
    let plain = || drop(site.take(MIB, true));
    together(&[&plain, &|| drop(site.take(2 * MIB, false)), &|| drop(site.take(4096, false))]);
}

/// The other thread's buffer is at one end of the chunk whenever it is live.
fn a_large_request_against_streams_that_take_turns(machine: &Machine) {
    for is_plain in [true, false] {
        let site = Site::limited(machine, 8);
        let streams = [site.stream(), site.stream()];
        let worker = || streams.iter().cycle().take(3).for_each(|stream| site.pass_through(stream, 4 * MIB));
        together(&[&worker, &|| drop(site.take(4 * MIB, is_plain))]);
    }
}

fn allocation_against_a_mark_and_plain_frees(machine: &Machine) {
    let site = Site::limited(machine, 8);
    let (stream, further) = (site.stream(), site.stream());
    let marker = || {
        let buffer = site.pool.alloc_on(4 * MIB, &stream).unwrap();
        // The further stream may start only after the allocation.
        stream.synchronize().unwrap();
        site.queue(&further, &buffer);
        buffer.mark_used(&further).unwrap();
        buffer.free_on(&stream).unwrap();
        site.pass_through(&stream, 4 * MIB);
    };
    together(&[&marker, &|| {
        [true, false].into_iter().for_each(|is_plain| drop(site.take(4 * MIB, is_plain)))
    }]);
}

/// The plain free's wait must not count for work that was queued after it began. The moment is short, so this tries often.
fn a_plain_free_against_a_free_in_stream_order(machine: &Machine) {
    let site = Site::new(machine, PoolOptions::new());
    let stream = site.stream();
    for _ in 0..8 {
        let (plain, ordered) = (site.take(1, true), site.pool.alloc_on(8 * MIB, &stream).unwrap());
        shuttle::thread::scope(|scope| {
            scope.spawn(|| drop(plain));
            site.queue(&stream, &ordered);
            ordered.free_on(&stream).unwrap();
        });
        // One for each chunk.
        drop([(); 2].map(|()| site.take(8 * MIB, true)));
        site.pool.trim(0).unwrap();
    }
}

fn a_fast_path_against_a_visit_and_a_trim(machine: &Machine) {
    let site = Site::new(machine, PoolOptions::new());
    let stream = site.stream();
    // After this many frees a stream records no event for small ones.
    (0..100).for_each(|_| site.pool.alloc_on::<u8>(256, &stream).unwrap().free_on(&stream).unwrap());
    let worker = || [256, 512, 256, 4096].into_iter().for_each(|bytes| site.pass_through(&stream, bytes));
    let others = || {
        let first = site.take(256, false);
        site.pool.trim(0).unwrap();
        drop((first, site.take(256, true)));
    };
    together(&[&worker, &others]);
}

fn a_bound_mark_against_unbinding(machine: &Machine) {
    let site = Site::limited(machine, 8);
    let (stream, further) = (site.stream(), site.stream());
    let (buffer, bound) =
        (site.pool.alloc_on(8 * MIB, &stream).unwrap(), site.pool.bind(further.clone()).unwrap());
    buffer.mark_used(&bound).unwrap();
    site.queue(&further, &buffer);
    shuttle::thread::scope(|scope| {
        scope.spawn(|| drop((further, bound)));
        scope.spawn(|| buffer.free_on(&stream).unwrap());
    });
    drop(site.take(8 * MIB, false));
}

fn two_frees_of_one_buffer(machine: &Machine) {
    let site = Site::new(machine, PoolOptions::new());
    let (stream, outcomes) = (site.stream(), Mutex::new(Vec::new()));
    let address = site.pool.alloc_raw_on(MIB, &stream).unwrap();
    let note = |result: dunnage::Result<()>| outcomes.lock().unwrap().push(result.is_ok());
    // SAFETY: the pool must refuse the second free, and nothing uses the memory.
    together(&[&|| note(unsafe { site.pool.free_raw(address) }), &|| {
        // SAFETY: as above.
        note(unsafe { site.pool.free_raw_on(address, &stream) })
    }]);
    assert_eq!(outcomes.lock().unwrap().iter().filter(|&&is_ok| is_ok).count(), 1);
}

/// A pool that has all of the device's last 64 MiB, idle behind queued work.
fn hoarder(machine: &Machine) -> (Site<'_>, Buffer<u8>) {
    let site = Site::new(machine, PoolOptions::new());
    let rest = machine.pool.alloc(site.pool.device().context().memory_info().unwrap().0 - 64 * MIB).unwrap();
    site.pass_through(&site.stream(), 64 * MIB);
    (site, rest)
}

fn a_full_device_against_a_neighbours_trim(machine: &Machine) {
    let ((neighbour, _rest), site) = (hoarder(machine), Site::new(machine, PoolOptions::new()));
    let half = |is_plain| drop(site.take(32 * MIB, is_plain));
    together(&[&|| half(true), &|| half(false), &|| _ = neighbour.pool.trim(0).unwrap()]);
}

fn a_full_device_against_a_neighbours_end(machine: &Machine) {
    let ((mut neighbour, _rest), site) = (hoarder(machine), Site::new(machine, PoolOptions::new()));
    let pool = std::mem::replace(&mut neighbour.pool, site.pool.clone());
    shuttle::thread::scope(|scope| {
        scope.spawn(|| drop(pool));
        scope.spawn(|| drop(site.take(64 * MIB, false)));
    });
}
