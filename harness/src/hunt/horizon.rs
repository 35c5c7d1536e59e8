//! How long a trial with new inputs goes on.

use std::time::{Duration, Instant};

use super::control::CYCLE;
use super::inquiry::{Inquiry, Lab};
use crate::Workload;
use crate::diagnose::{Suspect, Trend, Trial, Work};
use crate::probe::process::available_memory;
use crate::report::Run;
use crate::workload::Round;
use crate::workload::drive::Halt;

/// No trend is decided in fewer rounds than this, unless time runs out.
pub(crate) const MIN_ROUNDS: usize = 9;
/// A trial stops before leaked threads or descriptors reach the usual limits.
const MAX_LEAKED_HANDLES: i64 = 400;
const FAINT_BYTES_PER_REQUEST: i64 = 1 << 10;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Horizon {
    pub requests: u64,
    pub steps: u64,
    pub tokens: u64,
    /// Growth of less than this, and of less than `FAINT_BYTES_PER_REQUEST`, is too faint to call a leak.
    /// A server's log buffers and the like take thousands of requests to fill.
    pub faint_bytes: i64,
}

impl Horizon {
    /// Growth below this, over so many requests, is too faint to call a leak.
    pub fn faint_limit(self, requests: u64) -> i64 {
        self.faint_bytes.min(FAINT_BYTES_PER_REQUEST * requests as i64)
    }

    /// A subject that counts no tokens, or takes whole requests in a step, gets there by requests alone.
    fn is_reached(self, work: &Work) -> bool {
        let enough = work.steps >= self.steps && work.tokens() >= self.tokens;
        work.requests >= self.requests * if enough { 1 } else { 25 }
    }
}

/// A trial, and whether it went on until it was decided.
pub(super) struct Evidence {
    pub trial: Trial,
    pub horizon: Option<usize>,
    pub halt: Option<Halt>,
}

impl Inquiry {
    /// Runs rounds of new inputs until each thing that grew has a trend, or until it is clear that
    /// nothing new did.
    pub(super) fn new_inputs(
        &mut self,
        lab: &mut dyn Lab,
        workload: &Workload,
        survey: Option<&Run>,
    ) -> Evidence {
        let (mut trial, mut horizon, start) = (Trial::new(lab.noise()), None, Instant::now());
        // The rest of the time is for the controls, and the other half of the inputs too.
        let stop = start + self.deadline.saturating_duration_since(start) / 2;
        let seen = survey.map_or(self.judged_rounds + 1, |run| run.work.rounds as usize);
        let mut was_under_cap = false;
        for round in 0..(workload.new_rounds() / 2).max(seen) {
            match lab.round(Round::New(round)) {
                Ok(reading) => trial.push(&reading),
                Err(halt) => return Evidence { trial, horizon: None, halt: Some(halt) },
            }
            let (work, suspects) = (trial.marks[round].0, trial.suspects(&self.known));
            let is_long_enough = |time: Duration| self.horizon.is_reached(&work) || start.elapsed() >= time;
            if suspects.is_empty() {
                // State that outlives a subject is full from the survey, and shows only on newer inputs.
                let is_explained = survey.is_none() || self.known.iter().any(|key| trial.grew(&[*key]));
                if round + 1 >= seen && is_explained
                    || round + 1 >= 2 * seen && is_long_enough(self.share / 10)
                {
                    let note = format!(
                        "The {} workload kept a little memory once, and not again when it was traced.",
                        workload.pattern
                    );
                    self.notes.extend((!is_explained).then_some(note));
                    return Evidence { trial, horizon: Some(round), halt: None };
                }
            } else if round >= MIN_ROUNDS && (survey.is_some() || round + 1 >= seen) {
                let is_under_cap = self.can_reach_cap(&trial, &suspects, stop);
                if horizon.is_none() && is_long_enough(self.share) || is_under_cap || was_under_cap {
                    horizon = Some(round + usize::from(is_under_cap));
                }
                was_under_cap = is_under_cap;
                let trend = |suspect: &Suspect| match horizon {
                    _ if self.is_faint(&trial, suspect) => {
                        match start.elapsed() >= self.share / 5 || self.faint.contains(&suspect.key()) {
                            true => Trend::Level,
                            false => trial.trend(suspect, Some(round)).min(Trend::Undecided),
                        }
                    }
                    Some(horizon) => trial.trend(suspect, Some(horizon.min(round))),
                    None if self.bounded.contains_key(&suspect.key()) => trial.trend(suspect, Some(round)),
                    None => Trend::Undecided,
                };
                let may_rise = horizon.is_some() && !is_under_cap;
                if suspects
                    .iter()
                    .map(trend)
                    .all(|trend| trend == Trend::Level || trend == Trend::Rising && may_rise)
                {
                    return Evidence {
                        trial,
                        horizon: Some(horizon.unwrap_or(round).min(round)),
                        halt: None,
                    };
                }
            }
            let has_many_handles = suspects
                .iter()
                .any(|s| s.key().is_count() && trial.growth(&s.keys).count > MAX_LEAKED_HANDLES);
            if round + 1 >= if survey.is_some() { seen.min(CYCLE) } else { seen } && Instant::now() >= stop
                || has_many_handles
            {
                break;
            }
        }
        let is_quiet = trial.len() >= seen && trial.suspects(&self.known).is_empty();
        Evidence { horizon: is_quiet.then_some(trial.len()), trial, halt: None }
    }

    /// Whether growth is still under a declared cap that, at this rate, there is time to run well past.
    fn can_reach_cap(&self, trial: &Trial, suspects: &[Suspect], stop: Instant) -> bool {
        let Some(limit) = self.cache_limit else { return false };
        let single = suspects.iter().filter(|suspect| suspect.keys.len() == 1 && suspect.key().is_heap());
        let grown: i64 = single.map(|suspect| trial.growth(&suspect.keys).bytes).sum();
        let (target, seconds) = (limit as f64 * 1.25, trial.marks[trial.len() - 1].1);
        let needed = 3.0 * seconds * target / grown.max(1) as f64 - seconds;
        let fits = available_memory().is_none_or(|available| limit < available / 2);
        (grown as f64) < target
            && fits
            && needed < stop.saturating_duration_since(Instant::now()).as_secs_f64()
    }
}
