//! Takes apart the blocks of GGUF's quantised types. Each is, 32 values at a time, small unsigned
//! integers with a scale and perhaps an offset for each half.

use std::array::from_fn;

use half::f16;
use plateau_models::DType;

use crate::kernels::BLOCK;

/// `value = scale × (quant − zero) + offset`, where the type gives the zero.
pub(super) struct Piece {
    pub quants: [u8; BLOCK],
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

/// The `index`-th 32 values of a row.
pub(super) fn piece(dtype: DType, row: &[u8], index: usize) -> Piece {
    let pieces = dtype.block_size() / BLOCK;
    let (block, i) = (&row[index / pieces * dtype.type_size()..][..dtype.type_size()], index % pieces);
    let float = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let bits = |at: usize, shift: usize, width: usize| block[at] >> shift & ((1 << width) - 1);
    let whole = |quants, scale, offset| Piece { quants, scales: [scale; 2], offsets: [offset; 2] };
    // The older types keep values 0 to 15 in low nibbles and the rest in high ones, and fifth bits apart.
    let nibble = |start: usize, j: usize| bits(start + j % 16, j / 16 * 4, 4);
    let fifth = |start: usize, j: usize| bits(start + j / 8, j % 8, 1) << 4;
    match dtype {
        DType::Q4_0 => whole(from_fn(|j| nibble(2, j)), float(0), 0.0),
        DType::Q4_1 => whole(from_fn(|j| nibble(4, j)), float(0), float(2)),
        DType::Q5_0 => whole(from_fn(|j| nibble(6, j) | fifth(2, j)), float(0), 0.0),
        DType::Q5_1 => whole(from_fn(|j| nibble(8, j) | fifth(4, j)), float(0), float(2)),
        DType::Q4K | DType::Q5K => {
            // Eight 6-bit scales and eight 6-bit minimums share twelve bytes.
            let six_bits = |which: usize| match i {
                ..4 => bits(4 + 4 * which + i, 0, 6),
                _ => bits(8 + i, 4 * which, 4) | bits(4 * which + i, 6, 2) << 4,
            };
            let quant = |j: usize| match dtype {
                DType::Q4K => bits(16 + i / 2 * BLOCK + j, i % 2 * 4, 4),
                _ => bits(48 + i / 2 * BLOCK + j, i % 2 * 4, 4) | bits(16 + j, i, 1) << 4,
            };
            whole(from_fn(quant), float(0) * f32::from(six_bits(0)), -float(2) * f32::from(six_bits(1)))
        }
        DType::Q6K => Piece {
            quants: from_fn(|j| {
                bits(i / 4 * 64 + i % 2 * BLOCK + j, i % 4 / 2 * 4, 4)
                    | bits(128 + i / 4 * BLOCK + j, i % 4 * 2, 2) << 4
            }),
            scales: from_fn(|half| float(208) * f32::from(block[192 + 2 * i + half] as i8)),
            offsets: [0.0; 2],
        },
        DType::Q3K => {
            let scale =
                |n: usize| (bits(96 + n % 8, n / 8 * 4, 4) | bits(104 + n % 4, n / 4 * 2, 2) << 4) as i8 - 32;
            Piece {
                quants: from_fn(|j| bits(32 + i / 4 * BLOCK + j, i % 4 * 2, 2) | bits(j, i, 1) << 2),
                scales: from_fn(|half| float(108) * f32::from(scale(2 * i + half))),
                offsets: [0.0; 2],
            }
        }
        DType::Q2K => Piece {
            quants: from_fn(|j| bits(16 + i / 4 * BLOCK + j, i % 4 * 2, 2)),
            scales: from_fn(|half| float(80) * f32::from(bits(2 * i + half, 0, 4))),
            offsets: from_fn(|half| -float(82) * f32::from(bits(2 * i + half, 4, 4))),
        },
        _ => unreachable!("{dtype:?} is not packed in planes"),
    }
}
