//! The timed lookups: random 4 KiB slices of regions that are all registered.

use std::hint::black_box;
use std::ops::Range;

use anyhow::{Result, ensure};
use dunnage::{Registrar, Runtime};

use crate::common::{Bound, Contender, Machine, Options, Table, Work, interleave, simulated};
use crate::regions::{REGION, Regions};
use crate::ucx::Ucx;

const SLICE: usize = 4096;
const RCACHE: &str = "UCX rcache";
const OURS: &str = "dunnage";
const SIMULATED_REGIONS: &str =
    "The regions are the simulator's, which a hit never calls: these are the CPU's figures.";

#[derive(Clone, Copy)]
pub enum Lookup {
    Acquire,
    Classify,
}

/// The addresses that each thread looks up, drawn before anything is timed.
struct Probes(Vec<Vec<usize>>);

impl Probes {
    fn new(bases: &[usize], threads: usize, work: Work) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let mut slice = || bases[random.usize(..bases.len())] + SLICE * random.usize(..REGION / SLICE);
        Self((0..threads).map(|_| (0..work.total()).map(|_| slice()).collect()).collect())
    }

    fn contender<'a>(
        &'a self,
        name: &str,
        threads: usize,
        look_up: impl Fn(&[usize]) -> Result<()> + Copy + Send + 'a,
    ) -> Contender<'a> {
        Contender::new(name, threads, |thread| Ok(move |steps: Range<usize>| look_up(&self.0[thread][steps])))
    }
}

fn acquire_release(registrar: &Registrar, addresses: &[usize]) -> Result<()> {
    for &address in addresses {
        black_box(registrar.acquire(address, SLICE)?.handle());
    }
    Ok(())
}

fn classify(runtime: &Runtime, addresses: &[usize]) -> Result<()> {
    for &address in addresses {
        black_box(&runtime.classify(address)?);
    }
    Ok(())
}

fn work(options: &Options) -> Work {
    Work { rounds: options.rounds(21), steps: options.scaled(200_000) }
}

/// Runs the contenders, and makes sure that what was timed of ours were hits.
fn race(title: String, regions: &Regions, work: Work, contenders: Vec<Contender<'_>>) -> Result<Table> {
    let mut table = Table::new(title, &Machine::of(&regions.device)?);
    interleave(&mut table, work, contenders);
    let (made, count) = (regions.registrations.get(), regions.bases.len());
    ensure!(made == count, "{count} regions took {made} registrations");
    Ok(table)
}

pub fn beside_ucx(
    options: &Options,
    lookup: Lookup,
    count: usize,
    threads: usize,
    target: Bound,
) -> Result<Table> {
    let (runtime, work) = (simulated()?, work(options));
    let regions = Regions::owned(&runtime, count)?;
    let probes = Probes::new(&regions.bases, threads, work);
    let ucx = Ucx::new(&regions.bases, REGION);
    let (what, theirs) = match lookup {
        Lookup::Acquire => ("acquire + release", RCACHE),
        Lookup::Classify => ("classification", "UCX memtype cache"),
    };
    let contenders = vec![
        probes.contender(OURS, threads, |addresses| match lookup {
            Lookup::Acquire => acquire_release(&regions.registrar, addresses),
            Lookup::Classify => classify(&runtime, addresses),
        }),
        match &ucx {
            Ok(ucx) => probes.contender(theirs, threads, move |addresses| match lookup {
                Lookup::Acquire => ucx.acquire_release(addresses, SLICE),
                Lookup::Classify => ucx.classify(addresses),
            }),
            Err(reason) => Contender::absent(theirs, reason),
        },
    ];
    let title = format!("ns per {what} on each of {threads} thread(s), among {count} owned region(s)");
    let mut table = race(title, &regions, work, contenders)?;
    table.compare("times faster than UCX", table.ratio(theirs, OURS), target);
    if let Ok(ucx) = &ucx {
        ucx.check_regions()?;
        table.note(format!("UCX {}", ucx.version));
    }
    table.note(SIMULATED_REGIONS);
    Ok(table)
}

pub fn scaling(options: &Options, threads: usize) -> Result<Table> {
    let (runtime, work) = (simulated()?, work(options));
    let regions = Regions::owned(&runtime, options.scaled(1000))?;
    let probes = Probes::new(&regions.bases, threads, work);
    let (one, many) = ("1 thread", &format!("{threads} threads"));
    let look_up = |addresses: &[usize]| acquire_release(&regions.registrar, addresses);
    let contenders = vec![probes.contender(one, 1, look_up), probes.contender(many, threads, look_up)];
    let title =
        format!("ns per acquire + release on each thread, among {} owned regions", regions.bases.len());
    let mut table = race(title, &regions, work, contenders)?;
    table.compare(format!("{many} over {one}"), table.ratio(many, one), Bound::AtMost(1.5));
    table.note(SIMULATED_REGIONS);
    Ok(table)
}

pub fn foreign(options: &Options, runtime: &Runtime, count: usize) -> Result<Table> {
    const QUERY: &str = "the buffer-id query alone";
    let work = Work { rounds: options.rounds(201), steps: options.scaled(5_000) };
    let regions = Regions::foreign(runtime, count)?;
    regions.register()?;
    let _current = regions.device.context().enter()?;
    let (probes, cuda) = (Probes::new(&regions.bases, 1, work), &**runtime.cuda());
    let ucx = Ucx::new(&regions.bases, REGION);
    let contenders = vec![
        probes.contender(OURS, 1, |addresses| acquire_release(&regions.registrar, addresses)),
        match &ucx {
            Ok(ucx) => probes.contender(RCACHE, 1, move |addresses| ucx.acquire_release(addresses, SLICE)),
            Err(reason) => Contender::absent(RCACHE, reason),
        },
        probes.contender(QUERY, 1, |addresses| {
            for &address in addresses {
                black_box(cuda.buffer_id(address)?);
            }
            Ok(())
        }),
    ];
    let title = format!("ns per validated acquire + release, among {count} cuMemAlloc region(s)");
    let mut table = race(title, &regions, work, contenders)?;
    table.compare("ns more than the query", table.excess(OURS, QUERY), Bound::AtMost(30.0));
    table.compare("times faster than UCX", table.ratio(RCACHE, OURS), None);
    ucx.iter().try_for_each(Ucx::check_regions)?;
    table.withhold_if_simulated();
    Ok(table)
}
