//! q8_0 weights, with a byte dot product and without.

use bytemuck::{Pod, Zeroable};
use half::f16;
use plateau_models::DType;

use super::format::{Ahead, Encoding, Form, Format, Rounded, Sums, eight_times};
use crate::kernels::math::{ROUNDER, largest_magnitude, step};
use crate::kernels::simd::{BYTE_BIAS, LANES, Lanes, Simd};
use crate::kernels::{BLOCK, TILE};

/// q8_0 in a strip: the file's bytes and nothing more.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Q8Weights {
    scales: [[f16; LANES]; 2],
    /// By group of columns, then row, then column in the group.
    quants: [u8; BLOCK * BLOCK],
}

impl Q8Weights {
    fn pack<const GROUP: usize>(source: &[u8], row: usize, strip: &mut [Self], flip: u8) {
        for (block, [low, high, quants @ ..]) in strip.iter_mut().zip(source.as_chunks::<{ 2 + BLOCK }>().0) {
            block.scales.as_flattened_mut()[row] = f16::from_le_bytes([*low, *high]);
            for (group, columns) in quants.as_chunks::<GROUP>().0.iter().enumerate() {
                block.quants.as_chunks_mut().0[group * BLOCK + row] = columns.map(|quant| quant ^ flip);
            }
        }
    }

    fn unpack<const GROUP: usize>(&self, row: usize, flip: u8) -> [f32; BLOCK] {
        let scale = self.scales.as_flattened()[row].to_f32();
        let quant =
            |column: usize| self.quants[(column / GROUP * BLOCK + row) * GROUP + column % GROUP] ^ flip;
        std::array::from_fn(|column| scale * f32::from(quant(column) as i8))
    }
}

/// q8_0 by 8-bit activations, four products to a lane. Where the instruction wants one side unsigned,
/// weights are stored plus 128 and each sum starts at minus 128 times the activations' total.
pub(super) struct Q8Quads;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ByteBlock {
    quads: [i32; BLOCK / 4],
    /// The correction for unsigned weights, added to the bits of [`ROUNDER`].
    start: i32,
    scale: f32,
    /// `-ROUNDER * scale`: with it, one multiply-add converts a sum to float and scales it.
    offset: f32,
}

impl Encoding for ByteBlock {
    const FORM: Form = Form::Bytes;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        for (values, blocks) in row.as_chunks().0.chunks(LANES).zip(tile.chunks_mut(LANES)) {
            let Rounded { quants, scales, sums } = Rounded::of(s, values);
            let totals = s.add(s.load(&sums[0]), s.load(&sums[1]));
            let starts = s.store(s.mul_add(totals, s.splat(-f32::from(BYTE_BIAS)), s.splat(ROUNDER)));
            for (index, block) in (0..LANES).zip(blocks) {
                let (start, scale) = (starts[index].to_bits() as i32, scales[index]);
                block[token] =
                    Self { quads: bytemuck::cast(quants[index]), start, scale, offset: -ROUNDER * scale };
            }
        }
    }
}

impl Format for Q8Quads {
    type Weights = Q8Weights;
    type Input = ByteBlock;

    fn pack(_: DType, source: &[u8], row: usize, strip: &mut [Q8Weights]) {
        Q8Weights::pack::<4>(source, row, strip, BYTE_BIAS);
    }

    fn unpack(block: &Q8Weights, row: usize, _: usize) -> [f32; BLOCK] {
        block.unpack::<4>(row, BYTE_BIAS)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Q8Weights,
        first: usize,
        inputs: &[ByteBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        ahead.fetch();
        let mut dots = [[s.splat_int(0); W]; N];
        for token in 0..N {
            dots[token] = [s.splat_int(inputs[token].start); W];
        }
        let vectors = weights.quants.as_chunks().0;
        for quad in 0..BLOCK / 4 {
            for token in 0..N {
                let input = s.splat_int(inputs[token].quads[quad]);
                for w in 0..W {
                    dots[token][w] =
                        s.dot_quads(dots[token][w], s.load_bytes(&vectors[2 * quad + first + w]), input);
                }
            }
        }
        for w in 0..W {
            let scales = s.load_f16(&weights.scales[first + w]);
            for token in 0..N {
                let ByteBlock { scale, offset, .. } = inputs[token];
                let dot = s.mul_add(s.as_float(dots[token][w]), s.splat(scale), s.splat(offset));
                sums[token][w] = s.mul_add(dot, scales, sums[token][w]);
            }
        }
    }
}

/// q8_0 by 16-bit activations, two products to a lane. Without a byte dot product this is faster than
/// 8-bit activations, and precise enough for one scale to serve a whole row.
pub(super) struct Q8Pairs;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct WordBlock {
    pairs: [i32; BLOCK / 2],
    row_scale: f32,
}

impl Encoding for WordBlock {
    const FORM: Form = Form::Words;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        let row_scale = step(largest_magnitude(s, row), f32::from(i16::MAX));
        let inverse = s.splat(row_scale.recip());
        for ([low, high], block) in row.as_chunks().0.iter().zip(tile) {
            let quants =
                [s.round_i16(s.mul(s.load(low), inverse)), s.round_i16(s.mul(s.load(high), inverse))];
            block[token] = Self { pairs: bytemuck::cast(quants), row_scale };
        }
    }

    #[inline(always)]
    fn row_scale(&self) -> f32 {
        self.row_scale
    }
}

impl Format for Q8Pairs {
    type Weights = Q8Weights;
    type Input = WordBlock;

    fn pack(_: DType, source: &[u8], row: usize, strip: &mut [Q8Weights]) {
        Q8Weights::pack::<2>(source, row, strip, 0);
    }

    fn unpack(block: &Q8Weights, row: usize, _: usize) -> [f32; BLOCK] {
        block.unpack::<2>(row, 0)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Q8Weights,
        first: usize,
        inputs: &[WordBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        ahead.fetch();
        let mut dots = [[s.splat_int(0); W]; N];
        let vectors: &[[i8; BLOCK]; BLOCK] = bytemuck::cast_ref(&weights.quants);
        eight_times!(S, quad => {
        for pair in [2 * quad, 2 * quad + 1] {
            for token in 0..N {
                let input = s.splat_int(inputs[token].pairs[pair]);
                for w in 0..W {
                    dots[token][w] =
                        s.dot_pairs(dots[token][w], s.widen(&vectors[2 * pair + first + w]), input);
                }
            }
        }
        });
        for w in 0..W {
            let scales = s.load_f16(&weights.scales[first + w]);
            for token in 0..N {
                sums[token][w] = s.mul_add(s.to_float(dots[token][w]), scales, sums[token][w]);
            }
        }
    }
}
