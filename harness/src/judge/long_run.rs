//! Whether a figure keeps rising over days, under traffic that rises and falls.
//!
//! It is judged over its last minutes, and over windows twice as long each, back to its start. Each window is judged both by the
//! clock and by the program's work, by which a night without traffic is no plateau.

use super::trend::{self, Direction, TrendParameters};
use crate::evidence::long_series::{Point, from_time};
use crate::thresholds::{DWARFED, FOLLOWS_TRAFFIC, LEAST_UNMARKED_READINGS, LONGEST_WAITS, WARM_UP};

/// What a figure has been doing lately.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Course {
    pub direction: Direction,
    /// Whether it would be rising, but that the traffic has risen enough to explain it.
    pub follows_traffic: bool,
    /// The window in which that shows: when it began and how long it is.
    pub since: f64,
    pub seconds: f64,
    /// What it has kept in that window, and its late rate.
    pub gain: f64,
    pub per_second: f64,
    /// The CPU seconds for each second of the window.
    pub load: f64,
}

/// A figure's points, and what it takes for them to count.
#[derive(Clone, Copy)]
pub(crate) struct LongRun<'a> {
    points: &'a [Point],
    tolerance: f64,
    shortest_seconds: f64,
}

fn lowest(points: &[Point]) -> f64 {
    points.iter().map(|point| point.value).fold(f64::INFINITY, f64::min)
}

fn highest(points: &[Point]) -> f64 {
    points.iter().map(|point| point.peak).fold(f64::NEG_INFINITY, f64::max)
}

/// The points from a share of the way through some of them on, by one measure.
fn from_share(points: &[Point], share: f64, measure: fn(&Point) -> f64) -> &[Point] {
    let (start, end) = (measure(&points[0]), measure(&points[points.len() - 1]));
    &points[points
        .partition_point(|point| measure(point) < start + share * (end - start))
        .min(points.len() - 1)..]
}

/// What had been kept for good between the first of some points and the last.
fn gain(points: &[Point]) -> f64 {
    lowest(&points[points.len().saturating_sub(LEAST_UNMARKED_READINGS / 4)..]) - lowest(points)
}

/// The CPU seconds for each second from the first of some points to the last.
pub(crate) fn load(points: &[Point]) -> f64 {
    let (first, last) = (points[0], points[points.len() - 1]);
    (last.work - first.work) / (last.seconds - first.seconds)
}

/// Whether the traffic of a window's second half is enough above that of its first to explain the rise.
fn has_traffic_risen(window: &[Point]) -> bool {
    let late = from_share(window, 0.5, |point| point.seconds);
    let halves = [&window[..=window.len() - late.len()], late];
    let level = |half: &[Point]| half.iter().map(|point| point.value).sum::<f64>() / half.len() as f64;
    let [more_load, more_memory] = [load, level].map(|of| of(halves[1]) / of(halves[0]) - 1.0);
    more_load > 0.0 && more_load >= FOLLOWS_TRAFFIC * more_memory
}

/// Whether a rise of this much over a window is more than it ever falls, and has lifted its peaks too. A few troughs line up by chance.
fn outweighs_swings(window: &[Point], rise: f64) -> bool {
    let [warm, last] =
        [WARM_UP, WARM_UP.midpoint(1.0)].map(|share| from_share(window, share, |point| point.work));
    let expected = rise * (1.0 - WARM_UP) / 2.0;
    rise > trend::deepest_dip(&Vec::from_iter(warm.iter().map(|point| point.value)))
        && highest(last) - highest(&warm[..warm.len() - last.len()]) >= expected / 2.0
}

impl<'a> LongRun<'a> {
    /// A fall in the last `teardown_seconds` does not count yet, since the program may be letting go of everything to exit.
    pub fn new(points: &'a [Point], tolerance: f64, shortest_seconds: f64, teardown_seconds: f64) -> Self {
        let now = points.last().map_or(0.0, |last| last.seconds);
        let settled = points.len() - from_time(points, now - teardown_seconds).len();
        let floor = lowest(from_time(&points[..settled], now - 2.0 * teardown_seconds));
        let fall = (settled.max(1)..points.len())
            .find(|index| floor.is_finite() && points[*index].value < floor - tolerance);
        Self { points: &points[..fall.unwrap_or(points.len())], tolerance, shortest_seconds }
    }

    /// The windows, shortest first. None is returned while the figure has too short a history.
    fn windows(&self) -> Vec<&'a [Point]> {
        let (Some(first), Some(last)) = (self.points.first(), self.points.last()) else { return Vec::new() };
        let age = last.seconds - first.seconds;
        let lengths = std::iter::successors(Some(self.shortest_seconds), |length| Some(2.0 * length));
        let recent = lengths
            .take_while(|length| *length < age)
            .map(|length| from_time(self.points, last.seconds - length));
        let whole = (age >= self.shortest_seconds).then_some(self.points);
        recent.chain(whole).filter(|window| window.len() >= LEAST_UNMARKED_READINGS).collect()
    }

    pub fn is_long_enough(&self) -> bool {
        !self.windows().is_empty()
    }

    /// Whether a window has gained more than the tolerance, and its second half is no repeat of earlier times. Tomorrow's peak, or a
    /// cache that fills again, goes no higher than today's. A brief spike, as in loading a model, excuses no long rise.
    fn is_new_growth(&self, window: &[Point]) -> bool {
        let late = from_share(window, 0.5, |point| point.seconds);
        let (earlier, high) = (&self.points[..self.points.len() - late.len()], highest(late));
        let halfway = high.midpoint(lowest(late));
        let seconds_as_high: f64 = earlier
            .array_windows()
            .filter(|[_, point]| point.value >= halfway)
            .map(|[before, point]| point.seconds - before.seconds)
            .sum();
        let is_a_repeat = highest(earlier) + self.tolerance >= high
            && seconds_as_high * DWARFED as f64 >= late[late.len() - 1].seconds - late[0].seconds;
        gain(window) > self.tolerance && !is_a_repeat
    }

    /// Whether it has gained in both halves of some window. That is a reason to look closer, and no verdict.
    pub fn is_climbing(&self) -> bool {
        self.windows().into_iter().filter(|window| self.is_new_growth(window)).any(|window| {
            let late = gain(from_share(window, 0.5, |point| point.work));
            late.min(gain(window) - late) >= self.tolerance / 2.0
        })
    }

    /// The longest steady rise of any window, or else the unsteady one that stands out most.
    pub fn course(&self) -> Course {
        let windows = self.windows();
        let rank = |course: &Course| match course.direction {
            Direction::Rising => course.seconds,
            _ => course.gain * course.per_second,
        };
        let courses = (0..windows.len()).filter_map(|index| self.course_of(&windows[index..]));
        courses
            .max_by(|a, b| a.direction.cmp(&b.direction).then(rank(a).total_cmp(&rank(b))))
            .unwrap_or_default()
    }

    /// Of the first of these windows. `None` if it is level.
    fn course_of(&self, and_longer: &[&[Point]]) -> Option<Course> {
        let window = Some(and_longer[0]).filter(|window| self.is_new_growth(window))?;
        let [by_clock, by_work] = trends(window);
        let trend = Some(if by_work.direction > by_clock.direction { by_work } else { by_clock })
            .filter(|trend| trend.rate > self.tolerance)?;
        let is_steady = trend.direction == Direction::Rising && outweighs_swings(window, trend.rate);
        let follows_traffic = is_steady && and_longer.iter().any(|longer| has_traffic_risen(longer));
        let (since, seconds) = (window[0].seconds, window[window.len() - 1].seconds - window[0].seconds);
        Some(Course {
            direction: if is_steady && !follows_traffic { Direction::Rising } else { Direction::Undecided },
            follows_traffic,
            since,
            seconds,
            // The oldest window has the program's start-up too.
            gain: gain(window).min(trend.rate),
            per_second: trend.rate / seconds,
            load: load(window),
        })
    }

    /// Whether a rise that began at this time is over: it has been level for several times as much work as it rose for.
    pub fn has_stopped(&self, since: f64) -> bool {
        let points = from_time(self.points, since);
        points.len() >= LEAST_UNMARKED_READINGS
            && gain(from_share(points, 1.0 / (1.0 + LONGEST_WAITS), |point| point.work)) <= self.tolerance
    }

    /// The steady growth for each second that could have gone unseen so far.
    pub fn hidden_per_second(&self) -> Option<f64> {
        let whole = self.windows().pop()?;
        Some(
            trends(whole)[0].hidden.max(self.tolerance) / (whole[whole.len() - 1].seconds - whole[0].seconds),
        )
    }
}

/// By the clock, and by work.
fn trends(window: &[Point]) -> [trend::Trend; 2] {
    let values = Vec::from_iter(window.iter().map(|point| point.value));
    let measures: [fn(&Point) -> f64; 2] = [|point| point.seconds, |point| point.work];
    measures.map(|measure| {
        let (start, end) = (measure(&window[0]), measure(&window[window.len() - 1]));
        let progress = Vec::from_iter(window.iter().map(|point| (measure(point) - start) / (end - start)));
        trend::series(&progress, &values, TrendParameters::EXACT)
    })
}
