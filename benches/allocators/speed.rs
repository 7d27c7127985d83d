//! The timed workloads.

use std::ops::Range;

use anyhow::Result;
use dunnage::sys::Context;
use dunnage::{Device, Pool};

use crate::common::{Bound, Contender, MIB, Machine, Options, Table, Work, interleave};
use crate::contenders::{Allocator, BARE, BOUND, Bare, Empty, PEERS, Peer, Slots, Steps, stream};

pub const THREADS: usize = 8;

/// What one thread does, drawn before anything is timed.
struct Script {
    live: usize,
    /// Those that fill the slots, and then the ones that each replace the buffer in a random slot.
    steps: Steps<u32>,
    first_bytes: usize,
}

impl Script {
    fn new(seed: usize, live: usize, work: Work, size: impl Fn(&mut fastrand::Rng) -> u32) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let change = |step| (if step < live { step } else { random.usize(..live) } as u32, size(&mut random));
        let changes: Vec<_> = (0..live + work.total()).map(change).collect();
        let first_bytes = changes[..live].iter().map(|&(_, bytes)| bytes as usize).sum();
        Self { live, steps: Steps::new(live, changes), first_bytes }
    }

    /// Sizes are `(256..512) << (0..shifts)`.
    fn churn(seed: usize, live: usize, shifts: u32, work: Work) -> Self {
        Self::new(seed, live, work, |random| random.u32(256..512) << random.u32(..shifts))
    }

    fn lane<'a>(
        &'a self,
        context: &'a Context,
        allocator: impl Allocator + 'a,
    ) -> Result<impl FnMut(Range<usize>) -> Result<()> + Send + 'a> {
        let mut slots = Slots::new(allocator, &self.steps);
        slots.advance(self.live)?;
        Ok(move |steps: Range<usize>| {
            let _current = context.enter()?;
            slots.advance(steps.len())
        })
    }
}

/// A pool for each of our two kinds of stream.
struct Ours<'a> {
    device: &'a Device,
    bound: Pool,
    bare: Pool,
}

impl<'a> Ours<'a> {
    fn new(device: &'a Device) -> Result<Self> {
        Ok(Self { device, bound: Pool::new(device)?, bare: Pool::new(device)? })
    }

    /// Rows for both and for the empty loop, with a thread for each script.
    fn contenders<'b>(&'b self, suffix: &str, scripts: &'b [Script]) -> Vec<Contender<'b>> {
        let (context, threads) = (self.device.context(), scripts.len());
        vec![
            Contender::new(format!("{BOUND}{suffix}"), threads, |thread| {
                scripts[thread].lane(context, self.bound.bind(stream(self.device)?)?)
            }),
            Contender::new(format!("{BARE}{suffix}"), threads, |thread| {
                scripts[thread].lane(context, Bare(&self.bare, stream(self.device)?))
            }),
            Contender::new(format!("the empty loop{suffix}"), threads, |thread| {
                scripts[thread].lane(context, Empty)
            }),
        ]
    }

    fn chunks(&self) -> String {
        let [bound, bare] = [&self.bound, &self.bare].map(|pool| pool.stats().chunks_created);
        format!("chunks created: {bound} on bound streams, {bare} on bare handles")
    }
}

/// Runs the scripts through every allocator. `targets` are the speed-ups that our two rows must reach.
fn race(
    device: &Device,
    what: &str,
    work: Work,
    scripts: &[Script],
    targets: [Option<f64>; 2],
) -> Result<Table> {
    let context = device.context();
    let _current = context.enter()?;
    let mut table = Table::new(format!("ns per allocate + free, {what}"), &Machine::of(device)?);
    // Ample room, so that RMM never has to grow or defragment.
    let live: usize = scripts.iter().map(|script| script.first_bytes).sum();
    let peers = PEERS.map(|kind| Peer::new(kind, device, 3 * live + 1024 * MIB, scripts.len()));
    let ours = Ours::new(device)?;
    let mut contenders = ours.contenders("", scripts);
    for (kind, peer) in PEERS.iter().zip(&peers) {
        contenders.push(match peer {
            Ok(peer) => {
                table.note(format!("{}: {}", kind.name, peer.shim.version()?));
                Contender::new(kind.name, scripts.len(), |thread| {
                    scripts[thread].lane(context, peer.on(thread))
                })
            }
            Err(reason) => Contender::absent(kind.name, reason),
        });
    }
    interleave(&mut table, work, contenders);
    table.note(ours.chunks());

    let measured: Vec<_> =
        PEERS.iter().filter_map(|kind| Some((table.median(kind.name)?, kind.name))).collect();
    let fastest = measured.iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or("none", |&(_, name)| name);
    for (row, target) in [BOUND, BARE].into_iter().zip(targets) {
        let what = format!("{row}, times faster than the fastest of {} peers ({fastest})", measured.len());
        table.compare(what, table.ratio(fastest, row), target.map(Bound::AtLeast));
    }
    table.withhold_if_simulated();
    Ok(table)
}

pub fn one_size(options: &Options, device: &Device) -> Result<Table> {
    let work = Work { rounds: options.rounds(9), steps: options.scaled(40_000) };
    race(device, "one buffer of 1 MiB", work, &[Script::new(0, 1, work, |_| MIB as u32)], [Some(2.5), None])
}

pub fn churn(options: &Options, device: &Device) -> Result<Table> {
    let work = Work { rounds: options.rounds(9), steps: options.scaled(20_000) };
    let scripts = [Script::churn(0, options.scaled(1000), 14, work)];
    race(device, &format!("churn among {} buffers", scripts[0].live), work, &scripts, [Some(6.0), Some(1.5)])
}

pub fn threaded_churn(options: &Options, device: &Device) -> Result<Table> {
    let work = Work { rounds: options.rounds(7), steps: options.scaled(4_000) };
    let scripts: Vec<_> =
        (0..THREADS).map(|seed| Script::churn(seed, options.scaled(1000), 14, work)).collect();
    race(device, "on each of 8 threads with its own stream and buffers", work, &scripts, [Some(50.0), None])
}

pub fn live_buffers(options: &Options, device: &Device) -> Result<Table> {
    const FEW: &str = ", 1,000 live";
    const MANY: &str = ", 100,000 live";
    let _current = device.context().enter()?;
    let work = Work { rounds: options.rounds(9), steps: options.scaled(100_000) };
    let scripts = [1000, 100_000].map(|live| [Script::churn(0, options.scaled(live), 4, work)]);
    let (few, many) = (Ours::new(device)?, Ours::new(device)?);
    let mut contenders = few.contenders(FEW, &scripts[0]);
    contenders.extend(many.contenders(MANY, &scripts[1]));
    let mut table = Table::new("ns per allocate + free, churn of sizes under 4 KiB", &Machine::of(device)?);
    interleave(&mut table, work, contenders);
    for row in [BOUND, BARE] {
        let excess = table.excess(&format!("{row}{MANY}"), &format!("{row}{FEW}"));
        table.compare(format!("{row}, ns more at 100,000"), excess, Bound::AtMost(100.0));
    }
    table.withhold_if_simulated();
    Ok(table)
}
