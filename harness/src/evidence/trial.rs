//! The experiments that were run, and what they could not see.

use serde::{Deserialize, Serialize};

use super::record::Record;
use super::stacks::Stacks;
use super::work::Work;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Experiment {
    /// A program that drives itself, and so allows no control.
    Observed,
    /// New inputs, with exact totals and no tracing.
    Survey,
    NewInputs,
    /// The control that sends the same inputs again.
    Repeats,
    /// The control that sends the largest input first.
    LargestFirst,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Trial {
    /// Its place among the planned workloads.
    pub workload: Option<usize>,
    pub experiment: Experiment,
    pub work: Work,
    pub seconds: f64,
    pub records: Vec<Record>,
}

/// A reason why a run cannot be clean.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum InconclusiveReason {
    /// The subject failed, or the run was interrupted.
    Unfinished,
    /// The tracer's tables were full so many times.
    Dropped(u64),
    /// A process could not have them, for this reason.
    NoTable(String),
    /// A process that the harness did not start has ended, and it is not known how.
    EndedUnseen,
    /// Requests to this address are answered by a process that is not watched.
    OtherServer(String),
    /// The user's load made the program no busier than it is by itself.
    IdleUnderLoad,
    /// A process had a GPU open, whose memory was not read for this reason.
    UnreadGpu(String),
    /// The collector ran too seldom to show what it leaves.
    FewCollections,
    /// What a capped container seems to bound may have had another holder until the program ended.
    CapSeenTooLate,
    /// A planned workload was not run.
    Skipped(usize),
    /// There were only so many marks.
    FewMarks(usize),
    /// The process did too little steady work between starting up and ending.
    NoSteadyPart(Option<String>),
    /// The readings of this trial swing too much to bound growth by less than `bytes`.
    Noise { bytes: u64, workload: Option<usize>, experiment: Experiment },
    /// A process's balance misses what was counted of it by this many bytes.
    Unbalanced(u64),
    /// A collected heap had this much in memory from the start, and can fill that without a sign.
    CollectedHeap(u64),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// The names of the workloads that were planned. The one that was asked for comes first.
    pub workloads: Vec<String>,
    pub trials: Vec<Trial>,
    pub stacks: Stacks,
    /// Those that the sensors know of. The judge finds others.
    pub reasons: Vec<InconclusiveReason>,
}

impl Evidence {
    pub fn planning<'a>(workloads: impl Iterator<Item = &'a str>) -> Self {
        Self { workloads: workloads.map(String::from).collect(), ..Self::default() }
    }

    pub fn trial(&self, workload: Option<usize>, experiment: Experiment) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.workload == workload && trial.experiment == experiment)
    }
}
