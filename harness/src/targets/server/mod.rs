//! Hunts a server, with the same workloads and controls as a subject in this process.

mod body;
mod client;
mod lab;
mod reply;
mod stress;
mod tally;

use anyhow::{Result, bail, ensure};
pub(crate) use body::Body;
pub(crate) use client::Client;
use lab::ServerLab;

use super::driven::Investigation;
use super::hunt::Hunt;
use crate::evidence::{Evidence, InconclusiveReason};
use crate::halt::Halt;
use crate::judge::{Verdict, judge};
use crate::process::{End, Program};
use crate::report::{Provenance, Report};
use crate::thresholds::SERVER_HORIZON;
use crate::workload::Pattern;

/// The words that a server's prompts are drawn from.
pub(crate) const VOCABULARY: u32 = client::WORDS.len() as u32;

pub(crate) fn watch(program: &Program, client: &Client, hunt: &Hunt) -> Result<Report> {
    let is_started_here = matches!(program, Program::Command(..));
    ensure!(
        !is_started_here || !client.address.is_open(),
        "something already answers at {}: stop it, or watch it with --pid",
        client.address
    );
    let (mut lab, mut report) = (ServerLab::open(program, client, hunt)?, Report::new(Provenance::here()));
    if let Err(halt) = lab.wait_until_ready() {
        if !is_started_here || matches!(lab.target.end(), Some(End::NotStarted(_))) {
            bail!("{halt}");
        }
        hunt.conclude(&mut report, Evidence::default(), Some(halt));
        return Ok(report);
    }
    report.notes = lab.calibrate(hunt.workload.pattern)?;
    report.provenance.model = lab.client.model().map(String::from);
    lab.target.tree().totals();
    if !lab.target.tree().listens_on(client.address.port()) {
        let evidence = Evidence {
            reasons: vec![InconclusiveReason::OtherServer(client.address.to_string())],
            ..Evidence::default()
        };
        hunt.conclude(&mut report, evidence, None);
        return Ok(report);
    }

    // A server cannot be made to reload its model.
    let workloads =
        Vec::from_iter(hunt.workloads().into_iter().filter(|workload| workload.pattern != Pattern::Reload));
    let mut evidence = Evidence::planning(workloads.iter().map(|workload| workload.pattern.name()));
    let outcome =
        Investigation { hunt, workloads: &workloads, horizon: SERVER_HORIZON, evidence: &mut evidence }
            .run(&mut lab, None);
    if let Some(refusal) = lab.tally.refusal() {
        bail!("the server refuses the load that was asked for: {refusal}");
    }
    lab.close();

    report.notes.extend(lab.target.tree().notes());
    report.tracer_bytes = lab.target.tree().peak_table_bytes;
    (report.requests, report.throughput) = (Some(lab.tally.requests), lab.throughput());
    (report.ledger, report.runs) = (lab.ledger.take(), std::mem::take(&mut lab.runs));
    // A few failures in a run that finished are a finding of their own, and do not take the headline from a leak.
    let is_beside_a_leak =
        lab.tally.are_failures_rare() && judge(&evidence, hunt.settings()).verdict == Verdict::Leak;
    let failures = lab.tally.failures().filter(|_| !is_beside_a_leak);
    hunt.conclude(&mut report, evidence, outcome.err().or(failures.map(Halt::Failed)));
    // The load that was asked for ran first, and did not show it.
    let is_brief_and_tiny =
        |workload: &str| workload == Pattern::Tiny.name() && hunt.workload.pattern != Pattern::Tiny;
    for finding in report
        .findings
        .iter_mut()
        .filter(|finding| finding.per.is_some() && finding.workload.as_deref().is_some_and(is_brief_and_tiny))
    {
        finding.evidence += match client.has_own_body() {
            true => "; that workload adds malformed requests",
            false => "; that workload adds requests with a JSON schema, and malformed ones",
        };
    }
    report.findings.extend(lab.tally.finding());
    Ok(report)
}
