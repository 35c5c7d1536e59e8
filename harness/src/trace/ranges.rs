//! A set of address ranges, any part of which can be unmapped.

use super::sys::{Zeroed, page_size};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Range {
    pub start: usize,
    pub end: usize,
    pub site: u32,
    pub call: u32,
}

impl Range {
    pub fn pages(start: usize, length: usize) -> Self {
        let end = start.saturating_add(length.div_ceil(page_size()).saturating_mul(page_size()));
        Self { start, end, site: 0, call: 0 }
    }
}

/// Highest first. The kernel hands out addresses downwards, so most changes are near the end.
pub struct Ranges<const CAPACITY: usize> {
    used: usize,
    ranges: [Range; CAPACITY],
}

// SAFETY: it holds only integers.
unsafe impl<const CAPACITY: usize> Zeroed for Ranges<CAPACITY> {}

impl<const CAPACITY: usize> Ranges<CAPACITY> {
    #[allow(dead_code, reason = "the shim has no static set")]
    pub const EMPTY: Self =
        Self { used: 0, ranges: [Range { start: 0, end: 0, site: 0, call: 0 }; CAPACITY] };

    pub fn as_slice(&self) -> &[Range] {
        &self.ranges[..self.used]
    }

    /// False if the set is full. The range must overlap none that is in it.
    pub fn insert(&mut self, range: Range) -> bool {
        if self.used == CAPACITY {
            return false;
        }
        let index = self.as_slice().partition_point(|other| other.start > range.start);
        self.ranges.copy_within(index..self.used, index + 1);
        self.ranges[index] = range;
        self.used += 1;
        true
    }

    /// Cuts pages out. For each range touched, `cut` gets its site, the bytes lost and the change in pieces.
    pub fn remove(&mut self, start: usize, length: usize, mut cut: impl FnMut(u32, usize, i64)) {
        let hole = Range::pages(start, length);
        let first = self.as_slice().partition_point(|range| range.start >= hole.end);
        let end = self.as_slice().partition_point(|range| range.end > hole.start);
        if first >= end {
            return;
        }
        for range in &self.ranges[first..end] {
            let sides = i64::from(range.start < hole.start) + i64::from(hole.end < range.end);
            cut(range.site, range.end.min(hole.end) - range.start.max(hole.start), sides - 1);
        }
        let sides = [
            Range { start: hole.end, ..self.ranges[first] },
            Range { end: hole.start, ..self.ranges[end - 1] },
        ];
        self.ranges.copy_within(end..self.used, first);
        self.used -= end - first;
        for side in sides.into_iter().filter(|side| side.start < side.end) {
            self.insert(side);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_map_of_pages() {
        let (mut ranges, mut pages, page) = (Ranges::<64>::EMPTY, [false; 64], page_size());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (first, count, map) = (rng.usize(..56), rng.usize(1..=8), rng.bool());
            let (mut lost, mut pieces) = (0, ranges.as_slice().len() as i64);
            ranges.remove(first * page, count * page - 1, |_, bytes, change| {
                (lost, pieces) = (lost + bytes, pieces + change)
            });
            assert_eq!(pieces, ranges.as_slice().len() as i64);
            assert_eq!(lost, pages[first..first + count].iter().filter(|mapped| **mapped).count() * page);
            pages[first..first + count].fill(map && ranges.insert(Range::pages(first * page, count * page)));
        }
    }
}
