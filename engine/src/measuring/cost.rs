//! The arithmetic and the memory traffic of a step, from its shape alone.

use std::ops::AddAssign;

use plateau_models::{Blueprint, Config, Role};

use crate::batch::StepShape;
use crate::device::Device;
use crate::kv_type::KvType;
use crate::running::profile::Op;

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

#[derive(Debug, Clone)]
pub struct CostModel {
    config: Config,
    kv_token_bytes: f64,
    windowed_share: f64,
    /// For each operation, the elements that a token meets and the bytes of its matrices, in all layers.
    matrices: [(f64, f64); Op::ALL.len()],
}

impl CostModel {
    pub fn new(blueprint: &Blueprint, kv_type: KvType) -> Self {
        Self::on(Device::Cpu, blueprint, kv_type)
    }

    pub fn on(device: Device, blueprint: &Blueprint, kv_type: KvType) -> Self {
        let (config, mut matrices) = (blueprint.config.clone(), [(0.0, 0.0); _]);
        for tensor in blueprint.parts().map(|part| part.spec) {
            let op = match tensor.role {
                Role::Query | Role::Key | Role::Value => Op::Qkv,
                Role::AttentionOutput => Op::AttentionOutput,
                Role::Gate | Role::Up => Op::GateUp,
                Role::Down => Op::Down,
                Role::Output => Op::Logits,
                Role::Embedding if config.tied => Op::Logits,
                _ => continue,
            };
            let (elements, bytes): &mut (f64, f64) = &mut matrices[op as usize];
            (*elements, *bytes) = (
                *elements
                    + (tensor.rows
                        * tensor.cols
                        * tensor.experts.and(config.experts).map_or(1, |experts| experts.used))
                        as f64,
                *bytes + tensor.bytes().0 as f64,
            );
        }
        // A GPU's cache is of floats, which need no scales.
        let scale_bytes = if device == Device::Cpu { KvType::scale_bytes(&config).0 } else { 0 };
        let kv_token_bytes = (kv_type.token_bytes(&config).0 + scale_bytes) as f64;
        Self {
            windowed_share: config.layers_by_kind()[1] as f64 / config.layers as f64,
            config,
            kv_token_bytes,
            matrices,
        }
    }

    pub fn cost(&self, op: Op, shape: &StepShape) -> Cost {
        const FLOAT: f64 = size_of::<f32>() as f64;
        let Config { layers, dim, ffn_dim, heads, head_dim, vocab, .. } = self.config;
        let (layers, rows, outputs) = (layers as f64, shape.rows as f64, shape.outputs as f64);
        let ((elements, weight_bytes), query_dim) = (self.matrices[op as usize], (heads * head_dim) as f64);
        // After its keys and values, the last layer goes on only with the rows that have logits.
        let (has_outputs, kept) = (outputs.min(1.0), (layers - 1.0 + outputs / rows.max(1.0)) / layers);
        let calls = layers - 1.0 + has_outputs;
        // Tokens are taken to choose their experts evenly, and sequences to be alike in length.
        let missed = self
            .config
            .experts
            .filter(|_| op != Op::AttentionOutput)
            .map_or(0.0, |experts| (1.0 - experts.used as f64 / experts.count as f64).powf(rows));
        let (window, windowed) =
            (self.config.window.map_or(0.0, |window| window.tokens as f64), self.windowed_share);
        let within = |all: u64, most: f64| (1.0 - windowed) * all as f64 + windowed * most.min(all as f64);
        let (attended, history) =
            (within(shape.attended, rows * window), within(shape.history, outputs.max(1.0) * window + rows));
        let (calls, macs, bytes) = match op {
            Op::Schedule => (1.0, 0.0, 0.0),
            Op::Embed => (1.0, 0.0, rows * dim as f64 * FLOAT),
            Op::Encode => (
                layers + 3.0 * calls + has_outputs,
                0.0,
                layers * rows * ((2 * dim + ffn_dim) as f64 + query_dim) * FLOAT,
            ),
            Op::Qkv => (layers, rows * elements, weight_bytes),
            Op::StoreKv => (layers, 0.0, rows * self.kv_token_bytes),
            Op::Attention => (
                calls,
                2.0 * query_dim * attended * layers * kept,
                history * self.kv_token_bytes * calls / layers,
            ),
            Op::AttentionOutput | Op::GateUp | Op::Down => {
                (calls, rows * elements * kept, weight_bytes * (1.0 - missed) * calls / layers)
            }
            Op::Logits => (has_outputs, outputs * elements, has_outputs * weight_bytes),
            Op::Sample => (1.0, 0.0, outputs * vocab as f64 * FLOAT),
        };
        Cost { calls, macs, bytes }
    }
}
