//! q8_0 weights, with a byte dot product and without.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use half::f16;
use plateau_models::DType;

use super::format::{Encoding, Form, Format, Rounded, Sums};
use crate::kernels::ahead::Ahead;
use crate::kernels::math::{ROUNDER, largest_magnitude, round, step};
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::{BYTE_BIAS, LANES, Lanes, Simd};

/// q8_0 in a strip: the file's bytes and nothing more.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Q8Weights {
    pub scales: [[f16; LANES]; 2],
    /// By four columns, then row, then column.
    pub quants: [u8; BLOCK * BLOCK],
}

/// The bits that are flipped in the file's bytes, for each half of a block's columns.
type Flips = [u8; 2];
pub(super) const BIASED: Flips = [BYTE_BIAS; 2];
pub(super) const NEGATED_HALF: Flips = [BYTE_BIAS, !BYTE_BIAS];

impl Q8Weights {
    fn pack(source: &[u8], row: usize, strip: &mut [Self], flips: Flips) {
        for (block, [low, high, quants @ ..]) in strip.iter_mut().zip(source.as_chunks::<{ 2 + BLOCK }>().0) {
            block.scales.as_flattened_mut()[row] = f16::from_le_bytes([*low, *high]);
            for (group, columns) in quants.as_chunks::<4>().0.iter().enumerate() {
                let flipped =
                    u32::from_ne_bytes(*columns) ^ u32::from_ne_bytes([flips[4 * group / LANES]; 4]);
                block.quants.as_chunks_mut().0[group * BLOCK + row] = flipped.to_ne_bytes();
            }
        }
    }

    fn unpack(&self, row: usize, flips: Flips) -> [f32; BLOCK] {
        let scale = self.scales.as_flattened()[row].to_f32();
        let quant =
            |column: usize| self.quants[(column / 4 * BLOCK + row) * 4 + column % 4] ^ flips[column / LANES];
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
        Q8Weights::pack(source, row, strip, BIASED);
    }

    fn unpack(block: &Q8Weights, row: usize, _: usize) -> [f32; BLOCK] {
        block.unpack(row, BIASED)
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

/// q8_0 where bytes' products are summed in 16 bits, which two of full size would overflow.
///
/// Activations go in groups of four, scaled so that neither a group's positive bytes nor its negative ones add up to
/// more than 128. Their sum with any weights then fits. A group's scale is a whole multiple of the row's, and is
/// applied by the instruction that has to widen the sum anyway.
///
/// Four activations of one sign would get a coarse scale. So the second half of each block is negated on both sides: its
/// weights are stored as 127 minus their value, and an offset that all activations share cancels within each group.
pub(super) struct Q8Narrow;

/// Group `n` is columns `2n` and `2n + 1` of each half.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct GroupedBlock {
    quads: [[i32; LANES / 4]; 2],
    /// The `i16` multiples of two groups each.
    multiples: [i32; LANES / 4],
    /// The correction for unsigned weights.
    start: i32,
    row_scale: f32,
}

/// Rounding adds up to a half for each of four.
const GROUP_LIMIT: f32 = 126.0;
/// Eight groups × 256 × 128 × 8,191 is just below 2³¹, and fitting a multiple to its bytes adds less than 2% to it.
const MULTIPLE_LIMIT: f32 = 8000.0;

/// The sum of each lane's group, of those values that are positive.
#[inline(always)]
fn positive_sums<S: Simd>(s: S, [low, high]: [S::F; 2]) -> S::F {
    let sums = s.add(s.max(low, s.splat(0.0)), s.max(high, s.splat(0.0)));
    s.add(sums, s.swap_pairs(sums))
}

/// The dot product of each lane's group.
#[inline(always)]
fn group_dots<S: Simd>(s: S, a: [S::F; 2], b: [S::F; 2]) -> S::F {
    let sums = s.mul_add(a[0], b[0], s.mul(a[1], b[1]));
    s.add(sums, s.swap_pairs(sums))
}

impl Encoding for GroupedBlock {
    const FORM: Form = Form::GroupedBytes;

    #[inline(always)]
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]) {
        let row_scale = step(largest_magnitude(s, row), GROUP_LIMIT * MULTIPLE_LIMIT / 4.0);
        let (inverse, zero) = (s.splat(row_scale.recip()), s.splat(0.0));
        for ([low, high], block) in row.as_chunks().0.iter().zip(tile) {
            let [low, high] = [s.mul(s.load(low), inverse), s.mul(s.load(high), s.sub(zero, inverse))];
            let larger =
                s.max(positive_sums(s, [low, high]), positive_sums(s, [s.sub(zero, low), s.sub(zero, high)]));
            let ceiling = round(s, s.mul_add(larger, s.splat(GROUP_LIMIT.recip()), s.splat(0.5)));
            let shrink = s.div(s.splat(1.0), s.max(ceiling, s.splat(1.0)));
            let bytes = [round(s, s.mul(low, shrink)), round(s, s.mul(high, shrink))];
            // The multiple that fits the rounded bytes best, by least squares, takes a quarter off their squared error.
            let squares = s.max(group_dots(s, bytes, bytes), s.splat(1.0));
            let multiples = round(s, s.div(group_dots(s, [low, high], bytes), squares));
            let low_total = s.sum_lanes(s.mul(bytes[0], multiples)) as i32;
            let high_total = s.sum_lanes(s.mul(bytes[1], multiples)) as i32;
            let [multiples, _]: [_; 2] = bytemuck::cast(s.round_i16(s.unzip(multiples, multiples)[0]));
            block[token] = Self {
                quads: bytemuck::cast([s.round_i8(bytes[0]), s.round_i8(bytes[1])]),
                multiples,
                start: -128 * low_total - 127 * high_total,
                row_scale,
            };
        }
    }

    #[inline(always)]
    fn row_scale(&self) -> f32 {
        self.row_scale
    }
}

impl Format for Q8Narrow {
    type Weights = Q8Weights;
    type Input = GroupedBlock;

    fn pack(_: DType, source: &[u8], row: usize, strip: &mut [Q8Weights]) {
        Q8Weights::pack(source, row, strip, NEGATED_HALF);
    }

    fn unpack(block: &Q8Weights, row: usize, _: usize) -> [f32; BLOCK] {
        block.unpack(row, NEGATED_HALF)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Q8Weights,
        first: usize,
        inputs: &[GroupedBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        assert!(S::HAS_NARROW_SUMS);
        ahead.fetch();
        // Four registers of weights and four of products leave room for the integer sums of four tokens. Behind
        // `black_box` the float sums stay in memory and the weights are loaded again, so that nothing is spilled.
        let (split, sums) = (if N > 4 { 3 } else { N }, if N > 1 { black_box(sums) } else { sums });
        for w in 0..W {
            add_narrow(s, weights, [first, w], &inputs[..split], &mut sums[..split]);
            if split < N {
                add_narrow(s, black_box(weights), [first, w], &inputs[split..N], &mut sums[split..]);
            }
        }
    }
}

#[inline(always)]
fn add_narrow<S: Simd, const W: usize>(
    s: S,
    weights: &Q8Weights,
    [first, w]: [usize; 2],
    inputs: &[GroupedBlock],
    sums: &mut [[S::F; W]],
) {
    let mut dots = [s.splat_int(0); 4];
    for token in 0..inputs.len() {
        dots[token] = s.splat_int(inputs[token].start);
    }
    let [low, high]: &[[[[u8; 4 * LANES]; 2]; LANES / 4]; 2] = bytemuck::cast_ref(&weights.quants);
    unrolled!(S, quad in 0..4 {
        let [low, high] = [s.load_bytes(&low[quad][first + w]), s.load_bytes(&high[quad][first + w])];
        for token in 0..inputs.len() {
            let GroupedBlock { quads, multiples, .. } = &inputs[token];
            let narrow = s.dot_narrow(None, low, s.splat_int(quads[0][quad]));
            let narrow = s.dot_narrow(Some(narrow), high, s.splat_int(quads[1][quad]));
            dots[token] = s.dot_pairs(dots[token], narrow, s.splat_int(multiples[quad]));
        }
    });
    let scales = s.load_f16(&weights.scales[first + w]);
    for token in 0..inputs.len() {
        sums[token][w] = s.mul_add(s.to_float(dots[token]), scales, sums[token][w]);
    }
}
