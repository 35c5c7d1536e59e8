//! The types of element that the KV cache can have, and the layers that share one.

use std::fmt;
use std::str::FromStr;

use plateau_models::{Attention, Bytes, Config};

/// How the cache holds keys and values. Both have an `f32` scale for each token and head.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KvType {
    /// 16-bit integers: the size of f16, and at least its precision.
    #[default]
    I16,
    /// 8-bit integers: half the size, and less accurate.
    Q8,
}

impl KvType {
    pub const ALL: [Self; 2] = [Self::I16, Self::Q8];

    /// The keys and values of one token in every layer that stores any, without their scales.
    pub fn token_bytes(self, config: &Config) -> Bytes {
        Bytes(
            KvGroup::all(config).map(|group| group.layers * self.layer_bytes(group.attention)).sum::<usize>()
                as u64,
        )
    }

    /// The keys and values of one token in one layer, without their scales.
    pub(crate) fn layer_bytes(self, attention: Attention) -> usize {
        2 * attention.kv_dim() * self.element_bytes()
    }

    /// Large biases in a few dimensions of the keys leave eight bits nothing for the others.
    pub fn suits(self, config: &Config) -> bool {
        self == Self::I16 || config.attention_layers().all(|attention| !attention.has_biases)
    }

    /// The type that a draft model gets beside a model with this one.
    pub fn for_draft(self, config: &Config) -> Self {
        if self.suits(config) { self } else { Self::I16 }
    }

    pub(crate) fn element_bytes(self) -> usize {
        match self {
            Self::I16 => 2,
            Self::Q8 => 1,
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::I16 { "i16" } else { "q8_0" })
    }
}

impl FromStr for KvType {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|kind| kind.to_string() == text).ok_or("expected i16 or q8_0")
    }
}

/// The layers that share a KV cache: those with a window, or those without.
#[derive(Clone, Copy)]
pub(crate) struct KvGroup {
    /// That of any of them.
    pub attention: Attention,
    /// How many layers' keys and values the cache holds at once.
    pub layers: usize,
}

impl KvGroup {
    pub fn full(config: &Config) -> Option<Self> {
        Self::of(config, false)
    }

    pub fn windowed(config: &Config) -> Option<Self> {
        Self::of(config, true)
    }

    pub fn all(config: &Config) -> impl Iterator<Item = Self> {
        Self::full(config).into_iter().chain(Self::windowed(config))
    }

    fn of(config: &Config, is_windowed: bool) -> Option<Self> {
        let mut storing = config
            .attention_layers()
            .filter(|layer| layer.window.is_some() == is_windowed && layer.stores_kv());
        let layers = storing.clone().count();
        let layers = if config.family.is_encoder() { 1 } else { layers };
        Some(Self { attention: storing.next()?, layers })
    }
}
