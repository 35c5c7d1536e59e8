//! The features and tensor types of published Llama files, against llama.cpp on the same file.

use std::fs;
use std::path::Path;

use plateau_engine::Options;
use plateau_models::gguf::{self, Metadata, TensorEntry, Value};
use plateau_models::{Blueprint, DEFAULT_MODEL, DType, LlamaShape, Model, Specials, TensorSpec, synthetic};

use crate::support::{Folder, Run, logits, plateau, relative_error, tiny};
use crate::{assert_tokenizes_as_llama_cpp, llama_cpp, outside_file};

const CHUNK: usize = 256;

/// What `llama-perplexity` scores: the second half of each of the first `chunks` of the text.
fn perplexities(model: &Path, chunks: usize) -> [f64; 2] {
    let text = outside_file("reference/coriolanus.txt");
    let mut command = llama_cpp("llama-perplexity");
    command.args(["-t", "2", "-c", &CHUNK.to_string(), "--chunks", &chunks.to_string(), "-m"]);
    command.arg(model).arg("-f").arg(&text);
    // A thread writes its log, and on a busy machine it may exit before the last lines are out.
    let theirs = (0..5).find_map(|_| {
        let ran = command.run();
        assert_eq!(ran.code, 0, "{}", ran.errors);
        (ran.out + &ran.errors).split_once("PPL = ")?.1.split_once(' ')?.0.parse().ok()
    });
    let theirs = theirs.expect("llama-perplexity prints a perplexity");

    let tokenizer = Model::open(model).unwrap().tokenizer().clone();
    let tokens = tokenizer.encode(&fs::read_to_string(text).unwrap(), true, Specials::AsText);
    let mut surprises = Vec::new();
    for mut chunk in tokens.chunks(CHUNK).take(chunks).map(<[_]>::to_vec) {
        chunk[0] = tokenizer.bos().filter(|_| tokenizer.adds_bos()).unwrap_or(chunk[0]);
        for (row, next) in logits(model, &Options::default().sized_for(1, CHUNK), &chunk)
            .iter()
            .zip(&chunk[1..])
            .skip(CHUNK / 2)
        {
            surprises.push(
                row.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>().ln()
                    - f64::from(row[next.index()]),
            );
        }
    }
    [(surprises.iter().sum::<f64>() / surprises.len() as f64).exp(), theirs]
}

fn quantize(from: &Path, to: &Path, kind: &str) {
    llama_cpp("llama-quantize").arg("--allow-requantize").args([from, to]).arg(kind).exits(0);
}

#[test]
#[ignore = "needs llama.cpp and the default model"]
fn the_default_model_in_each_common_type_scores_as_in_llama_cpp() {
    let folder = Folder::new();
    let (source, model) = (folder.path("q8.gguf"), folder.path("model.gguf"));
    plateau(&format!("convert {DEFAULT_MODEL} --out")).arg(&source).exits(0);
    for kind in ["Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0"] {
        quantize(&source, &model, kind);
        let [ours, theirs] = perplexities(&model, 4);
        println!("{kind}: perplexity {ours:.3}, llama.cpp {theirs:.3}");
        assert!((ours / theirs - 1.0).abs() < 0.02);
    }
}

/// Widths are multiples of 256, so K-quants stay K-quants. Queries are large, so that position matters.
fn random_model(
    folder: &Folder,
    change: impl FnOnce(&mut Metadata),
    rope_factors: bool,
) -> std::path::PathBuf {
    let config =
        LlamaShape { dim: 256, ffn_dim: 512, heads: 4, kv_heads: 2, head_dim: 128, ..synthetic::TINY }
            .config();
    let (blueprint, mut rng) =
        (Blueprint::uniform("random", config, DType::F32), fastrand::Rng::with_seed(1));
    let (mut metadata, mut entries): (_, Vec<_>) =
        (synthetic::metadata(&blueprint), blueprint.tensors.iter().map(TensorSpec::entry).collect());
    change(&mut metadata);
    entries.extend(rope_factors.then(|| TensorEntry {
        matrices: None,
        name: "rope_freqs.weight".into(),
        dtype: DType::F32,
        rows: 1,
        cols: 64,
    }));
    let row = |tensor: usize, _| {
        let Some(spec) = blueprint.tensors.get(tensor) else {
            return gguf::quantize(DType::F32, &Vec::from_iter((0..64).map(|pair| 1.0 + pair as f32 / 8.0)));
        };
        let gain = if spec.role == plateau_models::Role::Query { 3.0 } else { 1.0 };
        gguf::quantize(
            DType::F32,
            &Vec::from_iter(
                gguf::dequantize(DType::F32, &synthetic::random_row(spec, &mut rng)).iter().map(|w| w * gain),
            ),
        )
    };
    let mut bytes = Vec::new();
    gguf::write(&mut bytes, &metadata, &entries, row).unwrap();
    folder.write("random.gguf", bytes)
}

#[track_caller]
fn agreed_perplexity(model: &Path, tolerance: f64, case: &str) -> f64 {
    let [ours, theirs] = perplexities(model, 2);
    println!("{case}: perplexity {ours:.2}, llama.cpp {theirs:.2}");
    assert!((ours / theirs - 1.0).abs() < tolerance, "{case}");
    ours
}

#[test]
#[ignore = "needs llama.cpp"]
fn every_tensor_type_scores_as_in_llama_cpp() {
    let folder = Folder::new();
    let (source, model) = (random_model(&folder, |_| {}, false), folder.path("model.gguf"));
    for kind in [
        "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K",
        "IQ4_NL", "IQ4_XS",
    ] {
        quantize(&source, &model, kind);
        agreed_perplexity(&model, 0.005, kind);
    }
}

#[test]
#[ignore = "needs llama.cpp"]
fn each_kind_of_rope_scaling_matters_and_scores_as_in_llama_cpp() {
    let folder = Folder::new();
    let plain = agreed_perplexity(&random_model(&folder, |_| {}, false), 0.001, "plain");
    for (key, value, rope_factors) in [
        ("llama.rope.scaling.factor", Value::F32(4.0), false),
        ("llama.rope.scale_linear", Value::F32(2.0), false),
        ("llama.rope.freq_base", Value::F32(1e6), false),
        ("general.name", Value::String("rope_freqs".into()), true),
    ] {
        let scaled = agreed_perplexity(
            &random_model(&folder, |metadata| metadata.set(key, value), rope_factors),
            0.001,
            key,
        );
        assert!((scaled / plain - 1.0).abs() > 0.003, "{key} changed nothing");
    }
}

#[test]
#[ignore = "needs llama.cpp"]
fn a_split_model_gives_the_logits_of_the_whole() {
    let (folder, tokens) = (Folder::new(), [1, 400, 401, 402].map(plateau_models::TokenId));
    let whole = folder.model(&tiny());
    llama_cpp("llama-gguf-split")
        .args(["--split-max-tensors", "8"])
        .args([&whole, &folder.path("part")])
        .exits(0);
    let [split, whole] = [folder.path("part-00001-of-00003.gguf"), whole]
        .map(|model| logits(&model, &Options::default(), &tokens).concat());
    assert_eq!(relative_error(&split, &whole), 0.0);
    plateau("run --prompt a --model")
        .arg(folder.path("part-00002-of-00003.gguf"))
        .is_refused("give the first part");
}

#[test]
#[ignore = "needs llama.cpp and its vocabulary files"]
fn each_pre_tokenizer_splits_text_as_in_llama_cpp() {
    // GPT-2's vocabulary under the rules that have no test file of their own.
    let (folder, mut metadata) =
        (Folder::new(), gguf::Gguf::open(&outside_file("vocab/ggml-vocab-gpt-2.gguf")).unwrap().metadata);
    for name in ["llama-bpe", "smaug-bpe", "dbrx", "falcon3", "tekken", "gpt-4o"] {
        metadata.set_text("tokenizer.ggml.pre", name);
        let mut bytes = Vec::new();
        gguf::write(&mut bytes, &metadata, &[], |_, _| unreachable!()).unwrap();
        assert_tokenizes_as_llama_cpp(
            &folder.write("vocab.gguf", bytes),
            &outside_file("vocab/ggml-vocab-gpt-2.gguf.inp"),
        );
    }
}
