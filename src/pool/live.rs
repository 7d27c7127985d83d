//! A lane's buffers, by address.

use rustc_hash::FxHashMap;

use super::placement::BlockId;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Live {
    pub(super) block: BlockId,
    pub(super) has_extras: bool,
    /// Its block is larger than `bytes` needs.
    pub(super) is_padded: bool,
    pub(super) bytes: usize,
}

/// A map that keeps its newest entry outside the hash table, as that is often the next to be freed.
#[derive(Default)]
pub(super) struct LiveBuffers {
    /// Its address is zero if there is none.
    newest: (usize, Live),
    older: FxHashMap<usize, Live>,
}

impl LiveBuffers {
    #[inline(always)]
    fn is_newest(&self, address: usize) -> bool {
        self.newest.0 == address && address != 0
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, address: usize, live: Live) {
        if self.newest.0 != 0 {
            self.older.insert(self.newest.0, self.newest.1);
        }
        self.newest = (address, live);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, address: &usize) -> Option<Live> {
        if !self.is_newest(*address) {
            return self.older.remove(address);
        }
        self.newest.0 = 0;
        Some(self.newest.1)
    }

    pub(super) fn get(&self, address: &usize) -> Option<&Live> {
        if self.is_newest(*address) { Some(&self.newest.1) } else { self.older.get(address) }
    }

    pub(super) fn get_mut(&mut self, address: &usize) -> Option<&mut Live> {
        if self.is_newest(*address) { Some(&mut self.newest.1) } else { self.older.get_mut(address) }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.older.len() + usize::from(self.newest.0 != 0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, Live)> {
        let older = self.older.iter().map(|(&address, &live)| (address, live));
        older.chain(Some(self.newest).filter(|newest| newest.0 != 0))
    }
}
