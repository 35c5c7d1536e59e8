//! What one trial shows, process by process: its cases, its balances and its sensitivity.

use super::balance::{self, Balance};
use super::candidates::{self, Candidate, Source, Tolerance};
use super::cases::{Case, Context, Settings};
use super::cause::Rule;
use super::phases::{MainPhase, Timeline};
use super::trend::Direction;
use super::window::{self, Window, Windows};
use super::{audit, controls, sensed, structure};
use crate::evidence::{Evidence, Experiment, InconclusiveReason, Quantity, Record, Runtime, Trial, Unit};
use crate::thresholds::{
    BRIEF_PROCESS, COLLECTED_TOLERANCE, IDLE_ALLOCATIONS, LEAST_COLLECTIONS, MANY_STEPS, NOTABLE, OUTLIVED,
    SMALLEST_PHASE, WIDEST_TOLERANCE,
};

/// The steady leak that would just have shown.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Sensitivity {
    pub unit: Unit,
    pub tolerance: Tolerance,
    /// Bytes for each unit, in blocks on the heap that are never freed.
    pub blocks: f64,
    /// The same for anything else: pages outside the heap, or a buffer that grows among others that swing.
    pub anything: f64,
}

impl Sensitivity {
    /// A leak may be spread over all the workers.
    fn beside(self, other: Self) -> Self {
        let coarser = self.coarser(other);
        if self.unit == other.unit {
            Self { blocks: self.blocks + other.blocks, anything: self.anything + other.anything, ..coarser }
        } else {
            coarser
        }
    }

    /// Of several phases, or a launcher and its workers, the one that says least counts.
    fn coarser(self, other: Self) -> Self {
        Self {
            anything: self.anything.max(other.anything),
            ..if other.blocks > self.blocks { other } else { self }
        }
    }
}

#[derive(Default)]
pub(super) struct Outcome<'a> {
    pub cases: Vec<Case<'a>>,
    pub balances: Vec<Balance<'a>>,
    pub reasons: Vec<InconclusiveReason>,
    pub sensitivity: Option<Sensitivity>,
}

pub(super) fn examine<'a>(evidence: &'a Evidence, trial: &'a Trial, settings: Settings) -> Outcome<'a> {
    let most_allocations = trial.records.iter().map(|record| record.allocations).max().unwrap_or(0);
    let longest = trial.records.iter().map(|record| record.seconds).fold(0.0, f64::max);
    let (mut outcome, mut of_workers, mut of_launchers) = (Outcome::default(), Vec::new(), Vec::new());
    for record in &trial.records {
        outcome.reasons.extend((record.dropped > 0).then_some(InconclusiveReason::Dropped(record.dropped)));
        outcome.reasons.extend(record.no_table.clone().map(InconclusiveReason::NoTable));
        outcome.reasons.extend(record.unread_gpu.clone().map(InconclusiveReason::UnreadGpu));
        let is_busiest = record.allocations == most_allocations && record.allocations > IDLE_ALLOCATIONS;
        let is_brief = record.seconds < BRIEF_PROCESS * longest;
        // What a helper kept was given back when it ended.
        if is_brief && record.has_ended_early && !is_busiest && !record.is_paused {
            continue;
        }
        let has_children = record
            .gauge(Quantity::Children)
            .is_some_and(|children| children.values.iter().any(|count| *count > 0));
        let is_launcher =
            record.is_launcher || !record.sees_heap && has_children && most_allocations > IDLE_ALLOCATIONS;

        let sensitivity = outcome.examine_process(evidence, trial, record, settings);
        (if is_launcher { &mut of_launchers } else { &mut of_workers }).extend(sensitivity);
        if sensitivity.is_none() && !is_launcher && (!is_brief || is_busiest) {
            outcome.reasons.push(match window::marks(record).0.len() {
                0 => InconclusiveReason::NoSteadyPart(record.process.clone()),
                marks => InconclusiveReason::FewMarks(marks),
            });
        }
    }
    // Pages that rise steadily in several workers count together.
    let is_spread = |case: &&mut Case| {
        case.rule == Rule::BelowTolerance
            && case.direction == Direction::Rising
            && case.source == Source::Gauge(Quantity::Resident)
    };
    let spread = Vec::from_iter(outcome.cases.iter_mut().filter(is_spread));
    let widest = trial.records.iter().map(|record| Tolerance::of(record, settings.tolerance).pages).max();
    if Some(spread.iter().map(|case| case.steady_bytes as u64).sum()) > widest {
        spread.into_iter().for_each(|case| case.rule = Rule::SteadyRise);
    }
    for (number, case) in outcome.cases.iter_mut().enumerate() {
        case.numbers = vec![number];
        controls::name(case, evidence);
    }
    // A launcher is not traced, which says nothing of how well the blocks of its children are seen.
    let workers = of_workers.into_iter().reduce(Sensitivity::beside);
    let launchers = of_launchers
        .into_iter()
        .map(|own| Sensitivity { blocks: if workers.is_some() { 0.0 } else { own.blocks }, ..own });
    outcome.sensitivity = workers.into_iter().chain(launchers).reduce(Sensitivity::coarser);
    if outcome.sensitivity.is_none() && outcome.reasons.is_empty() {
        outcome.reasons.push(InconclusiveReason::NoSteadyPart(None));
    }
    outcome
}

impl<'a> Outcome<'a> {
    /// `None` if it has no main work to judge.
    fn examine_process(
        &mut self,
        evidence: &'a Evidence,
        trial: &'a Trial,
        record: &'a Record,
        settings: Settings,
    ) -> Option<Sensitivity> {
        let window = &Window::new(record, (0..record.readings.len()).collect(), |reading| reading.seconds)?;
        let (timeline, first) = (Timeline::of(record, &evidence.stacks), self.cases.len());
        let (tolerance, leaders) = (Tolerance::of(record, settings.tolerance), &structure::leaders(record));
        let whole = Context {
            evidence,
            trial,
            record,
            settings,
            tolerance,
            leaders,
            window,
            unit: Unit::Second,
            end: timeline.end,
        };
        let of_phases = Vec::from_iter(timeline.main.iter().map(|phase| self.examine_phase(whole, phase)));
        self.cases.extend(sensed::cases(&whole, !of_phases.is_empty()));
        let balance = balance::draw_up(&whole, &timeline, &mut self.cases, first);
        self.reasons.extend(audit::discrepancy(&balance).map(InconclusiveReason::Unbalanced));
        self.balances.push(balance);
        of_phases.into_iter().reduce(Sensitivity::coarser)
    }

    fn examine_phase(
        &mut self,
        whole: Context<'a, '_>,
        MainPhase { windows, rival, .. }: &MainPhase,
    ) -> Sensitivity {
        let (record, stacks, unit) = (whole.record, &whole.evidence.stacks, windows.unit);
        let [of_sites, of_gauges] =
            [windows.for_sites(), windows.for_gauges()].map(|window| Context { window, unit, ..whole });
        let (sites, mut gauges) =
            (candidates::sites(record, windows, stacks), candidates::gauges(record, windows));
        let [mut hidden_blocks, hidden] = hidden_growth(&whole, windows, sites.iter().chain(&gauges));

        let pool =
            gauges.extract_if(.., |candidate| candidate.source == Source::Gauge(Quantity::KvBlocks)).next();
        self.cases.extend(pool.and_then(|pool| sensed::lost_kv_blocks(&of_gauges, pool)));
        let mut dismissed = 0.0;
        for case in of_sites.cases(sites).into_iter().chain(of_gauges.cases(gauges)) {
            // One long call of a library's, such as loading a model, rises as steadily as a loop of the user's does.
            let is_own_loop = case.stack().is_some_and(|stack| stacks.is_of_own_line(stack));
            let is_rivalled = *rival > if is_own_loop { 1.0 / OUTLIVED } else { SMALLEST_PHASE };
            let is_lost = case.sites.first().is_some_and(|site| site.is_lost())
                && !case.evicts
                && case.blocks >= MANY_STEPS as u64;
            dismissed += if case.rule == Rule::BelowTolerance && !case.sites.is_empty() {
                case.steady_bytes
            } else {
                0.0
            };
            if case.rule == Rule::Cap
                && structure::is_cap_in_doubt(&case.sites, of_sites.window, whole.tolerance.blocks)
            {
                self.reasons.push(InconclusiveReason::CapSeenTooLate);
            }
            self.cases.push(match case.rule {
                Rule::Plateau | Rule::Unsteady
                    if is_lost && whole.trial.experiment == Experiment::Observed =>
                {
                    // The loop may have begun before the window.
                    let cohorts = case.sites.iter().flat_map(|site| &site.cohorts);
                    let lost = cohorts.filter(|cohort| cohort.is_live_at(whole.end));
                    let (bytes, blocks) =
                        lost.fold((0, 0), |sum, cohort| (sum.0 + cohort.bytes, sum.1 + cohort.blocks));
                    Case { rule: Rule::LostInALoop, cause: Some(case.source.leak()), bytes, blocks, ..case }
                }
                Rule::SteadyRise if is_rivalled && !is_lost => {
                    case.ruled(Rule::RivalPhase, Direction::Undecided, None)
                }
                _ => case,
            });
        }
        if dismissed > whole.tolerance.blocks as f64 && whole.settings.tolerance.is_none() {
            hidden_blocks = hidden_blocks.max(dismissed.min(structure::allowance(record)));
        }
        let is_uncollected = record.gauge(Quantity::Survivors).is_some()
            && windows.for_gauges().collections()[0] < LEAST_COLLECTIONS;
        self.reasons.extend(is_uncollected.then_some(InconclusiveReason::FewCollections));
        self.reasons.extend(noise_reason(&whole, windows, hidden_blocks as u64));
        let [blocks, anything] =
            [hidden_blocks / of_sites.window.span(unit), hidden / of_gauges.window.span(unit)];
        Sensitivity { unit, tolerance: whole.tolerance, blocks, anything }
    }
}

/// The growth over a phase that could go unseen: in blocks that are never freed, and in anything.
fn hidden_growth<'c>(
    context: &Context,
    windows: &Windows,
    candidates: impl Iterator<Item = &'c Candidate<'c>> + Clone,
) -> [f64; 2] {
    let Context { record, tolerance, .. } = *context;
    let memory = candidates.filter(|candidate| {
        !candidate.source.is_count() && candidate.source != Source::Gauge(Quantity::MappedFile)
    });
    let hides_blocks = |candidate: &&Candidate| {
        !record.sees_heap || !candidate.source.is_of_pages() && !candidate.trend.sees_survivors
    };
    let most = |most: f64, candidate: &Candidate| most.max(candidate.trend.hidden);
    let least = |tolerance: u64| tolerance.max(room_in_collected_heap(record, windows)) as f64;
    [
        memory.clone().filter(hides_blocks).fold(least(tolerance.blocks), most),
        memory.fold(least(tolerance.pages), most),
    ]
}

/// A collector may put what is leaked in any page that was in memory when the phase began.
fn room_in_collected_heap(record: &Record, windows: &Windows) -> u64 {
    let is_unseen = record.runtime == Runtime::Collected
        && !record.is_heap_sampled
        && record.gauge(Quantity::Survivors).is_none();
    let resident = record.gauge(Quantity::Resident).filter(|_| is_unseen);
    resident.map_or(0, |resident| resident.values[windows.for_gauges().indices[0]] as u64)
}

/// Swings widen the default tolerance only so far, and the user's not at all.
fn noise_reason(context: &Context, windows: &Windows, hidden: u64) -> Option<InconclusiveReason> {
    let Context { record, trial, .. } = *context;
    let peak = Some(record.peak_bytes()).filter(|peak| *peak > 0)?;
    let widest = ((WIDEST_TOLERANCE * peak as f64) as u64).max(NOTABLE * context.tolerance.blocks);
    let (widest, room) =
        (context.settings.tolerance.unwrap_or(widest), room_in_collected_heap(record, windows));
    let is_too_roomy = room > widest.max(NOTABLE * COLLECTED_TOLERANCE);
    let noise =
        InconclusiveReason::Noise { bytes: hidden, workload: trial.workload, experiment: trial.experiment };
    is_too_roomy
        .then_some(InconclusiveReason::CollectedHeap(room))
        .or((hidden > widest.max(room)).then_some(noise))
}
