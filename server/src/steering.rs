//! What narrows the tokens that a choice may generate next: its grammar, and its budget for thinking.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use plateau_models::TokenId;
use plateau_models::chat::Reader;

use super::budget::Lease;
use super::error::ApiError;
use super::grammar::{Constraint, STACK_BYTES};
use plateau_engine::RequestId;

/// A request's next mask, or why it has none. The outer error is a panic.
pub(super) type MaskOutcome = (RequestId, thread::Result<Result<Box<[u32]>, ApiError>>);

/// Follows one choice's grammar on a thread of its own, so that a slow mask keeps no other choice waiting. The thread
/// ends after this is dropped.
pub(super) struct MaskThread(mpsc::Sender<TokenId>);

impl MaskThread {
    /// `place` is the choice's place in the queue. The thread keeps it while it works, which bounds their number.
    pub fn start(
        id: RequestId,
        grammar: Arc<Constraint>,
        lease: Arc<Lease>,
        place: &Arc<impl Send + Sync + 'static>,
        outcomes: mpsc::Sender<MaskOutcome>,
    ) -> Result<Self, ApiError> {
        let (sender, tokens) = mpsc::channel();
        let place = Arc::downgrade(place);
        let follow = move || {
            let mut own = None;
            for token in tokens {
                let working = place.upgrade();
                let advance = || {
                    let own = match &mut own {
                        Some(own) => own,
                        None => own.insert(grammar.fork(&lease)?),
                    };
                    own.advance(token, &lease)
                };
                let outcome = catch_unwind(AssertUnwindSafe(advance));
                drop(working);
                let _unless_the_engine_has_stopped = outcomes.send((id, outcome));
            }
        };
        let thread = thread::Builder::new().name("plateau-mask".into()).stack_size(STACK_BYTES);
        thread.spawn(follow).map(|_| Self(sender)).map_err(|_| ApiError::internal())
    }

    /// Asks for the mask after this token.
    pub fn advance(&self, token: TokenId) {
        let _unless_it_has_panicked = self.0.send(token);
    }
}

/// Ends a model's thinking after so many tokens, by allowing it nothing but the mark that closes it.
pub(super) struct ThinkingBudget {
    reader: Reader,
    tokens_left: usize,
    closing: Arc<[TokenId]>,
    /// The place in `closing` of the token that is due, once thinking is being closed.
    due: Option<usize>,
    has_answer: bool,
}

impl ThinkingBudget {
    pub fn new(reader: Reader, tokens: usize, closing: Arc<[TokenId]>) -> Self {
        Self { reader, tokens_left: tokens, closing, due: None, has_answer: false }
    }

    /// Takes a token that was generated, and the text that it has made certain.
    pub fn add(&mut self, token: TokenId, text: &str) {
        if self.has_answer {
            return;
        }
        self.tokens_left = self.tokens_left.saturating_sub(self.reader.is_thinking().into());
        let has_pieces = !self.reader.push(text).is_empty();
        self.has_answer = has_pieces && !self.reader.is_thinking() && self.due.is_none();
        self.due = match self.due {
            Some(index) if self.closing[index] == token => {
                Some(index + 1).filter(|next| *next < self.closing.len())
            }
            // With no text, it may be in the middle of a character.
            _ => (self.tokens_left == 0 && self.reader.is_thinking() && !text.is_empty()).then_some(0),
        };
    }

    /// Leaves only the token that is due, if `mask` has it.
    pub fn narrow(&self, mask: &mut [u32]) {
        let Some(token) = self.due.map(|index| self.closing[index].index()) else { return };
        let own = mask[token / 32] & 1 << (token % 32);
        if own != 0 {
            mask.fill(0);
            mask[token / 32] = own;
        }
    }
}
