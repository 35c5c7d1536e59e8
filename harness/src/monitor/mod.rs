//! Watches a service for weeks: sparse readings from outside, a closer look when it climbs, and a report that is always current.
//!
//! `reader` takes the readings, and `watchlist` keeps and judges them. `looks` says when a `look` is due, whose findings become
//! `suspect`s. `verdict` makes the report, for the `folder` and the `listener`.

mod folder;
mod levels;
mod listener;
mod look;
mod looks;
mod reader;
mod suspect;
#[cfg(test)]
mod tests;
mod track;
mod verdict;
mod watchlist;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use folder::Folder;
use listener::Pages;
use look::Look;
use looks::{Decision, Looks, Room};
use plateau_limits::{Cgroup, Usage};
use reader::Reader;
use track::Clock;
use watchlist::Watchlist;

use crate::judge::Verdict;
use crate::process::{End, Program, Target};
use crate::report::{Finding, Monitoring, Provenance, Report, heap_profile};
use crate::sensors::process::Process;
use crate::sensors::{files, holders, jemalloc};
use crate::units::{count, size};
use crate::verbose;

/// How soon the end of the service is noticed.
const POLL: Duration = Duration::from_millis(50);
/// RSS is sampled this often for its troughs, and everything is read this often, in each minute.
const SAMPLES: f64 = 60.0;
const READINGS: f64 = 6.0;
/// Readings take no more than one part in this many of the time, however large the service is.
const TIME_SHARE: f64 = 200.0;
/// A report is begun after this share of the interval, so that none gets older than the whole.
const REPORT_AFTER: f64 = 0.8;
/// How long the last report waits for a look that the end of the service has cut short.
const LAST_LOOK: Duration = Duration::from_secs(2);

pub(crate) struct Settings {
    pub folder: PathBuf,
    pub interval: Duration,
    pub listen: Option<SocketAddr>,
    pub may_attach: bool,
    pub accepted: Vec<String>,
    pub provenance: Provenance,
    pub interrupt: Arc<AtomicBool>,
}

pub(crate) struct Monitor {
    settings: Settings,
    pid: u32,
    target: Target,
    cgroup: Option<Cgroup>,
    /// The OOM killer's count at the start, and the cgroup's figures when they could last be read.
    first_oom_kills: u64,
    usage: Option<Usage>,
    room: Option<Room>,

    reader: Reader,
    watchlist: Watchlist,
    looks: Looks,
    look: Option<Look>,
    /// What the last look gave besides its findings, or why there was none.
    profile: Vec<u8>,
    look_notes: Vec<String>,

    folder: Folder,
    pages: Pages,
    is_listening: bool,
    /// What was last said of each topic, so that nothing is said twice in a row.
    said: BTreeMap<&'static str, String>,
}

impl Monitor {
    pub fn new(pid: u32, settings: Settings) -> Result<Self> {
        let target = Target::open(&Program::Pid(pid), false)?;
        let groups = std::fs::read_to_string(Process::open(pid)?.path("cgroup")).unwrap_or_default();
        let cgroup = Cgroup::of(&files::local("/"), &groups);
        let usage = cgroup.as_ref().and_then(Cgroup::usage);
        Ok(Self {
            pid,
            target,
            cgroup,
            first_oom_kills: usage.map_or(0, |usage| usage.oom_kills),
            usage,
            room: None,
            reader: Reader::default(),
            watchlist: Watchlist::new(Clock {
                seconds_per_minute: settings.interval.as_secs_f64().min(60.0),
            }),
            looks: Looks::default(),
            look: None,
            profile: heap_profile(None),
            look_notes: Vec::new(),
            folder: Folder::new(&settings.folder),
            pages: Pages::default(),
            is_listening: false,
            said: BTreeMap::new(),
            settings,
        })
    }

    /// Fails now if the folder or the address cannot be used. Without this call, each is tried again at every report.
    pub fn check_outputs(&mut self) -> Result<()> {
        self.listen()?;
        self.folder.claim().with_context(|| self.cannot_write())
    }

    /// Returns the last report, when the service has ended or the monitor is interrupted.
    pub fn run(mut self) -> Report {
        let (minute, interval) = (self.watchlist.clock.seconds(1.0), self.settings.interval.as_secs_f64());
        let [mut next_sample, mut next_reading, mut next_report] = [0.0; 3];
        let mut costs = [0.0; 3];
        let end = loop {
            let (now, end) = (self.seconds(), self.target.end());
            if end.is_some() || self.settings.interrupt.load(Relaxed) {
                break end;
            }
            if now >= next_sample {
                self.sample();
                next_sample = now
                    + (minute / SAMPLES)
                        .max(TIME_SHARE * (self.seconds() - now).min(POLL.as_secs_f64() / 10.0));
            }
            if let Some(look) = self.look.take_if(|look| look.has_ended()) {
                self.learn(look);
                // The service takes a moment to give the tracer's tables back.
                (next_reading, next_report) = (self.seconds() + 1.0, now);
            } else if now >= next_reading && self.look.is_none() {
                // One slow reading says nothing of the next.
                costs = [costs[1], costs[2], self.read()];
                next_reading = now
                    + (minute / READINGS)
                        .max(TIME_SHARE * costs.into_iter().fold(f64::MAX, f64::min) * minute / 60.0);
            }
            if now >= next_report {
                self.watchlist.judge();
                self.publish(&self.report(None));
                next_report = now + REPORT_AFTER * interval;
            }
            std::thread::sleep(POLL);
        };
        self.finish(end)
    }

    fn seconds(&self) -> f64 {
        self.target.tree().seconds()
    }

    fn sample(&mut self) {
        self.target.tree().totals();
        self.read_cgroup();
        let is_tight =
            self.room.is_some_and(|room| room.left_bytes < looks::room_needed(&self.watchlist) / 4);
        self.look.iter().filter(|_| is_tight).for_each(Look::cut_short);
    }

    fn read_cgroup(&mut self) {
        self.usage = self.cgroup.as_ref().and_then(Cgroup::usage).or(self.usage);
        let room = plateau_limits::Available::within(self.cgroup.as_ref());
        let limit = |cgroup_limit: Option<u64>| cgroup_limit.or_else(plateau_limits::machine_bytes);
        self.room = room
            .and_then(|room| Some(Room { left_bytes: room.bytes, limit_bytes: limit(room.cgroup_limit)? }));
    }

    /// Takes a reading, and begins a look if one is due. Gives the seconds that the reading took.
    fn read(&mut self) -> f64 {
        let began = Instant::now();
        let levels = self.reader.read(&mut self.target.tree(), self.usage);
        let cost = began.elapsed().as_secs_f64();
        // A process that is on its way out has nothing to read.
        if levels.resident_bytes == 0 {
            return cost;
        }
        self.watchlist.add(levels, holders::read_length);
        match self.looks.decide(&self.watchlist, self.room) {
            Decision::Wait => {}
            _ if !self.settings.may_attach => {
                self.look_notes = vec!["Under --no-attach, findings have no line and no holder.".into()]
            }
            Decision::NoRoom => {
                let needed = size(looks::room_needed(&self.watchlist));
                self.look_notes = vec![format!(
                    "A look was due, and was left out: it can take {needed}, and less is left under the limit."
                )];
            }
            Decision::Look { seconds } => {
                verbose::verbose!("memory has been climbing, so the tracer is attached for {seconds:.0} s");
                self.look = Look::start(self.pid, seconds).ok();
            }
        }
        cost
    }

    fn learn(&mut self, look: Look) {
        let (seconds, now) = (look.seconds, self.seconds());
        self.looks.note(seconds, now);
        match look.finish() {
            Ok(report) => {
                verbose::verbose!("the look gave:\n{}", report.to_text());
                self.profile = heap_profile(Some(&report));
                let has_seen_heap = report.is_complete && report.tracer_bytes.is_some();
                self.watchlist.learn(
                    [report.findings, report.undecided].concat(),
                    seconds,
                    now,
                    has_seen_heap,
                );
                self.look_notes = report.notes;
                let known = &mut self.settings.provenance;
                known.python = report.provenance.python.or(known.python.take());
                known.packages.extend(report.provenance.packages);
            }
            Err(cause) => {
                self.look_notes = vec![format!(
                    "The last look failed, so findings may lack their line and holder: {cause:#}."
                )]
            }
        }
        jemalloc::purge();
    }

    fn finish(mut self, end: Option<End>) -> Report {
        self.read_cgroup();
        self.watchlist.judge();
        let mut report = self.report(end.as_ref());
        self.publish(&report);
        let began = Instant::now();
        while end.is_some()
            && self.look.as_ref().is_some_and(|look| !look.has_ended())
            && began.elapsed() < LAST_LOOK
        {
            std::thread::sleep(POLL);
        }
        if let Some(look) = self.look.take_if(|look| look.has_ended()) {
            self.learn(look);
            report = self.report(end.as_ref());
            self.publish(&report);
        }
        report
    }

    fn report(&self, end: Option<&End>) -> Report {
        let mut report =
            Report::new(Provenance { date: Provenance::date_now(), ..self.settings.provenance.clone() });
        report.notes.clone_from(&self.look_notes);
        let oom_kills = self.usage.map_or(0, |usage| usage.oom_kills.saturating_sub(self.first_oom_kills));
        self.tell_end(end, oom_kills, &mut report);
        self.watchlist.tell(&mut report);
        let growth = Some(self.watchlist.growth()).filter(|growth| *growth > 0.0 && end.is_none());
        let seconds_until_limit =
            self.room.zip(growth).map(|(room, growth)| (room.left_bytes as f64 / growth) as u64);
        let is_of_memory =
            |finding: &&mut Finding| finding.verdict() == Verdict::Leak && finding.bytes_per.is_some();
        report
            .findings
            .iter_mut()
            .filter(is_of_memory)
            .for_each(|finding| finding.seconds_until_out_of_memory = seconds_until_limit);
        report.monitor = Some(Monitoring {
            seconds: self.seconds(),
            is_running: end.is_none() && !self.settings.interrupt.load(Relaxed),
            looks: self.looks.count,
            limit_bytes: self.room.map(|room| room.limit_bytes),
            left_bytes: self.room.map(|room| room.left_bytes),
            seconds_until_limit,
            cgroup: self.usage.map(|usage| Usage { oom_kills, ..usage }.into()),
            balance_history: report.balance_history.clone(),
        });
        report.accept(&self.settings.accepted);
        report
    }

    fn tell_end(&self, end: Option<&End>, oom_kills: u64, report: &mut Report) {
        let limit =
            self.room.map_or(String::new(), |room| format!(", at the limit of {}", size(room.limit_bytes)));
        match end {
            Some(End::Failure(how)) if how.contains("SIGKILL") && oom_kills > 0 => {
                report.failure = Some(format!("it was killed by the OOM killer{limit}"))
            }
            Some(End::Failure(how))
                if how.contains("SIGKILL") && self.cgroup.as_ref().and_then(Cgroup::usage).is_some() =>
            {
                report.failure = Some("it was killed by SIGKILL, and not by the OOM killer".into())
            }
            Some(End::Failure(how)) if how.contains("SIGTERM") || how.contains("SIGINT") => {
                report.notes.push(format!("The service has ended: {how}."))
            }
            Some(End::Failure(how) | End::NotStarted(how)) => report.failure = Some(how.clone()),
            Some(End::Success | End::Unseen) => report.notes.push("The service has ended.".into()),
            None => {}
        }
        if oom_kills > 0 && report.failure.is_none() {
            report.gaps.push(format!(
                "the OOM killer has killed {} in its cgroup{limit}",
                count(oom_kills, "process")
            ));
        }
    }

    fn cannot_write(&self) -> String {
        format!("cannot write reports to {}", self.settings.folder.display())
    }

    fn listen(&mut self) -> Result<()> {
        if let Some(address) = self.settings.listen.filter(|_| !self.is_listening) {
            let address = self.pages.serve(address).with_context(|| format!("cannot listen on {address}"))?;
            self.is_listening = true;
            verbose::say(format_args!("serving metrics on http://{address}/metrics"));
        }
        Ok(())
    }

    fn publish(&mut self, report: &Report) {
        let profile = self.profile.clone();
        let json = serde_json::to_vec_pretty(report).expect("a report is plain data");
        let written = self
            .folder
            .replace([&json, report.to_html().as_bytes(), &profile])
            .with_context(|| self.cannot_write());
        self.pages.replace(report.to_metrics(), profile);
        let problems = [("folder", written), ("address", self.listen())];
        for (topic, result) in problems {
            self.say(
                topic,
                result.err().map(|cause| format!("{cause:#}; the service goes on, and this is tried again")),
            );
        }
        let leak = report.findings.first().filter(|_| report.verdict == Verdict::Leak);
        let place = leak.and_then(|leak| leak.location.as_ref().or(leak.object.as_ref()));
        self.say(
            "verdict",
            place.map(|place| {
                format!("leak: {place}; see {}", self.settings.folder.join("report.html").display())
            }),
        );
    }

    fn say(&mut self, topic: &'static str, line: Option<String>) {
        let line = line.unwrap_or_default();
        if self.said.insert(topic, line.clone()).as_ref() != Some(&line) && !line.is_empty() {
            verbose::say(format_args!("{line}"));
        }
    }
}
