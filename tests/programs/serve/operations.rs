use std::io::{self, Read};
use std::net::TcpListener;
use std::sync::mpsc;

use plateau_engine::{Engine, Options, Pooling};
use plateau_models::gguf::{self, Metadata};
use plateau_models::{ChatTemplate, Model};
use plateau_server::{self as server, Heap, Loaded};
use serde_json::{Value, json};

use super::{serve, serve_agent, serve_changed};
use crate::support::{Folder, Run, Server, TINY, plateau, request, tiny};

#[test]
fn llama_servers_flags_and_variables_work() {
    let mut command = plateau(
        "serve -ngl 0 -fa on --metrics -t -1 -c 128 -c 256 -ctk q8_0 -ctv q8_0 --no-mmap -fa --top_k 3",
    );
    command.envs([
        ("LLAMA_ARG_MODEL", "synthetic:tiny"),
        ("LLAMA_API_KEY", "sesame"),
        ("LLAMA_ARG_CTX_SIZE", "64"),
    ]);
    command.envs([
        ("LLAMA_ARG_N_PARALLEL", "3"),
        ("LLAMA_ARG_CONTEXT_SHIFT", "0"),
        ("LLAMA_CACHE", "unused"),
    ]);
    let server = Server::start(command);
    assert_eq!(server.request("/props", &[], None).0, 401);
    let props: Value =
        serde_json::from_str(&server.request("/props", &[("x-api-key", "sesame")], None).1).unwrap();
    let settings = &props["default_generation_settings"];
    assert_eq!(
        json!([props["model_alias"], props["total_slots"], settings["n_ctx"], settings["params"]["top_k"]]),
        json!(["synthetic-tiny", 3, 256, 3])
    );
}

#[test]
fn what_llama_server_would_do_and_this_cannot_is_refused_by_name() {
    for (arguments, words) in [
        ("serve --lora adapter.gguf", "--lora is a flag of llama-server's"),
        ("serve --no-mmproj-offload", "--no-mmproj-offload is a flag of llama-server's"),
        ("serve --prot 80", "unexpected argument"),
        ("serve -m a.gguf -m b.gguf", "more than one model"),
        ("serve -lcs lookup.bin", "-lcs is not supported"),
        ("serve --context-shift", "--context-shift is not supported"),
        ("serve -ctk q4_0", "-ctk q4_0 is not supported"),
        ("serve --chat-template llama3", "llama3"),
        ("serve --top-p 3", "top_p is 3"),
        ("serve -m missing.gguf --port 0", "missing.gguf"),
        ("run -hf org/model", "--hf-repo"),
    ] {
        plateau(arguments).is_refused(words);
    }
    plateau("serve").env("LLAMA_ARG_ROPE_SCALE", "2").is_refused("LLAMA_ARG_ROPE_SCALE");
    plateau("serve").env("LLAMA_API_KEY", "").is_refused("a key is one or more");
    plateau("serve --api-key-file").arg(Folder::new().write("keys", "# none\n")).is_refused("keys");
}

#[test]
fn start_up_gives_the_pool_the_context_and_the_formats_and_says_what_has_no_effect() {
    let long = |keys: &mut Metadata| keys.set_count("llama.context_length", 100_000);
    for (server, words) in [
        (
            serve_changed("", long),
            "a pool of 32768 tokens, and up to 96.0 MiB for requests; the model's context is 100000",
        ),
        (serve(""), "a pool of 16384 tokens"),
        (serve_agent(""), "tool calls: Hermes; thinking: <think> … </think>"),
        (serve("-ctk q8_0"), "q8_0 has no effect unless both -ctk and -ctv give it"),
    ] {
        assert!(server.start_up.contains(words), "{}", server.start_up);
    }
}

#[test]
fn a_files_sampling_settings_are_the_defaults_unless_a_flag_says_otherwise() {
    let server = serve_changed("--top-p 0.5", |keys| {
        keys.set("general.sampling.temp", gguf::Value::F32(0.25));
        keys.set("general.sampling.top_p", gguf::Value::F32(0.75));
        keys.set("general.sampling.top_k", gguf::Value::I32(20));
        keys.set("general.sampling.mirostat", gguf::Value::I32(2));
    });
    let settings =
        server.post("/completion", &json!({"prompt": "a", "n_predict": 1}), 200)["generation_settings"]
            .take();
    assert_eq!(
        json!([settings["temperature"], settings["top_p"], settings["top_k"]]),
        json!([0.25, 0.5, 20])
    );
    assert!(server.start_up.contains("general.sampling.mirostat"), "{}", server.start_up);
}

#[test]
fn each_key_and_each_salt_has_a_prefix_cache_of_its_own() {
    let (folder, mut command) = (Folder::new(), plateau(&format!("serve {TINY} --api-key-file")));
    command.arg(folder.write("keys", "\u{FEFF}one\r\n\r\n# the second\r\n two \r\n"));
    let server = Server::start(command);
    let cached = |(key, salt): (&str, Option<&str>)| {
        let body = json!({"prompt": vec![300; 100], "max_tokens": 1, "cache_salt": salt}).to_string();
        let answer: Value =
            serde_json::from_str(&server.request("/v1/completions", &[("x-api-key", key)], Some(&body)).1)
                .unwrap();
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    let asked = [
        ("one", None),
        ("two", None),
        ("one", Some("a")),
        ("two", Some("a")),
        ("one", Some("a")),
        ("two", None),
    ];
    assert_eq!(asked.map(cached), [0, 0, 0, 0, 64, 64]);
}

#[test]
fn each_request_has_one_line_in_the_log_and_none_of_its_text() {
    let mut server = serve("--alias a\"b --ctx-size 16384 --kernels portable");
    let id = server.post(
        "/v1/completions",
        &json!({"prompt": "secret", "max_tokens": 3, "ignore_eos": true}),
        200,
    )["id"]
        .take();
    let line = server.log.next().unwrap().unwrap();
    assert!(
        line.contains(&format!(
            " id={} route=/v1/completions status=200 ",
            &id.as_str().unwrap()["cmpl-".len()..]
        )),
        "{line}"
    );
    assert!(line.contains(" generated_tokens=3 queue_ms=") && !line.contains("secret"), "{line}");
    server.request("/secret?secret", &[], None);
    assert!(
        server
            .log
            .next()
            .unwrap()
            .unwrap()
            .contains(" route=- status=404 error=unknown_url reason=\"there is no such endpoint\" total_ms=")
    );
    let abandoned = server.open(true);
    server.wait_for("requests_running", 1);
    drop(abandoned);
    assert!(server.log.next().unwrap().unwrap().contains(" status=499 "));

    let (_, metrics) = server.request("/metrics", &[], None);
    for line in [
        "plateau_http_requests_total{status=\"404\"} 1",
        "vllm:request_success_total{finished_reason=\"length\",model_name=\"a\\\"b\"} 1",
        "vllm:request_queue_time_seconds_count{model_name=\"a\\\"b\"} 1",
        "llamacpp:requests_deferred 0",
    ] {
        assert!(metrics.lines().any(|other| other == line), "{line} in {metrics}");
    }
}

#[test]
fn a_draining_server_says_so_and_takes_no_new_request() {
    let mut server = serve("--ctx-size 16384");
    let mut in_hand = server.open(true);
    server.wait_for("requests_running", 1);
    server.signal(libc::SIGTERM);
    assert!(server.log.next().unwrap().unwrap().starts_with("finishing the requests"));
    assert_eq!(server.request("/health", &[], None).0, 503);
    server.refuses("/v1/completions", &json!({"prompt": "a"}), 503, "shutting down");
    let mut answer = String::new();
    in_hand.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("data: [DONE]") && server.process.wait().unwrap().success());
}

#[test]
fn health_is_503_while_loading_and_a_panic_in_the_engine_ends_the_server() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (release, released)) = (listener.local_addr().unwrap().to_string(), mpsc::channel());
    let load = move || {
        released.recv().unwrap();
        let engine =
            Engine::new(&Model::open(&Folder::new().model(&tiny())).unwrap(), &Options::default()).unwrap();
        let (name, file_name, defaults) = Default::default();
        Ok::<_, io::Error>(Loaded {
            reranker: Err(String::new()),
            engine,
            name,
            file_name,
            template: ChatTemplate::chat_ml(),
            pooling: Ok(Pooling::Mean),
            defaults,
        })
    };
    // A panic while a mask is made is the engine's.
    let thread_balance =
        || if std::thread::current().name() == Some("plateau-mask") { panic!("planted") } else { 0 };
    let heap = Heap { thread_balance, ..Heap::OPAQUE };
    let server = server::Server {
        access: Default::default(),
        max_queue: 0,
        request_memory: 64 << 20,
        logs_requests: false,
        heap,
    };
    let running = std::thread::spawn(|| server.run(listener, load));

    let status = |path, body| request(&address, path, &[], body).0;
    assert_eq!(status("/health", None), 503);
    release.send(()).unwrap();
    assert_eq!([status("/v1/models", None), status("/health", None)], [200, 200]);
    assert_eq!(status("/v1/completions", Some(r#"{"prompt": "a", "json_schema": {}}"#)), 500);
    assert_eq!(running.join().unwrap().unwrap_err().to_string(), "the engine has panicked");
}
