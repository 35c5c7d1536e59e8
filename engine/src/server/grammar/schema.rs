//! Prepares a JSON schema for llguidance.

use serde_json::{Map, Value, json};

/// llguidance follows references by recursion, so this bounds its stack.
const MAX_OBJECTS: usize = 5000;
/// Unbounded white space lets a model that would rather not go on fill its whole answer with it.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";
const COMBINERS: [&str; 3] = ["$ref", "anyOf", "oneOf"];

/// The schema as an expression of Lark.
pub(super) fn expression(schema: Value) -> Result<String, String> {
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema,
        _ => return Err("a JSON schema is an object".into()),
    };
    let count = count_objects(&schema);
    if count > MAX_OBJECTS {
        return Err(format!(
            "the schema is too large: it has {count} objects, and the limit is {MAX_OBJECTS}"
        ));
    }
    let mut is_combined = false;
    for_each_schema(&mut schema, &mut |part| {
        let is_intersection =
            part.contains_key("properties") && COMBINERS.iter().any(|key| part.contains_key(*key));
        is_combined |= is_intersection || part.contains_key("allOf") || part.contains_key("oneOf");
    });
    if !is_combined {
        for_each_schema(&mut schema, &mut close);
    }
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(format!("%json {schema}"))
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(members) => 1 + members.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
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
                    ("items" | "prefixItems" | "additionalProperties" | "anyOf", inner) => {
                        for_each_schema(inner, visit)
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}
