//! F16 and BF16 weights as 16-bit integers, which x86 multiplies twice as fast as floats.
//!
//! Each 128 weights, and each 128 activations, are scaled to a fixed length. A dot product is at most the product of the
//! two lengths, so it fits 32 bits. Typical values keep 12 bits, where `f16` has 11.

use bytemuck::{Pod, Zeroable};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use plateau_models::DType;

use super::format::{Encoding, Form, Format, Sums};
use crate::kernels::ahead::Ahead;
use crate::kernels::math::{ROUNDER, largest_magnitude, step, sum_of_squares};
use crate::kernels::{BLOCK, TILE};
use crate::simd::{LANES, Lanes, Simd};

const SPAN: usize = 4;
/// The columns that share a scale.
pub(super) const COLUMNS: usize = SPAN * BLOCK;
/// Rounding adds less than 6 to it, and 46,340 is the root of 2³¹.
const LENGTH: f32 = 46_300.0;

#[inline(always)]
fn step_of(sum_of_squares: f32, largest: f32) -> f32 {
    step(sum_of_squares.sqrt(), LENGTH).max(step(largest, f32::from(i16::MAX)))
}

pub(super) struct WordPairs;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct WordWeights {
    scales: [Lanes; 2],
    /// By 32 columns, pair of columns and row.
    pairs: [[[[i16; 2]; BLOCK]; BLOCK / 2]; SPAN],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct WordBlock {
    pairs: [[i32; BLOCK / 2]; SPAN],
    scale: f32,
}

impl Encoding for WordBlock {
    const FORM: Form = Form::Words;
    const SPAN: usize = SPAN;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        for (values, blocks) in row.as_chunks::<{ COLUMNS / LANES }>().0.iter().zip(tile) {
            let Self { pairs, scale } = &mut blocks[token];
            *scale = step_of(sum_of_squares(s, values), largest_magnitude(s, values));
            let inverse = s.splat(scale.recip());
            for (words, lanes) in bytemuck::cast_slice_mut::<_, [i16; LANES]>(pairs).iter_mut().zip(values) {
                *words = s.round_i16(s.mul(s.load(lanes), inverse));
            }
        }
    }
}

impl Format for WordPairs {
    type Weights = WordWeights;
    type Input = WordBlock;

    fn pack(dtype: DType, source: &[u8], row: usize, strip: &mut [WordWeights]) {
        for (block, bytes) in strip.iter_mut().zip(source.as_chunks::<{ 2 * COLUMNS }>().0) {
            let mut values = [0.0; COLUMNS];
            match dtype {
                DType::F16 => bytemuck::cast::<_, [f16; COLUMNS]>(*bytes).convert_to_f32_slice(&mut values),
                _ => bytemuck::cast::<_, [bf16; COLUMNS]>(*bytes).convert_to_f32_slice(&mut values),
            }
            let largest = values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
            let scale = step_of(values.iter().map(|value| value * value).sum(), largest);
            block.scales.as_flattened_mut()[row] = scale;
            for (rows, pair) in block.pairs.as_flattened_mut().iter_mut().zip(values.as_chunks::<2>().0) {
                rows[row] = pair.map(|value| (value * scale.recip() + ROUNDER).to_bits() as i16);
            }
        }
    }

    fn unpack(block: &WordWeights, row: usize, piece: usize) -> [f32; BLOCK] {
        let scale = block.scales.as_flattened()[row];
        std::array::from_fn(|column| scale * f32::from(block.pairs[piece][column / 2][row][column % 2]))
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &WordWeights,
        first: usize,
        inputs: &[WordBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        let mut dots = [[s.splat_int(0); W]; N];
        for piece in 0..SPAN {
            ahead.fetch();
            for pair in 0..BLOCK / 2 {
                let vectors: &[[u8; 4 * LANES]; 2] = bytemuck::cast_ref(&weights.pairs[piece][pair]);
                for token in 0..N {
                    let input = s.splat_int(inputs[token].pairs[piece][pair]);
                    for w in 0..W {
                        dots[token][w] =
                            s.dot_pairs(dots[token][w], s.load_bytes(&vectors[first + w]), input);
                    }
                }
            }
        }
        for w in 0..W {
            let scales = s.load(&weights.scales[first + w]);
            for token in 0..N {
                let dot = s.mul(s.to_float(dots[token][w]), s.splat(inputs[token].scale));
                sums[token][w] = s.mul_add(dot, scales, sums[token][w]);
            }
        }
    }
}
