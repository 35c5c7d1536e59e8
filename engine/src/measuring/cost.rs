//! The arithmetic and the memory traffic of a step, from its shape alone.

use std::ops::AddAssign;

use plateau_models::{Attention, Blueprint, Config, FeedForward, Layer, Mixer, Role};

use crate::batch::StepShape;
use crate::device::Device;
use crate::kv_type::KvType;
use crate::running::profile::Op;

const FLOAT: f64 = size_of::<f32>() as f64;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    pub calls: f64,
    /// Multiply-accumulates.
    pub macs: f64,
    /// Of weights and cache; for an operation that has neither, of activations.
    pub bytes: f64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        *self = Self {
            calls: self.calls + other.calls,
            macs: self.macs + other.macs,
            bytes: self.bytes + other.bytes,
        };
    }
}

/// The matrices of one operation, in some layers.
#[derive(Debug, Clone, Copy, Default)]
struct Matrices {
    /// Those that one token meets.
    elements: f64,
    /// The bytes that every step reads, and those of experts, which it reads only if a token chooses them.
    dense_bytes: f64,
    expert_bytes: f64,
}

#[derive(Debug, Clone)]
pub struct CostModel {
    config: Config,
    kv_type: KvType,
    /// Of the scales of one token in one head of the cache.
    scale_bytes: usize,
    /// The first layer whose attention is only for the rows that have an output.
    first_narrow_layer: usize,
    /// For each operation, those that all rows go through, and those that only the rows with an output do.
    matrices: [[Matrices; 2]; Op::ALL.len()],
}

impl CostModel {
    pub fn new(blueprint: &Blueprint, kv_type: KvType) -> Self {
        Self::on(Device::Cpu, blueprint, kv_type)
    }

    pub fn on(device: Device, blueprint: &Blueprint, kv_type: KvType) -> Self {
        let (config, mut matrices) = (blueprint.config.clone(), [[Matrices::default(); 2]; _]);
        // An encoder's embedding is of all its rows.
        let first_narrow_layer =
            if config.family.is_encoder() { config.layers.len() } else { config.last_storing_layer() };
        for tensor in blueprint.parts().map(|part| part.spec).filter(|tensor| !tensor.is_vector()) {
            let op = match tensor.role {
                Role::Embedding if config.tied && config.generates() => Op::Logits,
                role if role.is_lookup_table() || role == Role::Router => continue,
                Role::AttentionOutput => Op::AttentionOutput,
                Role::Down | Role::ExpertDown => Op::Down,
                role if role < Role::AttentionOutput => Op::Qkv,
                role if role < Role::OutputNorm => Op::GateUp,
                _ => Op::Logits,
            };
            // That layer still makes keys and values for every row.
            let first_narrow = first_narrow_layer + usize::from(op == Op::Qkv);
            let is_narrow = op == Op::Logits || tensor.layer.is_some_and(|layer| layer >= first_narrow);
            let (own, used) = (
                &mut matrices[op as usize][usize::from(is_narrow)],
                tensor.experts.and(config.experts()).map(|experts| experts.used),
            );
            own.elements += (tensor.rows * tensor.cols * used.unwrap_or(1)) as f64;
            *if used.is_some() { &mut own.expert_bytes } else { &mut own.dense_bytes } +=
                tensor.bytes().0 as f64;
        }
        // A GPU's cache is of floats, which need no scales.
        let scale_bytes = if device == Device::Cpu { 2 * size_of::<f32>() } else { 0 };
        Self { config, kv_type, scale_bytes, first_narrow_layer, matrices }
    }

    pub fn cost(&self, op: Op, shape: &StepShape) -> Cost {
        let Config { dim, vocab, .. } = self.config;
        let (layers, rows, outputs) =
            (self.config.layers.len() as f64, shape.rows as f64, shape.outputs as f64);
        let (has_outputs, wide_layers) = (outputs.min(1.0), self.first_narrow_layer as f64);
        let calls = wide_layers + (layers - wide_layers) * has_outputs;
        let products = self.products(op, [rows, outputs]);
        let (calls, macs, bytes) = match op {
            Op::Schedule => (1.0, 0.0, 0.0),
            Op::Embed => (1.0, 0.0, rows * dim as f64 * FLOAT),
            Op::Encode => (layers + 3.0 * calls + has_outputs, 0.0, rows * self.encoded_values() * FLOAT),
            Op::Qkv => (layers.min(calls + 1.0 - has_outputs), products.macs, products.bytes),
            Op::StoreKv => {
                let storing = self.config.attention_layers().filter(Attention::stores_kv);
                (layers, 0.0, rows * storing.map(|attention| self.kv_bytes(attention)).sum::<f64>())
            }
            Op::Attention => {
                let Cost { macs, bytes, .. } = self.mixers(shape);
                let kept = (wide_layers + (layers - wide_layers) * outputs / rows.max(1.0)) / layers;
                (calls, macs * kept, bytes * calls / layers)
            }
            Op::AttentionOutput | Op::GateUp | Op::Down => (calls, products.macs, products.bytes),
            Op::Logits => (has_outputs, products.macs, products.bytes),
            Op::Sample => (1.0, 0.0, outputs * vocab as f64 * FLOAT),
        };
        Cost { calls, macs, bytes }
    }

    /// `rows` has all the rows of a step, and those that have an output.
    fn products(&self, op: Op, rows: [f64; 2]) -> Cost {
        let mut total = Cost::default();
        for (matrices, rows) in self.matrices[op as usize].iter().zip(rows).filter(|(_, rows)| *rows > 0.0) {
            // Tokens are taken to choose their experts evenly.
            let missed = self
                .config
                .experts()
                .map_or(0.0, |experts| (1.0 - experts.used as f64 / experts.count as f64).powf(rows));
            total.macs += rows * matrices.elements;
            total.bytes += matrices.dense_bytes + matrices.expert_bytes * (1.0 - missed);
        }
        total
    }

    /// Of one token in one layer, with its scales.
    fn kv_bytes(&self, attention: Attention) -> f64 {
        (self.kv_type.layer_bytes(attention) + attention.kv_heads * self.scale_bytes) as f64
    }

    /// The inputs of one token's products, in all layers.
    fn encoded_values(&self) -> f64 {
        let of_layer = |layer: &Layer| {
            let FeedForward { dense_dim, experts } = layer.feed_forward;
            let mixed = layer.attention().map_or(self.config.dim, |attention| attention.query_dim());
            2 * self.config.dim + mixed + dense_dim.unwrap_or(0) + experts.map_or(0, |experts| experts.dim)
        };
        self.config.layers.iter().map(of_layer).sum::<usize>() as f64
    }

    /// Of all layers, without their matrices. Sequences are taken to be alike in length.
    fn mixers(&self, shape: &StepShape) -> Cost {
        let (rows, sequences, mut total) = (shape.rows as f64, shape.outputs.max(1) as f64, Cost::default());
        for layer in &self.config.layers {
            let (macs, bytes) = match layer.mixer {
                Mixer::Attention(attention) => {
                    let window = attention.window.map_or(f64::INFINITY, |window| window as f64);
                    let attended = (shape.attended as f64).min(rows.max(1.0) * window);
                    let history = (shape.history as f64).min(sequences * window + rows);
                    (2.0 * attention.query_dim() as f64 * attended, history * self.kv_bytes(attention))
                }
                // A token goes over the state four times, in floats, which take twice as long as attention's integers.
                Mixer::Recurrent(mixer) => {
                    let floats = mixer.state_len() as f64;
                    (8.0 * rows * floats, 2.0 * sequences * floats * FLOAT)
                }
            };
            total += Cost { calls: 1.0, macs, bytes };
        }
        total
    }
}
