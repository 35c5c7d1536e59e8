//! Attention of up to six queries over one segment of a sequence's history.
//!
//! Segments begin at fixed positions and each has its own softmax, so a query's result is the same
//! whether one thread folds its segments as it goes or several compute them side by side.

use std::array::from_fn;
use std::ops::Range;

use super::cache::{Cell, Pairs};
use super::pages::{BLOCK_VECTORS, SEGMENT, SEGMENT_BLOCKS, Segment};
use super::record::RECORD_EXTRA;
use crate::capacity::BLOCK_TOKENS;
use crate::kernels::math::{exp2, step};
use crate::kernels::{TILE, unrolled};
use crate::simd::{Kernel, LANES, Lanes, Simd};

/// 256 tokens × 4,095 × 2,047 is just below 2³¹.
const WEIGHT_LIMIT: f32 = 4095.0;

/// One head of one row.
#[derive(Clone, Copy, Default)]
pub(super) struct Query {
    /// Turns a dot product into a score in powers of two.
    pub scale: f32,
    /// It attends to the tokens between these.
    pub start: usize,
    pub end: usize,
}

/// Up to [`TILE`] queries.
#[derive(Clone)]
pub(super) struct Queries<'a> {
    pub heads: &'a [Query],
    /// By pair of dimensions, then query.
    pub pairs: &'a [[i32; TILE]],
}

#[repr(align(64))]
pub(super) struct Workspace {
    scores: [[Lanes; SEGMENT / LANES]; TILE],
    weights: [[[i16; LANES]; SEGMENT / LANES]; TILE],
}

impl Workspace {
    #[inline(always)]
    pub fn new() -> Self {
        Self { scores: [[[0.0; _]; _]; _], weights: [[[0; _]; _]; _] }
    }
}

/// Writes a record for each of `N` queries, in order of position. One that sees none of the segment
/// gets a cleared record.
#[inline(always)]
pub(super) fn attend<S: Simd, C: Cell, const N: usize>(
    s: S,
    queries: &Queries,
    segment: &Segment<C>,
    work: &mut Workspace,
    records: &mut [Lanes],
) {
    s.run(Attend::<C, N> { queries, segment, work, records });
}

struct Attend<'a, C, const N: usize> {
    queries: &'a Queries<'a>,
    segment: &'a Segment<'a, C>,
    work: &'a mut Workspace,
    records: &'a mut [Lanes],
}

impl<C: Cell, const N: usize> Kernel for Attend<'_, C, N> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // The compiler can tell that no store changes these copies.
        let (queries, segment) = (&self.queries.clone(), &self.segment.clone());
        let Self { work, records, .. } = self;
        let tokens = (queries.heads[N - 1].end - segment.start).min(SEGMENT);
        for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
            if S::WIDE {
                score::<S, C, 4, N>(s, queries, segment, block, 0, work);
            } else if const { N <= TILE / 2 } {
                for first in [0, 2] {
                    score::<S, C, 2, N>(s, queries, segment, block, first, work);
                }
            } else {
                for first in 0..BLOCK_VECTORS {
                    score::<S, C, 1, N>(s, queries, segment, block, first, work);
                }
            }
        }

        let vectors = queries.pairs.len() * 2 / LANES;
        let mut steps = [0.0; N];
        for (index, record) in records.chunks_exact_mut(vectors + RECORD_EXTRA).take(N).enumerate() {
            let weights = &mut work.weights[index][..tokens.div_ceil(LANES)];
            steps[index] =
                softmax::<S, C, N>(s, queries, index, segment, &mut work.scores[index], weights, record);
        }

        let mut first = 0;
        while first < vectors {
            let mix = Mix { segment, work, tokens, steps, vectors, first };
            first += match vectors - first {
                4.. if S::WIDE => mix.run::<S, 4>(s, records),
                2.. if const { S::WIDE || N <= TILE / 2 } => mix.run::<S, 2>(s, records),
                _ => mix.run::<S, 1>(s, records),
            };
        }
    }
}

/// Dot products of the queries with `W` vectors of a block's keys.
#[inline(always)]
fn score<S: Simd, C: Cell, const W: usize, const N: usize>(
    s: S,
    queries: &Queries,
    segment: &Segment<C>,
    block: usize,
    first: usize,
    work: &mut Workspace,
) {
    let page = segment.keys[block];
    let mut dots = [[s.splat_int(0); W]; N];
    let mut turn = (block * BLOCK_VECTORS + first) * queries.pairs.len() / 4;
    if first == 0 {
        segment.fetch_scales(block);
    }
    let keys = page.cells.as_chunks::<BLOCK_VECTORS>().0.as_chunks::<4>().0;
    for (keys, pairs) in keys.iter().zip(queries.pairs.as_chunks::<4>().0) {
        segment.fetch_while_scoring(turn, W);
        turn += W;
        unrolled!(S, pair in 0..4 {
            add_products(s, &mut dots, from_fn(|w| &keys[pair][first + w]), from_fn(|query| &pairs[pair][query]));
        });
    }
    for w in 0..W {
        let scales = s.load(&page.scales[first + w]);
        for query in 0..N {
            work.scores[query][block * BLOCK_VECTORS + first + w] =
                s.store(s.mul(s.to_float(dots[query][w]), scales));
        }
    }
}

/// Adds the products of `W` vectors of cells with a pair of each query.
#[inline(always)]
fn add_products<S: Simd, C: Cell, const W: usize, const N: usize>(
    s: S,
    sums: &mut [[S::I; W]; N],
    cells: [&Pairs<C>; W],
    pairs: [&i32; N],
) {
    let mut loaded = [s.splat_int(0); W];
    for w in 0..W {
        loaded[w] = C::load(s, cells[w]);
    }
    for query in 0..N {
        let pair = s.splat_int(*pairs[query]);
        for w in 0..W {
            sums[query][w] = s.dot_pairs(sums[query][w], loaded[w], pair);
        }
    }
}

/// Only a query's first and last segments need this, so it is kept out of the loop over the others.
#[inline(never)]
fn hide_all_but(visible: Range<usize>, scores: &mut [f32]) {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
}

/// Turns the scores that one query sees into integer weights that include the values' scales, and zeroes the
/// other weights. Fills in the record's denominator and top score, and returns the weights' step.
#[inline(always)]
fn softmax<S: Simd, C: Cell, const N: usize>(
    s: S,
    queries: &Queries,
    index: usize,
    segment: &Segment<C>,
    scores: &mut [Lanes; SEGMENT / LANES],
    weights: &mut [[i16; LANES]],
    record: &mut [Lanes],
) -> f32 {
    let Query { scale, start, end } = queries.heads[index];
    let visible = start.saturating_sub(segment.start)..end.saturating_sub(segment.start).min(SEGMENT);
    let (hidden, tokens) = if visible.is_empty() { (0, 0) } else { (visible.start, visible.end) };
    let blocks = &mut scores.as_chunks_mut::<BLOCK_VECTORS>().0[..tokens.div_ceil(BLOCK_TOKENS)];
    if tokens - hidden < SEGMENT {
        hide_all_but(hidden..tokens, blocks.as_flattened_mut().as_flattened_mut());
    }
    let mut top = s.splat(f32::MIN);
    for [a, b, c, d] in &*blocks {
        top = s.max(top, s.max(s.max(s.load(a), s.load(b)), s.max(s.load(c), s.load(d))));
    }
    let scores = &mut scores[..tokens.div_ceil(LANES)];
    let top = if tokens == 0 { f32::MIN } else { s.max_lane(top) * scale };

    let (mut total, mut largest) = (s.splat(0.0), s.splat(0.0));
    for (vector, lanes) in scores.iter_mut().enumerate() {
        segment.fetch_while_weighing(index * SEGMENT / LANES + vector, N * SEGMENT / LANES);
        let probability = exp2(s, s.mul_add(s.load(lanes), s.splat(scale), s.splat(-top)));
        let value_scales = &segment.values[vector / BLOCK_VECTORS].scales[vector % BLOCK_VECTORS];
        let weight = s.mul(probability, s.load(value_scales));
        (total, largest) = (s.add(total, probability), s.max(largest, weight));
        *lanes = s.store(weight);
    }
    let step = step(s.max_lane(largest), WEIGHT_LIMIT);
    let (used, unused) = weights.split_at_mut(scores.len());
    for (weights, lanes) in used.iter_mut().zip(&*scores) {
        *weights = s.round_i16(s.mul(s.load(lanes), s.splat(step.recip())));
    }
    unused.fill([0; LANES]);

    let [.., record_total, record_top] = record else { unreachable!() };
    (*record_total, *record_top) = (s.store(total), [top; LANES]);
    step
}

/// The weighted sum of a segment's values, for the vectors of dimensions from `first` on.
struct Mix<'a, C, const N: usize> {
    segment: &'a Segment<'a, C>,
    work: &'a Workspace,
    tokens: usize,
    steps: [f32; N],
    vectors: usize,
    first: usize,
}

impl<C: Cell, const N: usize> Mix<'_, C, N> {
    /// Does `W` vectors, and returns `W`.
    #[inline(always)]
    fn run<S: Simd, const W: usize>(&self, s: S, records: &mut [Lanes]) -> usize {
        /// Eight tokens are four pairs.
        const EIGHTS: usize = BLOCK_TOKENS / 8;
        let Self { segment, vectors, first, .. } = *self;
        let weights: &[[[[i32; 4]; EIGHTS]; SEGMENT_BLOCKS]; TILE] = bytemuck::cast_ref(&self.work.weights);
        let mut sums = [[s.splat_int(0); W]; N];
        let mut turn = first * SEGMENT / 8;
        for block in 0..self.tokens.div_ceil(BLOCK_TOKENS).min(SEGMENT_BLOCKS) {
            let values =
                &segment.values[block].cells.as_chunks::<4>().0.as_chunks::<EIGHTS>().0[first..][..W];
            // Past the last token the weights are zero.
            for eight in 0..(self.tokens - block * BLOCK_TOKENS).div_ceil(8).min(EIGHTS) {
                segment.fetch_while_mixing(turn, W);
                turn += W;
                unrolled!(S, pair in 0..4 {
                    let weights = from_fn(|query| &weights[query][block][eight][pair]);
                    add_products(s, &mut sums, from_fn(|w| &values[w][eight][pair]), weights);
                });
            }
        }
        let records = &mut records[..N * (vectors + RECORD_EXTRA)];
        for query in 0..N {
            let record = &mut records[query * (vectors + RECORD_EXTRA) + first..][..W];
            for w in 0..W {
                record[w] = s.store(s.mul(s.to_float(sums[query][w]), s.splat(self.steps[query])));
            }
        }
        W
    }
}
