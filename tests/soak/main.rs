//! Two processes as NCCL ranks, each with eight threads that mix everything and check every byte.
//! `docs/testing.md` says how to run it and read it.
//!
//! Each rank has one pool and eight threads, which mix stream-ordered and plain buffers, passing streams, graphs,
//! trims, and four kinds of foreign memory that hooks evict. Any thread may make the next exchange, on pool or foreign
//! memory, or by a put or a direct copy in a heap, whose buffers any thread frees later. One of the two communicators
//! is replaced twice a round, with its windows. Every exchange is compared byte for byte. Every other round trusts the
//! hooks.
//!
//! Graphs are captured on bound and bare streams, and any thread destroys them, while the others allocate and free.
//! Three exchanges in nine are captured: on temporaries of the capture, or on buffers that are then freed and trimmed
//! while the graph lives, after one launch or none. A round ends with small exchanges until NCCL has let go of those
//! chunks and both pools are empty.
//!
//! One exchange is in flight at a time. Blocking calls, captures and the queuing of an exchange keep out of each
//! other's way, as CUDA and NCCL require; all else overlaps with all three.

#[path = "../common/mod.rs"]
mod common;

mod data;
mod gauges;
mod graphs;
mod heap;
mod peer;
mod rooms;
mod session;
mod watchdog;
mod wire;
mod worker;

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use common::*;
use data::Patterns;
use dunnage::sys::Context;
use gauges::Gauges;
use peer::Peer;
use session::Plan;

mod sim_ranks {
    #[test]
    fn soak() {
        super::soak(|| super::Rig::sim("hooks,devices=1".parse().unwrap()));
    }
}

mod gpu_ranks {
    #[test]
    #[ignore = "needs two NCCL ranks: two GPUs, or NCCL 2.30.3 or later"]
    fn soak() {
        super::soak(super::Rig::gpu);
    }
}

/// What a rank has from start to end.
struct Site<'a> {
    rig: &'a Rig,
    peer: Peer,
    patterns: Patterns<'a>,
}

impl Site<'_> {
    /// How many regions were unmapped under an NCCL record so far. Only the simulator knows.
    fn unmapped_while_registered(&self) -> u64 {
        self.rig.sim.as_ref().map_or(0, |sim| sim.unmapped_while_registered())
    }
}

fn soak(rig: fn() -> Rig) {
    let seconds = std::env::var("DUNNAGE_SOAK_SECONDS").ok().filter(|text| !text.trim().is_empty());
    let time = seconds.map_or(Duration::ZERO, |text| match text.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => panic!("DUNNAGE_SOAK_SECONDS is {text:?}. Set it to a whole number, or unset it."),
    });
    match child_role() {
        Some(role) => rank(role.parse().unwrap(), rig, time),
        None => launch(),
    }
}

/// Starts the ranks with a socket between them as their standard input, and passes on what they print.
fn launch() {
    let ends = <[UnixStream; 2]>::from(UnixStream::pair().unwrap());
    let ranks = ends.into_iter().enumerate().map(|(index, end)| {
        let (output, writer) = std::io::pipe().unwrap();
        let mut command = this_test_as(&index.to_string());
        // NCCL's health service keeps sockets of its own open, at times of its own.
        command.env("NCCL_RAS_ENABLE", "0");
        // With more arenas, `malloc_trim` leaves freed memory resident.
        command.env("MALLOC_ARENA_MAX", "1");
        command.stdin(OwnedFd::from(end)).stdout(writer.try_clone().unwrap()).stderr(writer);
        let mut child = command.spawn().unwrap();
        std::thread::spawn(move || {
            let mut passed = false;
            for line in BufReader::new(output).split(b'\n') {
                let line = String::from_utf8_lossy(&line.unwrap()).into_owned();
                passed |= line.contains("1 passed");
                println!("rank {index} | {line}");
            }
            let status = child.wait().unwrap();
            (!passed || !status.success()).then(|| format!("rank {index} ended with {status}"))
        })
    });
    let ranks: Vec<_> = ranks.collect();
    let failures: Vec<_> = ranks.into_iter().filter_map(|rank| rank.join().unwrap()).collect();
    assert!(failures.is_empty(), "{failures:?}");
}

fn rank(index: usize, rig: fn() -> Rig, time: Duration) {
    watchdog::start();
    let mut rig = rig();
    rig.context = Context::primary(&rig.cuda, index % rig.cuda.device_count().unwrap() as usize).unwrap();
    let _current = rig.context.enter().unwrap();
    let (turns, largest) = if rig.sim.is_some() { (36, 256 * KIB) } else { (180, 12 * MIB) };
    let site = Site { rig: &rig, peer: Peer::new(index), patterns: Patterns::new(&rig, largest) };
    {
        let runtime = rig.new_runtime();
        runtime.use_cupti().unwrap();
        println!(
            "hooks from {}, on {}, with NCCL {}",
            runtime.hooks().source.unwrap(),
            runtime.device(rig.context.ordinal()).unwrap().name().unwrap(),
            runtime.nccl().unwrap().version().unwrap()
        );
    }

    // The driver may wait for the context when it first runs a kind of work, so that happens with no exchange about.
    session::run(&site, Plan { name: "first use", turns: 0, rounds: 1, time: Duration::ZERO });
    session::run(&site, Plan { name: "warm-up", turns, rounds: 2, time: Duration::ZERO });
    let begin = Gauges::read(&site);
    let outcome = session::run(&site, Plan { name: "soak", turns, rounds: 2, time });
    let end = Gauges::read(&site);
    (0..gauges::CONTROLS).for_each(|_| wire::without_dunnage(&site));
    let control = Gauges::read(&site);

    let mut faults = outcome.report();
    faults.extend(gauges::report([&begin, &end, &control], outcome.communicators(), rig.sim.is_some()));
    if let Some(sim) = &rig.sim {
        assert_ne!(sim.zero_copy_transfers(), 0);
    }
    site.peer.meet("the end");
    assert!(faults.is_empty(), "{faults:#?}");
}
