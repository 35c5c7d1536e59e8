//! The IQ1, IQ2 and IQ3 types. They are held at their size in the file, and expanded to bytes for each product.
//!
//! A strip has, for each block of columns, word n of each row's block together. So all 32 rows are decoded at once.

use bytemuck::Zeroable;
use half::f16;
use plateau_models::DType;
use plateau_models::gguf::codebooks::{self, Block, entries_in_group};

use super::expanded::ExpandedBlock;
use super::format::{FEW_ROWS, Sums, Weights};
use super::long_block::{LongBlock, PIECES};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::words::{Words, look_up_each};
use crate::simd::{Kernel, LANES, Simd};

/// A word for each row.
type WordLine = [u16; BLOCK];
/// Eight columns of an expanded block, and all of them.
type Group = [WordLine; 4];
type Pieces = [[Group; 4]; PIECES];

/// What is added to each weight to make it unsigned. A narrow sum then has room for one quad.
const ZERO: i8 = 64;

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
        let block = &mut [ExpandedBlock::zeroed()];
        for (strip, inputs) in self.strip.chunks_exact(BLOCK * self.dtype.type_size()).zip(inputs) {
            s.run(ExpandCodebook { dtype: self.dtype, strip, out: block, ahead });
            block[0].accumulate::<S, 2, 1, W, N>(s, first, inputs, sums, &mut Ahead::none());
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

impl<S: Simd> Rows<'_, S> {
    /// Sets all of a block but its weights.
    #[inline(always)]
    fn put_scales(self, dtype: DType, out: &mut ExpandedBlock) {
        let s = self.0;
        let scales: [[f16; LANES]; 2] = bytemuck::cast(codebooks::scale(dtype, self).store());
        for (steps, step) in out.steps.iter_mut().zip(s.unzip(s.load_f16(&scales[0]), s.load_f16(&scales[1])))
        {
            *steps = [s.store(step), s.store(s.mul(step, s.splat(-f32::from(ZERO))))];
        }
        unrolled!(S, piece in 0..8 {
            let [first, second] = [codebooks::factor(dtype, self, piece, 0), codebooks::factor(dtype, self, piece, 1)];
            for half in 0..2 {
                out.set_scale(s, [2 * piece, half], first.1, half);
                out.set_scale(s, [2 * piece + 1, half], second.1, half);
                out.minimums[piece][half] = s.store_bytes(first.pair(second, half == 1).1);
            }
        });
    }

    /// Sets a group's four vectors of weights from its entries in the codebook.
    #[inline(always)]
    fn put_group(
        self,
        dtype: DType,
        [piece, group]: [usize; 2],
        entries: [Words<S>; 2],
        table: &[u8; 16],
        out: &mut Group,
    ) {
        let [first, second] = codebooks::nibbles(dtype, entries, codebooks::signs(dtype, self, piece, group));
        for (vector, line) in out.iter_mut().enumerate() {
            let indices = first.pair(second, vector % 2 == 1) >> (vector / 2 * 4) & 0x0F0F;
            *line = Words(self.0, self.0.look_up(table, indices.1)).store();
        }
    }

    /// Where the codebook is looked up in registers.
    #[inline(always)]
    fn put_weights(self, dtype: DType, table: &[u8; 16], pieces: &mut Pieces, ahead: &mut Ahead) {
        let (s, count) = (self.0, entries_in_group(dtype));
        for (piece, groups) in pieces.iter_mut().enumerate() {
            ahead.fetch();
            unrolled!(S, group in 0..4 {
                let mut lines = [[0; BLOCK]; 2];
                for entry in 0..count {
                    lines[entry] = codebooks::index(dtype, self, piece, count * group + entry).store();
                    s.look_up_words(codebooks::codebook(dtype), &mut lines[entry]);
                }
                let entries = [Words::load(s, &lines[0]), Words::load(s, &lines[count - 1])];
                self.put_group(dtype, [piece, group], entries, table, &mut groups[group]);
            });
        }
    }

    /// Where it is looked up a word at a time. A group's vectors hold its indices, then its entries, and then its weights.
    #[inline(always)]
    fn put_weights_in_stages(self, dtype: DType, table: &[u8; 16], pieces: &mut Pieces, ahead: &mut Ahead) {
        let (s, count) = (self.0, entries_in_group(dtype));
        for (piece, groups) in pieces.iter_mut().enumerate() {
            unrolled!(S, group in 0..4 {
                for (entry, line) in groups[group][..count].iter_mut().enumerate() {
                    *line = codebooks::index(dtype, self, piece, count * group + entry).store();
                }
            });
        }
        // Entries are looked up a piece ahead. So that overlaps with the vector instructions, and the words have left
        // the store buffer before they are loaded as a vector.
        for next in 0..PIECES + 1 {
            if next > 0 {
                ahead.fetch();
            }
            unrolled!(S, group in 0..4 {
                if let Some(groups) = pieces.get_mut(next) {
                    for line in &mut groups[group][..count] {
                        look_up_each(codebooks::codebook(dtype), line);
                    }
                }
                if let Some(piece) = next.checked_sub(1) {
                    let lines = &mut pieces[piece][group];
                    let entries = [Words::load(s, &lines[0]), Words::load(s, &lines[count - 1])];
                    self.put_group(dtype, [piece, group], entries, table, lines);
                }
            });
        }
    }
}

impl ExpandCodebook<'_> {
    #[inline(always)]
    fn expand<S: Simd>(self, s: S, dtype: DType) {
        let table = codebooks::levels(dtype).map(|level| (level + ZERO).cast_unsigned());
        let blocks = bytemuck::cast_slice::<u8, WordLine>(self.strip).chunks_exact(dtype.type_size() / 2);
        // A copy can stay in registers.
        let mut ahead = self.ahead.clone();
        for (block, out) in blocks.zip(self.out) {
            let rows = Rows(s, block);
            rows.put_scales(dtype, out);
            let pieces = bytemuck::cast_mut(&mut out.quants);
            if const { S::MOST_WORDS_IN_REGISTERS > 0 }
                && codebooks::codebook(dtype).len() <= S::MOST_WORDS_IN_REGISTERS
            {
                rows.put_weights(dtype, &table, pieces, &mut ahead);
            } else {
                rows.put_weights_in_stages(dtype, &table, pieces, &mut ahead);
            }
        }
        *self.ahead = ahead;
    }
}
