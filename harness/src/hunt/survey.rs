//! The untraced run of one workload on a fresh subject, with the probe read after every call.

use std::time::{Duration, Instant};

use super::Guard;
use super::progress::Ticker;
use super::recorder::Recorder;
use crate::diagnose::{Residency, residency_findings};
use crate::probe::{Probe, hooks, ledger};
use crate::report::units::{count, size};
use crate::report::{KvSize, MappingKind, Report, RoundEnd, Run};
use crate::subject::{Holding, Owner};
use crate::workload::drive::{Driver, Halt, Loader};
use crate::workload::{Pattern, Round};
use crate::{Cause, Error, Finding, Subject, Workload};

pub(super) struct Survey<'a, 'l> {
    pub probe: &'a Probe,
    pub guard: &'a Guard,
    pub loader: &'a mut Loader<'l>,
    pub ticker: &'a mut Ticker,
    pub report: &'a mut Report,
}

impl Survey<'_, '_> {
    /// Adds a run to the report; for the `main` one, also the stages, the ledger and the speed.
    /// The outer error is a failure to start.
    pub fn run(
        &mut self,
        workload: &Workload,
        judged: usize,
        duration: Option<Duration>,
        main: bool,
    ) -> Result<Result<(), Halt>, Error> {
        let (probe, rounds) = (self.probe, judged.saturating_add(1));
        let mut recorder = Recorder::new(probe, workload, duration.is_none().then_some(rounds));
        let mut driver = Driver::new(workload);
        probe.jemalloc.purge();
        recorder.stage("start");
        let harness_bytes = probe.heap().allocated_bytes;
        driver.load(self.loader, &mut |name| recorder.stage(name)).map_err(|halt| halt.to_string())?;
        if recorder.stages.len() == 1 {
            recorder.stage("load");
        }
        let before = residency(probe, &subject(&driver).holdings())?;
        let start_bytes = probe.heap().allocated_bytes;
        recorder.start = Instant::now();

        let mut outcome = Ok(());
        for round in 0.. {
            if outcome.is_err()
                || round >= rounds && duration.is_none_or(|duration| recorder.start.elapsed() >= duration)
            {
                break;
            }
            outcome = driver.round(Round::New(round), self.loader, |call, work, subject| {
                let rss = recorder.call(call, work, subject);
                let (done, all) = (work.ended - work.rounds * workload.requests as u64, workload.requests);
                self.ticker.show(format_args!(
                    "{workload}: round {}, {done} of {all} requests, step {}, RSS {}",
                    round + 1,
                    work.steps,
                    bytesize::ByteSize(rss)
                ));
                self.guard.check(rss)
            });
            if outcome.is_ok() {
                recorder.round_end(&driver.work, subject(&driver));
            }
            if round == 0 {
                recorder.stage("warm-up");
            }
        }
        recorder.stage("steady state");
        let (seconds, work) = (recorder.start.elapsed().as_secs_f64(), driver.work);

        if let Some(subject) = &driver.subject {
            let holdings = subject.holdings();
            if main {
                self.report.ledger = Some(ledger::take(probe, &holdings, harness_bytes)?);
                self.report.kv_cache = kv_size(subject, &holdings);
            }
            self.audit_pool(recorder.rounds.as_slice(), workload, subject, &holdings);
            if outcome.is_ok() && workload.pattern != Pattern::Reload {
                outcome = self.explain_residency(&mut driver, &before, &holdings, workload)?;
            }
        }
        drop(driver);
        recorder.stage("teardown");

        let steps = self.report.steps.get_or_insert_default();
        (steps.count, steps.allocations) =
            (steps.count + work.steps, steps.allocations + recorder.allocations);
        if main {
            self.report.throughput = Some(recorder.speed[0].throughput());
            self.report.probe_share = Some(recorder.probe_time.as_secs_f64() / seconds);
            self.report.stages = recorder.stages;
        }
        self.report.runs.push(Run {
            workload: Some(workload.clone()),
            work,
            seconds,
            start_bytes,
            rounds: recorder.rounds.into_vec(),
            calls: recorder.calls.into_vec(),
            size_classes_complete: recorder.class_changes.len() < recorder.class_changes.capacity(),
            size_classes: recorder.class_changes,
        });
        Ok(outcome)
    }

    /// With no request left, any block that is still taken is lost.
    fn audit_pool(
        &mut self,
        rounds: &[RoundEnd],
        workload: &Workload,
        subject: &dyn Subject,
        holdings: &[Holding],
    ) {
        let (Some(pool), Some(last)) = (subject.kv_pool(), rounds.last()) else { return };
        let lost = last.kv_blocks_held.unwrap_or(0);
        if lost > 0 && !self.report.has(Cause::KvLeak) {
            let pool_bytes =
                kv_size(subject, holdings).map_or(0, |kv| kv.allocated_bytes.unwrap_or(kv.formula_bytes));
            let (bytes, requests) =
                (pool_bytes / pool.total_blocks * lost, (last.round + 1) * workload.requests as u64);
            let summary = format!(
                "{} of {} ({}) not returned",
                count(lost, "KV block"),
                pool.total_blocks,
                size(bytes)
            );
            let evidence =
                format!("the pool was audited with no request left, after {}", count(requests, "request"));
            let first = rounds.iter().find(|round| round.kv_blocks_held > Some(0));
            self.report.findings.push(Finding {
                blocks: lost,
                per: Some(crate::Unit::Request),
                bytes_per: Some(bytes.div_ceil(requests)),
                first_call: first.map(|round| round.call),
                workload: Some(workload.pattern.to_string()),
                ..Finding::plain(Cause::KvLeak, bytes, "the KV pool".into(), summary, evidence)
            });
        }
    }

    fn explain_residency(
        &mut self,
        driver: &mut Driver,
        before: &Residency,
        holdings: &[Holding],
        workload: &Workload,
    ) -> Result<Result<(), Halt>, Error> {
        let after = residency(self.probe, holdings)?;
        let is_first_touch = |finding: &Finding| finding.cause == Some(Cause::FirstTouch);
        let (mut second_pass, mut outcome) = (None, Ok(()));
        if !self.report.has(Cause::FirstTouch)
            && residency_findings(before, &after, None).iter().any(is_first_touch)
        {
            outcome = driver.round(Round::Repeat(driver.work.rounds as usize - 1), self.loader, |_, _, _| {
                self.guard.check(0)
            });
            second_pass = Some(residency(self.probe, holdings)?.touched_since(&after));
        }
        for finding in residency_findings(before, &after, second_pass) {
            if finding.cause.is_some_and(|cause| !self.report.has(cause)) {
                self.report
                    .findings
                    .push(Finding { workload: Some(workload.pattern.to_string()), ..finding });
            }
        }
        Ok(outcome)
    }
}

fn subject(driver: &Driver) -> &dyn Subject {
    driver.subject.as_deref().expect("the subject has been loaded")
}

fn kv_size(subject: &dyn Subject, holdings: &[Holding]) -> Option<KvSize> {
    let pool = subject.kv_pool()?;
    let buffers = || holdings.iter().filter(|holding| holding.owner == Owner::KvCache);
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

/// Purges the allocator, and reads what is resident before and after.
fn residency(probe: &Probe, holdings: &[Holding]) -> Result<Residency, Error> {
    let anonymous_bytes = probe.status().anonymous_bytes as i64;
    probe.jemalloc.purge();
    let (heap, status) = (probe.heap(), probe.status());
    let mut residency = Residency {
        anonymous_bytes,
        purged_bytes: Some(status.anonymous_bytes as i64),
        allocated_bytes: (heap.allocated_bytes + status.address_space_bytes - hooks::allocator_space())
            as i64,
        fragmented_bytes: (heap.active_bytes - heap.allocated_bytes + heap.metadata_bytes) as i64,
        ..Residency::default()
    };
    let mappings = probe.process.mappings(true)?;
    for (mapping, _) in
        mappings.iter().zip(ledger::kinds(&mappings)).filter(|(_, kind)| *kind == MappingKind::File)
    {
        *residency.files.entry(mapping.name.clone()).or_default() += mapping.rss_bytes as i64;
    }
    let [allocator, direct] = hooks::mappings();
    let is_anonymous = |range: &std::ops::Range<usize>| {
        !mappings.iter().any(|m| m.is_file() && m.addresses.contains(&range.start))
    };
    let name = |range: &std::ops::Range<usize>| match holdings
        .iter()
        .find(|holding| holding.address == Some(range.start))
    {
        Some(holding) => holding.name.clone(),
        None => format!("the anonymous mapping of {} at {:#x}", size(range.len() as u64), range.start),
    };
    let heap = allocator.into_iter().map(|range| ("blocks on the heap".into(), range));
    for (name, range) in
        direct.into_iter().filter(is_anonymous).map(|range| (name(&range), range)).chain(heap)
    {
        *residency.regions.entry(name).or_default() += ledger::resident_bytes(range) as i64;
    }
    Ok(residency)
}
