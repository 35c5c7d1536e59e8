//! Constrained output, through llguidance. It allocates, so it runs apart from the engine's steps and hands over masks.

mod calls;
mod constraint;
mod gbnf;
mod lark;
mod schema;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread;

pub use calls::Calls;
pub use constraint::Constraint;
pub use lark::{Format, Language, Shape, Source};
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory};
use plateau_models::{TokenId, Tokenizer};
pub use schema::Schema;

use super::budget::Lease;
use super::error::ApiError;
use super::heap::Heap;

/// llguidance works by recursion. Only the pages of a stack that are used become resident.
pub const STACK_BYTES: usize = 64 << 20;
/// llguidance's bound on the regular expressions that it builds. A few lines can ask for any number, so the
/// first try has little, and costs a usual grammar little.
const FUELS: [u64; 2] = [5_000, 200_000];
const BYTES_PER_FUEL: usize = 150;
const MAX_SYMBOLS: usize = 50_000;

pub struct Grammars {
    /// Or why this vocabulary cannot be constrained.
    factory: Result<ParserFactory, String>,
    heap: Heap,
}

impl Grammars {
    /// `marks` count as their text. No other control token can be part of a constrained answer.
    pub fn new(tokenizer: &Tokenizer, marks: &[TokenId], heap: Heap) -> Self {
        Self { factory: factory(tokenizer, marks), heap }
    }

    pub fn compile(&self, source: &Source, lease: &Lease) -> Result<Constraint, ApiError> {
        let factory = self.factory.as_ref().map_err(|cause| unusable(source.field, cause))?;
        let with_fuel = |fuel: u64| {
            let working_bytes = source.compiling_bytes + fuel as usize * BYTES_PER_FUEL;
            lease.take(working_bytes).map_err(|refusal| refusal.blaming(source.field))?;
            let compiled = on_own_stack(|| {
                Constraint::start(source.field, self.heap, || matcher(factory, &source.lark, fuel))
            });
            lease.give_back(working_bytes);
            compiled
        };
        let constraint = with_fuel(FUELS[0])?.or_else(|_| with_fuel(FUELS[1])?)?;
        lease.take(constraint.bytes).map(|()| constraint)
    }
}

/// The stack goes back to the system with the thread.
fn on_own_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, ApiError> {
    let thread = thread::Builder::new().stack_size(STACK_BYTES);
    thread::scope(|scope| thread.spawn_scoped(scope, work).ok()?.join().ok()).ok_or_else(ApiError::internal)
}

fn matcher(factory: &ParserFactory, lark: &str, fuel: u64) -> Matcher {
    let limits = ParserLimits {
        initial_lexer_fuel: fuel,
        max_grammar_size: MAX_SYMBOLS,
        // They would quote the answer so far.
        verbose_errors: false,
        ..ParserLimits::default()
    };
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.into()));
    let parser =
        || factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits);
    Matcher::new(catch_unwind(AssertUnwindSafe(parser)))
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
    catch_unwind(build).map_err(|cause| cause.to_string())
}

/// llguidance's message, without the places in a grammar that the client never wrote.
fn unusable(field: &'static str, cause: impl ToString) -> ApiError {
    let cause = (cause.to_string().replace("NoExtensionBias", "no token can come next")).replace(
        ". Enable 'coerce_one_of' option to approximate oneOf with anyOf",
        " where branches may overlap; use anyOf",
    );
    let line = cause.lines().next().unwrap_or_default();
    let words =
        line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, words)| words);
    let words = if words.contains("Current row has") {
        "too much can come next, as with over 500 optional properties"
    } else {
        words
    };
    ApiError::field(
        field,
        format!("cannot be used: {}", words.trim_start_matches("failed to compile JSON schema: ")),
    )
}
