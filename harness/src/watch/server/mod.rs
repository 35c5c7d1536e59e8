//! Hunts an OpenAI-compatible server, with the same workloads and inquiry as a subject in this process.

pub(super) mod client;
mod lab;
mod tally;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use client::Client;
use lab::ServerLab;

use super::target::{End, Program};
use crate::diagnose::Noise;
use crate::hunt::horizon::{Horizon, MIN_ROUNDS};
use crate::hunt::inquiry::{Inquiry, Lab};
use crate::report::{Provenance, Report, Run};
use crate::workload::Pattern;
use crate::workload::drive::Halt;
use crate::{Finding, Hunt, Unit};

/// Caches of 1,024 entries are common.
const HORIZON: Horizon = Horizon { requests: 2000, steps: 0, tokens: 0, faint_bytes: 256 << 10 };

pub(super) fn watch(program: &Program, client: &Client, hunt: &Hunt) -> Result<Report> {
    let is_started_here = matches!(program, Program::Command(..));
    ensure!(
        !is_started_here || client.models().is_none(),
        "something already answers at {}: stop it, or watch it with --pid",
        client.base
    );
    let (mut lab, mut report) = (ServerLab::open(program, client, hunt)?, Report::new(Provenance::here()));
    if let Err(halt) = lab.wait_until_ready() {
        if !is_started_here || matches!(lab.target.end(), Some(End::NotStarted(_))) {
            bail!("{halt}");
        }
        report.settle(Some(halt));
        return Ok(report);
    }
    report.notes = lab.client.calibrate()?;
    report.notes.extend(hunt.workload.note_on_prompts());
    report.provenance.model = lab.client.model().map(String::from);
    lab.take_baseline();

    let deadline = Instant::now() + hunt.budget + hunt.duration.unwrap_or_default();
    let mut inquiry = Inquiry::new(hunt, deadline, HORIZON);
    inquiry.judged_rounds = hunt.rounds.max(if hunt.duration.is_some() { MIN_ROUNDS } else { 0 });
    let mut halt = inquiry.investigate(&mut lab, &hunt.workload, None).err();
    if let Some(refusal) = lab.tally.refusal() {
        bail!("the server refuses the load that was asked for: {refusal}");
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
    lab.close();

    let untraced = lab.target.tracker().untraced.clone();
    report.detection_limit =
        lab.runs.first().and_then(|run| detection_limit(run, lab.noise(), untraced.is_some()));
    // The load that was asked for ran first, and did not show it.
    let is_brief_and_tiny = |finding: &&mut Finding| {
        finding.workload.as_deref() == Some(Pattern::Tiny.name()) && hunt.workload.pattern != Pattern::Tiny
    };
    for finding in
        inquiry.findings.iter_mut().filter(is_brief_and_tiny).filter(|finding| finding.per.is_some())
    {
        finding.evidence += "; that workload adds requests with a JSON schema, and malformed ones";
    }
    report
        .notes
        .extend(untraced.map(super::untraced_note).into_iter().chain(lab.target.tracker().garbage_note()));
    report.findings.extend(lab.tally.finding().into_iter().chain(lab.resident.findings(&inquiry.findings)));
    (report.requests, report.throughput) = (Some(lab.tally.requests), lab.throughput());
    (report.ledger, report.runs) = (lab.resident.ledger.take(), std::mem::take(&mut lab.runs));
    report.conclude(inquiry, halt.or(lab.tally.failures().map(Halt::Failed)));
    Ok(report)
}

/// Growth that is too faint to judge counts as noise.
fn detection_limit(run: &Run, noise: Noise, is_untraced: bool) -> Option<String> {
    let [warm_up, _, ..] = &run.rounds[..] else { return None };
    let judged = run.work.steps - warm_up.call;
    let faint = HORIZON.faint_limit(judged) / 3;
    let noise = Noise { fixed: noise.fixed.max(faint), ..noise };
    Some(super::detection_limit(noise, run.rounds.len(), judged as f64, Unit::Request, is_untraced))
}
