//! A query's result over some tokens, as a record of vectors: the weighted sum of values, the softmax's
//! denominator spread over the lanes, and in every lane the score that both are relative to.

use std::f32::consts::LOG2_E;

use crate::kernels::math::exp2;
use crate::simd::{LANES, Lanes, Simd};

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

/// Divides a record by its denominator, which includes the score of a `sink`, into a head of the output.
#[inline(always)]
pub(super) fn finish<S: Simd>(s: S, record: &[Lanes], sink: Option<f32>, out: &mut [f32]) {
    let [sums @ .., total, top] = record else { unreachable!() };
    let of_sink = sink.map_or(0.0, |score| (score * LOG2_E - top[0]).exp2());
    let inverse = (s.sum_lanes(s.load(total)) + of_sink).recip();
    for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
        *out = sum * inverse;
    }
}
