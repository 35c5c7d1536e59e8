//! The block of a layer whose mixer is attention.

use plateau_models::{Activation, Attention, KvSource, Role};

use super::pass::Pass;
use super::weights::LayerWeights;
use crate::kernels::attention::AttentionInputs;
use crate::running::profile::Op;

impl Pass<'_> {
    pub(super) fn attend(&mut self, layer: usize, attention: Attention) {
        let weights = self.weights.of_layer(layer);
        self.read_residual(weights, Role::AttentionNorm);
        self.project_heads(weights, attention);

        let (kv_layer, rope) = (self.caches.kv_layer(layer, attention), self.config.rope_index(&attention));
        if attention.stores_kv() {
            let s = &*self.scratch;
            let rotations = attention.has_rope.then(|| &s.rotations[rope]);
            self.kernels.store_kv(
                self.batch,
                kv_layer,
                [&s.keys, &s.values],
                rotations,
                self.caches.kv(attention),
            );
            self.profiler.finish(Op::StoreKv);
        }
        self.drop_rows_without_output(layer);
        if self.batch.rows.is_empty() {
            return;
        }

        let (rows, s) = (self.rows(), &mut *self.scratch);
        let inputs = AttentionInputs {
            batch: self.batch,
            layer: kv_layer,
            queries: &s.queries,
            rotations: attention.has_rope.then(|| &s.rotations[rope]),
            cache: self.caches.kv(attention),
            sinks: weights.vector(Role::Sinks),
        };
        self.kernels.attend(inputs, &mut s.attention, &mut s.mixed);
        self.profiler.finish(Op::Attention);
        if weights.has(Role::OutputGate) {
            self.kernels.multiply_rows(&mut s.mixed, rows, &s.gate, 0);
        }
        self.kernels.prepare(&s.mixed, rows, None, &mut s.input);
        self.profiler.finish(Op::Encode);
        self.add_to_residual(weights, Role::AttentionOutput, Role::PostAttentionNorm);
        self.profiler.finish(Op::AttentionOutput);
    }

    /// Computes the queries, and the keys and values unless they are an earlier layer's.
    fn project_heads(&mut self, weights: LayerWeights, attention: Attention) {
        let (config, rows, s, kernels) =
            (self.config, self.batch.rows.len(), &mut *self.scratch, &mut *self.kernels);
        let qkv = [(Role::Query, &mut s.queries), (Role::Key, &mut s.keys), (Role::Value, &mut s.values)];
        kernels.project_present(&s.input, qkv.map(|(role, out)| (weights.optional_matrix(role), out)));
        if let Some(gate) = weights.optional_matrix(Role::OutputGate) {
            kernels.project_gated(&s.input, gate, Activation::Sigmoid, None, &mut s.gate);
        }
        let head_dim = attention.head_dim;
        if attention.kv_source == KvSource::KeysAsValues {
            // The keys' elements were reordered for their rotation, and the values must have the file's order.
            let (keys, rope_dims) = (&s.keys, config.rope_of(&attention).dims);
            s.values.set_width(attention.kv_dim());
            kernels.each_row(&mut s.values, rows, |index, values| {
                for (values, keys) in values.chunks_mut(head_dim).zip(keys.row(index).chunks(head_dim)) {
                    for (element, key) in keys.iter().enumerate() {
                        values[config.family.rope_layout.place(element, rope_dims)] = *key;
                    }
                }
            });
        }
        if config.family.has_value_norms && attention.stores_kv() {
            kernels.normalize_heads(&mut s.values, rows, head_dim, None, config.norm_eps);
        }
        for (role, heads) in [(Role::QueryNorm, &mut s.queries), (Role::KeyNorm, &mut s.keys)] {
            if weights.has(role) {
                kernels.normalize_heads(heads, rows, head_dim, Some(weights.vector(role)), config.norm_eps);
            }
        }
        self.profiler.finish(Op::Qkv);
    }
}
