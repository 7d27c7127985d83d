//! The socket over which the two ranks agree on the host.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crate::watchdog::step;

pub struct Peer {
    /// This rank's number.
    pub rank: usize,
    socket: UnixStream,
}

impl Peer {
    pub fn new(rank: usize) -> Self {
        Self { rank, socket: std::io::stdin().as_fd().try_clone_to_owned().unwrap().into() }
    }

    /// Waits until the other rank is at the same point. One thread at a time may call this.
    pub fn meet(&self, point: &'static str) {
        self.agree(point, []);
    }

    /// As `meet`, and gives both ranks the value of rank 0.
    pub fn agree<const N: usize>(&self, point: &'static str, value: [u8; N]) -> [u8; N] {
        let theirs = self.swap(point, value);
        if self.rank == 0 { value } else { theirs }
    }

    /// As `meet`, and tells whether `condition` holds on both ranks.
    pub fn both(&self, point: &'static str, condition: bool) -> bool {
        self.swap(point, [condition.into()]) == [1] && condition
    }

    /// What a group needs. Like the rest, it is for the one thread that has the wire.
    pub fn all_gather(&self) -> impl FnMut(&[u8], &mut [u8]) -> Result<(), String> + use<> {
        let peer = Self { rank: self.rank, socket: self.socket.try_clone().unwrap() };
        move |mine, all| {
            let theirs = peer.swap::<128>("a group's round", mine.try_into().unwrap());
            all.copy_from_slice(&if peer.rank == 0 { [mine, &theirs] } else { [&theirs, mine] }.concat());
            Ok(())
        }
    }

    fn swap<const N: usize>(&self, point: &'static str, value: [u8; N]) -> [u8; N] {
        step("waiting for the other rank at", point);
        let check = crc32fast::hash(point.as_bytes()).to_le_bytes();
        let (mut their_check, mut theirs) = ([0; 4], [0; N]);
        (&self.socket)
            .write_all(&[&check[..], &value].concat())
            .and_then(|()| (&self.socket).read_exact(&mut their_check))
            .and_then(|()| (&self.socket).read_exact(&mut theirs))
            .expect("the other rank has ended, and its output says why");
        assert_eq!(their_check, check, "the other rank is not at {point}");
        step("past", point);
        theirs
    }
}
