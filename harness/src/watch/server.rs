//! Drives a server with the harness's workloads, as a lab for the same inquiry as a subject in this process.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::client::{Ask, Client, Failure, Reply};
use super::protocol::Errand;
use super::resident::ResidentMemory;
use super::target::{End, Program, Target};
use crate::diagnose::{Key, Noise, Origin, Reading, Work};
use crate::hunt::Guard;
use crate::hunt::inquiry::{Experiment, FAINT_BYTES_PER_REQUEST, Horizon, Inquiry, Lab, MIN_ROUNDS};
use crate::hunt::progress::Ticker;
use crate::probe::series::Series;
use crate::report::units::{count, number, size};
use crate::report::{Provenance, Report, Requests, Run, Sample, Throughput};
use crate::workload::drive::Halt;
use crate::workload::{Job, Pattern, Round};
use crate::{Finding, Hunt, Unit, Workload};

const HORIZON: Horizon = Horizon { requests: 200, steps: 0, tokens: 0, faint_bytes: 256 << 10 };
const POLL: Duration = Duration::from_millis(10);
/// A large model can take minutes to load.
const START_UP: Duration = Duration::from_secs(900);
/// How long a server may go on tidying up after a round's last reply.
const SETTLING: Duration = Duration::from_secs(3);
const MAX_SAMPLES: usize = 1 << 15;

struct Running {
    workload: Workload,
    experiment: Experiment,
    start: Instant,
    run: Run,
    samples: Series<Sample>,
}

struct ServerLab<'a> {
    program: &'a Program,
    client: Client,
    target: Target,
    guard: Guard,
    ticker: Ticker,
    running: Option<Running>,
    runs: Vec<Run>,
    /// While a soak lasts, each of its readings covers this much time.
    soak: Option<Duration>,
    requests: Requests,
    /// The first failure: how many requests had been sent before it, and what it was.
    first_failure: Option<(u64, Failure)>,
    /// Of the first run: prompt tokens and those that were cached, and the times to first tokens.
    prompts: (u64, u64),
    first_tokens: (u32, Duration),
    resident: ResidentMemory,
}

/// Waits until the server answers as anything but busy.
fn wait_until_ready(
    target: &mut Target,
    client: &Client,
    guard: &Guard,
    ticker: &mut Ticker,
    patience: Duration,
) -> Result<(), Halt> {
    let start = Instant::now();
    while client.models().is_none_or(|(status, _)| status == 503) {
        check(target, guard)?;
        if start.elapsed() > patience {
            return Err(Halt::Failed(format!(
                "nothing answered at {} in {} s",
                client.base,
                patience.as_secs()
            )));
        }
        ticker.show(format_args!("waiting for {}", client.base));
        thread::sleep(5 * POLL);
    }
    Ok(())
}

fn check(target: &mut Target, guard: &Guard) -> Result<(), Halt> {
    guard.check(target.tracker().totals().status.rss_bytes)?;
    match target.end() {
        None => Ok(()),
        Some(End::Success) => Err(Halt::Failed("the server exited".into())),
        Some(End::NotStarted(how) | End::Failure(how)) => Err(Halt::Failed(how)),
    }
}

impl ServerLab<'_> {
    /// Sends the jobs from as many threads as the workload has slots, and samples after each reply.
    fn send_all(&mut self, workload: &Workload, round: Round) -> Result<(), Halt> {
        let jobs = Arc::new(Mutex::new(workload.jobs(round).collect::<Vec<_>>().into_iter()));
        let (sender, replies) = mpsc::channel();
        for _ in 0..workload.parallel.min(workload.jobs(round).count()) {
            let (jobs, sender, client, workload) =
                (jobs.clone(), sender.clone(), self.client.clone(), workload.clone());
            // A thread ends by itself once nobody listens, so an interrupted round need not wait for it.
            thread::spawn(move || {
                while let Some(job) = { jobs.lock().ok().and_then(|mut jobs| jobs.next()) }
                    && sender.send((job, send_one(&client, &workload, &job, round))).is_ok()
                {}
            });
        }
        drop(sender);
        let completed = self.requests.completed;
        loop {
            match replies.recv_timeout(10 * POLL) {
                Ok((job, outcome)) => self.record(&job, outcome),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            check(&mut self.target, &self.guard)?;
        }
        if self.requests.completed == completed && self.first_failure.is_some() {
            // If it has crashed, that is the better explanation, and takes a moment to be known.
            thread::sleep(30 * POLL);
            check(&mut self.target, &self.guard)?;
            return Err(Halt::Failed(self.failures()));
        }
        Ok(())
    }

    fn failures(&self) -> String {
        let Some((before, failure)) = &self.first_failure else { return String::new() };
        format!(
            "{} failed, beginning with request {}: {}",
            count(self.requests.failed, "request"),
            number(before + 1),
            failure.message
        )
    }

    fn record(&mut self, job: &Job, outcome: Result<Reply, Failure>) {
        let Running { workload, experiment, start, run: Run { work, .. }, samples } =
            self.running.as_mut().expect("an experiment has begun");
        let Requests { completed, hung_up, failed } = &mut self.requests;
        let sent = *completed + *hung_up + *failed;
        *match outcome {
            Err(_) => failed,
            Ok(_) if job.cancel.is_some() => hung_up,
            Ok(_) => completed,
        } += 1;
        let reply = outcome.unwrap_or_else(|failure| {
            self.first_failure.get_or_insert((sent, failure));
            Reply::default()
        });
        let prefill_tokens = reply.prompt_tokens.unwrap_or(job.prompt_len as u64);
        *work = Work {
            requests: work.requests + 1,
            ended: work.ended + 1,
            steps: work.steps + 1,
            cancels: work.cancels + u64::from(job.cancel.is_some()),
            prefill_tokens: work.prefill_tokens + prefill_tokens,
            generated_tokens: work.generated_tokens + reply.generated_tokens,
            ..*work
        };
        if self.runs.is_empty() {
            self.prompts = (self.prompts.0 + prefill_tokens, self.prompts.1 + reply.cached_tokens);
            self.first_tokens = reply
                .first_token
                .iter()
                .fold(self.first_tokens, |(count, sum), time| (count + 1, sum + *time));
        }
        let (mut tracker, seconds) = (self.target.tracker(), start.elapsed().as_secs_f64());
        let (call, round, generated_tokens) = (work.steps, work.rounds, reply.generated_tokens);
        samples.push(Sample {
            call,
            round,
            seconds,
            prefill_tokens,
            generated_tokens,
            ..tracker.totals().sample()
        });
        tracker.set_call(sent + 1);
        tracker.ask(Errand::Statistics);
        self.ticker.show(format_args!("{workload}: {experiment}, round {}, request {call}", round + 1));
    }

    /// Waits until the server's heap and threads stop changing.
    fn settle(&self) {
        let state = || {
            thread::sleep(POLL);
            let totals = self.target.tracker().totals();
            (totals.heap_bytes.unwrap_or(totals.status.anonymous_bytes), totals.status.threads)
        };
        let (start, mut recent) = (Instant::now(), [state(), state(), state()]);
        while recent != [recent[0]; 3] && start.elapsed() < SETTLING {
            recent = [recent[1], recent[2], state()];
        }
    }

    /// Has the server's allocator do something, by giving it a reason to allocate.
    fn run_errand(&self, errand: Errand) {
        self.target.tracker().ask(errand);
        self.client.models();
        self.settle();
    }

    fn close_run(&mut self) {
        let Some(Running { experiment: Experiment::NewInputs, start, run, samples, .. }) =
            self.running.take()
        else {
            return;
        };
        self.runs.push(Run { seconds: start.elapsed().as_secs_f64(), calls: samples.into_vec(), ..run });
    }
}

fn send_one(client: &Client, workload: &Workload, job: &Job, round: Round) -> Result<Reply, Failure> {
    let ((kind, stream), mut prompt) = (client.kind_of(workload.pattern, job), Vec::new());
    workload.write_prompt(job, &mut prompt);
    // A user's prompts are held as their characters, since only the server has the tokenizer.
    let text = match workload.prompts {
        Some(_) => prompt.into_iter().filter_map(char::from_u32).collect(),
        None => client.text(kind, &prompt),
    };
    let reuse_prefix = !matches!(round, Round::Repeat(_));
    client.send(&Ask {
        kind,
        text: &text,
        max_tokens: job.gen_len,
        stream,
        reuse_prefix,
        hang_up: job.cancel,
    })
}

impl Lab for ServerLab<'_> {
    fn noise(&self) -> Noise {
        self.target.tracker().noise(false)
    }

    /// Only the largest-first control is worth a restart: in a full cache it would show nothing.
    fn begin(&mut self, workload: &Workload, experiment: Experiment) -> Result<(), Halt> {
        self.close_run();
        if experiment == Experiment::LargestFirst && matches!(self.program, Program::Command(..)) {
            self.target.stop();
            self.target =
                Target::open(self.program, false).map_err(|error| Halt::Failed(format!("{error:#}")))?;
            wait_until_ready(&mut self.target, &self.client, &self.guard, &mut self.ticker, START_UP)?;
            self.client.calibrate().map_err(|error| Halt::Failed(error.to_string()))?;
        }
        let start_bytes = self.target.tracker().totals().sample().level();
        let run = Run { workload: Some(workload.clone()), start_bytes, ..Run::default() };
        self.running = Some(Running {
            workload: workload.clone(),
            experiment,
            start: Instant::now(),
            run,
            samples: Series::with_capacity(MAX_SAMPLES),
        });
        Ok(())
    }

    fn round(&mut self, round: Round) -> Result<Reading, Halt> {
        let (mut workload, start) =
            (self.running.as_ref().expect("an experiment has begun").workload.clone(), Instant::now());
        self.soak = self.soak.filter(|_| matches!(round, Round::New(..=MIN_ROUNDS)) && self.runs.is_empty());
        self.send_all(&workload, round)?;
        while self.soak.is_some_and(|length| start.elapsed() < length) {
            workload.seed = workload.seed.wrapping_add(1);
            self.send_all(&workload, round)?;
        }
        self.settle();

        let Running { start, run, .. } = self.running.as_mut().expect("an experiment has begun");
        let mut tracker = self.target.tracker();
        let (totals, live) = (tracker.totals(), tracker.live());
        run.rounds.push(totals.round_end(run.work.rounds, run.work.steps, &live));
        run.work.rounds += 1;
        if self.runs.is_empty() {
            self.resident.note(&totals, &tracker);
        }
        Ok(Reading { work: run.work, seconds: start.elapsed().as_secs_f64(), live })
    }

    fn origins(&mut self, keys: &[Key]) -> Vec<Origin> {
        if self.runs.is_empty() && self.guard.check(0).is_ok() {
            let anonymous = || self.target.tracker().totals().status.anonymous_bytes as i64;
            let before = anonymous();
            self.run_errand(Errand::Purge);
            self.resident.released_bytes = before - anonymous();
        }
        self.close_run();
        self.target.tracker().origins(keys)
    }
}

pub(super) fn watch(program: &Program, client: &Client, hunt: &Hunt) -> Result<Report> {
    let is_started_here = matches!(program, Program::Command(..));
    ensure!(
        !is_started_here || client.models().is_none(),
        "something already answers at {}: stop it, or watch it with --pid",
        client.base
    );
    let (mut target, mut ticker, mut client) =
        (Target::open(program, false)?, Ticker::new(true), client.clone());
    let (guard, mut report) =
        (hunt.guard(target.tracker().totals().status.rss_bytes), Report::new(Provenance::here()));
    if let Err(halt) = wait_until_ready(
        &mut target,
        &client,
        &guard,
        &mut ticker,
        if is_started_here { START_UP } else { SETTLING },
    ) {
        ticker.clear();
        if !is_started_here || matches!(target.end(), Some(End::NotStarted(_))) {
            bail!("{halt}");
        }
        report.settle(Some(halt));
        return Ok(report);
    }
    report.notes = client.calibrate()?;
    report.provenance.model = client.model().map(String::from);

    let soak = hunt.duration.map(|duration| duration / (MIN_ROUNDS as u32 + 1));
    let (running, runs, requests, first_failure, prompts, first_tokens, resident) = Default::default();
    let mut lab = ServerLab {
        program,
        client,
        target,
        guard,
        ticker,
        running,
        runs,
        soak,
        requests,
        first_failure,
        prompts,
        first_tokens,
        resident,
    };
    lab.run_errand(Errand::Statistics);
    let tracker = lab.target.tracker();
    lab.resident.note(&tracker.totals(), &tracker);
    drop(tracker);

    let deadline = Instant::now() + hunt.budget + hunt.duration.unwrap_or_default();
    let mut inquiry = Inquiry::new(hunt, deadline, HORIZON);
    inquiry.judged_rounds = hunt.rounds.max(if soak.is_some() { MIN_ROUNDS } else { 0 });
    let mut halt = inquiry.investigate(&mut lab, &hunt.workload, None).err();
    if let Some((0, Failure { status: Some(400..=499), message })) =
        lab.first_failure.as_ref().filter(|_| lab.requests.completed == 0)
    {
        bail!("the server refuses the load that was asked for: {message}");
    }
    inquiry.judged_rounds = 2;
    // A server cannot be made to reload its model.
    for workload in hunt.other_workloads().into_iter().filter(|workload| workload.pattern != Pattern::Reload)
    {
        match halt {
            None if Instant::now() < deadline => halt = inquiry.investigate(&mut lab, &workload, None).err(),
            _ => report.skipped.push(workload.pattern),
        }
    }
    lab.close_run();
    lab.ticker.clear();
    lab.target.stop();

    if lab.first_failure.as_ref().is_some_and(|(before, _)| *before > 0) {
        let evidence = "the server had answered until then".into();
        let advice =
            "Read the server's log from that request on: a pool that runs dry often shows this way.".into();
        report.findings.push(Finding { summary: lab.failures(), evidence, advice, ..Finding::default() });
    }
    let halt = halt.or(lab.first_failure.is_some().then(|| Halt::Failed(lab.failures())));
    let untraced = lab.target.tracker().untraced.clone();
    if let Some(Run { work, rounds, seconds, .. }) = lab.runs.first().filter(|run| run.rounds.len() > 1) {
        let judged = (work.steps - rounds[0].call) as f64;
        let faint = HORIZON.faint_bytes.min(FAINT_BYTES_PER_REQUEST * judged as i64) / 3;
        let noise = Noise { fixed: lab.noise().fixed.max(faint), ..lab.noise() };
        report.detection_limit =
            Some(super::detection_limit(noise, rounds.len(), judged, Unit::Request, untraced.is_some()));
        report.throughput = Some(Throughput {
            seconds_in_steps: *seconds,
            mean_seconds_to_first_token: lab
                .first_tokens
                .1
                .checked_div(lab.first_tokens.0)
                .map(|mean| mean.as_secs_f64()),
            prefix_hit_rate: Some(lab.prompts.1 as f64 / lab.prompts.0.max(1) as f64),
            ..Throughput::default()
        });
    }
    report.notes.extend((inquiry.faint_bytes > 0).then(|| {
        format!(
            "{} of growth was too faint to judge. Ten times the --requests would settle it.",
            size(inquiry.faint_bytes as u64)
        )
    }));
    report.notes.extend(untraced.map(super::untraced_note));
    report.findings.extend(lab.resident.findings());
    (report.requests, report.ledger, report.runs) = (Some(lab.requests), lab.resident.ledger, lab.runs);
    report.conclude(inquiry, halt);
    Ok(report)
}
