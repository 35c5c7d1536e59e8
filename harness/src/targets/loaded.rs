//! Watches a service under the user's own load command, each run of which is a round. It allows no control.

use std::ffi::OsStr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::activity::{Activity, Rounds};
use super::address::Address;
use super::driven::{Investigation, Lab};
use super::hunt::Hunt;
use super::progress::Ticker;
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Record, Sample, Stacks, Work};
use crate::halt::{Guard, Halt};
use crate::judge::{Verdict, judge};
use crate::process::{End, Guarded, POLL, Program, SETTLING, START_UP, Target};
use crate::report::{Provenance, Report, Run};
use crate::thresholds::LOAD_HORIZON;
use crate::workload::{Round, Workload};

/// The least time that the program is watched with no load, to see what it does by itself.
const IDLE_TIME: Duration = Duration::from_millis(500);
/// A load that fails at first is tried again for this long, since a server may listen before it can answer.
const FIRST_ANSWER: Duration = Duration::from_secs(20);

struct Loaded<'a> {
    load: &'a OsStr,
    /// How many requests a round has, or 0 if the user has not said.
    requests: u64,
    address: Option<&'a Address>,
    hunt: &'a Hunt,
    target: Target,
    is_started_here: bool,
    guard: Guard,
    ticker: Ticker,
    start: Instant,
    loads: Rounds,
    run: Run,
    report: Report,
}

pub(crate) fn watch(
    program: &Program,
    address: Option<&Address>,
    load: &OsStr,
    requests: u64,
    hunt: &Hunt,
) -> Result<Report> {
    let is_started_here = matches!(program, Program::Command(..));
    if let Some(address) = address.filter(|_| is_started_here) {
        ensure!(
            !address.is_open(),
            "something already answers at {address}: stop it, or watch it with --pid"
        );
    }
    let target = Target::open(program, false)?;
    let guard = hunt.guard(target.tree().totals().status.rss_bytes);
    let mut loaded = Loaded {
        load,
        requests,
        address,
        hunt,
        target,
        is_started_here,
        guard,
        ticker: Ticker::new(true),
        start: Instant::now(),
        loads: Rounds::default(),
        run: Run::default(),
        report: Report::new(Provenance::here()),
    };
    let mut evidence = Evidence::default();
    let outcome = match loaded.warm_up() {
        Ok(Ok(())) => loaded.investigate(&mut evidence),
        Ok(Err(how)) => bail!("the command of --load failed: {how}"),
        Err(halt) if matches!(loaded.target.end(), Some(End::NotStarted(_))) => bail!("{halt}"),
        Err(halt) => Err(halt),
    };
    loaded.target.stop();

    let Loaded { target, run, mut report, .. } = loaded;
    (report.notes, report.runs) = (target.tree().notes(), vec![run]);
    report.tracer_bytes = target.tree().peak_table_bytes;
    hunt.conclude(&mut report, evidence, outcome.err());
    Ok(report)
}

impl Loaded<'_> {
    fn check(&mut self) -> Result<(), Halt> {
        self.target.check(&self.guard)
    }

    fn wait(&mut self, time: Duration) -> Result<(), Halt> {
        thread::sleep(time);
        self.check()
    }

    fn measure<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> (T, Activity) {
        let now = |this: &Self| {
            let tree = this.target.tree();
            Activity {
                seconds: tree.seconds(),
                cpu_seconds: tree.cpu_seconds(),
                allocations: tree.allocations() as f64,
            }
        };
        let (before, result) = (now(self), work(self));
        (result, now(self).since(before))
    }

    /// Without an address, a program is ready when it listens, or else when it has gone quiet.
    fn wait_until_ready(&mut self) -> Result<(), Halt> {
        let (start, mut last_busy) = (Instant::now(), Instant::now());
        let patience = if self.is_started_here { START_UP } else { SETTLING };
        while start.elapsed() < patience {
            let (outcome, activity) = self.measure(|this| this.wait(10 * POLL));
            outcome?;
            last_busy = if activity.is_busy() { Instant::now() } else { last_busy };
            let seems_ready =
                || !self.is_started_here || last_busy.elapsed() > SETTLING || self.target.tree().listens();
            if self.address.map_or_else(seems_ready, Address::is_open) {
                return Ok(());
            }
            self.ticker.show(format_args!("waiting for the program to listen"));
        }
        Err(Halt::Failed(format!("the program did not listen in {} s", patience.as_secs())))
    }

    /// The inner error is the load's own. Its first output is shown, so that the user sees what it got.
    fn warm_up(&mut self) -> Result<Result<(), String>, Halt> {
        self.wait_until_ready()?;
        let mut deadline = Instant::now() + FIRST_ANSWER;
        loop {
            match self.run_load()? {
                (End::Success, output) => break self.ticker.say(&output),
                (End::Failure(_), _) if self.is_started_here && Instant::now() < deadline => {}
                (end, _) => return Ok(Err(end.to_string())),
            }
            let (outcome, activity) = self.measure(|this| this.wait(IDLE_TIME));
            outcome?;
            if activity.is_busy() && self.target.tree().seconds() < START_UP.as_secs_f64() {
                deadline = Instant::now() + FIRST_ANSWER;
            }
        }
        Ok(Ok(()))
    }

    fn run_load(&mut self) -> Result<(End, String), Halt> {
        let load = Guarded::start(Guarded::shell(self.load), false);
        let (mut load, start) =
            (load.map_err(|cause| Halt::Failed(format!("cannot run --load: {cause}")))?, Instant::now());
        loop {
            let end = load.end();
            // A load that lost its server has failed too, and the server's end says more.
            let is_failure = matches!(end, Some(End::Failure(_)));
            self.wait(if is_failure { 30 * POLL } else { (start.elapsed() / 8).min(5 * POLL) })?;
            if let Some(end) = end {
                return Ok((end, load.last_lines()));
            }
            self.ticker.show(format_args!("round {} of the load", self.run.work.rounds + 1));
        }
    }

    fn investigate(&mut self, evidence: &mut Evidence) -> Result<(), Halt> {
        let (hunt, workloads) = (self.hunt, std::slice::from_ref(&self.hunt.workload));
        Investigation { hunt, workloads, horizon: LOAD_HORIZON, evidence }.run(self, None)?;
        let elsewhere = self.address.filter(|address| !self.target.tree().listens_on(address.port()));
        evidence
            .reasons
            .extend(elsewhere.map(|address| InconclusiveReason::OtherServer(address.to_string())));
        // A leak needs no proof that the load arrived.
        if judge(evidence, hunt.settings()).verdict != Verdict::Leak && !self.is_busier_than_at_rest()? {
            evidence.reasons.push(InconclusiveReason::IdleUnderLoad);
        }
        Ok(())
    }

    fn is_busier_than_at_rest(&mut self) -> Result<bool, Halt> {
        let end = Instant::now() + self.loads.rest().max(IDLE_TIME);
        let (outcome, rest) = self.measure(|this| {
            while Instant::now() < end {
                this.ticker.show(format_args!("watching the program without the load"));
                this.wait(10 * POLL)?;
            }
            Ok(())
        });
        outcome.map(|()| self.loads.are_busier_than(rest))
    }
}

impl Lab for Loaded<'_> {
    fn begin(&mut self, _: &Workload, _: Experiment) -> Result<(), Halt> {
        self.target.tree().start_afresh();
        (self.run.start_bytes, self.start) = (self.target.tree().totals().sample().level(), Instant::now());
        Ok(())
    }

    /// The first round is the warm-up, which has been run already.
    fn round(&mut self, _: Round) -> Result<(), Halt> {
        let rounds = self.run.work.rounds + 1;
        if rounds > 1 {
            let (outcome, activity) = self.measure(Self::run_load);
            self.loads.add(activity);
            if let (End::Failure(how) | End::NotStarted(how), _) = outcome? {
                self.ticker.say(&self.target.last_lines());
                return Err(Halt::Failed(format!("the load failed in round {rounds}: {how}")));
            }
        }
        self.run.work = Work { rounds, requests: rounds * self.requests, ..Work::default() };
        self.run.seconds = self.start.elapsed().as_secs_f64();
        Ok(())
    }

    fn read(&mut self) {
        let Run { work, seconds, rounds, calls, .. } = &mut self.run;
        let mut end = self.target.read_at_rest(*work, || _ = self.address.map(Address::is_open));
        end.call = work.rounds;
        calls.push(Sample {
            call: end.call,
            round: end.round,
            seconds: *seconds,
            ..self.target.tree().totals().sample()
        });
        rounds.push(end);
        self.report.ledger = self.target.tree().ledger();
    }

    fn records(&mut self) -> (Work, Vec<Record>, Stacks) {
        let mut tree = self.target.tree();
        tree.find_holders();
        (self.run.work, tree.records(), tree.symbols.stacks.snapshot())
    }
}
