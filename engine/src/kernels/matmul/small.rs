//! Q4_0, Q4_1, Q5_0 and Q5_1: small integers with a scale for each 32.

use bytemuck::{Pod, Zeroable};
use half::f16;
use plateau_models::DType;

use super::bits::{Line, Planes, QUADS};
use super::blocks::small_block;
use super::format::{Encoding, Form, Format, Rounded, Sums};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::{LANES, Lanes, Simd};

/// `BITS` a weight, with an offset beside each scale, or else centred on half the range. `LINES` is what that adds
/// up to: the planes first, then the scales, then the offsets.
pub(super) struct Small<const BITS: usize, const OFFSETS: bool, const LINES: usize>;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct SummedBlock {
    quads: [i32; QUADS],
    scale: f32,
    /// Of the rounded values.
    sum: f32,
}

impl Encoding for SummedBlock {
    const FORM: Form = Form::SummedBytes;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        for (values, blocks) in row.as_chunks().0.chunks(LANES).zip(tile.chunks_mut(LANES)) {
            let Rounded { quants, scales, sums: [first, second] } = Rounded::of(s, values);
            for (index, block) in (0..LANES).zip(blocks) {
                let (scale, first, second) = (scales[index], first[index], second[index]);
                let sum = (first + second) * scale;
                block[token] = Self { quads: bytemuck::cast(quants[index]), scale, sum };
            }
        }
    }
}

impl<const BITS: usize, const OFFSETS: bool, const LINES: usize> Small<BITS, OFFSETS, LINES> {
    const QUANTS: Planes = Planes { bits: BITS, quads: QUADS };
    const SCALES: usize = {
        assert!(LINES == Self::QUANTS.lines() + 1 + OFFSETS as usize);
        Self::QUANTS.lines()
    };
    const ZERO: f32 = (1 << (BITS - 1)) as f32;
}

impl<const BITS: usize, const OFFSETS: bool, const LINES: usize> Format for Small<BITS, OFFSETS, LINES> {
    type Weights = [Line; LINES];
    type Input = SummedBlock;

    fn pack(dtype: DType, source: &[u8], row: usize, strip: &mut [Self::Weights]) {
        for (lines, block) in strip.iter_mut().zip(source.chunks_exact(dtype.type_size())) {
            Self::QUANTS.put(&small_block(dtype, block), row, lines);
            for (line, bytes) in lines[Self::SCALES..].iter_mut().zip(block.as_chunks().0) {
                line[row] = f16::from_le_bytes(*bytes);
            }
        }
    }

    fn unpack(lines: &Self::Weights, row: usize, _: usize) -> [f32; BLOCK] {
        let scale = lines[Self::SCALES][row].to_f32();
        let offset = if OFFSETS { lines[LINES - 1][row].to_f32() } else { -Self::ZERO * scale };
        std::array::from_fn(|column| scale * f32::from(Self::QUANTS.get(lines, row, column)) + offset)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Self::Weights,
        first: usize,
        inputs: &[SummedBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        ahead.fetch();
        let (run, mut quads) = (Self::QUANTS.run::<S>(QUADS), [&inputs[0].quads; N]);
        for token in 0..N {
            quads[token] = &inputs[token].quads;
        }
        let [mut dots, mut found] = [[[s.splat_int(0); W]; N]; 2];
        unrolled!(S, quad in 0..8 {
            Self::QUANTS.dot(s, weights, first, [quad, run], &quads, &mut found);
            for token in 0..if quad % run == run - 1 { N } else { 0 } {
                for w in 0..W {
                    dots[token][w] = match S::HAS_NARROW_SUMS {
                        true => s.dot_pairs(dots[token][w], found[token][w], s.splat_int(0x1_0001)),
                        false => found[token][w],
                    };
                }
            }
        });
        for w in 0..W {
            let scales = s.load_f16(&weights[Self::SCALES].as_chunks().0[first + w]);
            let offsets = match OFFSETS {
                true => s.load_f16(&weights[LINES - 1].as_chunks().0[first + w]),
                false => s.mul(scales, s.splat(-Self::ZERO)),
            };
            for token in 0..N {
                let dot = s.mul(s.to_float(dots[token][w]), s.splat(inputs[token].scale));
                sums[token][w] =
                    s.mul_add(dot, scales, s.mul_add(offsets, s.splat(inputs[token].sum), sums[token][w]));
            }
        }
    }
}
