//! The K-quants, at their size in the file. Their small scales stay integers, and activations have one scale for each
//! 256, so a whole block is summed before anything is multiplied by a float.

use bytemuck::{Pod, Zeroable};
use plateau_models::DType;

use super::bits::{Line, Planes, QUADS};
use super::blocks::{k_factor, k_floats, k_quants};
use super::format::{Encoding, Form, Format, Sums};
use crate::kernels::ahead::Ahead;
use crate::kernels::math::{largest_magnitude, reduce_each, round_product, step};
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::words::Words;
use crate::simd::{LANES, Lanes, Simd};

/// The blocks of 32 in one of 256.
pub(super) const PIECES: usize = 8;

/// `BITS` a weight, and `PARTS` factors of `FACTOR_BITS` for each 32. With `MINIMUMS` each has a second, and without
/// them weights are centred and factors signed. `LINES` is what that adds up to: floats, factors, and then weights.
pub(super) struct KQuants<
    const BITS: usize,
    const PARTS: usize,
    const FACTOR_BITS: usize,
    const MINIMUMS: bool,
    const LINES: usize,
>;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct LongBlock {
    quads: [[i32; QUADS]; PIECES],
    /// Pairs of `i16`: the sums of each 32 bytes, which fill half, and of each 16.
    sums: [[i32; PIECES]; 2],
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

/// What a strip of a type with a codebook is expanded to.
pub(super) type Expanded = KQuants<7, 2, 8, false, 137>;

impl Expanded {
    /// How a weight is stored.
    #[inline(always)]
    pub fn biased(weight: i8) -> u8 {
        (weight + Self::ZERO as i8).cast_unsigned()
    }

    /// Stores the factors of each piece's halves, and gives the lines for the weights. A lane of a factor has a word for the
    /// row of that number, and one for the row 16 further on.
    #[inline(always)]
    pub fn put_factors<S: Simd>(factors: [[Words<S>; 2]; PIECES], lines: &mut [Line; 137]) -> &mut [Line] {
        let (planes, pieces) = lines[Self::FLOATS..].split_at_mut(Self::FACTORS.lines());
        // There is a plane of low nibbles and one of high nibbles, with two quads of factors in each vector.
        for (vector, factors) in factors.as_flattened().as_chunks::<8>().0.iter().enumerate() {
            for half in 0..2 {
                let mut quads = [factors[0]; 2];
                for (quad, [a, b, c, d]) in quads.iter_mut().zip(factors.as_chunks().0) {
                    // In the order that `crossed` gives.
                    *quad = (*a | *c << 8).pair(*b | *d << 8, half == 1);
                }
                let [low, high] = quads;
                planes[2 * vector + half] = bytemuck::cast((low & 0x0F0F | high << 4 & 0xF0F0).store());
                planes[4 + 2 * vector + half] = bytemuck::cast((low >> 4 & 0x0F0F | high & 0xF0F0).store());
            }
        }
        pieces
    }
}

/// Factors are stored so that the even bytes of a quad are neighbours, and so are the odd ones.
#[inline(always)]
fn crossed(index: usize) -> usize {
    index / 4 * 4 + [0, 2, 1, 3][index % 4]
}

impl<
    const BITS: usize,
    const PARTS: usize,
    const FACTOR_BITS: usize,
    const MINIMUMS: bool,
    const LINES: usize,
> KQuants<BITS, PARTS, FACTOR_BITS, MINIMUMS, LINES>
{
    const FLOATS: usize = 1 + MINIMUMS as usize;
    const QUANTS: Planes = Planes { bits: BITS, quads: QUADS };
    const FACTORS: Planes = Planes { bits: FACTOR_BITS, quads: Self::FLOATS * PARTS * PIECES / 4 };
    const FIRST_PIECE: usize = {
        assert!(LINES == Self::FLOATS + Self::FACTORS.lines() + PIECES * Self::QUANTS.lines());
        Self::FLOATS + Self::FACTORS.lines()
    };
    /// A signed factor is read at the top of its byte.
    const RAISED: usize = if MINIMUMS { 0 } else { 8 - FACTOR_BITS };
    const LOWERING: f32 = 1.0 / (1 << Self::RAISED) as f32;
    const ZERO: f32 = (1 << (BITS - 1)) as f32;

    #[inline(always)]
    fn piece(lines: &[Line; LINES], piece: usize) -> &[Line] {
        &lines[Self::FIRST_PIECE + piece * Self::QUANTS.lines()..][..Self::QUANTS.lines()]
    }

    /// Factors `2 * pair` and the next, as the two words of each lane.
    #[inline(always)]
    fn factors<S: Simd>(s: S, lines: &[Line; LINES], pair: usize, half: usize) -> S::I {
        s.signed_words(
            Self::FACTORS.load(s, &lines[Self::FLOATS..], pair / 2, half, Self::RAISED),
            pair % 2 == 1,
        )
    }
}

impl<
    const BITS: usize,
    const PARTS: usize,
    const FACTOR_BITS: usize,
    const MINIMUMS: bool,
    const LINES: usize,
> Format for KQuants<BITS, PARTS, FACTOR_BITS, MINIMUMS, LINES>
{
    type Weights = [Line; LINES];
    type Input = LongBlock;

    fn pack(_: DType, source: &[u8], row: usize, strip: &mut [Self::Weights]) {
        // As a constant, it leaves no branch in the loops.
        let dtype = [DType::Q2K, DType::Q3K, DType::Q4K, DType::Q5K, DType::Q6K][BITS.min(6) - 2];
        for (lines, block) in strip.iter_mut().zip(source.chunks_exact(dtype.type_size())) {
            let (head, pieces) = lines.split_at_mut(Self::FIRST_PIECE);
            let (floats, factors) = head.split_at_mut(Self::FLOATS);
            floats.iter_mut().zip(k_floats(dtype, block)).for_each(|(line, float)| line[row] = float);
            let mut values = [0; BLOCK];
            let values = &mut values[..4 * Self::FACTORS.quads];
            for (index, value) in values.iter_mut().enumerate() {
                *value = k_factor(dtype, block, crossed(index));
            }
            Self::FACTORS.put(values, row, factors);
            for (piece, lines) in (0..PIECES).zip(pieces.chunks_exact_mut(Self::QUANTS.lines())) {
                Self::QUANTS.put(&k_quants(dtype, block, piece), row, lines);
            }
        }
    }

    fn unpack(lines: &Self::Weights, row: usize, piece: usize) -> [f32; BLOCK] {
        let factor = |which: usize, part: usize| {
            let stored = Self::FACTORS.get(
                &lines[Self::FLOATS..],
                row,
                crossed((which * PIECES + piece) * PARTS + part),
            );
            lines[which][row].to_f32() * Self::LOWERING * f32::from((stored << Self::RAISED).cast_signed())
        };
        let parts: [_; PARTS] = std::array::from_fn(|part| {
            (factor(0, part), if MINIMUMS { factor(1, part) } else { Self::ZERO * factor(0, part) })
        });
        std::array::from_fn(|column| {
            let (scale, minimum) = parts[column * PARTS / BLOCK];
            scale * f32::from(Self::QUANTS.get(Self::piece(lines, piece), row, column)) - minimum
        })
    }

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Self::Weights,
        first: usize,
        inputs: &[LongBlock; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        let (pairs, run) = (PARTS * PIECES / 2, Self::QUANTS.run::<S>(QUADS / PARTS));
        // Each scale is made ready: in both words of a lane to widen narrow sums with, or else as a float.
        let (mut words, mut floats) =
            ([[[s.splat_int(0); W]; PARTS]; PIECES], [[[s.splat(0.0); W]; PARTS]; PIECES]);
        unrolled!(S, pair in 0..8 {
            for w in 0..if pair < pairs { W } else { 0 } {
                let scales = Self::factors(s, weights, pair, first + w);
                for word in 0..2 {
                    if S::HAS_NARROW_SUMS {
                        words.as_flattened_mut()[2 * pair + word][w] = s.repeat_word(scales, word);
                    } else {
                        let alone = s.dot_pairs(s.splat_int(0), scales, s.splat_int(1 << (16 * word)));
                        floats.as_flattened_mut()[2 * pair + word][w] = s.to_float(alone);
                    }
                }
            }
        });

        let (mut whole, mut rounded) = ([[s.splat_int(0); W]; N], [[s.splat(0.0); W]; N]);
        for piece in 0..PIECES {
            ahead.fetch();
            let mut quads = [&inputs[0].quads[piece]; N];
            for token in 0..N {
                quads[token] = &inputs[token].quads[piece];
            }
            let mut dots = [[s.splat_int(0); W]; N];
            unrolled!(S, quad in 0..8 {
                Self::QUANTS.dot(s, Self::piece(weights, piece), first, [quad, run], &quads, &mut dots);
                let (part, finished) = (quad * PARTS / QUADS, if quad % run == run - 1 { N } else { 0 });
                for token in 0..finished {
                    for w in 0..W {
                        if S::HAS_NARROW_SUMS {
                            whole[token][w] =
                                s.dot_pairs(whole[token][w], dots[token][w], words[piece][part][w]);
                        } else {
                            rounded[token][w] = s.mul_add(
                                s.to_float(dots[token][w]),
                                floats[piece][part][w],
                                rounded[token][w],
                            );
                        }
                    }
                }
            });
        }

        let mut minimums = [[s.splat_int(0); W]; N];
        unrolled!(S, pair in 0..8 {
            for w in 0..if pair < pairs { W } else { 0 } {
                let factors = Self::factors(s, weights, usize::from(MINIMUMS) * pairs + pair, first + w);
                for token in 0..N {
                    let input = s.splat_int(inputs[token].sums[PARTS - 1][pair]);
                    minimums[token][w] = s.dot_pairs(minimums[token][w], factors, input);
                }
            }
        });
        for w in 0..W {
            let step = s.mul(s.load_f16(&weights[0].as_chunks().0[first + w]), s.splat(Self::LOWERING));
            let lowest = match MINIMUMS {
                true => s.mul(s.load_f16(&weights[1].as_chunks().0[first + w]), s.splat(-1.0)),
                false => s.mul(step, s.splat(-Self::ZERO)),
            };
            for token in 0..N {
                let total = if S::HAS_NARROW_SUMS { s.to_float(whole[token][w]) } else { rounded[token][w] };
                let product = s.mul_add(total, step, s.mul(s.to_float(minimums[token][w]), lowest));
                sums[token][w] = s.mul_add(product, s.splat(inputs[token].scale), sums[token][w]);
            }
        }
    }
}
