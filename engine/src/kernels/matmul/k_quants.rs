//! The K-quants, at their size in the file. Their small scales stay integers, and activations have one scale for each
//! 256, so a whole block is summed before anything is multiplied by a float.

use plateau_models::DType;

use super::bits::{Line, Planes, QUADS};
use super::blocks::{k_factors, k_floats, k_quants};
use super::expanded::ExpandedBlock;
use super::format::{Format, Sums};
use super::long_block::{LongBlock, PIECES, as_scale};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::{Kernel, Simd};

/// `BITS` a weight, and `PARTS` factors of `FACTOR_BITS` for each 32. With `MINIMUMS` each has a second, and without
/// them weights are centred and factors signed. `LINES` is what that adds up to: floats, factors, and then weights.
pub(super) struct KQuants<
    const BITS: usize,
    const PARTS: usize,
    const FACTOR_BITS: usize,
    const MINIMUMS: bool,
    const LINES: usize,
>;

pub(super) type Q2K = KQuants<2, 2, 4, true, 42>;
pub(super) type Q3K = KQuants<3, 2, 6, false, 55>;
pub(super) type Q4K = KQuants<4, 1, 6, true, 72>;
pub(super) type Q5K = KQuants<5, 1, 6, true, 88>;
pub(super) type Q6K = KQuants<6, 2, 8, false, 105>;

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

    /// The minimums `2 * pair` and the next. Centred weights have their scales in place of those.
    #[inline(always)]
    fn minimums<S: Simd>(s: S, lines: &[Line; LINES], pair: usize, half: usize) -> S::I {
        Self::factors(s, lines, usize::from(MINIMUMS) * PARTS * PIECES / 2 + pair, half)
    }

    /// What the scales are multiplied by, and what the minimums are.
    #[inline(always)]
    fn steps<S: Simd>(s: S, lines: &[Line; LINES], half: usize) -> [S::F; 2] {
        let step = s.mul(s.load_f16(&lines[0].as_chunks().0[half]), s.splat(Self::LOWERING));
        match MINIMUMS {
            true => [step, s.mul(s.load_f16(&lines[1].as_chunks().0[half]), s.splat(-1.0))],
            false => [step, s.mul(step, s.splat(-Self::ZERO))],
        }
    }

    #[inline(always)]
    fn expand<S: Simd>(s: S, ExpandKQuants { strip, out, ahead, .. }: ExpandKQuants) {
        for (lines, out) in bytemuck::cast_slice::<u8, [Line; LINES]>(strip).iter().zip(out) {
            for half in 0..2 {
                let [step, lowest] = Self::steps(s, lines, half);
                out.steps[half] = [s.store(step), s.store(lowest)];
                unrolled!(S, pair in 0..8 {
                    if pair < PARTS * PIECES / 2 {
                        let words = Self::factors(s, lines, pair, half);
                        out.set_scale(s, [2 * pair, half], words, 0);
                        out.set_scale(s, [2 * pair + 1, half], words, 1);
                        out.minimums[pair][half] = s.store_bytes(Self::minimums(s, lines, pair, half));
                    }
                });
            }
            for (piece, quads) in out.quants.iter_mut().enumerate() {
                ahead.fetch();
                unrolled!(S, quad in 0..8 {
                    for half in 0..2 {
                        quads[quad][half] = s.store_bytes(Self::QUANTS.load(s, Self::piece(lines, piece), quad, half, 0));
                    }
                });
            }
        }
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
        let dtype = [DType::Q2K, DType::Q3K, DType::Q4K, DType::Q5K, DType::Q6K][BITS - 2];
        for (lines, block) in strip.iter_mut().zip(source.chunks_exact(dtype.type_size())) {
            let (head, pieces) = lines.split_at_mut(Self::FIRST_PIECE);
            let (floats, factors) = head.split_at_mut(Self::FLOATS);
            floats.iter_mut().zip(k_floats(dtype, block)).for_each(|(line, float)| line[row] = float);
            let mut values = [[0; 4]; QUADS];
            let values = &mut values[..Self::FACTORS.quads];
            for (quad, values) in values.iter_mut().enumerate() {
                let factors = k_factors(dtype, block, quad).to_le_bytes();
                *values =
                    [factors[crossed(0)], factors[crossed(1)], factors[crossed(2)], factors[crossed(3)]];
            }
            Self::FACTORS.put(values.as_flattened(), row, factors);
            // With a constant piece, each shift is a constant too, and the compiler uses vectors.
            unrolled!(piece in 0..8 {
                Self::QUANTS.put(&k_quants(dtype, block, piece), row, &mut pieces[piece * Self::QUANTS.lines()..]);
            });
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
        let mut scales = [[[s.splat_int(0); W]; PARTS]; PIECES];
        unrolled!(S, pair in 0..8 {
            for w in 0..if pair < pairs { W } else { 0 } {
                let words = Self::factors(s, weights, pair, first + w);
                for word in 0..2 {
                    scales.as_flattened_mut()[2 * pair + word][w] = as_scale(s, words, word);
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
                                s.dot_pairs(whole[token][w], dots[token][w], scales[piece][part][w]);
                        } else {
                            rounded[token][w] = s.mul_add(
                                s.to_float(dots[token][w]),
                                s.as_float(scales[piece][part][w]),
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
                let factors = Self::minimums(s, weights, pair, first + w);
                for token in 0..N {
                    let input = s.splat_int(inputs[token].sums[PARTS - 1][pair]);
                    minimums[token][w] = s.dot_pairs(minimums[token][w], factors, input);
                }
            }
        });
        for w in 0..W {
            let steps = Self::steps(s, weights, first + w);
            for token in 0..N {
                let total = if S::HAS_NARROW_SUMS { s.to_float(whole[token][w]) } else { rounded[token][w] };
                sums[token][w] =
                    inputs[token].add_product(s, total, minimums[token][w], steps, sums[token][w]);
            }
        }
    }
}

pub(super) struct ExpandKQuants<'a> {
    pub dtype: DType,
    pub strip: &'a [u8],
    pub out: &'a mut [ExpandedBlock],
    pub ahead: &'a mut Ahead,
}

impl Kernel for ExpandKQuants<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if const { !S::HAS_NARROW_SUMS } {
            unreachable!("K-quants are expanded only for narrow sums");
        } else {
            match self.dtype {
                DType::Q2K => Q2K::expand(s, self),
                DType::Q3K => Q3K::expand(s, self),
                DType::Q4K => Q4K::expand(s, self),
                DType::Q5K => Q5K::expand(s, self),
                _ => Q6K::expand(s, self),
            }
        }
    }
}
