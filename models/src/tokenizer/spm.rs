//! SentencePiece's BPE: characters merge by their tokens' scores or by a list of merges, and what has no token falls back to bytes.

use std::collections::BTreeSet;

use super::TokenId;
use super::merge::{MergeRules, Symbol, merge};
use super::sink::Sink;
use super::vocab::{Kind, Vocab};
use crate::error::{Result, invalid};
use crate::gguf::Metadata;

const SPACE: char = '▁';

pub(super) struct Spm {
    /// For each token, how many tokens score higher.
    ranks: Box<[u32]>,
    /// If it has these, they decide in place of the ranks.
    rules: Option<MergeRules>,
    bytes: Box<[Option<TokenId>]>,
    /// The characters that some token has before a space, sorted. No merge crosses any other space.
    before_space: Box<[char]>,
    pub space_prefix: bool,
}

impl Spm {
    pub fn new(metadata: &Metadata, vocab: &Vocab, rules: Option<MergeRules>) -> Result<Self> {
        let scores = metadata.floats("tokenizer.ggml.scores")?.unwrap_or_else(|| vec![0.0; vocab.len()]);
        if scores.len() != vocab.len() {
            return Err(invalid!("there are {} tokens but {} scores", vocab.len(), scores.len()));
        }
        let mut descending = scores.clone();
        descending.sort_unstable_by(|a, b| b.total_cmp(a));
        let rank = |score: &f32| descending.partition_point(|other| other > score) as u32;
        let unknown = vocab.ids().find(|token| vocab.kind(*token) == Kind::Unknown);
        let byte =
            |byte: u8| vocab.find(format!("<0x{byte:02X}>").as_bytes()).or(vocab.find(&[byte])).or(unknown);
        let mut before_space = BTreeSet::new();
        for text in vocab.ids().filter_map(|token| str::from_utf8(vocab.text(token)).ok()) {
            before_space
                .extend(text.match_indices(SPACE).filter_map(|(at, _)| text[..at].chars().next_back()));
        }
        Ok(Self {
            before_space: before_space.into_iter().collect(),
            ranks: scores.iter().map(rank).collect(),
            bytes: (0..=u8::MAX).map(byte).collect(),
            space_prefix: metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(rules.is_none()),
            rules,
        })
    }

    /// Merges a word at a time, which gives the same tokens as merging the whole text, in less memory.
    pub fn encode(&self, vocab: &Vocab, text: &str, out: &mut Sink) {
        let spelled = |character| if character == ' ' { SPACE } else { character };
        let starts_word = |at: &usize| {
            let before = text[..*at].chars().next_back();
            before.is_some_and(|before| self.before_space.binary_search(&spelled(before)).is_err())
        };
        let mut start = 0;
        for end in text.match_indices(' ').map(|(at, _)| at).filter(starts_word).chain([text.len()]) {
            let prefix = (start == 0 && self.space_prefix).then_some(SPACE);
            let word = prefix.into_iter().chain(text[start..end].chars().map(spelled));
            if !out.admits(word.clone().count()) {
                return;
            }
            self.encode_word(vocab, &String::from_iter(word), &mut out.tokens);
            start = end;
        }
    }

    fn encode_word(&self, vocab: &Vocab, text: &str, out: &mut Vec<TokenId>) {
        let bytes = text.as_bytes();
        let symbol = |(start, character): (usize, char)| {
            let end = start + character.len_utf8();
            Symbol { start, end, token: vocab.find(&bytes[start..end]) }
        };
        let mut symbols = text.char_indices().map(symbol).collect();
        merge(&mut symbols, |left, right| {
            if let Some(rules) = &self.rules {
                return rules.join(left, right);
            }
            let token = vocab
                .find(&bytes[left.start..right.end])
                .filter(|token| vocab.kind(*token) != Kind::Control)?;
            Some((self.ranks[token.index()], token))
        });
        for Symbol { start, end, token } in symbols {
            match token {
                Some(token) => out.push(token),
                None => out.extend(bytes[start..end].iter().filter_map(|byte| self.bytes[*byte as usize])),
            }
        }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.ranks)
            + self.rules.as_ref().map_or(0, MergeRules::heap_bytes)
            + size_of_val(&*self.bytes)
            + size_of_val(&*self.before_space)
    }
}

pub(super) fn piece(text: &[u8], kind: Kind) -> Vec<u8> {
    let text = String::from_utf8_lossy(text);
    let digits =
        text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| kind == Kind::Byte);
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => text.replace(SPACE, " ").into_bytes(),
    }
}
