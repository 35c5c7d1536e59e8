//! A judgement in words.

use std::collections::BTreeSet;

use super::describe::finding;
use super::packages;
use super::result::{Report, Rerun, Sensitivity};
use super::run::Run;
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Runtime, Unit};
use crate::judge::{self, Case, Direction, Judgement, Source, Verdict};
use crate::thresholds::{LEAST_READINGS, PAGE_TOLERANCE};
use crate::units::{HOUR, count, size};

impl Report {
    /// `available_bytes` is the memory that a leak has left to fill.
    pub(crate) fn tell(&mut self, judgement: &Judgement, evidence: &Evidence, available_bytes: Option<u64>) {
        let finding = |case| finding(case, evidence, available_bytes);
        (self.findings, self.undecided) =
            judgement.findings.iter().map(finding).partition(|finding| finding.cause.is_some());
        self.verdict = judgement.verdict;
        self.is_complete = judgement.reasons.is_empty() && judgement.sensitivity.is_some();
        self.set_balance(&judgement.balances, &evidence.stacks);

        let skipped = judgement.reasons.iter().filter_map(|reason| {
            if let InconclusiveReason::Skipped(index) = reason {
                evidence.workloads[*index].parse().ok()
            } else {
                None
            }
        });
        self.skipped = skipped.collect();
        // A run that ended early has all the other reasons too, and they are no news.
        if !judgement.reasons.contains(&InconclusiveReason::Unfinished) {
            self.gaps = judgement.reasons.iter().map(|reason| self.explain(reason)).collect();
            self.gaps.dedup();
            let is_short_of_time =
                !self.skipped.is_empty() || self.undecided.iter().any(|finding| finding.workload.is_some());
            self.rerun = match evidence.workloads.is_empty() {
                _ if self.verdict != Verdict::Inconclusive => None,
                true => Some(Rerun::Longer).filter(|_| !evidence.trials.is_empty()),
                false => is_short_of_time.then_some(Rerun::LargerBudget),
            };
        }
        let is_surveyed = evidence.trials.first().is_some_and(|trial| trial.experiment == Experiment::Survey);
        if let Some(sensitivity) = judgement.sensitivity {
            self.sensitivity = Some(Sensitivity {
                tolerance_bytes: sensitivity.tolerance.blocks,
                per: sensitivity.unit,
                bytes_per: sensitivity.blocks.ceil().max(1.0) as u64,
                any_bytes_per: sensitivity.anything.ceil() as u64,
                gross_bytes_per_hour: (sensitivity.unit == Unit::Second
                    && sensitivity.tolerance.blocks >= PAGE_TOLERANCE)
                    .then_some((sensitivity.blocks * HOUR) as u64),
            });
            let is_exact = is_surveyed && sensitivity.tolerance.blocks == 0;
            self.detection_limit = if is_exact { exact_limit(&self.runs) } else { Some(limit(sensitivity)) };
        }
        let is_the_runtimes = |case: &Case| case.record.is_heap_sampled && case.source != Source::Sampled;
        let steady = judgement.below_tolerance.iter().find(|case| {
            case.direction == Direction::Rising && !case.shares.is_empty() && !is_the_runtimes(case)
        });
        self.notes.extend(steady.filter(|_| self.verdict == Verdict::Clean).map(finding).map(|small| {
            let place = small.location.unwrap_or_default();
            format!("Within the tolerance, {place} kept {}. --tolerance 0 would judge it.", small.summary)
        }));
        let records = || evidence.trials.iter().flat_map(|trial| &trial.records);
        self.notes
            .extend(BTreeSet::from_iter(records().flat_map(|record| &record.notes)).into_iter().cloned());
        // Whoever runs an interpreter or a collected runtime did not build it.
        let is_built_here = records().all(|record| record.runtime == Runtime::Native);
        self.notes.extend(self.advice_on_symbols().filter(|_| is_built_here));
        let frames = self
            .findings
            .iter()
            .chain(&self.undecided)
            .flat_map(|finding| &finding.parts)
            .flat_map(|part| &part.stack);
        self.provenance.packages =
            packages::in_frames(frames, records().flat_map(|record| &record.package_folders));
        self.provenance.python =
            records().max_by_key(|record| record.allocations).and_then(|record| record.python.clone());
        if let Some(run) = self.runs.first() {
            self.heap_growth_bytes = run.heap_growth();
            self.peak_anonymous_bytes = run.calls.iter().map(|call| call.anonymous_bytes).max().unwrap_or(0);
        }
    }

    fn explain(&self, reason: &InconclusiveReason) -> String {
        match reason {
            InconclusiveReason::Unfinished => "the run did not finish".into(),
            InconclusiveReason::Dropped(times) => format!(
                "the tracer's tables were full, and {} went unrecorded; watch a smaller load, or raise any limit on its address space",
                count(*times, "block or frame")
            ),
            InconclusiveReason::NoTable(reason) => reason.clone(),
            InconclusiveReason::EndedUnseen => "the process ended, and only its parent could see how; its log may say whether it crashed or was killed".into(),
            InconclusiveReason::OtherServer(address) => format!(
                "{address} is answered by a process that is not watched, as under `docker run` or behind a proxy; run the \
                 harness where the server runs, or give the server's own --pid and --url"
            ),
            InconclusiveReason::UnreadGpu(reason) => {
                format!("the program has a GPU open, whose memory could not all be read; {reason}")
            }
            InconclusiveReason::Unbalanced(bytes) => format!(
                "the balance misses what was counted by {}; this is a fault of the harness, so please report it",
                size(*bytes)
            ),
            InconclusiveReason::FewCollections => {
                "its collector hardly ran, so what it would leave is not known; give it more work".into()
            }
            InconclusiveReason::CapSeenTooLate => {
                "a container with a cap was first searched as the program ended, when a growing variable that may have had \
                 the same entries was gone; let the program work for longer"
                    .into()
            }
            InconclusiveReason::IdleUnderLoad => {
                "the program was no busier under the load than without it; check where the load \
                                   sends its requests"
                    .into()
            }
            InconclusiveReason::Skipped(_) => format!(
                "the budget ran out before {} had been run",
                count(self.skipped.len() as u64, "workload")
            ),
            InconclusiveReason::FewMarks(marks) => format!(
                "there {} of calls or rounds, and a verdict takes {LEAST_READINGS}",
                match marks {
                    1 => "was 1 reading".into(),
                    _ => format!("were {marks} readings"),
                }
            ),
            InconclusiveReason::NoSteadyPart(process) => format!(
                "{} did too little between starting up and ending; give it more work, or mark its rounds with plateau_round()",
                process.as_deref().unwrap_or("the program")
            ),
            InconclusiveReason::CollectedHeap(bytes) => format!(
                "a collected heap is not seen into, and a leak could hide in the {} that were already in memory; start \
                 with a small heap that is not touched in advance",
                size(*bytes)
            ),
            InconclusiveReason::Noise { bytes, .. } => format!(
                "memory swings so much that growth of {} could hide in it; watch for longer, or accept that with --tolerance",
                size(*bytes)
            ),
        }
    }

    fn advice_on_symbols(&self) -> Option<String> {
        let mut bare = self
            .findings
            .iter()
            .chain(&self.undecided)
            .filter_map(|finding| finding.location.as_ref())
            .filter(|frame| !frame.contains(" at "));
        bare.next().map(|_| {
            "For files and lines, build with -g and do not strip, or install the debug symbols.".into()
        })
    }
}

/// Heap figures are exact, so one block that is lost between two ends of rounds on the same subject shows.
fn exact_limit(runs: &[Run]) -> Option<String> {
    let judged = |run: &Run| {
        let (first, last) = (run.rounds.first()?, run.rounds.last()?);
        Some((last.call - first.call, last.round * run.workload.as_ref()?.requests as u64))
    };
    let (steps, requests): (Vec<u64>, Vec<u64>) = runs.iter().filter_map(judged).unzip();
    let (steps, requests) =
        (steps.into_iter().max().filter(|steps| *steps > 0)?, requests.into_iter().max()?);
    Some(format!(
        "a leak of one 8-byte block every {} or {} would show",
        count(steps, "step"),
        count(requests, "request")
    ))
}

fn limit(judge::Sensitivity { unit, blocks, anything, .. }: judge::Sensitivity) -> String {
    let amount = |bytes: f64| if bytes <= 1.0 { "one byte".into() } else { size(bytes.ceil() as u64) };
    let elsewhere = if anything > blocks {
        format!(
            " ({} if it bypasses malloc, or is one buffer among others that come and go)",
            amount(anything)
        )
    } else {
        String::new()
    };
    format!("a leak of {} per {unit} would show{elsewhere}", amount(blocks))
}
