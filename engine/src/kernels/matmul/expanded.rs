//! Blocks of 256 weights as whole bytes, with their scales ready to multiply by.
//!
//! The types with a codebook are always multiplied in this form. The K-quants are where sums are narrow and a strip meets
//! many tokens: unpacking takes the same ports as the products there, so it pays to do it once. Those sums are exact
//! integers, and the result has the same bits either way.

use bytemuck::{Pod, Zeroable};

use super::bits::QUADS;
use super::format::{Sums, Weights};
use super::long_block::{LongBlock, PIECES, as_scale};
use crate::kernels::ahead::Ahead;
use crate::kernels::{TILE, unrolled};
use crate::simd::{LANES, Lanes, Simd};

/// A vector for each half of a strip's rows.
pub(super) type Halves = [[u8; 4 * LANES]; 2];

#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ExpandedBlock {
    /// For each half of the rows, what the scales are multiplied by, and what the minimums are.
    pub steps: [[Lanes; 2]; 2],
    /// For each part of each piece, as [`as_scale`] gives them.
    pub scales: [Halves; 2 * PIECES],
    /// Two in each lane.
    pub minimums: [Halves; PIECES],
    pub quants: [[Halves; QUADS]; PIECES],
}

impl ExpandedBlock {
    /// Sets a scale of one half of the rows to the first or second `word` of each lane.
    #[inline(always)]
    pub fn set_scale<S: Simd>(&mut self, s: S, [index, half]: [usize; 2], words: S::I, word: usize) {
        self.scales[index][half] = s.store_bytes(as_scale(s, words, word));
    }

    /// As `Format::accumulate`. Each piece has `PARTS` scales, and a narrow sum has room for `RUN` quads.
    #[inline(always)]
    pub fn accumulate<S: Simd, const PARTS: usize, const RUN: usize, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[LongBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        // With narrow sums, the registers hold those of half a tile.
        let split = if S::HAS_NARROW_SUMS { N.min(TILE / 2) } else { N };
        self.add::<S, PARTS, RUN, W>(s, first, &inputs[..split], &mut sums[..split], Some(ahead));
        if split < N {
            self.add::<S, PARTS, RUN, W>(s, first, &inputs[split..N], &mut sums[split..], None);
        }
    }

    #[inline(always)]
    fn add<S: Simd, const PARTS: usize, const RUN: usize, const W: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[LongBlock],
        sums: &mut [[S::F; W]],
        mut ahead: Option<&mut Ahead>,
    ) {
        let (run, zero) = (if S::HAS_NARROW_SUMS { RUN } else { QUADS / PARTS }, s.splat_int(0));
        let (mut whole, mut rounded) = ([[zero; W]; TILE], [[s.splat(0.0); W]; TILE]);
        for piece in 0..PIECES {
            if let Some(ahead) = &mut ahead {
                ahead.fetch();
            }
            let mut dots = [[zero; W]; TILE];
            unrolled!(S, quad in 0..8 {
                for w in 0..W {
                    let weights = s.load_bytes(&self.quants[piece][quad][first + w]);
                    let scales = s.load_bytes(&self.scales[piece * PARTS + quad * PARTS / QUADS][first + w]);
                    for token in 0..inputs.len() {
                        let input = s.splat_int(inputs[token].quads[piece][quad]);
                        let before = (!quad.is_multiple_of(run)).then_some(dots[token][w]);
                        let dot = match S::HAS_NARROW_SUMS {
                            true => s.dot_narrow(before, weights, input),
                            false => s.dot_quads(before.unwrap_or(zero), weights, input),
                        };
                        if quad % run < run - 1 {
                            dots[token][w] = dot;
                        } else if S::HAS_NARROW_SUMS {
                            whole[token][w] = s.dot_pairs(whole[token][w], dot, scales);
                        } else {
                            rounded[token][w] = s.mul_add(s.to_float(dot), s.as_float(scales), rounded[token][w]);
                        }
                    }
                }
            });
        }
        for w in 0..W {
            let steps = [s.load(&self.steps[first + w][0]), s.load(&self.steps[first + w][1])];
            for token in 0..inputs.len() {
                let mut minimums = zero;
                for pair in 0..PARTS * PIECES / 2 {
                    let input = s.splat_int(inputs[token].sums[PARTS - 1][pair]);
                    minimums = s.dot_pairs(minimums, s.load_bytes(&self.minimums[pair][first + w]), input);
                }
                let total = if S::HAS_NARROW_SUMS { s.to_float(whole[token][w]) } else { rounded[token][w] };
                sums[token][w] = inputs[token].add_product(s, total, minimums, steps, sums[token][w]);
            }
        }
    }
}

/// See [`ExpandedBlock::accumulate`].
pub(super) struct ExpandedStrip<'a, const PARTS: usize, const RUN: usize>(pub &'a [ExpandedBlock]);

impl<const PARTS: usize, const RUN: usize> Weights for ExpandedStrip<'_, PARTS, RUN> {
    type Input = LongBlock;

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[[LongBlock; TILE]],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        // Only the codebooks' form is compiled for other instruction sets.
        if const { !S::HAS_NARROW_SUMS && RUN > 1 } {
            unreachable!("K-quants are expanded only for narrow sums");
        } else {
            for (block, inputs) in self.0.iter().zip(inputs) {
                block.accumulate::<S, PARTS, RUN, W, N>(s, first, inputs, sums, ahead);
            }
        }
    }
}
