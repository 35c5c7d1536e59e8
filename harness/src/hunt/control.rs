//! The control runs: the same inputs again, and the largest input first.

use std::time::Instant;

use super::inquiry::{Case, Experiment, Inquiry, Lab};
use crate::Workload;
use crate::diagnose::{Key, Trend, Trial, rises, rises_after_largest, rises_on_repeats};
use crate::workload::Round;
use crate::workload::drive::Halt;

/// The repeat control goes round the rounds in which growth was first seen.
pub(super) const CYCLE: usize = 3;

impl Inquiry {
    /// Runs one control for the cases whose cause it could settle, and fills in what it showed.
    pub(super) fn control(
        &self,
        lab: &mut dyn Lab,
        workload: &Workload,
        experiment: Experiment,
        first: &Trial,
        cases: &mut [Case],
    ) -> Result<(), Halt> {
        let repeats = experiment == Experiment::Repeats;
        let needs_it = |case: &&mut Case| match case.trend {
            _ if case.suspect.key().is_count() => false,
            Trend::Rising => repeats || case.controls.rises_on_repeats == Some(false),
            Trend::Level => !repeats,
            Trend::Undecided => false,
        };
        let open: Vec<&mut Case> = cases.iter_mut().filter(needs_it).collect();
        if open.is_empty() || Instant::now() >= self.deadline {
            return Ok(());
        }
        // As many rounds as it took to see the growth. The inputs are new again, in case a cache outlives its subject.
        let last_rise = |case: &&mut Case| rises(&first.values(&case.suspect.keys)).last();
        let length = open.iter().filter_map(last_rise).fold(2 * CYCLE, usize::max);
        let new = first.len()..(first.len() + length).min(workload.new_rounds().max(first.len() + 1));
        let steps = first.marks[length.min(first.len() - 1)].0.steps;

        lab.begin(workload, experiment)?;
        let (mut trial, start) = (Trial::new(lab.noise()), Instant::now());
        let stop = self.deadline.min(start + 2 * self.share);
        let has_risen = |trial: &Trial, case: &Case| match repeats {
            true => {
                let is_twin = |other: &&&mut Case| {
                    other.suspect == case.suspect || other.origin.is_same_place(&case.origin)
                };
                let place: Vec<Key> =
                    open.iter().filter(is_twin).flat_map(|twin| twin.suspect.keys.clone()).collect();
                rises_on_repeats(first, trial, &case.suspect.keys, &place)
            }
            false => rises_after_largest(first, trial, &case.suspect.keys, case.trend),
        };
        let mut is_complete = false;
        for index in 0.. {
            let reading = lab.round(match index {
                _ if repeats => Round::Repeat(index % CYCLE),
                0 => Round::Largest(new.end - 1),
                _ => Round::New(new.start + index - 1),
            })?;
            // Repeats are compared at the same point of their cycle.
            if repeats && index % CYCLE != CYCLE - 1 {
                continue;
            }
            trial.push(&reading);
            let is_out_of_time = Instant::now() >= stop;
            is_complete = match repeats {
                true => trial.len() > 2 && (index >= length && reading.work.steps >= steps || is_out_of_time),
                false => index == new.len() || index >= new.len().div_ceil(3) && is_out_of_time,
            };
            if is_complete
                || Instant::now() >= self.deadline
                || (!repeats || trial.len() > CYCLE + 1) && open.iter().all(|case| has_risen(&trial, case))
            {
                break;
            }
        }
        let answers: Vec<bool> = open.iter().map(|case| has_risen(&trial, case)).collect();
        for (Case { controls, .. }, has_risen) in open.into_iter().zip(answers) {
            *(if repeats { &mut controls.rises_on_repeats } else { &mut controls.rises_after_largest }) =
                (has_risen || is_complete).then_some(has_risen);
        }
        Ok(())
    }
}
