//! Buffer lifetimes, and replaying them through an allocator.
//!
//! A trace is a CSV file that begins with the line `id,lower,upper,size`. A buffer of `size` bytes is allocated at step
//! `lower` and freed at step `max(upper, lower + 1)`. Within a step, frees come first and then allocations, each in
//! `id` order.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::allocator::Allocator;

pub struct Trace {
    pub name: String,
    /// A buffer's number, and whether it is allocated or freed.
    events: Vec<(usize, bool)>,
    pub sizes: Vec<usize>,
    pub peak_live: usize,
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
        let events = timed.into_iter().map(|(_, allocates, _, buffer)| (buffer, allocates)).collect();
        let trace = Self::new(name, events, sizes);
        ensure!(trace.peak_live > 0, "it allocates nothing");
        Ok(trace)
    }

    /// Steps that each allocate buffers of the given sizes, and then free them all.
    pub fn in_steps(steps: impl IntoIterator<Item = Vec<usize>>) -> Self {
        let (mut events, mut sizes) = (Vec::new(), Vec::new());
        for step in steps {
            let buffers = sizes.len()..sizes.len() + step.len();
            for allocates in [true, false] {
                events.extend(buffers.clone().map(|buffer| (buffer, allocates)));
            }
            sizes.extend(step);
        }
        Self::new(String::new(), events, sizes)
    }

    fn new(name: String, events: Vec<(usize, bool)>, sizes: Vec<usize>) -> Self {
        let (mut live, mut peak_live) = (0, 0);
        for &(buffer, allocates) in &events {
            live = if allocates { live + sizes[buffer] } else { live - sizes[buffer] };
            peak_live = peak_live.max(live);
        }
        Self { name, events, sizes, peak_live }
    }

    /// Replays it on the allocator's first stream. `after` is given the number of events so far, and the address if the
    /// last was an allocation. After a failure too, no buffer is left.
    pub fn replay(
        &self,
        allocator: &dyn Allocator,
        mut after: impl FnMut(usize, Option<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut addresses = vec![None; self.sizes.len()];
        let free = |address: Option<usize>, bytes| {
            // SAFETY: the address was the only record of this buffer, which no other stream uses.
            address.map_or(Ok(()), |address| unsafe { allocator.free(0, address, bytes) })
        };
        let outcome = self.events.iter().zip(1..).try_for_each(|(&(buffer, allocates), done)| {
            let (address, bytes) = (&mut addresses[buffer], self.sizes[buffer]);
            free(address.take(), bytes)?;
            if allocates && bytes > 0 {
                *address = Some(allocator.alloc(0, bytes)?);
            }
            after(done, *address)
        });
        outcome.and(
            addresses.into_iter().zip(&self.sizes).try_for_each(|(address, &bytes)| free(address, bytes)),
        )
    }
}
