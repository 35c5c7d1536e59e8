//! Watches a program that drives itself, or a process that is already running. Neither allows a control.

mod observer;
mod schedule;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use observer::Observer;

use super::hunt::{Halt, Hunt};
use super::progress::Ticker;
use super::watched::{End, Program, Target};
use crate::evidence::{Evidence, Experiment, Trial};
use crate::report::{Provenance, Report};
use crate::units::size;

/// How often the program is looked at, between marks too.
const TICK: Duration = Duration::from_millis(20);
/// Looking takes no more than one part in this many of the time, however many processes there are.
const TIME_SHARE: u32 = 10;
/// How long a running process is watched, unless told otherwise.
const DEFAULT_PID_TIME: Duration = Duration::from_secs(60);
const DEFAULT_ATTACH_TIME: Duration = Duration::from_secs(40);

pub(crate) fn watch(program: &Program, hunt: &Hunt) -> Result<Report> {
    let (mut target, is_pid) = (Target::open(program, true)?, !matches!(program, Program::Command(..)));
    let (guard, mut ticker) = (hunt.guard(target.tree().totals().status.rss_bytes), Ticker::new(is_pid));
    let duration = hunt.duration.or(match program {
        Program::Command(..) => None,
        Program::Pid(_) => Some(DEFAULT_PID_TIME),
        Program::Attach(_) => Some(DEFAULT_ATTACH_TIME),
    });
    let (mut observer, start) = (Observer::new(matches!(program, Program::Attach(_))), Instant::now());

    let mut next_tick = start + TICK;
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
        let totals = target.tree().totals();
        next_tick = Instant::now() + TICK.max(began.elapsed() * TIME_SHARE);
        match (guard.check(totals.status.rss_bytes), target.end()) {
            (Err(halt), _) => break Some(halt),
            // Its own words have been passed on already.
            (_, Some(End::NotStarted(_))) => bail!("the command was not found, or could not be started"),
            (_, Some(End::Failure(how))) => break Some(Halt::Failed(how)),
            (_, Some(End::Success)) => break None,
            _ if duration.is_some_and(|duration| start.elapsed() >= duration) => break None,
            _ => observer.tick(totals.sample(), &mut target.tree()),
        }
        ticker.show(format_args!(
            "watching for {:.0} s, RSS {}",
            start.elapsed().as_secs_f64(),
            size(totals.status.rss_bytes)
        ));
    };
    let seconds = start.elapsed().as_secs_f64();
    target.tree().find_holders();
    target.stop();

    let (mut tree, mut report) = (target.tree(), Report::new(Provenance::here()));
    (report.ledger, report.notes) = (observer.ledger.take(), tree.notes());
    report.tracer_bytes = tree.peak_table_bytes;
    let run = observer.into_run(seconds);
    let trial = Trial {
        workload: None,
        experiment: Experiment::Observed,
        work: run.work,
        seconds,
        records: tree.records(),
    };
    let evidence = Evidence {
        trials: vec![trial],
        stacks: std::mem::take(&mut tree.symbols.stacks),
        ..Evidence::default()
    };
    report.runs.push(run);
    // Ctrl-C is the usual way to end a program that does not end by itself.
    report.interrupted = halt == Some(Halt::Interrupted);
    hunt.conclude(&mut report, evidence, halt.filter(|halt| *halt != Halt::Interrupted));
    Ok(report)
}
