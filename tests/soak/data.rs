//! What is written to the GPU, and reading it back. Both ends are pinned, so no copy blocks inside the driver.

use dunnage::AsStream;
use fastrand::Rng;

use crate::common::Rig;

/// Pinned host memory. Making and dropping it are blocking.
pub struct Pinned<'a> {
    rig: &'a Rig,
    address: usize,
    bytes: usize,
}

impl<'a> Pinned<'a> {
    pub fn new(rig: &'a Rig, bytes: usize) -> Self {
        let address = rig.cuda.alloc_host(bytes).unwrap();
        // SAFETY: the memory is ours, and has that size.
        unsafe { (address as *mut u8).write_bytes(0, bytes) };
        Self { rig, address, bytes }
    }

    /// Queues a copy from the GPU.
    pub fn fetch(&self, stream: impl AsStream, from: usize, bytes: usize) {
        assert!(bytes <= self.bytes);
        // SAFETY: the stream is borrowed, this end is large enough, and the test vouches for the other.
        unsafe { self.rig.cuda.copy_async(self.address, from, bytes, stream.as_stream().raw()) }.unwrap();
    }

    /// What it holds, once the last `fetch` has finished.
    pub fn contents(&self) -> &[u8] {
        // SAFETY: the memory is ours and initialised, and the test looks only when no copy to it is queued.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) }
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the call waits for the copies that use it.
        unsafe { self.rig.cuda.free_host(self.address) }.unwrap();
    }
}

/// A slice of the random bytes that both ranks have. Any other slice, and any shift of this one, differs from it.
#[derive(Debug, Clone, Copy)]
pub struct Pattern {
    start: usize,
    pub bytes: usize,
}

pub struct Patterns<'a> {
    random: Pinned<'a>,
    pub largest: usize,
}

impl<'a> Patterns<'a> {
    pub fn new(rig: &'a Rig, largest: usize) -> Self {
        let random = Pinned::new(rig, 2 * largest);
        // SAFETY: the memory is ours and initialised, and nothing else refers to it yet.
        let all = unsafe { std::slice::from_raw_parts_mut(random.address as *mut u8, random.bytes) };
        Rng::with_seed(1).fill(all);
        Self { random, largest }
    }

    /// Half are large enough for zero copy, and the rest are of every magnitude.
    pub fn any(&self, random: &mut Rng) -> Pattern {
        let most = if random.bool() { self.largest } else { self.largest >> random.u32(1..16) };
        let bytes = random.usize(most / 4..=most);
        self.sized(random, bytes)
    }

    pub fn sized(&self, random: &mut Rng, bytes: usize) -> Pattern {
        Pattern { start: random.usize(..self.largest), bytes }
    }

    pub fn get(&self, pattern: Pattern) -> &[u8] {
        &self.random.contents()[pattern.start..][..pattern.bytes]
    }

    /// Queues a copy to the GPU.
    pub fn write(&self, stream: impl AsStream, to: usize, pattern: Pattern) {
        let from = self.get(pattern).as_ptr() as usize;
        // SAFETY: the stream is borrowed, the source outlives all streams, and the test vouches for the target.
        unsafe { self.random.rig.cuda.copy_async(to, from, pattern.bytes, stream.as_stream().raw()) }
            .unwrap();
    }
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    if found != expected {
        let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
        let (first, last) = (wrong[0], wrong[wrong.len() - 1]);
        let near = first..found.len().min(first + 8);
        panic!(
            "{} of {} bytes are wrong, from offset {first} to {last}: {:02x?} in place of {:02x?}",
            wrong.len(),
            found.len(),
            &found[near.clone()],
            &expected[near]
        );
    }
}
