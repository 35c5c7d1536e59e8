//! The block of a layer whose mixer is recurrent, and the changes to the states that the scheduler asks for.
//!
//! Draft tokens leave the states as they were, and their projections are saved. Those that turn out right are taken through
//! the states at the start of the next pass, which needs no product with a matrix.

use std::ops::Range;

use plateau_models::{Activation, Recurrent, RecurrentKind, Role};

use super::pass::Pass;
use super::weights::LayerWeights;
use crate::batch::{StateRun, StateUpdate};
use crate::kernels::recurrent::RecurrentWeights;
use crate::running::profile::Op;

const HAS_STATES: &str = "the model has recurrent layers";

fn recurrent_weights(weights: LayerWeights<'_>) -> RecurrentWeights<'_> {
    RecurrentWeights {
        taps: bytemuck::cast_slice(weights.vector(Role::Convolution)),
        conv_bias: weights.bias(Role::Convolution),
        decay_rates: weights.vector(Role::DecayRate),
        skips: weights.vector(Role::Skip),
    }
}

impl Pass<'_> {
    pub(super) fn recur(&mut self, layer: usize, mixer: Recurrent) {
        let weights = self.weights.of_layer(layer);
        self.read_residual(weights, Role::AttentionNorm);
        self.project_recurrent_inputs(weights, mixer);

        let (rows, place, s, kernels) =
            (self.batch.rows.len(), self.caches.place(layer), &mut *self.scratch, &mut *self.kernels);
        let (own, states) =
            (s.recurrent.as_mut().expect(HAS_STATES), self.caches.states.as_mut().expect(HAS_STATES));
        for run in &self.batch.state_runs {
            own.drafts.copy_from(place * own.most_drafts + run.first_draft, &own.inputs, run.draft_rows());
        }
        kernels.recur(
            &self.batch.state_runs,
            (states, place),
            recurrent_weights(weights),
            &mut own.inputs,
            &mut s.mixed,
        );
        self.profiler.finish(Op::Attention);

        // The delta rule normalises each head and then gates it. Mamba gates first, and normalises all heads together.
        if mixer.kind == RecurrentKind::DeltaRule {
            let norm = weights.vector(Role::RecurrentNorm);
            kernels.normalize_heads(&mut s.mixed, rows, mixer.value_dim(), Some(norm), self.config.norm_eps);
        }
        kernels.multiply_rows(&mut s.mixed, rows, &s.gate, 0);
        let norm = weights.norm(Role::RecurrentNorm).filter(|_| mixer.kind == RecurrentKind::Mamba2);
        kernels.prepare(&s.mixed, rows, norm, &mut s.input);
        self.profiler.finish(Op::Encode);
        self.add_to_residual(weights, Role::AttentionOutput, Role::PostAttentionNorm);
        self.profiler.finish(Op::AttentionOutput);
        self.drop_rows_without_output(layer);
    }

    fn project_recurrent_inputs(&mut self, weights: LayerWeights, mixer: Recurrent) {
        let (rows, s, kernels) = (self.batch.rows.len(), &mut *self.scratch, &mut *self.kernels);
        let inputs = &mut s.recurrent.as_mut().expect(HAS_STATES).inputs;
        let gate = weights.matrix(Role::OutputGate);
        if mixer.kind == RecurrentKind::Convolution {
            let [input, input_gate] = [Role::ConvInput, Role::InputGate].map(|role| weights.matrix(role));
            kernels.project(
                &s.input,
                [(input, &mut inputs.channels), (input_gate, &mut s.mixed), (gate, &mut s.gate)],
            );
            kernels.multiply_rows(&mut inputs.channels, rows, &s.mixed, 0);
        } else {
            let outputs = [
                (Role::ConvInput, &mut inputs.channels),
                (Role::TimeStep, &mut inputs.time_steps),
                (Role::WriteStrength, &mut inputs.strengths),
            ];
            kernels
                .project_present(&s.input, outputs.map(|(role, out)| (weights.optional_matrix(role), out)));
            kernels.project_gated(&s.input, gate, Activation::Silu, None, &mut s.gate);
        }
        self.profiler.finish(Op::Qkv);
    }

    pub(super) fn update_states(&mut self) {
        for index in 0..self.batch.state_updates.len() {
            match self.batch.state_updates[index].clone() {
                StateUpdate::Copy { from, to } => {
                    self.kernels.copy_state(self.caches.states.as_mut().expect(HAS_STATES), from, to)
                }
                StateUpdate::Accept { slot, drafts } => self.accept(slot, drafts),
            }
            self.profiler.finish(Op::StoreKv);
        }
    }

    fn accept(&mut self, slot: usize, drafts: Range<usize>) {
        let s = &mut *self.scratch;
        let (own, states) =
            (s.recurrent.as_mut().expect(HAS_STATES), self.caches.states.as_mut().expect(HAS_STATES));
        let run = [StateRun { slot, rows: 0..drafts.len(), is_start: false, drafts: 0, first_draft: 0 }];
        let layers = (0..).zip(&self.config.layers).filter(|(_, layer)| layer.recurrent().is_some());
        for (place, (layer, _)) in layers.enumerate() {
            let first = place * own.most_drafts;
            own.inputs.copy_from(0, &own.drafts, first + drafts.start..first + drafts.end);
            let weights = recurrent_weights(self.weights.of_layer(layer));
            self.kernels.recur(&run, (states, place), weights, &mut own.inputs, &mut s.mixed);
        }
    }
}
