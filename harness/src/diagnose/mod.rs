//! From readings to causes. Everything here is a pure function, and knows nothing of models or processes.

mod control;
mod finding;
mod marks;
mod merge;
mod reading;
mod residency;
mod stack;
mod trend;
mod trial;
mod unit;

pub(crate) use control::{Controls, rises_after_largest, rises_on_repeats};
pub use finding::{Finding, Part};
pub(crate) use finding::{Origin, name_cause, under_cap, verdict};
pub(crate) use marks::{high_water_marks, infer_causes};
pub(crate) use merge::consolidate;
pub(crate) use reading::{Gauge, Key, Live, Reading};
pub(crate) use residency::{Residency, residency_findings};
use serde::Serialize;
pub(crate) use stack::Frame;
pub(crate) use trend::{Noise, Trend, rises};
pub(crate) use trial::{Suspect, Trial};
pub use unit::Unit;
pub(crate) use unit::{Birth, unit_of_births, unit_of_rounds};

use crate::named::named_enum;

named_enum! {
    /// Why memory grew, or the subject ran out of something. The first five are leaks.
    pub enum Cause {
        /// Live bytes keep rising, even when the inputs repeat.
        Leak = "leak",
        /// Live bytes rise with new inputs only, and did not level off.
        GrowingCache = "growing-cache",
        /// Mappings outside the heap keep rising.
        MappingLeak = "mapping-leak",
        /// Threads, descriptors or child processes keep rising.
        ResourceLeak = "resource-leak",
        /// KV blocks are still taken when no request is left.
        KvLeak = "kv-leak",
        /// Live bytes rise, then level off.
        BoundedCache = "bounded-cache",
        /// Live bytes step up only at a new largest batch.
        HighWater = "high-water",
        /// Memory that was already allocated is written for the first time.
        FirstTouch = "first-touch",
        /// The allocator holds pages that the program has freed.
        AllocatorRetention = "allocator-retention",
        /// Pages of a mapped file are read, which the kernel can drop again.
        PageCache = "page-cache",
        /// A server that had been answering began to fail requests.
        FailingRequests = "failing-requests",
    }
}

impl Cause {
    /// The ten causes of growth.
    pub const OF_GROWTH: &[Self] = Self::ALL.split_at(Self::FailingRequests as usize).0;

    pub fn verdict(self) -> Verdict {
        match self {
            Self::FailingRequests => Verdict::Inconclusive,
            _ if self <= Self::KvLeak => Verdict::Leak,
            _ => Verdict::Clean,
        }
    }
}

named_enum! {
    /// In order of severity.
    pub enum Verdict {
        Clean = "clean",
        Inconclusive = "inconclusive",
        Leak = "leak",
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

/// Running totals of what a subject has been through.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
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
    /// The most tokens in one call that a watched program has marked.
    #[serde(skip)]
    pub(crate) largest_call: u64,
}

impl Work {
    pub fn tokens(&self) -> u64 {
        self.prefill_tokens + self.generated_tokens
    }
}
