//! Writes replies, paying for their bytes first.

use std::io::{self, Write};
use std::sync::Arc;

use axum::body::Bytes;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::budget::Lease;
use crate::error::ApiError;

/// JSON whose long parts are made an item at a time while it is written. As one `Value`, the alternatives
/// of a single token would take 20 KiB.
pub enum Json<'a> {
    Plain(Value),
    /// An object, and one more member.
    With(Box<Json<'a>>, &'static str, Box<Json<'a>>),
    List(Vec<Json<'a>>),
    /// A list of this many items, each made from its index.
    Each(usize, Box<dyn Fn(usize) -> Json<'a> + 'a>),
    Floats(&'a [f32]),
    Raw(&'a RawValue),
}

impl<'a> Json<'a> {
    pub fn each<T, J: Into<Self>>(items: &'a [T], make: impl Fn(&'a T) -> J + 'a) -> Self {
        Self::Each(items.len(), Box::new(move |index| make(&items[index]).into()))
    }

    fn write_members<M: SerializeMap>(&self, out: &mut M) -> Result<(), M::Error> {
        match self {
            Self::With(object, key, value) => {
                object.write_members(out).and_then(|()| out.serialize_entry(key, value))
            }
            Self::Plain(Value::Object(members)) => {
                members.iter().try_for_each(|(key, value)| out.serialize_entry(key, value))
            }
            _ => unreachable!("only objects get members"),
        }
    }
}

pub trait With<'a>: Into<Json<'a>> {
    /// Adds a member to an object.
    fn with(self, key: &'static str, value: impl Into<Json<'a>>) -> Json<'a> {
        Json::With(Box::new(self.into()), key, Box::new(value.into()))
    }
}

impl With<'_> for Value {}
impl<'a> With<'a> for Json<'a> {}

impl From<Value> for Json<'_> {
    fn from(value: Value) -> Self {
        Self::Plain(value)
    }
}

impl<'a> FromIterator<Json<'a>> for Json<'a> {
    fn from_iter<I: IntoIterator<Item = Self>>(items: I) -> Self {
        Self::List(items.into_iter().collect())
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Plain(value) => value.serialize(serializer),
            Self::With(..) => {
                let mut object = serializer.serialize_map(None)?;
                self.write_members(&mut object)?;
                object.end()
            }
            Self::List(items) => items.serialize(serializer),
            Self::Each(count, make) => serializer.collect_seq((0..*count).map(make)),
            Self::Floats(values) => values.serialize(serializer),
            Self::Raw(text) => text.serialize(serializer),
        }
    }
}

/// Bytes for the client. They stay paid for until the connection has sent them.
pub struct Output {
    bytes: Vec<u8>,
    lease: Arc<Lease>,
    paid: usize,
    failure: Option<ApiError>,
}

struct Counter(usize);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Output {
    pub fn new(lease: Arc<Lease>) -> Self {
        Self { bytes: Vec::new(), lease, paid: 0, failure: None }
    }

    pub fn whole<'a>(lease: Arc<Lease>, json: impl Into<Json<'a>>) -> Result<Bytes, ApiError> {
        let mut output = Self::new(lease);
        output.write("", &json.into(), "");
        output.into_bytes()
    }

    /// A server-sent event.
    pub fn data<'a>(&mut self, json: impl Into<Json<'a>>) {
        self.write("data: ", &json.into(), "\n\n");
    }

    /// One with a name, which is also its `type`.
    pub fn event<'a>(&mut self, name: &str, members: impl With<'a>) {
        self.write(&format!("event: {name}\ndata: "), &members.with("type", Value::from(name)), "\n\n");
    }

    /// What ends a stream of OpenAI's.
    pub fn done(&mut self) {
        self.bytes.extend(b"data: [DONE]\n\n");
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.failure.is_none()
    }

    pub fn into_bytes(mut self) -> Result<Bytes, ApiError> {
        self.failure.take().map_or_else(|| Ok(Bytes::from_owner(self)), Err)
    }

    fn write(&mut self, before: &str, json: &Json, after: &str) {
        let mut counter = Counter(before.len() + after.len());
        serde_json::to_writer(&mut counter, json).expect("counting cannot fail");
        if let Err(failure) = self.lease.spend(counter.0) {
            return self.failure = Some(failure);
        }
        self.paid += counter.0;
        self.bytes.reserve_exact(counter.0);
        self.bytes.extend(before.as_bytes());
        serde_json::to_writer(&mut self.bytes, json).expect("a vector takes anything");
        self.bytes.extend(after.as_bytes());
    }
}

impl AsRef<[u8]> for Output {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.lease.give_back(self.paid);
    }
}
