//! What an address of a heap stands for. A directory never changes: collective calls put a new one in its place.
#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::group::peers::Addresses;
use crate::{Error, Result};

/// One chunk.
pub(super) struct Entry {
    pub(super) base: usize,
    pub(super) bytes: usize,
    /// By the id of the registrar: its `ncclWindow_t`, or why it has none.
    pub(super) windows: Vec<(u64, Result<usize, String>)>,
    /// By the name of the collective registrar.
    pub(super) handles: Vec<(Arc<str>, usize)>,
    pub(super) peers: Arc<Addresses>,
}

#[derive(Default)]
pub(super) struct Directory(Vec<Entry>);

impl FromIterator<Entry> for Directory {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        entries.sort_unstable_by_key(|entry| entry.base);
        Self(entries)
    }
}

impl Directory {
    /// The chunk of `address`, and its offset there.
    #[inline]
    pub(super) fn find(&self, address: usize) -> Result<(&Entry, usize)> {
        match self.0[..self.0.partition_point(|entry| entry.base <= address)].last() {
            Some(entry) if address - entry.base < entry.bytes => Ok((entry, address - entry.base)),
            _ => Err(Error::invalid(format!(
                "{address:#x} is not in this heap. Pass this rank's own address of one of its buffers."
            ))),
        }
    }

    pub(super) fn entries(&self) -> &[Entry] {
        &self.0
    }
}
