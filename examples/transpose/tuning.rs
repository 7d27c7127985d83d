//! Choosing a route: no one is the fastest at every size and on every machine.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::ValueEnum;
use dunnage::Buffer;

use crate::STAGES;
use crate::grid::Complex;
use crate::plan::{Plan, Route};

/// A route is timed this often, after one run for NCCL's setup.
const TRIALS: usize = 3;

pub struct Tuner {
    asked: Option<Route>,
    is_simulated: bool,
    /// Rank 0 chooses for all.
    chosen: OnceLock<Route>,
}

fn name(route: Route) -> String {
    format!("{route:?}").to_lowercase()
}

/// The best time from X to Z and back.
fn time(plan: &mut Plan, route: Route, [input, output]: &mut [Buffer<Complex>; 2]) -> Result<Duration> {
    let mut once = || {
        plan.meet()?;
        let start = Instant::now();
        STAGES.iter().try_for_each(|&(from, to)| plan.transpose(route, (from, input), (to, output)))?;
        plan.meet().map(|()| start.elapsed())
    };
    once()?;
    (0..TRIALS).try_fold(Duration::MAX, |best, _| Ok(best.min(once()?)))
}

impl Tuner {
    pub fn new(asked: Option<Route>, is_simulated: bool) -> Self {
        Self { asked, is_simulated, chosen: OnceLock::new() }
    }

    /// Every rank calls this, and gets the same route. It overwrites the pencils.
    pub fn choose(&self, plan: &mut Plan, rank: usize, pencils: &mut [Buffer<Complex>; 2]) -> Result<Route> {
        if let Some(route) = self.asked {
            return match plan.why_not(route) {
                Some(cause) => bail!("the route {} is closed: {cause}", name(route)),
                None => Ok(route),
            };
        }
        let mut table = Vec::new();
        for &route in Route::value_variants() {
            table.push(match plan.why_not(route).map(String::from) {
                Some(cause) => (route, Err(cause)),
                None if self.is_simulated => (route, Ok(Duration::ZERO)),
                None => (route, Ok(time(plan, route, pencils)?)),
            });
        }
        if rank == 0 {
            self.chosen.get_or_init(|| self.show(&table));
        }
        Ok(*self.chosen.wait())
    }

    fn show(&self, table: &[(Route, Result<Duration, String>)]) -> Route {
        println!("route     there and back, with packing");
        for (route, outcome) in table {
            match outcome {
                Ok(_) if self.is_simulated => println!("{:<9} open", name(*route)),
                Ok(time) => println!("{:<9} {:.2} ms", name(*route), time.as_secs_f64() * 1e3),
                Err(cause) => println!("{:<9} closed: {cause}", name(*route)),
            }
        }
        let open = table.iter().filter_map(|(route, outcome)| Some((*route, outcome.as_ref().ok()?)));
        let fastest = open.min_by_key(|&(_, time)| time).map_or(Route::Send, |(route, _)| route);
        println!("Taking {}, the {}.", name(fastest), if self.is_simulated { "first" } else { "fastest" });
        fastest
    }
}
