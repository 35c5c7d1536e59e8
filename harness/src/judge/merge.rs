//! Making one finding of the cases that have one cause.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::candidates::Source;
use super::cases::Case;
use super::cause::{Cause, Rule, Verdict};
use super::structure;
use super::trend::Direction;
use crate::evidence::{Code, Experiment, FrameId, Quantity, Site, Stacks};
use crate::thresholds::{DWARFED, GPU_ROUNDING, GPU_SEGMENT_BYTES, PAGE_TOLERANCE, THREAD_RECORD_BYTES};

fn path(case: &Case, stacks: &Stacks) -> Vec<FrameId> {
    case.stack().map(|stack| stacks.path(stack)).unwrap_or_default()
}

/// Whether `case` has the holder of `main`, or one inside an entry of that. A cap says nothing of what grows inside an entry.
fn is_within_holder(case: &Case, main: &Case) -> bool {
    case.holder.zip(main.holder).is_some_and(|(own, outer)| {
        let is_inside =
            own.steps.starts_with(&outer.steps) && !outer.lengths.is_empty() && case.bytes <= main.bytes;
        // Some of a holder's entries may have a few pages that were mapped for them.
        let is_a_detail = case.source == Source::Mapping
            && case.verdict() == main.verdict()
            && case.bytes * DWARFED <= main.bytes;
        (own.steps == outer.steps && own.cap == outer.cap || is_inside)
            && (case.verdict() < main.verdict() || case.cause == main.cause || is_a_detail)
    })
}

/// Whether `small` is part of what makes `large` grow, going by where their calls part. Two containers of the user's
/// are two things to mend, wherever their entries are made, and two caches each have their own cap.
fn share_a_cause(large: &Case, small: &Case, stacks: &Stacks) -> bool {
    let is_own_container =
        |case: &Case| case.holder.is_some_and(|holder| holder.is_own && !holder.lengths.is_empty());
    let has_cap = |case: &Case| case.holder.is_some_and(|holder| holder.cap.is_some());
    if is_own_container(large) && is_own_container(small) || has_cap(large) && has_cap(small) {
        return false;
    }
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

fn is_of_a_thread(case: &Case) -> bool {
    case.sites.first().is_some_and(|site| site.is_of_a_thread)
}

fn is_leaked_threads(case: &Case) -> bool {
    case.source == Source::Gauge(Quantity::Threads) && case.verdict() == Verdict::Leak
}

/// Blocks on a GPU come with small records on the host, and the GPU's total shows them a second time.
fn belongs_to_gpu_blocks(case: &Case, main: &Case, stacks: &Stacks) -> bool {
    let is_no_worse = case.verdict() <= main.verdict();
    let is_alike = case.is_open() == main.is_open();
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
    // Garbage is made on the same lines as what is kept.
    if [case.rule, main.rule].contains(&Rule::NeverCollected) {
        return case.rule == main.rule;
    }
    if is_leaked_threads(main) && case.is_open() {
        // A thread's stack, its name, or the closure that it runs.
        let is_one_for_each = case.blocks == main.blocks && case.bytes <= THREAD_RECORD_BYTES * case.blocks;
        // What is made on the line that starts them, or by each before it reaches the user's code.
        let line = case.stack().and_then(|stack| stacks.line(stack));
        let is_starter =
            case.record.sites.iter().any(|site| site.is_of_a_thread && stacks.line(site.stack) == line);
        let is_runtimes = line.is_some_and(|line| stacks.frame(line).code != Code::Own)
            && case.blocks.is_multiple_of(main.blocks);
        return is_of_a_thread(case)
            || is_starter
            || is_runtimes
            || is_one_for_each
            || matches!(case.source, Source::Gauge(AddressSpace | Unexplained));
    }
    if main.source.is_on_a_gpu() || case.source.is_on_a_gpu() {
        return belongs_to_gpu_blocks(case, main, stacks);
    }
    // An allocator's overhead grows with a leak, and so do the pages of a leaked buffer.
    let is_shadow = matches!(case.source, Source::Gauge(Unexplained | Touched | Resident | AddressSpace))
        && case.is_open()
        && main.verdict() == Verdict::Leak
        && case.processes.iter().all(|process| main.processes.contains(process))
        && !matches!(main.source, Source::Gauge(_))
        && case.bytes <= main.bytes;
    // A collector's pages, and its own tables, grow with the objects that it keeps.
    let is_the_collectors = main.source == Source::Sampled
        && matches!(case.source, Source::Heap | Source::Gauge(Quantity::Arena | Unexplained))
        && (case.source != Source::Heap || case.bytes * DWARFED <= main.bytes)
        && main.verdict() == Verdict::Leak
        && case.processes == main.processes;
    // What is merely undecided beside a leak at the same place is more of the same.
    let is_plain_leak = |case: &Case| matches!(case.cause, Some(Cause::Leak | Cause::MappingLeak));
    let is_like = case.cause == main.cause
        || is_plain_leak(case) && is_plain_leak(main)
        || case.cause.is_none() && main.verdict() == Verdict::Leak && case.bytes <= main.bytes;
    is_shadow
        || is_the_collectors
        || is_like && case.is_open() == main.is_open() && share_a_cause(main, case, stacks)
}

fn absorb<'a>(main: &mut Case<'a>, other: Case<'a>) {
    main.numbers.extend(other.numbers);
    let is_same_memory =
        matches!(other.source, Source::Gauge(_)) && other.source != main.source && !main.source.is_count();
    if is_same_memory || main.source.is_on_a_gpu() != other.source.is_on_a_gpu() {
        return;
    }
    main.steady_bytes += if main.direction == Direction::Level || other.direction != Direction::Level {
        other.steady_bytes
    } else {
        0.0
    };
    main.bytes += other.bytes;
    main.level += other.level;
    main.blocks += if main.source.is_count() == other.source.is_count() { other.blocks } else { 0 };
    if main.shares.is_empty() && other.sites.first().is_some_and(|site| site.is_of_a_thread) {
        (main.timing.first_call, main.timing.phase) = (other.timing.first_call, other.timing.phase);
    }
    if main.kept.len() == other.kept.len() && main.source == other.source {
        main.kept.iter_mut().zip(&other.kept).for_each(|(own, other)| *own += other);
    }
    main.shares.extend(other.shares);
    main.sites.extend(other.sites);
    let new = Vec::from_iter(other.processes.into_iter().filter(|process| !main.processes.contains(process)));
    main.processes.extend(new);
}

/// Whether `case` is the little that a library keeps for each new shape of input, going by an `arena` beside it that has
/// grown without leaking. That shows that the shapes vary, so only a longer run can tell whether they run out.
fn goes_with_new_shapes(case: &Case, arena: &Case, stacks: &Stacks) -> bool {
    let may_settle = |site: &&Site| site.holding.is_none() || structure::may_be_settling(case.record, site);
    arena.source == Source::Gauge(Quantity::Arena)
        && arena.verdict() != Verdict::Leak
        && (case.source, case.rule, case.cause) == (Source::Heap, Rule::SteadyRise, Some(Cause::Leak))
        && case.processes == arena.processes
        && case.bytes * DWARFED <= arena.bytes
        && case.bytes <= PAGE_TOLERANCE
        && case.sites.iter().all(may_settle)
        && share_a_cause(arena, case, stacks)
}

/// Merges the cases of one trial. A list of pointers may grow too little to count, so cases below the tolerance come
/// along, and stay apart unless they have the holder of another, or are the C library's records of leaked threads.
pub(super) fn within_trial<'a>(mut cases: Vec<Case<'a>>, stacks: &Stacks) -> Vec<Case<'a>> {
    // Threads that end and are never joined leave the count flat, and their memory behind.
    if !cases.iter().any(is_leaked_threads)
        && let Some(unjoined) =
            cases.iter_mut().find(|case| is_of_a_thread(case) && case.verdict() == Verdict::Leak)
    {
        (unjoined.source, unjoined.cause) = (Source::Gauge(Quantity::Threads), Some(Cause::ResourceLeak));
        unjoined.object = Some("threads that have ended and were never joined".into());
    }
    for index in 0..cases.len() {
        if cases.iter().any(|arena| goes_with_new_shapes(&cases[index], arena, stacks)) {
            cases[index] = cases[index].clone().ruled(Rule::Unsteady, Direction::Undecided, None);
        }
    }
    // A GPU's total, or a collector's, comes after the blocks that may explain it.
    let is_a_total = |case: &Case| {
        case.source == Source::Gauge(Quantity::Device)
            || case.record.is_heap_sampled && case.source.is_of_pages()
    };
    cases.sort_by_key(|case| {
        Reverse((is_leaked_threads(case), case.verdict(), !is_a_total(case), case.bytes))
    });
    let mut merged: Vec<Case> = Vec::new();
    for case in cases {
        let belongs = |main: &&mut Case| match case.rule {
            _ if main.rule == Rule::BelowTolerance => false,
            Rule::BelowTolerance => {
                main.is_open() && is_within_holder(&case, main)
                    || is_leaked_threads(main) && is_of_a_thread(&case)
            }
            _ => is_within_holder(&case, main) || belongs_to(&case, main, stacks),
        };
        match merged.iter_mut().find(belongs) {
            Some(main) => absorb(main, case),
            None => merged.push(case),
        }
    }
    merged
}

/// Adds the cases of one trial to the findings of those before it.
pub(super) fn across_trials<'a>(findings: &mut Vec<Case<'a>>, mut cases: Vec<Case<'a>>, stacks: &Stacks) {
    cases.retain(|case| !findings.iter().any(|known| is_told_by(case, known, stacks)));
    // A later workload may settle what an earlier one left open.
    let is_open = |known: &Case| known.is_open() && known.trial.experiment != Experiment::Survey;
    findings.retain(|known| !is_open(known) || !cases.iter().any(|case| is_told_by(known, case, stacks)));
    for case in cases {
        let is_at_same_line = |known: &&mut Case| {
            let lines = [known, &case].map(|case| path(case, stacks).first().copied());
            known.trial.workload != case.trial.workload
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
