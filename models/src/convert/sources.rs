//! Where each tensor of a file is in a checkpoint, and its rows from there.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use safetensors::Dtype;

use crate::error::{Result, invalid, unsupported};
use crate::{Blueprint, DType, Role, TensorSpec};

/// What a model with pictures puts before the names of its text model's tensors.
const PREFIXES: [&str; 3] = ["model.", "language_model.model.", "model.language_model."];
const UNUSED: [&str; 5] =
    ["rotary_emb.inv_freq", "lm_head.weight", "vision_tower.", "multi_modal_projector.", "vision_model."];

pub(super) struct Stored {
    pub shard: usize,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

/// One matrix or vector: a whole tensor of the checkpoint, or one expert's part of it.
pub(super) struct Source {
    pub name: String,
    pub shard: usize,
    pub dtype: DType,
    pub bytes: Range<usize>,
}

/// The names that it may have. `#` is an expert's number. `:0` and `:1` are the halves of each expert's rows.
fn names(spec: &TensorSpec, has_post_norms: bool) -> &'static [&'static str] {
    match (spec.role, spec.experts.is_some()) {
        (Role::Embedding, _) => &["embed_tokens.weight"],
        (Role::AttentionNorm, _) => &["input_layernorm.weight"],
        (Role::Qkv, _) => &["self_attn.qkv_proj.weight"],
        (Role::Query, _) => &["self_attn.q_proj.weight"],
        (Role::Key, _) => &["self_attn.k_proj.weight"],
        (Role::Value, _) => &["self_attn.v_proj.weight"],
        (Role::QueryBias, _) => &["self_attn.q_proj.bias"],
        (Role::KeyBias, _) => &["self_attn.k_proj.bias"],
        (Role::ValueBias, _) => &["self_attn.v_proj.bias"],
        (Role::QueryNorm, _) => &["self_attn.q_norm.weight"],
        (Role::KeyNorm, _) => &["self_attn.k_norm.weight"],
        (Role::AttentionOutput, _) => &["self_attn.o_proj.weight"],
        (Role::FfnNorm, _) if has_post_norms => &["pre_feedforward_layernorm.weight"],
        (Role::FfnNorm | Role::PostAttentionNorm, _) => &["post_attention_layernorm.weight"],
        (Role::Router, _) => &[
            "mlp.gate.weight",
            "block_sparse_moe.gate.weight",
            "block_sparse_moe.router.layer.weight",
            "block_sparse_moe.router.weight",
        ],
        (Role::GateUp, _) => &["mlp.gate_up_proj.weight"],
        (Role::Gate, false) => &["mlp.gate_proj.weight"],
        (Role::Up, false) => &["mlp.up_proj.weight"],
        (Role::Down, false) => &["mlp.down_proj.weight"],
        (Role::Gate, true) => &[
            "mlp.experts.#.gate_proj.weight",
            "block_sparse_moe.experts.#.w1.weight",
            "block_sparse_moe.input_linear.weight:0",
            "mlp.experts.gate_up_proj:0",
        ],
        (Role::Up, true) => &[
            "mlp.experts.#.up_proj.weight",
            "block_sparse_moe.experts.#.w3.weight",
            "block_sparse_moe.input_linear.weight:1",
            "mlp.experts.gate_up_proj:1",
        ],
        (Role::Down, true) => &[
            "mlp.experts.#.down_proj.weight",
            "block_sparse_moe.experts.#.w2.weight",
            "block_sparse_moe.output_linear.weight",
            "mlp.experts.down_proj",
        ],
        (Role::PostFfnNorm, _) => &["post_feedforward_layernorm.weight"],
        (Role::OutputNorm, _) => &["norm.weight"],
        (Role::Output, _) => &["lm_head.weight", "language_model.lm_head.weight"],
    }
}

/// For each of the blueprint's tensors, the source of each of its experts.
pub(super) fn find(blueprint: &Blueprint, stored: &HashMap<String, Stored>) -> Result<Vec<Vec<Source>>> {
    let has_embedding = |prefix: &&str| stored.contains_key(&format!("{prefix}embed_tokens.weight"));
    let prefix = PREFIXES.into_iter().find(has_embedding).unwrap_or(PREFIXES[0]);
    let source = |spec: &TensorSpec, expert: usize| {
        let start = match spec.layer {
            _ if spec.role == Role::Output => String::new(),
            Some(layer) => format!("{prefix}layers.{layer}."),
            None => prefix.into(),
        };
        let candidates =
            Vec::from_iter(names(spec, blueprint.config.family.has_post_norms).iter().map(|pattern| {
                let (name, half) = pattern
                    .split_once(':')
                    .map_or((*pattern, None), |(name, half)| (name, Some(usize::from(half == "1"))));
                (
                    start.clone() + &name.replace('#', &expert.to_string()),
                    half,
                    spec.experts.filter(|_| !name.contains('#')),
                )
            }));
        let found = candidates.iter().find_map(|candidate| Some((candidate, stored.get(&candidate.0)?)));
        let ((name, half, experts), tensor) =
            found.ok_or_else(|| invalid!("the tensor {:?} is missing", candidates[0].0))?;
        let halves = 1 + usize::from(half.is_some());
        let expected = Vec::from_iter(
            [*experts, (!spec.role.is_vector()).then_some(halves * spec.rows), Some(spec.cols)]
                .into_iter()
                .flatten(),
        );
        if tensor.shape != expected {
            return Err(invalid!(
                "{name:?} has the shape {:?}, but config.json makes it {expected:?}",
                tensor.shape
            ));
        }
        let dtype = match tensor.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => {
                return Err(unsupported!(
                    "{name:?} has the type {other}; only F32, F16 and BF16 can be converted"
                ));
            }
        };
        let size = spec.rows * spec.cols * dtype.type_size();
        let first = tensor.bytes.start + size * experts.map_or(0, |_| halves * expert + half.unwrap_or(0));
        Ok(Source { name: name.clone(), shard: tensor.shard, dtype, bytes: first..first + size })
    };
    let of_tensor =
        |spec: &TensorSpec| (0..spec.experts.unwrap_or(1)).map(|expert| source(spec, expert)).collect();
    let sources: Vec<Vec<Source>> = blueprint.tensors.iter().map(of_tensor).collect::<Result<_>>()?;
    let used = BTreeSet::from_iter(sources.iter().flatten().map(|source| &source.name));
    match stored
        .keys()
        .filter(|name| !used.contains(name) && !UNUSED.iter().any(|part| name.contains(part)))
        .min()
    {
        Some(extra) => Err(unsupported!(
            "the tensor {extra:?} is not supported in the architecture {:?}",
            blueprint.config.family.architecture
        )),
        None => Ok(sources),
    }
}
