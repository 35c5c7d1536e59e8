//! From a judgement to the next experiment, or none. It is a pure function, like the judge.

#[cfg(test)]
mod tests;

use crate::evidence::{Evidence, Experiment, InconclusiveReason, Trial, Work};
use crate::judge::{Case, Direction, Judgement, Verdict};
use crate::thresholds::{
    CAP_SLACK, FURTHEST, Horizon, LEAST_REQUESTS, LEAST_ROUNDS, LONGEST_WAITS, MOST_LEAKED_HANDLES,
};

/// What a target allows.
#[derive(Debug, Clone)]
pub(crate) struct Scope {
    pub horizon: Horizon,
    /// What is run first. A user's own load is `Observed`, and allows nothing else.
    pub experiment: Experiment,
    /// For each workload, the rounds that it has before its inputs come round again.
    pub new_rounds: Vec<u64>,
    /// Judged rounds, after the one that warms up.
    pub rounds: u64,
    pub budget_seconds: f64,
    pub cache_limit: Option<u64>,
    /// What the subject may grow by.
    pub room_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Begin {
        workload: usize,
        experiment: Experiment,
        rounds: u64,
    },
    /// So many more rounds of the last trial.
    Continue(u64),
}

/// `seconds_left` is of the budget, and `can_continue` says whether the last trial's subject is still running.
pub(crate) fn next(
    scope: &Scope,
    evidence: &Evidence,
    judgement: &Judgement,
    seconds_left: f64,
    can_continue: bool,
) -> Option<Step> {
    let inquiry = Inquiry { scope, evidence, judgement, seconds_left };
    let Some(last) = evidence.trials.last() else {
        return Some(Step::Begin { workload: 0, experiment: scope.experiment, rounds: scope.rounds + 1 });
    };
    if seconds_left <= 0.0 {
        return None;
    }
    let more = Some(last).filter(|_| can_continue).and_then(|last| inquiry.more_rounds(last));
    more.map(Step::Continue).or_else(|| inquiry.control(last.workload?)).or_else(|| inquiry.workload())
}

/// Whether its swings rule out `clean`. More readings find more of its troughs, which bound growth more closely.
fn is_noisy(trial: &Trial, judgement: &Judgement) -> bool {
    judgement.reasons.iter().any(|reason| {
        matches!(*reason, InconclusiveReason::Noise { workload, experiment, .. } if (workload, experiment) == (trial.workload, trial.experiment))
    })
}

struct Inquiry<'a> {
    scope: &'a Scope,
    evidence: &'a Evidence,
    judgement: &'a Judgement<'a>,
    seconds_left: f64,
}

impl Inquiry<'_> {
    fn cases<'c>(
        cases: &'c [Case<'c>],
        workload: Option<usize>,
        experiment: Experiment,
    ) -> impl Iterator<Item = &'c Case<'c>> + Clone {
        cases
            .iter()
            .filter(move |case| case.trial.workload == workload && case.trial.experiment == experiment)
    }

    fn lacks(&self, workload: Option<usize>, control: Experiment) -> bool {
        Self::cases(&self.judgement.findings, workload, Experiment::NewInputs)
            .any(|case| case.missing_control == Some(control))
    }

    fn control(&self, workload: usize) -> Option<Step> {
        let is_due = |control: &Experiment| {
            self.lacks(Some(workload), *control) && self.evidence.trial(Some(workload), *control).is_none()
        };
        let experiment = [Experiment::Repeats, Experiment::LargestFirst].into_iter().find(is_due)?;
        Some(Step::Begin { workload, experiment, rounds: LEAST_ROUNDS })
    }

    /// The workloads that are still to be traced. After a survey the brief ones go first: a line that they
    /// settle need not be settled at full size.
    fn waiting(&self) -> impl Iterator<Item = usize> {
        let is_waiting = |workload: &usize| match self.evidence.trial(Some(*workload), Experiment::Survey) {
            _ if self.evidence.trial(Some(*workload), Experiment::NewInputs).is_some() => false,
            Some(_) => Self::cases(&self.judgement.findings, Some(*workload), Experiment::Survey)
                .any(|case| case.cause.is_none()),
            None => self.evidence.trials[0].experiment != Experiment::Survey,
        };
        let count = self.evidence.workloads.len();
        (1..=count).map(move |next| next % count).filter(is_waiting)
    }

    fn workload(&self) -> Option<Step> {
        let workload = self.waiting().next()?;
        let surveyed =
            self.evidence.trial(Some(workload), Experiment::Survey).map(|survey| survey.work.rounds);
        Some(Step::Begin {
            workload,
            experiment: Experiment::NewInputs,
            rounds: surveyed.unwrap_or(3).clamp(3, LEAST_ROUNDS),
        })
    }

    /// A quarter more each time, so that a long trial is judged only now and then.
    fn more_rounds(&self, trial: &Trial) -> Option<u64> {
        let done = trial.work.rounds;
        // The other half of the new inputs is for the control.
        let new_rounds =
            trial.workload.map_or(0, |workload| self.scope.new_rounds[workload] / 2).saturating_sub(done);
        let (goes_on, available) = match trial.experiment {
            Experiment::NewInputs => (self.is_unsettled(trial), new_rounds),
            Experiment::Repeats => (self.lacks(trial.workload, Experiment::Repeats), u64::MAX),
            Experiment::LargestFirst => (self.lacks(trial.workload, Experiment::LargestFirst), new_rounds),
            Experiment::Observed => (done < LEAST_ROUNDS || self.is_unsettled(trial), u64::MAX),
            Experiment::Survey => (false, 0),
        };
        let affordable = (self.seconds_left * done as f64 / trial.seconds) as u64;
        Some((done / 4).min(affordable).max(1).min(available)).filter(|rounds| goes_on && *rounds > 0)
    }

    fn is_unsettled(&self, trial: &Trial) -> bool {
        let Horizon { requests, budget_share, .. } = self.scope.horizon;
        let share = budget_share * self.scope.budget_seconds;
        let open = Self::cases(&self.judgement.findings, trial.workload, trial.experiment)
            .filter(|case| case.is_open());
        let grown: u64 = open.clone().map(|case| case.bytes).sum();
        let has_many_handles =
            open.clone().any(|case| case.source.is_count() && case.blocks > MOST_LEAKED_HANDLES);
        // Half of the time that there was is kept for the controls.
        if trial.seconds >= self.seconds_left || grown >= self.scope.room_bytes || has_many_handles {
            return false;
        }
        let is_past_horizon =
            trial.work.rounds >= LEAST_ROUNDS && (self.is_reached(&trial.work) || trial.seconds >= share);
        let is_timed = trial.experiment == Experiment::Observed;
        let can_go_further =
            trial.work.requests < FURTHEST * requests && (!is_timed || trial.seconds < LONGEST_WAITS * share);
        if open.clone().next().is_some() {
            let is_undecided = open.clone().any(|case| case.direction == Direction::Undecided);
            return !is_past_horizon || is_undecided && can_go_further || self.can_pass_cap(trial, grown);
        }

        // What is merely small or noisy must leave time for the other workloads.
        let fair_share = (self.seconds_left + trial.seconds) / (self.waiting().count() + 2) as f64;
        let fair_share = if is_timed { share } else { fair_share };
        let mut small = Self::cases(&self.judgement.below_tolerance, trial.workload, trial.experiment);
        if (small.any(|case| case.direction == Direction::Rising) || is_noisy(trial, self.judgement))
            && !self.is_reached(&trial.work)
            && trial.seconds < fair_share
        {
            return true;
        }
        let is_brief = trial.work.requests < LEAST_REQUESTS && trial.seconds < fair_share.min(share / 10.0);
        match self.evidence.trial(trial.workload, Experiment::Survey) {
            // What the survey saw may be rare, or may have filled something that outlives its subject.
            Some(survey) => {
                !self.is_explained(trial) && (is_brief || trial.work.rounds < 2 * survey.work.rounds)
            }
            None => is_brief,
        }
    }

    /// Whether a line that is known to grow has grown here too.
    fn is_explained(&self, trial: &Trial) -> bool {
        let known = self
            .judgement
            .findings
            .iter()
            .filter(|case| case.verdict() == Verdict::Leak)
            .flat_map(|case| &case.shares);
        let known = std::collections::BTreeSet::from_iter(known.map(|share| share.stack));
        let mut sites = trial.records.iter().flat_map(|record| &record.sites);
        sites.any(|site| known.contains(&site.stack) && site.cohorts.iter().any(|cohort| cohort.born > 1))
    }

    fn is_reached(&self, work: &Work) -> bool {
        let Horizon { requests, steps, tokens, .. } = self.scope.horizon;
        work.requests >= requests * if work.steps >= steps && work.tokens() >= tokens { 1 } else { FURTHEST }
    }

    /// Whether growth is still under a declared cap that, at this pace, there is time and room to run well past.
    fn can_pass_cap(&self, trial: &Trial, grown: u64) -> bool {
        self.scope.cache_limit.is_some_and(|cap| {
            let target = CAP_SLACK * cap as f64;
            // It takes as long again to see a plateau, and as long as both for the controls.
            let seconds = 4.0 * trial.seconds * target / grown.max(1) as f64;
            (grown as f64) < target
                && cap < self.scope.room_bytes
                && seconds < self.seconds_left + trial.seconds
        })
    }
}
