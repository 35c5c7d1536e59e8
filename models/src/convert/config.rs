//! A checkpoint's config.json.

use std::f32::consts::TAU;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::config::{Experts, RopeScaling, Scales, Window, Yarn};
use crate::error::{Error, Result, invalid, unsupported};
use crate::rope::{DIVISORS, yarn_gain};
use crate::{Activation, Config, Family, files};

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
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    #[serde(alias = "n_positions")]
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    pub bos_token_id: Option<usize>,
    /// One id or a list.
    #[serde(default)]
    pub eos_token_id: Json,
    /// What only some families have.
    #[serde(flatten)]
    rest: Json,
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

    fn count(&self, key: &str) -> Option<usize> {
        self.rest[key].as_u64().map(|count| count as usize)
    }

    fn float(&self, key: &str) -> Option<f32> {
        float(&self.rest[key])
    }

    /// transformers 5 has the base in there too, and an entry for each kind of layer if they differ.
    fn rope(&self) -> &Json {
        let all = [&self.rest["rope_parameters"], &self.rest["rope_scaling"]]
            .into_iter()
            .find(|rope| rope.is_object())
            .unwrap_or(&Json::Null);
        all.get("full_attention").unwrap_or(all)
    }

    fn rope_kind(&self) -> &str {
        self.rope()["rope_type"].as_str().or(self.rope()["type"].as_str()).unwrap_or("default")
    }

    fn of_rope(&self, key: &str) -> Option<f32> {
        float(&self.rope()[key]).or(self.float(key))
    }

    fn expert_count(&self) -> Option<usize> {
        ["num_local_experts", "num_experts", "n_routed_experts"]
            .iter()
            .find_map(|key| self.count(key))
            .filter(|count| *count > 0)
    }

    /// The hyperparameters, if the engine computes this model as transformers would.
    pub fn runnable(&self) -> Result<Config> {
        Family::of_checkpoint(&self.model_type)
            .and_then(|family| self.of_family(family))
            .map_err(Error::in_file(&self.path))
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
                    "{:?} has recurrent layers, which are not supported and cannot be sized",
                    self.model_type
                ))
            }
            _ if self.expert_count() > Some(1) || has(&"kv_lora_rank") => Err(unsupported!(
                "the experts or the attention of {:?} are not supported, and cannot be sized",
                self.model_type
            )),
            _ => self.shape().checked(),
        }
    }

    fn shape(&self) -> Config {
        let head_dim = self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1));
        let is_tied_by_default = ["gemma3", "gemma3_text", "smollm3"].contains(&&*self.model_type)
            || Family::of_checkpoint(&self.model_type).is_err();
        Config {
            layers: self.num_hidden_layers,
            dim: self.hidden_size,
            ffn_dim: self
                .count("moe_intermediate_size")
                .or(self.intermediate_size)
                .unwrap_or(self.hidden_size.saturating_mul(4)),
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            head_dim,
            vocab: self.vocab_size,
            context: self.max_position_embeddings,
            norm_eps: self.rms_norm_eps.unwrap_or(1e-6),
            rope_base: self.of_rope("rope_theta").unwrap_or(if self.model_type.starts_with("gemma3") {
                1e6
            } else {
                10_000.0
            }),
            rope_dims: head_dim,
            tied: self.tie_word_embeddings.unwrap_or(is_tied_by_default),
            ..Config::PLAIN
        }
    }

    fn of_family(&self, family: &'static Family) -> Result<Config> {
        let activation = self.rest["hidden_activation"].as_str().or(self.rest["hidden_act"].as_str());
        let expected = if family.activation == Activation::Silu { "silu" } else { "gelu_pytorch_tanh" };
        if let Some(other) = activation.filter(|activation| *activation != expected) {
            return Err(unsupported!("the activation {other:?} is not supported; {expected:?} is"));
        }
        let is_set = |key: &str| ![Json::Null, json!(false), json!([])].contains(&self.rest[key]);
        let refused = [
            "attn_logit_softcapping",
            "use_bidirectional_attention",
            "mlp_only_layers",
            "mlp_bias",
            "quantization_config",
        ];
        if let Some(key) = refused.into_iter().find(|key| is_set(key)) {
            return Err(unsupported!("a model with {key} is not supported"));
        }
        if family.architecture == "qwen3moe"
            && (!is_set("norm_topk_prob") || self.count("decoder_sparse_step") > Some(1))
        {
            return Err(unsupported!("experts are supported only in every layer, and with norm_topk_prob"));
        }
        let (plain, (rope_scale, stretch)) = (self.shape(), self.stretch()?);
        let config = Config {
            family,
            rope_dims: (plain.head_dim as f32 * self.of_rope("partial_rotary_factor").unwrap_or(1.0))
                as usize,
            rope_scale,
            stretch,
            // A factor that is added to a config by hand is meant to lengthen the context.
            context: stretch
                .filter(|stretch| stretch.yarn.is_some())
                .map_or(0, |stretch| (stretch.first_context as f32 * rope_scale) as usize)
                .max(plain.context),
            window: self.window(family),
            experts: self
                .expert_count()
                .map(|count| Experts { count, used: self.count("num_experts_per_tok").unwrap_or(0) }),
            has_biases: family.architecture == "qwen2" || is_set("attention_bias"),
            fused: [family.architecture == "phi3"; 2],
            scales: Scales {
                embedding: self.float("embedding_multiplier").unwrap_or(if family.scales_embedding {
                    (plain.dim as f32).sqrt()
                } else {
                    1.0
                }),
                residual: self.float("residual_multiplier").unwrap_or(1.0),
                attention: self
                    .float("attention_multiplier")
                    .or(self.float("query_pre_attn_scalar").map(|width| width.sqrt().recip())),
                logits: self.float("logits_scaling").unwrap_or(1.0),
                logit_cap: self.float("final_logit_softcapping"),
            },
            ..plain
        };
        self.check_layers(&config)?;
        config.checked()
    }

    fn window(&self, family: &Family) -> Option<Window> {
        let kinds = self.rest["layer_types"].as_array();
        let full_every = kinds
            .map(|kinds| kinds.iter().position(|kind| kind == "full_attention").map_or(0, |first| first + 1));
        let local = float(&self.rest["rope_parameters"]["sliding_attention"]["rope_theta"])
            .or(self.float("rope_local_base_freq"));
        Some(Window {
            tokens: self.count("sliding_window").filter(|_| self.rest["use_sliding_window"] != false)?,
            full_every: full_every.or(self.count("sliding_window_pattern")).unwrap_or(family.full_every),
            rope_base: (family.full_every > 0).then(|| local.unwrap_or(10_000.0)),
        })
    }

    /// A file can describe its layers only by a period.
    fn check_layers(&self, config: &Config) -> Result<()> {
        let differs = |index: usize| {
            let (layer, kind, rotates) =
                (config.layer(index), &self.rest["layer_types"][index], &self.rest["no_rope_layers"][index]);
            let is_below_windows = kind.is_null() && self.count("max_window_layers") > Some(index);
            kind.is_string() && (kind == "sliding_attention") != layer.window.is_some()
                || is_below_windows && layer.window.is_some()
                || rotates.is_number() && (rotates == 1) != layer.rope.is_some()
        };
        match (0..config.layers.min(1 << 10)).find(|index| differs(*index)) {
            Some(index) => Err(unsupported!(
                "the window or the rotation of layer {index} follows a pattern that is not supported"
            )),
            None => Ok(()),
        }
    }

    /// The factor, and all else about it.
    fn stretch(&self) -> Result<(f32, Option<RopeScaling>)> {
        let first_context = self
            .of_rope("original_max_position_embeddings")
            .map_or(self.max_position_embeddings, |tokens| tokens as usize);
        let factor = float(&self.rope()["factor"])
            .unwrap_or(self.max_position_embeddings as f32 / first_context as f32);
        let stretch = |usual_gain: f32, yarn| {
            let (gain, temperature) = (
                self.of_rope("attention_factor").unwrap_or(usual_gain),
                self.of_rope("llama_4_scaling_beta").unwrap_or(0.0),
            );
            Some(RopeScaling { first_context, gain, yarn, temperature })
        };
        Ok(match self.rope_kind() {
            "default" | "llama3" => (1.0, None),
            "linear" => (factor, None),
            "longrope" | "su" => {
                (1.0, stretch((1.0 + factor.max(1.0).ln() / (first_context as f32).ln()).sqrt(), None))
            }
            "yarn" => {
                let weights = self
                    .of_rope("mscale")
                    .zip(self.of_rope("mscale_all_dim"))
                    .filter(|(own, all)| own * all != 0.0);
                let gain = weights.map_or(yarn_gain(factor, 1.0), |(own, all)| {
                    yarn_gain(factor, own) / yarn_gain(factor, all)
                });
                let turns =
                    [self.of_rope("beta_fast").unwrap_or(32.0), self.of_rope("beta_slow").unwrap_or(1.0)];
                (factor, stretch(gain, Some(Yarn { turns, is_rounded: self.rope()["truncate"] != false })))
            }
            other => {
                return Err(unsupported!(
                    "{other:?} rope scaling is not supported; linear, llama3, yarn and longrope are"
                ));
            }
        })
    }

    /// The tensors that divide the rotary frequencies, by name.
    pub fn rope_divisors(&self, config: &Config) -> Result<Vec<(&'static str, Vec<f32>)>> {
        let pairs = config.rope_dims / 2;
        let listed = |name, key: &str| {
            let values =
                Vec::<f32>::deserialize(&self.rope()[key]).ok().filter(|values| values.len() == pairs);
            values
                .map(|values| (name, values))
                .ok_or_else(|| invalid!("{key} in config.json must have {pairs} numbers"))
        };
        // Llama 3.1 stretches slow rotations by the full factor, fast ones not at all, and those between by a blend.
        let blended = |pair: usize| {
            let (low, high) = (
                self.of_rope("low_freq_factor").unwrap_or(1.0),
                self.of_rope("high_freq_factor").unwrap_or(4.0),
            );
            let turns = self.of_rope("original_max_position_embeddings").unwrap_or(8192.0)
                * config.rope_base.powf(-(pair as f32) / pairs as f32)
                / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            (kept + (1.0 - kept) / self.of_rope("factor").unwrap_or(8.0)).recip()
        };
        Ok(match self.rope_kind() {
            "llama3" => vec![(DIVISORS[0], (0..pairs).map(blended).collect())],
            "longrope" | "su" => {
                vec![listed(DIVISORS[1], "short_factor")?, listed(DIVISORS[2], "long_factor")?]
            }
            _ => Vec::new(),
        })
    }
}

fn float(value: &Json) -> Option<f32> {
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
    Json::from_iter(
        entries.filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), value.clone())),
    )
}
