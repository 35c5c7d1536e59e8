use std::io::Read;

use serde_json::{Value, json};

use super::{hello, serve};
use crate::support::{Run, TINY, free_port, harness};

#[test]
fn a_stream_is_the_whole_answer_in_pieces_without_split_characters_or_stop_strings() {
    let server = serve("");
    for seed in 0..20 {
        let mut body = json!({"prompt": ["ab", [5, 6]], "n": 2, "seed": seed, "max_tokens": 60, "stop": ["a ", "d"], "logprobs": 1, "suffix": null});
        let whole = server.post("/v1/completions", &body, 200);
        (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
        let (_, stream) = server.request("/v1/completions", &[], Some(&body.to_string()));
        let events = stream.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let chunks: Vec<Value> =
            events.map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect();
        assert_eq!(chunks[chunks.len() - 1]["usage"], whole["usage"]);
        for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
            let own =
                || chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|piece| piece["index"] == index);
            let text: String = own().map(|piece| piece["text"].as_str().unwrap()).collect();
            assert!(choice["text"] == text && !text.contains("a ") && !text.contains('d'));
            assert_eq!(own().next_back().unwrap()["finish_reason"], choice["finish_reason"]);
            let tokens: Value =
                own().flat_map(|piece| piece["logprobs"]["tokens"].as_array().unwrap().clone()).collect();
            assert_eq!(tokens, choice["logprobs"]["tokens"]);
        }
    }
}

#[test]
fn each_echoed_token_is_at_its_text_offset() {
    let body = json!({"prompt": "né ab</s>c d", "echo": true, "logprobs": 0, "max_tokens": 0});
    let choice = &serve("").post("/v1/completions", &body, 200)["choices"][0];
    assert_eq!(choice["text"], body["prompt"]);
    let [tokens, offsets] =
        ["tokens", "text_offset"].map(|name| choice["logprobs"][name].as_array().unwrap());
    let offset_of = |token: &str| &offsets[tokens.iter().position(|other| other == token).unwrap()];
    assert_eq!([offset_of("<s>"), offset_of("</s>")], [0, 5]);
    assert!([10, 11].map(Value::from).contains(&offsets[offsets.len() - 1]), "{choice}");
}

#[test]
fn ignore_eos_never_picks_an_end_token() {
    let server = serve("");
    let mut body = json!({"prompt": "a", "logit_bias": {"2": 100}, "max_tokens": 3, "logprobs": 0});
    assert_eq!(server.post("/v1/completions", &body, 200)["choices"][0]["finish_reason"], "stop");
    body["ignore_eos"] = true.into();
    let choice = &server.post("/v1/completions", &body, 200)["choices"][0];
    assert!(
        choice["finish_reason"] == "length" && !choice["logprobs"]["tokens"].to_string().contains("</s>")
    );
}

#[test]
fn an_end_token_has_its_log_probability_whole_or_streamed() {
    let server = serve("");
    let body =
        json!({"prompt": [1, 300], "echo": true, "logit_bias": {"2": 100}, "max_tokens": 1, "logprobs": 1});
    let logprobs = &server.post("/v1/completions", &body, 200)["choices"][0]["logprobs"];
    assert!(
        logprobs["tokens"][2] == "</s>" && logprobs["token_logprobs"][2].as_f64().unwrap() < 0.0,
        "{logprobs}"
    );
    assert_eq!(server.stream("/v1/completions", &body)[0]["choices"][0]["logprobs"], *logprobs);
}

#[test]
fn the_last_token_has_a_chunk_before_the_one_that_ends_its_choice() {
    let chunks = serve("").stream(
        "/v1/chat/completions",
        &json!({"messages": hello(), "logit_bias": [["a", 100]], "max_tokens": 2}),
    );
    let told = |chunk: &Value| json!([chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]]);
    let token = json!([{"content": " a"}, null]);
    assert_eq!(
        Value::from_iter(chunks.iter().map(told)),
        json!([[{"role": "assistant", "content": null}, null], token, token, [{}, "length"]])
    );
    assert_eq!(chunks[3]["timings"]["predicted_n"], 2);
}

#[test]
fn a_stream_has_no_chunk_until_its_first_token() {
    let server = serve("--parallel 1 --ctx-size 16384 --kernels portable");
    let _ahead = server.open(false);
    server.wait_for("requests_running", 1);
    let mut waiting =
        server.send("/v1/chat/completions", &json!({"messages": hello(), "stream": true}).to_string());
    server.wait_for("requests_waiting", 1);
    let mut head = [0; 4096];
    let count = waiting.read(&mut head).unwrap();
    assert!(head[..count].starts_with(b"HTTP/1.1 200") && head[..count].ends_with(b"GMT\r\n\r\n"));
}

#[test]
fn an_answer_is_cut_to_the_context_and_without_a_limit_gets_the_servers() {
    for (options, asked, tokens) in [("-c 64 -n 5", 9999, 62), ("-n 5", -1, 5)] {
        let answer = serve(options).post(
            "/v1/completions",
            &json!({"prompt": "a", "max_tokens": asked, "ignore_eos": true}),
            200,
        );
        assert!(
            answer["usage"]["completion_tokens"] == tokens
                && answer["choices"][0]["finish_reason"] == "length"
        );
    }
}

#[test]
fn a_request_with_many_choices_takes_turns_with_others() {
    let server = serve("--parallel 1 --kernels portable");
    let _many = server.send(
        "/v1/completions",
        &json!({"prompt": "a", "n": 128, "max_tokens": 500, "ignore_eos": true}).to_string(),
    );
    server.wait_for("requests_running", 1);
    server.post("/v1/completions", &json!({"prompt": "a", "max_tokens": 1}), 200);
    assert!(server.metric("requests_waiting") > 0);
}

#[test]
fn the_prefix_cache_changes_no_answer_and_is_counted() {
    let (server, prefix) = (serve(""), Vec::from_iter((0..2000).map(|index| 300 + index % 199)));
    let ask = |last: u32, cache: bool| {
        let answer = server.post("/v1/completions", &json!({"prompt": ([&prefix[..], &[last]].concat()), "seed": 1, "logprobs": 3, "cache_prompt": cache}), 200);
        (
            answer["choices"].clone(),
            answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(),
        )
    };
    let (cold, _, warm) = (ask(7, false), ask(8, true), ask(7, true));
    assert_eq!((cold.1, warm.1, cold.0), (0, 1984, warm.0));
}

#[test]
fn bad_requests_get_errors_that_name_the_cause() {
    let server = serve("--ctx-size 256 --embeddings");
    let user = hello();
    for (path, body, words) in [
        ("completions", json!({}), "prompt is required"),
        ("completions", json!({"prompt": [512]}), "vocabulary has 512"),
        (
            "completions",
            json!({"prompt": vec![5; 300]}),
            "maximum context length is 256 tokens (--ctx-size). The prompt is too long: it has 300",
        ),
        ("completions", json!({"prompt": "a", "temperature": "hot"}), "temperature must be a number"),
        ("completions", json!({"prompt": "a", "top_p": 2}), "top_p is 2"),
        ("completions", json!({"prompt": "a", "n": 0}), "n must be"),
        ("completions", json!({"prompt": "a", "logit_bias": {"5": "x"}}), "logit_bias"),
        ("completions", json!({"prompt": "a", "mirostat": 2}), "mirostat is not supported"),
        ("completions", json!({"prompt": "a", "samplers": ["temperature", "top_k"]}), "samplers must be"),
        ("chat/completions", json!({"messages": []}), "at least one message"),
        (
            "chat/completions",
            json!({"messages": user, "tools": [{"type": "function"}]}),
            "tools must each have a name",
        ),
        (
            "chat/completions",
            json!({"messages": user, "documents": [{"text": "a"}]}),
            "documents is not supported",
        ),
        ("completions", json!({"prompt": "a", "suffix": "b"}), "no tokens for filling in the middle"),
        ("chat/completions", json!({"messages": user, "continue_final_message": true}), "from the assistant"),
        ("chat/completions", json!({"messages": user, "tool_choice": "required"}), "not in tools"),
        ("responses", json!({"input": "a", "previous_response_id": "b"}), "stores nothing"),
        ("embeddings", json!({"input": "a", "dimensions": 3}), "dimensions must be"),
        ("embeddings", json!({"input": []}), "input has no tokens"),
        (
            "chat/completions",
            json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
            "images",
        ),
    ] {
        let error = &server.post(&format!("/v1/{path}"), &body, 400)["error"];
        assert!(
            error["message"].as_str().unwrap().contains(words) && error["type"] == "invalid_request_error",
            "{error}"
        );
    }
    server.post(
        "/v1/chat/completions",
        &json!({"messages": user, "tools": [], "response_format": {"type": "text"}, "reasoning_effort": "high", "max_tokens": 9, "typical_p": 1.0, "seed": 42.0}),
        200,
    );
    assert_eq!(server.request("/v1/completions", &[], Some(&"[".repeat(100_000))).0, 400);
    assert_eq!(server.request("/v1/completions", &[], Some(&" ".repeat((8 << 20) + 1))).0, 413);
    assert_eq!(server.request("/v1/audio/speech", &[], Some("{}")).0, 404);
    let tokens = server.post("/tokenize", &json!({"content": "né</s>"}), 200);
    assert_eq!(server.post("/detokenize", &tokens, 200)["content"], " né</s>");
}

#[test]
fn keys_and_origins_are_checked() {
    let (server, key) = (
        serve("--api-key one,two --alias mine --cors-origin http://app.test"),
        ("authorization", "Bearer two"),
    );
    assert!(
        server.address.starts_with("127.0.0.1:")
            && server.request("/v1/models", &[key], None).1.contains("\"mine\"")
    );
    for (path, headers, status) in [
        ("/health", &[][..], 200),
        ("/metrics", &[], 401),
        ("/v1/models", &[("authorization", "Bearer tw")], 401),
        ("/v1/models", &[key, ("origin", "http://other.test")], 403),
        ("/v1/models", &[key, ("origin", "http://app.test")], 200),
    ] {
        assert_eq!(server.request(path, headers, None).0, status, "{path} {headers:?}");
    }
    assert_eq!(
        serve("").request("/v1/completions", &[("origin", "http://app.test")], Some("{\"prompt\": \"a\"}")).0,
        403
    );
}

#[test]
fn a_full_queue_answers_429_and_a_hang_up_frees_its_blocks() {
    // The slowest kernels, so that the first request outlasts the test.
    let server = serve("--parallel 1 --max-queue 2 --ctx-size 16384 --kernels portable");
    // Many times, so that some clients go just as their turn comes.
    for round in 1..=100 {
        let clients = [true, false, true].map(|stream| server.open(stream));
        server.wait_for("requests_waiting", 2);
        server.post("/v1/completions", &json!({"prompt": "a"}), 429);
        drop(clients);
        server.wait_for("requests_cancelled_total", 3 * round);
        server.wait_for("requests_waiting", 0);
        server.wait_for("kv_blocks_free", 256);
    }
}

#[test]
fn a_client_that_stops_reading_stalls_nobody_and_sigterm_waits_for_it() {
    let mut server = serve("-np 1 --ctx-size 16384");
    let mut stalled = server.open(true);
    server.wait_for("requests_running", 1);
    server.post("/v1/completions", &json!({"prompt": "a"}), 200);
    server.signal(libc::SIGTERM);
    let mut answer = String::new();
    stalled.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("data: [DONE]") && server.process.wait().unwrap().success());
}

#[test]
fn the_harness_finds_the_server_flat_and_no_request_fails() {
    let port = free_port();
    let mut command = harness(&format!(
        "watch --url 127.0.0.1:{port} --api-key sesame --prompt-len 100 --gen-len 8 --json - --"
    ));
    command
        .arg(env!("CARGO_BIN_EXE_plateau"))
        .args(format!("serve {TINY} -t 1 --api-key sesame --port {port}").split(' '));
    let report = command.json(0);
    assert!(
        report["requests"]["failed"] == 0 && report["requests"]["hung_up"].as_u64() > Some(0),
        "{}",
        report["requests"]
    );
    assert!(
        report["notes"].to_string().contains("own allocator (jemalloc)")
            && !report.to_string().contains("sesame")
    );
}

#[test]
fn a_wrong_key_or_an_occupied_address_is_bad_usage_for_watch() {
    let server = serve("--api-key sesame --ctx-size 8192");
    let (url, pid) = (&server.address, server.process.id());
    harness(&format!("watch --url {url} --pid {pid}")).is_refused("HTTP 401");
    harness(&format!("watch --url {url} -- sleep 60")).is_refused("already answers");
    harness(&format!("watch --url {url} --pid {pid} --api-key sesame --prompt-len 9000"))
        .is_refused("refuses the load");
}
