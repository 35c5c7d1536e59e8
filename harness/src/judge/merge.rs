//! Making one finding of the cases that have one cause.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::candidates::Source;
use super::cases::{Case, Share};
use super::cause::{Cause, Verdict};
use super::trend::Direction;
use crate::evidence::{Code, Experiment, FrameId, Quantity, Stacks};
use crate::thresholds::{DWARFED, GPU_ROUNDING, GPU_SEGMENT_BYTES, THREAD_RECORD_BYTES};

fn path(case: &Case, stacks: &Stacks) -> Vec<FrameId> {
    case.stack().map(|stack| stacks.path(stack)).unwrap_or_default()
}

/// Whether `small` is part of what makes `large` grow, going by where their calls part.
fn share_a_cause(large: &Case, small: &Case, stacks: &Stacks) -> bool {
    let (own, other) = (path(large, stacks), path(small, stacks));
    let (Some(&own_line), Some(&other_line)) = (own.first(), other.first()) else {
        return own == other
            && large.source == small.source
            && (large.object == small.object || large.source.is_count());
    };
    let [own_frame, other_frame] = [own_line, other_line].map(|line| stacks.frame(line));
    if own.contains(&other_line) || other.contains(&own_line) {
        return true;
    }
    if own_frame.code != Code::Own || other_frame.code != Code::Own {
        // What a library makes before it calls the user's code is kept along with what that code makes.
        let root = |case: &Case| stacks.shown(case.stack()?).last().copied();
        let is_alike = own_frame.code == other_frame.code || own_frame.code == Code::Own;
        return is_alike && root(large) == root(small);
    }
    // Lines of one function build one object, unless that function is the program's main loop.
    let is_one_function = own_frame.is_in_same_function(other_frame) && own[1..] == other[1..];
    let meets = |frame: &FrameId| stacks.frame(*frame).is_in_same_function(other_frame);
    is_one_function && own.len() > 1 || own.iter().any(meets) && small.bytes * DWARFED <= large.bytes
}

fn is_leaked_threads(case: &Case) -> bool {
    case.source == Source::Gauge(Quantity::Threads) && case.verdict() == Verdict::Leak
}

/// Blocks on a GPU come with small records on the host, and the GPU's total shows them a second time.
fn belongs_to_gpu_blocks(case: &Case, main: &Case, stacks: &Stacks) -> bool {
    let is_no_worse = case.verdict() <= main.verdict();
    let is_alike = (case.direction == Direction::Level) == (main.direction == Direction::Level);
    match (main.source, case.source) {
        (Source::Gpu(_), Source::Gauge(Quantity::Device)) => {
            is_no_worse
                && is_alike
                && case.processes.iter().all(|process| main.processes.contains(process))
                && case.bytes <= GPU_ROUNDING * main.bytes + GPU_SEGMENT_BYTES
        }
        (Source::Gpu(_), Source::Heap | Source::Mapping) => {
            is_no_worse && is_alike && case.bytes * DWARFED <= main.bytes && share_a_cause(main, case, stacks)
        }
        _ => main.source == case.source && is_no_worse && is_alike && share_a_cause(main, case, stacks),
    }
}

/// Whether `case` is only another view of `main`, or goes with it.
fn belongs_to(case: &Case, main: &Case, stacks: &Stacks) -> bool {
    use Quantity::{AddressSpace, Resident, Touched, Unexplained};
    let is_open = |case: &Case| case.direction != Direction::Level;
    if is_leaked_threads(main) && is_open(case) {
        // A thread's stack, its name, or the closure that it runs.
        let is_one_for_each = case.blocks == main.blocks && case.bytes <= THREAD_RECORD_BYTES * case.blocks;
        return case.is_of_a_thread
            || is_one_for_each
            || matches!(case.source, Source::Gauge(AddressSpace | Unexplained));
    }
    if main.source.is_on_a_gpu() || case.source.is_on_a_gpu() {
        return belongs_to_gpu_blocks(case, main, stacks);
    }
    // An allocator's overhead grows with a leak, and so do the pages of a leaked buffer.
    let is_shadow = matches!(case.source, Source::Gauge(Unexplained | Touched | Resident | AddressSpace))
        && is_open(case)
        && main.verdict() == Verdict::Leak
        && case.processes.iter().all(|process| main.processes.contains(process))
        && !matches!(main.source, Source::Gauge(_))
        && case.bytes <= main.bytes;
    // What is merely undecided beside a leak at the same place is more of the same.
    let is_plain_leak = |case: &Case| matches!(case.cause, Some(Cause::Leak | Cause::MappingLeak));
    let is_like = case.cause == main.cause
        || is_plain_leak(case) && is_plain_leak(main)
        || case.cause.is_none() && main.verdict() == Verdict::Leak && case.bytes <= main.bytes;
    is_shadow || is_like && is_open(case) == is_open(main) && share_a_cause(main, case, stacks)
}

/// A library's table may be anybody's, and one at a line of the user's is the likely holder.
fn own_container(case: &Case, stacks: &Stacks) -> Option<Share> {
    case.container.filter(|share| {
        stacks.path(share.stack).first().is_some_and(|line| stacks.frame(*line).code == Code::Own)
    })
}

fn absorb(main: &mut Case, other: Case, stacks: &Stacks) {
    let is_same_memory =
        matches!(other.source, Source::Gauge(_)) && other.source != main.source && !main.source.is_count();
    if is_same_memory {
        return;
    }
    main.container =
        main.container.into_iter().chain(own_container(&other, stacks)).max_by_key(|share| share.bytes);
    if main.source.is_on_a_gpu() != other.source.is_on_a_gpu() {
        return;
    }
    main.late_bytes =
        main.late_bytes.or(other.late_bytes).map(|_| (main.steady_bytes() + other.steady_bytes()) as u64);
    main.bytes += other.bytes;
    main.level += other.level;
    main.blocks += if main.source.is_count() == other.source.is_count() { other.blocks } else { 0 };
    if main.shares.is_empty() && other.is_of_a_thread {
        (main.first_call, main.phase) = (other.first_call, other.phase);
    }
    if main.kept.len() == other.kept.len() && main.source == other.source {
        main.kept.iter_mut().zip(&other.kept).for_each(|(own, other)| *own += other);
    }
    main.shares.extend(other.shares);
    main.processes.extend(
        other.processes.into_iter().filter(|process| !main.processes.contains(process)).collect::<Vec<_>>(),
    );
}

/// Merges the cases of one trial. A list of pointers grows too little to count, so it is sought among the `below_tolerance`.
pub(super) fn within_trial(mut cases: Vec<Case>, below_tolerance: &[Case], stacks: &Stacks) -> Vec<Case> {
    // Threads that end and are never joined leave the count flat, and their memory behind.
    if !cases.iter().any(is_leaked_threads)
        && let Some(unjoined) =
            cases.iter_mut().find(|case| case.is_of_a_thread && case.verdict() == Verdict::Leak)
    {
        (unjoined.source, unjoined.cause) = (Source::Gauge(Quantity::Threads), Some(Cause::ResourceLeak));
        unjoined.object = Some("threads that have ended and were never joined".into());
    }
    // A GPU's total comes after the blocks that may explain it.
    let is_gpu_total = |case: &Case| case.source == Source::Gauge(Quantity::Device);
    cases.sort_by_key(|case| {
        Reverse((is_leaked_threads(case), case.verdict(), !is_gpu_total(case), case.bytes))
    });
    let mut merged: Vec<Case> = Vec::new();
    for case in cases {
        match merged.iter_mut().find(|main| belongs_to(&case, main, stacks)) {
            Some(main) => absorb(main, case, stacks),
            None => merged.push(case),
        }
    }
    for main in
        merged.iter_mut().filter(|main| main.direction != Direction::Level && main.container.is_none())
    {
        let beside = below_tolerance.iter().filter(|case| share_a_cause(main, case, stacks));
        main.container =
            beside.filter_map(|case| own_container(case, stacks)).max_by_key(|share| share.bytes);
    }
    merged
}

/// Adds the cases of one trial to the findings of those before it.
pub(super) fn across_trials(findings: &mut Vec<Case>, mut cases: Vec<Case>, stacks: &Stacks) {
    cases.retain(|case| !findings.iter().any(|known| is_told_by(case, known, stacks)));
    // A later workload may settle what an earlier one left open.
    let is_open =
        |known: &Case| known.direction != Direction::Level && known.experiment != Experiment::Survey;
    findings.retain(|known| !is_open(known) || !cases.iter().any(|case| is_told_by(known, case, stacks)));
    for case in cases {
        let is_at_same_line = |known: &&mut Case| {
            let lines = [known, &case].map(|case| path(case, stacks).first().copied());
            known.workload != case.workload
                && known.cause == case.cause
                && lines[0].is_some()
                && lines[0] == lines[1]
        };
        match findings
            .iter_mut()
            .filter(|known| known.verdict() == Verdict::Leak && case.verdict() == Verdict::Leak)
            .find(is_at_same_line)
        {
            // Its rate is of another load, so only its paths are added.
            Some(known) => known.shares.extend(case.shares),
            None => findings.push(case),
        }
    }
}

/// Cases are matched by their whole paths, since anything may be allocated through the same innermost function.
fn is_same_growth(case: &Case, other: &Case, stacks: &Stacks) -> bool {
    if case.shares.is_empty() || other.shares.is_empty() || case.source.is_count() {
        return case.source == other.source
            && (case.source != Source::Gauge(Quantity::MappedFile) || case.object == other.object);
    }
    let known = BTreeSet::from_iter(other.shares.iter().map(|share| stacks.path(share.stack)));
    let shared: u64 = case
        .shares
        .iter()
        .filter(|share| known.contains(&stacks.path(share.stack)))
        .map(|share| share.bytes)
        .sum();
    shared > 0 && case.bytes.saturating_sub(shared) * DWARFED <= shared
}

/// Whether another workload has already told all that `case` could.
fn is_told_by(case: &Case, other: &Case, stacks: &Stacks) -> bool {
    let follows_new_inputs = case.rises_on_repeats == Some(false);
    let is_no_news = match (other.verdict(), case.direction) {
        (Verdict::Leak, _) => true,
        (Verdict::Inconclusive, _) => other.under_cap.is_some() && follows_new_inputs,
        (Verdict::Clean, Direction::Level) => case.source == other.source,
        // A cache that is known to level off may be seen filling again, more slowly.
        (Verdict::Clean, direction) => {
            let is_within_it =
                case.source == other.source && !case.shares.is_empty() && case.level <= other.level;
            is_within_it && (direction == Direction::Undecided || follows_new_inputs)
        }
    };
    is_no_news && is_same_growth(case, other, stacks)
}
