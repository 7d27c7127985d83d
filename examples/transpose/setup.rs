//! The command line, and the choice of a machine and a decomposition.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, anyhow, ensure};
use dunnage::Runtime;
use dunnage::sim::{Profile, Sim};

use crate::bindings::{nccl_version, ranks};
use crate::grid::Decomposition;
use crate::plan::Route;

/// Each rank is a thread.
const MOST_SIMULATED_RANKS: usize = 64;

/// Transposes a 3-D grid from X to Y to Z pencils and back through NCCL, and checks every element.
#[derive(clap::Parser)]
#[command(name = "transpose")]
pub struct Arguments {
    /// The points along x, y and z [default: 256x256x256, or 50x45x35 on the simulator]
    #[arg(long, value_name = "XxYxZ", value_parser = sides::<3>)]
    grid: Option<[usize; 3]>,
    /// The process grid [default: a rank for each GPU, or two on a single one; 2x2 on the simulator]
    #[arg(long, value_name = "ROWSxCOLUMNS", value_parser = sides::<2>)]
    ranks: Option<[usize; 2]>,
    /// How the blocks are exchanged [default: the fastest of those that are open]
    #[arg(long)]
    route: Option<Route>,
    /// Use the simulator even if there is a GPU
    #[arg(long)]
    simulator: bool,
}

fn sides<const N: usize>(text: &str) -> Result<[usize; N], String> {
    let sides: Option<Vec<_>> =
        text.split('x').map(|side| side.parse().ok().map(NonZeroUsize::get)).collect();
    sides
        .and_then(|sides| sides.try_into().ok())
        .ok_or(format!("expected {N} numbers above zero, joined by x"))
}

/// What to run, and on what.
pub struct Setup {
    pub runtime: Runtime,
    /// The simulator behind the runtime, if this program made one.
    pub sim: Option<Sim>,
    pub grid: Decomposition,
    pub route: Option<Route>,
}

impl Arguments {
    /// Settles what was left open, and says what it will run on.
    pub fn choose(self) -> Result<Setup> {
        let installed = if self.simulator { Err(anyhow!("--simulator was given")) } else { installed() };
        let (runtime, sim, ranks) = match installed {
            Ok(runtime) => (runtime.clone(), None, self.ranks.map_or_else(|| ranks_for(runtime), Ok)?),
            Err(reason) => {
                println!("Not using a GPU: {reason}");
                let ranks = self.ranks.unwrap_or([2, 2]);
                let sim = simulated(ranks)?;
                (Runtime::new(sim.clone())?, Some(sim), ranks)
            }
        };
        let simulator = runtime.is_simulated();
        let decomposition =
            Decomposition::new(self.grid.unwrap_or(if simulator { [50, 45, 35] } else { [256; 3] }), ranks)?;
        ranks::check_room(&runtime, decomposition.ranks()).context("choose fewer ranks with --ranks")?;
        if simulator {
            println!("Running on the simulator, in host memory, so nothing is timed.");
        } else {
            let (gpus, card) =
                (runtime.device_count()?.min(decomposition.ranks()), runtime.device(0)?.name()?);
            println!("Running on {gpus} {card} with NCCL {}.", nccl_version(&runtime)?);
        }
        Ok(Setup { runtime, sim, grid: decomposition, route: self.route })
    }
}

fn installed() -> Result<&'static Runtime> {
    let runtime = Runtime::system()?;
    nccl_version(runtime)?;
    Ok(runtime)
}

/// Two ranks share each simulated GPU, which is the harder case.
fn simulated([rows, columns]: [usize; 2]) -> Result<Sim> {
    let ranks = rows.saturating_mul(columns);
    ensure!(ranks <= MOST_SIMULATED_RANKS, "this example simulates at most {MOST_SIMULATED_RANKS} ranks");
    Ok(Sim::new(Profile::default().with(|profile| profile.devices = ranks.div_ceil(2))))
}

/// The squarest process grid with a rank for each GPU. A single GPU gets two ranks if NCCL allows that.
fn ranks_for(runtime: &Runtime) -> Result<[usize; 2]> {
    let ranks = runtime.device_count()?.max(2);
    if let Err(reason) = ranks::check_room(runtime, ranks) {
        println!("Using one rank, which sends only to itself: {reason}.");
        return Ok([1, 1]);
    }
    let rows = (1..=ranks.isqrt()).rfind(|&rows| ranks.is_multiple_of(rows)).unwrap_or(1);
    Ok([rows, ranks / rows])
}
