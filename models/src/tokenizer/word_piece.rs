//! WordPiece, as in BERT: text is cleaned and cut into words, and each word into the longest pieces that are tokens.

use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::TokenId;
use super::sink::Sink;
use super::vocab::{Kind, Vocab};
use crate::error::{Result, invalid};
use crate::gguf::Metadata;

/// A longer word is one unknown token, as in BERT's own tokenizer.
const MAX_WORD_CHARS: usize = 100;
/// A file's vocabulary has this before each piece that starts a word.
const WORD_START: char = '▁';

pub(super) struct WordPiece {
    lowers: bool,
    strips_accents: bool,
    unknown: TokenId,
}

/// The ranges that BERT takes for Chinese characters.
fn is_ideograph(character: char) -> bool {
    matches!(u32::from(character),
        0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF | 0x20000..=0x2A6DF | 0x2A700..=0x2B81F | 0x2B920..=0x2CEAF | 0x2F800..=0x2FA1F)
}

fn is_dropped(character: char) -> bool {
    let is_unprintable =
        if character.is_ascii() { character.is_ascii_control() } else { character.is_other() };
    character == char::REPLACEMENT_CHARACTER || is_unprintable && !matches!(character, '\t' | '\n' | '\r')
}

fn is_a_word_alone(character: char) -> bool {
    character.is_ascii_punctuation()
        || !character.is_ascii() && (character.is_punctuation() || is_ideograph(character))
}

impl WordPiece {
    pub fn new(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let lowers = metadata.flag("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
        let unknown = vocab.find(b"[UNK]").or(vocab.ids().find(|token| vocab.kind(*token) == Kind::Unknown));
        Ok(Self {
            lowers,
            strips_accents: metadata.flag("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowers),
            unknown: unknown.ok_or_else(|| invalid!("the WordPiece vocabulary has no unknown token"))?,
        })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, out: &mut Sink) {
        let kept = text.chars().filter(|character| !is_dropped(*character));
        match self.strips_accents {
            true => self.encode_clean(
                vocab,
                kept.nfd().filter(|mark| mark.is_ascii() || !mark.is_mark_nonspacing()),
                out,
            ),
            false => self.encode_clean(vocab, kept, out),
        }
    }

    fn encode_clean(&self, vocab: &Vocab, text: impl Iterator<Item = char>, out: &mut Sink) {
        let (mut word, mut length) = (String::from(WORD_START), 0);
        let mut is_complete = false;
        for character in text.chain([' ']) {
            let is_alone = is_a_word_alone(character);
            if length > 0 && (is_complete || is_alone || character.is_whitespace()) {
                if !out.admits(1) {
                    return;
                }
                self.encode_word(vocab, (length <= MAX_WORD_CHARS).then_some(&word), &mut out.tokens);
                word.truncate(WORD_START.len_utf8());
                length = 0;
            }
            is_complete = is_alone;
            if !character.is_whitespace() && length <= MAX_WORD_CHARS {
                if self.lowers {
                    word.extend(character.to_lowercase())
                } else {
                    word.push(character)
                }
                length += 1;
            }
        }
    }

    /// A word with any part that no token spells is unknown as a whole.
    fn encode_word(&self, vocab: &Vocab, word: Option<&str>, tokens: &mut Vec<TokenId>) {
        let (start, Some(mut rest)) = (tokens.len(), word) else { return tokens.push(self.unknown) };
        while !rest.is_empty() {
            let Some((length, token)) = vocab.prefixes_of(rest).last() else {
                tokens.truncate(start);
                return tokens.push(self.unknown);
            };
            tokens.push(token);
            rest = &rest[length..];
        }
    }
}
