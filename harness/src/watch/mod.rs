//! Hunts another program, unmodified: a script that drives itself, or a server that the harness drives.

pub(crate) mod guardian;
mod protocol;
mod recording;
mod resident;
mod script;
mod server;
mod sites;
mod target;
mod totals;
mod traced;
mod tracker;

use anyhow::Result;
pub(crate) use server::client::Client;
pub(crate) use target::{Allocator, Program};

use crate::diagnose::Noise;
use crate::report::units::size;
use crate::{Finding, Hunt, Report, Unit, Verdict};

/// Beyond this a run's samples are thinned out.
const MAX_SAMPLES: usize = 1 << 15;

/// The words that a server's prompts are drawn from.
pub(crate) const VOCABULARY: u32 = server::client::WORDS.len() as u32;

/// `on_glibc` is the command that would repeat this run without replacing the allocator.
pub(crate) fn watch(
    program: &Program,
    client: Option<&Client>,
    hunt: &Hunt,
    on_glibc: &str,
) -> Result<Report> {
    let run = |program: &Program| {
        client.map_or_else(|| script::watch(program, hunt), |client| server::watch(program, client, hunt))
    };
    let mut report = run(program)?;
    let was_traced =
        report.runs.first().and_then(|run| run.calls.last()).is_some_and(|call| call.heap_bytes.is_some());
    if let (Program::Command(command, Allocator::Jemalloc), true) = (program, was_traced) {
        if client.is_some() && report.verdict == Verdict::Clean {
            add_second_run(&mut report, run(&Program::Command(command.clone(), Allocator::System))?);
        } else {
            report.notes.push(format!("The allocator was replaced by jemalloc, which can hide growth that is glibc's. To keep glibc's: {on_glibc}"));
        }
    }
    let has_crashed = |failure: &String| ["by SIGABRT", "by SIGSEGV"].iter().any(|how| failure.contains(how));
    if matches!(program, Program::Command(_, Allocator::Jemalloc))
        && report.failure.as_ref().is_some_and(has_crashed)
    {
        let note = "If it does not crash alone, it may free with glibc what jemalloc gave it, as a library loaded with \
                    RTLD_DEEPBIND does. --allocator system avoids that.";
        report.notes.push(note.into());
    }
    let first_frames =
        report.findings.iter().chain(&report.undecided).filter_map(|finding| finding.stack.first());
    let bare: Vec<&String> = first_frames.filter(|frame| !frame.contains(" at ")).collect();
    if !bare.is_empty() {
        let mut advice = String::from(
            "For files and lines, build the library with -g and do not strip it, or install its debug symbols.",
        );
        if bare.iter().any(|frame| frame.contains("libllama")) {
            advice +=
                " For llama-cpp-python, reinstall with SKBUILD_INSTALL_STRIP=false CFLAGS=-g CXXFLAGS=-g.";
        }
        report.notes.push(advice);
    }
    Ok(report)
}

/// The run on glibc's allocator counts towards the verdict, and adds what only it found.
fn add_second_run(report: &mut Report, second: Report) {
    let is_new = |finding: &&Finding| {
        !report
            .findings
            .iter()
            .any(|known| (known.cause, known.stack.first()) == (finding.cause, finding.stack.first()))
    };
    let on_glibc = |finding: &Finding| Finding {
        summary: format!("{}, on glibc's allocator", finding.summary),
        ..finding.clone()
    };
    let added: Vec<Finding> = second.findings.iter().filter(is_new).map(on_glibc).collect();
    report.findings.extend(added);
    report.findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict()));
    report.undecided.extend(second.undecided.iter().map(on_glibc));
    (report.verdict, report.interrupted, report.failure) =
        (second.verdict, second.interrupted, second.failure.clone());
    report.system_allocator = Some(Box::new(second));
}

/// The steady leak whose growth over a third of the readings would just exceed the noise.
fn detection_limit(noise: Noise, readings: usize, units: f64, unit: Unit, is_untraced: bool) -> String {
    let floor = if is_untraced { noise.kernel } else { noise.over(readings.div_ceil(3)) };
    match (3.0 * floor as f64 / units).ceil() as u64 {
        0 => format!("a leak of one byte per {unit} would show"),
        bytes => format!("a leak of {} per {unit} would show", size(bytes)),
    }
}

fn untraced_note(reason: String) -> String {
    format!(
        "{reason}, so it was judged by anonymous RSS, mappings, threads and descriptors alone. That gives no stacks, and \
         cannot tell a leak from first touch or from pages that its allocator keeps."
    )
}
