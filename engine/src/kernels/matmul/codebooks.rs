//! The IQ1, IQ2 and IQ3 types. They are held at their size in the file, and expanded to bytes for each product.
//!
//! A strip has, for each block of columns, word n of each row's block together. So all 32 rows are decoded at once.

use std::cell::RefCell;

use half::f16;
use plateau_models::DType;
use plateau_models::gguf::codebooks::{self, Block, entries_in_group};

use super::format::{FEW_ROWS, Format, Sums, Weights};
use super::k_quants::{Expanded, LongBlock, PIECES};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::words::Words;
use crate::simd::{Kernel, LANES, Simd};

/// A word for each row.
type WordLine = [u16; BLOCK];
type ExpandedBlock = <Expanded as Format>::Weights;

/// A lane has the words of two rows, one from each half of the strip.
fn place(row: usize) -> usize {
    row % LANES * 2 + row / LANES
}

pub(super) fn pack(source: &[u8], row: usize, strip: &mut [u8]) {
    for (words, bytes) in bytemuck::cast_slice_mut::<u8, WordLine>(strip).iter_mut().zip(source.as_chunks().0)
    {
        words[place(row)] = u16::from_le_bytes(*bytes);
    }
}

pub(super) fn read_row(dtype: DType, strip: &[u8], row: usize, out: &mut [f32]) {
    let blocks = bytemuck::cast_slice::<u8, WordLine>(strip).chunks_exact(dtype.type_size() / 2);
    for (block, out) in blocks.zip(out.as_chunks_mut().0) {
        *out = codebooks::floats(dtype, |at: usize| block[at][place(row)]);
    }
}

/// A strip that is read once. Each block is expanded just before its product, and never leaves the nearest cache.
pub(super) struct CodebookStrip<'a> {
    pub dtype: DType,
    pub strip: &'a [u8],
    /// Room for one block, at least.
    pub buffer: RefCell<&'a mut [u8]>,
}

impl Weights for CodebookStrip<'_> {
    type Input = LongBlock;
    const MOST_ROWS: usize = FEW_ROWS;

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[[LongBlock; TILE]],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        let mut buffer = self.buffer.borrow_mut();
        let block = bytemuck::cast_slice_mut(&mut buffer[..size_of::<ExpandedBlock>()]);
        for (strip, inputs) in self.strip.chunks_exact(BLOCK * self.dtype.type_size()).zip(inputs) {
            s.run(ExpandCodebook { dtype: self.dtype, strip, out: block, ahead });
            Expanded::accumulate(s, &block[0], first, inputs, sums, &mut Ahead::none());
        }
    }
}

pub(super) struct ExpandCodebook<'a> {
    pub dtype: DType,
    pub strip: &'a [u8],
    pub out: &'a mut [ExpandedBlock],
    pub ahead: &'a mut Ahead,
}

impl Kernel for ExpandCodebook<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Each type gets a loop of its own, in which its sizes are constants, if that makes it faster.
        if const { !S::IS_NATIVE } {
            let dtype = self.dtype;
            return self.expand(s, dtype);
        }
        match self.dtype {
            DType::Iq1S => self.expand(s, DType::Iq1S),
            DType::Iq1M => self.expand(s, DType::Iq1M),
            DType::Iq2Xxs => self.expand(s, DType::Iq2Xxs),
            DType::Iq2Xs => self.expand(s, DType::Iq2Xs),
            DType::Iq2S => self.expand(s, DType::Iq2S),
            DType::Iq3Xxs => self.expand(s, DType::Iq3Xxs),
            _ => self.expand(s, DType::Iq3S),
        }
    }
}

#[derive(Clone, Copy)]
struct Rows<'a, S>(S, &'a [WordLine]);

impl<S: Simd> Block<Words<S>> for Rows<'_, S> {
    #[inline(always)]
    fn word(self, at: usize) -> Words<S> {
        Words::load(self.0, &self.1[at])
    }
}

impl ExpandCodebook<'_> {
    #[inline(always)]
    fn expand<S: Simd>(self, s: S, dtype: DType) {
        let (count, table) = (entries_in_group(dtype), codebooks::levels(dtype).map(Expanded::biased));
        let blocks = bytemuck::cast_slice::<u8, WordLine>(self.strip).chunks_exact(dtype.type_size() / 2);
        for (block, out) in blocks.zip(self.out) {
            let rows = Rows(s, block);
            let scales = codebooks::scale(dtype, rows).store();
            for (row, scale) in out[0].iter_mut().enumerate() {
                *scale = f16::from_bits(scales[place(row)]);
            }
            let mut factors = [[rows.word(0); 2]; PIECES];
            unrolled!(S, piece in 0..8 {
                factors[piece] = [codebooks::factor(dtype, rows, piece, 0), codebooks::factor(dtype, rows, piece, 1)];
            });
            // A group's four vectors first hold its indices, and then its entries. Each stage is done for the whole block,
            // since a vector that is loaded soon after its words were stored one by one has to wait for them.
            let pieces: &mut [[[WordLine; 4]; 4]] =
                bytemuck::cast_slice_mut(Expanded::put_factors(factors, out));
            for (piece, groups) in (0..PIECES).zip(&mut *pieces) {
                unrolled!(S, group in 0..4 {
                    for (entry, line) in groups[group][..count].iter_mut().enumerate() {
                        *line = codebooks::index(dtype, rows, piece, count * group + entry).store();
                    }
                });
            }
            for entry in 0..count {
                let lines = pieces.as_flattened_mut().iter_mut().map(|group| &mut group[entry]);
                s.look_up_words(codebooks::codebook(dtype), lines);
            }
            for (piece, groups) in (0..PIECES).zip(pieces) {
                self.ahead.fetch();
                unrolled!(S, group in 0..4 {
                    let lines = &mut groups[group];
                    let entries = [Words::load(s, &lines[0]), Words::load(s, &lines[count - 1])];
                    let [first, second] = codebooks::nibbles(dtype, entries, codebooks::signs(dtype, rows, piece, group));
                    for (vector, line) in lines.iter_mut().enumerate() {
                        let indices = first.pair(second, vector % 2 == 1) >> (vector / 2 * 4) & 0x0F0F;
                        *line = Words(s, s.look_up(&table, indices.1)).store();
                    }
                });
            }
        }
    }
}
