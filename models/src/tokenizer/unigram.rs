//! SentencePiece's Unigram, as in XLM-RoBERTa: each word is cut into the tokens whose scores have the highest sum.

use super::TokenId;
use super::sink::Sink;
use super::vocab::{Kind, Vocab};
use crate::error::{Result, invalid};
use crate::gguf::Metadata;

const SPACE: char = '▁';
/// An unknown character scores this much less than the rarest token.
const UNKNOWN_PENALTY: f32 = 10.0;

pub(super) struct Unigram {
    scores: Box<[f32]>,
    unknown: TokenId,
    unknown_score: f32,
    replacements: Replacements,
    has_space_prefix: bool,
    merges_spaces: bool,
}

/// The best way to cut a word up to some byte: its score, and its last token with the byte at which that starts.
#[derive(Clone, Copy)]
struct Cut {
    score: f64,
    start: usize,
    token: TokenId,
}

impl Unigram {
    pub fn new(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let scores = metadata.floats("tokenizer.ggml.scores")?.unwrap_or_default();
        if scores.len() != vocab.len() || !scores.iter().all(|score| score.is_finite()) {
            return Err(invalid!(
                "each of the {} tokens of a Unigram vocabulary must have a score",
                vocab.len()
            ));
        }
        let ordinary = vocab.ids().filter(|token| vocab.kind(*token) == Kind::Normal);
        let unknown = vocab.ids().find(|token| vocab.kind(*token) == Kind::Unknown).or(vocab.find(b"<unk>"));
        let map = metadata.bytes("tokenizer.ggml.precompiled_charsmap")?;
        Ok(Self {
            unknown: unknown.ok_or_else(|| invalid!("the Unigram vocabulary has no unknown token"))?,
            unknown_score: ordinary.map(|token| scores[token.index()]).fold(0.0, f32::min) - UNKNOWN_PENALTY,
            scores: scores.into(),
            replacements: map.as_deref().map_or(Ok(Replacements::default()), Replacements::new)?,
            has_space_prefix: metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            merges_spaces: metadata.flag("tokenizer.ggml.remove_extra_whitespaces")?.unwrap_or(false),
        })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, out: &mut Sink) {
        let mut characters = self.replacements.apply(text).peekable();
        let is_space = |character: &char| [' ', SPACE].contains(character);
        let mut word = String::new();
        let mut is_first = true;
        while characters.peek().is_some() {
            word.clear();
            if characters.next_if(is_space).is_some() || is_first && self.has_space_prefix {
                word.push(SPACE);
            }
            is_first = false;
            if self.merges_spaces && characters.peek().is_none_or(is_space) {
                continue;
            }
            while let Some(character) = characters.next_if(|character| !is_space(character)) {
                // Replacements can make a word far longer than its text, so it is paid for as it grows.
                if word.len() + character.len_utf8() > word.capacity() && !out.admits(word.len()) {
                    return;
                }
                word.push(character);
            }
            if !out.admits(word.len()) {
                return;
            }
            self.encode_word(vocab, &word, &mut out.tokens);
        }
    }

    fn encode_word(&self, vocab: &Vocab, word: &str, tokens: &mut Vec<TokenId>) {
        let mut best = vec![Cut { score: f64::NEG_INFINITY, start: 0, token: self.unknown }; word.len() + 1];
        best[0].score = 0.0;
        for (start, character) in word.char_indices() {
            let so_far = best[start].score;
            let mut offer = |length: usize, token: TokenId, score: f32| {
                let score = so_far + f64::from(score);
                if score > best[start + length].score {
                    best[start + length] = Cut { score, start, token };
                }
            };
            let mut is_known = false;
            for (length, token) in vocab.prefixes_of(&word[start..]) {
                is_known |= length == character.len_utf8();
                offer(length, token, self.scores[token.index()]);
            }
            if !is_known {
                offer(character.len_utf8(), self.unknown, self.unknown_score);
            }
        }
        let (first, mut end) = (tokens.len(), word.len());
        while end > 0 {
            let Cut { start, token, .. } = best[end];
            // A run of unknown characters is one token.
            if token != self.unknown || tokens[first..].last() != Some(&token) {
                tokens.push(token);
            }
            end = start;
        }
        tokens[first..].reverse();
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.scores) + size_of_val(&*self.replacements.trie) + self.replacements.texts.len()
    }
}

/// SentencePiece's compiled normalisation rules: a double-array trie over bytes, whose leaves point to what replaces them.
#[derive(Default)]
struct Replacements {
    /// A node has its label in the low byte, "a key ends here" in bit 8, and the way to its children from bit 10 up,
    /// to be shifted by a byte if bit 9 is set. A leaf has bit 31 set, and an offset in `texts` below that.
    trie: Box<[u32]>,
    /// Each ends with a NUL.
    texts: Box<str>,
}

impl Replacements {
    const LEAF: u32 = 1 << 31;

    /// The trie's size in bytes comes first.
    fn new(map: &[u8]) -> Result<Self> {
        let parse = || {
            let (size, rest) = map.split_first_chunk()?;
            let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            let trie = trie.as_chunks().0.iter().map(|node| u32::from_le_bytes(*node)).collect();
            Some(Self { trie, texts: str::from_utf8(texts).ok()?.into() })
        };
        if map.is_empty() {
            Ok(Self::default())
        } else {
            parse().ok_or_else(|| invalid!("precompiled_charsmap is corrupt"))
        }
    }

    fn apply<'a>(&'a self, mut text: &'a str) -> impl Iterator<Item = char> {
        let pieces = std::iter::from_fn(move || {
            let first = text.chars().next()?.len_utf8();
            let (length, replacement) = self.longest_rule(text).unwrap_or((first, &text[..first]));
            text = &text[length..];
            Some(replacement)
        });
        pieces.flat_map(str::chars)
    }

    /// How many bytes at the start of `text` a rule replaces, and with what.
    fn longest_rule(&self, text: &str) -> Option<(usize, &str)> {
        let children = |node: u32| ((node >> 10) << (node >> 6 & 8)) as usize;
        let (mut at, mut longest) = (children(*self.trie.first()?), None);
        for (length, byte) in (1..).zip(text.bytes().take_while(|byte| *byte != 0)) {
            at ^= usize::from(byte);
            let Some(&node) = self.trie.get(at).filter(|node| *node & (Self::LEAF | 0xFF) == u32::from(byte))
            else {
                break;
            };
            at ^= children(node);
            if node & 1 << 8 != 0 && text.is_char_boundary(length) {
                longest = self.trie.get(at).map(|leaf| (length, (leaf & !Self::LEAF) as usize));
            }
        }
        let (length, offset) = longest?;
        Some((length, self.texts.get(offset..)?.split('\0').next()?))
    }
}
