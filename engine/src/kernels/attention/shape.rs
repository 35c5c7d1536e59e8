//! The sizes of a layer's heads, and how they are cut into tasks.

use std::f32::consts::LOG2_E;

use plateau_models::limits::MAX_HEAD_DIM;
use plateau_models::{Attention, Config, RopeScaling};

use super::record::RECORD_EXTRA;
use crate::kernels::TILE;
use crate::simd::{LANES, Lanes, prefetch};

/// Queries that share a pass over memory. Their records stay in the first-level cache.
pub(super) const QUERIES_PER_TASK: usize = 8 * TILE;
const MAX_HEAD_VECTORS: usize = MAX_HEAD_DIM / LANES;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub kv_heads: usize,
    pub group: usize,
    pub head_dim: usize,
    /// Vectors in a head, which is padded with zeros to fill them.
    pub vectors: usize,
    /// Dot products are multiplied by the one and divided by the other.
    scale: f32,
    divisor: f32,
    scaling: Option<RopeScaling>,
}

impl Shape {
    pub fn of(config: &Config, attention: Attention) -> Self {
        let Attention { kv_heads, head_dim, .. } = attention;
        Self {
            kv_heads,
            group: attention.group(),
            head_dim,
            vectors: head_dim.div_ceil(LANES),
            scale: config.scales.attention.unwrap_or(1.0),
            divisor: config.scales.attention.map_or((head_dim as f32).sqrt(), |_| 1.0),
            scaling: config.rope.scaling,
        }
    }

    /// What turns the dot products of a query with this step into scores, in powers of two.
    #[inline(always)]
    pub fn score_scale(&self, step: f32, position: usize) -> f32 {
        let warmth = match self.scaling {
            Some(RopeScaling { temperature, first_context, .. }) if temperature != 0.0 => {
                1.0 + temperature * ((position / first_context) as f32).ln_1p()
            }
            _ => 1.0,
        };
        warmth * (step * LOG2_E * self.scale / self.divisor)
    }

    /// Asks for one head of a row. After a product the rows are in other cores' caches, too far apart for a CPU to foresee.
    #[inline(always)]
    pub fn fetch_head(&self, row: &[f32], head: usize) {
        for vector in 0..self.vectors {
            prefetch(row.as_ptr().wrapping_add(head * self.head_dim + vector * LANES).cast());
        }
    }

    pub fn record(&self) -> usize {
        self.vectors + RECORD_EXTRA
    }

    pub fn rows_per_task(&self) -> usize {
        (QUERIES_PER_TASK / self.group).max(1)
    }

    pub fn queries_per_task(&self) -> usize {
        (self.rows_per_task() * self.group).next_multiple_of(TILE)
    }
}

/// Room on the stack for one padded head.
#[repr(align(64))]
pub(super) struct Head([Lanes; MAX_HEAD_VECTORS], Shape);

impl Head {
    #[inline(always)]
    pub fn new(shape: Shape) -> Self {
        Self([[0.0; _]; _], shape)
    }

    #[inline(always)]
    pub fn read(&mut self, row: &[f32], head: usize) -> &mut [Lanes] {
        let Shape { head_dim, vectors, .. } = self.1;
        self.0.as_flattened_mut()[..head_dim].copy_from_slice(&row[head * head_dim..][..head_dim]);
        &mut self.0[..vectors]
    }
}
