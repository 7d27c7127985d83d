//! What hooks add to calls that do not concern dunnage, and what trusting them takes off a hit.
//!
//! CUPTI cannot be bypassed, so with it all rounds without hooks are timed first.

#[path = "../common/mod.rs"]
mod common;
mod driver;

use std::hint::black_box;
use std::ops::Range;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use dunnage::sys::Stream;
use dunnage::{AllocOptions, HookSource, Pool, Registrar, Runtime};

use common::{Bound, Contender, MIB, Machine, Options, Report, Table, Work, counting_registrar, interleave};
use driver::Functions;

const REGION: usize = 2 * MIB;
const BARE: &str = "without hooks";
const HOOKED: &str = "with hooks";

/// Times the free hooks. It needs a GPU. Run it under `dunnage run`, or else it switches CUPTI on.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

type Step<'a> = &'a (dyn Fn(&Functions) -> bool + Sync);

struct Bench<'a> {
    options: &'a Options,
    runtime: Runtime,
    registrar: Registrar,
    /// Registered regions of each origin, which also fill the index that a free is looked up in.
    owned: Vec<dunnage::Buffer<u8>>,
    foreign: Vec<usize>,
    /// Memory between those that dunnage has never seen.
    untracked: Vec<usize>,
}

impl<'a> Bench<'a> {
    fn new(options: &'a Options) -> Result<Self> {
        let runtime = options.runtime()?;
        ensure!(!runtime.cuda().is_simulated(), "it times the real driver's functions");
        let (device, (registrar, _)) = (runtime.device(0)?, counting_registrar(&runtime)?);
        let (pool, _current) = (Pool::new(&device)?, device.context().enter()?);
        let (mut owned, mut foreign, mut untracked) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..options.scaled(1000) {
            let buffer = pool.alloc_with::<u8>(REGION, &AllocOptions::new().dedicated(true))?;
            let address = runtime.cuda().alloc(REGION)?;
            drop((registrar.acquire(buffer.address(), 1)?, registrar.acquire(address, 1)?));
            owned.push(buffer);
            foreign.push(address);
            untracked.push(runtime.cuda().alloc(REGION)?);
        }
        Ok(Self { options, runtime, registrar, owned, foreign, untracked })
    }

    fn work(&self, steps: usize) -> Work {
        Work { rounds: self.options.rounds(201), steps: self.options.scaled(steps) }
    }

    fn time(&self, table: &mut Table, step: Step<'_>, rows: &[(&str, &Functions)]) {
        let contender = |&(name, functions): &(&str, &'_ Functions)| {
            let functions = *functions;
            Contender::new(name, 1, move |_| {
                Ok(move |mut steps: Range<usize>| {
                    ensure!(steps.all(|_| step(&functions)), "the driver gave another result");
                    Ok(())
                })
            })
        };
        interleave(table, self.work(1_000), rows.iter().map(contender).collect());
    }

    fn hits(&self) -> Result<Table> {
        let device = self.runtime.device(0)?;
        let title = format!("ns per acquire + release, among {} regions of each origin", self.foreign.len());
        let (mut table, work) = (Table::new(title, &Machine::of(&device)?), self.work(20_000));
        let owned: Vec<_> = self.owned.iter().map(|buffer| buffer.address()).collect();
        let contender = |name: &str, bases: &[usize]| {
            let mut random = fastrand::Rng::with_seed(0);
            let probes: Vec<_> =
                (0..1 << 16).map(|_| bases[random.usize(..bases.len())] + random.usize(..MIB)).collect();
            Contender::new(name, 1, |_| {
                let (probes, registrar) = (probes.clone(), &self.registrar);
                Ok(move |steps: Range<usize>| {
                    for step in steps {
                        black_box(registrar.acquire(probes[step % (1 << 16)], 4096)?.handle());
                    }
                    Ok(())
                })
            })
        };
        interleave(&mut table, work, vec![contender("foreign, checked", &self.foreign)]);
        self.runtime.use_cupti()?;
        device.trust_hooks()?;
        interleave(
            &mut table,
            work,
            vec![contender("foreign, trusted", &self.foreign), contender("owned", &owned)],
        );
        table.compare("trusted over owned", table.ratio("foreign, trusted", "owned"), Bound::AtMost(1.1));
        Ok(table)
    }
}

/// A call's time with and without hooks. The preloaded library can be bypassed, so the two take turns. CUPTI cannot,
/// so all that is without it is timed first.
fn calls(bench: &Bench<'_>) -> Result<Vec<(&'static str, Table)>> {
    let device = bench.runtime.device(0)?;
    let (_current, stream) = (device.context().enter()?, Stream::new(device.context())?);
    let (bare, hooked) = (Functions::bare()?, Functions::as_the_runtime_finds_them()?);
    let (known, turn) = (bench.foreign[0], std::sync::atomic::AtomicUsize::new(0));
    let inside_untracked = || {
        let step = turn.load(std::sync::atomic::Ordering::Relaxed);
        turn.store(step + 1, std::sync::atomic::Ordering::Relaxed);
        bench.untracked[step % bench.untracked.len()] + 512
    };
    let (more, same) = (Bound::AtMost(50.0), Bound::AtMost(5.0));
    let cases: [(_, _, Step<'_>, _); 3] = [
        (
            "free-async",
            "cuMemAllocAsync + cuMemFreeAsync of untracked memory",
            &|it| it.churn(stream.raw()),
            more,
        ),
        (
            "free-refused",
            "cuMemFree inside untracked memory, which fails quickly",
            &|it| it.is_refused(inside_untracked()),
            more,
        ),
        ("other-call", "cuPointerGetAttribute", &|it| it.has_id(known), same),
    ];
    let machine = Machine::of(&device)?;
    let mut tables: Vec<_> =
        cases.iter().map(|case| Table::new(format!("ns per {}", case.1), &machine)).collect();
    let preloaded = bench.runtime.hooks().source == Some(HookSource::Preload);
    let rows = [(BARE, &bare), (HOOKED, &hooked)];
    let (first, later) = rows.split_at(if preloaded { 0 } else { 1 });
    tables.iter_mut().zip(&cases).for_each(|(table, case)| bench.time(table, case.2, first));
    bench.runtime.use_cupti()?;
    let source = device.test_hooks()?;
    for (table, case) in tables.iter_mut().zip(&cases) {
        bench.time(table, case.2, later);
        table.compare("ns more", table.excess(HOOKED, BARE), case.3);
        table.note(format!("The source is {source}."));
    }
    Ok(cases.iter().map(|case| case.0).zip(tables).collect())
}

fn main() -> Result<ExitCode> {
    let Arguments { options } = Arguments::parse();
    let mut report = Report::new("hooks", &options)?;
    let bench = Bench::new(&options);
    match &bench {
        Ok(bench) => {
            for (name, table) in calls(bench).context("timing the driver's calls")? {
                report.table(name, Ok(()), |()| Ok(table))?;
            }
        }
        Err(reason) => report.table("frees", Err::<(), _>(reason), |()| unreachable!("it is skipped"))?,
    }
    report.table("trusted-hit", bench.as_ref(), Bench::hits)?;
    Ok(report.finish())
}
