//! The types of element that the KV cache can have.

use std::fmt;
use std::str::FromStr;

use plateau_models::{Bytes, Config};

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

    /// The keys and values of one token in every layer, without their scales.
    pub fn token_bytes(self, config: &Config) -> Bytes {
        Bytes((2 * config.layers * config.kv_heads * config.head_dim * self.element_bytes()) as u64)
    }

    /// The scales of one token in every layer, whatever the type.
    pub fn scale_bytes(config: &Config) -> Bytes {
        Bytes((2 * config.layers * config.kv_heads * size_of::<f32>()) as u64)
    }

    /// Large biases in a few dimensions of the keys leave eight bits nothing for the others.
    pub fn suits(self, config: &Config) -> bool {
        self == Self::I16 || !config.has_biases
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
