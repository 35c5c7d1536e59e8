//! All that the monitor knows of a service, in a fixed amount of memory. It is a pure function of the readings and the looks.

use std::collections::BTreeMap;

use super::levels::{Levels, Measure};
use super::suspect::Suspect;
use super::track::{Clock, Track};
use crate::evidence::LengthProbe;
use crate::evidence::long_series::LongSeries;
use crate::judge::{self, Course, Verdict};
use crate::report::Finding;
use crate::thresholds::{
    COLLECTED_TOLERANCE, DWARFED, HANDLES_IN_POOLS, LONG_RUN_SHARE, MAJORITY, PAGE_TOLERANCE,
    RISE_AFTER_A_LOOK_MINUTES, RISE_MINUTES, UNSETTLED_SHARE,
};

const MOST_SUSPECTS: usize = 32;
/// Processes that have ended are remembered if they leaked, up to so many.
const MOST_ENDED: usize = 8;
/// The traffic during a look is taken to be that of so many readings before it.
const READINGS_FOR_LOAD: usize = 6;

pub(super) struct Watchlist {
    pub clock: Clock,
    pub last: Levels,
    pub tracks: BTreeMap<Measure, Track>,
    pub file_bytes: LongSeries,
    pub suspects: Vec<Suspect>,
    /// When the last look that saw the heap ended.
    pub traced_at: Option<f64>,
}

/// `share` is of the figure itself.
fn tolerance(levels: &Levels, measure: Measure, share: f64) -> f64 {
    let least = match () {
        _ if measure.noun().is_some() => HANDLES_IN_POOLS,
        _ if measure.is_resident() && levels.heap_tools.is_some() => COLLECTED_TOLERANCE,
        _ => PAGE_TOLERANCE,
    };
    // What is left of the cgroup's figures has the noise of all that was taken from them.
    let scale = if measure >= Measure::CgroupAnonymous { Measure::AllProcesses } else { measure };
    levels.values.get(&scale).map_or(0.0, |value| share * value).max(least as f64)
}

impl Watchlist {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            last: Levels::default(),
            tracks: BTreeMap::new(),
            file_bytes: LongSeries::default(),
            suspects: Vec::new(),
            traced_at: None,
        }
    }

    /// `read_length` gives the entries that some containers have together.
    pub fn add(&mut self, mut levels: Levels, read_length: impl Fn(u32, &[LengthProbe]) -> Option<u64>) {
        for (&measure, &value) in &levels.values {
            self.tracks
                .entry(measure)
                .or_default()
                .add(levels.point(value), tolerance(&levels, measure, LONG_RUN_SHARE));
        }
        self.file_bytes.push(levels.point(levels.file_bytes as f64));
        for suspect in &mut self.suspects {
            let entries = read_length(suspect.finding.pid, &suspect.finding.probes);
            suspect.add(&levels, tolerance(&levels, suspect.measure(), LONG_RUN_SHARE), entries);
        }
        let mut ended = 0;
        self.tracks.retain(|measure, track| {
            let has_ended = matches!(measure, Measure::Process(_)) && !levels.values.contains_key(measure);
            ended += usize::from(has_ended && track.confirmed.is_some());
            !has_ended || track.confirmed.is_some() && ended <= MOST_ENDED
        });
        // A name is not given at every reading.
        let known = std::mem::take(&mut self.last.names)
            .into_iter()
            .filter(|(measure, _)| self.tracks.contains_key(measure));
        levels.names = known.chain(levels.names).collect();
        self.last = levels;
    }

    /// Takes in the findings of a look that has just ended.
    pub fn learn(&mut self, findings: Vec<Finding>, look_seconds: f64, now: f64, has_seen_heap: bool) {
        // A look is begun only on many readings.
        let points = self.file_bytes.points();
        let load = judge::load(&points[points.len().saturating_sub(READINGS_FOR_LOAD)..]);
        let (clock, values) = (self.clock, &self.last.values);
        // Nothing more can be learnt of one whose process has ended.
        self.suspects
            .retain(|suspect| values.contains_key(&suspect.measure()) || suspect.verdict() == Verdict::Leak);
        for found in
            findings.into_iter().filter_map(|finding| Suspect::new(finding, look_seconds, now, load, clock))
        {
            match self.suspects.iter_mut().find(|known| known.is_same_as(&found)) {
                Some(known) => known.update(found),
                None => self.suspects.push(found),
            }
        }
        self.suspects
            .sort_by_key(|suspect| std::cmp::Reverse((suspect.verdict(), suspect.bytes_per_second as u64)));
        self.suspects.truncate(MOST_SUSPECTS);
        self.traced_at = has_seen_heap.then_some(now).or(self.traced_at);
    }

    pub fn judge(&mut self) {
        let (clock, traced_at) = (self.clock, self.traced_at);
        self.suspects.iter_mut().for_each(|suspect| suspect.judge(clock));
        for (measure, track) in &mut self.tracks {
            // Where a look has seen into the heap and found nothing, an allocator that settles is the likelier cause.
            let was_traced = |course: &Course| measure.is_resident() && traced_at > Some(course.since);
            let minutes =
                |course: &Course| if was_traced(course) { RISE_AFTER_A_LOOK_MINUTES } else { RISE_MINUTES };
            track.judge(clock, |course| course.seconds >= clock.seconds(minutes(course)));
        }
    }

    /// Whether what the looks have found accounts for a rise. It takes more to excuse one than to give it a line.
    pub fn explains(&self, measure: Measure, rise: &Course) -> bool {
        let is_of_it = |suspect: &&Suspect| {
            suspect.measure() == measure || suspect.measure().is_resident() && measure.is_resident()
        };
        let rate_of = |counts: &dyn Fn(&Suspect) -> bool| -> f64 {
            self.suspects
                .iter()
                .filter(is_of_it)
                .filter(|suspect| counts(suspect))
                .map(|suspect| suspect.rate_during(rise))
                .sum()
        };
        let open = rate_of(&|suspect| suspect.verdict() != Verdict::Clean);
        open > 0.0 && open * DWARFED as f64 >= rise.per_second
            || rate_of(&Suspect::is_filling) >= MAJORITY * rise.per_second
    }

    /// The rises that no look accounts for.
    pub fn unexplained(&self) -> impl Iterator<Item = (Measure, &Track, Course)> {
        let rises = self.tracks.iter().filter_map(|(measure, track)| Some((*measure, track, track.rise()?)));
        rises.filter(|(measure, _, rise)| !self.explains(*measure, rise))
    }

    /// Whether some process has been climbing, and has gained since this time. A look may show why.
    pub fn is_climbing_since(&self, seconds: f64) -> bool {
        self.tracks.iter().filter(|(measure, _)| measure.is_resident() || **measure == Measure::Threads).any(
            |(measure, track)| {
                let tolerance = tolerance(&self.last, *measure, UNSETTLED_SHARE);
                self.last.values.get(measure).is_some_and(|value| {
                    track.series.since(seconds).iter().any(|point| *value > point.value + tolerance)
                }) && track.run_within(tolerance, self.clock).is_climbing()
            },
        )
    }

    /// Whether the looks so far have found something that grows, and that accounts for any rise.
    pub fn is_explained(&self) -> bool {
        self.suspects.iter().any(|suspect| suspect.is_filling() || suspect.verdict() != Verdict::Clean)
            && !self.unexplained().any(|(measure, ..)| measure.is_resident())
    }

    /// How fast the memory that counts towards the limit is being used up, in bytes a second.
    pub fn growth(&self) -> f64 {
        let rate = |(measure, track): (&Measure, &Track)| {
            let rate = track.steady_rate().filter(|_| measure.fills_memory()).unwrap_or(0.0);
            let leaks = self.suspects.iter().filter(|suspect| {
                suspect.verdict() == Verdict::Leak && self.last.values.contains_key(&suspect.measure())
            });
            if *measure == Measure::AllProcesses && rate == 0.0 {
                leaks.map(|leak| leak.bytes_per_second).sum()
            } else {
                rate
            }
        };
        self.tracks.iter().map(rate).sum()
    }
}
