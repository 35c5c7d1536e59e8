//! Matching the leaks of two reports, by their holders or their paths from the user's code.
//!
//! The innermost frame says nothing: any two leaks may share it. Lines and folders move between versions,
//! so a path is its functions, and the text of its last line.

use super::stored::{Stored, StoredFinding};
use crate::judge::Verdict;
use crate::names;
use crate::report::accept::{MINOR_PART, is_minor, matches};
use crate::units::size;

/// A vector that doubles seems to leak up to this many times faster in one run than in another.
const RATE_TOLERANCE: f64 = 2.0;

/// One path of a leak.
struct Leak<'a> {
    finding: &'a StoredFinding,
    /// Innermost first. Without `is_whole` they are all the frames that the report has, and may stop short.
    frames: &'a [String],
    is_whole: bool,
    code: Option<&'a str>,
    /// The stacks of its sites that the report has.
    stacks: Vec<&'a [String]>,
    bytes: u64,
}

fn functions(frames: &[String]) -> Vec<String> {
    let function = |frame: &String| match frame.split_once(" at ").or(frame.rsplit_once(" in ")) {
        // The first reports have C++ names in full.
        Some((name, _)) if name.contains('(') && !name.starts_with('<') => names::shorten(name),
        Some((name, _)) => name.into(),
        None => frame.clone(),
    };
    let named = Vec::from_iter(
        frames.iter().map(function).filter(|name| !name.starts_with("0x") && !names::is_plumbing(name)),
    );
    // Offsets change with each build, so a stack with no names is known by the library that allocated.
    let stripped = || {
        frames.iter().find_map(|frame| Some(library(frame.strip_prefix("0x")?.split_once(" in ")?.1).into()))
    };
    if named.is_empty() { Vec::from_iter(stripped()) } else { named }
}

/// Without its version, or the hash that a wheel gives a library that it bundles.
fn library(file: &str) -> &str {
    let name = file.split('.').next().unwrap_or(file);
    let is_build = |ending: &str| ending.chars().all(|character| character.is_ascii_hexdigit());
    name.rsplit_once('-').filter(|(_, ending)| is_build(ending)).map_or(name, |(name, _)| name)
}

fn leaks(report: &Stored) -> Vec<Leak<'_>> {
    let mut leaks = Vec::new();
    for finding in report
        .findings
        .iter()
        .filter(|finding| finding.cause.verdict() == Verdict::Leak && report.verdict == Verdict::Leak)
    {
        let partial = |frames, bytes| Leak {
            finding,
            frames,
            is_whole: false,
            code: None,
            stacks: vec![frames],
            bytes,
        };
        match (&finding.paths[..], &finding.parts[..]) {
            ([], []) => leaks.push(partial(&finding.stack, finding.bytes)),
            ([], parts) => leaks.extend(parts.iter().map(|part| partial(&part.stack, part.bytes))),
            (paths, parts) => leaks.extend(paths.iter().map(|path| {
                let goes_through = |stack: &&[String]| {
                    stack.iter().filter(|frame| path.frames.contains(frame)).eq(&path.frames)
                };
                let stacks = parts
                    .iter()
                    .map(|part| &part.stack[..])
                    .filter(goes_through)
                    .chain([&path.stack[..]])
                    .collect();
                Leak {
                    is_whole: true,
                    code: path.code.as_deref(),
                    stacks,
                    ..partial(&path.frames, path.bytes)
                }
            })),
        }
    }
    leaks
}

impl Leak<'_> {
    fn is_minor(&self) -> bool {
        is_minor(self.bytes, self.finding.bytes)
    }

    /// A variable names a holder across versions. The line that allocated a block does not.
    fn has_same_holder(&self, other: &Self) -> bool {
        let is_named = |steps: &&Vec<String>| {
            steps.iter().any(|step| step.contains('`'))
                && !steps.iter().any(|step| step.starts_with("a block from"))
        };
        let [own, others] = [self, other].map(|leak| leak.finding.held_by.as_ref().filter(is_named));
        own.is_some() && own == others && self.finding.cause == other.finding.cause
    }

    fn has_same_calls(&self, other: &Self) -> bool {
        let continues = |whole: &Self, partial: &Self| {
            whole.stacks.iter().any(|stack| functions(stack).starts_with(&functions(partial.frames)))
        };
        self.finding.cause == other.finding.cause
            && match (self.is_whole, other.is_whole) {
                _ if self.frames.is_empty() || other.frames.is_empty() => {
                    self.finding.object == other.finding.object
                }
                (true, false) => continues(self, other),
                (false, true) => continues(other, self),
                _ => functions(self.frames) == functions(other.frames),
            }
    }

    /// Whether this is the leak `before`. A line whose text is gone from the new report has been edited.
    fn continues(&self, before: &Self, present: &[Self]) -> bool {
        // While the old path is still there, another path to its holder is a new leak.
        let has_moved =
            || self.has_same_holder(before) && !present.iter().any(|leak| leak.has_same_calls(before));
        let is_still_there =
            || present.iter().any(|leak| leak.has_same_calls(before) && leak.code == before.code);
        has_moved()
            || self.has_same_calls(before)
                && (self.code == before.code || before.code.is_none() || !is_still_there())
    }

    fn rate(&self) -> Option<f64> {
        let share = if self.finding.bytes == 0 { 1.0 } else { self.bytes as f64 / self.finding.bytes as f64 };
        Some(self.finding.bytes_per? as f64 * share)
    }

    fn is_accepted_by(&self, pattern: &str) -> bool {
        let StoredFinding { object, held_by, .. } = self.finding;
        let mut texts = self.stacks.iter().copied().flatten().chain(object).chain(held_by.iter().flatten());
        texts.any(|text| matches(pattern, text))
    }

    fn describe(&self, state: &str) -> String {
        let StoredFinding { cause, summary, object, bytes, .. } = self.finding;
        let amount = if self.bytes * MINOR_PART >= bytes * (MINOR_PART - 1) {
            summary.clone()
        } else {
            format!("{} of {summary}", size(self.bytes))
        };
        let place = self.frames.first().or(object.as_ref()).map_or("an unknown place", String::as_str);
        let caller = functions(self.frames).get(1).map_or(String::new(), |caller| format!(", from {caller}"));
        format!("{state} {cause}: {amount}, in {place}{caller}")
    }
}

/// A line for each leak of either report, and whether it is a regression.
pub(super) fn compare(old: &Stored, new: &Stored, accepted: &[String]) -> Vec<(bool, String)> {
    let (known, present) = (leaks(old), leaks(new));
    let judge = |leak: &Leak| {
        let before = Vec::from_iter(known.iter().filter(|before| leak.continues(before, &present)));
        // A stack that stops short may stand for several paths, so those are added up.
        let alike =
            present.iter().filter(|other| before.iter().any(|before| other.continues(before, &present)));
        let rates = alike
            .map(Leak::rate)
            .sum::<Option<f64>>()
            .zip(before.iter().map(|before| before.rate()).sum::<Option<f64>>());
        let is_faster = before.iter().all(|before| before.finding.per == leak.finding.per)
            && rates.is_some_and(|(now, then)| now > RATE_TOLERANCE * then);
        match before.first() {
            _ if leak.finding.accepted || accepted.iter().any(|pattern| leak.is_accepted_by(pattern)) => {
                (false, leak.describe("accepted"))
            }
            None => (true, leak.describe("new")),
            Some(before) if is_faster => {
                (true, format!("{}; it was {}", leak.describe("faster"), before.finding.summary))
            }
            Some(_) => (false, leak.describe("known")),
        }
    };
    // A finding always has its say, through its largest path.
    let counts = |leaks: &[Leak], index: usize| {
        !leaks[index].is_minor()
            || leaks[..index].last().is_none_or(|before| !std::ptr::eq(before.finding, leaks[index].finding))
    };
    let is_gone = |before: &Leak| {
        new.verdict != Verdict::Inconclusive
            && !present.iter().any(|leak| leak.has_same_calls(before) || leak.has_same_holder(before))
    };
    let gone = (0..known.len()).filter(|index| counts(&known, *index) && is_gone(&known[*index]));
    let lines =
        (0..present.len()).filter(|index| counts(&present, *index)).map(|index| judge(&present[index]));
    let mut lines = Vec::from_iter(lines.chain(gone.map(|index| (false, known[index].describe("gone")))));
    lines.dedup();
    lines
}
