//! Tensor types: their numbers in a file, their names, and conversion to and from `f32`.

use candle_core::quantized::k_quants::{self as blocks, GgmlType};
use half::{bf16, f16};

use super::codebooks;
use super::levels;
use crate::error::{Error, Result, invalid, unsupported};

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
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

impl DType {
    /// The values in a block, and its bytes.
    #[inline]
    fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 | Self::Iq4Nl => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Iq1S => (256, 50),
            Self::Iq1M => (256, 56),
            Self::Iq2Xxs => (256, 66),
            Self::Iq2Xs => (256, 74),
            Self::Iq2S => (256, 82),
            Self::Iq3Xxs => (256, 98),
            Self::Iq3S => (256, 110),
            Self::Mxfp4 => (32, 17),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Iq4Xs => (256, 136),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
        }
    }

    #[inline]
    pub fn block_size(self) -> usize {
        self.block().0
    }

    #[inline]
    pub fn type_size(self) -> usize {
        self.block().1
    }

    /// Whether its four bits choose among sixteen [levels](levels).
    pub fn has_levels(self) -> bool {
        matches!(self, Self::Iq4Nl | Self::Iq4Xs | Self::Mxfp4)
    }

    /// Whether its blocks hold indices into one of the [`codebooks`].
    pub fn has_codebook(self) -> bool {
        use DType::*;
        matches!(self, Iq1S | Iq1M | Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S)
    }

    /// Whether its values are looked up, among levels or in a codebook. Nothing here quantises to such a type.
    pub fn uses_table(self) -> bool {
        self.has_levels() || self.has_codebook()
    }

    /// What the integers of a type with a codebook are multiples of, besides the block's scale. It is 1 for other types.
    pub fn unit(self) -> f32 {
        match self {
            Self::Iq1S | Self::Iq1M | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 0.125,
            Self::Iq3Xxs => 0.25,
            _ => 1.0,
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        TYPES.iter().filter_map(|entry| entry.2)
    }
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
    (16, "IQ2_XXS", Some(DType::Iq2Xxs)),
    (17, "IQ2_XS", Some(DType::Iq2Xs)),
    (18, "IQ3_XXS", Some(DType::Iq3Xxs)),
    (19, "IQ1_S", Some(DType::Iq1S)),
    (20, "IQ4_NL", Some(DType::Iq4Nl)),
    (21, "IQ3_S", Some(DType::Iq3S)),
    (22, "IQ2_S", Some(DType::Iq2S)),
    (23, "IQ4_XS", Some(DType::Iq4Xs)),
    (29, "IQ1_M", Some(DType::Iq1M)),
    (30, "BF16", Some(DType::BF16)),
    (34, "TQ1_0", None),
    (35, "TQ2_0", None),
    (39, "MXFP4", Some(DType::Mxfp4)),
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
            other => panic!("candle does not have {other:?}"),
        }
    };
}

/// Encodes whole blocks of `values` as a file holds them. It panics for a type that uses a table.
pub fn quantize(dtype: DType, values: &[f32]) -> Vec<u8> {
    fn encode<B: GgmlType>(values: &[f32]) -> Vec<u8> {
        let mut blocks = vec![B::zeros(); values.len() / B::BLCK_SIZE];
        B::from_float(values, &mut blocks);
        // SAFETY: candle's blocks are `repr(C)` numbers without padding; it asserts their sizes.
        unsafe { std::slice::from_raw_parts(blocks.as_ptr().cast(), size_of_val(&blocks[..])) }.to_vec()
    }
    with_block_type!(dtype, encode(values))
}

/// Random blocks of a type that uses a table, for `cols` values of which the largest is about `bound`.
pub(crate) fn random_blocks(dtype: DType, cols: usize, bound: f32, rng: &mut fastrand::Rng) -> Vec<u8> {
    let set_scale = |block: &mut [u8], scale: f32| {
        let bits = f16::from_f32(scale).to_bits();
        match dtype {
            DType::Mxfp4 => block[0] = (128.0 + scale.log2().round()) as u8,
            DType::Iq1M => (0..4).for_each(|word| {
                block[49 + 2 * word] = block[49 + 2 * word] & 15 | ((bits >> (4 * word)) as u8) << 4;
            }),
            _ => block[..2].copy_from_slice(&bits.to_le_bytes()),
        }
    };
    let mut row = vec![0; row_bytes(dtype, cols)];
    rng.fill(&mut row);
    for block in row.chunks_exact_mut(dtype.type_size()) {
        set_scale(block, 1.0);
        let largest =
            dequantize(dtype, block).into_iter().fold(1.0, |largest, value| value.abs().max(largest));
        set_scale(block, bound * (0.75 + rng.f32() / 2.0) / largest);
    }
    row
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
    let blocks = bytes.chunks_exact(dtype.type_size());
    if dtype.has_levels() {
        return blocks.flat_map(|block| levels::floats(dtype, block)).collect();
    }
    if dtype.has_codebook() {
        return blocks.flat_map(|block| codebooks::floats(dtype, codebooks::words(block))).collect();
    }
    with_block_type!(dtype, decode(bytes))
}

/// Refuses a tensor that holds a NaN or an infinity.
pub(crate) fn check_finite(name: &str, dtype: DType, bytes: &[u8]) -> Result<()> {
    if are_finite(dtype, bytes) { Ok(()) } else { Err(not_finite(name)) }
}

pub(crate) fn not_finite(name: &str) -> Error {
    invalid!("the model is corrupt: {name:?} holds values that are not numbers")
}

/// In a quantised block only the scales can be anything else.
pub(crate) fn are_finite(dtype: DType, bytes: &[u8]) -> bool {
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
    match dtype {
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
        DType::Mxfp4 => {
            bytes.iter().step_by(dtype.type_size()).all(|exponent| *exponent <= levels::MAX_MXFP4_EXPONENT)
        }
        _ => bytes
            .chunks_exact(dtype.type_size())
            .all(|block| codebooks::scale(dtype, codebooks::words(block)) & HALF != HALF),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensor_is_refused_exactly_if_it_decodes_to_something_that_is_not_finite() {
        for dtype in DType::all() {
            let good = if dtype.uses_table() {
                vec![0x33; row_bytes(dtype, 512)]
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
