//! How fast a subject works, from its calls.

use std::time::Duration;

use crate::evidence::Throughput;

/// One step, as the driver saw it.
pub(crate) struct Call {
    pub prefill_tokens: u64,
    pub generated_tokens: u64,
    pub allocations: u64,
    pub duration: Duration,
    pub first_tokens: FirstTokens,
}

/// The requests that got their first token: how long they had waited, and the size of their prompts.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct FirstTokens {
    pub requests: u32,
    pub waited: Duration,
    pub prompt_tokens: u64,
}

impl FirstTokens {
    pub fn add(&mut self, more: Self) {
        self.requests = self.requests.saturating_add(more.requests);
        self.waited += more.waited;
        self.prompt_tokens += more.prompt_tokens;
    }

    pub fn mean_seconds(&self) -> Option<f64> {
        self.waited.checked_div(self.requests).map(|mean| mean.as_secs_f64())
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Speed {
    /// Tokens and time, in steps with prompt tokens and in the others.
    steps: [(u64, Duration); 2],
    first_tokens: FirstTokens,
}

impl Speed {
    pub fn add(&mut self, call: &Call) {
        let (kind, tokens) =
            if call.prefill_tokens > 0 { (0, call.prefill_tokens) } else { (1, call.generated_tokens) };
        self.steps[kind] = (self.steps[kind].0 + tokens, self.steps[kind].1 + call.duration);
        self.first_tokens.add(call.first_tokens);
    }

    pub fn throughput(&self) -> Throughput {
        let [prefill, decode] =
            self.steps.map(|(tokens, time)| (tokens > 0).then(|| tokens as f64 / time.as_secs_f64()));
        let computed = self.steps[0].0 as f64 / self.first_tokens.prompt_tokens as f64;
        Throughput {
            prefill_tokens_per_s: prefill,
            decode_tokens_per_s: decode,
            seconds_in_steps: (self.steps[0].1 + self.steps[1].1).as_secs_f64(),
            mean_seconds_to_first_token: self.first_tokens.mean_seconds(),
            prefix_hit_rate: prefill.map(|_| (1.0 - computed).max(0.0)),
        }
    }
}
