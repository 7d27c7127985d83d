//! Registration records and windows. As in NCCL, a record is only a range of addresses until a transfer uses
//! it; from then on it stands for the memory that was mapped there at that time.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::NcclTable;
use super::comm::Purpose;
use super::link::Message;
use crate::sim::memory::{Kind, Physical, View, overlap};
use crate::sim::state::{Call, Outcome, State, require};
use crate::sim::work::Work;
use crate::sys::NcclError as E;

const PAGE: usize = 4096;
/// NCCL drops a destroyed graph's references only while it queues later work, after 3 to 10 operations.
const OPERATIONS_TO_RECLAIM: usize = 3;

/// Physical memory, each with the address at which it was mapped.
#[derive(Clone, Default)]
pub(super) struct Bound(Vec<(Arc<Physical>, usize)>);

impl Bound {
    /// The parts of `range` that lie in this memory: each with its memory, offset and size.
    fn parts(&self, range: &Range<usize>) -> impl Iterator<Item = (&Arc<Physical>, usize, usize)> {
        self.0.iter().filter_map(|(physical, base)| {
            let (start, end) = (range.start.max(*base), range.end.min(base + physical.bytes));
            (start < end).then(|| (physical, start - base, end - start))
        })
    }

    fn covers(&self, range: &Range<usize>) -> bool {
        self.parts(range).map(|part| part.2).sum::<usize>() == range.len()
    }

    fn same_over(&self, other: &Self, range: &Range<usize>) -> bool {
        let name = |(physical, offset, bytes): (&Arc<Physical>, _, _)| (physical.id, offset, bytes);
        self.parts(range).map(name).eq(other.parts(range).map(name))
    }

    /// # Safety
    /// The view is not used after `self` is dropped.
    pub(super) unsafe fn view(&self, range: &Range<usize>) -> Option<View> {
        let touch = |(physical, offset, bytes): (&Arc<Physical>, _, _)| {
            physical.touch(offset, bytes).ok().map(|host| host..host + bytes)
        };
        // SAFETY: the pieces lie in physical memory that `self` keeps alive.
        self.parts(range).map(touch).collect::<Option<_>>().map(|pieces| unsafe { View::new(pieces) })
    }
}

pub(super) struct Record {
    pub comm: u64,
    /// Greater than the id of every region that existed when it was made.
    id: u64,
    asked: Range<usize>,
    pub pages: Range<usize>,
    pub window: bool,
    /// A window's place in the space that all ranks' windows share.
    offset: usize,
    /// References by the program, and by captured work.
    local: usize,
    captured: usize,
    bound: Option<Bound>,
}

/// One communicator's records by address.
#[derive(Default)]
pub(super) struct RecordIndex {
    starts: BTreeSet<(usize, usize)>,
    longest: usize,
    /// The references of destroyed graphs: each one's handle, and the operations left until it is dropped.
    orphaned: Vec<(usize, usize)>,
}

impl NcclTable {
    /// The handles and records of a communicator that overlap a range, lowest first.
    pub(super) fn records_at(
        &self,
        comm: u64,
        range: &Range<usize>,
    ) -> impl Iterator<Item = (usize, &Record)> {
        let index = self.comms.get(&comm).map(|comm| &comm.records);
        let near = index
            .map(|index| index.starts.range((range.start.saturating_sub(index.longest), 0)..(range.end, 0)));
        let records =
            near.into_iter().flatten().filter_map(|&(_, handle)| Some((handle, self.records.get(handle)?)));
        records.filter(|(_, record)| overlap(&record.pages, range))
    }

    /// Whether the region with this id and range was registered with any communicator, and still is.
    pub(in crate::sim) fn holds(&self, region: u64, range: &Range<usize>) -> bool {
        let mut records = self.comms.keys().flat_map(|&comm| self.records_at(comm, range));
        records.any(|(_, record)| record.id > region && overlap(&record.asked, range))
    }

    /// The handle and id of the first record that contains a range and passes `test`.
    pub(super) fn record_over(
        &self,
        comm: u64,
        range: &Range<usize>,
        test: fn(&Record) -> bool,
    ) -> Option<(usize, u64)> {
        let contains = |record: &Record| record.pages.start <= range.start && range.end <= record.pages.end;
        self.records_at(comm, range)
            .find(|(_, record)| contains(record) && test(record))
            .map(|(handle, record)| (handle, record.id))
    }

    fn windows(&self, comm: u64) -> impl Iterator<Item = &Record> {
        self.records_at(comm, &(0..usize::MAX)).map(|(_, record)| record).filter(|record| record.window)
    }

    /// The offset and size of each of this rank's open windows.
    fn open_windows(&self, comm: u64) -> BTreeSet<(usize, usize)> {
        self.windows(comm).map(|record| (record.offset, record.pages.len())).collect()
    }

    /// The first gap between them that has room for `bytes`.
    fn place_window(&self, comm: u64, bytes: usize) -> usize {
        let taken = self.open_windows(comm);
        taken.into_iter().fold(0, |gap, (start, size)| if gap + bytes <= start { gap } else { start + size })
    }

    /// Where a range lies in the space that all ranks' windows share, if it is in a window.
    pub(super) fn symmetric_offset(&self, comm: u64, range: &Range<usize>) -> Option<usize> {
        let window = self.records.get(self.record_over(comm, range, |record| record.window)?.0)?;
        Some(window.offset + range.start - window.pages.start)
    }

    /// Leaves a destroyed graph's reference for later operations to drop, unless the communicator is gone.
    pub(super) fn orphan(&mut self, comm: u64, handle: usize) {
        if let Some(comm) = self.comms.get_mut(&comm) {
            comm.records.orphaned.push((handle, OPERATIONS_TO_RECLAIM));
        }
    }

    /// Counts one operation on a communicator, and drops the references whose time has come.
    pub(super) fn reclaim(&mut self, comm: u64) {
        let Some(index) = self.comms.get_mut(&comm).map(|comm| &mut comm.records) else { return };
        index.orphaned.iter_mut().for_each(|(_, left)| *left -= 1);
        for (handle, _) in index.orphaned.extract_if(.., |(_, left)| *left == 0).collect::<Vec<_>>() {
            if let Some(record) = self.records.get_mut(handle) {
                record.captured -= 1;
                self.drop_unreferenced(handle);
            }
        }
    }

    /// Tells whether the record went.
    fn drop_unreferenced(&mut self, handle: usize) -> bool {
        let unused = self.records.get(handle).is_some_and(|record| record.local + record.captured == 0);
        let Some(record) = unused.then(|| self.records.remove(handle)).flatten() else { return false };
        self.comms
            .get_mut(&record.comm)
            .map(|comm| comm.records.starts.remove(&(record.pages.start, handle)));
        true
    }
}

impl State {
    /// The handle and id of the record that an operand goes through. Outside a capture, NCCL passes over one that
    /// only graphs refer to.
    pub(super) fn record_for(&self, comm: u64, range: &Range<usize>) -> Option<(usize, u64)> {
        let first = self.nccl.record_over(comm, range, |_| true);
        first.filter(|&(handle, _)| self.nccl.records.get(handle).is_some_and(|record| record.local > 0))
    }

    /// As `record_for` in a capture, where the graph takes a reference. With `registers`, NCCL itself makes a record
    /// of a VMM operand's mappings if they have none.
    pub(super) fn capture_record(
        &mut self,
        comm: u64,
        range: &Range<usize>,
        registers: bool,
    ) -> Option<(usize, u64)> {
        if self.nccl.record_over(comm, range, |_| true).is_none() && registers {
            let Bound(parts) = self.mapped(range)?;
            let mappings = parts.first()?.1..parts.last().map(|(physical, base)| base + physical.bytes)?;
            let handle = self.add_record(comm, mappings, None).ok()?;
            self.nccl.records.get_mut(handle)?.local = 0;
        }
        let found = self.nccl.record_over(comm, range, |_| true)?;
        self.nccl.records.get_mut(found.0)?.captured += 1;
        Some(found)
    }

    /// The VMM device memory that covers a range now.
    fn mapped(&self, range: &Range<usize>) -> Option<Bound> {
        let regions = self.memory.cover(range).filter(|_| self.profile.nccl_cumem)?.into_iter();
        let shareable =
            |(physical, _): &(Arc<Physical>, _)| physical.on_device() && physical.prop.handle_types != 0;
        let mapped = regions.map(|region| region.physical.clone().filter(|_| region.kind == Kind::Mapped));
        mapped.map(|physical| physical.filter(shareable)).collect::<Option<_>>().map(Bound)
    }

    fn add_record(&mut self, comm: u64, asked: Range<usize>, window: Option<Bound>) -> Outcome<usize> {
        let pages =
            asked.start / PAGE * PAGE..asked.end.checked_next_multiple_of(PAGE).ok_or(E::INVALID_ARGUMENT)?;
        self.comm(comm)?;
        let (id, start, bytes) = (self.new_id(), pages.start, pages.len());
        let offset = if window.is_some() { self.nccl.place_window(comm, bytes) } else { 0 };
        let (window, bound) = (window.is_some(), window);
        let record = Record { comm, id, asked, pages, window, offset, local: 1, captured: 0, bound };
        let handle = self.nccl.records.insert(record);
        let index = &mut self.comm(comm)?.records;
        index.starts.insert((start, handle));
        index.longest = index.longest.max(bytes);
        Ok(handle)
    }

    /// Writes a put's data. If this rank has closed the window, it goes to memory that only the sender still has.
    pub(super) fn land(&mut self, comm: u64, put: &Message) {
        let (offset, bytes) = (put.note as usize, put.data.len());
        let holds = |it: &&Record| it.offset <= offset && offset + bytes <= it.offset + it.pages.len();
        let Some(window) = self.nccl.windows(comm).find(holds).filter(|_| bytes > 0) else { return };
        let start = window.pages.start + offset - window.offset;
        // SAFETY: the view is gone before the window.
        let view = window.bound.as_ref().and_then(|bound| unsafe { bound.view(&(start..start + bytes)) });
        view.iter().for_each(|view| view.write(&put.data));
    }

    /// Where `bytes` at an offset in a window lie in the space that all ranks' windows share.
    pub(super) fn target(
        &mut self,
        comm: u64,
        (window, offset): (usize, usize),
        bytes: usize,
    ) -> Outcome<usize> {
        let Some(record) = self.nccl.records.get(window).filter(|it| it.window && it.comm == comm) else {
            return Err(self.dead(E::INVALID_ARGUMENT, "window", window));
        };
        match offset.saturating_add(bytes) <= record.asked.len() {
            true => Ok(record.offset + offset),
            false => {
                Err(self.refuse(E::INVALID_ARGUMENT, format_args!("a put runs past the end of its window")))
            }
        }
    }

    pub(super) fn register(&mut self, comm: u64, address: usize, bytes: usize) -> Outcome<usize> {
        // 2.19 registers only for NVLS, which is not simulated.
        if !self.profile.nccl_local_register || !self.nccl_since(22000) {
            return Ok(0);
        }
        let range = address..address.checked_add(bytes).ok_or(E::INVALID_ARGUMENT)?;
        if self.nccl_since(23000) {
            self.current().map_err(|_| E::UNHANDLED_CUDA)?;
            if !self.memory.region(address).ok_or(E::UNHANDLED_CUDA)?.on_device() {
                return Ok(0);
            }
        }
        let Some((handle, _)) = self.nccl.record_over(comm, &range, |record| !record.window) else {
            return self.add_record(comm, range, None);
        };
        self.nccl.records.get_mut(handle).ok_or(E::INTERNAL)?.local += 1;
        Ok(handle)
    }

    /// Drops one of the program's references to a record or a window.
    pub(super) fn deregister(&mut self, comm: u64, handle: usize, window: bool) -> Outcome {
        if handle == 0 {
            return Ok(());
        }
        // NCCL switches to the communicator's device, and does not always switch back.
        let context = self.comm(comm)?.context;
        self.set_current(context);
        let record = self.nccl.records.get_mut(handle);
        let id = match record
            .filter(|record| (record.comm, record.window) == (comm, window) && record.local > 0)
        {
            Some(record) => {
                record.local -= 1;
                record.id
            }
            None => {
                return Err(self.dead(E::INVALID_USAGE, if window { "window" } else { "record" }, handle));
            }
        };
        let uses = |work: &Work| work.legs().iter().any(|leg| leg.uses_record(id));
        if self.nccl.drop_unreferenced(handle) && !self.queue.select(|pending| uses(&pending.work)).is_empty()
        {
            self.breach("queued NCCL work still uses the record");
        }
        Ok(())
    }

    /// The memory through which a zero-copy transfer on this record goes, or `None` if it is staged after all.
    pub(super) fn bind(&mut self, handle: usize, range: &Range<usize>) -> Option<Bound> {
        let now = self.mapped(range).unwrap_or_default();
        if self.nccl.records.get(handle)?.bound.is_none() {
            let mut first = now.clone();
            if first.0.is_empty() || first.0.len() > 1 && self.nccl_since(22800) && !self.nccl_since(22902) {
                return None;
            }
            first.0.truncate(if self.nccl_since(22800) { usize::MAX } else { 1 });
            self.nccl.records.get_mut(handle)?.bound = Some(first);
        }
        let (bound, address) = (self.nccl.records.get(handle)?.bound.clone()?, range.start);
        if !bound.covers(range) {
            self.breach(format_args!(
                "the record over {address:#x} spans physical handles that peers have not mapped"
            ));
            return None;
        }
        if !bound.same_over(&now, range) {
            self.breach(format_args!(
                "a transfer at {address:#x} goes through a stale record, to the old memory"
            ));
        }
        Some(bound)
    }
}

impl Call<'_> {
    pub(super) fn register_window(&mut self, comm: u64, address: usize, bytes: usize) -> Outcome<usize> {
        if !self.has_windows() {
            return if self.nccl_since(22902) { Ok(0) } else { self.register(comm, address, bytes) };
        }
        let range = address..address.checked_add(bytes).ok_or(E::INVALID_ARGUMENT)?;
        require(bytes > 0 && address.is_multiple_of(PAGE), E::INVALID_ARGUMENT)?;
        let bound = self.mapped(&range).ok_or(E::INVALID_ARGUMENT)?;
        let offset = self.nccl.place_window(comm, bytes) as i64;
        let open = FxBuildHasher.hash_one(self.nccl.open_windows(comm)) as i64;
        let meeting = self.comm(comm)?.announce(comm, Purpose::Window, &[offset, open]);
        self.meet_or_defer(meeting)?;
        self.comm(comm)?.has_had_a_window = true;
        self.add_record(comm, range, Some(bound))
    }

    /// 2.27 hands out a window whether or not it has symmetric memory.
    pub(super) fn has_windows(&self) -> bool {
        (self.profile.nccl_windows || !self.nccl_since(22800)) && self.profile.vmm && self.profile.nccl_cumem
    }
}
