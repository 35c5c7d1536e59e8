//! Activations with one scale for each 256, for the weights whose blocks are that long.

use bytemuck::{Pod, Zeroable};

use super::bits::QUADS;
use super::format::{Encoding, Form};
use crate::kernels::TILE;
use crate::kernels::math::{largest_magnitude, reduce_each, round_product, step};
use crate::simd::{LANES, Lanes, Simd};

/// The blocks of 32 in one of 256.
pub(super) const PIECES: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct LongBlock {
    pub quads: [[i32; QUADS]; PIECES],
    /// Pairs of `i16`: the sums of each 32 bytes, which fill half, and of each 16.
    pub sums: [[i32; PIECES]; 2],
    scale: f32,
}

impl Encoding for LongBlock {
    const FORM: Form = Form::LongBytes;
    const SPAN: usize = PIECES;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        for (values, block) in row.as_chunks::<LANES>().0.iter().zip(tile) {
            let scale = step(largest_magnitude(s, values), 127.0);
            let (mut whole, mut quants) = ([s.splat(0.0); LANES], [[0; LANES]; LANES]);
            for index in 0..LANES {
                whole[index] = round_product(s, s.load(&values[index]), scale.recip());
                quants[index] = s.round_i8(whole[index]);
            }
            let halves = reduce_each::<S, false>(s, whole);
            let [even, odd] = s.unzip(halves, halves);
            let sums = [s.round_i16(s.add(even, odd)), s.round_i16(halves)];
            block[token] = Self { quads: bytemuck::cast(quants), sums: bytemuck::cast(sums), scale };
        }
    }
}

impl LongBlock {
    /// Adds a block's product to `sum`. Its `total` counts in the first of `steps`, and its `minimums` in the second.
    #[inline(always)]
    pub fn add_product<S: Simd>(
        &self,
        s: S,
        total: S::F,
        minimums: S::I,
        steps: [S::F; 2],
        sum: S::F,
    ) -> S::F {
        let product = s.mul_add(total, steps[0], s.mul(s.to_float(minimums), steps[1]));
        s.mul_add(product, s.splat(self.scale), sum)
    }
}

/// The first or second `word` of each lane, ready to multiply by: in both words to widen narrow sums with, or else as a float.
#[inline(always)]
pub(super) fn as_scale<S: Simd>(s: S, words: S::I, word: usize) -> S::I {
    if S::HAS_NARROW_SUMS {
        return s.repeat_word(words, word);
    }
    let alone = s.dot_pairs(s.splat_int(0), words, s.splat_int(1 << (16 * word)));
    s.load_bytes(&bytemuck::cast(s.store(s.to_float(alone))))
}
