//! Grouped-query attention over the block cache.
//!
//! A task is one KV head for a few consecutive rows of a sequence, so keys and values are read once for
//! all the query heads that share them. When a decode step has too few of those to occupy the threads,
//! a task is one segment of that history instead.

mod cache;
mod pages;
mod record;
mod rope;
mod segment;
mod shape;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use cache::KvCache;
use cache::{Cell, step_by_length};
use pages::{Page, SEGMENT, SEGMENT_BLOCKS, Segment};
use plateau_models::Config;
pub(crate) use rope::Rotations;
use segment::{Queries, Query, Workspace, attend};
use shape::{Head, QUERIES_PER_TASK, Shape};

use super::ahead::Order;
use super::{Kernels, Rows, TASKS_PER_THREAD, TILE, with_tile_rows};
use crate::batch::{Batch, KvLayer};
use crate::error::Result;
use crate::kv_type::KvType;
use crate::memory::{Buffer, Memory};
use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::threads::Disjoint;

pub(crate) struct AttentionScratch {
    /// For each thread: the encoded queries of its task, and their records with a tile to spare.
    pairs: Buffer<[i32; TILE]>,
    records: Buffer<Lanes>,
    /// The records of split tasks, by row, head, segment and query.
    partials: Buffer<Lanes>,
    /// The rows of each task.
    runs: Vec<Range<usize>>,
}

impl AttentionScratch {
    /// For batches of up to `rows` rows of up to `sequences` sequences of up to `longest` tokens.
    pub fn new(
        memory: &mut Memory,
        config: &Config,
        [rows, sequences, longest]: [usize; 3],
        [threads, width]: [usize; 2],
    ) -> Result<Self> {
        let shapes = config.attention_layers().map(|attention| Shape::of(config, attention));
        let most = |size: &dyn Fn(Shape) -> usize| shapes.clone().map(size).max().unwrap_or(0);
        let pairs = most(&|shape| shape.queries_per_task() / TILE * shape.vectors * LANES / 2);
        let records = most(&|shape| (shape.queries_per_task() + TILE) * shape.record());
        let partials = most(&|shape| {
            let split_tasks = (sequences * shape.kv_heads).min(split_below(width));
            split_tasks * longest.div_ceil(SEGMENT) * shape.group * shape.record()
        });
        Ok(Self {
            pairs: memory.scratch("encoded queries", threads * pairs)?,
            records: memory.scratch("attention sums", threads * records)?,
            partials: memory.scratch("attention segments", partials)?,
            runs: Vec::with_capacity(rows),
        })
    }
}

fn split_below(threads: usize) -> usize {
    if threads == 1 { 0 } else { TASKS_PER_THREAD * threads }
}

/// What a layer's attention reads.
#[derive(Clone, Copy)]
pub(crate) struct AttentionInputs<'a> {
    pub batch: &'a Batch,
    pub layer: KvLayer,
    pub queries: &'a Rows,
    pub rotations: Option<&'a Rotations>,
    pub cache: &'a KvCache,
    /// For each head, a score that takes part in its softmax and adds nothing to its output. It is empty if there are none.
    pub sinks: &'a [f32],
}

impl Kernels {
    /// Rotates each row's queries and attends to its sequence or its window, in a decoder up to and including itself.
    pub fn attend(&mut self, inputs: AttentionInputs, scratch: &mut AttentionScratch, out: &mut Rows) {
        let (cpu, threads, shape) = (self.cpu, self.pool.threads(), inputs.cache.geometry.shape);
        let AttentionScratch { pairs, records, partials, runs } = scratch;
        let rows = &inputs.batch.rows;
        out.set_width(shape.kv_heads * shape.group * shape.head_dim);
        runs.clear();
        for run in rows.chunk_by(|a, b| a.table == b.table).flat_map(|own| own.chunks(shape.rows_per_task()))
        {
            let first = runs.last().map_or(0, |last| last.end);
            runs.push(first..first + run.len());
        }
        let tasks = runs.len() * shape.kv_heads;
        let segments = (0..rows.len()).map(|row| inputs.end_seen(row).div_ceil(SEGMENT)).max().unwrap_or(0);
        let has_room = tasks * segments * shape.group * shape.record() <= partials.len();
        let split =
            runs.len() == rows.len() && tasks <= split_below(self.pool.width()) && segments > 1 && has_room;
        let parts = if split { segments } else { 1 };

        let (pairs_each, records_each) = (pairs.len() / threads, records.len() / threads);
        let (pairs, records) = (Disjoint::new(pairs), Disjoint::new(records));
        let destination = match split {
            true => Destination::Partials(Disjoint::new(partials)),
            false => Destination::Rows(out.stride * LANES, Disjoint::new(out.data.as_flattened_mut())),
        };
        self.pool.run(tasks * parts, |index, thread| {
            let (task, part) = (index / parts, index % parts);
            // SAFETY: no other task has this thread's share at the same time.
            let (pairs, records) = unsafe {
                (
                    pairs.slice(thread * pairs_each..(thread + 1) * pairs_each),
                    records.slice(thread * records_each..(thread + 1) * records_each),
                )
            };
            let [(head, rows), (next_head, next_rows)] =
                [task, (task + 1) % tasks].map(|task| (task / runs.len(), runs[task % runs.len()].clone()));
            let following = (next_head, next_rows.start);
            let segments = if split { part..part + 1 } else { 0..segments };
            cpu.run(Task {
                inputs,
                index,
                head,
                rows,
                following,
                segments,
                pairs,
                records,
                destination: &destination,
            });
        });
        if split {
            // SAFETY: the job is over, and nothing else uses the first thread's share.
            let record = unsafe { records.slice(0..shape.record()) };
            cpu.run(MergeSplit { inputs, shape, rows: rows.len(), segments, partials, record, out });
        }
    }
}

enum Destination<'a> {
    /// The stride and the elements of the output.
    Rows(usize, Disjoint<'a, f32>),
    Partials(Disjoint<'a, Lanes>),
}

struct Task<'a> {
    inputs: AttentionInputs<'a>,
    index: usize,
    head: usize,
    rows: Range<usize>,
    /// The head and first row that this thread will probably have next.
    following: (usize, usize),
    segments: Range<usize>,
    pairs: &'a mut [[i32; TILE]],
    records: &'a mut [Lanes],
    destination: &'a Destination<'a>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.inputs.cache.kind {
            KvType::I16 => self.attend::<S, i16>(s),
            KvType::Q8 => self.attend::<S, i8>(s),
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn attend<S: Simd, C: Cell>(self, s: S) {
        let AttentionInputs { batch, cache, .. } = self.inputs;
        let shape = cache.geometry.shape;
        let (record, tile_pairs) = (shape.record(), shape.vectors * LANES / 2);
        let mut heads = [Query::default(); QUERIES_PER_TASK];
        for row in self.rows.clone() {
            for member in 0..shape.group {
                shape.fetch_head(self.inputs.queries.row(row), self.head * shape.group + member);
            }
        }
        let mut work = Workspace::new();

        // One turn, unless a KV head serves more queries than a task holds.
        let total = self.rows.len() * shape.group;
        for first in (0..total).step_by(QUERIES_PER_TASK) {
            let heads = &mut heads[..QUERIES_PER_TASK.min(total - first)];
            let (latest, sums) = self.records.split_at_mut(TILE * record);
            let sums = &mut sums[..heads.len() * record];
            let mut buffer = Head::new(shape);
            for (index, query) in heads.iter_mut().enumerate() {
                let (row, member) =
                    (self.rows.start + (first + index) / shape.group, (first + index) % shape.group);
                let values = buffer.read(self.inputs.queries.row(row), self.head * shape.group + member);
                if let Some(rotations) = self.inputs.rotations {
                    rotations.apply(row, values);
                }
                let step = encode(s, values, index % TILE, &mut self.pairs[index / TILE * tile_pairs..]);
                *query = Query {
                    scale: shape.score_scale(step, batch.rows[row].position),
                    start: self.inputs.first_seen(row),
                    end: self.inputs.end_seen(row),
                };
                record::clear(&mut sums[index * record..][..record]);
            }

            let last = heads[heads.len() - 1].end.div_ceil(SEGMENT);
            for number in self.segments.start.max(heads[0].start / SEGMENT)..self.segments.end.min(last) {
                let (inputs, own) = (&self.inputs, (self.head, self.rows.start));
                let (next, next_number) = match number + 1 < last {
                    true => (own, number + 1),
                    false => (self.following, inputs.first_seen(self.following.1) / SEGMENT),
                };
                let mut segment = Segment::<C> {
                    start: number * SEGMENT,
                    keys: inputs.pages(&cache.keys, own, number),
                    values: inputs.pages(&cache.values, own, number),
                    next_keys: Some(inputs.pages(&cache.keys, next, next_number)),
                    order: Order::of_this_cpu(),
                };
                for (tile, heads) in heads.chunks(TILE).enumerate() {
                    if heads[heads.len() - 1].end <= segment.start {
                        continue;
                    }
                    let queries = Queries { heads, pairs: &self.pairs[tile * tile_pairs..][..tile_pairs] };
                    with_tile_rows!(heads.len(), attend::<S, C>(s, &queries, &segment, &mut work, latest));
                    segment.next_keys = None;
                    for (index, query) in heads.iter().enumerate() {
                        if query.end > segment.start && query.start < segment.start + SEGMENT {
                            let sum = &mut sums[(tile * TILE + index) * record..][..record];
                            record::merge(s, sum, &latest[index * record..][..record]);
                        }
                    }
                }
            }

            for (index, sum) in sums.chunks_exact(record).enumerate() {
                let (row, member) =
                    (self.rows.start + (first + index) / shape.group, (first + index) % shape.group);
                match self.destination {
                    Destination::Rows(stride, out) => {
                        let head = self.head * shape.group + member;
                        let start = row * stride + head * shape.head_dim;
                        // SAFETY: this task alone has this head of this row.
                        record::finish(s, sum, self.inputs.sink(head), unsafe {
                            out.slice(start..start + shape.head_dim)
                        });
                    }
                    Destination::Partials(partials) => {
                        let start = (self.index * shape.group + member) * record;
                        // SAFETY: the place is derived from this task's index.
                        unsafe { partials.slice(start..start + record) }.copy_from_slice(sum);
                    }
                }
            }
        }
    }
}

/// Rounds a query into place `index` of a tile, and returns its step.
#[inline(always)]
fn encode<S: Simd>(s: S, query: &[Lanes], index: usize, tile: &mut [[i32; TILE]]) -> f32 {
    let step = step_by_length(s, query);
    for (lanes, places) in query.iter().zip(tile.chunks_exact_mut(LANES / 2)) {
        let pairs: [i32; LANES / 2] =
            bytemuck::cast(s.round_i16(s.mul(s.load(lanes), s.splat(step.recip()))));
        for (place, pair) in places.iter_mut().zip(pairs) {
            place[index] = pair;
        }
    }
    step
}

impl AttentionInputs<'_> {
    /// The first position that a row attends to.
    #[inline(always)]
    fn first_seen(&self, row: usize) -> usize {
        (self.batch.rows[row].position + 1).saturating_sub(self.layer.window.unwrap_or(usize::MAX))
    }

    /// The position after the last that a row attends to.
    #[inline(always)]
    fn end_seen(&self, row: usize) -> usize {
        let row = &self.batch.rows[row];
        if self.layer.is_causal { row.position + 1 } else { row.chunk_end }
    }

    #[inline(always)]
    fn sink(&self, head: usize) -> Option<f32> {
        self.sinks.get(head).copied()
    }

    /// Of one segment of the history of a head of a row.
    #[inline(always)]
    fn pages<'a, C: Cell>(
        &self,
        all: &'a [u8],
        (head, row): (usize, usize),
        number: usize,
    ) -> [Page<'a, C>; SEGMENT_BLOCKS] {
        let (table, geometry) = (self.batch.table(&self.batch.rows[row], self.layer), self.cache.geometry);
        std::array::from_fn(|offset| {
            // Past the end the last block stands in, and is not read.
            let block = table[(number * SEGMENT_BLOCKS + offset).min(table.len() - 1)];
            Page::new(&all[geometry.page_start(self.layer.place, head, block)..][..geometry.page_bytes])
        })
    }
}

/// Folds the segments of split tasks in order. Merging into a cleared record, or merging a cleared one
/// in, changes no bit, so this equals what an unsplit task computes.
struct MergeSplit<'a> {
    inputs: AttentionInputs<'a>,
    shape: Shape,
    rows: usize,
    segments: usize,
    partials: &'a [Lanes],
    record: &'a mut [Lanes],
    out: &'a mut Rows,
}

impl Kernel for MergeSplit<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { inputs, shape, rows, segments, partials, record, out } = self;
        for task in 0..shape.kv_heads * rows {
            for member in 0..shape.group {
                record::clear(record);
                for number in 0..segments {
                    let start = ((task * segments + number) * shape.group + member) * record.len();
                    record::merge(s, record, &partials[start..][..shape.record()]);
                }
                let head = task / rows * shape.group + member;
                record::finish(
                    s,
                    record,
                    inputs.sink(head),
                    &mut out.row_mut(task % rows)[head * shape.head_dim..][..shape.head_dim],
                );
            }
        }
    }
}
