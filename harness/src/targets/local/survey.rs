//! The untraced run of one workload on a fresh subject, with the probe read after every call.

use std::time::{Duration, Instant};

use super::driver::{Driver, Loader};
use super::samples::Samples;
use super::totals::Totals;
use crate::evidence::{Evidence, Experiment, KvSize, Trial};
use crate::halt::{Guard, Halt};
use crate::report::{Report, Run};
use crate::sensors::jemalloc;
use crate::sensors::{Probe, ledger};
use crate::subject::{Holding, Owner, Subject};
use crate::targets::driven::next_reading;
use crate::targets::progress::Ticker;
use crate::workload::{Pattern, Round, Workload};

pub(super) struct Survey<'a, 'l> {
    pub probe: &'a Probe,
    pub guard: &'a Guard,
    pub loader: &'a mut Loader<'l>,
    pub ticker: &'a mut Ticker,
    pub report: &'a mut Report,
    pub evidence: &'a mut Evidence,
}

impl Survey<'_, '_> {
    /// Adds a run to the report and a trial to the evidence; for the first workload, also the stages, the
    /// ledger and the speed. If the subject cannot be loaded it adds nothing.
    pub fn run(
        &mut self,
        workload: &Workload,
        judged: usize,
        duration: Option<Duration>,
    ) -> Result<(), Halt> {
        let (probe, rounds, index) = (self.probe, judged.saturating_add(1), self.evidence.trials.len());
        let mut samples = Samples::new(probe, workload, duration.is_none().then_some(rounds));
        let mut driver = Driver::new(workload);
        jemalloc::purge();
        samples.stage("start");
        let harness_bytes = probe.heap().allocated_bytes;
        driver.load(self.loader, &mut |name| samples.stage(name))?;
        if samples.stages.len() == 1 {
            samples.stage("load");
        }
        let holdings = subject(&driver).holdings();
        let block_bytes = subject(&driver)
            .kv_pool()
            .zip(kv_size(subject(&driver), &holdings))
            .map(|(pool, kv)| kv.allocated_bytes.unwrap_or(kv.formula_bytes) / pool.total_blocks.max(1));
        let mut totals = Totals::new(probe, &holdings, block_bytes, workload.pattern == Pattern::Reload);
        drop(holdings);
        let start_bytes = probe.heap().allocated_bytes;
        samples.start = Instant::now();

        let (mut outcome, mut due) = (Ok(()), 1);
        for round in 0.. {
            outcome = driver.round(Round::New(round), self.loader, |call, work, subject| {
                let rss = samples.call(call, work, subject);
                let (done, all) = (work.ended - work.rounds * workload.requests as u64, workload.requests);
                self.ticker.show(format_args!(
                    "{workload}: round {}, {done} of {all} requests, step {}, RSS {}",
                    round + 1,
                    work.steps,
                    bytesize::ByteSize(rss)
                ));
                self.guard.check(rss)
            });
            let is_last =
                round + 1 >= rounds && duration.is_none_or(|duration| samples.start.elapsed() >= duration);
            if outcome.is_ok() {
                let end = samples.round_end(&driver.work, subject(&driver));
                if driver.work.rounds >= due || is_last {
                    totals.read(&end, driver.work, samples.start.elapsed().as_secs_f64());
                    due = next_reading(driver.work.rounds);
                }
            }
            if round == 0 {
                samples.stage("warm-up");
            }
            if is_last || outcome.is_err() {
                break;
            }
        }
        samples.stage("steady state");
        let (seconds, work) = (samples.start.elapsed().as_secs_f64(), driver.work);

        if let Some(subject) = driver.subject.as_ref().filter(|_| index == 0) {
            let holdings = subject.holdings();
            self.report.ledger = Some(ledger::take(probe, &holdings, &subject.gpu_holdings(), harness_bytes));
            self.report.kv_cache = kv_size(subject, &holdings);
        }
        let records = vec![totals.into_record()];
        self.evidence.trials.push(Trial {
            workload: Some(index),
            experiment: Experiment::Survey,
            work,
            seconds,
            records,
        });
        drop(driver);
        samples.stage("teardown");

        let steps = self.report.steps.get_or_insert_default();
        (steps.count, steps.allocations) =
            (steps.count + work.steps, steps.allocations + samples.allocations);
        if index == 0 {
            self.report.throughput = Some(samples.speed[0].throughput());
            self.report.probe_share = Some(samples.probe_time.as_secs_f64() / seconds);
            self.report.stages = samples.stages;
        }
        self.report.runs.push(Run {
            workload: Some(workload.clone()),
            work,
            seconds,
            start_bytes,
            rounds: samples.rounds.into_vec(),
            calls: samples.calls.into_vec(),
            size_classes_complete: samples.class_changes.len() < samples.class_changes.capacity(),
            size_classes: samples.class_changes,
        });
        outcome
    }
}

fn subject(driver: &Driver) -> &dyn Subject {
    driver.subject.as_deref().expect("the subject has been loaded")
}

fn kv_size(subject: &dyn Subject, holdings: &[Holding]) -> Option<KvSize> {
    let pool = subject.kv_pool()?;
    let on_gpu = subject.gpu_holdings();
    let buffers = || holdings.iter().chain(&on_gpu).filter(|holding| holding.owner == Owner::KvCache);
    let tokens = pool.total_blocks * pool.block_tokens;
    Some(KvSize {
        tokens,
        formula_bytes: tokens * pool.token_bytes,
        allocated_bytes: buffers().map(|buffer| buffer.bytes).reduce(|a, b| a + b),
        resident_bytes: buffers()
            .filter_map(Holding::addresses)
            .map(ledger::resident_bytes)
            .reduce(|a, b| a + b),
    })
}
