//! How a subject is driven. A workload is a pure function from a round and an index to a request, so
//! any round can be run again exactly, and making one allocates nothing.

pub(crate) mod drive;

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use fastrand::Rng;
use serde::Serialize;

use crate::Setup;
use crate::named::named_enum;
use crate::trace::table::mix;

/// Rounds that ascending lengths take to reach their top: a warm-up and two judged ones.
const CLIMB_ROUNDS: usize = 3;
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
    /// Prompts to use in turn instead of random ones.
    #[serde(skip)]
    pub prompts: Option<Arc<[Vec<u32>]>>,
}

/// Which requests a round has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Round {
    /// The n-th round of new inputs.
    New(usize),
    /// The same again, without prefix reuse.
    Repeat(usize),
    /// Every slot busy with the largest request of the rounds up to the n-th.
    Largest(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cancel {
    Prefilling,
    Queued,
    Decoding,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Job {
    pub prompt_len: usize,
    pub gen_len: usize,
    pub cancel: Option<Cancel>,
    /// Its place among all the requests of the workload.
    pub number: usize,
    /// The seed and the length of a start that it shares with others.
    prefix: (u64, usize),
    seed: u64,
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

    /// More steps than a round usually takes, to size its record by.
    pub(crate) fn steps_per_round(&self) -> usize {
        let chunk = self.step_tokens().unwrap_or(64);
        self.requests.saturating_mul(self.gen_len + self.longest_prompt().div_ceil(chunk))
    }

    /// The most tokens in one request.
    pub fn longest(&self) -> usize {
        self.longest_prompt() + self.gen_len
    }

    fn longest_prompt(&self) -> usize {
        let max = self.prompt_len.max;
        match self.pattern {
            Pattern::Lengths => (max + DISTINCT_LENGTHS)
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
            Pattern::Lengths => Some(self.longest().max(usual)),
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
        match self.pattern {
            Pattern::Lengths => (self.longest_prompt() - self.prompt_len.min + 1) / self.requests,
            _ => usize::MAX,
        }
    }

    pub(crate) fn jobs(&self, round: Round) -> impl Iterator<Item = Job> {
        let count = if matches!(round, Round::Largest(_)) { self.parallel } else { self.requests };
        (0..count).map(move |index| match round {
            Round::New(number) | Round::Repeat(number) => self.job(number, index),
            Round::Largest(last) => self.largest(last, index),
        })
    }

    fn job(&self, round: usize, index: usize) -> Job {
        let Lengths { min, max } = self.prompt_len;
        let number = round * self.requests + index;
        let mut rng = Rng::with_seed(mix(mix(1, self.seed), number as u64));
        let prompt_len = rng.usize(min..=max);
        let mut job = Job {
            prompt_len,
            gen_len: self.gen_len,
            cancel: None,
            number,
            prefix: (0, 0),
            seed: rng.u64(..),
        };
        match self.pattern {
            Pattern::Steady | Pattern::Reload => {}
            Pattern::Lengths => job.prompt_len = min + number % (self.longest_prompt() - min + 1),
            Pattern::Ascending => {
                let climb = CLIMB_ROUNDS * self.requests;
                job.prompt_len = (max * (number % climb + 1)).div_ceil(climb);
            }
            Pattern::Tiny => {
                (job.prompt_len, job.gen_len) =
                    (rng.usize(1..=max.min(4)), rng.usize(1..=self.gen_len.min(2)))
            }
            Pattern::Cancels => {
                job.cancel = [Cancel::Prefilling, Cancel::Queued, Cancel::Decoding].get(number % 4).copied()
            }
            Pattern::FullPool => job.gen_len = rng.usize(self.gen_len.div_ceil(2)..=self.gen_len),
            Pattern::SharedPrefix => job.prefix = (self.seed, min - min / 16),
            Pattern::Documents => {
                // Even rounds go through as many documents as the pool holds, and odd ones twice as many.

                let document = index % (self.documents() << (round % 2));
                job.prefix = (mix(self.seed, document as u64 + 1), min - min / 32);
            }
        }
        if let Some(prompts) = &self.prompts {
            job.prompt_len = prompts[number % prompts.len()].len();
        }
        job
    }

    fn largest(&self, last_round: usize, index: usize) -> Job {
        let mut job =
            Job { gen_len: self.gen_len, cancel: None, prefix: (0, 0), ..self.job(last_round, index) };
        job.seed = !job.seed;
        job.prompt_len = match self.pattern {
            Pattern::Lengths => {
                (self.prompt_len.min + (last_round + 1) * self.requests).min(self.longest_prompt())
            }
            Pattern::Tiny => self.prompt_len.max.min(4),
            _ => self.prompt_len.max,
        };
        if let Some(prompts) = &self.prompts {
            job.number = (0..prompts.len()).max_by_key(|number| prompts[*number].len()).unwrap_or(0);
        }
        job
    }

    /// Replaces the contents of `prompt` with the job's tokens.
    pub(crate) fn write_prompt(&self, job: &Job, prompt: &mut Vec<u32>) {
        prompt.clear();
        if let Some(prompts) = &self.prompts {
            return prompt.extend(&prompts[job.number % prompts.len()]);
        }
        for (seed, end) in [job.prefix, (job.seed, job.prompt_len)] {
            let mut rng = Rng::with_seed(seed);
            prompt.resize_with(end, || rng.u32(..self.vocab));
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} × ({} + {}) tokens", self.pattern, self.parallel, self.prompt_len, self.gen_len)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn prompts(workload: &Workload, round: Round) -> Vec<Vec<u32>> {
        let prompt = |job| {
            let mut prompt = Vec::new();
            workload.write_prompt(&job, &mut prompt);
            prompt
        };
        workload.jobs(round).map(prompt).collect()
    }

    #[test]
    fn rounds_repeat_exactly_and_none_exceeds_the_largest() {
        let asked = Workload::new(1000, 4096);
        for workload in asked.brief_others().iter().chain([&asked]) {
            let largest = workload.jobs(Round::Largest(20)).next().unwrap();
            assert!(largest.prompt_len + largest.gen_len <= workload.longest());
            for round in 0..=20 {
                assert_eq!(prompts(workload, Round::New(round)), prompts(workload, Round::Repeat(round)));
                assert_ne!(prompts(workload, Round::New(round)), prompts(workload, Round::New(round + 1)));
                assert!(
                    workload
                        .jobs(Round::New(round))
                        .all(|job| (1..=largest.prompt_len).contains(&job.prompt_len))
                );
            }
        }
    }

    #[test]
    fn lengths_never_repeat_while_rounds_are_new() {
        let workload = Workload { pattern: Pattern::Lengths, ..Workload::new(1000, 1000) };
        let jobs = (0..workload.new_rounds()).flat_map(|round| workload.jobs(Round::New(round)));
        let lengths: HashSet<usize> = jobs.map(|job| job.prompt_len).collect();
        assert_eq!(lengths.len(), 680);
        assert!(lengths.iter().all(|length| length + 64 <= 1000));
    }
}
