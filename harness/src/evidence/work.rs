//! What a subject has been through, and the units that growth is told in.

use serde::{Deserialize, Serialize};

use crate::named::named_enum;

/// Running totals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub rounds: u64,
    pub requests: u64,
    /// Requests that have finished or been cancelled.
    pub ended: u64,
    pub cancels: u64,
    pub reloads: u64,
    pub steps: u64,
    pub prefill_tokens: u64,
    pub generated_tokens: u64,
}

impl Work {
    pub fn tokens(&self) -> u64 {
        self.prefill_tokens + self.generated_tokens
    }
}

named_enum! {
    /// Where several fit equally well, the first is the most telling.
    pub enum Unit {
        Reload = "reload",
        Cancel = "cancel",
        Request = "request",
        Step = "step",
        Token = "token",
        Round = "round",
        Call = "call",
        Second = "second",
    }
}

named_enum! {
    /// What the subject was doing.
    pub enum Phase {
        Load = "load",
        Submit = "submit",
        Cancel = "cancel",
        /// A step of which no more is known.
        Step = "step",
        Prefill = "prefill",
        Decode = "decode",
    }
}
