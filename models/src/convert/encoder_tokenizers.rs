//! The GGUF keys of WordPiece and Unigram tokenizers.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value as Json;

use crate::error::{Result, invalid, unsupported};
use crate::gguf::{Metadata, Value};
use crate::tokenizer::Kind;

/// A checkpoint marks the pieces that continue a word, and a file marks those that start one.
pub(super) fn add_word_piece(
    metadata: &mut Metadata,
    normalizer: &Json,
    tokens: &mut [(String, Kind)],
) -> Result<()> {
    let is_off = |key: &&str| normalizer[*key] == false;
    if normalizer["type"] != "BertNormalizer" || ["clean_text", "handle_chinese_chars"].iter().any(is_off) {
        return Err(unsupported!("this normalizer is not supported: {normalizer}"));
    }
    let lowers = normalizer["lowercase"] != false;
    metadata.set_text("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.normalizer.lowercase", Value::Bool(lowers));
    let strips_accents = normalizer["strip_accents"].as_bool().unwrap_or(lowers);
    metadata.set("tokenizer.ggml.normalizer.strip_accents", Value::Bool(strips_accents));
    for (text, _) in tokens.iter_mut().filter(|(_, kind)| *kind == Kind::Normal) {
        *text = text
            .strip_prefix("##")
            .filter(|rest| !rest.is_empty())
            .map_or_else(|| format!("▁{text}"), String::from);
    }
    Ok(())
}

/// The embedding has `rows`, which may be more than the tokens.
pub(super) fn add_unigram(
    metadata: &mut Metadata,
    tokens: &[(String, f32)],
    normalizer: &Json,
    pre_tokenizer: &Json,
    rows: usize,
) -> Result<()> {
    let steps =
        |stage: &Json, key: &str| stage[key].as_array().cloned().unwrap_or_else(|| vec![stage.clone()]);
    let (mut merges_spaces, mut has_prefix) = (false, false);
    for step in [steps(normalizer, "normalizers"), steps(pre_tokenizer, "pretokenizers")].concat() {
        match step["type"].as_str() {
            None => {}
            Some("Precompiled") => {
                let map = STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
                let map = map.map_err(|cause| invalid!("precompiled_charsmap is corrupt: {cause}"))?;
                metadata.set_list("tokenizer.ggml.precompiled_charsmap", map.into_iter().map(Value::U8));
            }
            Some("Replace") if step["pattern"]["Regex"] == " {2,}" => merges_spaces = true,
            Some("WhitespaceSplit" | "Strip") => merges_spaces = true,
            Some("Metaspace") => {
                has_prefix = step["add_prefix_space"] != false && step["prepend_scheme"] != "never"
            }
            Some(other) => {
                return Err(unsupported!("the step {other:?} is not supported in a Unigram tokenizer"));
            }
        }
    }
    metadata.set_text("tokenizer.ggml.model", "t5");
    metadata.set("tokenizer.ggml.add_space_prefix", Value::Bool(has_prefix));
    metadata.set("tokenizer.ggml.remove_extra_whitespaces", Value::Bool(merges_spaces));
    let score = |id: usize| Value::F32(tokens.get(id).map_or(0.0, |(_, score)| *score));
    metadata.set_list("tokenizer.ggml.scores", (0..rows).map(score));
    Ok(())
}
