//! `copy` on raw addresses, with all its checks, beside each way of asking the driver for a finished copy.

use std::ops::Range;

use anyhow::Result;
use cudarc::driver::sys;
use dunnage::sys::Stream;
use dunnage::sys::cuda::RawStream;
use dunnage::{Copier, Device, Pool, Source, Target};

use crate::Pinned;
use crate::common::{Bound, Contender, MIB, Machine, Options, Table, Work, interleave};

#[derive(Clone, Copy)]
pub struct Direction {
    pub name: &'static str,
    to_device: bool,
    from_device: bool,
}

pub const DIRECTIONS: [Direction; 3] = [
    Direction { name: "pinned-to-device", to_device: true, from_device: false },
    Direction { name: "device-to-pinned", to_device: false, from_device: true },
    Direction { name: "device-to-device", to_device: true, from_device: true },
];

const SIZES: [(&str, usize); 6] = [
    ("8 B", 8),
    ("4 KiB", 4 << 10),
    ("64 KiB", 64 << 10),
    ("1 MiB", MIB),
    ("32 MiB", 32 * MIB),
    ("1 GiB", 1 << 30),
];

pub fn repeating<'a>(
    name: impl Into<String>,
    step: impl Fn() -> Result<()> + Send + Copy + 'a,
) -> Contender<'a> {
    Contender::new(name, 1, |_| Ok(move |mut steps: Range<usize>| steps.try_for_each(|_| step())))
}

/// The driver's call for this one direction, on a stream or without one.
///
/// # Safety
/// Both ends have `bytes` of the direction's kinds of memory, and the stream is live.
unsafe fn typed(
    direction: Direction,
    to: usize,
    from: usize,
    bytes: usize,
    stream: Option<RawStream>,
) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    let status = unsafe {
        match (direction.to_device, direction.from_device, stream.map(|stream| stream.0 as _)) {
            (true, false, None) => sys::cuMemcpyHtoD_v2(to as _, from as _, bytes),
            (true, false, Some(stream)) => sys::cuMemcpyHtoDAsync_v2(to as _, from as _, bytes, stream),
            (false, _, None) => sys::cuMemcpyDtoH_v2(to as _, from as _, bytes),
            (false, _, Some(stream)) => sys::cuMemcpyDtoHAsync_v2(to as _, from as _, bytes, stream),
            (true, true, None) => sys::cuMemcpyDtoD_v2(to as _, from as _, bytes),
            (true, true, Some(stream)) => sys::cuMemcpyDtoDAsync_v2(to as _, from as _, bytes, stream),
        }
    };
    Ok(status.result()?)
}

pub fn table(device: &Device, pooled: bool, direction: Direction, options: &Options) -> Result<Table> {
    let memory = if pooled { "pool memory" } else { "cudaMalloc memory" };
    let mut table =
        Table::new(format!("ns for a finished copy, {}, on {memory}", direction.name), &Machine::of(device)?);
    let sizes = &SIZES[..if options.quick() { 4 } else { SIZES.len() }];
    let (cuda, most) = (&**device.context().cuda(), sizes[sizes.len() - 1].1);
    let pool = Pool::new(device)?;
    let allocate = || if pooled { Ok(pool.alloc_raw(most)?) } else { anyhow::Ok(cuda.alloc(most)?) };
    let (on_device, pinned) = ([allocate()?, allocate()?], Pinned::new(device, most)?);
    let to = if direction.to_device { on_device[0] } else { pinned.address };
    let from = if direction.from_device { on_device[1] } else { pinned.address };
    let (copier, stream) = (&Copier::new(device.runtime())?, Stream::new(device.context())?);
    let private = stream.raw();
    for &(size, bytes) in sizes {
        let (mut names, mut contenders) = (Vec::new(), Vec::new());
        for (name, is_typed, stream) in [
            ("cuMemcpy", false, None),
            ("cuMemcpyAsync, default stream", false, Some(RawStream::LEGACY)),
            ("cuMemcpyAsync, own stream", false, Some(private)),
            ("the direction's own blocking call", true, None),
            ("the direction's own call, own stream", true, Some(private)),
        ] {
            // Between two device ends even the blocking calls return early.
            let waited =
                stream.or((direction.to_device && direction.from_device).then_some(RawStream::LEGACY));
            // SAFETY: both ends have `bytes` and outlive the contenders, as the stream does.
            let copy = move || unsafe {
                match (is_typed, stream) {
                    (true, _) => typed(direction, to, from, bytes, stream)?,
                    (false, None) => cuda.copy(to, from, bytes)?,
                    (false, Some(stream)) => cuda.copy_async(to, from, bytes, stream)?,
                }
                Ok(waited.map_or(Ok(()), |stream| cuda.stream_synchronize(stream))?)
            };
            if !(is_typed && cuda.is_simulated()) {
                names.push(format!("{size}: {name}"));
                contenders.push(repeating(&names[names.len() - 1], copy));
            }
        }
        let ours = format!("{size}: dunnage");
        // SAFETY: as above.
        let copy =
            move || Ok(unsafe { copier.copy(Target::raw(to, bytes), Source::raw(from, bytes)) }.map(drop)?);
        contenders.push(repeating(&ours, copy));
        let rounds = options.rounds(if bytes > 32 * MIB { 5 } else { 61 });
        interleave(
            &mut table,
            Work { rounds, steps: options.scaled((64 * MIB / bytes).clamp(1, 64)) },
            contenders,
        );
        let ratio = names.iter().filter_map(|name| table.ratio(&ours, name)).reduce(f64::max);
        table.compare(format!("{size}: dunnage over the best direct call"), ratio, Bound::AtMost(1.05));
    }
    for address in on_device {
        // SAFETY: it came from `allocate`, and the copies have finished.
        unsafe { if pooled { pool.free_raw(address)? } else { cuda.free(address)? } }
    }
    table.withhold_if_simulated();
    Ok(table)
}
