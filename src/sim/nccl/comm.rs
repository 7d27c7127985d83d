//! Communicators, and the collective calls that block the host. Inside the simulator a communicator is known
//! by its id, which is never reused.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::link::{Key, Lane, Link, Message, Token};
use super::records::RecordIndex;
use crate::sim::Fabric;
use crate::sim::state::{Call, Outcome, State, require, this_thread};
use crate::sim::work::Ticket;
use crate::sys::NcclError as E;
use crate::sys::nccl::RawComm;

pub(super) struct Comm {
    handle: usize,
    pub rank: i32,
    pub size: i32,
    pub context: usize,
    pub device: i32,
    /// What has gone wrong for good, or zero.
    pub error: i32,
    pub is_blocking: bool,
    pub unfinished: Option<Unfinished>,
    pub records: RecordIndex,
    pub has_had_a_window: bool,
    /// The ranks that can map this rank's memory.
    pub near: FxHashSet<i32>,
    /// The ranks that have left, or for which a wait has timed out.
    pub gone: FxHashSet<i32>,
    pub inbox: FxHashMap<Key, Message>,
    /// The queued work that each expected message is for.
    pub awaited: FxHashMap<Key, Ticket>,
    sequences: FxHashMap<(i32, Lane), u64>,
    /// The threads that are in a call on it, or have an open group that uses it.
    pub inside: Vec<u64>,
    token: Token,
    /// A single rank needs none.
    link: Option<Link>,
}

/// The last call on a non-blocking communicator, which NCCL goes on with on a thread of its own.
pub(super) struct Unfinished {
    /// How many more queries find it in progress.
    polls: u32,
    /// The address of its output, and what it writes there at its end.
    output: Option<(usize, usize)>,
}

impl Comm {
    /// What `ncclCommGetAsyncError` gives.
    pub(super) fn poll(&mut self) -> i32 {
        if let Some(Unfinished { polls: polls @ 1.., .. }) = &mut self.unfinished {
            *polls -= 1;
            return E::IN_PROGRESS;
        }
        if let Some((address, value)) = self.unfinished.take().and_then(|call| call.output) {
            // SAFETY: whoever passed this output keeps it valid until the communicator is ready.
            unsafe { (address as *mut usize).write(value) };
        }
        self.error
    }

    pub(super) fn next_sequence(&mut self, peer: i32, lane: Lane) -> u64 {
        let next = self.sequences.entry((peer, lane)).or_default();
        std::mem::replace(next, *next + 1)
    }

    pub(super) fn post(&mut self, to: i32, lane: Lane, sequence: u64, message: Message) {
        let key = Key { from: self.rank, lane, sequence };
        match &self.link {
            Some(link) if to != self.rank || lane == Lane::Wake => link.post(to, key, message),
            _ => drop(self.inbox.insert(key, message)),
        }
    }

    /// Tells all ranks that this one has entered a collective call.
    pub(super) fn announce(&mut self, id: u64, purpose: Purpose, words: &[i64]) -> Meeting {
        let sequence = self.next_sequence(self.rank, Lane::Meeting);
        for peer in 0..self.size {
            let message = Message { note: purpose as u64, data: bytemuck::cast_slice(words).to_vec() };
            self.post(peer, Lane::Meeting, sequence, message);
        }
        Meeting { comm: id, purpose, sequence }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Init,
    Split,
    Window,
}

/// A collective call that this rank has entered.
pub(super) struct Meeting {
    comm: u64,
    purpose: Purpose,
    sequence: u64,
}

impl State {
    pub(super) fn comm_id(&mut self, RawComm(handle): RawComm) -> Outcome<u64> {
        let id = self.nccl.handles.get(handle).copied();
        id.ok_or_else(|| self.dead(E::INVALID_ARGUMENT, "communicator", handle))
    }

    /// Fails if another thread has aborted it meanwhile.
    pub(super) fn comm(&mut self, id: u64) -> Outcome<&mut Comm> {
        self.nccl.comms.get_mut(&id).ok_or(E::INVALID_USAGE)
    }

    /// The device of a communicator's rank `peer`, if that is a thread of this process.
    pub(super) fn device_of_thread(&self, id: u64, peer: i32) -> Option<i32> {
        let name = self.nccl.comms.get(&id)?.token.name;
        self.nccl
            .comms
            .values()
            .find(|comm| (comm.token.name, comm.rank) == (name, peer))
            .map(|comm| comm.device)
    }

    /// Ends a call that a non-blocking communicator only begins.
    pub(super) fn conclude(&mut self, id: u64, output: Option<(usize, usize)>) -> Outcome {
        let (blocking, polls) = (self.comm(id)?.is_blocking, self.profile.polls);
        let comm = self.comm(id)?;
        comm.unfinished = Some(Unfinished { polls: if blocking { 0 } else { polls }, output });
        if blocking {
            comm.poll();
        }
        require(blocking, E::IN_PROGRESS)
    }

    /// Takes in a message. If it is for queued work, another rank waits for that work, so it may run.
    pub(super) fn deliver(&mut self, id: u64, mut key: Key, message: Message) {
        if key.lane == Lane::Put {
            self.land(id, &message);
        }
        let Ok(comm) = self.comm(id) else { return };
        match key.lane {
            Lane::Wake => {}
            Lane::Put => {
                comm.inbox.insert(key, Message::default());
                comm.post(key.from, Lane::Landed, key.sequence, Message::default());
            }
            Lane::Wait
                if comm.sequences.get(&(key.from, Lane::Put)).is_some_and(|&next| key.sequence < next) =>
            {
                key.lane = Lane::Landed;
            }
            Lane::Gone => drop(comm.gone.insert(key.from)),
            _ => drop(comm.inbox.insert(key, message)),
        }
        let ticket = comm.awaited.get(&key).copied();
        self.queue.want(ticket.as_slice());
    }

    pub(super) fn leave(&mut self, id: u64) {
        if let Ok(Comm { inside, .. }) = self.comm(id) {
            inside.iter().position(|&thread| thread == this_thread()).map(|at| inside.swap_remove(at));
        }
    }
}

impl Call<'_> {
    /// Counts this thread as inside a communicator until it leaves, and reports any other that is.
    pub(super) fn enter(&mut self, id: u64) -> Outcome {
        let comm = self.comm(id)?;
        comm.inside.push(this_thread());
        if comm.inside.iter().any(|&thread| thread != this_thread()) {
            self.breach("two threads are inside one communicator at once");
        } else if comm.unfinished.is_some() {
            self.breach("the communicator's last call is still in progress");
        }
        self.linger();
        Ok(())
    }

    /// Makes this rank's part of a communicator.
    pub(super) fn join(&mut self, token: Token, size: i32, rank: i32, context: usize) -> Outcome<RawComm> {
        require((0..size).contains(&rank), E::INVALID_ARGUMENT)?;
        let (id, shared) = (self.new_id(), Arc::downgrade(self.shared));
        let deliver = move |key, message| {
            if let Some(shared) = shared.upgrade() {
                let mut call = shared.lock();
                call.deliver(id, key, message);
                call.advance();
                call.notify();
            }
        };
        let timeout = self.profile.timeout;
        let link = (size > 1).then(|| Link::open(token, rank, timeout, deliver)).transpose();
        let link = link.map_err(|_| E::SYSTEM)?;
        let mut comm = Comm {
            handle: self.nccl.handles.insert(id),
            rank,
            size,
            context,
            device: self.contexts.device(context),
            error: 0,
            is_blocking: self.profile.nccl_blocking,
            unfinished: None,
            records: RecordIndex::default(),
            has_had_a_window: false,
            near: FxHashSet::default(),
            gone: FxHashSet::default(),
            inbox: FxHashMap::default(),
            awaited: FxHashMap::default(),
            sequences: FxHashMap::default(),
            inside: Vec::new(),
            token,
            link,
        };
        let (handle, meeting) = (comm.handle, comm.announce(id, Purpose::Init, &self.place()));
        self.nccl.comms.insert(id, comm);
        self.meet_or_defer(meeting).map(|()| RawComm(handle))
    }

    /// The host, and the fabric domain or -1.
    fn place(&self) -> [i64; 2] {
        let fabric = self.profile.fabric == Fabric::Working;
        [self.profile.host.into(), if fabric { self.profile.fabric_domain.into() } else { -1 }]
    }

    /// Waits for all ranks now, or at the end of this thread's open group.
    pub(super) fn meet_or_defer(&mut self, meeting: Meeting) -> Outcome {
        let group = &mut self.thread().group;
        if group.depth > 0 {
            group.meetings.push(meeting);
            return Ok(());
        }
        let said = self.meet(&meeting);
        if meeting.purpose == Purpose::Init {
            let said = said.inspect_err(|_| self.dissolve(meeting.comm))?;
            let [host, domain] = self.place();
            let near =
                (0..).zip(said).filter(|(_, place)| place[0] == host || domain >= 0 && place[1] == domain);
            self.comm(meeting.comm)?.near = near.map(|(rank, _)| rank).collect();
            return Ok(());
        }
        if said?.windows(2).any(|pair| pair[0] != pair[1]) {
            self.breach(
                "the ranks have different windows open, so they may place a new one at different offsets",
            );
        }
        Ok(())
    }

    /// Waits for all ranks, and gives the two words that each announced.
    fn meet(&mut self, meeting: &Meeting) -> Outcome<Vec<[i64; 2]>> {
        let mut said = Vec::new();
        for from in 0..self.comm(meeting.comm)?.size {
            let key = Key { from, lane: Lane::Meeting, sequence: meeting.sequence };
            let message = loop {
                let comm = self.comm(meeting.comm)?;
                if let Some(message) = comm.inbox.remove(&key) {
                    break message;
                }
                if comm.gone.contains(&from) || !self.sleep() {
                    let what =
                        format!("rank {from} never made this collective call, which hangs on hardware");
                    return Err(self.refuse(E::REMOTE, what));
                }
            };
            if message.note != meeting.purpose as u64 {
                return Err(
                    self.refuse(E::INVALID_USAGE, format_args!("rank {from} is in another collective call"))
                );
            }
            said.push(bytemuck::pod_read_unaligned(&message.data));
        }
        Ok(said)
    }

    pub(super) fn split(&mut self, parent: u64, color: i32, key: i32) -> Outcome<RawComm> {
        let comm = self.comm(parent)?;
        let meeting = comm.announce(parent, Purpose::Split, &[color.into(), key.into()]);
        let (own, context, token) = (comm.rank, comm.context, comm.token.child((meeting.sequence, color)));
        let said = self.meet(&meeting)?;
        let alike = (0..).zip(said).filter(|(_, said)| color >= 0 && said[0] == i64::from(color));
        let mut members: Vec<_> = alike.map(|(rank, said)| (said[1], rank)).collect();
        members.sort_unstable();
        match members.iter().position(|member| member.1 == own) {
            Some(rank) => self.join(token, members.len() as i32, rank as i32, context),
            None => Ok(RawComm(0)),
        }
    }

    /// Waits for a communicator's work, and dissolves it.
    pub(super) fn destroy(&mut self, id: u64) -> Outcome {
        let work = self.queue.select(|pending| pending.work.legs().iter().any(|leg| leg.comm == id));
        let finished = self.finish(&work).map_err(|_| E::REMOTE);
        self.dissolve(id);
        finished
    }

    /// Forgets a communicator and its records. Its queued work then ends without moving anything.
    pub(super) fn dissolve(&mut self, id: u64) {
        let Some(mut comm) = self.nccl.comms.remove(&id) else { return };
        self.nccl.handles.remove(comm.handle);
        self.nccl.records.0.retain(|_, record| record.comm != id);
        (0..comm.size).for_each(|peer| comm.post(peer, Lane::Gone, 0, Message::default()));
        self.queue.cancel(id);
        self.advance();
        self.notify();
        self.unlocked(|| drop(comm));
    }
}
