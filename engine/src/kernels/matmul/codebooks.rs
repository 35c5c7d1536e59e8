//! The IQ1, IQ2 and IQ3 types. They are held at their size in the file, and expanded to bytes for each product.
//!
//! A strip has, for each block of columns, word n of each row's block together. So all 32 rows are decoded at once.

use half::f16;
use plateau_models::DType;
use plateau_models::gguf::codebooks::{self, entries_in_group};

use super::bits::{Line, NIBBLES, QUADS};
use super::format::{Format, Sums, Weights};
use super::k_quants::{Expanded, LongBlock, PIECES};
use crate::kernels::ahead::Ahead;
use crate::kernels::{BLOCK, TILE, unrolled};
use crate::simd::{Cpu, Kernel, Simd};

/// A word for each row.
type Words = [u16; BLOCK];
type ExpandedBlock = <Expanded as Format>::Weights;

pub(super) fn pack(source: &[u8], row: usize, strip: &mut [u8]) {
    for (words, bytes) in bytemuck::cast_slice_mut::<u8, Words>(strip).iter_mut().zip(source.as_chunks().0) {
        words[row] = u16::from_le_bytes(*bytes);
    }
}

pub(super) fn read_row(dtype: DType, strip: &[u8], row: usize, out: &mut [f32]) {
    let blocks = bytemuck::cast_slice::<u8, Words>(strip).chunks_exact(dtype.type_size() / 2);
    for (block, out) in blocks.zip(out.as_chunks_mut().0) {
        *out = codebooks::floats(dtype, |at| block[at][row]);
    }
}

/// A strip that is read once. Each block is expanded just before its product, and never leaves the nearest cache.
pub(super) struct CodebookStrip<'a> {
    pub cpu: Cpu,
    pub dtype: DType,
    pub strip: &'a [u8],
}

impl Weights for CodebookStrip<'_> {
    type Input = LongBlock;
    const MOST_ROWS: usize = TILE / 2;

    #[inline(always)]
    fn accumulate<S: Simd, const W: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        inputs: &[[LongBlock; TILE]],
        sums: &mut Sums<S, W, N>,
        ahead: &mut Ahead,
    ) {
        #[repr(align(64))]
        struct Aligned([ExpandedBlock; 1]);
        let Aligned(block) = &mut Aligned([[[f16::ZERO; _]; _]]);
        for (strip, inputs) in self.strip.chunks_exact(BLOCK * self.dtype.type_size()).zip(inputs) {
            self.cpu.run(ExpandCodebook { dtype: self.dtype, strip, out: block, ahead });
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
        match self.dtype {
            // Each type gets a loop of its own, in which its sizes are constants.
            dtype if !S::IS_NATIVE => self.expand(s, dtype),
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

/// What a block goes through on its way to bytes. Each stage is done for all pieces before the next begins, since a vector
/// that is loaded soon after its words were stored one by one has to wait for them.
#[repr(align(64))]
struct Stages {
    entries: [[Words; QUADS]; PIECES],
    factors: [Words; 2 * PIECES],
    nibbles: [[[u16; 2]; BLOCK]; QUADS / 2],
}

impl ExpandCodebook<'_> {
    #[inline(always)]
    fn expand<S: Simd>(self, s: S, dtype: DType) {
        let (count, table) = (entries_in_group(dtype), codebooks::levels(dtype).map(Expanded::biased));
        let Stages { entries, factors, nibbles } =
            &mut Stages { entries: [[[0; _]; _]; _], factors: [[0; _]; _], nibbles: [[[0; _]; _]; _] };
        let blocks = bytemuck::cast_slice::<u8, Words>(self.strip).chunks_exact(dtype.type_size() / 2);
        for (block, out) in blocks.zip(self.out) {
            let of_row = |row: usize| move |at: usize| block[at][row];
            for piece in 0..PIECES {
                unrolled!(S, entry in 0..8 {
                    for row in 0..if entry < 4 * count { BLOCK } else { 0 } {
                        entries[piece][entry][row] = codebooks::index(dtype, of_row(row), piece, entry);
                    }
                });
                for row in 0..BLOCK {
                    factors[2 * piece][row] = codebooks::factor(dtype, of_row(row), piece, 0);
                    factors[2 * piece + 1][row] = codebooks::factor(dtype, of_row(row), piece, 1);
                }
            }
            for words in entries.iter_mut().flat_map(|entries| &mut entries[..4 * count]) {
                s.look_up_words(codebooks::codebook(dtype), words);
            }
            for row in 0..BLOCK {
                out[0][row] = codebooks::scale(dtype, of_row(row));
            }
            let pieces = Expanded::put_factors(factors, out);
            for (piece, (entries, out)) in entries.iter().zip(pieces).enumerate() {
                self.ahead.fetch();
                unrolled!(S, group in 0..4 {
                    for row in 0..BLOCK {
                        let entries = [entries[count * group][row], entries[count * (group + 1) - 1][row]];
                        let signs = codebooks::signs(dtype, of_row(row), piece, group);
                        nibbles[group][row] = codebooks::nibbles(dtype, entries, signs);
                    }
                });
                let lines: &[Line] = bytemuck::cast_slice(nibbles);
                for (vector, out) in out.iter_mut().enumerate() {
                    *out = s.store_bytes(s.look_up(&table, NIBBLES.load(s, lines, vector / 2, vector % 2, 0)));
                }
            }
        }
    }
}
