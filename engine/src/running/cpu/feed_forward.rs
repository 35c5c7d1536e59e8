//! A layer's feed-forward block: a dense network, a mixture of experts, or the sum of both.

use plateau_models::{FeedForward, Role};

use super::pass::Pass;
use super::scratch::Mixture;
use super::weights::LayerWeights;
use crate::running::profile::Op;

const HAS_EXPERTS: &str = "the model has experts";

impl Pass<'_> {
    pub(super) fn feed_forward(&mut self, layer: usize, FeedForward { dense_dim, experts }: FeedForward) {
        let weights = self.weights.of_layer(layer);
        if experts.is_none() {
            self.run_dense_to_hidden(weights);
            self.add_to_residual(weights, Role::Down, Role::PostFfnNorm);
        } else if dense_dim.is_none() {
            self.run_experts(weights);
            let (rows, s) = (self.rows(), &mut *self.scratch);
            let Mixture { routing, results, .. } = s.mixture.as_ref().expect(HAS_EXPERTS);
            self.kernels.mix(routing, results, rows, self.config.scales.residual, &mut s.residual);
        } else {
            self.run_experts(weights);
            self.add_experts_and_shared_expert(weights);
        }
        self.profiler.finish(Op::Down);
    }

    /// Leaves the dense network's hidden rows as the input of the next product.
    fn run_dense_to_hidden(&mut self, weights: LayerWeights) {
        self.read_residual(weights, Role::FfnNorm);
        let (rows, s, up) = (self.rows(), &mut *self.scratch, weights.matrix(Role::Up));
        let (activated, factor) =
            weights.optional_matrix(Role::Gate).map_or((up, None), |gate| (gate, Some(up)));
        self.kernels.project_gated(&s.input, activated, self.config.family.activation, factor, &mut s.hidden);
        self.profiler.finish(Op::GateUp);
        self.kernels.prepare(&s.hidden, rows, None, &mut s.input);
        self.profiler.finish(Op::Encode);
    }

    /// Chooses each token's experts, and leaves their outputs in the mixture's results.
    fn run_experts(&mut self, weights: LayerWeights) {
        let (config, rows, s, kernels) =
            (self.config, self.batch.rows.len(), &mut *self.scratch, &mut *self.kernels);
        let Mixture { router_input, scores, routing, input, hidden, results, .. } =
            s.mixture.as_mut().expect(HAS_EXPERTS);
        let (router_norm, expert_norm) = (weights.norm(Role::FfnNorm), weights.norm(Role::FfnNorm));
        let router_norm = weights.norm(Role::RouterNorm).or(router_norm);
        let expert_norm = weights.norm(Role::ExpertInputNorm).or(expert_norm);
        kernels.prepare(&s.residual, rows, router_norm, router_input);
        kernels.project(router_input, [(weights.matrix(Role::Router), scores)]);
        if weights.has(Role::RouterNorm) {
            let scale = (config.dim as f32).sqrt().recip();
            kernels.each_row(scores, rows, |_, row| row.iter_mut().for_each(|score| *score *= scale));
        }
        routing.choose(scores, rows);
        if weights.has(Role::ExpertScales) {
            routing.scale(rows, weights.vector(Role::ExpertScales));
        }

        let (groups, tokens) = (&routing.groups, &routing.tokens);
        kernels.gather(&s.residual, tokens.len(), |row| tokens[row], expert_norm, input);
        self.profiler.finish(Op::Encode);
        let up = Some((weights.matrix(Role::ExpertUp), config.family.activation));
        kernels.project_groups(input, groups, weights.matrix(Role::ExpertGate), up, hidden);
        self.profiler.finish(Op::GateUp);
        kernels.gather(hidden, tokens.len(), |row| tokens[row].map(|_| row), None, input);
        self.profiler.finish(Op::Encode);
        kernels.project_groups(input, groups, weights.matrix(Role::ExpertDown), None, results);
    }

    fn add_experts_and_shared_expert(&mut self, weights: LayerWeights) {
        self.profiler.finish(Op::Down);
        self.run_dense_to_hidden(weights);
        let (config, rows, s, kernels) =
            (self.config, self.batch.rows.len(), &mut *self.scratch, &mut *self.kernels);
        let Mixture { router_input, scores, routing, results, sum, .. } =
            s.mixture.as_mut().expect(HAS_EXPERTS);
        kernels.project(&s.input, [(weights.matrix(Role::Down), &mut s.added)]);
        if let Some(gate) = weights.optional_matrix(Role::SharedExpertGate) {
            kernels.project_gated(router_input, gate, plateau_models::Activation::Sigmoid, None, scores);
            kernels.each_row(&mut s.added, rows, |index, row| {
                let share = scores.row(index)[0];
                row.iter_mut().for_each(|value| *value *= share);
            });
        }
        if weights.has(Role::SharedExpertOutputNorm) {
            let norm = weights.vector(Role::SharedExpertOutputNorm);
            kernels.normalize_heads(&mut s.added, rows, config.dim, Some(norm), config.norm_eps);
        }
        kernels.each_row(sum, rows, |_, row| row.fill(0.0));
        kernels.mix(routing, results, rows, 1.0, sum);
        kernels.add_rows(sum, rows, weights.norm(Role::ExpertOutputNorm), 1.0, &mut s.added);
        kernels.add_rows(
            &s.added,
            rows,
            weights.norm(Role::PostFfnNorm),
            config.scales.residual,
            &mut s.residual,
        );
    }
}
