//! When growth began, and what it is proportional to.

use super::window::Window;
use crate::evidence::{Birth, Phase, Reading, Site, Unit, Work};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Timing {
    pub first_call: Option<u64>,
    pub phase: Option<Phase>,
    /// What it is proportional to, and how many of those it was seen over.
    pub per: (Unit, f64),
}

impl Timing {
    /// `site` has most of the growth, which was `kept` at the readings of a window that is told in `unit`.
    pub(super) fn of(site: Option<&Site>, window: &Window, unit: Unit, kept: &[f64]) -> Self {
        let births: &[Birth] = site.map_or(&[], |site| &site.births);
        let first = site
            .and_then(|site| site.cohorts.iter().min_by_key(|cohort| (cohort.born, cohort.died.is_some())));
        let has_its_first_block = first.is_some_and(|cohort| cohort.died.is_none());
        let judged =
            &births[births.partition_point(|birth| birth.work.steps <= window.readings[0].work.steps)..];
        let phase = phase_of_births(judged);
        let fitted = || {
            unit_of_births(judged)
                .or(phase.map(unit_of_phase))
                .or_else(|| unit_of_readings(&window.readings, kept))
        };
        let per = (unit == Unit::Request)
            .then(fitted)
            .flatten()
            .filter(|per| window.span(*per) > 0.0)
            .unwrap_or(unit);
        let first_call = births.first().filter(|_| has_its_first_block).map(|birth| birth.call);
        Self { first_call, phase, per: (per, window.span(per)) }
    }
}

type Counter = fn(&Work) -> u64;

const COUNTERS: [(Unit, Counter); 8] = [
    (Unit::Reload, |work| work.reloads),
    (Unit::Cancel, |work| work.cancels),
    (Unit::Request, |work| work.requests),
    (Unit::Request, |work| work.ended),
    (Unit::Step, |work| work.steps),
    (Unit::Token, Work::tokens),
    (Unit::Token, |work| work.generated_tokens),
    (Unit::Token, |work| work.prefill_tokens),
];

/// The unit that best explains gains, each given as the totals at the time, bytes and blocks.
/// Something that leaks every hundredth step has exactly a hundred steps between gains, and no other
/// counter is as regular.
fn best_fit(gains: &[(Work, [f64; 2])]) -> Option<Unit> {
    let misfit = |counter: Counter, measure: usize| {
        let gaps = || {
            gains
                .windows(2)
                .map(|pair| ((counter(&pair[1].0) - counter(&pair[0].0)) as f64, pair[1].1[measure]))
        };
        let (units, amount) = gaps().fold((0.0, 0.0), |sum, gap| (sum.0 + gap.0, sum.1 + gap.1));
        let error = gaps().map(|(gap, gain)| (gain - gap * amount / units).abs()).sum::<f64>() / amount;
        if units > 0.0 && amount > 0.0 { (error * 100.0) as u32 } else { u32::MAX }
    };
    let fits = COUNTERS.map(|(unit, counter)| (misfit(counter, 0).min(misfit(counter, 1)), unit));
    let best = fits.iter().map(|fit| fit.0).min().filter(|best| *best < u32::MAX)?;
    // Where none fits well, which fits best is chance.
    fits.into_iter().find(|fit| u64::from(fit.0) <= 2 * u64::from(best)).map(|fit| fit.1)
}

/// `None` if there are too few births to tell, as for a vector that grows in place.
fn unit_of_births(births: &[Birth]) -> Option<Unit> {
    let gains: Vec<_> =
        births.iter().map(|birth| (birth.work, [birth.bytes as f64, birth.blocks as f64])).collect();
    best_fit(&gains).filter(|_| gains.len() > 3)
}

/// `kept` is what had been kept at each of the readings.
fn unit_of_readings(readings: &[Reading], kept: &[f64]) -> Option<Unit> {
    let gain = |index: usize| (readings[index].work, [kept[index] - kept[index.saturating_sub(1)]; 2]);
    best_fit(&Vec::from_iter((0..kept.len()).map(gain).filter(|(_, gain)| gain[0] != 0.0)))
}

/// The phase in which all were born. Steps of both kinds are just steps.
fn phase_of_births(births: &[Birth]) -> Option<Phase> {
    let is_step = |phase: Phase| phase >= Phase::Step;
    let last = births.last()?.phase?;
    // A vector that grows in place has one birth, which says little of when it grows.
    let is_always = births.len() > 1 && births.iter().all(|birth| birth.phase == Some(last));
    Some(if is_step(last) && !is_always { Phase::Step } else { last })
}

fn unit_of_phase(phase: Phase) -> Unit {
    match phase {
        Phase::Load => Unit::Reload,
        Phase::Cancel => Unit::Cancel,
        Phase::Submit | Phase::Prefill => Unit::Request,
        Phase::Step | Phase::Decode => Unit::Step,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The unit found when each step keeps `bytes(totals before, totals after)`.
    fn unit(bytes: impl Fn(&Work, &Work) -> u64) -> Option<Unit> {
        let (mut rng, mut work, mut births) = (fastrand::Rng::with_seed(1), Work::default(), Vec::new());
        for call in 0..2000 {
            let (before, new) = (work, u64::from(rng.u8(..10) == 0));
            work.steps += 1;
            work.requests += new;
            work.cancels += new * u64::from(rng.bool());
            work.prefill_tokens += new * rng.u64(1..99);
            work.generated_tokens += rng.u64(1..5);
            let bytes = bytes(&before, &work);
            births.extend((bytes > 0).then_some(Birth {
                call,
                phase: None,
                work,
                bytes,
                blocks: bytes.div_ceil(16),
            }));
        }
        unit_of_births(&births)
    }

    #[test]
    fn each_unit_is_told_from_the_others() {
        assert_eq!(unit(|_, _| 64), Some(Unit::Step));
        assert_eq!(unit(|_, now| 16 * u64::from(now.steps % 100 == 0)), Some(Unit::Step));
        assert_eq!(unit(|then, now| 16 * (now.tokens() - then.tokens())), Some(Unit::Token));
        assert_eq!(unit(|then, now| 48 * (now.requests - then.requests)), Some(Unit::Request));
        assert_eq!(unit(|then, now| 48 * (now.cancels - then.cancels)), Some(Unit::Cancel));
        assert_eq!(unit(|_, now| u64::from(now.steps == 7)), None);
    }
}
