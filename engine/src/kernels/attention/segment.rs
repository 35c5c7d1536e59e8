//! Attention of up to six queries over one segment of a sequence's history, and merging the results.
//!
//! Segments begin at fixed positions and each has its own softmax, so a query's result is the same
//! whether one thread folds its segments as it goes or several compute them side by side.

use super::cache::{Cell, Pairs, Scales};
use crate::blocks::BLOCK_TOKENS;
use crate::kernels::TILE;
use crate::kernels::math::{exp2, step};
use crate::kernels::simd::{LANES, Lanes, Simd, prefetch};

pub(super) const SEGMENT_BLOCKS: usize = 4;
pub(super) const SEGMENT: usize = SEGMENT_BLOCKS * BLOCK_TOKENS;
const BLOCK_VECTORS: usize = BLOCK_TOKENS / LANES;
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
pub(super) struct Queries<'a> {
    pub heads: &'a [Query],
    /// By pair of dimensions, then query.
    pub pairs: &'a [[i32; TILE]],
}

/// One block of one head.
#[derive(Clone, Copy)]
pub(super) struct Page<'a, C> {
    scales: &'a Scales,
    cells: &'a [Pairs<C>],
}

impl<'a, C: Cell> Page<'a, C> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        let (scales, cells) = bytes.split_at(size_of::<Scales>());
        Self { scales: bytemuck::from_bytes(scales), cells: bytemuck::cast_slice(cells) }
    }
}

pub(super) struct Segment<'a, C> {
    /// The position of its first token.
    pub start: usize,
    pub keys: [Page<'a, C>; SEGMENT_BLOCKS],
    pub values: [Page<'a, C>; SEGMENT_BLOCKS],
    /// The next segment's keys, if this pass is the first over memory and should fetch ahead.
    pub next_keys: Option<[Page<'a, C>; SEGMENT_BLOCKS]>,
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

// A query's result over some tokens is a record of vectors: the weighted sum of values, the softmax's
// denominator spread over the lanes, and in every lane the score that both are relative to.
pub(super) const RECORD_EXTRA: usize = 2;

#[inline(always)]
pub(super) fn clear(record: &mut [Lanes]) {
    record.fill([0.0; LANES]);
    record[record.len() - 1] = [f32::MIN; LANES];
}

#[inline(always)]
pub(super) fn merge<S: Simd>(s: S, record: &mut [Lanes], other: &[Lanes]) {
    let ([sums @ .., top], [other_sums @ .., other_top]) = (record, other) else { unreachable!() };
    let highest = s.max(s.load(top), s.load(other_top));
    let (keep, take) = (exp2(s, s.sub(s.load(top), highest)), exp2(s, s.sub(s.load(other_top), highest)));
    for (sum, other) in sums.iter_mut().zip(other_sums) {
        *sum = s.store(s.mul_add(s.load(other), take, s.mul(s.load(sum), keep)));
    }
    *top = s.store(highest);
}

/// Divides a record by its denominator, into a head of the output.
#[inline(always)]
pub(super) fn finish<S: Simd>(s: S, record: &[Lanes], out: &mut [f32]) {
    let [sums @ .., total, _] = record else { unreachable!() };
    let inverse = s.sum_lanes(s.load(total)).recip();
    for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
        *out = sum * inverse;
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
    let tokens = (queries.heads[N - 1].end - segment.start).min(SEGMENT);
    for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
        if S::WIDE {
            score::<S, C, 4, N>(s, queries, segment, block, 0, work);
        } else if N <= TILE / 2 {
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
        let Query { scale, start, end } = queries.heads[index];
        let own = start.saturating_sub(segment.start)..end.saturating_sub(segment.start).min(SEGMENT);
        let weights = &mut work.weights[index][..tokens.div_ceil(LANES)];
        steps[index] = softmax(s, &mut work.scores[index], own, scale, segment, weights, record);
    }

    let mut first = 0;
    while first < vectors {
        let mix = Mix { segment, work, tokens, steps, vectors, first };
        first += match vectors - first {
            4.. if S::WIDE => mix.run::<S, 4>(s, records),
            2.. if S::WIDE || N <= TILE / 2 => mix.run::<S, 2>(s, records),
            _ => mix.run::<S, 1>(s, records),
        };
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
    let mut ahead = segment.values[block].cells.as_ptr().wrapping_add(first * queries.pairs.len());
    if let Some(next_keys) = segment.next_keys.as_ref().filter(|_| first == 0) {
        for vector in 0..BLOCK_VECTORS {
            prefetch(segment.values[block].scales[vector].as_ptr().cast());
            prefetch(next_keys[block].scales[vector].as_ptr().cast());
        }
    }
    for (keys, pairs) in page.cells.as_chunks::<BLOCK_VECTORS>().0.iter().zip(queries.pairs) {
        if segment.next_keys.is_some() {
            fetch::<C, W>(&mut ahead);
        }
        let mut loaded = [s.splat_int(0); W];
        for w in 0..W {
            loaded[w] = C::load(s, &keys[first + w]);
        }
        for query in 0..N {
            let pair = s.splat_int(pairs[query]);
            for w in 0..W {
                dots[query][w] = s.dot_pairs(dots[query][w], loaded[w], pair);
            }
        }
    }
    for w in 0..W {
        let scales = s.load(&page.scales[first + w]);
        for query in 0..N {
            work.scores[query][block * BLOCK_VECTORS + first + w] =
                s.store(s.mul(s.to_float(dots[query][w]), scales));
        }
    }
}

#[inline(always)]
fn fetch<C, const W: usize>(ahead: &mut *const Pairs<C>) {
    for w in 0..W {
        prefetch(ahead.wrapping_add(w).cast());
    }
    *ahead = ahead.wrapping_add(W);
}

/// Turns the scores of `visible` tokens into integer weights that include the values' scales, and zeroes the
/// other weights. Fills in the record's denominator and top score, and returns the weights' step.
#[inline(always)]
fn softmax<S: Simd, C: Cell>(
    s: S,
    scores: &mut [Lanes; SEGMENT / LANES],
    visible: std::ops::Range<usize>,
    scale: f32,
    segment: &Segment<C>,
    weights: &mut [[i16; LANES]],
    record: &mut [Lanes],
) -> f32 {
    let (hidden, tokens) = if visible.is_empty() { (0, 0) } else { (visible.start, visible.end) };
    let scores = &mut scores[..tokens.div_ceil(LANES)];
    scores.as_flattened_mut()[..hidden].fill(f32::NEG_INFINITY);
    scores.as_flattened_mut()[tokens..].fill(f32::NEG_INFINITY);
    let mut top = s.splat(f32::MIN);
    for lanes in &*scores {
        top = s.max(top, s.load(lanes));
    }
    let top = if tokens == 0 { f32::MIN } else { s.max_lane(top) * scale };

    let (mut total, mut largest) = (s.splat(0.0), s.splat(0.0));
    for (vector, lanes) in scores.iter_mut().enumerate() {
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
        const PAIRS: usize = BLOCK_TOKENS / 2;
        let Self { segment, vectors, first, .. } = *self;
        let weights: &[[[[i16; 2]; PAIRS]; SEGMENT_BLOCKS]; TILE] = bytemuck::cast_ref(&self.work.weights);
        let mut sums = [[s.splat_int(0); W]; N];
        for block in 0..self.tokens.div_ceil(BLOCK_TOKENS).min(SEGMENT_BLOCKS) {
            let pairs = (self.tokens - block * BLOCK_TOKENS).div_ceil(2).min(PAIRS);
            let mut ahead = match &segment.next_keys {
                Some(pages) => pages[block].cells.as_ptr().wrapping_add(first * PAIRS),
                None => std::ptr::null(),
            };
            for (pair, values) in (0..pairs).zip(segment.values[block].cells.chunks_exact(vectors)) {
                if segment.next_keys.is_some() {
                    fetch::<C, W>(&mut ahead);
                }
                let values = &values[first..first + W];
                let mut loaded = [s.splat_int(0); W];
                for w in 0..W {
                    loaded[w] = C::load(s, &values[w]);
                }
                for query in 0..N {
                    let weight = s.splat_int(bytemuck::cast(weights[query][block][pair]));
                    for w in 0..W {
                        sums[query][w] = s.dot_pairs(sums[query][w], loaded[w], weight);
                    }
                }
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
