//! IQ4_NL, IQ4_XS and MXFP4, in which four bits choose among sixteen levels, and each 32 values have a scale.
//!
//! A block is a header that holds its scales, and then 16 bytes for each 32 values: value n in the low half of byte n, and
//! value n + 16 in its high half.

use half::f16;

use super::types::DType;

const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the 4-bit floats, so that all are whole.
const MXFP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The exponent that gives MXFP4's levels the largest scale that fits an `f16`. Such a weight is at least 32,768.
pub(super) const MAX_MXFP4_EXPONENT: u8 = 143;

#[inline]
pub fn table(dtype: DType) -> &'static [i8; 16] {
    if dtype == DType::Mxfp4 { &MXFP4 } else { &IQ4 }
}

#[inline]
pub fn header_bytes(dtype: DType) -> usize {
    dtype.type_size() - dtype.block_size() / 2
}

/// IQ4_XS has a factor of six bits for each piece of 32: two of them in one field of the header, and four in the next.
#[inline(always)]
pub fn iq4_xs_factor(header: impl Fn(usize) -> u8, piece: usize) -> f32 {
    let (high, low) =
        (header(2 + piece / 4) >> (piece % 4 * 2) & 3, header(4 + piece / 2) >> (piece % 2 * 4) & 15);
    f32::from(high << 4 | low) - 32.0
}

/// 2 to the power of `exponent - 128`, or 0 for the two exponents at which that is subnormal.
#[inline(always)]
pub fn mxfp4_scale(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent.saturating_sub(1)) << 23)
}

/// The scale of one piece of 32 values. `header` gives the block's first bytes.
pub fn scale(dtype: DType, header: impl Fn(usize) -> u8, piece: usize) -> f32 {
    let float = || f16::from_le_bytes([header(0), header(1)]).to_f32();
    match dtype {
        DType::Mxfp4 => mxfp4_scale(header(0)),
        DType::Iq4Xs => float() * iq4_xs_factor(&header, piece),
        _ => float(),
    }
}

/// Which level each value of a piece has.
fn indices(dtype: DType, block: &[u8], piece: usize) -> [u8; 32] {
    let nibbles = &block[header_bytes(dtype) + 16 * piece..][..16];
    std::array::from_fn(|index| nibbles[index % 16] >> (index / 16 * 4) & 15)
}

pub(super) fn floats(dtype: DType, block: &[u8]) -> impl Iterator<Item = f32> {
    (0..dtype.block_size() / 32).flat_map(move |piece| {
        let scale = scale(dtype, |at| block[at], piece);
        indices(dtype, block, piece).map(|index| scale * f32::from(table(dtype)[usize::from(index)]))
    })
}
