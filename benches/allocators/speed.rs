//! The timed workloads.
//!
//! | table | workload |
//! |---|---|
//! | `profile` | The driver calls that a stream-ordered allocation is built from. |
//! | `one-size` | Frees and allocates one buffer of 1 MiB. |
//! | `churn-1-thread` | Replaces a random one of 1,000 live buffers. Sizes are `(256..512) << (0..14)`. |
//! | `churn-8-threads` | The same on each of 8 threads, with one allocator and a stream each. |
//! | `hand-over-random` | The same on one thread and 16 streams. A random stream allocates, and a random other one frees. |
//! | `hand-over-ring` | One buffer of 1 MiB on a ring of 16 streams. Stream n allocates, n + 1 frees, and n - 1 allocates next. |
//! | `live-buffers` | Churn of sizes `(256..512) << (0..4)`, among 1,000 and among 100,000 buffers, from Rust. |
//!
//! No GPU work is queued on the buffers, so no event orders a freeing stream after the allocating one, for any
//! contender. Peers and libraries cost the loop one indirect call each way, and the loop's own cost is a row that is
//! not subtracted.
//!
//! | peer | how it is set up | a free in the order of another stream |
//! |---|---|---|
//! | PyTorch | Called by `raw_alloc_with_stream` and `raw_delete`. | `recordStream` and then the free, as for a tensor. It records an event, and the block goes back to the allocating stream once that has finished. |
//! | `cudaMallocAsync` | The release threshold is at the maximum. | `cudaFreeAsync` takes the stream. |
//! | RMM pool | It reserves three times the live bytes plus 1 GiB ahead. | `deallocate` takes the stream. It records an event, and the block joins that stream's free list. |
//! | RMM arena | The same. | `deallocate` takes the stream. It waits on the host for that stream, which is idle here, and then searches the other arenas under an exclusive lock. |

use anyhow::Result;
use dunnage::Device;

use crate::allocator::{Allocator, Empty, Streams};
use crate::common::{Bound, Contender, MIB, Machine, Options, Table, Work, interleave};
use crate::ours::{Build, KINDS};
use crate::peers::{MALLOC_ASYNC, Peer, PeerKind, RMM_ARENA, RMM_POOL, TORCH};
use crate::script::{Script, any_size};

pub const THREADS: u8 = 8;
/// How many streams buffers are handed over among.
const STREAMS: u8 = 16;
const PEERS: [PeerKind; 4] = [TORCH, MALLOC_ASYNC, RMM_POOL, RMM_ARENA];
const EMPTY: &str = "the empty loop";
/// How much longer than another library the first may take.
const REGRESSION: f64 = 1.15;

pub struct Speed<'a> {
    pub options: &'a Options,
    pub device: &'a Device,
    pub libraries: &'a [Build],
}

/// A row with a thread for each script.
fn contender<'a>(
    name: &str,
    device: &'a Device,
    scripts: &'a [Script],
    allocator: &'a dyn Allocator,
) -> Contender<'a> {
    Contender::new(name, scripts.len(), |thread| scripts[thread].lane(device.context(), allocator))
}

impl Speed<'_> {
    fn work(&self, rounds: usize, steps: usize) -> Work {
        Work { rounds: self.options.rounds(rounds), steps: self.options.scaled(steps) }
    }

    /// A pool for each kind of stream, with its row's name.
    fn pools<'b>(&self, build: &'b Build, streams: u8) -> Result<Vec<(String, Box<dyn Allocator + 'b>)>> {
        let pool = |kind| {
            let streams = Streams::new(self.device, streams.into())?;
            Ok((build.row(kind), build.pool(self.device, kind, streams, None)?))
        };
        KINDS.into_iter().map(pool).collect()
    }

    /// Runs the scripts through every allocator. `targets` are the speed-ups that the first library must reach on bound
    /// and on bare streams.
    fn race(
        &self,
        what: &str,
        work: Work,
        scripts: &[Script],
        streams: u8,
        targets: [f64; 2],
    ) -> Result<Table> {
        let (device, rust) = (self.device, Build::rust());
        let _current = device.context().enter()?;
        let mut table = Table::new(format!("ns per allocate + free, {what}"), &Machine::of(device)?);
        // Ample room, so that RMM never has to grow or defragment.
        let capacity = 3 * scripts.iter().map(Script::first_bytes).sum::<usize>() + 1024 * MIB;
        let peers =
            PEERS.map(|kind| Peer::new(kind, device, capacity, Streams::new(device, streams.into())?));
        let mut pools = Vec::new();
        for build in self.libraries.iter().chain([&rust]) {
            table.note(build.origin());
            pools.extend(self.pools(build, streams)?);
        }
        let mut contenders: Vec<_> =
            pools.iter().map(|(row, pool)| contender(row, device, scripts, &**pool)).collect();
        contenders.push(contender(EMPTY, device, scripts, &Empty));
        for (kind, peer) in PEERS.iter().zip(&peers) {
            contenders.push(match peer {
                Ok(peer) => {
                    table.note(format!("{}: {}", kind.name, peer.shim.version()?));
                    contender(kind.name, device, scripts, peer)
                }
                Err(reason) => Contender::absent(kind.name, reason),
            });
        }
        interleave(&mut table, work, contenders);
        let chunks = pools.iter().map(|(_, pool)| Ok(pool.taken()?.chunks.unwrap_or(0).to_string()));
        table.note(format!("chunks made, row by row: {}", chunks.collect::<Result<Vec<_>>>()?.join(", ")));
        self.judge(&mut table, &rust, targets);
        table.withhold_if_simulated();
        Ok(table)
    }

    fn judge(&self, table: &mut Table, rust: &Build, targets: [f64; 2]) {
        let measured: Vec<_> =
            PEERS.iter().filter_map(|kind| Some((table.median(kind.name)?, kind.name))).collect();
        let fastest = measured.iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or("none", |&(_, name)| name);
        let against_peers = |table: &mut Table, row: String, target: Option<Bound>| {
            let what =
                format!("{row}, times faster than the fastest of {} peers ({fastest})", measured.len());
            table.compare(what, table.ratio(fastest, &row), target);
        };
        if let [first, others @ ..] = self.libraries {
            for (kind, target) in KINDS.into_iter().zip(targets) {
                let row = first.row(kind);
                against_peers(table, row.clone(), Some(Bound::AtLeast(target)));
                for other in others {
                    let (what, ratio) =
                        (format!("{row}, over {}", other.name()), table.ratio(&row, &other.row(kind)));
                    table.compare(what, ratio, Bound::AtMost(REGRESSION));
                }
            }
        } else {
            table.note("The targets are for the C library. Name it with --library.");
        }
        KINDS.into_iter().for_each(|kind| against_peers(table, rust.row(kind), None));
    }

    pub fn one_size(&self) -> Result<Table> {
        let work = self.work(9, 40_000);
        let script = Script::new(0, 1, work, |_| MIB as u32, |_, _| [0; 2]);
        self.race("one buffer of 1 MiB", work, &[script], 1, [2.2, 1.1])
    }

    pub fn churn(&self) -> Result<Table> {
        let (work, live) = (self.work(9, 20_000), self.options.scaled(1000));
        self.race(
            &format!("churn among {live} buffers"),
            work,
            &[Script::churn(0, live, 14, work)],
            1,
            [6.5, 4.0],
        )
    }

    pub fn threaded_churn(&self) -> Result<Table> {
        let (work, live) = (self.work(15, 4_000), self.options.scaled(1000));
        let scripts: Vec<_> = (0..THREADS).map(|stream| Script::churn(stream, live, 14, work)).collect();
        self.race(
            "on each of 8 threads with its own stream and buffers",
            work,
            &scripts,
            THREADS,
            [70.0, 40.0],
        )
    }

    pub fn hand_over_churn(&self) -> Result<Table> {
        let (work, live) = (self.work(7, 4_000), self.options.scaled(1000));
        let script = Script::new(
            0,
            live,
            work,
            |random| any_size(random, 14),
            |random, old| [(old + random.u8(1..STREAMS)) % STREAMS, random.u8(..STREAMS)],
        );
        let what = format!("churn among {live} buffers, each freed on another of {STREAMS} streams");
        self.race(&what, work, &[script], STREAMS, [1.5; 2])
    }

    pub fn hand_over_ring(&self) -> Result<Table> {
        let work = self.work(7, 4_000);
        // The stream before allocates next. If the one that has just freed did, it would only take its own block back.
        let streams = |_: &mut _, old| [1, STREAMS - 1].map(|ahead| (old + ahead) % STREAMS);
        let script = Script::new(0, 1, work, |_| MIB as u32, streams);
        let what = format!("one buffer of 1 MiB, freed on the next of {STREAMS} streams");
        self.race(&what, work, &[script], STREAMS, [1.5; 2])
    }

    pub fn live_buffers(&self) -> Result<Table> {
        const SUFFIXES: [&str; 2] = [", 1,000 live", ", 100,000 live"];
        let (device, rust, work) = (self.device, Build::rust(), self.work(9, 100_000));
        let _current = device.context().enter()?;
        let scripts = [1000, 100_000].map(|live| [Script::churn(0, self.options.scaled(live), 4, work)]);
        let pools = [self.pools(&rust, 1)?, self.pools(&rust, 1)?];
        let mut contenders = Vec::new();
        for ((suffix, scripts), pools) in SUFFIXES.iter().zip(&scripts).zip(&pools) {
            let row =
                |name: &str, allocator| contender(&format!("{name}{suffix}"), device, scripts, allocator);
            contenders.extend(pools.iter().map(|(name, pool)| row(name, &**pool)));
            contenders.push(row(EMPTY, &Empty));
        }
        let mut table =
            Table::new("ns per allocate + free, churn of sizes under 4 KiB", &Machine::of(device)?);
        interleave(&mut table, work, contenders);
        for row in KINDS.map(|kind| rust.row(kind)) {
            let [few, many] = SUFFIXES.map(|suffix| format!("{row}{suffix}"));
            table.compare(
                format!("{row}, ns more at 100,000"),
                table.excess(&many, &few),
                Bound::AtMost(100.0),
            );
        }
        table.withhold_if_simulated();
        Ok(table)
    }
}
