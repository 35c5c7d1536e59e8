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
/// What JSON Schema has and llguidance lacks.
const UNENFORCED: [&str; 16] = [
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "not",
    "if",
    "then",
    "else",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$dynamicAnchor",
];
/// Those that llguidance enforces. Any other is an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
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

#[derive(Debug, Clone)]
pub struct Schema {
    pub value: Value,
    /// Whether a keyword that cannot be enforced is a reason to refuse it.
    pub is_strict: bool,
}

impl Schema {
    pub fn lenient(value: Value) -> Self {
        Self { value, is_strict: false }
    }

    /// The schema as llguidance takes it, and the keywords that were dropped for that. It is added to `weight`.
    pub(super) fn prepared(self, weight: &mut Weight) -> Result<(Self, Vec<&'static str>), String> {
        let mut schema = match self.value {
            Value::Bool(true) => json!({}),
            object @ Value::Object(_) => object,
            _ => return Err("a JSON schema is an object".into()),
        };
        weight.add(&schema);
        weight.check()?;
        let (original, mut is_combined, mut dropped) = (schema.clone(), false, Vec::new());
        for_each_schema(&mut schema, &mut |part| {
            list_property_names(part, &original);
            part.retain(|keyword, value| !says_nothing(keyword, value));
            dropped.extend(UNENFORCED.into_iter().filter(|keyword| part.shift_remove(*keyword).is_some()));
            let is_intersection =
                part.contains_key("properties") && COMBINERS.iter().any(|key| part.contains_key(*key));
            is_combined |= is_intersection || part.contains_key("allOf") || part.contains_key("oneOf");
        });
        // Listing names copies the schema of their values.
        let mut copies = Weight::default();
        copies.add(&schema);
        weight.values = weight.values.max(copies.values);
        weight.check()?;
        if !is_combined {
            for_each_schema(&mut schema, &mut close);
        }
        for_each_schema(&mut schema, &mut narrow_format);
        Ok((Self { value: schema, is_strict: self.is_strict }, dropped))
    }

    /// A prepared schema as an expression of Lark.
    pub(super) fn expression(mut self) -> String {
        self.value["x-guidance"] =
            json!({"whitespace_pattern": WHITESPACE, "coerce_one_of": !self.is_strict});
        format!("%json {}", self.value)
    }
}

/// Annotations that llguidance would refuse, and keywords at their defaults.
fn says_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "deprecated" | "contentSchema" => true,
        "uniqueItems" => *value == false,
        // Zod writes this for every record.
        "propertyNames" => *value == json!({"type": "string"}),
        "format" => {
            value.as_str().is_none_or(|name| !FORMATS.contains(&name) && uuid_version(name).is_none())
        }
        _ => false,
    }
}

/// Pydantic's `uuid4` and its like.
fn uuid_version(format: &str) -> Option<u8> {
    format.strip_prefix("uuid")?.parse().ok().filter(|version| (1..=8).contains(version))
}

/// Turns `propertyNames` that are a choice, as a dictionary with literal keys has, into optional properties.
fn list_property_names(schema: &mut Map<String, Value>, root: &Value) {
    const MAX_COPIED_VALUES: usize = MAX_VALUES / 10;
    let Some(names) = schema.get("propertyNames").filter(|_| !schema.contains_key("properties")) else {
        return;
    };
    let names =
        names["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(names);
    let choices =
        names["enum"].as_array().map(Vec::as_slice).or(names.get("const").map(std::slice::from_ref));
    let (values, mut weight) =
        (schema.get("additionalProperties").cloned().unwrap_or(json!({})), Weight::default());
    weight.add(&values);
    // Dictionaries in dictionaries would be copied many times over.
    let is_small = |choices: &&[Value]| {
        choices.len() * weight.values <= MAX_COPIED_VALUES && !values.to_string().contains("propertyNames")
    };
    if let Some(choices) = choices.filter(is_small).filter(|_| !schema.contains_key("patternProperties")) {
        let properties =
            choices.iter().filter_map(Value::as_str).map(|name| (name, values.clone())).collect();
        schema.shift_remove("propertyNames");
        schema.extend([("properties".into(), properties), ("additionalProperties".into(), false.into())]);
    }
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
        other => {
            let Some(version) = other.and_then(uuid_version) else { return };
            schema.insert("format".into(), "uuid".into());
            format!("^.{{14}}{version}.{{4}}[89abAB]")
        }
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
