//! Embeddings and rankings through the server, against transformers in float32.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, Run, Server, plateau, request};
use crate::{given, llama_cpp_source, outside_file};

fn post(server: &Server, path: &str, body: Value) -> Value {
    let (status, text) = request(&server.address, path, &[], Some(&body.to_string()));
    assert_eq!(status, 200, "{text}");
    serde_json::from_str(&text).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn numbers(list: &Value) -> Vec<f64> {
    items(list).map(|number| number.as_f64().unwrap()).collect()
}

fn least_cosine(server: &Server, texts: &Value, expected: &Value) -> f64 {
    let reply = post(server, "/v1/embeddings", json!({"input": texts}));
    assert_eq!(items(&reply["data"]).count(), items(expected).count());
    let cosine = |(found, expected): (&Value, &Value)| {
        numbers(&found["embedding"]).iter().zip(numbers(expected)).map(|(a, b)| a * b).sum()
    };
    items(&reply["data"]).zip(items(expected)).map(cosine).fold(1.0, f64::min)
}

/// The largest error of a score, as a share of the range of all scores.
fn ranking_error(server: &Server, inputs: &Value, expected: &Value) -> f64 {
    let all = Vec::from_iter(items(expected).flat_map(numbers));
    let range = all.iter().copied().fold(f64::MIN, f64::max) - all.iter().copied().fold(f64::MAX, f64::min);
    let mut largest: f64 = 0.0;
    for (query, expected) in items(&inputs["queries"]).zip(items(expected).map(numbers)) {
        let reply = post(server, "/v1/rerank", json!({"query": query, "documents": inputs["texts"]}));
        assert_eq!(items(&reply["results"]).count(), expected.len());
        for result in items(&reply["results"]) {
            let own = expected[result["index"].as_u64().unwrap() as usize];
            largest = largest.max((result["relevance_score"].as_f64().unwrap() - own).abs());
        }
    }
    largest / range
}

#[test]
#[ignore = "needs transformers, llama.cpp's converter and three small models"]
fn encoders_and_rerankers_agree_with_transformers() {
    let folder = Folder::new();
    let inputs = Command::new(given("PLATEAU_TEST_TOOLS", "torch/bin/python"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/encoders.py"))
        .args([llama_cpp_source(""), outside_file("reference/coriolanus.txt"), folder.path("")])
        .json(0);
    for case in items(&inputs["cases"]) {
        for model in items(&case["models"]).map(|model| model.as_str().unwrap()) {
            let mut serve = plateau("serve --log-disable --model");
            serve.arg(model);
            let server = Server::start(serve);
            for (text, tokens) in items(&inputs["texts"]).zip(case["tokens"].as_array().into_iter().flatten())
            {
                let reply = post(&server, "/tokenize", json!({"content": text, "add_special": true}));
                assert_eq!(&reply["tokens"], tokens, "{model}: {text}");
            }
            if case["scores"].is_null() {
                let cosine = least_cosine(&server, &inputs["texts"], &case["embeddings"]);
                println!("{model}: the least cosine is {cosine:.5}");
                assert!(cosine >= 0.9995, "{model}: {cosine}");
            } else {
                let error = ranking_error(&server, &inputs, &case["scores"]);
                println!("{model}: the largest error is {error:.4} of the range of scores");
                // Only a decoder is converted to q8_0.
                assert!(
                    error < if model.ends_with("Qwen3-Reranker") { 0.1 } else { 0.01 },
                    "{model}: {error}"
                );
            }
        }
    }
}
