//! The pages of one segment of a history, and fetching them from memory.
//!
//! The first pass over a segment keeps memory busy throughout. The scores fetch three quarters of its values, the
//! mix the last three quarters of the next keys, and the softmax between them the two quarters that are left.

use super::cache::{Cell, Pairs, Scales};
use crate::capacity::BLOCK_TOKENS;
use crate::kernels::ahead::Order;
use crate::simd::{LANES, prefetch};

/// They can be fetched as a stream each. A segment is rounded as a whole, so the logits depend on this.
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
    pub order: Order,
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
            self.fetch(&self.values, 3 * first, 3 * count);
        }
    }

    /// For one of the `turns` of the softmax.
    #[inline(always)]
    pub fn fetch_while_weighing(&self, turn: usize, turns: usize) {
        if let Some(next_keys) = &self.next_keys {
            let pace = self.quarter().div_ceil(turns);
            self.fetch(&self.values, 3 * self.quarter() + turn * pace, pace);
            self.fetch(next_keys, turn * pace, pace);
        }
    }

    /// As [`Self::fetch_while_scoring`].
    #[inline(always)]
    pub fn fetch_while_mixing(&self, first: usize, count: usize) {
        if let Some(next_keys) = &self.next_keys {
            self.fetch(next_keys, self.quarter() + 3 * first, 3 * count);
        }
    }

    #[inline(always)]
    fn quarter(&self) -> usize {
        SEGMENT_BLOCKS * self.values[0].cells.len() / 4
    }

    /// Fetches some vectors of cells. In streams they are counted across the pages first.
    #[inline(always)]
    fn fetch(&self, pages: &[Page<C>; SEGMENT_BLOCKS], first: usize, count: usize) {
        let fetch = |page: usize, index: usize| {
            prefetch(pages[page % SEGMENT_BLOCKS].cells.as_ptr().wrapping_add(index).cast())
        };
        if self.order == Order::Streams {
            return (first..first + count).for_each(|index| fetch(index, index / SEGMENT_BLOCKS));
        }
        // Division is quicker in 32 bits.
        let (first, length) = (first as u32, pages[0].cells.len() as u32);
        let (page, start) = ((first / length) as usize, (first % length) as usize);
        (start..start + count).for_each(|index| fetch(page, index));
    }
}
