//! Watches a program that drives itself, by its marks or, if it makes none, by the clock.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::protocol::Errand;
use super::recording::Recording;
use super::target::{End, Program, Target};
use super::tracker::{Tracker, UNPAUSED_NOISE};
use crate::diagnose::{Controls, Finding, Suspect, consolidate, high_water_marks, infer_causes, under_cap};
use crate::hunt::progress::Ticker;
use crate::probe::process::available_memory;
use crate::report::units::{count, size};
use crate::report::{Provenance, Report, Run, Sample};
use crate::workload::drive::Halt;
use crate::{Cause, Hunt, Unit, Verdict};

/// How often the program is looked at, between marks too.
const TICK: Duration = Duration::from_millis(20);
/// How long a running process is watched, unless told otherwise.
const DEFAULT_PID_TIME: Duration = Duration::from_secs(60);
/// A warm-up and two more.
const LEAST_READINGS: usize = 3;
/// A tick catches the program at any point of its work, so it takes more of them.
const LEAST_TICKS: usize = 12;

pub(super) fn watch(program: &Program, hunt: &Hunt) -> Result<Report> {
    let mut target = Target::open(program, true)?;
    let (guard, mut ticker) = (
        hunt.guard(target.tracker().totals().status.rss_bytes),
        Ticker::new(matches!(program, Program::Pid(_))),
    );
    let duration = hunt.duration.or(matches!(program, Program::Pid(_)).then_some(DEFAULT_PID_TIME));
    let mut recording = Recording::new();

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
            // Its own words have been passed on already.
            (_, Some(End::NotStarted(_))) => bail!("the command was not found, or could not be started"),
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
        // Sampling takes no more than a tenth of a core, once there is enough to judge by.
        let pause = if recording.ticks.trial.len() < 4 * LEAST_TICKS { 2 } else { 10 };
        next_tick = Instant::now() + TICK.max(began.elapsed() * pause);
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
    let (has_marks, is_untraced) = (recording.has_marks(), tracker.untraced.is_some());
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
    let is_in_flight = |suspect: &Suspect| {
        tracker.is_of_a_bystander(suspect.key()) && trial.growth(&suspect.keys).bytes < UNPAUSED_NOISE
    };
    let is_too_short = match has_marks {
        true => trial.len() < LEAST_READINGS,
        false => trial.len() < LEAST_TICKS || trial.was_starting_up(),
    };
    let others =
        if is_too_short && !has_marks { Vec::new() } else { infer_causes(trial, &known, !has_marks) };
    let others = others.into_iter().filter(|(suspect, _)| !is_in_flight(suspect));
    let judged: Vec<_> = marks.chain(others.map(|(suspect, cause)| (trial, suspect, cause))).collect();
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
    let too_few = is_too_short.then(|| match has_marks {
        true => format!("The program marked {}; a verdict takes at least {LEAST_READINGS}.", count(trial.len() as u64, unit.name())),
        false => "The program did too little after starting up to be judged by the clock. Let it run longer, or mark its rounds with plateau_round().".into(),
    });
    report.findings = recording.resident.findings(&findings);
    report.findings.extend(findings);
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
    report.notes.extend(
        too_few
            .into_iter()
            .chain(tracker.untraced.clone().map(super::untraced_note))
            .chain(tracker.garbage_note()),
    );
    report
}
