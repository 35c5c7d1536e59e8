//! Real reports of growth, with known answers.

use std::process::Command;

use serde_json::Value;

use crate::support::{Folder, Run, causes, finding, free_port, harness, tiny};
use crate::{given, llama_cpp, outside_file};

const MODEL: &str = "reference/random-spm-q8_0.gguf";

/// `harness watch`, up to the Python of that release of llama-cpp-python.
fn watch_python(options: &str, version: &str) -> Command {
    let mut command = harness(&format!("watch --json - {options} --"));
    command.arg(given("PLATEAU_TEST_TOOLS", &format!("llama-cpp-python-{version}/bin/python")));
    command
}

fn example(version: &str, script: &str, code: i32) -> Value {
    watch_python("", version)
        .arg(format!("{}/examples/{script}", env!("CARGO_MANIFEST_DIR")))
        .arg(outside_file(MODEL))
        .json(code)
}

#[test]
#[ignore = "needs llama-cpp-python 0.2.38 and 0.2.39"]
fn the_batch_leak_of_0_2_38_is_found_and_is_gone_in_0_2_39() {
    let report = example("0.2.38", "reload_model.py", 1);
    let leak = finding(&report, "leak");
    assert_eq!(causes(&report).iter().filter(|cause| **cause == "leak").count(), 1);
    assert!(
        leak["per"] == "round" && leak["bytes_per"].as_u64().unwrap().abs_diff(4_186_112) < 41_861,
        "{leak}"
    );
    assert!(leak["stack"][0].as_str().unwrap().contains("llama_batch_init"), "{leak}");
    assert_eq!(leak["reachable"], false);
    example("0.2.39", "reload_model.py", 0);
}

#[test]
#[ignore = "needs llama-cpp-python 0.2.18"]
fn the_step_of_0_2_18_is_a_high_water_mark_and_first_touch() {
    let report = example("0.2.18", "decode_batches.py", 0);
    assert!(finding(&report, "high-water")["stack"].to_string().contains("llama_decode"));
    assert!(finding(&report, "first-touch")["bytes"].as_u64() > Some(100 << 20));
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_servers_prompt_cache_is_bounded_or_left_open_by_its_cap() {
    // On so small a model even a slow machine gets through hundreds of requests.
    let folder = Folder::new();
    let model = folder.model(&tiny());
    let watch = |server_options: &[&str], code| {
        let port = free_port();
        let mut command = harness(&format!(
            "watch --url 127.0.0.1:{port} --workload steady --prompt-len 128 --gen-len 2 --budget 2m --json - --"
        ));
        command.arg(llama_cpp("llama-server").get_program());
        // On a busy machine the ring of its log doubles, and each new place in it then grows for thousands of requests.
        command.args(format!("-t 1 -c 4096 --log-disable --port {port}").split(' ')).args(server_options);
        // llama-server answers 500 when random weights make it write invalid text.
        command.args(["--grammar", "root ::= [a-z]+", "-m"]).arg(&model).json(code)
    };
    assert!(causes(&watch(&["--cache-ram", "2"], 0)).contains(&"bounded-cache"));
    let report = watch(&[], 3);
    let cache = finding(&report, "growing-cache");
    assert!(
        cache["evidence"].as_str().unwrap().contains("new inputs only")
            && cache["stack"].to_string().contains("prompt"),
        "{cache}"
    );
}
