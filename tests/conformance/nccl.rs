//! NCCL's records, transfers and windows.

use dunnage::sys::NcclError as E;
use dunnage::sys::cuda::{AllocationProp, Location, RawContext};
use dunnage::sys::nccl::{NcclResult, Operation, Properties, Signals, Verb, WINDOW_SYMMETRIC};

use crate::common::{KIB, MIB, Rig, Vmm};
use crate::facts::Facts;

fn plain<T>(result: NcclResult<T>) -> Result<T, i32> {
    result.map_err(|error| error.code)
}

fn records_are_counted_ranges(rig: &Rig) {
    rig.ranks(1, |rank| {
        let (facts, nccl, comm, vmm) =
            (Facts::default(), &*rank.nccl, rank.comm, Vmm::new(&rank.context, 4 * MIB));
        // SAFETY: the communicator is this thread's, and the memory outlives its records.
        unsafe {
            let whole = nccl.register(comm, vmm.address, 2 * MIB - 8).unwrap();
            facts.holds("a record has a handle", whole != 0);
            let inner = nccl.register(comm, vmm.address + MIB, MIB).unwrap();
            facts.holds("a range within its pages gets the same", inner == whole);
            let longer = nccl.register(comm, vmm.address + MIB, 2 * MIB).unwrap();
            facts.holds("an overlapping one gets another", longer != whole);
            let undone = [whole, inner, longer, 0].map(|handle| plain(nccl.deregister(comm, handle)));
            facts.equal("deregistering each, and null", undone, [Ok(()); 4]);
            facts.equal("once more", plain(nccl.deregister(comm, whole)), Err(E::INVALID_USAGE));
            assert_eq!(rig.take_breaches().len(), usize::from(rig.sim.is_some()));
            if nccl.version().unwrap() >= 23000 {
                let numa =
                    Vmm::with(&rank.context, 2 * MIB, AllocationProp::new(Location::host_numa(0), 0, false));
                facts.equal("host NUMA memory", plain(nccl.register(comm, numa.address, MIB)), Ok(0));
                let local = [0u8; 8];
                facts.equal(
                    "plain host memory",
                    plain(nccl.register(comm, local.as_ptr() as usize, 8)),
                    Err(E::UNHANDLED_CUDA),
                );
                let handle = nccl.register(comm, vmm.address, MIB).unwrap();
                rig.cuda.context_set_current(RawContext(0)).unwrap();
                facts.equal(
                    "with no context",
                    plain(nccl.register(comm, vmm.address, MIB)),
                    Err(E::UNHANDLED_CUDA),
                );
                facts.equal("deregistering with none", plain(nccl.deregister(comm, handle)), Ok(()));
                facts.holds("that leaves one current", rig.cuda.context_current() == Ok(rank.context.raw()));
            }
        }
    });
}

fn ranks_exchange_gather_and_split(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (nccl, comm, own) = (&*rank.nccl, rank.comm, rank.index as u8 + 1);
        let from = nccl.mem_alloc(2 * MIB).unwrap();
        let (to, stream) = (from + MIB, rank.stream.raw());
        rig.write(from, &vec![own; MIB]);
        for bytes in [1, 300 * KIB] {
            rank.exchange(from, to, bytes);
            assert!(rig.read(to, bytes) == vec![3 - own; bytes]);
        }
        rank.barrier();
        // SAFETY: the communicators are this thread's, and the memory outlives the work.
        unsafe {
            assert_eq!(
                (nccl.rank(comm), nccl.count(comm), nccl.async_error(comm)),
                (Ok(rank.index as i32), Ok(2), Ok(0))
            );
            nccl.all_gather(from, to, 2, comm, stream).unwrap();
            rank.stream.synchronize().unwrap();
            rank.barrier();
            assert_eq!(rig.read(to, 4), [1, 1, 2, 2]);

            let reversed = nccl.split(comm, 0, -(rank.index as i32)).unwrap();
            assert_eq!(nccl.rank(reversed), Ok(1 - rank.index as i32));
            let alone = nccl.split(comm, rank.index as i32, 0).unwrap();
            nccl.group_start().unwrap();
            nccl.send(from, 4, 0, alone, stream)
                .and(nccl.recv(to, 4, 0, alone, stream))
                .and(nccl.group_end())
                .unwrap();
            rank.stream.synchronize().unwrap();
            assert_eq!(rig.read(to, 4), [own; 4]);
            rank.barrier();
            nccl.destroy(alone).and(nccl.destroy(reversed)).and(nccl.mem_free(from)).unwrap();
        }
    });
}

fn collectives_give_their_results(rig: &Rig) {
    // Rank 0 sends [1, 2] and rank 1 sends [10, 20]. Rank 1 is the root, and 99 is what was there.
    let results = [
        (Verb::AllReduce, [[11, 99], [11, 99]]),
        (Verb::Broadcast, [[10, 99], [10, 99]]),
        (Verb::Reduce, [[99, 99], [11, 99]]),
        (Verb::AllGather, [[1, 10], [1, 10]]),
        (Verb::ReduceScatter, [[11, 99], [22, 99]]),
        (Verb::AllToAll, [[1, 10], [2, 20]]),
        (Verb::Gather, [[99, 99], [1, 10]]),
        (Verb::Scatter, [[10, 99], [20, 99]]),
    ];
    rig.ranks(2, |rank| {
        let (from, floats) =
            (rank.nccl.mem_alloc(2 * MIB).unwrap(), |values: [i32; 2]| values.map(|it| it as f32));
        rig.write(from, bytemuck::bytes_of(&floats([[1, 2], [10, 20]][rank.index])));
        for (verb, expected) in results {
            rig.write(from + MIB, bytemuck::bytes_of(&floats([99; 2])));
            let bytes = Operation::new(verb, [from, from + MIB], 1, rank.comm, rank.stream.raw());
            rank.barrier();
            // SAFETY: the communicator is this thread's, and the memory outlives the work.
            unsafe { rank.nccl.enqueue(&Operation { datatype: 7, peer: 1, ..bytes }) }.unwrap();
            rank.stream.synchronize().unwrap();
            rank.barrier();
            assert_eq!(
                rig.read(from + MIB, 8),
                bytemuck::bytes_of(&floats(expected[rank.index])),
                "{verb:?}"
            );
        }
        rank.barrier();
        // SAFETY: nothing uses it any more.
        unsafe { rank.nccl.mem_free(from) }.unwrap();
    });
}

fn a_rank_that_does_not_wait_still_sends(rig: &Rig) {
    rig.ranks(2, |rank| {
        let memory = Vmm::new(&rank.context, 2 * MIB);
        rig.fill(&rank.stream, memory.address, rank.index as u8 + 1, MIB);
        rank.barrier();
        rank.queue_exchange(memory.address, memory.address + MIB, MIB);
        for turn in 0..2 {
            if turn == rank.index {
                rank.stream.synchronize().unwrap();
                assert_eq!(rig.read(memory.address + MIB, 1), [2 - rank.index as u8]);
            }
            rank.barrier();
        }
    });
}

fn a_stale_record_gives_wrong_data(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (facts, nccl, half) = (Facts::default(), &*rank.nccl, 4 * MIB);
        let memory = Vmm::new(&rank.context, 2 * half);
        let arrives = |value: u8| {
            rig.write(memory.address, &[vec![value; half], vec![0; half]].concat());
            rank.exchange(memory.address, memory.address + half, half);
            rig.read(memory.address + half, half) == vec![value; half]
        };
        // SAFETY: the communicator is this thread's, and no work is queued when a record or the memory goes.
        unsafe {
            let handle = nccl.register(rank.comm, memory.address, memory.bytes).unwrap();
            memory.remap();
            facts.holds("a record that was never used survives a remap", arrives(1));
            memory.remap();
            facts.holds("a used one does not", !arrives(2));
            nccl.deregister(rank.comm, handle).unwrap();
            let handle = nccl.register(rank.comm, memory.address, memory.bytes).unwrap();
            facts.holds("registering again cures it", arrives(3));
            nccl.deregister(rank.comm, handle).unwrap();
        }
    });
    let breaches = rig.take_breaches();
    assert!(
        breaches.iter().all(|breach| breach.contains("stale")) && breaches.is_empty() == rig.sim.is_none()
    );
}

fn an_exchange_is_captured(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (nccl, memory) = (&*rank.nccl, Vmm::new(&rank.context, 2 * MIB));
        let (from, to) = (memory.address, memory.address + MIB);
        // The first exchange makes the connections, outside any capture.
        rank.exchange(from, to, MIB);
        let mut handle = 0;
        // SAFETY: the communicator is this thread's, and the graph keeps its record.
        let graph = rig.capture(&rank.stream, || unsafe {
            rank.barrier();
            nccl.deregister(rank.comm, nccl.register(rank.comm, from, memory.bytes).unwrap()).unwrap();
            handle = nccl.register(rank.comm, from, memory.bytes).unwrap();
            rank.queue_exchange(from, to, MIB);
            rank.barrier();
        });
        rank.barrier();
        // SAFETY: as above.
        unsafe { nccl.deregister(rank.comm, handle) }.unwrap();
        let executable = graph.instantiate();
        for round in [10, 20] {
            rig.write(from, &vec![round + rank.index as u8; MIB]);
            rank.barrier();
            executable.launch(&rank.stream);
            rank.stream.synchronize().unwrap();
            rank.barrier();
            assert!(rig.read(to, MIB) == vec![round + 1 - rank.index as u8; MIB]);
        }
        rank.barrier();
    });
}

/// Nothing registers the memory but NCCL itself, in the capture.
fn a_captured_record_shows_and_outlives_its_graph(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (facts, nccl, comm) = (Facts::default(), &*rank.nccl, rank.comm);
        let [memory, other] = [(); 2].map(|()| Vmm::new(&rank.context, 8 * MIB));
        let exchange = || rank.exchange(other.address, other.address + MIB, MIB);
        // SAFETY: the communicator is this thread's, and each handle is deregistered once.
        let shows = |first: usize, second: usize| unsafe {
            let handles = [first, second].map(|at| nccl.register(comm, memory.address + at, 1).unwrap());
            handles.iter().for_each(|&handle| nccl.deregister(comm, handle).unwrap());
            handles[0] == handles[1]
        };
        exchange();
        facts.holds("no record shows before the capture", !shows(0, 8 * MIB - 1) && !shows(0, 64 * KIB));
        rank.barrier();
        let graph = rig.capture(&rank.stream, || {
            rank.barrier();
            rank.queue_exchange(memory.address + MIB, memory.address + 4 * MIB, 3 * MIB);
            rank.barrier();
        });
        rank.barrier();
        facts.holds("one shows over the whole mapping", shows(0, 8 * MIB - 1) && shows(0, 64 * KIB));
        drop(graph);
        facts.holds("it outlives the graph", shows(0, 8 * MIB - 1));
        (0..100).for_each(|_| exchange());
        facts.holds("it goes with later operations", !shows(0, 8 * MIB - 1));
        rank.barrier();
    });
}

fn a_window_carries_transfers(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (nccl, memory) = (&*rank.nccl, Vmm::new(&rank.context, 2 * MIB));
        rig.write(memory.address, &vec![rank.index as u8 + 1; MIB]);
        // SAFETY: the communicator is this thread's, and no work is queued when the window goes.
        unsafe {
            let mut window = 0;
            nccl.window_register(rank.comm, memory.address, memory.bytes, &mut window, WINDOW_SYMMETRIC)
                .unwrap();
            assert_ne!(window, 0);
            rank.exchange(memory.address, memory.address + MIB, MIB);
            nccl.window_deregister(rank.comm, window).unwrap();
        }
        assert_eq!(rig.read(memory.address + MIB, 1), [2 - rank.index as u8]);
    });
}

fn a_put_lands_at_its_offset_and_signals(rig: &Rig) {
    rig.ranks(2, |rank| {
        let (nccl, memory) = (&*rank.nccl, Vmm::new(&rank.context, 2 * MIB));
        let (peer, comm, stream) = (1 - rank.index as i32, rank.comm, rank.stream.raw());
        let (outside, mut window) = (Vmm::new(&rank.context, 2 * MIB), 0);
        rig.write(memory.address, &[vec![rank.index as u8 + 1; MIB], vec![0; MIB]].concat());
        // SAFETY: the communicator is this thread's, and no work is queued when the window goes.
        unsafe {
            assert_eq!(nccl.properties(comm), Ok(Properties { is_one_domain: true, has_puts: true }));
            if nccl.version().unwrap() >= 23200 {
                assert_eq!(plain(nccl.signal(peer, comm, stream)), Err(E::INVALID_USAGE));
            }
            nccl.window_register(comm, memory.address, memory.bytes, &mut window, WINDOW_SYMMETRIC).unwrap();
            rank.barrier();
            nccl.signal(peer, comm, stream).unwrap();
            nccl.put_signal(memory.address, KIB, peer, (window, MIB + 16), comm, stream).unwrap();
            nccl.wait_signals(&[Signals { count: 2, ..Signals::one(peer) }], comm, stream).unwrap();
            rank.stream.synchronize().unwrap();
            rank.barrier();
            let refused = nccl.put_signal(outside.address, KIB, peer, (window, 0), comm, stream);
            assert_eq!(plain(refused), Err(E::INVALID_ARGUMENT));
            nccl.window_deregister(comm, window).unwrap();
        }
        let expected = [vec![0; 16], vec![peer as u8 + 1; KIB], vec![0; 16]].concat();
        assert_eq!(rig.read(memory.address + MIB, KIB + 32), expected);
    });
}

crate::on_both_with_ranks!(
    records_are_counted_ranges,
    ranks_exchange_gather_and_split,
    collectives_give_their_results,
    a_rank_that_does_not_wait_still_sends,
    a_stale_record_gives_wrong_data,
    an_exchange_is_captured,
    a_captured_record_shows_and_outlives_its_graph,
    a_window_carries_transfers,
    a_put_lands_at_its_offset_and_signals
);
