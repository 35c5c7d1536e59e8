//! What one trial shows, process by process: its cases, its reasons and its sensitivity.

use super::candidates::{self, Candidate, Source, Tolerance};
use super::cases::{Case, Context};
use super::cause::Cause;
use super::trend::{Direction, Trend};
use super::window::{self, Part};
use crate::evidence::{InconclusiveReason, Quantity, Record, Runtime, Stacks, Trial, Unit};
use crate::thresholds::{
    BRIEF_PROCESS, COLLECTED_TOLERANCE, IDLE_ALLOCATIONS, LEAST_COLLECTIONS, NOTABLE, NOTABLE_RETENTION,
    PAGE_TOLERANCE, WIDEST_TOLERANCE,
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
pub(super) struct Outcome {
    pub cases: Vec<Case>,
    pub reasons: Vec<InconclusiveReason>,
    pub sensitivity: Option<Sensitivity>,
}

/// `tolerance` is the user's, if there is one.
pub(super) fn examine(trial: &Trial, stacks: &Stacks, tolerance: Option<u64>) -> Outcome {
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

        let (process, mut judged) = (Process { trial, record, stacks, tolerance }, None::<Sensitivity>);
        let parts = window::parts(record);
        outcome
            .cases
            .extend(window::last_stretch(record, &parts).iter().flat_map(|last| process.cut_short(last)));
        for part in parts {
            let (cases, sensitivity) = process.examine(&part);
            outcome
                .cases
                .extend(cases.into_iter().filter(|case| !is_launcher || case.direction != Direction::Level));
            if part.is_decisive && (part.by_work.is_some() || !is_busiest) {
                outcome.reasons.extend(process.noise_reason(&part, sensitivity));
                let is_uncollected = record.gauge(Quantity::Survivors).is_some()
                    && part.for_gauges().collections()[0] < LEAST_COLLECTIONS;
                outcome.reasons.extend(is_uncollected.then_some(InconclusiveReason::FewCollections));
                outcome.cases.extend(
                    retention(&process.context(&part, part.for_gauges())).filter(|_| judged.is_none()),
                );
                judged = judged.into_iter().chain([sensitivity]).reduce(Sensitivity::coarser);
            }
        }
        (if is_launcher { &mut of_launchers } else { &mut of_workers }).extend(judged);
        if judged.is_none() && !is_launcher && (!is_brief || is_busiest) {
            outcome.reasons.push(match window::marks(record).0.len() {
                0 => InconclusiveReason::NoSteadyPart(record.process.clone()),
                marks => InconclusiveReason::FewMarks(marks),
            });
        }
    }
    // Pages that rise steadily in several workers count together.
    let is_spread = |case: &Case| {
        case.is_below_tolerance
            && case.direction == Direction::Rising
            && case.source == Source::Gauge(Quantity::Resident)
    };
    let widest = trial.records.iter().map(|record| Tolerance::of(record, tolerance).pages).max().unwrap_or(0);
    if outcome.cases.iter().filter(|case| is_spread(case)).map(|case| case.steady_bytes()).sum::<f64>()
        > widest as f64
    {
        outcome
            .cases
            .iter_mut()
            .filter(|case| is_spread(case))
            .for_each(|case| case.is_below_tolerance = false);
    }
    // A launcher is not traced, which says nothing of how well the blocks of its children are seen.
    let blocks_of_children = |launcher: Sensitivity| Sensitivity { blocks: 0.0, ..launcher };
    outcome.sensitivity = match of_workers.is_empty() {
        true => of_launchers.into_iter().reduce(Sensitivity::coarser),
        false => of_workers
            .into_iter()
            .reduce(Sensitivity::beside)
            .into_iter()
            .chain(of_launchers.into_iter().map(blocks_of_children))
            .reduce(Sensitivity::coarser),
    };
    if outcome.sensitivity.is_none() && outcome.reasons.is_empty() {
        outcome.reasons.push(InconclusiveReason::NoSteadyPart(None));
    }
    outcome
}

struct Process<'a> {
    trial: &'a Trial,
    record: &'a Record,
    stacks: &'a Stacks,
    tolerance: Option<u64>,
}

impl Process<'_> {
    fn context<'s>(&'s self, part: &Part, window: &'s window::Window) -> Context<'s> {
        let Self { trial: &Trial { workload, experiment, .. }, record, stacks, tolerance } = *self;
        Context {
            record,
            window,
            unit: part.unit,
            workload,
            experiment,
            tolerance: Tolerance::of(record, tolerance),
            stacks,
        }
    }

    fn examine(&self, part: &Part) -> (Vec<Case>, Sensitivity) {
        let (of_sites, of_gauges) =
            (self.context(part, part.for_sites()), self.context(part, part.for_gauges()));
        let sites = candidates::sites(self.record, part.for_sites(), self.stacks);
        let mut gauges = candidates::gauges(self.record, part);

        let is_memory = |candidate: &&Candidate| {
            !candidate.source.is_count() && candidate.source != Source::Gauge(Quantity::MappedFile)
        };
        let hides_blocks = |candidate: &&Candidate| {
            !self.record.sees_heap || !candidate.source.is_of_pages() && !candidate.trend.sees_survivors
        };
        let (memory, tolerance) = (sites.iter().chain(&gauges).filter(is_memory), of_sites.tolerance);
        let most_hidden = |most: f64, candidate: &Candidate| most.max(candidate.trend.hidden);
        let least = |tolerance: u64| tolerance.max(self.room_in_collected_heap(part)) as f64;
        let sensitivity = Sensitivity {
            unit: part.unit,
            tolerance,
            blocks: memory.clone().filter(hides_blocks).fold(least(tolerance.blocks), most_hidden)
                / part.for_sites().span(part.unit),
            anything: memory.fold(least(tolerance.pages), most_hidden) / part.for_gauges().span(part.unit),
        };

        let pool =
            gauges.extract_if(.., |candidate| candidate.source == Source::Gauge(Quantity::KvBlocks)).next();
        let mut cases = Vec::from_iter(pool.and_then(|pool| lost_kv_blocks(&of_gauges, pool)));
        cases.extend(of_sites.cases(sites).into_iter().chain(of_gauges.cases(gauges)));
        if !part.is_decisive {
            cases.retain(|case| case.direction == Direction::Rising && !case.is_below_tolerance);
            cases.iter_mut().for_each(|case| case.is_of_an_earlier_phase = true);
        }
        (cases, sensitivity)
    }

    /// What was rising steadily, and by much, in a stretch that is too short to judge.
    fn cut_short(&self, part: &Part) -> Vec<Case> {
        let context = self.context(part, part.for_sites());
        let mut cases = context.cases(candidates::sites(self.record, part.for_sites(), self.stacks));
        cases.retain(|case| {
            case.direction == Direction::Rising && case.bytes.min(case.level) > context.tolerance.pages
        });
        cases
            .into_iter()
            .map(|case| Case { direction: Direction::Undecided, is_cut_short: true, ..case })
            .collect()
    }

    /// A collector may put what is leaked in any page that was in memory when the part began.
    fn room_in_collected_heap(&self, part: &Part) -> u64 {
        let resident =
            self.record.gauge(Quantity::Resident).filter(|_| self.record.runtime == Runtime::Collected);
        match self.record.gauge(Quantity::Survivors) {
            Some(_) => 0,
            None => resident.map_or(0, |resident| resident.values[part.for_gauges().indices[0]] as u64),
        }
    }

    /// Swings widen the default tolerance only so far, and the user's not at all.
    fn noise_reason(&self, part: &Part, sensitivity: Sensitivity) -> Option<InconclusiveReason> {
        let hidden = (sensitivity.blocks * part.for_sites().span(part.unit)) as u64;
        let peak = Some(self.record.peak_bytes()).filter(|peak| *peak > 0)?;
        let widest = ((WIDEST_TOLERANCE * peak as f64) as u64).max(NOTABLE * sensitivity.tolerance.blocks);
        let (widest, room) = (self.tolerance.unwrap_or(widest), self.room_in_collected_heap(part));
        let is_too_roomy = room > widest.max(NOTABLE * COLLECTED_TOLERANCE);
        let is_too_noisy = hidden > widest.max(room);
        let noise = InconclusiveReason::Noise {
            bytes: hidden,
            workload: self.trial.workload,
            experiment: self.trial.experiment,
        };
        is_too_roomy.then_some(InconclusiveReason::CollectedHeap(room)).or(is_too_noisy.then_some(noise))
    }
}

/// With no request left, any block that is still taken is lost.
fn lost_kv_blocks(context: &Context, pool: Candidate) -> Option<Case> {
    let (gauge, bytes) = (pool.gauge?, pool.level as u64);
    let requests = context.window.readings.last()?.count(Unit::Request);
    let first = gauge
        .values
        .iter()
        .position(|value| *value > 0)
        .map(|index| context.record.readings[index].work.steps);
    (bytes > 0).then(|| Case {
        cause: Some(Cause::KvLeak),
        bytes,
        blocks: bytes / gauge.block_bytes.max(1),
        per: (Unit::Request, requests),
        span: (Unit::Request, requests),
        first_call: first,
        ..context.case(std::slice::from_ref(&pool), Direction::Rising)
    })
}

fn retention(context: &Context) -> Option<Case> {
    let retention = context.record.retention;
    let least = match retention.purged_bytes {
        Some(_) => PAGE_TOLERANCE,
        None => {
            (NOTABLE * PAGE_TOLERANCE).max((NOTABLE_RETENTION * context.record.peak_bytes() as f64) as u64)
        }
    };
    let candidate = Candidate {
        source: Source::Gauge(Quantity::Heap),
        stack: None,
        site: None,
        gauge: None,
        trend: Trend::default(),
        kept: vec![retention.bytes as f64; context.window.len()],
        blocks: 0.0,
        level: retention.bytes as f64,
        evicts: false,
        follows_largest_call: false,
        is_freed: false,
    };
    (retention.bytes > least).then(|| Case {
        cause: Some(Cause::AllocatorRetention),
        purged_bytes: retention.purged_bytes,
        kept: Vec::new(),
        ..context.case(&[candidate], Direction::Level)
    })
}
