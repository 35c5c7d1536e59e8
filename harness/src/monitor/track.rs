//! A figure that is followed, and whether its rise has been confirmed.

use crate::evidence::long_series::{LongSeries, Point};
use crate::judge::{Course, Direction, LongRun};
use crate::thresholds::{FOLLOW_UP_MINUTES, TEARDOWN_SECONDS};

/// The monitor's times are given in minutes. A shorter `--interval` shortens them all alike, which is for trying it out.
#[derive(Debug, Clone, Copy)]
pub(super) struct Clock {
    pub seconds_per_minute: f64,
}

impl Clock {
    pub fn seconds(self, minutes: f64) -> f64 {
        minutes * self.seconds_per_minute
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Track {
    pub series: LongSeries,
    /// The growth over a window that counts as none.
    pub tolerance: f64,
    /// As of the last judgement. `None` until there has been one with enough to go by.
    course: Option<Course>,
    /// The rise that was confirmed. It stands until the figure has stopped rising, so that an alert does not flap.
    pub confirmed: Option<Course>,
}

impl Track {
    pub fn add(&mut self, point: Point, tolerance: f64) {
        self.series.push(point);
        self.tolerance = tolerance;
    }

    pub fn run(&self, clock: Clock) -> LongRun<'_> {
        self.run_within(self.tolerance, clock)
    }

    pub fn run_within(&self, tolerance: f64, clock: Clock) -> LongRun<'_> {
        let teardown_seconds = clock.seconds(1.0).max(TEARDOWN_SECONDS);
        LongRun::new(self.series.points(), tolerance, clock.seconds(FOLLOW_UP_MINUTES), teardown_seconds)
    }

    /// A steady rise is confirmed if `is_enough` says so of it.
    pub fn judge(&mut self, clock: Clock, is_enough: impl Fn(&Course) -> bool) {
        let run = self.run(clock);
        let course = run.course();
        let is_leak = course.direction == Direction::Rising && is_enough(&course);
        let standing = self.confirmed.filter(|confirmed| !run.has_stopped(confirmed.since));
        (self.course, self.confirmed) =
            (run.is_long_enough().then_some(course), is_leak.then_some(course).or(standing));
    }

    /// The rise that is confirmed, or else one that may be.
    pub fn rise(&self) -> Option<Course> {
        self.confirmed.or(self.course.filter(|course| course.direction != Direction::Level))
    }

    pub fn is_level(&self) -> bool {
        self.course.is_some() && self.rise().is_none()
    }

    /// Its rate, if it is rising steadily or has been.
    pub fn steady_rate(&self) -> Option<f64> {
        Some(
            self.course.filter(|course| course.direction == Direction::Rising).or(self.confirmed)?.per_second,
        )
    }

    /// What it has kept since a time, by the share of the time from then on.
    pub fn kept_since(&self, since: f64) -> Vec<(f64, f64)> {
        let (points, start) = (self.series.points(), self.series.at(since));
        let length = points.last().map_or(0.0, |last| last.seconds - since);
        let later = points.iter().filter(|point| point.seconds >= since && length > 0.0);
        later.map(|point| ((point.seconds - since) / length, (point.value - start).max(0.0))).collect()
    }
}
