//! The samples of a run, and what can be read straight off them.

use std::time::Duration;

use serde::Serialize;

use crate::probe::SizeClass;
use crate::workload::drive::{Call, FirstTokens};
use crate::{HeapStats, Work, Workload};

/// The probe's reading after one call.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Sample {
    /// Counted from 1.
    pub call: u64,
    /// Counted from 0, which is the warm-up.
    pub round: u64,
    pub seconds: f64,
    /// What a watched program called it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    pub prefill_tokens: u64,
    pub generated_tokens: u64,
    /// Made during the call, on any thread.
    pub allocations: Option<u64>,
    /// In live blocks.
    pub heap_bytes: Option<u64>,
    pub jemalloc: Option<HeapStats>,
    pub anonymous_bytes: u64,
    pub file_bytes: u64,
    pub free_kv_blocks: Option<u64>,
}

impl Sample {
    /// The figure that growth is judged by.
    pub fn level(&self) -> u64 {
        self.heap_bytes.unwrap_or(self.anonymous_bytes)
    }
}

/// The reading when a round's last request has ended.
#[derive(Debug, Clone, Default, Serialize)]
pub struct RoundEnd {
    pub round: u64,
    pub call: u64,
    pub heap_bytes: Option<u64>,
    pub anonymous_bytes: u64,
    /// Address space that is not the allocator's.
    pub other_mapped_bytes: Option<u64>,
    pub threads: u64,
    pub descriptors: Option<u64>,
    pub children: u64,
    pub kv_blocks_held: Option<u64>,
    /// Of this round alone.
    pub throughput: Option<Throughput>,
}

/// A size class whose live blocks differ from the last entry for it, or from 0.
#[derive(Debug, Clone, Serialize)]
pub struct ClassChange {
    pub call: u64,
    #[serde(flatten)]
    pub class: SizeClass,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Run {
    /// `None` for a program that drives itself.
    pub workload: Option<Workload>,
    pub work: Work,
    pub seconds: f64,
    /// The level before the first call.
    pub start_bytes: u64,
    pub rounds: Vec<RoundEnd>,
    pub calls: Vec<Sample>,
    pub size_classes: Vec<ClassChange>,
    /// False if the log of size classes filled up before the run ended.
    pub size_classes_complete: bool,
}

impl Run {
    /// From the end of the warm-up to the end of the last round.
    pub fn heap_growth(&self) -> Option<i64> {
        let [first, .., last] = &self.rounds[..] else { return None };
        Some(last.heap_bytes? as i64 - first.heap_bytes? as i64)
    }

    /// Whether anything was higher after a judged round than after the one before.
    pub(crate) fn grew(&self) -> bool {
        let figures = |end: &RoundEnd| {
            [end.heap_bytes, end.other_mapped_bytes, Some(end.threads), end.descriptors, Some(end.children)]
        };
        self.rounds
            .windows(2)
            .any(|pair| figures(&pair[1]).into_iter().zip(figures(&pair[0])).any(|(now, then)| now > then))
    }

    /// For each call, how much higher the level stayed for the rest of the run than it had to before.
    pub fn kept(&self) -> Vec<u64> {
        let mut floors: Vec<u64> =
            [self.start_bytes].into_iter().chain(self.calls.iter().map(Sample::level)).collect();
        for index in (1..floors.len()).rev() {
            floors[index - 1] = floors[index - 1].min(floors[index]);
        }
        floors.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Throughput {
    /// Over the steps that had prompt tokens, some of which decoded too.
    pub prefill_tokens_per_s: Option<f64>,
    /// Over the steps that had none.
    pub decode_tokens_per_s: Option<f64>,
    pub seconds_in_steps: f64,
    pub mean_seconds_to_first_token: Option<f64>,
    /// The share of prompt tokens that did not have to be computed.
    pub prefix_hit_rate: Option<f64>,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_never_comes_back_counts_as_kept() {
        let sample = |bytes| Sample { heap_bytes: Some(bytes), ..Sample::default() };
        let run =
            Run { start_bytes: 10, calls: [50, 10, 90, 30, 30, 35].map(sample).into(), ..Run::default() };
        assert_eq!(run.kept(), [0, 0, 20, 0, 0, 5]);
    }
}
