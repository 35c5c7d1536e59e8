//! The geometry of the stacked chart of the balance over time.

use serde::Serialize;

use super::balance::Moment;
use crate::judge::Kind;
use crate::units::size;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 240.0;
/// An axis has at most so many intervals.
const INTERVALS: f64 = 6.0;

#[derive(Serialize)]
struct Band {
    kind: Kind,
    points: String,
    at_end: String,
}

#[derive(Serialize)]
struct Tick {
    at: f64,
    label: String,
}

#[derive(Serialize)]
pub(super) struct StackedChart {
    /// From the bottom up.
    bands: Vec<Band>,
    sizes: Vec<Tick>,
    times: Vec<Tick>,
}

impl StackedChart {
    pub fn of(history: &[Moment]) -> Option<Self> {
        let (first, last) = (history.first()?, history.last()?);
        let highest = history
            .iter()
            .map(|moment| moment.bytes.values().sum::<u64>())
            .max()
            .filter(|bytes| *bytes > 0)?;
        let size_step = ((highest as f64 / INTERVALS).ceil() as u64).next_power_of_two();
        let top = highest.next_multiple_of(size_step);
        let x = |seconds: f64| (WIDTH * (seconds - first.seconds) / (last.seconds - first.seconds)).round();
        let y = |bytes: u64| (10.0 * HEIGHT * (1.0 - bytes as f64 / top as f64)).round() / 10.0;

        let band = |kind: &Kind| {
            let point = |moment: &Moment, bytes: u64| format!("{},{} ", x(moment.seconds), y(bytes));
            let upper = history
                .iter()
                .map(|moment| point(moment, moment.bytes.range(..=kind).map(|(_, bytes)| bytes).sum()));
            let lower = history
                .iter()
                .rev()
                .map(|moment| point(moment, moment.bytes.range(..kind).map(|(_, bytes)| bytes).sum()));
            Band {
                kind: *kind,
                points: upper.chain(lower).collect(),
                at_end: size(last.bytes.get(kind).copied().unwrap_or(0)),
            }
        };
        let is_present = |kind: &&Kind| history.iter().any(|moment| moment.bytes.get(kind) > Some(&0));

        let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
        let (unit, symbol) =
            units.into_iter().find(|(unit, _)| last.seconds >= 4.0 * unit).unwrap_or((1.0, "s"));
        let least_step = (last.seconds - first.seconds) / unit / INTERVALS;
        let power = 10f64.powf(least_step.log10().floor());
        let time_step = [1.0, 2.0, 5.0, 10.0]
            .map(|factor| factor * power)
            .into_iter()
            .find(|step| *step >= least_step)?;
        let decimals = (-time_step.log10().floor()).max(0.0) as usize;
        let times = ((first.seconds / unit / time_step).ceil() as u64
            ..=(last.seconds / unit / time_step) as u64)
            .map(|count| count as f64 * time_step);
        Some(Self {
            bands: Kind::ALL.iter().filter(is_present).map(band).collect(),
            sizes: (0..=top / size_step)
                .map(|count| Tick { at: y(count * size_step), label: size(count * size_step) })
                .collect(),
            times: times
                .map(|time| Tick { at: x(time * unit), label: format!("{time:.decimals$} {symbol}") })
                .collect(),
        })
    }
}
