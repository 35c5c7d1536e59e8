//! A few layers of popular models, at their real sizes and with random weights.
//!
//! The vocabulary is cut in the same proportion as the layers, so that the output matrix keeps its share of the work.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use plateau_models::gguf::TensorEntry;
use plateau_models::{
    Blueprint, Config, DType, Experts, Family, FeedForward, LlamaShape, Mixer, Outline, Recurrent,
    RecurrentKind, Role, Rope, Scales, TensorSpec, gguf, synthetic,
};

use super::Result;

/// Quantising is slow, so the rows of a tensor repeat after this many.
const DISTINCT_ROWS: usize = 251;

/// `layers` is how many are kept and how many the model has, and `heads` are for queries and for keys.
fn config(
    architecture: &str,
    layers: [usize; 2],
    [dim, ffn_dim]: [usize; 2],
    heads: [usize; 2],
    head_dim: usize,
    vocab: usize,
) -> Config {
    let ([heads, kv_heads], vocab) = (heads, (vocab * layers[0] / layers[1]).next_multiple_of(64));
    let shape =
        LlamaShape { layers: layers[0], dim, ffn_dim, heads, kv_heads, head_dim, vocab, context: 131_072 };
    Config { family: Family::named(architecture).expect("a known family"), ..shape.config() }
}

fn experts(count: usize, used: usize, dim: usize) -> FeedForward {
    FeedForward { dense_dim: None, experts: Some(Experts { count, used, dim }) }
}

fn qwen3_4b() -> Config {
    Config { tied: true, ..config("qwen3", [4, 36], [2560, 9728], [32, 8], 128, 151_936) }
}

fn qwen3_30b_a3b() -> Config {
    config("qwen3moe", [4, 48], [2048, 6144], [32, 4], 128, 151_936).with_feed_forward(experts(128, 8, 768))
}

fn qwen35_4b() -> Config {
    let mut config = config("qwen35", [4, 32], [2560, 9216], [16, 4], 256, 248_320);
    let kind = RecurrentKind::DeltaRule;
    let mixer = Recurrent { kind, conv_kernel: 4, inner_dim: 4096, heads: 32, key_heads: 16, key_dim: 128 };
    config.layers[..3].iter_mut().for_each(|layer| layer.mixer = Mixer::Recurrent(mixer));
    Config { tied: true, rope: Rope::plain(1e7, 64), ..config }
}

/// One period of its layers. The real model's last 18 use earlier layers' keys, and our prefill skips those.
fn gemma_4_e4b() -> Config {
    let config =
        config("gemma4", [6, 42], [2560, 10_240], [8, 2], 256, 262_144).with_attention(|index, layer| {
            if index < 5 { layer.window = Some(512) } else { layer.head_dim = 512 }
        });
    Config {
        tied: true,
        per_layer_dim: Some(256),
        rope: Rope::plain(1e6, 512),
        window_rope: Some(Rope::plain(1e4, 256)),
        scales: Scales { attention: Some(1.0), logit_cap: Some(30.0), ..config.scales },
        ..config
    }
}

fn gpt_oss_20b() -> Config {
    config("gpt-oss", [4, 24], [2880, 2880], [64, 8], 64, 201_088)
        .with_feed_forward(experts(32, 4, 2880))
        .with_attention(|index, layer| {
            (layer.window, layer.has_biases) = ((index % 2 == 0).then_some(128), true)
        })
}

/// With the types that llama-quantize chooses.
fn mix(name: &str, config: Config, mix: &str) -> Blueprint {
    let blueprint = Blueprint::uniform(name, config, DType::Q8_0);
    let outline = Outline { weight_bytes: blueprint.weight_bytes(), blueprint, obstacle: None };
    Blueprint {
        name: format!("{name}-{mix}"),
        ..outline.quantized(mix.parse().expect("a known mix")).blueprint
    }
}

/// With another type for the matrices that are `chosen`.
fn retyped(
    mut blueprint: Blueprint,
    name: &str,
    dtype: DType,
    chosen: impl Fn(&TensorSpec) -> bool,
) -> Blueprint {
    blueprint
        .tensors
        .iter_mut()
        .filter(|tensor| chosen(tensor))
        .for_each(|tensor| *tensor = tensor.stored_as(dtype));
    Blueprint { name: format!("{name}-{}", gguf::type_name(dtype).to_uppercase()), ..blueprint }
}

pub fn all() -> Vec<Blueprint> {
    let configs = [
        ("qwen3-4b", qwen3_4b()),
        ("qwen3-30b-a3b", qwen3_30b_a3b()),
        ("qwen3.5-4b", qwen35_4b()),
        ("gemma-4-e4b", gemma_4_e4b()),
    ];
    let mixes = configs.iter().flat_map(|(name, config)| {
        ["Q8_0", "Q4_K_M", "IQ4_XS"].map(|name_of_mix| mix(name, config.clone(), name_of_mix))
    });
    let is_expert =
        |tensor: &TensorSpec| matches!(tensor.role, Role::ExpertGate | Role::ExpertUp | Role::ExpertDown);
    let gpt_oss = retyped(mix("", gpt_oss_20b(), "Q8_0"), "gpt-oss-20b", DType::Mxfp4, is_expert);
    let codebooks = [DType::Iq2Xxs, DType::Iq2Xs, DType::Iq2S, DType::Iq3Xxs, DType::Iq3S].map(|dtype| {
        retyped(mix("", qwen3_4b(), "Q4_K_M"), "qwen3-4b", dtype, |tensor| tensor.layer.is_some())
    });
    mixes.chain([gpt_oss]).chain(codebooks).collect()
}

/// Writes the file into cargo's folder for benchmarks, unless it is there.
pub fn file(blueprint: &Blueprint) -> Result<PathBuf> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}.gguf", blueprint.name));
    if path.exists() {
        return Ok(path);
    }
    let (mut rng, mut rows, unfinished) =
        (fastrand::Rng::with_seed(0), HashMap::new(), path.with_extension("part"));
    let mut out = BufWriter::with_capacity(1 << 20, File::create(&unfinished)?);
    let mut entries = Vec::from_iter(blueprint.tensors.iter().map(TensorSpec::entry));
    // llama.cpp wants this tensor in Gemma 4.
    let pairs = blueprint.config.rope.dims / 2;
    let divisors = TensorEntry {
        name: "rope_freqs.weight".into(),
        dtype: DType::F32,
        rows: 1,
        cols: pairs,
        matrices: None,
    };
    entries.extend(blueprint.config.per_layer_dim.map(|_| divisors));
    gguf::write(&mut out, &synthetic::metadata(blueprint), &entries, |tensor, row| {
        let Some(spec) = blueprint.tensors.get(tensor) else {
            return gguf::quantize(DType::F32, &vec![1.0; pairs]);
        };
        let make = || synthetic::random_row(spec, &mut rng);
        rows.entry((tensor, row % DISTINCT_ROWS)).or_insert_with(make).clone()
    })?;
    out.flush()?;
    // Writing it back would disturb the first runs.
    out.get_ref().sync_all()?;
    fs::rename(unfinished, &path)?;
    Ok(path)
}
