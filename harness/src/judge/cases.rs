//! Candidates that are at one line of the user's code, grouped and weighed against the tolerance.

use std::collections::BTreeMap;

use super::candidates::{Candidate, Source, Tolerance};
use super::cause::{Cause, Verdict};
use super::history::outgrown_container;
use super::trend::{self, Direction, TrendParameters};
use super::unit::{phase_of_births, unit_of_births, unit_of_phase, unit_of_readings};
use super::window::Window;
use crate::evidence::{Birth, Experiment, FrameId, Phase, Quantity, Record, StackId, Stacks, Unit};
use crate::thresholds::{
    DWARFED, MAJORITY, NOTABLE, NOTABLE_BYTES, NOTABLE_FILE_BYTES, PLATEAU, PLATEAU_WITH_EVICTION,
};

/// One stack's part in a case.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Share {
    pub stack: StackId,
    pub bytes: u64,
}

/// Something that grew, and all that is known of it.
#[derive(Debug, Clone)]
pub(crate) struct Case {
    pub source: Source,
    pub direction: Direction,
    /// `None` while the evidence does not settle it.
    pub cause: Option<Cause>,
    /// Still open, but within the tolerance.
    pub is_below_tolerance: bool,
    /// It was still rising when the program went on to a longer phase.
    pub is_of_an_earlier_phase: bool,
    /// As many blocks from before the tracer went as it kept, so it may be a full cache that replaces them.
    pub may_replace: bool,
    /// It began to rise so late that the run ended before it could be judged.
    pub is_cut_short: bool,
    pub follows_largest_call: bool,
    pub is_freed: bool,
    pub evicts: bool,
    pub is_of_a_thread: bool,
    /// What the controls showed; `None` for one that was not run, or not finished.
    pub rises_on_repeats: Option<bool>,
    pub rises_after_largest: Option<bool>,
    /// The control that would settle more.
    pub missing_control: Option<Experiment>,
    /// A declared cap that it has yet to reach, and one that it has broken.
    pub under_cap: Option<u64>,
    pub over_cap: Option<u64>,

    pub bytes: u64,
    /// What it would have kept at its late rate, if most of its bytes came early.
    pub late_bytes: Option<u64>,
    /// Blocks, mappings, threads or descriptors.
    pub blocks: u64,
    /// All that its sites held at the end.
    pub level: u64,
    /// What a purge gave back of it.
    pub purged_bytes: Option<u64>,
    /// Largest first.
    pub shares: Vec<Share>,
    /// The largest list or table that grows with it, which is likely to be what keeps the rest.
    pub container: Option<Share>,
    pub object: Option<String>,
    pub processes: Vec<String>,
    pub workload: Option<usize>,
    pub experiment: Experiment,
    pub first_call: Option<u64>,
    pub phase: Option<Phase>,
    /// What it is proportional to, and how many of those it was seen over.
    pub per: (Unit, f64),
    /// The length of the window, in its own unit and in seconds.
    pub span: (Unit, f64),
    pub seconds: f64,
    /// What it had kept at each reading, and the share of the window at each.
    pub kept: Vec<f64>,
    pub progress: Vec<f64>,
    /// The longest wait between its steps, as a share of the window.
    pub wait: f64,
}

impl Case {
    pub fn verdict(&self) -> Verdict {
        match self.cause.filter(|_| self.under_cap.is_none()) {
            _ if self.is_below_tolerance => Verdict::Clean,
            cause => cause.map_or(Verdict::Inconclusive, Cause::verdict),
        }
    }

    /// The bytes that its rate is taken from.
    pub fn steady_bytes(&self) -> f64 {
        self.late_bytes.unwrap_or(self.bytes) as f64
    }

    pub fn stack(&self) -> Option<StackId> {
        self.shares.first().map(|share| share.stack)
    }
}

/// Where the candidates of one window come from.
pub(super) struct Context<'a> {
    pub record: &'a Record,
    pub window: &'a Window,
    pub unit: Unit,
    pub workload: Option<usize>,
    pub experiment: Experiment,
    pub tolerance: Tolerance,
    pub stacks: &'a Stacks,
}

/// The line that the user should open.
pub(super) fn line(stacks: &Stacks, stack: StackId) -> Option<FrameId> {
    stacks.path(stack).first().copied()
}

fn rate(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| candidate.trend.rate).sum()
}

/// One late step has a high rate, but counts for no more than it is.
fn exceeds(open: &[Candidate], tolerance: f64) -> bool {
    rate(open) > tolerance && open.iter().map(Candidate::bytes).sum::<f64>() >= tolerance
}

impl Context<'_> {
    pub fn cases(&self, candidates: Vec<Candidate>) -> Vec<Case> {
        let mut by_source: BTreeMap<Source, BTreeMap<_, Vec<Candidate>>> = BTreeMap::new();
        for candidate in candidates {
            let line = candidate.stack.and_then(|stack| line(self.stacks, stack));
            let object = candidate.gauge.filter(|_| line.is_none()).and_then(|gauge| gauge.object.as_deref());
            by_source.entry(candidate.source).or_default().entry((line, object)).or_default().push(candidate);
        }
        by_source
            .into_iter()
            .flat_map(|(source, lines)| self.of_source(source, lines.into_values()))
            .collect()
    }

    fn of_source<'a>(&self, source: Source, lines: impl Iterator<Item = Vec<Candidate<'a>>>) -> Vec<Case> {
        let tolerance = self.tolerance.for_source(source);
        let (mut cases, mut below_tolerance) = (Vec::new(), Vec::new());
        for mut candidates in lines {
            // The page cache is no leak however it goes.
            let is_page_cache = source == Source::Gauge(Quantity::MappedFile);
            // The table of a cache that is full stopped doubling when the cache did.
            let full: f64 = candidates
                .iter()
                .filter(|candidate| candidate.evicts && !candidate.trend.is_open())
                .map(Candidate::bytes)
                .sum();
            let late = trend::index_at(&self.window.progress, 1.0 - PLATEAU_WITH_EVICTION);
            let is_its_table = |candidate: &Candidate| {
                candidate.kept[late] == candidate.bytes() && candidate.bytes() * (DWARFED as f64) < full
            };
            let is_open = |candidate: &mut Candidate| {
                candidate.trend.is_open() && !is_page_cache && !is_its_table(candidate)
            };
            let open = Vec::from_iter(candidates.extract_if(.., is_open));
            if exceeds(&open, tolerance) {
                cases.push(self.case(&open, self.direction(&open)));
            } else {
                candidates.extend(open.iter().cloned());
                below_tolerance.extend(Some(open).filter(|open| !open.is_empty()));
            }
            cases.extend(self.bounded(source, candidates));
        }
        // Growth can be spread too thinly to count at any one line.
        let all = below_tolerance.concat();
        if exceeds(&all, tolerance) && cases.iter().all(|case| case.direction == Direction::Level) {
            cases.push(self.case(&all, self.direction(&all)));
        } else {
            cases.extend(
                below_tolerance
                    .iter()
                    .map(|open| Case { is_below_tolerance: true, ..self.case(open, self.direction(open)) }),
            );
        }
        cases
    }

    /// A case for what rose and then stopped, if that is worth telling.
    fn bounded(&self, source: Source, mut candidates: Vec<Candidate>) -> Option<Case> {
        let least = match source {
            Source::Heap | Source::Mapping | Source::Gpu(_) | Source::Gauge(Quantity::SharedFiles) => {
                (NOTABLE * self.tolerance.blocks).max(NOTABLE_BYTES)
            }
            Source::Gauge(
                Quantity::Resident | Quantity::Touched | Quantity::Device | Quantity::Survivors,
            ) => self.tolerance.pages,
            Source::Gauge(Quantity::MappedFile) if self.record.is_survey() => NOTABLE_FILE_BYTES,
            Source::Gauge(Quantity::MappedFile) => self.tolerance.pages,
            Source::Gauge(_) => return None,
        };
        // What was there for the last readings alone is work in flight.
        let settled = trend::index_at(&self.window.progress, 1.0 - PLATEAU);
        candidates.retain(|candidate| {
            candidate.kept[settled] > 0.0 || candidate.follows_largest_call || candidate.evicts
        });
        let gain: f64 = candidates
            .iter()
            .map(|candidate| {
                candidate.kept[settled].max(if candidate.follows_largest_call {
                    candidate.bytes()
                } else {
                    0.0
                })
            })
            .sum();
        (gain >= least as f64 && gain > 0.0).then(|| self.case(&candidates, Direction::Level))
    }

    fn kept(&self, candidates: &[Candidate]) -> Vec<f64> {
        (0..self.window.len())
            .map(|index| candidates.iter().map(|candidate| candidate.kept[index]).sum())
            .collect()
    }

    /// Sites that each step now and then may be steady together.
    fn direction(&self, open: &[Candidate]) -> Direction {
        let rising: f64 = open
            .iter()
            .filter(|candidate| candidate.trend.direction == Direction::Rising)
            .map(|candidate| candidate.trend.rate)
            .sum();
        let are_steady_together = || {
            let last = self.window.len() - 1 - self.window.in_flight;
            let parameters = TrendParameters {
                plateau: PLATEAU,
                may_be_one_buffer: true,
                epoch_readings: 1,
                least_noise: 0.0,
            };
            // An estimate is straight by construction.
            let is_estimate = |candidate: &&Candidate| candidate.trend.is_estimate;
            let estimated: f64 = open.iter().filter(is_estimate).map(|candidate| candidate.trend.rate).sum();
            let trend =
                trend::staircase(&self.window.until(last).progress, &self.kept(open)[..=last], parameters);
            trend.direction == Direction::Rising
                && !open.iter().any(|candidate| candidate.is_freed)
                && estimated <= (1.0 - MAJORITY) * rate(open)
        };
        if rising >= MAJORITY * rate(open) || open.len() > 1 && are_steady_together() {
            Direction::Rising
        } else {
            Direction::Undecided
        }
    }

    pub fn case(&self, candidates: &[Candidate], direction: Direction) -> Case {
        // A cache that was partly full at the first reading is as large as all that it holds.
        let bytes = |candidate: &Candidate| {
            if direction == Direction::Level && candidate.evicts {
                candidate.level
            } else {
                candidate.bytes()
            }
        };
        let total = |figure: &dyn Fn(&Candidate) -> f64| candidates.iter().map(figure).sum::<f64>() as u64;
        let main =
            candidates.iter().max_by(|a, b| bytes(a).total_cmp(&bytes(b))).expect("a case has a candidate");
        let share =
            |candidate: &Candidate| Some(Share { stack: candidate.stack?, bytes: bytes(candidate) as u64 });
        let mut shares = Vec::from_iter(candidates.iter().filter_map(share));
        shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));

        let sites = candidates.iter().filter_map(|candidate| candidate.site);
        let containers = sites.filter_map(|site| {
            Some(Share { stack: site.stack, bytes: outgrown_container(site, self.window)? })
        });

        let (kept, first) = (self.kept(candidates), self.window.readings[0].work);
        let births: &[Birth] = main.site.map_or(&[], |site| &site.births);
        let first_cohort = main
            .site
            .and_then(|site| site.cohorts.iter().min_by_key(|cohort| (cohort.born, cohort.died.is_some())));
        let has_its_first_block = first_cohort.is_some_and(|cohort| cohort.died.is_none());
        let judged = &births[births.partition_point(|birth| birth.work.steps <= first.steps)..];
        let phase = phase_of_births(judged);
        let fitted = || {
            (unit_of_births(judged).or(phase.map(unit_of_phase)))
                .or_else(|| unit_of_readings(&self.window.readings, &kept))
        };
        let per = Some(()).filter(|()| self.unit == Unit::Request).and_then(|()| fitted());
        let per = per.filter(|unit| self.window.span(*unit) > 0.0).unwrap_or(self.unit);
        let half = trend::index_at(&self.window.progress, 1.0 - PLATEAU);
        let replaced =
            self.window.readings[self.window.len() - 1].older_freed - self.window.readings[half].older_freed;
        let late_blocks = total(&|candidate| candidate.blocks) as f64 * (1.0 - self.window.progress[half]);
        let may_replace = main.site.is_some()
            && direction == Direction::Rising
            && replaced > 0
            && replaced as f64 >= MAJORITY * late_blocks;
        Case {
            source: main.source,
            direction: if may_replace { Direction::Undecided } else { direction },
            cause: None,
            is_below_tolerance: false,
            is_of_an_earlier_phase: false,
            is_cut_short: false,
            may_replace,
            follows_largest_call: main.follows_largest_call,
            is_freed: main.is_freed,
            evicts: main.evicts,
            is_of_a_thread: main.site.is_some_and(|site| site.is_of_a_thread),
            rises_on_repeats: None,
            rises_after_largest: None,
            missing_control: None,
            under_cap: None,
            over_cap: None,
            bytes: if main.source.is_count() { 0 } else { total(&bytes) },
            late_bytes: Some(rate(candidates) as u64)
                .filter(|rate| direction == Direction::Rising && rate * DWARFED < total(&bytes)),
            blocks: total(&|candidate| candidate.blocks),
            level: total(&|candidate| candidate.level),
            purged_bytes: None,
            container: containers.max_by_key(|share| share.bytes).filter(|_| direction != Direction::Level),
            shares,
            object: main.gauge.and_then(|gauge| gauge.object.clone()),
            processes: self.record.process.iter().cloned().collect(),
            workload: self.workload,
            experiment: self.experiment,
            first_call: births.first().filter(|_| has_its_first_block).map(|birth| birth.call),
            phase,
            per: (per, self.window.span(per)),
            span: (self.unit, self.window.span(self.unit)),
            seconds: self.window.span(Unit::Second),
            kept,
            progress: self.window.progress.clone(),
            wait: main.trend.wait,
        }
    }
}
