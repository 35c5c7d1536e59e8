//! What goes into the engine, and what comes out.

use plateau_models::TokenId;

use crate::error::{Error, Result};
use crate::pooling::Pooling;
use crate::sampler::Sampling;

pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Debug, Clone)]
pub struct Request {
    pub prompt: Vec<TokenId>,
    /// At least 1.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Generation ends before the first of these, which is not part of the text. They may spell control tokens.
    pub stop: Vec<String>,
    /// Goes on past end tokens.
    pub ignore_end: bool,
    /// Whether blocks are shared with requests that start the same way. It changes no result.
    pub reuse_prefix: bool,
    /// Only requests of the same scope share blocks. Its top bit does not count.
    pub cache_scope: u64,
    /// Also gives an event, with logits, for every prompt token after the first.
    pub score_prompt: bool,
    /// The tokens that may come next: token `t` is bit `t % 32` of word `t / 32`.
    /// [`Engine::allow`](crate::Engine::allow) changes it between steps.
    pub mask: Option<Box<[u32]>>,
    /// Control tokens whose names are part of the text, as the marks around a tool call must be.
    pub spelled: Vec<TokenId>,
    /// Asks for the prompt's embedding, in [`Step::embeddings`](crate::Step::embeddings), and for no event.
    pub embed: Option<Pooling>,
    /// Where the second text begins, if the prompt is a pair for a cross-encoder.
    pub second_text_start: Option<usize>,
}

impl Request {
    /// A greedy request.
    pub fn new(prompt: Vec<TokenId>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            sampling: Sampling::default(),
            stop: Vec::new(),
            ignore_end: false,
            reuse_prefix: true,
            cache_scope: 0,
            score_prompt: false,
            mask: None,
            spelled: Vec::new(),
            embed: None,
            second_text_start: None,
        }
    }

    /// What [`Engine::submit`](crate::Engine::submit) checks besides the lengths, for a vocabulary of `vocab` tokens.
    pub fn check(&self, vocab: usize) -> Result<()> {
        let refuse = |field, problem: String| Err(Error::Request { field, problem });
        check_prompt(&self.prompt, vocab)?;
        if self.max_tokens == 0 {
            return refuse("max_tokens", "must be at least 1".into());
        }
        if self.stop.len() > MAX_STOP_STRINGS || self.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return refuse(
                "stop",
                format!("takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"),
            );
        }
        if self.mask.as_ref().is_some_and(|mask| mask.len() < vocab.div_ceil(32)) {
            return refuse("mask", format!("must have a bit for each of {vocab} tokens"));
        }
        self.sampling.check(vocab)
    }
}

/// Checks that a prompt has tokens, and only those of the vocabulary.
pub fn check_prompt(prompt: &[TokenId], vocab: usize) -> Result<()> {
    let problem = match prompt.iter().find(|token| token.index() >= vocab) {
        Some(token) => format!("has the token {}, but the vocabulary has {vocab}", token.0),
        None if prompt.is_empty() => "has no tokens".into(),
        None => return Ok(()),
    };
    Err(Error::Request { field: "prompt", problem })
}

/// Checks that a prompt and its output fit a model's context. The last token generated takes no position.
pub fn check_context(prompt: usize, output: usize, context: usize) -> Result<()> {
    match prompt.saturating_add(output.saturating_sub(1)) <= context {
        true => Ok(()),
        false => Err(Error::BeyondContext { prompt, output, context }),
    }
}

/// Why a request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    StopString,
    Length,
}

/// One token of one request.
#[derive(Debug, Clone, Copy)]
pub struct Event<'a> {
    pub request: RequestId,
    pub token: TokenId,
    /// False for a token of the prompt; see [`Request::score_prompt`].
    pub generated: bool,
    /// The logits that the token follows from, before any penalty or bias.
    pub logits: &'a [f32],
    /// Text that is now certain: whole characters, and nothing that could still become a stop string.
    pub text: &'a str,
    /// Set on a request's last event. Its blocks have been returned by then.
    pub finish: Option<Finish>,
    /// Which of the request's stop strings ended it.
    pub stop_index: Option<usize>,
    /// How many tokens of the prompt came from the prefix cache.
    pub cached_tokens: usize,
}

impl Event<'_> {
    /// Subtract this from a logit to get a natural log-probability.
    pub fn log_normaliser(&self) -> f32 {
        let top = self.logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        top + self.logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln() as f32
    }

    /// The `count` likeliest tokens and their logits, likeliest first.
    pub fn likeliest(&self, count: usize) -> Vec<(TokenId, f32)> {
        let mut best: Vec<(TokenId, f32)> = Vec::with_capacity(count + 1);
        for (token, &logit) in (0..).map(TokenId).zip(self.logits) {
            if best.len() < count || best.last().is_some_and(|last| logit > last.1) {
                best.insert(best.partition_point(|other| other.1 >= logit), (token, logit));
                best.truncate(count);
            }
        }
        best
    }
}
