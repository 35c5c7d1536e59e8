//! The hyperparameters that the engine takes. The limits are several times any published model's, and keep every
//! product of sizes inside `usize`.

use crate::config::{Config, Rope};
use crate::error::{Result, invalid, unsupported};
use crate::layer::{Attention, FeedForward, Mixer, Recurrent, RecurrentKind};

pub const MAX_HEAD_DIM: usize = 512;
pub const MAX_CONV_KERNEL: usize = 8;
pub const MAX_STATE_KEY_DIM: usize = 256;

fn within(what: &str, value: usize, limit: usize) -> Result<()> {
    match (1..=limit).contains(&value) {
        true => Ok(()),
        false => Err(invalid!("the {what} is {value}; it must be from 1 to {limit}")),
    }
}

fn positive(what: &str, value: Option<f32>) -> Result<()> {
    match value.filter(|value| !(value.is_finite() && *value > 0.0)) {
        Some(value) => Err(invalid!("the {what} is {value}; it must be a positive number")),
        None => Ok(()),
    }
}

/// This comes before the list of layers is made.
pub(crate) fn layer_count(count: usize) -> Result<usize> {
    within("number of layers", count, 1 << 10).map(|()| count)
}

impl Config {
    pub(crate) fn checked(self) -> Result<Self> {
        within("embedding length", self.dim, 1 << 16)?;
        within("vocabulary size", self.vocab, 1 << 21)?;
        within("context length", self.context, 1 << 24)?;
        within("embedding length for each layer", self.per_layer_dim.unwrap_or(1), 1 << 12)?;
        for layer in &self.layers {
            check_feed_forward(layer.feed_forward)?;
            match layer.mixer {
                Mixer::Attention(attention) => check_attention(attention, self.rope_of(&attention))?,
                Mixer::Recurrent(recurrent) => check_recurrent(recurrent)?,
            }
        }
        self.ropes().try_for_each(check_rope)?;
        positive("norm epsilon", Some(self.norm_eps))?;
        positive("embedding scale", Some(self.scales.embedding))?;
        positive("residual scale", Some(self.scales.residual))?;
        positive("attention scale", self.scales.attention)?;
        positive("logit scale", Some(self.scales.logits))?;
        positive("cap on logits", self.scales.logit_cap)?;

        // A window that is never full changes nothing, unless its layers differ in some other way.
        let (context, has_own_rope) = (self.context, self.window_rope.is_some());
        let matters = |window: &usize| *window > 0 && (*window < context || has_own_rope);
        let config = self.with_attention(|_, attention| {
            attention.window = attention.window.filter(matters).map(|window| window.min(context));
        });
        config.check_caches()?;
        Ok(Self { window_rope: config.window().and(config.window_rope), ..config })
    }

    /// The layers with a window share one cache, and so do those without.
    fn check_caches(&self) -> Result<()> {
        for is_windowed in [false, true] {
            let mut layers = self.attention_layers().filter(|layer| layer.window.is_some() == is_windowed);
            let Some(first) = layers.next() else { continue };
            let sizes = |layer: Attention| (layer.heads, layer.kv_heads, layer.head_dim);
            if layers.any(|layer| sizes(layer) != sizes(first)) {
                return Err(unsupported!(
                    "layers with the same window and different heads are not supported"
                ));
            }
            if !first.stores_kv() {
                return Err(invalid!(
                    "a layer shares the keys and values of an earlier one, and there is none"
                ));
            }
        }
        Ok(())
    }
}

fn check_feed_forward(FeedForward { dense_dim, experts }: FeedForward) -> Result<()> {
    dense_dim.map_or(Ok(()), |dim| within("feed-forward length", dim, 1 << 18))?;
    let Some(experts) = experts else { return Ok(()) };
    within("feed-forward length", experts.dim, 1 << 18)?;
    within("number of experts", experts.count, 1 << 12)?;
    within("number of experts for a token", experts.used, experts.count.min(64))
}

fn check_attention(Attention { heads, kv_heads, head_dim, .. }: Attention, rope: Rope) -> Result<()> {
    within("number of heads", heads, 1 << 10)?;
    within("number of KV heads", kv_heads, heads)?;
    within("head size", head_dim, MAX_HEAD_DIM)?;
    within("number of rotary dimensions", rope.dims, head_dim)?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(invalid!("{heads} heads cannot share {kv_heads} KV heads evenly"));
    }
    if !head_dim.is_multiple_of(2) || !rope.dims.is_multiple_of(2) {
        return Err(invalid!("the head size and the number of rotary dimensions must be even"));
    }
    Ok(())
}

fn check_recurrent(layer: Recurrent) -> Result<()> {
    within("convolution's length", layer.conv_kernel, MAX_CONV_KERNEL)?;
    within("recurrent layers' width", layer.inner_dim, 1 << 17)?;
    if layer.kind != RecurrentKind::Convolution {
        within("number of recurrent heads", layer.heads, 1 << 10)?;
        within("number of recurrent key heads", layer.key_heads, layer.heads)?;
        within("recurrent state size", layer.key_dim, MAX_STATE_KEY_DIM)?;
        if !layer.heads.is_multiple_of(layer.key_heads) {
            return Err(invalid!(
                "{} recurrent heads cannot share {} keys evenly",
                layer.heads,
                layer.key_heads
            ));
        }
    }
    if !layer.inner_dim.is_multiple_of(16 * layer.heads.max(1)) || !layer.key_dim.is_multiple_of(16) {
        return Err(unsupported!("the sizes of recurrent heads must be multiples of 16"));
    }
    Ok(())
}

fn check_rope(Rope { base, dims, factor, scaling }: Rope) -> Result<()> {
    within("number of rotary dimensions", dims, MAX_HEAD_DIM)?;
    positive("rope base", Some(base))?;
    positive("rope scale", Some(factor))?;
    let Some(scaling) = scaling else { return Ok(()) };
    within("original context length", scaling.first_context, 1 << 24)?;
    positive("rope's attention factor", Some(scaling.gain))?;
    positive("attention temperature", Some(scaling.temperature).filter(|value| *value != 0.0))?;
    positive("YaRN beta_fast", scaling.yarn.map(|yarn| yarn.turns[0]))?;
    positive("YaRN beta_slow", scaling.yarn.map(|yarn| yarn.turns[1]))
}
