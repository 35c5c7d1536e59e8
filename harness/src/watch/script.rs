//! Watches a program that drives itself, by its marks or, if it makes none, by the clock.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::protocol::{Errand, Topic};
use super::resident::ResidentMemory;
use super::target::{End, Mark, Program, Target};
use super::tracker::Tracker;
use crate::diagnose::{
    Controls, Reading, Suspect, Trial, Work, consolidate, high_water_marks, infer_causes, under_cap,
};
use crate::hunt::progress::Ticker;
use crate::probe::process::available_memory;
use crate::probe::series::Series;
use crate::report::units::{count, size};
use crate::report::{Provenance, Report, RoundEnd, Run, Sample};
use crate::workload::drive::Halt;
use crate::{Cause, Finding, Hunt, Unit, Verdict};

/// How often the program is looked at, between marks too.
const TICK: Duration = Duration::from_millis(20);
/// How long a running process is watched, unless told otherwise.
const DEFAULT_PID_TIME: Duration = Duration::from_secs(60);
const MAX_READINGS: usize = 256;
const MAX_SAMPLES: usize = 1 << 15;
/// A warm-up and two more.
const LEAST_READINGS: usize = 3;

/// Readings at one kind of boundary, thinned out as they pile up.
#[derive(Default)]
struct Boundaries {
    trial: Trial,
    seen: usize,
    halvings: u32,
}

impl Boundaries {
    /// `read` is not called for a boundary that would be thinned away.
    fn pass(&mut self, read: impl FnOnce() -> Reading) {
        self.seen += 1;
        if (self.seen - 1).is_multiple_of(1 << self.halvings) {
            if self.trial.len() == MAX_READINGS {
                self.trial = self.trial.select(&Vec::from_iter((0..MAX_READINGS).step_by(2)));
                self.halvings += 1;
            }
            self.trial.push(&read());
        }
    }
}

struct Recording {
    start: Instant,
    work: Work,
    calls: Boundaries,
    rounds: Boundaries,
    ticks: Boundaries,
    samples: Series<Sample>,
    round_ends: Series<RoundEnd>,
    resident: ResidentMemory,
    /// The process that last made a mark, and its anonymous RSS when it began to exit.
    marker: Option<u32>,
    before_purge: i64,
    untraced: Option<String>,
}

impl Recording {
    fn has_marks(&self) -> bool {
        self.marker.is_some()
    }

    fn mark(&mut self, Mark { pid, message, .. }: &Mark, tracker: &mut Tracker) {
        let anonymous = || tracker.totals().status.anonymous_bytes as i64;
        let topic = message.topic();
        match topic {
            Some(Topic::Ending) if self.marker.is_none_or(|marker| marker == *pid) => {
                self.before_purge = anonymous();
                return tracker.purge_at_end(*pid);
            }
            Some(Topic::Purged) => return self.resident.released_bytes = self.before_purge - anonymous(),
            Some(Topic::Call | Topic::Round) => {}
            _ => return,
        }
        // What was sampled by the clock until now was the program starting up.
        if self.marker.replace(*pid).is_none() {
            (self.samples, self.resident) = (Series::with_capacity(MAX_SAMPLES), ResidentMemory::default());
        }
        let is_call = topic == Some(Topic::Call);
        if is_call {
            self.work.steps += 1;
            self.work.prefill_tokens += message.number;
            self.work.largest_call = self.work.largest_call.max(message.number);
        } else {
            self.work.rounds += 1;
        }
        let label = if is_call { message.label() } else { format!("end of round {}", self.work.rounds - 1) };
        self.sample(tracker, Some(label), message.number, topic);
    }

    /// `topic` is `None` for a tick of the clock.
    fn sample(&mut self, tracker: &mut Tracker, label: Option<String>, tokens: u64, topic: Option<Topic>) {
        let (totals, seconds) = (tracker.totals(), self.start.elapsed().as_secs_f64());
        if totals.status.threads == 0 {
            return;
        }
        let call = self.samples.as_slice().last().map_or(1, |last| last.call + 1);
        let round = self.work.rounds - u64::from(topic == Some(Topic::Round));
        self.samples.push(Sample { call, round, seconds, label, prefill_tokens: tokens, ..totals.sample() });
        self.resident.note(&totals, tracker);
        let boundaries = match topic {
            Some(Topic::Call) => &mut self.calls,
            Some(_) => &mut self.rounds,
            None => &mut self.ticks,
        };
        boundaries.pass(|| {
            let live = tracker.live();
            if topic == Some(Topic::Round) {
                self.round_ends.push(totals.round_end(round, call, &live));
            }
            Reading { work: self.work, seconds, live }
        });
        self.untraced.clone_from(&tracker.untraced);
        tracker.set_call(if topic.is_some() { call } else { 0 });
    }
}

pub(super) fn watch(program: &Program, hunt: &Hunt) -> Result<Report> {
    let mut target = Target::open(program, true)?;
    let (guard, mut ticker) = (
        hunt.guard(target.tracker().totals().status.rss_bytes),
        Ticker::new(matches!(program, Program::Pid(_))),
    );
    let duration = hunt.duration.or(matches!(program, Program::Pid(_)).then_some(DEFAULT_PID_TIME));
    let (calls, rounds, ticks, resident, work) = Default::default();
    let (samples, round_ends) = (Series::with_capacity(MAX_SAMPLES), Series::with_capacity(MAX_READINGS));
    let mut recording = Recording {
        start: Instant::now(),
        work,
        calls,
        rounds,
        ticks,
        samples,
        round_ends,
        resident,
        marker: None,
        before_purge: 0,
        untraced: None,
    };

    let mut next_tick = Instant::now() + TICK;
    let halt = loop {
        let wait = next_tick.saturating_duration_since(Instant::now());
        match &target.marks {
            Some(marks) => {
                marks.recv_timeout(wait).iter().for_each(|mark| recording.mark(mark, &mut target.tracker()))
            }
            None => std::thread::sleep(wait),
        }
        if Instant::now() < next_tick {
            continue;
        }
        let rss = target.tracker().totals().status.rss_bytes;
        match (guard.check(rss), target.end()) {
            (Err(halt), _) => break Some(halt),
            (_, Some(End::NotStarted(output))) => bail!("{output}"),
            (_, Some(End::Failure(how))) => break Some(Halt::Failed(how)),
            (_, Some(End::Success)) => break None,
            _ if duration.is_some_and(|duration| recording.start.elapsed() >= duration) => break None,
            _ => {}
        }
        let began = Instant::now();
        if !recording.has_marks() {
            recording.sample(&mut target.tracker(), None, 0, None);
            target.tracker().ask(Errand::Statistics);
        }
        ticker.show(format_args!(
            "watching for {:.0} s, RSS {}",
            recording.start.elapsed().as_secs_f64(),
            size(rss)
        ));
        // Sampling takes no more than a tenth of a core.
        next_tick = Instant::now() + TICK.max(began.elapsed() * 10);
    };
    let seconds = recording.start.elapsed().as_secs_f64();
    target.stop();
    Ok(conclude(recording, &target.tracker(), hunt, halt, seconds))
}

fn conclude(
    mut recording: Recording,
    tracker: &Tracker,
    hunt: &Hunt,
    halt: Option<Halt>,
    seconds: f64,
) -> Report {
    let (has_marks, is_untraced) = (recording.has_marks(), recording.untraced.is_some());
    let Recording { calls, rounds, ticks, .. } = &mut recording;
    // The first ticks saw the program being loaded, and the last may have seen it freeing everything.
    let length = ticks.trial.len();
    ticks.trial = ticks.trial.select(&Vec::from_iter(length.div_ceil(10)..length - length.div_ceil(20)));
    for boundaries in [&mut *calls, rounds, ticks] {
        boundaries.trial.noise = tracker.noise(has_marks);
    }
    let (trial, unit) = match () {
        _ if !has_marks => (&ticks.trial, Unit::Second),
        _ if rounds.trial.len() >= LEAST_READINGS.min(calls.trial.len()).max(1) => {
            (&rounds.trial, Unit::Round)
        }
        _ => (&calls.trial, Unit::Call),
    };

    let marks = high_water_marks(&calls.trial);
    let known: BTreeSet<_> = marks.iter().flat_map(|suspect| suspect.keys.clone()).collect();
    let is_worth_naming =
        |suspect: &Suspect| suspect.is_one_place() && calls.trial.growth(&suspect.keys).bytes >= 64 << 10;
    let marks = marks
        .into_iter()
        .filter(is_worth_naming)
        .map(|suspect| (&calls.trial, suspect, Some(Cause::HighWater)));
    let judged: Vec<_> = marks
        .chain(infer_causes(trial, &known).into_iter().map(|(suspect, cause)| (trial, suspect, cause)))
        .collect();
    let origins = tracker.origins(&judged.iter().map(|(_, suspect, _)| suspect.key()).collect::<Vec<_>>());
    let findings = judged.iter().zip(origins).map(|((trial, suspect, cause), mut origin)| {
        origin.first_call = origin.first_call.filter(|_| has_marks);
        let mut finding = Finding::new(*cause, trial, suspect, Controls::default(), origin, unit);
        let further = match cause {
            Some(Cause::Leak) => "If its inputs differ from round to round, run it again with the same ones: a cache would then be flat.",
            Some(Cause::BoundedCache) => "A run with its largest call first would tell a cache from a high-water mark.",
            None => "Let the program run at least three times as long.",
            _ => "",
        };
        finding.advice = if cause.is_some() { format!("{} {further}", finding.advice).trim_end().into() } else { further.into() };
        finding
    });
    let mut findings = consolidate(findings.collect(), available_memory());
    // With no control to say that it follows new inputs, it is neither a leak nor a cache.
    under_cap(&mut findings, Cause::Leak, hunt.cache_limit)
        .into_iter()
        .for_each(|finding| finding.cause = None);

    let mut report = Report::new(Provenance::here());
    let span = trial.span(unit);
    report.detection_limit =
        (span > 0.0).then(|| super::detection_limit(trial.noise, trial.len(), span, unit, is_untraced));
    let too_few = (trial.len() < LEAST_READINGS).then(|| match has_marks {
        true => format!("The program marked {}; a verdict takes at least {LEAST_READINGS}.", count(trial.len() as u64, unit.name())),
        false => "The program ended too soon to be judged by the clock. Let it run longer, or mark its rounds with plateau_round().".into(),
    });
    report.findings = findings.into_iter().chain(recording.resident.findings()).collect();
    report.ledger = recording.resident.ledger;
    let samples = recording.samples.into_vec();
    let start_bytes = samples.first().map_or(0, Sample::level);
    report.runs.push(Run {
        work: recording.work,
        seconds,
        start_bytes,
        rounds: recording.round_ends.into_vec(),
        calls: samples,
        ..Run::default()
    });
    // Ctrl-C is the usual way to end a program that does not end by itself.
    let interrupted = halt == Some(Halt::Interrupted);
    report.settle(halt.filter(|_| !interrupted));
    report.interrupted = interrupted;
    report.verdict =
        report.verdict.max(if too_few.is_some() { Verdict::Inconclusive } else { Verdict::Clean });
    report.notes.extend(too_few.into_iter().chain(recording.untraced.map(super::untraced_note)));
    report
}
