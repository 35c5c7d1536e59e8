//! The forward pass on the CPU, from a batch of tokens to the logits of its output rows.

use plateau_models::{Blueprint, Config, Layer, Role, Rotation, Scales};

use super::scratch::{Mixture, Scratch};
use super::weights::Weights;
use crate::batch::{Batch, Output};
use crate::capacity::Capacity;
use crate::error::Result;
use crate::kernels::attention::{Attention, KvCache};
use crate::kernels::{Kernels, Rows};
use crate::memory::Memory;
use crate::options::Options;
use crate::pooling::HiddenState;
use crate::running::profile::{Op, Profiler, Span};
use crate::running::runner::{Loading, Runner, Stage, TakeStates};

pub(crate) struct Forward {
    config: Config,
    ropes: Vec<Rotation>,
    weights: Weights,
    /// For the layers without a window, and for those with one.
    caches: [KvCache; 2],
    scratch: Scratch,
    profiler: Profiler,
}

impl Runner for Forward {
    fn run(&mut self, batch: &mut Batch, kernels: &mut Kernels, take_states: TakeStates) {
        self.run_layers(batch, kernels);
        take_states(&mut self.hidden_states(batch));
        self.run_head(batch, kernels);
    }

    fn logits(&self) -> &Rows {
        &self.scratch.logits
    }

    fn profiler(&mut self) -> &mut Profiler {
        &mut self.profiler
    }

    fn spans(&self) -> &[Span] {
        &self.profiler.spans
    }
}

impl Forward {
    pub fn new(
        memory: &mut Memory,
        blueprint: &Blueprint,
        options: &Options,
        capacity: &Capacity,
        mut loading: Option<Loading>,
        mut reached: impl FnMut(Stage),
    ) -> Result<Self> {
        let (config, mut weights) = (blueprint.config.clone(), Weights::new(memory, blueprint, options.isa)?);
        loading.iter_mut().try_for_each(|(model, kernels)| weights.load(model, kernels))?;
        reached(Stage::Weights);
        let mut cache =
            |is_windowed, blocks| KvCache::new(memory, &config, is_windowed, blocks, options.kv_type);
        let mut caches = [cache(false, capacity.blocks)?, cache(true, capacity.window_blocks)?];
        if let Some((_, kernels)) = &mut loading {
            caches.iter_mut().for_each(|cache| kernels.make_resident(cache));
        }
        reached(Stage::KvCache);
        Ok(Self {
            ropes: loading.map_or(Vec::new(), |(model, _)| model.rotations(capacity.longest)),
            scratch: Scratch::new(memory, &config, &weights, capacity)?,
            profiler: Profiler::new(options.profile, config.layers),
            config,
            weights,
            caches,
        })
    }

    /// Adds the batch to the KV cache, and leaves it with only the rows that have an output.
    fn run_layers(&mut self, batch: &mut Batch, kernels: &mut Kernels) {
        self.embed(batch, kernels);
        self.profiler.finish(Op::Embed);
        for index in 0..self.config.layers {
            let layer = self.config.layer(index);
            self.project_and_store(batch, layer, kernels);
            // The last layer's keys and values are all that later tokens need of a row.
            if index + 1 == self.config.layers {
                self.scratch.keep(batch, |row| row.output.is_some());
            }
            if batch.rows.is_empty() {
                return;
            }
            self.attend(batch, layer, kernels);
            match self.config.experts {
                None => self.feed_forward(batch.rows.len(), index, kernels),
                Some(_) => self.ask_experts(batch.rows.len(), index, kernels),
            }
        }
    }

    fn embed(&mut self, batch: &Batch, kernels: &mut Kernels) {
        let Self { config, ropes, weights, scratch: s, .. } = self;
        let embedding = weights.matrix(None, Role::Embedding);
        kernels.each_row(&mut s.residual, batch.rows.len(), |index, row| {
            embedding.read_row(batch.rows[index].token.index(), row);
            row.iter_mut().for_each(|value| *value *= config.scales.embedding);
        });
        ropes
            .iter()
            .zip(&mut s.rotations)
            .for_each(|(rope, rotations)| kernels.rotations(batch, rope, rotations));
    }

    fn project_and_store(&mut self, batch: &Batch, layer: Layer, kernels: &mut Kernels) {
        let Self { config, weights, caches, scratch: s, .. } = self;
        let (rows, of) = (batch.rows.len(), Some(layer.index));
        kernels.prepare(&s.residual, rows, weights.norm(of, Role::AttentionNorm), &mut s.input);
        self.profiler.finish(Op::Encode);

        let qkv = [(Role::Query, &mut s.queries), (Role::Key, &mut s.keys), (Role::Value, &mut s.values)];
        kernels.project(&s.input, qkv.map(|(role, out)| (weights.matrix(of, role), out)));
        let norm = |role| Some((weights.norm(of, role)?, config.head_dim));
        kernels.adjust_heads(&mut s.queries, rows, weights.bias(of, Role::QueryBias), norm(Role::QueryNorm));
        kernels.adjust_heads(&mut s.keys, rows, weights.bias(of, Role::KeyBias), norm(Role::KeyNorm));
        kernels.adjust_heads(&mut s.values, rows, weights.bias(of, Role::ValueBias), None);
        self.profiler.finish(Op::Qkv);

        let (rotations, cache) =
            (layer.rope.map(|rope| &s.rotations[rope]), &mut caches[usize::from(layer.window.is_some())]);
        kernels.store_kv(batch, layer, [&s.keys, &s.values], rotations, cache);
        self.profiler.finish(Op::StoreKv);
    }

    fn attend(&mut self, batch: &Batch, layer: Layer, kernels: &mut Kernels) {
        let Self { caches, scratch: s, .. } = self;
        let (rotations, cache) =
            (layer.rope.map(|rope| &s.rotations[rope]), &caches[usize::from(layer.window.is_some())]);
        kernels.attend(
            Attention { batch, layer, queries: &s.queries, rotations, cache },
            &mut s.attention,
            &mut s.attended,
        );
        self.profiler.finish(Op::Attention);
        kernels.prepare(&s.attended, batch.rows.len(), None, &mut s.input);
        self.profiler.finish(Op::Encode);
        self.add_to_residual(
            batch.rows.len(),
            layer.index,
            Role::AttentionOutput,
            Role::PostAttentionNorm,
            kernels,
        );
        self.profiler.finish(Op::AttentionOutput);
    }

    fn feed_forward(&mut self, rows: usize, layer: usize, kernels: &mut Kernels) {
        let Self { config, weights, scratch: s, .. } = self;
        kernels.prepare(&s.residual, rows, weights.norm(Some(layer), Role::FfnNorm), &mut s.input);
        self.profiler.finish(Op::Encode);
        let matrices = [Role::Gate, Role::Up].map(|role| weights.matrix(Some(layer), role));
        kernels.project_gated(&s.input, matrices, config.family.activation, &mut s.hidden);
        self.profiler.finish(Op::GateUp);
        kernels.prepare(&s.hidden, rows, None, &mut s.input);
        self.profiler.finish(Op::Encode);
        self.add_to_residual(rows, layer, Role::Down, Role::PostFfnNorm, kernels);
        self.profiler.finish(Op::Down);
    }

    fn ask_experts(&mut self, rows: usize, layer: usize, kernels: &mut Kernels) {
        let Self { config, weights, scratch: s, .. } = self;
        let Mixture { router_input, scores, routing, input, results } =
            s.mixture.as_mut().expect("it has experts");
        let (matrix, norm) =
            (|role| weights.matrix(Some(layer), role), weights.norm(Some(layer), Role::FfnNorm));
        kernels.prepare(&s.residual, rows, norm, router_input);
        kernels.project(router_input, [(matrix(Role::Router), scores)]);
        routing.choose(scores, rows);
        let (groups, tokens) = (&routing.groups, &routing.tokens);
        kernels.gather(&s.residual, tokens.len(), |row| tokens[row], norm, input);
        self.profiler.finish(Op::Encode);
        kernels.project_groups(
            input,
            groups,
            matrix(Role::Gate),
            Some((matrix(Role::Up), config.family.activation)),
            &mut s.hidden,
        );
        self.profiler.finish(Op::GateUp);
        kernels.gather(&s.hidden, tokens.len(), |row| tokens[row].map(|_| row), None, input);
        self.profiler.finish(Op::Encode);
        kernels.project_groups(input, groups, matrix(Role::Down), None, results);
        kernels.mix(routing, results, rows, config.scales.residual, &mut s.residual);
        self.profiler.finish(Op::Down);
    }

    /// Ends a block, with the product of `matrix` and the input.
    fn add_to_residual(
        &mut self,
        rows: usize,
        layer: usize,
        matrix: Role,
        norm: Role,
        kernels: &mut Kernels,
    ) {
        let Self { config, weights, scratch: s, .. } = self;
        let matrix = weights.matrix(Some(layer), matrix);
        let Some(added) = &mut s.added else { return kernels.project_add(&s.input, matrix, &mut s.residual) };
        kernels.project(&s.input, [(matrix, added)]);
        kernels.add_rows(
            added,
            rows,
            weights.norm(Some(layer), norm),
            config.scales.residual,
            &mut s.residual,
        );
    }

    /// Those that the batch asks for, after [`Self::run_layers`].
    fn hidden_states<'a>(&'a self, batch: &'a Batch) -> impl Iterator<Item = HiddenState<'a>> {
        let norm = self.weights.norm(None, Role::OutputNorm).expect("every model has one");
        let rows = batch.rows.iter().enumerate().filter(|(_, row)| row.output == Some(Output::HiddenState));
        rows.map(move |(index, _)| HiddenState { residual: self.scratch.residual.row(index), norm })
    }

    /// Ends the pass with a row of logits for each row that asks for one.
    fn run_head(&mut self, batch: &mut Batch, kernels: &mut Kernels) {
        let Self { config, weights, scratch: s, .. } = self;
        s.keep(batch, |row| row.output == Some(Output::Logits));
        if batch.rows.is_empty() {
            return;
        }
        kernels.prepare(&s.residual, batch.rows.len(), weights.norm(None, Role::OutputNorm), &mut s.input);
        self.profiler.finish(Op::Encode);
        kernels.project(&s.input, [(weights.matrix(None, Role::Output), &mut s.logits)]);
        let Scales { logits: divisor, logit_cap, .. } = config.scales;
        if divisor != 1.0 || logit_cap.is_some() {
            let squeeze = |logit: f32| logit_cap.map_or(logit, |cap| cap * (logit / cap).tanh());
            kernels.each_row(&mut s.logits, batch.rows.len(), |_, row| {
                row.iter_mut().for_each(|logit| *logit = squeeze(*logit / divisor))
            });
        }
        self.profiler.finish(Op::Logits);
    }
}
