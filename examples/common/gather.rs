//! An all-gather between threads, in the place of `MPI_Allgather`.

use std::sync::{Arc, Mutex};

/// Each rank's frame, for even and for odd rounds: a rank may begin the next round while others still read this one.
#[derive(Clone)]
pub struct Frames(Arc<[[Mutex<Vec<u8>>; 2]]>);

impl Frames {
    pub fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| Default::default()).collect())
    }

    /// What `Group::new` takes. `meet` is a barrier of all ranks.
    pub fn all_gather<M: Fn()>(
        &self,
        rank: usize,
        meet: M,
    ) -> impl FnMut(&[u8], &mut [u8]) -> Result<(), String> + use<M> {
        let (frames, mut round) = (self.0.clone(), 0);
        move |mine, all| {
            round ^= 1;
            mine.clone_into(&mut frames[rank][round].lock().expect("no rank panics here"));
            meet();
            for (theirs, frames) in all.chunks_mut(mine.len()).zip(&*frames) {
                theirs.copy_from_slice(&frames[round].lock().expect("no rank panics here"));
            }
            Ok(())
        }
    }
}
