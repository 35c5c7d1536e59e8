//! What a report says, in the lines that every form of it shares.

use serde::Serialize;

use super::units::{change, count, number, rough_time, size};
use super::{Report, Run};
use crate::{Finding, Pattern, Verdict};

/// Calls that the line about memory staying higher names.
const NAMED_CALLS: usize = 4;

/// A finding in words.
#[derive(Serialize)]
pub(super) struct Account<'a> {
    pub name: &'static str,
    pub verdict: Verdict,
    pub summary: &'a str,
    pub stack: &'a [String],
    pub details: Vec<String>,
    /// The points of a small plot.
    pub history: String,
    pub advice: &'a str,
}

impl<'a> Account<'a> {
    fn of(finding: &'a Finding) -> Self {
        let when = [
            finding.first_call.map(|call| format!("first in call {}", number(call))),
            finding.phase.map(|phase| format!("during {phase}")),
            finding.workload.as_ref().map(|workload| format!("under the {workload} workload")),
        ];
        let when: Vec<String> = when.into_iter().flatten().collect();
        let details = [
            finding.object.clone(),
            Some(when.join(", ")).filter(|_| !when.is_empty()),
            Some(finding.evidence.clone()),
            finding
                .seconds_until_out_of_memory
                .map(|left| format!("at this rate memory runs out in {}", rough_time(left))),
        ];
        Self {
            name: finding.cause.map_or("undecided", |cause| cause.name()),
            verdict: finding.verdict(),
            summary: &finding.summary,
            stack: &finding.stack,
            details: details.into_iter().flatten().collect(),
            history: super::chart::sparkline(&finding.history),
            advice: &finding.advice,
        }
    }
}

impl Report {
    /// What follows the verdict on the first line.
    pub(super) fn headline(&self) -> String {
        let first = self.accounts().into_iter().next();
        match (&self.failure, self.verdict, first) {
            (Some(failure), ..) => {
                format!("the subject failed: {}", failure.lines().next().unwrap_or_default())
            }
            (_, Verdict::Inconclusive, _) if self.interrupted => "the run was interrupted".into(),
            (_, Verdict::Clean, None) if self.heap_growth_bytes > Some(0) => {
                "nothing grew by more than this run can tell from noise".into()
            }
            (_, Verdict::Clean, None) => "nothing grew".into(),
            (_, Verdict::Clean, Some(_)) => "memory grew, but none of it is a leak".into(),
            (_, Verdict::Leak, Some(first)) if first.name == "leak" => first.summary.into(),
            (_, verdict, Some(first)) if first.verdict == verdict => {
                format!("{}, {}", first.name, first.summary)
            }
            _ => "there was too little to judge by".into(),
        }
    }

    pub(super) fn accounts(&self) -> Vec<Account<'_>> {
        let mut accounts: Vec<_> = self.findings.iter().chain(&self.undecided).map(Account::of).collect();
        accounts.sort_by_key(|account| std::cmp::Reverse(account.verdict));
        accounts
    }

    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let names = |patterns: Vec<Pattern>| {
            Some(patterns.iter().map(|p| p.name()).collect::<Vec<_>>().join(", "))
                .filter(|text| !text.is_empty())
        };
        let others = self.runs.iter().skip(1).filter_map(|run| Some(run.workload.as_ref()?.pattern));
        let subject = [&self.provenance.subject, &self.provenance.model].into_iter().flatten().cloned();
        let facts = [
            ("Subject", subject.reduce(|subject, model| format!("{subject}, {model}"))),
            ("Load", self.runs.first().map(load)),
            (
                "Requests",
                self.requests.map(|r| {
                    format!(
                        "{} completed, {} hung up on purpose, {} failed",
                        number(r.completed),
                        number(r.hung_up),
                        number(r.failed)
                    )
                }),
            ),
            ("Heap", self.heap()),
            ("Stayed up", self.runs.first().filter(|run| !run.calls.is_empty()).map(stayed_higher)),
            ("Speed", self.speed()),
            ("Documents", self.runs.first().and_then(documents)),
            ("Memory", self.memory()),
            ("Also run", names(others.collect())),
            (
                "On glibc",
                self.system_allocator
                    .as_ref()
                    .map(|second| format!("{}: {}", second.verdict, second.headline())),
            ),
            ("Not run", names(self.skipped.clone())),
            ("Sensitivity", self.detection_limit.clone()),
        ];
        facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }

    fn heap(&self) -> Option<String> {
        let growth = self.heap_growth_bytes.map(|bytes| format!("{} between rounds", change(bytes)));
        let steps = self.steps.map(|steps| {
            format!("{} in {}", count(steps.allocations, "allocation"), count(steps.count, "step"))
        });
        growth.into_iter().chain(steps).reduce(|growth, steps| format!("{growth}; {steps}"))
    }

    fn speed(&self) -> Option<String> {
        let throughput = self.throughput.as_ref()?;
        let rate =
            |name: &str, rate: Option<f64>| Some(format!("{name} {} tokens/s", number(rate?.round() as u64)));
        let parts = [
            rate("prefill", throughput.prefill_tokens_per_s),
            rate("decode", throughput.decode_tokens_per_s),
            throughput
                .mean_seconds_to_first_token
                .map(|seconds| format!("first token in {:.1?}", std::time::Duration::from_secs_f64(seconds))),
            throughput
                .prefix_hit_rate
                .filter(|rate| *rate > 0.005)
                .map(|rate| format!("prefix hit rate {:.0}%", 100.0 * rate)),
        ];
        parts.into_iter().flatten().reduce(|all, part| format!("{all}, {part}"))
    }

    fn memory(&self) -> Option<String> {
        let ledger = self.ledger.as_ref()?;
        let mut groups: Vec<(&str, u64)> = Vec::new();
        for entry in &ledger.entries {
            let (name, bytes) = (entry.owner.split(':').next()?, entry.resident_bytes.unwrap_or(0));
            match groups.iter_mut().find(|group| group.0 == name) {
                Some(group) => group.1 += bytes,
                None => groups.push((name, bytes)),
            }
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.1));
        let largest: String =
            groups.iter().take(2).map(|(name, bytes)| format!("{name} {}, ", size(*bytes))).collect();
        Some(format!(
            "RSS {}: {largest}unattributed {}",
            size(ledger.rss_bytes),
            size(ledger.unattributed_bytes)
        ))
    }
}

fn load(run: &Run) -> String {
    let counts = [(run.work.rounds, "round"), (run.work.requests, "request"), (run.work.steps, "call")];
    let counts: Vec<String> =
        counts.into_iter().filter(|(value, _)| *value > 0).map(|(value, noun)| count(value, noun)).collect();
    let workload = run.workload.as_ref().map_or(String::new(), |workload| format!("{workload}: "));
    format!(
        "{workload}{} in {:.1} s",
        if counts.is_empty() { "sampled by time".into() } else { counts.join(", ") },
        run.seconds
    )
}

/// The prefix cache in the last round whose documents fitted the pool, and the last with twice as many.
fn documents(run: &Run) -> Option<String> {
    let fitting =
        run.workload.as_ref().filter(|workload| workload.pattern == Pattern::Documents)?.documents();
    let describe = |overflow: u64, name: &str| {
        let last = run.rounds.iter().rfind(|end| end.round % 2 == overflow)?.throughput.as_ref()?;
        let (hits, wait) = (
            100.0 * last.prefix_hit_rate?,
            std::time::Duration::from_secs_f64(last.mean_seconds_to_first_token?),
        );
        Some(format!("{} {name}: {hits:.0}% hits, first token in {wait:.1?}", fitting << overflow))
    };
    Some(format!("{}; {}", describe(0, "that fit")?, describe(1, "that do not")?))
}

fn stayed_higher(run: &Run) -> String {
    let mut kept: Vec<_> = run.calls.iter().zip(run.kept()).filter(|(_, bytes)| *bytes > 0).collect();
    let all = kept.len();
    kept.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    kept.truncate(NAMED_CALLS);
    kept.sort_by_key(|(sample, _)| sample.call);
    let named: Vec<String> = kept
        .iter()
        .map(|(sample, bytes)| format!("{} ({})", number(sample.call), change(*bytes as i64)))
        .collect();
    match all {
        0 => "after no call".into(),
        1..=NAMED_CALLS => format!("after call {}", named.join(", ")),
        _ => format!("after call {} and {} more", named.join(", "), number((all - NAMED_CALLS) as u64)),
    }
}
