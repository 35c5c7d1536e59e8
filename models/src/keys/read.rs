//! Reads hyperparameters.

use super::unknown;
use crate::config::{Classifier, Config, Fused, LlamaShape, Rope, RopeScaling, Scales, Yarn};
use crate::error::{Result, invalid, unsupported};
use crate::family::{Family, ends_period};
use crate::gguf::{Gguf, Metadata, Tensors};
use crate::layer::{Attention, Experts, FeedForward, KvSource, Layer, Mixer, Recurrent, RecurrentKind};
use crate::limits::layer_count;
use crate::rope::yarn_gain;

/// The keys that begin with an architecture's name.
struct Keys<'a>(&'a Metadata, &'a str);

impl Keys<'_> {
    fn count(&self, key: &str) -> Result<Option<usize>> {
        self.0.count(&format!("{}.{key}", self.1))
    }

    /// llama.cpp takes 0 for "not given".
    fn float(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.0.float(&format!("{}.{key}", self.1))?.filter(|value| *value != 0.0))
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.0.flag(&format!("{}.{key}", self.1))
    }

    fn missing(&self, key: &str) -> crate::Error {
        invalid!("the key {}.{key} is missing", self.1)
    }

    fn required(&self, key: &str) -> Result<usize> {
        self.count(key)?.ok_or_else(|| self.missing(key))
    }

    /// A key that is one count for all layers, or a list with one for each.
    fn of_layer(&self, key: &str, index: usize) -> Result<Option<usize>> {
        let Ok(Some(counts)) = self.0.counts(&format!("{}.{key}", self.1)) else { return self.count(key) };
        counts.get(index).map(|count| Some(*count)).ok_or_else(|| self.too_short(key, index))
    }

    fn flag_of_layer(&self, key: &str, index: usize) -> Result<Option<bool>> {
        let flags = self.0.flags(&format!("{}.{key}", self.1))?;
        flags.map(|flags| flags.get(index).copied().ok_or_else(|| self.too_short(key, index))).transpose()
    }

    fn too_short(&self, key: &str, index: usize) -> crate::Error {
        invalid!("{}.{key} has no entry for layer {index}", self.1)
    }

    fn scaled_rope(&self, plain: Rope, family: &Family, context: usize) -> Result<Rope> {
        let kind = self.0.text(&format!("{}.rope.scaling.type", self.1))?.unwrap_or("linear");
        if !["none", "linear", "yarn", "longrope"].contains(&kind) {
            return Err(unsupported!(
                "{kind:?} rope scaling is not supported; linear, yarn and longrope are"
            ));
        }
        let factor = self.float("rope.scaling.factor")?.or(self.float("rope.scale_linear")?);
        let factor = factor.filter(|_| kind == "linear" || kind == "yarn").unwrap_or(1.0);
        let yarn = Yarn {
            turns: [
                self.float("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                self.float("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
            ],
            is_rounded: self.flag("rope.scaling.yarn_truncate")?.unwrap_or(family.rounds_yarn()),
        };
        let usual_gain = yarn_gain(factor, 1.0)
            / yarn_gain(factor, self.float("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
        // `yarn_attn_factor` is not read, as in llama.cpp: its converter puts either the whole gain or a factor there.
        let gain = if kind == "yarn" { usual_gain } else { 1.0 };
        let first_context = self.count("rope.scaling.original_context_length")?;
        let scaling = RopeScaling {
            first_context: first_context.unwrap_or(context),
            gain: gain * self.float("rope.scaling.attn_factor")?.unwrap_or(1.0),
            yarn: (kind == "yarn").then_some(yarn),
            temperature: self.float("attention.temperature_scale")?.unwrap_or(0.0),
        };
        let is_plain =
            scaling == RopeScaling { first_context: context, gain: 1.0, yarn: None, temperature: 0.0 };
        Ok(Rope { factor, scaling: (!is_plain).then_some(scaling), ..plain })
    }

    /// It says which layers rotate their heads. Only the family's own pattern is supported.
    fn check_rope_pattern(&self, family: &Family) -> Result<()> {
        let key = format!("{}.attention.rope_pattern", self.1);
        let is_usual = |(layer, rotates): (usize, bool)| rotates != ends_period(layer, family.no_rope_every);
        match (0..).zip(self.0.flags(&key)?.unwrap_or_default()).all(is_usual) {
            true => Ok(()),
            false => Err(unsupported!("{key} has other layers without rotation than this architecture has")),
        }
    }

    fn window(&self, family: &Family, index: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(tokens) = self.count("attention.sliding_window")? else { return Ok(None) };
        let has_window = match self.count(PATTERN) {
            Ok(period) => !ends_period(index, period.or(family.full_attention_every)),
            Err(_) => self.flag_of_layer(PATTERN, index)? == Some(true),
        };
        Ok(has_window.then_some(tokens))
    }

    fn window_rope(&self, family: &Family, main: Rope) -> Result<Option<Rope>> {
        let base = self.float("rope.freq_base_swa")?.or(self.float("rope.local.freq_base")?);
        let base = if family.has_window_rope {
            base.or(Some(10_000.0))
        } else {
            base.filter(|base| *base != main.base)
        };
        let dims = self.count("rope.dimension_count_swa")?.or(self.count("attention.key_length_swa")?);
        Ok(base.map(|base| Rope::plain(base, dims.unwrap_or(main.dims))))
    }

    fn head_dim(&self, suffix: &str) -> Result<Option<usize>> {
        let [keys, values] =
            ["key", "value"].map(|kind| self.count(&format!("attention.{kind}_length{suffix}")));
        match (keys?, values?) {
            (Some(keys), Some(values)) if keys != values => {
                Err(unsupported!("heads with keys of {keys} and values of {values} are not supported"))
            }
            (keys, values) => Ok(keys.or(values)),
        }
    }

    /// `None` if the layer has attention.
    fn recurrent(&self, family: &Family, index: usize) -> Result<Option<Recurrent>> {
        let Some(kind) = family.recurrent else { return Ok(None) };
        let is_recurrent = match kind {
            RecurrentKind::DeltaRule => {
                let period = self.count("full_attention_interval")?.unwrap_or(4);
                self.flag_of_layer("attention.recurrent_layers", index)?
                    .unwrap_or(!ends_period(index, Some(period)))
            }
            _ => self.of_layer("attention.head_count_kv", index)? == Some(0),
        };
        Ok(match kind {
            _ if !is_recurrent => None,
            RecurrentKind::Convolution => Some(Recurrent::convolution(
                self.required("shortconv.l_cache")?,
                self.required("embedding_length")?,
            )),
            _ => Some(Recurrent {
                kind,
                conv_kernel: self.required("ssm.conv_kernel")?,
                inner_dim: self.required("ssm.inner_size")?,
                heads: self.required("ssm.time_step_rank")?,
                key_heads: self.required("ssm.group_count")?,
                key_dim: self.required("ssm.state_size")?,
            }),
        })
    }

    fn feed_forward(&self, family: &Family, index: usize) -> Result<FeedForward> {
        const WIDTH: &str = "feed_forward_length";
        let width = || self.of_layer(WIDTH, index)?.ok_or_else(|| self.missing(WIDTH));
        let Some(count) = self.count("expert_count")?.filter(|count| *count > 0) else {
            return width().map(FeedForward::dense);
        };
        let dim = self.count("expert_feed_forward_length")?.filter(|dim| *dim > 0).map_or_else(width, Ok)?;
        let experts = Some(Experts { count, used: self.required("expert_used_count")?, dim });
        if family.has_learned_scales {
            return Ok(FeedForward { dense_dim: Some(width()?), experts });
        }
        Ok(FeedForward {
            dense_dim: self.count("expert_shared_feed_forward_length")?.filter(|dim| *dim > 0),
            experts,
        })
    }

    fn attention(
        &self,
        family: &Family,
        tensors: &Tensors,
        plain: &LlamaShape,
        index: usize,
    ) -> Result<Attention> {
        let has = |name: &str| tensors.get(&format!("blk.{index}.{name}")).is_some();
        let window = self.window(family, index)?;
        // Granite's files use this key as a switch.
        let is_rope_off =
            family.architecture.starts_with("granite") && self.flag("rope.scaling.finetuned")? == Some(false);
        let kv_source = match self.count("attention.shared_kv_layers")?.unwrap_or(0) {
            shared if index >= plain.layers.saturating_sub(shared) => KvSource::EarlierLayer,
            _ if family.has_value_norms && has("attn_k.weight") && !has("attn_v.weight") => {
                KvSource::KeysAsValues
            }
            _ => KvSource::Own,
        };
        Ok(Attention {
            heads: plain.heads,
            kv_heads: self.of_layer("attention.head_count_kv", index)?.unwrap_or(plain.heads),
            head_dim: window.and(self.head_dim("_swa")?).unwrap_or(plain.head_dim),
            window,
            has_rope: !is_rope_off && !ends_period(index, family.no_rope_every),
            has_biases: has("attn_q.bias"),
            kv_source,
        })
    }

    fn mixer(&self, family: &Family, tensors: &Tensors, plain: &LlamaShape, index: usize) -> Result<Mixer> {
        if let Some(recurrent) = self.recurrent(family, index)? {
            return Ok(Mixer::Recurrent(recurrent));
        }
        self.attention(family, tensors, plain, index).map(Mixer::Attention)
    }

    fn scales(&self, family: &Family, plain: &LlamaShape) -> Result<Scales> {
        // No key says these. The largest Gemma 3 divides its scores by the width that each head has of the stream.
        let usual_attention = match (family.architecture, plain.layers) {
            ("gemma3", 62) => Some(((plain.dim / plain.heads.max(1)) as f32).sqrt().recip()),
            ("gemma4", _) => Some(1.0),
            _ => None,
        };
        let usual_embedding = if family.scales_embedding { (plain.dim as f32).sqrt() } else { 1.0 };
        Ok(Scales {
            embedding: self.float("embedding_scale")?.unwrap_or(usual_embedding),
            residual: self.float("residual_scale")?.unwrap_or(1.0),
            attention: self.float("attention.scale")?.or(usual_attention),
            logits: self.float("logit_scale")?.unwrap_or(1.0),
            logit_cap: self.float("final_logit_softcapping")?,
        })
    }

    /// The sizes of the first layer, and the hyperparameters of a Llama whose layers all have them.
    fn as_llama(&self, tensors: &Tensors) -> Result<(LlamaShape, Config)> {
        const EPSILON: &str = "attention.layer_norm_rms_epsilon";
        let embedding = tensors
            .get("token_embd.weight")
            .ok_or_else(|| invalid!("the tensor \"token_embd.weight\" is missing"))?;
        let (dim, heads) = (self.required("embedding_length")?, self.required("attention.head_count")?);
        // The last layers may be for multi-token prediction, which the engine does not use.
        let unused_layers = self.count("nextn_predict_layers")?.unwrap_or(0);
        let shape = LlamaShape {
            layers: layer_count(self.required("block_count")?.saturating_sub(unused_layers))?,
            dim,
            ffn_dim: self.of_layer("feed_forward_length", 0)?.unwrap_or(0),
            heads,
            kv_heads: self.of_layer("attention.head_count_kv", 0)?.unwrap_or(heads),
            head_dim: self.head_dim("")?.unwrap_or(dim / heads.max(1)),
            vocab: embedding.rows,
            context: self.required("context_length")?,
        };
        // Ollama's Gemma 3 files have names of their own for the bases, and leave out what is usual for that family.
        let is_gemma = self.1 == "gemma3";
        let base =
            self.0.float(&format!("{}.rope.freq_base", self.1))?.or(self.float("rope.global.freq_base")?);
        let norm_eps =
            self.float(EPSILON)?.or(self.float("attention.layer_norm_epsilon")?).or(is_gemma.then_some(1e-6));
        let config = Config {
            norm_eps: norm_eps.ok_or_else(|| self.missing(EPSILON))?,
            rope: Rope::plain(
                base.unwrap_or(if is_gemma { 1e6 } else { 10_000.0 }),
                self.count("rope.dimension_count")?.unwrap_or(shape.head_dim),
            ),
            tied: tensors.get("output.weight").is_none(),
            ..shape.config()
        };
        Ok((shape, config))
    }
}

fn fused(layers: &[Layer], tensors: &Tensors) -> Fused {
    let rows = |index: usize, name: &str| Some(tensors.get(&format!("blk.{index}.{name}"))?.rows);
    let first_attention = layers.iter().position(|layer| layer.attention().is_some());
    let is_up_doubled =
        layers[0].feed_forward.dense_dim.is_some_and(|dim| rows(0, "ffn_up.weight") == dim.checked_mul(2));
    Fused {
        qkv: first_attention.and_then(|index| rows(index, "attn_qkv.weight")).is_some(),
        gate_up: rows(0, "ffn_gate_up_exps.weight").is_some() || is_up_doubled,
        delta_rule: (0..layers.len()).any(|index| rows(index, "attn_qkv_gate.weight").is_some()),
    }
}

impl Config {
    /// Reads the keys of any dense decoder, as if it were a Llama.
    pub(crate) fn of_any_file(Gguf { metadata, tensors }: &Gguf, architecture: &str) -> Result<Self> {
        Keys(metadata, architecture).as_llama(tensors)?.1.checked()
    }

    pub(crate) fn of_file(Gguf { metadata, tensors }: &Gguf, family: &'static Family) -> Result<Self> {
        let keys = Keys(metadata, family.architecture);
        let (shape, plain) = keys.as_llama(tensors)?;
        unknown::refuse(metadata, family)?;
        keys.check_rope_pattern(family)?;
        let layer = |index| {
            Ok(Layer {
                mixer: keys.mixer(family, tensors, &shape, index)?,
                feed_forward: keys.feed_forward(family, index)?,
            })
        };
        let layers: Vec<Layer> = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        let rows = |name: &str| tensors.get(name).map(|tensor| tensor.rows);
        Self {
            family,
            rope: keys.scaled_rope(plain.rope, family, plain.context)?,
            window_rope: keys.window_rope(family, plain.rope)?,
            fused: fused(&layers, tensors),
            scales: keys.scales(family, &shape)?,
            per_layer_dim: keys.count("embedding_length_per_layer_input")?.filter(|dim| *dim > 0),
            token_types: rows("token_types.weight"),
            classifier: rows("cls.output.weight")
                .map(|labels| Classifier { labels, has_pooler: rows("cls.weight").is_some() }),
            layers,
            ..plain
        }
        .checked()
    }
}
