//! The token table, in a few flat allocations.

use super::{TokenId, roles};
use crate::error::{Result, invalid};
use crate::gguf::Metadata;

/// No published token comes near this; it bounds the buffers that hold generated text.
const MAX_TOKEN_BYTES: usize = 4096;

/// `tokenizer.ggml.token_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl Kind {
    fn from_id(id: usize) -> Self {
        let kinds = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Byte];
        kinds.into_iter().find(|kind| *kind as usize == id).unwrap_or(Self::Unused)
    }
}

/// Byte strings end to end.
pub(super) struct Strings {
    bytes: Box<[u8]>,
    bounds: Box<[u32]>,
}

impl<T: AsRef<[u8]>> FromIterator<T> for Strings {
    fn from_iter<I: IntoIterator<Item = T>>(strings: I) -> Self {
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for string in strings {
            bytes.extend_from_slice(string.as_ref());
            bounds.push(bytes.len() as u32);
        }
        Self { bytes: bytes.into(), bounds: bounds.into() }
    }
}

impl Strings {
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.bounds)
    }
}

pub(super) struct Vocab {
    texts: Strings,
    kinds: Box<[Kind]>,
    by_text: Box<[TokenId]>,
}

impl Vocab {
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let tokens = metadata.texts("tokenizer.ggml.tokens")?.filter(|tokens| !tokens.is_empty());
        let tokens =
            tokens.ok_or_else(|| invalid!("there is no tokenizer: tokenizer.ggml.tokens is missing"))?;
        if let Some(id) = tokens.iter().position(|text| text.len() > MAX_TOKEN_BYTES) {
            return Err(invalid!("token {id} is longer than the limit of {MAX_TOKEN_BYTES} bytes"));
        }
        let mut kinds: Box<[Kind]> = match metadata.counts("tokenizer.ggml.token_type")? {
            Some(ids) => ids.into_iter().map(Kind::from_id).collect(),
            None => vec![Kind::Normal; tokens.len()].into(),
        };
        if kinds.len() != tokens.len() {
            return Err(invalid!("there are {} tokens but {} token types", tokens.len(), kinds.len()));
        }
        let ends = roles::end_spellings(|text| tokens.contains(&text));
        for (kind, _) in kinds.iter_mut().zip(&tokens).filter(|(_, text)| ends.contains(text)) {
            *kind = Kind::Control;
        }
        let mut by_text: Box<[TokenId]> = (0..tokens.len() as u32).map(TokenId).collect();
        by_text.sort_unstable_by_key(|token| (tokens[token.index()], *token));
        Ok(Self { texts: tokens.into_iter().collect(), kinds, by_text })
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = TokenId> + use<> {
        (0..self.len() as u32).map(TokenId)
    }

    pub fn text(&self, token: TokenId) -> &[u8] {
        self.texts.get(token.index())
    }

    pub fn kind(&self, token: TokenId) -> Kind {
        self.kinds[token.index()]
    }

    /// The token spelled `text`: the last one, if there are several, as in llama.cpp.
    pub fn find(&self, text: &[u8]) -> Option<TokenId> {
        let after = self.by_text.partition_point(|token| self.text(*token) <= text);
        self.by_text[..after].last().copied().filter(|token| self.text(*token) == text)
    }

    /// The ordinary tokens that `text` starts with, each with its length, from the shortest up.
    pub fn prefixes_of(&self, text: &str) -> impl Iterator<Item = (usize, TokenId)> {
        let narrow = move |candidates: &mut &[TokenId], (at, character): (usize, char)| {
            let start = &text.as_bytes()[..at + character.len_utf8()];
            *candidates = &candidates[candidates.partition_point(|token| self.text(*token) < start)..];
            *candidates =
                &candidates[..candidates.partition_point(|token| self.text(*token).starts_with(start))];
            let token = *candidates.first()?;
            Some(
                (self.text(token) == start && self.kind(token) == Kind::Normal)
                    .then_some((start.len(), token)),
            )
        };
        text.char_indices().scan(&self.by_text[..], narrow).flatten()
    }

    pub fn heap_bytes(&self) -> usize {
        self.texts.heap_bytes() + size_of_val(&*self.kinds) + size_of_val(&*self.by_text)
    }
}
