//! How much memory each allocator reserves for the same buffers.
//!
//! Each figure is the most bytes that an allocator has reserved, by its own count, over the most that were live. Each
//! replay starts from nothing, on one stream, with default options. The peers are PyTorch with and without expandable
//! segments, and `cudaMallocAsync`. Without a GPU the Rust crate runs on a simulated device of 80 GiB, and the table
//! says so.
//!
//! | table | workload |
//! |---|---|
//! | `memory-trace-NAME` | A trace: with an idle stream, with the host 500 and 1,000 events ahead, with it a whole replay ahead, and under a limit of 1.10 times the peak. |
//! | `memory-steps` | Five steps that each allocate 45% of the device in buffers of 256 MiB and free it: with an idle stream, and with the host a whole replay ahead. |
//! | `memory-capture-equal` | 1,000 temporaries of 1/640 of the device in one capture, each written to and freed before the next. The graph is launched once. The only peer is `cudaMallocAsync`. |
//! | `memory-capture-random` | The same with sizes drawn evenly up to that. |
//!
//! The host gets ahead by gates: host functions on the stream, each of which holds up all later work until the
//! benchmark opens it. One is queued every 100 events and opened 600 or 1,100 events later, or a single one stays shut
//! for the whole replay. A gate gives way by itself after 2 seconds, or on the simulator when anything waits for it.
//! The table then notes that the host was held up, and that row gets no verdict.

use anyhow::Result;
use dunnage::Device;
use dunnage::sys::Stream;
use dunnage::sys::cuda::abi;

use crate::allocator::{Allocator, Streams, Taken};
use crate::backlog::Backlog;
use crate::common::{Bound, MIB, Machine, Table};
use crate::ours::{Build, KINDS};
use crate::peers::{MALLOC_ASYNC, Peer, PeerKind, TORCH, TORCH_EXPANDABLE};
use crate::trace::Trace;

const PEERS: [PeerKind; 3] = [TORCH, TORCH_EXPANDABLE, MALLOC_ASYNC];
/// A byte limit, over the peak of live bytes.
const LIMIT: f64 = 1.10;
/// The events from one gate to the next.
const STRIDE: usize = 100;

/// Where the stream's work is while the host replays a trace.
#[derive(Clone, Copy, PartialEq)]
enum Pace {
    /// It has none.
    Level,
    /// This many events behind, and up to [`STRIDE`] more.
    Behind(usize),
    /// None of it runs until the replay is over.
    Held,
    /// In a capture, whose graph is launched afterwards.
    Captured,
}

impl Pace {
    fn suffix(self) -> String {
        match self {
            Self::Level | Self::Captured => String::new(),
            Self::Behind(events) => format!(", {events} events ahead"),
            Self::Held => ", a whole replay ahead".into(),
        }
    }
}

/// One way to replay a trace.
#[derive(Clone, Copy)]
struct Replay<'a> {
    trace: &'a Trace,
    pace: Pace,
    /// Chunks that are made in this many first events are not counted.
    settling: usize,
    /// Peers have none.
    limit: Option<usize>,
}

struct Outcome {
    taken: Taken,
    /// Whether the stream stayed as far behind as it was meant to.
    kept_pace: bool,
}

impl<'a> Replay<'a> {
    fn new(trace: &'a Trace, pace: Pace) -> Self {
        Self { trace, pace, settling: 0, limit: None }
    }

    fn row(self, allocator: &str) -> String {
        let limit = self.limit.map(|_| format!(", limit {LIMIT:.2}")).unwrap_or_default();
        format!("{allocator}{}{limit}", self.pace.suffix())
    }

    fn run(self, device: &Device, allocator: &dyn Allocator, stream: &Stream) -> Result<Outcome> {
        if self.pace == Pace::Captured {
            return Ok(Outcome { taken: self.captured(device, allocator, stream)?, kept_pace: true });
        }
        let (mut backlog, mut settled) = (Backlog::new(device.context(), stream), 0);
        if self.pace != Pace::Level {
            backlog.extend(1)?;
        }
        self.trace.replay(allocator, |done, _| {
            if done == self.settling {
                settled = allocator.taken()?.chunks.unwrap_or(0);
            }
            match self.pace {
                Pace::Behind(events) if done.is_multiple_of(STRIDE) => backlog.extend(events / STRIDE + 1),
                _ => Ok(()),
            }
        })?;
        let (kept_pace, mut taken) = (backlog.finish()?, allocator.taken()?);
        taken.chunks = taken.chunks.map(|chunks| chunks - settled);
        Ok(Outcome { taken, kept_pace })
    }

    /// Captures the replay with a fill of each buffer's first byte, and launches that once.
    fn captured(self, device: &Device, allocator: &dyn Allocator, stream: &Stream) -> Result<Taken> {
        let (cuda, raw) = (device.context().cuda(), stream.raw());
        // SAFETY: the stream is borrowed, each buffer is live when its fill is captured, and the graph and its
        // executable are ours and are destroyed once.
        unsafe {
            cuda.begin_capture(raw, abi::MODE_GLOBAL)?;
            let replayed = self.trace.replay(allocator, |_, address| {
                Ok(address.map_or(Ok(()), |address| cuda.fill_async(address, 1, 1, raw))?)
            });
            let graph = match cuda.end_capture(raw) {
                Ok(graph) => graph,
                Err(error) => return replayed.and(Err(error.into())),
            };
            let taken = replayed.and_then(|()| {
                let executable = cuda.graph_instantiate(graph)?;
                let launched = cuda.graph_launch(executable, raw).and_then(|()| cuda.stream_synchronize(raw));
                let taken = launched.map_err(Into::into).and_then(|()| allocator.taken());
                cuda.graph_exec_destroy(executable)?;
                taken
            });
            cuda.graph_destroy(graph)?;
            if !cuda.is_simulated() {
                // The driver ends a graph on a thread of its own, and only then can a pool give its memory back.
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            taken
        }
    }

    /// Adds the row, and gives what was taken unless that was at another pace than was meant.
    fn record(self, table: &mut Table, row: &str, outcome: &Outcome) -> Option<Taken> {
        table.row(row, vec![outcome.taken.peak_bytes as f64 / self.trace.peak_live as f64]);
        if !outcome.kept_pace {
            table.note(format!("{row}: the host was held up, and the stream caught up with it"));
        }
        outcome.kept_pace.then_some(outcome.taken)
    }
}

/// The first build's figures for one kind of stream. They are missing if the replay failed or lost its pace.
struct Judged {
    row: String,
    peak: Option<f64>,
    chunks: Option<f64>,
}

pub struct Memory<'a> {
    pub device: &'a Device,
    /// The first is judged.
    pub builds: &'a [Build],
}

impl Memory<'_> {
    fn table(&self, what: &str, trace: &Trace) -> Result<Table> {
        let (buffers, mib) = (trace.sizes.len(), trace.peak_live / MIB);
        let title =
            format!("peak reserved over peak live bytes, {what} ({buffers} buffers, {mib} MiB at the peak)");
        let mut table = Table::new(title, &Machine::of(self.device)?);
        self.builds.iter().for_each(|build| table.note(build.origin()));
        Ok(table)
    }

    /// Adds a row for each of these peers, and for each build and kind of stream. Each starts with nothing.
    fn rows(&self, table: &mut Table, replay: Replay<'_>, peers: &[PeerKind]) -> Result<Vec<Judged>> {
        let device = self.device;
        let _current = device.context().enter()?;
        for &kind in peers {
            let (row, streams) = (replay.row(kind.name), Streams::new(device, 1)?);
            match Peer::new(kind, device, 0, streams.clone()) {
                Ok(peer) => match replay.run(device, &peer, &streams.owners[0]) {
                    Ok(outcome) => _ = replay.record(table, &row, &outcome),
                    Err(error) => table.failed(row, &error),
                },
                Err(reason) => table.skipped(row, &reason),
            }
        }
        let mut judged = Vec::new();
        for (index, build) in self.builds.iter().enumerate() {
            for kind in KINDS {
                let (row, streams) = (replay.row(&build.row(kind)), Streams::new(device, 1)?);
                let pool = build.pool(device, kind, streams.clone(), replay.limit)?;
                let mut taken = None;
                match replay.run(device, &*pool, &streams.owners[0]) {
                    Ok(outcome) => taken = replay.record(table, &row, &outcome),
                    Err(error) if index == 0 => table.failed(&row, &error),
                    // What another library cannot do is no failure of this run.
                    Err(error) => table.skipped(&row, &error),
                }
                if index == 0 {
                    let (peak, chunks) =
                        (taken.and(table.median(&row)), taken.and_then(|taken| taken.chunks));
                    judged.push(Judged { row, peak, chunks: chunks.map(|chunks| chunks as f64) });
                }
            }
        }
        Ok(judged)
    }

    pub fn trace(&self, trace: &Trace) -> Result<Table> {
        let mut table = self.table("a recorded trace", trace)?;
        let level = Replay::new(trace, Pace::Level);
        let limited = Replay { limit: Some((trace.peak_live as f64 * LIMIT) as usize), ..level };
        for (replay, peers, most_peak, most_chunks) in [
            (level, &PEERS[..], 1.07, Some(400.0)),
            (Replay::new(trace, Pace::Behind(500)), &PEERS, 1.25, None),
            (Replay::new(trace, Pace::Behind(1000)), &PEERS, 1.25, None),
            (Replay::new(trace, Pace::Held), &PEERS, 1.25, None),
            (limited, &[], LIMIT, None),
        ] {
            for Judged { row, peak, chunks } in self.rows(&mut table, replay, peers)? {
                table.compare(format!("{row}, peak"), peak, Bound::AtMost(most_peak));
                table.compare(format!("{row}, chunks made"), chunks, most_chunks.map(Bound::AtMost));
            }
        }
        Ok(table)
    }

    /// A working set that is far above the default bound on idle memory, and returns at every step.
    pub fn steps(&self) -> Result<Table> {
        const BUFFER: usize = 256 * MIB;
        let buffers = (self.device.context().memory_info()?.1 * 45 / 100 / BUFFER).max(1);
        let trace = Trace::in_steps(vec![vec![BUFFER; buffers]; 5]);
        let mut table = self.table("45% of the device allocated and freed in each of 5 steps", &trace)?;
        let events_a_step = 2 * buffers;
        for pace in [Pace::Level, Pace::Held] {
            let replay = Replay { settling: 2 * events_a_step, ..Replay::new(&trace, pace) };
            for Judged { row, peak, chunks } in self.rows(&mut table, replay, &PEERS)? {
                table.compare(format!("{row}, peak"), peak, Bound::AtMost(1.05));
                table.compare(
                    format!("{row}, chunks made after the second step"),
                    chunks,
                    Bound::AtMost(0.0),
                );
            }
        }
        Ok(table)
    }

    /// Temporaries that are each freed before the next is allocated.
    pub fn capture(&self, equal_sizes: bool) -> Result<Table> {
        let (largest, mut random) =
            (self.device.context().memory_info()?.1 / 640, fastrand::Rng::with_seed(0));
        let size = |_| vec![if equal_sizes { largest } else { random.usize(1..=largest) }];
        let trace = Trace::in_steps((0..1000).map(size));
        let sizes = if equal_sizes { "one size" } else { "random sizes" };
        let mut table = self.table(&format!("temporaries of {sizes} in one capture"), &trace)?;
        for Judged { row, .. } in
            self.rows(&mut table, Replay::new(&trace, Pace::Captured), &[MALLOC_ASYNC])?
        {
            let ratio = table.ratio(&row, MALLOC_ASYNC.name);
            table.compare(format!("{row}, over cudaMallocAsync"), ratio, Bound::AtMost(2.0));
        }
        Ok(table)
    }
}
