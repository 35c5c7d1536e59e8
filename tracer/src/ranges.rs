//! A set of address ranges, any part of which can be unmapped.

use crate::sys::page_size;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Range {
    pub start: usize,
    pub end: usize,
    /// For its owner to tell it by.
    pub tag: u32,
}

impl Range {
    pub const NONE: Self = Self { start: 0, end: 0, tag: 0 };

    pub fn pages(start: usize, length: usize) -> Self {
        let end = start.saturating_add(length.div_ceil(page_size()).saturating_mul(page_size()));
        Self { start, end, tag: 0 }
    }
}

/// Where a set keeps its ranges.
pub trait Room {
    fn places(&mut self) -> &mut [Range];

    /// Makes more places, if it can.
    fn grow(&mut self) -> Option<()> {
        None
    }
}

impl<const CAPACITY: usize> Room for [Range; CAPACITY] {
    fn places(&mut self) -> &mut [Range] {
        self
    }
}

/// Highest first. The kernel hands out addresses downwards, so most changes are near the end.
pub struct Ranges<R> {
    used: usize,
    room: R,
}

impl<R: Room> Ranges<R> {
    pub const fn new(room: R) -> Self {
        Self { used: 0, room }
    }

    pub fn as_slice(&mut self) -> &[Range] {
        &self.room.places()[..self.used]
    }

    pub fn capacity(&mut self) -> usize {
        self.room.places().len()
    }

    pub fn clear(&mut self) {
        self.used = 0;
    }

    /// False if the set is full. The range must overlap none that is in it.
    pub fn insert(&mut self, range: Range) -> bool {
        if self.used == self.capacity() && self.room.grow().is_none() {
            return false;
        }
        let index = self.as_slice().partition_point(|other| other.start > range.start);
        self.room.places().copy_within(index..self.used, index + 1);
        self.room.places()[index] = range;
        self.used += 1;
        true
    }

    /// Takes out every range that overlaps `hole`. Each is shown to `taken`, with the parts of it on either
    /// side of the hole, and `taken` says which of those go back in.
    pub fn cut(
        &mut self,
        hole: Range,
        mut taken: impl FnMut(Range, [Option<Range>; 2]) -> [Option<Range>; 2],
    ) {
        let first = self.as_slice().partition_point(|range| range.start >= hole.end);
        let end = self.as_slice().partition_point(|range| range.end > hole.start).max(first);
        let mut kept = [None; 2];
        for &range in &self.as_slice()[first..end] {
            let sides = [Range { end: hole.start, ..range }, Range { start: hole.end, ..range }];
            let [below, above] = taken(range, sides.map(|side| (side.start < side.end).then_some(side)));
            kept = [kept[0].or(below), kept[1].or(above)];
        }
        if first < end {
            self.room.places().copy_within(end..self.used, first);
            self.used -= end - first;
        }
        kept.into_iter().flatten().for_each(|side| _ = self.insert(side));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_map_of_pages() {
        let (mut ranges, mut pages, page) = (Ranges::new([Range::NONE; 64]), [None; 64], page_size());
        let mut rng = fastrand::Rng::with_seed(1);
        for tag in 0..2000 {
            let (first, count) = (rng.usize(..56), rng.usize(1..=8));
            let range = Range { tag, ..Range::pages(first * page, count * page - 1) };
            ranges.cut(range, |_, sides| sides);
            pages[first..first + count].fill((rng.bool() && ranges.insert(range)).then_some(tag));

            let mut owner = |index: usize| {
                let holds = |range: &&Range| (range.start..range.end).contains(&(index * page));
                ranges.as_slice().iter().find(holds).map(|range| range.tag)
            };
            assert_eq!(std::array::from_fn(&mut owner), pages);
            assert!(ranges.as_slice().is_sorted_by(|above, below| above.start >= below.end));
        }
    }
}
