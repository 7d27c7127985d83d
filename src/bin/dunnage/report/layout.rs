//! What goes where on the page. No number in a snapshot is trusted: sums are 128 bits wide, and lists are bounded.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dunnage::{BufferInfo, ChunkInfo, PoolSnapshot};

/// The items that are shown of a list, and what is left out.
pub struct Largest<T> {
    pub shown: Vec<T>,
    pub others: usize,
    pub other_bytes: u128,
}

impl<T> Largest<T> {
    /// Keeps the `most` largest, in their order.
    pub fn of(items: impl IntoIterator<Item = T>, most: usize, bytes: impl Fn(&T) -> u128) -> Self {
        let mut items: Vec<_> = items.into_iter().enumerate().collect();
        items.sort_by_key(|(_, item)| Reverse(bytes(item)));
        let others = items.split_off(most.min(items.len()));
        items.sort_by_key(|&(index, _)| index);
        Self {
            shown: items.into_iter().map(|(_, item)| item).collect(),
            others: others.len(),
            other_bytes: others.iter().map(|(_, item)| bytes(item)).sum(),
        }
    }
}

pub fn total<'a>(buffers: impl IntoIterator<Item = &'a BufferInfo>) -> u128 {
    buffers.into_iter().map(|buffer| buffer.bytes as u128).sum()
}

/// The buffers that have one label, or none.
pub struct Label<'a> {
    pub text: Option<&'a str>,
    pub buffers: usize,
    pub bytes: u128,
}

/// Largest first.
pub fn labels<'a>(buffers: impl IntoIterator<Item = &'a BufferInfo>) -> Vec<Label<'a>> {
    let mut all = BTreeMap::new();
    for buffer in buffers {
        let text = buffer.label.as_deref();
        let label = all.entry(text).or_insert(Label { text, buffers: 0, bytes: 0 });
        label.buffers += 1;
        label.bytes += buffer.bytes as u128;
    }
    let mut all: Vec<_> = all.into_values().collect();
    all.sort_by_key(|label| Reverse(label.bytes));
    all
}

/// A chunk with its buffers, which are in order, lie inside it and do not overlap.
pub struct Chunk<'a> {
    pub info: &'a ChunkInfo,
    pub buffers: Vec<&'a BufferInfo>,
}

/// A pool's chunks, and the buffers that fit none of them.
pub fn place(pool: &PoolSnapshot) -> (Vec<Chunk<'_>>, Vec<&BufferInfo>) {
    let mut chunks: Vec<_> = pool.chunks.iter().map(|info| Chunk { info, buffers: Vec::new() }).collect();
    chunks.sort_by_key(|chunk| chunk.info.number);
    let mut strays: Vec<_> = pool.buffers.iter().collect();
    strays.sort_by_key(|buffer| (buffer.chunk, buffer.offset));
    strays.retain(|&buffer| {
        let Ok(index) = chunks.binary_search_by_key(&buffer.chunk, |chunk| chunk.info.number) else {
            return true;
        };
        let Chunk { info, buffers } = &mut chunks[index];
        let fits = buffer.bytes > 0
            && buffer.offset.checked_add(buffer.bytes).is_some_and(|end| end <= info.bytes)
            && buffers.last().is_none_or(|last| last.offset + last.bytes <= buffer.offset);
        buffers.extend(fits.then_some(buffer));
        !fits
    });
    (chunks, strays)
}

/// A rectangle in a chunk's bar, in fractions of the bar.
pub struct Piece<'a> {
    pub buffers: &'a [&'a BufferInfo],
    pub left: f64,
    pub width: f64,
    pub height: f64,
}

impl Chunk<'_> {
    /// At most twice as many pieces as `cells`. A buffer as wide as a cell is a piece. Smaller ones that start in one
    /// cell make a piece together, whose height shows how much of their stretch they fill.
    pub fn pieces(&self, cells: usize) -> impl Iterator<Item = Piece<'_>> {
        let (whole, cell) = (self.info.bytes as f64, self.info.bytes.div_ceil(cells));
        let together = move |a: &&BufferInfo, b: &&BufferInfo| {
            a.bytes < cell && b.bytes < cell && a.offset / cell == b.offset / cell
        };
        self.buffers.chunk_by(together).map(move |buffers| {
            let (first, last) = (buffers[0], buffers[buffers.len() - 1]);
            let stretch = (last.offset + last.bytes - first.offset) as f64;
            // In tenths, so that alignment's padding does not make a full chunk ragged.
            let height = (total(buffers.iter().copied()) as f64 / stretch * 10.0).round() / 10.0;
            Piece { buffers, left: first.offset as f64 / whole, width: stretch / whole, height }
        })
    }
}
