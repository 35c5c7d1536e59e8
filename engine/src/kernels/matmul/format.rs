//! What a type of weight must say: how it is laid out in a strip, and multiplied.
//!
//! A strip is 32 rows of a matrix, interleaved so that each lane of a vector is one output. Nothing is
//! ever summed across lanes, and a token's activations are broadcast straight from memory.

use bytemuck::Pod;
use plateau_models::DType;

use crate::kernels::ahead::Ahead;
use crate::kernels::math::{SMALLEST_STEP, reduce_each, round_product};
use crate::kernels::{BLOCK, TILE};
use crate::simd::{LANES, Lanes, Simd};

/// Sums for `N` tokens by `W` vectors of outputs.
pub(super) type Sums<S, const W: usize, const N: usize> = [[<S as Simd>::F; W]; N];
pub(super) type Ints<S, const W: usize, const N: usize> = [[<S as Simd>::I; W]; N];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Bytes,
    SummedBytes,
    LongBytes,
    GroupedBytes,
    Words,
    Floats,
}

impl Form {
    pub const COUNT: usize = Self::Floats as usize + 1;
}

pub(super) trait Format {
    /// A block of a strip's columns.
    type Weights: Pod + Send;
    /// As many activations of one token.
    type Input: Encoding;

    /// Puts one row of a GGUF tensor into lane `row` of a strip.
    fn pack(dtype: DType, source: &[u8], row: usize, strip: &mut [Self::Weights]);

    /// The `piece`-th 32 of a block's values in `row`.
    fn unpack(block: &Self::Weights, row: usize, piece: usize) -> [f32; BLOCK];

    /// Adds a block's products to the sums of `W` vectors of outputs, starting with vector `first`. It
    /// fetches ahead once for each 32 columns.
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        s: S,
        weights: &Self::Weights,
        first: usize,
        inputs: &[Self::Input; TILE],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    );
}

/// Up to this many tokens, a type with a table is expanded as it is multiplied. For more, a whole strip is expanded first.
pub(super) const FEW_ROWS: usize = TILE / 2;

/// A whole strip, as a product reads it.
pub(super) trait Weights {
    type Input: Encoding;
    /// The most tokens that it is ever multiplied by at once.
    const MOST_ROWS: usize = TILE;

    /// As [`Format::accumulate`], for all blocks.
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[[Self::Input; TILE]],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    );
}

/// A strip that is stored in the format that it is multiplied in.
pub(super) struct Blocks<'a, F: Format>(pub &'a [F::Weights]);

impl<F: Format> Weights for Blocks<'_, F> {
    type Input = F::Input;

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[[F::Input; TILE]],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        for (weights, inputs) in self.0.iter().zip(inputs) {
            F::accumulate(s, weights, first, inputs, sums, ahead);
        }
    }
}

/// A form that activations take before a product.
pub(super) trait Encoding: Pod + Send {
    const FORM: Form;
    /// How many times 32 columns a block has.
    const SPAN: usize = 1;

    /// Encodes a row into place `token` of each block of a tile.
    fn encode<S: Simd>(s: S, row: &[Lanes], token: usize, tile: &mut [[Self; TILE]]);

    /// What a finished sum must still be multiplied by.
    #[inline(always)]
    fn row_scale(&self) -> f32 {
        1.0
    }
}

/// Up to sixteen blocks of activations as bytes. Lane n of the other fields belongs to block n.
pub(super) struct Rounded {
    pub quants: [[[i8; LANES]; 2]; LANES],
    pub scales: Lanes,
    /// Of the bytes in each half of a block.
    pub sums: [Lanes; 2],
}

impl Rounded {
    #[inline(always)]
    pub fn of<S: Simd>(s: S, blocks: &[[Lanes; 2]]) -> Self {
        let mut magnitudes = [s.splat(0.0); LANES];
        for (magnitude, [low, high]) in magnitudes.iter_mut().zip(blocks) {
            *magnitude = s.max(s.abs(s.load(low)), s.abs(s.load(high)));
        }
        let exact = s.max(
            s.mul(reduce_each::<S, true>(s, magnitudes), s.splat(127f32.recip())),
            s.splat(SMALLEST_STEP),
        );
        // `math::ROUNDER` has two significant bits. Rounding two away here makes their product exact.
        let spread = s.mul(exact, s.splat(5.0));
        let scales = s.sub(spread, s.sub(spread, exact));
        let inverses = s.store(s.div(s.splat(1.0), scales));

        let (mut quants, mut whole) = ([[[0; LANES]; 2]; LANES], [[s.splat(0.0); LANES]; 2]);
        for (index, (block, inverse)) in blocks.iter().zip(inverses).enumerate() {
            for half in 0..2 {
                whole[half][index] = round_product(s, s.load(&block[half]), inverse);
                quants[index][half] = s.round_i8(whole[half][index]);
            }
        }
        let sums =
            [s.store(reduce_each::<S, false>(s, whole[0])), s.store(reduce_each::<S, false>(s, whole[1]))];
        Self { quants, scales: s.store(scales), sums }
    }
}
