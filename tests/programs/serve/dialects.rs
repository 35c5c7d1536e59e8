use serde_json::{Value, json};

use super::tools::{ANSWER, schema};
use super::{dictated, hello, serve, serve_agent};

fn kinds(events: &[Value]) -> Vec<&str> {
    let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    kinds.dedup();
    kinds
}

#[test]
fn one_conversation_is_one_prompt_in_every_dialect() {
    let server = serve_agent("");
    let chat = json!({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
        {"role": "system", "content": "Be brief"},
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{\"n\":1}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": "3"},
        {"role": "user", "content": "And?"},
    ]});
    let responses = json!({"tools": [{"type": "function", "name": "f"}], "instructions": "Be brief", "input": [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{\"n\":1}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
        {"role": "user", "content": "And?"},
    ]});
    let anthropic = json!({"tools": [{"name": "f"}], "system": [{"type": "text", "text": "Be brief"}], "messages": [
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "So"}, {"type": "tool_use", "id": "c", "name": "f", "input": {"n": 1}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "3"}, {"type": "text", "text": "And?"}]},
    ]});
    let answers = [
        ("chat/completions", "input_tokens", chat, "/choices/0/message/content"),
        ("responses", "input_tokens", responses, "/output/0/content/0/text"),
        ("messages", "count_tokens", anthropic, "/content/0/text"),
    ]
    .map(|(path, counter, mut body, text)| {
        (body["seed"], body["max_tokens"], body["max_output_tokens"]) = (1.into(), 20.into(), 20.into());
        let count = server.post(&format!("/v1/{path}/{counter}"), &body, 200);
        (count, server.post(&format!("/v1/{path}"), &body, 200).pointer(text).unwrap().clone())
    });
    assert!(answers[0] == answers[1] && answers[0] == answers[2], "{answers:?}");
}

#[test]
fn a_response_streams_each_item_between_its_added_and_its_done() {
    let body = json!({"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": schema()}], "grammar": dictated(ANSWER)});
    let events = serve_agent("").stream("/v1/responses", &body);
    let text = |name| {
        format!(
            "output_item.added content_part.added {name}.delta {name}.done content_part.done output_item.done"
        )
    };
    let call =
        "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(
        kinds(&events).join(" ").replace("response.", ""),
        format!(
            "created in_progress {} {} {call} {call} completed",
            text("reasoning_text"),
            text("output_text")
        )
    );
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let done = events
        .iter()
        .filter(|event| event["type"] == "response.output_item.done")
        .map(|event| event["item"].clone());
    let output = &events[events.len() - 1]["response"]["output"];
    assert!(*output == Value::from_iter(done) && output[2]["arguments"] == "{\"n\": 1}", "{output}");
}

#[test]
fn anthropics_messages_have_blocks_stop_reasons_and_errors_of_their_own() {
    let server = serve_agent("");
    let mut body = json!({"messages": hello(), "tools": [{"name": "f", "input_schema": schema()}], "grammar": dictated(ANSWER)});
    let whole = server.post("/v1/messages", &body, 200);
    let content = &whole["content"];
    assert_eq!(
        json!([
            whole["stop_reason"],
            content[0]["thinking"],
            content[1]["text"],
            content[2]["input"],
            content[3]["name"]
        ]),
        json!(["tool_use", "Hm.", "So:", {"n": 1}, "g"])
    );
    let block = "content_block_start content_block_delta content_block_stop ".repeat(4);
    assert_eq!(
        kinds(&server.stream("/v1/messages", &body)).join(" "),
        format!("message_start {block}message_delta message_stop")
    );
    body["stop_sequences"] = json!(["never", "o:"]);
    let stopped = server.post("/v1/messages", &body, 200);
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "o:"]);
    let error = server.post("/v1/messages", &json!({"messages": []}), 400);
    assert_eq!([&error["type"], &error["error"]["type"]], ["error", "invalid_request_error"]);
}

#[test]
fn llama_servers_completion_takes_text_and_ids_together() {
    let server = serve("--seed 7 -np 2 --alias org/name");
    let body = json!({"prompt": ["a", 300, "b"], "n_predict": 9, "ignore_eos": true, "return_tokens": true, "n_probs": 2});
    let (whole, chunks) = (server.post("/completion", &body, 200), server.stream("/completion", &body));
    assert_eq!(
        json!([whole["tokens_evaluated"], whole["stop_type"], whole["timings"]["predicted_n"]]),
        json!([4, "limit", 9])
    );
    for key in ["tokens", "completion_probabilities"] {
        let streamed = chunks.iter().filter_map(|chunk| chunk[key].as_array()).flatten().cloned();
        assert_eq!(Value::from_iter(streamed), whole[key]);
    }
    let props: Value = serde_json::from_str(&server.request("/props", &[], None).1).unwrap();
    assert!(props["total_slots"] == 2 && props["default_generation_settings"]["params"]["seed"] == 7);
    assert_eq!(
        ["org/name", "org%2Fname", "other"]
            .map(|id| server.request(&format!("/v1/models/{id}"), &[], None).0),
        [200, 200, 404]
    );
}

#[test]
fn embeddings_have_length_one_and_follow_the_pooling() {
    let embed = |options: &str| {
        let answer =
            serve(options).post("/v1/embeddings", &json!({"input": [[5], [5, 6], vec![7; 900]]}), 200);
        assert_eq!(answer["usage"]["prompt_tokens"], 903);
        let vector = |item: &Value| serde_json::from_value::<Vec<f32>>(item["embedding"].clone()).unwrap();
        Vec::from_iter(answer["data"].as_array().unwrap().iter().map(vector))
    };
    let (mean, last) = (embed("--embeddings --max-queue 0 -np 1"), embed("--pooling last"));
    assert!(mean[0] == last[0] && mean[1] != last[1]);
    assert!(
        mean.iter().all(|vector| (vector.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-4)
    );
}

#[test]
fn only_a_model_that_declares_its_pooling_gives_embeddings_unasked() {
    let body = json!({"input": "a"});
    serve("").refuses("/v1/embeddings", &body, 400, "--embeddings");
    super::serve_changed("", |keys| keys.set_count("llama.pooling_type", 3)).post(
        "/v1/embeddings",
        &body,
        200,
    );
}
