//! The forward pass on the CPU, from a batch of tokens to the logits or hidden states of its output rows.

use plateau_models::{Mixer, Role, Scales};

use super::pass::Pass;
use crate::batch::Output;
use crate::pooling::HiddenState;
use crate::running::profile::Op;
use crate::running::runner::TakeStates;

impl Pass<'_> {
    /// Adds the batch to the caches, and computes its outputs.
    pub fn run(mut self, take_states: TakeStates) {
        self.update_states();
        self.embed();
        for (index, layer) in self.config.layers.iter().enumerate() {
            match layer.mixer {
                Mixer::Attention(attention) => self.attend(index, attention),
                Mixer::Recurrent(mixer) => self.recur(index, mixer),
            }
            if self.batch.rows.is_empty() {
                return;
            }
            self.feed_forward(index, layer.feed_forward);
        }
        self.give_hidden_states(take_states);
        self.compute_logits();
    }

    fn embed(&mut self) {
        let (config, weights, rows, s) =
            (self.config, self.weights.outside_layers(), &self.batch.rows, &mut *self.scratch);
        let embedding = weights.matrix(Role::Embedding);
        self.kernels.each_row(&mut s.residual, rows.len(), |index, row| {
            embedding.read_row(rows[index].token.index(), row);
            row.iter_mut().for_each(|value| *value *= config.scales.embedding);
        });
        for (rope, rotations) in self.ropes.iter().zip(&mut s.rotations) {
            self.kernels.rotations(self.batch, rope, rotations);
        }
        self.profiler.finish(Op::Embed);
    }

    fn give_hidden_states(&self, take_states: TakeStates) {
        let norm = self.weights.outside_layers().norm(Role::OutputNorm);
        let wanted =
            self.batch.rows.iter().enumerate().filter(|(_, row)| row.output == Some(Output::HiddenState));
        take_states(
            &mut wanted.map(|(index, _)| HiddenState { values: self.scratch.residual.row(index), norm }),
        );
    }

    /// Ends the pass with a row of logits for each row that asks for one.
    fn compute_logits(&mut self) {
        self.scratch.keep(self.batch, |row| row.output == Some(Output::Logits));
        if self.batch.rows.is_empty() {
            return;
        }
        let weights = self.weights.outside_layers();
        self.read_residual(weights, Role::OutputNorm);
        let (rows, s) = (self.rows(), &mut *self.scratch);
        let head = weights.matrix(if self.config.tied { Role::Embedding } else { Role::Output });
        self.kernels.project(&s.input, [(head, &mut s.logits)]);
        let Scales { logits: divisor, logit_cap, .. } = self.config.scales;
        if divisor != 1.0 || logit_cap.is_some() {
            let squeeze = |logit: f32| logit_cap.map_or(logit, |cap| cap * (logit / cap).tanh());
            self.kernels.each_row(&mut s.logits, rows, |_, row| {
                row.iter_mut().for_each(|logit| *logit = squeeze(*logit / divisor))
            });
        }
        self.profiler.finish(Op::Logits);
    }
}
