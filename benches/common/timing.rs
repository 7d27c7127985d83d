//! Timing contenders in turn, on equal work.
//!
//! With several threads, a sample is the time from the first thread's start to the last one's end, over the steps of
//! one thread.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{SpinBarrier, Table};

/// One thread's part: it does the given steps of a script that all contenders share.
type Lane<'a> = Box<dyn FnMut(Range<usize>) -> Result<()> + Send + 'a>;

/// A row of a table, and the threads that make its figure.
pub struct Contender<'a> {
    name: String,
    lanes: Result<Vec<Lane<'a>>>,
}

impl<'a> Contender<'a> {
    /// Makes a lane for each thread. If that fails, the row shows the reason.
    pub fn new<L>(name: impl Into<String>, threads: usize, lane: impl FnMut(usize) -> Result<L>) -> Self
    where
        L: FnMut(Range<usize>) -> Result<()> + Send + 'a,
    {
        let lanes = (0..threads).map(lane).map(|lane| Ok(Box::new(lane?) as Lane<'a>)).collect();
        Self { name: name.into(), lanes }
    }

    pub fn absent(name: impl Into<String>, reason: &anyhow::Error) -> Self {
        Self { name: name.into(), lanes: Err(anyhow::anyhow!("{reason:#}")) }
    }
}

/// How much each thread of each contender does.
#[derive(Clone, Copy)]
pub struct Work {
    /// Timed rounds. An untimed one comes first.
    pub rounds: usize,
    /// Timed steps in a round. A quarter as many come first, to win back the CPU's caches from the others.
    pub steps: usize,
}

impl Work {
    fn warm_up(self) -> usize {
        self.steps / 4
    }

    /// The length of the script.
    pub fn total(self) -> usize {
        (self.rounds + 1) * (self.warm_up() + self.steps)
    }
}

/// Pairs of a round and a contender. Each round starts one contender later, and round 0 is not to be timed.
pub fn turns(rounds: usize, contenders: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..=rounds).flat_map(move |round| (0..contenders).map(move |turn| (round, (round + turn) % contenders)))
}

/// Adds a row of nanoseconds per step for each contender.
pub fn interleave(table: &mut Table, work: Work, mut contenders: Vec<Contender<'_>>) {
    let mut samples = vec![Vec::new(); contenders.len()];
    let mut failures: Vec<_> = contenders.iter().map(|_| None).collect();
    for (round, index) in turns(work.rounds, contenders.len()) {
        let (Ok(lanes), None) = (&mut contenders[index].lanes, &failures[index]) else { continue };
        match sample(lanes, work, round) {
            Ok(nanoseconds) => samples[index].extend((round > 0).then_some(nanoseconds)),
            Err(error) => failures[index] = Some(error),
        }
    }
    for ((contender, samples), failure) in contenders.into_iter().zip(samples).zip(failures) {
        match (contender.lanes, failure) {
            (Err(reason), _) => table.skipped(contender.name, &reason),
            (_, Some(error)) => table.failed(contender.name, &error),
            _ => table.row(contender.name, samples),
        }
    }
}

/// The time from the first thread's start to the last one's end, over the steps of one thread.
fn sample(lanes: &mut [Lane<'_>], work: Work, round: usize) -> Result<f64> {
    let first = round * (work.warm_up() + work.steps);
    let timed = first + work.warm_up();
    let barrier = SpinBarrier::new(lanes.len());
    let run = |lane: &mut Lane<'_>| -> Result<Range<Instant>> {
        barrier.wait();
        let warmed = lane(first..timed);
        barrier.wait();
        warmed?;
        let start = Instant::now();
        lane(timed..timed + work.steps)?;
        Ok(start..Instant::now())
    };
    let span = if let [lane] = lanes {
        run(lane)?
    } else {
        let cpus = cpus()?;
        let pinned = |lane: &mut Lane<'_>, cpu: usize| {
            let mut only = CpuSet::new();
            only.set(cpu);
            // The others wait for this thread at the barrier, so it runs whether or not it was pinned.
            let pinning = sched_setaffinity(None, &only);
            run(lane).and_then(|span| Ok(pinning.map(|()| span)?))
        };
        let spans = std::thread::scope(|scope| {
            let lanes = lanes.iter_mut().zip(cpus.iter().cycle());
            let threads: Vec<_> = lanes.map(|(lane, &cpu)| scope.spawn(move || pinned(lane, cpu))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a lane does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        spans
            .into_iter()
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .expect("a contender has a thread")
    };
    Ok((span.end - span.start).as_secs_f64() * 1e9 / work.steps as f64)
}

/// The CPUs that this process may use, with one of each core before any hyperthread's sibling.
///
/// A sample is too short for the scheduler to part two threads that start on one core, where they would not contend.
fn cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    cpus.sort_by_cached_key(|cpu| {
        let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let siblings = std::fs::read_to_string(siblings).unwrap_or_default();
        siblings.trim().split([',', '-']).next() != Some(&cpu.to_string())
    });
    Ok(cpus)
}
