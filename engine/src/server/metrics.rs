//! Counters, and their text in Prometheus's format.

use std::time::Duration;

use crate::{BLOCK_TOKENS, Counters, Event};

const BUCKETS: [f64; 12] = [0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0];

#[derive(Debug, Clone, Default)]
struct Histogram {
    /// Each counts everything up to its bound.
    buckets: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.buckets.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        (self.count, self.sum) = (self.count + 1, self.sum + seconds);
    }

    fn samples(&self) -> Vec<(String, f64)> {
        let bounds = BUCKETS.iter().map(f64::to_string).chain(["+Inf".into()]);
        let buckets = bounds
            .zip(self.buckets.iter().chain([&self.count]))
            .map(|(bound, count)| (format!("_bucket{{le=\"{bound}\"}}"), *count as f64));
        buckets.chain([("_sum".into(), self.sum), ("_count".into(), self.count as f64)]).collect()
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Metrics {
    pub counters: Counters,
    pub prompt_tokens: u64,
    pub cancelled: u64,
    pub rejected: u64,
    cached_tokens: u64,
    generated_tokens: u64,
    first_token: Histogram,
    duration: Histogram,
}

impl Metrics {
    /// `age` is the time since the request was submitted.
    pub fn token(&mut self, event: &Event, age: Duration, is_first: bool) {
        self.generated_tokens += 1;
        if is_first {
            self.cached_tokens += event.cached_tokens as u64;
            self.first_token.observe(age);
        }
        if event.finish.is_some() {
            self.duration.observe(age);
        }
    }

    pub fn to_text(&self, heap: &[(&str, u64)]) -> String {
        let Counters { running, waiting, total_blocks, free_blocks, preemptions } = self.counters;
        let one = |value: u64| vec![(String::new(), value as f64)];
        let heap = heap.iter().map(|(name, bytes)| (format!("{{stat=\"{name}\"}}"), *bytes as f64)).collect();
        let families = [
            ("prompt_tokens_total", "counter", "Prompt tokens computed.", one(self.prompt_tokens)),
            (
                "cached_tokens_total",
                "counter",
                "Prompt tokens taken from the prefix cache.",
                one(self.cached_tokens),
            ),
            ("generated_tokens_total", "counter", "Tokens generated.", one(self.generated_tokens)),
            ("requests_cancelled_total", "counter", "Sequences whose client hung up.", one(self.cancelled)),
            ("requests_rejected_total", "counter", "Requests answered with 429.", one(self.rejected)),
            (
                "preemptions_total",
                "counter",
                "Times that a sequence gave its blocks back and waited.",
                one(preemptions),
            ),
            ("requests_running", "gauge", "Sequences in the batch.", one(running as u64)),
            ("requests_waiting", "gauge", "Sequences in the queue.", one(waiting as u64)),
            ("kv_blocks", "gauge", "Blocks in the KV pool.", one(total_blocks as u64)),
            ("kv_blocks_free", "gauge", "Blocks that no sequence holds.", one(free_blocks as u64)),
            ("kv_block_tokens", "gauge", "Tokens in a block.", one(BLOCK_TOKENS as u64)),
            (
                "time_to_first_token_seconds",
                "histogram",
                "From submission to the first token.",
                self.first_token.samples(),
            ),
            (
                "request_duration_seconds",
                "histogram",
                "From submission to the last token.",
                self.duration.samples(),
            ),
            ("jemalloc_bytes", "gauge", "The allocator's statistics.", heap),
        ];
        let family = |(name, kind, help, samples): (&str, &str, &str, Vec<(String, f64)>)| {
            let samples: String =
                samples.iter().map(|(suffix, value)| format!("plateau_{name}{suffix} {value}\n")).collect();
            format!("# HELP plateau_{name} {help}\n# TYPE plateau_{name} {kind}\n{samples}")
        };
        families.into_iter().map(family).collect()
    }
}
