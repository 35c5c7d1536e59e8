//! A checkpoint's config.json.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::error::{Error, Result, invalid, unsupported};
use crate::limits::layer_count;
use crate::{Config, Family, LlamaShape, files};

/// Other names that some families use for a key.
const SYNONYMS: [(&str, &[&str]); 10] = [
    ("num_hidden_layers", &["n_layer"]),
    ("hidden_size", &["n_embd"]),
    ("intermediate_size", &["n_inner", "ffn_dim", "block_ff_dim"]),
    ("num_attention_heads", &["n_head"]),
    ("max_position_embeddings", &["n_positions"]),
    ("rms_norm_eps", &["norm_eps", "layer_norm_eps", "layer_norm_epsilon"]),
    ("rope_theta", &["rotary_emb_base"]),
    ("tie_word_embeddings", &["tie_embedding"]),
    ("num_local_experts", &["num_experts", "n_routed_experts"]),
    ("num_experts_per_tok", &["top_k_experts", "experts_per_token"]),
];

#[derive(Deserialize)]
pub(super) struct CheckpointConfig {
    #[serde(skip)]
    pub path: PathBuf,
    pub model_type: String,
    num_hidden_layers: usize,
    hidden_size: usize,
    pub intermediate_size: Option<usize>,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    pub max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    pub bos_token_id: Option<usize>,
    /// One id or a list.
    #[serde(default)]
    pub eos_token_id: Json,
    /// What only some families have.
    #[serde(flatten)]
    pub rest: Json,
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
        let json = of_the_text_model(&files::read_json(&path)?);
        let config = Self::deserialize(&json).map_err(|cause| {
            json["model_type"]
                .as_str()
                .and_then(|name| Family::of_checkpoint(name).err())
                .unwrap_or_else(|| invalid!("{cause}"))
        });
        Ok(Self { path: path.clone(), ..config.map_err(Error::in_file(&path))? })
    }

    pub fn count(&self, key: &str) -> Option<usize> {
        self.rest[key].as_u64().map(|count| count as usize)
    }

    pub fn float(&self, key: &str) -> Option<f32> {
        float(&self.rest[key])
    }

    pub fn expert_count(&self) -> Option<usize> {
        self.count("num_local_experts").filter(|count| *count > 0)
    }

    /// Whether the feed-forward network has three matrices, not two.
    pub fn has_gate(&self) -> bool {
        !["gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2"]
            .contains(&self.model_type.as_str())
    }

    /// As if it were a Llama, unless that would size it wrongly.
    pub fn nearest_llama(&self) -> Result<Config> {
        let mut kinds = self.rest["layer_types"].as_array().into_iter().flatten().filter_map(Json::as_str);
        let other_layers = kinds.any(|kind| !["full_attention", "sliding_attention"].contains(&kind));
        let has = |key: &&str| !self.rest[*key].is_null();
        match () {
            _ if other_layers
                || ["full_attention_interval", "mamba_d_state", "state_size", "conv_L_cache"]
                    .iter()
                    .any(has) =>
            {
                Err(unsupported!(
                    "{:?} is not supported, and its recurrent layers cannot be sized",
                    self.model_type
                ))
            }
            _ if self.expert_count() > Some(1) || has(&"kv_lora_rank") => Err(unsupported!(
                "the experts or the attention of {:?} are not supported, and cannot be sized",
                self.model_type
            )),
            _ => self.as_llama()?.1.checked(),
        }
    }

    /// Whether a key turns something on.
    pub fn is_set(&self, key: &str) -> bool {
        ![Json::Null, json!(false), json!([])].contains(&self.rest[key])
    }

    pub fn required(&self, key: &str) -> Result<usize> {
        self.count(key).ok_or_else(|| invalid!("{key} is missing, or is not a whole number"))
    }

    /// Its sizes, and the hyperparameters of a Llama that has them.
    pub fn as_llama(&self) -> Result<(LlamaShape, Config)> {
        let shape = LlamaShape {
            layers: layer_count(self.num_hidden_layers)?,
            dim: self.hidden_size,
            ffn_dim: self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4)),
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            head_dim: self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1)),
            vocab: self.vocab_size,
            context: self.max_position_embeddings,
        };
        let is_tied_by_default = Family::of_checkpoint(&self.model_type)
            .map_or(true, |family| ["gemma3", "gemma4", "smollm3", "lfm2"].contains(&family.architecture));
        let config = Config {
            norm_eps: self.rms_norm_eps.unwrap_or(1e-6),
            tied: self.tie_word_embeddings.unwrap_or(is_tied_by_default),
            ..shape.config()
        };
        Ok((shape, config))
    }
}

pub(super) fn float(value: &Json) -> Option<f32> {
    value.as_f64().map(|value| value as f32)
}

/// A model with pictures keeps most of this in `text_config`, and leaves out what is its class's default.
fn of_the_text_model(whole: &Json) -> Json {
    let text = whole.get("text_config").unwrap_or(whole);
    let is_gemma = [text, whole].iter().any(|config| {
        config["model_type"].as_str().is_some_and(|name| ["gemma3", "gemma3_text"].contains(&name))
    });
    let defaults = is_gemma.then(|| {
        json!({
            "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        })
    });
    let entries = defaults.iter().chain([whole, text]).filter_map(Json::as_object).flatten();
    let given = entries.filter(|(_, value)| !value.is_null());
    let mut config = Json::from_iter(given.map(|(key, value)| (key.clone(), value.clone())));
    for (key, synonyms) in SYNONYMS {
        if let Some(value) = [&key].into_iter().chain(synonyms).find_map(|name| config.get(name)).cloned() {
            config[key] = value;
        }
    }
    config
}
