//! Everything about a model but its values: enough to size it, check it or write it.

use std::collections::HashSet;

use crate::error::{Result, invalid, unsupported};
use crate::gguf::{self, Gguf, TensorEntry};
use crate::{Bytes, Config, DType};

/// Divisors of the rotary frequencies, which Llama 3.1 and later store as a tensor.
pub(crate) const ROPE_FACTORS: &str = "rope_freqs.weight";

/// What a tensor is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOutput,
    FfnNorm,
    Gate,
    Up,
    Down,
    OutputNorm,
    Output,
}

impl Role {
    const IN_LAYER: [Self; 9] = [
        Self::AttentionNorm,
        Self::Query,
        Self::Key,
        Self::Value,
        Self::AttentionOutput,
        Self::FfnNorm,
        Self::Gate,
        Self::Up,
        Self::Down,
    ];

    pub fn is_norm(self) -> bool {
        matches!(self, Self::AttentionNorm | Self::FfnNorm | Self::OutputNorm)
    }

    /// The part of the model that it belongs to, as reports group weights.
    pub fn part(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Query | Self::Key | Self::Value | Self::AttentionOutput => "attention",
            Self::Gate | Self::Up | Self::Down => "feed-forward",
            Self::AttentionNorm | Self::FfnNorm | Self::OutputNorm => "norms",
            Self::Output => "output head",
        }
    }

    /// The name in a GGUF file, and the name in a transformers checkpoint.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Embedding => ("token_embd", "model.embed_tokens"),
            Self::AttentionNorm => ("attn_norm", "input_layernorm"),
            Self::Query => ("attn_q", "self_attn.q_proj"),
            Self::Key => ("attn_k", "self_attn.k_proj"),
            Self::Value => ("attn_v", "self_attn.v_proj"),
            Self::AttentionOutput => ("attn_output", "self_attn.o_proj"),
            Self::FfnNorm => ("ffn_norm", "post_attention_layernorm"),
            Self::Gate => ("ffn_gate", "mlp.gate_proj"),
            Self::Up => ("ffn_up", "mlp.up_proj"),
            Self::Down => ("ffn_down", "mlp.down_proj"),
            Self::OutputNorm => ("output_norm", "model.norm"),
            Self::Output => ("output", "lm_head"),
        }
    }

    /// Outputs by inputs.
    fn shape(self, config: &Config) -> (usize, usize) {
        match self {
            Self::AttentionNorm | Self::FfnNorm | Self::OutputNorm => (1, config.dim),
            Self::Embedding | Self::Output => (config.vocab, config.dim),
            Self::Query => (config.heads * config.head_dim, config.dim),
            Self::Key | Self::Value => (config.kv_heads * config.head_dim, config.dim),
            Self::AttentionOutput => (config.dim, config.heads * config.head_dim),
            Self::Gate | Self::Up => (config.ffn_dim, config.dim),
            Self::Down => (config.dim, config.ffn_dim),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TensorSpec {
    pub role: Role,
    pub layer: Option<usize>,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
}

impl TensorSpec {
    /// The tensor's name in a GGUF file.
    pub fn name(&self) -> String {
        let (name, _) = self.role.names();
        self.layer.map_or_else(|| format!("{name}.weight"), |layer| format!("blk.{layer}.{name}.weight"))
    }

    pub(crate) fn checkpoint_name(&self) -> String {
        let (_, name) = self.role.names();
        self.layer
            .map_or_else(|| format!("{name}.weight"), |layer| format!("model.layers.{layer}.{name}.weight"))
    }

    /// Its size in a GGUF file.
    pub fn bytes(&self) -> Bytes {
        Bytes((self.rows * gguf::row_bytes(self.dtype, self.cols)) as u64)
    }

    pub fn entry(&self) -> TensorEntry {
        TensorEntry { name: self.name(), dtype: self.dtype, rows: self.rows, cols: self.cols }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Blueprint {
    pub name: String,
    pub config: Config,
    /// The embedding, each layer's tensors in turn, then the output's.
    pub tensors: Vec<TensorSpec>,
}

impl Blueprint {
    /// A model with matrices of `dtype`, or F16 where rows do not fill its blocks, and F32 norms.
    pub fn uniform(name: &str, config: Config, dtype: DType) -> Self {
        let layers = (0..config.layers).flat_map(|layer| Role::IN_LAYER.map(|role| (role, Some(layer))));
        let last = [Role::OutputNorm].into_iter().chain((!config.tied).then_some(Role::Output));
        let places = [(Role::Embedding, None)].into_iter().chain(layers).chain(last.map(|role| (role, None)));
        let tensors = places.map(|(role, layer)| {
            let (rows, cols) = role.shape(&config);
            let matrix = if cols.is_multiple_of(dtype.block_size()) { dtype } else { DType::F16 };
            TensorSpec { role, layer, dtype: if role.is_norm() { DType::F32 } else { matrix }, rows, cols }
        });
        Self { name: name.replace(char::is_control, " "), tensors: tensors.collect(), config }
    }

    /// Describes a Llama file, and refuses one that holds anything the forward pass would not use.
    pub(crate) fn from_gguf(file: &Gguf, fallback_name: &str) -> Result<Self> {
        let Gguf { metadata, tensors } = file;
        match metadata.text("general.architecture")? {
            Some("llama") => {}
            Some(other) => {
                return Err(unsupported!("the architecture {other:?} is not supported; only \"llama\" is"));
            }
            None => return Err(invalid!("the key general.architecture is missing")),
        }
        if let Some(kind) =
            metadata.text("llama.rope.scaling.type")?.filter(|k| !["none", "linear"].contains(k))
        {
            return Err(unsupported!("{kind:?} rope scaling is not supported; only linear scaling is"));
        }
        if metadata.float("llama.rope.scaling.attn_factor")?.is_some_and(|factor| factor != 1.0) {
            return Err(unsupported!("llama.rope.scaling.attn_factor is not supported"));
        }
        let find = |name: &str| tensors.get(name).ok_or_else(|| invalid!("the tensor {name:?} is missing"));
        let vocab = find("token_embd.weight")?.rows;
        let config = Config::from_metadata(metadata, "llama", vocab, tensors.get("output.weight").is_none())?;
        let name = metadata.text("general.name")?.filter(|name| !name.is_empty()).unwrap_or(fallback_name);

        let mut blueprint = Self::uniform(name, config, DType::Q8_0);
        for spec in &mut blueprint.tensors {
            let found = find(&spec.name())?;
            if (found.rows, found.cols) != (spec.rows, spec.cols) {
                let (name, rows, cols) = (spec.name(), spec.rows, spec.cols);
                return Err(invalid!(
                    "{name:?} is {} × {}, but the hyperparameters make it {rows} × {cols}",
                    found.rows,
                    found.cols
                ));
            }
            spec.dtype = found.dtype;
        }
        let used: HashSet<String> = blueprint.tensors.iter().map(TensorSpec::name).collect();
        match tensors.iter().map(|(name, _)| name).filter(|n| !used.contains(*n) && *n != ROPE_FACTORS).min()
        {
            Some(extra) => Err(unsupported!("the tensor {extra:?} is not supported in a Llama model")),
            None => Ok(blueprint),
        }
    }

    /// The size of the weights in a GGUF file.
    pub fn weight_bytes(&self) -> Bytes {
        Bytes(self.tensors.iter().map(|tensor| tensor.bytes().0).sum())
    }
}
