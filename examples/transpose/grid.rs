//! How a 3-D grid is cut into pencils. Arrays are stored with x varying fastest, then y, then z.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, ensure};

/// A double-precision complex number.
pub type Complex = [f64; 2];

/// The direction along which a pencil is whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    X,
    Y,
    Z,
}

/// A box of grid points: its ranges of x, y and z.
#[derive(Debug, Clone)]
pub struct Block(pub [Range<usize>; 3]);

impl Block {
    pub fn shape(&self) -> [usize; 3] {
        self.0.each_ref().map(Range::len)
    }

    pub fn points(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn overlap(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|axis| {
            let (a, b) = (&self.0[axis], &other.0[axis]);
            a.start.max(b.start)..a.end.min(b.end)
        }))
    }
}

/// A grid of points over a grid of ranks. Rank `r` is in row `r / columns` and column `r % columns`.
#[derive(Debug, Clone, Copy)]
pub struct Decomposition {
    pub grid: [usize; 3],
    pub rows: usize,
    pub columns: usize,
}

impl Decomposition {
    pub fn new(grid: [usize; 3], [rows, columns]: [usize; 2]) -> Result<Self> {
        let points = grid.iter().try_fold(1usize, |points, &side| points.checked_mul(side));
        ensure!(
            points.is_some_and(|points| points < 1 << 48),
            "the grid is too large. Choose a smaller one."
        );
        let [x, y, z] = grid;
        for (name, side, parts) in [("x", x, rows), ("y", y, rows.max(columns)), ("z", z, columns)] {
            ensure!(
                side >= parts,
                "the grid has {side} point(s) along {name}, which cannot be split over {parts} ranks. \
                 Choose a larger grid or a smaller process grid."
            );
        }
        Ok(Self { grid, rows, columns })
    }

    pub fn ranks(&self) -> usize {
        self.rows * self.columns
    }

    /// The points that `rank` holds when pencils lie along `axis`. Uneven splits differ by at most one point.
    pub fn pencil(&self, rank: usize, axis: Axis) -> Block {
        let by_row = |side: usize| part(side, self.rows, rank / self.columns);
        let by_column = |side: usize| part(side, self.columns, rank % self.columns);
        let [x, y, z] = self.grid;
        Block(match axis {
            Axis::X => [0..x, by_row(y), by_column(z)],
            Axis::Y => [by_row(x), 0..y, by_column(z)],
            Axis::Z => [by_row(x), by_column(y), 0..z],
        })
    }

    /// The number of points in the largest of `rank`'s three pencils.
    pub fn largest_pencil(&self, rank: usize) -> usize {
        [Axis::X, Axis::Y, Axis::Z]
            .map(|axis| self.pencil(rank, axis).points())
            .into_iter()
            .fold(0, usize::max)
    }

    /// The points in the largest block that any rank sends to another. Rank 0 has the largest part of every split.
    pub fn largest_block(&self, from: Axis, to: Axis) -> usize {
        self.pencil(0, from).overlap(&self.pencil(0, to)).points()
    }

    /// The points that a rank sends in any transpose, with every block padded to the largest.
    pub fn largest_exchange(&self) -> usize {
        (self.rows * self.largest_block(Axis::X, Axis::Y))
            .max(self.columns * self.largest_block(Axis::Y, Axis::Z))
    }

    /// The ranks in `rank`'s row, which trade between Y and Z pencils.
    pub fn row_of(&self, rank: usize) -> Vec<usize> {
        (rank - rank % self.columns..).take(self.columns).collect()
    }

    /// The ranks in `rank`'s column, which trade between X and Y pencils.
    pub fn column_of(&self, rank: usize) -> Vec<usize> {
        (rank % self.columns..self.ranks()).step_by(self.columns).collect()
    }
}

fn part(side: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (side / parts) + index.min(side % parts);
    start(index)..start(index + 1)
}

impl fmt::Display for Decomposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { grid: [x, y, z], rows, columns } = self;
        write!(f, "a {x}x{y}x{z} grid of double-complex numbers on {rows}x{columns} ranks")
    }
}
