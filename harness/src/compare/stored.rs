//! The part of a stored report that is compared. Other fields are ignored, so that older and newer ones open.

use serde::Deserialize;

use crate::evidence::Unit;
use crate::judge::{Cause, Verdict};
use crate::report::{CallPath, Part, Provenance, SCHEMA_VERSION, Steps};

#[derive(Debug, Clone, Deserialize)]
pub struct Stored {
    pub(super) verdict: Verdict,
    pub(super) findings: Vec<StoredFinding>,
    pub(super) failure: Option<String>,
    pub(super) steps: Option<Steps>,
    pub(super) peak_anonymous_bytes: Option<u64>,
    pub(super) throughput: Option<StoredSpeed>,
    #[serde(default)]
    pub(super) provenance: Provenance,
}

#[derive(Debug, Clone, Deserialize)]
pub(super) struct StoredFinding {
    pub cause: Cause,
    #[serde(default)]
    pub summary: String,
    #[serde(default)]
    pub bytes: u64,
    pub per: Option<Unit>,
    pub bytes_per: Option<u64>,
    pub stack: Vec<String>,
    /// The first reports have none, and their stacks stop after four of Python's frames.
    #[serde(default)]
    pub paths: Vec<CallPath>,
    #[serde(default)]
    pub parts: Vec<Part>,
    pub object: Option<String>,
    pub held_by: Option<Vec<String>>,
    #[serde(default)]
    pub accepted: bool,
}

#[derive(Debug, Clone, Deserialize)]
pub(super) struct StoredSpeed {
    pub prefill_tokens_per_s: Option<f64>,
    pub decode_tokens_per_s: Option<f64>,
    pub seconds_in_steps: f64,
}

impl Stored {
    pub fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            schema_version: u32,
        }
        let not_a_report =
            |cause: serde_json::Error| format!("it is not a report from `harness --json`: {cause}");
        match serde_json::from_str::<Version>(json).map_err(not_a_report)?.schema_version {
            ..=SCHEMA_VERSION => serde_json::from_str(json).map(Self::with_allocator).map_err(not_a_report),
            newer => {
                Err(format!("its schema_version is {newer}, and this release reads up to {SCHEMA_VERSION}"))
            }
        }
    }

    /// The first reports have no field for it. It was jemalloc unless the command said otherwise, and for a
    /// server it ended the load.
    fn with_allocator(mut self) -> Self {
        let Provenance { command, subject, allocator, load, .. } = &mut self.provenance;
        let options = command
            .as_deref()
            .and_then(|command| command.strip_prefix("harness watch")?.split(" -- ").next());
        if let (Some(options), None) = (options, &allocator) {
            let is_system = options.replace('=', " ").contains("--allocator system");
            let was_running = subject.as_deref().is_some_and(|subject| subject.starts_with("process "));
            *allocator = (!was_running).then(|| if is_system { "system" } else { "jemalloc" }.into());
            *load = load
                .as_deref()
                .map(|load| load.trim_end_matches(", on jemalloc").trim_end_matches(", on system").into());
        }
        self
    }
}
