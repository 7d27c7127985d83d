//! Passing a file descriptor to another process of the same user.
//!
//! Sockets are in Linux's abstract namespace, so they leave no file behind. Anyone may connect to those, so each
//! end asks the kernel who the other is. Connecting needs nothing of the listener, which lets a group's ranks all
//! connect first and all serve afterwards.
#![forbid(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::process::{Uid, geteuid};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, Result};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The longest single wait; the system's clocks cannot take every `Duration`.
const LONGEST_POLL: Duration = Duration::from_secs(3600);

fn failed(errno: Errno) -> Error {
    Error::Sharing(match errno {
        Errno::CONNREFUSED => {
            "the exporter's socket is not there. Keep the export until it has been imported, and \
            import on the same node and in the same network namespace."
                .into()
        }
        Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => {
            format!("no file descriptor could be passed: {errno}. Close some files, or raise `ulimit -n`.")
        }
        _ => format!("a Unix socket failed: {errno}. Check that this process may use Unix sockets."),
    })
}

/// When to stop waiting.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    /// The time that is left, or an error that says what did not happen.
    fn left(self, missed: &str, remedy: &str) -> Result<Duration> {
        let late = || Error::TimedOut(format!("{missed} within {:?}. {remedy}", self.timeout));
        self.timeout.checked_sub(self.start.elapsed()).filter(|left| !left.is_zero()).ok_or_else(late)
    }

    /// Repeats `attempt`, which does not block, whenever `socket` has news.
    fn keep_trying<T>(
        self,
        socket: &OwnedFd,
        (missed, remedy): (&str, &str),
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(done) = attempt()? {
                return Ok(done);
            }
            let wait = Timespec::try_from(self.left(missed, remedy)?.min(LONGEST_POLL)).unwrap_or_default();
            match poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&wait)) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(failed(errno)),
            }
        }
    }
}

/// A random name.
#[derive(Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Name(pub(crate) [u8; 16]);

impl Name {
    pub(crate) fn random() -> Result<Self> {
        let mut name = Self::default();
        retry_on_intr(|| getrandom(&mut name.0, GetRandomFlags::empty()))
            .map_err(|errno| Error::Sharing(format!("getrandom failed: {errno}. Allow that system call.")))?;
        Ok(name)
    }

    fn address(self) -> Result<SocketAddrUnix> {
        let text = format!("dunnage-{:032x}", u128::from_be_bytes(self.0));
        SocketAddrUnix::new_abstract_name(text.as_bytes()).map_err(failed)
    }
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).map_err(failed)
}

fn is_users(socket: &OwnedFd, user: Uid) -> Result<bool> {
    Ok(sockopt::socket_peercred(socket).map_err(failed)?.uid == user)
}

/// The exporter's end.
pub(crate) struct Listener {
    socket: OwnedFd,
    user: Uid,
    pub(crate) name: Name,
}

impl Listener {
    pub(crate) fn new() -> Result<Self> {
        let (socket, name) = (new_socket()?, Name::random()?);
        net::bind(&socket, &name.address()?).and_then(|()| net::listen(&socket, i32::MAX)).map_err(failed)?;
        Ok(Self { socket, user: geteuid(), name })
    }

    /// An importer that has already connected. Other users' connections are closed.
    pub(crate) fn waiting(&self) -> Result<Option<Connection>> {
        loop {
            match net::accept_with(&self.socket, FLAGS) {
                Ok(socket) if is_users(&socket, self.user)? => return Ok(Some(Connection(socket))),
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(failed(errno)),
            }
        }
    }

    /// Waits for the next importer, for as long as it takes.
    pub(crate) fn next(&self) -> Result<Connection> {
        Deadline::after(Duration::MAX).keep_trying(&self.socket, Default::default(), || self.waiting())
    }

    /// Hands `fd` to the next importer that is still there, and waits until that has mapped the memory.
    pub(crate) fn serve(&self, fd: BorrowedFd<'_>, deadline: Deadline) -> Result<()> {
        let remedy = "Check that the importer is alive, is this user's, and got the descriptor.";
        let importer = deadline.keep_trying(&self.socket, ("no importer came", remedy), || {
            while let Some(importer) = self.waiting()? {
                if importer.send(Some(fd))? {
                    return Ok(Some(importer));
                }
            }
            Ok(None)
        })?;
        let gone = "the importer went away before it had mapped the memory. Look for its error.";
        let answer = importer.receive(&mut [0], deadline, ("the importer did not map the memory", remedy))?;
        answer.map(drop).ok_or_else(|| Error::Sharing(gone.into()))
    }
}

/// Either end of one import. Both know the length of each message, which may come with a descriptor.
pub(crate) struct Connection(OwnedFd);

impl Connection {
    pub(crate) fn to(name: Name, deadline: Deadline) -> Result<Self> {
        Self::to_users(name, geteuid(), deadline)
    }

    fn to_users(name: Name, user: Uid, deadline: Deadline) -> Result<Self> {
        let (socket, address) = (new_socket()?, name.address()?);
        while let Err(errno) = net::connect(&socket, &address) {
            if !matches!(errno, Errno::AGAIN | Errno::INTR) {
                return Err(failed(errno));
            }
            let left = deadline.left("the exporter's queue had no room", "Have it serve its importers.")?;
            std::thread::sleep(left.min(Duration::from_millis(1)));
        }
        match is_users(&socket, user)? {
            true => Ok(Self(socket)),
            false => {
                Err(Error::Sharing("the exporter is another user's process. Run both as one user.".into()))
            }
        }
    }

    /// False if the other end has gone.
    pub(crate) fn send(&self, fd: Option<BorrowedFd<'_>>) -> Result<bool> {
        self.send_bytes(&[1], fd)
    }

    /// As `send`, with a message that is short enough for a socket's buffer.
    pub(crate) fn send_bytes(&self, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        match retry_on_intr(|| {
            net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
        }) {
            Ok(_) => Ok(true),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(false),
            Err(errno) => Err(failed(errno)),
        }
    }

    /// Reads the next message and gives its descriptor, or `None` if the other end has gone.
    pub(crate) fn receive(
        &self,
        bytes: &mut [u8],
        deadline: Deadline,
        late: (&str, &str),
    ) -> Result<Option<Option<OwnedFd>>> {
        deadline.keep_trying(&self.0, late, || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(bytes)];
            match net::recvmsg(self.0.as_fd(), into, &mut control, RecvFlags::CMSG_CLOEXEC)
                .map(|got| got.bytes)
            {
                Ok(0) | Err(Errno::CONNRESET) => Ok(Some(None)),
                Ok(_) => Ok(Some(Some(control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                    _ => None,
                })))),
                Err(Errno::AGAIN | Errno::INTR) => Ok(None),
                Err(errno) => Err(failed(errno)),
            }
        })
    }

    /// The exporter's descriptor, or `None` if the exporter has gone.
    pub(crate) fn receive_fd(&self, deadline: Deadline) -> Result<Option<OwnedFd>> {
        let late = ("the exporter sent nothing", "Have it serve the export while this process imports.");
        // The kernel drops a descriptor for which the receiver has no room.
        self.receive(&mut [0], deadline, late)?.map(|fd| fd.ok_or_else(|| failed(Errno::MFILE))).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn someone_else() -> Uid {
        Uid::from_raw(geteuid().as_raw() + 1)
    }

    #[test]
    fn another_users_importer_gets_nothing() {
        let listener = Listener { user: someone_else(), ..Listener::new().unwrap() };
        let deadline = Deadline::after(Duration::from_secs(30));
        let importer = Connection::to(listener.name, deadline).unwrap();
        let served = listener.serve(listener.socket.as_fd(), Deadline::after(Duration::ZERO));
        assert!(matches!(served, Err(Error::TimedOut(_))));
        assert!(importer.receive_fd(deadline).unwrap().is_none());
    }

    #[test]
    fn another_users_exporter_is_refused() {
        let listener = Listener::new().unwrap();
        let refused = Connection::to_users(listener.name, someone_else(), Deadline::after(Duration::ZERO));
        assert!(refused.err().unwrap().to_string().contains("another user's"));
    }
}
