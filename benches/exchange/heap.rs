//! The heap's routes with their allocation, beside the bare routes and beside registered memory from a pool.

use std::sync::Arc;

use anyhow::Result;
use dunnage::sys::Stream;
use dunnage::sys::nccl::Signals;
use dunnage::{Device, Group, Heap, Pool};

use crate::Setup;
use crate::common::{Bound, SpinBarrier, Table};
use crate::gather::Frames;
use crate::ranks::{self, Communicator};
use crate::steady::{Rows, time};

/// For each kind of exchange: from the heap, the same route alone, and from a pool.
const EXCHANGE: [&str; 3] =
    ["heap: allocate, put, free", "the put alone", "registered pool: allocate, send and receive, free"];
const ALL_TO_ALL: [&str; 3] = [
    "heap: allocate, all-to-all, free",
    "the all-to-all alone, in a window",
    "registered pool: allocate, all-to-all, free",
];

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Send,
    Put,
    AllToAll,
}

/// Each step has a buffer to send and one to receive, of `bytes` each. An exchange moves all of the first to the other
/// rank, and an all-to-all half of it. Ranks meet before and after the transfer, as in the other tables.
struct Rank<'a> {
    number: usize,
    bytes: usize,
    device: &'a Device,
    comm: &'a Communicator,
    stream: Stream,
    barrier: &'a SpinBarrier,
    heap: Heap,
}

impl Rank<'_> {
    fn queue(&self, route: Route, [from, to]: [usize; 2]) -> Result<()> {
        let (Communicator { api, raw, registrar }, bytes) = (self.comm, self.bytes);
        let (peer, stream) = (1 - self.number as i32, self.stream.raw());
        // SAFETY: only this thread uses the communicator, and the buffers are freed after this work.
        unsafe {
            match route {
                Route::Send => {
                    api.group_start()?;
                    api.send(from, bytes, peer, *raw, stream)?;
                    api.recv(to, bytes, peer, *raw, stream)?;
                    api.group_end()
                }
                Route::Put => {
                    api.put_signal(from, bytes, peer, self.heap.window(to, registrar)?, *raw, stream)?;
                    api.wait_signals(&[Signals::one(peer)], *raw, stream)
                }
                Route::AllToAll => api.all_to_all(from, to, bytes / 2, *raw, stream),
            }?;
        }
        Ok(())
    }

    /// Transfers once, and checks the data too if it is given a mark. It calls `free` as soon as the work is queued.
    fn step(
        &self,
        route: Route,
        ends: [usize; 2],
        mark: Option<u8>,
        free: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (cuda, stream) = (self.device.context().cuda(), self.stream.raw());
        let attempt = || {
            if let Some(mark) = mark {
                // SAFETY: the caller holds the buffers.
                unsafe { cuda.fill_async(ends[0], mark + self.number as u8, self.bytes, stream) }?;
                self.stream.synchronize()?;
            }
            self.barrier.wait();
            self.queue(route, ends)?;
            mark.map_or(Ok(()), |mark| self.check(route, ends[1], mark))?;
            free()?;
            self.stream.synchronize()?;
            self.barrier.wait();
            Ok(())
        };
        attempt().map_err(|error| ranks::abort(self.number, &error))
    }

    fn check(&self, route: Route, address: usize, mark: u8) -> Result<()> {
        self.stream.synchronize()?;
        self.barrier.wait();
        let (mut received, cuda) = (vec![0u8; self.bytes], self.device.context().cuda());
        // SAFETY: both ranges have that size, and the copy ends before `received` is read.
        unsafe { cuda.copy_async(received.as_mut_ptr() as usize, address, self.bytes, self.stream.raw()) }?;
        self.stream.synchronize()?;
        let senders = if route == Route::AllToAll { [0, 1] } else { [1 - self.number as u8; 2] };
        let expected = senders.map(|sender| vec![mark + sender; self.bytes / 2]).concat();
        anyhow::ensure!(received == expected, "the transfer delivered the wrong data");
        Ok(())
    }

    fn race(&self, setup: &Setup, pool: &Pool) -> Result<Rows> {
        let (bytes, stream) = (self.bytes, &self.stream);
        let kept = [self.heap.alloc::<u8>(bytes)?, self.heap.alloc(bytes)?];
        let with = |route, buffers: [dunnage::Buffer<u8>; 2], mark| {
            let ends = buffers.each_ref().map(|buffer| buffer.address());
            self.step(route, ends, mark, || {
                Ok(buffers.into_iter().try_for_each(|buffer| buffer.free_on(stream))?)
            })
        };
        let from_heap =
            |route| move |mark| with(route, [self.heap.alloc(bytes)?, self.heap.alloc(bytes)?], mark);
        let from_pool = |route| {
            move |mark| with(route, [pool.alloc_on(bytes, stream)?, pool.alloc_on(bytes, stream)?], mark)
        };
        let ends = kept.each_ref().map(|buffer| buffer.address());
        let alone = |route| move |mark| self.step(route, ends, mark, || Ok(()));
        time(
            setup,
            self.barrier,
            &[
                (EXCHANGE[0], &from_heap(Route::Put)),
                (EXCHANGE[1], &alone(Route::Put)),
                (EXCHANGE[2], &from_pool(Route::Send)),
                (ALL_TO_ALL[0], &from_heap(Route::AllToAll)),
                (ALL_TO_ALL[1], &alone(Route::AllToAll)),
                (ALL_TO_ALL[2], &from_pool(Route::AllToAll)),
            ],
        )
    }
}

/// With `has_targets`, the ratios are held to those that are promised for large transfers.
pub fn table(setup: &Setup, has_targets: bool) -> Result<Table> {
    let (id, barrier, frames) =
        (setup.runtime.nccl()?.unique_id()?, Arc::new(SpinBarrier::new(2)), Frames::new(2));
    let mut rows = ranks::launch(setup.runtime, 2, |number, device| {
        let (comm, meeting) = (Communicator::join(setup.runtime, id, 2, number)?, barrier.clone());
        let (pool, registered) = (Pool::new(device)?, Pool::new(device)?);
        let heap =
            Heap::new(&Group::new(&pool, number, 2, frames.all_gather(number, move || meeting.wait()))?)?;
        heap.add_window(&comm.registrar)?;
        registered.attach(&comm.registrar)?;
        let routes = heap.routes(&comm.registrar)?;
        let rows = match routes.why_not_registered.or(routes.why_not_put).or(routes.why_not_copy_engine) {
            Some(cause) => Err(anyhow::anyhow!(cause)),
            None => {
                let (stream, heap) = (Stream::new(device.context())?, heap.clone());
                let rank =
                    Rank { number, bytes: setup.bytes, device, comm: &comm, stream, barrier: &barrier, heap };
                Ok(rank.race(setup, &registered)?)
            }
        };
        drop((heap, registered));
        // Deregistering needs the other rank's communicator.
        barrier.wait();
        comm.destroy()?;
        Ok(rows)
    });
    let mut table = setup.table("step, two threads as ranks", rows.swap_remove(0)?)?;
    for ([heap, alone, pool], times) in [(EXCHANGE, 5.0), (ALL_TO_ALL, 4.0)] {
        let target = |bound| has_targets.then_some(bound);
        table.compare(
            format!("{heap}, over that route alone"),
            table.ratio(heap, alone),
            target(Bound::AtMost(1.1)),
        );
        table.compare(
            format!("{heap}, times faster than the pool"),
            table.ratio(pool, heap),
            target(Bound::AtLeast(times)),
        );
    }
    table.withhold_if_simulated();
    Ok(table)
}
