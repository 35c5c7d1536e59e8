//! The fields that steer sampling, which every dialect shares.

use plateau_models::{Specials, TokenId};
use serde_json::Value;

use super::fields::Fields;
use super::prompt::encode;
use crate::error::ApiError;
use crate::setup::Setup;
use plateau_engine::Sampling;

/// The steps of sampling, by llama-server's names.
const SAMPLERS: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];

/// Fields of OpenAI's, vLLM's and llama-server's that would change the answer, with their neutral values.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("guided_json", "[]"),
    ("guided_regex", "[]"),
    ("guided_choice", "[]"),
    ("guided_grammar", "[]"),
    ("structured_outputs", "[]"),
    ("grammar_lazy", "[false]"),
    ("stop_token_ids", "[]"),
    ("allowed_token_ids", "[]"),
    ("bad_words", "[]"),
    ("include_stop_str_in_output", "[false]"),
    ("skip_special_tokens", "[true]"),
    ("truncate_prompt_tokens", "[]"),
    ("prompt_logprobs", "[]"),
    ("use_beam_search", "[false]"),
    ("min_tokens", "[0]"),
    ("post_sampling_probs", "[false]"),
    ("logit_bias_type", r#"["input_ids"]"#),
    ("lora", "[]"),
    ("mirostat", "[0]"),
    ("mirostat_mode", "[0]"),
    ("typical_p", "[1]"),
    ("tfs_z", "[1]"),
    ("top_n_sigma", "[-1, 0]"),
    ("dry_multiplier", "[0]"),
    ("xtc_probability", "[0]"),
    ("dynatemp_range", "[0]"),
];

pub(super) fn read(fields: &Fields, setup: &Setup) -> Result<Sampling, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let order: Vec<&str> = fields.get("samplers", "a list of names")?.unwrap_or(SAMPLERS.into());
    if !order.iter().filter_map(|name| SAMPLERS.iter().position(|known| known == name)).is_sorted() {
        return Err(ApiError::field("samplers", format!("must be in the order {}", SAMPLERS.join(", "))));
    }
    let usual = &setup.defaults.sampling;
    let window = |count| usize::try_from(count).unwrap_or(usize::MAX);
    let mut sampling = Sampling {
        temperature: fields.number("temperature")?.unwrap_or(usual.temperature),
        top_k: fields.whole("top_k", -1, i64::MAX)?.map_or(usual.top_k, |count| count.max(0) as usize),
        top_p: fields.number("top_p")?.unwrap_or(usual.top_p),
        min_p: fields.number("min_p")?.unwrap_or(usual.min_p),
        repeat_penalty: (fields.number("repeat_penalty")?.or(fields.number("repetition_penalty")?))
            .unwrap_or(usual.repeat_penalty),
        repeat_window: fields.whole("repeat_last_n", -1, i64::MAX)?.map_or(usual.repeat_window, window),
        frequency_penalty: fields.number("frequency_penalty")?.unwrap_or(usual.frequency_penalty),
        presence_penalty: fields.number("presence_penalty")?.unwrap_or(usual.presence_penalty),
        logit_bias: logit_bias(fields, setup)?,
        seed: seed(fields, setup)?.unwrap_or_else(|| fastrand::u64(..)),
    };
    for left_out in SAMPLERS.into_iter().filter(|name| !order.contains(name)) {
        match left_out {
            "penalties" => {
                (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty) =
                    (1.0, 0.0, 0.0)
            }
            "top_k" => sampling.top_k = 0,
            "top_p" => sampling.top_p = 1.0,
            "min_p" => sampling.min_p = 0.0,
            _ => sampling.temperature = 1.0,
        }
    }
    Ok(sampling)
}

/// Not every seed survives as a float. llama-server's "random" is -1, signed or not.
fn seed(fields: &Fields, setup: &Setup) -> Result<Option<u64>, ApiError> {
    let seed = match fields.raw("seed").map(str::parse::<i128>) {
        None => return Ok(setup.defaults.seed),
        Some(Ok(seed)) => Some(seed),
        Some(Err(_)) => fields.whole("seed", i64::MIN, i64::MAX)?.map(i128::from),
    };
    Ok(seed.filter(|seed| ![-1, u32::MAX.into()].contains(seed)).map(|seed| seed as u64))
}

/// OpenAI's object, or llama-server's list of pairs. There, `false` bans a token, and text stands for its tokens.
fn logit_bias(fields: &Fields, setup: &Setup) -> Result<Vec<(TokenId, f32)>, ApiError> {
    let invalid = || ApiError::field("logit_bias", "must map token ids or texts to numbers");
    let mut biases = Vec::new();
    let mut add = |id: Option<u32>, text: Option<&str>, bias: &Value| {
        let bias = if *bias == false { f32::NEG_INFINITY } else { bias.as_f64().ok_or_else(invalid)? as f32 };
        let tokens = match id {
            Some(id) => vec![TokenId(id)],
            None => encode(text.ok_or_else(invalid)?, false, Specials::AsText, setup, fields.lease)?,
        };
        fields.lease.take(2 * tokens.len() * size_of::<(TokenId, f32)>())?;
        biases.extend(tokens.into_iter().map(|token| (token, bias)));
        Ok::<_, ApiError>(())
    };
    match fields.value("logit_bias")? {
        Value::Null => {}
        Value::Object(entries) => {
            entries.iter().try_for_each(|(key, bias)| add(key.parse().ok(), Some(key), bias))?
        }
        Value::Array(pairs) => pairs.iter().try_for_each(|pair| {
            add(pair[0].as_u64().and_then(|id| id.try_into().ok()), pair[0].as_str(), &pair[1])
        })?,
        _ => return Err(invalid()),
    }
    Ok(biases)
}
