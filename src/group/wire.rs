//! Rounds: one all-gather after which all ranks know the same, and so return the same.
//!
//! Every all-gather has one frame from each rank. Its size and its first six bytes never change, so ranks that are
//! in different calls, or have different releases, still meet and are told so.
#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};

use crate::{Error, Result};

pub(super) const FRAME_BYTES: usize = 128;
const PAYLOAD_BYTES: usize = 104;
const MAGIC: [u8; 4] = *b"dunG";
/// Rises with any change to a payload, or to the rounds of a call.
const VERSION: u16 = 2;
/// Longer texts are cut.
const MOST_TEXT: usize = 8 * PAYLOAD_BYTES;

/// Gathers the first argument from every rank into the second, in rank order.
pub(super) type AllGather = Box<dyn FnMut(&[u8], &mut [u8]) -> Result<(), String> + Send>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    magic: [u8; 4],
    version: u16,
    call: u16,
    rank: u32,
    /// The kind of this rank's error, or zero. With an error, the payload is the length of its text.
    code: i32,
    group: u64,
    payload: [u8; PAYLOAD_BYTES],
}

const _: () = assert!(size_of::<Frame>() == FRAME_BYTES);

impl Frame {
    fn read<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.payload[..size_of::<T>()])
    }
}

/// The collective calls.
#[derive(Clone, Copy)]
pub(super) enum Call {
    Join,
    Alloc,
    Resize,
    Register,
    Check,
    Agree,
    Reallocate,
    MakeHeap,
    HeapAlloc,
    HeapReserve,
    HeapTrim,
    AddWindow,
    RemoveWindow,
    Routes,
    AddRegistrar,
    RemoveRegistrar,
}

fn describe(call: u16) -> &'static str {
    let calls = [
        "making a group",
        "allocating a workspace",
        "resizing a workspace",
        "registering a workspace",
        "checking registrations",
        "agreeing on an outcome",
        "reallocating a workspace",
        "making a heap",
        "allocating from a heap",
        "reserving in a heap",
        "trimming a heap",
        "adding windows to a heap",
        "removing windows from a heap",
        "asking for a heap's routes",
        "adding a registrar to a heap",
        "removing a registrar from a heap",
    ];
    calls.get(usize::from(call)).unwrap_or(&"in an unknown call")
}

/// The first rank that differs from rank 0 in `key`.
pub(super) fn dissenter<T, K: PartialEq>(all: &[T], key: impl Fn(&T) -> K) -> Option<usize> {
    all.iter().position(|one| key(one) != key(&all[0]))
}

/// One rank's end of a group.
pub(super) struct Channel {
    pub(super) rank: usize,
    /// Tells groups apart that use one communicator. Zero while joining.
    pub(super) group: u64,
    pub(super) call: Call,
    /// How many workspaces and heaps were made, which names the next.
    pub(super) workspaces: u64,
    pub(super) heaps: u32,
    all_gather: AllGather,
    broken: Option<Error>,
    frames: Vec<Frame>,
}

impl Channel {
    pub(super) fn new(rank: usize, size: usize, all_gather: AllGather) -> Result<Self> {
        if rank >= size || size > 1 << 24 {
            return Err(Error::invalid(format!(
                "there is no rank {rank} in a group of {size}. Pass this process's rank, then the number of ranks."
            )));
        }
        let frames = vec![Frame::zeroed(); size];
        Ok(Self {
            rank,
            group: 0,
            call: Call::Join,
            workspaces: 0,
            heaps: 0,
            all_gather,
            broken: None,
            frames,
        })
    }

    /// Gives every rank's value, or on every rank the same error: that of the lowest rank that has one.
    pub(super) fn round<T: Pod>(&mut self, mine: Result<T>) -> Result<Vec<T>> {
        const { assert!(size_of::<T>() <= PAYLOAD_BYTES) };
        let text = mine.as_ref().err().map(Error::to_string).unwrap_or_default();
        match &mine {
            Ok(value) => self.gather(0, bytemuck::bytes_of(value)),
            Err(error) => self.gather(error.kind() as i32, &(text.len() as u64).to_le_bytes()),
        }?;
        let mut failed = self.frames.iter().filter(|frame| frame.code != 0);
        if let Some(&frame) = failed.next() {
            let (rank, others) = (frame.rank as usize, failed.count());
            let cause = self.hear(rank, frame.read(), &text)?;
            return Err(Error::RankFailed { rank, others, code: frame.code, cause });
        }
        if let Some(rank) = dissenter(&self.frames, |frame| (frame.group, frame.call)) {
            let (first, other) = (&self.frames[0], &self.frames[rank]);
            return Err(Error::RanksDisagree(format!(
                "rank 0 is {}, and rank {rank} is {}{}. Make the same collective calls in the same order on all ranks.",
                describe(first.call),
                describe(other.call),
                if first.group == other.group { "" } else { " in another group" },
            )));
        }
        Ok(self.frames.iter().map(Frame::read).collect())
    }

    /// A round after a local step. This rank keeps what it made, and says `tell` of it.
    pub(super) fn after<L, T: Pod>(
        &mut self,
        local: Result<L>,
        tell: impl FnOnce(&L) -> T,
    ) -> Result<(L, Vec<T>)> {
        let all = self.round(local.as_ref().map(tell).map_err(Error::clone))?;
        Ok((local?, all))
    }

    /// Gives all ranks the text that rank `from` passes, whose `length` all know.
    pub(super) fn hear(&mut self, from: usize, length: u64, text: &str) -> Result<String> {
        let length = (length as usize).min(MOST_TEXT);
        let mut pieces = text.as_bytes().chunks(PAYLOAD_BYTES);
        let mut heard = Vec::new();
        while heard.len() < length {
            self.gather(0, pieces.next().unwrap_or_default())?;
            heard.extend(self.frames[from].payload);
        }
        Ok(String::from_utf8_lossy(&heard[..length]).into_owned())
    }

    fn gather(&mut self, code: i32, payload: &[u8]) -> Result<()> {
        let (call, rank, group) = (self.call as u16, self.rank as u32, self.group);
        let mut mine = Frame { magic: MAGIC, version: VERSION, call, rank, code, group, ..Frame::zeroed() };
        mine.payload[..payload.len()].copy_from_slice(payload);
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        // This stays if the callback unwinds.
        self.broken = Some(Error::GroupBroken("it panicked".into()));
        self.frames.iter_mut().for_each(|frame| frame.magic = [0; 4]);
        let gathered =
            (self.all_gather)(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut self.frames));
        let outcome = gathered.map_err(Error::GroupBroken).and_then(|()| self.check_frames());
        self.broken = outcome.clone().err();
        outcome
    }

    fn check_frames(&self) -> Result<()> {
        if let Some(place) = self.frames.iter().position(|frame| frame.magic != MAGIC) {
            return Err(Error::GroupBroken(format!(
                "what it gave for rank {place} is not dunnage's: that rank is in some other all-gather, or the \
                 callback does not fill its buffer"
            )));
        }
        if let Some(rank) = dissenter(&self.frames, |frame| frame.version) {
            return Err(Error::RanksDisagree(format!(
                "rank 0 speaks version {} of the group's protocol, and rank {rank} version {}. Run one release of \
                 dunnage on all ranks.",
                self.frames[0].version, self.frames[rank].version
            )));
        }
        match (0..).zip(&self.frames).find(|(place, frame)| frame.rank != *place) {
            None => Ok(()),
            Some((place, frame)) => Err(Error::RanksDisagree(format!(
                "the all-gather's rank {place} was given the rank {}. Pass each process its rank in the \
                 communicator that gathers.",
                frame.rank
            ))),
        }
    }
}
