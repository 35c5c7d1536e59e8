//! What each tensor is called in a transformers checkpoint.

use crate::{Config, Norms, Role, TensorSpec};

/// Which of a stored tensor's outputs are wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outputs {
    All,
    FirstHalf,
    SecondHalf,
    Even,
    Odd,
}

/// The names that a tensor's module may have, after the prefix of its layer. `#` stands for an expert's number.
pub(super) fn candidates(spec: &TensorSpec, config: &Config) -> Vec<(&'static str, Outputs)> {
    let whole = whole_tensors(spec.role, config).iter().map(|name| (*name, Outputs::All));
    let (fused, half): (&[&str], _) = match spec.role {
        Role::ExpertGate if config.family.has_output_biases => (&["mlp.experts.gate_up_proj"], Outputs::Even),
        Role::ExpertUp if config.family.has_output_biases => (&["mlp.experts.gate_up_proj"], Outputs::Odd),
        Role::ExpertGate => (&FUSED_EXPERTS, Outputs::FirstHalf),
        Role::ExpertUp => (&FUSED_EXPERTS, Outputs::SecondHalf),
        Role::Gate => (&["shared_mlp.input_linear"], Outputs::FirstHalf),
        Role::Up => (&["shared_mlp.input_linear"], Outputs::SecondHalf),
        _ => (&[], Outputs::All),
    };
    whole.chain(fused.iter().map(|name| (*name, half))).collect()
}

const FUSED_EXPERTS: [&str; 3] =
    ["block_sparse_moe.input_linear", "mlp.experts.gate_up_proj", "experts.gate_up_proj"];

fn whole_tensors(role: Role, config: &Config) -> &'static [&'static str] {
    use Role::*;
    match role {
        Embedding => &["embed_tokens", "embeddings.word_embeddings"],
        PositionEmbedding => &["embeddings.position_embeddings"],
        TypeEmbedding => &["embeddings.token_type_embeddings"],
        EmbeddingNorm => &["embeddings.LayerNorm", "emb_ln"],
        PerLayerEmbedding => &["embed_tokens_per_layer"],
        PerLayerProjection => &["per_layer_model_projection"],
        PerLayerProjectionNorm => &["per_layer_projection_norm"],
        AttentionNorm => &["input_layernorm", "operator_norm"],
        Qkv => &["self_attn.qkv_proj", "attn.Wqkv"],
        Query => &["self_attn.q_proj", "attention.self.query"],
        Key => &["self_attn.k_proj", "attention.self.key"],
        Value => &["self_attn.v_proj", "attention.self.value"],
        QueryNorm => &["self_attn.q_norm", "self_attn.q_layernorm"],
        KeyNorm => &["self_attn.k_norm", "self_attn.k_layernorm"],
        Sinks => &["self_attn.sinks"],
        RecurrentInputs => &["mamba.in_proj", "conv.in_proj"],
        ConvInput => &["linear_attn.in_proj_qkv"],
        OutputGate => &["linear_attn.in_proj_z"],
        WriteStrength => &["linear_attn.in_proj_b"],
        TimeStep => &["linear_attn.in_proj_a", "linear_attn.dt", "mamba.dt"],
        Convolution => &["linear_attn.conv1d", "mamba.conv1d", "conv.conv"],
        DecayRate => &["linear_attn.A_log", "mamba.A_log"],
        Skip => &["mamba.D"],
        RecurrentNorm => &["linear_attn.norm", "mamba.norm"],
        InputGate | HeadGates => unreachable!("the converter writes no such tensor"),
        AttentionOutput => &[
            "self_attn.o_proj",
            "self_attn.out_proj",
            "linear_attn.out_proj",
            "mamba.out_proj",
            "conv.out_proj",
            "attention.output.dense",
            "attn.out_proj",
        ],
        PostAttentionNorm => &["post_attention_layernorm", "attention.output.LayerNorm", "norm1"],
        FfnNorm if config.family.norms == Norms::BeforeAndAfter => &["pre_feedforward_layernorm"],
        FfnNorm => &["post_attention_layernorm", "ffn_norm"],
        GateUp => &["mlp.gate_up_proj"],
        Gate => &["mlp.gate_proj", "mlp.shared_expert.gate_proj", "feed_forward.w1", "mlp.fc12"],
        Up => {
            &["mlp.up_proj", "mlp.shared_expert.up_proj", "feed_forward.w3", "mlp.fc11", "intermediate.dense"]
        }
        Down => &[
            "mlp.down_proj",
            "mlp.shared_expert.down_proj",
            "shared_mlp.output_linear",
            "feed_forward.w2",
            "mlp.fc2",
            "output.dense",
        ],
        SharedExpertGate => &["mlp.shared_expert_gate"],
        Router => &[
            "mlp.gate",
            "mlp.router",
            "router.proj",
            "block_sparse_moe.gate",
            "block_sparse_moe.router.layer",
            "block_sparse_moe.router",
        ],
        ExpertGateUp => &FUSED_EXPERTS,
        ExpertGate => &["mlp.experts.#.gate_proj", "block_sparse_moe.experts.#.w1"],
        ExpertUp => &["mlp.experts.#.up_proj", "block_sparse_moe.experts.#.w3"],
        ExpertDown => &[
            "mlp.experts.#.down_proj",
            "block_sparse_moe.experts.#.w2",
            "block_sparse_moe.output_linear",
            "mlp.experts.down_proj",
            "experts.down_proj",
        ],
        PostFfnNorm => &["post_feedforward_layernorm", "output.LayerNorm", "norm2"],
        SharedExpertOutputNorm => &["post_feedforward_layernorm_1"],
        RouterNorm => &["router.scale"],
        ExpertInputNorm => &["pre_feedforward_layernorm_2"],
        ExpertScales => &["router.per_expert_scale"],
        ExpertOutputNorm => &["post_feedforward_layernorm_2"],
        PerLayerGate => &["per_layer_input_gate"],
        PerLayerOutput => &["per_layer_projection"],
        PerLayerOutputNorm => &["post_per_layer_input_norm"],
        LayerScale => &["layer_scalar"],
        OutputNorm => &["norm", "embedding_norm"],
        Pooler => &["pooler.dense", "classifier.dense"],
        Classifier if !config.family.is_encoder() => &["lm_head", "embed_tokens"],
        Classifier => &["classifier", "classifier.out_proj"],
        Output => &["lm_head", "language_model.lm_head"],
    }
}
