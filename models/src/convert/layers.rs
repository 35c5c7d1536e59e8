//! The layers that a config.json describes, if the engine computes them as transformers would.

use serde_json::Value as Json;

use super::config::CheckpointConfig;
use crate::error::{Error, Result, unsupported};
use crate::family::ends_period;
use crate::{
    Activation, Attention, Classifier, Config, Experts, Family, FeedForward, Fused, KvSource, Layer,
    LlamaShape, Mixer, Recurrent, RecurrentKind, Scales,
};

/// Keys that turn on something which the engine lacks.
const REFUSED: [&str; 7] = [
    "attn_logit_softcapping",
    "mlp_only_layers",
    "mlp_bias",
    "conv_bias",
    "mamba_proj_bias",
    "moe_every_n_layers",
    "prenorm",
];

impl CheckpointConfig {
    pub fn runnable(&self) -> Result<Config> {
        Family::of_checkpoint(&self.model_type)
            .and_then(|family| self.of_family(family))
            .map_err(Error::in_file(&self.path))
    }

    fn of_family(&self, family: &'static Family) -> Result<Config> {
        self.check_support(family)?;
        let (shape, plain) = self.as_llama()?;
        let layer = |index| {
            let mixer = self.mixer(family, &shape, index)?;
            Ok(Layer { mixer, feed_forward: self.feed_forward(family, &shape, index)? })
        };
        let layers: Vec<Layer> = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        let full = layers.iter().filter_map(Layer::attention).find(|attention| attention.window.is_none());
        let rope = self.main_rope(family, full.map_or(shape.head_dim, |attention| attention.head_dim))?;
        // A factor that is added to a config by hand is meant to lengthen the context.
        let yarn = rope.scaling.filter(|scaling| scaling.yarn.is_some());
        let scaled_context = yarn.map_or(0, |scaling| (scaling.first_context as f32 * rope.factor) as usize);
        let is_fused = family.architecture == "phi3";
        let mut config = Config {
            family,
            layers,
            rope,
            window_rope: self.window_rope(family, shape.head_dim),
            context: scaled_context.max(shape.context),
            fused: Fused { qkv: is_fused, gate_up: is_fused, ..Fused::default() },
            scales: self.scales(family, shape.dim),
            ..plain
        };
        // Granite 4's checkpoints without recurrent layers are stored as the older Granite.
        if family.recurrent == Some(RecurrentKind::Mamba2) && config.recurrent_layers().next().is_none() {
            config.family = Family::named(if config.experts().is_some() { "granitemoe" } else { "granite" })?;
        }
        if family.has_learned_scales {
            config.per_layer_dim = self.count("hidden_size_per_layer_input").filter(|dim| *dim > 0);
        }
        if family.is_encoder() {
            self.add_encoder(&mut config);
        }
        config.checked()
    }

    fn check_support(&self, family: &Family) -> Result<()> {
        let activation = self.rest["hidden_activation"].as_str().or(self.rest["hidden_act"].as_str());
        let expected = match family.activation {
            Activation::Gelu => "gelu_pytorch_tanh",
            Activation::ExactGelu => "gelu",
            _ => "silu",
        };
        if let Some(other) = activation.filter(|activation| *activation != expected) {
            return Err(unsupported!("the activation {other:?} is not supported; {expected:?} is"));
        }
        let differs =
            |key: &'static str, usual: Json| (self.is_set(key) && self.rest[key] != usual).then_some(key);
        let is_quantised = self.is_set("quantization_config") && !self.has_mxfp4_experts();
        let refused = (REFUSED.into_iter().find(|key| self.is_set(key)))
            .or(is_quantised.then_some("quantization_config"))
            .or(differs("use_bidirectional_attention", "vision".into()))
            .or(differs("swiglu_limit", 7.0.into()).filter(|key| self.rest[key] != 7))
            .or(differs("position_embedding_type", "absolute".into()).filter(|_| family.is_encoder()))
            .or(differs("activation_function", "swiglu".into()).filter(|_| family.is_encoder()))
            .or(["is_decoder", "rotary_emb_interleaved"]
                .into_iter()
                .find(|key| family.is_encoder() && self.is_set(key)));
        if let Some(key) = refused {
            return Err(unsupported!("a model with {key} is not supported"));
        }
        if family.architecture == "qwen3moe"
            && (!self.is_set("norm_topk_prob") || self.count("decoder_sparse_step") > Some(1))
        {
            return Err(unsupported!("experts are supported only in every layer, and with norm_topk_prob"));
        }
        Ok(())
    }

    pub fn has_mxfp4_experts(&self) -> bool {
        self.model_type == "gpt_oss" && self.rest["quantization_config"]["quant_method"] == "mxfp4"
    }

    fn mixer(&self, family: &Family, shape: &LlamaShape, index: usize) -> Result<Mixer> {
        let kind = self.rest["layer_types"][index].as_str();
        let is_recurrent = match (kind, self.rest["full_attn_idxs"].as_array()) {
            (Some(kind), _) => ["linear_attention", "mamba", "conv"].contains(&kind),
            (None, Some(full)) => !full.contains(&index.into()),
            (None, None) => !ends_period(index, self.count("full_attention_interval").or(Some(4))),
        };
        if let Some(kind) = family.recurrent.filter(|_| is_recurrent) {
            return self.recurrent(kind, shape.dim).map(Mixer::Recurrent);
        }
        let has_window = match kind {
            Some("sliding_attention") => true,
            Some("full_attention" | "attention") => false,
            Some(other) => return Err(unsupported!("a layer of the type {other:?} is not supported")),
            None => {
                let period = self.count("sliding_window_pattern").or(family.full_attention_every);
                !ends_period(index, period) && index >= self.count("max_window_layers").unwrap_or(0)
            }
        };
        let is_usually_rotated = !ends_period(index, family.no_rope_every);
        if self.rest["no_rope_layers"][index]
            .as_u64()
            .is_some_and(|rotates| (rotates == 1) != is_usually_rotated)
        {
            return Err(unsupported!(
                "the rotation of layer {index} follows a pattern that is not supported"
            ));
        }
        let is_rope_off =
            self.model_type == "granitemoehybrid" && self.rest["position_embedding_type"] != "rope";
        let attention = Attention {
            window: self
                .count("sliding_window")
                .filter(|_| has_window && self.rest["use_sliding_window"] != false),
            has_rope: is_usually_rotated && !is_rope_off,
            has_biases: family.architecture == "qwen2"
                || family.has_output_biases
                || self.is_set("attention_bias"),
            ..Attention::plain(shape.heads, shape.kv_heads, shape.head_dim)
        };
        if family.has_value_norms {
            return Ok(Mixer::Attention(self.as_in_gemma_4(attention, shape, index)));
        }
        Ok(Mixer::Attention(attention))
    }

    fn shares_kv(&self, shape: &LlamaShape, index: usize) -> bool {
        index >= shape.layers.saturating_sub(self.count("num_kv_shared_layers").unwrap_or(0))
    }

    /// Its layers without a window have larger heads, and its last layers may have no keys and values of their own.
    fn as_in_gemma_4(&self, mut attention: Attention, shape: &LlamaShape, index: usize) -> Attention {
        if attention.window.is_none() {
            let mut listed = self.rest["per_layer_config"].as_object().into_iter().flatten();
            let own = listed.find(|(number, _)| number.parse() == Ok(index)).map(|(_, own)| own);
            let of_layer = |key: &str| Some(own?[key].as_u64()? as usize);
            let usual_head_dim = if self.rest["per_layer_config"].is_null() { 512 } else { shape.head_dim };
            let has_one_projection = self.is_set("attention_k_eq_v");
            let global_kv_heads = self.count("num_global_key_value_heads").filter(|_| has_one_projection);
            attention.head_dim =
                of_layer("head_dim").or(self.count("global_head_dim")).unwrap_or(usual_head_dim);
            attention.kv_heads =
                of_layer("num_key_value_heads").or(global_kv_heads).unwrap_or(shape.kv_heads);
            attention.kv_source = if has_one_projection { KvSource::KeysAsValues } else { KvSource::Own };
        }
        if self.shares_kv(shape, index) {
            attention.kv_source = KvSource::EarlierLayer;
        }
        attention
    }

    fn recurrent(&self, kind: RecurrentKind, dim: usize) -> Result<Recurrent> {
        let mixer = match kind {
            RecurrentKind::Convolution => Recurrent::convolution(self.required("conv_L_cache")?, dim),
            RecurrentKind::DeltaRule => {
                let heads = self.required("linear_num_value_heads")?;
                Recurrent {
                    kind,
                    conv_kernel: self.required("linear_conv_kernel_dim")?,
                    inner_dim: heads.saturating_mul(self.required("linear_value_head_dim")?),
                    heads,
                    key_heads: self.required("linear_num_key_heads")?,
                    key_dim: self.required("linear_key_head_dim")?,
                }
            }
            RecurrentKind::Mamba2 => Recurrent {
                kind,
                conv_kernel: self.required("mamba_d_conv")?,
                inner_dim: dim.saturating_mul(self.required("mamba_expand")?),
                heads: self.required("mamba_n_heads")?,
                key_heads: self.required("mamba_n_groups")?,
                key_dim: self.required("mamba_d_state")?,
            },
        };
        Ok(mixer)
    }

    /// LFM2's config gives the width of a network that has no gate, and how to get the real one from that.
    fn lfm2_width(&self, listed: usize) -> usize {
        let width = self.count("block_ff_dim").unwrap_or(listed).min(1 << 30);
        if self.rest["block_auto_adjust_ff_dim"] == false {
            return width;
        }
        let scaled = (2 * width / 3) as f32 * self.float("block_ffn_dim_multiplier").unwrap_or(1.0);
        let multiple = self.count("block_multiple_of").unwrap_or(256);
        (scaled as usize).checked_next_multiple_of(multiple).unwrap_or(0)
    }

    fn feed_forward(&self, family: &Family, shape: &LlamaShape, index: usize) -> Result<FeedForward> {
        let experts =
            self.expert_count().filter(|_| self.rest["enable_moe_block"] != false).map(|count| Experts {
                count,
                used: self.count("num_experts_per_tok").unwrap_or(0),
                dim: self
                    .count("moe_intermediate_size")
                    .or(self.count("expert_intermediate_size"))
                    .unwrap_or(shape.ffn_dim),
            });
        let dense_dim = match family.architecture {
            "qwen35moe" => Some(self.required("shared_expert_intermediate_size")?),
            "granitehybrid" => Some(self.required("shared_intermediate_size")?),
            "lfm2" => Some(self.lfm2_width(shape.ffn_dim)),
            "gemma4" if self.is_set("use_double_wide_mlp") && self.shares_kv(shape, index) => {
                Some(shape.ffn_dim.saturating_mul(2))
            }
            "gemma4" => Some(shape.ffn_dim),
            _ => experts.is_none().then_some(shape.ffn_dim),
        };
        Ok(FeedForward { dense_dim, experts })
    }

    fn scales(&self, family: &Family, dim: usize) -> Scales {
        let usual_embedding = if family.scales_embedding { (dim as f32).sqrt() } else { 1.0 };
        Scales {
            embedding: self.float("embedding_multiplier").unwrap_or(usual_embedding),
            residual: self.float("residual_multiplier").unwrap_or(1.0),
            attention: (self.float("attention_multiplier"))
                .or(family.has_value_norms.then_some(1.0))
                .or(self.float("query_pre_attn_scalar").map(|width| width.sqrt().recip())),
            logits: self.float("logits_scaling").unwrap_or(1.0),
            logit_cap: self.float("final_logit_softcapping"),
        }
    }

    /// How many rows of the position embedding come before that of the first token.
    pub fn position_offset(&self) -> usize {
        if self.model_type.ends_with("roberta") {
            self.count("pad_token_id").unwrap_or(1).saturating_add(1)
        } else {
            0
        }
    }

    fn add_encoder(&self, config: &mut Config) {
        let trained = self.count("max_trained_positions").unwrap_or(usize::MAX);
        config.context = config.context.saturating_sub(self.position_offset()).min(trained);
        config.token_types =
            Some(self.count("type_vocab_size").unwrap_or(2).min(1 << 10)).filter(|types| *types > 0);
        config.fused.qkv = config.family.architecture == "nomic-bert";
        config.tied = true;
        let class = self.rest["architectures"][0].as_str().unwrap_or_default();
        let labels =
            self.rest["id2label"].as_object().map(|labels| labels.len()).or(self.count("num_labels"));
        config.classifier = class
            .ends_with("ForSequenceClassification")
            .then_some(Classifier { labels: labels.unwrap_or(2).clamp(1, 1 << 16), has_pooler: true });
    }
}
