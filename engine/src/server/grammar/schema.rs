//! Prepares a JSON schema for llguidance.

use serde_json::{Map, Value, json};

/// For all the schemas of a request. The time to compile grows with the square of an object's properties.
const MAX_VALUES: usize = 5000;
const MAX_PATTERN_BYTES: usize = 4096;
/// The most heap that compiling was seen to take for a value, stack included, and for a byte of `\pL`.
const BYTES_PER_VALUE: usize = 5000;
const BYTES_PER_PATTERN_BYTE: usize = 2500;
/// Unbounded white space lets a model that would rather not go on fill its whole answer with it.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";
const COMBINERS: [&str; 3] = ["$ref", "anyOf", "oneOf"];
/// llguidance's formats allow the year 0, 29 February in any year, and a 60th second in any minute, all of which
/// Python's parsers refuse. These patterns say only what is needed to rule those out.
const REAL_DAY: &str = concat!(
    "(([1-9]...|0[1-9]..|00[1-9].|000[1-9])-(0[^2]-..|1.-..|02-[01].|02-2[0-8])",
    "|(..(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const REAL_SECOND: &str = "..:..:[0-5]";

/// What decides the cost of compiling schemas, which llguidance's own limits do not bound.
#[derive(Default)]
pub(super) struct Weight {
    values: usize,
    pattern_bytes: usize,
}

impl Weight {
    pub fn compiling_bytes(&self) -> usize {
        self.values * BYTES_PER_VALUE + self.pattern_bytes * BYTES_PER_PATTERN_BYTE
    }

    fn add(&mut self, value: &Value) {
        self.values += 1;
        match value {
            Value::Object(members) => {
                let keyed = value["patternProperties"].as_object().into_iter().flat_map(Map::keys);
                self.pattern_bytes +=
                    keyed.map(String::as_str).chain(value["pattern"].as_str()).map(str::len).sum::<usize>();
                members.values().for_each(|member| self.add(member));
            }
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            _ => {}
        }
    }

    fn check(&self) -> Result<(), String> {
        let limits = [
            (self.values, MAX_VALUES, "JSON values"),
            (self.pattern_bytes, MAX_PATTERN_BYTES, "bytes of patterns"),
        ];
        let broken = limits.into_iter().find(|(count, limit, _)| count > limit);
        broken.map_or(Ok(()), |(count, limit, what)| {
            Err(format!("it is too large: it has {count} {what}, and the limit is {limit}"))
        })
    }
}

/// The schema as an expression of Lark. It is added to `weight`.
pub(super) fn expression(schema: Value, weight: &mut Weight) -> Result<String, String> {
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema,
        _ => return Err("a JSON schema is an object".into()),
    };
    weight.add(&schema);
    weight.check()?;
    let mut is_combined = false;
    for_each_schema(&mut schema, &mut |part| {
        // Zod writes this for every record. It says nothing, and llguidance would refuse it.
        part.retain(|keyword, value| keyword != "propertyNames" || *value != json!({"type": "string"}));
        let is_intersection =
            part.contains_key("properties") && COMBINERS.iter().any(|key| part.contains_key(*key));
        is_combined |= is_intersection || part.contains_key("allOf") || part.contains_key("oneOf");
    });
    if !is_combined {
        for_each_schema(&mut schema, &mut close);
    }
    for_each_schema(&mut schema, &mut narrow_format);
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(format!("%json {schema}"))
}

/// Whoever lists an object's properties seldom wants others, and a function would refuse them. What is left
/// still fits the schema, unless that is combined with another.
fn close(schema: &mut Map<String, Value>) {
    let Some(Value::Object(properties)) = schema.get("properties") else { return };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let are_listed = required.all(|name| name.as_str().is_some_and(|name| properties.contains_key(name)));
    if are_listed && !schema.contains_key("minProperties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
}

fn narrow_format(schema: &mut Map<String, Value>) {
    let pattern = match schema.get("format").and_then(Value::as_str) {
        Some("date") => format!("^{REAL_DAY}"),
        Some("time") => format!("^{REAL_SECOND}"),
        Some("date-time") => format!("^{REAL_DAY}.{REAL_SECOND}"),
        _ => return,
    };
    if let Value::Array(all) = schema.entry("allOf").or_insert(json!([])) {
        all.push(json!({"pattern": pattern}));
    }
}

fn for_each_schema(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| for_each_schema(schema, visit)),
        Value::Object(keywords) => {
            visit(keywords);
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(|schema| for_each_schema(schema, visit));
                    }
                    (
                        "items" | "prefixItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf",
                        inner,
                    ) => for_each_schema(inner, visit),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}
