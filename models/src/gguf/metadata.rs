//! Typed access to a file's keys. A missing key is `None`; a key of the wrong type is an error.

use std::collections::{BTreeMap, HashMap};

use super::Value;
use crate::error::{Result, invalid};

#[derive(Debug, Clone, Default)]
pub struct Metadata(BTreeMap<String, Value>);

impl From<HashMap<String, Value>> for Metadata {
    fn from(entries: HashMap<String, Value>) -> Self {
        Self(entries.into_iter().collect())
    }
}

fn as_count(value: &Value) -> Option<usize> {
    match *value {
        Value::I8(signed) => signed.try_into().ok(),
        Value::I16(signed) => signed.try_into().ok(),
        Value::I32(signed) => signed.try_into().ok(),
        Value::I64(signed) => signed.try_into().ok(),
        _ => value.to_u64().ok()?.try_into().ok(),
    }
}

fn as_float(value: &Value) -> Option<f32> {
    match *value {
        Value::F32(float) => Some(float),
        Value::F64(float) => Some(float as f32),
        _ => None,
    }
}

fn as_text(value: &Value) -> Option<&str> {
    value.to_string().ok().map(String::as_str)
}

fn as_list<'a, T>(element: impl Fn(&'a Value) -> Option<T>) -> impl Fn(&'a Value) -> Option<Vec<T>> {
    move |value| value.to_vec().ok()?.iter().map(&element).collect()
}

impl Metadata {
    fn read<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        cast: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.0.get(key).map(|value| cast(value).ok_or_else(|| invalid!("{key} must be {kind}"))).transpose()
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, "a whole number", as_count)
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.read(key, "a floating-point number", as_float)
    }

    /// Of any type, and with either sign.
    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        let whole = |value: &Value| {
            value.to_i32().ok().map(|whole| whole as f32).or(as_count(value).map(|count| count as f32))
        };
        self.read(key, "a number", |value| as_float(value).or(whole(value)))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", |value| value.to_bool().ok())
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.read(key, "a string", as_text)
    }

    pub fn flags(&self, key: &str) -> Result<Option<Vec<bool>>> {
        let flag = |value: &Value| value.to_bool().ok().or(as_count(value).map(|count| count > 0));
        self.read(key, "an array of flags", as_list(flag))
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.read(key, "an array of whole numbers", as_list(as_count))
    }

    pub fn bytes(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let byte = |value: &Value| value.to_u8().ok().or(value.to_i8().ok().map(i8::cast_unsigned));
        self.read(key, "an array of bytes", as_list(byte))
    }

    pub fn floats(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.read(key, "an array of floating-point numbers", as_list(as_float))
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.read(key, "an array of strings", as_list(as_text))
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.0.insert(key.into(), value);
    }

    pub fn set_text(&mut self, key: &str, text: &str) {
        self.set(key, Value::String(text.into()));
    }

    pub fn set_count(&mut self, key: &str, count: usize) {
        self.set(key, u32::try_from(count).map_or(Value::U64(count as u64), Value::U32));
    }

    pub fn set_list(&mut self, key: &str, values: impl Iterator<Item = Value>) {
        self.set(key, Value::Array(values.collect()));
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = (&String, &Value)> {
        self.0.iter()
    }
}
