//! Pools, and what may keep their chunks.

use std::ops::Range;

use dunnage::{Backing, BoundStream, ErrorKind, PoolOptions};

use super::buffers::Buffer;
use super::ledger::overlap;
use super::streams::Sort;
use super::{Input, MIB, Step, World};

pub const GRANULE: usize = 2 * MIB;

pub struct Pool {
    pub pool: dunnage::Pool,
    pub backing: Backing,
    pub limit: usize,
    /// By stream number.
    pub bound: Vec<(usize, BoundStream)>,
    pub buffers: Vec<Buffer>,
    has_reserved: bool,
}

impl Pool {
    pub fn binding(&self, stream: usize) -> Option<&BoundStream> {
        self.bound.iter().find(|(number, _)| *number == stream).map(|(_, bound)| bound)
    }
}

impl World {
    pub(super) fn new_pool(&mut self, input: &mut Input) -> Step {
        (self.pools.len() < 2).then_some(())?;
        let backing = input.choose(&[Backing::Vmm, Backing::Vmm, Backing::Vmm, Backing::MemAlloc]);
        let limit = input.choose(&[usize::MAX, 16 * MIB, usize::MAX, 7 * MIB, 40 * MIB]);
        let mut options =
            PoolOptions::new().backing(backing).peer_access(input.one_in(4) && backing == Backing::Vmm);
        if limit != usize::MAX {
            options = options.limit(limit);
        }
        if let Some(bytes) = input.choose(&[None, Some(0), Some(4 * MIB)]) {
            options = options.max_idle(bytes);
        }
        if let Some(bytes) = input.choose(&[None, Some(1), Some(4 * MIB)]) {
            options = options.chunk_bytes(bytes);
        }
        note!(self, "{options:?}");
        let outcome = self.call(|world| dunnage::Pool::with_options(&world.device, options));
        assert!(!outcome.is_calm || outcome.result.is_ok() || self.is_device_small(), "{:?}", outcome.result);
        let pool = outcome.result.ok()?;
        self.pools.push(Pool {
            pool,
            backing,
            limit,
            bound: Vec::new(),
            buffers: Vec::new(),
            has_reserved: false,
        });
        Some(())
    }

    pub(super) fn is_device_small(&self) -> bool {
        self.sim.profile().device_bytes < 1 << 30
    }

    pub(super) fn drop_pool(&mut self, input: &mut Input) -> Step {
        input.index(&self.pools).map(|index| self.remove_pool(index))
    }

    /// Its buffers go with it.
    pub(super) fn remove_pool(&mut self, index: usize) {
        self.end_capture();
        self.cancel_faults();
        let mut pool = self.pools.remove(index);
        pool.buffers.drain(..).for_each(Buffer::leak);
        self.ledger.lock().attached.retain(|&(id, _)| id != pool.pool.id());
        self.call(|_| drop(pool));
    }

    pub(super) fn reserve(&mut self, input: &mut Input) -> Step {
        let (index, bytes) = (input.index(&self.pools)?, input.size());
        self.end_capture();
        self.pools[index].has_reserved = true;
        let outcome = self.call(|world| world.pools[index].pool.reserve(bytes));
        note!(self, "pool {index}, {bytes} bytes: {:?}", outcome.result);
        if outcome.is_calm && outcome.result.is_ok() {
            let pool = &self.pools[index].pool;
            let before = pool.stats().chunks_created;
            let address = pool.alloc_raw(bytes).expect("reserved room can be allocated");
            assert_eq!(pool.stats().chunks_created, before, "the pool grew although room was reserved");
            self.check_reuse(&(address..address + bytes), None, false);
            self.pools[index].buffers.push(Buffer::raw(address..address + bytes));
        }
        Some(())
    }

    pub(super) fn trim(&mut self, input: &mut Input) -> Step {
        let (index, keep) = (input.index(&self.pools)?, input.choose(&[0, 0, 4 * MIB, 10 * MIB]));
        self.end_capture();
        let before = self.chunks(index);
        let outcome = self.call(|world| world.pools[index].pool.trim(keep));
        note!(self, "pool {index}, keeping {keep}: {:?}", outcome.result);
        outcome.is_calm.then_some(())?;
        let after = self.chunks(index);
        let gone: Vec<_> = before.iter().filter(|chunk| !after.contains(chunk)).collect();
        assert_eq!(outcome.result.unwrap(), gone.iter().map(|chunk| chunk.len()).sum::<usize>());
        assert!(
            gone.iter().all(|chunk| self.ledger.memory_at(chunk.start) == 0),
            "a trimmed chunk is mapped"
        );
        assert!(self.idle_bytes(index) <= keep, "a trim left idle chunks");
        Some(())
    }

    fn chunks(&self, index: usize) -> Vec<Range<usize>> {
        let mut pools = self.runtime.snapshot().unwrap().pools.into_iter();
        let pool = pools.find(|pool| pool.info.id == self.pools[index].pool.id()).unwrap();
        pool.chunks.iter().map(|chunk| chunk.base..chunk.base + chunk.bytes).collect()
    }

    /// What even a wait for the context would not make free, in order of address.
    fn occupied(&self, index: usize) -> Vec<Range<usize>> {
        let is_beyond_reach =
            |stream: Option<(usize, Sort)>| stream.is_none_or(|(_, sort)| sort == Sort::Peer);
        let claims = self.streams.claims.iter().filter(|claim| !claim.ended.is_set());
        let claimed = claims.filter(|claim| is_beyond_reach(claim.stream)).map(|claim| claim.range.clone());
        let mut all: Vec<_> =
            claimed.chain(self.pools[index].buffers.iter().map(Buffer::footprint)).collect();
        all.sort_by_key(|range| range.start);
        all
    }

    /// The bytes of the chunks that no buffer, graph, other device or lease has a reason to keep.
    fn idle_bytes(&self, index: usize) -> usize {
        let mut kept = self.occupied(index);
        kept.extend(self.leases.iter().filter_map(|lease| lease.live_range(self)));
        let chunks = self.chunks(index).into_iter();
        chunks.filter(|chunk| !kept.iter().any(|range| overlap(range, chunk))).map(|chunk| chunk.len()).sum()
    }

    /// Checks that a call which could wait was refused only because the memory is not there.
    pub(super) fn check_shortage(
        &self,
        index: usize,
        kind: ErrorKind,
        bytes: usize,
        alignment: Option<usize>,
        is_plain: bool,
    ) {
        let (pool, least) = (&self.pools[index], bytes.next_multiple_of(GRANULE));
        if bytes > pool.limit.min(self.sim.profile().device_bytes) {
            return;
        }
        let (chunks, occupied) = (self.chunks(index), self.occupied(index));
        assert_eq!(self.idle_bytes(index), 0, "an allocation failed although chunks are idle");
        if kind == ErrorKind::LimitReached {
            assert!(
                chunks.iter().map(Range::len).sum::<usize>() + least > pool.limit,
                "the limit is not reached"
            );
        } else {
            assert!(self.device.context().memory_info().unwrap().0 < least, "the device is not full");
            for other in (0..self.pools.len()).filter(|&other| is_plain && !self.pools[other].has_reserved) {
                assert_eq!(self.idle_bytes(other), 0, "out of memory although another pool has idle chunks");
            }
        }
        // A dedicated buffer has no alignment here, and may own a chunk that is larger than the model knows.
        let Some(alignment) = alignment else { return };
        for chunk in chunks.iter().filter(|chunk| {
            !occupied.iter().any(|range| range.start == chunk.start && range.len() % GRANULE == 0)
        }) {
            let mut start = chunk.start;
            for range in
                occupied.iter().filter(|range| overlap(range, chunk)).chain([&(chunk.end..chunk.end)])
            {
                assert!(
                    start.next_multiple_of(alignment) + bytes > range.start,
                    "a gap at {start:#x} was overlooked"
                );
                start = start.max(range.end);
            }
        }
    }

    /// What the library reports is what the model has.
    pub(super) fn query(&mut self, input: &mut Input) -> Step {
        let pool = &self.pools[input.index(&self.pools)?];
        let mut ranges: Vec<_> = pool.buffers.iter().map(|buffer| buffer.range.clone()).collect();
        let mut listed: Vec<_> =
            pool.pool.buffers().iter().map(|it| it.address..it.address + it.bytes).collect();
        ranges.sort_by_key(|range| range.start);
        listed.sort_by_key(|range| range.start);
        assert_eq!(listed, ranges);
        let stats = pool.pool.stats();
        assert_eq!(
            (stats.live_buffers, stats.live_bytes),
            (ranges.len(), ranges.iter().map(Range::len).sum())
        );
        assert!(stats.live_bytes + stats.idle_bytes + stats.graph_bytes <= stats.reserved_bytes);
        assert!(stats.peak_reserved_bytes <= pool.limit);
        assert_eq!(stats.chunks_created - stats.chunks_released, stats.chunks as u64);
        let buffer = &pool.buffers[input.index(&pool.buffers)?];
        let address = input.part_of(&buffer.range).start;
        let query = pool.pool.query(address).unwrap();
        let found = query.buffer.expect("an interior address finds its buffer");
        assert_eq!((found.address, found.label.is_some()), (buffer.range.start, buffer.has_label));
        assert_eq!(query.region.base + found.offset, buffer.range.start);
        assert_eq!(self.runtime.classify(address).unwrap(), query.region);
        assert_eq!(self.runtime.pool_of(address).unwrap().id(), pool.pool.id());
        Some(())
    }
}
