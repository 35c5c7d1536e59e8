//! The kernels' constants and arguments. Each is explained where `kernels/` defines it, under the same name.

use super::driver::DevicePointer;

pub const WARP: usize = 32;
pub const BLOCK_COLUMNS: usize = 32;
pub const TILE_ROWS: usize = 16;
pub const TILE_TOKENS: usize = 8;
pub const SEGMENT_TOKENS: usize = 512;
pub const PARTITIONS: usize = 16;
pub const PRODUCT_WARPS: usize = 8;
pub const ATTENTION_WARPS: usize = 4;
pub const NO_OUTPUT: u32 = u32::MAX;

/// The partitions that a sequence of so many tokens has reached.
pub fn partitions(tokens: usize) -> usize {
    tokens.div_ceil(SEGMENT_TOKENS).min(PARTITIONS)
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub batch: DevicePointer,
    pub residual: DevicePointer,
    pub projected: DevicePointer,
    pub input: DevicePointer,
    pub input_scales: DevicePointer,
    pub rotations: DevicePointer,
    pub queries: DevicePointer,
    pub partial_values: DevicePointer,
    pub partial_softmax: DevicePointer,
    pub dim: u32,
    pub ffn_dim: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub rotated_pairs: u32,
    pub partitions: u32,
    pub kv_blocks: u32,
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct KvCache {
    pub keys: DevicePointer,
    pub values: DevicePointer,
}

#[repr(C)]
pub struct Embedding {
    pub weights: DevicePointer,
    pub turns: DevicePointer,
    pub gain: f32,
}

#[repr(C)]
pub struct Norm {
    pub weights: DevicePointer,
    pub epsilon: f32,
    pub is_of_outputs: u32,
}

#[repr(C)]
pub struct Product {
    pub weights: DevicePointer,
    pub out: DevicePointer,
    pub stride: u32,
    pub tiles: u32,
    pub blocks: u32,
    pub token_groups: u32,
    pub accumulates: u32,
    pub is_of_outputs: u32,
}

#[repr(C)]
pub struct Attention {
    pub cache: KvCache,
    pub scale: f32,
}
