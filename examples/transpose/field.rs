//! Test data: every grid point has a value of its own, so a misplaced one cannot go unseen.

use anyhow::{Result, ensure};
use dunnage::{Buffer, Context};

use crate::bindings::Queue;
use crate::grid::{Block, Complex};

/// Writes and checks pencils from the host, one plane of constant z at a time.
pub struct Field {
    grid: [usize; 3],
    queue: Queue,
}

impl Field {
    pub fn new(context: &Context, grid: [usize; 3]) -> Result<Self> {
        Ok(Self { grid, queue: Queue::new(context)? })
    }

    fn value(&self, x: usize, y: usize, z: usize) -> Complex {
        let index = ((z * self.grid[1] + y) * self.grid[0] + x) as f64;
        [index + 1.0, -0.5 - index]
    }

    pub fn write(&self, pencil: &Block, buffer: &mut Buffer<Complex>) -> Result<()> {
        let Block([xs, ys, _]) = pencil;
        let mut plane = Vec::new();
        for (z, address) in planes(pencil, buffer) {
            plane.clear();
            ys.clone().for_each(|y| plane.extend(xs.clone().map(|x| self.value(x, y, z))));
            // SAFETY: both addresses hold one plane.
            unsafe { self.copy(address, plane.as_ptr() as usize, plane.len()) }?;
        }
        Ok(())
    }

    /// Compares every point of the pencil with its value, and returns how many there were.
    pub fn check(&self, pencil: &Block, buffer: &Buffer<Complex>) -> Result<usize> {
        let Block([xs, ys, _]) = pencil;
        let (mut plane, mut checked) = (vec![[0.0; 2]; xs.len() * ys.len()], 0);
        for (z, address) in planes(pencil, buffer) {
            // SAFETY: both addresses hold one plane.
            unsafe { self.copy(plane.as_mut_ptr() as usize, address, plane.len()) }?;
            for (y, line) in ys.clone().zip(plane.chunks(xs.len())) {
                for (x, &found) in xs.clone().zip(line) {
                    let expected = self.value(x, y, z);
                    ensure!(found == expected, "point ({x}, {y}, {z}) is {found:?}, not {expected:?}");
                    checked += 1;
                }
            }
        }
        Ok(checked)
    }

    /// Fills a buffer with NaNs, so that what an earlier stage left there cannot pass a check.
    pub fn spoil(&self, buffer: &mut Buffer<Complex>) -> Result<()> {
        let bytes = buffer.len() * size_of::<Complex>();
        // SAFETY: this is the buffer's own range, and the fill ends before we return.
        unsafe { self.queue.fill((buffer.address(), bytes), 0xff) }?;
        self.queue.finish()
    }

    /// # Safety
    /// Both addresses hold `points` elements.
    unsafe fn copy(&self, to: usize, from: usize, points: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and the copy ends before we return.
        unsafe { self.queue.copy(to, from, points * size_of::<Complex>()) }?;
        self.queue.finish()
    }
}

/// The z and the address of each plane of a pencil.
fn planes(pencil: &Block, buffer: &Buffer<Complex>) -> impl Iterator<Item = (usize, usize)> + use<> {
    assert!(buffer.len() >= pencil.points(), "the buffer is too small for the pencil");
    let [width, height, _] = pencil.shape();
    pencil.0[2].clone().zip((buffer.address()..).step_by(width * height * size_of::<Complex>()))
}
