//! Which version to try next, and where the verdict changes.

use serde::Serialize;

/// While every version that was tried has the same verdict, no more than these are tried.
const MOST_ALIKE: usize = 17;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Clean,
    Leak,
    Skipped,
}

/// One for each version, in order; `None` until it is tried.
pub(crate) struct Outcomes(pub Vec<Option<Outcome>>);

impl Outcomes {
    fn decided(&self) -> Vec<usize> {
        (0..self.0.len())
            .filter(|index| self.0[*index].is_some_and(|outcome| outcome != Outcome::Skipped))
            .collect()
    }

    /// The last version with one verdict and the first with the other, for each change that has been seen.
    pub fn changes(&self) -> Vec<[usize; 2]> {
        self.decided()
            .array_windows()
            .copied()
            .filter(|[before, after]| self.0[*before] != self.0[*after])
            .collect()
    }

    /// The ends come first. If they agree, a leak may still have come and gone between them.
    pub fn next(&self) -> Option<usize> {
        let (decided, untried) =
            (self.decided(), || (0..self.0.len()).filter(|index| self.0[*index].is_none()));
        let outside = untried().find(|index| decided.first().is_none_or(|first| index < first));
        let outside = outside.or_else(|| untried().rfind(|index| Some(index) > decided.last()));
        let middle = |[before, after]: [usize; 2]| {
            untried()
                .filter(|index| (before..after).contains(index))
                .min_by_key(|index| (2 * index).abs_diff(before + after))
        };
        let mut gaps = self.changes();
        if gaps.is_empty() && decided.len() < MOST_ALIKE {
            gaps = decided.array_windows().copied().collect();
            gaps.sort_by_key(|[before, after]| std::cmp::Reverse(after - before));
        }
        outside.or_else(|| gaps.into_iter().find_map(middle))
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Clean, Leak, Skipped};
    use super::*;

    fn search(truth: &[Outcome]) -> Outcomes {
        let mut outcomes = Outcomes(vec![None; truth.len()]);
        while let Some(index) = outcomes.next() {
            assert!(outcomes.0[index].replace(truth[index]).is_none());
        }
        outcomes
    }

    #[test]
    fn a_change_is_found_past_any_skips_in_few_tries() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (count, skips, kinds) =
                (rng.usize(2..300), rng.f64() / 2.0, if rng.bool() { [Clean, Leak] } else { [Leak, Clean] });
            let first = rng.usize(1..count);
            let truth =
                Vec::from_iter((0..count).map(|index| {
                    if rng.f64() < skips { Skipped } else { kinds[usize::from(index >= first)] }
                }));
            let (outcomes, all) = (search(&truth), Outcomes(truth.iter().copied().map(Some).collect()));
            assert_eq!(outcomes.changes(), all.changes());
            assert!(outcomes.decided().len() <= MOST_ALIKE);
        }
    }

    #[test]
    fn a_leak_that_came_and_went_has_two_changes() {
        assert_eq!(
            search(&[Clean, Clean, Clean, Clean, Clean, Leak, Leak, Clean]).changes(),
            [[4, 5], [6, 7]]
        );
    }
}
