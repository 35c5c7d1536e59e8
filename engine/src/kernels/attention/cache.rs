//! The storage of the KV cache, and writing a batch's keys and values into it.
//!
//! Keys and values are integers with a scale for each token and head, in the layouts that the attention
//! kernel loads. One head's blocks are adjacent, so a sequence's history is mostly one stream.

use bytemuck::Pod;
use plateau_models::Config;

use super::rope::Rotations;
use super::shape::{Head, Shape};
use crate::batch::{Batch, KvLayer};
use crate::capacity::{BLOCK_TOKENS, BlockId};
use crate::error::Result;
use crate::footprint::Purpose;
use crate::kernels::math::{largest_magnitude, step, sum_of_squares};
use crate::kernels::{Kernels, Rows};
use crate::kv_type::{KvGroup, KvType};
use crate::memory::{Buffer, Memory, touch};
use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::threads::Disjoint;

/// Sixteen tokens' keys share cache lines, so one task writes them all.
const ROWS_PER_TASK: usize = LANES;
const HEADS_PER_TASK: usize = 3;

/// An element of the cache.
pub(super) trait Cell: Pod + Send {
    /// The largest stored value. The kernel's 32-bit sums allow no more than 12 bits.
    const VALUE_LIMIT: f32;

    fn key_step<S: Simd>(s: S, key: &[Lanes]) -> f32;
    fn round<S: Simd>(s: S, vector: S::F) -> [Self; LANES];
    fn load<S: Simd>(s: S, pairs: &Pairs<Self>) -> S::I;
}

/// A vector's worth of cells: two for each lane.
pub(super) type Pairs<C> = [[C; 2]; LANES];

/// The step that gives a head a length of 2¹⁵, so that no dot product of two can overflow.
#[inline(always)]
pub(super) fn step_by_length<S: Simd>(s: S, head: &[Lanes]) -> f32 {
    step(sum_of_squares(s, head).sqrt(), f32::from(i16::MAX))
}

impl Cell for i16 {
    const VALUE_LIMIT: f32 = 2047.0;

    #[inline(always)]
    fn key_step<S: Simd>(s: S, key: &[Lanes]) -> f32 {
        step_by_length(s, key)
    }

    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::F) -> [Self; LANES] {
        s.round_i16(vector)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, pairs: &Pairs<Self>) -> S::I {
        s.load_bytes(bytemuck::cast_ref(pairs))
    }
}

impl Cell for i8 {
    const VALUE_LIMIT: f32 = 127.0;

    #[inline(always)]
    fn key_step<S: Simd>(s: S, key: &[Lanes]) -> f32 {
        step(largest_magnitude(s, key), Self::VALUE_LIMIT)
    }

    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::F) -> [Self; LANES] {
        s.round_i8(vector)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, pairs: &Pairs<Self>) -> S::I {
        s.widen(bytemuck::cast_ref(pairs))
    }
}

/// The scales of one page: a vector for each sixteen tokens.
pub(super) type Scales = [Lanes; BLOCK_TOKENS / LANES];

/// Keys or values. A page is one block of one head of one layer: its scales, then its cells.
/// Keys go by pair of dimensions, then token; values by sixteen dimensions, pair of tokens, then dimension.
pub(crate) struct KvCache {
    pub(super) keys: Buffer<u8>,
    pub(super) values: Buffer<u8>,
    pub(super) geometry: Geometry,
    pub(super) kind: KvType,
    block_bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub shape: Shape,
    blocks: usize,
    pub page_bytes: usize,
}

impl Geometry {
    #[inline(always)]
    pub fn page_start(&self, layer: usize, head: usize, block: BlockId) -> usize {
        assert!(block.index() < self.blocks);
        ((layer * self.shape.kv_heads + head) * self.blocks + block.index()) * self.page_bytes
    }
}

impl KvCache {
    pub fn new(
        memory: &mut Memory,
        config: &Config,
        KvGroup { attention, layers }: KvGroup,
        blocks: usize,
        kind: KvType,
    ) -> Result<Self> {
        let shape = Shape::of(config, attention);
        let page_bytes = size_of::<Scales>() + BLOCK_TOKENS * shape.vectors * LANES * kind.element_bytes();
        let [keys, values] = if attention.window.is_some() {
            ["keys in windows", "values in windows"]
        } else {
            ["keys", "values"]
        };
        let size = layers * shape.kv_heads * blocks * page_bytes;
        Ok(Self {
            keys: memory.untouched(keys, Purpose::KvCache, size)?,
            values: memory.untouched(values, Purpose::KvCache, size)?,
            geometry: Geometry { shape, blocks, page_bytes },
            kind,
            block_bytes: 2 * layers * shape.kv_heads * page_bytes,
        })
    }

    /// One block's keys and values in all layers, with their scales.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub fn pages_of(&mut self, block: BlockId) -> impl Iterator<Item = &mut [u8]> {
        let Geometry { blocks, page_bytes, .. } = self.geometry;
        let heads = self
            .keys
            .chunks_exact_mut(blocks * page_bytes)
            .chain(self.values.chunks_exact_mut(blocks * page_bytes));
        heads.map(move |head| &mut head[block.index() * page_bytes..][..page_bytes])
    }
}

impl Kernels {
    /// Has each thread touch the heads of each layer that it is first in line to attend with.
    pub fn make_resident(&mut self, cache: &mut KvCache) {
        let head = cache.geometry.blocks * cache.geometry.page_bytes;
        let layer = (head * cache.geometry.shape.kv_heads).max(1);
        for layer in cache.keys.chunks_mut(layer).chain(cache.values.chunks_mut(layer)) {
            self.pool.run_chunks(layer, head.div_ceil(self.pool.threads()), |_, part| touch(part));
        }
    }

    /// Rotates the batch's keys, and writes them and its values to their sequences' blocks.
    pub fn store_kv(
        &mut self,
        batch: &Batch,
        layer: KvLayer,
        new: [&Rows; 2],
        rotations: Option<&Rotations>,
        cache: &mut KvCache,
    ) {
        let pages = [Disjoint::new(&mut cache.keys), Disjoint::new(&mut cache.values)];
        let (cpu, geometry, kind) = (self.cpu, cache.geometry, cache.kind);
        let heads = geometry.shape.kv_heads;
        // One head of one row is too little work to share out.
        let heads_per_task = HEADS_PER_TASK.div_ceil(batch.rows.len());
        let head_shares = heads.div_ceil(heads_per_task);
        let row_shares = batch.rows.len().div_ceil(ROWS_PER_TASK);
        self.pool.run(head_shares * row_shares, |task, _| {
            let (head, first) = (task / row_shares, task % row_shares * ROWS_PER_TASK);
            let heads = head * heads_per_task..heads.min((head + 1) * heads_per_task);
            let rows = first..batch.rows.len().min(first + ROWS_PER_TASK);
            cpu.run(Store { batch, layer, heads, rows, new, rotations, pages: &pages, geometry, kind });
        });
    }
}

struct Store<'a> {
    batch: &'a Batch,
    layer: KvLayer,
    heads: std::ops::Range<usize>,
    rows: std::ops::Range<usize>,
    new: [&'a Rows; 2],
    rotations: Option<&'a Rotations>,
    pages: &'a [Disjoint<'a, u8>; 2],
    geometry: Geometry,
    kind: KvType,
}

impl Kernel for Store<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.kind {
            KvType::I16 => self.store::<S, i16>(s),
            KvType::Q8 => self.store::<S, i8>(s),
        }
    }
}

impl Store<'_> {
    #[inline(always)]
    fn store<S: Simd, C: Cell>(&self, s: S) {
        let shape = self.geometry.shape;
        let mut buffer = Head::new(shape);
        for head in self.heads.clone() {
            for index in self.rows.clone() {
                shape.fetch_head(self.new[0].row(index), head);
                shape.fetch_head(self.new[1].row(index), head);
            }
            for index in self.rows.clone() {
                let row = &self.batch.rows[index];
                let (block, slot) = (
                    self.batch.table(row, self.layer)[row.position / BLOCK_TOKENS],
                    row.position % BLOCK_TOKENS,
                );
                let page = self.geometry.page_start(self.layer.place, head, block);
                let cells = page + size_of::<Scales>();

                let key = buffer.read(self.new[0].row(index), head);
                if let Some(rotations) = self.rotations {
                    rotations.apply(index, key);
                }
                let scale = C::key_step(s, key);
                self.write(0, page, slot, scale);
                for (vector, lanes) in key.iter().enumerate() {
                    let quants = C::round(s, s.mul(s.load(lanes), s.splat(scale.recip())));
                    for (pair, quants) in quants.as_chunks::<2>().0.iter().enumerate() {
                        self.write(0, cells, (vector * LANES / 2 + pair) * BLOCK_TOKENS + slot, *quants);
                    }
                }

                let value = buffer.read(self.new[1].row(index), head);
                let scale = step(largest_magnitude(s, value), C::VALUE_LIMIT);
                self.write(1, page, slot, scale);
                for (vector, lanes) in value.iter().enumerate() {
                    let quants = C::round(s, s.mul(s.load(lanes), s.splat(scale.recip())));
                    for (lane, quant) in quants.into_iter().enumerate() {
                        self.write(
                            1,
                            cells,
                            ((vector * BLOCK_TOKENS / 2 + slot / 2) * LANES + lane) * 2 + slot % 2,
                            quant,
                        );
                    }
                }
            }
        }
    }

    /// Sets element `index` of the array of `T` that begins at byte `start` of the keys (0) or values (1).
    #[inline(always)]
    fn write<T: Pod>(&self, which: usize, start: usize, index: usize, value: T) {
        let at = start + index * size_of::<T>();
        // SAFETY: the place belongs to one token and head. A batch has each position of a sequence once,
        // and sequences share only full blocks, which nobody writes.
        unsafe { self.pages[which].slice(at..at + size_of::<T>()) }
            .copy_from_slice(bytemuck::bytes_of(&value));
    }
}
