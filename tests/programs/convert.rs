//! Converting transformers checkpoints.

use std::process::Command;

use plateau_models::{Model, Specials, TokenId};
use serde_json::{Value, json};

use crate::support::{Folder, Run, checkpoint, plateau};

/// The test checkpoint, with fields of some of its JSON files replaced.
fn changed(changes: &[(&str, Value)]) -> Folder {
    let folder = Folder::new();
    checkpoint().into_iter().for_each(|(name, contents)| drop(folder.write(name, contents)));
    for (name, fields) in changes {
        let old = std::fs::read(folder.path(name)).unwrap_or("{}".into());
        let mut file: Value = serde_json::from_slice(&old).unwrap();
        file.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        folder.write(name, file.to_string());
    }
    folder
}

fn convert(folder: &Folder, out: &str) -> Command {
    let mut command = plateau("convert");
    command.arg(folder.path("")).arg("--out").arg(folder.path(out));
    command
}

fn converted(folder: &Folder) -> Model {
    convert(folder, "out.gguf").exits(0);
    Model::open(&folder.path("out.gguf")).unwrap()
}

#[test]
fn a_folder_of_safetensors_runs_as_its_conversion_does() {
    let folder = changed(&[]);
    let (text, converted) = (folder.write("text", "ab abc<|end|>"), folder.path("out.gguf"));
    convert(&folder, "out.gguf").exits(0);
    let on = |command: &str, model| {
        plateau(command)
            .arg("--file")
            .arg(&text)
            .arg("--model")
            .arg(model)
            .env("PLATEAU_CACHE", folder.path("cache"))
            .json(0)
    };
    assert_eq!(on("tokenize", &converted), json!([4, 5, 2, 6]));
    assert_eq!(on("tokenize --no-parse-special", &converted), json!([4, 5, 2]));
    assert_eq!(
        on("score --json -", &converted)["logprobs"],
        on("score --json -", &folder.path(""))["logprobs"]
    );
}

#[test]
fn a_sentencepiece_tokenizer_splits_as_the_tokenizers_crate_does() {
    let vocab = json!({"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5, "aa": 6, "<0x21>": 7});
    let tokenizer = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": ["a a", "▁ a"], "byte_fallback": true, "unk_token": "<unk>"},
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "pre_tokenizer": null, "added_tokens": [],
    });
    let folder = changed(&[("tokenizer.json", tokenizer)]);
    let (ours, theirs) =
        (converted(&folder), tokenizers::Tokenizer::from_file(folder.path("tokenizer.json")).unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let text: String = (0..rng.usize(1..12)).map(|_| rng.choice(['a', 'a', ' ', '!']).unwrap()).collect();
        let expected =
            Vec::from_iter(theirs.encode(&*text, false).unwrap().get_ids().iter().copied().map(TokenId));
        assert_eq!(ours.tokenizer().encode(&text, false, Specials::AsText), expected, "{text:?}");
    }
}

#[test]
fn llama_3s_rope_scaling_gives_the_frequencies_of_transformers() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    });
    let model =
        converted(&changed(&[("config.json", json!({"rope_theta": 500_000.0, "rope_scaling": scaling}))]));
    // From transformers 5.9's `ROPE_INIT_FUNCTIONS["llama3"]`: pairs that are kept, blended and stretched.
    for (pair, expected) in [(7, 3.211446e-3), (8, 5.24846e-4), (9, 7.784655e-5), (15, 5.677088e-7)] {
        assert!((model.rotations(1)[0].frequencies.clone()[pair] / expected - 1.0).abs() < 1e-5, "{pair}");
    }
}

#[test]
fn every_end_token_of_a_checkpoint_ends_generation() {
    let model = converted(&changed(&[("generation_config.json", json!({"eos_token_id": [2, 6, 4]}))]));
    assert!([2, 4, 6].iter().all(|id| model.tokenizer().ends().contains(&TokenId(*id))));
}

#[test]
fn what_cannot_be_converted_is_named_and_no_input_is_replaced() {
    let folder = changed(&[("tokenizer.json", json!({"model": {"type": "WordLevel", "vocab": {}}}))]);
    convert(&folder, "out.gguf").is_refused("the tokenizer \"WordLevel\" is not supported");

    let folder = changed(&[]);
    convert(&folder, "model.safetensors").is_refused("is an input");
    let mut weights = std::fs::read(folder.path("model.safetensors")).unwrap();
    weights.last_chunk_mut::<4>().unwrap().fill(0xFF);
    folder.write("model.safetensors", weights);
    convert(&folder, "out.gguf").is_refused("\"model.norm.weight\" holds values that are not numbers");
}
