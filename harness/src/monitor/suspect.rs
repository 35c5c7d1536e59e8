//! A finding of a look, and what has become of it since.
//!
//! A look lasts less than a minute, in which a cache that warms up rises as a leak does. So a finding counts only once its
//! holder's length, or the memory of its process, has gone on rising. Both are read from outside, at no cost to the service.

use super::levels::{Levels, Measure};
use super::track::{Clock, Track};
use crate::evidence::Unit;
use crate::judge::{Cause, Course, Verdict};
use crate::report::Finding;
use crate::thresholds::{DWARFED, HANDLES_IN_FLIGHT, NOTABLE, PAGE_TOLERANCE};
use crate::units::{HOUR, number, rough_time, size};

pub(super) struct Suspect {
    pub finding: Finding,
    /// When the look ended, and how long it was.
    pub found_at: f64,
    look_seconds: f64,
    pub bytes_per_second: f64,
    /// The CPU seconds for each second, just before the look.
    load: f64,
    level: Track,
    length: Track,
}

impl Suspect {
    /// `None` for a finding that has no line, is bounded for another reason than a cap, or is too slow to matter.
    pub fn new(finding: Finding, look_seconds: f64, found_at: f64, load: f64, clock: Clock) -> Option<Self> {
        let bytes_per_second =
            finding.bytes_per.map_or(finding.bytes as f64 / look_seconds, |bytes| bytes as f64);
        let is_notable = finding.cause.is_some()
            || bytes_per_second * clock.seconds(60.0).max(HOUR / 60.0) >= PAGE_TOLERANCE as f64;
        let is_open = finding.verdict() != Verdict::Clean && is_notable;
        (finding.location.is_some() && (is_open || finding.bytes_when_full.is_some())).then(|| Self {
            finding,
            found_at,
            look_seconds,
            bytes_per_second,
            load,
            level: Track::default(),
            length: Track::default(),
        })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let root = |suspect: &Self| suspect.finding.held_by.as_ref().and_then(|steps| steps.first().cloned());
        self.finding.location == other.finding.location && root(self) == root(other)
    }

    /// Takes in what a later look found. A worker that has been replaced leaves its history only if that confirmed the leak.
    pub fn update(&mut self, later: Self) {
        if self.finding.pid == later.finding.pid || self.is_confirmed() {
            (self.bytes_per_second, self.look_seconds, self.load) =
                (later.bytes_per_second, later.look_seconds, later.load);
            self.finding = Finding {
                pid: self.finding.pid,
                probes: std::mem::take(&mut self.finding.probes),
                ..later.finding
            };
        } else {
            *self = later;
        }
    }

    /// The figure that it would make rise.
    pub fn measure(&self) -> Measure {
        if self.finding.cause == Some(Cause::ResourceLeak) {
            Measure::Threads
        } else {
            Measure::Process(self.finding.pid)
        }
    }

    /// `entries` is its holder's length, if that could be read.
    pub fn add(&mut self, levels: &Levels, tolerance: f64, entries: Option<u64>) {
        let Some(value) = levels.values.get(&self.measure()) else { return };
        self.level.add(levels.point(*value), tolerance);
        match entries {
            Some(entries) => self.length.add(levels.point(entries as f64), HANDLES_IN_FLIGHT as f64),
            None => self.finding.probes.clear(),
        }
    }

    pub fn judge(&mut self, clock: Clock) {
        let (bytes_per_work, is_count) = (self.bytes_per_second / self.load, !self.measure().is_resident());
        self.length.judge(clock, |_| true);
        self.level.judge(clock, |course| {
            is_count || bytes_per_work * course.load * DWARFED as f64 >= course.per_second
        });
    }

    /// What it would keep in a second, under the traffic that a rise had.
    pub fn rate_during(&self, rise: &Course) -> f64 {
        self.bytes_per_second * rise.load / self.load
    }

    pub fn has_cap(&self) -> bool {
        self.finding.bytes_when_full.is_some()
    }

    /// Whether it is a cache with a cap that it has yet to reach.
    pub fn is_filling(&self) -> bool {
        self.has_cap() && !self.finding.probes.is_empty() && self.entries() < self.finding.cap_entries
    }

    fn entries(&self) -> Option<u64> {
        self.length.series.points().last().map(|last| last.value as u64).or(self.finding.entries)
    }

    /// What nothing points to cannot be a cache, and needs no more evidence.
    fn is_lost(&self) -> bool {
        self.finding.reachable == Some(false) && self.finding.verdict() == Verdict::Leak
    }

    fn is_confirmed(&self) -> bool {
        !self.has_cap()
            && (self.is_lost() || self.length.confirmed.is_some() || self.level.confirmed.is_some())
    }

    /// Whether the service has done so much work since that it would have shown, had it gone on.
    fn has_levelled_off(&self) -> bool {
        let [first, .., last] = self.level.series.points() else { return false };
        let expected = self.bytes_per_second * (last.work - first.work) / self.load;
        self.level.is_level()
            && self.length.rise().is_none()
            && expected >= NOTABLE as f64 * self.level.tolerance
    }

    pub fn verdict(&self) -> Verdict {
        match () {
            _ if self.is_confirmed() => Verdict::Leak,
            _ if self.has_cap() || self.has_levelled_off() => Verdict::Clean,
            _ => Verdict::Inconclusive,
        }
    }

    /// The look's finding, with its cause and its evidence as they now stand.
    pub fn to_finding(&self, now: f64) -> Finding {
        let (verdict, found) = (self.verdict(), Finding { entries: self.entries(), ..self.finding.clone() });
        let rate = format!("{} an hour", size((self.bytes_per_second * HOUR) as u64));
        let (cause, summary, advice) = match verdict {
            _ if self.has_cap() => return Finding { summary: "a cache with a cap".into(), ..found },
            Verdict::Leak if found.verdict() == Verdict::Leak => (
                found.cause,
                if self.measure().is_resident() { rate } else { found.summary.clone() },
                found.advice.clone(),
            ),
            Verdict::Leak => (
                Some(Cause::Leak),
                rate,
                "Stop keeping it when the work that made it ends. If it is a cache, give it a cap.".into(),
            ),
            Verdict::Inconclusive => (
                None,
                rate,
                "Leave the monitor running: it settles this as the service does more work.".into(),
            ),
            Verdict::Clean => (
                Some(Cause::BoundedCache),
                format!("it grew by {rate}, and has levelled off"),
                "Not a leak. Budget for its full size.".into(),
            ),
        };
        let track = if self.length.rise().is_some() { &self.length } else { &self.level };
        Finding {
            cause,
            verdict: Some(verdict),
            summary,
            evidence: format!(
                "a look of {:.0} s saw it keep {}; {}",
                self.look_seconds,
                size(found.bytes),
                self.since_the_look(verdict, now)
            ),
            advice,
            per: (verdict != Verdict::Clean).then_some(Unit::Second),
            bytes_per: (verdict != Verdict::Clean).then_some(self.bytes_per_second.ceil() as u64),
            history: track.kept_since(self.found_at),
            seconds_until_out_of_memory: None,
            ..found
        }
    }

    fn since_the_look(&self, verdict: Verdict, now: f64) -> String {
        let time = rough_time((now - self.found_at) as u64);
        let follows_traffic = [&self.length, &self.level]
            .iter()
            .any(|track| track.rise().is_some_and(|rise| rise.follows_traffic));
        match (verdict, self.length.series.points()) {
            (Verdict::Leak, [first, .., last]) if self.length.confirmed.is_some() => format!(
                "in the {time} since it was found, its holder has gone from {} to {} entries",
                number(first.value as u64),
                number(last.value as u64)
            ),
            (Verdict::Leak, _) if self.level.confirmed.is_some() => {
                format!("its process has gone on growing in the {time} since it was found")
            }
            (Verdict::Leak, _) => "nothing points to it, so it is no cache".into(),
            (Verdict::Clean, _) => format!("it has not gone on in the {time} since it was found"),
            _ if follows_traffic => "it has gone on, but the traffic has risen as much".into(),
            _ => format!("the {time} since it was found do not show whether it goes on"),
        }
    }
}
