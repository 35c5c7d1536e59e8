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

/// The matrices of one operation, in all layers.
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
    matrices: [Matrices; Op::ALL.len()],
}

impl CostModel {
    pub fn new(blueprint: &Blueprint, kv_type: KvType) -> Self {
        Self::on(Device::Cpu, blueprint, kv_type)
    }

    pub fn on(device: Device, blueprint: &Blueprint, kv_type: KvType) -> Self {
        let (config, mut matrices) = (blueprint.config.clone(), [Matrices::default(); _]);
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
            let (own, used) = (
                &mut matrices[op as usize],
                tensor.experts.and(config.experts()).map(|experts| experts.used),
            );
            own.elements += (tensor.rows * tensor.cols * used.unwrap_or(1)) as f64;
            *if used.is_some() { &mut own.expert_bytes } else { &mut own.dense_bytes } +=
                tensor.bytes().0 as f64;
        }
        // A GPU's cache is of floats, which need no scales.
        let scale_bytes = if device == Device::Cpu { 2 * size_of::<f32>() } else { 0 };
        Self { config, kv_type, scale_bytes, matrices }
    }

    pub fn cost(&self, op: Op, shape: &StepShape) -> Cost {
        let Config { dim, vocab, .. } = self.config;
        let (layers, rows, outputs) =
            (self.config.layers.len() as f64, shape.rows as f64, shape.outputs as f64);
        let Matrices { elements, dense_bytes, expert_bytes } = self.matrices[op as usize];
        // After its keys and values, the last layer goes on only with the rows that have logits.
        let (has_outputs, kept) = (outputs.min(1.0), (layers - 1.0 + outputs / rows.max(1.0)) / layers);
        let calls = layers - 1.0 + has_outputs;
        // Tokens are taken to choose their experts evenly.
        let missed = self
            .config
            .experts()
            .map_or(0.0, |experts| (1.0 - experts.used as f64 / experts.count as f64).powf(rows));
        let weight_bytes = dense_bytes + expert_bytes * (1.0 - missed);
        let (calls, macs, bytes) = match op {
            Op::Schedule => (1.0, 0.0, 0.0),
            Op::Embed => (1.0, 0.0, rows * dim as f64 * FLOAT),
            Op::Encode => (layers + 3.0 * calls + has_outputs, 0.0, rows * self.encoded_values() * FLOAT),
            Op::Qkv => (layers, rows * elements, weight_bytes),
            Op::StoreKv => {
                let storing = self.config.attention_layers().filter(Attention::stores_kv);
                (layers, 0.0, rows * storing.map(|attention| self.kv_bytes(attention)).sum::<f64>())
            }
            Op::Attention => {
                let Cost { macs, bytes, .. } = self.mixers(shape);
                (calls, macs * kept, bytes * calls / layers)
            }
            Op::AttentionOutput | Op::GateUp | Op::Down => {
                (calls, rows * elements * kept, weight_bytes * calls / layers)
            }
            Op::Logits => (has_outputs, outputs * elements, has_outputs * weight_bytes),
            Op::Sample => (1.0, 0.0, outputs * vocab as f64 * FLOAT),
        };
        Cost { calls, macs, bytes }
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
