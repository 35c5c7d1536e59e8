//! Rotary position embedding. The angles of a batch are computed once and serve every layer.

use plateau_models::Rotation;

use crate::batch::Batch;
use crate::error::Result;
use crate::kernels::{Kernels, Rows};
use crate::memory::Memory;
use crate::simd::Lanes;

/// Rows whose angles make a task worth handing to another thread.
const ROWS_PER_TASK: usize = 16;

/// For each row of a batch, the cosine and sine of each rotated pair.
pub(crate) struct Rotations(pub Rows);

impl Rotations {
    pub fn new(memory: &mut Memory, rows: usize, rope_dims: usize) -> Result<Self> {
        Rows::new(memory, "rotations", rows, rope_dims).map(Self)
    }

    #[inline(always)]
    pub(super) fn apply(&self, row: usize, head: &mut [Lanes]) {
        for ([x, y], [cos, sin]) in
            head.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(self.0.row(row).as_chunks().0)
        {
            (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        }
    }
}

impl Kernels {
    /// Angles are taken in `f64`: in `f32` they lose three digits by position 100,000.
    pub fn rotations(
        &mut self,
        batch: &Batch,
        Rotation { frequencies, gain }: &Rotation,
        Rotations(out): &mut Rotations,
    ) {
        let stride = out.stride;
        self.pool.run_chunks(
            &mut out.data[..batch.rows.len() * stride],
            ROWS_PER_TASK * stride,
            |task, chunk| {
                for (row, angles) in batch.rows[task * ROWS_PER_TASK..].iter().zip(chunk.chunks_mut(stride)) {
                    for (pair, frequency) in
                        angles.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(frequencies)
                    {
                        let (sin, cos) = (row.position as f64 * frequency).sin_cos();
                        *pair = [cos as f32 * gain, sin as f32 * gain];
                    }
                }
            },
        );
    }
}
