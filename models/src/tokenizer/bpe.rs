//! Byte-level BPE: the text is split into words, and each word's bytes merge in the order of a list.

use super::TokenId;
use super::merge::{MergeRules, Symbol, merge};
use super::sink::Sink;
use super::split::Splitter;
use super::vocab::Vocab;
use crate::error::Result;
use crate::gguf::Metadata;

/// How a byte is spelled in the vocabulary: as itself if that is printable, else as U+0100 onwards.
fn spelling(byte: u8) -> char {
    let code = match u32::from(byte) {
        control @ 0x00..=0x20 => 0x100 + control,
        control @ 0x7F..=0xA0 => 0x121 + (control - 0x7F),
        0xAD => 0x143,
        printable => printable,
    };
    char::from_u32(code).expect("below the surrogates")
}

pub(super) fn piece(text: &[u8]) -> Vec<u8> {
    let byte = |character: char| match u32::from(character) {
        code @ ..=0xFF => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    };
    String::from_utf8_lossy(text).chars().map(byte).collect::<Option<_>>().unwrap_or_else(|| text.to_vec())
}

pub(super) struct Bpe {
    splitter: Splitter,
    rules: MergeRules,
    bytes: Box<[Option<TokenId>]>,
}

impl Bpe {
    pub fn new(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let find = |text: &str| vocab.find(text.as_bytes());
        Ok(Self {
            splitter: Splitter::named(metadata.text("tokenizer.ggml.pre")?)?,
            rules: MergeRules::new(metadata, vocab)?,
            bytes: (0..=u8::MAX).map(|byte| find(&spelling(byte).to_string())).collect(),
        })
    }

    pub fn wants_bos(&self) -> bool {
        self.splitter.takes_whole_words
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, out: &mut Sink) {
        self.splitter.split(text, |word| {
            if !out.admits(word.len()) {
                return;
            }
            if self.splitter.takes_whole_words
                && let Some(token) = vocab.find(word.bytes().map(spelling).collect::<String>().as_bytes())
            {
                return out.tokens.push(token);
            }
            let symbol =
                |(at, byte): (usize, u8)| Symbol { start: at, end: at + 1, token: self.bytes[byte as usize] };
            let mut symbols = word.bytes().enumerate().map(symbol).collect();
            merge(&mut symbols, |left, right| self.rules.join(left, right));
            // A few vocabularies lack some control bytes. Their own tokenizers drop those too.
            out.tokens.extend(symbols.iter().filter_map(|symbol| symbol.token));
        });
    }

    pub fn heap_bytes(&self) -> usize {
        self.rules.heap_bytes() + size_of_val(&*self.bytes) + self.splitter.heap_bytes()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_byte_survives_its_spelling() {
        let spelled: String = (0..=u8::MAX).map(super::spelling).collect();
        assert_eq!(super::piece(spelled.as_bytes()), (0..=u8::MAX).collect::<Vec<_>>());
        assert_eq!((super::spelling(b' '), super::spelling(b'\n')), ('Ġ', 'Ċ'));
    }
}
