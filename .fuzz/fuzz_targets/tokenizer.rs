//! Any text survives each algorithm and pre-tokenizer.
#![no_main]

use std::sync::LazyLock;

use plateau_models::gguf::{Metadata, Value};
use plateau_models::{Specials, Tokenizer, synthetic};

fn byte_level(splitter: &str) -> Tokenizer {
    let merges = ["Ġ Ġ", "ĠĠ ĠĠ", "Ġ a", "a a", "' s", "1 1", "Ċ Ċ", "Ã ©"];
    let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='Ń').map(String::from);
    let mut metadata = Metadata::default();
    metadata.set_text("tokenizer.ggml.model", "gpt2");
    metadata.set_text("tokenizer.ggml.pre", splitter);
    metadata.set_list(
        "tokenizer.ggml.tokens",
        bytes.chain(merges.map(|merge| merge.replace(' ', ""))).map(Value::String),
    );
    metadata.set_list("tokenizer.ggml.merges", merges.into_iter().map(|merge| Value::String(merge.into())));
    Tokenizer::from_metadata(&metadata).unwrap()
}

static TOKENIZERS: LazyLock<[Tokenizer; 4]> = LazyLock::new(|| {
    let sentencepiece =
        Tokenizer::from_metadata(&synthetic::metadata(&synthetic::blueprint("tiny").unwrap())).unwrap();
    [sentencepiece, byte_level("gpt-2"), byte_level("smollm"), byte_level("llama-bpe")]
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    for (index, tokenizer) in TOKENIZERS.iter().enumerate() {
        // SentencePiece spells a space as ▁, so it cannot tell the two apart.
        let expected = if index == 0 { text.replace('▁', " ") } else { text.into() };
        for specials in [Specials::Parse, Specials::AsText] {
            assert_eq!(tokenizer.decode(&tokenizer.encode(text, false, specials)), expected);
        }
    }
});
