//! Sends, receives and collectives. Each is made of legs, and a leg is one message to a peer and one back, so
//! no leg ends before the peer's has started. A put is answered by the peer's simulator, without any work there.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::comm::Meeting;
use super::link::{Key, Lane, Message};
use super::records::Bound;
use super::reduction::Reduction;
use crate::sim::memory::{View, overlap};
use crate::sim::state::{Call, Outcome, State, require};
use crate::sim::work::{Ticket, Work};
use crate::sys::NcclError as E;
use crate::sys::cuda::RawStream;
use crate::sys::nccl::{Operation, Properties, Verb};

/// Transfers up to this size never use a record.
const ALWAYS_STAGED: usize = 16 << 10;

struct Buffer {
    range: Range<usize>,
    /// The handle and id of the record that covered it when it was queued.
    record: Option<(usize, u64)>,
    /// What zero copy moves, whatever is mapped at the address by now.
    through: Option<Bound>,
}

pub(in crate::sim) struct Leg {
    pub comm: u64,
    peer: i32,
    lane: Lane,
    send: Option<Buffer>,
    receive: Option<Buffer>,
    /// How what arrives is combined with what the legs before it have brought.
    reduction: Option<Reduction>,
    records: Records,
    /// For a put, its target among the windows. For a collective, a hash of what must be alike in its operands' windows.
    symmetric: u64,
}

/// When NCCL's algorithms within a node use an operation's records.
#[derive(Clone, Copy, PartialEq)]
enum Records {
    Always,
    InCaptures,
    Never,
}

impl Records {
    fn of(operation: &Operation) -> Self {
        match operation.verb {
            Verb::Reduce | Verb::ReduceScatter => Self::Never,
            Verb::AllReduce if operation.from == operation.to => Self::Never,
            Verb::Gather | Verb::Scatter => Self::InCaptures,
            _ => Self::Always,
        }
    }
}

/// Where `rank` reads its block for `peer`, and writes that peer's block.
fn blocks(operation: &Operation, bytes: usize, rank: i32, peer: i32) -> [Option<usize>; 2] {
    let Operation { from, to, peer: root, .. } = *operation;
    let slot = |start: usize| start.saturating_add(bytes.saturating_mul(peer as usize));
    let (is_root, to_root) = (rank == root, peer == root);
    match operation.verb {
        Verb::Send => [Some(from), None],
        Verb::Recv => [None, Some(to)],
        Verb::AllReduce => [Some(from), Some(to)],
        Verb::Broadcast => [is_root.then_some(from), to_root.then_some(to)],
        Verb::Reduce => [to_root.then_some(from), is_root.then_some(to)],
        Verb::AllGather => [Some(from), Some(slot(to))],
        Verb::ReduceScatter => [Some(slot(from)), Some(to)],
        Verb::AllToAll => [Some(slot(from)), Some(slot(to))],
        Verb::Gather => [to_root.then_some(from), is_root.then(|| slot(to))],
        Verb::Scatter => [is_root.then(|| slot(from)), to_root.then_some(to)],
    }
}

impl Leg {
    fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.send.iter().chain(&self.receive)
    }

    pub(in crate::sim) fn uses(&self, range: &Range<usize>) -> bool {
        self.buffers().any(|buffer| overlap(&buffer.range, range))
    }

    pub(super) fn uses_record(&self, id: u64) -> bool {
        self.buffers().any(|buffer| buffer.record.is_some_and(|record| record.1 == id))
    }

    fn zero_copy(&self) -> bool {
        self.buffers().all(|buffer| buffer.through.is_some())
    }

    fn note(&self) -> u64 {
        if self.lane == Lane::Put {
            self.symmetric
        } else {
            self.symmetric << 1 | u64::from(self.zero_copy())
        }
    }

    /// The peer's message that ends this leg.
    fn answer(&self, sequence: u64) -> Key {
        let lane = match self.lane {
            Lane::Send => Lane::Receive,
            Lane::Receive => Lane::Send,
            Lane::Put => Lane::Landed,
            Lane::Wait => Lane::Put,
            lane => lane,
        };
        Key { from: self.peer, lane, sequence }
    }
}

/// What a thread has called since `ncclGroupStart`.
#[derive(Default)]
pub(in crate::sim) struct Group {
    pub(super) depth: usize,
    pub(super) meetings: Vec<Meeting>,
    legs: Vec<(RawStream, Leg)>,
    entered: Vec<u64>,
}

impl Call<'_> {
    /// Adds an operation's legs to this thread's group: one for a send or a receive, and otherwise one for each rank.
    pub(super) fn add_operation(&mut self, comm: u64, operation: &Operation) -> Outcome {
        let (size, Operation { verb, peer, .. }) = (self.comm(comm)?.size, *operation);
        require(!verb.has_peer() || (0..size).contains(&peer), E::INVALID_ARGUMENT)?;
        let reduction =
            verb.reduces().then(|| Reduction::of(operation).ok_or(E::INVALID_ARGUMENT)).transpose()?;
        let (lane, mut peers) = match verb {
            Verb::Send => (Lane::Send, peer..peer + 1),
            Verb::Recv => (Lane::Receive, peer..peer + 1),
            _ => (Lane::Collective, 0..size),
        };
        peers.try_for_each(|peer| self.add_leg(comm, operation, (peer, lane), reduction.filter(|_| peer > 0)))
    }

    fn add_leg(
        &mut self,
        comm: u64,
        operation: &Operation,
        (peer, lane): (i32, Lane),
        reduction: Option<Reduction>,
    ) -> Outcome {
        let bytes = operation.block().ok_or(E::INVALID_ARGUMENT)?;
        let [send, receive] = blocks(operation, bytes, self.comm(comm)?.rank, peer);
        let mut buffer = |address| self.operand(comm, address, bytes);
        let (send, receive) = (send.map(&mut buffer).transpose()?, receive.map(&mut buffer).transpose()?);
        let (records, symmetric) = (Records::of(operation), self.symmetry(comm, operation));
        self.push_leg(
            operation.stream,
            Leg { comm, peer, lane, send, receive, reduction, records, symmetric },
        )
    }

    fn operand(&mut self, comm: u64, address: usize, bytes: usize) -> Outcome<Buffer> {
        let device = self.comm(comm)?.device;
        match self.usable(address, bytes, Some(device)) {
            Ok(range) => Ok(Buffer { range, record: None, through: None }),
            Err(_) => {
                let what = format!("device {device} cannot reach the {bytes} bytes at {address:#x}");
                Err(self.refuse(E::INVALID_ARGUMENT, what))
            }
        }
    }

    /// A hash of the offsets of those operands in windows that NCCL reaches on other ranks by this rank's offset.
    fn symmetry(&self, comm: u64, operation: &Operation) -> u64 {
        let Operation { verb, from, to, .. } = *operation;
        let reads = matches!(verb, Verb::AllReduce | Verb::ReduceScatter | Verb::AllToAll);
        let writes = matches!(verb, Verb::AllReduce | Verb::AllGather | Verb::AllToAll);
        let offsets = [(reads, from), (writes, to)].map(|(counts, address)| {
            self.nccl.symmetric_offset(comm, &(address..address.saturating_add(1))).filter(|_| counts)
        });
        FxBuildHasher.hash_one(offsets) >> 1
    }

    /// Adds a signal to `peer`, after a put of a range to an offset in a window if it has one.
    pub(super) fn add_put(
        &mut self,
        (comm, stream): (u64, RawStream),
        peer: i32,
        put: Option<(Range<usize>, (usize, usize))>,
    ) -> Outcome {
        let mut leg = self.one_sided(comm, peer, Lane::Put)?;
        if let Some((from, to)) = put {
            leg.symmetric = self.target(comm, to, from.len())? as u64;
            self.nccl.symmetric_offset(comm, &from).ok_or(E::INVALID_ARGUMENT)?;
            leg.send = Some(self.operand(comm, from.start, from.len())?);
        }
        self.push_leg(stream, leg)
    }

    /// Adds a wait for the next signal from `peer`.
    pub(super) fn add_wait(&mut self, (comm, stream): (u64, RawStream), peer: i32) -> Outcome {
        let leg = self.one_sided(comm, peer, Lane::Wait)?;
        self.push_leg(stream, leg)
    }

    fn one_sided(&mut self, comm: u64, peer: i32, lane: Lane) -> Outcome<Leg> {
        require(
            self.properties(comm)?.has_puts && (0..self.comm(comm)?.size).contains(&peer),
            E::INVALID_ARGUMENT,
        )?;
        // Later releases set themselves up for signals with the first window, and no longer with the first signal.
        require(self.comm(comm)?.has_had_a_window || !self.nccl_since(23200), E::INVALID_USAGE)?;
        Ok(Leg {
            comm,
            peer,
            lane,
            send: None,
            receive: None,
            reduction: None,
            records: Records::Never,
            symmetric: 0,
        })
    }

    /// No network with one-sided operations is simulated.
    pub(super) fn properties(&mut self, comm: u64) -> Outcome<Properties> {
        let comm = self.comm(comm)?;
        let is_one_domain = comm.near.len() == comm.size as usize;
        Ok(Properties { is_one_domain, has_puts: is_one_domain && self.has_windows() })
    }

    fn push_leg(&mut self, stream: RawStream, leg: Leg) -> Outcome {
        let comm = leg.comm;
        self.thread().group.legs.push((stream, leg));
        if !self.thread().group.entered.contains(&comm) {
            self.thread().group.entered.push(comm);
            self.enter(comm)?;
        }
        Ok(())
    }

    /// Runs `body` as a group of its own, or as part of the one that is open.
    pub(super) fn grouped(&mut self, body: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let before = self.thread().group.legs.len();
        self.thread().group.depth += 1;
        let added = body(self).inspect_err(|_| self.thread().group.legs.truncate(before));
        added.and(self.end_group(true))
    }

    /// Ends a group. The outermost one queues its work, unless it is not to be kept.
    pub(super) fn end_group(&mut self, keep: bool) -> Outcome {
        let group = &mut self.thread().group;
        group.depth = group.depth.checked_sub(1).ok_or(E::INVALID_USAGE)?;
        if group.depth > 0 {
            return Ok(());
        }
        let Group { meetings, legs, entered, .. } = std::mem::take(group);
        let result = require(keep, E::INTERNAL)
            .and_then(|()| meetings.into_iter().try_for_each(|meeting| self.meet_or_defer(meeting)))
            .and_then(|()| self.queue_legs(legs));
        for &comm in &entered {
            self.leave(comm);
            self.nccl.reclaim(comm);
        }
        result?;
        let concluded: Vec<_> = entered.into_iter().map(|comm| self.conclude(comm, None)).collect();
        concluded.into_iter().collect()
    }

    /// Queues one piece of work on each stream.
    fn queue_legs(&mut self, mut legs: Vec<(RawStream, Leg)>) -> Outcome {
        let mut unmatched = 0;
        for (_, leg) in &legs {
            if leg.peer == self.comm(leg.comm)?.rank {
                unmatched += i32::from(leg.lane == Lane::Send) - i32::from(leg.lane == Lane::Receive);
            }
        }
        require(unmatched == 0, E::INVALID_USAGE)?;
        let mut streams = BTreeMap::<u64, Vec<RawStream>>::new();
        for &(stream, Leg { comm, .. }) in &legs {
            let known = streams.entry(comm).or_default();
            if !known.contains(&stream) {
                known.push(stream);
            }
        }
        self.join_group(&streams)?;
        while let Some(&(handle, Leg { comm, .. })) = legs.first() {
            // A default stream is that of the communicator's device.
            let context = self.comm(comm)?.context;
            self.thread().contexts.push(context);
            let stream = self.stream(handle);
            self.thread().contexts.pop();
            let stream = stream.map_err(|_| E::UNHANDLED_CUDA)?;
            let captured = self.capturing(stream).map_err(|_| E::UNHANDLED_CUDA)?.is_some();
            let together = |(other, leg): &mut (RawStream, Leg)| {
                *other == handle && (!handle.is_default() || leg.comm == comm)
            };
            let work = legs
                .extract_if(.., together)
                .map(|(_, leg)| self.route(leg, captured))
                .collect::<Outcome<Arc<[_]>>>()?;
            self.submit(stream, Work::Nccl(work)).map_err(|_| E::UNHANDLED_CUDA)?;
        }
        self.join_group(&streams)
    }

    /// NCCL orders a group's work on a communicator as if it were queued on all the streams that were named for that.
    fn join_group(&mut self, streams: &BTreeMap<u64, Vec<RawStream>>) -> Outcome {
        for (&comm, handles) in streams.iter().filter(|(_, handles)| handles.len() > 1) {
            let context = self.comm(comm)?.context;
            self.thread().contexts.push(context);
            let ids: Outcome<Vec<_>> = handles.iter().map(|&handle| self.stream(handle)).collect();
            let joined = ids.and_then(|ids| self.join_streams(&ids));
            self.thread().contexts.pop();
            joined.map_err(|_| E::UNHANDLED_CUDA)?;
        }
        Ok(())
    }
}

impl State {
    /// Looks up a leg's records, as NCCL does when it queues work.
    fn route(&mut self, mut leg: Leg, captured: bool) -> Outcome<Leg> {
        let maps_peers = self.nccl_since(22300);
        let comm = self.comm(leg.comm)?;
        let uses_records = leg.records == Records::Always || captured && leg.records == Records::InCaptures;
        let direct = maps_peers && uses_records && leg.peer != comm.rank && comm.near.contains(&leg.peer);
        // Before NCCL mapped its peers' memory, a rank that is a thread wrote to the receiver's own address.
        if let Some(Buffer { range, .. }) = leg.receive.as_ref().filter(|_| !maps_peers)
            && let writer @ Some(_) = self.device_of_thread(leg.comm, leg.peer)
            && range.len() > ALWAYS_STAGED
            && self.usable(range.start, range.len(), writer).is_err()
        {
            self.breach("another rank's device writes to memory that it has no access to");
        }
        for buffer in leg.send.iter_mut().chain(&mut leg.receive) {
            let is_direct = direct && buffer.range.len() > ALWAYS_STAGED;
            buffer.record = match captured && self.profile.nccl_graph_register {
                true => self.capture_record(leg.comm, &buffer.range, is_direct),
                false => self.record_for(leg.comm, &buffer.range),
            };
            let record = buffer.record.filter(|_| is_direct);
            buffer.through = record.and_then(|(handle, _)| self.bind(handle, &buffer.range));
        }
        Ok(leg)
    }

    /// Gives up the references of a destroyed graph's work to its records.
    pub(in crate::sim) fn orphan_captured(&mut self, legs: &[Leg]) {
        for leg in legs.iter().filter(|_| self.profile.nccl_graph_register) {
            for (handle, _) in leg.buffers().filter_map(|buffer| buffer.record) {
                self.nccl.orphan(leg.comm, handle);
            }
        }
    }

    /// Gives newly queued legs their places in the order of matching, and lets them run if a peer already waits.
    pub(in crate::sim) fn schedule(&mut self, ticket: Ticket, legs: &[Leg]) {
        let mut sequences = Vec::new();
        for leg in legs {
            let Ok(comm) = self.comm(leg.comm) else {
                self.breach("a graph uses a communicator that is dead");
                sequences.push(0);
                continue;
            };
            let sequence = comm.next_sequence(leg.peer, leg.lane);
            sequences.push(sequence);
            comm.awaited.insert(leg.answer(sequence), ticket);
            let wait = Key { lane: Lane::Wait, ..leg.answer(sequence) };
            if comm.inbox.contains_key(&leg.answer(sequence))
                || leg.lane == Lane::Put && comm.inbox.remove(&wait).is_some()
            {
                comm.post(comm.rank, Lane::Wake, 0, Message::default());
                self.queue.want(&[ticket]);
            }
        }
        self.nccl.sequences.insert(ticket, sequences);
    }

    /// # Safety
    /// The view is not used after `buffer` is dropped.
    unsafe fn view_of_buffer(&mut self, buffer: &Buffer) -> Option<View> {
        match &buffer.through {
            // SAFETY: the caller keeps the buffer.
            Some(bound) => unsafe { bound.view(&buffer.range) },
            None => self.reach(&buffer.range),
        }
    }

    pub(in crate::sim) fn start_transfer(&mut self, ticket: Ticket, legs: &[Leg]) {
        for (leg, sequence) in legs.iter().zip(self.nccl.sequences[&ticket].clone()) {
            if self.comm(leg.comm).is_ok() {
                // SAFETY: the view is gone before the leg.
                let data =
                    leg.send.as_ref().and_then(|buffer| Some(unsafe { self.view_of_buffer(buffer) }?.read()));
                let message = Message { note: leg.note(), data: data.unwrap_or_default() };
                match self.comm(leg.comm) {
                    Ok(comm) if comm.rank != leg.peer => comm.post(leg.peer, leg.lane, sequence, message),
                    _ => self.deliver(leg.comm, Key { from: leg.peer, lane: leg.lane, sequence }, message),
                }
            }
        }
    }

    /// The communicators and ranks that started work still waits for.
    fn awaited(&self, ticket: Ticket, legs: &[Leg]) -> impl Iterator<Item = (u64, i32)> {
        let waiting = legs.iter().zip(&self.nccl.sequences[&ticket]).filter(|&(leg, &sequence)| {
            let comm = self.nccl.comms.get(&leg.comm);
            comm.is_some_and(|comm| {
                !comm.inbox.contains_key(&leg.answer(sequence)) && !comm.gone.contains(&leg.peer)
            })
        });
        waiting.map(|(leg, _)| (leg.comm, leg.peer))
    }

    /// Stops waiting for the ranks that started work still waits for.
    pub(in crate::sim) fn give_up_transfer(&mut self, ticket: Ticket, legs: &[Leg]) {
        for (comm, peer) in self.awaited(ticket, legs).collect::<Vec<_>>() {
            let _ = self.comm(comm).map(|comm| comm.gone.insert(peer));
        }
    }

    /// Ends started work unless it must wait, and then tells whether every peer answered.
    pub(in crate::sim) fn end_transfer(&mut self, ticket: Ticket, legs: &[Leg]) -> Option<bool> {
        if self.awaited(ticket, legs).next().is_some() {
            return None;
        }
        let mut answered = true;
        for (leg, sequence) in legs.iter().zip(self.nccl.sequences.remove(&ticket)?) {
            let Ok(comm) = self.comm(leg.comm) else { continue };
            comm.awaited.remove(&leg.answer(sequence));
            match comm.inbox.remove(&leg.answer(sequence)) {
                // A put needs nothing of its target.
                _ if leg.lane == Lane::Put => {}
                Some(message) => self.end_leg(leg, &message),
                None => {
                    (comm.error, answered) = (E::REMOTE, false);
                    self.breach(format_args!(
                        "rank {} never matched a transfer, which hangs on hardware",
                        leg.peer
                    ));
                }
            }
        }
        Some(answered)
    }

    fn end_leg(&mut self, leg: &Leg, message: &Message) {
        if leg.buffers().next().is_none() {
            return;
        }
        let (here, there, peer) = (leg.zero_copy(), message.note & 1 != 0, leg.peer);
        if message.note >> 1 != leg.symmetric {
            self.breach(format_args!(
                "rank {peer} has a collective's operand at another offset among the windows, which gives wrong data"
            ));
        }
        if here != there {
            self.breach(format_args!(
                "a transfer with rank {peer} is registered on one side only, which hangs on hardware"
            ));
        }
        *(if here && there { &mut self.nccl.zero_copy } else { &mut self.nccl.staged }) += 1;
        let Some(buffer) = &leg.receive else { return };
        let (sent, expected) = (message.data.len(), buffer.range.len());
        if sent != expected {
            return self.breach(format_args!("rank {peer} sent {sent} bytes where {expected} were expected"));
        }
        // SAFETY: the view is gone before the leg.
        let Some(view) = (unsafe { self.view_of_buffer(buffer) }) else { return };
        match leg.reduction {
            Some(reduction) => view.write(&reduction.apply(view.read(), &message.data)),
            None => view.write(&message.data),
        }
    }
}
