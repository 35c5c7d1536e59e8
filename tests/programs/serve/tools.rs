use serde_json::{Value, json};

use super::{dictated, hello, serve_agent};

pub const ANSWER: &str = "<think>Hm.</think>So:<tool_call>{\"name\": \"f\", \"arguments\": {\"n\": 1}}</tool_call>\
    <tool_call>{\"name\": \"g\", \"arguments\": {}}</tool_call>";

pub fn schema() -> Value {
    json!({"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]})
}

fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "f", "parameters": schema()}}, {"type": "function", "function": {"name": "g"}}])
}

#[test]
fn thinking_content_and_calls_are_the_same_whole_or_streamed() {
    let (server, body) =
        (serve_agent(""), json!({"messages": hello(), "tools": tools(), "grammar": dictated(ANSWER)}));
    let choice = &server.post("/v1/chat/completions", &body, 200)["choices"][0];
    let (message, calls) = (&choice["message"], &choice["message"]["tool_calls"]);
    assert_eq!(
        json!([
            choice["finish_reason"],
            message["reasoning_content"],
            message["content"],
            calls[0]["function"],
            calls[1]["function"]
        ]),
        json!(["tool_calls", "Hm.", "So:", {"name": "f", "arguments": "{\"n\": 1}"}, {"name": "g", "arguments": "{}"}])
    );
    assert_ne!(calls[0]["id"], calls[1]["id"]);

    let chunks = server.stream("/v1/chat/completions", &body);
    let joined = |pointer: &str, call: Option<usize>| -> String {
        let deltas = chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]);
        let own = deltas.filter(|delta| delta["tool_calls"][0]["index"] == json!(call));
        own.filter_map(|delta| delta.pointer(pointer)?.as_str()).collect()
    };
    assert_eq!([joined("/reasoning_content", None), joined("/content", None)], ["Hm.", "So:"]);
    for (index, key) in [(0, "name"), (0, "arguments"), (1, "name"), (1, "arguments")] {
        assert_eq!(
            joined(&format!("/tool_calls/0/function/{key}"), Some(index)),
            calls[index]["function"][key]
        );
    }
    assert_eq!(chunks[chunks.len() - 1]["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn no_start_of_an_answer_gets_round_a_strict_tool() {
    let server = serve_agent("");
    for start in ["[", "`", ","] {
        let id = |text: &str| {
            server.post("/tokenize", &json!({"content": text}), 200)["tokens"]
                .as_array()
                .unwrap()
                .last()
                .unwrap()
                .clone()
        };
        let mut body = json!({"messages": hello(), "tools": tools(), "max_tokens": 12, "temperature": 0, "frequency_penalty": 30});
        body["tools"][0]["function"]["strict"] = true.into();
        body["logit_bias"] = json!([[id(start), 100], [id("{"), 80]]);
        let answer = server.post("/v1/chat/completions", &body, 200);
        let content = answer["choices"][0]["message"]["content"].as_str().unwrap();
        assert!(content.starts_with(start) && content[1..].starts_with('{') == (start != "["), "{content}");
    }
}

#[test]
fn a_call_that_is_cut_off_is_not_reported_as_one_to_run() {
    let server = serve_agent("");
    let mut body = json!({"messages": hello(), "tools": tools(), "grammar": dictated(ANSWER), "stop": "1"});
    assert_eq!(server.post("/v1/chat/completions", &body, 200)["choices"][0]["finish_reason"], "stop");
    (body["tools"], body["grammar"]) =
        (json!([{"name": "f"}]), dictated(r#"{"name": "f", "arguments": {n}}"#).into());
    let message = server.post("/v1/messages", &body, 200);
    assert_eq!([&message["stop_reason"], &message["content"][0]["text"]], ["end_turn", "f({n})"]);
    let begun = json!({"messages": [{"role": "assistant", "content": "{"}], "json_schema": {}});
    server.refuses("/v1/chat/completions", &begun, 400, "where the answer has a schema");
}

#[test]
fn every_field_of_a_conversation_reaches_the_template() {
    let server = serve_agent("");
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{\"n\":1}"}});
    let history = json!([
        {"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "3"}]},
    ]);
    let begun = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]);
    for (mut body, prompt) in [
        (
            json!({"messages": history, "tools": tools()}),
            r#"(f)(g)[assistant Hm||<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>][tool |3|c]>"#,
        ),
        (json!({"tools": tools(), "tool_choice": "none"}), "[user |Hi|]>"),
        (json!({"documents": [{"text": "d"}]}), "(d)[user |Hi|]>"),
        (json!({"reasoning_effort": "low"}), "[user |Hi|]><think>"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "[user |Hi|]><think></think>"),
        (json!({"add_generation_prompt": false}), "[user |Hi|]"),
        (
            json!({"messages": begun, "continue_final_message": true, "add_generation_prompt": false}),
            "[user |Hi|]>Well",
        ),
        (json!({"messages": begun, "continue_final_message": false}), "[user |Hi|][assistant |Well|]>"),
    ] {
        body.as_object_mut().unwrap().entry("messages").or_insert_with(hello);
        assert_eq!(server.post("/apply-template", &body, 200)["prompt"], prompt);
    }
}
