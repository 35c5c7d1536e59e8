//! What coding agents send, and what they need back.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use serde_json::{Value, json};

use super::{dictated, hello, serve, serve_agent};

fn hermes(name: &str, arguments: Value) -> String {
    dictated(&format!("<tool_call>{}</tool_call>", json!({"name": name, "arguments": arguments})))
}

fn codex_tools() -> Value {
    json!([
        {"type": "namespace", "name": "team", "description": "Helpers", "tools": [{"type": "function", "name": "spawn"}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
        {"type": "web_search"},
    ])
}

#[test]
fn a_call_names_its_namespace_a_custom_tool_gets_text_and_a_hosted_one_is_left_out() {
    let mut server = serve_agent("");
    let mut body = json!({"input": "Hi", "tools": codex_tools()});
    for name in ["team.spawn", "spawn"] {
        body["grammar"] = hermes(name, json!({})).into();
        let call = &server.post("/v1/responses", &body, 200)["output"][0];
        assert_eq!([&call["type"], &call["namespace"], &call["name"]], ["function_call", "team", "spawn"]);
    }
    assert!(server.log.next().unwrap().unwrap().contains(" tools_left_out=web_search "));

    body["grammar"] = hermes("patch", json!({"input": "a\n\"b\""})).into();
    let events = server.stream("/v1/responses", &body);
    let event = |name: &str| events.iter().find(|event| event["type"] == format!("response.{name}")).unwrap();
    let call = &event("output_item.done")["item"];
    assert_eq!(
        [&call["type"], &call["input"], &event("custom_tool_call_input.delta")["delta"]],
        ["custom_tool_call", "a\n\"b\"", "a\n\"b\""]
    );

    let chat = json!({"messages": hello(), "tools": [{"type": "custom", "custom": {"name": "patch"}}], "grammar": body["grammar"]});
    let call = &server.post("/v1/chat/completions", &chat, 200)["choices"][0]["message"]["tool_calls"][0];
    assert_eq!(call["custom"], json!({"name": "patch", "input": "a\n\"b\""}));
    let hosted = json!({"messages": hello(), "max_tokens": 1, "tools": [{"type": "web_search_20250305", "name": "web_search"}]});
    server.post("/v1/messages", &hosted, 200);
}

#[test]
fn earlier_calls_of_every_kind_reach_the_prompt_and_an_image_in_a_result_is_a_placeholder() {
    let server = serve_agent("");
    let count = |path: &str, body: Value| server.post(path, &body, 200)["input_tokens"].take();
    let input = json!([
        {"type": "function_call", "call_id": "a", "namespace": "team", "name": "spawn", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "data:"}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
    ]);
    let calls = json!([
        {"id": "a", "function": {"name": "team.spawn", "arguments": "{}"}},
        {"id": "b", "type": "custom", "custom": {"name": "patch", "input": "x"}},
    ]);
    let messages = json!([
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url"}]},
        {"role": "tool", "tool_call_id": "b", "content": "done"},
    ]);
    assert_eq!(
        server.post("/apply-template", &json!({"messages": messages}), 200)["prompt"],
        r#"[assistant ||<tool_call>{"name": "team.spawn", "arguments": {}}</tool_call>"#.to_owned()
            + r#"<tool_call>{"name": "patch", "arguments": {"input": "x"}}</tool_call>]"#
            + "[tool |[An image is left out here, since this model reads only text.]|a][tool |done|b]>"
    );
    assert_eq!(
        count("/v1/responses/input_tokens", json!({"input": input})),
        count("/v1/chat/completions/input_tokens", json!({"messages": messages}))
    );
    let result =
        json!([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]}]);
    assert!(
        count("/v1/messages/count_tokens", json!({"messages": [{"role": "user", "content": result}]}))
            .as_u64()
            > Some(20)
    );
}

#[test]
fn the_fallback_reads_a_call_in_the_form_that_it_shows_one() {
    let (server, tools) = (serve(""), json!([{"type": "function", "function": {"name": "f"}}]));
    let call = json!({"id": "a", "function": {"name": "f", "arguments": "{\"n\": 1}"}});
    let history = json!([hello()[0], {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}, {"role": "tool", "content": "3"}]);
    let prompt =
        server.post("/apply-template", &json!({"messages": history, "tools": tools}), 200)["prompt"].take();
    let shown = "Let me look.\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}";
    assert!(prompt.as_str().unwrap().contains(shown), "{prompt}");
    let body = json!({"messages": history, "tools": tools, "grammar": dictated(shown)});
    let message = &server.post("/v1/chat/completions", &body, 200)["choices"][0]["message"];
    assert_eq!(
        [&message["content"], &message["tool_calls"][0]["function"]],
        [&json!("Let me look."), &call["function"]]
    );
}

#[test]
fn a_stamp_that_changes_with_each_request_does_not_defeat_the_prefix_cache() {
    let server = serve("");
    let cached = |stamp: &str| {
        let header = format!("x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};");
        let system =
            json!([{"type": "text", "text": header}, {"type": "text", "text": "Be brief. ".repeat(50)}]);
        let body = json!({"system": system, "messages": hello(), "max_tokens": 1});
        server.post("/v1/messages", &body, 200)["usage"]["cache_read_input_tokens"].as_u64().unwrap()
    };
    assert!(cached("a5145") == 0 && cached("0f3b2") >= 256);
}

#[test]
fn thinking_ends_at_its_budget_with_or_without_a_grammar() {
    let server = serve_agent("--reasoning on --reasoning-budget 20");
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"const": 42}}});
    for (mut body, budget) in
        [(json!({}), 20), (json!({"reasoning_budget_tokens": 5, "response_format": schema}), 5)]
    {
        (body["messages"], body["max_tokens"], body["logit_bias"]) =
            (hello(), 60.into(), json!([["a", 100]]));
        let message = &server.post("/v1/chat/completions", &body, 200)["choices"][0]["message"];
        assert_eq!(message["reasoning_content"], vec!["a"; budget].join(" "));
        assert!(
            message["content"].as_str().unwrap().starts_with(if budget == 5 { "42" } else { "a a" }),
            "{message}"
        );
    }
    let body = json!({"messages": hello(), "max_tokens": 30, "logit_bias": [["a", 100]], "thinking": {"type": "enabled", "budget_tokens": 2}});
    assert_eq!(server.post("/v1/messages", &body, 200)["content"][0]["thinking"], "a a");
}

#[test]
fn a_stream_tells_how_far_its_prompt_has_been_read() {
    let (server, text) = (serve("--batch-size 100 --no-cache-prompt"), "7".repeat(450));
    for (path, mut body) in [
        ("/completion", json!({"prompt": text})),
        ("/v1/completions", json!({"prompt": text})),
        ("/v1/chat/completions", json!({"messages": [{"role": "user", "content": text}]})),
        ("/v1/responses", json!({"input": text, "max_output_tokens": 1})),
    ] {
        (body["return_progress"], body["max_tokens"]) = (true.into(), 1.into());
        let events = server.stream(path, &body);
        let read =
            Vec::from_iter(events.iter().filter_map(|event| event["prompt_progress"]["processed"].as_u64()));
        assert_eq!(read, [100, 200, 300, 400], "{path}");
    }
}

#[test]
fn a_stream_that_waits_gets_real_events_in_every_dialect() {
    let server = serve("--parallel 1 --kernels portable");
    let _running = server.open(false);
    server.wait_for("requests_running", 1);
    let body = json!({"messages": hello(), "input": "Hi", "stream": true}).to_string();
    let streams = [
        ("/v1/responses", "response.created"),
        ("/v1/messages", "ping"),
        ("/v1/chat/completions", r#""delta":{}"#),
    ]
    .map(|(path, sign)| (server.send(path, &body), sign));
    server.wait_for("requests_waiting", 3);
    // The wait is as long as a stream may be silent, however fast the machine is.
    server.signal(libc::SIGSTOP);
    std::thread::sleep(Duration::from_secs(5));
    server.signal(libc::SIGCONT);
    for (stream, sign) in streams {
        let first = BufReader::new(stream)
            .lines()
            .map(Result::unwrap)
            .find(|line| line.starts_with("data: "))
            .unwrap();
        assert!(first.contains(sign), "{first}");
    }
}
