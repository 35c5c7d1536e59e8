//! A finding as every form of a report lays it out.

use serde::Serialize;

use super::chart::sparkline;
use super::finding::{CallPath, Finding};
use super::holding;
use super::location::file_first;
use crate::judge::Verdict;
use crate::units::{count, number, rough_time, size};

/// How many of each kind of line follow the location.
const CALLERS: usize = 2;
const LIBRARY_LINES: usize = 3;
const OTHER_PATHS: usize = 2;
/// A line that holds less than one part in this many of a finding is not listed.
const SMALLEST_PART: u64 = 50;

#[derive(Serialize)]
pub(super) struct Account<'a> {
    pub name: &'static str,
    pub verdict: Verdict,
    pub summary: &'a str,
    /// The user's line and its code, its callers, and the lines of libraries under it.
    pub place: Vec<String>,
    /// Who holds it, in a line, and as the steps from the root.
    pub holder: Option<String>,
    pub held_by: &'a [String],
    /// The holder's length and cap, and the objects by type.
    pub contents: Vec<String>,
    pub stack: &'a [String],
    pub details: Vec<String>,
    /// The points of a small plot.
    pub history: String,
    pub advice: &'a str,
}

fn place(finding: &Finding, is_for_terminal: bool) -> Vec<String> {
    let Some((first, others)) = finding.paths.split_first() else { return Vec::new() };
    let is_notable = |bytes: u64| bytes * SMALLEST_PART >= finding.bytes;
    let code = if is_for_terminal { &first.verbatim } else { &first.code };
    let callers =
        first.frames[1..].iter().take(CALLERS).map(|caller| format!("called from {}", file_first(caller)));
    let libraries = finding.library_lines.iter().take(LIBRARY_LINES).filter(|(_, bytes)| is_notable(*bytes));
    let share = |bytes: u64| {
        if is_notable(finding.bytes.saturating_sub(bytes)) {
            format!(" ({})", size(bytes))
        } else {
            String::new()
        }
    };
    // Another way to the same line is told by the call at which it parts.
    let other = |path: &CallPath| {
        let frame = path.frames.iter().find(|frame| !first.frames.contains(frame)).unwrap_or(&path.frames[0]);
        format!("also from {}{}", file_first(frame), share(path.bytes))
    };
    [file_first(&first.frames[0])]
        .into_iter()
        .chain(code.iter().map(|code| format!("    {code}")))
        .chain(finding.container.iter().map(|line| format!("added to its holder at {}", file_first(line))))
        .chain(libraries.map(|(line, bytes)| format!("allocated by {}{}", file_first(line), share(*bytes))))
        .chain(callers)
        .chain(others.iter().filter(|path| is_notable(path.bytes)).take(OTHER_PATHS).map(other))
        .collect()
}

impl<'a> Account<'a> {
    pub fn of(finding: &'a Finding, is_for_terminal: bool) -> Self {
        let processes = match &finding.processes[..] {
            [] => None,
            [first, second] => Some(format!("in {first} and {second}")),
            [first, rest @ ..] => Some(format!("in {first}")).map(|text| match rest.len() {
                0 => text,
                more => format!("{text} and {}", count(more as u64, "other")),
            }),
        };
        let when = [
            processes,
            finding.first_call.map(|call| format!("first in call {}", number(call))),
            finding.phase.map(|phase| format!("during {phase}")),
            finding.workload.as_ref().map(|workload| format!("under the {workload} workload")),
        ];
        let details = [
            finding.accepted.then(|| "accepted with --accept, so it does not count for the verdict".into()),
            finding.object.clone(),
            when.into_iter().flatten().reduce(|all, part| format!("{all}, {part}")),
            Some(finding.evidence.clone()),
            finding
                .seconds_until_out_of_memory
                .map(|left| format!("at this rate memory runs out in {}", rough_time(left))),
        ];
        Self {
            name: finding.cause.map_or("undecided", |cause| cause.name()),
            verdict: finding.verdict(),
            summary: &finding.summary,
            place: place(finding, is_for_terminal),
            holder: finding.holder.clone(),
            contents: holding::contents(finding),
            held_by: finding.held_by.as_deref().unwrap_or_default(),
            stack: &finding.stack,
            details: details.into_iter().flatten().collect(),
            history: sparkline(&finding.history),
            advice: &finding.advice,
        }
    }
}
