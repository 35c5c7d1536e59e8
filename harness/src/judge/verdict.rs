//! The one function that decides a verdict, for every kind of target.

use std::cmp::Reverse;

use super::cases::Case;
use super::cause::{Cause, Verdict};
use super::trend::Direction;
use super::trial::{self, Sensitivity};
use super::{controls, merge, window};
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Trial};
use crate::thresholds::{CAP_SLACK, LEAST_ROUNDS};

/// What the user has said.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Settings {
    pub tolerance: Option<u64>,
    pub cache_limit: Option<u64>,
}

#[derive(Debug, Clone)]
pub(crate) struct Judgement {
    pub verdict: Verdict,
    /// Those that decide the verdict come first, largest first.
    pub findings: Vec<Case>,
    /// Growth that has not stopped, but is within the tolerance. Largest first.
    pub below_tolerance: Vec<Case>,
    pub reasons: Vec<InconclusiveReason>,
    /// Of the load that was asked for.
    pub sensitivity: Option<Sensitivity>,
}

pub(crate) fn judge(evidence: &Evidence, settings: Settings) -> Judgement {
    let (mut findings, mut below_tolerance, mut reasons, mut sensitivity) =
        (Vec::new(), Vec::new(), evidence.reasons.clone(), None);
    let is_control =
        |trial: &&Trial| matches!(trial.experiment, Experiment::Repeats | Experiment::LargestFirst);
    for trial in evidence.trials.iter().filter(|trial| !is_control(trial)) {
        let outcome = trial::examine(trial, &evidence.stacks, settings.tolerance);
        reasons.extend(outcome.reasons);
        sensitivity = sensitivity.or(outcome.sensitivity.filter(|_| trial.workload.unwrap_or(0) == 0));

        let mut cases = outcome.cases;
        // A survey only says where to look. What it leaves open, the traced trial of its workload settles.
        if trial.experiment == Experiment::Survey && is_traced_at_length(evidence, trial) {
            cases.retain(|case| case.direction == Direction::Level || case.cause.is_some());
        }
        cases.iter_mut().filter(|case| case.cause.is_none()).for_each(|case| controls::name(case, evidence));
        let (within_tolerance, cases): (Vec<Case>, _) =
            cases.into_iter().partition(|case| case.is_below_tolerance);
        let mut cases = merge::within_trial(cases, &within_tolerance, &evidence.stacks);
        settings.cache_limit.inspect(|cap| apply_cap(&mut cases, *cap));
        merge::across_trials(&mut findings, cases, &evidence.stacks);
        below_tolerance.extend(within_tolerance);
    }
    let is_run = |workload: &usize| evidence.trials.iter().any(|trial| trial.workload == Some(*workload));
    reasons.extend(
        (0..evidence.workloads.len()).filter(|workload| !is_run(workload)).map(InconclusiveReason::Skipped),
    );
    findings.sort_by_key(|case| Reverse((case.verdict(), case.bytes)));
    below_tolerance.sort_by_key(|case: &Case| Reverse(case.bytes));

    // Clean is earned: everything was seen and run, and growth has a bound.
    let best =
        if reasons.is_empty() && sensitivity.is_some() { Verdict::Clean } else { Verdict::Inconclusive };
    let verdict = findings.iter().map(Case::verdict).fold(best, Verdict::max);
    Judgement { verdict, findings, below_tolerance, reasons, sensitivity }
}

fn is_traced_at_length(evidence: &Evidence, survey: &Trial) -> bool {
    evidence.trial(survey.workload, Experiment::NewInputs).is_some_and(|traced| {
        traced.work.rounds >= survey.work.rounds.min(LEAST_ROUNDS)
            && traced.records.iter().any(|record| !window::parts(record).is_empty())
    })
}

/// Growth that follows new inputs, or may, and is still under a declared cap can yet level off.
fn apply_cap(cases: &mut [Case], cap: u64) {
    let is_filling = |case: &Case| {
        case.cause == Some(Cause::GrowingCache)
            || case.cause == Some(Cause::Leak) && case.rises_on_repeats.is_none()
    };
    let filled: u64 = cases.iter().filter(|case| is_filling(case)).map(|case| case.bytes).sum();
    for case in cases {
        if is_filling(case) && filled < cap {
            case.under_cap = Some(cap);
            case.cause = case.cause.filter(|cause| *cause == Cause::GrowingCache);
        } else if (is_filling(case) || case.cause == Some(Cause::BoundedCache))
            && case.bytes as f64 > CAP_SLACK * cap as f64
        {
            case.over_cap = Some(cap);
        }
    }
}
