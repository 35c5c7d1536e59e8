//! Simulated services, replayed through the watchlist and the schedule of looks.

use std::f64::consts::TAU;

use tikv_jemalloc_ctl::thread::{allocatedp, deallocatedp};

use super::folder::Folder;
use super::levels::{Levels, Measure};
use super::looks::{Decision, Looks, Room};
use super::track::Clock;
use super::watchlist::Watchlist;
use crate::evidence::LengthProbe;
use crate::judge::{Cause, Verdict};
use crate::report::{Finding, Provenance, Report};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// `times` seeds, or as many times that as `PLATEAU_SEEDS` says.
fn seeds(times: u64) -> std::ops::Range<u64> {
    0..times * std::env::var("PLATEAU_SEEDS").map_or(1, |count| count.parse().unwrap())
}

const MB: f64 = 1e6;
const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
const READING: f64 = 10.0;
const ENTRY_BYTES: f64 = 1000.0;

/// Sizes are in bytes, and are for full traffic where they depend on it.
#[derive(Clone, Copy)]
struct Service {
    /// The traffic's period, and its lowest share. Under 0, nights have none.
    period: f64,
    lowest_traffic: f64,
    /// What it holds for the requests of the last ten minutes.
    sessions: f64,
    /// What one container gains in an hour, from when, and up to what.
    growth: f64,
    growth_begins: f64,
    cap: f64,
    /// Whether a look sees that container, and its length.
    can_be_traced: bool,
    has_length: bool,
    /// What it holds for a minute more while it loads its model.
    spike: f64,
    worker_life: f64,
    limit: f64,
}

const FLAT: Service = Service {
    period: DAY,
    lowest_traffic: 0.1,
    sessions: 0.0,
    growth: 0.0,
    growth_begins: 0.0,
    cap: f64::INFINITY,
    can_be_traced: true,
    has_length: true,
    spike: 0.0,
    worker_life: f64::INFINITY,
    limit: 1e12,
};

struct Replay {
    service: Service,
    rng: fastrand::Rng,
    phase: f64,
    levels: Levels,
    sessions: f64,
    kept: f64,
    watchlist: Watchlist,
    looks: Looks,
    seconds_in_looks: f64,
}

impl Replay {
    fn new(service: Service, seed: u64) -> Self {
        let (mut rng, watchlist) =
            (fastrand::Rng::with_seed(seed), Watchlist::new(Clock { seconds_per_minute: 60.0 }));
        let (levels, looks) = Default::default();
        Self {
            service,
            phase: rng.f64(),
            rng,
            levels,
            sessions: 0.0,
            kept: 0.0,
            watchlist,
            looks,
            seconds_in_looks: 0.0,
        }
    }

    fn pid(&self) -> u32 {
        1 + (self.levels.seconds / self.service.worker_life) as u32
    }

    /// Gives what the container has gained.
    fn pass(&mut self, seconds: f64) -> f64 {
        let (service, now, pid) = (self.service, self.levels.seconds, self.pid());
        let wave = 0.5 + 0.5 * (TAU * (now / service.period + self.phase)).sin();
        let traffic = (service.lowest_traffic + (1.0 - service.lowest_traffic) * wave).max(0.0)
            * (0.9 + 0.2 * self.rng.f64());
        self.sessions += (service.sessions * traffic - self.sessions) * (seconds / 600.0).min(1.0);
        let gain = if now < service.growth_begins {
            0.0
        } else {
            (service.growth * traffic * seconds / HOUR).min(service.cap - self.kept)
        };
        (self.levels.seconds, self.levels.work) =
            (now + seconds, self.levels.work + (traffic + 0.001) * seconds);
        self.kept = if self.pid() == pid { self.kept + gain } else { 0.0 };
        gain
    }

    fn step(&mut self) {
        self.pass(READING);
        let spike = if self.levels.seconds < 90.0 { self.service.spike } else { 0.0 };
        let resident = 500.0 * MB * (self.levels.seconds / 30.0).min(1.0)
            + spike
            + self.sessions
            + self.kept
            + 2.0 * MB * self.rng.f64();
        self.levels.values = [
            (Measure::AllProcesses, resident),
            (Measure::Process(self.pid()), resident),
            (Measure::SharedFiles, 0.0),
        ]
        .into();
        self.levels.names =
            [(Measure::Process(self.pid()), format!("worker (process {})", self.pid()))].into();
        self.levels.resident_bytes = resident as u64;
        self.watchlist
            .add(self.levels.clone(), |_, probes| probes.first().map(|_| (self.kept / ENTRY_BYTES) as u64));
        let room = Room {
            left_bytes: (self.service.limit - resident) as u64,
            limit_bytes: self.service.limit as u64,
        };
        if let Decision::Look { seconds } = self.looks.decide(&self.watchlist, Some(room)) {
            let gain = self.pass(seconds);
            let finding = Finding {
                cause: Some(Cause::Leak),
                verdict: Some(Verdict::Leak),
                location: Some("handle at app.py:7".into()),
                bytes: gain as u64,
                bytes_per: Some((gain / seconds) as u64),
                pid: self.pid(),
                probes: Vec::from_iter(self.service.has_length.then_some(LengthProbe {
                    object: 8,
                    kind: 8,
                    offset: 16,
                })),
                ..Finding::default()
            };
            let findings = Vec::from_iter((self.service.can_be_traced && gain > 16e3).then_some(finding));
            self.watchlist.learn(findings, seconds, self.levels.seconds, self.service.can_be_traced);
            self.looks.note(seconds, self.levels.seconds);
            self.seconds_in_looks += seconds;
        }
    }

    /// The reports until a time. They come less often as it gets older, which keeps the test quick.
    fn until(&mut self, seconds: f64) -> Vec<Report> {
        let mut reports = Vec::new();
        while self.levels.seconds < seconds {
            let due = (self.levels.seconds * 1.02).max(self.levels.seconds + 48.0).min(seconds);
            while self.levels.seconds < due {
                self.step();
            }
            self.watchlist.judge();
            let mut report = Report::new(Provenance::default());
            self.watchlist.tell(&mut report);
            assert_eq!(
                report.balance.iter().map(|entry| entry.bytes).sum::<u64>(),
                report.balance_total_bytes
            );
            reports.push(report);
        }
        reports
    }

    fn verdicts(&mut self, seconds: f64) -> Vec<Verdict> {
        self.until(seconds).iter().map(|report| report.verdict).collect()
    }
}

#[test]
fn memory_that_follows_the_traffic_is_never_a_leak_and_comes_to_be_clean() {
    for seed in seeds(16) {
        let (period, sessions) =
            ([DAY, HOUR / 3.0][seed as usize % 2], [0.0, 400.0 * MB][(seed > 1) as usize]);
        let mut replay = Replay::new(Service { period, sessions, can_be_traced: false, ..FLAT }, seed);
        let leak = replay.until(4.0 * DAY).into_iter().find(|report| report.verdict == Verdict::Leak);
        assert_eq!(leak.as_ref().map(Report::to_text), None, "seed {seed}");
        let later = replay.verdicts(6.0 * DAY);
        // Hours of uneven peaks in a short cycle can be inconclusive for a while.
        assert!(later.contains(&Verdict::Clean) && !later.contains(&Verdict::Leak), "seed {seed}: {later:?}");
    }
}

#[test]
fn a_slow_leak_has_its_line_in_a_quarter_of_an_hour() {
    for seed in seeds(20) {
        let mut replay = Replay::new(
            Service { growth: 50.0 * MB, lowest_traffic: 1.0, has_length: seed % 2 == 0, ..FLAT },
            seed,
        );
        let report = replay.until(if seed % 2 == 0 { 0.25 } else { 0.5 } * HOUR).pop().unwrap();
        assert_eq!(
            (report.verdict, report.findings.len()),
            (Verdict::Leak, 1),
            "seed {seed}: {}",
            report.to_text()
        );
        assert!(report.findings[0].location.is_some() && report.undecided.is_empty());
    }
}

#[test]
fn a_leak_that_stops_at_night_stays_a_leak() {
    for seed in seeds(12) {
        let service = Service {
            growth: 50.0 * MB,
            lowest_traffic: -0.8,
            sessions: 200.0 * MB,
            can_be_traced: seed % 2 == 0,
            ..FLAT
        };
        let mut replay = Replay::new(service, seed);
        replay.until(2.0 * DAY);
        let verdicts = replay.verdicts(5.0 * DAY);
        assert!(verdicts.iter().all(|verdict| *verdict == Verdict::Leak), "seed {seed}: {verdicts:?}");
    }
}

#[test]
fn a_leak_that_begins_after_a_flat_week_is_found_within_hours() {
    for seed in seeds(4) {
        let mut replay = Replay::new(
            Service { growth: 50.0 * MB, growth_begins: 7.0 * DAY, spike: 2000.0 * MB, ..FLAT },
            seed,
        );
        assert_eq!(replay.verdicts(7.0 * DAY).pop(), Some(Verdict::Clean));
        let verdicts = Vec::from_iter(
            (1..=36).flat_map(|sixths| replay.verdicts(7.0 * DAY + f64::from(sixths) * HOUR / 6.0)),
        );
        assert_eq!(verdicts.last(), Some(&Verdict::Leak), "seed {seed}: {verdicts:?}");
    }
}

#[test]
fn a_cache_whose_cap_cannot_be_read_is_clean_again_once_it_has_stayed_full() {
    for seed in seeds(8) {
        let mut replay = Replay::new(
            Service {
                growth: 600.0 * MB,
                cap: 300.0 * MB,
                lowest_traffic: 1.0,
                has_length: seed % 2 == 0,
                ..FLAT
            },
            seed,
        );
        let report = replay.until(3.0 * HOUR).pop().unwrap();
        assert!(
            report.verdict == Verdict::Clean && report.has(Cause::BoundedCache),
            "seed {seed}: {}",
            report.to_text()
        );
    }
}

#[test]
fn a_service_that_frees_everything_as_it_exits_keeps_its_verdict() {
    let mut replay =
        Replay::new(Service { growth: 50.0 * MB, can_be_traced: false, lowest_traffic: 1.0, ..FLAT }, 0);
    replay.until(2.0 * HOUR);
    replay.kept = -400.0 * MB;
    assert_eq!(replay.verdicts(2.0 * HOUR + 40.0), [Verdict::Leak]);
}

#[test]
fn nothing_is_clean_while_it_is_young_or_idle() {
    assert!(!Replay::new(FLAT, 0).verdicts(9.0 * 60.0).contains(&Verdict::Clean));
    let mut idle = Replay::new(Service { period: 1e9, lowest_traffic: -1e9, ..FLAT }, 0);
    assert!(!idle.verdicts(DAY).contains(&Verdict::Clean));
}

#[test]
fn it_looks_once_more_near_the_limit_and_never_without_room() {
    let mut replay =
        Replay::new(Service { growth: 1000.0 * MB, lowest_traffic: 1.0, limit: 4000.0 * MB, ..FLAT }, 0);
    let looks = [2.0, 2.9, 3.49].map(|hours| (replay.until(hours * HOUR), replay.looks.count).1);
    assert_eq!(looks, [1, 2, 2]);
    let hours_left = 10.0 * MB / replay.watchlist.growth() / HOUR;
    assert!((0.009..0.011).contains(&hours_left), "{hours_left}");

    let mut tight = Replay::new(Service { growth: 50.0 * MB, limit: 600.0 * MB, ..FLAT }, 0);
    assert_eq!((tight.until(HOUR), tight.looks.count).1, 0);
}

/// Its workers leak, and are replaced every two hours. Each day is a restart for the folder.
#[test]
fn a_month_leaves_the_monitors_memory_and_its_folder_flat() {
    let (mut replay, path) = (
        Replay::new(Service { growth: 50.0 * MB, sessions: 100.0 * MB, worker_life: 2.0 * HOUR, ..FLAT }, 0),
        tempfile::tempdir().unwrap(),
    );
    // SAFETY: the counters are this thread's own.
    let heap = || unsafe { allocatedp::read().unwrap().get() - deallocatedp::read().unwrap().get() };
    let entries_of = |folder: &std::path::Path| {
        std::fs::read_dir(folder).unwrap().map(|file| file.unwrap()).collect::<Vec<_>>()
    };
    let mut sizes = Vec::new();
    for day in 1..=30 {
        let report = replay.until(f64::from(day) * DAY).pop().unwrap();
        assert_eq!(report.verdict, Verdict::Leak, "day {day}");
        Folder::new(path.path())
            .replace([&serde_json::to_vec(&report).unwrap(), report.to_html().as_bytes(), &[]])
            .unwrap();
        let files = entries_of(path.path())
            .into_iter()
            .flat_map(|entry| if entry.path().is_dir() { entries_of(&entry.path()) } else { vec![entry] });
        let folder_bytes = files.map(|file| file.metadata().unwrap().len()).sum::<u64>();
        drop(report);
        sizes.push([heap(), folder_bytes]);
    }
    for part in 0..2 {
        let [second_week, last_week] =
            [7..14, 23..30].map(|days| sizes[days].iter().map(|size| size[part]).max().unwrap());
        assert!(
            second_week > 10_000 && last_week < second_week + second_week / 10 && last_week < 1 << 20,
            "{sizes:?}"
        );
    }
    assert!(replay.seconds_in_looks < 0.02 * 30.0 * DAY, "{}", replay.seconds_in_looks);
}
