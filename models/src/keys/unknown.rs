//! Refuses a file with a key that may change the arithmetic and that nothing here reads. Running it would give wrong
//! answers in silence.

use crate::error::{Result, unsupported};
use crate::family::Family;
use crate::gguf::{Metadata, Value};

/// The keys, after the architecture's name, that are read.
const READ: &[&str] = &[
    "attention.rope_pattern",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "expert_shared_feed_forward_length",
    "nextn_predict_layers",
    "rope.dimension_count_swa",
    "attention.recurrent_layers",
    "full_attention_interval",
    "shortconv.l_cache",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "attention.shared_kv_layers",
    "embedding_length_per_layer_input",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.scale",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "attention.temperature_scale",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "embedding_scale",
    "expert_count",
    "expert_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
    "final_logit_softcapping",
    "logit_scale",
    "pooling_type",
    "residual_scale",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.global.freq_base",
    "rope.local.freq_base",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
    "vocab_size",
];

/// The starts of keys that say nothing about the decoder's arithmetic.
const UNRELATED: [&str; 7] =
    ["vision.", "audio.", "mm.", "image_", "classifier.", "vocab_size_", "tensor_data_layout"];

/// Keys whose value 1, or true, is what the engine does anyway. For any other key that is 0, or false.
const NEUTRAL_AT_ONE: [&str; 7] = [
    "attention.causal",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "expert_weights_norm",
    "expert_weights_scale",
    "rope.scaling.yarn_ext_factor",
];

pub(crate) fn refuse(metadata: &Metadata, family: &Family) -> Result<()> {
    let may_matter = |key: &str, value: &Value| match key.split_once('.') {
        Some((start, name)) if start == family.architecture => {
            // In text, the position is the same in each of these sections of a head.
            if name == "rope.dimension_sections" && family.recurrent.is_some() {
                return false;
            }
            if name == "attention.causal" && family.is_encoder() {
                return is_neutral(name, value);
            }
            let is_known = READ.contains(&name) || UNRELATED.iter().any(|start| name.starts_with(start));
            !is_known && !is_neutral(name, value)
        }
        // Weights that are stored rotated.
        _ => key.starts_with("prism.hadamard."),
    };
    match metadata.entries().find(|(key, value)| may_matter(key, value)) {
        Some((key, _)) => {
            Err(unsupported!("the key {key:?} is not supported, and may change the model's arithmetic"))
        }
        None => Ok(()),
    }
}

fn is_neutral(name: &str, value: &Value) -> bool {
    let number = match value {
        Value::Array(items) => return items.iter().all(|item| is_neutral(name, item)),
        // Other text only describes the model.
        Value::String(_) => {
            return !["rope", "attention", "activation"].iter().any(|word| name.contains(word));
        }
        Value::F32(number) => f64::from(*number),
        Value::F64(number) => *number,
        Value::I32(number) => f64::from(*number),
        Value::Bool(flag) => f64::from(*flag),
        other => other.to_u64().map_or(f64::NAN, |number| number as f64),
    };
    number == f64::from(NEUTRAL_AT_ONE.contains(&name))
}
