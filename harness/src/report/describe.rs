//! A case as a finding, with what grew and the evidence for it in words.

use super::finding::Finding;
use super::location::locate;
use super::{advice, holding};
use crate::evidence::{Evidence, Experiment, Holding, Quantity, Unit};
use crate::judge::{Case, Cause, Direction, Rule, Source, Verdict};
use crate::units::{count, number, size};

/// `available_bytes` is the memory that a leak has left to fill.
pub(super) fn finding(case: &Case, evidence: &Evidence, available_bytes: Option<u64>) -> Finding {
    let (unit, units) = case.timing.per;
    let has_rate =
        case.is_open() && case.rule != Rule::LateRise && case.cause != Some(Cause::HighWater) && units > 0.0;
    let runs_out = case.verdict() == Verdict::Leak
        && has_rate
        && case.bytes > 0
        && !case.source.is_count()
        && !matches!(case.cause, Some(Cause::KvLeak | Cause::GpuLeak));
    let device = if let Source::Gpu(number) = case.source { Some(format!("cuda:{number}")) } else { None };
    let object = match case.source {
        _ if case.cause == Some(Cause::AllocatorRetention) => Some("the allocator's free pages".into()),
        Source::Gpu(_) => device.as_ref().map(|device| format!("GPU memory on {device}")),
        Source::Sampled => {
            Some("JavaScript objects; the line is where the function that made them begins".into())
        }
        Source::Mapping => Some("mappings made with mmap".into()),
        Source::Gauge(Quantity::AddressSpace) => {
            Some("address space that came from neither malloc nor mmap".into())
        }
        _ => case.object.clone(),
    };
    let holding = holding::of(case).filter(|_| case.cause != Some(Cause::Garbage));
    let holding = if case.rule == Rule::NeverCollected { Some(Holding::Cycle) } else { holding };
    let may_be_freed = case.direction == Direction::Rising
        && case.source == Source::Gauge(Quantity::Resident)
        && case.record.heap_tools.is_none()
        && case.record.gauge(Quantity::FreeChunks).is_none();
    let holder = case.holder.filter(|_| holding.as_ref().is_some_and(Holding::is_reachable));
    let (entries, cap_entries) = (
        holder.and_then(|holder| holder.entries_at(case.last_reading)),
        holder.and_then(|holder| holder.cap),
    );
    let when_full =
        |(entries, cap): (u64, u64)| (case.bytes as f64 * cap as f64 / entries.max(1) as f64) as u64;
    let bytes_when_full = entries.zip(cap_entries).filter(|_| case.rule == Rule::Cap).map(when_full);
    let filling = entries.zip(bytes_when_full).filter(|_| entries < cap_entries).map(|(entries, bytes)| {
        format!(" in {} entries, and about {} when full", number(entries), size(bytes))
    });
    let objects = holding::objects(case, &evidence.stacks);
    Finding {
        cause: case.cause,
        verdict: Some(case.verdict()),
        is_under_cap: case.under_cap.is_some(),
        summary: summary(case, has_rate) + &filling.unwrap_or_default(),
        evidence: grounds(case)
            + if may_be_freed {
                "; from /proc alone this is not certain, since an allocator may keep what is freed"
            } else {
                ""
            },
        advice: advice::of(case, holding.as_ref(), &objects),
        reachable: holding.as_ref().map(Holding::is_reachable),
        held_by: holding.as_ref().map(|holding| holding.steps().to_vec()).filter(|steps| !steps.is_empty()),
        holder: holding.as_ref().map(holding::words).or_else(|| {
            holding::why_unknown(case).filter(|_| case.verdict() != Verdict::Clean).map(String::from)
        }),
        entries,
        cap_entries,
        bytes_when_full,
        objects,
        bytes: case.bytes,
        blocks: case.blocks,
        per: has_rate.then_some(unit),
        bytes_per: has_rate.then(|| (case.steady_bytes / units).ceil() as u64),
        object,
        device,
        processes: case.processes.clone(),
        first_call: case.timing.first_call,
        phase: case.timing.phase,
        workload: case.trial.workload.map(|index| evidence.workloads[index].clone()),
        seconds_until_out_of_memory: available_bytes
            .filter(|_| runs_out)
            .map(|room| (room as f64 * case.seconds / case.steady_bytes) as u64),
        history: case.progress.iter().copied().zip(case.kept.iter().copied()).collect(),
        pid: case.record.pid,
        probes: holder.map(|holder| holder.probes.clone()).unwrap_or_default(),
        ..locate(case, &evidence.stacks)
    }
}

fn summary(case: &Case, has_rate: bool) -> String {
    let (total, (unit, units)) = (size(case.bytes), case.timing.per);
    let noun = match case.source {
        Source::Gauge(Quantity::Threads) => Some("thread"),
        Source::Gauge(Quantity::Descriptors) => Some("descriptor"),
        Source::Gauge(Quantity::Children) => Some("child process"),
        _ => None,
    };
    let (bytes, blocks) = (case.steady_bytes, case.blocks as f64);
    let every = (units / blocks).round() as u64;
    let rate = || match noun {
        Some(noun) if every > 1 => format!("1 {noun} every {}", count(every, unit.name())),
        Some(noun) => format!("{} per {unit}", count((blocks / units).round() as u64, noun)),
        None if case.blocks > 2 && every > 1 && case.source != Source::Sampled => {
            format!("{} every {}", size((bytes / blocks) as u64), count(every, unit.name()))
        }
        None => format!("{} per {unit}", size((bytes / units).ceil() as u64)),
    };
    match case.cause {
        Some(Cause::KvLeak) => format!("{} ({total}) not returned", count(case.blocks, "KV block")),
        Some(Cause::AllocatorRetention) => format!("the allocator holds {total} that the program has freed"),
        Some(Cause::Garbage) if case.record.is_paused => {
            format!("{total} in reference cycles was left for the collector")
        }
        Some(Cause::Garbage) => format!("{total} in reference cycles waited for the collector at the peak"),
        Some(Cause::CopyOnWrite) => format!("forked workers have copied {total} of their parent's pages"),
        _ if case.rule == Rule::LostInALoop && !has_rate => {
            format!("{total} lost, in {}", count(case.blocks, "block"))
        }
        _ if case.rule == Rule::LateRise => format!("{total} kept near the end of the run"),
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
        (Some(Cause::AllocatorRetention), _) => match case.record.retention.purged_bytes {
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
        (Some(Cause::Garbage), _) => {
            "nothing but cycles holds it, so the next full collection frees it".into()
        }
        (Some(Cause::CopyOnWrite), _) => {
            "a worker that only reads a Python object writes its count of references, and so copies its page"
                .into()
        }
        (Some(Cause::Kept), _) => {
            "it was kept outside the program's main work, and did not go on growing".into()
        }
        _ if case.rule == Rule::NeverCollected => {
            "it outweighs the rest of the heap, and the program never collected it".into()
        }
        _ if case.rule == Rule::LostInALoop => {
            "it was lost step after step, and is never given back, though that has stopped".into()
        }
        _ if case.rule == Rule::Cap => "its holder has a cap, and nothing else holds its entries".into(),
        _ if case.rule == Rule::FullContainer => {
            "its holder's length stands still while its entries turn over".into()
        }
        _ if case.rule == Rule::StaticArray => {
            "it hangs directly from a library's static array, which has only so many places".into()
        }
        _ if case.rule == Rule::NewThread => "it stepped up only when a new thread began".into(),
        (_, Direction::Level) if case.evicts => {
            format!("it levelled off, and frees old blocks as it makes new ones, in {length}")
        }
        (_, Direction::Level) => {
            format!("it levelled off, and stayed level for longer than it had risen, in {length}")
        }
        _ if case.trial.experiment == Experiment::Survey => {
            "it rose between rounds, and the run ended before that could be traced".into()
        }
        _ if case.rule == Rule::FreeChunks => {
            format!("RSS rose for {length}, but most of that is freed memory that glibc keeps")
        }
        _ if case.rule == Rule::MayReplace => format!(
            "it rose for {length}, but as many blocks from before the attach were freed: it may be a full cache"
        ),
        _ if case.rule == Rule::LateRise => {
            "it was still rising after the main work, and the run ended before it could be judged".into()
        }
        _ if case.rule == Rule::RivalPhase => {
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
