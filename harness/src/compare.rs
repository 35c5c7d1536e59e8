//! Whether one stored report is a regression from another.

use serde::Deserialize;

use crate::report::units::size;
use crate::report::{Provenance, SCHEMA_VERSION, Steps};
use crate::{Cause, Verdict};

/// Below this, a change in memory is stacks and page rounding.
const MEMORY_FLOOR: u64 = 1 << 20;
/// A shorter run says nothing about speed.
const LEAST_SECONDS: f64 = 2.0;

/// The part of a report that is compared. Other fields are ignored, so that older and newer ones open.
#[derive(Debug, Clone, Deserialize)]
pub struct Stored {
    verdict: Verdict,
    findings: Vec<StoredFinding>,
    failure: Option<String>,
    steps: Option<Steps>,
    peak_anonymous_bytes: Option<u64>,
    throughput: Option<StoredSpeed>,
    #[serde(default)]
    provenance: Provenance,
}

#[derive(Debug, Clone, Deserialize)]
struct StoredFinding {
    cause: Cause,
    #[serde(default)]
    summary: String,
    stack: Vec<String>,
    object: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
struct StoredSpeed {
    prefill_tokens_per_s: Option<f64>,
    decode_tokens_per_s: Option<f64>,
    seconds_in_steps: f64,
}

impl Stored {
    pub fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            schema_version: u32,
        }
        let not_a_report =
            |cause: serde_json::Error| format!("it is not a report from `harness --json`: {cause}");
        match serde_json::from_str::<Version>(json).map_err(not_a_report)?.schema_version {
            ..=SCHEMA_VERSION => serde_json::from_str(json).map_err(not_a_report),
            newer => {
                Err(format!("its schema_version is {newer}, and this release reads up to {SCHEMA_VERSION}"))
            }
        }
    }

    fn leaks(&self) -> impl Iterator<Item = &StoredFinding> {
        self.findings
            .iter()
            .filter(|finding| finding.cause.verdict() == Verdict::Leak && self.verdict == Verdict::Leak)
    }
}

impl StoredFinding {
    fn place(&self) -> &str {
        self.stack.first().or(self.object.as_ref()).map_or("an unknown place", String::as_str)
    }

    /// Lines and folders move between versions; the function does not.
    fn identity(&self) -> (Cause, &str) {
        (self.cause, self.place().split(" at ").next().unwrap_or_default())
    }

    fn matches(&self, pattern: &str) -> bool {
        let found = |text: &String| {
            pattern.split('*').try_fold(text.as_str(), |rest, part| Some(rest.split_once(part)?.1)).is_some()
        };
        self.stack.iter().chain(&self.object).any(found)
    }
}

pub struct Tolerances {
    /// Percentages.
    pub memory: f64,
    pub speed: f64,
    /// Patterns of stacks whose findings are known.
    pub accepted: Vec<String>,
}

/// In order of severity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Fine,
    Unknown,
    Regression,
}

pub fn compare(old: &Stored, new: &Stored, tolerances: &Tolerances) -> Vec<(Outcome, String)> {
    let judged = |worse: bool, text: String| (if worse { Outcome::Regression } else { Outcome::Fine }, text);
    let mut lines = Vec::new();
    for leak in new.leaks() {
        let is_known = old.leaks().any(|before| before.identity() == leak.identity());
        let is_accepted = tolerances.accepted.iter().any(|pattern| leak.matches(pattern));
        let state = if is_accepted {
            "accepted"
        } else if is_known {
            "known"
        } else {
            "new"
        };
        lines.push(judged(
            state == "new",
            format!("{state} {}: {}, in {}", leak.cause, leak.summary, leak.place()),
        ));
    }
    lines.extend(
        new.failure.as_ref().map(|failure| (Outcome::Regression, format!("the subject failed: {failure}"))),
    );
    lines.extend(
        (new.verdict == Verdict::Inconclusive)
            .then(|| (Outcome::Unknown, "the new run is inconclusive".into())),
    );

    let (before, after) = (&old.provenance, &new.provenance);
    let likeness = [
        ("subjects", &before.subject, &after.subject),
        ("models", &before.model_sha256, &after.model_sha256),
        ("loads", &before.load, &after.load),
    ];
    if let Some((what, before, after)) = likeness.into_iter().find(|(_, before, after)| before != after) {
        let [before, after] = [before, after].map(|value| value.as_deref().unwrap_or("none"));
        lines.push((
            Outcome::Unknown,
            format!("the runs are not comparable: their {what} differ ({before} against {after})"),
        ));
        return lines;
    }
    if let Some((before, after)) = old.steps.zip(new.steps) {
        let [before, after] =
            [before, after].map(|steps| steps.allocations as f64 / steps.count.max(1) as f64);
        // Work stealing makes an allocating engine's count vary a little. From none, one is too many.
        lines
            .push(judged(after > before * 1.01, format!("allocations in a step: {before:.3} to {after:.3}")));
    }
    if let Some((before, after)) = old.peak_anonymous_bytes.zip(new.peak_anonymous_bytes) {
        let worse = after.saturating_sub(before)
            > MEMORY_FLOOR.max((before as f64 * tolerances.memory / 100.0) as u64);
        lines.push(judged(worse, format!("peak anonymous memory: {} to {}", size(before), size(after))));
    }
    let machine = |at: &Provenance| (at.cpu.clone(), at.cores, at.threads, at.kernels.clone());
    match old.throughput.as_ref().zip(new.throughput.as_ref()) {
        Some(_) if machine(before) != machine(after) => {
            lines.push(judged(false, "speed is not compared: the machines differ".into()))
        }
        Some((before, _)) if before.seconds_in_steps < LEAST_SECONDS => {
            lines.push(judged(false, "speed is not compared: the runs are too short".into()))
        }
        Some((before, after)) => {
            let rates = [
                ("prefill", before.prefill_tokens_per_s, after.prefill_tokens_per_s),
                ("decode", before.decode_tokens_per_s, after.decode_tokens_per_s),
            ];
            for (name, (before, after)) in
                rates.into_iter().filter_map(|(name, before, after)| Some((name, before.zip(after)?)))
            {
                lines.push(judged(
                    after < before * (1.0 - tolerances.speed / 100.0),
                    format!("{name}: {before:.0} to {after:.0} tokens/s"),
                ));
            }
        }
        None => {}
    }
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn stored(changes: Value) -> Stored {
        let mut report = json!({
            "schema_version": 1, "verdict": "clean", "findings": [], "steps": {"count": 1000, "allocations": 0},
            "peak_anonymous_bytes": 100 << 20, "provenance": {"cpu": "a", "load": "steady"},
            "throughput": {"prefill_tokens_per_s": 100.0, "seconds_in_steps": 9.0},
        });
        report.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Stored::parse(&report.to_string()).unwrap()
    }

    fn outcome(old: Value, new: Value, accepted: &str) -> Outcome {
        let tolerances = Tolerances { memory: 5.0, speed: 20.0, accepted: vec![accepted.into()] };
        compare(&stored(old), &stored(new), &tolerances).into_iter().map(|line| line.0).max().unwrap()
    }

    #[test]
    fn each_kind_of_regression_fails_and_nothing_else_does() {
        let leak = |frame: &str| json!({"verdict": "leak", "findings": [{"cause": "leak", "stack": [frame, "main at m.rs:1"]}]});
        let slow = json!({"prefill_tokens_per_s": 70.0, "seconds_in_steps": 9.0});
        for (old, new, expected) in [
            (json!({}), json!({"peak_anonymous_bytes": 104 << 20}), Outcome::Fine),
            (json!({}), json!({"peak_anonymous_bytes": 106 << 20}), Outcome::Regression),
            (json!({}), json!({"steps": {"count": 1000, "allocations": 1}}), Outcome::Regression),
            (json!({}), json!({"throughput": slow}), Outcome::Regression),
            (
                json!({}),
                json!({"throughput": slow, "provenance": {"cpu": "b", "load": "steady"}}),
                Outcome::Fine,
            ),
            (json!({}), json!({"provenance": {"cpu": "a", "load": "tiny"}}), Outcome::Unknown),
            (json!({}), json!({"verdict": "inconclusive"}), Outcome::Unknown),
            (json!({}), leak("keep at a.rs:1"), Outcome::Regression),
            (json!({}), leak("masks::get at a.rs:1"), Outcome::Fine),
            (leak("keep at a.rs:1"), leak("keep at a.rs:9"), Outcome::Fine),
            (leak("keep at a.rs:1"), leak("hold at a.rs:1"), Outcome::Regression),
        ] {
            assert_eq!(outcome(old, new.clone(), "masks*a.rs"), expected, "{new}");
        }
    }
}
