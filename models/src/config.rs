//! A decoder's hyperparameters, and their GGUF keys.

use crate::error::{Result, invalid, unsupported};
use crate::gguf::{Metadata, Value};

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub layers: usize,
    /// The width of the residual stream.
    pub dim: usize,
    /// The width inside the feed-forward network.
    pub ffn_dim: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    /// The longest sequence the model was trained for.
    pub context: usize,
    pub norm_eps: f32,
    pub rope_base: f32,
    /// How many of a head's dimensions rotate.
    pub rope_dims: usize,
    /// Linear rope scaling: positions are divided by this.
    pub rope_scale: f32,
    /// Whether the output head is the embedding matrix.
    pub tied: bool,
}

impl Config {
    /// Query heads for each KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Reads the keys of any dense decoder. `vocab` and `tied` are known only from the tensors.
    pub(crate) fn from_metadata(metadata: &Metadata, arch: &str, vocab: usize, tied: bool) -> Result<Self> {
        let count = |key: &str| metadata.count(&format!("{arch}.{key}"));
        let float = |key: &str| metadata.float(&format!("{arch}.{key}"));
        let missing = |key: &str| invalid!("the key {arch}.{key} is missing");
        let required = |key: &str| count(key)?.ok_or_else(|| missing(key));

        if let Some(experts @ 1..) = count("expert_count")? {
            return Err(unsupported!(
                "mixtures of experts are not supported, and this model has {experts} experts"
            ));
        }
        let (dim, heads) = (required("embedding_length")?, required("attention.head_count")?);
        let head_dim = count("attention.key_length")?.unwrap_or(dim / heads.max(1));
        if let Some(values) = count("attention.value_length")?.filter(|values| *values != head_dim) {
            return Err(unsupported!(
                "heads with keys of {head_dim} and values of {values} are not supported"
            ));
        }
        let factor = float("rope.scaling.factor")?.or(float("rope.scale_linear")?);
        let unscaled = metadata.text(&format!("{arch}.rope.scaling.type"))? == Some("none");
        let window = count("attention.sliding_window")?.filter(|window| *window > 0 && arch == "llama");
        let epsilon = "attention.layer_norm_rms_epsilon";
        Self {
            layers: required("block_count")?,
            dim,
            ffn_dim: required("feed_forward_length")?,
            heads,
            kv_heads: count("attention.head_count_kv")?.unwrap_or(heads),
            head_dim,
            vocab,
            // Inside its window, sliding attention is full attention; beyond it the two differ.
            context: required("context_length")?.min(window.unwrap_or(usize::MAX)),
            norm_eps: float(epsilon)?
                .or(float("attention.layer_norm_epsilon")?)
                .ok_or_else(|| missing(epsilon))?,
            rope_base: float("rope.freq_base")?.unwrap_or(10_000.0),
            rope_dims: count("rope.dimension_count")?.unwrap_or(head_dim),
            rope_scale: factor.filter(|factor| *factor != 0.0 && !unscaled).unwrap_or(1.0),
            tied,
        }
        .checked()
    }

    /// The keys of a Llama file with these hyperparameters.
    pub fn to_metadata(&self, name: &str) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.set_text("general.architecture", "llama");
        metadata.set_text("general.name", name);
        metadata.set_count("general.quantization_version", 2);
        for (key, count) in [
            ("llama.block_count", self.layers),
            ("llama.embedding_length", self.dim),
            ("llama.feed_forward_length", self.ffn_dim),
            ("llama.attention.head_count", self.heads),
            ("llama.attention.head_count_kv", self.kv_heads),
            ("llama.attention.key_length", self.head_dim),
            ("llama.attention.value_length", self.head_dim),
            ("llama.vocab_size", self.vocab),
            ("llama.context_length", self.context),
            ("llama.rope.dimension_count", self.rope_dims),
        ] {
            metadata.set_count(key, count);
        }
        metadata.set("llama.attention.layer_norm_rms_epsilon", Value::F32(self.norm_eps));
        metadata.set("llama.rope.freq_base", Value::F32(self.rope_base));
        if self.rope_scale != 1.0 {
            metadata.set_text("llama.rope.scaling.type", "linear");
            metadata.set("llama.rope.scaling.factor", Value::F32(self.rope_scale));
        }
        metadata
    }

    /// The limits are several times any published model's, and keep every product of sizes inside `usize`.
    pub(crate) fn checked(self) -> Result<Self> {
        for (what, value, limit) in [
            ("number of layers", self.layers, 1 << 10),
            ("embedding length", self.dim, 1 << 16),
            ("feed-forward length", self.ffn_dim, 1 << 18),
            ("number of heads", self.heads, 1 << 10),
            ("number of KV heads", self.kv_heads, self.heads),
            ("head size", self.head_dim, 256),
            ("vocabulary size", self.vocab, 1 << 21),
            ("context length", self.context, 1 << 24),
            ("number of rotary dimensions", self.rope_dims, self.head_dim),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(invalid!("the {what} is {value}; it must be from 1 to {limit}"));
            }
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err(invalid!("{} heads cannot share {} KV heads evenly", self.heads, self.kv_heads));
        }
        if !self.head_dim.is_multiple_of(2) || !self.rope_dims.is_multiple_of(2) {
            return Err(invalid!("the head size and the number of rotary dimensions must be even"));
        }
        for (what, value) in
            [("norm epsilon", self.norm_eps), ("rope base", self.rope_base), ("rope scale", self.rope_scale)]
        {
            if !(value.is_finite() && value > 0.0) {
                return Err(invalid!("the {what} is {value}; it must be a positive number"));
            }
        }
        Ok(self)
    }
}
