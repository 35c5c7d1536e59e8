//! The geometry of the plot of memory by call.

use serde::Serialize;

use super::run::Run;
use crate::evidence::{RoundEnd, Sample};
use crate::units::{change, number, size};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 130.0;
/// More marks than these would hide the line.
const MARKED_ROUNDS: usize = 16;
const MARKED_STEPS: usize = 24;

#[derive(Serialize)]
pub(super) struct Mark {
    x: f64,
    y: f64,
    label: String,
}

/// One figure over a run. The axis spans what the figure did, not zero to its value, so small growth shows.
#[derive(Serialize)]
pub(super) struct Chart {
    title: &'static str,
    points: String,
    /// The bottom is an amount, and the others are relative to it.
    levels: [Mark; 3],
    rounds: Vec<Mark>,
    /// Calls after which the figure stayed higher.
    steps: Vec<Mark>,
    calls: String,
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

/// Points that fill a strip as wide as a chart. Each is a share of the width, and a value that starts at 0.
pub(super) fn sparkline(points: &[(f64, f64)]) -> String {
    const STRIP: f64 = 44.0;
    let high = points.iter().map(|(_, value)| *value).fold(1.0, f64::max);
    points
        .iter()
        .map(|(x, value)| format!("{},{} ", tenths(WIDTH * x), tenths(STRIP * (1.0 - value / high))))
        .collect()
}

impl Chart {
    pub fn all(run: &Run) -> Vec<Self> {
        let has_heap = run.calls.iter().all(|call| call.heap_bytes.is_some());
        let heap = has_heap.then(|| Self::new(run, "Live heap", Sample::level, 4 << 10, true));
        let anonymous = Self::new(run, "Anonymous RSS", |call| call.anonymous_bytes, 2 << 20, !has_heap);
        let has_shared = run.calls.iter().any(|call| call.shared_bytes >= 2 << 20);
        let shared =
            has_shared.then(|| Self::new(run, "Shared memory", |call| call.shared_bytes, 2 << 20, false));
        heap.into_iter().chain([anonymous]).chain(shared).flatten().collect()
    }

    fn new(
        run: &Run,
        title: &'static str,
        figure: fn(&Sample) -> u64,
        least_span: u64,
        is_judged: bool,
    ) -> Option<Self> {
        let (first, last) = (run.calls.first()?.call, run.calls.last()?.call);
        let low = run.calls.iter().map(figure).min()?;
        let span = (run.calls.iter().map(figure).max()? - low).max(least_span);
        let x = |call: u64| tenths(WIDTH * call.saturating_sub(first) as f64 / (last - first).max(1) as f64);
        // Samples by the clock are not evenly spaced.
        let end = run.calls.last()?.seconds;
        let x_of = |sample: &Sample| {
            if run.has_calls() { x(sample.call) } else { tenths(WIDTH * sample.seconds / end) }
        };
        let y = |bytes: u64| tenths(HEIGHT * (1.0 - (bytes - low) as f64 / span as f64));

        // Each column of pixels keeps its lowest and highest sample, in their order.
        let mut points = String::new();
        for column in run.calls.chunks(run.calls.len().div_ceil(WIDTH as usize)) {
            let mut ends = [
                column.iter().min_by_key(|call| figure(call))?,
                column.iter().max_by_key(|call| figure(call))?,
            ];
            ends.sort_by_key(|call| call.call);
            points.extend(
                ends[..column.len().min(2)].iter().map(|call| format!("{},{} ", x_of(call), y(figure(call)))),
            );
        }
        let mut kept: Vec<_> = run
            .calls
            .iter()
            .zip(run.kept())
            .filter(|(_, bytes)| is_judged && run.has_calls() && *bytes > 0)
            .collect();
        // Equal steps are picked evenly along the run.
        kept.sort_by_key(|(call, bytes)| (std::cmp::Reverse(*bytes), call.call.reverse_bits()));
        let step = |(call, bytes): (&Sample, u64)| Mark {
            x: x(call.call),
            y: y(figure(call)),
            label: format!("call {}: {} kept", number(call.call), size(bytes)),
        };
        let round = |end: &RoundEnd| Mark {
            x: x(end.call),
            y: HEIGHT,
            label: if end.round == 0 { "warm-up".into() } else { format!("round {}", end.round) },
        };
        let level = |above: u64| Mark {
            x: 0.0,
            y: y(low + above),
            label: if above == 0 { size(low) } else { change(above as i64) },
        };
        Some(Self {
            title,
            points,
            levels: [0, span / 2, span].map(level),
            rounds: run
                .rounds
                .iter()
                .step_by(run.rounds.len().div_ceil(MARKED_ROUNDS / 2).max(1))
                .map(round)
                .collect(),
            steps: kept.into_iter().take(MARKED_STEPS).map(step).collect(),
            calls: match run.has_calls() {
                true => format!("calls {} to {}", number(first), number(last)),
                false => format!("{:.1} seconds", run.seconds),
            },
        })
    }
}
