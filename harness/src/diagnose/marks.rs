//! Causes for a program that drives itself. It cannot be steered into control runs, so they are
//! inferred from what its calls and rounds happened to do.

use std::collections::BTreeSet;

use super::{Cause, Controls, Key, Suspect, Trend, Trial, name_cause};

/// Bounded growth below this is not worth a finding in a program whose every buffer is traced.
const SMALLEST_BOUNDED: i64 = 64 << 10;

/// The sites that stepped up only at calls with more tokens than any before, and stayed flat through
/// at least one call that had no more.
pub(crate) fn high_water_marks(calls: &Trial) -> Vec<Suspect> {
    let is_mark = |suspect: &Suspect| {
        let (values, noise) = (calls.values(&suspect.keys), calls.noise_of(&suspect.keys).over(1));
        let is_largest =
            |index: usize| calls.marks[index].0.largest_call > calls.marks[index - 1].0.largest_call;
        let gain = |index: usize| values[index] - values[index - 1];
        let Some(first_step) = (1..values.len()).find(|index| gain(*index) > noise) else { return false };
        let others = || (1..values.len()).filter(|index| !is_largest(*index));
        is_largest(first_step)
            && others().any(|index| index > first_step)
            && others().map(gain).filter(|gain| *gain > 0).sum::<i64>() <= noise
    };
    calls
        .suspects(&BTreeSet::new())
        .into_iter()
        .filter(|suspect| !suspect.key().is_count() && is_mark(suspect))
        .collect()
}

/// What else grew between the readings of `trial`. A rise that does not stop is called a leak, though
/// only a run that repeats its inputs could tell it from a cache that has no cap.
pub(crate) fn infer_causes(
    trial: &Trial,
    known: &BTreeSet<Key>,
    by_clock: bool,
) -> Vec<(Suspect, Option<Cause>)> {
    let judge = |suspect: Suspect| {
        // The clock cannot tell start-up from the work that follows, so a rise must last to near the end.
        let trend = trial.trend(&suspect, by_clock.then_some(trial.len() * 3 / 4));
        let assumed = Controls { rises_on_repeats: Some(true), rises_after_largest: None };
        let cause = name_cause(suspect.key(), trend, assumed);
        (trend != Trend::Level || trial.is_bounded_growth(&suspect, SMALLEST_BOUNDED))
            .then_some((suspect, cause))
    };
    trial.suspects(known).into_iter().filter_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::{Live, Reading, Work};
    use crate::trace::table::Kind;

    fn is_high_water(tokens: &[u64], bytes: &[i64]) -> bool {
        let (mut calls, mut work) = (Trial::default(), Work::default());
        for (&tokens, &bytes) in tokens.iter().zip(bytes) {
            work.largest_call = work.largest_call.max(tokens);
            calls.push(&Reading {
                work,
                seconds: 0.0,
                live: vec![(Key::Site(Kind::Heap, 0), Live { bytes, count: 1 })],
            });
        }
        !high_water_marks(&calls).is_empty()
    }

    #[test]
    fn a_high_water_mark_needs_a_flat_call_that_was_not_the_largest() {
        let tokens = [1000, 1000, 500, 1500, 1500, 2000, 1000, 2000];
        assert!(is_high_water(&tokens, &[132, 132, 132, 202, 202, 404, 404, 404]));
        assert!(!is_high_water(&tokens, &[132, 133, 134, 202, 203, 404, 405, 406]));
        assert!(!is_high_water(&[1, 2, 3, 4, 5], &[1, 2, 3, 4, 5]));
        assert!(!is_high_water(&[0; 5], &[1, 2, 2, 2, 2]));
    }
}
