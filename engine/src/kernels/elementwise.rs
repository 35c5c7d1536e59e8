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

    /// Adds a bias to each row, and then normalises each of its heads.
    pub fn adjust_heads(
        &mut self,
        rows: &mut Rows,
        count: usize,
        bias: Option<&[f32]>,
        norm: Option<(Norm, usize)>,
    ) {
        if bias.is_some() || norm.is_some() {
            self.each_row(rows, count, |_, row| {
                row.iter_mut().zip(bias.unwrap_or_default()).for_each(|(value, bias)| *value += bias);
                let Some((norm, head_dim)) = norm else { return };
                for head in row.chunks_mut(head_dim) {
                    let scale = inverse_rms(head, norm.epsilon);
                    head.iter_mut()
                        .zip(norm.weights.as_flattened())
                        .for_each(|(value, weight)| *value *= scale * weight);
                }
            });
        }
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

fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    let mut sums = [0.0; LANES];
    values
        .chunks(LANES)
        .for_each(|lanes| sums.iter_mut().zip(lanes).for_each(|(sum, value)| *sum += value * value));
    (sums.iter().sum::<f32>() / values.len() as f32 + epsilon).sqrt().recip()
}
