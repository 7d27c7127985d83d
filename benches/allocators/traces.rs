//! Replaying recorded buffer lifetimes, to see how much memory an allocator reserves for them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dunnage::{Device, Pool, PoolOptions};

use crate::common::{Bound, MIB, Machine, Table, counting_registrar};
use crate::contenders::{Allocator, BARE, BOUND, Bare, Peer, Slots, Steps, TORCH, stream};

/// The byte limit of the second replay, over the peak of live bytes.
const LIMIT: f64 = 1.10;
/// The registrations that a replay under the limit may make, by the trace's name.
const REGISTRATIONS: [(&str, f64); 2] = [("resnet50", 100.0), ("S_1", 300.0)];

pub struct Trace {
    pub name: String,
    /// A buffer's number and its new size, which is zero for a free.
    events: Vec<(usize, usize)>,
    buffers: usize,
    peak_live: usize,
}

impl Trace {
    /// Reads the format that benches/README.md gives.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let parsed =
            std::fs::read_to_string(path).map_err(Into::into).and_then(|text| Self::parse(name, &text));
        parsed.with_context(|| format!("reading the trace {}", path.display()))
    }

    fn parse(name: String, text: &str) -> Result<Self> {
        let mut lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty());
        let header = lines.next().map(|(line, _)| line);
        ensure!(header == Some("id,lower,upper,size"), "its first line must be id,lower,upper,size");
        let (mut timed, mut sizes) = (Vec::new(), Vec::new());
        for (line, number) in lines {
            let fields: Result<Vec<u64>, _> = line.split(',').map(|field| field.trim().parse()).collect();
            let Ok(&[id, lower, upper, size]) = fields.as_deref() else {
                bail!("line {number} is not four whole numbers");
            };
            ensure!(size < 1 << 40 && lower < u64::MAX, "line {number} has a number that is too large");
            timed.push((lower, true, id, sizes.len()));
            timed.push((upper.max(lower + 1), false, id, sizes.len()));
            sizes.push(size as usize);
        }
        timed.sort_unstable();
        let (mut live, mut peak_live, mut events) = (0, 0, Vec::new());
        for (_, allocates, _, buffer) in timed {
            live = if allocates { live + sizes[buffer] } else { live - sizes[buffer] };
            peak_live = peak_live.max(live);
            events.push((buffer, if allocates { sizes[buffer] } else { 0 }));
        }
        ensure!(peak_live > 0, "it allocates nothing");
        Ok(Self { name, events, buffers: sizes.len(), peak_live })
    }

    fn replay(&self, allocator: impl Allocator) -> Result<()> {
        let changes = self.events.iter().map(|&(buffer, bytes)| (buffer as u32, bytes as u64)).collect();
        Slots::new(allocator, &Steps::new(self.buffers, changes)).advance(self.events.len())
    }

    /// The peak of reserved bytes, and the registrations that an attached registrar saw.
    fn through_ours(&self, device: &Device, kind: &str, options: PoolOptions) -> Result<(usize, usize)> {
        let pool = Pool::with_options(device, options)?;
        let (registrar, registrations) = counting_registrar(device.runtime())?;
        pool.attach(&registrar)?;
        match kind {
            BOUND => self.replay(pool.bind(stream(device)?)?),
            _ => self.replay(Bare(&pool, stream(device)?)),
        }?;
        Ok((pool.stats().peak_reserved_bytes, registrations.get()))
    }

    pub fn table(&self, device: &Device) -> Result<Table> {
        let _current = device.context().enter()?;
        let (buffers, mib) = (self.buffers, self.peak_live / MIB);
        let title = format!("peak reserved over peak live bytes ({buffers} buffers, {mib} MiB at the peak)");
        let mut table = Table::new(title, &Machine::of(device)?);
        let overhead = |reserved: usize| vec![reserved as f64 / self.peak_live as f64];
        match Peer::new(TORCH, device, 0, 1) {
            Ok(torch) => match self.replay(torch.on(0)).and_then(|()| torch.peak_reserved()) {
                Ok(reserved) => table.row(TORCH.name, overhead(reserved)),
                Err(error) => table.failed(TORCH.name, &error),
            },
            Err(reason) => table.skipped(TORCH.name, &reason),
        }
        let run = |table: &mut Table, row: &str, kind, options| {
            let outcome = self.through_ours(device, kind, options);
            match &outcome {
                Ok((reserved, _)) => table.row(row, overhead(*reserved)),
                Err(error) => table.failed(row, error),
            }
            outcome.ok().map(|(_, registrations)| registrations as f64)
        };
        for kind in [BOUND, BARE] {
            let registrations = run(&mut table, kind, kind, PoolOptions::new());
            table.compare(format!("{kind}, over PyTorch"), table.ratio(kind, TORCH.name), Bound::AtMost(1.0));
            table.compare(format!("{kind}, registrations"), registrations, None);
        }
        let allowed = REGISTRATIONS.iter().find(|(name, _)| *name == self.name).map(|&(_, most)| most);
        for kind in [BOUND, BARE] {
            let row = format!("{kind}, limit {LIMIT:.2}");
            let options = PoolOptions::new().limit((self.peak_live as f64 * LIMIT) as usize);
            let registrations = run(&mut table, &row, kind, options);
            table.compare(format!("{row}, completes at"), table.median(&row), Bound::AtMost(LIMIT));
            table.compare(format!("{row}, registrations"), registrations, allowed.map(Bound::AtMost));
        }
        Ok(table)
    }
}
