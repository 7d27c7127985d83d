//! A heap's memory on one rank, and all that it is made known to. Each list is in the same order on all ranks.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::directory::{Directory, Entry};
use super::registrars::Collective;
use super::space::ChunkNumber;
use crate::device::MemoryKind;
use crate::group::part::{Part, Supply};
use crate::group::window::Window;
use crate::group::wire::Channel;
use crate::group::{Group, WorkspaceOptions};
use crate::memory::GRANULE;
use crate::pool::Tenant;
use crate::registrar::CommRef;
use crate::{HandlePolicy, PointerInfo, Result};

pub(super) struct Chunk {
    /// One for each of the heap's communicators. They come first, as they hold leases on the part.
    windows: Vec<Window>,
    /// One for each of its collective registrars.
    handles: Vec<usize>,
    part: Part,
}

impl Chunk {
    pub(super) fn info(&self) -> &PointerInfo {
        &self.part.registrations.chunk.seen.info
    }

    pub(super) fn part(&self) -> &Part {
        &self.part
    }

    pub(super) fn window(&self, slot: usize) -> &Window {
        &self.windows[slot]
    }

    /// **Collective.** After a failure, the caller withdraws the registration.
    fn add_window(&mut self, group: &Group, channel: &mut Channel, comm: Option<&CommRef>) -> Result<()> {
        self.part.registrations.extend(channel, [comm])?;
        self.windows.push(match self.info().kind {
            MemoryKind::Vmm => Window::open(group, channel, comm, &self.part)?,
            kind => Window::Unavailable(format!("the pool has {kind}, and a window needs device VMM memory")),
        });
        Ok(())
    }

    /// Local. The work that uses the window has finished.
    fn remove_window(&mut self, slot: usize, comm: Option<&CommRef>) {
        if slot < self.windows.len() {
            self.windows.remove(slot);
        }
        comm.into_iter().for_each(|comm| self.part.registrations.remove(comm));
    }

    fn register(&mut self, group: &Group, channel: &mut Channel, with: &Collective) -> Result<()> {
        let handle = with.register((channel, group.size()), group.pool().device().context(), self.info())?;
        self.handles.push(handle);
        Ok(())
    }

    /// Does nothing if the chunk did not get as far as that registrar.
    fn deregister(&mut self, group: &Group, slot: usize, from: &Collective) {
        if slot < self.handles.len() {
            let handle = self.handles.remove(slot);
            from.deregister(group.pool().device().context(), self.info(), handle);
        }
    }

    fn deregister_all(&mut self, group: &Group, registrars: &[Collective]) {
        registrars.iter().enumerate().rev().for_each(|(slot, from)| self.deregister(group, slot, from));
    }

    /// **Blocking.** Gives its memory back to the driver.
    fn release(self) {
        let (pool, base) = (self.part.buffer.pool(), self.info().base);
        drop(self);
        pool.release_chunk(base);
    }
}

pub(super) struct Chunks {
    all: BTreeMap<ChunkNumber, Chunk>,
    made: usize,
    /// `None` where this rank is in none of the communicators that were added together.
    comms: Vec<Option<CommRef>>,
    registrars: Vec<Collective>,
    /// Where all the chunks are from.
    supply: Supply,
    options: WorkspaceOptions,
}

impl Chunks {
    pub(super) fn new(supply: Supply, options: WorkspaceOptions) -> Self {
        Self { all: BTreeMap::new(), made: 0, comms: Vec::new(), registrars: Vec::new(), supply, options }
    }

    pub(super) fn all(&self) -> &BTreeMap<ChunkNumber, Chunk> {
        &self.all
    }

    pub(super) fn supply(&self) -> &Supply {
        &self.supply
    }

    /// Chunks' sizes are multiples of this.
    pub(super) fn granularity(&self) -> usize {
        self.registrars.iter().map(|registrar| registrar.granularity).fold(GRANULE, usize::max)
    }

    /// A registrar that has fixed the handle type.
    pub(super) fn chooser_of_handles(&self) -> Option<&str> {
        self.registrars.iter().find(|it| it.handles != HandlePolicy::Auto).map(|it| &*it.name)
    }

    pub(super) fn slot_of(&self, comm: &CommRef) -> Option<usize> {
        self.comms.iter().position(|known| known.as_ref().is_some_and(|known| known.id() == comm.id()))
    }

    pub(super) fn has_comm_in(&self, slot: usize) -> bool {
        self.comms.get(slot).is_some_and(|comm| comm.as_ref().is_some_and(|comm| comm.check_open().is_ok()))
    }

    pub(super) fn slot_of_registrar(&self, name: &str) -> Option<usize> {
        self.registrars.iter().position(|registrar| &*registrar.name == name)
    }

    /// **Collective.** Makes a chunk on all ranks, or on none. Frees of its addresses go to `tenant`.
    pub(super) fn grow(
        &mut self,
        (group, channel): (&Group, &mut Channel),
        bytes: usize,
        tenant: Arc<dyn Tenant>,
    ) -> Result<ChunkNumber> {
        let chunk = self.supply.pool.undoing_growth(|| {
            let part = Part::new(group, channel, &self.supply, bytes, &self.options)?;
            let mut chunk = Chunk { windows: Vec::new(), handles: Vec::new(), part };
            for comm in &self.comms {
                chunk.add_window(group, channel, comm.as_ref().filter(|comm| comm.check_open().is_ok()))?;
            }
            let registered = self.registrars.iter().try_for_each(|with| chunk.register(group, channel, with));
            registered.inspect_err(|_| chunk.deregister_all(group, &self.registrars))?;
            Ok(chunk)
        })?;
        chunk.part.buffer.sublet(tenant);
        self.made += 1;
        self.all.insert(self.made, chunk);
        Ok(self.made)
    }

    /// **Blocking.** All ranks call this together, for a chunk that all have finished with.
    pub(super) fn release(&mut self, group: &Group, number: ChunkNumber) {
        if let Some(mut chunk) = self.all.remove(&number) {
            chunk.deregister_all(group, &self.registrars);
            chunk.release();
        }
    }

    /// **Blocking.** Local, as no collective registrar is left.
    pub(super) fn release_all(self) {
        self.all.into_values().for_each(Chunk::release);
    }

    /// **Collective.** Gives every chunk a window, or none.
    pub(super) fn add_window(
        &mut self,
        group: &Group,
        channel: &mut Channel,
        comm: Option<CommRef>,
    ) -> Result<()> {
        let added =
            self.all.values_mut().try_for_each(|chunk| chunk.add_window(group, channel, comm.as_ref()));
        self.comms.push(comm);
        added.inspect_err(|_| self.remove_window(self.comms.len() - 1))
    }

    /// All ranks call this together, once the work that uses the windows has finished.
    pub(super) fn remove_window(&mut self, slot: usize) {
        let comm = self.comms.remove(slot);
        self.all.values_mut().for_each(|chunk| chunk.remove_window(slot, comm.as_ref()));
    }

    /// **Collective.** Registers every chunk, or none. If there is a new supply, no chunk is left of the old.
    pub(super) fn add_registrar(
        &mut self,
        (group, channel): (&Group, &mut Channel),
        registrar: Collective,
        supply: Option<Supply>,
    ) -> Result<()> {
        supply.into_iter().for_each(|supply| self.supply = supply);
        let added = self.all.values_mut().try_for_each(|chunk| chunk.register(group, channel, &registrar));
        self.registrars.push(registrar);
        added.inspect_err(|_| self.remove_registrar(group, self.registrars.len() - 1))
    }

    /// All ranks call this together.
    pub(super) fn remove_registrar(&mut self, group: &Group, slot: usize) {
        let registrar = self.registrars.remove(slot);
        self.all.values_mut().for_each(|chunk| chunk.deregister(group, slot, &registrar));
    }

    pub(super) fn first_registrar(&self) -> Option<Arc<str>> {
        self.registrars.first().map(|registrar| registrar.name.clone())
    }

    pub(super) fn directory(&self) -> Directory {
        let entry = |chunk: &Chunk| Entry {
            base: chunk.info().base,
            bytes: chunk.part.buffer.bytes(),
            windows: (self.comms.iter().zip(&chunk.windows))
                .filter_map(|(comm, window)| {
                    let handle = window.handle().map(Ok).or_else(|| Some(Err(window.fallback()?.into())));
                    Some((comm.as_ref()?.id(), handle?))
                })
                .collect(),
            handles: self
                .registrars
                .iter()
                .map(|it| it.name.clone())
                .zip(chunk.handles.iter().copied())
                .collect(),
            peers: chunk.part.peers.addresses.clone(),
        };
        self.all.values().map(entry).collect()
    }
}
