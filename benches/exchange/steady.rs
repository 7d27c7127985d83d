//! The exchange that a program repeats: each rank sends one half of its workspace and receives the other.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use dunnage::sys::{Context, Stream};
use dunnage::{Device, Pool};

use crate::Setup;
use crate::common::{Bound, SpinBarrier, Table, turns};
use crate::ranks::{self, Communicator};

const BARE: &str = "the exchange alone, registered";
const UNREGISTERED: &str = "the exchange alone, unregistered";
const BY_HAND: &str = "ncclMemAlloc, register, deregister, free";
const CONTEXT_WAIT: &str = "the exchange, then cuCtxSynchronize";
const OURS: [&str; 4] = [
    "dunnage, plain free after a wait",
    "dunnage, plain free as the wait",
    "dunnage, stream-ordered, bare handle",
    "dunnage, stream-ordered, bound stream",
];

/// One step of a contender. It exchanges once, and checks the data too if it is given a mark.
pub type Step<'a> = &'a dyn Fn(Option<u8>) -> Result<()>;

pub type Rows = Vec<(&'static str, Vec<f64>)>;

/// Microseconds per step for each contender and round.
pub fn time(setup: &Setup, barrier: &SpinBarrier, contenders: &[(&'static str, Step)]) -> Result<Rows> {
    let mut rows: Vec<_> = contenders.iter().map(|&(name, _)| (name, Vec::new())).collect();
    for (round, index) in turns(setup.rounds, contenders.len()) {
        let step = contenders[index].1;
        step((round == 0).then_some(2 * index as u8 + 1))?;
        barrier.wait();
        let start = Instant::now();
        (0..setup.steps).try_for_each(|_| step(None))?;
        barrier.wait();
        let elapsed = start.elapsed().as_secs_f64() * 1e6;
        rows[index].1.extend((round > 0).then_some(elapsed / setup.steps as f64));
    }
    Ok(rows)
}

/// The ranks meet twice in each step of every contender. Between the meetings nobody waits for the context, which
/// would wait for the other rank's kernel while that waits for ours.
struct Rank<'a> {
    number: usize,
    bytes: usize,
    context: &'a Context,
    comm: &'a Communicator,
    stream: Arc<Stream>,
    barrier: &'a SpinBarrier,
}

impl Rank<'_> {
    /// Queues the exchange of the workspace at `address`.
    fn start(&self, address: usize, mark: Option<u8>) {
        self.or_abort(self.try_start(address, mark));
    }

    fn try_start(&self, address: usize, mark: Option<u8>) -> Result<()> {
        let (cuda, Communicator { api, raw, .. }) = (self.context.cuda(), self.comm);
        let (half, peer, stream) = (self.bytes / 2, 1 - self.number, self.stream.raw());
        if let Some(mark) = mark {
            // SAFETY: the caller holds the workspace.
            unsafe { cuda.fill_async(address, mark + self.number as u8, self.bytes, stream) }?;
            self.stream.synchronize()?;
        }
        self.barrier.wait();
        api.group_start()?;
        // SAFETY: only this thread uses the communicator, and the workspace is freed after this work.
        unsafe {
            api.send(address, half, peer as i32, *raw, stream)?;
            api.recv(address + half, half, peer as i32, *raw, stream)?;
            api.group_end()?;
        }
        if let Some(mark) = mark {
            self.finish();
            let mut received = vec![0u8; half];
            // SAFETY: both ranges hold `half` bytes, and the copy ends before `received` is read.
            unsafe { cuda.copy_async(received.as_mut_ptr() as usize, address + half, half, stream) }?;
            self.stream.synchronize()?;
            ensure!(received == vec![mark + peer as u8; half], "the exchange delivered the wrong data");
        }
        Ok(())
    }

    fn finish(&self) {
        self.or_abort(self.stream.synchronize().map_err(Into::into));
        self.barrier.wait();
    }

    fn or_abort(&self, result: Result<()>) {
        result.unwrap_or_else(|error| ranks::abort(self.number, &error));
    }

    fn exchange(&self, address: usize, mark: Option<u8>) {
        self.start(address, mark);
        self.finish();
    }

    /// Runs `work` on a workspace from `ncclMemAlloc` that is registered meanwhile.
    fn by_hand<T>(&self, work: impl FnOnce(usize) -> T) -> Result<T> {
        let Communicator { api, raw, .. } = self.comm;
        let address = api.mem_alloc(self.bytes)?;
        // SAFETY: only this thread uses the communicator, and `work` finishes its exchanges.
        unsafe {
            let handle = api.register(*raw, address, self.bytes)?;
            let result = work(address);
            api.deregister(*raw, handle)?;
            api.mem_free(address)?;
            Ok(result)
        }
    }

    fn race(&self, setup: &Setup, device: &Device) -> Result<Rows> {
        let pools = [Pool::new(device)?, Pool::new(device)?, Pool::new(device)?];
        pools.iter().try_for_each(|pool| pool.attach(&self.comm.registrar))?;
        let [plain, bare, bound] = &pools;
        let bound = bound.bind(self.stream.clone())?;
        let after_wait: Step = &|mark| {
            let work = plain.alloc::<u8>(self.bytes)?;
            self.exchange(work.address(), mark);
            Ok(())
        };
        let as_wait: Step = &|mark| {
            let work = plain.alloc::<u8>(self.bytes)?;
            self.start(work.address(), mark);
            self.barrier.wait();
            Ok(())
        };
        let bare: Step = &|mark| {
            let address = bare.alloc_raw_on(self.bytes, &self.stream)?;
            self.start(address, mark);
            // SAFETY: all work on the buffer is on this stream.
            self.or_abort(unsafe { bare.free_raw_on(address, &self.stream) }.map_err(Into::into));
            self.finish();
            Ok(())
        };
        let bound: Step = &|mark| {
            let address = bound.alloc_raw(self.bytes)?;
            self.start(address, mark);
            // SAFETY: all work on the buffer is on this stream.
            self.or_abort(unsafe { bound.free_raw(address) }.map_err(Into::into));
            self.finish();
            Ok(())
        };
        let by_hand: Step = &|mark| self.by_hand(|address| self.exchange(address, mark));
        let alone = |address| {
            move |mark| {
                self.exchange(address, mark);
                Ok(())
            }
        };
        let unregistered = self.comm.api.mem_alloc(self.bytes)?;
        let rows = self.by_hand(|registered| {
            let (registered, unregistered) = (alone(registered), alone(unregistered));
            let waited: Step = &|mark| registered(mark).and_then(|()| Ok(self.context.synchronize()?));
            let others = [
                (BARE, &registered as Step),
                (CONTEXT_WAIT, waited),
                (UNREGISTERED, &unregistered),
                (BY_HAND, by_hand),
            ];
            let contenders: Vec<_> =
                OURS.into_iter().zip([after_wait, as_wait, bare, bound]).chain(others).collect();
            time(setup, self.barrier, &contenders)
        })??;
        // SAFETY: every exchange has finished.
        unsafe { self.comm.api.mem_free(unregistered) }?;
        Ok(rows)
    }
}

pub fn table(setup: &Setup) -> Result<Table> {
    let (id, barrier) = (setup.runtime.nccl()?.unique_id()?, SpinBarrier::new(2));
    let mut rows = ranks::launch(setup.runtime, 2, |number, device| {
        let (context, comm) = (device.context(), Communicator::join(setup.runtime, id, 2, number)?);
        let stream = Arc::new(Stream::new(context)?);
        let rank = Rank { number, bytes: setup.bytes, context, comm: &comm, stream, barrier: &barrier };
        let rows = rank.race(setup, device)?;
        // Deregistering needs the other rank's communicator.
        barrier.wait();
        comm.destroy()?;
        Ok(rows)
    });
    let mut table = setup.table("allocate + exchange + free, two threads as ranks", rows.swap_remove(0))?;
    for row in OURS {
        table.compare(format!("{row}, over the exchange alone"), table.ratio(row, BARE), Bound::AtMost(1.1));
        table.compare(format!("{row}, times faster than by hand"), table.ratio(BY_HAND, row), None);
    }
    table.withhold_if_simulated();
    Ok(table)
}
