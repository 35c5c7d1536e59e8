//! What a report says, in the lines that every form of it shares.

use super::account::Account;
use super::finding::Finding;
use super::gpu_balance::GpuBalance;
use super::monitoring::Monitoring;
use super::result::Report;
use super::run::Run;
use crate::judge::Verdict;
use crate::units::{change, count, number, size};
use crate::workload::Pattern;

/// Calls that the line about memory staying higher names.
const NAMED_CALLS: usize = 3;

impl Report {
    /// What follows the verdict on the first line.
    pub(crate) fn headline(&self) -> String {
        let gross = self.sensitivity.and_then(|limit| limit.gross_bytes_per_hour);
        let gross = gross.filter(|_| self.verdict == Verdict::Clean && self.failure.is_none());
        self.outcome()
            + &gross.map_or(String::new(), |bytes| {
                format!("; only a leak of {} an hour would have shown", size(bytes))
            })
    }

    fn outcome(&self) -> String {
        let first = self.accounts(false).into_iter().next();
        match (&self.failure, self.verdict, first) {
            (Some(failure), ..) => {
                format!("the subject failed: {failure}")
            }
            (_, Verdict::Inconclusive, _)
                if self.interrupted && self.gaps.is_empty() && self.undecided.is_empty() =>
            {
                "the run was interrupted".into()
            }
            (_, Verdict::Clean, None) if self.sensitivity.is_some_and(|limit| limit.tolerance_bytes > 0) => {
                "nothing kept growing by more than the tolerance".into()
            }
            (_, Verdict::Clean, None) => "nothing grew".into(),
            (_, Verdict::Clean, _)
                if self.findings.iter().chain(&self.undecided).any(|finding| finding.accepted) =>
            {
                "nothing leaks besides what was accepted".into()
            }
            (_, Verdict::Clean, Some(_)) => "memory grew, but none of it is a leak".into(),
            (_, Verdict::Leak, Some(first)) if first.name == "leak" => first.summary.into(),
            (_, Verdict::Inconclusive, Some(first)) if first.name == "undecided" => {
                format!("this may be a leak: {}", first.summary)
            }
            (_, verdict, Some(first)) if first.verdict == verdict => {
                format!("{}, {}", first.name, first.summary)
            }
            _ => self
                .gaps
                .first()
                .map_or("there was too little to judge by", |gap| gap.split(';').next().unwrap_or(gap))
                .into(),
        }
    }

    /// Only the terminal shows the strings in the user's code.
    pub(super) fn accounts(&self, is_for_terminal: bool) -> Vec<Account<'_>> {
        let mut accounts: Vec<_> = self
            .findings
            .iter()
            .chain(&self.undecided)
            .map(|finding| Account::of(finding, is_for_terminal))
            .collect();
        accounts.sort_by_key(|account| std::cmp::Reverse(account.verdict));
        accounts
    }

    pub(super) fn facts(&self, is_for_terminal: bool) -> Vec<(&'static str, String)> {
        let shown = |private: &Option<String>, public: &Option<String>| {
            private.clone().filter(|_| is_for_terminal).or(public.clone())
        };
        let names = |patterns: Vec<Pattern>| {
            Some(patterns.iter().map(|p| p.name()).collect::<Vec<_>>().join(", "))
                .filter(|text| !text.is_empty())
        };
        let others = self.runs.iter().skip(1).filter_map(|run| Some(run.workload.as_ref()?.pattern));
        let subject = [shown(&self.private.subject, &self.provenance.subject), self.provenance.model.clone()]
            .into_iter()
            .flatten();
        let facts = [
            ("Subject", subject.reduce(|subject, model| format!("{subject}, {model}"))),
            ("Python", self.python()),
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
            (
                "Calls",
                self.runs
                    .first()
                    .filter(|run| run.work.steps > 0 && !run.calls.is_empty())
                    .map(stayed_higher),
            ),
            ("Speed", self.speed()),
            ("Documents", self.runs.first().and_then(documents)),
            // The ledger of the built-in hunt names each buffer, which says more than kinds do.
            if self.stages.is_empty() { ("Balance", self.balance_line()) } else { ("Memory", self.memory()) },
            ("GPU", self.gpu().or(self.gpu_balance.map(GpuBalance::line))),
            ("Also run", names(others.collect())),
            ("Not run", names(self.skipped.clone())),
            (
                "Tolerance",
                self.sensitivity
                    .filter(|_| self.verdict == Verdict::Clean)
                    .map(|limit| size(limit.tolerance_bytes)),
            ),
            ("Sensitivity", self.detection_limit.clone().filter(|_| !self.has_finding_below_sensitivity())),
        ];
        let gaps = self
            .gaps
            .iter()
            .filter(|_| self.verdict == Verdict::Inconclusive)
            .map(|gap| ("Not clean", Some(gap.clone())));
        let all = facts
            .into_iter()
            .chain(self.monitor.iter().flat_map(Monitoring::facts))
            .chain(gaps)
            .chain([("To settle", shown(&self.private.next_command, &self.next_command))]);
        all.filter_map(|(label, text)| Some((label, text?))).collect()
    }

    /// The sensitivity is that of the noisiest site, so a quiet one can show less. Both on one screen would only puzzle.
    fn has_finding_below_sensitivity(&self) -> bool {
        let is_below = |finding: &Finding| {
            let limit = self.sensitivity.filter(|limit| finding.per == Some(limit.per) && finding.bytes > 0);
            limit.is_some_and(|limit| finding.bytes_per < Some(limit.bytes_per))
        };
        self.findings.iter().chain(&self.undecided).any(is_below)
    }

    fn python(&self) -> Option<String> {
        let packages = self.provenance.packages.iter().map(|(name, version)| format!(", {name} {version}"));
        Some(self.provenance.python.clone()? + &String::from_iter(packages))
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
        let owners =
            ledger.entries.iter().map(|entry| (entry.owner.as_str(), entry.resident_bytes.unwrap_or(0)));
        let largest = String::from_iter(two_largest(owners).map(|owner| owner + ", "));
        Some(format!(
            "RSS {}: {largest}unattributed {}",
            size(ledger.rss_bytes),
            size(ledger.unattributed_bytes)
        ))
    }

    fn gpu(&self) -> Option<String> {
        let [first, .., last] = &self.runs.first()?.rounds[..] else { return None };
        let (first, last) = (first.gpu_bytes?, last.gpu_bytes?);
        let owners = self.ledger.iter().flat_map(|ledger| &ledger.gpu);
        let largest = two_largest(owners.map(|entry| (entry.owner.as_str(), entry.bytes)));
        let largest =
            largest.reduce(|a, b| format!("{a}, {b}")).map_or(String::new(), |both| format!(": {both}"));
        Some(format!("{} between rounds; {}{largest}", change(last as i64 - first as i64), size(last)))
    }
}

/// The two owners that have most, each with its size. Weights of all roles count as one.
fn two_largest<'a>(owners: impl Iterator<Item = (&'a str, u64)>) -> impl Iterator<Item = String> {
    let mut groups: Vec<(&str, u64)> = Vec::new();
    for (owner, bytes) in owners {
        let name = owner.split_once(':').map_or(owner, |(name, _role)| name);
        match groups.iter_mut().find(|group| group.0 == name) {
            Some(group) => group.1 += bytes,
            None => groups.push((name, bytes)),
        }
    }
    groups.sort_by_key(|group| std::cmp::Reverse(group.1));
    groups.into_iter().take(2).map(|(name, bytes)| format!("{name} {}", size(bytes)))
}

fn load(run: &Run) -> String {
    let counts = [(run.work.rounds, "round"), (run.work.requests, "request"), (run.work.steps, "call")];
    let counts: Vec<String> =
        counts.into_iter().filter(|(value, _)| *value > 0).map(|(value, noun)| count(value, noun)).collect();
    let workload = run.workload.as_ref().map_or(String::new(), |workload| format!("{workload}: "));
    format!(
        "{workload}{} in {:.1} s",
        if counts.is_empty() { "the program's own work,".into() } else { counts.join(", ") },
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
    let from_disk = run.rounds.last()?.tokens_from_disk;
    let from_disk = from_disk
        .map_or(String::new(), |tokens| format!("; {} came from disk in all", count(tokens, "token")));
    Some(format!("{}; {}{from_disk}", describe(0, "that fit")?, describe(1, "that do not")?))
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
    let more = Some(all - named.len())
        .filter(|more| *more > 0)
        .map_or(String::new(), |more| format!(" and {} more", number(more as u64)));
    match all {
        0 => "none left the heap higher for good".into(),
        _ => format!("memory stayed higher for good after call {}{more}", named.join(", ")),
    }
}
