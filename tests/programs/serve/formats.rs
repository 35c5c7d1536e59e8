//! Constrained calls, in every format that a template may have.

use plateau_models::chat::ToolCall;
use plateau_models::chat::formats::{CALL_FORMATS, CallFormat, FALLBACK, THINKING_FORMATS};
use serde_json::{Value, json};

use super::{hello, serve_with_template};
use crate::support::Server;

/// With a template that writes calls in this format, and has its kind of messages.
fn serve_format(format: &CallFormat) -> Server {
    let call = ToolCall { id: "1".into(), name: "NAME".into(), arguments: json!({"key": "VALUE"}) };
    let written = format!("{{% raw %}}{}{{% endraw %}}", format.write(&[call]));
    let written = (written.replace("NAME", "{% endraw %}{{ call.function.name }}{% raw %}"))
        .replace("VALUE", "{% endraw %}{{ call.function.arguments.key }}{% raw %}");
    let with_messages = THINKING_FORMATS.iter().filter(|thinking| !thinking.next_message.is_empty());
    let sign = with_messages
        .rev()
        .find(|thinking| format.between.contains(thinking.next_message))
        .map_or("", |thinking| thinking.sign);
    let calls = if *format == FALLBACK { "" } else { &written };
    let template = format!(
        "{{# {sign} #}}{{{{ tools }}}}{{% for m in messages %}}{{{{ m.content }}}}{{% for call in m.tool_calls %}}{calls}{{% endfor %}}{{% endfor %}}"
    );
    serve_with_template(&template.replace("{% raw %}\n", "{{ '\\n' }}{% raw %}"), "")
}

fn tools(is_strict: bool) -> Value {
    let properties = json!({
        "first": {"type": "boolean"},
        "n": {"enum": [1, 2]},
        "word": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 2},
        "kind": {"anyOf": [{"$ref": "#/$defs/kind"}, {"type": "null"}]},
        "list": {"type": "array", "items": {"$ref": "#/$defs/kind"}, "maxItems": 2},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["n", "word"], "$defs": {"kind": {"enum": ["a b", "7"]}}});
    let function = |name: &str, parameters: Value| json!({"type": "function", "function": {"name": name, "parameters": parameters, "strict": is_strict}});
    json!([function("f", schema), function("g", Value::Null)])
}

fn fits(call: &Value) -> bool {
    let arguments: Value =
        serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap_or_default();
    let is_kind = |value: &Value| value == "a b" || value == "7";
    let is_right = |(key, value): (&String, &Value)| match key.as_str() {
        "first" => value.is_boolean(),
        "n" => value == 1 || value == 2,
        "word" => value.as_str().is_some_and(|word| word.parse::<u8>().is_ok() && word.len() <= 2),
        "kind" => value.is_null() || is_kind(value),
        "list" => value.as_array().is_some_and(|items| items.len() <= 2 && items.iter().all(is_kind)),
        _ => false,
    };
    match call["function"]["name"].as_str().unwrap() {
        "f" => {
            arguments["n"].is_u64()
                && arguments["word"].is_string()
                && arguments.as_object().unwrap().iter().all(is_right)
        }
        name => name == "g" && arguments == json!({}),
    }
}

#[test]
fn a_required_call_fits_its_schema_in_every_format() {
    for format in CALL_FORMATS.iter().chain([&FALLBACK]) {
        let server = serve_format(format);
        assert!(
            server.start_up.contains(&format!("tool calls: {};", format.name)),
            "{}: {}",
            format.name,
            server.start_up
        );
        let named = json!({"type": "function", "function": {"name": "f"}});
        for (choice, are_many) in [(json!("required"), true), (json!("required"), false), (named, true)] {
            let body = json!({
                "messages": hello(), "tools": tools(true), "tool_choice": choice, "parallel_tool_calls": are_many,
                "n": 6, "seed": 1, "reasoning_budget_tokens": 3, "temperature": 5, "logit_bias": [[2, 100]],
            });
            for answer in server.post("/v1/chat/completions", &body, 200)["choices"].as_array().unwrap() {
                let calls = answer["message"]["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
                let is_one = calls.len() == 1 && (choice.is_string() || calls[0]["function"]["name"] == "f");
                let has_right_count = is_one || are_many && choice.is_string() && calls.len() > 1;
                let is_bare = answer["message"]["content"].is_null();
                assert!(has_right_count && is_bare && calls.iter().all(fits), "{}: {answer}", format.name);
            }
        }
        for is_strict in [false, true] {
            let free = json!({"messages": hello(), "tools": tools(is_strict), "parallel_tool_calls": false, "logit_bias": [["a", 100]], "max_tokens": 3});
            let answer = &server.post("/v1/chat/completions", &free, 200)["choices"][0];
            assert_eq!(answer["message"]["content"], " a a a", "{}", format.name);
        }
    }
}
