//! Weights of two to six bits, in strips. They stay at their own width in memory, as a plane of low
//! bits and a plane of high bits that a shift and a mask turn into bytes.

use bytemuck::{Pod, Zeroable};
use half::f16;
use plateau_models::DType;

use super::blocks::piece;
use super::format::{Encoding, Format, Rounded, Sums};
use super::input::Form;
use crate::kernels::simd::{LANES, Lanes, Simd};
use crate::kernels::{BLOCK, TILE};

/// A cache line of a strip: a vector of packed quants, or one `f16` for each row.
type Line = [f16; BLOCK];

/// `BITS` a weight; `PARTS` scales for each 32; with an offset beside each scale, or else centred on
/// half the range. `LINES` is what that adds up to: the planes first, then scales, then offsets.
pub(super) struct Planes<const BITS: usize, const PARTS: usize, const OFFSETS: bool, const LINES: usize>;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct SummedBlock {
    quads: [i32; BLOCK / 4],
    scale: f32,
    /// Of the rounded values: all of them, the first half and the second.
    sums: [f32; 3],
}

impl Encoding for SummedBlock {
    const FORM: Form = Form::SummedBytes;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        for (values, blocks) in row.as_chunks().0.chunks(LANES).zip(tile.chunks_mut(LANES)) {
            let Rounded { quants, scales, sums: [first, second] } = Rounded::of(s, values);
            for (index, block) in (0..LANES).zip(blocks) {
                let (scale, first, second) = (scales[index], first[index], second[index]);
                let sums = [(first + second) * scale, first * scale, second * scale];
                block[token] = Self { quads: bytemuck::cast(quants[index]), scale, sums };
            }
        }
    }
}

impl<const BITS: usize, const PARTS: usize, const OFFSETS: bool, const LINES: usize>
    Planes<BITS, PARTS, OFFSETS, LINES>
{
    const LOW: usize = if BITS >= 4 { 4 } else { 2 };
    const SCALES: usize = {
        assert!(LINES == 2 * BITS + PARTS * (1 + OFFSETS as usize));
        2 * BITS
    };
    const ZERO: f32 = if OFFSETS { 0.0 } else { (1 << (BITS - 1)) as f32 };
    /// Each plane's lowest bit, which is also its first pair of lines, and its width.
    const PLANES: [(usize, usize); 2] = [(0, Self::LOW), (Self::LOW, BITS - Self::LOW)];

    /// The line and the bit at which a plane has its share of a quad of columns, for one half of the rows.
    #[inline(always)]
    fn place((first, width): (usize, usize), quad: usize, half: usize) -> (usize, usize) {
        (2 * (first + quad * width / 8) + half, quad * width % 8)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, weights: &[Line; LINES], quad: usize, half: usize) -> S::I {
        let mut quants = s.splat_int(0);
        for (first, width) in Self::PLANES {
            if width > 0 {
                let (line, bit) = Self::place((first, width), quad, half);
                quants = s.insert_bits(
                    quants,
                    s.load_bytes(bytemuck::cast_ref(&weights[line])),
                    bit as u32,
                    first as u32,
                    width as u32,
                );
            }
        }
        quants
    }
}

impl<const BITS: usize, const PARTS: usize, const OFFSETS: bool, const LINES: usize> Format
    for Planes<BITS, PARTS, OFFSETS, LINES>
{
    type Weights = [Line; LINES];
    type Input = SummedBlock;

    fn pack(dtype: DType, source: &[u8], row: usize, strip: &mut [Self::Weights]) {
        for (index, lines) in strip.iter_mut().enumerate() {
            let piece = piece(dtype, source, index);
            for (quad, quants) in piece.quants.as_chunks().0.iter().enumerate() {
                for (first, width) in Self::PLANES.into_iter().filter(|plane| plane.1 > 0) {
                    let (line, bit) = Self::place((first, width), quad, row / LANES);
                    let bits =
                        (u32::from_le_bytes(*quants) >> first & (0x0101_0101 * ((1 << width) - 1))) << bit;
                    bytemuck::cast_slice_mut::<f16, u32>(&mut lines[line])[row % LANES] |= bits;
                }
            }
            // A K-quant's two levels of scale are multiplied out. That rounds them by 1 part in 2,000.
            let factors = piece.scales[..PARTS].iter().chain(&piece.offsets[..PARTS]);
            lines[Self::SCALES..]
                .iter_mut()
                .zip(factors)
                .for_each(|(line, factor)| line[row] = f16::from_f32(*factor));
        }
    }

    fn unpack(lines: &Self::Weights, row: usize) -> [f32; BLOCK] {
        std::array::from_fn(|column| {
            let bits = |(first, width): (usize, usize)| {
                let (line, bit) = Self::place((first, width), column / 4, row / LANES);
                (bytemuck::bytes_of(&lines[line])[row % LANES * 4 + column % 4] >> bit & ((1 << width) - 1))
                    << first
            };
            let factor = |which: usize| {
                lines
                    .get(Self::SCALES + which * PARTS + column * PARTS / BLOCK)
                    .map_or(0.0, |line| line[row].to_f32())
            };
            factor(0)
                * (f32::from(Self::PLANES.into_iter().filter(|plane| plane.1 > 0).map(bits).sum::<u8>())
                    - Self::ZERO)
                + factor(1)
        })
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Self::Weights,
        first: usize,
        inputs: &[SummedBlock; TILE],
        sums: &mut Sums<S, W, N>,
    ) {
        for part in 0..PARTS {
            let mut dots = [[s.splat_int(0); W]; N];
            for quad in part * BLOCK / 4 / PARTS..(part + 1) * BLOCK / 4 / PARTS {
                for w in 0..W {
                    let quants = Self::quants(s, weights, quad, first + w);
                    for token in 0..N {
                        dots[token][w] =
                            s.dot_quads(dots[token][w], quants, s.splat_int(inputs[token].quads[quad]));
                    }
                }
            }
            for w in 0..W {
                let scales = s.load_f16(&weights[Self::SCALES + part].as_chunks().0[first + w]);
                let offsets = match OFFSETS {
                    true => s.load_f16(&weights[LINES - PARTS + part].as_chunks().0[first + w]),
                    false => s.mul(scales, s.splat(-Self::ZERO)),
                };
                for token in 0..N {
                    let dot = s.mul(s.to_float(dots[token][w]), s.splat(inputs[token].scale));
                    let total = s.splat(inputs[token].sums[PARTS - 1 + part]);
                    sums[token][w] = s.add(sums[token][w], s.mul_add(dot, scales, s.mul(offsets, total)));
                }
            }
        }
    }
}
