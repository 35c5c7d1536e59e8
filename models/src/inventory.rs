//! The tensors that a model has, with their names and shapes in a GGUF file.

use crate::config::Config;
use crate::family::{Activation, Norms};
use crate::gguf::DType;
use crate::layer::{Attention, Experts, FeedForward, KvSource, Mixer, Recurrent, RecurrentKind};
use crate::tensor::Role::{self, *};
use crate::tensor::TensorSpec;

/// In the order of a file: the embeddings, each layer's tensors in turn, then the output's. All are F32.
pub(crate) fn tensors(config: &Config) -> Vec<TensorSpec> {
    let mut list = Inventory { config, layer: None, tensors: Vec::new() };
    list.embeddings();
    for (index, layer) in config.layers.iter().enumerate() {
        list.layer = Some(index);
        list.norm_before(AttentionNorm, "attn_norm.weight");
        match layer.mixer {
            Mixer::Attention(attention) => list.attention(attention),
            Mixer::Recurrent(recurrent) => list.recurrent(recurrent),
        }
        list.norm_after(PostAttentionNorm, "post_attention_norm.weight", "attn_output_norm.weight");
        list.norm_before(FfnNorm, config.family.ffn_norm_name);
        list.feed_forward(layer.feed_forward);
        list.norm_after(PostFfnNorm, "post_ffw_norm.weight", "layer_output_norm.weight");
        list.end_of_layer();
    }
    list.layer = None;
    list.norm_before(OutputNorm, config.family.output_norm_name);
    list.head();
    list.tensors
}

struct Inventory<'a> {
    config: &'a Config,
    layer: Option<usize>,
    tensors: Vec<TensorSpec>,
}

impl Inventory<'_> {
    fn matrix(&mut self, role: Role, name: &'static str, rows: usize, cols: usize) -> TensorSpec {
        let spec =
            TensorSpec { layer: self.layer, ..TensorSpec::matrix(role, name, [rows, cols], DType::F32) };
        self.tensors.push(spec);
        spec
    }

    fn vector(&mut self, role: Role, name: &'static str, length: usize) -> TensorSpec {
        self.matrix(role, name, 1, length)
    }

    fn bias(&mut self, weights: TensorSpec) {
        let length = if weights.role.is_norm() { weights.cols } else { weights.rows };
        let rows = weights.experts.unwrap_or(1);
        self.tensors.push(TensorSpec { is_bias: true, rows, cols: length, experts: None, ..weights });
    }

    /// A matrix that has a bias in the families whose outputs do.
    fn projection(
        &mut self,
        role: Role,
        name: &'static str,
        [rows, cols]: [usize; 2],
        experts: Option<usize>,
    ) {
        let spec = TensorSpec {
            layer: self.layer,
            experts,
            ..TensorSpec::matrix(role, name, [rows, cols], DType::F32)
        };
        self.tensors.push(spec);
        if self.config.family.has_output_biases {
            self.bias(spec);
        }
    }

    fn norm_before(&mut self, role: Role, name: &'static str) {
        if matches!(self.config.family.norms, Norms::Before | Norms::BeforeAndAfter) {
            self.vector(role, name, self.config.dim);
        }
    }

    fn norm_after(&mut self, role: Role, name: &'static str, name_in_encoders: &'static str) {
        match self.config.family.norms {
            Norms::Before => {}
            Norms::BeforeAndAfter => _ = self.vector(role, name, self.config.dim),
            Norms::OfResidual => self.layer_norm(role, name_in_encoders),
        }
    }

    fn layer_norm(&mut self, role: Role, name: &'static str) {
        let weights = self.vector(role, name, self.config.dim);
        self.bias(weights);
    }

    fn embeddings(&mut self) {
        let config @ &Config { dim, vocab, .. } = self.config;
        self.matrix(Embedding, "token_embd.weight", vocab, dim);
        if let Some(per_layer_dim) = config.per_layer_dim {
            let width = config.layers.len() * per_layer_dim;
            self.matrix(PerLayerEmbedding, "per_layer_token_embd.weight", vocab, width);
            self.matrix(PerLayerProjection, "per_layer_model_proj.weight", width, dim);
            self.vector(PerLayerProjectionNorm, "per_layer_proj_norm.weight", per_layer_dim);
        }
        if config.family.is_encoder() {
            if config.attention_layers().all(|attention| !attention.has_rope) {
                self.matrix(PositionEmbedding, "position_embd.weight", config.context, dim);
            }
            if let Some(types) = config.token_types {
                self.matrix(TypeEmbedding, "token_types.weight", types, dim);
            }
            self.layer_norm(EmbeddingNorm, "token_embd_norm.weight");
        }
    }

    fn attention(&mut self, attention: Attention) {
        let Config { family, dim, fused, .. } = *self.config;
        let (queries, keys) = (attention.query_dim(), attention.kv_dim());
        let query_rows = if family.has_output_gates { 2 * queries } else { queries };
        let separate = [
            (Query, "attn_q.weight", query_rows),
            (Key, "attn_k.weight", keys),
            (Value, "attn_v.weight", keys),
        ];
        let count = match attention.kv_source {
            KvSource::Own => 3,
            KvSource::KeysAsValues => 2,
            KvSource::EarlierLayer => 1,
        };
        if fused.qkv && count == separate.len() {
            self.matrix(Qkv, "attn_qkv.weight", query_rows + 2 * keys, dim);
        } else {
            separate[..count].iter().for_each(|&(role, name, rows)| _ = self.matrix(role, name, rows, dim));
        }
        if attention.has_biases {
            let biases = [(Query, "attn_q.weight", queries), separate[1], separate[2]];
            for &(role, name, rows) in &biases[..count] {
                self.bias(TensorSpec {
                    layer: self.layer,
                    ..TensorSpec::matrix(role, name, [rows, dim], DType::F32)
                });
            }
        }
        if family.has_head_norms {
            self.vector(QueryNorm, "attn_q_norm.weight", attention.head_dim);
        }
        if family.has_head_norms && attention.stores_kv() {
            self.vector(KeyNorm, "attn_k_norm.weight", attention.head_dim);
        }
        if family.has_sinks {
            self.vector(Sinks, "attn_sinks.weight", attention.heads);
        }
        self.projection(AttentionOutput, "attn_output.weight", [dim, queries], None);
    }

    fn recurrent(&mut self, mixer: Recurrent) {
        let (dim, channels, Recurrent { inner_dim, heads, conv_kernel, .. }) =
            (self.config.dim, mixer.conv_dim(), mixer);
        match mixer.kind {
            RecurrentKind::DeltaRule => {
                if self.config.fused.delta_rule {
                    self.matrix(RecurrentInputs, "attn_qkv_gate.weight", channels + inner_dim, dim);
                    self.matrix(HeadGates, "ssm_beta_alpha.weight", 2 * heads, dim);
                } else {
                    self.matrix(ConvInput, "attn_qkv.weight", channels, dim);
                    self.matrix(OutputGate, "attn_gate.weight", inner_dim, dim);
                    self.matrix(WriteStrength, "ssm_beta.weight", heads, dim);
                    self.matrix(TimeStep, "ssm_alpha.weight", heads, dim);
                }
                self.time_step_bias(heads);
                self.matrix(Convolution, "ssm_conv1d.weight", channels, conv_kernel);
                self.vector(DecayRate, "ssm_a", heads);
                self.vector(RecurrentNorm, "ssm_norm.weight", mixer.value_dim());
                self.matrix(AttentionOutput, "ssm_out.weight", dim, inner_dim);
            }
            RecurrentKind::Mamba2 => {
                self.matrix(RecurrentInputs, "ssm_in.weight", inner_dim + channels + heads, dim);
                self.time_step_bias(heads);
                let convolution = self.matrix(Convolution, "ssm_conv1d.weight", channels, conv_kernel);
                self.bias(convolution);
                self.matrix(DecayRate, "ssm_a", heads, 1);
                self.matrix(Skip, "ssm_d", heads, 1);
                self.matrix(RecurrentNorm, "ssm_norm.weight", mixer.key_heads, inner_dim / mixer.key_heads);
                self.matrix(AttentionOutput, "ssm_out.weight", dim, inner_dim);
            }
            RecurrentKind::Convolution => {
                self.matrix(RecurrentInputs, "shortconv.in_proj.weight", 3 * inner_dim, dim);
                self.matrix(Convolution, "shortconv.conv.weight", channels, conv_kernel);
                self.matrix(AttentionOutput, "shortconv.out_proj.weight", dim, inner_dim);
            }
        }
    }

    fn time_step_bias(&mut self, heads: usize) {
        let weights = TensorSpec::matrix(TimeStep, "ssm_dt.weight", [heads, self.config.dim], DType::F32);
        self.bias(TensorSpec { layer: self.layer, ..weights });
    }

    fn feed_forward(&mut self, FeedForward { dense_dim, experts }: FeedForward) {
        let Config { family, dim, fused, .. } = *self.config;
        experts.inspect(|experts| self.experts(*experts));
        let Some(width) = dense_dim else { return };
        let is_named_shared = experts.is_some() && !family.has_learned_scales;
        let [gate, up, down] = match is_named_shared {
            true => ["ffn_gate_shexp.weight", "ffn_up_shexp.weight", "ffn_down_shexp.weight"],
            false => ["ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"],
        };
        if fused.gate_up && experts.is_none() {
            self.matrix(GateUp, up, 2 * width, dim);
        } else {
            if family.activation != Activation::ExactGelu {
                self.projection(Gate, gate, [width, dim], None);
            }
            self.projection(Up, up, [width, dim], None);
        }
        self.projection(Down, down, [dim, width], None);
        if experts.is_some() && family.has_output_gates {
            self.matrix(SharedExpertGate, "ffn_gate_inp_shexp.weight", 1, dim);
        }
        if experts.is_some() && family.has_learned_scales {
            self.vector(SharedExpertOutputNorm, "post_ffw_norm_1.weight", dim);
        }
    }

    fn experts(&mut self, Experts { count, dim: width, .. }: Experts) {
        let Config { family, dim, fused, .. } = *self.config;
        self.projection(Router, "ffn_gate_inp.weight", [count, dim], None);
        if fused.gate_up && !family.has_output_biases {
            self.projection(ExpertGateUp, "ffn_gate_up_exps.weight", [2 * width, dim], Some(count));
        } else {
            self.projection(ExpertGate, "ffn_gate_exps.weight", [width, dim], Some(count));
            self.projection(ExpertUp, "ffn_up_exps.weight", [width, dim], Some(count));
        }
        self.projection(ExpertDown, "ffn_down_exps.weight", [dim, width], Some(count));
        if family.has_learned_scales {
            self.vector(RouterNorm, "ffn_gate_inp.scale", dim);
            self.vector(ExpertInputNorm, "pre_ffw_norm_2.weight", dim);
            self.vector(ExpertScales, "ffn_down_exps.scale", count);
            self.vector(ExpertOutputNorm, "post_ffw_norm_2.weight", dim);
        }
    }

    fn end_of_layer(&mut self) {
        let Config { family, dim, per_layer_dim, .. } = *self.config;
        if let Some(width) = per_layer_dim {
            self.matrix(PerLayerGate, "inp_gate.weight", width, dim);
            self.matrix(PerLayerOutput, "proj.weight", dim, width);
            self.vector(PerLayerOutputNorm, "post_norm.weight", dim);
        }
        if family.has_learned_scales {
            self.vector(LayerScale, "layer_output_scale.weight", 1);
        }
    }

    fn head(&mut self) {
        let config @ &Config { dim, vocab, .. } = self.config;
        if let Some(classifier) = config.classifier {
            if classifier.has_pooler {
                self.projection(Pooler, "cls.weight", [dim, dim], None);
            }
            self.projection(Classifier, "cls.output.weight", [classifier.labels, dim], None);
        }
        if !config.tied && config.generates() {
            self.matrix(Output, "output.weight", vocab, dim);
        }
    }
}
