//! An allocation that has to go to the driver.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dunnage::{Device, Pool};

use crate::Setup;
use crate::common::{Bound, Table, turns};
use crate::ranks::{self, Communicator};

const ROWS: [&str; 4] = [
    "dunnage, empty pool",
    "dunnage, empty pool with NCCL attached",
    "ncclMemAlloc",
    "ncclMemAlloc and ncclCommRegister",
];

/// The time to allocate. The memory then goes back to the driver, untimed.
fn from_pool(pool: &Pool, bytes: usize) -> Result<Duration> {
    let chunks = pool.stats().chunks_created;
    let start = Instant::now();
    let buffer = pool.alloc::<u8>(bytes)?;
    let elapsed = start.elapsed();
    ensure!(pool.stats().chunks_created > chunks, "the pool was not empty, so the allocation was not cold");
    drop(buffer);
    pool.trim(0)?;
    Ok(elapsed)
}

/// The time to allocate, and the time to allocate and register.
fn from_nccl(Communicator { api, raw, .. }: &Communicator, bytes: usize) -> Result<[Duration; 2]> {
    let start = Instant::now();
    let address = api.mem_alloc(bytes)?;
    let allocated = start.elapsed();
    // SAFETY: only this thread uses the communicator, and no work uses the memory.
    unsafe {
        let handle = api.register(*raw, address, bytes)?;
        let registered = start.elapsed();
        api.deregister(*raw, handle)?;
        api.mem_free(address)?;
        Ok([allocated, registered])
    }
}

fn race(setup: &Setup, device: &Device, comm: &Communicator) -> Result<[Vec<f64>; 4]> {
    let pools = [Pool::new(device)?, Pool::new(device)?];
    pools[1].attach(&comm.registrar)?;
    let mut samples = ROWS.map(|_| Vec::new());
    // One allocation takes long enough to be a sample by itself.
    for (round, row) in turns(setup.rounds * 10, ROWS.len()) {
        let elapsed = match pools.get(row) {
            Some(pool) => from_pool(pool, setup.bytes)?,
            None => from_nccl(comm, setup.bytes)?[row - pools.len()],
        };
        samples[row].extend((round > 0).then_some(elapsed.as_secs_f64() * 1e6));
    }
    Ok(samples)
}

pub fn table(setup: &Setup) -> Result<Table> {
    let id = setup.runtime.nccl()?.unique_id()?;
    let mut samples = ranks::launch(setup.runtime, 1, |_, device| {
        let comm = Communicator::join(setup.runtime, id, 1, 0)?;
        let samples = race(setup, device, &comm)?;
        comm.destroy().map(|()| samples)
    });
    let mut table = setup.table("cold allocation", ROWS.into_iter().zip(samples.swap_remove(0)))?;
    let [alone, attached, nccl, registered] = ROWS;
    for (ours, theirs) in [(alone, nccl), (attached, nccl), (attached, registered)] {
        table.compare(format!("{ours}, over {theirs}"), table.ratio(ours, theirs), Bound::AtMost(1.0));
    }
    table.withhold_if_simulated();
    Ok(table)
}
