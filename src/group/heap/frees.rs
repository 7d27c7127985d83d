//! One rank's live buffers, and those that it has freed and not yet told the others of.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::space::Place;
use crate::pool::placement::BlockId;
use crate::sys::{Capture, Context, Event, StreamRef};
use crate::{Error, Pool, Result};

/// A glance stops at this many frees whose work is still running.
const MOST_UNFINISHED: usize = 4;
const MOST_SPARE_EVENTS: usize = 64;

/// The work of this rank that may still use a buffer, here or through its peers' addresses.
#[derive(Default)]
pub(super) struct Uses {
    event: Option<Event>,
    /// Work in these that no event covers.
    contexts: Vec<Context>,
    /// Each is true while its graph lives.
    graphs: Vec<Arc<AtomicBool>>,
}

impl Uses {
    /// All that is queued in `context` until some time after the free.
    pub(super) fn anywhere_in(context: Context) -> Self {
        Self { contexts: vec![context], ..Self::default() }
    }

    /// All that `stream` gets until some time after the free, and the graph that it is capturing.
    pub(super) fn marked(stream: StreamRef<'_>, ours: &Context) -> Result<Self> {
        let mut uses = Self::anywhere_in(ours.clone());
        match stream.capture(ours)? {
            Capture::None => uses.contexts = vec![Context::of_stream(ours, stream)?],
            Capture::Barred => {}
            Capture::Active => {
                let lives = Arc::new(AtomicBool::new(true));
                uses.graphs.push(lives.clone());
                stream.on_graph_death(ours, Box::new(move || lives.store(false, Ordering::Release)))?;
            }
        }
        Ok(uses)
    }

    fn add(&mut self, more: Self) {
        self.event = more.event;
        for context in more.contexts {
            if !self.contexts.iter().any(|known| known.raw() == context.raw()) {
                self.contexts.push(context);
            }
        }
        self.graphs.retain(|lives| lives.load(Ordering::Acquire));
        self.graphs.extend(more.graphs);
    }

    fn has_graph(&self) -> bool {
        self.graphs.iter().any(|lives| lives.load(Ordering::Acquire))
    }

    fn is_finished(&self) -> Result<bool> {
        Ok(self.contexts.is_empty() && self.event.as_ref().map_or(Ok(true), Event::is_finished)?)
    }

    fn forget(&mut self, waited_for: &Context) {
        self.contexts.retain(|context| context.raw() != waited_for.raw());
    }
}

struct Block {
    id: BlockId,
    bytes: usize,
    uses: Uses,
}

#[derive(Default)]
struct Books {
    live: BTreeMap<usize, Block>,
    /// Freed since the last collective call.
    freed: Vec<Block>,
    live_bytes: usize,
    /// Freed here, and not yet finished with on all ranks.
    waiting_bytes: usize,
    spare_events: Vec<Event>,
}

impl Books {
    fn find(&mut self, address: usize) -> Result<&mut Block> {
        match self.live.range_mut(..=address).next_back() {
            Some((&start, block)) if start == address => Ok(block),
            Some((&start, block)) if address < start + block.bytes => {
                Err(Error::InteriorPointer { address, start })
            }
            _ => Err(Error::UnknownPointer { address }),
        }
    }
}

/// What any thread may change at any time. Its lock is never held over a wait, so a free does not queue behind a
/// collective call.
#[derive(Default)]
pub(super) struct Buffers(Mutex<Books>);

impl Buffers {
    fn lock(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, address: usize, place: &Place) {
        let mut books = self.lock();
        books.live_bytes += place.bytes;
        books.live.insert(address, Block { id: place.block, bytes: place.bytes, uses: Uses::default() });
    }

    pub(super) fn check(&self, address: usize) -> Result<()> {
        self.lock().find(address).map(drop)
    }

    pub(super) fn mark(&self, address: usize, uses: Uses) -> Result<()> {
        self.lock().find(address).map(|block| block.uses.add(uses))
    }

    /// The work that `stream`, which is not capturing, has now.
    pub(super) fn queued_on(&self, stream: StreamRef<'_>, ours: &Context) -> Result<Uses> {
        let context = Context::of_stream(ours, stream)?;
        let spare = self.lock().spare_events.pop().filter(|event| event.context().raw() == context.raw());
        let event = spare.map_or_else(|| Event::new(&context), Ok)?;
        event.record(stream)?;
        Ok(Uses { event: Some(event), ..Uses::default() })
    }

    /// Ends a buffer, which has `uses` besides its marks. A context that was just `waited_for` has none.
    pub(super) fn end(&self, address: usize, uses: Uses, waited_for: Option<&Context>) -> Result<()> {
        let mut books = self.lock();
        books.find(address)?;
        let mut block = books.live.remove(&address).expect("it was just found");
        block.uses.add(uses);
        waited_for.into_iter().for_each(|context| block.uses.forget(context));
        books.live_bytes -= block.bytes;
        books.waiting_bytes += block.bytes;
        books.freed.push(block);
        Ok(())
    }

    /// All ranks have finished with this many more bytes.
    pub(super) fn note_reusable(&self, bytes: usize) {
        self.lock().waiting_bytes -= bytes;
    }

    /// The live buffers, their bytes, and the bytes that wait.
    pub(super) fn counts(&self) -> (usize, usize, usize) {
        let books = self.lock();
        (books.live.len(), books.live_bytes, books.waiting_bytes)
    }
}

/// How hard a rank looks for frees whose work has finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// At the oldest few.
    Glance,
    /// At all.
    Look,
    /// It waits for the oldest, if none has finished.
    Wait,
}

/// What more a rank could tell. The greatest of all ranks' decides the next round's effort.
#[derive(Clone, Copy)]
#[repr(u16)]
pub(super) enum Outlook {
    Nothing,
    AfterWaiting,
    WithoutWaiting,
}

impl Outlook {
    /// The effort that follows the greatest of all outlooks, if another round can help.
    pub(super) fn effort(greatest: u16) -> Option<Effort> {
        [None, Some(Effort::Wait), Some(Effort::Look)].get(usize::from(greatest)).copied().flatten()
    }
}

/// The frees that the other ranks have not heard of. Only collective calls use it.
#[derive(Default)]
pub(super) struct Backlog {
    in_graphs: Vec<Block>,
    /// Oldest first.
    running: VecDeque<Block>,
    finished: VecDeque<BlockId>,
    /// Whether the last review looked at all of them.
    is_surveyed: bool,
}

impl Backlog {
    /// Finds out which frees have finished.
    pub(super) fn review(&mut self, buffers: &Buffers, pool: &Pool, effort: Effort) -> Result<()> {
        self.take_in(buffers, effort);
        if effort == Effort::Glance || self.finished.is_empty() {
            self.poll(buffers, effort)?;
        }
        if effort == Effort::Wait && self.finished.is_empty() {
            self.wait_for_oldest(pool)?;
            self.poll(buffers, Effort::Look)?;
        }
        Ok(())
    }

    fn take_in(&mut self, buffers: &Buffers, effort: Effort) {
        let freed = std::mem::take(&mut buffers.lock().freed);
        self.is_surveyed = false;
        if effort != Effort::Glance {
            self.running.extend(self.in_graphs.extract_if(.., |block| !block.uses.has_graph()));
        }
        for block in freed {
            match block.uses.has_graph() {
                true => self.in_graphs.push(block),
                false => self.running.push_back(block),
            }
        }
    }

    fn poll(&mut self, buffers: &Buffers, effort: Effort) -> Result<()> {
        let (is_glance, mut unfinished) = (effort == Effort::Glance, 0);
        while unfinished < self.running.len() && !(is_glance && unfinished == MOST_UNFINISHED) {
            if !self.running[unfinished].uses.is_finished()? {
                unfinished += 1;
                continue;
            }
            let mut block = self.running.remove(unfinished).expect("it was just looked at");
            self.finished.push_back(block.id);
            let spare = &mut buffers.lock().spare_events;
            spare.extend(block.uses.event.take_if(|_| spare.len() < MOST_SPARE_EVENTS));
        }
        self.is_surveyed = unfinished == self.running.len() && (!is_glance || self.in_graphs.is_empty());
        Ok(())
    }

    fn wait_for_oldest(&mut self, pool: &Pool) -> Result<()> {
        let Some(Block { uses, .. }) = self.running.front() else { return Ok(()) };
        uses.event.as_ref().map_or(Ok(()), Event::synchronize)?;
        for context in uses.contexts.clone() {
            match context.raw() == pool.device().context().raw() {
                true => pool.synchronize(),
                false => context.synchronize(),
            }?;
            self.running.iter_mut().for_each(|block| block.uses.forget(&context));
        }
        Ok(())
    }

    /// Fills `blocks` with finished frees. Gives how many there are, and what is left after them.
    pub(super) fn tell(&self, blocks: &mut [BlockId]) -> (usize, Outlook) {
        let count = blocks.iter_mut().zip(&self.finished).map(|(slot, &block)| *slot = block).count();
        match () {
            () if count < self.finished.len() || !self.is_surveyed => (count, Outlook::WithoutWaiting),
            () if !self.running.is_empty() => (count, Outlook::AfterWaiting),
            () => (count, Outlook::Nothing),
        }
    }

    /// All ranks have heard the first `count` that were told.
    pub(super) fn note_heard(&mut self, count: usize) {
        self.finished.drain(..count);
    }

    /// **Blocking** if a graph holds a free. A graph that was destroyed lives on until its last launch has finished.
    pub(super) fn wait_for_launches(&mut self, buffers: &Buffers, pool: &Pool) -> Result<()> {
        self.take_in(buffers, Effort::Look);
        if !self.in_graphs.is_empty() {
            pool.synchronize()?;
            self.take_in(buffers, Effort::Look);
        }
        Ok(())
    }

    /// **Blocking.** Waits for the work of all frees, unless a graph has one. Says whether none is left.
    pub(super) fn wait_out(&mut self, buffers: &Buffers, pool: &Pool) -> Result<bool> {
        self.wait_for_launches(buffers, pool)?;
        while self.in_graphs.is_empty() && !self.running.is_empty() {
            self.wait_for_oldest(pool)?;
            self.running.pop_front();
        }
        Ok(self.in_graphs.is_empty())
    }
}
