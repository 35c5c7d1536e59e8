//! Whether a series of readings, one at the end of each round, keeps rising.

/// Fewer readings than this cannot be cut into thirds that mean anything.
pub(crate) const MIN_READINGS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trend {
    /// It has stopped rising, and the plateau has lasted twice as long as the rise.
    Level,
    Undecided,
    /// It was still reaching new highs at the horizon, and never came back down.
    Rising,
}

/// Movement that says nothing: none in this process, some in an interpreter or in a figure of the kernel's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Noise {
    pub fixed: i64,
    pub per_reading: i64,
    /// Takes the place of both for a figure that the kernel gives for a whole process.
    pub kernel: i64,
}

impl Noise {
    pub fn over(self, readings: usize) -> i64 {
        self.fixed + self.per_reading * readings as i64
    }
}

/// The readings that were higher than all before them.
pub(crate) fn rises(values: &[i64]) -> impl Iterator<Item = usize> {
    let mut high = values.first().copied().unwrap_or(0);
    (1..values.len()).filter(move |&index| {
        values[index] > high && {
            high = values[index];
            true
        }
    })
}

/// Whether a steady climb gained clearly less in the last third than in the one before, as a cache with
/// random keys does while it fills.
fn is_slowing(values: &[i64]) -> bool {
    let (end, span) = (values.len() - 1, (values.len() - 1) / 3);
    let (start, middle) = (end - 2 * span, end - span);
    let (before, since) = (values[middle] - values[start], values[end] - values[middle]);
    // With few steps, the gain in a third is mostly chance.
    rises(&values[start..=middle]).count() >= 8 && 4 * since < 3 * before
        || rises(values).count() >= 24 && 2 * since < before
}

/// Whether the wait since the last rise is longer than its steps so far would explain.
fn has_stalled(values: &[i64]) -> bool {
    let steps: Vec<usize> = [0].into_iter().chain(rises(values)).collect();
    let longest_wait = steps.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
    values.len() - 1 - steps[steps.len() - 1] > 2 * longest_wait
}

/// The furthest that a reading lies below an earlier one.
fn deepest_dip(values: &[i64]) -> i64 {
    let mut high = i64::MIN;
    values.iter().fold(0, |dip, value| {
        high = high.max(*value);
        dip.max(high - value)
    })
}

impl Trend {
    /// A vector that doubles for ever is `Rising` by this rule, since it steps again before any plateau
    /// is twice as long as the time before it. A buffer that is replaced each round is `Level`.
    pub fn of(values: &[i64], horizon: usize, noise: Noise) -> Self {
        if values.len() < MIN_READINGS || values.len() <= horizon {
            return Self::Undecided;
        }
        let third = values.len().div_ceil(3);
        let (early, late) = (&values[..third], &values[values.len() - third..]);
        let highest = |values: &[i64]| *values.iter().max().expect("a reading");
        // Noise adds up between the first third and the start of the last, or the end of it.
        let [ceiling, final_ceiling] =
            [1, third].map(|extra| highest(early) + noise.over(values.len() - 2 * third + extra));
        let dip = deepest_dip(&values[third - 1..]);
        let has_fallen = dip > 0;
        if late.iter().all(|value| *value > ceiling) {
            let (count, last) = rises(values).fold((0, 0), |(count, _), index| (count + 1, index));
            // A full cache of entries of different sizes still sets a record now and then, by a little.
            let crawls = has_fallen && (highest(late) - late[0]) * 10 < highest(late) - values[0];
            // What swings this far may be above its early readings by chance.
            let is_clear = late.iter().all(|value| *value > ceiling + 3 * dip);
            if count >= 2
                && last >= horizon
                && is_clear
                && !crawls
                && !is_slowing(values)
                && !has_stalled(values)
            {
                Self::Rising
            } else {
                Self::Undecided
            }
        } else if has_fallen || highest(late) <= final_ceiling {
            Self::Level
        } else {
            Self::Undecided
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes readings until the trend is decided, as a hunt does.
    fn decide(horizon: usize, mut reading: impl FnMut(usize) -> i64) -> (Trend, usize) {
        let mut values = Vec::new();
        loop {
            values.push(reading(values.len()));
            match Trend::of(&values, horizon, Noise::default()) {
                Trend::Undecided => assert!(values.len() < 12 * horizon, "{values:?}"),
                trend => return (trend, values.len()),
            }
        }
    }

    #[test]
    fn what_rises_for_ever_is_rising_at_any_horizon() {
        for horizon in 9..80 {
            assert_eq!(decide(horizon, |n| 16 * n as i64), (Trend::Rising, horizon + 1));
            assert_eq!(decide(horizon, |n| (n / 3) as i64).0, Trend::Rising);
            assert_eq!(
                decide(horizon, |n| (5 * n + 1).next_power_of_two() as i64).0,
                Trend::Rising,
                "{horizon}"
            );
            assert_eq!(decide(horizon, |n| (10 * n + n % 2 * 15) as i64).0, Trend::Rising);
        }
    }

    #[test]
    fn a_plateau_counts_once_it_is_twice_as_long_as_the_rise() {
        for cap in 1..30 {
            let (trend, readings) = decide(30, |n| n.min(cap) as i64);
            assert_eq!((trend, readings), (Trend::Level, (3 * cap + 1).max(31)));
        }
    }

    #[test]
    fn a_cache_that_fills_ever_more_slowly_is_waited_for() {
        assert_eq!(
            decide(60, |n| (100.0 * (1.0 - (-(n as f64) / 20.0).exp())).round() as i64).0,
            Trend::Level
        );
    }

    #[test]
    fn noise_around_a_level_is_not_a_rise() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            assert_eq!(decide(30, |_| rng.i64(0..1000)).0, Trend::Level);
            assert_eq!(decide(30, |n| 1000 * n.min(20) as i64 + rng.i64(0..800)).0, Trend::Level, "{seed}");
        }
    }

    #[test]
    fn a_full_ring_of_buffers_of_random_sizes_hardly_ever_seems_to_rise() {
        let seems_to_rise = |seed: &u64| {
            let (mut rng, mut ring) = (fastrand::Rng::with_seed(*seed), [0; 8]);
            let total = |round: usize| {
                ring[round % 8] = rng.i64(0..1 << 20);
                ring.iter().sum()
            };
            Trend::of(&Vec::from_iter((0..30).map(total)), 15, Noise::default()) == Trend::Rising
        };
        assert!((0..1000).filter(seems_to_rise).count() <= 2);
    }

    #[test]
    fn a_short_record_is_judged_with_care() {
        let at_end = |values: &[i64]| Trend::of(values, values.len() / 2, Noise::default());
        assert_eq!(at_end(&[0, 1, 2]), Trend::Undecided);
        assert_eq!(at_end(&[0, 1, 2, 3]), Trend::Rising);
        assert_eq!(at_end(&[10, 30, 40, 70, 20, 50, 45, 60, 80]), Trend::Undecided);
        assert_eq!(at_end(&[0, 1, 2, 3, 4, 5, 6, 6, 6, 6]), Trend::Undecided);
        assert_eq!(at_end(&[1, 2, 4, 4, 8, 8, 8, 8, 16, 16, 16, 16, 16, 16, 16]), Trend::Rising);
        assert_eq!(
            Trend::of(&[0, 400, 800, 1200, 1600, 2000], 3, Noise { per_reading: 500, ..Noise::default() }),
            Trend::Level
        );
    }
}
