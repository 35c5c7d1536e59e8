//! The size and shape of a decoder, whether or not the engine can run it.

use crate::error::{Error, Result, invalid, unsupported};
use crate::gguf::{self, Gguf};
use crate::{Blueprint, Bytes, Config, DType, Role, Tokenizer};

#[derive(Debug, Clone)]
pub struct Outline {
    /// For another architecture, the nearest Llama: the same matrices, without its biases and extra norms.
    pub blueprint: Blueprint,
    /// In a GGUF file; as it would be converted, if it is not in one yet.
    pub weight_bytes: Bytes,
    /// Why the engine cannot run it, if it cannot.
    pub obstacle: Option<String>,
}

impl Outline {
    pub(crate) fn of(blueprint: Blueprint, obstacle: Option<String>) -> Self {
        Self { weight_bytes: blueprint.weight_bytes(), blueprint, obstacle }
    }

    pub(crate) fn from_gguf(file: &Gguf, name: &str) -> Result<Self> {
        let obstacle = match Blueprint::from_gguf(file, name) {
            Ok(blueprint) => {
                return Ok(Self::of(
                    blueprint,
                    Tokenizer::from_metadata(&file.metadata).err().map(Error::into_cause),
                ));
            }
            Err(obstacle) => obstacle.to_string(),
        };
        let Gguf { metadata, tensors } = file;
        let Some(architecture) = metadata.text("general.architecture")? else {
            return Err(invalid!("{obstacle}"));
        };
        let has = |part: &str| tensors.iter().any(|(name, _)| name.contains(part));
        if [".ssm_", ".time_mix", ".shortconv"].into_iter().any(has)
            || metadata.count(&format!("{architecture}.full_attention_interval"))?.is_some()
        {
            return Err(unsupported!("it has recurrent layers and cannot be sized: {obstacle}"));
        }
        if has("_exps.")
            || metadata.count(&format!("{architecture}.expert_count"))? > Some(1)
            || has(".attn_kv_a")
        {
            return Err(unsupported!("it cannot be sized: {obstacle}"));
        }
        let config = Config::of_any_file(file, architecture)?;
        // Some architectures have no gate, and some keep it in the same tensor as the up projection.
        let has_gate = tensors.get("blk.0.ffn_gate.weight").is_some()
            || tensors
                .get("blk.0.ffn_up.weight")
                .is_some_and(|up| Some(up.rows) > config.layers[0].feed_forward.dense_dim);
        let usual = tensors.get("blk.0.ffn_up.weight").map_or(DType::Q8_0, |up| up.dtype);
        let mut blueprint = Blueprint::uniform(metadata.text("general.name")?.unwrap_or(name), config, usual);
        blueprint.tensors.retain(|spec| has_gate || spec.role != Role::Gate);
        for spec in &mut blueprint.tensors {
            spec.dtype = tensors
                .get(&spec.name())
                .filter(|found| found.cols == spec.cols)
                .map_or(spec.dtype, |found| found.dtype);
        }
        let bytes =
            tensors.iter().map(|(_, info)| (info.rows * gguf::row_bytes(info.dtype, info.cols)) as u64).sum();
        Ok(Self { blueprint, weight_bytes: Bytes(bytes), obstacle: Some(obstacle) })
    }
}
