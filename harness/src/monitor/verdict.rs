//! The verdict so far, with its findings and its balance, as a report.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::levels::Measure;
use super::track::Track;
use super::watchlist::Watchlist;
use crate::evidence::Unit;
use crate::judge::{Cause, Course, Kind, Rule, Verdict};
use crate::report::{BalanceEntry, Finding, Moment, Report, Sensitivity};
use crate::thresholds::{CLEAN_MINUTES, FOLLOW_UP_MINUTES, IDLE_LOAD};
use crate::units::{HOUR, count, rough_time, size};

/// The moments in the chart of the balance.
const MOMENTS: usize = 190;

/// What it is, and what to do about a leak of it.
fn describe(measure: Measure) -> (&'static str, &'static str) {
    match measure {
        Measure::Process(_) | Measure::AllProcesses => (
            "anonymous and shared memory",
            "Run `harness snapshot --pid` twice, an hour apart, and compare the two for the holder.",
        ),
        Measure::SharedFiles => {
            ("files in memory", "Unlink or truncate each one when the work that made it ends.")
        }
        Measure::Gpu => ("GPU memory", "For the line and the holder, start it under `harness watch`."),
        Measure::Threads | Measure::Descriptors | Measure::Children => {
            ("handles", "Close, join or wait for it when the work that made it ends.")
        }
        Measure::CgroupAnonymous => (
            "anonymous memory of the cgroup that is in no watched process's RSS",
            "Look for other processes in the container. It may also be pages that forked workers have copied.",
        ),
        Measure::CgroupShared => (
            "shared memory of the cgroup that no watched process has open",
            "Look for files that pile up in /dev/shm or in another tmpfs, and at `ipcs -m`.",
        ),
        Measure::CgroupKernel => {
            ("kernel memory of the cgroup", "Look for pipes, watches, mappings or mounts that pile up.")
        }
        Measure::CgroupSockets => (
            "the buffers of the cgroup's sockets",
            "Look for connections that are not read or not closed, with `ss -m`.",
        ),
    }
}

impl Watchlist {
    /// Fills in the verdict, the findings, the balance and the sensitivity. `gaps` that the report has already count too.
    pub fn tell(&self, report: &mut Report) {
        let suspects = self.suspects.iter().map(|suspect| suspect.to_finding(self.last.seconds));
        let mut findings = Vec::from_iter(suspects.chain(self.rises()));
        findings.sort_by_key(|finding| {
            Reverse((finding.verdict(), finding.location.is_some(), finding.bytes_per))
        });
        report.gaps.extend(self.gaps());
        report.is_complete = report.gaps.is_empty();
        let best = if report.is_complete { Verdict::Clean } else { Verdict::Inconclusive };
        report.verdict = findings.iter().map(Finding::verdict).fold(best, Verdict::max);
        (report.findings, report.undecided) =
            findings.into_iter().partition(|finding| finding.cause.is_some());

        let Some(all) = self.tracks.get(&Measure::AllProcesses) else { return };
        if let Some(hidden) = all.run(self.clock).hidden_per_second() {
            let bytes_per = hidden.ceil() as u64;
            report.sensitivity = Some(Sensitivity {
                tolerance_bytes: all.tolerance as u64,
                per: Unit::Second,
                bytes_per,
                any_bytes_per: bytes_per,
                gross_bytes_per_hour: None,
            });
            report.detection_limit =
                Some(format!("a leak of {} an hour would have shown by now", size((hidden * HOUR) as u64)));
        }
        report.peak_anonymous_bytes =
            all.series.points().iter().map(|point| point.value as u64).max().unwrap_or(0);
        self.draw_up_balance(all, report);
    }

    fn gaps(&self) -> Vec<String> {
        let needed = self.clock.seconds(CLEAN_MINUTES);
        let is_young = self.last.seconds < needed
            || !self
                .tracks
                .get(&Measure::AllProcesses)
                .is_some_and(|all| all.run(self.clock).is_long_enough());
        let is_idle = match self.file_bytes.since(self.clock.seconds(FOLLOW_UP_MINUTES)) {
            [first, .., last] => last.work - first.work < 2.0 * IDLE_LOAD * (last.seconds - first.seconds),
            _ => false,
        };
        let gaps = [
            is_young.then(|| {
                format!("it is too early to tell; a clean verdict takes {}", rough_time(needed as u64))
            }),
            (is_idle && !is_young)
                .then(|| "the service has been idle, so it has had no chance to leak".into()),
            self.last.unread_gpu.as_ref().map(|reason| {
                format!("the program has a GPU open, whose memory could not be read; {reason}")
            }),
        ];
        gaps.into_iter().flatten().collect()
    }

    /// One finding for each kind of rise. Several workers, and their total, are one.
    fn rises(&self) -> Vec<Finding> {
        let (mut resident, others): (Vec<_>, Vec<_>) =
            self.unexplained().partition(|(measure, ..)| measure.is_resident());
        resident.sort_by_key(|(_, track, rise)| Reverse((track.confirmed.is_some(), rise.per_second as u64)));
        let processes =
            Vec::from_iter(resident.iter().filter_map(|(measure, ..)| self.last.names.get(measure).cloned()));
        let of_processes = resident
            .first()
            .map(|&(measure, track, rise)| Finding { processes, ..self.rise(measure, track, rise) });
        of_processes
            .into_iter()
            .chain(others.into_iter().map(|(measure, track, rise)| self.rise(measure, track, rise)))
            .collect()
    }

    fn rise(&self, measure: Measure, track: &Track, rise: Course) -> Finding {
        let (is_leak, (object, advice), time) =
            (track.confirmed.is_some(), describe(measure), rough_time(rise.seconds as u64));
        let amount =
            |value: f64| measure.noun().map_or(size(value as u64), |noun| count(value.round() as u64, noun));
        let cause = match measure {
            Measure::Gpu => Cause::GpuLeak,
            _ if measure.noun().is_some() => Cause::ResourceLeak,
            _ => Cause::Leak,
        };
        let seen = match () {
            _ if is_leak => format!("no plateau in {time}, whatever the traffic did"),
            _ if rise.follows_traffic => format!("it rose for {time}, but the traffic rose as much"),
            _ => format!(
                "it has not levelled off in {time}, which is too short or too unsteady to call a leak"
            ),
        };
        let was_traced = measure.is_resident() && self.traced_at > Some(rise.since);
        let traced = if was_traced {
            "; a look found no blocks that account for it, so it may be the allocator's, or a rare leak"
        } else {
            ""
        };
        let is_of_bytes = measure.noun().is_none();
        Finding {
            cause: is_leak.then_some(cause),
            verdict: Some(if is_leak { Verdict::Leak } else { Verdict::Inconclusive }),
            summary: format!("{} an hour, {} in all", amount(rise.per_second * HOUR), amount(rise.gain)),
            evidence: seen + traced,
            advice: self.last.heap_tools.clone().filter(|_| measure.is_resident()).unwrap_or(advice.into()),
            bytes: if is_of_bytes { rise.gain as u64 } else { 0 },
            blocks: if is_of_bytes { 0 } else { rise.gain as u64 },
            per: is_of_bytes.then_some(Unit::Second),
            bytes_per: is_of_bytes.then_some(rise.per_second.ceil() as u64),
            object: Some(match measure.noun() {
                Some(noun) => count(2, noun)[2..].into(),
                None => self
                    .last
                    .names
                    .get(&measure)
                    .filter(|_| !measure.is_resident())
                    .map_or(object, String::as_str)
                    .into(),
            }),
            history: track.kept_since(rise.since),
            ..Finding::default()
        }
    }

    /// Between looks there are no blocks to go by, so memory is placed by when the floor under it rose.
    fn draw_up_balance(&self, all: &Track, report: &mut Report) {
        let (now, files) = (self.last.seconds, &self.tracks[&Measure::SharedFiles].series);
        let start = all.series.points()[0].seconds;
        let times = Vec::from_iter(
            (0..MOMENTS).map(|number| start + (now - start) * number as f64 / (MOMENTS - 1) as f64),
        );
        let levels =
            Vec::from_iter(times.iter().map(|seconds| (all.series.at(*seconds) + files.at(*seconds)) as u64));
        let mut floors = levels.clone();
        (1..MOMENTS).rev().for_each(|index| floors[index - 1] = floors[index - 1].min(floors[index]));
        let floor_at = |seconds: f64| floors[times.partition_point(|time| *time < seconds).min(MOMENTS - 1)];

        let open_suspects = self.suspects.iter().filter(|suspect| suspect.verdict() != Verdict::Clean);
        let open_rises = [Measure::AllProcesses, Measure::SharedFiles]
            .map(|measure| Some(self.tracks[&measure].rise()?.since));
        let open_since = open_suspects
            .map(|suspect| suspect.found_at)
            .chain(open_rises.into_iter().flatten())
            .fold(now, f64::min);
        let start_up = floor_at(start + self.clock.seconds(FOLLOW_UP_MINUTES / 2.0));
        let settled = floor_at(open_since).max(start_up);
        let open = match report.verdict {
            Verdict::Leak => (Kind::Growing, Rule::SteadyRise),
            Verdict::Inconclusive => (Kind::Unknown, Rule::Unsteady),
            Verdict::Clean => (Kind::Bounded, Rule::Cap),
        };
        let parts = |floor: u64, level: u64, file_bytes: u64| {
            [
                ((Kind::FileBacked, Rule::Sensor), file_bytes),
                ((Kind::StartUp, Rule::BeforeTheWork), floor.min(start_up)),
                ((Kind::Bounded, Rule::Plateau), floor.clamp(start_up, settled) - start_up),
                (open, floor.saturating_sub(settled)),
                ((Kind::InFlight, Rule::ShortLived), level - floor),
            ]
        };
        let at = |index: usize| parts(floors[index], levels[index], self.file_bytes.at(times[index]) as u64);
        let moment = |index: usize| {
            let mut bytes = BTreeMap::new();
            at(index).into_iter().for_each(|((kind, _), part)| *bytes.entry(kind).or_default() += part);
            Moment { seconds: times[index], bytes }
        };
        report.balance_history = if now > start { (0..MOMENTS).map(moment).collect() } else { Vec::new() };

        let level = self.last.resident_bytes + files.at(now) as u64;
        let at_peak = at((0..MOMENTS).max_by_key(|index| levels[*index]).unwrap_or(0));
        let entry = |(((kind, rule), bytes), (_, bytes_at_peak))| BalanceEntry {
            kind,
            bytes,
            bytes_at_peak,
            rule,
            location: None,
            process: None,
        };
        let entries = parts(floors[MOMENTS - 1].min(level), level, self.last.file_bytes)
            .into_iter()
            .zip(at_peak)
            .map(entry);
        report.balance = entries.filter(|entry| entry.bytes + entry.bytes_at_peak > 0).collect();
        report.balance_total_bytes = level + self.last.file_bytes;
    }
}
