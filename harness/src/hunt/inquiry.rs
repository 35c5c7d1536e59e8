//! Settles why a workload grew: a traced trial until every trend is decided, then the control runs.
//! The same steps serve a subject in this process and a server in another.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use super::horizon::{Evidence, Horizon};
use crate::diagnose::{
    Controls, Frame, Key, Noise, Origin, Reading, Suspect, Trend, Trial, consolidate, name_cause, under_cap,
    unit_of_rounds,
};
use crate::probe::process::available_memory;
use crate::report::Run;
use crate::report::units::{count, size};
use crate::workload::Round;
use crate::workload::drive::Halt;
use crate::{Cause, Finding, Hunt, Unit, Workload};

/// Bounded growth below this is not worth a finding.
const SMALLEST_BOUNDED: i64 = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Experiment {
    NewInputs,
    Repeats,
    LargestFirst,
}

impl fmt::Display for Experiment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewInputs => "tracing",
            Self::Repeats => "control with repeated inputs",
            Self::LargestFirst => "control with the largest first",
        })
    }
}

/// Somewhere to run traced experiments.
pub(crate) trait Lab {
    fn noise(&self) -> Noise;
    /// Starts a fresh subject, where that is possible and matters.
    fn begin(&mut self, workload: &Workload, experiment: Experiment) -> Result<(), Halt>;
    fn round(&mut self, round: Round) -> Result<Reading, Halt>;
    /// Ends the experiment, and says where each key's memory comes from.
    fn origins(&mut self, keys: &[Key]) -> Vec<Origin>;
}

pub(crate) struct Inquiry {
    pub(super) deadline: Instant,
    /// What one experiment may take, where the horizon would take longer.
    pub(super) share: Duration,
    pub(super) horizon: Horizon,
    /// The rounds that a workload gets at least, where no survey has run it.
    pub judged_rounds: usize,
    pub(super) cache_limit: Option<u64>,
    /// Keys that are settled as leaks, or left open.
    pub(super) known: BTreeSet<Key>,
    /// Keys that are settled as bounded, and the most they held. Another workload may yet make them leak.
    pub(super) bounded: BTreeMap<Key, i64>,
    bounded_lines: BTreeMap<String, i64>,
    /// Keys that grew too faintly to judge.
    pub(super) faint: BTreeSet<Key>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
}

/// Something that grew, and what is known of it so far.
pub(super) struct Case {
    pub suspect: Suspect,
    pub trend: Trend,
    pub origin: Origin,
    pub controls: Controls,
}

impl Inquiry {
    pub fn new(hunt: &Hunt, deadline: Instant, horizon: Horizon) -> Self {
        Self {
            deadline,
            share: hunt.budget / 12,
            horizon,
            judged_rounds: hunt.rounds,
            cache_limit: hunt.cache_limit,
            known: BTreeSet::new(),
            bounded: BTreeMap::new(),
            bounded_lines: BTreeMap::new(),
            faint: BTreeSet::new(),
            findings: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Records growth that there was no chance to look into.
    pub fn leave_open(&mut self, run: &Run) {
        let pattern = run.workload.as_ref().map(|workload| workload.pattern.to_string());
        let bytes = run.heap_growth().unwrap_or(0).max(0) as u64;
        if self.findings.iter().all(|finding| finding.verdict() == crate::Verdict::Clean) {
            self.findings.push(Finding {
                bytes,
                summary: format!("memory or handles rose between rounds, the heap by {}", size(bytes)),
                evidence: "the run ended before that could be traced".into(),
                advice: "Run again with a larger --budget, and let it finish.".into(),
                workload: pattern,
                ..Finding::default()
            });
        }
    }

    /// `survey` is the untraced run that saw growth, if there was one.
    pub fn investigate(
        &mut self,
        lab: &mut dyn Lab,
        workload: &Workload,
        survey: Option<&Run>,
    ) -> Result<(), Halt> {
        if let Some(run) = survey.filter(|_| Instant::now() >= self.deadline) {
            self.leave_open(run);
            return Ok(());
        }
        lab.begin(workload, Experiment::NewInputs)?;
        let Evidence { trial, horizon, halt } = self.new_inputs(lab, workload, survey);
        let (suspects, faint) = self.worth_judging(&trial, horizon);
        if let Some(run) = survey.filter(|_| suspects.is_empty() && horizon.is_none()) {
            self.leave_open(run);
        }
        let mut cases = self.locate(lab, &trial, suspects, faint);

        // A subject that has filled its memory can be started again.
        let mut halt = halt.filter(|halt| survey.is_none() || !matches!(halt, Halt::Full(_)));
        for experiment in [Experiment::Repeats, Experiment::LargestFirst] {
            if halt.is_none() {
                halt = self.control(lab, workload, experiment, &trial, &mut cases).err();
            }
        }

        let findings = cases.into_iter().map(|case| self.close(case, &trial, workload)).collect();
        let mut findings = consolidate(findings, available_memory());
        self.apply_cache_limit(&mut findings);
        self.findings.extend(findings);
        halt.map_or(Ok(()), Err)
    }

    /// Also gives the largest site that is newly seen to grow too faintly to judge.
    fn worth_judging(
        &mut self,
        trial: &Trial,
        horizon: Option<usize>,
    ) -> (Vec<(Suspect, Trend)>, Option<Key>) {
        let (mut judged, mut faint) = (Vec::new(), Vec::new());
        for suspect in trial.suspects(&self.known) {
            let trend = trial.trend(&suspect, horizon);
            if trend != Trend::Level && self.is_faint(trial, &suspect) {
                faint.extend(
                    Some(suspect.key()).filter(|key| suspect.is_one_place() && !self.faint.contains(key)),
                );
                self.faint.extend(suspect.keys);
            } else if self.matters(trial, &suspect, trend) {
                judged.push((suspect, trend));
            }
        }
        (judged, faint.into_iter().max_by_key(|key| trial.growth(&[*key]).bytes))
    }

    /// Ends the experiment, and opens a case for each suspect that its stack does not excuse.
    fn locate(
        &mut self,
        lab: &mut dyn Lab,
        trial: &Trial,
        suspects: Vec<(Suspect, Trend)>,
        faint: Option<Key>,
    ) -> Vec<Case> {
        let fallen = trial.fallen_most();
        let keys: Vec<Key> =
            suspects.iter().map(|(suspect, _)| suspect.key()).chain(fallen.clone()).chain(faint).collect();
        let mut origins = lab.origins(&keys);
        if let Some((key, origin)) = faint.and_then(|key| Some((key, origins.pop()?))) {
            self.notes.push(format!(
                "Growth of {} in {} was too faint to judge, in {}. Ten times the --requests would settle it.",
                size(trial.growth(&[key]).bytes.max(0) as u64),
                count(trial.span(Unit::Request) as u64, "request"),
                Frame::show(&origin.stack).first().map_or("an unknown place", String::as_str)
            ));
        }
        let fallen: Vec<(Key, Origin)> = fallen.into_iter().zip(origins.split_off(suspects.len())).collect();
        let open = |((suspect, trend), origin): ((Suspect, Trend), Origin)| Case {
            trend: if trial.is_level_with_its_twins(&suspect, &origin, &fallen) {
                Trend::Level
            } else {
                trend
            },
            suspect,
            origin,
            controls: Controls::default(),
        };
        // A bounded cache may be filled by way of another caller. Below its known size that is no news.
        let is_news = |case: &Case| {
            let line = Frame::show(&case.origin.stack).into_iter().next();
            let most = line.and_then(|line| self.bounded_lines.get(&line));
            most.is_none_or(|most| trial.growth(&case.suspect.keys).bytes > *most)
        };
        suspects.into_iter().zip(origins).map(open).filter(is_news).collect()
    }

    /// Names the cause, and remembers it for the workloads that follow.
    fn close(&mut self, case: Case, trial: &Trial, workload: &Workload) -> Finding {
        let Case { suspect, trend, mut origin, controls } = case;
        let cause = name_cause(suspect.key(), trend, controls);
        origin.unit = origin.unit.or_else(|| unit_of_rounds(trial, &suspect.keys));
        let finding = Finding::new(cause, trial, &suspect, controls, origin, Unit::Request);
        if finding.verdict() == crate::Verdict::Clean {
            let most = trial.values(&suspect.keys).into_iter().max().unwrap_or(0);
            self.bounded.insert(suspect.key(), most);
            if let Some(line) = finding.stack.first() {
                *self.bounded_lines.entry(line.clone()).or_default() += most;
            }
        } else {
            self.known.extend(&suspect.keys);
        }
        Finding { workload: Some(workload.pattern.to_string()), ..finding }
    }

    pub(super) fn is_faint(&self, trial: &Trial, suspect: &Suspect) -> bool {
        let limit = self.horizon.faint_limit(trial.span(Unit::Request) as u64);
        matches!(suspect.key(), Key::Site(..)) && trial.growth(&suspect.keys).bytes < limit
    }

    fn matters(&self, trial: &Trial, suspect: &Suspect, trend: Trend) -> bool {
        let (key, last) = (suspect.key(), trial.live(&suspect.keys, trial.len() - 1));
        match (trend, self.bounded.get(&key)) {
            (Trend::Level, None) => {
                trial.is_bounded_growth(suspect, SMALLEST_BOUNDED.max(16 * trial.noise.fixed))
            }
            (Trend::Level, Some(_)) => false,
            (_, Some(most)) => last.bytes > *most,
            (_, None) => true,
        }
    }

    /// Growth with new inputs that is still under a declared cap may yet level off.
    fn apply_cache_limit(&self, findings: &mut [Finding]) {
        let caches = under_cap(findings, Cause::GrowingCache, self.cache_limit);
        let smaller = (caches.iter().map(|cache| cache.bytes).sum::<u64>() >> 22).max(1);
        for finding in caches {
            finding.advice = format!(
                "To settle it, lower the cache's cap to {smaller} MiB (for llama-server: --cache-ram {smaller}) and run again \
                 with --cache-limit {smaller}MiB, or give a --budget long enough to pass the cap."
            );
        }
    }
}
