//! The types of a tool's arguments, for formats that write `"7"` and `7` alike.

use serde_json::Value;

use super::conversation::Tool;

const TYPE_NAMES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];
/// References may form a cycle, and unions may multiply, so only this many schemas are looked at for an argument.
const MAX_SCHEMAS: usize = 256;

/// A set of JSON's types.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Types(u8);

impl Types {
    pub const ANY: Self = Self((1 << TYPE_NAMES.len()) - 1);
    pub const STRING: Self = Self(1);

    pub fn named(name: &str) -> Self {
        let name = if name == "integer" { "number" } else { name };
        TYPE_NAMES.iter().position(|known| *known == name).map_or(Self::ANY, |bit| Self(1 << bit))
    }

    /// JSON Schema's name for the type of a value.
    pub fn name_of(value: &Value) -> &'static str {
        match value {
            Value::String(_) => "string",
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        }
    }

    /// The types that a part of the schema `root` allows.
    pub fn allowed_by(schema: &Value, root: &Value) -> Self {
        let (mut types, mut unseen) = (0, vec![schema]);
        for _ in 0..MAX_SCHEMAS {
            let Some(schema) = unseen.pop() else { return Self(types) };
            let values = schema["enum"].as_array().map(Vec::as_slice);
            let values = values.or(schema.get("const").map(std::slice::from_ref));
            let branches = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].as_array());
            let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
            let names = match (&schema["type"], values) {
                (Value::String(name), _) => vec![name.as_str()],
                (Value::Array(names), _) => names.iter().filter_map(Value::as_str).collect(),
                (_, Some(values)) => values.iter().map(Self::name_of).collect(),
                _ if branches.is_none() && target.is_none() => return Self::ANY,
                _ => {
                    unseen.extend(branches.into_iter().flatten().chain(target));
                    continue;
                }
            };
            types = names.into_iter().fold(types, |types, name| types | Self::named(name).0);
        }
        Self::ANY
    }

    pub fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        TYPE_NAMES.into_iter().filter(move |name| self.includes(Self::named(name)))
    }
}

/// What a [`Reader`](super::Reader) must know of a tool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Signature {
    pub name: String,
    arguments: Vec<(String, Types)>,
}

impl Signature {
    pub fn of(Tool { name, parameters, .. }: &Tool) -> Self {
        let properties = parameters["properties"].as_object().into_iter().flatten();
        let arguments = properties.map(|(key, schema)| (key.clone(), Types::allowed_by(schema, parameters)));
        Self { name: name.clone(), arguments: arguments.collect() }
    }

    pub(super) fn types(&self, key: &str) -> Option<Types> {
        self.arguments.iter().find(|(known, _)| known == key).map(|(_, types)| *types)
    }

    pub fn bytes(&self) -> usize {
        let keys: usize = self.arguments.iter().map(|(key, _)| key.len()).sum();
        size_of::<Self>() + self.name.len() + keys + self.arguments.capacity() * size_of::<(String, Types)>()
    }
}
