//! Whether a series of values keeps rising. `progress` runs from 0 to 1, with one entry for each value.

use crate::thresholds::{
    BEYOND_NOISE, DWARFED, EPOCHS, GEOMETRIC, LONGEST_WAITS, MANY_STEPS, NEGLIGIBLE, PLATEAU, STEADY_RATE,
    WARM_UP, WITHIN_NOISE,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    #[default]
    Level,
    Undecided,
    /// At an undiminished rate, to the end.
    Rising,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Trend {
    pub direction: Direction,
    /// What it would gain over the whole window at its late rate; 0 if it is level.
    pub rate: f64,
    /// The rate that its swings could hide.
    pub hidden: f64,
    /// Whether blocks that are never freed would show all the same, so that only a buffer that grows by
    /// being replaced could hide.
    pub sees_survivors: bool,
    /// Whether its rate is only that of its oldest blocks, carried on to the end.
    pub is_estimate: bool,
    /// What it gained over the window, going by its troughs, if it swings.
    pub gain: Option<f64>,
    /// The longest wait between its steps, as a share of the window.
    pub wait: f64,
}

impl Trend {
    pub fn is_open(&self) -> bool {
        self.direction != Direction::Level
    }

    /// The same curve, where its rate has been put down to noise.
    pub fn dismissed(self, noise: f64) -> Self {
        Self { hidden: self.hidden.max(noise), gain: self.gain, ..Self::default() }
    }
}

/// What it takes to trust a curve.
#[derive(Debug, Clone, Copy)]
pub(super) struct TrendParameters {
    /// The share of the window for which it must have been flat.
    pub plateau: f64,
    /// Whether it may be one buffer that follows the largest input.
    pub may_be_one_buffer: bool,
    /// The readings that an epoch needs, if it swings.
    pub epoch_readings: usize,
    /// Noise that it has whether or not that shows.
    pub least_noise: f64,
}

impl TrendParameters {
    /// For values that have no noise.
    pub const EXACT: Self =
        Self { plateau: PLATEAU, may_be_one_buffer: true, epoch_readings: 1, least_noise: 0.0 };
}

/// For each value, the lowest from there on: what had been kept for good by then.
pub(super) fn floor(values: &[f64]) -> Vec<f64> {
    let mut floor = values.to_vec();
    (1..floor.len()).rev().for_each(|index| floor[index - 1] = floor[index - 1].min(floor[index]));
    floor
}

pub(super) fn steps(values: &[f64]) -> Vec<usize> {
    (1..values.len()).filter(|index| values[*index] > values[index - 1]).collect()
}

/// The last reading at or before a share of the window.
pub(super) fn index_at(progress: &[f64], share: f64) -> usize {
    progress.partition_point(|at| *at <= share + 1e-9).max(1) - 1
}

/// The trend of values that never fall.
pub(super) fn staircase(progress: &[f64], values: &[f64], parameters: TrendParameters) -> Trend {
    let (steps, last) = (steps(values), values.len() - 1);
    let height = |step: usize| values[step] - values[step - 1];
    let late = index_at(progress, 1.0 - parameters.plateau).min(last.saturating_sub(1));
    let mut rate = (values[last] - values[late]) / (1.0 - progress[late]);

    // An earlier step counts too while the next of its kind is not yet overdue.
    for (count, &step) in steps.iter().enumerate().filter(|(_, step)| **step <= late) {
        let alike = steps[..=count].iter().filter(|other| height(**other) * DWARFED as f64 >= height(step));
        let wait = longest_wait(progress, [0].into_iter().chain(alike.copied()));
        if 1.0 - progress[step] < LONGEST_WAITS * wait - 1e-9 {
            rate = rate.max(height(step) / wait.max(1.0 - progress[step]));
        }
    }
    let direction = match () {
        _ if rate == 0.0 => Direction::Level,
        _ if is_steady(progress, values, &steps, parameters) => Direction::Rising,
        _ => Direction::Undecided,
    };
    Trend { direction, rate, wait: longest_wait(progress, [0].into_iter().chain(steps)), ..Trend::default() }
}

fn longest_wait(progress: &[f64], steps: impl Iterator<Item = usize>) -> f64 {
    steps
        .fold((0.0, None), |(longest, before), step| {
            (
                before.map_or(longest, |before| f64::max(longest, progress[step] - before)),
                Some(progress[step]),
            )
        })
        .0
}

/// Rates are taken from step to step, so that a vector that doubles is as steady as a line.
fn is_steady(progress: &[f64], values: &[f64], steps: &[usize], parameters: TrendParameters) -> bool {
    let after_warm_up = steps.partition_point(|step| progress[*step] <= WARM_UP + 1e-9).saturating_sub(1);
    let steps = &steps[after_warm_up.min(steps.len().saturating_sub(3))..];
    let [first, inner @ .., last] = steps else { return false };
    let (first, last) = (*first, *last);
    let from_middle = |step: &&usize| (2.0 * progress[**step] - progress[first] - progress[last]).abs();
    let Some(&middle) = inner.iter().min_by(|a, b| from_middle(a).total_cmp(&from_middle(b))) else {
        return false;
    };
    let rate = |from: usize, to: usize| (values[to] - values[from]) / (progress[to] - progress[from]);

    let is_unbroken = last - first + 1 == steps.len();
    let patience = if is_unbroken { 0.0 } else { 2.0 * longest_wait(progress, steps.iter().copied()) };
    let heights = || steps.iter().map(|step| values[*step] - values[step - 1]);
    let typical = heights().sum::<f64>() / steps.len() as f64;
    let is_a_ramp_of_troughs = parameters.least_noise > 0.0
        && heights().filter(|height| (typical / 2.0..2.0 * typical).contains(height)).count()
            > MANY_STEPS / 2;
    let is_no_chance = !parameters.may_be_one_buffer
        || steps.len() >= MANY_STEPS
        || is_a_ramp_of_troughs
        || is_unbroken && first <= index_at(progress, WARM_UP).max(1)
        || steps
            .windows(2)
            .all(|pair| values[pair[1]] - values[0] >= (1.0 + GEOMETRIC) * (values[pair[0]] - values[0]));
    is_no_chance
        && progress[last] - progress[first] >= WARM_UP - 1e-9
        && 1.0 - progress[last] <= patience + 1e-9
        && rate(middle, last) + 2.0 * parameters.least_noise / (progress[last] - progress[middle])
            >= STEADY_RATE * rate(first, middle)
}

/// The furthest that a value lies below an earlier one.
pub(super) fn deepest_dip(values: &[f64]) -> f64 {
    values
        .iter()
        .fold((0.0, f64::MIN), |(dip, high), value| (f64::max(dip, high - value), high.max(*value)))
        .0
}

/// The reading with the lowest value in each of some equal stretches.
fn envelope(progress: &[f64], values: &[f64], epochs: usize, least_readings: usize) -> Vec<usize> {
    // They are cut from the end, so that the last one is whole.
    let (mut lowest, mut end) = (Vec::new(), values.len());
    while end >= least_readings {
        let start = progress.partition_point(|at| *at <= progress[end - 1] - 1.0 / epochs as f64 + 1e-9);
        let start = start.min(end - least_readings);
        lowest.extend((start..end).rev().min_by(|a, b| values[*a].total_cmp(&values[*b])));
        end = start;
    }
    lowest.reverse();
    lowest
}

/// How far an envelope falls, and how far its points typically lie off the line between their neighbours.
fn noise(progress: &[f64], values: &[f64], envelope: &[usize]) -> [f64; 2] {
    let warm = envelope.partition_point(|index| progress[*index] < WARM_UP).saturating_sub(1);
    let late = &envelope[warm.min(envelope.len().saturating_sub(4))..];
    let bend = |&[before, at, after]: &[usize; 3]| {
        let share = (progress[at] - progress[before]) / (progress[after] - progress[before]);
        (values[before] + share * (values[after] - values[before]) - values[at]).abs()
    };
    let mut bends = Vec::from_iter(late.array_windows().map(bend));
    bends.sort_by(f64::total_cmp);
    let dip = deepest_dip(&Vec::from_iter(late.iter().map(|index| values[*index])));
    let few =
        EPOCHS.iter().find(|(epochs, _)| envelope.len() >= *epochs).unwrap_or(&EPOCHS[EPOCHS.len() - 1]);
    [dip, bends.get(bends.len() / 2).copied().unwrap_or(0.0)].map(|noise| noise * few.1)
}

/// The trend of any values. Those that swing are judged by their floor up to their last trough, against
/// the noise of their lower envelope.
pub(super) fn series(progress: &[f64], values: &[f64], parameters: TrendParameters) -> Trend {
    if deepest_dip(&values[index_at(progress, WARM_UP)..]) == 0.0 && parameters.least_noise == 0.0 {
        return staircase(progress, &floor(values), parameters);
    }
    let least_readings = parameters.epoch_readings.min(values.len() / 3).max(1);
    let choices = EPOCHS.map(|(epochs, _)| {
        let envelope = envelope(progress, values, epochs, least_readings);
        let [dip, bend] = noise(progress, values, &envelope).map(|noise| noise.max(parameters.least_noise));
        (dip.max(bend), dip, envelope[envelope.len() - 1])
    });
    let (noise, _, last) = choices.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are epochs");
    let dip = choices.iter().map(|choice| choice.1).fold(noise, f64::min);

    // Rises within the noise are no steps.
    let (mut kept, length) = (floor(&values[..=last]), progress[last]);
    (1..=last).for_each(|index| {
        kept[index] = if kept[index] > kept[index - 1] + dip { kept[index] } else { kept[index - 1] }
    });
    // Between two troughs the floor has risen to the second already, so only the troughs are looked at.
    // The foot of the next tooth is low too, but it has begun a climb that is much faster than the floor's.
    let is_steep = |to: usize| {
        values[to] - values[to - 1]
            > DWARFED as f64 * (kept[last] - kept[0]) * (progress[to] - progress[to - 1]) / length
    };
    let is_trough = |&index: &usize| {
        [0, last].contains(&index)
            || values[index] <= kept[index] + WITHIN_NOISE * noise
                && !(values[index] > values[index - 1] && is_steep(index + 1))
    };
    let (at, troughs): (Vec<f64>, Vec<f64>) =
        (0..=last).filter(is_trough).map(|index| (progress[index] / length, kept[index])).unzip();
    let trend = Trend {
        gain: Some((kept[last] - kept[0]) / length),
        ..staircase(&at, &troughs, TrendParameters { least_noise: noise, ..parameters })
    };
    let (rate, hidden) = (trend.rate / length, BEYOND_NOISE * noise / length);
    match trend.direction {
        // An envelope that never falls may be a leak that comes in lumps, however crooked it is.
        _ if trend.rate <= WITHIN_NOISE * dip => trend.dismissed(hidden),
        Direction::Rising if trend.rate > BEYOND_NOISE * noise => Trend { rate, hidden, ..trend },
        _ => Trend { direction: Direction::Undecided, rate, hidden, ..trend },
    }
}

/// The last reading before one final fall, as when a program lets go of everything at its end.
pub(super) fn before_collapse(progress: &[f64], values: &[f64]) -> Option<usize> {
    let peak = (0..values.len()).max_by(|a, b| values[*a].total_cmp(&values[*b]))?;
    let (after, rise) = (&values[peak..], values[peak] - values[0]);
    let has_stayed_down = after.is_sorted_by(|earlier, later| *later <= earlier + NEGLIGIBLE * rise);
    (progress[peak] >= PLATEAU
        && peak >= 3
        && has_stayed_down
        && values[peak] - after[after.len() - 1] > rise / 2.0)
        .then_some(peak)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn direction(values: impl IntoIterator<Item = usize>) -> Direction {
        let values = Vec::from_iter(values.into_iter().map(|value| value as f64));
        let progress =
            Vec::from_iter((0..values.len()).map(|index| index as f64 / (values.len() - 1) as f64));
        series(&progress, &values, TrendParameters::EXACT).direction
    }

    #[test]
    fn what_rises_for_ever_is_rising_wherever_it_is_cut() {
        for length in 24..200 {
            assert_eq!(direction((0..length).map(|n| 16 * n)), Direction::Rising);
            assert_eq!(
                direction((0..length).map(|n| (5 * n + 1).next_power_of_two())),
                Direction::Rising,
                "{length}"
            );
            assert_eq!(direction((0..length).map(|n| 10 * n + n % 2 * 15)), Direction::Rising, "{length}");
            assert_eq!(
                direction((0..10 * length).map(|n| n + n % length * 20)),
                Direction::Rising,
                "{length}"
            );
        }
    }

    #[test]
    fn a_ramp_under_a_sawtooth_is_rising_wherever_the_readings_fall() {
        let parameters = TrendParameters { epoch_readings: 3, ..TrendParameters::EXACT };
        let is_missed = |seed: &u64| {
            // A reading has the lowest value since the one before, which may miss a trough by a tick.
            let (mut rng, mut readings) = (fastrand::Rng::with_seed(*seed), vec![(0, 0.0)]);
            while let Some(&(last, _)) = readings.last().filter(|(tick, _)| *tick < 590) {
                let ticks = last + 1..=last + 1 + last / rng.usize(56..72);
                let value =
                    |tick: usize| (tick % 64 + usize::from(rng.u8(..8) > 0)) as f64 + tick as f64 / 20.0;
                readings.push((*ticks.end(), ticks.map(value).fold(f64::MAX, f64::min)));
            }
            let end = readings[readings.len() - 1].0 as f64;
            let (progress, values): (Vec<f64>, Vec<f64>) =
                readings.into_iter().map(|(tick, value)| (tick as f64 / end, value)).unzip();
            series(&progress, &values, parameters).direction != Direction::Rising
        };
        assert_eq!((0..5000).find(is_missed), None);
    }

    #[test]
    fn a_plateau_counts_once_it_is_as_long_as_the_rise() {
        for cap in 4..40 {
            assert_eq!(direction((0..=2 * cap).map(|n| n.min(cap))), Direction::Level);
            assert_eq!(direction((0..2 * cap).map(|n| n.min(cap))), Direction::Undecided);
        }
    }

    #[test]
    fn a_short_record_is_judged_with_care() {
        assert_eq!(direction([0, 1, 2]), Direction::Undecided);
        assert_eq!(direction([0, 1, 1]), Direction::Undecided);
        assert_eq!(direction([0, 1, 2, 3]), Direction::Rising);
        assert_eq!(direction([0, 1, 1, 1, 1]), Direction::Level);
        assert_eq!(direction([0, 50, 75, 87, 93, 96]), Direction::Undecided);
    }
}
