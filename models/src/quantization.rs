//! The mixes of tensor types that llama-quantize makes, so that a model can be sized as one before it is downloaded.

use std::fmt;
use std::str::FromStr;

use crate::gguf::DType::{self, *};
use crate::{Blueprint, Config, Outline, Role, TensorSpec};

/// A name such as Q4_K_M: one type for most matrices, and finer ones where errors matter most.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quantization {
    name: &'static str,
    usual: DType,
}

const NAMED: [(&str, DType); 15] = [
    ("BF16", BF16),
    ("F16", F16),
    ("Q8_0", Q8_0),
    ("Q6_K", Q6K),
    ("Q5_K_M", Q5K),
    ("Q5_K_S", Q5K),
    ("Q5_1", Q5_1),
    ("Q5_0", Q5_0),
    ("Q4_K_M", Q4K),
    ("Q4_K_S", Q4K),
    ("Q4_1", Q4_1),
    ("Q4_0", Q4_0),
    ("IQ4_NL", Iq4Nl),
    ("IQ4_XS", Iq4Xs),
    ("Q3_K_M", Q3K),
];

impl FromStr for Quantization {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        found
            .map(|(name, usual)| Self { name, usual })
            .ok_or_else(|| format!("expected {}", NAMED.map(|(name, _)| name).join(", ")))
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl Quantization {
    fn type_of(self, tensor: &TensorSpec, config: &Config) -> DType {
        let (layer, layers) = (tensor.layer.unwrap_or(0), config.layers.len());
        // The first and last eighths of the layers, and every third between them.
        let is_favoured = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let is_values = matches!(tensor.role, Role::Value | Role::Qkv);
        let is_down = matches!(tensor.role, Role::Down | Role::ExpertDown);
        let is_head = tensor.role == Role::Output || tensor.role == Role::Embedding && config.tied;
        let has_few_kv_heads = config.attention_layers().any(|attention| attention.group() >= 4);
        match self.name {
            "BF16" | "F16" | "Q8_0" => self.usual,
            _ if is_head => Q6K,
            "Q4_K_M" | "Q5_K_M" if (is_values || is_down) && is_favoured => Q6K,
            "Q4_K_S" if is_values && layer < 4 || is_down && layer < layers / 8 => Q5K,
            "IQ4_NL" | "IQ4_XS" if is_values && has_few_kv_heads || is_down && layer < layers / 8 => Q5K,
            "Q3_K_M" if is_values && layer < 2 || is_down && layer < layers / 16 => Q5K,
            "Q3_K_M" if is_values || is_down || tensor.role == Role::AttentionOutput => Q4K,
            _ => self.usual,
        }
    }
}

/// What takes a type's place in a matrix whose rows do not fill blocks of 256.
fn with_small_blocks(dtype: DType) -> DType {
    match dtype {
        Q3K => Q4_0,
        Q4K => Q5_0,
        Q5K => Q5_1,
        Q6K => Q8_0,
        Iq4Xs => Iq4Nl,
        other => other,
    }
}

impl Outline {
    /// The same model with its matrices in this mix. Experts that come as MXFP4 stay so, as in the published files.
    pub fn quantized(mut self, quantization: Quantization) -> Self {
        let Blueprint { config, tensors, name } = &mut self.blueprint;
        for tensor in tensors.iter_mut().filter(|tensor| tensor.dtype != Mxfp4) {
            let dtype = quantization.type_of(tensor, config);
            let fits = tensor.cols.is_multiple_of(dtype.block_size());
            *tensor = tensor.stored_as(if fits { dtype } else { with_small_blocks(dtype) });
        }
        *name = format!("{name} as {quantization}");
        Self { weight_bytes: self.blueprint.weight_bytes(), ..self }
    }
}
