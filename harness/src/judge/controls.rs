//! Naming a case's cause, from its direction and from what the control runs showed beside it.

use super::candidates::{self, Candidate, Source};
use super::cases::Case;
use super::cause::{Cause, Rule};
use super::trend::{self, Direction};
use super::window::{Window, Windows};
use crate::evidence::{Evidence, Experiment, Quantity, Site, Stacks, Trial, Unit};
use crate::thresholds::{DWARFED, LONGEST_WAITS, MANY_STEPS, RATE_IN_CONTROL, WARM_UP};

/// The same line or gauge in each process of a control.
fn counterparts<'a>(
    case: &Case,
    control: &'a Trial,
    stacks: &Stacks,
) -> Vec<(Window, Option<Candidate<'a>>)> {
    let place = |stack| (stacks.line(stack), stacks.allocator(stack));
    // A container's table grows by doubling, which would hide the steady rise of its entries in a short control.
    let main_shares = case.shares.iter().filter(|share| share.bytes * DWARFED >= case.shares[0].bytes);
    let places = std::collections::BTreeSet::from_iter(main_shares.map(|share| place(share.stack)));
    let counterpart = |record: &'a crate::evidence::Record| {
        let windows = Windows::of_marks(record)?;
        let candidate = match case.source {
            Source::Gauge(_) => candidates::gauges(record, &windows).into_iter().find(|candidate| {
                candidate.source == case.source
                    && candidate.stack.is_none_or(|stack| places.contains(&place(stack)))
            }),
            // Entries of a cache move between the callers that store them, so those count together.
            _ => {
                let is_alike = |site: &&Site| {
                    site.domain.gpu().is_some() == case.source.is_on_a_gpu()
                        && places.contains(&place(site.stack))
                };
                let sites = Vec::from_iter(record.sites.iter().filter(is_alike));
                (!sites.is_empty()).then(|| candidates::of_sites(&sites, windows.for_sites()))
            }
        };
        Some((windows.for_sites().clone(), candidate))
    };
    control.records.iter().filter_map(counterpart).collect()
}

/// Whether it still grew in a control. `None` while that is too short to say that it did not.
fn rises_in(case: &Case, control: &Trial, stacks: &Stacks) -> Option<bool> {
    let counterparts = counterparts(case, control, stacks);
    let requests = counterparts.iter().map(|(window, _)| window.span(Unit::Request)).reduce(f64::max)?;
    let grown = || counterparts.iter().filter_map(|(_, candidate)| candidate.as_ref());
    let (gain, share) = (grown().map(Candidate::bytes).sum::<f64>(), requests / case.span.1);
    let (steps, first_gain) = (trend::steps(&case.kept), case.kept[case.kept.len() - 1]);
    let (has_risen, needed) = match (control.experiment, case.direction) {
        (Experiment::Repeats, _) => {
            let keeps_rising = gain >= RATE_IN_CONTROL * first_gain * share;
            let needed = (LONGEST_WAITS * case.wait).min(1.0);
            let has_risen = |candidate: &Candidate| {
                let is_steady =
                    candidate.trend.direction == Direction::Rising && candidate.kept.len() > MANY_STEPS;
                keeps_rising && (is_steady || candidate.trend.is_open() && share >= needed)
                    || is_steady && share >= 1.0
            };
            // A slower rise may be a leak under a cache, or another cache filling. Only a control as long
            // as the first trial tells.
            let is_creeping = grown().any(|candidate| candidate.trend.direction == Direction::Rising);
            // The repeated prompts may be the shortest. A leak of prompts then keeps few bytes, but as many blocks, in every round.
            let keeps_blocks = |candidate: &Candidate| {
                candidate.blocks > MANY_STEPS as f64
                    && candidate.blocks >= RATE_IN_CONTROL * case.blocks as f64 * share
                    && candidate.kept.len() > 2
                    && candidate.kept.is_sorted_by(|before, after| before < after)
            };
            (
                grown().any(|candidate| has_risen(candidate) || keeps_blocks(candidate)),
                if is_creeping { 1.0 } else { needed },
            )
        }
        // A buffer may double once more for a batch that is one token larger. A cache fills by steps.
        (_, Direction::Level) => {
            let has_steps =
                grown().any(|candidate| trend::steps(&candidate.kept).len() >= steps.len().min(2));
            (
                has_steps && gain >= RATE_IN_CONTROL * first_gain,
                steps.last().map_or(0.0, |last| case.progress[*last]),
            )
        }
        (_, direction) => {
            let needed = if direction == Direction::Rising {
                (LONGEST_WAITS * case.wait).clamp(WARM_UP, 1.0)
            } else {
                1.0
            };
            (gain > 0.0 && gain >= RATE_IN_CONTROL * first_gain * share, needed)
        }
    };
    (has_risen || share >= needed).then_some(has_risen)
}

/// Fills in the controls and the cause, unless a rule has named that.
pub(super) fn name(case: &mut Case, evidence: &Evidence) {
    if case.cause.is_some() {
        return;
    }
    let control =
        |experiment| rises_in(case, evidence.trial(case.trial.workload, experiment)?, &evidence.stacks);
    let is_controlled = case.trial.experiment == Experiment::NewInputs
        && case.rule != Rule::BelowTolerance
        && !case.source.is_count()
        && !matches!(
            case.source,
            Source::Gauge(Quantity::Touched | Quantity::MappedFile | Quantity::StrayFiles)
        );
    if is_controlled {
        let repeats =
            Some(Experiment::Repeats).filter(|_| case.direction == Direction::Rising).and_then(control);
        let needs_largest = case.direction != Direction::Rising || repeats == Some(false);
        let largest = Some(Experiment::LargestFirst).filter(|_| needs_largest).and_then(control);
        case.missing_control = match () {
            _ if needs_largest => largest.is_none().then_some(Experiment::LargestFirst),
            _ => repeats.is_none().then_some(Experiment::Repeats),
        };
        (case.rises_on_repeats, case.rises_after_largest) = (repeats, largest);
    }
    case.cause = cause(case);
    if case.cause.is_some() && case.rises_on_repeats.or(case.rises_after_largest).is_some() {
        case.rule = Rule::Control;
    }
}

fn cause(case: &Case) -> Option<Cause> {
    use Quantity::{AddressSpace, MappedFile, StrayFiles, Touched, Unexplained};
    let is_mapping = matches!(case.source, Source::Mapping | Source::Gauge(AddressSpace | Unexplained));
    // A program that drives itself allows no control, so its steady growth is a leak as far as can be told.
    let repeats = case.rises_on_repeats.or((case.trial.experiment == Experiment::Observed).then_some(true));
    match (case.source, case.direction, repeats, case.rises_after_largest) {
        _ if case.rule == Rule::RivalPhase => None,
        (Source::Gauge(MappedFile), ..) => Some(Cause::PageCache),
        (Source::Gauge(Touched), Direction::Level, ..) => Some(Cause::FirstTouch),
        // A buffer that is still being touched may be an arena with a leak inside, or may yet be reused.
        (Source::Gauge(Touched | StrayFiles), ..) => None,
        (_, Direction::Rising, ..)
            if case.source.is_count() && case.trial.experiment != Experiment::Survey =>
        {
            Some(Cause::ResourceLeak)
        }
        (_, Direction::Rising, Some(true), _) | (_, Direction::Rising, _, Some(true))
            if case.source.is_on_a_gpu() =>
        {
            Some(Cause::GpuLeak)
        }
        (_, Direction::Rising, Some(true), _) | (_, Direction::Rising, _, Some(true)) if is_mapping => {
            Some(Cause::MappingLeak)
        }
        (_, Direction::Rising, Some(true), _) => Some(Cause::Leak),
        (.., Some(false)) => Some(Cause::HighWater),
        (_, Direction::Rising, Some(false), Some(true)) => Some(Cause::GrowingCache),
        (_, Direction::Level, ..) if case.rule == Rule::LargestCall => Some(Cause::HighWater),
        (_, Direction::Level, ..) => Some(Cause::BoundedCache),
        _ => None,
    }
}
