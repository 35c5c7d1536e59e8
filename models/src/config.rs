//! A decoder's hyperparameters, and the description of each layer that follows from them.

use crate::error::{Result, invalid};
use crate::family::{Family, LLAMA};

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub family: &'static Family,
    pub layers: usize,
    /// The width of the residual stream.
    pub dim: usize,
    /// The width inside the feed-forward network, or inside each expert.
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
    /// Positions are divided by this: for every pair, or under YaRN for those that turn slowly.
    pub rope_scale: f32,
    /// Whether the output head is the embedding matrix.
    pub tied: bool,
    pub stretch: Option<RopeScaling>,
    pub window: Option<Window>,
    pub experts: Option<Experts>,
    /// Whether queries, keys and values have biases.
    pub has_biases: bool,
    /// Whether the file has one tensor for queries, keys and values, and one for the gate and the up projection.
    pub fused: [bool; 2],
    pub scales: Scales,
}

/// How a model was made to reach beyond the context that it first had.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RopeScaling {
    pub first_context: usize,
    /// What rotated queries and keys are multiplied by.
    pub gain: f32,
    pub yarn: Option<Yarn>,
    /// Scores grow by this much with the logarithm of how many first contexts have passed.
    pub temperature: f32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Yarn {
    /// Pairs that turn more often than the first in the first context are left alone, and those that turn less
    /// often than the second are slowed in full.
    pub turns: [f32; 2],
    /// Whether the blend between them begins and ends at whole pairs.
    pub is_rounded: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Window {
    /// A token attends to so many, itself included.
    pub tokens: usize,
    /// Of so many layers, the last attends to all. 0 is none.
    pub full_every: usize,
    /// If the windowed layers have a rotation of their own, which is never stretched.
    pub rope_base: Option<f32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Experts {
    pub count: usize,
    /// For each token.
    pub used: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scales {
    pub embedding: f32,
    /// Of what each block adds to the residual stream.
    pub residual: f32,
    /// `None` is one over the square root of the head size.
    pub attention: Option<f32>,
    /// Logits are divided by this, and then squeezed with tanh to stay below the cap.
    pub logits: f32,
    pub logit_cap: Option<f32>,
}

/// What differs from one layer to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layer {
    pub index: usize,
    pub window: Option<usize>,
    /// Its place among the layers that have a window, or among those that have none.
    pub place: usize,
    /// Which of the model's rotations it uses.
    pub rope: Option<usize>,
}

impl Config {
    /// A Llama of no size, to fill in.
    pub const PLAIN: Self = Self {
        family: &LLAMA,
        layers: 0,
        dim: 0,
        ffn_dim: 0,
        heads: 0,
        kv_heads: 0,
        head_dim: 0,
        vocab: 0,
        context: 0,
        norm_eps: 1e-5,
        rope_base: 10_000.0,
        rope_dims: 0,
        rope_scale: 1.0,
        tied: false,
        stretch: None,
        window: None,
        experts: None,
        has_biases: false,
        fused: [false; 2],
        scales: Scales { embedding: 1.0, residual: 1.0, attention: None, logits: 1.0, logit_cap: None },
    };

    /// Query heads for each KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn layer(&self, index: usize) -> Layer {
        let last_of = |every: usize, layers: usize| layers.checked_div(every).unwrap_or(0);
        let is_last_of = |every: usize| last_of(every, index + 1) > last_of(every, index);
        let window = self.window.filter(|window| !is_last_of(window.full_every));
        let full_before = self.window.map_or(index, |window| last_of(window.full_every, index));
        Layer {
            index,
            window: window.map(|window| window.tokens),
            place: if window.is_some() { index - full_before } else { full_before },
            rope: (!is_last_of(self.family.unrotated_every))
                .then(|| usize::from(window.is_some_and(|window| window.rope_base.is_some()))),
        }
    }

    /// How many layers attend to all tokens, and how many to a window.
    pub fn layers_by_kind(&self) -> [usize; 2] {
        let windowed = (0..self.layers).filter(|index| self.layer(*index).window.is_some()).count();
        [self.layers - windowed, windowed]
    }

    /// The limits are several times any published model's, and keep every product of sizes inside `usize`.
    pub(crate) fn checked(self) -> Result<Self> {
        let experts = self.experts.unwrap_or(Experts { count: 1, used: 1 });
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
            ("number of experts", experts.count, 1 << 12),
            ("number of experts for a token", experts.used, experts.count.min(64)),
            ("original context length", self.stretch.map_or(1, |stretch| stretch.first_context), 1 << 24),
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
        let (scales, turns) =
            (self.scales, self.stretch.and_then(|stretch| stretch.yarn).map(|yarn| yarn.turns));
        for (what, value) in [
            ("norm epsilon", Some(self.norm_eps)),
            ("rope base", Some(self.rope_base)),
            ("rope base in windows", self.window.and_then(|window| window.rope_base)),
            ("rope scale", Some(self.rope_scale)),
            ("rope's attention factor", self.stretch.map(|stretch| stretch.gain)),
            (
                "attention temperature",
                self.stretch.map(|stretch| stretch.temperature).filter(|value| *value != 0.0),
            ),
            ("YaRN beta_fast", turns.map(|turns| turns[0])),
            ("YaRN beta_slow", turns.map(|turns| turns[1])),
            ("embedding scale", Some(scales.embedding)),
            ("residual scale", Some(scales.residual)),
            ("attention scale", scales.attention),
            ("logit scale", Some(scales.logits)),
            ("cap on logits", scales.logit_cap),
        ] {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value > 0.0)) {
                return Err(invalid!("the {what} is {value}; it must be a positive number"));
            }
        }
        // A window that is never full changes nothing.
        let matters = |window: &Window| {
            window.tokens > 0
                && window.full_every != 1
                && (window.tokens < self.context || window.rope_base.is_some())
        };
        let window = self
            .window
            .filter(matters)
            .map(|window| Window { tokens: window.tokens.min(self.context), ..window });
        Ok(Self { window, ..self })
    }
}
