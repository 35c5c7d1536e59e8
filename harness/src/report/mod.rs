//! The result of a hunt, and its forms: terminal, Markdown, HTML, and JSON through serde.

mod chart;
mod facts;
mod flame;
mod html;
mod markdown;
mod memory;
mod series;
mod tables;
pub(crate) mod text;
pub(crate) mod units;

pub use memory::{Buffer, KvSize, Ledger, LedgerEntry, MappingKind, MappingTotal, Stage};
use serde::{Deserialize, Serialize};
pub(crate) use series::Speed;
pub use series::{ClassChange, RoundEnd, Run, Sample, Throughput};

use crate::diagnose::verdict;
use crate::hunt::inquiry::Inquiry;
use crate::workload::drive::Halt;
use crate::{Cause, Finding, Pattern, Verdict};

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

/// What a run needs to be repeated or compared. It holds no prompt and nothing from the environment.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    pub version: String,
    pub date: String,
    pub cpu: String,
    pub cores: usize,
    pub kernel: String,
    pub command: Option<String>,
    /// The backend, or the program that was watched.
    pub subject: Option<String>,
    pub model: Option<String>,
    pub model_sha256: Option<String>,
    pub threads: Option<usize>,
    pub kernels: Option<String>,
    pub seed: Option<u64>,
    /// Every option that decides how much memory the run takes.
    pub load: Option<String>,
}

impl Provenance {
    pub fn here() -> Self {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let field = |name: &str| {
            cpuinfo.lines().filter_map(|line| line.split_once(':')).find(|line| line.0.trim() == name)
        };
        // Virtual machines give many generations the same name.
        let parts =
            [("", "model name"), ("family ", "cpu family"), ("model ", "model"), ("part ", "CPU part")];
        let cpu: Vec<_> = parts
            .into_iter()
            .filter_map(|(label, name)| Some(format!("{label}{}", field(name)?.1.trim())))
            .collect();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            date: humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            cpu: cpu.join(", "),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            kernel: read("/proc/sys/kernel/osrelease").trim().into(),
            ..Self::default()
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub schema_version: u32,
    pub verdict: Verdict,
    /// Leaks first, then the largest first.
    pub findings: Vec<Finding>,
    /// Growth whose cause the run could not settle.
    pub undecided: Vec<Finding>,
    /// Why the subject failed, if it did.
    pub failure: Option<String>,
    pub interrupted: bool,
    /// The smallest leak that the run could have seen.
    pub detection_limit: Option<String>,
    pub notes: Vec<String>,
    /// Over every untraced run.
    pub steps: Option<Steps>,
    pub requests: Option<Requests>,
    /// This and the next six are of the first run.
    pub heap_growth_bytes: Option<i64>,
    pub peak_anonymous_bytes: u64,
    pub throughput: Option<Throughput>,
    /// The share of the time that went on reading the probe.
    pub probe_share: Option<f64>,
    pub ledger: Option<Ledger>,
    pub stages: Vec<Stage>,
    pub kv_cache: Option<KvSize>,
    pub provenance: Provenance,
    /// Workloads that there was no time for.
    pub skipped: Vec<Pattern>,
    /// The load that was asked for comes first.
    pub runs: Vec<Run>,
    /// The run on glibc's allocator that follows a flat run of a server on jemalloc.
    pub system_allocator: Option<Box<Report>>,
}

impl Report {
    pub(crate) fn new(provenance: Provenance) -> Self {
        Self {
            schema_version: SCHEMA_VERSION,
            verdict: Verdict::Inconclusive,
            findings: Vec::new(),
            undecided: Vec::new(),
            failure: None,
            interrupted: false,
            detection_limit: None,
            notes: Vec::new(),
            steps: None,
            heap_growth_bytes: None,
            peak_anonymous_bytes: 0,
            throughput: None,
            probe_share: None,
            ledger: None,
            stages: Vec::new(),
            kv_cache: None,
            provenance,
            skipped: Vec::new(),
            runs: Vec::new(),
            requests: None,
            system_allocator: None,
        }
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

    pub(crate) fn conclude(&mut self, inquiry: Inquiry, halt: Option<Halt>) {
        self.findings.extend(inquiry.findings);
        self.notes.extend(inquiry.notes);
        self.settle(halt);
    }

    /// Sorts the findings and gives the verdict. A run that did not finish is never clean.
    pub(crate) fn settle(&mut self, halt: Option<Halt>) {
        self.findings.sort_by_key(|finding| std::cmp::Reverse((finding.verdict(), finding.bytes)));
        self.verdict =
            verdict(&self.findings).max(if halt.is_some() { Verdict::Inconclusive } else { Verdict::Clean });
        self.undecided.extend(self.findings.extract_if(.., |finding| finding.cause.is_none()));
        self.interrupted = halt == Some(Halt::Interrupted);
        self.failure = halt.filter(|_| !self.interrupted).map(|halt| halt.to_string());
        if let Some(run) = self.runs.first() {
            self.heap_growth_bytes = run.heap_growth();
            self.peak_anonymous_bytes = run.calls.iter().map(|call| call.anonymous_bytes).max().unwrap_or(0);
        }
    }
}
