//! Whether one stored report is a regression from another.

use serde::Deserialize;

use crate::report::units::size;
use crate::report::{Provenance, SCHEMA_VERSION, Steps};
use crate::{Cause, Part, Unit, Verdict};

/// Below this, a change in memory is stacks and page rounding.
const MEMORY_FLOOR: u64 = 1 << 20;
/// A vector that doubles seems to leak up to this many times faster in one run than in another.
const RATE_TOLERANCE: u64 = 2;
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
    per: Option<Unit>,
    bytes_per: Option<u64>,
    stack: Vec<String>,
    #[serde(default)]
    parts: Vec<Part>,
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

    /// Lines and folders move between versions; functions do not. The caller counts too, since the first
    /// function may be a wrapper that everything allocates through.
    fn identities(&self) -> Vec<(Cause, Vec<&str>)> {
        let stacks = self.parts.iter().map(|part| &part.stack).chain([&self.stack]);
        stacks
            .map(|stack| {
                let frames = stack.iter().chain(self.object.iter().filter(|_| stack.is_empty()));
                (self.cause, frames.filter_map(|frame| frame.split(" at ").next()).take(2).collect())
            })
            .collect()
    }

    fn is_much_faster_than(&self, before: &Self) -> bool {
        let rates = self.bytes_per.zip(before.bytes_per).filter(|_| self.per == before.per);
        rates.is_some_and(|(now, then)| now > then.saturating_mul(RATE_TOLERANCE))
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

fn judged(worse: bool, text: String) -> (Outcome, String) {
    (if worse { Outcome::Regression } else { Outcome::Fine }, text)
}

fn compare_leaks(old: &Stored, new: &Stored, accepted: &[String]) -> Vec<(Outcome, String)> {
    let line = |state: &str, leak: &StoredFinding| {
        format!("{state} {}: {}, in {}", leak.cause, leak.summary, leak.place())
    };
    let is_alike = |a: &StoredFinding, b: &StoredFinding| {
        let others = b.identities();
        a.identities().iter().any(|own| others.contains(own))
    };
    let known: Vec<_> = old.leaks().flat_map(StoredFinding::identities).collect();
    let present = new.leaks().map(|leak| {
        let largest =
            old.leaks().filter(|before| is_alike(before, leak)).max_by_key(|before| before.bytes_per);
        match (leak.identities().into_iter().find(|identity| !known.contains(identity)), largest) {
            _ if accepted.iter().any(|pattern| leak.matches(pattern)) => {
                judged(false, line("accepted", leak))
            }
            (Some((_, functions)), _) => {
                let caller = functions.get(1).map_or(String::new(), |caller| format!(", from {caller}"));
                judged(true, line("new", leak) + &caller)
            }
            (_, Some(before)) if leak.is_much_faster_than(before) => {
                judged(true, format!("{}; it was {}", line("faster", leak), before.summary))
            }
            _ => judged(false, line("known", leak)),
        }
    });
    let is_gone = |before: &&StoredFinding| {
        new.verdict != Verdict::Inconclusive && !new.leaks().any(|leak| is_alike(before, leak))
    };
    present.chain(old.leaks().filter(is_gone).map(|before| judged(false, line("gone", before)))).collect()
}

pub fn compare(old: &Stored, new: &Stored, tolerances: &Tolerances) -> Vec<(Outcome, String)> {
    let mut lines = compare_leaks(old, new, &tolerances.accepted);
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
        let wrapped = |callers: &[&str], bytes_per: u64| {
            let parts = Vec::from_iter(
                callers.iter().map(|caller| json!({"stack": ["xmalloc", caller], "bytes": 1})),
            );
            let leak = json!({"cause": "leak", "stack": parts[0]["stack"], "parts": parts, "per": "round", "bytes_per": bytes_per});
            json!({"verdict": "leak", "findings": [leak]})
        };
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
            (wrapped(&["log"], 16), wrapped(&["log"], 30), Outcome::Fine),
            (wrapped(&["log"], 16), wrapped(&["log"], 40), Outcome::Regression),
            (wrapped(&["log"], 16), wrapped(&["log", "parse"], 17), Outcome::Regression),
            (wrapped(&["log", "parse"], 17), wrapped(&["parse"], 1), Outcome::Fine),
            (leak("keep at a.rs:1"), leak("hold at a.rs:1"), Outcome::Regression),
        ] {
            assert_eq!(outcome(old, new.clone(), "masks*a.rs"), expected, "{new}");
        }
    }
}
