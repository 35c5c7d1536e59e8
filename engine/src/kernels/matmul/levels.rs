//! IQ4_NL, IQ4_XS and MXFP4. They are held at their size in the file, and one byte shuffle makes q8_0 of them.
//!
//! A strip has, for each block of columns, the rows' headers and then planes of nibbles. The headers are the rows' `f16`
//! scales, if the type has any, and then byte n of each row together.

use std::marker::PhantomData;

use bytemuck::Zeroable;
use half::f16;
use plateau_models::DType;
use plateau_models::gguf::levels;

use super::bits::{Line, Planes, QUADS};
use super::format::{FEW_ROWS, Format, Sums, Weights};
use super::q8::{BIASED, NEGATED_HALF, Q8Weights};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::{Kernel, LANES, Simd};

const NIBBLES: Planes = Planes { bits: 4, quads: QUADS };
/// 32 columns of a strip.
type Piece = [Line; NIBBLES.lines()];

pub(super) fn pack(dtype: DType, source: &[u8], row: usize, strip: &mut [u8]) {
    // Each type gets a loop of its own, in which its sizes are constants.
    match dtype {
        DType::Iq4Nl => pack_as(DType::Iq4Nl, source, row, strip),
        DType::Iq4Xs => pack_as(DType::Iq4Xs, source, row, strip),
        _ => pack_as(DType::Mxfp4, source, row, strip),
    }
}

#[inline(always)]
fn pack_as(dtype: DType, source: &[u8], row: usize, strip: &mut [u8]) {
    let (size, header_bytes) = (dtype.type_size(), levels::header_bytes(dtype));
    for (block, packed) in source.chunks_exact(size).zip(strip.chunks_exact_mut(BLOCK * size)) {
        let (header, pieces) = packed.split_at_mut(BLOCK * header_bytes);
        for at in 0..header_bytes {
            header[header_place(dtype, at, row)] = block[at];
        }
        let pieces: &mut [[[[u8; 4]; BLOCK]; 4]] = bytemuck::cast_slice_mut(pieces);
        for (lanes, quad) in pieces.as_flattened_mut().iter_mut().zip(block[header_bytes..].as_chunks().0) {
            lanes[row] = *quad;
        }
    }
}

/// Which quad of [`NIBBLES`] has a quad of columns. As in the file, the low nibbles are the first 16 columns.
#[inline(always)]
fn stored_quad(quad: usize) -> usize {
    quad % 4 * 2 + quad / 4
}

pub(super) fn read_row(dtype: DType, strip: &[u8], row: usize, out: &mut [f32]) {
    for ((header, pieces), out) in blocks(dtype, strip).zip(out.chunks_exact_mut(dtype.block_size())) {
        for (index, (piece, out)) in pieces.iter().zip(out.chunks_exact_mut(BLOCK)).enumerate() {
            // It is rounded as for a product, in case the matrix is the output head too.
            let scale = f16::from_f32(levels::scale(
                dtype,
                |at| header.as_flattened()[header_place(dtype, at, row)],
                index,
            ))
            .to_f32();
            for (column, value) in out.iter_mut().enumerate() {
                *value = scale
                    * f32::from(
                        levels::table(dtype)
                            [usize::from(NIBBLES.get(piece, row, 4 * stored_quad(column / 4) + column % 4))],
                    );
            }
        }
    }
}

/// Where a block has byte `at` of a row's header.
#[inline(always)]
fn header_place(dtype: DType, at: usize, row: usize) -> usize {
    if dtype != DType::Mxfp4 && at < 2 { 2 * row + at } else { at * BLOCK + row }
}

/// The header and the pieces of each block.
#[inline(always)]
fn blocks(dtype: DType, strip: &[u8]) -> impl Iterator<Item = (&[[u8; BLOCK]], &[Piece])> {
    let header_bytes = BLOCK * levels::header_bytes(dtype);
    strip.chunks_exact(BLOCK * dtype.type_size()).map(move |block| {
        let (header, pieces) = block.split_at(header_bytes);
        (header.as_chunks().0, bytemuck::cast_slice(pieces))
    })
}

/// A strip that is read once. Each piece is expanded in registers, and multiplied in the q8_0 format `F`.
pub(super) struct LevelsStrip<'a, F> {
    pub dtype: DType,
    pub strip: &'a [u8],
    pub format: PhantomData<F>,
}

impl<F: Format<Weights = Q8Weights>> Weights for LevelsStrip<'_, F> {
    type Input = F::Input;
    const MOST_ROWS: usize = FEW_ROWS;

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[[F::Input; TILE]],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        let (expander, mut inputs) = (Expander::new::<S>(self.dtype), inputs.iter());
        for (header, pieces) in blocks(self.dtype, self.strip) {
            for (index, (piece, inputs)) in pieces.iter().zip(&mut inputs).enumerate() {
                let mut weights = Q8Weights::zeroed();
                expander.expand(s, header, index, piece, &mut weights);
                F::accumulate(s, &weights, first, inputs, sums, ahead);
            }
        }
    }
}

pub(super) struct ExpandLevels<'a> {
    pub dtype: DType,
    pub strip: &'a [u8],
    pub out: &'a mut [Q8Weights],
    pub ahead: &'a mut Ahead,
}

impl Kernel for ExpandLevels<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (expander, mut out) = (Expander::new::<S>(self.dtype), self.out.iter_mut());
        for (header, pieces) in blocks(self.dtype, self.strip) {
            for (index, (piece, out)) in pieces.iter().zip(&mut out).enumerate() {
                self.ahead.fetch();
                expander.expand(s, header, index, piece, out);
            }
        }
    }
}

struct Expander {
    dtype: DType,
    /// The levels as q8_0 stores them, for each half of a piece's columns.
    tables: [[u8; 16]; 2],
}

impl Expander {
    #[inline(always)]
    fn new<S: Simd>(dtype: DType) -> Self {
        let flips = if S::HAS_NARROW_SUMS { NEGATED_HALF } else { BIASED };
        Self {
            dtype,
            tables: flips.map(|flip| levels::table(dtype).map(|level| level.cast_unsigned() ^ flip)),
        }
    }

    /// IQ4_XS's scales are rounded to `f16` on the way.
    #[inline(always)]
    fn expand<S: Simd>(
        &self,
        s: S,
        header: &[[u8; BLOCK]],
        index: usize,
        piece: &Piece,
        out: &mut Q8Weights,
    ) {
        let mut floats = [[0.0; LANES]; 2];
        if self.dtype == DType::Mxfp4 {
            for (float, exponent) in floats.as_flattened_mut().iter_mut().zip(header[0]) {
                *float = levels::mxfp4_scale(exponent);
            }
            out.scales = [s.round_f16(s.load(&floats[0])), s.round_f16(s.load(&floats[1]))];
        } else {
            out.scales = bytemuck::cast([header[0], header[1]]);
        }
        if self.dtype == DType::Iq4Xs {
            for (row, float) in floats.as_flattened_mut().iter_mut().enumerate() {
                *float = levels::iq4_xs_factor(|at| header[at][row], index);
            }
            for half in 0..2 {
                out.scales[half] = s.round_f16(s.mul(s.load(&floats[half]), s.load_f16(&out.scales[half])));
            }
        }
        let vectors = out.quants.as_chunks_mut().0;
        unrolled!(S, quad in 0..8 {
            for half in 0..2 {
                let indices = NIBBLES.load(s, piece, stored_quad(quad), half, 0);
                vectors[2 * quad + half] = s.store_bytes(s.look_up(&self.tables[quad / (QUADS / 2)], indices));
            }
        });
    }
}
