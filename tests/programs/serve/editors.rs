//! What editors send to complete code.

use plateau_models::gguf::{self, Metadata};
use serde_json::json;

use super::{dictated, serve_changed};
use crate::support::Server;

/// These take the last places of the vocabulary.
const CONTROLS: [&str; 7] = [
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<|other|>",
];
const FIRST_CONTROL: usize = 512 - CONTROLS.len();

fn serve_coder(options: &str) -> Server {
    serve_changed(options, |keys: &mut Metadata| {
        let tokens = keys.texts("tokenizer.ggml.tokens").unwrap().unwrap();
        let tokens = Vec::from_iter(
            tokens[..FIRST_CONTROL].iter().chain(&CONTROLS).map(|text| gguf::Value::String(text.to_string())),
        );
        let kinds = keys.counts("tokenizer.ggml.token_type").unwrap().unwrap();
        let kinds = kinds.into_iter().take(FIRST_CONTROL).chain([3; CONTROLS.len()]);
        keys.set_list("tokenizer.ggml.tokens", tokens.into_iter());
        keys.set_list("tokenizer.ggml.token_type", kinds.map(|kind| gguf::Value::I32(kind as i32)));
    })
}

#[test]
fn a_gap_is_asked_for_as_llama_server_does_and_other_files_give_way_to_it() {
    let server = serve_coder("-c 256");
    let others =
        json!([{"filename": "old", "text": "7".repeat(300)}, {"filename": "b.py", "text": "<|fim_pad|>"}]);
    let body = json!({"input_prefix": "x = ", "prompt": "f", "input_suffix": ")", "input_extra": others, "n_predict": 1});
    assert_eq!(
        server.post("/infill", &body, 200)["prompt"],
        "<s><|repo_name|>myproject\n<|file_sep|>b.py\n <|fim_pad|><|file_sep|>filename\n<|fim_prefix|>x = f<|fim_suffix|>)<|fim_middle|>"
    );
    let infill = server.post(
        "/infill",
        &json!({"input_prefix": "a", "input_suffix": "b", "seed": 1, "n_predict": 9}),
        200,
    );
    let completion = server.post(
        "/v1/completions",
        &json!({"prompt": "a", "suffix": "b", "seed": 1, "max_tokens": 9}),
        200,
    );
    assert_eq!(infill["content"], completion["choices"][0]["text"]);
}

#[test]
fn an_answer_ends_where_the_model_leaves_the_gap_or_writes_a_control_token_that_stop_names() {
    let server = serve_coder("");
    let stop_type = |control: usize, stop: &[&str]| {
        let body = json!({"prompt": "a", "logit_bias": [[FIRST_CONTROL + control, 100]], "stop": stop, "n_predict": 3});
        let answer = server.post("/completion", &body, 200);
        assert_eq!(answer["content"], "");
        answer["stop_type"].clone()
    };
    assert_eq!([3, 4, 5, 6].map(|control| stop_type(control, &[])), ["eos", "eos", "eos", "limit"]);
    assert_eq!(stop_type(6, &["<|other|>"]), "word");
}

#[test]
fn llama_vims_request_works() {
    let body = json!({
        "input_prefix": "a", "input_suffix": "b", "input_extra": [], "prompt": "", "n_predict": 128, "stop": [], "n_indent": 2,
        "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "t_max_predict_ms": 600_000,
        "response_fields": ["content", "timings/prompt_n"], "grammar": dictated("1\n  2\n3\n"),
    });
    assert_eq!(
        serve_coder("").post("/infill", &body, 200),
        json!({"content": "1\n  2\n", "timings/prompt_n": 6})
    );
}
