//! The pattern of a load, its sizes, and the room that it needs.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use plateau_tracer::mix;
use serde::Serialize;

use crate::named::named_enum;
use crate::subject::Setup;

/// How far lengths that never repeat may go above their start.
const DISTINCT_LENGTHS: usize = 1024;

named_enum! {
    pub enum Pattern {
        /// Lengths that never repeat.
        Lengths = "lengths",
        /// Lengths that climb to the longest over three rounds.
        Ascending = "ascending",
        /// Many requests of a few tokens.
        Tiny = "tiny",
        /// Requests cancelled while queued, prefilling and decoding.
        Cancels = "cancels",
        /// Staggered ends in a KV pool that is too small for them all.
        FullPool = "full-pool",
        /// Prompts that start the same way.
        SharedPrefix = "shared-prefix",
        /// The model is dropped and loaded again before each round.
        Reload = "reload",
        /// Distinct prompts of the lengths asked for.
        Steady = "steady",
        /// Many long documents, each asked about repeatedly: enough to fill the prefix cache, then twice that.
        Documents = "documents",
        /// Steady, tiny, cancelled and shared-prefix requests, shuffled together.
        Mixed = "mixed",
    }
}

/// A prompt length, or a range of them: `2000` or `1500..2000`, both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Lengths {
    pub min: usize,
    pub max: usize,
}

impl From<RangeInclusive<usize>> for Lengths {
    fn from(range: RangeInclusive<usize>) -> Self {
        Self { min: *range.start(), max: *range.end() }
    }
}

impl FromStr for Lengths {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (min, max) = text.split_once("..").unwrap_or((text, text));
        match (min.trim().parse::<u32>(), max.trim_start_matches('=').trim().parse::<u32>()) {
            (Ok(min @ 1..), Ok(max)) if min <= max => Ok((min as usize..=max as usize).into()),
            _ => Err("expected a number of tokens from 1 up, or a range such as 1500..2000"),
        }
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.min == self.max { write!(f, "{}", self.min) } else { write!(f, "{}..{}", self.min, self.max) }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Workload {
    pub pattern: Pattern,
    pub parallel: usize,
    /// Requests in a round. New ones join as others end.
    pub requests: usize,
    pub prompt_len: Lengths,
    pub gen_len: usize,
    /// The KV pool in tokens, if not what the load needs.
    pub pool_tokens: Option<usize>,
    pub seed: u64,
    /// Prompts are drawn from the tokens below this.
    #[serde(skip)]
    pub vocab: u32,
    /// The most tokens that the model takes in one request.
    #[serde(skip)]
    pub context: usize,
    /// Prompts to use in turn instead of random ones. Each time round after the first, they start differently.
    #[serde(skip)]
    pub prompts: Option<Arc<[Vec<u32>]>>,
    #[doc(hidden)]
    #[serde(skip)]
    pub is_lengthened: bool,
}

impl Workload {
    /// Four sequences of 256 + 64 tokens, for a model with this vocabulary and context.
    pub fn new(vocab: u32, context: usize) -> Self {
        let (prompt_len, pattern) = ((256..=256).into(), Pattern::Steady);
        Self {
            pattern,
            parallel: 4,
            requests: 4,
            prompt_len,
            gen_len: 64,
            pool_tokens: None,
            seed: 0,
            vocab,
            context,
            prompts: None,
            is_lengthened: false,
        }
    }

    /// A version of each other pattern that costs a hundred or two tokens a round, cheapest first.
    pub(crate) fn brief_others(&self) -> Vec<Self> {
        let brief = [
            (Pattern::Lengths, 2, 4, 3..=3, 4),
            (Pattern::Ascending, 2, 4, 48..=48, 4),
            (Pattern::Tiny, 4, 16, 1..=4, 2),
            (Pattern::Cancels, 2, 4, 34..=40, 4),
            (Pattern::FullPool, 3, 3, 58..=63, 8),
            (Pattern::SharedPrefix, 2, 3, 68..=72, 2),
            (Pattern::Reload, 2, 2, 12..=12, 2),
        ];
        let workloads = brief.into_iter().map(|(pattern, parallel, requests, lengths, gen_len)| Self {
            pattern,
            parallel,
            requests,
            prompt_len: lengths.into(),
            gen_len,
            pool_tokens: None,
            prompts: None,
            is_lengthened: false,
            seed: mix(self.seed, pattern as u64 + 1),
            ..*self
        });
        workloads.filter(|other| other.pattern != self.pattern && other.longest() <= self.context).collect()
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { parallel, requests, gen_len, prompt_len: Lengths { min, max }, context, .. } = *self;
        if [parallel, requests, gen_len, min, self.vocab as usize].contains(&0) || min > max {
            return Err(
                "a workload needs at least one sequence, request, prompt token, output token and word".into(),
            );
        }
        let limit =
            [(context, "the model's context"), (self.pool_tokens.unwrap_or(usize::MAX), "the KV pool")];
        match limit.into_iter().find(|(tokens, _)| max + gen_len - 1 > *tokens) {
            Some((tokens, what)) => Err(format!(
                "a prompt of {max} tokens and {gen_len} more to generate exceed {what} of {tokens}"
            )),
            None => Ok(()),
        }
    }

    /// The same load, as it is run to settle growth. A file's prompts then get a token longer each time
    /// round, or a cache that is keyed by length would seem full once it had seen them all.
    pub(crate) fn ever_new(&self) -> Self {
        Self { is_lengthened: self.prompts.is_some(), ..self.clone() }
    }

    /// More steps than a round usually takes, to size its record by.
    pub(crate) fn steps_per_round(&self) -> usize {
        let chunk = self.step_tokens().unwrap_or(64);
        self.requests.saturating_mul(self.gen_len + self.longest_prompt().div_ceil(chunk))
    }

    /// The most tokens in one request.
    pub fn longest(&self) -> usize {
        self.longest_prompt() + self.gen_len
    }

    fn has_growing_lengths(&self) -> bool {
        self.pattern == Pattern::Lengths || self.is_lengthened
    }

    pub(super) fn longest_prompt(&self) -> usize {
        let max = self.prompt_len.max;
        match self.pattern {
            _ if self.has_growing_lengths() => (max + DISTINCT_LENGTHS)
                .min(self.context.min(self.pool_tokens.unwrap_or(usize::MAX)).saturating_sub(self.gen_len))
                .max(max),
            _ => max,
        }
    }

    /// The KV pool in tokens, where it should be less than every slot at its longest.
    pub fn pool(&self) -> Option<usize> {
        let usual = self.parallel.saturating_mul(self.prompt_len.max + self.gen_len);
        self.pool_tokens.or(match self.pattern {
            Pattern::FullPool => Some(self.longest().max(usual / 4 * 3)),
            _ if self.has_growing_lengths() => Some(self.longest().max(usual)),
            _ => None,
        })
    }

    pub(crate) fn setup<'a>(&self, stage: &'a mut dyn FnMut(&'static str)) -> Setup<'a> {
        Setup {
            sequences: self.parallel,
            longest: self.longest(),
            pool_tokens: self.pool(),
            step_tokens: self.step_tokens(),
            stage,
        }
    }

    fn step_tokens(&self) -> Option<usize> {
        (self.pattern == Pattern::Cancels).then(|| (self.prompt_len.min / 2).clamp(1, 240))
    }

    /// How many documents the KV pool holds, if its blocks are of up to 64 tokens.
    pub(crate) fn documents(&self) -> usize {
        self.pool_tokens.map_or(self.parallel, |tokens| (tokens / self.longest().next_multiple_of(64)).max(1))
    }

    /// How many rounds it takes before inputs come round again.
    pub(crate) fn new_rounds(&self) -> usize {
        match (&self.prompts, self.pattern) {
            (Some(prompts), _) if self.is_lengthened => {
                prompts.len() * (self.longest_prompt() - self.prompt_len.max + 1) / self.requests
            }
            (None, Pattern::Lengths) => (self.longest_prompt() - self.prompt_len.min + 1) / self.requests,
            _ => usize::MAX,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} × ({} + {}) tokens", self.pattern, self.parallel, self.prompt_len, self.gen_len)
    }
}
