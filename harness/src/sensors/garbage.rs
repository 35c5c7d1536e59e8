//! What a site's garbage says of its blocks that no search has been able to tell about.
//!
//! Garbage that waits for Python's collector ages exactly as a leak does. A search finds what there is at one moment,
//! and the site goes on making more.

use crate::evidence::Cohort;
use crate::thresholds::{GARBAGE_REACH, LEAST_READINGS};

/// The survivors of a single reading, among this many times as much garbage, are put down to a stale pointer.
const GARBAGE_FOR_A_STRAY: u64 = 100;

#[derive(Default)]
pub(super) struct Garbage {
    /// All that has been found.
    pub bytes: u64,
    /// Blocks from this reading on may be garbage that no search has seen, or that was still in use when one did.
    first_untold: u32,
    /// The last reading before the last search that found any.
    last_found: u32,
}

impl Garbage {
    /// `youngest` is the reading that first saw the youngest of it.
    pub fn add(&mut self, bytes: u64, youngest: u32, examined: u32) {
        *self = Self {
            bytes: self.bytes + bytes,
            first_untold: self.first_untold.max(youngest),
            last_found: examined,
        };
    }

    /// If that search found none here, all that it saw is in use.
    pub fn note_search(&mut self, examined: u32) {
        if self.last_found < examined {
            self.first_untold = self.first_untold.max(examined);
        }
    }

    /// Of the blocks that were too young to tell or have been freed, as many count as survived among the older ones.
    /// The rest are taken out of `cohorts` and returned.
    pub fn split_off(&self, cohorts: &mut Vec<Cohort>) -> Vec<Cohort> {
        let mut garbage = Vec::new();
        if self.bytes == 0 {
            return garbage;
        }
        let is_told = |cohort: &Cohort| cohort.died.is_none() && cohort.born < self.first_untold;
        let survivors = || cohorts.iter().filter(|cohort| is_told(cohort) && cohort.born > 0);
        let kept: u64 = survivors().map(|cohort| cohort.bytes).sum();
        let share =
            if survivors().count() < LEAST_READINGS { 0.0 } else { kept as f64 / (kept + self.bytes) as f64 };
        // A little garbage says little of much that follows it.
        let untold: u64 = cohorts
            .iter()
            .filter(|cohort| cohort.died.is_none() && !is_told(cohort))
            .map(|cohort| cohort.bytes)
            .sum();
        let share = f64::max(share, 1.0 - (GARBAGE_REACH * self.bytes) as f64 / untold as f64);
        let is_stray = survivors().count() == 1 && kept * GARBAGE_FOR_A_STRAY <= self.bytes;
        for cohort in cohorts.iter_mut().filter(|cohort| !is_told(cohort) || is_stray && cohort.born > 0) {
            let take = |all: &mut u64| {
                let taken = *all - (*all as f64 * share).ceil() as u64;
                *all -= taken;
                taken
            };
            garbage.push(Cohort {
                bytes: take(&mut cohort.bytes),
                blocks: take(&mut cohort.blocks),
                untouched_bytes: take(&mut cohort.untouched_bytes),
                ..*cohort
            });
        }
        cohorts.retain(|cohort| cohort.blocks > 0);
        garbage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(survivors: std::ops::Range<u32>, garbage: u64) -> Vec<u64> {
        let cohort = |born, bytes| Cohort { born, bytes, blocks: 1, ..Cohort::default() };
        let mut cohorts =
            Vec::from_iter(survivors.map(|born| cohort(born, 10)).chain([cohort(5, 100), cohort(6, 100)]));
        Garbage { bytes: garbage, first_untold: 5, last_found: 5 }.split_off(&mut cohorts);
        cohorts.iter().map(|cohort| cohort.bytes).collect()
    }

    #[test]
    fn a_leak_among_garbage_goes_on_at_its_pace_and_one_stray_survivor_does_not() {
        assert_eq!(left(1..5, 120), [10, 10, 10, 10, 25, 25]);
        assert_eq!(left(1..2, 120), [10]);
    }

    #[test]
    fn among_very_much_garbage_one_survivor_is_a_stray_and_two_are_not() {
        assert_eq!(left(1..2, 5000), [0; 0]);
        assert_eq!(left(1..3, 5000), [10, 10]);
    }

    #[test]
    fn a_little_garbage_excuses_little() {
        assert_eq!(left(1..1, 10), [75, 75]);
    }
}
