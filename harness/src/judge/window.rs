//! Which readings are judged: those at marks, or those of the steady parts of an unmarked run.

use std::ops::Range;

use crate::evidence::{Boundary, Cohort, Reading, Record, Site, Unit};
use crate::thresholds::{
    FINEST_STEP, LEAST_MARKED_READINGS, LEAST_UNMARKED_READINGS, LOADING, NEGLIGIBLE, NEW_PHASE,
    READINGS_IN_FLIGHT, SHUTDOWN, SMALLEST_PHASE, novelty,
};

/// Some readings of a record, along one measure of progress.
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
    fn new(record: &Record, indices: Vec<usize>, measure: impl Fn(&Reading) -> f64) -> Option<Self> {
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

/// A stretch of a run in which the program does the same thing.
#[derive(Debug, Clone)]
pub(super) struct Part {
    /// By rounds, calls or allocations. `None` for a program that hardly allocates.
    pub by_work: Option<Window>,
    /// `None` where there are marks.
    pub by_time: Option<Window>,
    /// What its length is told in.
    pub unit: Unit,
    /// False if the program went on to do more than this of something else.
    pub is_decisive: bool,
}

impl Part {
    /// Blocks follow the work.
    pub fn for_sites(&self) -> &Window {
        self.by_work.as_ref().or(self.by_time.as_ref()).expect("a part has a window")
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
    if rounds.len() >= LEAST_MARKED_READINGS.min(calls.len()) {
        (rounds, Unit::Round)
    } else {
        (calls, Unit::Call)
    }
}

pub(super) fn parts(record: &Record) -> Vec<Part> {
    let (marks, unit) = marks(record);
    if marks.is_empty() {
        return steady_parts(record);
    }
    let has_requests = record.readings.iter().any(|reading| reading.work.requests > 0);
    let unit = if has_requests { Unit::Request } else { unit };
    let window = Window::new(record, marks, |reading| reading.count(unit));
    let part = |window| Part { by_work: Some(window), by_time: None, unit, is_decisive: true };
    Vec::from_iter(
        window.filter(|window| window.len() >= LEAST_MARKED_READINGS || record.is_survey()).map(part),
    )
}

/// The end of an unmarked run, if that comes after all its `parts` and reaches no new code.
pub(super) fn last_stretch(record: &Record, parts: &[Part]) -> Option<Part> {
    let judged = *parts.last()?.by_time.as_ref()?.indices.last()?;
    let readings = &record.readings;
    let most = novelty(readings.last()?.known_frames);
    let stretches =
        split(readings.len(), |index| readings[index].known_frames - readings[index - 1].known_frames > most);
    let last = stretches
        .into_iter()
        .rfind(|stretch| stretch.start > judged && stretch.len() > 2 * READINGS_IN_FLIGHT)?;
    let window = Window::new(record, last.collect(), |reading| reading.seconds)?;
    Some(Part { by_work: None, by_time: Some(window), unit: Unit::Second, is_decisive: false })
}

fn work(readings: &[Reading]) -> f64 {
    readings
        .first()
        .zip(readings.last())
        .map_or(0.0, |(first, last)| (last.allocations - first.allocations) as f64)
}

fn time(readings: &[Reading]) -> f64 {
    readings.first().zip(readings.last()).map_or(0.0, |(first, last)| last.seconds - first.seconds)
}

/// Whether the program went on allocating, rather than just waiting.
fn is_busy(readings: &[Reading]) -> bool {
    readings.windows(2).filter(|pair| work(pair) > 0.0).count() >= LEAST_UNMARKED_READINGS
}

/// Cuts the readings before each one for which `is_new` holds.
fn split(count: usize, is_new: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let starts = Vec::from_iter((0..=count).filter(|index| *index == 0 || *index == count || is_new(*index)));
    starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// Whether this stretch builds something, such as a table, that a longer stretch of work then uses.
fn is_loading(record: &Record, stretch: &Range<usize>) -> bool {
    let (own, rest) = (&record.readings[stretch.clone()], &record.readings[stretch.end..]);
    let keeps_much = own[own.len() - 1].live_blocks as f64 - own[0].live_blocks as f64 > LOADING * work(own);
    // Tracing slows a loop that does little but allocate several times more than it does the work after it.
    let is_slowed = SMALLEST_PHASE * work(own) / time(own) > work(rest) / time(rest);
    let real_time = if is_slowed { SMALLEST_PHASE * time(own) } else { time(own) };
    let is_outlasted = is_busy(rest) && (work(rest) > work(own) || time(rest) > real_time);
    keeps_much && is_outlasted && has_stopped(record, stretch)
}

/// Whether most of what a stretch kept came from sites that keep next to nothing later. A leak goes on.
fn has_stopped(record: &Record, stretch: &Range<usize>) -> bool {
    let kept = |site: &Site, readings: Range<usize>| -> u64 {
        let is_kept = |cohort: &&Cohort| {
            readings.contains(&(cohort.born as usize))
                && cohort.died.is_none_or(|died| died as usize > readings.end)
        };
        site.cohorts.iter().filter(is_kept).map(|cohort| cohort.bytes).sum()
    };
    let (own, later) =
        (stretch.start + 1..stretch.end, stretch.end + 1..record.readings.len() - READINGS_IN_FLIGHT);
    // A load does not end on a reading, so its last few blocks may fall after the stretch.
    let has_ended =
        |site: &&Site| kept(site, later.clone()) as f64 <= NEGLIGIBLE * kept(site, own.clone()) as f64;
    let (stopped, going): (Vec<&Site>, _) = record.sites.iter().partition(has_ended);
    let total = |sites: Vec<&Site>| sites.into_iter().map(|site| kept(site, own.clone())).sum::<u64>();
    total(stopped) >= total(going)
}

/// Start-up lasts while new code is being reached, and so does each change of phase, and shutdown. A phase
/// goes on through a brief visit to new code, such as a compiler's or that of a first error.
fn phases(record: &Record) -> Vec<Range<usize>> {
    let readings = &record.readings[..];
    let new_frames = |from: usize, to: usize| readings[to].known_frames - readings[from].known_frames;
    let mut loading = split(readings.len(), |index| new_frames(index - 1, index) > 0);
    loading.retain(|stretch| is_loading(record, stretch));
    let is_loaded_at = |index: usize| loading.iter().any(|stretch| stretch.contains(&index));
    let all_frames = readings.last().map_or(0, |last| last.known_frames);
    let mut quiet = split(readings.len(), |index| {
        new_frames(index - 1, index) > novelty(all_frames) || is_loaded_at(index - 1)
    });
    quiet.retain(|stretch| stretch.len() > READINGS_IN_FLIGHT);

    let mut phases: Vec<Range<usize>> = Vec::new();
    for stretch in quiet {
        let goes_on = |phase: &&mut Range<usize>| {
            let (before, visit) =
                (&readings[phase.start..phase.end], &readings[phase.end - 1..=stretch.start]);
            let is_brief =
                work(visit) <= SMALLEST_PHASE * work(before) || time(visit) <= SMALLEST_PHASE * time(before);
            is_brief
                && new_frames(phase.end - 1, stretch.start) as f64 <= NEW_PHASE * all_frames as f64
                && !(phase.end - 1..stretch.start).any(is_loaded_at)
        };
        match phases.last_mut().filter(goes_on) {
            Some(phase) => phase.end = stretch.end,
            None => phases.push(stretch),
        }
    }
    phases.retain(|phase| phase.len() > LEAST_UNMARKED_READINGS);
    phases
}

fn steady_parts(record: &Record) -> Vec<Part> {
    let (readings, phases) = (&record.readings[..], phases(record));
    let is_long = |phase: &Range<usize>, others: &[&[Reading]]| {
        [work, time].iter().any(|measure| {
            let length = measure(&readings[phase.clone()]);
            length > 0.0 && others.iter().all(|other| length >= SMALLEST_PHASE * measure(other))
        })
    };
    // Start-up has loops too, such as a search for modules, and they can make much of a run's allocations.
    let is_start_up = |phase: &Range<usize>| {
        let new_frames = |later: &Range<usize>| {
            readings[later.start].known_frames.saturating_sub(readings[phase.end - 1].known_frames)
        };
        let is_main = |later: &Range<usize>| {
            time(&readings[later.clone()]) > time(&readings[phase.clone()])
                && new_frames(later) as f64 > NEW_PHASE * readings[readings.len() - 1].known_frames as f64
        };
        time(&readings[phase.clone()]) < SMALLEST_PHASE * time(readings) && phases.iter().any(is_main)
    };
    let part = |(index, phase): (usize, &Range<usize>)| {
        let by_work = trimmed(record, phase, |reading| reading.allocations as f64, FINEST_STEP);
        let by_time = trimmed(record, phase, |reading| reading.seconds, 0.0);
        let (own, rest) = (&readings[phase.clone()], &readings[phase.end - 1..]);
        let unjudged =
            time(rest) - phases[index + 1..].iter().map(|later| time(&readings[later.clone()])).sum::<f64>();
        let is_outdone = work(rest) > work(own) && by_work.is_some()
            || SMALLEST_PHASE * time(rest) > time(own) && is_busy(rest);
        let is_decisive = !is_outdone && unjudged <= time(own);
        let rivals = if is_decisive {
            Vec::from_iter(phases.iter().map(|other| &readings[other.clone()]))
        } else {
            vec![readings]
        };
        (is_long(phase, &rivals) && !is_start_up(phase) && (by_work.is_some() || by_time.is_some()))
            .then_some(Part { by_work, by_time, unit: Unit::Second, is_decisive })
    };
    phases.iter().enumerate().filter_map(part).collect()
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
