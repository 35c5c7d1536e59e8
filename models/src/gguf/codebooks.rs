//! Takes apart the blocks of the IQ1, IQ2 and IQ3 types, in which an index into a codebook stands for 4 or 8 values.

use half::f16;

use super::grids;
use super::types::DType;

/// What is added to each value to make it an unsigned byte. All are below 128 then.
pub const CODEBOOK_ZERO: u8 = 64;
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// 256 weights. Each is `scale * unit * factor * (value - CODEBOOK_ZERO)`, where the [unit](DType::unit) is the type's.
pub struct CodebookBlock {
    pub scale: f16,
    /// One for each 16 values.
    pub factors: [u8; 16],
    /// Eight to a word, the first in the lowest byte.
    pub values: [u64; 32],
}

/// For each pattern of eight bits, a word with all ones in the bytes whose bits are set.
static BYTE_MASKS: [u64; 256] = {
    let (mut masks, mut bits) = ([0; 256], 1);
    while bits < 256 {
        masks[bits] = masks[bits / 2] << 8 | (0xFF * (bits as u64 & 1));
        bits += 1;
    }
    masks
};

#[inline(always)]
fn signed(magnitudes: u64, signs: u8) -> u64 {
    let negative = magnitudes & BYTE_MASKS[usize::from(signs)];
    CODEBOOK_ZERO as u64 * EACH_BYTE + magnitudes - 2 * negative
}

/// Only the low seven bits are stored. The eighth makes the number of negative values even.
#[inline(always)]
fn with_parity(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

/// The IQ1 types move all values of a group up or down by an eighth.
#[inline(always)]
fn shifted(index: usize, is_down: bool) -> u64 {
    grids::IQ1[index & 2047] + EACH_BYTE - u64::from(is_down) * 2 * EACH_BYTE
}

impl CodebookBlock {
    /// It panics unless the type [has a codebook](DType::has_codebook).
    #[inline(always)]
    pub fn new(dtype: DType, block: &[u8]) -> Self {
        let byte = |at: usize| usize::from(block[at]);
        let word = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let long = |at: usize| u32::from(word(at)) | u32::from(word(at + 2)) << 16;
        let nibble = |start: usize, index: usize| block[start + index / 2] >> (index % 2 * 4) & 15;
        let mut decoded = Self { scale: Self::scale(dtype, block), factors: [0; _], values: [0; _] };
        // A piece is 32 values. It has four groups of eight, and two halves.
        macro_rules! fill {
            (|$piece:ident, $group:ident| $values:expr, |$half:pat_param| $level:expr) => {
                for $piece in 0..8 {
                    for $group in 0..4 {
                        decoded.values[4 * $piece + $group] = $values;
                    }
                    for half in 0..2 {
                        let $half = half;
                        decoded.factors[2 * $piece + half] = (2 * $level + 1) as u8;
                    }
                }
            };
        }
        match dtype {
            DType::Iq2Xxs => fill!(
                |piece, group| signed(
                    grids::IQ2_XXS[byte(2 + 8 * piece + group)],
                    with_parity(long(6 + 8 * piece) >> (7 * group))
                ),
                |_| long(6 + 8 * piece) >> 28
            ),
            DType::Iq2Xs => fill!(
                |piece, group| {
                    let code = word(2 + 8 * piece + 2 * group);
                    signed(grids::IQ2_XS[usize::from(code & 511)], with_parity(u32::from(code >> 9)))
                },
                |half| nibble(66, 2 * piece + half)
            ),
            DType::Iq2S => fill!(
                |piece, group| {
                    let index = byte(2 + 4 * piece + group) | (byte(66 + piece) >> (2 * group) & 3) << 8;
                    signed(grids::IQ2_S[index], block[34 + 4 * piece + group])
                },
                |half| nibble(74, 2 * piece + half)
            ),
            DType::Iq3Xxs => fill!(
                |piece, group| {
                    let entry = |which: usize| grids::IQ3_XXS[byte(2 + 8 * piece + 2 * group + which)];
                    signed(entry(0) | entry(1) << 32, with_parity(long(66 + 4 * piece) >> (7 * group)))
                },
                |_| long(66 + 4 * piece) >> 28
            ),
            DType::Iq3S => fill!(
                |piece, group| {
                    let entry = |index: usize| {
                        grids::IQ3_S[byte(2 + 8 * piece + index) | (byte(66 + piece) >> index & 1) << 8]
                    };
                    signed(entry(2 * group) | entry(2 * group + 1) << 32, block[74 + 4 * piece + group])
                },
                |_| nibble(106, piece)
            ),
            DType::Iq1S => fill!(
                |piece, group| {
                    let high = usize::from(word(34 + 2 * piece));
                    shifted(byte(2 + 4 * piece + group) | (high >> (3 * group) & 7) << 8, high >> 15 == 1)
                },
                |_| word(34 + 2 * piece) >> 12 & 7
            ),
            DType::Iq1M => fill!(
                |piece, group| {
                    let high = usize::from(nibble(32, 4 * piece + group));
                    shifted(byte(4 * piece + group) | (high & 7) << 8, high >> 3 == 1)
                },
                |half| word(48 + piece / 2 * 2) >> (piece % 2 * 6 + 3 * half) & 7
            ),
            _ => panic!("{dtype:?} has no codebook"),
        }
        decoded
    }

    /// IQ1_M has it in the top four bits of each of its last four words.
    #[inline(always)]
    pub(super) fn scale(dtype: DType, block: &[u8]) -> f16 {
        match dtype {
            DType::Iq1M => {
                f16::from_bits((0..4).map(|word| u16::from(block[49 + 2 * word] >> 4) << (4 * word)).sum())
            }
            _ => f16::from_le_bytes([block[0], block[1]]),
        }
    }

    pub fn floats(&self, dtype: DType) -> [f32; 256] {
        let scale = self.scale.to_f32() * dtype.unit();
        std::array::from_fn(|index| {
            let value = f32::from(self.values[index / 8].to_le_bytes()[index % 8]) - f32::from(CODEBOOK_ZERO);
            scale * f32::from(self.factors[index / 16]) * value
        })
    }
}
