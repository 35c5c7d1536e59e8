//! What an answer took, in tokens and in time.

use std::time::Duration;

use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, Default)]
pub struct Times {
    pub queue: Duration,
    /// Up to the first token.
    pub prompt: Duration,
    /// From the first token to the last.
    pub generation: Duration,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub times: Times,
}

impl Usage {
    /// Choices run side by side, so the times are the longest.
    pub fn and(self, other: Self) -> Self {
        let (ours, theirs) = (self.times, other.times);
        Self {
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
            cached_tokens: self.cached_tokens + other.cached_tokens,
            generated_tokens: self.generated_tokens + other.generated_tokens,
            times: Times {
                queue: ours.queue.max(theirs.queue),
                prompt: ours.prompt.max(theirs.prompt),
                generation: ours.generation.max(theirs.generation),
            },
        }
    }

    pub fn as_openai(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }

    /// llama-server's `timings`. The first token comes with the prompt, so it is not part of the rate.
    pub fn as_timings(&self) -> Value {
        let (computed, gaps) =
            (self.prompt_tokens - self.cached_tokens, self.generated_tokens.saturating_sub(1));
        let ratio = |top: f64, bottom: f64| if bottom > 0.0 { top / bottom } else { 0.0 };
        let [prompt_ms, predicted_ms] =
            [self.times.prompt, self.times.generation].map(|time| time.as_secs_f64() * 1e3);
        json!({
            "cache_n": self.cached_tokens,
            "prompt_n": computed,
            "prompt_ms": prompt_ms,
            "prompt_per_token_ms": ratio(prompt_ms, computed as f64),
            "prompt_per_second": ratio(1e3 * computed as f64, prompt_ms),
            "predicted_n": self.generated_tokens,
            "predicted_ms": predicted_ms,
            "predicted_per_token_ms": ratio(predicted_ms, gaps as f64),
            "predicted_per_second": ratio(1e3 * gaps as f64, predicted_ms),
        })
    }
}
