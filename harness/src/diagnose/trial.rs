//! The readings of one experiment, and the things in it that grew.

use std::collections::{BTreeMap, BTreeSet};

use super::{Gauge, Key, Live, Noise, Origin, Reading, Trend, Unit, Work, rises};
use crate::trace::table::Kind;

/// One or more sites, or a gauge, to be judged as one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Suspect {
    /// The one that grew most is first.
    pub keys: Vec<Key>,
}

impl Suspect {
    /// Whether there is something to point at, should it turn out to be bounded.
    pub fn is_one_place(&self) -> bool {
        matches!(self.keys[..], [Key::Site(..) | Key::Gauge(Gauge::Anonymous)])
    }

    pub fn key(&self) -> Key {
        self.keys[0]
    }
}

#[derive(Debug, Clone, Default)]
struct History {
    /// The readings at which it changed, and to what.
    changes: Vec<(u32, Live)>,
    last_seen: u32,
}

impl History {
    fn at(&self, reading: usize) -> Live {
        let after = self.changes.partition_point(|change| change.0 as usize <= reading);
        self.changes[..after].last().map_or(Live::default(), |change| change.1)
    }
}

/// The first reading is the baseline: it follows the warm-up.
#[derive(Debug, Clone, Default)]
pub(crate) struct Trial {
    histories: BTreeMap<Key, History>,
    pub marks: Vec<(Work, f64)>,
    /// For one site of the heap or one gauge of bytes.
    pub noise: Noise,
}

impl Trial {
    pub fn new(noise: Noise) -> Self {
        Self { noise, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.marks.len()
    }

    pub fn push(&mut self, reading: &Reading) {
        let index = self.len() as u32;
        self.marks.push((reading.work, reading.seconds));
        for (key, live) in &reading.live {
            let history = self.histories.entry(*key).or_default();
            // The same site in several processes is one site.
            let earlier = history
                .changes
                .last()
                .filter(|_| history.last_seen == index)
                .map_or(Live::default(), |last| last.1);
            let live = Live { bytes: earlier.bytes + live.bytes, count: earlier.count + live.count };
            history.changes.pop_if(|last| last.0 == index);
            if history.changes.last().is_none_or(|last| last.1 != live) {
                history.changes.push((index, live));
            }
            history.last_seen = index;
        }
        for history in self.histories.values_mut().filter(|history| history.last_seen != index) {
            if history.changes.last().is_some_and(|last| last.1 != Live::default()) {
                history.changes.push((index, Live::default()));
            }
        }
    }

    /// The trial as if only these readings had been taken.
    pub fn select(&self, readings: &[usize]) -> Self {
        let select = |history: &History| {
            let mut changes: Vec<_> =
                (0..).zip(readings.iter().map(|reading| history.at(*reading))).collect();
            changes.dedup_by_key(|change| change.1);
            History { changes, last_seen: readings.len().saturating_sub(1) as u32 }
        };
        Self {
            histories: self.histories.iter().map(|(key, history)| (*key, select(history))).collect(),
            marks: readings.iter().map(|reading| self.marks[*reading]).collect(),
            noise: self.noise,
        }
    }

    pub fn live(&self, keys: &[Key], reading: usize) -> Live {
        let each = keys.iter().filter_map(|key| self.histories.get(key)).map(|history| history.at(reading));
        each.fold(Live::default(), |sum, live| Live {
            bytes: sum.bytes + live.bytes,
            count: sum.count + live.count,
        })
    }

    /// What the keys gained between the baseline and the last reading.
    pub fn growth(&self, keys: &[Key]) -> Live {
        let (first, last) = (self.live(keys, 0), self.live(keys, self.len().saturating_sub(1)));
        Live { bytes: last.bytes - first.bytes, count: last.count - first.count }
    }

    /// That growth in bytes for each `unit`.
    pub fn pace(&self, keys: &[Key], unit: Unit) -> f64 {
        self.growth(keys).bytes as f64 / self.span(unit)
    }

    /// How much of `unit` lies between the baseline and the last reading.
    pub fn span(&self, unit: Unit) -> f64 {
        self.marks
            .first()
            .zip(self.marks.last())
            .map_or(0.0, |(first, last)| unit.count(last) - unit.count(first))
    }

    /// The series that is judged: counts for threads and the like, bytes for the rest.
    pub fn values(&self, keys: &[Key]) -> Vec<i64> {
        let value = |live: Live| if keys[0].is_count() { live.count } else { live.bytes };
        (0..self.len()).map(|reading| value(self.live(keys, reading))).collect()
    }

    pub fn noise_of(&self, keys: &[Key]) -> Noise {
        match keys {
            [key] if key.is_count() => Noise::default(),
            [Key::Gauge(_)] => Noise { fixed: self.noise.kernel, ..Noise::default() },
            [_] => self.noise,
            _ => Noise { fixed: 4 * self.noise.fixed, per_reading: 4 * self.noise.per_reading, ..self.noise },
        }
    }

    /// With no horizon, the trial is over.
    pub fn trend(&self, suspect: &Suspect, horizon: Option<usize>) -> Trend {
        let horizon = horizon.unwrap_or(self.len() / 2);
        match self.gains_blocks(suspect, horizon) {
            true => Trend::Rising,
            false => Trend::of(&self.values(&suspect.keys), horizon, self.noise_of(&suspect.keys)),
        }
    }

    /// A buffer of changing size can hide a leak in the bytes of its site, but not in the number of blocks.
    fn gains_blocks(&self, Suspect { keys }: &Suspect, horizon: usize) -> bool {
        const SMALLEST_BLOCK: i64 = 8;
        let Noise { fixed, per_reading, .. } = self.noise;
        let noise =
            Noise { fixed: fixed / SMALLEST_BLOCK, per_reading: per_reading / SMALLEST_BLOCK, kernel: 0 };
        let counts = || Vec::from_iter((0..self.len()).map(|reading| self.live(keys, reading).count));
        matches!(keys[..], [Key::Site(..)])
            && self.growth(keys).count > 1
            && Trend::of(&counts(), horizon, noise) == Trend::Rising
    }

    /// Whether the keys have been above their baseline by more than noise, and are still above it.
    pub fn grew(&self, keys: &[Key]) -> bool {
        let (values, noise) = (self.values(keys), self.noise_of(keys));
        values.last() > values.first()
            && rises(&values).any(|index| values[index] - values[0] > noise.over(index))
    }

    /// Everything that grew, apart from `known`.
    ///
    /// A table that is rebuilt from different callers moves between sites, and a leak can be spread too
    /// thinly to show at any. So the sites that move without clearly rising are also judged as one.
    pub fn suspects(&self, known: &BTreeSet<Key>) -> Vec<Suspect> {
        let moved = |(key, history): &(&Key, &History)| {
            !known.contains(key) && history.changes.last().is_some_and(|last| last.0 > 0)
        };
        let (mut suspects, mut rest) = (Vec::new(), Vec::new());
        for (&key, history) in self.histories.iter().filter(moved) {
            let suspect = Suspect { keys: vec![key] };
            let grew = self.grew(&suspect.keys) || self.gains_blocks(&suspect, self.len() / 2);
            let has_fallen = history.changes.windows(2).any(|pair| pair[1].1.bytes < pair[0].1.bytes);
            if matches!(key, Key::Site(Kind::Heap, _))
                && (!grew || has_fallen && self.trend(&suspect, None) != Trend::Rising)
            {
                rest.push(key);
            }
            suspects.extend(grew.then_some(suspect));
        }
        if rest.len() > 1 && self.grew(&rest) {
            rest.sort_by_cached_key(|key| -self.growth(&[*key]).bytes);
            suspects.push(Suspect { keys: rest });
        }
        suspects
    }

    /// Whether a large program was still reaching much new code in the second half of the readings.
    pub fn was_starting_up(&self) -> bool {
        const MANY_SITES: usize = 1000;
        let is_late = |history: &&History| {
            history
                .changes
                .iter()
                .find(|change| change.1.count != 0)
                .is_some_and(|first| 2 * first.0 as usize >= self.len())
        };
        self.histories.len() > MANY_SITES
            && 30 * self.histories.values().filter(is_late).count() > self.histories.len()
    }

    /// The few heap sites that ended furthest below their peaks.
    pub fn fallen_most(&self) -> Vec<Key> {
        const FEW: usize = 8;
        let fall = |(key, history): (&Key, &History)| {
            let peak = history.changes.iter().map(|change| change.1.bytes).max()?;
            Some((history.changes.last()?.1.bytes - peak, *key)).filter(|fall| fall.0 < 0 && key.is_heap())
        };
        let falls: BTreeSet<(i64, Key)> = self.histories.iter().filter_map(fall).collect();
        falls.into_iter().take(FEW).map(|fall| fall.1).collect()
    }

    /// One cache may be filled by way of several callers. Once it is full, one of them gains what the
    /// others lose. So a suspect is added up with the `fallen` sites that allocate in the same place.
    pub fn is_level_with_its_twins(
        &self,
        suspect: &Suspect,
        origin: &Origin,
        fallen: &[(Key, Origin)],
    ) -> bool {
        let is_twin =
            |(key, other): &&(Key, Origin)| !suspect.keys.contains(key) && other.is_same_place(origin);
        let keys: Vec<Key> =
            suspect.keys.iter().copied().chain(fallen.iter().filter(is_twin).map(|twin| twin.0)).collect();
        keys.len() > suspect.keys.len() && self.trend(&Suspect { keys }, None) == Trend::Level
    }

    /// Whether a level suspect is one place that ended at least `bytes` above where it began, rather than
    /// wandering about.
    pub fn is_bounded_growth(&self, suspect: &Suspect, bytes: i64) -> bool {
        if !suspect.is_one_place() || self.growth(&suspect.keys).bytes < bytes {
            return false;
        }
        let values = self.values(&suspect.keys);
        let late = &values[values.len() * 2 / 3..];
        let (Some(low), Some(high)) = (late.iter().min(), late.iter().max()) else { return false };
        low - values[0] > (high - low).max(self.noise_of(&suspect.keys).over(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::Frame;

    const fn site(number: u64) -> Key {
        Key::Site(Kind::Heap, number)
    }

    fn trial(rounds: usize, sizes: impl Fn(i64) -> Vec<(u64, i64)>) -> Trial {
        let mut trial = Trial::default();
        for round in 0..rounds as i64 {
            let live = sizes(round)
                .into_iter()
                .map(|(number, bytes)| (site(number), Live { bytes, count: 1 }))
                .collect();
            trial.push(&Reading { live, ..Reading::default() });
        }
        trial
    }

    fn rising(trial: &Trial) -> Vec<Key> {
        let suspects = trial.suspects(&BTreeSet::new());
        suspects
            .iter()
            .filter(|suspect| trial.trend(suspect, None) == Trend::Rising)
            .map(Suspect::key)
            .collect()
    }

    #[test]
    fn a_small_leak_shows_beside_a_large_step_and_a_shrinking_site() {
        let trial = trial(12, |round| {
            vec![(1, 16 * round), (2, round.min(1) << 30), (3, 9999 - 500 * round), (4, 77)]
        });
        assert_eq!(rising(&trial), [site(1)]);
        assert_eq!(trial.growth(&[site(1)]).bytes, 176);
    }

    #[test]
    fn a_growing_table_that_moves_between_sites_is_still_seen() {
        assert_eq!(rising(&trial(12, |round| vec![(round as u64 % 3, 100 + 100 * round)])), [site(2)]);
        assert_eq!(rising(&trial(12, |round| vec![(round as u64 % 3, 100)])), []);
    }

    #[test]
    fn a_rise_is_excused_only_by_a_fall_in_the_same_place() {
        let trial = trial(12, |round| vec![(1, 100 * round), (2, 1200 - 100 * round)]);
        let at = |function: &str| Origin {
            stack: vec![Frame { function: function.into(), ..Frame::default() }],
            ..Origin::default()
        };
        assert_eq!((rising(&trial), trial.fallen_most()), (vec![site(1)], vec![site(2)]));
        let is_level = |other| {
            trial.is_level_with_its_twins(
                &Suspect { keys: vec![site(1)] },
                &at("save"),
                &[(site(2), at(other))],
            )
        };
        assert!(is_level("save") && !is_level("load"));
    }

    #[test]
    fn a_leak_shows_in_the_blocks_of_a_site_whose_bytes_swing() {
        for seed in 0..50 {
            let (mut rng, mut trial) = (fastrand::Rng::with_seed(seed), Trial::default());
            for round in 0..12 {
                let live =
                    vec![(site(1), Live { bytes: 100 * round + rng.i64(0..1 << 20), count: round + 1 })];
                trial.push(&Reading { live, ..Reading::default() });
            }
            assert_eq!(rising(&trial), [site(1)]);
        }
    }

    #[test]
    fn the_same_site_in_two_processes_adds_up() {
        assert_eq!(trial(3, |round| vec![(1, 5), (1, round)]).values(&[site(1)]), [5, 6, 7]);
    }
}
