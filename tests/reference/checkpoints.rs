//! A random checkpoint of each family, against transformers in float32 and beside llama.cpp.

use std::fs;
use std::path::Path;
use std::process::Command;

use plateau_engine::Options;
use plateau_models::TokenId;

use crate::support::{Folder, Run, logits, plateau};
use crate::{given, llama_cpp, llama_cpp_source, outside_file};

const TEXT: &str = "reference/coriolanus.txt";

fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let total = logits.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>().ln() as f32;
    logits.iter().map(|logit| logit - total).collect()
}

/// Its log-probabilities in the second half of the text's first `tokens`, less the last.
fn scores_of_llama_cpp(model: &Path, tokens: &[u32], vocab: usize) -> Vec<Vec<f32>> {
    let saved = model.with_extension("logits");
    // Larger batches go to BLAS in float32, which is not how it decodes.
    llama_cpp("llama-perplexity")
        .args(["-t", "1", "-ub", "16", "--no-warmup", "--chunks", "1", "-c", &tokens.len().to_string(), "-m"])
        .arg(model)
        .arg("-f")
        .arg(outside_file(TEXT))
        .arg("--save-all-logits")
        .arg(&saved)
        .exits(0);
    // A magic word and three counts, the tokens, and then rows of a step, a floor and 16-bit levels.
    let saved = fs::read(saved).unwrap();
    let (theirs, rows) = saved[20..].split_at(4 * tokens.len());
    assert!(theirs.as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).eq(tokens.iter().copied()));
    let row = |row: &[u8]| {
        let [step, floor] = [0, 1].map(|index| f32::from_le_bytes(row.as_chunks().0[index]));
        row[8..]
            .as_chunks()
            .0
            .iter()
            .map(|level| floor + step * f32::from(u16::from_le_bytes(*level)))
            .collect()
    };
    rows.chunks(8 + 2 * vocab).map(row).collect()
}

/// The mean absolute error of the median row: one token that goes to another expert moves the mean of all.
fn typical_error(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
        found.iter().zip(expected).map(|(a, b)| (a - b).abs()).sum::<f32>() / found.len() as f32
    };
    let mut errors = Vec::from_iter(found.iter().zip(expected).map(error));
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}

#[test]
#[ignore = "needs transformers, and llama.cpp with its converter"]
fn every_family_is_as_close_to_transformers_as_in_llama_cpp() {
    let (folder, mut failures, mut ratios) = (Folder::new(), Vec::new(), Vec::new());
    let names = Command::new(given("PLATEAU_TEST_TOOLS", "torch/bin/python"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/checkpoints.py"))
        .args([llama_cpp_source(""), outside_file(TEXT), folder.path("")])
        .json(0);
    for name in names.as_array().unwrap().iter().map(|name| name.as_str().unwrap()) {
        let checkpoint = folder.path(name);
        let (tokens, expected): (Vec<u32>, Vec<Vec<f32>>) =
            serde_json::from_slice(&fs::read(checkpoint.join("scores.json")).unwrap()).unwrap();
        let (ids, half) = (Vec::from_iter(tokens.iter().copied().map(TokenId)), tokens.len() / 2);
        plateau("convert").arg(&checkpoint).arg("--out").arg(checkpoint.join("ours.gguf")).exits(0);
        // The bounds hold where llama.cpp is wrong too: it ignores the windows of Mistral and Phi-3.
        for (file, bound) in [("theirs.gguf", 0.005), ("ours.gguf", 0.02)] {
            // Its converter leaves Mistral's window out of the file.
            if (name, file) == ("mistral-window", "theirs.gguf") {
                continue;
            }
            let model = checkpoint.join(file);
            let rows = logits(&model, &Options::default().sized_for(1, tokens.len() + 1), &ids);
            let ours = Vec::from_iter(rows[half..tokens.len() - 1].iter().map(|row| log_softmax(row)));
            let error = |found: Vec<Vec<f32>>| typical_error(&found, &expected[half..]);
            // The converter is newer than the programs, which cannot load its fused projections of the delta rule.
            let can_load = (name, file) != ("qwen3.5", "theirs.gguf");
            let theirs =
                if can_load { error(scores_of_llama_cpp(&model, &tokens, expected[0].len())) } else { bound };
            let ours = error(ours);
            println!("{name}, {file}: error {ours:.5}, llama.cpp's {theirs:.5}");
            failures.extend((ours > bound || ours > 1.3 * theirs).then_some((name, file)));
            ratios.extend((file == "ours.gguf").then_some(ours / theirs));
        }
    }
    assert_eq!(failures, []);
    // Rounding alone moves one family's ratio by a tenth, so the close comparison is of the median family.
    ratios.sort_by(f32::total_cmp);
    assert!(ratios[ratios.len() / 2] < 1.05, "{ratios:?}");
}
