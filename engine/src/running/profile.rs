//! Where a step's time goes, by kind of operation.

use std::time::{Duration, Instant};

/// The kinds of operation in a step, in the order they first happen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Schedule,
    /// Looking tokens up, and their rotary angles.
    Embed,
    /// Normalising and rounding the input of a product.
    Encode,
    /// The projections into a mixer. A recurrent one is counted as attention in this and the next three.
    Qkv,
    StoreKv,
    Attention,
    AttentionOutput,
    GateUp,
    Down,
    Logits,
    Sample,
}

impl Op {
    pub const ALL: [Self; 11] = [
        Self::Schedule,
        Self::Embed,
        Self::Encode,
        Self::Qkv,
        Self::StoreKv,
        Self::Attention,
        Self::AttentionOutput,
        Self::GateUp,
        Self::Down,
        Self::Logits,
        Self::Sample,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Schedule => "schedule",
            Self::Embed => "embed",
            Self::Encode => "norm, encode",
            Self::Qkv => "q, k, v",
            Self::StoreKv => "store kv",
            Self::Attention => "attention",
            Self::AttentionOutput => "attention out",
            Self::GateUp => "gate, up",
            Self::Down => "down",
            Self::Logits => "logits",
            Self::Sample => "sample",
        }
    }
}

/// One operation of a step.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub op: Op,
    pub start: Instant,
    pub duration: Duration,
}

/// Keeps the spans of the latest step, if profiling is on.
pub(crate) struct Profiler {
    pub spans: Vec<Span>,
    last: Instant,
}

impl Profiler {
    pub fn new(enabled: bool, layers: usize) -> Self {
        let spans = if enabled { (layers + 2) * 2 * Op::ALL.len() } else { 0 };
        Self { spans: Vec::with_capacity(spans), last: Instant::now() }
    }

    pub fn is_enabled(&self) -> bool {
        self.spans.capacity() > 0
    }

    pub fn start_step(&mut self) {
        self.spans.clear();
        self.last = Instant::now();
    }

    /// Gives the time since the last call to `op`.
    pub fn finish(&mut self, op: Op) {
        if self.spans.len() < self.spans.capacity() {
            let start = std::mem::replace(&mut self.last, Instant::now());
            self.spans.push(Span { op, start, duration: self.last - start });
        }
    }
}
