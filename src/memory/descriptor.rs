//! What an importer needs to know, as bytes that can travel by any means.
//!
//! Every version starts with the same envelope, so that damage can be told from a newer release. Numbers are
//! little-endian.
//!
//! | offset | bytes | version 1 |
//! |---|---|---|
//! | 0 | 8 | `dunnageX` |
//! | 8 | 4 | CRC-32 of the bytes from offset 12 to the length |
//! | 12 | 2 | version |
//! | 14 | 2 | length: 112 here, and never above 256 |
//! | 16 | 3 × 8 | the chunk's size, the buffer's offset in it, the buffer's size |
//! | 40 | 8 | 1 for an fd, 2 for fabric |
//! | 48 | 64 | the fabric handle, or the socket's random name and zeros |
#![forbid(unsafe_code)]

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::GRANULE;
use super::socket::Name;
use crate::sys::cuda::FabricHandle;
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"dunnageX";
const VERSION: u16 = 1;
const BY_FD: u64 = 1;
const BY_FABRIC: u64 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    magic: [u8; 8],
    /// The CRC-32 of all that follows it, up to `length`.
    checksum: u32,
    version: u16,
    /// Of the whole descriptor.
    length: u16,
}

/// Where the checksum's range starts.
const CHECKED: usize = std::mem::offset_of!(Envelope, version);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Version1 {
    envelope: Envelope,
    chunk_bytes: u64,
    offset: u64,
    bytes: u64,
    route: u64,
    /// A fabric handle, or a socket's name and zeros.
    ticket: [u8; 64],
}

/// How an importer gets the physical handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ticket {
    Fabric(FabricHandle),
    /// It asks this socket for a file descriptor.
    Socket(Name),
}

/// Names an exported buffer. Send its [bytes](Self::to_bytes) to the importer by any means.
#[derive(Clone, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) chunk_bytes: usize,
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
    pub(crate) ticket: Ticket,
}

fn bad(problem: impl fmt::Display) -> Error {
    Error::BadDescriptor(format!("this descriptor {problem}"))
}

impl Descriptor {
    /// No release writes a longer one.
    pub const MAX_BYTES: usize = 256;

    /// The size of the buffer.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it holds a fabric handle. Otherwise the exporter must [serve](crate::Export::serve) each import.
    pub fn is_fabric(&self) -> bool {
        matches!(self.ticket, Ticket::Fabric(_))
    }

    /// The descriptor as bytes, with a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (route, ticket) = match self.ticket {
            Ticket::Fabric(handle) => (BY_FABRIC, handle.0),
            Ticket::Socket(name) => (BY_FD, bytemuck::cast([name.0, [0; 16], [0; 16], [0; 16]])),
        };
        let mut all = Version1 {
            envelope: Envelope {
                magic: MAGIC,
                checksum: 0,
                version: VERSION,
                length: size_of::<Version1>() as u16,
            },
            chunk_bytes: self.chunk_bytes as u64,
            offset: self.offset as u64,
            bytes: self.bytes as u64,
            route,
            ticket,
        };
        all.envelope.checksum = crc32fast::hash(&bytemuck::bytes_of(&all)[CHECKED..]);
        bytemuck::bytes_of(&all).to_vec()
    }

    /// Reads what this or an earlier release wrote. Bytes after its end are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if !bytes.iter().zip(MAGIC).all(|(&found, expected)| found == expected) {
            return Err(bad("does not start as dunnage's do. Pass the bytes that the exporter got."));
        }
        let front = |length: usize| {
            let found = bytes.len();
            let cut = || {
                bad(format_args!("is truncated: it has {found} bytes, and needs {length}. Send all of it."))
            };
            bytes.get(..length).ok_or_else(cut)
        };
        let corrupt =
            |how: &str| bad(format_args!("is corrupt: {how}. Send it again, as bytes and not as text."));
        let envelope: Envelope = bytemuck::pod_read_unaligned(front(size_of::<Envelope>())?);
        let length = usize::from(envelope.length);
        if !(size_of::<Envelope>()..=Self::MAX_BYTES).contains(&length) {
            return Err(corrupt("its length is impossible"));
        }
        let bytes = front(length)?;
        if crc32fast::hash(&bytes[CHECKED..]) != envelope.checksum {
            return Err(corrupt("its checksum is wrong"));
        }
        match envelope.version {
            VERSION => bytemuck::try_pod_read_unaligned(bytes).ok().and_then(Self::from_version_1),
            0 => None,
            newer => {
                return Err(bad(format_args!(
                    "has version {newer}, and this dunnage reads up to {VERSION}. Upgrade the importer's dunnage."
                )));
            }
        }
        .ok_or_else(|| corrupt("its fields contradict each other"))
    }

    fn from_version_1(all: Version1) -> Option<Self> {
        let ticket = match (all.route, bytemuck::cast::<_, [[u8; 16]; 4]>(all.ticket)) {
            (BY_FABRIC, _) => Ticket::Fabric(FabricHandle(all.ticket)),
            (BY_FD, [name, rest @ ..]) if rest == [[0; 16]; 3] => Ticket::Socket(Name(name)),
            _ => return None,
        };
        let [chunk_bytes, offset, bytes] = [all.chunk_bytes, all.offset, all.bytes].map(|size| size as usize);
        let fits =
            bytes > 0 && offset.checked_add(bytes)? <= chunk_bytes && chunk_bytes.is_multiple_of(GRANULE);
        fits.then_some(Self { chunk_bytes, offset, bytes, ticket })
    }
}

/// The ticket opens the memory, so it stays out of logs.
impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let route = if self.is_fabric() { "fabric handle" } else { "fd" };
        write!(f, "Descriptor({} bytes at {} of {}, by {route})", self.bytes, self.offset, self.chunk_bytes)
    }
}
