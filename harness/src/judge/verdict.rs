//! The one function that decides a verdict, for every kind of target.

use std::cmp::Reverse;

use super::balance::Balance;
use super::cases::{Case, Settings};
use super::cause::{Cause, Kind, Rule, Verdict};
use super::merge;
use super::trial::{self, Sensitivity};
use super::window::Windows;
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Trial};
use crate::thresholds::{CAP_SLACK, LEAST_ROUNDS};

#[derive(Debug, Clone)]
pub(crate) struct Judgement<'a> {
    pub verdict: Verdict,
    /// Those that decide the verdict come first, largest first. What phases kept comes last.
    pub findings: Vec<Case<'a>>,
    /// Growth that has not stopped, but is within the tolerance. Largest first.
    pub below_tolerance: Vec<Case<'a>>,
    pub reasons: Vec<InconclusiveReason>,
    /// Of the load that was asked for.
    pub sensitivity: Option<Sensitivity>,
    /// One for each process of that load's first trial.
    pub balances: Vec<Balance<'a>>,
}

pub(crate) fn judge(evidence: &Evidence, settings: Settings) -> Judgement<'_> {
    let (mut findings, mut below_tolerance, mut reasons) = (Vec::new(), Vec::new(), evidence.reasons.clone());
    let (mut sensitivity, mut balances) = (None, None);
    let is_control =
        |trial: &&Trial| matches!(trial.experiment, Experiment::Repeats | Experiment::LargestFirst);
    for trial in evidence.trials.iter().filter(|trial| !is_control(trial)) {
        let mut outcome = trial::examine(evidence, trial, settings);
        reasons.extend(outcome.reasons);
        sensitivity = sensitivity.or(outcome.sensitivity.filter(|_| trial.workload.unwrap_or(0) == 0));

        let mut cases = merge::within_trial(outcome.cases, &evidence.stacks);
        settings.cache_limit.inspect(|cap| apply_cap(&mut cases, *cap));
        outcome.balances.iter_mut().for_each(|balance| settle(balance, &cases));
        balances = balances.or(Some(outcome.balances));
        // A survey only says where to look. What it leaves open, the traced trial of its workload settles.
        if trial.experiment == Experiment::Survey && is_traced_at_length(evidence, trial) {
            cases.retain(|case| !case.is_open() || case.cause == Some(Cause::KvLeak));
        }
        below_tolerance.extend(cases.extract_if(.., |case| case.rule == Rule::BelowTolerance));
        // A launcher's own settling is of no interest, and neither is what a subject that the harness loaded has kept.
        cases.retain(|case| {
            case.is_open()
                || case.verdict() == Verdict::Leak
                || !case.record.is_launcher && (trial.workload.is_none() || case.cause != Some(Cause::Kept))
        });
        merge::across_trials(&mut findings, cases, &evidence.stacks);
    }
    let is_run = |workload: &usize| evidence.trials.iter().any(|trial| trial.workload == Some(*workload));
    reasons.extend(
        (0..evidence.workloads.len()).filter(|workload| !is_run(workload)).map(InconclusiveReason::Skipped),
    );
    findings.sort_by_key(|case| Reverse((case.verdict(), case.cause != Some(Cause::Kept), case.bytes)));
    below_tolerance.sort_by_key(|case: &Case| Reverse(case.bytes));

    // Clean is earned: everything was seen and run, and growth has a bound.
    let best =
        if reasons.is_empty() && sensitivity.is_some() { Verdict::Clean } else { Verdict::Inconclusive };
    let verdict = findings.iter().map(Case::verdict).fold(best, Verdict::max);
    Judgement {
        verdict,
        findings,
        below_tolerance,
        reasons,
        sensitivity,
        balances: balances.unwrap_or_default(),
    }
}

/// Gives each entry that belongs to a case the kind and the rule that the case has ended with.
fn settle(balance: &mut Balance, cases: &[Case]) {
    for (place, _) in &mut balance.entries {
        if let Some(case) =
            place.case.and_then(|number| cases.iter().find(|case| case.numbers.contains(&number)))
        {
            let is_settled = case.rule != Rule::BelowTolerance && case.verdict() != Verdict::Inconclusive;
            (place.kind, place.rule) =
                (case.cause.filter(|_| is_settled).map_or(Kind::Unknown, Cause::kind), case.rule);
            place.stack = case.stack().filter(|_| case.rule != Rule::BelowTolerance);
        }
    }
}

fn is_traced_at_length(evidence: &Evidence, survey: &Trial) -> bool {
    evidence.trial(survey.workload, Experiment::NewInputs).is_some_and(|traced| {
        traced.work.rounds >= survey.work.rounds.min(LEAST_ROUNDS)
            && traced.records.iter().any(|record| Windows::of_marks(record).is_some())
    })
}

/// Growth that follows new inputs, or may, and is still under a declared cap can yet level off.
fn apply_cap(cases: &mut [Case], cap: u64) {
    let is_filling = |case: &Case| {
        case.cause == Some(Cause::GrowingCache)
            || case.rule == Rule::SteadyRise
                && case.cause == Some(Cause::Leak)
                && case.rises_on_repeats.is_none()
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
