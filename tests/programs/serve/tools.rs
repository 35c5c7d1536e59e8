use serde_json::{Value, json};

use super::{dictated, hello, serve, serve_agent};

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
fn a_required_call_is_made_in_every_format() {
    let with_template = |marks: &str| {
        let mut command = crate::support::plateau("serve -m synthetic:tiny -t 1 --chat-template");
        command.arg(format!("{{# {marks} #}}{{{{ tools }}}}{{{{ messages }}}}"));
        crate::support::Server::start(command)
    };
    let marks = [
        "</tool_call> arguments\"",
        "<|tool_call|>",
        "[TOOL_CALLS]",
        "[TOOL_CALLS] [ARGS]",
        "<|start_header_id|>ipython \"parameters\": ",
    ];
    for server in marks.map(with_template).into_iter().chain([serve("")]) {
        for (choice, names) in
            [(json!("required"), "fg"), (json!({"type": "function", "function": {"name": "f"}}), "f")]
        {
            let body = json!({"messages": hello(), "tools": tools(), "tool_choice": choice, "parallel_tool_calls": false, "n": 6, "seed": 1});
            for choice in server.post("/v1/chat/completions", &body, 200)["choices"].as_array().unwrap() {
                let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else {
                    panic!("{choice}")
                };
                let [name, arguments] =
                    ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap());
                let arguments: Value = serde_json::from_str(arguments).unwrap();
                let allowed =
                    if name == "f" { vec![json!({"n": 1}), json!({"n": 2})] } else { vec![json!({})] };
                assert!(
                    names.contains(name)
                        && allowed.contains(&arguments)
                        && choice["message"]["content"].is_null(),
                    "{choice}"
                );
            }
        }
        let mut strict =
            json!({"messages": hello(), "tools": tools(), "logit_bias": [["a", 100]], "max_tokens": 3});
        strict["tools"][0]["function"]["strict"] = true.into();
        let choice = &server.post("/v1/chat/completions", &strict, 200)["choices"][0];
        assert!(choice["message"]["content"] == " a a a", "{choice}");
    }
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
        assert!(content.starts_with(start) && content[1..].starts_with('{') == (start == "`"), "{content}");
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
            r#"(f)(g)[assistant Hm||{"name": "f", "arguments": {"n": 1}}][tool |3|c]>"#,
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
