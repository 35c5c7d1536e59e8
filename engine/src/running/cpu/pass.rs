//! What a forward pass works with, and the steps that all its blocks begin and end with.

use plateau_models::{Config, Norms, Role, Rotation};

use super::caches::Caches;
use super::scratch::Scratch;
use super::weights::{LayerWeights, Weights};
use crate::batch::Batch;
use crate::kernels::Kernels;
use crate::running::profile::{Op, Profiler};

pub(crate) struct Pass<'a> {
    pub config: &'a Config,
    pub ropes: &'a [Rotation],
    pub weights: &'a Weights,
    pub caches: &'a mut Caches,
    pub scratch: &'a mut Scratch,
    pub profiler: &'a mut Profiler,
    pub kernels: &'a mut Kernels,
    pub batch: &'a mut Batch,
}

impl Pass<'_> {
    pub fn rows(&self) -> usize {
        self.batch.rows.len()
    }

    /// Makes the residual stream the input of the next products, after this norm if the layer has it.
    pub fn read_residual(&mut self, weights: LayerWeights, norm: Role) {
        let (rows, s) = (self.rows(), &mut *self.scratch);
        self.kernels.prepare(&s.residual, rows, weights.norm(norm), &mut s.input);
        self.profiler.finish(Op::Encode);
    }

    /// Ends a block: adds the product of `matrix` and the input to the residual stream, with `norm` if the layer has it.
    pub fn add_to_residual(&mut self, weights: LayerWeights, matrix: Role, norm: Role) {
        let (rows, s, scale) = (self.rows(), &mut *self.scratch, self.config.scales.residual);
        let output_norm = weights.norm(norm).filter(|_| self.config.family.norms == Norms::BeforeAndAfter);
        if output_norm.is_none() && scale == 1.0 {
            self.kernels.project_add(&s.input, weights.matrix(matrix), &mut s.residual);
        } else {
            self.kernels.project(&s.input, [(weights.matrix(matrix), &mut s.added)]);
            self.kernels.add_rows(&s.added, rows, output_norm, scale, &mut s.residual);
        }
        self.normalize_residual(weights, norm);
    }

    /// Only an encoder normalises the residual stream itself.
    pub fn normalize_residual(&mut self, weights: LayerWeights, role: Role) {
        if let Some(norm) = weights.norm(role).filter(|_| self.config.family.norms == Norms::OfResidual) {
            let rows = self.rows();
            self.kernels.layer_norm(
                &mut self.scratch.residual,
                rows,
                norm,
                weights.bias(role).as_flattened(),
            );
        }
    }

    /// Later tokens need nothing more of a row once the last layer that caches anything has it. So after that layer only the
    /// rows with an output go on.
    pub fn drop_rows_without_output(&mut self, layer: usize) {
        if layer == self.caches.last_storing_layer {
            self.scratch.keep(self.batch, |row| row.output.is_some());
        }
    }
}
