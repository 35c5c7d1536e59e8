//! What a hunt is to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::evidence::{Evidence, Experiment, InconclusiveReason};
use crate::halt::{Guard, Halt};
use crate::investigate::Scope;
use crate::judge::{Settings, judge};
use crate::report::Report;
use crate::sensors::process::available_memory;
use crate::thresholds::Horizon;
use crate::workload::Workload;

#[derive(Debug, Clone)]
pub struct Hunt {
    pub workload: Workload,
    /// Whether brief versions of the other workloads follow. One fixed length hides real leaks.
    pub others: bool,
    /// Judged rounds, after the one that warms up.
    pub rounds: usize,
    /// Goes on with more rounds until this much time has passed.
    pub duration: Option<Duration>,
    /// The time for everything after the workload itself: the others, replays and control runs.
    pub budget: Duration,
    /// A cap in bytes that the subject's caches are known to have.
    pub cache_limit: Option<u64>,
    /// The growth in bytes over a run that counts as none. By default it is zero where readings are exact.
    pub tolerance: Option<u64>,
    /// Stops the subject at this RSS in bytes. By default it may take nine tenths of what is available.
    pub max_rss: Option<u64>,
    /// Once set, the hunt ends after the current call and reports what it has.
    pub interrupt: Arc<AtomicBool>,
    /// Whether to show progress on standard error.
    pub progress: bool,
}

impl Hunt {
    pub fn new(workload: Workload) -> Self {
        Self {
            workload,
            others: true,
            rounds: 2,
            duration: None,
            budget: Duration::from_secs(600),
            cache_limit: None,
            tolerance: None,
            max_rss: None,
            interrupt: Arc::default(),
            progress: false,
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed)
    }

    /// The workload that was asked for, then the others.
    pub(super) fn workloads(&self) -> Vec<Workload> {
        let others = if self.others { self.workload.brief_others() } else { Vec::new() };
        [self.workload.clone()].into_iter().chain(others).collect()
    }

    pub(super) fn guard(&self, rss_bytes: u64) -> Guard {
        let default = available_memory().map_or(u64::MAX, |available| rss_bytes + available / 10 * 9);
        Guard { interrupt: self.interrupt.clone(), max_rss: self.max_rss.unwrap_or(default) }
    }

    pub(super) fn scope(&self, horizon: Horizon, experiment: Experiment, workloads: &[Workload]) -> Scope {
        Scope {
            horizon,
            experiment,
            new_rounds: workloads.iter().map(|workload| workload.new_rounds() as u64).collect(),
            rounds: self.rounds as u64,
            budget_seconds: self.budget.as_secs_f64(),
            cache_limit: self.cache_limit,
            // A control needs as much again, and the machine has other things to do.
            room_bytes: available_memory().unwrap_or(u64::MAX).min(self.max_rss.unwrap_or(u64::MAX)) / 4,
        }
    }

    pub(super) fn settings(&self) -> Settings {
        Settings {
            tolerance: self.tolerance,
            cache_limit: self.cache_limit,
            memory_bytes: available_memory(),
        }
    }

    /// Judges the evidence, and puts the judgement into the report.
    pub(super) fn conclude(&self, report: &mut Report, mut evidence: Evidence, halt: Option<Halt>) {
        evidence.reasons.extend(halt.is_some().then_some(InconclusiveReason::Unfinished));
        report.interrupted |= halt == Some(Halt::Interrupted);
        // After its first line, a failure has the program's own words.
        let failure = halt.filter(|halt| *halt != Halt::Interrupted).map(|halt| halt.to_string());
        let mut lines = failure.iter().flat_map(|failure| failure.split('\n')).map(String::from);
        (report.failure, report.private.last_output) = (lines.next(), lines.collect());
        let records = evidence.trials.iter().flat_map(|trial| &trial.records);
        evidence.stacks.rename_files(records.flat_map(|record| &record.cells));
        report.tell(&judge(&evidence, self.settings()), &evidence, available_memory());
        report.recording = Some(Arc::new(evidence));
    }
}
