//! Watches a program that drives itself, or a process that is already running. Neither allows a control.

mod marks;
mod observer;
mod pulse;
mod schedule;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use observer::{Manner, Observer};
use pulse::Pulse;

use super::hunt::Hunt;
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Trial};
use crate::halt::Halt;
use crate::process::{End, Program, Target};
use crate::report::{Provenance, Report};

/// How often the program is looked at, between marks too.
const TICK: Duration = Duration::from_millis(20);
/// Where blocks are traced, the troughs of RSS matter little, and a long run is looked at less often.
const TICKS_IN_A_RUN: u32 = 64;
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// Looking takes no more than one part in this many of the time, however many processes there are.
const TIME_SHARE: u32 = 20;
/// How long a running process is watched, unless told otherwise.
const DEFAULT_PID_TIME: Duration = Duration::from_secs(60);
const DEFAULT_ATTACH_TIME: Duration = Duration::from_secs(40);

pub(crate) fn watch(program: &Program, hunt: &Hunt) -> Result<Report> {
    run(program, hunt, if let Program::Attach(_) = program { Manner::Gentle } else { Manner::Thorough })
}

/// Attaches for the monitor. It shows no progress, and once interrupted it does no more work.
pub(crate) fn watch_in_background(pid: u32, hunt: &Hunt) -> Result<Report> {
    run(&Program::Attach(pid), hunt, Manner::Background)
}

fn run(program: &Program, hunt: &Hunt, manner: Manner) -> Result<Report> {
    let (mut target, is_pid) = (Target::open(program, true)?, !matches!(program, Program::Command(..)));
    let (guard, mut pulse) = (
        hunt.guard(target.tree().totals().status.rss_bytes),
        (manner != Manner::Background).then(|| Pulse::new(is_pid)),
    );
    let duration = hunt.duration.or(match program {
        Program::Command(..) => None,
        Program::Pid(_) => Some(DEFAULT_PID_TIME),
        Program::Attach(_) => Some(DEFAULT_ATTACH_TIME),
    });
    let (mut observer, start) = (Observer::new(manner), Instant::now());

    let (mut next_tick, mut costs) = (start + TICK, [Duration::ZERO; 3]);
    let halt = loop {
        let wait = next_tick.saturating_duration_since(Instant::now());
        match &target.messages {
            Some(messages) => messages
                .recv_timeout(wait)
                .into_iter()
                .for_each(|waiting| observer.hear(waiting, &mut target.tree())),
            None => std::thread::sleep(wait),
        }
        let began = Instant::now();
        if began < next_tick {
            continue;
        }
        // Ctrl-C reaches the program too.
        target.tree().is_stopping = hunt.is_interrupted();
        let totals = target.tree().totals();
        let tick = if totals.is_all_traced {
            (start.elapsed() / TICKS_IN_A_RUN).clamp(TICK, LONGEST_TICK)
        } else {
            TICK
        };
        // One slow look, as when a helper has ended and its symbols are read, says nothing of the next.
        costs = [costs[1], costs[2], began.elapsed()];
        next_tick = Instant::now() + tick.max(costs[0].min(costs[1]).min(costs[2]) * TIME_SHARE);
        match (guard.check(totals.status.rss_bytes), target.end()) {
            (Err(halt), _) => break Some(halt),
            // Its own words have been passed on already.
            (_, Some(End::NotStarted(_))) => bail!("the command was not found, or could not be started"),
            (_, Some(End::Failure(how))) => break Some(Halt::Failed(how)),
            (_, Some(End::Success | End::Unseen)) => break None,
            _ if duration.is_some_and(|duration| start.elapsed() >= duration) => break None,
            _ => observer.tick(totals.sample(), &mut target.tree()),
        }
        pulse.iter_mut().for_each(|pulse| pulse.show(&target.tree(), totals.status.rss_bytes));
    };
    let (seconds, end) = (start.elapsed().as_secs_f64(), target.end());
    drop(pulse);
    ensure!(
        manner != Manner::Background || !hunt.is_interrupted(),
        "it was cut short, since memory was running out"
    );
    // No process is to wait for an answer during the last search.
    target.messages = None;
    if halt.is_none() {
        target.tree().totals();
    }
    target.tree().is_stopping = true;
    target.tree().find_holders();
    target.stop();

    let (mut tree, mut report) = (target.tree(), Report::new(Provenance::here()));
    (report.ledger, report.notes) = (observer.ledger.take(), tree.notes());
    if is_pid && matches!(end, Some(End::Success)) {
        report.notes.push(format!("The process exited with status 0 after {seconds:.0} s of watching."));
    }
    report.tracer_bytes = tree.peak_table_bytes;
    let run = observer.into_run(seconds);
    let mut trial = Trial {
        workload: None,
        experiment: Experiment::Observed,
        work: run.work,
        seconds,
        records: tree.records(),
    };
    // A program that failed was stopped short of its work, like one that is interrupted.
    trial.records.iter_mut().for_each(|record| record.has_exited &= halt.is_none());
    let evidence = Evidence {
        trials: vec![trial],
        stacks: std::mem::take(&mut tree.symbols.stacks),
        reasons: Vec::from_iter(matches!(end, Some(End::Unseen)).then_some(InconclusiveReason::EndedUnseen)),
        ..Evidence::default()
    };
    report.runs.push(run);
    // Ctrl-C is the usual way to end a program that does not end by itself.
    report.interrupted = halt == Some(Halt::Interrupted);
    hunt.conclude(&mut report, evidence, halt.filter(|halt| *halt != Halt::Interrupted));
    Ok(report)
}
