//! A failure at every local step of every rank.

use std::sync::{Arc, Mutex};

use dunnage::sim::Sim;
use dunnage::{Error, Group, HandlePolicy, Heap, Result};

use super::{Counter, flag_on, heap_of, stream_of};
use crate::common::{KIB, MIB};
use crate::job::{Process, job};

/// Fails one driver or NCCL call between two given rounds of a collective call.
#[derive(Clone)]
pub struct Saboteur(Sim, Arc<Mutex<Plot>>);

#[derive(Default)]
struct Plot {
    /// After how many rounds, and how many calls then.
    target: Option<(usize, usize)>,
    rounds: usize,
    is_armed: bool,
    has_struck: bool,
    ranks_asked: u64,
}

impl Saboteur {
    pub fn with_group(process: &Process) -> (Self, Group) {
        let saboteur = Self(process.sim().clone(), Arc::default());
        let (mut gather, inside) = (process.hub.callback(process.rank, process.size), saboteur.clone());
        let group = Group::new(&process.pool, process.rank, process.size, move |mine, all| {
            inside.disarm();
            inside.1.lock().unwrap().rounds += 1;
            gather(mine, all).inspect(|()| inside.arm())
        });
        (saboteur, group.unwrap())
    }

    fn arm(&self) {
        let (Self(sim, _), mut plot) = (self, self.1.lock().unwrap());
        // Ranks ask for their places just before NCCL's own collective, whose failure no rank can make up for.
        let asked = sim.calls("ncclCommUserRank");
        let is_before_nccl = std::mem::replace(&mut plot.ranks_asked, asked) != asked;
        if let Some((_, step)) = plot.target.filter(|&(round, _)| round == plot.rounds && !is_before_nccl) {
            sim.fail_any(step);
            plot.is_armed = true;
        }
    }

    fn disarm(&self) {
        let mut plot = self.1.lock().unwrap();
        plot.has_struck |= std::mem::take(&mut plot.is_armed) && !self.0.clear_faults();
    }

    /// Gives what `call` does, its number of rounds, and whether a call failed.
    pub fn during<T>(&self, target: Option<(usize, usize)>, call: impl FnOnce() -> T) -> (T, usize, bool) {
        *self.1.lock().unwrap() =
            Plot { target, ranks_asked: self.0.calls("ncclCommUserRank"), ..Plot::default() };
        self.arm();
        let outcome = call();
        self.disarm();
        let plot = std::mem::take(&mut *self.1.lock().unwrap());
        (outcome, plot.rounds, plot.has_struck)
    }
}

/// Gives the number of failures. `undo` follows a call that succeeds.
fn fail_every_step<T>(
    (process, saboteur, heap): (&Process, &Saboteur, &Heap),
    call: impl Fn() -> Result<T>,
    undo: impl Fn(T),
) -> usize {
    let held = || {
        heap.trim(0).and(process.pool.trim(0)).unwrap();
        let usage = process.sim().usage();
        (usage.handles, usage.mappings, usage.nccl_records, usage.nccl_windows, heap.stats())
    };
    let (before, (outcome, rounds, _), mut failures) = (held(), saboteur.during(None, &call), 0);
    undo(outcome.unwrap());
    for (victim, round) in (0..process.size).flat_map(|victim| (0..rounds).map(move |round| (victim, round)))
    {
        for step in 0.. {
            assert_eq!(held(), before, "before step {step} after round {round} on rank {victim}");
            let (outcome, _, has_struck) =
                saboteur.during((process.rank == victim).then_some((round, step)), &call);
            if let Some(error) = process.same(outcome.map(&undo).err()) {
                assert!(
                    matches!(error, Error::RankFailed { rank, others: 0, .. } if rank == victim),
                    "{error}"
                );
                failures += 1;
            }
            if process.share(&[has_struck.into()])[victim] == [0] {
                break;
            }
        }
    }
    assert_eq!(held(), before);
    failures
}

#[test]
fn a_failure_at_any_step_is_agreed_and_undone() {
    for fabric in ["", "fabric"] {
        job(
            4,
            |rank| format!("{fabric},host={}", rank / 2),
            |process| {
                let ((saboteur, group), rank) = (Saboteur::with_group(process), process.rank);
                let (heap, counter) = (Heap::new(&group).unwrap(), Counter::default());
                let (row, column) = (
                    process.nccl_among(|it| it / 2 == rank / 2),
                    process.nccl_among(|it| it % 2 == rank % 2),
                );
                let (site, auto) = ((process, &saboteur, &heap), HandlePolicy::Auto);
                heap.add_window(&row).and(heap.add_registrar("first", counter.clone(), 0, auto)).unwrap();
                let mut failures = vec![fail_every_step(site, || heap.alloc::<u8>(40 * MIB), drop)];
                let _live = [KIB, 40 * MIB].map(|bytes| heap.alloc::<u8>(bytes).unwrap());
                let add = || heap.add_registrar("second", counter.clone(), 0, auto);
                failures.push(fail_every_step(site, add, |()| heap.remove_registrar("second").unwrap()));
                failures.push(fail_every_step(
                    site,
                    || heap.add_window(&column),
                    |()| heap.remove_window(&column).unwrap(),
                ));
                failures.push(fail_every_step(
                    site,
                    || heap.remove_window(&row),
                    |()| heap.add_window(&row).unwrap(),
                ));
                failures.push(fail_every_step(site, || heap.routes(&row), drop));
                assert!(failures.iter().all(|&count| count >= 4) && failures[0] >= 4 * 15, "{failures:?}");
                assert_eq!(counter.calls().live.len(), 2);
                heap.remove_registrar("first").unwrap();
            },
        );
    }
}

#[test]
fn a_free_that_fails_still_waits_for_its_work() {
    job(
        2,
        |_| String::new(),
        |process| {
            let (heap, stream) = (heap_of(process), stream_of(process));
            let mut failures = 0;
            for step in 0..12 {
                let buffer = heap.alloc::<u8>(32 * MIB).unwrap();
                let flag = flag_on(process, &stream);
                process.sim().fail_any(step);
                failures += usize::from(buffer.free_on(&stream).is_err());
                process.sim().clear_faults();
                let next = heap.alloc::<u8>(32 * MIB).unwrap();
                assert!(
                    flag.load(std::sync::atomic::Ordering::SeqCst) && heap.stats().chunks == 1,
                    "{next:?}"
                );
            }
            assert!(failures >= 3, "{failures}");
        },
    );
}
