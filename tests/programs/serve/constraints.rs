use std::io::{BufRead, BufReader, Read};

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
fn pydantics_types_are_enforced_even_under_strict() {
    let (server, short) = (
        serve(""),
        |format: &str| json!({"type": "string", "format": format, "maxLength": 3, "writeOnly": true}),
    );
    let counts = json!({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": {"const": 1}});
    let properties = json!({
        "path": short("path"), "bytes": short("binary"), "secret": short("password"), "counts": counts,
        "id": {"type": "string", "format": "uuid4"},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["path", "bytes", "secret", "counts", "id"]});
    for text in server.samples(
        json!({"response_format": {"type": "json_schema", "strict": true, "schema": schema}, "seed": 1}),
    ) {
        let value: Value = serde_json::from_str(&text).unwrap();
        let id = value["id"].as_str().unwrap().as_bytes();
        assert!(id.len() == 36 && id[14] == b'4' && b"89abAB".contains(&id[19]), "{text}");
        assert!(value["counts"].as_object().unwrap().keys().all(|key| key == "x" || key == "y"), "{text}");
    }
}

#[test]
fn what_cannot_be_enforced_is_named_in_a_header_and_the_log_and_the_rest_is_enforced() {
    let mut server = serve("");
    let overlapping = json!({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]});
    let schema =
        json!({"type": "array", "items": overlapping, "uniqueItems": true, "minItems": 1, "maxItems": 1});
    let mut reply = String::new();
    let body = json!({"prompt": "a", "json_schema": schema, "max_tokens": 200}).to_string();
    server.send("/v1/completions", &body).read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    assert!(head.contains("x-plateau-not-enforced: oneOf,uniqueItems"), "{reply}");
    let text = serde_json::from_str::<Value>(body).unwrap()["choices"][0]["text"].take();
    assert!((1..=3).contains(&serde_json::from_str::<[u8; 1]>(text.as_str().unwrap()).unwrap()[0]));
    assert!(server.log.next().unwrap().unwrap().contains(" not_enforced=oneOf,uniqueItems "));
}

/// The slow grammar goes on until its time is up, which takes far fewer tokens than the other answer has.
#[test]
fn a_slow_grammar_does_not_set_the_pace_of_other_answers() {
    let server = serve("--draft-max 0");
    let ambiguous = json!({"prompt": "a", "grammar": "root ::= root root | [a-z ]", "max_tokens": 9999, "logit_bias": [[2, false]], "stream": true});
    let mut slow = BufReader::new(server.send("/v1/completions", &ambiguous.to_string())).lines();
    slow.find(|line| line.as_ref().unwrap().starts_with("data: ")).unwrap().unwrap();
    let _beside = server.open(false);
    server.wait_for("requests_running", 2);
    let before = server.metric("generated_tokens_total");
    let slow_tokens = slow.filter(|line| line.as_ref().unwrap().starts_with("data: ")).count() as u64;
    let other_tokens = (server.metric("generated_tokens_total") - before).saturating_sub(slow_tokens);
    assert!(other_tokens > 2 * slow_tokens, "{other_tokens} and {slow_tokens}");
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
        (
            "response_format",
            json!({"type": "json_schema", "strict": true, "schema": {"uniqueItems": true}}),
            "uniqueItems",
        ),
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
