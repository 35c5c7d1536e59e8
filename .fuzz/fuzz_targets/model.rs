//! A model file is refused, or it loads and runs. The input is a list of edits to a small valid file,
//! since random bytes would never get past the header.
#![no_main]

use std::sync::LazyLock;

use plateau_engine::{Engine, Options, Request};
use plateau_models::{Blueprint, DType, LlamaShape, Message, Model, Source, Specials, synthetic};

static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let shape = LlamaShape { dim: 32, ffn_dim: 32, heads: 2, kv_heads: 1, vocab: 260, ..synthetic::TINY };
    let (_, config) =
        synthetic::tiny_families(shape).into_iter().find(|(name, _)| *name == "gemma4moe").unwrap();
    let mut bytes = Vec::new();
    synthetic::write(&Blueprint::uniform("fuzz", config, DType::Q8_0), &mut bytes).unwrap();
    bytes
});

libfuzzer_sys::fuzz_target!(|input: (Vec<(u16, u8)>, u16)| {
    let (mut bytes, file) = (VALID.clone(), tempfile::NamedTempFile::new().unwrap());
    input.0.iter().for_each(|(at, byte)| bytes[usize::from(*at) % VALID.len()] = *byte);
    std::fs::write(&file, &bytes[..bytes.len().saturating_sub(input.1.into())]).unwrap();
    let _ = Source::Path(file.path().into()).outline();
    let Ok(model) = Model::open(file.path()) else { return };
    let _ = model
        .chat_template()
        .map(|template| template.encode(&[Message::new("user", "a")], model.tokenizer()));
    let Ok(mut engine) =
        Engine::new(&model, &Options { threads: 1, pool_tokens: 64, batch_tokens: 6, ..Options::default() })
    else {
        return;
    };
    let _ = engine.submit(Request::new(model.tokenizer().encode("a é</s>", true, Specials::Parse), 2));
    while !engine.is_idle() {
        engine.step();
    }
});
