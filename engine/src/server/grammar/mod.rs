//! Constrained output, through llguidance. It allocates, so it runs between the engine's steps and hands over masks.

mod gbnf;
mod lark;
mod schema;

use std::sync::{Arc, Mutex};

pub use lark::{Calls, Format, Language, Shape};
use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use plateau_models::{TokenId, Tokenizer};

use super::budget::Lease;
use super::error::ApiError;
use super::heap::Heap;

const MAX_SYMBOLS: usize = 100_000;

pub struct Grammars {
    /// Or why this vocabulary cannot be constrained.
    factory: Result<Mutex<ParserFactory>, String>,
    heap: Heap,
}

/// A grammar's state within one answer. Clones share their lexer.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    field: &'static str,
    heap: Heap,
    pub first_mask: Box<[u32]>,
    /// The heap that compiling left.
    pub bytes: usize,
    /// What has been paid for and freed since.
    credit: i64,
}

impl Grammars {
    /// `marks` count as their text. No other control token can be part of a constrained answer.
    pub fn new(tokenizer: &Tokenizer, marks: &[TokenId], heap: Heap) -> Self {
        Self { factory: factory(tokenizer, marks).map(Mutex::new), heap }
    }

    pub fn compile(&self, shape: Shape, lease: &Lease) -> Result<Option<Constraint>, ApiError> {
        let Some((field, lark)) = shape.into_lark(lease)? else { return Ok(None) };
        let factory =
            self.factory.as_ref().map_err(|cause| unusable(field, cause))?.lock().expect("panics are caught");
        lease.check()?;
        let (compiled, bytes) = self.heap.weigh(|| {
            let parser = std::panic::AssertUnwindSafe(|| {
                factory.create_parser(TopLevelGrammar::from_lark(lark.clone()))
            });
            let mut matcher = Matcher::new(llguidance::panic_utils::catch_unwind(parser));
            matcher.compute_mask_or_eos().map(|mask| (matcher, mask.as_slice().into()))
        });
        let (matcher, first_mask) = compiled.map_err(|cause| unusable(field, cause))?;
        let bytes = bytes.max(0) as usize;
        lease.take(bytes)?;
        Ok(Some(Constraint { matcher, field, heap: self.heap, first_mask, bytes, credit: 0 }))
    }
}

fn factory(tokenizer: &Tokenizer, marks: &[TokenId]) -> Result<ParserFactory, String> {
    let ends: Vec<u32> = tokenizer.ends().iter().map(|end| end.0).collect();
    let first_end = *ends.first().ok_or("this model has no end token")?;
    let text = |token: TokenId| match tokenizer.piece(token) {
        _ if marks.contains(&token) => tokenizer.spelling(token).into(),
        _ if ends.contains(&token.0) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.spelling(token)].concat()
        }
        // llguidance would take it for a control token, and it is part of no character.
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        piece => piece.into(),
    };
    let texts: Vec<Vec<u8>> = (0..tokenizer.len() as u32).map(TokenId).map(text).collect();
    let build = || {
        let trie =
            TokTrie::from(&TokRxInfo::new(texts.len() as u32, first_end), &texts).with_eos_tokens(&ends);
        ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
    };
    let mut factory = llguidance::panic_utils::catch_unwind(build).map_err(|cause| cause.to_string())?;
    // Verbose errors would quote the answer so far.
    *factory.quiet().limits_mut() =
        ParserLimits { max_grammar_size: MAX_SYMBOLS, verbose_errors: false, ..ParserLimits::default() };
    Ok(factory)
}

/// llguidance's message, without the places in a grammar that the client never wrote.
fn unusable(field: &'static str, cause: impl ToString) -> ApiError {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let words =
        line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, words)| words);
    ApiError::field(
        field,
        format!("cannot be used: {}", words.trim_start_matches("failed to compile JSON schema: ")),
    )
}

impl Constraint {
    /// A copy for one more choice, paid for.
    pub fn fork(&self, lease: &Lease) -> Result<Self, ApiError> {
        let (mut fork, bytes) = self.heap.weigh(|| self.clone());
        fork.pay(bytes, lease).map(|()| fork)
    }

    /// Takes the token that was generated, and lends `allow` the mask for the next.
    pub fn advance(
        &mut self,
        token: TokenId,
        lease: &Lease,
        allow: impl FnOnce(&[u32]),
    ) -> Result<(), ApiError> {
        let (outcome, bytes) = self.heap.weigh(|| {
            let mask = self.matcher.consume_token(token.0).and_then(|()| self.matcher.compute_mask_or_eos());
            mask.map(|mask| allow(mask.as_slice()))
        });
        outcome.map_err(|cause| unusable(self.field, cause))?;
        self.pay(bytes, lease)
    }

    fn pay(&mut self, bytes: i64, lease: &Lease) -> Result<(), ApiError> {
        let owed = (bytes - self.credit).max(0);
        self.credit += owed - bytes;
        lease.spend(owed as usize)
    }
}
