//! Every activation of a step.

use plateau_models::{Config, Experts, Role};

use super::weights::Weights;
use crate::batch::{Batch, Row};
use crate::capacity::Capacity;
use crate::error::Result;
use crate::kernels::Rows;
use crate::kernels::attention::{AttentionScratch, Rotations};
use crate::kernels::experts::Routing;
use crate::kernels::matmul::Input;
use crate::memory::Memory;

pub(crate) struct Scratch {
    /// rows × dim
    pub residual: Rows,
    /// The same, for what a block adds, if that is normalised or scaled first.
    pub added: Option<Rows>,
    /// rows × heads × head size
    pub queries: Rows,
    pub attended: Rows,
    /// rows × KV heads × head size
    pub keys: Rows,
    pub values: Rows,
    /// rows × feed-forward width. With experts, these are the sorted rows.
    pub hidden: Rows,
    /// output rows × vocabulary
    pub logits: Rows,
    pub input: Input,
    /// One for each of the model's rotations.
    pub rotations: Vec<Rotations>,
    pub attention: AttentionScratch,
    pub mixture: Option<Mixture>,
}

pub(crate) struct Mixture {
    pub router_input: Input,
    /// rows × experts
    pub scores: Rows,
    pub routing: Routing,
    /// These two have a row for each expert of each token.
    pub input: Input,
    pub results: Rows,
}

fn is_of_experts(role: Role) -> bool {
    matches!(role, Role::Gate | Role::Up | Role::Down)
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
            router_input: Input::new(
                memory,
                &weights.forms(|role| role == Role::Router),
                rows,
                config.dim,
                threads,
            )?,
            scores: Rows::new(memory, "experts' scores", rows, experts.count)?,
            routing: Routing::new(experts, rows),
            input: Input::new(
                memory,
                &weights.forms(is_of_experts),
                sorted,
                config.dim.max(config.ffn_dim),
                threads,
            )?,
            results: Rows::new(memory, "experts' results", sorted, config.dim)?,
        })
    }
}

impl Scratch {
    pub fn new(memory: &mut Memory, config: &Config, weights: &Weights, capacity: &Capacity) -> Result<Self> {
        let Capacity { rows, outputs, sequences, longest, threads, width, .. } = *capacity;
        let (query_dim, kv_dim) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let forms =
            weights.forms(|role| config.experts.is_none() || !is_of_experts(role) && role != Role::Router);
        let hidden_rows = config.experts.map_or(rows, |experts| Routing::most_rows(experts, rows));
        let is_added_as_it_is = !config.family.has_post_norms && config.scales.residual == 1.0;
        let ropes = 1 + usize::from(config.window.is_some_and(|window| window.rope_base.is_some()));
        Ok(Self {
            residual: Rows::new(memory, "residual stream", rows, config.dim)?,
            added: (!is_added_as_it_is)
                .then(|| Rows::new(memory, "a block's output", rows, config.dim))
                .transpose()?,
            queries: Rows::new(memory, "queries", rows, query_dim)?,
            attended: Rows::new(memory, "attention output", rows, query_dim)?,
            keys: Rows::new(memory, "new keys", rows, kv_dim)?,
            values: Rows::new(memory, "new values", rows, kv_dim)?,
            hidden: Rows::new(memory, "feed-forward hidden", hidden_rows, config.ffn_dim)?,
            logits: Rows::new(memory, "logits", outputs, config.vocab)?,
            input: Input::new(memory, &forms, rows, config.dim.max(query_dim).max(config.ffn_dim), threads)?,
            rotations: (0..ropes)
                .map(|_| Rotations::new(memory, rows, config.rope_dims))
                .collect::<Result<_>>()?,
            attention: AttentionScratch::new(memory, config, [rows, sequences, longest], [threads, width])?,
            mixture: config
                .experts
                .map(|experts| Mixture::new(memory, config, experts, weights, capacity))
                .transpose()?,
        })
    }

    /// Drops the rows that are not `wanted`, and moves the others up.
    pub fn keep(&mut self, batch: &mut Batch, wanted: fn(&Row) -> bool) {
        let kept = batch.rows.iter().enumerate().filter(|(_, row)| wanted(row));
        for (to, (from, _)) in kept.enumerate().filter(|(to, (from, _))| to != from) {
            let rotations = self.rotations.iter_mut().map(|rotations| &mut rotations.0);
            rotations.chain([&mut self.residual, &mut self.queries]).for_each(|rows| rows.copy_row(from, to));
        }
        batch.rows.retain(wanted);
    }
}
