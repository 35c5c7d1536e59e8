//! Models with seeded random weights: real shapes and real arithmetic, with no network.

use std::io::{self, Write};

use fastrand::Rng;
use half::f16;

use crate::error::{Result, invalid};
use crate::gguf::{self, Metadata, Value};
use crate::model::POOLINGS;
pub use crate::tiny_families::tiny_families;
use crate::tokenizer::Kind;
use crate::{Blueprint, Config, DType, LlamaShape, Role, Rope, TensorSpec};

pub const TINY: LlamaShape = LlamaShape {
    layers: 2,
    dim: 128,
    ffn_dim: 256,
    heads: 4,
    kv_heads: 2,
    head_dim: 32,
    vocab: 512,
    context: 16_384,
};

pub const SMOLLM2_135M: LlamaShape = LlamaShape {
    layers: 30,
    dim: 576,
    ffn_dim: 1536,
    heads: 9,
    kv_heads: 3,
    head_dim: 64,
    vocab: 49_152,
    context: 8192,
};

pub const CODELLAMA_7B: LlamaShape = LlamaShape {
    layers: 32,
    dim: 4096,
    ffn_dim: 11_008,
    heads: 32,
    kv_heads: 32,
    head_dim: 128,
    vocab: 32_016,
    context: 16_384,
};

fn shapes() -> Vec<(String, Config)> {
    let llamas = [
        ("tiny", TINY.config()),
        ("smollm2-135m", Config { rope: Rope::plain(100_000.0, 64), tied: true, ..SMOLLM2_135M.config() }),
        ("codellama-7b", Config { rope: Rope::plain(1_000_000.0, 128), ..CODELLAMA_7B.config() }),
    ];
    let families = tiny_families(TINY).into_iter().map(|(name, config)| (format!("tiny-{name}"), config));
    llamas.into_iter().map(|(name, config)| (name.into(), config)).chain(families).collect()
}

const CHAT_TEMPLATE: &str = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\
                             {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

/// The q8_0 model called `synthetic:NAME`.
pub fn blueprint(name: &str) -> Result<Blueprint> {
    let Some((_, config)) = shapes().into_iter().find(|shape| shape.0 == name) else {
        let known = Vec::from_iter(shapes().iter().map(|shape| format!("synthetic:{}", shape.0))).join(", ");
        return Err(invalid!("there is no synthetic model {name:?}; there are {known}"));
    };
    Ok(Blueprint::uniform(&format!("synthetic-{name}"), config, DType::Q8_0))
}

/// Writes a GGUF file of any blueprint with at least 259 tokens. The same blueprint gives the same bytes.
pub fn write(blueprint: &Blueprint, out: &mut dyn Write) -> io::Result<()> {
    let entries: Vec<_> = blueprint.tensors.iter().map(TensorSpec::entry).collect();
    let mut rng = Rng::with_seed(0);
    gguf::write(out, &metadata(blueprint), &entries, |tensor, _| {
        random_row(&blueprint.tensors[tensor], &mut rng)
    })
}

/// The blueprint's keys, with a SentencePiece vocabulary of bytes, ASCII and short runs of letters.
pub fn metadata(blueprint: &Blueprint) -> Metadata {
    let specials = [("<unk>", Kind::Unknown), ("<s>", Kind::Control), ("</s>", Kind::Control)];
    let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), Kind::Byte));
    let signs = ('!'..='~').filter(|sign| !sign.is_ascii_lowercase()).chain(['▁']).map(String::from);
    let words = (1..).map(letters).flat_map(|word| [word.clone(), format!("▁{word}")]);
    let tokens: Vec<(String, Kind)> = (specials.into_iter().map(|(text, kind)| (text.to_owned(), kind)))
        .chain(bytes)
        .chain(signs.chain(words).map(|text| (text, Kind::Normal)))
        .take(blueprint.config.vocab)
        .collect();

    let mut metadata = blueprint.config.to_metadata(&blueprint.name);
    metadata.set_text("tokenizer.ggml.model", "llama");
    metadata.set_text("tokenizer.chat_template", CHAT_TEMPLATE);
    metadata.set_count("tokenizer.ggml.bos_token_id", 1);
    metadata.set_count("tokenizer.ggml.eos_token_id", 2);
    if !blueprint.config.generates() {
        let is_reranker = blueprint.config.classifier.is_some();
        let pooling = POOLINGS.iter().position(|name| *name == if is_reranker { "rank" } else { "mean" });
        metadata.set_count(
            &format!("{}.pooling_type", blueprint.config.family.architecture),
            1 + pooling.unwrap_or(0),
        );
        metadata.set("tokenizer.ggml.add_eos_token", Value::Bool(true));
    }
    metadata.set_list("tokenizer.ggml.scores", (0..tokens.len()).map(|id| Value::F32(-(id as f32))));
    metadata.set_list("tokenizer.ggml.token_type", tokens.iter().map(|token| Value::I32(token.1 as i32)));
    metadata.set_list("tokenizer.ggml.tokens", tokens.into_iter().map(|token| Value::String(token.0)));
    metadata
}

/// a, b, …, z, aa, ab, …, counted from 1.
fn letters(number: usize) -> String {
    match number {
        0 => String::new(),
        _ => letters((number - 1) / 26) + char::from(b'a' + ((number - 1) % 26) as u8).encode_utf8(&mut [0]),
    }
}

/// One encoded row, scaled so that activations keep about unit variance through every layer.
pub fn random_row(spec: &TensorSpec, rng: &mut Rng) -> Vec<u8> {
    let deviation = if spec.role.is_lookup_table() { 1.0 } else { (spec.cols as f32).sqrt().recip() };
    let bound = deviation * 3f32.sqrt();
    if spec.dtype == DType::Q8_0 {
        // Random bytes are already a block. Skipping the quantiser makes a 7B model in seconds.
        let mut row = vec![0; gguf::row_bytes(DType::Q8_0, spec.cols)];
        rng.fill(&mut row);
        for block in row.chunks_exact_mut(DType::Q8_0.type_size()) {
            let (scale, quants) = block.split_at_mut(2);
            scale.copy_from_slice(&f16::from_f32(bound / 127.0 * (0.75 + rng.f32() / 2.0)).to_le_bytes());
            quants.iter_mut().for_each(|quant| *quant = (*quant as i8).max(-127) as u8);
        }
        return row;
    }
    if spec.dtype.uses_table() {
        return gguf::random_blocks(spec.dtype, spec.cols, bound, rng);
    }
    let (centre, bound) = match spec.role {
        _ if spec.is_bias => (0.0, 0.5),
        role if role.is_norm() => (1.0, 0.2),
        Role::ExpertScales | Role::LayerScale => (1.0, 0.2),
        // Some heads remember for hundreds of tokens.
        Role::DecayRate => (-0.05, 0.049),
        _ if spec.is_vector() => (0.0, 0.5),
        _ => (0.0, bound),
    };
    let values: Vec<f32> = (0..spec.cols).map(|_| centre + bound * (2.0 * rng.f32() - 1.0)).collect();
    gguf::quantize(spec.dtype, &values)
}
