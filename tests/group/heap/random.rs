//! Random programs. The ranks make the same collective calls, and each frees and delays as it likes.
//!
//! They run on 4, 6 and 16 ranks, while one may fail at any driver or NCCL call. Every buffer must have the same chunk
//! and offset on all ranks, and none may lie where a peer's put or copy is unfinished. `HEAP_SEEDS` is the number of
//! seeds, 2 by default.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dunnage::sys::nccl::RawComm;
use dunnage::{Buffer, Error, HandlePolicy, Heap, Nccl, Result, Stream};
use fastrand::Rng;

use super::failures::Saboteur;
use super::{Counter, flag_on, stream_of};
use crate::common::{KIB, MIB};
use crate::job::{Process, job};

/// A buffer starts with this many bytes that only its owner writes. Peers write to what follows.
const CANARY: usize = 64;

struct Live {
    buffer: Buffer<u8>,
    number: u8,
}

struct Program<'a> {
    process: &'a Process,
    heap: Heap,
    saboteur: Saboteur,
    /// A row, a column, and all ranks but the first, each with whether it has windows now.
    comms: [(Option<(Nccl, RawComm)>, bool); 3],
    streams: [Stream; 3],
    shared: Rng,
    own: Rng,
    live: Vec<Live>,
    /// What was freed here, and whether its work has finished.
    freed: Vec<(Range<usize>, Arc<AtomicBool>)>,
    reuses: usize,
    failures: usize,
}

impl Program<'_> {
    /// Makes a collective call, in which one rank may fail at some step.
    fn risk<T>(&mut self, rounds: usize, call: impl FnOnce(&Self) -> Result<T>) -> Option<T> {
        let (victim, shared) = (self.shared.usize(..3 * self.process.size), &mut self.shared);
        let target =
            Some((shared.usize(..rounds), shared.usize(..6))).filter(|_| victim == self.process.rank);
        let outcome = self.saboteur.during(target, || call(self)).0;
        if let Some(error) = self.process.same(outcome.as_ref().err()) {
            assert!(matches!(error, Error::RankFailed { rank, .. } if *rank == victim), "{error}");
            self.failures += 1;
        }
        outcome.ok()
    }

    fn alloc(&mut self) {
        let most = match self.shared.usize(..12) {
            0 => self.shared.usize(33 * MIB..200 * MIB),
            _ => self.shared.usize(256..512) << self.shared.usize(..17),
        };
        let asker = self.shared.usize(..self.process.size);
        let bytes = if asker == self.process.rank { most } else { self.own.usize(..most) };
        // A large one may release chunks, and a failed wait there keeps memory on purpose.
        let rounds = if most > 32 * MIB { 1 } else { 12 };
        let Some(buffer) = self.risk(rounds, |this| this.heap.alloc::<u8>(bytes)) else { return };
        let range = buffer.address()..buffer.address() + most;
        let place = self.heap.registration(range.start, "chunks").unwrap();
        self.process.same((buffer.len() == most).then_some(place).unwrap());
        for (nccl, _) in self.comms.iter().filter(|comm| comm.1).filter_map(|comm| comm.0.as_ref()) {
            assert_eq!(self.heap.window(range.end - 1, nccl).unwrap().1, place.1 + most - 1);
        }
        let overlaps = |other: &Range<usize>| other.start < range.end && range.start < other.end;
        assert!(
            !self
                .live
                .iter()
                .any(|it| overlaps(&(it.buffer.address()..it.buffer.address() + it.buffer.len())))
        );
        for (_, is_finished) in self.freed.iter().filter(|(freed, _)| overlaps(freed)) {
            assert!(is_finished.load(SeqCst), "a block was reused under its work");
            self.reuses += 1;
        }
        let number = self.shared.u8(..0xee);
        self.process.rig.write(range.start, &[number; CANARY]);
        self.live.push(Live { buffer, number });
    }

    /// Queues writes to the peers' parts of a buffer. They run only when something waits for them.
    fn write_late(&mut self, buffer: &Buffer<u8>, stream: usize) {
        let (stream, Process { rig, size, .. }) = (&self.streams[stream], self.process);
        let (start, bytes) = (buffer.address() + CANARY, (buffer.len() - CANARY).min(8 * KIB));
        rig.fill(stream, start, 0xee, bytes);
        if let Ok(there) = self.heap.peer(start, self.own.usize(..*size)) {
            rig.fill(stream, there, 0xee, bytes);
        }
        if let (Some((row, comm)), true) = &self.comms[0] {
            let (api, to) = (row.runtime().nccl().unwrap(), self.heap.window(start, row).unwrap());
            // SAFETY: the communicator is this thread's, and the buffer is freed after this work.
            unsafe { api.put_signal(start, bytes, self.own.i32(0..2), to, *comm, stream.raw()) }.unwrap();
        }
    }

    fn free(&mut self) {
        let Live { buffer, number } = self.live.swap_remove(self.own.usize(..self.live.len()));
        assert_eq!(
            self.process.rig.read(buffer.address(), CANARY),
            [number; CANARY],
            "a late write has landed"
        );
        let (range, stream) = (buffer.address()..buffer.address() + buffer.len(), self.own.usize(..3));
        self.write_late(&buffer, stream);
        self.freed.push((range, flag_on(self.process, &self.streams[stream])));
        match self.own.usize(..12) {
            0 => buffer.free(),
            1 => buffer
                .mark_used(&self.streams[stream])
                .and_then(|()| buffer.free_on(&self.streams[(stream + 1) % 3])),
            _ => buffer.free_on(&self.streams[stream]),
        }
        .unwrap();
    }

    fn toggle_windows(&mut self) {
        let which = self.shared.usize(..3);
        let done = self.risk(8, |Self { heap, comms, .. }| {
            let nccl = comms[which].0.as_ref().map(|comm| &comm.0);
            if comms[which].1 { heap.remove_window(nccl) } else { heap.add_window(nccl) }
        });
        self.comms[which].1 ^= done.is_some();
    }

    fn step(&mut self) {
        let bytes = self.shared.usize(..64 * MIB);
        match self.shared.usize(..30) {
            0 => _ = self.risk(1, |this| this.heap.trim(bytes)),
            1 => _ = self.risk(1, |this| this.heap.reserve(bytes)),
            2 | 3 => self.toggle_windows(),
            _ => self.alloc(),
        }
        // Odd ranks lag, and then free in bursts.
        let odds = if self.process.rank.is_multiple_of(2) { 2 } else { self.own.usize(2..12) };
        while self.live.len() > 30 || !self.live.is_empty() && self.own.usize(..odds) == 0 {
            (0..odds.min(2 * self.live.len()) / 2).for_each(|_| self.free());
        }
        // The last stream is the slow one.
        if self.own.usize(..4) == 0 {
            self.streams[self.own.usize(..2)].synchronize().unwrap();
        }
    }
}

fn run(size: usize, seed: u64, steps: usize) {
    let profile = |rank: usize| {
        let (addresses, fabric) =
            (["rising", "falling"][rank % 3 / 2], ["refused", "working"][seed as usize % 2]);
        format!("addresses={addresses},fabric={fabric},host={}", rank / 4)
    };
    job(size, profile, |process| {
        let ((saboteur, group), rank) = (Saboteur::with_group(process), process.rank);
        let among = |is_in: &dyn Fn(usize) -> bool| Some((process.nccl_among(is_in), process.last_comm()));
        let (row, column) = (among(&|it| it / 2 == rank / 2), among(&|it| it % 2 == rank % 2));
        let most = among(&|it| (it == 0) == (rank == 0)).filter(|_| rank > 0);
        let (heap, counter) = (Heap::new(&group).unwrap(), Counter::default());
        heap.add_registrar("chunks", counter.clone(), 0, HandlePolicy::Auto).unwrap();
        heap.add_window(row.as_ref().map(|comm| &comm.0)).unwrap();
        let mut program = Program {
            process,
            heap,
            saboteur,
            comms: [(row, true), (column, false), (most, false)],
            streams: [(); 3].map(|()| stream_of(process)),
            shared: Rng::with_seed(seed),
            own: Rng::with_seed(seed << 8 | rank as u64),
            live: Vec::new(),
            freed: Vec::new(),
            reuses: 0,
            failures: 0,
        };
        (0..steps).for_each(|_| program.step());
        (0..program.live.len()).for_each(|_| program.free());
        program.heap.trim(0).unwrap();
        assert_eq!((program.heap.stats(), counter.calls().live.len()), Default::default());
        program.heap.remove_registrar("chunks").unwrap();
        assert!(program.reuses > 0 && program.failures > 0, "seed {seed} tests too little");
    });
}

#[test]
fn offsets_are_equal_and_nothing_is_reused_early() {
    let seeds = std::env::var("HEAP_SEEDS").map_or(2, |seeds| seeds.trim().parse().unwrap());
    for seed in 0..seeds {
        [(4, 400), (6, 200), (16, 150)].into_iter().for_each(|(size, steps)| run(size, seed, steps));
    }
}
