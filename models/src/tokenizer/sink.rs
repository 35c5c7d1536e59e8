//! Where tokens go while a text is encoded, and the caller's chance to stop that.

use super::TokenId;

/// Merging keeps, for each symbol, itself, its links and up to three candidates in a heap.
const BYTES_PER_SYMBOL: usize = 160;

/// How far encoding has come, reported before each word.
#[derive(Debug, Clone, Copy)]
pub struct Progress {
    /// Tokens so far.
    pub tokens: usize,
    /// The most heap that encoding will hold until this word is done.
    pub heap_bytes: usize,
}

pub(super) struct Sink<'a> {
    pub tokens: Vec<TokenId>,
    go_on: &'a mut dyn FnMut(Progress) -> bool,
    pub is_stopped: bool,
}

impl<'a> Sink<'a> {
    pub fn new(go_on: &'a mut dyn FnMut(Progress) -> bool) -> Self {
        Self { tokens: Vec::new(), go_on, is_stopped: false }
    }

    /// Whether to encode a word that starts as this many symbols. After one refusal, none is.
    pub fn admits(&mut self, symbols: usize) -> bool {
        let tokens = self.tokens.len();
        // A vector may be half empty.
        let heap_bytes = 2 * tokens * size_of::<TokenId>() + symbols * BYTES_PER_SYMBOL;
        self.is_stopped = self.is_stopped || !(self.go_on)(Progress { tokens, heap_bytes });
        !self.is_stopped
    }
}
