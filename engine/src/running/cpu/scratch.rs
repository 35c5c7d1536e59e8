//! Every activation of a step.
//!
//! Each buffer has a row for each token of a batch, and the width of the widest layer that uses it. One that the model does
//! not use has no width, and takes no memory.

use plateau_models::{Attention, Config, Experts, Norms, Recurrent, Role};

use super::weights::Weights;
use crate::batch::{Batch, Row};
use crate::capacity::Capacity;
use crate::error::Result;
use crate::kernels::Rows;
use crate::kernels::attention::{AttentionScratch, Rotations};
use crate::kernels::experts::Routing;
use crate::kernels::matmul::Input;
use crate::kernels::recurrent::RecurrentInputs;
use crate::memory::Memory;

pub(crate) struct Scratch {
    pub residual: Rows,
    /// What a block adds to it, if that is normalised or scaled first.
    pub added: Rows,
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    /// A mixer's output, before its last projection.
    pub mixed: Rows,
    /// What that is multiplied by.
    pub gate: Rows,
    /// Inside the dense feed-forward network.
    pub hidden: Rows,
    /// The inputs of all layers side by side, and the part of them that is looked up.
    pub layer_inputs: Rows,
    pub layer_embeddings: Rows,
    /// This has a row only for each output: logits, or a reranker's scores.
    pub logits: Rows,
    pub input: Input,
    /// One for each of the model's rotary embeddings.
    pub rotations: Vec<Rotations>,
    pub attention: AttentionScratch,
    pub recurrent: Option<RecurrentScratch>,
    pub mixture: Option<Mixture>,
}

pub(crate) struct RecurrentScratch {
    pub inputs: RecurrentInputs,
    /// The inputs of the last batch's draft tokens, with `most_drafts` rows for each recurrent layer.
    pub drafts: RecurrentInputs,
    pub most_drafts: usize,
}

pub(crate) struct Mixture {
    pub router_input: Input,
    pub scores: Rows,
    pub routing: Routing,
    /// These three have a row for each expert of each token.
    pub input: Input,
    pub hidden: Rows,
    pub results: Rows,
    /// Of each token's results, if a shared expert is added to them.
    pub sum: Rows,
}

fn is_of_experts(role: Role) -> bool {
    matches!(role, Role::ExpertGate | Role::ExpertUp | Role::ExpertDown)
}

fn is_of_router(role: Role) -> bool {
    matches!(role, Role::Router | Role::SharedExpertGate)
}

impl Mixture {
    fn new(
        memory: &mut Memory,
        config: &Config,
        experts: Experts,
        weights: &Weights,
        &Capacity { rows, threads, .. }: &Capacity,
    ) -> Result<Self> {
        let sorted = Routing::most_rows(experts, rows);
        Ok(Self {
            router_input: Input::new(memory, &weights.layouts(is_of_router), rows, threads)?,
            scores: Rows::new(memory, "experts' scores", rows, experts.count)?,
            routing: Routing::new(experts, rows),
            input: Input::new(memory, &weights.layouts(is_of_experts), sorted, threads)?,
            hidden: Rows::new(memory, "experts' hidden", sorted, experts.dim)?,
            results: Rows::new(memory, "experts' results", sorted, config.dim)?,
            sum: Rows::new(
                memory,
                "sum of experts",
                rows,
                if has_shared_expert(config) { config.dim } else { 0 },
            )?,
        })
    }
}

fn has_shared_expert(config: &Config) -> bool {
    config
        .layers
        .iter()
        .any(|layer| layer.feed_forward.experts.is_some() && layer.feed_forward.dense_dim.is_some())
}

impl RecurrentScratch {
    fn new(memory: &mut Memory, config: &Config, mixer: Recurrent, capacity: &Capacity) -> Result<Self> {
        let draft_rows = capacity.drafts * config.recurrent_layers().count();
        Ok(Self {
            inputs: RecurrentInputs::new(memory, "recurrent inputs", mixer, capacity.rows)?,
            drafts: RecurrentInputs::new(memory, "recurrent inputs of draft tokens", mixer, draft_rows)?,
            most_drafts: capacity.drafts,
        })
    }
}

impl Scratch {
    pub fn new(memory: &mut Memory, config: &Config, weights: &Weights, capacity: &Capacity) -> Result<Self> {
        let Capacity { rows, outputs, sequences, longest, threads, width, .. } = *capacity;
        let widest = |width: fn(&Attention) -> usize| {
            config.attention_layers().map(|layer| width(&layer)).max().unwrap_or(0)
        };
        let (query_dim, kv_dim) = (widest(Attention::query_dim), widest(Attention::kv_dim));
        let mixer = config.recurrent_layers().next();
        let mixed_dim = query_dim.max(mixer.map_or(0, |mixer| mixer.inner_dim));
        let gate_dim = weights.most_outputs(Role::OutputGate).max(weights.most_outputs(Role::PerLayerGate));
        let per_layer_dim = weights.most_outputs(Role::PerLayerProjection);
        let output_dim = config.vocab;
        let output_dim = if config.generates() { output_dim } else { weights.most_outputs(Role::Classifier) };
        let is_added_as_it_is = config.family.norms == Norms::Before
            && config.scales.residual == 1.0
            && !has_shared_expert(config);
        let is_multiplied = |role: Role| !role.is_lookup_table() || role == Role::Embedding && config.tied;
        let matrices =
            weights.layouts(|role| is_multiplied(role) && !is_of_experts(role) && !is_of_router(role));
        Ok(Self {
            residual: Rows::new(memory, "residual stream", rows, config.dim)?,
            added: Rows::new(
                memory,
                "a block's output",
                rows,
                if is_added_as_it_is { 0 } else { config.dim },
            )?,
            queries: Rows::new(memory, "queries", rows, query_dim)?,
            mixed: Rows::new(memory, "attention output", rows, mixed_dim)?,
            keys: Rows::new(memory, "new keys", rows, kv_dim)?,
            values: Rows::new(memory, "new values", rows, kv_dim)?,
            gate: Rows::new(memory, "gates", rows, gate_dim)?,
            hidden: Rows::new(memory, "feed-forward hidden", rows, weights.most_outputs(Role::Up))?,
            layer_inputs: Rows::new(memory, "each layer's input", rows, per_layer_dim)?,
            layer_embeddings: Rows::new(memory, "each layer's embedding", rows, per_layer_dim)?,
            logits: Rows::new(memory, "logits", outputs, output_dim)?,
            input: Input::new(memory, &matrices, rows, threads)?,
            rotations: (config.ropes().filter(|_| config.attention_layers().any(|layer| layer.has_rope)))
                .map(|rope| Rotations::new(memory, rows, rope.dims))
                .collect::<Result<_>>()?,
            attention: AttentionScratch::new(memory, config, [rows, sequences, longest], [threads, width])?,
            recurrent: mixer
                .map(|mixer| RecurrentScratch::new(memory, config, mixer, capacity))
                .transpose()?,
            mixture: config
                .experts()
                .map(|experts| Mixture::new(memory, config, experts, weights, capacity))
                .transpose()?,
        })
    }

    /// Drops the rows that are not `wanted`, and moves the others up.
    pub fn keep(&mut self, batch: &mut Batch, wanted: fn(&Row) -> bool) {
        let kept = batch.rows.iter().enumerate().filter(|(_, row)| wanted(row));
        for (to, (from, _)) in kept.enumerate().filter(|(to, (from, _))| to != from) {
            let rotations = self.rotations.iter_mut().map(|rotations| &mut rotations.0);
            let others = [&mut self.residual, &mut self.queries, &mut self.gate, &mut self.layer_inputs];
            rotations.chain(others).for_each(|rows| rows.copy_row(from, to));
        }
        batch.rows.retain(wanted);
    }
}
