//! The forward pass on the CPU, from a batch of tokens to the logits or hidden states of its output rows.

use plateau_models::{Activation, Mixer, Role, Scales};

use super::pass::Pass;
use crate::batch::{Output, Row};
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
            self.add_layer_input(index);
            self.scale_residual(index);
        }
        if self.config.classifier.is_some() {
            return self.classify(take_states);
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
        self.add_embedding(Role::TypeEmbedding, |row| {
            usize::from(row.is_of_second_text && config.token_types > Some(1))
        });
        self.add_embedding(Role::PositionEmbedding, |row| row.position);
        self.normalize_residual(weights, Role::EmbeddingNorm);
        self.embed_layer_inputs();
        self.profiler.finish(Op::Embed);
    }

    /// Adds a row of a table to each token, if the model has that table.
    fn add_embedding(&mut self, table: Role, choose: impl Fn(&Row) -> usize + Sync) {
        let Some(table) = self.weights.outside_layers().optional_matrix(table) else { return };
        let (rows, s) = (&self.batch.rows, &mut *self.scratch);
        self.kernels
            .each_row(&mut s.added, rows.len(), |index, row| table.read_row(choose(&rows[index]), row));
        self.kernels.add_rows(&s.added, rows.len(), None, 1.0, &mut s.residual);
    }

    /// Each layer's own input is a projection of the embedding plus a row of a second table, scaled to the size of either.
    fn embed_layer_inputs(&mut self) {
        let Some(width) = self.config.per_layer_dim else { return };
        let (config, weights, rows, s) =
            (self.config, self.weights.outside_layers(), &self.batch.rows, &mut *self.scratch);
        let table = weights.matrix(Role::PerLayerEmbedding);
        self.kernels.prepare(&s.residual, rows.len(), None, &mut s.input);
        self.kernels.project(&s.input, [(weights.matrix(Role::PerLayerProjection), &mut s.layer_inputs)]);
        // The projection is divided by the root of its input's width before the norm, which only changes the epsilon.
        let (norm, epsilon) =
            (weights.vector(Role::PerLayerProjectionNorm), config.norm_eps * config.dim as f32);
        self.kernels.normalize_heads(&mut s.layer_inputs, rows.len(), width, Some(norm), epsilon);
        self.kernels.each_row(&mut s.layer_embeddings, rows.len(), |index, row| {
            table.read_row(rows[index].token.index(), row)
        });
        let (looked_up, scale) = (&s.layer_embeddings, (width as f32).sqrt());
        self.kernels.each_row(&mut s.layer_inputs, rows.len(), |index, row| {
            for (value, own) in row.iter_mut().zip(looked_up.row(index)) {
                *value = (*value + scale * own) * std::f32::consts::FRAC_1_SQRT_2;
            }
        });
    }

    /// A third block, in which the residual stream gates the layer's own input.
    fn add_layer_input(&mut self, layer: usize) {
        let Some(width) = self.config.per_layer_dim else { return };
        let (weights, rows, s) = (self.weights.of_layer(layer), self.rows(), &mut *self.scratch);
        self.kernels.prepare(&s.residual, rows, None, &mut s.input);
        self.kernels.project_gated(
            &s.input,
            weights.matrix(Role::PerLayerGate),
            Activation::Gelu,
            None,
            &mut s.gate,
        );
        self.kernels.multiply_rows(&mut s.gate, rows, &s.layer_inputs, layer * width);
        self.profiler.finish(Op::GateUp);
        self.kernels.prepare(&s.gate, rows, None, &mut s.input);
        self.add_to_residual(weights, Role::PerLayerOutput, Role::PerLayerOutputNorm);
        self.profiler.finish(Op::Down);
    }

    fn scale_residual(&mut self, layer: usize) {
        if let Some(&scale) = self.weights.of_layer(layer).vector(Role::LayerScale).first() {
            let rows = self.rows();
            self.kernels.each_row(&mut self.scratch.residual, rows, |_, row| {
                row.iter_mut().for_each(|value| *value *= scale)
            });
        }
    }

    fn give_hidden_states(&self, take_states: TakeStates) {
        let norm = self.weights.outside_layers().norm(Role::OutputNorm);
        let wanted =
            self.batch.rows.iter().enumerate().filter(|(_, row)| row.output == Some(Output::HiddenState));
        take_states(
            &mut wanted.map(|(index, _)| HiddenState { values: self.scratch.residual.row(index), norm }),
        );
    }

    /// A reranker gives the scores of its labels in place of each hidden state.
    fn classify(&mut self, take_states: TakeStates) {
        let (weights, rows) = (self.weights.outside_layers(), self.rows());
        self.read_residual(weights, Role::OutputNorm);
        let s = &mut *self.scratch;
        if let Some(pooler) = weights.optional_matrix(Role::Pooler) {
            self.kernels.project(&s.input, [(pooler, &mut s.residual)]);
            self.kernels.each_row(&mut s.residual, rows, |_, row| {
                row.iter_mut().for_each(|value| *value = value.tanh())
            });
            self.kernels.prepare(&s.residual, rows, None, &mut s.input);
        }
        self.kernels.project(&s.input, [(weights.matrix(Role::Classifier), &mut s.logits)]);
        take_states(&mut (0..rows).map(|row| HiddenState { values: s.logits.row(row), norm: None }));
        self.profiler.finish(Op::Logits);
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
