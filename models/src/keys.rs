//! A decoder's hyperparameters as the keys of a GGUF file.

use crate::config::{Config, Experts, RopeScaling, Scales, Window, Yarn};
use crate::error::{Result, invalid, unsupported};
use crate::family::Family;
use crate::gguf::{Gguf, Metadata, Value};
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

    /// The factor, and all else about it.
    fn stretch(&self, context: usize) -> Result<(f32, Option<RopeScaling>)> {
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
            is_rounded: self.flag("rope.scaling.yarn_truncate")?.unwrap_or(true),
        };
        let usual_gain = yarn_gain(factor, 1.0)
            / yarn_gain(factor, self.float("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
        // `yarn_attn_factor` is not read, as in llama.cpp: its converter puts either the whole gain or a factor there.
        let gain = if kind == "yarn" { usual_gain } else { 1.0 };
        let first_context = self.count("rope.scaling.original_context_length")?;
        let stretch = RopeScaling {
            first_context: first_context.unwrap_or(context),
            gain: gain * self.float("rope.scaling.attn_factor")?.unwrap_or(1.0),
            yarn: (kind == "yarn").then_some(yarn),
            temperature: self.float("attention.temperature_scale")?.unwrap_or(0.0),
        };
        let is_plain =
            stretch == RopeScaling { first_context: context, gain: 1.0, yarn: None, temperature: 0.0 };
        Ok((factor, (!is_plain).then_some(stretch)))
    }

    /// It says which layers rotate their heads. Only the family's own pattern is supported.
    fn check_rope_pattern(&self, family: &Family) -> Result<()> {
        let key = format!("{}.attention.rope_pattern", self.1);
        let is_usual =
            |(layer, rotates): (usize, bool)| rotates != layer.is_multiple_of(family.unrotated_every);
        match (1..).zip(self.0.flags(&key)?.unwrap_or_default()).all(is_usual) {
            true => Ok(()),
            false => Err(unsupported!("{key} has other layers without rotation than this architecture has")),
        }
    }

    fn window(&self, family: &Family) -> Result<Option<Window>> {
        let Some(tokens) = self.count("attention.sliding_window")? else { return Ok(None) };
        let rope_base = self.float("rope.freq_base_swa")?.or(self.float("rope.local.freq_base")?);
        let rope_base = rope_base.or((family.full_every > 0).then_some(10_000.0));
        let full_every = self.count("attention.sliding_window_pattern")?.unwrap_or(family.full_every);
        Ok(Some(Window { tokens, full_every, rope_base }))
    }
}

impl Config {
    /// Reads the keys of any dense decoder, as if it were a Llama.
    pub(crate) fn of_any_file(Gguf { metadata, tensors }: &Gguf, architecture: &str) -> Result<Self> {
        let (keys, epsilon) = (Keys(metadata, architecture), "attention.layer_norm_rms_epsilon");
        let embedding = tensors
            .get("token_embd.weight")
            .ok_or_else(|| invalid!("the tensor \"token_embd.weight\" is missing"))?;
        let (dim, heads) = (keys.required("embedding_length")?, keys.required("attention.head_count")?);
        let head_dim = keys.count("attention.key_length")?.unwrap_or(dim / heads.max(1));
        if let Some(values) = keys.count("attention.value_length")?.filter(|values| *values != head_dim) {
            return Err(unsupported!(
                "heads with keys of {head_dim} and values of {values} are not supported"
            ));
        }
        // Ollama's Gemma 3 files have names of their own for the bases, and leave out what is usual for that family.
        let is_gemma = architecture == "gemma3";
        let rope_base = metadata
            .float(&format!("{architecture}.rope.freq_base"))?
            .or(keys.float("rope.global.freq_base")?);
        Self {
            layers: keys.required("block_count")?,
            dim,
            ffn_dim: keys
                .count("expert_feed_forward_length")?
                .filter(|width| *width > 0)
                .map_or_else(|| keys.required("feed_forward_length"), Ok)?,
            heads,
            kv_heads: keys.count("attention.head_count_kv")?.unwrap_or(heads),
            head_dim,
            vocab: embedding.rows,
            context: keys.required("context_length")?,
            norm_eps: keys
                .float(epsilon)?
                .or(keys.float("attention.layer_norm_epsilon")?)
                .or(is_gemma.then_some(1e-6))
                .ok_or_else(|| keys.missing(epsilon))?,
            rope_base: rope_base.unwrap_or(if is_gemma { 1e6 } else { 10_000.0 }),
            rope_dims: keys.count("rope.dimension_count")?.unwrap_or(head_dim),
            tied: tensors.get("output.weight").is_none(),
            ..Self::PLAIN
        }
        .checked()
    }

    pub(crate) fn of_file(file: &Gguf, family: &'static Family) -> Result<Self> {
        let (keys, plain) =
            (Keys(&file.metadata, family.architecture), Self::of_any_file(file, family.architecture)?);
        if family.architecture.starts_with("granite") && keys.flag("rope.scaling.finetuned")? == Some(false) {
            return Err(unsupported!("a Granite model with no rotary embedding is not supported"));
        }
        crate::unknown_keys::refuse(&file.metadata, family.architecture)?;
        keys.check_rope_pattern(family)?;
        let rows = |name: &str| file.tensors.get(&format!("blk.0.{name}")).map(|tensor| tensor.rows);
        let count = keys.count("expert_count")?.filter(|count| *count > 0);
        let (rope_scale, stretch) = keys.stretch(plain.context)?;
        // No key says so, but the largest Gemma 3 divides its scores by the width that each head has of the stream.
        let is_gemma_27b = family.scales_embedding && plain.layers == 62;
        Self {
            family,
            rope_scale,
            stretch,
            window: keys.window(family)?,
            experts: count
                .map(|count| keys.required("expert_used_count").map(|used| Experts { count, used }))
                .transpose()?,
            has_biases: rows("attn_q.bias").is_some(),
            fused: [
                rows("attn_qkv.weight").is_some(),
                rows("ffn_gate_up_exps.weight").is_some() || rows("ffn_up.weight") == Some(2 * plain.ffn_dim),
            ],
            scales: Scales {
                embedding: keys.float("embedding_scale")?.unwrap_or(if family.scales_embedding {
                    (plain.dim as f32).sqrt()
                } else {
                    1.0
                }),
                residual: keys.float("residual_scale")?.unwrap_or(1.0),
                attention: keys
                    .float("attention.scale")?
                    .or(is_gemma_27b.then(|| ((plain.dim / plain.heads) as f32).sqrt().recip())),
                logits: keys.float("logit_scale")?.unwrap_or(1.0),
                logit_cap: keys.float("final_logit_softcapping")?,
            },
            ..plain
        }
        .checked()
    }

    /// The keys of a file with these hyperparameters.
    pub fn to_metadata(&self, name: &str) -> Metadata {
        let (mut metadata, &Self { family, stretch, window, experts, scales, .. }) =
            (Metadata::default(), self);
        let (key, yarn) =
            (|key: &str| format!("{}.{key}", family.architecture), stretch.and_then(|stretch| stretch.yarn));
        metadata.set_text("general.architecture", family.architecture);
        metadata.set_text("general.name", name);
        metadata.set_count("general.quantization_version", 2);
        for (name, count) in [
            ("block_count", Some(self.layers)),
            ("embedding_length", Some(self.dim)),
            ("feed_forward_length", Some(self.ffn_dim)),
            ("attention.head_count", Some(self.heads)),
            ("attention.head_count_kv", Some(self.kv_heads)),
            ("attention.key_length", Some(self.head_dim)),
            ("attention.value_length", Some(self.head_dim)),
            ("vocab_size", Some(self.vocab)),
            ("context_length", Some(self.context)),
            ("rope.dimension_count", Some(self.rope_dims)),
            ("rope.scaling.original_context_length", stretch.map(|stretch| stretch.first_context)),
            ("attention.sliding_window", window.map(|window| window.tokens)),
            (
                "attention.sliding_window_pattern",
                window.map(|window| window.full_every).filter(|every| *every != family.full_every),
            ),
            ("expert_count", experts.map(|experts| experts.count)),
            ("expert_used_count", experts.map(|experts| experts.used)),
            ("expert_feed_forward_length", experts.map(|_| self.ffn_dim)),
        ] {
            count.inspect(|count| metadata.set_count(&key(name), *count));
        }
        let unless = |usual: f32, value: f32| Some(value).filter(|value| *value != usual);
        let usual_gain = yarn.map_or(1.0, |_| yarn_gain(self.rope_scale, 1.0));
        for (name, value) in [
            ("attention.layer_norm_rms_epsilon", Some(self.norm_eps)),
            ("rope.freq_base", Some(self.rope_base)),
            ("rope.freq_base_swa", window.and_then(|window| window.rope_base)),
            ("rope.scaling.factor", unless(1.0, self.rope_scale)),
            ("rope.scaling.attn_factor", stretch.and_then(|stretch| unless(1.0, stretch.gain / usual_gain))),
            ("rope.scaling.yarn_beta_fast", yarn.map(|yarn| yarn.turns[0])),
            ("rope.scaling.yarn_beta_slow", yarn.map(|yarn| yarn.turns[1])),
            ("attention.temperature_scale", stretch.and_then(|stretch| unless(0.0, stretch.temperature))),
            ("embedding_scale", unless(1.0, scales.embedding).filter(|_| !family.scales_embedding)),
            ("residual_scale", unless(1.0, scales.residual)),
            ("attention.scale", scales.attention),
            // llama.cpp needs it for Granite.
            (
                "logit_scale",
                unless(1.0, scales.logits).or(family.architecture.starts_with("granite").then_some(1.0)),
            ),
            ("final_logit_softcapping", scales.logit_cap),
        ] {
            value.inspect(|value| metadata.set(&key(name), Value::F32(*value)));
        }
        if yarn.is_some() || self.rope_scale != 1.0 {
            metadata.set_text(&key("rope.scaling.type"), if yarn.is_some() { "yarn" } else { "linear" });
        }
        yarn.filter(|yarn| !yarn.is_rounded)
            .inspect(|_| metadata.set(&key("rope.scaling.yarn_truncate"), Value::Bool(false)));
        metadata
    }
}
