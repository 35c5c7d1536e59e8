//! A request's body, read a field at a time so that an error can name the field. Null means absent.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::ApiError;

pub(super) struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let invalid = |problem: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", problem);
        match serde_json::from_slice(body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body)) {
            Ok(Value::Object(fields)) => Ok(Self(fields)),
            Ok(_) => Err(invalid("the body must be a JSON object".into())),
            Err(cause) => Err(invalid(format!("the body is not valid JSON: {cause}"))),
        }
    }

    pub fn raw(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    /// `expected` completes "must be".
    pub fn get<'a, T: Deserialize<'a>>(
        &'a self,
        name: &'static str,
        expected: &str,
    ) -> Result<Option<T>, ApiError> {
        self.raw(name)
            .map(|value| {
                T::deserialize(value).map_err(|_| ApiError::field(name, format!("must be {expected}")))
            })
            .transpose()
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool, ApiError> {
        Ok(self.get(name, "true or false")?.unwrap_or(default))
    }

    pub fn number(&self, name: &'static str, default: f32) -> Result<f32, ApiError> {
        Ok(self.get(name, "a number")?.unwrap_or(default))
    }

    /// Some clients write every number as a float.
    pub fn whole(&self, name: &'static str, min: i64, max: i64) -> Result<Option<i64>, ApiError> {
        let expected = if max == i64::MAX {
            format!("a whole number from {min} up")
        } else {
            format!("a whole number from {min} to {max}")
        };
        let valid = |value: f64| {
            Some(value as i64).filter(|whole| value.fract() == 0.0 && (min..=max).contains(whole))
        };
        self.get(name, &expected)?
            .map(|value| valid(value).ok_or_else(|| ApiError::field(name, format!("must be {expected}"))))
            .transpose()
    }

    /// Refuses what would change the answer and is not supported. Each field is listed with the values
    /// that ask for nothing, which clients send as defaults. Fields that are not listed change nothing.
    pub fn refuse_unsupported(&self) -> Result<(), ApiError> {
        let neutral = [
            ("tools", json!([])),
            ("functions", json!([])),
            ("tool_choice", json!(["none", "auto"])),
            ("function_call", json!(["none", "auto"])),
            ("response_format", json!([{"type": "text"}])),
            ("grammar", json!([])),
            ("json_schema", json!([])),
            ("guided_json", json!([])),
            ("guided_regex", json!([])),
            ("guided_choice", json!([])),
            ("guided_grammar", json!([])),
            ("structured_outputs", json!([])),
            ("suffix", json!([])),
            ("best_of", json!([1, self.raw("n")])),
            ("modalities", json!([["text"]])),
            ("audio", json!([])),
            ("web_search_options", json!([])),
            ("chat_template", json!([])),
            ("chat_template_kwargs", json!([])),
            ("add_generation_prompt", json!([true])),
            ("continue_final_message", json!([false])),
            ("stop_token_ids", json!([])),
            ("min_tokens", json!([0])),
            ("n_probs", json!([0])),
            ("logit_bias_type", json!(["input_ids"])),
            ("lora", json!([])),
            ("mirostat", json!([0])),
            ("mirostat_mode", json!([0])),
            ("typical_p", json!([1])),
            ("tfs_z", json!([1])),
            ("top_n_sigma", json!([-1, 0])),
            ("dry_multiplier", json!([0])),
            ("xtc_probability", json!([0])),
            ("dynatemp_range", json!([0])),
        ];
        let is_empty = |value: &Value| [json!(""), json!([]), json!({})].contains(value);
        let same = |a: &Value, b: &Value| a == b || a.as_f64().is_some_and(|a| Some(a) == b.as_f64());
        let asks_for_it = |(name, neutral): &&(&str, Value)| {
            self.raw(name).is_some_and(|value| {
                !is_empty(value) && !neutral.as_array().into_iter().flatten().any(|other| same(value, other))
            })
        };
        neutral
            .iter()
            .find(asks_for_it)
            .map_or(Ok(()), |(name, _)| Err(ApiError::field(name, "is not supported by this server")))
    }
}
