//! Some readings of a record, along one measure of progress.

use std::ops::Range;

use crate::evidence::{Boundary, Reading, Record, Unit};
use crate::thresholds::{
    LEAST_READINGS, LEAST_UNMARKED_READINGS, READING_STEP, READINGS_IN_FLIGHT, SHUTDOWN, novelty,
};

#[derive(Debug, Clone)]
pub(super) struct Window {
    pub indices: Vec<usize>,
    pub readings: Vec<Reading>,
    /// From 0 to 1.
    pub progress: Vec<f64>,
    /// For each reading, whether much new code was reached since the one before.
    pub is_novel: Vec<bool>,
    /// How many of the last readings may see work in flight.
    pub in_flight: usize,
}

impl Window {
    pub fn new(record: &Record, indices: Vec<usize>, measure: impl Fn(&Reading) -> f64) -> Option<Self> {
        let readings = Vec::from_iter(indices.iter().map(|index| record.readings[*index]));
        let (start, end) = (measure(readings.first()?), measure(readings.last()?));
        let progress = readings.iter().map(|reading| (measure(reading) - start) / (end - start)).collect();
        // A short window cannot spare them.
        let in_flight = if record.is_paused { 0 } else { READINGS_IN_FLIGHT.min(indices.len() / 6) };
        let most = novelty(readings[readings.len() - 1].known_frames);
        let is_novel = |index: usize| {
            readings[index].known_frames - readings[index.saturating_sub(1)].known_frames > most
        };
        let is_novel = (0..readings.len()).map(is_novel).collect();
        (end > start).then_some(Self { indices, readings, progress, is_novel, in_flight })
    }

    pub fn len(&self) -> usize {
        self.indices.len()
    }

    /// The index in the record of its last reading.
    pub fn last(&self) -> usize {
        self.indices[self.len() - 1]
    }

    pub fn span(&self, unit: Unit) -> f64 {
        self.readings[self.len() - 1].count(unit) - self.readings[0].count(unit)
    }

    pub fn collections(&self) -> [u64; 2] {
        [0, 1].map(|kind| {
            self.readings[self.len() - 1].collections[kind].saturating_sub(self.readings[0].collections[kind])
        })
    }

    /// The window up to and including one of its readings.
    pub fn until(&self, last: usize) -> Self {
        let progress = self.progress[..=last].iter().map(|share| share / self.progress[last]).collect();
        Self {
            indices: self.indices[..=last].into(),
            readings: self.readings[..=last].into(),
            progress,
            is_novel: self.is_novel[..=last].into(),
            ..*self
        }
    }
}

/// The windows of one phase.
#[derive(Debug, Clone)]
pub(super) struct Windows {
    /// By rounds, calls or allocations. `None` for a program that hardly allocates.
    pub by_work: Option<Window>,
    /// `None` where there are marks.
    pub by_time: Option<Window>,
    /// What its length is told in.
    pub unit: Unit,
}

impl Windows {
    pub fn of_marks(record: &Record) -> Option<Self> {
        let (marks, unit) = marks(record);
        let has_requests = record.readings.iter().any(|reading| reading.work.requests > 0);
        let unit = if has_requests { Unit::Request } else { unit };
        let window = Window::new(record, marks, |reading| reading.count(unit))?;
        (window.len() >= LEAST_READINGS || record.is_survey()).then_some(Self {
            by_work: Some(window),
            by_time: None,
            unit,
        })
    }

    pub fn of_unmarked(record: &Record, readings: &Range<usize>) -> Option<Self> {
        // Readings that are closer in work than this add nothing, and an idle program would pile them up.
        let by_work = trimmed(record, readings, |reading| reading.allocations as f64, READING_STEP / 4.0);
        let by_time = trimmed(record, readings, |reading| reading.seconds, 0.0);
        (by_work.is_some() || by_time.is_some()).then_some(Self { by_work, by_time, unit: Unit::Second })
    }

    /// Blocks follow the work.
    pub fn for_sites(&self) -> &Window {
        self.by_work.as_ref().or(self.by_time.as_ref()).expect("there is a window")
    }

    /// Pages can be touched without any allocation.
    pub fn for_gauges(&self) -> &Window {
        self.by_time.as_ref().unwrap_or_else(|| self.for_sites())
    }
}

/// The marks that are judged: rounds, unless there are too few and more calls.
pub(super) fn marks(record: &Record) -> (Vec<usize>, Unit) {
    let at = |boundary| {
        Vec::from_iter(
            (0..record.readings.len()).filter(|index| record.readings[*index].boundary == boundary),
        )
    };
    let (rounds, calls) = (at(Boundary::Round), at(Boundary::Call));
    if rounds.len() >= LEAST_READINGS.min(calls.len()) { (rounds, Unit::Round) } else { (calls, Unit::Call) }
}

/// The readings of a stretch that are at least `step` of it apart, without those that may be of shutdown.
fn trimmed(
    record: &Record,
    stretch: &Range<usize>,
    measure: fn(&Reading) -> f64,
    step: f64,
) -> Option<Window> {
    let at = |index: usize| measure(&record.readings[index]);
    let (start, length) = (at(stretch.start), at(stretch.end - 1) - at(stretch.start));
    let mut indices =
        Vec::from_iter(stretch.clone().filter(|index| at(*index) - start < (1.0 - SHUTDOWN) * length));
    indices.dedup_by(|later, kept| at(*later) - at(*kept) <= step * length);
    Window::new(record, indices, measure).filter(|window| window.len() >= LEAST_UNMARKED_READINGS)
}
