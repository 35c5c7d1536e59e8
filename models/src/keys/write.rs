//! Writes hyperparameters as llama.cpp's converter does.

use crate::config::{Config, Rope};
use crate::family::ends_period;
use crate::gguf::{Metadata, Value};
use crate::layer::{Layer, RecurrentKind};
use crate::rope::yarn_gain;

/// The keys that begin with an architecture's name.
struct Writer<'a> {
    config: &'a Config,
    metadata: Metadata,
}

impl Config {
    /// The keys of a file with these hyperparameters.
    pub fn to_metadata(&self, name: &str) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.set_text("general.architecture", self.family.architecture);
        metadata.set_text("general.name", name);
        metadata.set_count("general.quantization_version", 2);
        self.token_types.inspect(|types| metadata.set_count("tokenizer.ggml.token_type_count", *types));
        let mut writer = Writer { config: self, metadata };
        writer.sizes();
        writer.feed_forward();
        writer.attention();
        writer.recurrent();
        writer.rope();
        writer.scales();
        writer.metadata
    }
}

fn unless(usual: f32, value: f32) -> Option<f32> {
    Some(value).filter(|value| *value != usual)
}

impl Writer<'_> {
    fn set(&mut self, key: &str, value: Option<Value>) {
        if let Some(value) = value {
            self.metadata.set(&format!("{}.{key}", self.config.family.architecture), value);
        }
    }

    fn count(&mut self, key: &str, count: impl Into<Option<usize>>) {
        self.set(key, count.into().map(|count| Value::U32(count as u32)));
    }

    fn float(&mut self, key: &str, value: impl Into<Option<f32>>) {
        self.set(key, value.into().map(Value::F32));
    }

    /// One count if it is the same in all layers, and otherwise a list.
    fn per_layer(&mut self, key: &str, count: impl Fn(&Layer) -> usize) {
        let counts = Vec::from_iter(self.config.layers.iter().map(count));
        match counts.iter().all(|count| *count == counts[0]) {
            true => self.count(key, counts[0]),
            false => self
                .set(key, Some(Value::Array(counts.iter().map(|count| Value::I32(*count as i32)).collect()))),
        }
    }

    fn flags(&mut self, key: &str, flag: impl Fn(&Layer) -> bool) {
        self.set(key, Some(Value::Array(self.config.layers.iter().map(flag).map(Value::Bool).collect())));
    }

    fn sizes(&mut self) {
        let config = self.config;
        self.count("block_count", config.layers.len());
        self.count("embedding_length", config.dim);
        self.count("vocab_size", config.vocab);
        self.count("context_length", config.context);
        let is_required = config.family.has_learned_scales;
        self.count("embedding_length_per_layer_input", config.per_layer_dim.or(is_required.then_some(0)));
        if let Some(classifier) = config.classifier {
            let labels = (0..classifier.labels).map(|label| Value::String(format!("LABEL_{label}")));
            self.set("classifier.output_labels", Some(Value::Array(labels.collect())));
        }
        if config.family.is_encoder() {
            self.set("attention.causal", Some(Value::Bool(false)));
            return self.float("attention.layer_norm_epsilon", config.norm_eps);
        }
        self.float("attention.layer_norm_rms_epsilon", config.norm_eps);
    }

    fn feed_forward(&mut self) {
        let (experts, shared_dim) = (self.config.experts(), self.config.layers[0].feed_forward.dense_dim);
        let Some(experts) = experts else {
            return self.per_layer("feed_forward_length", |layer| layer.feed_forward.dense_dim.unwrap_or(0));
        };
        self.count("expert_count", experts.count);
        self.count("expert_used_count", experts.used);
        self.count("expert_feed_forward_length", experts.dim);
        if self.config.family.has_learned_scales {
            return self.per_layer("feed_forward_length", |layer| layer.feed_forward.dense_dim.unwrap_or(0));
        }
        self.count("feed_forward_length", experts.dim);
        self.count("expert_shared_feed_forward_length", shared_dim);
    }

    fn attention(&mut self) {
        let config = self.config;
        let of_kind =
            |is_windowed| config.attention_layers().find(|layer| layer.window.is_some() == is_windowed);
        let Some(main) = of_kind(false).or(of_kind(true)) else { return };
        self.count("attention.head_count", main.heads);
        self.count("attention.key_length", main.head_dim);
        self.count("attention.value_length", main.head_dim);
        // Most hybrids mark a recurrent layer by giving it no KV heads.
        let without_attention =
            if config.family.recurrent == Some(RecurrentKind::DeltaRule) { main.kv_heads } else { 0 };
        self.per_layer("attention.head_count_kv", |layer| {
            layer.attention().map_or(without_attention, |attention| attention.kv_heads)
        });

        let has_window =
            |layer: &Layer| layer.attention().is_some_and(|attention| attention.window.is_some());
        let Some(windowed) = of_kind(true) else { return };
        self.count("attention.sliding_window", windowed.window);
        let period = config.family.full_attention_every;
        let is_usual = config
            .layers
            .iter()
            .enumerate()
            .all(|(index, layer)| has_window(layer) != ends_period(index, period));
        if !is_usual || config.family.has_learned_scales {
            self.flags("attention.sliding_window_pattern", has_window);
        }
        if config.family.has_learned_scales {
            self.count("attention.key_length_swa", windowed.head_dim);
            self.count("attention.value_length_swa", windowed.head_dim);
            self.count("rope.dimension_count_swa", config.rope_of(&windowed).dims);
            self.count(
                "attention.shared_kv_layers",
                config.attention_layers().filter(|layer| !layer.stores_kv()).count(),
            );
        }
    }

    fn recurrent(&mut self) {
        let Some(mixer) = self.config.recurrent_layers().next() else { return };
        if mixer.kind == RecurrentKind::Convolution {
            return self.count("shortconv.l_cache", mixer.conv_kernel);
        }
        self.count("ssm.conv_kernel", mixer.conv_kernel);
        self.count("ssm.inner_size", mixer.inner_dim);
        self.count("ssm.time_step_rank", mixer.heads);
        self.count("ssm.group_count", mixer.key_heads);
        self.count("ssm.state_size", mixer.key_dim);
        if mixer.kind == RecurrentKind::DeltaRule {
            self.flags("attention.recurrent_layers", |layer| layer.recurrent().is_some());
            let first = self.config.layers.iter().position(|layer| layer.attention().is_some());
            self.count("full_attention_interval", first.map(|index| index + 1));
            // llama.cpp needs these. They share the pairs out among time, height and width, which are all the same in text.
            let pairs = self.config.rope.dims / 2;
            let sections =
                [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0].map(|pairs| Value::I32(pairs as i32));
            self.set("rope.dimension_sections", Some(Value::Array(sections.into())));
        }
    }

    fn rope(&mut self) {
        let (config, Rope { base, dims, factor, scaling }) = (self.config, self.config.rope);
        let yarn = scaling.and_then(|scaling| scaling.yarn);
        self.count("rope.dimension_count", dims);
        self.float("rope.freq_base", base);
        self.float("rope.freq_base_swa", config.window_rope.map(|rope| rope.base));
        self.float("rope.scaling.factor", unless(1.0, factor));
        if config.family.architecture.starts_with("granite")
            && config.attention_layers().any(|layer| !layer.has_rope)
        {
            self.set("rope.scaling.finetuned", Some(Value::Bool(false)));
        }
        if yarn.is_some() || factor != 1.0 {
            self.set(
                "rope.scaling.type",
                Some(Value::String(if yarn.is_some() { "yarn" } else { "linear" }.into())),
            );
        }
        let Some(scaling) = scaling else { return };
        let usual_gain = yarn.map_or(1.0, |_| yarn_gain(factor, 1.0));
        self.count("rope.scaling.original_context_length", scaling.first_context);
        self.float("rope.scaling.attn_factor", unless(1.0, scaling.gain / usual_gain));
        self.float("attention.temperature_scale", unless(0.0, scaling.temperature));
        let Some(yarn) = yarn else { return };
        self.float("rope.scaling.yarn_beta_fast", yarn.turns[0]);
        self.float("rope.scaling.yarn_beta_slow", yarn.turns[1]);
        let is_unusual = yarn.is_rounded != config.family.rounds_yarn();
        self.set("rope.scaling.yarn_truncate", is_unusual.then_some(Value::Bool(yarn.is_rounded)));
    }

    fn scales(&mut self) {
        let Config { family, scales, .. } = *self.config;
        self.float("embedding_scale", unless(1.0, scales.embedding).filter(|_| !family.scales_embedding));
        self.float("residual_scale", unless(1.0, scales.residual));
        self.float("attention.scale", scales.attention);
        // llama.cpp needs it for Granite.
        let is_required = family.architecture.starts_with("granite");
        self.float("logit_scale", unless(1.0, scales.logits).or(is_required.then_some(1.0)));
        self.float("final_logit_softcapping", scales.logit_cap);
    }
}
