//! Messages between ranks, whether they are threads, simulators or processes.
//!
//! Each rank has one datagram socket in Linux's abstract namespace, named after its communicator. One thread
//! reads and another writes, so that a full socket never stops a rank from draining its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustc_hash::FxHashMap;

/// The most data in one datagram.
const PIECE: usize = 64 << 10;
/// The secret, sender, lane, sequence number, note, and the size of the whole message's data.
type Header = [u64; 6];

/// Identifies a communicator. Anyone can list the sockets' names, so each datagram also carries a secret.
#[derive(Clone, Copy)]
pub(super) struct Token {
    pub name: u64,
    pub secret: u64,
}

impl Token {
    /// The token of a communicator split from this one.
    pub(super) fn child(self, which: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.name, self.secret, which).hash(&mut hasher);
        Self { name: hasher.finish(), ..self }
    }

    fn address(self, rank: i32) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("dunnage-sim-{:016x}-{rank}", self.name))
    }
}

/// Messages are matched in order within each lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    /// A collective call that blocks the host.
    Meeting,
    Send,
    Receive,
    Collective,
    /// A signal, with the data of its put if it has one.
    Put,
    /// The answer to a put, whose data is in place.
    Landed,
    /// The sender waits for a signal, so the work that sends that may run.
    Wait,
    /// The sender has destroyed or aborted its communicator.
    Gone,
    /// From a rank to itself: work may be ready to run.
    Wake,
}

const LANES: [Lane; 9] = [
    Lane::Meeting,
    Lane::Send,
    Lane::Receive,
    Lane::Collective,
    Lane::Put,
    Lane::Landed,
    Lane::Wait,
    Lane::Gone,
    Lane::Wake,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub from: i32,
    pub lane: Lane,
    pub sequence: u64,
}

#[derive(Default)]
pub(super) struct Message {
    pub note: u64,
    pub data: Vec<u8>,
}

struct Port {
    socket: UnixDatagram,
    token: Token,
    closing: AtomicBool,
}

impl Port {
    fn write(&self, to: i32, key: Key, message: &Message) -> io::Result<()> {
        let (address, total) = (self.token.address(to)?, message.data.len());
        let header: Header =
            [self.token.secret, key.from as u64, key.lane as u64, key.sequence, message.note, total as u64];
        for start in (0..total.max(1)).step_by(PIECE) {
            let datagram =
                [bytemuck::bytes_of(&header), &message.data[start..total.min(start + PIECE)]].concat();
            loop {
                // Until its first meeting, a rank may not have made its socket yet.
                let patient =
                    (key.lane, key.sequence) == (Lane::Meeting, 0) && !self.closing.load(Ordering::SeqCst);
                match self.socket.send_to_addr(&datagram, &address).map_err(|error| error.kind()) {
                    Ok(_) => break,
                    Err(ErrorKind::Interrupted) => {}
                    Err(ErrorKind::ConnectionRefused) if patient => thread::sleep(Duration::from_millis(1)),
                    Err(kind) => return Err(kind.into()),
                }
            }
        }
        Ok(())
    }

    fn read(&self, deliver: impl Fn(Key, Message)) {
        let mut datagram = vec![0; size_of::<Header>() + PIECE];
        let mut partial = FxHashMap::<Key, Vec<u8>>::default();
        while !self.closing.load(Ordering::SeqCst) {
            let length = self.socket.recv(&mut datagram).unwrap_or(0);
            let Some((header, piece)) = datagram[..length].split_at_checked(size_of::<Header>()) else {
                continue;
            };
            let [secret, from, lane, sequence, note, total]: Header = bytemuck::pod_read_unaligned(header);
            let Some(&lane) = LANES.get(lane as usize).filter(|_| secret == self.token.secret) else {
                continue;
            };
            let key = Key { from: from as i32, lane, sequence };
            let mut data = partial.remove(&key).unwrap_or_else(|| Vec::with_capacity(total as usize));
            data.extend_from_slice(piece);
            if data.len() as u64 == total {
                deliver(key, Message { note, data });
            } else {
                partial.insert(key, data);
            }
        }
    }
}

/// One rank's connection. Dropping it waits for `deliver`, so the main lock must not be held then.
pub(super) struct Link {
    port: Arc<Port>,
    outbox: Option<mpsc::Sender<(i32, Key, Message)>>,
    threads: Vec<JoinHandle<()>>,
}

impl Link {
    pub(super) fn open(
        token: Token,
        rank: i32,
        timeout: Duration,
        deliver: impl Fn(Key, Message) + Send + 'static,
    ) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&token.address(rank)?)?;
        socket.set_write_timeout(Some(timeout.max(Duration::from_secs(1))))?;
        // Some sandboxes do not wake a reader on shutdown.
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        let port = Arc::new(Port { socket, token, closing: AtomicBool::new(false) });
        let (outbox, queued) = mpsc::channel();
        let (reader, writer) = (port.clone(), port.clone());
        let mut link = Self { port, outbox: Some(outbox), threads: Vec::new() };
        let thread = || thread::Builder::new().name("dunnage-sim".into());
        link.threads.push(thread().spawn(move || reader.read(deliver))?);
        // A message that cannot be delivered shows as a timeout at whoever waits for that rank.
        let write = move |(to, key, message)| drop(writer.write(to, key, &message));
        link.threads.push(thread().spawn(move || queued.into_iter().for_each(write))?);
        Ok(link)
    }

    /// Queues a message without blocking.
    pub(super) fn post(&self, to: i32, key: Key, message: Message) {
        let _ = self.outbox.as_ref().map(|outbox| outbox.send((to, key, message)));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.port.closing.store(true, Ordering::SeqCst);
        let _ = self.port.socket.shutdown(Shutdown::Read);
        self.outbox = None;
        for thread in self.threads.drain(..).filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}
