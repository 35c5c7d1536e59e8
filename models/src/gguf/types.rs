//! Tensor types: their numbers in a file, their names, and conversion to and from `f32`.

use candle_core::quantized::k_quants::{self as blocks, GgmlType};
use half::{bf16, f16};

use crate::error::{Result, invalid, unsupported};

/// The types of tensor that the engine runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
}

impl DType {
    /// The values in a block, and its bytes.
    fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 | Self::Iq4Nl => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Iq4Xs => (256, 136),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
        }
    }

    pub fn block_size(self) -> usize {
        self.block().0
    }

    pub fn type_size(self) -> usize {
        self.block().1
    }

    /// Whether its four bits choose among sixteen bytes.
    pub fn has_levels(self) -> bool {
        matches!(self, Self::Iq4Nl | Self::Iq4Xs)
    }
}

/// The bytes that the IQ4 types choose among.
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The scale and the bytes of each 32 values of a type that [has levels](DType::has_levels).
pub fn levels(dtype: DType, row: &[u8]) -> impl Iterator<Item = (f32, [i8; 32])> {
    let pieces = dtype.block_size() / 32;
    row.chunks_exact(dtype.type_size()).flat_map(move |block| {
        (0..pieces).map(move |piece| {
            // Each piece of IQ4_XS has a scale of six bits besides: two in one field and four in the next.
            let own = || {
                (block[2 + piece / 4] >> (piece % 4 * 2) & 3) << 4
                    | block[4 + piece / 2] >> (piece % 2 * 4) & 15
            };
            let scale = f16::from_le_bytes([block[0], block[1]]).to_f32()
                * if pieces == 1 { 1.0 } else { f32::from(own()) - 32.0 };
            let nibbles = &block[block.len() - 16 * (pieces - piece)..];
            (
                scale,
                std::array::from_fn(|index| {
                    LEVELS[usize::from(nibbles[index % 16] >> (index / 16 * 4) & 15)]
                }),
            )
        })
    })
}

/// `enum ggml_type`: every type that files use, with ours where the engine runs it.
const TYPES: &[(u32, &str, Option<DType>)] = &[
    (0, "F32", Some(DType::F32)),
    (1, "F16", Some(DType::F16)),
    (2, "Q4_0", Some(DType::Q4_0)),
    (3, "Q4_1", Some(DType::Q4_1)),
    (6, "Q5_0", Some(DType::Q5_0)),
    (7, "Q5_1", Some(DType::Q5_1)),
    (8, "Q8_0", Some(DType::Q8_0)),
    (9, "Q8_1", None),
    (10, "Q2_K", Some(DType::Q2K)),
    (11, "Q3_K", Some(DType::Q3K)),
    (12, "Q4_K", Some(DType::Q4K)),
    (13, "Q5_K", Some(DType::Q5K)),
    (14, "Q6_K", Some(DType::Q6K)),
    (15, "Q8_K", None),
    (16, "IQ2_XXS", None),
    (17, "IQ2_XS", None),
    (18, "IQ3_XXS", None),
    (19, "IQ1_S", None),
    (20, "IQ4_NL", Some(DType::Iq4Nl)),
    (21, "IQ3_S", None),
    (22, "IQ2_S", None),
    (23, "IQ4_XS", Some(DType::Iq4Xs)),
    (29, "IQ1_M", None),
    (30, "BF16", Some(DType::BF16)),
    (34, "TQ1_0", None),
    (35, "TQ2_0", None),
    (39, "MXFP4", None),
];

pub(super) fn from_id(id: u32, tensor: &str) -> Result<DType> {
    match TYPES.iter().find(|entry| entry.0 == id) {
        Some((_, _, Some(dtype))) => Ok(*dtype),
        Some((_, name, None)) => Err(unsupported!("{tensor:?} has the type {name}, which is not supported")),
        None => Err(unsupported!("{tensor:?} has the unknown tensor type {id}")),
    }
}

fn entry(dtype: DType) -> (u32, &'static str) {
    let (id, name, _) = TYPES.iter().find(|entry| entry.2 == Some(dtype)).expect("a type that files hold");
    (*id, name)
}

pub(super) fn id(dtype: DType) -> u32 {
    entry(dtype).0
}

/// The type's name as llama.cpp spells it.
pub fn type_name(dtype: DType) -> &'static str {
    entry(dtype).1
}

/// The size of a row of `cols` values, which must fill whole blocks.
pub fn row_bytes(dtype: DType, cols: usize) -> usize {
    cols / dtype.block_size() * dtype.type_size()
}

macro_rules! with_block_type {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $function::<f32>($($argument),*),
            DType::F16 => $function::<f16>($($argument),*),
            DType::BF16 => $function::<bf16>($($argument),*),
            DType::Q4_0 => $function::<blocks::BlockQ4_0>($($argument),*),
            DType::Q4_1 => $function::<blocks::BlockQ4_1>($($argument),*),
            DType::Q5_0 => $function::<blocks::BlockQ5_0>($($argument),*),
            DType::Q5_1 => $function::<blocks::BlockQ5_1>($($argument),*),
            DType::Q8_0 => $function::<blocks::BlockQ8_0>($($argument),*),
                        DType::Q2K => $function::<blocks::BlockQ2K>($($argument),*),
            DType::Q3K => $function::<blocks::BlockQ3K>($($argument),*),
            DType::Q4K => $function::<blocks::BlockQ4K>($($argument),*),
            DType::Q5K => $function::<blocks::BlockQ5K>($($argument),*),
            DType::Q6K => $function::<blocks::BlockQ6K>($($argument),*),
            DType::Iq4Nl | DType::Iq4Xs => panic!("candle has no IQ4 types"),
        }
    };
}

/// Encodes whole blocks of `values` as a file holds them. It panics for a type that has levels.
pub fn quantize(dtype: DType, values: &[f32]) -> Vec<u8> {
    fn encode<B: GgmlType>(values: &[f32]) -> Vec<u8> {
        let mut blocks = vec![B::zeros(); values.len() / B::BLCK_SIZE];
        B::from_float(values, &mut blocks);
        // SAFETY: candle's blocks are `repr(C)` numbers without padding; it asserts their sizes.
        unsafe { std::slice::from_raw_parts(blocks.as_ptr().cast(), size_of_val(&blocks[..])) }.to_vec()
    }
    with_block_type!(dtype, encode(values))
}

/// Decodes whole blocks, which need not be aligned.
pub fn dequantize(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    fn decode<B: GgmlType>(bytes: &[u8]) -> Vec<f32> {
        // SAFETY: each chunk has a block's size, and any bit pattern is a block.
        let read = |chunk: &[u8]| unsafe { chunk.as_ptr().cast::<B>().read_unaligned() };
        let blocks: Vec<B> = bytes.chunks_exact(size_of::<B>()).map(read).collect();
        let mut values = vec![0.0; blocks.len() * B::BLCK_SIZE];
        B::to_float(&blocks, &mut values);
        values
    }
    if dtype.has_levels() {
        return levels(dtype, bytes)
            .flat_map(|(scale, levels)| levels.map(|level| scale * f32::from(level)))
            .collect();
    }
    with_block_type!(dtype, decode(bytes))
}

/// Refuses a tensor that holds a NaN or an infinity. In a quantised block only the scales can.
pub(crate) fn check_finite(name: &str, dtype: DType, bytes: &[u8]) -> Result<()> {
    /// Whether the 16 bits at each of `offsets` in each block stay below an exponent of all ones.
    fn scan<const SIZE: usize>(bytes: &[u8], offsets: &[usize], exponent: u16) -> bool {
        let is_finite = |block: &[u8; SIZE], at: usize| {
            u16::from_le_bytes([block[at], block[at + 1]]) & exponent != exponent
        };
        offsets
            .iter()
            .all(|at| bytes.as_chunks().0.iter().fold(true, |all, block| all & is_finite(block, *at)))
    }
    const HALF: u16 = 0x7C00;
    const WIDE: u16 = 0x7F80;
    let is_finite = match dtype {
        DType::F32 => scan::<4>(bytes, &[2], WIDE),
        DType::BF16 => scan::<2>(bytes, &[0], WIDE),
        DType::F16 => scan::<2>(bytes, &[0], HALF),
        DType::Q4_0 | DType::Iq4Nl => scan::<18>(bytes, &[0], HALF),
        DType::Q4_1 => scan::<20>(bytes, &[0, 2], HALF),
        DType::Q5_0 => scan::<22>(bytes, &[0], HALF),
        DType::Q5_1 => scan::<24>(bytes, &[0, 2], HALF),
        DType::Q8_0 => scan::<34>(bytes, &[0], HALF),
        DType::Q2K => scan::<84>(bytes, &[80, 82], HALF),
        DType::Q3K => scan::<110>(bytes, &[108], HALF),
        DType::Q4K => scan::<144>(bytes, &[0, 2], HALF),
        DType::Q5K => scan::<176>(bytes, &[0, 2], HALF),
        DType::Q6K => scan::<210>(bytes, &[208], HALF),
        DType::Iq4Xs => scan::<136>(bytes, &[0], HALF),
    };
    is_finite
        .then_some(())
        .ok_or_else(|| invalid!("the model is corrupt: {name:?} holds values that are not numbers"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensor_is_refused_exactly_if_it_decodes_to_something_that_is_not_finite() {
        for dtype in TYPES.iter().filter_map(|entry| entry.2) {
            let good = if dtype.has_levels() {
                vec![0x11; row_bytes(dtype, 512)]
            } else {
                quantize(dtype, &[0.3; 512])
            };
            for at in 0..good.len() - 1 {
                let mut bytes = good.clone();
                bytes[at..at + 2].fill(0xFF);
                let is_finite = dequantize(dtype, &bytes).iter().all(|value| value.is_finite());
                assert_eq!(check_finite("t", dtype, &bytes).is_ok(), is_finite, "{dtype:?} at {at}");
            }
        }
    }
}
