//! The control runs: the same inputs again, and the largest input first.

use std::time::Instant;

use super::inquiry::{Experiment, Inquiry, Lab};
use crate::Workload;
use crate::diagnose::{Controls, Key, Suspect, Trend, Trial, rises};
use crate::workload::Round;
use crate::workload::drive::Halt;

/// The repeat control goes round the rounds in which growth was first seen.
pub(super) const CYCLE: usize = 3;

impl Inquiry {
    /// Runs one control for the suspects whose cause it could settle, and fills in what it showed.
    pub(super) fn control(
        &self,
        lab: &mut dyn Lab,
        workload: &Workload,
        experiment: Experiment,
        first: &Trial,
        judged: &mut [(Suspect, Trend, Controls)],
    ) -> Result<(), Halt> {
        let repeats = experiment == Experiment::Repeats;
        let needs_it = |(suspect, trend, controls): &&mut (Suspect, Trend, Controls)| match trend {
            _ if suspect.key().is_count() => false,
            Trend::Rising => repeats || controls.rises_on_repeats == Some(false),
            Trend::Level => !repeats,
            Trend::Undecided => false,
        };
        let mut open: Vec<_> = judged.iter_mut().filter(needs_it).collect();
        if open.is_empty() || Instant::now() >= self.deadline {
            return Ok(());
        }
        // As many rounds as it took to see the growth. The inputs are new again, in case a cache outlives its subject.
        let rise = |(suspect, ..): &&mut (Suspect, Trend, Controls)| {
            rises(&first.values(&suspect.keys)).last().unwrap_or(0)
        };
        let length = open.iter().map(rise).max().unwrap_or(0).max(2 * CYCLE);
        let new = first.len()..(first.len() + length).min(workload.new_rounds().max(first.len() + 1));
        let steps = first.marks[length.min(first.len() - 1)].0.steps;

        lab.begin(workload, experiment)?;
        let (mut trial, start) = (Trial::new(lab.noise()), Instant::now());
        let stop = self.deadline.min(start + 2 * self.share);
        // A cache's entries may move from one site to another as they are used again, so those are added up.
        let together: Vec<Key> =
            open.iter().flat_map(|(suspect, ..)| suspect.keys.clone()).filter(|key| key.is_heap()).collect();
        let has_risen = |trial: &Trial, Suspect { keys }: &Suspect, trend: Trend| {
            let (steps, growth) = (Vec::from_iter(rises(&trial.values(keys))), trial.growth(keys).bytes);
            if repeats {
                let keeps_rising = steps.len() >= 2 && 2 * steps[steps.len() - 1] >= trial.len() - 1;
                let has_moved = keys[0].is_heap() && trial.growth(&together).bytes < growth / 2;
                return trial.grew(keys) && keeps_rising && !has_moved;
            }
            // A buffer may double once more for a batch that is one token larger. A cache fills by steps.
            let least_steps =
                if trend == Trend::Level { rises(&first.values(keys)).count().min(2) } else { 1 };
            trial.grew(keys) && steps.len() >= least_steps && 4 * growth >= first.growth(keys).bytes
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
                || (!repeats || trial.len() > CYCLE + 1)
                    && open.iter().all(|(suspect, trend, _)| has_risen(&trial, suspect, *trend))
            {
                break;
            }
        }
        for (suspect, trend, controls) in &mut open {
            let answer =
                Some(has_risen(&trial, suspect, *trend)).filter(|has_risen| *has_risen || is_complete);
            *(if repeats { &mut controls.rises_on_repeats } else { &mut controls.rises_after_largest }) =
                answer;
        }
        Ok(())
    }
}
