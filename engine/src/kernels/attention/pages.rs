//! The pages of one segment of a history, and fetching them from memory.
//!
//! The first pass over a segment keeps memory busy throughout. The scores fetch three quarters of its values, the
//! mix the last three quarters of the next keys, and the softmax between them the two quarters that are left.

use super::cache::{Cell, Pairs, Scales};
use crate::capacity::BLOCK_TOKENS;
use crate::simd::{LANES, prefetch};

/// Each is fetched as a stream of its own. A segment is rounded as a whole, so the logits depend on this.
pub(super) const SEGMENT_BLOCKS: usize = 4;
pub(super) const SEGMENT: usize = SEGMENT_BLOCKS * BLOCK_TOKENS;
pub(super) const BLOCK_VECTORS: usize = BLOCK_TOKENS / LANES;

/// One block of one head.
#[derive(Clone, Copy)]
pub(super) struct Page<'a, C> {
    pub scales: &'a Scales,
    pub cells: &'a [Pairs<C>],
}

impl<'a, C: Cell> Page<'a, C> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        let (scales, cells) = bytes.split_at(size_of::<Scales>());
        Self { scales: bytemuck::from_bytes(scales), cells: bytemuck::cast_slice(cells) }
    }
}

#[derive(Clone)]
pub(super) struct Segment<'a, C> {
    /// The position of its first token.
    pub start: usize,
    pub keys: [Page<'a, C>; SEGMENT_BLOCKS],
    pub values: [Page<'a, C>; SEGMENT_BLOCKS],
    /// The keys that come next, if this pass is the first over memory and should fetch ahead.
    pub next_keys: Option<[Page<'a, C>; SEGMENT_BLOCKS]>,
}

impl<C> Segment<'_, C> {
    #[inline(always)]
    pub fn fetch_scales(&self, block: usize) {
        if let Some(next_keys) = &self.next_keys {
            for vector in 0..BLOCK_VECTORS {
                prefetch(self.values[block].scales[vector].as_ptr().cast());
                prefetch(next_keys[block].scales[vector].as_ptr().cast());
            }
        }
    }

    /// For `count` turns of the scores, from the `first` on. A turn reads four vectors of cells.
    #[inline(always)]
    pub fn fetch_while_scoring(&self, first: usize, count: usize) {
        if self.next_keys.is_some() {
            fetch(&self.values, 3 * first, 3 * count);
        }
    }

    /// For one of the `turns` of the softmax.
    #[inline(always)]
    pub fn fetch_while_weighing(&self, turn: usize, turns: usize) {
        if let Some(next_keys) = &self.next_keys {
            let pace = self.quarter().div_ceil(turns);
            fetch(&self.values, 3 * self.quarter() + turn * pace, pace);
            fetch(next_keys, turn * pace, pace);
        }
    }

    /// As [`Self::fetch_while_scoring`].
    #[inline(always)]
    pub fn fetch_while_mixing(&self, first: usize, count: usize) {
        if let Some(next_keys) = &self.next_keys {
            fetch(next_keys, self.quarter() + 3 * first, 3 * count);
        }
    }

    #[inline(always)]
    fn quarter(&self) -> usize {
        SEGMENT_BLOCKS * self.values[0].cells.len() / 4
    }
}

/// Fetches some vectors of cells, counted across the pages first.
#[inline(always)]
fn fetch<C>(pages: &[Page<C>; SEGMENT_BLOCKS], first: usize, count: usize) {
    for index in first..first + count {
        prefetch(pages[index % SEGMENT_BLOCKS].cells.as_ptr().wrapping_add(index / SEGMENT_BLOCKS).cast());
    }
}
