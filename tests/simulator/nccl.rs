//! NCCL between simulators and processes, its versions, and its misuse.

use std::io::{self, Read, Write};
use std::process::Stdio;
use std::thread;

use dunnage::sys::nccl::{Operation, Signals, UniqueId, Verb, WINDOW_SYMMETRIC};
use dunnage::sys::{NcclError as E, Platform, Stream};

use crate::common::{KIB, MIB, Rank, Rig, Vmm, child_role, this_test_as};
use crate::{expect_breach, rig};

/// Runs `body` while a range is registered.
fn registered<T>(rank: &Rank, address: usize, bytes: usize, body: impl FnOnce() -> T) -> T {
    // SAFETY: the communicator is this thread's.
    let handle = unsafe { rank.nccl.register(rank.comm, address, bytes) }.unwrap();
    let result = body();
    // SAFETY: as above.
    unsafe { rank.nccl.deregister(rank.comm, handle) }.unwrap();
    result
}

/// One rank with a simulator of its own: gathers all ranks' numbers, and passes registered memory round a ring.
fn take_part(rig: &Rig, id: UniqueId, size: i32, rank: i32) {
    let (nccl, _current) = (rig.platform.nccl(true).unwrap(), rig.context.enter().unwrap());
    let (memory, stream) = (Vmm::new(&rig.context, 2 * MIB), Stream::new(&rig.context).unwrap());
    let (from, to, bytes, before) =
        (memory.address, memory.address + MIB, 200 * KIB, (rank + size - 1) % size);
    let comm = nccl.init_rank(size, id, rank).unwrap();
    rig.fill(&stream, from, rank as u8, bytes);
    // SAFETY: the communicator is this thread's, and the memory outlives the work.
    unsafe {
        nccl.register(comm, from, 2 * MIB).unwrap();
        nccl.all_gather(from, to + bytes, 1, comm, stream.raw()).and(nccl.group_start()).unwrap();
        nccl.send(from, bytes, (rank + 1) % size, comm, stream.raw()).unwrap();
        nccl.recv(to, bytes, before, comm, stream.raw()).and(nccl.group_end()).unwrap();
        stream.synchronize().unwrap();
        nccl.destroy(comm).unwrap();
    }
    assert!(
        rig.read(to, bytes + size as usize)
            == [vec![before as u8; bytes], (0..size as u8).collect()].concat()
    );
}

#[test]
fn sixty_four_simulators_on_eight_hosts() {
    let id = rig("").1.nccl(true).unwrap().unique_id().unwrap();
    thread::scope(|scope| {
        for rank in 0..64 {
            scope.spawn(move || {
                let (rig, sim) = rig(&format!("host={}", rank / 8));
                take_part(&rig, id, 64, rank);
                assert_eq!(sim.zero_copy_transfers(), if [0, 7].contains(&(rank % 8)) { 1 } else { 2 });
            });
        }
    });
}

#[test]
fn three_processes() {
    let (rig, sim) = rig("");
    if let Some(rank) = child_role() {
        let mut id = UniqueId::default();
        io::stdin().read_exact(&mut id.0).unwrap();
        return take_part(&rig, id, 3, rank.parse().unwrap());
    }
    let id = sim.nccl(true).unwrap().unique_id().unwrap();
    let children = ["1", "2"]
        .map(|rank| this_test_as(rank).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
    children.iter().for_each(|child| child.stdin.as_ref().unwrap().write_all(&id.0).unwrap());
    take_part(&rig, id, 3, 0);
    assert_eq!(sim.zero_copy_transfers(), 2);
    assert_eq!(children.map(|mut child| child.wait().unwrap().success()), [true; 2]);
}

#[test]
fn only_large_registered_vmm_is_zero_copy() {
    for (profile, vmm, bytes, zero_copy) in [
        ("", true, 16 * KIB + 1, 4),
        ("", true, 16 * KIB, 0),
        ("", false, MIB, 0),
        ("nccl_local_register=off", true, MIB, 0),
        ("nccl=2.22.3", true, MIB, 0),
        ("nccl=2.23.4", true, MIB, 4),
    ] {
        let (rig, sim) = rig(profile);
        rig.ranks(2, |rank| {
            let (mapped, plain) = (Vmm::new(&rank.context, 2 * MIB), rig.cuda.alloc(2 * MIB).unwrap());
            let at = if vmm { mapped.address } else { plain };
            registered(rank, at, 2 * MIB, || rank.exchange(at, at + MIB, bytes));
            // SAFETY: nothing uses it any more.
            unsafe { rig.cuda.free(plain) }.unwrap();
        });
        assert_eq!((sim.zero_copy_transfers(), sim.staged_transfers()), (zero_copy, 4 - zero_copy));
        if profile == "nccl=2.22.3" {
            // Its threads write straight to each other's buffers, and these are open to their own device alone.
            expect_breach(&sim, "no access");
        }
    }
}

#[test]
fn a_collective_that_uses_records_on_one_side_is_a_breach() {
    for (verb, in_place, hangs) in [
        (Verb::AllToAll, [false; 2], false),
        (Verb::AllReduce, [true; 2], false),
        (Verb::AllReduce, [true, false], true),
    ] {
        let (rig, sim) = rig("");
        rig.ranks(2, |rank| {
            let memory = Vmm::new(&rank.context, 2 * MIB);
            let operands = [memory.address, memory.address + if in_place[rank.index] { 0 } else { MIB }];
            registered(rank, memory.address, 2 * MIB, || {
                let operation = Operation::new(verb, operands, 64 * KIB, rank.comm, rank.stream.raw());
                // SAFETY: the communicator is this thread's, and the memory outlives the work.
                unsafe { rank.nccl.enqueue(&operation) }.unwrap();
                rank.stream.synchronize().unwrap();
            });
        });
        assert_eq!(sim.zero_copy_transfers() > 0, verb == Verb::AllToAll);
        if hangs {
            expect_breach(&sim, "one side only");
        }
    }
}

#[test]
fn a_used_record_holds_its_memory_and_a_graph_holds_the_record() {
    let (rig, sim) = rig("");
    rig.ranks(2, |rank| {
        let (memory, free) = (Vmm::new(&rank.context, 2 * MIB), || rank.context.memory_info().unwrap().0);
        let other = Vmm::new(&rank.context, 2 * MIB);
        let (at, before) = (memory.address, free());
        let graph = registered(rank, at + 8, 2 * MIB - 16, || {
            rank.exchange(at, at + MIB, MIB);
            rig.capture(&rank.stream, || rank.queue_exchange(at, at + MIB, MIB))
        });
        drop(memory);
        assert_eq!((sim.nccl_records(rank.comm), free()), (vec![(at, 2 * MIB)], before));
        drop(graph);
        for _ in 0..3 {
            assert_eq!(sim.nccl_records(rank.comm), [(at, 2 * MIB)]);
            rank.exchange(other.address, other.address + 8, 8);
        }
        assert_eq!((sim.nccl_records(rank.comm), free()), (vec![], before + 2 * MIB));
    });
    assert_eq!(sim.unmapped_while_registered(), 2);
}

#[test]
fn a_transfer_across_handles_follows_the_version() {
    for (version, zero_copy) in [("2.27.7", 0), ("2.28.9", 0), ("2.29.2", 4)] {
        let (rig, sim) = rig(&format!("nccl={version}"));
        let memory = [(); 4].map(|()| {
            rig.platform
                .nccl(true)
                .and_then(|nccl| {
                    let _current = rig.context.enter()?;
                    Ok(nccl.mem_alloc(2 * MIB)?)
                })
                .unwrap()
        });
        rig.ranks(2, |rank| {
            let at = memory[2 * rank.index];
            registered(rank, at, 4 * MIB, || rank.exchange(at + MIB, at + MIB, 2 * MIB));
            // SAFETY: nothing uses the memory any more.
            unsafe { rank.nccl.mem_free(at).and(rank.nccl.mem_free(at + 2 * MIB)) }.unwrap();
        });
        assert_eq!(sim.zero_copy_transfers(), zero_copy);
        if version < "2.28" {
            expect_breach(&sim, "spans physical handles");
        }
    }
}

#[test]
fn the_doctor_says_when_nccl_is_too_old_for_zero_copy() {
    for (version, warned) in [("2.22.3", true), ("2.23.4", false)] {
        let diagnosis = dunnage::Diagnosis::of(rig(&format!("devices=1,nccl={version}")).1);
        assert_eq!(
            (diagnosis.works("nccl"), diagnosis.to_string().contains("2.23 or later")),
            (true, warned)
        );
    }
}

#[test]
fn windows_follow_the_version() {
    for (profile, expected) in [
        ("", Ok((1, 0))),
        ("nccl=2.26.5", Err(E::MISSING)),
        ("nccl=2.27.7,nccl_windows=off", Ok((1, 0))),
        ("nccl=2.28.9,nccl_windows=off", Ok((0, 1))),
        ("nccl_windows=off", Ok((0, 0))),
    ] {
        let (rig, sim) = rig(profile);
        let memory = Vmm::new(&rig.context, 2 * MIB);
        // SAFETY: the communicator is this thread's.
        let made = rig.ranks(1, |rank| unsafe {
            let mut window = 0;
            rank.nccl.window_register(rank.comm, memory.address, MIB, &mut window, WINDOW_SYMMETRIC)?;
            let usage = sim.usage();
            rank.nccl.window_deregister(rank.comm, window).map(|()| (usage.nccl_windows, usage.nccl_records))
        });
        assert_eq!(made[0].map_err(|error| error.code), expected, "{profile}");
    }
}

#[test]
fn a_non_blocking_communicator_writes_its_window_late_and_must_be_left_alone() {
    let (rig, sim) = rig("nccl_blocking=off,polls=2");
    let memory = Vmm::new(&rig.context, 2 * MIB);
    // SAFETY: the communicator is this thread's, and the window's variable outlives the call's end.
    rig.ranks(1, |Rank { nccl, comm, .. }| unsafe {
        let window = std::cell::Cell::new(0);
        let begun = nccl.window_register(*comm, memory.address, MIB, window.as_ptr(), WINDOW_SYMMETRIC);
        assert_eq!((begun, window.get()), (Ok(()), 0));
        assert_eq!(nccl.count(*comm).unwrap_err().code, E::INVALID_ARGUMENT);
        nccl.register(*comm, memory.address, MIB).unwrap();
        expect_breach(&sim, "still in progress");
        let polls = [(); 3].map(|()| (nccl.async_error(*comm).unwrap(), window.get() != 0));
        assert_eq!(polls, [(E::IN_PROGRESS, false), (E::IN_PROGRESS, false), (0, true)]);
    });
}

#[test]
fn misuse_is_a_breach() {
    let (rig, sim) = rig("");
    rig.ranks(2, |rank| {
        let memory = Vmm::new(&rank.context, 2 * MIB);
        let exchange = || rank.exchange(memory.address, memory.address + MIB, MIB);
        if rank.index == 0 { registered(rank, memory.address, 2 * MIB, exchange) } else { exchange() }
    });
    expect_breach(&sim, "one side only");

    let memory = Vmm::new(&rig.context, 2 * MIB);
    let (at, nccl) = (memory.address, sim.nccl(true).unwrap());
    let comms = rig.ranks(1, |rank| {
        registered(rank, at, MIB, || rank.queue_exchange(at, at + 8, 8));
        expect_breach(&sim, "still uses the record");
        nccl.group_start().unwrap();
        rank.queue_exchange(at, at + 8, 8);
        thread::scope(|scope| {
            drop(scope.spawn(|| {
                let _current = rig.context.enter().unwrap();
                registered(rank, at, MIB, || ());
            }))
        });
        // SAFETY: the communicator is this thread's again.
        unsafe { nccl.group_end() }.unwrap();
        expect_breach(&sim, "two threads");
        rank.comm
    });
    // SAFETY: the simulator checks every handle.
    unsafe { nccl.count(comms[0]) }.unwrap_err();
    expect_breach(&sim, "is dead");
}

#[test]
fn a_rank_that_never_comes_is_reported() {
    let (rig, sim) = rig("timeout_ms=500");
    let (nccl, memory, _current) =
        (sim.nccl(true).unwrap(), Vmm::new(&rig.context, 2 * MIB), rig.context.enter().unwrap());
    assert_eq!(nccl.init_rank(2, nccl.unique_id().unwrap(), 0).unwrap_err().code, E::REMOTE);
    expect_breach(&sim, "never made this collective call");

    for aborted in [false, true] {
        let (id, stream) = (nccl.unique_id().unwrap(), Stream::new(&rig.context).unwrap());
        nccl.group_start().unwrap();
        let [ours, theirs] = [0, 1].map(|rank| nccl.init_rank(2, id, rank).unwrap());
        // SAFETY: the communicators are this thread's, and the memory outlives the work.
        unsafe {
            nccl.group_end().and(nccl.send(memory.address, 8, 1, ours, stream.raw())).unwrap();
            if aborted {
                nccl.abort(theirs).unwrap();
            }
            stream.synchronize().unwrap_err();
            expect_breach(&sim, "never matched");
            assert_eq!(nccl.async_error(ours), Ok(E::REMOTE));
            if !aborted {
                nccl.abort(theirs).unwrap();
            }
            nccl.abort(ours).unwrap();
        }
    }
}

#[test]
#[should_panic = "rank one gives up"]
fn a_panic_on_one_rank_fails_the_test() {
    let (rig, _) = rig("");
    rig.ranks(2, |rank| {
        let memory = Vmm::new(&rank.context, 2 * MIB);
        assert_eq!(rank.index, 0, "rank one gives up");
        rank.queue_exchange(memory.address, memory.address + MIB, MIB);
        rank.stream.synchronize().unwrap();
    });
}

/// Runs `body` while all of `memory` is a window.
fn in_window<T>(rank: &Rank, memory: &Vmm, body: impl FnOnce(usize) -> T) -> T {
    let mut window = 0;
    // SAFETY: the communicator is this thread's, and `body` finishes its work.
    unsafe {
        rank.nccl
            .window_register(rank.comm, memory.address, memory.bytes, &mut window, WINDOW_SYMMETRIC)
            .unwrap();
        let result = body(window);
        rank.nccl.window_deregister(rank.comm, window).unwrap();
        result
    }
}

#[test]
fn a_collective_at_unequal_offsets_of_a_window_is_a_breach() {
    for skew in [0, 256] {
        let (rig, _) = rig("");
        rig.ranks(2, |rank| {
            let memory = Vmm::new(&rank.context, 2 * MIB);
            in_window(rank, &memory, |_| {
                let to = memory.address + MIB + skew * rank.index;
                // SAFETY: the communicator is this thread's, and the work finishes below.
                unsafe { rank.nccl.all_to_all(memory.address, to, KIB, rank.comm, rank.stream.raw()) }
                    .unwrap();
                rank.stream.synchronize().unwrap();
            });
        });
        let breaches = rig.take_breaches();
        assert_eq!(breaches.iter().filter(|it| it.contains("at another offset")).count(), skew / 128);
    }
}

/// The new window goes into the same gap on both ranks, so only the sets differ.
#[test]
fn a_new_window_beside_unequal_ones_is_a_breach() {
    let (rig, _) = rig("");
    rig.ranks(2, |rank| {
        let [first, second] = [(); 2].map(|()| Vmm::new(&rank.context, 2 * MIB));
        let mut kept = 0;
        // SAFETY: the communicator is this thread's, and no work uses the windows.
        unsafe {
            in_window(rank, &first, |_| {
                rank.nccl
                    .window_register(rank.comm, second.address, second.bytes, &mut kept, WINDOW_SYMMETRIC)
                    .unwrap()
            });
            rank.nccl
                .window_deregister(rank.comm, if rank.index == 0 { std::mem::take(&mut kept) } else { 0 })
                .unwrap();
            in_window(rank, &first, drop);
            rank.nccl.window_deregister(rank.comm, kept).unwrap();
        }
    });
    assert_eq!(rig.take_breaches().iter().filter(|it| it.contains("different windows open")).count(), 2);
}

#[test]
fn a_put_runs_only_when_its_sender_or_a_waiting_peer_needs_it() {
    let (rig, _) = rig("");
    rig.ranks(2, |rank| {
        let (memory, nccl, stream) = (Vmm::new(&rank.context, 2 * MIB), &rank.nccl, rank.stream.raw());
        rig.write(memory.address, &[rank.index as u8 + 1, 0]);
        // SAFETY: the communicator is this thread's, and the work finishes before the window goes.
        in_window(rank, &memory, |window| unsafe {
            if rank.index == 0 {
                nccl.put_signal(memory.address, 1, 1, (window, 1), rank.comm, stream).unwrap();
                assert!(
                    nccl.put_signal(memory.address, 2, 1, (window, 2 * MIB - 1), rank.comm, stream).is_err()
                );
            }
            rank.barrier();
            if rank.index == 1 {
                assert_eq!(rig.read(memory.address, 2), [2, 0]);
                nccl.wait_signals(&[Signals::one(0)], rank.comm, stream).unwrap();
                rank.stream.synchronize().unwrap();
                assert_eq!(rig.read(memory.address, 2), [2, 1]);
            }
            rank.barrier();
            rank.stream.synchronize().unwrap();
        });
    });
    expect_breach(rig.sim.as_ref().unwrap(), "past the end of its window");
}

#[test]
fn later_releases_take_signals_only_after_a_first_window() {
    for (profile, first) in [("nccl=2.30.7", Ok(())), ("nccl=2.32.7", Err(E::INVALID_USAGE))] {
        rig(profile).0.ranks(1, |rank| {
            // SAFETY: the communicator and the stream are this thread's.
            let signal =
                || unsafe { rank.nccl.signal(0, rank.comm, rank.stream.raw()) }.map_err(|it| it.code);
            assert_eq!(signal(), first);
            in_window(rank, &Vmm::new(&rank.context, 2 * MIB), drop);
            signal().unwrap();
        });
    }
}
