use std::fs;

use plateau_engine::{Isa, Options};
use serde_json::Value;

use crate::outside_file;
use crate::support::{Run, error_against_candle, plateau, random_tokens};

fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

#[test]
#[ignore = "needs the default model, and transformers' scores"]
fn scores_stay_close_to_transformers_in_float32() {
    let reference = fs::read_to_string(outside_file("reference/coriolanus.smollm2-135m.json")).unwrap();
    let reference: Value = serde_json::from_str(&reference).unwrap();
    for isa in Isa::available().filter(|isa| *isa != Isa::Portable || *isa == Isa::best()) {
        let ours = plateau(&format!("score --kernels {isa} --json - --file"))
            .arg(outside_file("reference/coriolanus.txt"))
            .json(0);
        assert_eq!(ours["tokens"], reference["tokens"]);
        let mean = |field: &str, of: fn(f64, f64) -> f64| {
            let (found, expected) = (numbers(&ours[field]), numbers(&reference[field]));
            assert_eq!(found.len(), expected.len());
            found.iter().zip(&expected).map(|(a, b)| of(*a, *b)).sum::<f64>() / found.len() as f64
        };
        let (error, agreement) =
            (mean("logprobs", |a, b| (a - b).abs()), mean("top_tokens", |a, b| f64::from(a == b)));
        let perplexity_ratio = mean("logprobs", |a, b| b - a).exp();
        println!(
            "{isa}: error {error:.4}, same top token {agreement:.4}, perplexity × {perplexity_ratio:.4}"
        );
        assert!(error <= 0.07 && agreement >= 0.95 && (perplexity_ratio - 1.0).abs() <= 0.01);
    }
}

#[test]
#[ignore = "needs the default model"]
fn the_default_model_answers_a_question() {
    assert!(plateau("run --prompt").arg("What is the capital of France?").exits(0).contains("Paris"));
}

#[test]
#[ignore = "needs a model with the metadata of 2023"]
fn an_old_file_agrees_with_candle() {
    let tokens = random_tokens(&mut fastrand::Rng::with_seed(1), 600, 32_000);
    for isa in Isa::available() {
        let options = Options { isa, ..Options::default() };
        let error = error_against_candle(&outside_file("reference/random-spm-q8_0.gguf"), &options, &tokens);
        println!("{isa}: relative error {error}");
        // candle rounds its activations to 8 bits, and so may we.
        assert!(error < 0.04);
    }
}
