//! A request's body, read a field at a time so that an error can name the field. Null means absent.
//!
//! A parsed JSON value can take a hundred times the memory of its text. So a field stays text until it is
//! asked for, and is paid for before it is parsed.

use std::fmt;

use axum::http::StatusCode;
use serde::de::{self, Deserialize, Deserializer, MapAccess};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::budget::Lease;
use crate::error::ApiError;

const MAX_FIELDS: usize = 1024;

pub struct Fields<'a> {
    entries: Entries<'a>,
    pub lease: &'a Lease,
}

struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'a> de::Visitor<'a> for Entries<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(entry) = map.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(de::Error::custom(format!("it has more than {MAX_FIELDS} fields")));
            }
            self.0.push(entry);
        }
        Ok(self)
    }
}

impl<'a> Deserialize<'a> for Entries<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

/// The size of a JSON text, in what decides the memory that it takes when it is parsed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub bytes: usize,
    pub containers: usize,
    pub commas: usize,
}

impl Size {
    pub fn of(json: &str) -> Self {
        let (mut size, mut is_in_string, mut is_escaped) =
            (Self { bytes: json.len(), ..Self::default() }, false, false);
        for byte in json.bytes() {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => is_in_string = !is_in_string,
                b'{' | b'[' if !is_in_string => size.containers += 1,
                b',' if !is_in_string => size.commas += 1,
                _ => {}
            }
        }
        size
    }

    /// A bound for a `Value`. A container starts with room for four entries of up to 104 bytes and then doubles,
    /// and a string is unescaped in a buffer before it is copied.
    pub fn as_value(self) -> usize {
        2 * self.bytes + 416 * self.containers + 208 * self.commas
    }
}

impl<'a> Fields<'a> {
    pub fn parse(body: &'a [u8], lease: &'a Lease) -> Result<Self, ApiError> {
        let invalid = |problem: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", problem);
        let body = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body);
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(invalid("the body must be a JSON object".into()));
        }
        // The keys are copied.
        lease.take(body.len())?;
        let entries: Entries = serde_json::from_slice(body)
            .map_err(|cause| invalid(format!("the body is not valid JSON: {cause}")))?;
        lease.give_back(body.len().saturating_sub(entries.0.iter().map(|(key, _)| key.len()).sum()));
        Ok(Self { entries, lease })
    }

    /// The field's JSON text.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.entries.0.iter().rfind(|(key, _)| key == name)?;
        Some(value.get()).filter(|text| *text != "null")
    }

    /// `expected` completes "must be".
    pub fn get<T: Deserialize<'a>>(&self, name: &'static str, expected: &str) -> Result<Option<T>, ApiError> {
        let Some(text) = self.raw(name) else { return Ok(None) };
        self.lease.take(Size::of(text).as_value())?;
        serde_json::from_str(text).map(Some).map_err(|cause| match cause.is_data() {
            true => ApiError::field(name, format!("must be {expected}")),
            false => ApiError::field(name, format!("cannot be read: {cause}")),
        })
    }

    /// Null if it is absent.
    pub fn value(&self, name: &'static str) -> Result<Value, ApiError> {
        Ok(self.get(name, "JSON")?.unwrap_or_default())
    }

    pub fn list(&self, name: &'static str) -> Result<Vec<Value>, ApiError> {
        Ok(self.get(name, "a list")?.unwrap_or_default())
    }

    pub fn flag(&self, name: &'static str) -> Result<Option<bool>, ApiError> {
        self.get(name, "true or false")
    }

    pub fn number(&self, name: &'static str) -> Result<Option<f32>, ApiError> {
        self.get(name, "a number")
    }

    /// Empty text is none.
    pub fn text(&self, name: &'static str) -> Result<Option<String>, ApiError> {
        Ok(self.get(name, "text")?.filter(|text: &String| !text.is_empty()))
    }

    /// Some clients write every number as a float.
    pub fn whole(&self, name: &'static str, min: i64, max: i64) -> Result<Option<i64>, ApiError> {
        let expected = || match max {
            i64::MAX => format!("must be a whole number from {min} up"),
            _ => format!("must be a whole number from {min} to {max}"),
        };
        let valid = |text: &str| {
            let value = text.parse::<f64>().ok().filter(|value| value.fract() == 0.0)?;
            Some(value as i64).filter(|whole| (min..=max).contains(whole))
        };
        self.raw(name).map(|text| valid(text).ok_or_else(|| ApiError::field(name, expected()))).transpose()
    }

    /// Refuses fields that are not supported. Each comes with a JSON list of the values that ask for nothing,
    /// which clients send as defaults.
    pub fn refuse(&self, unsupported: &[(&'static str, &str)]) -> Result<(), ApiError> {
        for (name, neutral) in unsupported.iter().filter(|(name, _)| self.raw(name).is_some()) {
            let (value, neutral) =
                (self.value(name)?, serde_json::from_str::<Vec<Value>>(neutral).expect("a list"));
            let is_same =
                |other: &Value| value == *other || value.as_f64().is_some_and(|a| Some(a) == other.as_f64());
            if !neutral.iter().chain(&[json!(""), json!([]), json!({})]).any(is_same) {
                return Err(ApiError::field(name, "is not supported by this server"));
            }
        }
        Ok(())
    }
}
