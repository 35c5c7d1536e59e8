//! A checkpoint's config.json.

use std::f32::consts::TAU;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Result, invalid, unsupported};
use crate::{Config, files};

#[derive(Deserialize)]
pub(super) struct CheckpointConfig {
    #[serde(skip)]
    path: PathBuf,
    model_type: String,
    #[serde(alias = "n_layer")]
    num_hidden_layers: usize,
    #[serde(alias = "n_embd")]
    hidden_size: usize,
    #[serde(alias = "n_inner", alias = "ffn_dim")]
    intermediate_size: Option<usize>,
    #[serde(alias = "n_head")]
    num_attention_heads: usize,
    #[serde(alias = "num_experts", alias = "n_routed_experts")]
    num_local_experts: Option<usize>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    #[serde(alias = "n_positions")]
    max_position_embeddings: usize,
    sliding_window: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Where transformers 5 keeps the last two.
    rope_parameters: Option<Rope>,
    tie_word_embeddings: Option<bool>,
    pub bos_token_id: Option<usize>,
    /// One id or a list.
    #[serde(default)]
    pub eos_token_id: serde_json::Value,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

impl Rope {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }
}

impl CheckpointConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        if !path.is_file() {
            let folder = folder.display();
            return Err(invalid!(
                "{folder} has no config.json: give a transformers checkpoint, or a GGUF file itself"
            ));
        }
        let json: serde_json::Value = files::read_json(&path)?;
        let config = Self::deserialize(json.get("text_config").unwrap_or(&json)).map_err(|cause| {
            match json["model_type"].as_str() {
                Some(other) if !is_llama(other) => unsupported_architecture(other),
                _ => invalid!("{cause}"),
            }
        });
        Ok(Self { path: path.clone(), ..config.map_err(Error::in_file(&path))? })
    }

    fn rope(&self) -> Option<&Rope> {
        self.rope_parameters.as_ref().or(self.rope_scaling.as_ref())
    }

    /// The hyperparameters, if the engine computes this model as transformers would.
    pub fn runnable(&self) -> Result<Config> {
        self.obstacle().map_or_else(|| self.shape(), Err).map_err(Error::in_file(&self.path))
    }

    pub fn obstacle(&self) -> Option<Error> {
        match (self.rope().map_or("default", Rope::kind), self.hidden_act.as_deref().unwrap_or("silu")) {
            _ if !is_llama(&self.model_type) => Some(unsupported_architecture(&self.model_type)),
            ("default" | "linear" | "llama3", "silu") => None,
            (scaling, "silu") => {
                Some(unsupported!("{scaling:?} rope scaling is not supported; linear and llama3 are"))
            }
            (_, activation) => {
                Some(unsupported!("the activation {activation:?} is not supported; only \"silu\" is"))
            }
        }
    }

    /// Whether the feed-forward network has three matrices, not two.
    pub fn has_gate(&self) -> bool {
        !["gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2"]
            .contains(&self.model_type.as_str())
    }

    pub fn shape(&self) -> Result<Config> {
        if let Some(experts @ 2..) = self.num_local_experts {
            return Err(unsupported!(
                "mixtures of experts are not supported, and this model has {experts} experts"
            ));
        }
        let head_dim = self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1));
        Config {
            layers: self.num_hidden_layers,
            dim: self.hidden_size,
            ffn_dim: self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4)),
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            head_dim,
            vocab: self.vocab_size,
            // Inside its window, sliding attention is full attention; beyond it the two differ.
            context: self
                .max_position_embeddings
                .min(self.sliding_window.filter(|_| is_llama(&self.model_type)).unwrap_or(usize::MAX)),
            norm_eps: self.rms_norm_eps.unwrap_or(1e-6),
            rope_base: self.rope().and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0),
            rope_dims: head_dim,
            rope_scale: self
                .rope()
                .filter(|rope| rope.kind() == "linear")
                .and_then(|rope| rope.factor)
                .unwrap_or(1.0),
            tied: self.tie_word_embeddings.unwrap_or(!is_llama(&self.model_type)),
        }
        .checked()
    }

    /// Llama 3.1's divisors: slow rotations are stretched by the full factor, fast ones not at all,
    /// and those between by a blend.
    pub fn rope_factors(&self, config: &Config) -> Option<Vec<f32>> {
        let rope = self.rope().filter(|rope| rope.kind() == "llama3")?;
        let (low, high) = (rope.low_freq_factor.unwrap_or(1.0), rope.high_freq_factor.unwrap_or(4.0));
        let trained = rope.original_max_position_embeddings.unwrap_or(8192.0);
        let pairs = config.rope_dims / 2;
        let divisor = |pair: usize| {
            let turns = trained * config.rope_base.powf(-(pair as f32) / pairs as f32) / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            (kept + (1.0 - kept) / rope.factor.unwrap_or(8.0)).recip()
        };
        Some((0..pairs).map(divisor).collect())
    }
}

fn is_llama(model_type: &str) -> bool {
    matches!(model_type, "llama" | "mistral")
}

fn unsupported_architecture(model_type: &str) -> Error {
    unsupported!("the architecture {model_type:?} is not supported; \"llama\" and \"mistral\" are")
}
