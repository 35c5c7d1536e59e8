//! What the server counts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::answer::{Times, TokenEvent, Update};
use plateau_engine::{Counters, Finish, Step};

const SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
const TOKENS: &[f64] = &[1.0, 5.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5];

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Histogram<const OF_TOKENS: bool = false> {
    /// Each counts everything up to its bound.
    buckets: [u64; SECONDS.len()],
    pub count: u64,
    pub sum: f64,
}

impl<const OF_TOKENS: bool> Histogram<OF_TOKENS> {
    const BOUNDS: &[f64] = if OF_TOKENS { TOKENS } else { SECONDS };

    fn observe(&mut self, value: f64) {
        self.buckets
            .iter_mut()
            .zip(Self::BOUNDS)
            .for_each(|(count, bound)| *count += u64::from(value <= *bound));
        (self.count, self.sum) = (self.count + 1, self.sum + value);
    }

    pub fn buckets(&self) -> impl Iterator<Item = (String, u64)> {
        Self::BOUNDS.iter().map(f64::to_string).zip(self.buckets).chain([("+Inf".into(), self.count)])
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Metrics {
    pub counters: Counters,
    pub by_status: BTreeMap<u16, u64>,
    pub cancelled: u64,
    /// Sequences that ended by themselves, and at their limit.
    pub stopped: u64,
    pub cut_short: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub longest_sequence: usize,
    pub steps: u64,
    /// The sum over steps of the sequences that ran.
    pub sequence_steps: u64,
    /// The time of steps, divided between prompts and decoding by their rows.
    pub prefill_seconds: f64,
    pub decode_seconds: f64,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub queue_time: Histogram,
    pub prompt_time: Histogram,
    pub generation_time: Histogram,
    pub running_time: Histogram,
    pub duration: Histogram,
    pub prompt_lengths: Histogram<true>,
    pub answer_lengths: Histogram<true>,
}

#[derive(Clone, Default)]
pub(super) struct SharedMetrics(Arc<Mutex<Metrics>>);

impl SharedMetrics {
    /// Requests are still counted after a panic in the engine's thread.
    pub fn lock(&self) -> MutexGuard<'_, Metrics> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Metrics {
    pub fn step(&mut self, step: &Step, time: Duration) {
        let rows = step.prefill_tokens + step.decode_tokens;
        if rows > 0 {
            let share = |tokens: usize| time.as_secs_f64() * tokens as f64 / rows as f64;
            self.prefill_seconds += share(step.prefill_tokens);
            self.decode_seconds += share(step.decode_tokens);
            self.prompt_tokens += step.prefill_tokens as u64;
            self.drafted_tokens += step.drafted_tokens as u64;
            self.accepted_tokens += step.accepted_tokens as u64;
            self.steps += 1;
            self.sequence_steps += step.sequences as u64;
        }
    }

    /// `gap` is the time since the sequence's last token, and `age` that since it was queued.
    pub fn token(&mut self, gap: Option<Duration>, age: Duration, cached_tokens: usize) {
        self.generated_tokens += 1;
        if let Some(gap) = gap {
            self.between_tokens.observe(gap.as_secs_f64());
        } else {
            self.cached_tokens += cached_tokens as u64;
            self.first_token.observe(age.as_secs_f64());
        }
    }

    pub fn end(&mut self, last: &Update, prompt_tokens: usize, generated_tokens: usize) {
        let Times { queue, prompt, generation } = last.times;
        for (histogram, time) in [
            (&mut self.queue_time, queue),
            (&mut self.prompt_time, prompt),
            (&mut self.generation_time, generation),
            (&mut self.running_time, prompt + generation),
            (&mut self.duration, queue + prompt + generation),
        ] {
            histogram.observe(time.as_secs_f64());
        }
        self.prompt_lengths.observe(prompt_tokens as f64);
        self.answer_lengths.observe(generated_tokens as f64);
        self.longest_sequence = self.longest_sequence.max(prompt_tokens + generated_tokens);
        match last.token_event {
            TokenEvent::Generated { end: Some(end), .. } if end.finish == Finish::Length => {
                self.cut_short += 1
            }
            _ => self.stopped += 1,
        }
    }
}
