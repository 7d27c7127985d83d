//! A heap's collective calls. Each begins with a round in which the ranks also tell what they have finished with.
//!
//! Shared chunks of up to 32 MiB, and reserved ones, take any buffer. A larger one takes buffers of at least a quarter
//! of its size, and goes when it is idle and the heap grows by one that can take its place. When a rank is short of
//! memory, the heap gives back its idle chunks, takes the smallest chunk that will do, and then uses any hole that
//! fits, before it refuses.
#![forbid(unsafe_code)]

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::chunks::Chunks;
use super::frees::{Backlog, Effort, Outlook};
use super::registrars::Collective;
use super::routes::{self, Routes};
use super::space::{self, Idle, Space};
use super::state::{Agreed, State};
use crate::group::part::Supply;
use crate::group::window;
use crate::group::wire::{Channel, dissenter};
use crate::pool::placement::{BlockId, MOST_BYTES, Need, Tier, bytes_of};
use crate::registrar::CommRef;
use crate::{Error, Result};

/// A rank that names no communicator.
const NO_SLOT: u64 = u64::MAX;

/// What a rank says in the first round of a call, and in those that only free.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Word {
    /// The call's arguments.
    value: u64,
    detail: u32,
    heap: u32,
    outlook: u16,
    /// How many of `finished` it has filled.
    count: u16,
    finished: [BlockId; 21],
}

fn most(all: &[Word]) -> usize {
    all.iter().map(|word| word.value).max().unwrap_or(0) as usize
}

fn check_size(bytes: usize) -> Result<u64> {
    match bytes <= MOST_BYTES / 2 {
        true => Ok(bytes as u64),
        false => Err(Error::invalid(format!(
            "no device has room for {bytes} bytes. Check for a negative number or an overflow."
        ))),
    }
}

/// One collective call on one rank.
pub(super) struct Session<'a> {
    state: &'a Arc<State>,
    channel: &'a mut Channel,
    space: &'a mut Space,
    chunks: &'a mut Chunks,
    backlog: &'a mut Backlog,
    /// What another round needs in order to free more, if one can.
    next_effort: Option<Effort>,
}

impl<'a> Session<'a> {
    pub(super) fn new(state: &'a Arc<State>, channel: &'a mut Channel, agreed: &'a mut Agreed) -> Self {
        let Agreed { space, chunks, backlog } = agreed;
        Self { state, channel, space, chunks, backlog, next_effort: None }
    }

    /// A round. What a rank tells stays in its backlog unless all have heard it.
    fn confer(&mut self, arguments: Result<(u64, u32)>, effort: Effort) -> Result<Vec<Word>> {
        let State { group, buffers, number, .. } = &**self.state;
        let mine = arguments.and_then(|(value, detail)| {
            self.backlog.review(buffers, group.pool(), effort)?;
            let mut word = Word { value, detail, heap: *number, ..Word::zeroed() };
            let (count, outlook) = self.backlog.tell(&mut word.finished);
            Ok(Word { count: count as u16, outlook: outlook as u16, ..word })
        });
        let all = self.channel.round(mine)?;
        if let Some(rank) = dissenter(&all, |word| word.heap) {
            return Err(Error::RanksDisagree(format!(
                "ranks 0 and {rank} mean different heaps. Make the same calls in the same order on all ranks."
            )));
        }
        self.backlog.note_heard(all[group.rank()].count.into());
        let finished = all.iter().flat_map(|word| word.finished.iter().take(word.count.into()));
        buffers.note_reusable(finished.map(|&block| self.space.note_finished(block)).sum::<Result<_>>()?);
        self.next_effort = Outlook::effort(all.iter().map(|word| word.outlook).max().unwrap_or(0));
        Ok(all)
    }

    fn open(&mut self, arguments: Result<(u64, u32)>) -> Result<Vec<Word>> {
        self.confer(arguments, Effort::Glance)
    }

    /// Frees more and more until `attempt` succeeds, or no rank has anything left to tell or to wait for.
    fn free_until<T>(&mut self, mut attempt: impl FnMut(&mut Space) -> Option<T>) -> Result<Option<T>> {
        loop {
            match (attempt(self.space), self.next_effort) {
                (None, Some(effort)) => self.confer(Ok((0, 0)), effort)?,
                (outcome, _) => return Ok(outcome),
            };
        }
    }

    fn free_all(&mut self) -> Result<()> {
        self.free_until(|_| None::<()>).map(drop)
    }

    fn publish(&self) {
        self.state.directory.store(Arc::new(self.chunks.directory()));
    }

    /// Gives the address and the size of the largest buffer that any rank asks for.
    pub(super) fn alloc(&mut self, bytes: usize, alignment: usize) -> Result<(usize, usize)> {
        let usable = match alignment <= crate::memory::GRANULE {
            true => self.state.group.pool().device().context().check().and(check_size(bytes)),
            false => Err(Error::invalid("a buffer is aligned to 2 MiB at the most. Use another type.")),
        };
        let all = self.open(usable.map(|bytes| (bytes, alignment as u32)))?;
        let (bytes, alignment) = (most(&all), all.iter().map(|word| word.detail).fold(1, u32::max));
        if bytes == 0 {
            return Ok((0, 0));
        }
        let need = space::need(bytes, alignment as usize);
        let place = match self.free_until(|space| space.take(need, false))? {
            Some(place) => place,
            None => {
                let (size, tier) = space::growth(need, self.chunks.granularity());
                match self.grow(need, size, tier) {
                    Ok(()) => self.space.take(need, false).expect("the new chunk has room"),
                    Err(error) if error.is_shortage() => self.space.take(need, true).ok_or(error)?,
                    Err(error) => return Err(error),
                }
            }
        };
        let address = self.chunks.all()[&place.chunk].info().base + place.offset;
        self.state.buffers.add(address, &place);
        Ok((address, bytes))
    }

    pub(super) fn reserve(&mut self, bytes: usize) -> Result<()> {
        let need = space::need(most(&self.open(check_size(bytes).map(|bytes| (bytes, 0)))?), 1);
        if need.units == 0 || self.free_until(|space| space.reserve(need).then_some(()))?.is_some() {
            return Ok(());
        }
        self.grow(need, bytes_of(need.units).next_multiple_of(self.chunks.granularity()), Tier::Reserved)
    }

    /// Adds a chunk of `wanted` bytes. If some rank is short of memory, the idle chunks go, and the least will do.
    fn grow(&mut self, need: Need, wanted: usize, tier: Tier) -> Result<()> {
        let least = bytes_of(need.units).next_multiple_of(self.chunks.granularity());
        let (idle, could_fit) = (self.space.idle(), least <= self.state.group.0.layout.device_bytes);
        match self.add_chunk(wanted, tier) {
            Ok(()) => self.release(idle.into_iter().filter(|idle| idle.is_outgrown_by(wanted))),
            Err(error) if error.is_shortage() && could_fit && (least < wanted || !idle.is_empty()) => {
                self.release(idle);
                // The memory is free only once all peers have unmapped it.
                self.channel.round(Ok(()))?;
                self.add_chunk(least, tier)?;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn add_chunk(&mut self, bytes: usize, tier: Tier) -> Result<()> {
        let number = self.chunks.grow((&self.state.group, self.channel), bytes, self.state.clone())?;
        self.space.add(number, bytes, tier);
        self.publish();
        Ok(())
    }

    fn release(&mut self, chunks: impl IntoIterator<Item = Idle>) {
        for Idle { number, .. } in chunks {
            self.space.remove(number);
            self.chunks.release(&self.state.group, number);
        }
        self.publish();
    }

    pub(super) fn trim(&mut self, keep_bytes: usize) -> Result<usize> {
        let waited = self.backlog.wait_for_launches(&self.state.buffers, self.state.group.pool());
        let keep_bytes = most(&self.open(waited.map(|()| (keep_bytes as u64, 0)))?);
        self.free_all()?;
        let mut idle = self.space.idle();
        let mut room = keep_bytes;
        idle.retain(|idle| room.checked_sub(idle.bytes).map(|left| room = left).is_none());
        let released = idle.iter().map(|idle| idle.bytes).sum();
        self.release(idle);
        self.channel.round(Ok(())).map(|_| released)
    }

    pub(super) fn add_window(&mut self, comm: Option<CommRef>) -> Result<()> {
        let group = &self.state.group;
        let usable = comm.as_ref().map_or(Ok(()), |comm| match self.chunks.slot_of(comm) {
            None => comm.check_usable_in(group.pool().device().runtime()),
            Some(_) => Err(Error::invalid(format!("the heap already has windows on {comm:?}. Add it once."))),
        });
        if most(&self.open(usable.map(|()| (comm.is_some().into(), 0)))?) == 0 {
            return Err(Error::invalid(
                "no rank named a communicator. Pass one on the ranks that are in it.",
            ));
        }
        window::check_whole(self.channel, comm.as_ref())?;
        self.chunks.add_window(group, self.channel, comm)?;
        self.publish();
        Ok(())
    }

    /// Opens a call about communicators that were added together. Gives their slot, unless no rank named one.
    fn open_on(&mut self, comm: Option<&CommRef>) -> Result<Option<usize>> {
        let mine = comm.map_or(Ok(NO_SLOT), |comm| {
            let unknown = || Error::invalid(format!("the heap has no windows on {comm:?}. Add them first."));
            self.chunks.slot_of(comm).map(|slot| slot as u64).ok_or_else(unknown)
        });
        let all = self.open(mine.map(|slot| (slot, 0)))?;
        let Some(first) = all.iter().position(|word| word.value != NO_SLOT) else { return Ok(None) };
        let slot = all[first].value as usize;
        let is_astray =
            comm.map_or(self.chunks.has_comm_in(slot), |comm| self.chunks.slot_of(comm) != Some(slot));
        match self.channel.round(Ok(u8::from(is_astray)))?.iter().position(|&is_astray| is_astray != 0) {
            None => Ok(Some(slot)),
            Some(rank) => Err(Error::RanksDisagree(format!(
                "ranks {first} and {rank} did not name communicators that were added together. Pass on each rank \
                 what it passed then."
            ))),
        }
    }

    /// Waits until every rank's work has finished.
    fn quiesce(&mut self) -> Result<()> {
        self.channel.round(self.state.group.pool().synchronize()).map(drop)
    }

    pub(super) fn remove_window(&mut self, comm: Option<CommRef>) -> Result<()> {
        let unnamed =
            || Error::invalid("no rank named a communicator. Pass on each rank what it passed when adding.");
        let slot = self.open_on(comm.as_ref())?.ok_or_else(unnamed)?;
        self.quiesce()?;
        self.chunks.remove_window(slot);
        self.publish();
        // Deregistering needs the peers' communicators, which they may destroy when they return.
        self.channel.round(Ok(())).map(drop)
    }

    pub(super) fn routes(&mut self, comm: Option<CommRef>, has_zero_cta_policy: bool) -> Result<Routes> {
        let slot = self.open_on(comm.as_ref())?;
        if self.chunks.all().is_empty() {
            let need = space::need(1, 1);
            let (bytes, tier) = space::growth(need, self.chunks.granularity());
            self.grow(need, bytes, tier)?;
        }
        routes::agree(
            &self.state.group,
            self.channel,
            self.chunks,
            (slot, comm.as_ref()),
            has_zero_cta_policy,
        )
    }

    pub(super) fn add_registrar(&mut self, registrar: Result<Collective>) -> Result<()> {
        let registrar =
            registrar.and_then(|registrar| match self.chunks.slot_of_registrar(&registrar.name) {
                None => Ok(registrar),
                Some(_) => Err(Error::invalid(format!(
                    "the heap already has a registrar named {}. Add it once, or choose another name.",
                    registrar.name
                ))),
            });
        let terms = |it: &Collective| crc32fast::hash(format!("{:?} {}", it.handles, it.name).as_bytes());
        let all =
            self.open(registrar.as_ref().map(|it| (it.granularity as u64, terms(it))).map_err(Error::clone))?;
        if let Some(rank) = dissenter(&all, |word| word.detail) {
            return Err(Error::RanksDisagree(format!(
                "ranks 0 and {rank} differ in the registrar's name or handle type. Pass the same on all ranks."
            )));
        }
        let mut registrar = registrar?;
        registrar.granularity = most(&all);
        let supply = self.make_way_for(&registrar)?;
        self.chunks.add_registrar((&self.state.group, self.channel), registrar, supply)?;
        self.publish();
        Ok(())
    }

    /// Releases the chunks that a registrar cannot take. Gives the supply that it needs, if that is a new one.
    fn make_way_for(&mut self, registrar: &Collective) -> Result<Option<Supply>> {
        let (old, name) = (self.chunks.supply(), &registrar.name);
        let new = old.with_handles(&self.state.group, registrar.handles);
        let (new, changes) = self.channel.after(new, |new| u8::from(new.pool.id() != old.pool.id()))?;
        let is_new = changes.contains(&1);
        if let Some(other) = self.chunks.chooser_of_handles().filter(|_| is_new) {
            return Err(Error::invalid(format!(
                "{name} and {other} need different handle types. Give each a heap of its own."
            )));
        }
        let is_unfit = |bytes: usize| is_new || !bytes.is_multiple_of(registrar.granularity);
        let unfit = self.chunks.all().values().filter(|chunk| is_unfit(chunk.part().buffer.bytes())).count();
        if unfit > 0 {
            self.free_all()?;
            let idle: Vec<_> = self.space.idle().into_iter().filter(|idle| is_unfit(idle.bytes)).collect();
            if idle.len() < unfit {
                return Err(Error::Busy(format!(
                    "the heap has buffers in chunks whose size or handle type {name} does not take. Add it before \
                     allocating, or free those on all ranks first."
                )));
            }
            self.release(idle);
        }
        Ok(is_new.then_some(new))
    }

    pub(super) fn remove_registrar(&mut self, name: &str) -> Result<()> {
        let unknown = || Error::invalid(format!("the heap has no registrar named {name}. Check the name."));
        let mine = self.chunks.slot_of_registrar(name).ok_or_else(unknown);
        let all = self.open(mine.map(|slot| (slot as u64, 0)))?;
        if let Some(rank) = dissenter(&all, |word| word.value) {
            return Err(Error::RanksDisagree(format!(
                "ranks 0 and {rank} named different registrars. Remove them in the same order on all ranks."
            )));
        }
        self.quiesce()?;
        self.chunks.remove_registrar(&self.state.group, most(&all));
        self.publish();
        Ok(())
    }
}
