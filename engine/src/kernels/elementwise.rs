//! Small operations on each row, which only some families need.

use super::matmul::Norm;
use super::{Kernels, Rows};
use crate::simd::LANES;

/// Values that make a task worth handing to another thread.
const VALUES_PER_TASK: usize = 16 << 10;

impl Kernels {
    /// Calls `change` with the number and the values of each of the first `count` rows.
    pub fn each_row(&mut self, rows: &mut Rows, count: usize, change: impl Fn(usize, &mut [f32]) + Sync) {
        let (stride, width, rows_per_task) = (rows.stride, rows.width, VALUES_PER_TASK.div_ceil(rows.width));
        self.pool.run_chunks(&mut rows.data[..count * stride], rows_per_task * stride, |task, chunk| {
            for (index, row) in (task * rows_per_task..).zip(chunk.chunks_mut(stride)) {
                change(index, &mut row.as_flattened_mut()[..width]);
            }
        });
    }

    /// An RMS norm on each head of each row, with the same `weights` for all, if there are any.
    pub fn normalize_heads(
        &mut self,
        rows: &mut Rows,
        count: usize,
        head_dim: usize,
        weights: Option<&[f32]>,
        epsilon: f32,
    ) {
        self.each_row(rows, count, |_, row| {
            for head in row.chunks_mut(head_dim) {
                let scale = inverse_rms(head, epsilon);
                match weights {
                    Some(weights) => {
                        head.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight)
                    }
                    None => head.iter_mut().for_each(|value| *value *= scale),
                }
            }
        });
    }

    /// Gives each row a mean of 0 and a variance of 1, and then the norm's weights and `bias`.
    pub fn layer_norm(&mut self, rows: &mut Rows, count: usize, norm: Norm, bias: &[f32]) {
        self.each_row(rows, count, |_, row| {
            let mean = sum_of(row, |value| value) / row.len() as f32;
            row.iter_mut().for_each(|value| *value -= mean);
            let scale = inverse_rms(row, norm.epsilon);
            for ((value, weight), bias) in row.iter_mut().zip(norm.weights.as_flattened()).zip(bias) {
                *value = *value * scale * weight + bias;
            }
        });
    }

    /// Multiplies each value by the one that is `offset` columns further on in the same row of `factors`.
    pub fn multiply_rows(&mut self, rows: &mut Rows, count: usize, factors: &Rows, offset: usize) {
        self.each_row(rows, count, |index, row| {
            row.iter_mut().zip(&factors.row(index)[offset..]).for_each(|(value, factor)| *value *= factor);
        });
    }

    /// `out += scale * norm(source)`, for the first `count` rows.
    pub fn add_rows(&mut self, source: &Rows, count: usize, norm: Option<Norm>, scale: f32, out: &mut Rows) {
        self.each_row(out, count, |index, row| {
            let pairs = row.iter_mut().zip(source.row(index));
            let Some(norm) = norm else { return pairs.for_each(|(sum, value)| *sum += scale * value) };
            let scale = scale * inverse_rms(source.row(index), norm.epsilon);
            pairs
                .zip(norm.weights.as_flattened())
                .for_each(|((sum, value), weight)| *sum += scale * value * weight);
        });
    }
}

/// It is summed in lanes, so that the compiler can use vectors.
fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (mut sums, (whole, rest)) = ([0.0; LANES], values.as_chunks::<LANES>());
    let mut add = |lanes: &[f32]| sums.iter_mut().zip(lanes).for_each(|(sum, value)| *sum += term(*value));
    whole.iter().for_each(|lanes| add(lanes));
    add(rest);
    sums.iter().sum()
}

fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    (sum_of(values, |value| value * value) / values.len() as f32 + epsilon).sqrt().recip()
}
