//! A hunt in this process: measure every workload untraced, then investigate those that grew.

mod assertion;
mod control;
pub(crate) mod horizon;
pub(crate) mod inquiry;
mod local;
pub(crate) mod progress;
mod recorder;
mod survey;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use horizon::Horizon;
use inquiry::Inquiry;
use local::LocalLab;
use progress::Ticker;
use survey::Survey;

use crate::probe::process::available_memory;
use crate::report::units::{count, size};
use crate::report::{Provenance, Report, Run};
use crate::workload::drive::{Halt, Loader};
use crate::{Error, Probe, Setup, Subject, Workload};

/// A trial runs for at least this much, if time allows, before a rise counts as one that does not stop.
const HORIZON: Horizon = Horizon { requests: 200, steps: 2000, tokens: 40_000, faint_bytes: 0 };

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
    /// Stops the subject at this RSS in bytes. By default it may take nine tenths of what is available.
    pub max_rss: Option<u64>,
    /// Once set, the hunt ends after the current call and reports what it has.
    pub interrupt: Arc<AtomicBool>,
    /// Whether to show progress on standard error.
    pub progress: bool,
}

/// What ends a run from outside.
pub(crate) struct Guard {
    interrupt: Arc<AtomicBool>,
    max_rss: u64,
}

impl Guard {
    pub fn check(&self, rss_bytes: u64) -> Result<(), Halt> {
        match rss_bytes {
            _ if self.interrupt.load(Ordering::Relaxed) => Err(Halt::Interrupted),
            rss if rss > self.max_rss => Err(Halt::Full(format!(
                "RSS reached {}, over the limit of {}",
                size(rss),
                size(self.max_rss)
            ))),
            _ => Ok(()),
        }
    }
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
            max_rss: None,
            interrupt: Arc::default(),
            progress: false,
        }
    }

    /// Hunts the subjects that `load` makes. Nothing else in the process should allocate meanwhile.
    /// Only a failure of the first load is an error: a later one is part of the report.
    pub fn run<S: Subject + 'static>(
        &self,
        mut load: impl FnMut(&mut Setup) -> Result<S, Error>,
    ) -> Result<Report, Error> {
        self.run_boxed(&mut |setup| Ok(Box::new(load(setup)?)))
    }

    fn run_boxed(&self, loader: &mut Loader) -> Result<Report, Error> {
        self.workload.check()?;
        let probe = Probe::new()?;
        let (guard, mut ticker) = (self.guard(probe.status().rss_bytes), Ticker::new(self.progress));
        let mut report = Report::new(Provenance::here());
        let mut survey =
            Survey { probe: &probe, guard: &guard, loader, ticker: &mut ticker, report: &mut report };

        let mut halt = survey.run(&self.workload, self.rounds.max(1), self.duration, true)?.err();
        let deadline = Instant::now() + self.budget;
        for workload in self.other_workloads() {
            if halt.is_some() || Instant::now() >= deadline {
                survey.report.skipped.push(workload.pattern);
            } else {
                halt = survey
                    .run(&workload, 2, None, false)
                    .unwrap_or_else(|error| Err(Halt::Failed(error.to_string())))
                    .err();
            }
        }

        // The brief workloads go first: a site that they settle need not be settled at full size.
        let mut inquiry = Inquiry::new(self, deadline, HORIZON);
        let mut lab = LocalLab::new(&probe, &guard, loader, &mut ticker);
        for run in report.runs[1..].iter().chain(&report.runs[..1]).filter(|run| run.grew()) {
            let workload = run.workload.as_ref().expect("a hunt has workloads");
            match halt {
                None => halt = inquiry.investigate(&mut lab, workload, Some(run)).err(),
                Some(_) => inquiry.leave_open(run),
            }
        }
        drop(lab);
        report.detection_limit = detection_limit(&report.runs);
        report.notes.extend(self.workload.note_on_prompts());
        report.conclude(inquiry, halt);
        Ok(report)
    }

    pub(crate) fn other_workloads(&self) -> Vec<Workload> {
        if self.others { self.workload.brief_others() } else { Vec::new() }
    }

    pub(crate) fn guard(&self, rss_bytes: u64) -> Guard {
        let default = available_memory().map_or(u64::MAX, |available| rss_bytes + available / 10 * 9);
        Guard { interrupt: self.interrupt.clone(), max_rss: self.max_rss.unwrap_or(default) }
    }
}

/// Heap figures are exact, so one block that is lost between two ends of rounds on the same subject shows.
fn detection_limit(runs: &[Run]) -> Option<String> {
    let judged = |run: &Run| {
        Some((
            run.rounds.last()?.call - run.rounds.first()?.call,
            run.rounds.last()?.round * run.workload.as_ref()?.requests as u64,
        ))
    };
    let (steps, requests): (Vec<u64>, Vec<u64>) = runs.iter().filter_map(judged).unzip();
    let (steps, requests) =
        (steps.into_iter().max().filter(|steps| *steps > 0)?, requests.into_iter().max()?);
    Some(format!(
        "a leak of one 8-byte block every {} or {} would show",
        count(steps, "step"),
        count(requests, "request")
    ))
}
