//! Runs the experiments that the investigator asks for, on any subject that the harness drives.

use std::time::{Duration, Instant};

use super::hunt::Hunt;
use crate::evidence::{Evidence, Experiment, Record, Stacks, Trial, Work};
use crate::halt::Halt;
use crate::investigate::{Step, next};
use crate::judge::judge;
use crate::thresholds::{Horizon, LEAST_ROUNDS, READING_STEP};
use crate::workload::{Round, Workload};

/// The repeat control goes round this many rounds of inputs, and is read at the same point of each cycle.
const CYCLE: u64 = 3;

/// Somewhere to run traced experiments.
pub(super) trait Lab {
    /// Starts a fresh subject, where that is possible and matters.
    fn begin(&mut self, workload: &Workload, experiment: Experiment) -> Result<(), Halt>;
    fn round(&mut self, round: Round) -> Result<(), Halt>;
    /// Takes a reading, with no request in flight.
    fn read(&mut self);
    /// All that has been read since the experiment began, and the stacks of the whole run.
    fn records(&mut self) -> (Work, Vec<Record>, Stacks);
}

pub(super) fn label(experiment: Experiment) -> &'static str {
    match experiment {
        Experiment::Repeats => "control with repeated inputs",
        Experiment::LargestFirst => "control with the largest first",
        Experiment::Observed | Experiment::Survey | Experiment::NewInputs => "tracing",
    }
}

/// The round at which the reading after the one at `done` is due.
pub(super) fn next_reading(done: u64) -> u64 {
    done + ((done as f64 * READING_STEP) as u64).max(1)
}

pub(super) struct Investigation<'a> {
    pub hunt: &'a Hunt,
    pub workloads: &'a [Workload],
    pub horizon: Horizon,
    pub evidence: &'a mut Evidence,
}

impl Investigation<'_> {
    /// Without a deadline, the load that was asked for is still to be run, and the budget starts after it.
    pub fn run(&mut self, lab: &mut dyn Lab, mut deadline: Option<Instant>) -> Result<(), Halt> {
        // A load that is none of the harness's workloads can only be observed.
        let first =
            if self.evidence.workloads.is_empty() { Experiment::Observed } else { Experiment::NewInputs };
        let scope = self.hunt.scope(self.horizon, first, self.workloads);
        let (mut start, mut is_running) = (Instant::now(), false);
        loop {
            let left = deadline
                .map_or(self.hunt.budget, |deadline| deadline.saturating_duration_since(Instant::now()));
            let judgement = judge(self.evidence, self.hunt.settings());
            let rounds = match next(&scope, self.evidence, &judgement, left.as_secs_f64(), is_running) {
                None => return Ok(()),
                Some(Step::Continue(rounds)) => rounds,
                Some(Step::Begin { workload, experiment, rounds }) => {
                    lab.begin(&self.workloads[workload], experiment)?;
                    let trial = Trial {
                        workload: (experiment != Experiment::Observed).then_some(workload),
                        experiment,
                        work: Work::default(),
                        seconds: 0.0,
                        records: Vec::new(),
                    };
                    self.evidence.trials.push(trial);
                    start = Instant::now();
                    rounds
                }
            };
            let soak = self.hunt.duration.filter(|_| deadline.is_none()).unwrap_or_default();
            let outcome = self.rounds(lab, rounds, soak, deadline);
            deadline = deadline.or(Some(Instant::now() + self.hunt.budget));

            let (work, records, stacks) = lab.records();
            self.evidence.stacks = stacks;
            let trial = self.evidence.trials.last_mut().expect("a trial has begun");
            (trial.work, trial.records, trial.seconds) = (work, records, start.elapsed().as_secs_f64());
            // A subject that has filled its memory in a replay can be started again for the controls.
            let is_replay = self.evidence.trials[0].experiment == Experiment::Survey;
            is_running = outcome.is_ok();
            outcome.or_else(
                |halt| if is_replay && matches!(halt, Halt::Full(_)) { Ok(()) } else { Err(halt) },
            )?;
        }
    }

    fn rounds(
        &self,
        lab: &mut dyn Lab,
        count: u64,
        soak: Duration,
        deadline: Option<Instant>,
    ) -> Result<(), Halt> {
        let (trial, start) = (self.evidence.trials.last().expect("a trial has begun"), Instant::now());
        let cycle = if trial.experiment == Experiment::Repeats { CYCLE } else { 1 };
        // A control's inputs are new again, in case a cache outlives its subject.
        let used =
            self.evidence.trial(trial.workload, Experiment::NewInputs).map_or(0, |first| first.work.rounds);
        let (first, mut due) = (trial.work.rounds, next_reading(trial.work.rounds));
        for done in first + 1.. {
            lab.round(match (trial.experiment, done - 1) {
                (Experiment::Repeats, index) => Round::Repeat((index % CYCLE) as usize),
                (Experiment::LargestFirst, 0) => Round::Largest((3 * used + LEAST_ROUNDS) as usize),
                (Experiment::LargestFirst, index) => Round::New((used + index) as usize),
                (_, index) => Round::New(index as usize),
            })?;
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let is_last = is_late || done >= first + count && start.elapsed() >= soak;
            if done % cycle == 0 && (done >= due || is_last) {
                lab.read();
                due = next_reading(done);
                if is_last {
                    break;
                }
            }
        }
        Ok(())
    }
}
