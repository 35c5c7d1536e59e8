//! The result of a hunt.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::balance::{BalanceEntry, Moment};
use super::finding::Finding;
use super::gpu_balance::GpuBalance;
use super::monitoring::Monitoring;
use super::provenance::Provenance;
use super::run::Run;
use crate::evidence::{Evidence, KvSize, Ledger, Stage, Throughput, Unit};
use crate::judge::{Cause, Verdict};
use crate::workload::Pattern;

/// Raised only if a field changes its meaning or goes. New fields may appear without it.
pub const SCHEMA_VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Steps {
    pub count: u64,
    /// Made inside steps, on any thread.
    pub allocations: u64,
}

/// What became of the requests sent to a server.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Requests {
    pub completed: u64,
    /// By the harness, on purpose.
    pub hung_up: u64,
    pub failed: u64,
}

/// The steady leak that would just have shown in the load that was asked for.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Sensitivity {
    /// The growth over the whole run that counted as none.
    pub tolerance_bytes: u64,
    pub per: Unit,
    pub bytes_per: u64,
    /// The same for memory outside `malloc`, or a buffer that grows among others that swing.
    pub any_bytes_per: u64,
    /// `bytes_per` for an hour of the same work, where that is so much that only a gross leak would have shown.
    pub gross_bytes_per_hour: Option<u64>,
}

/// What would settle an inconclusive run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rerun {
    LargerBudget,
    Longer,
}

/// What only the terminal shows, since it may hold secrets or prompts.
#[derive(Debug, Clone, Default)]
pub(crate) struct Private {
    /// These two take the place of the report's own.
    pub subject: Option<String>,
    pub next_command: Option<String>,
    /// What a subject that failed wrote last.
    pub last_output: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub schema_version: u32,
    pub verdict: Verdict,
    /// Those that decide the verdict first, largest first.
    pub findings: Vec<Finding>,
    /// Growth whose cause the run could not settle.
    pub undecided: Vec<Finding>,
    /// What each process held, in the first run of the load that was asked for.
    pub balance: Vec<BalanceEntry>,
    /// The kernel's count of the same.
    pub balance_total_bytes: u64,
    pub gpu_balance: Option<GpuBalance>,
    #[serde(skip)]
    pub(crate) balance_history: Vec<Moment>,
    /// Whether everything was seen and run, so that only its findings can keep it from being clean.
    #[serde(skip)]
    pub(crate) is_complete: bool,
    /// Why the subject failed, if it did.
    pub failure: Option<String>,
    pub interrupted: bool,
    /// What kept the run from being clean, other than growth.
    pub gaps: Vec<String>,
    /// A command that may settle an inconclusive run.
    pub next_command: Option<String>,
    #[serde(skip)]
    pub(crate) rerun: Option<Rerun>,
    /// The smallest leak that the run could have seen, in figures and in words.
    pub sensitivity: Option<Sensitivity>,
    pub detection_limit: Option<String>,
    pub notes: Vec<String>,
    /// Over every untraced run.
    pub steps: Option<Steps>,
    pub requests: Option<Requests>,
    /// This and the next seven are of the first run.
    pub heap_growth_bytes: Option<i64>,
    pub peak_anonymous_bytes: u64,
    pub throughput: Option<Throughput>,
    /// The share of the time that went on reading the probe.
    pub probe_share: Option<f64>,
    /// The most memory that the tables in a watched program took.
    pub tracer_bytes: Option<u64>,
    pub ledger: Option<Ledger>,
    pub stages: Vec<Stage>,
    pub kv_cache: Option<KvSize>,
    pub provenance: Provenance,
    /// Workloads that there was no time for.
    pub skipped: Vec<Pattern>,
    /// The load that was asked for comes first.
    pub runs: Vec<Run>,
    /// Only `harness monitor` has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monitor: Option<Monitoring>,
    /// Always null. Schema 1 has it.
    system_allocator: (),
    #[serde(skip)]
    pub(crate) private: Private,
    /// What was judged.
    #[serde(skip)]
    pub(crate) recording: Option<Arc<Evidence>>,
}

impl Report {
    pub(crate) fn new(provenance: Provenance) -> Self {
        Self {
            schema_version: SCHEMA_VERSION,
            verdict: Verdict::Inconclusive,
            findings: Vec::new(),
            undecided: Vec::new(),
            balance: Vec::new(),
            balance_total_bytes: 0,
            gpu_balance: None,
            balance_history: Vec::new(),
            is_complete: false,
            failure: None,
            interrupted: false,
            gaps: Vec::new(),
            next_command: None,
            rerun: None,
            sensitivity: None,
            detection_limit: None,
            notes: Vec::new(),
            steps: None,
            heap_growth_bytes: None,
            peak_anonymous_bytes: 0,
            throughput: None,
            probe_share: None,
            tracer_bytes: None,
            ledger: None,
            stages: Vec::new(),
            kv_cache: None,
            provenance,
            skipped: Vec::new(),
            runs: Vec::new(),
            requests: None,
            monitor: None,
            system_allocator: (),
            private: Private::default(),
            recording: None,
        }
    }

    /// Leaves out the samples of each call.
    pub fn drop_series(&mut self) {
        self.runs.iter_mut().for_each(|run| (run.calls, run.size_classes) = (Vec::new(), Vec::new()));
    }

    pub fn has(&self, cause: Cause) -> bool {
        self.findings.iter().any(|finding| finding.cause == Some(cause))
    }

    /// The process's exit status: 0 clean, 1 leak, 3 inconclusive, 4 the subject failed.
    pub fn exit_code(&self) -> u8 {
        match self.verdict {
            _ if self.failure.is_some() => 4,
            Verdict::Clean => 0,
            Verdict::Leak => 1,
            Verdict::Inconclusive => 3,
        }
    }
}
