//! What a control run shows, beside the trial in which the growth was first seen.

use super::{Key, Trend, Trial, Unit, rises};

/// A rise at every one of this many readings is no chance, however slow.
const UNBROKEN_RISES: usize = 4;

/// What the control runs showed; `None` for one that was not run, or not finished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Controls {
    pub rises_on_repeats: Option<bool>,
    pub rises_after_largest: Option<bool>,
}

/// Whether `keys` still grew when the inputs repeated.
///
/// A cache that is asked the same things again is not still: entries come and go by the order in which
/// requests arrive, and move between the callers that store them. So the sites that allocate in the same
/// `place`, these among them, must together keep a third of their first pace, or never pause.
pub(crate) fn rises_on_repeats(first: &Trial, repeats: &Trial, keys: &[Key], place: &[Key]) -> bool {
    let steps = |keys| Vec::from_iter(rises(&repeats.values(keys)));
    let intervals = repeats.len().saturating_sub(1);
    let keeps_rising = matches!(steps(keys)[..], [_, .., last] if 2 * last >= intervals);
    let keeps_pace = |unit| 3.0 * repeats.pace(place, unit) >= first.pace(place, unit);
    let never_pauses = || intervals >= UNBROKEN_RISES && steps(place).len() == intervals;
    keeps_rising
        && repeats.grew(keys)
        && (keeps_pace(Unit::Request) || keeps_pace(Unit::Token) || never_pauses())
}

/// Whether `keys`, which had this trend, still grew once the largest input had been run.
pub(crate) fn rises_after_largest(first: &Trial, after: &Trial, keys: &[Key], trend: Trend) -> bool {
    let steps = |trial: &Trial| rises(&trial.values(keys)).count();
    // A buffer may double once more for a batch that is one token larger. A cache fills by steps.
    let least_steps = if trend == Trend::Level { steps(first).min(2) } else { 1 };
    after.grew(keys)
        && steps(after) >= least_steps
        && 4 * after.growth(keys).bytes >= first.growth(keys).bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::{Live, Reading, Work};
    use crate::trace::table::Kind;

    const SITES: [Key; 2] = [Key::Site(Kind::Heap, 0), Key::Site(Kind::Heap, 1)];

    /// The bytes of two sites at each reading, with so many requests between readings.
    fn trial(requests: u64, readings: impl IntoIterator<Item = [i64; 2]>) -> Trial {
        let mut trial = Trial::default();
        for (index, bytes) in (0..).zip(readings) {
            let requests = index * requests;
            let work = Work { requests, prefill_tokens: 50 * requests, ..Work::default() };
            let live = SITES.into_iter().zip(bytes.map(|bytes| Live { bytes, count: 1 })).collect();
            trial.push(&Reading { work, seconds: 0.0, live });
        }
        trial
    }

    /// Each of two callers stored 1,000 bytes for every four new requests.
    fn first_site_leaks(repeats: &[[i64; 2]]) -> bool {
        let first = trial(4, (0..16).map(|round| [1000 * round; 2]));
        rises_on_repeats(&first, &trial(12, repeats.iter().copied()), &SITES[..1], &SITES)
    }

    #[test]
    fn a_cache_whose_entries_wander_between_callers_is_flat() {
        assert!(!first_site_leaks(&[[0, 0], [0, 0], [1000, 0], [1000, 1000], [2000, 0]]));
        assert!(!first_site_leaks(&[[0, 9000], [2000, 7000], [4000, 6000], [6000, 3000], [8000, 1000]]));
    }

    #[test]
    fn a_leak_keeps_its_pace_or_never_pauses() {
        assert!(first_site_leaks(&[[0, 0], [3000, 3000], [6000, 6000]]));
        assert!(first_site_leaks(&[[0, 0], [8000, 0], [8000, 0], [16_000, 0], [16_000, 0]]));
        assert!(first_site_leaks(&[[0, 0], [16, 0], [32, 0], [48, 0], [64, 0]]));
    }
}
