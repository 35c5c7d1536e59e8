//! Traced experiments on a server: sends it rounds of requests, and reads its memory after each reply.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::client::{Ask, Client};
use super::reply::{Failure, Reply};
use super::tally::Tally;
use crate::evidence::series::Series;
use crate::evidence::{Experiment, Ledger, Record, Sample, Stacks, Throughput, Work};
use crate::halt::{Guard, Halt};
use crate::process::{MAX_SAMPLES, POLL, Program, SETTLING, START_UP, Target};
use crate::report::Run;
use crate::targets::driven::{Lab, label};
use crate::targets::hunt::Hunt;
use crate::targets::progress::Ticker;
use crate::targets::speed::FirstTokens;
use crate::units::count;
use crate::workload::{Job, Pattern, Round, Workload};

/// How many times its longest wait so far a server may take over a reply.
const SLOWDOWN: u32 = 20;

struct Running {
    workload: Workload,
    experiment: Experiment,
    start: Instant,
    run: Run,
    samples: Series<Sample>,
}

pub(super) struct ServerLab<'a> {
    program: &'a Program,
    pub client: Client,
    pub target: Target,
    guard: Guard,
    ticker: Ticker,
    running: Option<Running>,
    /// The experiments with new inputs that have ended.
    pub runs: Vec<Run>,
    pub tally: Tally,
    budget: Duration,
    /// Between two replies.
    longest_wait: Option<Duration>,
    /// This and the next two are of the first run.
    pub ledger: Option<Ledger>,
    first_tokens: FirstTokens,
    cached_tokens: u64,
}

impl<'a> ServerLab<'a> {
    pub fn open(program: &'a Program, client: &Client, hunt: &Hunt) -> Result<Self> {
        let target = Target::open(program, false)?;
        let guard = hunt.guard(target.tree().totals().status.rss_bytes);
        Ok(Self {
            program,
            client: client.clone(),
            target,
            guard,
            ticker: Ticker::new(true),
            running: None,
            runs: Vec::new(),
            tally: Tally::default(),
            budget: hunt.budget.max(SETTLING),
            longest_wait: None,
            ledger: None,
            first_tokens: FirstTokens::default(),
            cached_tokens: 0,
        })
    }

    /// Waits until the server answers as anything but busy.
    pub fn wait_until_ready(&mut self) -> Result<(), Halt> {
        let patience = if matches!(self.program, Program::Command(..)) { START_UP } else { SETTLING };
        let start = Instant::now();
        while !self.client.is_ready() {
            self.check()?;
            let address = &self.client.address;
            if start.elapsed() > patience {
                return Err(Halt::Failed(format!(
                    "nothing answered at {address} in {} s",
                    patience.as_secs()
                )));
            }
            self.ticker.show(format_args!("waiting for {address}"));
            thread::sleep(5 * POLL);
        }
        Ok(())
    }

    /// Gives notes on what the server does not take.
    pub fn calibrate(&mut self, asked: Pattern) -> Result<Vec<String>> {
        self.client.calibrate(asked).inspect_err(|_| {
            thread::sleep(10 * POLL);
            self.ticker.say(&self.target.last_lines());
        })
    }

    pub fn close(&mut self) {
        self.close_run();
        self.target.stop();
    }

    pub fn throughput(&self) -> Option<Throughput> {
        let run = self.runs.first().filter(|run| run.work.prefill_tokens > 0)?;
        Some(Throughput {
            seconds_in_steps: run.seconds,
            mean_seconds_to_first_token: self.first_tokens.mean_seconds(),
            prefix_hit_rate: Some(self.cached_tokens as f64 / run.work.prefill_tokens as f64),
            ..Throughput::default()
        })
    }

    fn check(&mut self) -> Result<(), Halt> {
        self.target.check(&self.guard)
    }

    /// Sends the jobs from as many threads as the workload has slots, and samples after each reply.
    fn send_all(&mut self, workload: &Workload, round: Round) -> Result<(), Halt> {
        let jobs = Vec::from_iter(workload.jobs(round));
        let (threads, jobs) = (workload.parallel.min(jobs.len()), Arc::new(Mutex::new(jobs.into_iter())));
        let (sender, replies) = mpsc::channel();
        for _ in 0..threads {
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
        let completed = self.tally.requests.completed;
        let mut last_reply = Instant::now();
        loop {
            let reply = replies.recv_timeout(10 * POLL);
            // A signal to the whole group ends the server too, and that is no failure of its own.
            self.guard.check(0)?;
            match reply {
                Ok((job, outcome)) => {
                    self.longest_wait = self.longest_wait.max(Some(last_reply.elapsed()));
                    last_reply = Instant::now();
                    self.record(&job, outcome);
                }
                Err(RecvTimeoutError::Timeout) => self.wait_on(last_reply.elapsed())?,
                Err(RecvTimeoutError::Disconnected) => break,
            }
            self.check()?;
        }
        if let Some(failures) = self.tally.failures().filter(|_| self.tally.requests.completed == completed) {
            // If it has crashed, that is the better explanation, and takes a moment to be known.
            thread::sleep(30 * POLL);
            self.check()?;
            return Err(Halt::Failed(failures));
        }
        Ok(())
    }

    /// Gives up on a server that has been silent for the whole budget, and far longer than it ever was.
    fn wait_on(&mut self, waited: Duration) -> Result<(), Halt> {
        let silence = format!("no reply for {} s", waited.as_secs());
        if self.longest_wait.is_some_and(|longest| waited > self.budget.max(SLOWDOWN * longest)) {
            return Err(Halt::Failed(self.tally.give_up(silence)));
        }
        if waited > SETTLING {
            self.ticker.show(format_args!("{silence}, after {}", count(self.tally.total(), "request")));
        }
        Ok(())
    }

    fn record(&mut self, job: &Job, outcome: Result<Reply, Failure>) {
        let Running { workload, experiment, start, run: Run { work, .. }, samples } =
            self.running.as_mut().expect("an experiment has begun");
        if outcome.is_err() && self.tally.requests.failed == 0 {
            // A service often answers with only a status, and logs the reason just after.
            thread::sleep(10 * POLL);
            self.ticker.say(&self.target.last_lines());
        }
        let reply = self.tally.count(job, outcome);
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
            self.cached_tokens += reply.cached_tokens;
            if let Some(waited) = reply.first_token {
                self.first_tokens.add(FirstTokens { requests: 1, waited, prompt_tokens: prefill_tokens });
            }
        }
        let (mut tree, seconds) = (self.target.tree(), start.elapsed().as_secs_f64());
        let (call, round, generated_tokens) = (work.steps, work.rounds, reply.generated_tokens);
        samples.push(Sample {
            call,
            round,
            seconds,
            prefill_tokens,
            generated_tokens,
            ..tree.totals().sample()
        });
        tree.end_call(work);
        self.ticker.show(format_args!(
            "{workload}: {}, round {}, request {call}",
            label(*experiment),
            round + 1
        ));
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
    /// A control starts the server again if it can: a full cache would show nothing, and a vector that has
    /// doubled would have room to spare.
    fn begin(&mut self, workload: &Workload, experiment: Experiment) -> Result<(), Halt> {
        self.close_run();
        if experiment != Experiment::NewInputs && matches!(self.program, Program::Command(..)) {
            self.target.stop();
            let target =
                Target::open(self.program, false).map_err(|error| Halt::Failed(format!("{error:#}")))?;
            target.tree().symbols = std::mem::take(&mut self.target.tree().symbols);
            self.target = target;
            self.wait_until_ready()?;
            self.calibrate(workload.pattern).map_err(|error| Halt::Failed(error.to_string()))?;
        }
        self.target.tree().start_afresh();
        let start_bytes = self.target.tree().totals().sample().level();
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

    fn round(&mut self, round: Round) -> Result<(), Halt> {
        let workload = self.running.as_ref().expect("an experiment has begun").workload.clone();
        self.send_all(&workload, round)?;
        self.running.as_mut().expect("an experiment has begun").run.work.rounds += 1;
        Ok(())
    }

    fn read(&mut self) {
        let Running { run, .. } = self.running.as_mut().expect("an experiment has begun");
        run.rounds.push(self.target.read_at_rest(run.work, || self.client.poke()));
        if self.runs.is_empty() {
            self.ledger = self.target.tree().ledger();
        }
    }

    fn records(&mut self) -> (Work, Vec<Record>, Stacks) {
        let mut tree = self.target.tree();
        tree.find_holders();
        let records = tree.records();
        (
            self.running.as_ref().expect("an experiment has begun").run.work,
            records,
            tree.symbols.stacks.snapshot(),
        )
    }
}
