//! Takes apart the blocks of the IQ1, IQ2 and IQ3 types, in which an index into a codebook stands for 4 or 8 values.
//!
//! A block has 8 pieces of 32 weights, and a piece has 4 groups of 8. A weight is the product of the block's [`scale`], the
//! type's [unit](DType::unit), a [`factor`] and one of the type's [`levels`]. All arithmetic is on [`Word`]s, so that
//! the engine can do it for many rows' blocks at once. The functions panic for a type without a codebook.

use std::ops::{BitAnd, BitOr, BitXor, Shl, Shr};

use half::f16;

use super::grids;
use super::types::DType::{self, *};

/// A `u16`, or a vector of them.
pub trait Word:
    Copy
    + BitAnd<u16, Output = Self>
    + BitOr<u16, Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
}

impl Word for u16 {}

pub trait Block<W>: Copy {
    fn word(self, at: usize) -> W;
}

impl<F: Fn(usize) -> u16 + Copy> Block<u16> for F {
    fn word(self, at: usize) -> u16 {
        self(at)
    }
}

pub(super) fn words(block: &[u8]) -> impl Block<u16> {
    |at: usize| u16::from_le_bytes([block[2 * at], block[2 * at + 1]])
}

/// The `index`-th field of `width` bits, counting from word `start`.
#[inline(always)]
fn field<W: Word>(block: impl Block<W>, start: usize, width: usize, index: usize) -> W {
    block.word(start + index * width / 16) >> (index * width % 16) & ((1_u16 << width) - 1)
}

#[inline(always)]
pub fn codebook(dtype: DType) -> &'static [u16] {
    match dtype {
        Iq1S | Iq1M => &grids::IQ1,
        Iq2Xxs => &grids::IQ2_XXS,
        Iq2Xs => &grids::IQ2_XS,
        Iq2S => &grids::IQ2_S,
        Iq3Xxs => &grids::IQ3_XXS,
        Iq3S => &grids::IQ3_S,
        _ => panic!("{dtype:?} has no codebook"),
    }
}

/// The value of each of the [`nibbles`].
#[inline(always)]
pub fn levels(dtype: DType) -> [i8; 16] {
    match dtype {
        // These are -1, 0 and 1 in eighths, and the sign says whether the whole group moves up or down by one.
        Iq1S | Iq1M => [-7, -9, 1, -1, 9, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        Iq3Xxs => [4, -4, 12, -12, 20, -20, 28, -28, 36, -36, 44, -44, 52, -52, 62, -62],
        Iq3S => [1, -1, 3, -3, 5, -5, 7, -7, 9, -9, 11, -11, 13, -13, 15, -15],
        _ => [8, -8, 25, -25, 43, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    }
}

/// How many entries of the codebook make a group.
#[inline(always)]
pub fn entries_in_group(dtype: DType) -> usize {
    if matches!(dtype, Iq3Xxs | Iq3S) { 2 } else { 1 }
}

/// Where the codebook has a piece's `entry`-th entry.
#[inline(always)]
pub fn index<W: Word>(dtype: DType, block: impl Block<W>, piece: usize, entry: usize) -> W {
    match dtype {
        Iq1S => field(block, 1 + 2 * piece, 8, entry) | (block.word(17 + piece) >> (3 * entry) & 7) << 8,
        Iq1M => field(block, 2 * piece, 8, entry) | (field(block, 16 + piece, 4, entry) & 7) << 8,
        Iq2Xxs => field(block, 1 + 4 * piece, 8, entry),
        Iq2Xs => block.word(1 + 4 * piece + entry) & 511,
        Iq2S => field(block, 1 + 2 * piece, 8, entry) | (field(block, 33, 8, piece) >> (2 * entry) & 3) << 8,
        Iq3Xxs => field(block, 1 + 4 * piece, 8, entry),
        _ => field(block, 1 + 4 * piece, 8, entry) | (field(block, 33, 8, piece) >> entry & 1) << 8,
    }
}

/// A bit for each weight of a group.
#[inline(always)]
pub fn signs<W: Word>(dtype: DType, block: impl Block<W>, piece: usize, group: usize) -> W {
    match dtype {
        Iq1S => eight_times(block.word(17 + piece) >> 15),
        Iq1M => eight_times(field(block, 16 + piece, 4, group) >> 3),
        Iq2Xxs => with_parity(seven_bits(block, 3 + 4 * piece, group)),
        Iq2Xs => with_parity(block.word(1 + 4 * piece + group) >> 9),
        Iq2S => field(block, 17 + 2 * piece, 8, group),
        Iq3Xxs => with_parity(seven_bits(block, 33 + 2 * piece, group)),
        _ => field(block, 37 + 2 * piece, 8, group),
    }
}

#[inline(always)]
fn eight_times<W: Word>(bit: W) -> W {
    let two = bit | bit << 1;
    let four = two | two << 2;
    four | four << 4
}

/// One of the four fields of seven bits in the two words from `start`.
#[inline(always)]
fn seven_bits<W: Word>(block: impl Block<W>, start: usize, index: usize) -> W {
    let bits = match index {
        0 | 1 => block.word(start) >> (7 * index),
        2 => block.word(start) >> 14 | block.word(start + 1) << 2,
        _ => block.word(start + 1) >> 5,
    };
    bits & 127
}

/// Only seven signs are stored. The eighth makes the number of negative values even.
#[inline(always)]
fn with_parity<W: Word>(seven: W) -> W {
    let folded = seven ^ seven << 4;
    let folded = folded ^ folded << 2;
    seven | (folded ^ folded << 1) & 128
}

/// A group's weights as indices into the [`levels`], each a digit of the codebook's entry above a sign. In the result's
/// little-endian bytes, the first four weights are the low nibbles and the others the high ones.
#[inline(always)]
pub fn nibbles<W: Word>(dtype: DType, [first, last]: [W; 2], signs: W) -> [W; 2] {
    let digits = match entries_in_group(dtype) {
        1 => [first << 1 & 0x6666, first >> 1 & 0x6666],
        _ => [first & 0x0F0F | last << 4 & 0xF0F0, first >> 4 & 0x0F0F | last & 0xF0F0],
    };
    let spread = signs | signs << 7;
    [digits[0] | spread & 0x1111, digits[1] | spread >> 2 & 0x1111]
}

/// Of one half of a piece.
#[inline(always)]
pub fn factor<W: Word>(dtype: DType, block: impl Block<W>, piece: usize, half: usize) -> W {
    let level = match dtype {
        Iq1S => block.word(17 + piece) >> 12 & 7,
        Iq1M => block.word(24 + piece / 2) >> (piece % 2 * 6 + 3 * half) & 7,
        Iq2Xxs => block.word(4 + 4 * piece) >> 12,
        Iq2Xs => field(block, 33, 4, 2 * piece + half),
        Iq2S => field(block, 37, 4, 2 * piece + half),
        Iq3Xxs => block.word(34 + 2 * piece) >> 12,
        _ => field(block, 53, 4, piece),
    };
    level << 1 | 1
}

/// The bits of an `f16`. IQ1_M has them in the top four bits of each of its last four words.
#[inline(always)]
pub fn scale<W: Word>(dtype: DType, block: impl Block<W>) -> W {
    match dtype {
        Iq1M => {
            block.word(24) >> 12
                | block.word(25) >> 12 << 4
                | block.word(26) >> 12 << 8
                | block.word(27) >> 12 << 12
        }
        _ => block.word(0),
    }
}

pub fn floats(dtype: DType, block: impl Block<u16>) -> [f32; 256] {
    let (scale, levels, count) =
        (f16::from_bits(scale(dtype, block)).to_f32() * dtype.unit(), levels(dtype), entries_in_group(dtype));
    let mut floats = [0.0; 256];
    for (number, out) in floats.chunks_exact_mut(8).enumerate() {
        let (piece, group) = (number / 4, number % 4);
        let entry = |which| codebook(dtype)[usize::from(index(dtype, block, piece, count * group + which))];
        let words = nibbles(dtype, [entry(0), entry(count - 1)], signs(dtype, block, piece, group));
        let (bytes, scale) =
            (words.map(u16::to_le_bytes), scale * f32::from(factor(dtype, block, piece, group / 2)));
        for (place, value) in out.iter_mut().enumerate() {
            let nibble = bytes.as_flattened()[place % 4] >> (place / 4 * 4) & 15;
            *value = scale * f32::from(levels[usize::from(nibble)]);
        }
    }
    floats
}
