//! Byte-level BPE: the text is split into words, and each word's bytes merge in the order of a list.

use super::TokenId;
use super::merge::{Symbol, merge};
use super::sink::Sink;
use super::split::Splitter;
use super::vocab::Vocab;
use crate::error::{Result, invalid};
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

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    pair: (TokenId, TokenId),
    rank: u32,
    result: TokenId,
}

pub(super) struct Bpe {
    splitter: Splitter,
    /// Sorted by pair.
    rules: Box<[Rule]>,
    bytes: Box<[Option<TokenId>]>,
}

impl Bpe {
    pub fn new(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let merges = metadata.texts("tokenizer.ggml.merges")?;
        let merges = merges.ok_or_else(|| invalid!("the key tokenizer.ggml.merges is missing"))?;
        let find = |text: &str| vocab.find(text.as_bytes());
        let rule = |(rank, line): (u32, &str)| {
            let (left, right) = line.split_once(' ')?;
            Some(Rule { pair: (find(left)?, find(right)?), rank, result: find(&[left, right].concat())? })
        };
        let mut rules: Vec<Rule> = (0..).zip(merges).filter_map(rule).collect();
        rules.sort_unstable();
        rules.dedup_by_key(|rule| rule.pair);
        Ok(Self {
            splitter: Splitter::named(metadata.text("tokenizer.ggml.pre")?)?,
            rules: rules.into(),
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
            merge(&mut symbols, |left, right| {
                let pair = (left.token?, right.token?);
                let rule = &self.rules[self.rules.binary_search_by_key(&pair, |rule| rule.pair).ok()?];
                Some((rule.rank, rule.result))
            });
            // A few vocabularies lack some control bytes. Their own tokenizers drop those too.
            out.tokens.extend(symbols.iter().filter_map(|symbol| symbol.token));
        });
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.rules) + size_of_val(&*self.bytes) + self.splitter.heap_bytes()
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
