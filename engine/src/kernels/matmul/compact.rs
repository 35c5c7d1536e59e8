//! The types whose values are looked up in a table. They are held at their size in the file, and a task expands its strip
//! into a format that has a kernel, in a buffer that stays in its core's cache.
//!
//! A strip of a type with a codebook has, for each block of columns, that block of each row as the file has it.
//! A strip of a type with levels has, for each block, byte n of each row's header together, and then planes of nibbles.

use half::f16;
use half::slice::HalfFloatSliceExt;
use plateau_models::DType;
use plateau_models::gguf::{CodebookBlock, levels};

use super::bits::{Line, Planes, QUADS};
use super::k_quants::Expanded;
use super::q8::{BIASED, NEGATED_HALF, Q8Weights};
use crate::kernels::BLOCK;
use crate::kernels::ahead::Ahead;
use crate::simd::{Kernel, Simd};

const NIBBLES: Planes = Planes { bits: 4, quads: QUADS };
/// 32 columns of a strip.
type Piece = [Line; NIBBLES.lines()];

pub(super) fn pack(dtype: DType, source: &[u8], row: usize, strip: &mut [u8]) {
    let size = dtype.type_size();
    for (block, packed) in source.chunks_exact(size).zip(strip.chunks_exact_mut(BLOCK * size)) {
        if dtype.has_codebook() {
            packed[row * size..][..size].copy_from_slice(block);
            continue;
        }
        let (header, pieces) = packed.split_at_mut(BLOCK * levels::header_bytes(dtype));
        header.chunks_exact_mut(BLOCK).zip(block).for_each(|(bytes, byte)| bytes[row] = *byte);
        for (index, piece) in bytemuck::cast_slice_mut::<u8, Piece>(pieces).iter_mut().enumerate() {
            NIBBLES.put(&levels::indices(dtype, block, index), row, piece);
        }
    }
}

pub(super) fn read_row(dtype: DType, strip: &[u8], row: usize, out: &mut [f32]) {
    let size = dtype.type_size();
    for (packed, out) in strip.chunks_exact(BLOCK * size).zip(out.chunks_exact_mut(dtype.block_size())) {
        if dtype.has_codebook() {
            out.copy_from_slice(&CodebookBlock::new(dtype, &packed[row * size..][..size]).floats(dtype));
            continue;
        }
        let (header, pieces) = packed.split_at(BLOCK * levels::header_bytes(dtype));
        let pieces = bytemuck::cast_slice::<u8, Piece>(pieces).iter().zip(out.chunks_exact_mut(BLOCK));
        for (index, (piece, out)) in pieces.enumerate() {
            // It is rounded as for a product, in case the matrix is the output head too.
            let scale = f16::from_f32(levels::scale(dtype, |at| header[at * BLOCK + row], index)).to_f32();
            for (column, value) in out.iter_mut().enumerate() {
                *value =
                    scale * f32::from(levels::table(dtype)[usize::from(NIBBLES.get(piece, row, column))]);
            }
        }
    }
}

pub(super) struct Expand<'a> {
    pub dtype: DType,
    pub strip: &'a [u8],
    pub out: &'a mut [u8],
}

impl Kernel for Expand<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Each type gets a loop of its own, in which its sizes are constants.
        match self.dtype {
            DType::Iq4Nl => self.levels(s, DType::Iq4Nl),
            DType::Iq4Xs => self.levels(s, DType::Iq4Xs),
            DType::Mxfp4 => self.levels(s, DType::Mxfp4),
            _ => self.codebook(),
        }
    }
}

impl Expand<'_> {
    #[inline(always)]
    fn codebook(self) {
        let size = self.dtype.type_size();
        let mut ahead = Ahead::new(self.strip.as_ptr(), self.strip.len(), size);
        for (packed, lines) in
            self.strip.chunks_exact(BLOCK * size).zip(bytemuck::cast_slice_mut(self.out).as_chunks_mut().0)
        {
            for (row, block) in (0..BLOCK).zip(packed.chunks_exact(size)) {
                ahead.fetch();
                Expanded::put(&CodebookBlock::new(self.dtype, block), row, lines);
            }
        }
    }

    /// To q8_0. IQ4_XS's scales are rounded to `f16` on the way.
    #[inline(always)]
    fn levels<S: Simd>(self, s: S, dtype: DType) {
        let (size, piece_count) = (BLOCK * dtype.type_size(), dtype.block_size() / BLOCK);
        let flips = if S::HAS_NARROW_SUMS { NEGATED_HALF } else { BIASED };
        let tables = flips.map(|flip| levels::table(dtype).map(|level| level.cast_unsigned() ^ flip));
        let mut ahead = Ahead::new(self.strip.as_ptr(), self.strip.len(), size / piece_count);
        let out = bytemuck::cast_slice_mut::<u8, Q8Weights>(self.out).chunks_exact_mut(piece_count);
        for (packed, out) in self.strip.chunks_exact(size).zip(out) {
            let (header, pieces) = packed.split_at(BLOCK * levels::header_bytes(dtype));
            for (index, (piece, out)) in bytemuck::cast_slice::<u8, Piece>(pieces).iter().zip(out).enumerate()
            {
                ahead.fetch();
                write_scales(s, dtype, header.as_chunks().0, index, out.scales.as_flattened_mut());
                for (vector, quants) in out.quants.as_chunks_mut().0.iter_mut().enumerate() {
                    let (quad, half) = (vector / 2, vector % 2);
                    let indices = NIBBLES.load(s, piece, quad, half, 0);
                    *quants = s.store_bytes(s.look_up(&tables[quad / (QUADS / 2)], indices));
                }
            }
        }
    }
}

#[inline(always)]
fn write_scales<S: Simd>(s: S, dtype: DType, header: &[[u8; BLOCK]], piece: usize, out: &mut [f16]) {
    let mut floats = [0.0; BLOCK];
    if dtype == DType::Mxfp4 {
        for row in 0..BLOCK {
            floats[row] = levels::mxfp4_scale(header[0][row]);
        }
        return out.convert_from_f32_slice(&floats);
    }
    for row in 0..BLOCK {
        out[row] = f16::from_le_bytes([header[0][row], header[1][row]]);
    }
    if dtype == DType::Iq4Xs {
        for row in 0..BLOCK {
            floats[row] = levels::iq4_xs_factor(|at| header[at][row], piece);
        }
        for (floats, scales) in floats.as_chunks_mut().0.iter_mut().zip(out.as_chunks().0) {
            *floats = s.store(s.mul(s.load(floats), s.load_f16(scales)));
        }
        out.convert_from_f32_slice(&floats);
    }
}
