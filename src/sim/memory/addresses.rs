//! Simulated addresses. They are reserved from the system, so no host pointer is ever mistaken for one, and the
//! CPU faults on those of device memory as it does on hardware.

use std::collections::BTreeMap;

use super::pages::Pages;
use crate::sim::Addresses;

/// How many addresses are taken from the system at a time.
const SEGMENT: usize = 256 << 30;

/// Free ranges, joined where they touch.
#[derive(Default)]
pub(super) struct FreeRanges {
    /// From start to end.
    ranges: BTreeMap<usize, usize>,
    /// The start and size of the range given back last, which the next request of that size gets.
    latest: (usize, usize),
}

impl FreeRanges {
    pub(super) fn give(&mut self, start: usize, bytes: usize) {
        self.latest = (start, bytes);
        let end = self.ranges.remove(&(start + bytes)).unwrap_or(start + bytes);
        match self.ranges.range_mut(..start).next_back() {
            Some((_, before)) if *before == start => *before = end,
            _ => drop(self.ranges.insert(start, end)),
        }
    }

    pub(super) fn take_at(&mut self, start: usize, bytes: usize) -> Option<usize> {
        let end = start.checked_add(bytes)?;
        let (&low, &high) = self.ranges.range(..=start).next_back().filter(|range| *range.1 >= end)?;
        self.ranges.remove(&low);
        self.ranges.extend([(low, start), (end, high)].into_iter().filter(|range| range.0 < range.1));
        Some(start)
    }

    pub(super) fn take(&mut self, bytes: usize, alignment: usize, order: Addresses) -> Option<usize> {
        let (start, size) = self.latest;
        if size == bytes && start % alignment == 0 && self.take_at(start, bytes).is_some() {
            return Some(start);
        }
        let start = match order {
            Addresses::Rising => self.ranges.iter().find_map(|(&low, &high)| {
                low.checked_next_multiple_of(alignment).filter(|start| start.saturating_add(bytes) <= high)
            }),
            Addresses::Falling => self.ranges.iter().rev().find_map(|(&low, &high)| {
                Some(high.checked_sub(bytes)? / alignment * alignment).filter(|&start| start >= low)
            }),
        };
        self.take_at(start?, bytes)
    }
}

pub(super) struct AddressSpace {
    segments: Vec<Pages>,
    pub free: FreeRanges,
    order: Addresses,
}

impl AddressSpace {
    pub(super) fn new(order: Addresses) -> Self {
        Self { segments: Vec::new(), free: FreeRanges::default(), order }
    }

    pub(super) fn take(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        self.free.take(bytes, alignment, self.order).or_else(|| {
            let needed = bytes.checked_add(alignment)?;
            let segment = Pages::reserve(needed.max(SEGMENT)).or_else(|_| Pages::reserve(needed)).ok()?;
            self.free.give(segment.range().start, segment.range().len());
            self.segments.push(segment);
            self.free.take(bytes, alignment, self.order)
        })
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.segments.iter().any(|segment| segment.range().contains(&address))
    }
}
