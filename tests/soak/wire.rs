//! Exchanges and communicators. One thread of each rank has the wire at a time, and both work out the same plan from
//! the number of the turn. So one exchange is in flight at most, and all collective calls match.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dunnage::sys::cuda::abi;
use dunnage::sys::nccl::{RawComm, Signals, UniqueId, WINDOW_SYMMETRIC};
use dunnage::sys::{NcclApi, Stream};
use dunnage::{AllocOptions, AsStream, Nccl, NcclOptions};
use fastrand::Rng;

use crate::Site;
use crate::common::{KIB, MIB, Vmm};
use crate::data::Pattern;
use crate::graphs::Instance;
use crate::heap::{HEAP_CHUNKS, Symmetric};
use crate::rooms::Room;
use crate::session::Session;
use crate::watchdog::{step, task};
use crate::worker::Worker;

pub const COMMUNICATORS: &str = "communicators made and destroyed";
/// Once its registrar is closed, a communicator cannot be asked about its records, and the chunks under them go.
pub const UNMAPPED_AT_AN_END: &str = "chunks unmapped under the records of a communicator that was ending";
const NCCL_EVICTIONS: &str = "NCCL registrations evicted by hooks";

/// How many captured exchanges stay alive, under which others use whatever memory the pool gives them.
const GRAPHS_KEPT: usize = 4;
/// How often the end of a round looks whether the pool has given everything back.
const TRIES: usize = 2000;

type Exchange = fn(&Turn);

const EXCHANGES: [(&str, Exchange); 9] = [
    ("exchange: pool, freed in stream order", |turn| turn.in_stream_order()),
    ("exchange: pool, freed plainly while running", |turn| turn.freed_plainly()),
    ("exchange: foreign, unmapped while running", |turn| turn.unmapped()),
    ("exchange: foreign, remapped before", |turn| turn.remapped()),
    ("exchange: in a graph, on its temporaries", |turn| turn.on_temporaries()),
    ("exchange: in a graph, then freed and trimmed", |turn| turn.freed_under_graph(1)),
    ("exchange: in a graph that never runs, then freed and trimmed", |turn| turn.freed_under_graph(0)),
    ("exchange: heap, by put", |turn| turn.by_put()),
    ("exchange: heap, by a direct copy", |turn| turn.directly()),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    EXCHANGES.iter().map(|exchange| exchange.0).chain([COMMUNICATORS, NCCL_EVICTIONS, HEAP_CHUNKS])
}

fn nccl(site: &Site) -> std::sync::Arc<dyn NcclApi> {
    site.rig.platform.nccl(true).unwrap()
}

fn connect(site: &Site, api: &dyn NcclApi) -> RawComm {
    let id = if site.peer.rank == 0 { api.unique_id().unwrap() } else { UniqueId::default() };
    let id = UniqueId(site.peer.agree("a communicator's start", id.0));
    step("in", "ncclCommInitRank");
    api.init_rank(2, id, site.peer.rank as i32).unwrap()
}

/// Deregistering talks to the other rank, so both have finished with it before either destroys it.
fn disconnect(site: &Site, api: &dyn NcclApi, comm: RawComm) {
    site.peer.meet("a communicator's end");
    step("in", "ncclCommDestroy");
    // SAFETY: the communicator is ours and idle, and is not used again.
    unsafe { api.destroy(comm) }.unwrap();
}

fn queue(
    site: &Site,
    api: &dyn NcclApi,
    comm: RawComm,
    stream: impl AsStream,
    ends: [usize; 2],
    bytes: usize,
) {
    let (other, stream) = (1 - site.peer.rank as i32, stream.as_stream().raw());
    site.peer.meet("the start of an exchange");
    step("in", "ncclSend, ncclRecv and ncclGroupEnd");
    api.group_start().unwrap();
    // SAFETY: no other thread is in the communicator, the stream is borrowed, and the test vouches for the memory.
    unsafe {
        api.send(ends[0], bytes, other, comm, stream).unwrap();
        api.recv(ends[1], bytes, other, comm, stream).unwrap();
        api.group_end().unwrap();
    }
    site.peer.meet("an exchange that is queued");
}

/// NCCL sets itself up for puts with the first window or the first signal, which is blocking.
fn first_signal(site: &Site, api: &dyn NcclApi, comm: RawComm) {
    let (stream, other) = (Stream::new(&site.rig.context).unwrap(), 1 - site.peer.rank as i32);
    // SAFETY: no other thread is in the communicator, and the stream is ours.
    unsafe {
        api.signal(other, comm, stream.raw()).unwrap();
        api.wait_signals(&[Signals::one(other)], comm, stream.raw()).unwrap();
    }
    stream.synchronize().unwrap();
}

/// One communicator's life, with no registrar and no pool.
pub fn without_dunnage(site: &Site) {
    task("NCCL alone");
    let (api, context) = (nccl(site), &site.rig.context);
    let (comm, memory, stream) =
        (connect(site, &*api), Vmm::new(context, 2 * MIB), Stream::new(context).unwrap());
    queue(site, &*api, comm, &stream, [memory.address, memory.address + MIB], MIB);
    stream.synchronize().unwrap();
    let mut window = 0;
    // SAFETY: the communicator is ours, and the window goes before its memory.
    unsafe {
        api.window_register(comm, memory.address, memory.bytes, &mut window, WINDOW_SYMMETRIC).unwrap();
        first_signal(site, &*api, comm);
        api.window_deregister(comm, window).unwrap();
    }
    disconnect(site, &*api, comm);
}

/// A communicator that is attached to the pool. Making and ending it are blocking.
struct Communicator {
    raw: RawComm,
    registrar: Nccl,
}

impl Communicator {
    fn new(session: &Session, api: &dyn NcclApi, heap: &Symmetric) -> Self {
        let (raw, options) = (connect(session.site, api), NcclOptions::new().require_registration(true));
        step("in", "attach");
        // SAFETY: `end` closes the registrar before the communicator goes, and its lock is held around each enqueue.
        let registrar = unsafe { Nccl::with_options(session.pool.device().runtime(), raw, options) }.unwrap();
        session.pool.attach(&registrar).unwrap();
        heap.add_window(&registrar).unwrap();
        assert_eq!(heap.routes(&registrar).unwrap().why_not_put, None);
        let lock = registrar.lock().unwrap();
        first_signal(session.site, api, raw);
        drop(lock);
        Self { raw, registrar }
    }

    fn end(self, session: &Session, api: &dyn NcclApi, heap: &Symmetric) {
        heap.remove_window(&self.registrar).unwrap();
        step("in", "close");
        session.count(NCCL_EVICTIONS, self.registrar.stats().invalidations);
        let unmapped = session.site.unmapped_while_registered();
        self.registrar.close().unwrap();
        drop(self.registrar);
        disconnect(session.site, api, self.raw);
        session.count(UNMAPPED_AT_AN_END, session.site.unmapped_while_registered() - unmapped);
        session.count(COMMUNICATORS, 1);
    }
}

pub struct Wire {
    api: std::sync::Arc<dyn NcclApi>,
    /// The first lasts for the session, and the second is replaced twice a round.
    communicators: Vec<Communicator>,
    /// It has windows on both.
    heap: Symmetric,
    /// Foreign memory whose address stays.
    fixed: Vmm,
    /// The latest captured exchanges, oldest first. None is launched after its own turn.
    graphs: RefCell<VecDeque<Instance>>,
    turn: u64,
    turns_a_round: u64,
}

fn foreign(site: &Site, bytes: usize) -> Vmm {
    Vmm::new(&site.rig.context, bytes.next_multiple_of(2 * MIB))
}

impl Wire {
    pub fn new(session: &Session) -> Self {
        let api = nccl(session.site);
        let heap = Symmetric::new(session);
        let communicators = vec![Communicator::new(session, &*api, &heap)];
        let fixed = foreign(session.site, 2 * session.site.patterns.largest);
        Self { api, communicators, heap, fixed, graphs: RefCell::default(), turn: 0, turns_a_round: 0 }
    }

    pub fn begin_round(&mut self, session: &Session, turns: u64) {
        self.turns_a_round = turns;
        session.round_is_over.store(turns == 0, Ordering::SeqCst);
    }

    /// Blocking. A communicator can be destroyed only after its graphs.
    fn destroy_graphs(&self, session: &Session) {
        step("in", "destroying all graphs");
        self.graphs.borrow_mut().clear();
        session.discarded.clear();
    }

    /// With all threads at rest, gets the pool's memory back. The driver ends a graph on a thread of its own, and NCCL
    /// lets go of its records only some operations later, so both ranks make small exchanges until both are done.
    pub fn end_round(&self, session: &Session) {
        let Session { site, pool, .. } = session;
        self.destroy_graphs(session);
        self.heap.empty(session);
        let (stream, ends) =
            (Stream::new(&site.rig.context).unwrap(), [0, MIB].map(|at| self.fixed.address + at));
        for _ in 0..TRIES {
            pool.trim(0).unwrap();
            if site.peer.both("a look at the pool", pool.stats().reserved_bytes == 0) {
                return;
            }
            for Communicator { raw, registrar } in &self.communicators {
                let lock = registrar.lock().unwrap();
                // So small a transfer uses no registration.
                queue(site, &*self.api, *raw, &stream, ends, KIB);
                drop(lock);
                stream.synchronize().unwrap();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        panic!("the pool keeps memory on this rank or the other. Here: {:?}", pool.stats());
    }

    pub fn end(self, session: &Session) {
        self.communicators
            .into_iter()
            .rev()
            .for_each(|communicator| communicator.end(session, &*self.api, &self.heap));
    }

    pub fn take_turn(&mut self, worker: &Worker) {
        let session = worker.session;
        if session.round_is_over.load(Ordering::SeqCst) {
            return;
        }
        if self.turn.is_multiple_of(self.turns_a_round / 2) {
            task("replacing a communicator");
            session.rooms.blocking("a communicator", || {
                self.destroy_graphs(session);
                self.communicators.drain(1..).for_each(|old| old.end(session, &*self.api, &self.heap));
                self.communicators.push(Communicator::new(session, &*self.api, &self.heap));
            });
        }
        let (patterns, rank) = (&session.site.patterns, session.site.peer.rank);
        let mut random = Rng::with_seed(self.turn);
        let first = patterns.any(&mut random);
        let both = [first, patterns.sized(&mut random, first.bytes)];
        let (name, exchange) = EXCHANGES[self.turn as usize % EXCHANGES.len()];
        let communicator = &self.communicators[self.turn as usize / EXCHANGES.len() % 2];
        task(name);
        exchange(&Turn { wire: self, worker, communicator, ours: both[rank], theirs: both[1 - rank] });
        session.count(name, 1);
        self.turn += 1;
        session.round_is_over.store(self.turn.is_multiple_of(self.turns_a_round), Ordering::SeqCst);
    }
}

/// One exchange. It has finished on this rank by the end of the turn.
struct Turn<'a> {
    wire: &'a Wire,
    worker: &'a Worker<'a>,
    communicator: &'a Communicator,
    ours: Pattern,
    theirs: Pattern,
}

impl Turn<'_> {
    /// Calls NCCL on the bound stream. The caller is in the queuing room.
    fn call_nccl(&self, ends: [usize; 2]) {
        let (Worker { session, bound, .. }, Communicator { raw, registrar }) =
            (self.worker, self.communicator);
        for address in ends {
            let lease = registrar.lookup(address, self.ours.bytes).unwrap();
            assert!(lease.is_some(), "{address:#x} is not registered");
        }
        step("waiting for", "the communicator's lock");
        let _lock = registrar.lock().unwrap();
        queue(session.site, &*self.wire.api, *raw, bound, ends, self.ours.bytes);
    }

    fn queue(&self, send: usize, receive: usize) {
        let Worker { session, bound, .. } = self.worker;
        session.site.patterns.write(bound, send, self.ours);
        session.rooms.within(Room::Queuing, "an exchange", || self.call_nccl([send, receive]));
    }

    /// Captures what `body` queues on the bound stream. Both ranks launch that as often, and check each launch.
    fn through_graph(&self, launches: usize, body: impl FnOnce() -> [usize; 2]) {
        let Worker { session, bound, .. } = self.worker;
        let (Session { site, rooms, discarded, .. }, mut ends) = (session, [0; 2]);
        let graph = rooms.within(Room::Queuing, "capturing an exchange", || {
            site.rig.capture_in(abi::MODE_THREAD_LOCAL, bound, || ends = body())
        });
        let (instance, [send, receive]) = (Instance::new(rooms, graph), ends);
        for _ in 0..launches {
            site.patterns.write(bound, send, self.ours);
            site.rig.fill(bound, receive, 0, self.theirs.bytes);
            rooms.within(Room::Queuing, "launching an exchange", || {
                site.peer.meet("the start of a launch");
                step("in", "cuGraphLaunch");
                instance.executable.launch(bound);
                site.peer.meet("a launch that is queued");
            });
            self.worker.check(bound, receive, self.theirs);
        }
        let mut graphs = self.wire.graphs.borrow_mut();
        graphs.push_back(instance);
        let too_many = graphs.len().saturating_sub(GRAPHS_KEPT);
        discarded.add(graphs.drain(..too_many));
    }

    /// The graph holds the memory, which was freed in its capture.
    fn on_temporaries(&self) {
        self.through_graph(2, || {
            let buffers = [(); 2].map(|()| self.worker.bound.alloc::<u8>(self.ours.bytes).unwrap());
            let ends = buffers.each_ref().map(|buffer| buffer.address());
            self.call_nccl(ends);
            buffers.into_iter().for_each(|buffer| buffer.free().unwrap());
            ends
        });
    }

    /// Nothing tells the pool of this graph. Only NCCL knows that its records of these chunks are still there.
    fn freed_under_graph(&self, launches: usize) {
        let Worker { session, bound, .. } = self.worker;
        let dedicated = AllocOptions::new().dedicated(true);
        let buffers = [(); 2].map(|()| bound.alloc_with::<u8>(self.ours.bytes, &dedicated).unwrap());
        let ends = buffers.each_ref().map(|buffer| buffer.address());
        self.through_graph(launches, || {
            self.call_nccl(ends);
            ends
        });
        buffers.into_iter().for_each(|buffer| buffer.free().unwrap());
        session.rooms.blocking("a trim under a graph", || session.pool.trim(0).unwrap());
    }

    /// Any thread checks and frees what was received, sooner or later, so the ranks' frees are far apart.
    fn through_heap(&self, transfer: impl FnOnce(usize, usize)) {
        let Worker { session, bound, .. } = self.worker;
        let [send, receive] = [(); 2].map(|()| self.wire.heap.take(session, self.ours.bytes));
        session.site.patterns.write(bound, send.address(), self.ours);
        transfer(send.address(), receive.address());
        send.free_on(bound).unwrap();
        self.worker.check(bound, receive.address(), self.theirs);
        session.shelf.lock().unwrap().push((receive, self.theirs));
    }

    fn by_put(&self) {
        let (Worker { session, bound, .. }, Communicator { raw, registrar }) =
            (self.worker, self.communicator);
        let (api, peer, stream) = (&self.wire.api, &session.site.peer, bound.as_stream().raw());
        self.through_heap(|send, receive| {
            let (other, target) = (1 - peer.rank as i32, self.wire.heap.window(receive, registrar).unwrap());
            session.rooms.within(Room::Queuing, "a put", || {
                let _lock = registrar.lock().unwrap();
                peer.meet("the start of a put");
                // SAFETY: the communicator is locked, the stream is borrowed, and the buffers are freed after this work.
                unsafe {
                    api.put_signal(send, self.ours.bytes, other, target, *raw, stream).unwrap();
                    api.wait_signals(&[Signals::one(other)], *raw, stream).unwrap();
                }
                peer.meet("a put that is queued");
            })
        });
    }

    fn directly(&self) {
        let Worker { session: Session { site, .. }, bound, .. } = self.worker;
        self.through_heap(|send, receive| {
            let there = self.wire.heap.peer(receive, 1 - site.peer.rank).unwrap();
            // SAFETY: the stream is borrowed, and both buffers have that size.
            unsafe { site.rig.cuda.copy_async(there, send, self.ours.bytes, bound.as_stream().raw()) }
                .unwrap();
            self.worker.wait_for(bound);
            site.peer.meet("a direct copy that has arrived");
        });
    }

    fn register(&self, memory: &Vmm) {
        step("in", "acquire");
        drop(self.communicator.registrar.acquire(memory.address, memory.bytes).unwrap());
    }

    fn in_stream_order(&self) {
        let Worker { bound, scratch, .. } = self.worker;
        let [send, receive] = [(); 2].map(|()| bound.alloc::<u8>(self.ours.bytes).unwrap());
        self.queue(send.address(), receive.address());
        scratch.fetch(bound, receive.address(), self.theirs.bytes);
        [send, receive].into_iter().for_each(|buffer| buffer.free().unwrap());
        self.worker.wait_for(bound);
        self.worker.expect(self.theirs);
    }

    fn freed_plainly(&self) {
        let Worker { session, bound, .. } = self.worker;
        let [send, receive] = [(); 2].map(|()| session.pool.alloc::<u8>(self.ours.bytes).unwrap());
        self.queue(send.address(), receive.address());
        session.rooms.blocking("a plain free", || send.free().unwrap());
        self.worker.check(&self.worker.bare, receive.address(), self.theirs);
        receive.free_on(bound).unwrap();
    }

    fn unmapped(&self) {
        let session = self.worker.session;
        let [send, receive] = [(); 2].map(|()| foreign(session.site, self.ours.bytes));
        [&send, &receive].into_iter().for_each(|memory| self.register(memory));
        self.queue(send.address, receive.address);
        session.rooms.blocking("cuMemUnmap of what is being sent", || drop(send));
        self.worker.check(&self.worker.bare, receive.address, self.theirs);
        session.rooms.blocking("cuMemUnmap of what was received", || drop(receive));
    }

    fn remapped(&self) {
        let (session, memory) = (self.worker.session, &self.wire.fixed);
        session.rooms.blocking("a remap", || memory.remap());
        self.register(memory);
        let receive = memory.address + memory.bytes / 2;
        self.queue(memory.address, receive);
        self.worker.check(&self.worker.bound, receive, self.theirs);
    }
}
