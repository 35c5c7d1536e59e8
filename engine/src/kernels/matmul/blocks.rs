//! Takes apart the blocks of GGUF's types of two to six bits.

use std::array::from_fn;

use half::f16;
use plateau_models::DType;

use crate::kernels::BLOCK;

#[inline(always)]
fn bits(block: &[u8], at: usize, shift: usize, width: usize) -> u8 {
    block[at] >> shift & ((1 << width) - 1)
}

/// The integers of a Q4_0, Q4_1, Q5_0 or Q5_1 block. It ends with their fifth bits, if any, and then their nibbles:
/// 0 to 15 in the low ones, and the rest in the high ones.
#[inline(always)]
pub(super) fn small_block(dtype: DType, block: &[u8]) -> [u8; BLOCK] {
    let (nibbles, has_fifths) = (block.len() - 16, matches!(dtype, DType::Q5_0 | DType::Q5_1));
    let fifth = |j: usize| if has_fifths { bits(block, nibbles - 4 + j / 8, j % 8, 1) << 4 } else { 0 };
    from_fn(|j| bits(block, nibbles + j % 16, j / 16 * 4, 4) | fifth(j))
}

/// The `i`-th 32 integers of a K-quant's block of 256.
#[inline(always)]
pub(super) fn k_quants(dtype: DType, block: &[u8], i: usize) -> [u8; BLOCK] {
    // A field of each of 32 bytes, four bytes at a time.
    let bits = |at: usize, shift: usize, width: usize| {
        let quads: [u32; BLOCK / 4] = bytemuck::pod_read_unaligned(&block[at..at + BLOCK]);
        quads.map(|quad| quad >> shift & (0x0101_0101 * ((1 << width) - 1)))
    };
    let (low, high, width) = match dtype {
        DType::Q2K => (bits(16 + i / 4 * BLOCK, i % 4 * 2, 2), [0; _], 2),
        DType::Q3K => (bits(32 + i / 4 * BLOCK, i % 4 * 2, 2), bits(0, i, 1), 2),
        DType::Q4K => (bits(16 + i / 2 * BLOCK, i % 2 * 4, 4), [0; _], 4),
        DType::Q5K => (bits(48 + i / 2 * BLOCK, i % 2 * 4, 4), bits(16, i, 1), 4),
        _ => (bits(i / 4 * 64 + i % 2 * BLOCK, i % 4 / 2 * 4, 4), bits(128 + i / 4 * BLOCK, i % 4 * 2, 2), 4),
    };
    bytemuck::cast(from_fn::<u32, { BLOCK / 4 }, _>(|quad| low[quad] | high[quad] << width))
}

/// Four of its small scales, which its minimums follow if it has any. Those without are in two's complement.
#[inline(always)]
pub(super) fn k_factors(dtype: DType, block: &[u8], quad: usize) -> u32 {
    let bits = |at: usize, shift: usize, width: usize| {
        bytemuck::pod_read_unaligned::<u32>(&block[at..at + 4]) >> shift & (0x0101_0101 * ((1 << width) - 1))
    };
    match (dtype, quad / 2, quad % 2) {
        (DType::Q2K, ..) => bits(quad % 4 * 4, quad / 4 * 4, 4),
        (DType::Q3K, high, later) => {
            (bits(96 + 4 * later, 4 * high, 4) | bits(104, 2 * quad, 2) << 4) ^ 0x2020_2020
        }
        // Eight 6-bit scales and eight 6-bit minimums share twelve bytes.
        (DType::Q4K | DType::Q5K, which, 0) => bits(4 + 4 * which, 0, 6),
        (DType::Q4K | DType::Q5K, which, _) => bits(12, 4 * which, 4) | bits(4 + 4 * which, 6, 2) << 4,
        _ => bits(192 + 4 * quad, 0, 8),
    }
}

/// What its scales are multiplied by, and then its minimums if it has any.
#[inline(always)]
pub(super) fn k_floats(dtype: DType, block: &[u8]) -> impl Iterator<Item = f16> {
    let start = match dtype {
        DType::Q4K | DType::Q5K => 0,
        DType::Q2K => 80,
        _ => block.len() - 2,
    };
    block[start..].as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes))
}
