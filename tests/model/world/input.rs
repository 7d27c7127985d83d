//! Choices, decoded from bytes. Once the bytes run out, each choice is the first.

use std::ops::Range;

use arbitrary::Unstructured;

use super::MIB;

pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn below(&mut self, count: usize) -> usize {
        usize::from(self.0.arbitrary::<u8>().unwrap_or(0)) % count
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A place in a list, unless that is empty.
    pub fn index<T>(&mut self, list: &[T]) -> Option<usize> {
        let index = self.below(list.len().max(1));
        (index < list.len()).then_some(index)
    }

    /// From one byte to 16 MiB.
    pub fn size(&mut self) -> usize {
        const UNITS: [usize; 8] = [MIB / 2, 256, MIB, 1, 2 * MIB, 100_000, MIB / 4, MIB + 1];
        let choice = self.below(64);
        UNITS[choice % 8] * (1 + choice / 8)
    }

    /// A part of `whole` that is not empty.
    pub fn part_of(&mut self, whole: &Range<usize>) -> Range<usize> {
        let choice = self.below(32);
        let start = whole.start + (whole.len() - 1) * (choice % 8) / 7;
        start..whole.end.min([whole.end, start + 1, start + 4096, start + MIB][choice / 8])
    }
}
