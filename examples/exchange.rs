//! Two ranks swap pool buffers through NCCL: `cargo run --example exchange`.
//!
//! This is the example to copy. It uses only dunnage's public interface, and brings its own NCCL bindings, as your
//! program will. It needs two GPUs, or one and NCCL 2.30.3 or later with `NCCL_MULTI_RANK_GPU_ENABLE=1`.

use std::ffi::{c_int, c_void};

use anyhow::{Context, Result, ensure};
use dunnage::{Copier, CopyOptions, Device, Nccl, Pool, Runtime, Stream};
use libloading::Library;

const COUNT: usize = 1 << 20;
const NCCL_DOUBLE: c_int = 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

type Comm = *mut c_void;
type Transfer = unsafe extern "C" fn(*mut f64, usize, c_int, c_int, Comm, usize) -> c_int;

/// The functions of `nccl.h` that this program calls.
struct Bindings {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    destroy: unsafe extern "C" fn(Comm) -> c_int,
    group_start: extern "C" fn() -> c_int,
    group_end: extern "C" fn() -> c_int,
    send: Transfer,
    recv: Transfer,
}

impl Bindings {
    fn load() -> Result<Self> {
        // SAFETY: the types are those of `nccl.h`, and the library is never unloaded.
        unsafe {
            let library = Library::new("libnccl.so.2").context("put NCCL's folder on LD_LIBRARY_PATH")?;
            let library = Box::leak(Box::new(library));
            Ok(Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                destroy: *library.get("ncclCommDestroy")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                send: *library.get("ncclSend")?,
                recv: *library.get("ncclRecv")?,
            })
        }
    }
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "NCCL gave error {status}. Run with NCCL_DEBUG=WARN for the cause.");
    Ok(())
}

/// Sends `rank` in every element, and gives what arrived.
fn exchange(nccl: &Bindings, id: UniqueId, rank: usize) -> Result<Vec<f64>> {
    let device = Device::new(rank % Runtime::system()?.device_count()?)?;
    let _current = device.context().enter()?;
    let mut comm = std::ptr::null_mut();
    // SAFETY: `comm` can be written.
    check(unsafe { (nccl.init_rank)(&mut comm, 2, id, rank as c_int) })?;

    // Once for each communicator: from here on, all of the pool's memory is registered with it.
    let pool = Pool::new(&device)?;
    // SAFETY: only this thread uses the communicator, and the registrar is closed before it is destroyed.
    let registrar = unsafe { Nccl::from_raw(comm) }?;
    pool.attach(&registrar)?;

    // Buffers from a bound stream are allocated and freed in its order, with no wait.
    let stream = std::sync::Arc::new(Stream::new(device.context())?);
    let (bound, copier) = (pool.bind(stream.clone())?, Copier::new(device.runtime())?);
    let (mut outgoing, incoming) = (bound.alloc::<f64>(COUNT)?, bound.alloc::<f64>(COUNT)?);
    copier.copy_with(&mut outgoing, &vec![rank as f64; COUNT][..], CopyOptions::after(&stream))?;

    let peer = 1 - rank as c_int;
    check((nccl.group_start)())?;
    // SAFETY: each buffer has `COUNT` elements, and is freed in the stream's order.
    unsafe {
        check((nccl.send)(outgoing.as_ptr(), COUNT, NCCL_DOUBLE, peer, comm, stream.raw().0))?;
        check((nccl.recv)(incoming.as_ptr(), COUNT, NCCL_DOUBLE, peer, comm, stream.raw().0))?;
    }
    check((nccl.group_end)())?;
    stream.synchronize()?;

    let mut arrived = vec![-1.0; COUNT];
    copier.copy_with(&mut arrived[..], &incoming, CopyOptions::after(&stream))?;
    registrar.close()?;
    // SAFETY: its work has finished, and nothing refers to it any more.
    check(unsafe { (nccl.destroy)(comm) })?;
    Ok(arrived)
}

fn main() -> Result<()> {
    Runtime::system()?;
    let (nccl, mut id) = (&Bindings::load()?, UniqueId([0; 128]));
    // SAFETY: `id` can be written.
    check(unsafe { (nccl.get_unique_id)(&mut id) })?;
    // The ranks are threads here. With processes, send `id` to the others by MPI or a file.
    std::thread::scope(|scope| {
        for rank in 0..2 {
            scope.spawn(move || match exchange(nccl, id, rank) {
                Ok(arrived) if arrived == vec![1.0 - rank as f64; COUNT] => println!("rank {rank}: right"),
                outcome => {
                    eprintln!("rank {rank}: {:#}", outcome.err().unwrap_or(anyhow::anyhow!("wrong data")));
                    // The other rank would wait for ever.
                    std::process::exit(1)
                }
            });
        }
    });
    Ok(())
}
