//! The KV cache and the activations on the GPU, which are allocated once and listed with the engine's other buffers.

use half::f16;
use plateau_models::LlamaShape;

use super::batch;
use super::driver::{DevicePointer, Stream};
use super::layout::{self, KvCache, Step, TILE_TOKENS};
use crate::capacity::{BLOCK_TOKENS, Capacity};
use crate::device::Device;
use crate::error::Result;
use crate::footprint::{Purpose, Region};
use crate::memory::Memory;

const FLOAT: usize = size_of::<f32>();
const HALF: usize = size_of::<f16>();

/// Makes buffers on the GPU. A dry run has no stream, and only lists them.
pub struct Allocator<'a> {
    pub memory: &'a mut Memory,
    pub device: Device,
    pub stream: Option<&'a mut Stream>,
}

impl Allocator<'_> {
    /// One allocation for several buffers, each with a name, a purpose and a size. Gives the start of each.
    pub fn adjacent(&mut self, buffers: &[(String, Purpose, usize)]) -> Result<Vec<DevicePointer>> {
        let total = buffers.iter().map(|(.., bytes)| bytes).sum();
        let mut next =
            self.stream.as_mut().map(|stream| stream.allocate(total)).transpose()?.unwrap_or_default();
        let place = |(name, purpose, bytes): &(String, Purpose, usize)| {
            let region = Region::new(name, *purpose, next.0 as usize, *bytes);
            self.memory.regions.push(Region { device: self.device, ..region });
            let end = next.offset(*bytes);
            std::mem::replace(&mut next, end)
        };
        Ok(buffers.iter().map(place).collect())
    }

    /// An allocation of its own, so that a sanitizer sees any access beyond it.
    fn buffer(&mut self, name: &str, purpose: Purpose, bytes: usize) -> Result<DevicePointer> {
        Ok(self.adjacent(&[(name.into(), purpose, bytes)])?[0])
    }

    pub fn scratch(&mut self, name: &str, bytes: usize) -> Result<DevicePointer> {
        self.buffer(name, Purpose::Scratch, bytes)
    }

    /// One for each layer.
    pub fn kv_caches(&mut self, shape: &LlamaShape, blocks: usize) -> Result<Vec<KvCache>> {
        let layer_bytes = shape.kv_heads * blocks * BLOCK_TOKENS * shape.head_dim * HALF;
        let keys = self.buffer("keys", Purpose::KvCache, shape.layers * layer_bytes)?;
        let values = self.buffer("values", Purpose::KvCache, shape.layers * layer_bytes)?;
        let offsets = (0..shape.layers).map(|layer| layer * layer_bytes);
        Ok(offsets
            .map(|offset| KvCache { keys: keys.offset(offset), values: values.offset(offset) })
            .collect())
    }

    pub fn activations(&mut self, shape: &LlamaShape, rope_dims: usize, capacity: &Capacity) -> Result<Step> {
        let LlamaShape { dim, ffn_dim, heads, kv_heads, head_dim, .. } = *shape;
        let (rows, query_dim, partitions) =
            (capacity.rows, heads * head_dim, layout::partitions(capacity.longest));
        let widest_output = (query_dim + 2 * kv_heads * head_dim).max(2 * ffn_dim);
        let widest_input = dim.max(query_dim).max(ffn_dim);
        Ok(Step {
            batch: self.scratch("batch", batch::most_words(capacity, heads / kv_heads) * size_of::<u32>())?,
            residual: self.scratch("residual stream", rows * dim * FLOAT)?,
            projected: self.scratch("a product's output", rows * widest_output * FLOAT)?,
            input: self
                .scratch("a product's input", rows.next_multiple_of(TILE_TOKENS) * widest_input * HALF)?,
            input_scales: self.scratch("the input's scales", rows * FLOAT)?,
            rotations: self.scratch("rotations", rows * rope_dims * FLOAT)?,
            queries: self.scratch("queries", rows * query_dim * HALF)?,
            partial_values: self
                .scratch("attention's partial sums", rows * query_dim * partitions * FLOAT)?,
            partial_softmax: self
                .scratch("attention's partial softmax", rows * heads * partitions * 2 * FLOAT)?,
            dim: dim as u32,
            ffn_dim: ffn_dim as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            rotated_pairs: rope_dims as u32 / 2,
            partitions: partitions as u32,
            kv_blocks: capacity.blocks as u32,
        })
    }
}
