//! The Llama forward pass, from a batch of tokens to the logits of its output rows.

use plateau_models::{Config, Role};

use crate::Result;
use crate::batch::{Batch, Output, Row};
use crate::kernels::attention::{Attention, AttentionScratch, KvCache, Rotations};
use crate::kernels::matmul::Input;
use crate::kernels::{Kernels, Rows};
use crate::memory::Memory;
use crate::options::Capacity;
use crate::pooling::HiddenState;
use crate::profile::{Op, Profiler};
use crate::weights::Weights;

/// Every activation of a step.
pub(crate) struct Scratch {
    /// rows × dim
    residual: Rows,
    /// rows × heads × head size
    queries: Rows,
    attended: Rows,
    /// rows × KV heads × head size
    keys: Rows,
    values: Rows,
    /// rows × feed-forward width
    hidden: Rows,
    /// output rows × vocabulary
    pub logits: Rows,
    input: Input,
    rotations: Rotations,
    attention: AttentionScratch,
}

impl Scratch {
    pub fn new(memory: &mut Memory, config: &Config, weights: &Weights, capacity: &Capacity) -> Result<Self> {
        let Capacity { rows, outputs, sequences, longest, threads, .. } = *capacity;
        let (query_dim, kv_dim) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let forms: Vec<_> = weights.layouts().map(|layout| layout.form()).collect();
        Ok(Self {
            residual: Rows::new(memory, "residual stream", rows, config.dim)?,
            queries: Rows::new(memory, "queries", rows, query_dim)?,
            attended: Rows::new(memory, "attention output", rows, query_dim)?,
            keys: Rows::new(memory, "new keys", rows, kv_dim)?,
            values: Rows::new(memory, "new values", rows, kv_dim)?,
            hidden: Rows::new(memory, "feed-forward hidden", rows, config.ffn_dim)?,
            logits: Rows::new(memory, "logits", outputs, config.vocab)?,
            input: Input::new(memory, &forms, rows, config.dim.max(query_dim).max(config.ffn_dim), threads)?,
            rotations: Rotations::new(memory, rows, config.rope_dims)?,
            attention: AttentionScratch::new(memory, config, [rows, sequences, longest], threads)?,
        })
    }

    /// Drops the rows that are not `wanted`, and moves the others up.
    fn keep(&mut self, batch: &mut Batch, wanted: fn(&Row) -> bool) {
        let kept = batch.rows.iter().enumerate().filter(|(_, row)| wanted(row));
        for (to, (from, _)) in kept.enumerate().filter(|(to, (from, _))| to != from) {
            for rows in [&mut self.residual, &mut self.queries, &mut self.rotations.0] {
                rows.copy_row(from, to);
            }
        }
        batch.rows.retain(wanted);
    }
}

pub(crate) struct Forward {
    pub layers: usize,
    pub rope_frequencies: Box<[f64]>,
    pub weights: Weights,
    pub cache: KvCache,
    pub scratch: Scratch,
    pub kernels: Kernels,
}

impl Forward {
    /// Adds the batch to the KV cache, and leaves it with only the rows that have an output.
    pub fn run_layers(&mut self, batch: &mut Batch, profiler: &mut Profiler) {
        let Self { weights, cache, scratch: s, kernels, .. } = self;
        let embedding = weights.matrix(None, Role::Embedding);
        for (index, row) in batch.rows.iter().enumerate() {
            embedding.read_row(row.token.index(), s.residual.row_mut(index));
        }
        kernels.rotations(batch, &self.rope_frequencies, &mut s.rotations);
        profiler.finish(Op::Embed);

        for layer in 0..self.layers {
            let matrix = |role| weights.matrix(Some(layer), role);
            let norm = |role| Some(weights.norm(Some(layer), role));

            kernels.prepare(&s.residual, batch.rows.len(), norm(Role::AttentionNorm), &mut s.input);
            profiler.finish(Op::Encode);
            let qkv = [(Role::Query, &mut s.queries), (Role::Key, &mut s.keys), (Role::Value, &mut s.values)];
            kernels.project(&s.input, qkv.map(|(role, out)| (matrix(role), out)));
            profiler.finish(Op::Qkv);
            kernels.store_kv(batch, layer, [&s.keys, &s.values], &s.rotations, cache);
            profiler.finish(Op::StoreKv);

            // The last layer's keys and values are all that later tokens need of a row.
            if layer + 1 == self.layers {
                s.keep(batch, |row| row.output.is_some());
            }
            let rows = batch.rows.len();
            if rows == 0 {
                return;
            }

            let attention = Attention { batch, layer, queries: &s.queries, rotations: &s.rotations, cache };
            kernels.attend(attention, &mut s.attention, &mut s.attended);
            profiler.finish(Op::Attention);
            kernels.prepare(&s.attended, rows, None, &mut s.input);
            profiler.finish(Op::Encode);
            kernels.project_add(&s.input, matrix(Role::AttentionOutput), &mut s.residual);
            profiler.finish(Op::AttentionOutput);

            kernels.prepare(&s.residual, rows, norm(Role::FfnNorm), &mut s.input);
            profiler.finish(Op::Encode);
            kernels.project_gated(&s.input, matrix(Role::Gate), matrix(Role::Up), &mut s.hidden);
            profiler.finish(Op::GateUp);
            kernels.prepare(&s.hidden, rows, None, &mut s.input);
            profiler.finish(Op::Encode);
            kernels.project_add(&s.input, matrix(Role::Down), &mut s.residual);
            profiler.finish(Op::Down);
        }
    }

    /// Those that the batch asks for, after [`Self::run_layers`].
    pub fn hidden_states<'a>(&'a self, batch: &'a Batch) -> impl Iterator<Item = HiddenState<'a>> {
        let norm = self.weights.norm(None, Role::OutputNorm);
        let rows = batch.rows.iter().enumerate().filter(|(_, row)| row.output == Some(Output::HiddenState));
        rows.map(move |(index, _)| HiddenState { residual: self.scratch.residual.row(index), norm })
    }

    /// Ends the pass with a row of logits for each row that asks for one.
    pub fn run_head(&mut self, batch: &mut Batch, profiler: &mut Profiler) {
        let Self { weights, scratch: s, kernels, .. } = self;
        s.keep(batch, |row| row.output == Some(Output::Logits));
        if batch.rows.is_empty() {
            return;
        }
        kernels.prepare(
            &s.residual,
            batch.rows.len(),
            Some(weights.norm(None, Role::OutputNorm)),
            &mut s.input,
        );
        profiler.finish(Op::Encode);
        kernels.project(&s.input, [(weights.matrix(None, Role::Output), &mut s.logits)]);
        profiler.finish(Op::Logits);
    }
}
