use serde_json::{Value, json};

use super::{hello, serve, serve_agent};
use crate::support::{Server, seeds};

impl Server {
    /// The text of each of eight choices, given that all came to an end.
    #[track_caller]
    fn samples(&self, mut body: Value) -> Vec<String> {
        (body["prompt"], body["n"], body["max_tokens"], body["temperature"]) =
            ("a".into(), 8.into(), 2000.into(), 5.into());
        let answer = self.post("/v1/completions", &body, 200);
        let text = |choice: &Value| {
            assert_eq!(choice["finish_reason"], "stop", "{choice}");
            choice["text"].as_str().unwrap().to_owned()
        };
        answer["choices"].as_array().unwrap().iter().map(text).collect()
    }
}

#[test]
fn answers_fit_a_schema() {
    let server = serve("");
    let schema = json!({
        "type": "object", "required": ["kind", "sizes"], "propertyNames": {"type": "string"},
        "properties": {"kind": {"enum": ["é", "b"]}, "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3}},
        "$defs": {"size": {"type": "integer", "minimum": 7, "maximum": 12}},
    });
    for seed in seeds(3) {
        for text in server.samples(json!({"json_schema": schema, "seed": seed})) {
            let value: Value = serde_json::from_str(&text).unwrap();
            let sizes = value["sizes"].as_array().unwrap();
            assert!(
                value.as_object().unwrap().len() == 2
                    && ["é", "b"].contains(&value["kind"].as_str().unwrap())
            );
            assert!(
                (1..=3).contains(&sizes.len())
                    && sizes.iter().all(|size| (7..=12).contains(&size.as_i64().unwrap()))
            );
        }
    }
}

#[test]
fn dates_and_times_are_ones_that_exist() {
    let server = serve("");
    for (format, pattern, only) in [
        ("date", "^(0000|1900|2000|2023)-02-29", "2000-02-29"),
        ("date", "^000[01]-03-03", "0001-03-03"),
        ("time", "^23:59:(59|60)Z", "23:59:59Z"),
        ("date-time", "^202[34]-02-29T12:00:(00|60)Z", "2024-02-29T12:00:00Z"),
    ] {
        let schema = json!({"type": "string", "format": format, "pattern": pattern});
        assert_eq!(server.samples(json!({"json_schema": schema})), vec![json!(only).to_string(); 8]);
    }
}

#[test]
fn answers_fit_a_gbnf_grammar() {
    let server = serve("");
    let is_nested =
        |text: &str| text.trim_matches(['(', ')']) == "x" && text.find('x') == Some(text.len() / 2);
    for (grammar, fits) in [
        (r#"root ::= "(" root ")" | "x" # a comment"#, is_nested as fn(&str) -> bool),
        ("root ::= item{2} \"\\n\"\r\nitem ::=\n  [\\x41-C] |\n  \"\\u00e9\"", |text| {
            text.len() > 2
                && text.trim_start_matches(['A', 'B', 'C', 'é']) == "\n"
                && text.chars().count() == 3
        }),
        (r#"root ::= [a-b]{1,3}? "a" ("" | "/" | ) [-\]]"#, |text| {
            text.ends_with(['-', ']']) && text.len() <= 6
        }),
        (r#"root ::= [^\x00-y\u007b-\U0010FFFF] ."#, |text| {
            text.starts_with('z') && text.chars().count() == 2
        }),
    ] {
        for text in server.samples(json!({"grammar": grammar, "seed": 1})) {
            assert!(fits(&text), "{grammar}: {text:?}");
        }
    }
}

#[test]
fn a_constraint_that_cannot_be_used_is_refused_with_the_reason() {
    let server = serve("");
    let chain = |count: usize| {
        let link = |index| {
            (
                format!("d{index}"),
                json!({"type": "array", "items": {"$ref": format!("#/$defs/d{}", index + 1)}}),
            )
        };
        json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter((0..count).map(link))})
    };
    for (field, value, words) in [
        ("json_schema", json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        ("json_schema", json!({"type": "hiccup"}), "hiccup"),
        ("json_schema", json!({"$ref": "http://127.0.0.1:9/schema"}), "$ref"),
        ("json_schema", json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        ("json_schema", json!({"enum": Vec::from_iter(0..100_000)}), "too large"),
        ("json_schema", chain(1200), "d1200"),
        ("json_schema", chain(1300), "too large"),
        ("json_schema", json!({"pattern": "\\pL".repeat(2000)}), "6000 bytes of patterns"),
        ("grammar", json!("root ::= root"), "no token can come next"),
        ("response_format", json!({"type": "json_schema"}), "must have a schema"),
        ("grammar", json!("root ::= \"a\"\nb ::= (c"), "expected ) on line 2"),
        ("grammar", json!(format!("root ::= {}", "\"a\" root | ".repeat(2000))), "too large"),
        ("grammar", json!("root ::= other"), "other is not defined"),
        ("grammar", json!(format!("root ::= {}", "(".repeat(9999))), "nest more than"),
    ] {
        server.refuses("/v1/completions", &json!({"prompt": "a", field: value}), 400, words);
    }
    let ambiguous = json!({"prompt": "a", "grammar": "root ::= root root | [a-z ]", "max_tokens": 9999, "logit_bias": [[2, false]]});
    server.refuses("/v1/completions", &ambiguous, 400, "grammar cannot be used");
    server.refuses(
        "/completion",
        &json!({"prompt": "a", "json_schema": {}, "ignore_eos": true}),
        400,
        "ignore_eos",
    );
}

#[test]
fn thinking_that_the_prompt_began_comes_before_a_constrained_answer() {
    let server = serve_agent("");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": 42}}});
    let ask = |effort| {
        let body = json!({"messages": hello(), "response_format": format, "reasoning_effort": effort, "max_tokens": 9, "temperature": 0});
        server.post("/v1/chat/completions", &body, 200)["choices"][0]["message"].take()
    };
    assert_eq!(ask("none"), json!({"role": "assistant", "content": "42"}));
    assert!(ask("high")["reasoning_content"].is_string());
}
