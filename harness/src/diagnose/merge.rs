//! Putting together the findings that have one source.

use super::finding::advice;
use super::{Cause, Finding, Verdict};

/// How far from their allocations two stacks may meet, to be parts of one object.
const SAME_OBJECT_FRAMES: usize = 8;

/// Merges the findings of one trial that share a cause and a line, and puts the largest first.
/// What a leaked thread holds, its stack included, becomes part of the finding about threads.
pub(crate) fn consolidate(mut findings: Vec<Finding>, available_bytes: Option<u64>) -> Vec<Finding> {
    let is_threads =
        |finding: &Finding| finding.span.noun == Some("thread") && finding.verdict() == Verdict::Leak;
    let leaks_with_threads =
        |finding: &Finding| finding.span.belongs_to_threads && finding.verdict() == Verdict::Leak;
    // Threads that end and are never joined leave the count flat, and their memory behind.
    if !findings.iter().any(is_threads)
        && let Some(unjoined) =
            findings.iter_mut().find(|finding| leaks_with_threads(finding) && finding.span.has_own_frames)
    {
        (unjoined.cause, unjoined.span.noun) = (Some(Cause::ResourceLeak), Some("thread"));
        unjoined.object = Some("threads that have ended and were never joined".into());
        unjoined.advice = advice(unjoined.cause).into();
    }
    findings.sort_by_key(|finding| (!is_threads(finding), std::cmp::Reverse(finding.bytes)));
    let mut merged: Vec<Finding> = Vec::new();
    for finding in findings {
        // A thread's name, or the closure that it runs.
        let is_one_for_each =
            |other: &Finding| other.blocks == finding.blocks && finding.bytes <= 64 * finding.blocks;
        let is_held_by =
            |other: &Finding| is_threads(other) && (leaks_with_threads(&finding) || is_one_for_each(other));
        match merged.iter_mut().find(|other| other.has_same_source(&finding) || is_held_by(other)) {
            Some(other) => other.absorb(finding),
            None => merged.push(finding),
        }
    }
    merged.iter_mut().for_each(|finding| finding.describe(available_bytes));
    merged
}

impl Finding {
    /// Whether two findings are at one line, or are parts of one object that a dependency builds: a
    /// tensor's data, its shape and the table that holds it all come from the same call there.
    fn has_same_source(&self, other: &Self) -> bool {
        // In a stripped library the nearest exported function stands for the line.
        let place = |stack: &'_ [String]| {
            stack.iter().find(|frame| !frame.starts_with("0x"))?.rsplit(" at ").next().map(String::from)
        };
        let in_dependency = |stack: &'_ [String]| -> Vec<String> {
            let is_dependency = |frame: &&String| {
                frame
                    .split_once(" at ")
                    .is_some_and(|(_, file)| file.contains(".rs:") && !file.starts_with('/'))
            };
            stack.iter().take_while(is_dependency).take(SAME_OBJECT_FRAMES).cloned().collect()
        };
        self.cause == other.cause
            && (place(&self.stack).is_some_and(|own| Some(own) == place(&other.stack))
                || in_dependency(&self.stack).iter().any(|frame| in_dependency(&other.stack).contains(frame)))
    }

    fn absorb(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.blocks += if self.span.noun.is_none() { other.blocks } else { 0 };
        self.parts.extend(other.parts);
        if self.stack.is_empty() && other.span.has_own_frames {
            (self.stack, self.first_call, self.phase) = (other.stack, other.first_call, other.phase);
        }
    }
}
