//! What each tensor of a decoder is for, and its name and shape.

use crate::family::RopeLayout;
use crate::gguf::{self, TensorEntry};
use crate::{Bytes, Config, DType};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    AttentionNorm,
    /// The next three in one.
    Qkv,
    Query,
    Key,
    Value,
    QueryBias,
    KeyBias,
    ValueBias,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    PostAttentionNorm,
    FfnNorm,
    Router,
    /// The next two in one.
    GateUp,
    Gate,
    Up,
    Down,
    PostFfnNorm,
    OutputNorm,
    Output,
}

use Role::*;

impl Role {
    /// Those of a layer's tensors in a file.
    pub(crate) fn in_layer(config: &Config) -> impl Iterator<Item = Self> + use<> {
        let (family, [is_qkv_fused, is_gate_fused]) = (config.family, config.fused);
        let groups: [(bool, &[Self]); 13] = [
            (true, &[AttentionNorm]),
            (is_qkv_fused, &[Qkv]),
            (!is_qkv_fused, &[Query, Key, Value]),
            (config.has_biases, &[QueryBias, KeyBias, ValueBias]),
            (family.has_head_norms, &[QueryNorm, KeyNorm]),
            (true, &[AttentionOutput]),
            (family.has_post_norms, &[PostAttentionNorm]),
            (true, &[FfnNorm]),
            (config.experts.is_some(), &[Router]),
            (is_gate_fused, &[GateUp]),
            (!is_gate_fused, &[Gate, Up]),
            (true, &[Down]),
            (family.has_post_norms, &[PostFfnNorm]),
        ];
        groups.into_iter().filter(|(is_there, _)| *is_there).flat_map(|(_, roles)| roles).copied()
    }

    pub fn is_norm(self) -> bool {
        matches!(
            self,
            AttentionNorm | QueryNorm | KeyNorm | PostAttentionNorm | FfnNorm | PostFfnNorm | OutputNorm
        )
    }

    /// Whether it is one row, and is not multiplied as a matrix.
    pub fn is_vector(self) -> bool {
        self.is_norm() || matches!(self, QueryBias | KeyBias | ValueBias)
    }

    /// Whether each expert has its own.
    fn is_of_experts(self) -> bool {
        matches!(self, GateUp | Gate | Up | Down)
    }

    /// The part of the model that it belongs to, as reports group weights.
    pub fn part(self) -> &'static str {
        match self {
            _ if self.is_norm() => "norms",
            Embedding => "embedding",
            Router | GateUp | Gate | Up | Down => "feed-forward",
            Output => "output head",
            _ => "attention",
        }
    }

    fn name(self, has_experts: bool) -> &'static str {
        match (self, has_experts) {
            (Embedding, _) => "token_embd.weight",
            (AttentionNorm, _) => "attn_norm.weight",
            (Qkv, _) => "attn_qkv.weight",
            (Query, _) => "attn_q.weight",
            (Key, _) => "attn_k.weight",
            (Value, _) => "attn_v.weight",
            (QueryBias, _) => "attn_q.bias",
            (KeyBias, _) => "attn_k.bias",
            (ValueBias, _) => "attn_v.bias",
            (QueryNorm, _) => "attn_q_norm.weight",
            (KeyNorm, _) => "attn_k_norm.weight",
            (AttentionOutput, _) => "attn_output.weight",
            (PostAttentionNorm, _) => "post_attention_norm.weight",
            (FfnNorm, _) => "ffn_norm.weight",
            (Router, _) => "ffn_gate_inp.weight",
            (GateUp, true) => "ffn_gate_up_exps.weight",
            (Gate, true) => "ffn_gate_exps.weight",
            (Up, true) => "ffn_up_exps.weight",
            (Down, true) => "ffn_down_exps.weight",
            (Gate, false) => "ffn_gate.weight",
            (GateUp | Up, false) => "ffn_up.weight",
            (Down, false) => "ffn_down.weight",
            (PostFfnNorm, _) => "post_ffw_norm.weight",
            (OutputNorm, _) => "output_norm.weight",
            (Output, _) => "output.weight",
        }
    }

    /// Outputs by inputs.
    fn shape(self, config: &Config) -> (usize, usize) {
        let Config { dim, ffn_dim, head_dim, .. } = *config;
        let [queries, keys] = [config.heads, config.kv_heads].map(|heads| heads * head_dim);
        match self {
            AttentionNorm | PostAttentionNorm | FfnNorm | PostFfnNorm | OutputNorm => (1, dim),
            QueryNorm | KeyNorm => (1, head_dim),
            QueryBias => (1, queries),
            KeyBias | ValueBias => (1, keys),
            Embedding | Output => (config.vocab, dim),
            Qkv => (queries + 2 * keys, dim),
            Query => (queries, dim),
            Key | Value => (keys, dim),
            AttentionOutput => (dim, queries),
            Router => (config.experts.map_or(0, |experts| experts.count), dim),
            GateUp => (2 * ffn_dim, dim),
            Gate | Up => (ffn_dim, dim),
            Down => (dim, ffn_dim),
        }
    }

    /// Where one of its outputs is in `layout`, given its place among rotated neighbours.
    pub(crate) fn place_in(self, layout: RopeLayout, config: &Config, output: usize) -> usize {
        let is_rotated = matches!(self, Query | Key | QueryBias | KeyBias | QueryNorm | KeyNorm);
        match output % config.head_dim {
            element if is_rotated && layout == RopeLayout::Halves && element < config.rope_dims => {
                output - element + element / 2 + element % 2 * (config.rope_dims / 2)
            }
            _ => output,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TensorSpec {
    pub role: Role,
    pub layer: Option<usize>,
    pub dtype: DType,
    /// Of each expert, if there are several matrices.
    pub rows: usize,
    pub cols: usize,
    pub experts: Option<usize>,
}

/// A tensor as the forward pass uses it, which in a file may be part of a larger one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Part {
    pub spec: TensorSpec,
    pub(crate) whole: TensorSpec,
    pub(crate) first_row: usize,
}

impl TensorSpec {
    /// Matrices are of `dtype`, or F16 where rows do not fill its blocks. Vectors and routers are F32.
    pub(crate) fn new(role: Role, layer: Option<usize>, config: &Config, dtype: DType) -> Self {
        let ((rows, cols), experts) = (role.shape(config), config.experts.filter(|_| role.is_of_experts()));
        let dtype = match () {
            _ if role.is_vector() || role == Router => DType::F32,
            _ if cols.is_multiple_of(dtype.block_size()) => dtype,
            _ => DType::F16,
        };
        Self { role, layer, dtype, rows, cols, experts: experts.map(|experts| experts.count) }
    }

    /// The tensor's name in a GGUF file.
    pub fn name(&self) -> String {
        let name = self.role.name(self.experts.is_some());
        self.layer.map_or_else(|| name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    /// Of all its experts.
    pub fn all_rows(&self) -> usize {
        self.rows * self.experts.unwrap_or(1)
    }

    /// Its size in a GGUF file.
    pub fn bytes(&self) -> Bytes {
        Bytes((self.all_rows() * gguf::row_bytes(self.dtype, self.cols)) as u64)
    }

    pub fn entry(&self) -> TensorEntry {
        TensorEntry {
            name: self.name(),
            dtype: self.dtype,
            rows: self.rows,
            cols: self.cols,
            matrices: self.experts,
        }
    }

    pub(crate) fn parts(self, config: &Config) -> impl Iterator<Item = Part> {
        let roles = match self.role {
            Qkv => vec![Query, Key, Value],
            GateUp => vec![Gate, Up],
            role => vec![role],
        };
        roles.into_iter().scan(0, move |end, role| {
            let (first_row, rows) = (*end, if role == self.role { self.rows } else { role.shape(config).0 });
            *end += rows;
            Some(Part { spec: Self { role, rows, ..self }, whole: self, first_row })
        })
    }
}
