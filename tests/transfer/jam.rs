//! A real GPU that waits for the host: a kernel that spins on a flag, with many streams queued behind it.
//! The transfer benchmark uses this too.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use cudarc::driver::result;
use dunnage::sys::cuda::RawStream;
use dunnage::sys::{AsStream, Event, Stream};
use dunnage::{Buffer, Copier, CopyOptions, Pool, Result, Source, StreamRef, Target};

const STREAMS: usize = 128;
const MIB: usize = 1 << 20;
/// The kernel ends by itself after this long.
const BOUND: Duration = Duration::from_secs(2);

/// Word 0 is the flag. The kernel sets word 1 when it starts, and word 2 to the flag that it last saw.
const PTX: &CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry wait_for_flag(.param .u64 words, .param .u64 nanoseconds)
{
    .reg .u64 %words, %end, %now;
    .reg .u32 %flag;
    .reg .pred %go_on;
    ld.param.u64 %words, [words];
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
    st.volatile.u32 [%words + 4], 1;
    membar.sys;
again:
    ld.volatile.u32 %flag, [%words];
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %go_on, %now, %end;
    setp.eq.and.u32 %go_on, %flag, 0, %go_on;
    @%go_on bra again;
    st.volatile.u32 [%words + 8], %flag;
    ret;
}";

/// What happened in one jam.
#[derive(Debug)]
pub struct Outcome {
    /// The progress-safe copies, of which the last set the flag.
    pub copies: Vec<(&'static str, Duration)>,
    /// Whether the kernel ended because it saw the flag, so that it was running throughout.
    pub kernel_saw_flag: bool,
    /// Whether a `cuMemcpy` that began before all those copies had not returned when the flag was about to be set.
    pub memcpy_was_blocked: bool,
    pub memcpy: Duration,
}

/// Jams the pool's device and copies to and from its memory. The copier must be able to do that progress-safely.
pub fn run(copier: &Copier, pool: &Pool) -> Result<Outcome> {
    let (context, cuda) = (pool.device().context(), pool.device().context().cuda());
    let _current = context.enter()?;
    let mut words = pool.alloc::<u32>(3)?;
    let (mut payload, scratch) = (pool.alloc::<u8>(MIB)?, pool.alloc::<u8>(2 * MIB)?);
    let streams: Vec<_> = (0..STREAMS).map(|_| Stream::new(context)).collect::<Result<_>>()?;
    let (launched, pinned) = (Event::new(context)?, cuda.alloc_host(3 * MIB)?);
    copier.copy(&mut words, &[0u32; 3][..])?;

    // SAFETY: the text is PTX, its kernel takes two 64-bit arguments, and all memory outlives the work.
    let module = unsafe {
        let module = result::module::load_data(PTX.as_ptr().cast()).expect("the PTX loads");
        let kernel =
            result::module::get_function(module, c"wait_for_flag".into()).expect("it has the kernel");
        let mut values = [words.address() as u64, BOUND.as_nanos() as u64];
        let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, RawStream::LEGACY.0 as _, &mut arguments)
            .expect("the kernel launches");
        launched.record(StreamRef::LEGACY)?;
        for stream in &streams {
            stream.as_stream().wait(context, &launched)?;
            cuda.copy_async(scratch.address(), pinned, MIB, stream.raw())?;
            cuda.copy_async(pinned + MIB, scratch.address() + MIB, MIB, stream.raw())?;
        }
        module
    };

    let mut outcome = std::thread::scope(|scope| {
        let memcpy = scope.spawn(|| {
            let (_current, start, mut word) = (context.enter()?, Instant::now(), 0u32);
            // SAFETY: both ends have four bytes.
            unsafe { cuda.copy((&raw mut word) as usize, scratch.address(), 4) }?;
            Result::<_>::Ok(start.elapsed())
        });
        std::thread::sleep(Duration::from_millis(100));
        let mut copies = exercise(copier, &words, &mut payload, pinned + 2 * MIB)?;
        let memcpy_was_blocked = !memcpy.is_finished();
        copies.push((
            "write 4 bytes, the flag",
            timed(copier, Target::from(&mut words), Source::from(&[7u32][..]))?,
        ));
        let memcpy = memcpy.join().expect("the thread does not panic")?;
        Result::<_>::Ok(Outcome { copies, kernel_saw_flag: false, memcpy_was_blocked, memcpy })
    })?;

    context.synchronize()?;
    let mut last = [0u32; 3];
    copier.copy(&mut last[..], &words)?;
    outcome.kernel_saw_flag = last == [7, 1, 7];
    // SAFETY: the work that used them has finished.
    unsafe {
        result::module::unload(module).expect("the module unloads");
        cuda.free_host(pinned)?;
    }
    Ok(outcome)
}

fn timed(copier: &Copier, to: Target<'_>, from: Source<'_>) -> Result<Duration> {
    let start = Instant::now();
    copier.copy_with(to, from, CopyOptions::progress_safe())?;
    Ok(start.elapsed())
}

fn exercise(
    copier: &Copier,
    words: &Buffer<u32>,
    payload: &mut Buffer<u8>,
    pinned: usize,
) -> Result<Vec<(&'static str, Duration)>> {
    let (data, mut back, mut started) = (vec![0x5a_u8; MIB], vec![1u8; MIB], [0u32]);
    // SAFETY: the caller has set this much pinned memory aside.
    let (pinned_source, pinned_target) = unsafe { (Source::raw(pinned, MIB), Target::raw(pinned, MIB)) };
    let copies = vec![
        ("read 4 bytes", timed(copier, started[..].as_mut().into(), Source::from(words).slice(4..8)?)?),
        ("write 1 MiB", timed(copier, (&mut *payload).into(), data[..].into())?),
        ("read 1 MiB into pinned memory", timed(copier, pinned_target, (&*payload).into())?),
        ("write 1 MiB from pinned memory", timed(copier, (&mut *payload).into(), pinned_source)?),
        ("read 1 MiB", timed(copier, back[..].as_mut().into(), (&*payload).into())?),
        ("write 4 KiB", timed(copier, (&mut *payload).into(), data[..4096].into())?),
    ];
    assert!(started == [1] && back == data, "the copies moved the wrong bytes");
    Ok(copies)
}
