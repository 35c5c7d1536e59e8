//! Whether one stored report is a regression from another.

mod leaks;
mod stored;

pub use stored::Stored;

use crate::judge::Verdict;
use crate::report::Provenance;
use crate::units::size;

/// Below this, a change in memory is stacks and page rounding.
const MEMORY_FLOOR: u64 = 1 << 20;
/// A shorter run says nothing about speed.
const LEAST_SECONDS: f64 = 2.0;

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

/// The words of a subject, without the folders of its paths or the id of a process.
fn in_any_folder(text: &Option<String>) -> Option<Vec<&str>> {
    let text = text.as_deref().map(|text| if text.starts_with("process ") { "process" } else { text })?;
    Some(text.split(' ').filter_map(|word| word.rsplit('/').next()).collect())
}

pub fn compare(old: &Stored, new: &Stored, tolerances: &Tolerances) -> Vec<(Outcome, String)> {
    let leaks = leaks::compare(old, new, &tolerances.accepted);
    let mut lines = Vec::from_iter(leaks.into_iter().map(|(is_worse, text)| judged(is_worse, text)));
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
    if let Some((what, before, after)) =
        likeness.into_iter().find(|(_, before, after)| in_any_folder(before) != in_any_folder(after))
    {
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
    if before.allocator != after.allocator {
        lines.push(judged(false, "peak memory is not compared: the allocators differ".into()));
    } else if let Some((before, after)) = old.peak_anonymous_bytes.zip(new.peak_anonymous_bytes) {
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
        let held = |frame: &str, holder: &str| json!({"verdict": "leak", "findings": [{"cause": "leak", "stack": [frame], "held_by": [holder]}]});
        let wrapped = |callers: &[&str], bytes_per: u64| {
            let parts = Vec::from_iter(
                callers.iter().map(|caller| json!({"stack": ["xmalloc", caller], "bytes": 1})),
            );
            let leak = json!({"cause": "leak", "bytes": parts.len(), "stack": parts[0]["stack"], "parts": parts, "per": "round", "bytes_per": bytes_per});
            json!({"verdict": "leak", "findings": [leak]})
        };
        let at_lines = |lines: &[&str]| {
            let path = |code: &&str| json!({"frames": ["handle at a.py:1"], "code": code, "stack": ["empty in numpy.so", "handle at a.py:1"], "bytes": 1});
            let finding = |code| json!({"cause": "leak", "bytes": 1, "stack": [], "paths": [path(code)]});
            json!({"verdict": "leak", "findings": Vec::from_iter(lines.iter().map(finding))})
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
            (
                json!({"provenance": {"command": "harness watch --url u -- app", "load": "steady, on jemalloc"}}),
                json!({"provenance": {"allocator": "system", "load": "steady"}, "peak_anonymous_bytes": 200 << 20}),
                Outcome::Fine,
            ),
            (json!({}), json!({"verdict": "inconclusive"}), Outcome::Unknown),
            (json!({}), leak("keep at a.rs:1"), Outcome::Regression),
            (json!({}), leak("masks::get at a.rs:1"), Outcome::Fine),
            (leak("keep at a.rs:1"), leak("keep at a.rs:9"), Outcome::Fine),
            (wrapped(&["log"], 16), wrapped(&["log"], 30), Outcome::Fine),
            (wrapped(&["log"], 16), wrapped(&["log"], 40), Outcome::Regression),
            (wrapped(&["log"], 16), wrapped(&["log", "parse"], 17), Outcome::Regression),
            (wrapped(&["log", "parse"], 17), wrapped(&["parse"], 1), Outcome::Fine),
            (at_lines(&["log(a)"]), at_lines(&["log(a)", "keep(b)"]), Outcome::Regression),
            (at_lines(&["log(a)"]), at_lines(&["log(renamed)"]), Outcome::Fine),
            (leak("keep at a.rs:1"), leak("hold at a.rs:1"), Outcome::Regression),
            (held("keep at a.py:1", "`log`"), held("moved at b.py:1", "`log`"), Outcome::Fine),
            (held("keep at a.py:1", "`log`"), held("moved at b.py:1", "`jobs`"), Outcome::Regression),
            (json!({}), held("keep at a.py:1", "`masks`, a global of a.rs"), Outcome::Fine),
        ] {
            assert_eq!(outcome(old, new.clone(), "masks*a.rs"), expected, "{new}");
        }
    }
}
