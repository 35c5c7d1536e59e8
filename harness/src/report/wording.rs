//! A judgement in words.

use super::finding::Finding;
use super::location::locate;
use super::result::{Report, Rerun, Sensitivity};
use super::run::Run;
use super::{holding, packages};
use crate::evidence::{Evidence, Experiment, Holding, InconclusiveReason, Quantity, Unit};
use crate::judge::{self, Case, Cause, Direction, Judgement, Source, Verdict};
use crate::thresholds::LEAST_MARKED_READINGS;
use crate::units::{count, size};

impl Report {
    /// `available_bytes` is the memory that a leak has left to fill.
    pub(crate) fn tell(&mut self, judgement: &Judgement, evidence: &Evidence, available_bytes: Option<u64>) {
        let finding = |case| finding(case, evidence, available_bytes);
        (self.findings, self.undecided) =
            judgement.findings.iter().map(finding).partition(|finding| finding.cause.is_some());
        self.verdict = judgement.verdict;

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
            });
            let is_exact = is_surveyed && sensitivity.tolerance.blocks == 0;
            self.detection_limit = if is_exact { exact_limit(&self.runs) } else { Some(limit(sensitivity)) };
        }
        let steady = judgement
            .below_tolerance
            .iter()
            .find(|case| case.direction == Direction::Rising && !case.shares.is_empty());
        self.notes.extend(steady.filter(|_| self.verdict == Verdict::Clean).map(finding).map(|faint| {
            let place = faint.location.unwrap_or_default();
            format!("Within the tolerance, {place} kept {}. --tolerance 0 would judge it.", faint.summary)
        }));
        self.notes.extend(self.advice_on_symbols());
        let records = || evidence.trials.iter().flat_map(|trial| &trial.records);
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
                format!("the program has a GPU open, whose memory could not be read; {reason}")
            }
            InconclusiveReason::FewCollections => {
                "its collector hardly ran, so what it would leave is not known; give it more work".into()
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
                "there {} of calls or rounds, and a verdict takes {LEAST_MARKED_READINGS}",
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

fn finding(case: &Case, evidence: &Evidence, available_bytes: Option<u64>) -> Finding {
    let (unit, units) = case.per;
    let has_rate = case.direction != Direction::Level && case.cause != Some(Cause::HighWater) && units > 0.0;
    let runs_out = case.verdict() == Verdict::Leak
        && case.bytes > 0
        && !case.source.is_count()
        && !matches!(case.cause, Some(Cause::KvLeak | Cause::GpuLeak));
    let device = if let Source::Gpu(number) = case.source { Some(format!("cuda:{number}")) } else { None };
    let object = match case.source {
        _ if case.cause == Some(Cause::AllocatorRetention) => Some("the allocator's free pages".into()),
        Source::Gpu(_) => device.as_ref().map(|device| format!("GPU memory on {device}")),
        Source::Mapping => Some("mappings made with mmap".into()),
        Source::Gauge(Quantity::AddressSpace) => {
            Some("address space that came from neither malloc nor mmap".into())
        }
        _ => case.object.clone(),
    };
    let holding = holding::of(case, evidence);
    let is_open = case.direction != Direction::Level;
    let records = evidence.trial(case.workload, case.experiment).into_iter().flat_map(|trial| &trial.records);
    let record = records.into_iter().find(|record| record.process.as_ref() == case.processes.first());
    let is_in_pages = case.source.is_of_pages() || case.source == Source::Mapping;
    let heap_tools = record
        .and_then(|record| record.heap_tools.clone())
        .filter(|_| is_open && is_in_pages && case.cause != Some(Cause::GpuLeak));
    let may_be_freed = case.direction == Direction::Rising
        && case.source == Source::Gauge(Quantity::Resident)
        && heap_tools.is_none()
        && record.is_none_or(|record| record.gauge(Quantity::FreeChunks).is_none());
    let of_holding = holding
        .as_ref()
        .filter(|_| is_open && matches!(case.source, Source::Heap | Source::Gpu(_)))
        .and_then(holding::advice);
    Finding {
        cause: case.cause,
        verdict: Some(case.verdict()),
        is_under_cap: case.under_cap.is_some(),
        summary: summary(case, has_rate),
        evidence: grounds(case)
            + if may_be_freed {
                "; from /proc alone this is not certain, since an allocator may keep what is freed"
            } else {
                ""
            },
        advice: heap_tools.or(of_holding.map(String::from)).unwrap_or_else(|| advice(case)),
        reachable: holding.as_ref().map(Holding::is_reachable),
        held_by: holding.as_ref().map(|holding| holding.steps().to_vec()).filter(|steps| !steps.is_empty()),
        holding,
        bytes: case.bytes,
        blocks: case.blocks,
        per: has_rate.then_some(unit),
        bytes_per: has_rate.then(|| (case.steady_bytes() / units).ceil() as u64),
        object,
        device,
        processes: case.processes.clone(),
        first_call: case.first_call,
        phase: case.phase,
        workload: case.workload.map(|index| evidence.workloads[index].clone()),
        seconds_until_out_of_memory: available_bytes
            .filter(|_| runs_out)
            .map(|room| (room as f64 * case.seconds / case.steady_bytes()) as u64),
        history: case.progress.iter().copied().zip(case.kept.iter().copied()).collect(),
        ..locate(case, &evidence.stacks)
    }
}

fn summary(case: &Case, has_rate: bool) -> String {
    let (total, (unit, units)) = (size(case.bytes), case.per);
    let noun = match case.source {
        Source::Gauge(Quantity::Threads) => Some("thread"),
        Source::Gauge(Quantity::Descriptors) => Some("descriptor"),
        Source::Gauge(Quantity::Children) => Some("child process"),
        _ => None,
    };
    let (bytes, blocks) = (case.steady_bytes(), case.blocks as f64);
    let every = (units / blocks).round() as u64;
    let rate = || match noun {
        Some(noun) if every > 1 => format!("1 {noun} every {}", count(every, unit.name())),
        Some(noun) => format!("{} per {unit}", count((blocks / units).round() as u64, noun)),
        None if case.blocks > 2 && every > 1 => {
            format!("{} every {}", size((bytes / blocks) as u64), count(every, unit.name()))
        }
        None => format!("{} per {unit}", size((bytes / units).ceil() as u64)),
    };
    match case.cause {
        Some(Cause::KvLeak) => format!("{} ({total}) not returned", count(case.blocks, "KV block")),
        Some(Cause::AllocatorRetention) => format!("the allocator holds {total} that the program has freed"),
        Some(Cause::PageCache) => format!("{total} of a mapped file became resident"),
        Some(Cause::FirstTouch) => format!("{total} became resident in memory that was already allocated"),
        _ if has_rate && case.blocks + case.bytes > 0 => {
            format!("{}, {} in all", rate(), noun.map_or(total, |noun| count(case.blocks, noun)))
        }
        _ if has_rate => "memory or handles rose and fell between rounds".into(),
        _ => format!("{total} kept"),
    }
}

fn grounds(case: &Case) -> String {
    let length = match case.span {
        (Unit::Second, seconds) if seconds < 10.0 => format!("{seconds:.1} seconds of steady work"),
        (Unit::Second, seconds) => format!("{seconds:.0} seconds of steady work"),
        (unit, units) => count(units.round() as u64, unit.name()),
    };
    let repeats = match case.rises_on_repeats {
        Some(true) => "; it still rises when the same inputs repeat",
        Some(false) => "; repeats are flat, so it follows new inputs only",
        None => "",
    };
    let seen = match (case.cause, case.direction) {
        (Some(Cause::KvLeak), _) => format!("the pool was audited with no request left, after {length}"),
        (Some(Cause::AllocatorRetention), _) => match case.purged_bytes {
            Some(purged) if purged >= case.bytes / 10 * 9 => {
                format!("a purge lowered RSS by {}", size(purged))
            }
            Some(purged) => {
                format!("a purge lowered RSS by {}; the rest lies between live blocks", size(purged))
            }
            None => "the allocator counts it as free, and it is resident".into(),
        },
        (Some(Cause::PageCache), _) => "the pages are a file's on disk, and no part of anonymous RSS".into(),
        (Some(Cause::HighWater), _) => {
            "it steps up only at a new largest batch: after the largest, it is flat".into()
        }
        (Some(Cause::FirstTouch), _) => "RSS rose without new allocations, and then stopped".into(),
        (_, Direction::Level) if case.evicts => {
            format!("it levelled off, and frees old blocks as it makes new ones, in {length}")
        }
        (_, Direction::Level) => {
            format!("it levelled off, and stayed level for longer than it had risen, in {length}")
        }
        _ if case.experiment == Experiment::Survey => {
            "it rose between rounds, and the run ended before that could be traced".into()
        }
        _ if case.is_freed => {
            format!("RSS rose for {length}, but most of that is freed memory that glibc keeps")
        }
        _ if case.may_replace => format!(
            "it rose for {length}, but as many blocks from before the attach were freed: it may be a full cache"
        ),
        _ if case.is_cut_short => {
            format!("it began to rise in the last {:.1} seconds, and the run ended", case.seconds)
        }
        _ if case.is_of_an_earlier_phase => {
            format!("it rose all through {length}, until the program went on to something else")
        }
        (None, _) if case.source == Source::Gauge(Quantity::Touched) => {
            format!("its pages were still being written for the first time after {length}")
        }
        (_, Direction::Rising) => format!("no plateau in {length}{repeats}"),
        (_, Direction::Undecided) => {
            format!("it had not levelled off in {length}, but did not rise steadily either")
        }
    };
    match (case.under_cap, case.over_cap) {
        (Some(cap), _) => format!("{seen}; it is still under the declared cap of {}", size(cap)),
        (_, Some(cap)) => format!("it is over the declared cap of {}; {seen}", size(cap)),
        _ => seen,
    }
}

fn advice(case: &Case) -> String {
    let is_observed = case.experiment == Experiment::Observed;
    if case.under_cap.is_some() {
        let smaller = (case.bytes >> 22).max(1);
        return format!(
            "To settle it, lower the cache's cap to {smaller} MiB and run again with --cache-limit {smaller}MiB, or \
             run for long enough to pass the cap."
        );
    }
    match case.cause {
        Some(Cause::Leak) if case.source == Source::Gauge(Quantity::SharedFiles) => "Unlink or truncate each one when the work that made it ends.",
        Some(Cause::GpuLeak) if matches!(case.source, Source::Gpu(_)) => {
            "Free it, or stop keeping it, when the work that made it ends. Of a PyTorch tensor, keep .item() or \
             .detach().cpu() instead."
        }
        Some(Cause::GpuLeak) => {
            "Tensors and cudaMalloc get their lines in a program that harness watch starts. If they do not explain it, \
             look for graphs, streams or libraries' handles that are never destroyed, or a pool that fragments."
        }
        None if case.is_freed => "Set MALLOC_ARENA_MAX=2, or call malloc_trim(0) when idle. --attach shows whether any of it is still in use.",
        Some(Cause::Leak) if case.source == Source::Gauge(Quantity::Resident) => "For the line and the holder, start it under the harness, or add --attach to --pid.",
        Some(Cause::Leak) if is_observed => {
            "Stop keeping it when the work that made it ends; if a library keeps it, try a newer version. If it is \
             a cache, give it a cap, or declare the one it has with --cache-limit."
        }
        Some(Cause::Leak) => "Free it, or stop keeping it, when the work that made it ends.",
        Some(Cause::GrowingCache) => {
            "Give the cache a cap or clear it. If it has a cap that this run did not reach, declare that with --cache-limit."
        }
        Some(Cause::MappingLeak) => "Unmap it, or stop keeping what is in it, when the work that made it ends.",
        Some(Cause::ResourceLeak) => "Close, join or wait for it when the work that made it ends.",
        Some(Cause::KvLeak) => "Return a request's blocks on every path that ends it, cancellation included.",
        Some(Cause::BoundedCache) if case.over_cap.is_some() => "Not a leak, but the cap does not count all that an entry holds. Budget for the real size.",
        Some(Cause::BoundedCache) => "Not a leak. Budget for the full cache, or lower its cap.",
        Some(Cause::HighWater) => "Not a leak. Budget for the largest batch, or limit its size.",
        Some(Cause::FirstTouch) => "Not a leak. Budget for the whole buffer; touching it at start-up makes RSS flat.",
        Some(Cause::AllocatorRetention) if case.purged_bytes.is_some() => "Not a leak. The allocator reuses these pages; purge it if RSS matters.",
        Some(Cause::AllocatorRetention) => {
            "Not a leak. If RSS matters under glibc, set MALLOC_ARENA_MAX=2, call malloc_trim(0) when idle, or use \
             jemalloc: --allocator jemalloc shows what that would keep."
        }
        Some(Cause::PageCache) => "Not a leak. The kernel drops these pages when it needs the memory.",
        None if case.source == Source::Gauge(Quantity::Touched) => {
            "Run until it levels off. If it never does, this is an arena or a collected heap with a leak inside."
        }
        None if case.source == Source::Gauge(Quantity::StrayFiles) => "Start the program under the harness, which then sees whose they are.",
        None if is_observed => "Let the program do three times as much of this work.",
        None | Some(Cause::FailingRequests) => "Run for longer, with a larger --budget.",
    }
    .into()
}
