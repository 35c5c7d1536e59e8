//! Tensor types: their numbers in a file, their names, and conversion to and from `f32`.

use candle_core::quantized::k_quants::{self as blocks, GgmlType};
use half::{bf16, f16};

use crate::DType;
use crate::error::{Result, unsupported};

/// `enum ggml_type`: every type that files use, with candle's equivalent where the engine runs it.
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
    (20, "IQ4_NL", None),
    (21, "IQ3_S", None),
    (22, "IQ2_S", None),
    (23, "IQ4_XS", None),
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
            DType::Q8_1 => $function::<blocks::BlockQ8_1>($($argument),*),
            DType::Q2K => $function::<blocks::BlockQ2K>($($argument),*),
            DType::Q3K => $function::<blocks::BlockQ3K>($($argument),*),
            DType::Q4K => $function::<blocks::BlockQ4K>($($argument),*),
            DType::Q5K => $function::<blocks::BlockQ5K>($($argument),*),
            DType::Q6K => $function::<blocks::BlockQ6K>($($argument),*),
            DType::Q8K => $function::<blocks::BlockQ8K>($($argument),*),
        }
    };
}

/// Encodes whole blocks of `values` as a file holds them.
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
    with_block_type!(dtype, decode(bytes))
}
