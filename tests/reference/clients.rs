use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, Run, Server, free_port, plateau, request};
use crate::{Background, given, llama_cpp};

fn run_against_the_default_model(script: &str) {
    let server = Server::start(plateau("serve --api-key sesame --embeddings"));
    let output = Command::new(given("PLATEAU_TEST_TOOLS", "clients/bin/python"))
        .arg(format!("{}/tests/reference/{script}", env!("CARGO_MANIFEST_DIR")))
        .args([&format!("http://{}/v1", server.address), "sesame"])
        .exits(0);
    print!("{output}");
}

#[test]
#[ignore = "needs the openai package and the default model"]
fn the_official_python_client_works() {
    run_against_the_default_model("openai_client.py");
}

#[test]
#[ignore = "needs their packages and the default model"]
fn anthropics_langchains_and_prometheuss_clients_work() {
    run_against_the_default_model("other_clients.py");
}

#[test]
#[ignore = "needs the jsonschema package and the default model"]
fn constrained_answers_pass_an_outside_validator() {
    run_against_the_default_model("schemas.py");
}

#[test]
#[ignore = "needs llama.cpp and the default model"]
fn embeddings_agree_with_llama_server_under_the_same_flags() {
    let (folder, body) = (Folder::new(), json!({"input": ["Hello", "The cat sat on the mat. ".repeat(50)]}));
    plateau(&format!("convert {} --out", plateau_models::DEFAULT_MODEL))
        .arg(folder.path("model.gguf"))
        .exits(0);
    for pooling in ["mean", "last"] {
        let (mut ours, mut theirs, port) = (plateau("serve"), llama_cpp("llama-server"), free_port());
        for command in [&mut ours, &mut theirs] {
            command
                .args(["--embeddings", "--pooling", pooling, "-ngl", "0", "-c", "1024", "-m"])
                .arg(folder.path("model.gguf"));
        }
        let (ours, theirs) =
            (Server::start(ours), Background::start(theirs.args(["--port", &port.to_string()]), port));
        let [ours, theirs] = [&ours.address, &theirs.address].map(|address| {
            let answer: Value =
                serde_json::from_str(&request(address, "/v1/embeddings", &[], Some(&body.to_string())).1)
                    .unwrap();
            [0, 1].map(|index| {
                serde_json::from_value::<Vec<f32>>(answer["data"][index]["embedding"].clone()).unwrap()
            })
        });
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let cosine: f32 = ours.iter().zip(theirs).map(|(a, b)| a * b).sum();
            println!("{pooling}: {cosine}");
            assert!(cosine > 0.995, "{pooling}: {cosine}");
        }
    }
}
