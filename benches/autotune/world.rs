//! How the two ranks meet: as processes under Open MPI's `mpirun`, or as threads.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::common::SpinBarrier;

pub const RANKS: usize = 2;

type AllGather = unsafe extern "C" fn(*const u8, c_int, usize, *mut u8, c_int, usize, usize) -> c_int;

/// Open MPI, loaded at run time so that building needs none. Its handles are the addresses of its globals.
pub struct OpenMpi {
    library: Library,
    all_gather: AllGather,
    world: usize,
    byte: usize,
}

impl OpenMpi {
    /// This process's rank and the started library, if `mpirun` launched it.
    pub fn start() -> Result<Option<(usize, Arc<Self>)>> {
        let Ok(rank) = std::env::var("OMPI_COMM_WORLD_RANK") else { return Ok(None) };
        ensure!(
            std::env::var("OMPI_COMM_WORLD_SIZE")? == RANKS.to_string(),
            "start it with mpirun -np {RANKS}"
        );
        // SAFETY: these are Open MPI's symbols with their C types, and the library is never unloaded before its use.
        unsafe {
            let library =
                Library::open(Some("libmpi.so.40"), RTLD_NOW | RTLD_GLOBAL).context("loading Open MPI")?;
            let init = library.get::<unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int>("MPI_Init")?;
            ensure!(init(null_mut(), null_mut()) == 0, "MPI_Init failed");
            let global =
                |name: &str| library.get::<*mut c_void>(name).map(|symbol| symbol.into_raw() as usize);
            let (world, byte) = (global("ompi_mpi_comm_world")?, global("ompi_mpi_byte")?);
            let all_gather = *library.get("MPI_Allgather")?;
            Ok(Some((rank.parse()?, Arc::new(Self { library, all_gather, world, byte }))))
        }
    }

    pub fn finish(self: Arc<Self>) -> Result<()> {
        // SAFETY: this is its C type, and MPI is not used afterwards.
        ensure!(unsafe { self.library.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")?() } == 0);
        // Its exit handlers are still to run.
        std::mem::forget(self);
        Ok(())
    }
}

#[derive(Clone)]
pub enum World {
    Processes(Arc<OpenMpi>),
    Threads(Arc<(SpinBarrier, [Mutex<Vec<u8>>; RANKS])>),
}

impl World {
    pub fn threads() -> Self {
        Self::Threads(Arc::new((SpinBarrier::new(RANKS), Default::default())))
    }

    pub fn all_gather(&self, rank: usize, mine: &[u8], all: &mut [u8]) {
        assert_eq!(all.len(), RANKS * mine.len());
        match self {
            Self::Processes(mpi) => {
                let (count, byte) = (mine.len() as c_int, mpi.byte);
                // SAFETY: the sizes were checked above. MPI's default handler ends the job on an error.
                unsafe {
                    (mpi.all_gather)(mine.as_ptr(), count, byte, all.as_mut_ptr(), count, byte, mpi.world)
                };
            }
            Self::Threads(shared) => {
                let (barrier, slots) = &**shared;
                mine.clone_into(&mut slots[rank].lock().unwrap());
                barrier.wait();
                for (part, slot) in all.chunks_mut(mine.len()).zip(slots) {
                    part.copy_from_slice(&slot.lock().unwrap());
                }
                barrier.wait();
            }
        }
    }
}
