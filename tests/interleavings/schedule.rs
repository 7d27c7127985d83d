//! Which thread runs when.

use std::sync::{Mutex, PoisonError};

use shuttle::scheduler::{Schedule, Scheduler, Task, TaskId};
use shuttle::{Config, FailurePersistence, Runner};

use crate::machine::Machine;

/// Runs a random thread for a burst of 1 to 511 steps, short ones as likely as long ones, or until it yields.
///
/// A reader takes a dozen steps and a writer hundreds. Choosing anew at each step would almost never stop the one
/// for the whole of the other.
struct Bursts {
    random: fastrand::Rng,
    schedules: u64,
    steps: u32,
}

impl Scheduler for Bursts {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.schedules = self.schedules.checked_sub(1)?;
        Some(Schedule::new(self.random.get_seed()))
    }

    fn next_task(
        &mut self,
        runnable: &[&Task],
        current: Option<TaskId>,
        is_yielding: bool,
    ) -> Option<TaskId> {
        if self.steps > 0 && !is_yielding && runnable.iter().any(|task| Some(task.id()) == current) {
            self.steps -= 1;
            return current;
        }
        let scale = self.random.u32(0..10);
        self.steps = self.random.u32(0..1 << scale);
        self.random.choice(runnable).map(|task| task.id())
    }

    fn next_u64(&mut self) -> u64 {
        self.random.u64(..)
    }
}

/// Runs a scenario under `SHUTTLE_SCHEDULES` seeded schedules, each on a new machine.
pub fn explore(scenario: fn(&Machine)) {
    /// The library's statics are made of shuttle's types, which only one real thread may use at a time.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let schedules = std::env::var("SHUTTLE_SCHEDULES").map_or(150, |text| text.parse().expect("a number"));
    let mut config = Config::new();
    (config.stack_size, config.silence_warnings) = (1 << 20, true);
    config.failure_persistence = FailurePersistence::None;
    let scheduler = Bursts { random: fastrand::Rng::with_seed(1), schedules, steps: 0 };
    Runner::new(scheduler, config).run(move || Machine::run(scenario));
}
