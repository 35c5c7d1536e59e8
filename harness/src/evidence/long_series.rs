//! One figure of a program that runs for weeks, in a fixed amount of memory.

/// Neighbours are then about a fiftieth of their age apart, after a month of readings.
const MOST_POINTS: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Point {
    pub seconds: f64,
    /// The CPU seconds that the program has used so far, which stand for its traffic.
    pub work: f64,
    /// The lowest reading since the point before, and the highest.
    pub value: f64,
    pub peak: f64,
}

pub(crate) fn from_time(points: &[Point], seconds: f64) -> &[Point] {
    &points[points.partition_point(|point| point.seconds < seconds)..]
}

#[derive(Debug, Clone, Default)]
pub(crate) struct LongSeries(Vec<Point>);

impl LongSeries {
    pub fn points(&self) -> &[Point] {
        &self.0
    }

    /// When it is full, the two points that are closest for their age become one.
    pub fn push(&mut self, point: Point) {
        let points = &mut self.0;
        if points.len() == MOST_POINTS {
            let closeness = |index: usize| {
                (points[index + 1].seconds - points[index - 1].seconds)
                    / (point.seconds - points[index].seconds)
            };
            let ranked = (1..MOST_POINTS - 1).map(|index| (closeness(index), index));
            let (_, index) = ranked.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are many points");
            let merged = points.remove(index);
            points[index].value = points[index].value.min(merged.value);
            points[index].peak = points[index].peak.max(merged.peak);
        }
        points.push(point);
    }

    pub fn since(&self, seconds: f64) -> &[Point] {
        from_time(&self.0, seconds)
    }

    /// The value of the first point from this time on, or of the last. 0 if there is none.
    pub fn at(&self, seconds: f64) -> f64 {
        self.since(seconds).first().or(self.0.last()).map_or(0.0, |point| point.value)
    }
}
