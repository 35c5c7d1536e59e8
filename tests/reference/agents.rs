//! Real coding agents, on their default settings, with a model of random weights whose answers are dictated.

use std::process::Command;

use plateau_models::{Blueprint, DType, LlamaShape};
use serde_json::Value;

use crate::support::{Folder, Run, Server, plateau};
use crate::{given, llama_cpp_source};

fn finishes_a_turn_with_a_tool_and_hits_the_prefix_cache(agent: &str) {
    // Its vocabulary is large enough for an agent's prompt to fit in the default pool.
    let config =
        LlamaShape { vocab: 40_000, context: 131_072, layers: 1, ..plateau_models::synthetic::TINY }.config();
    let (folder, mut serve) = (Folder::new(), plateau("serve --alias local --reasoning-budget 4 --model"));
    serve.arg(folder.model(&Blueprint::uniform("agent", config, DType::Q8_0)));
    serve.arg("--chat-template-file").arg(llama_cpp_source("models/templates/Qwen3.5-4B.jinja"));
    let server = Server::start(serve);

    let mut command = Command::new("python3");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/agents.py"));
    command.arg(given("PLATEAU_TEST_TOOLS", "agents/node_modules/.bin").join(agent)).arg(&server.address);
    let seen = command.current_dir(folder.path("")).json(0);
    println!("{agent}: {seen}");
    assert!(seen["refusals"] == Value::Array(Vec::new()) && seen["ran_the_tool"] == true, "{seen:#}");
    assert_eq!(seen["turns_finished"], 2, "{seen:#}");
    // The first request calls the tool, the second has its result, and the third is the next turn.
    let tokens = |request: usize, name: &str| seen["requests"][request][name].as_u64().unwrap();
    assert!([1, 2].iter().all(|later| tokens(*later, "cached") + 128 > tokens(0, "prompt")), "{seen:#}");
}

#[test]
#[ignore = "needs Codex CLI"]
fn codex_works_unchanged() {
    finishes_a_turn_with_a_tool_and_hits_the_prefix_cache("codex");
}

#[test]
#[ignore = "needs opencode"]
fn opencode_works_unchanged() {
    finishes_a_turn_with_a_tool_and_hits_the_prefix_cache("opencode");
}
