//! Candidates that have one holder, or else are at one line of the user's code, weighed against the tolerance.

use std::collections::BTreeMap;

use super::candidates::{Candidate, Source, Tolerance};
use super::cause::{Cause, Rule, Verdict};
use super::trend::{self, Direction, Trend, TrendParameters};
use super::window::Window;
use super::{structure, unit};
use crate::evidence::{Evidence, Experiment, FrameId, Holder, Quantity, Record, Site, StackId, Trial, Unit};
use crate::thresholds::{
    BLOCK_TOLERANCE, DWARFED, LARGE_BLOCK, MAJORITY, NOTABLE, NOTABLE_BYTES, PLATEAU, PLATEAU_WITH_EVICTION,
};

/// What the user has said, and the memory that the machine has left.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Settings {
    pub tolerance: Option<u64>,
    pub cache_limit: Option<u64>,
    pub memory_bytes: Option<u64>,
}

/// One stack's part in a case.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Share {
    pub stack: StackId,
    pub bytes: u64,
}

/// Something that grew, and all that is known of it.
#[derive(Debug, Clone)]
pub(crate) struct Case<'a> {
    pub trial: &'a Trial,
    /// The process of its largest part, and the names of all that it is in.
    pub record: &'a Record,
    pub processes: Vec<String>,
    /// Its numbers in its trial, by which the balances refer to it. It has several once others are merged into it.
    pub numbers: Vec<usize>,
    pub source: Source,
    pub direction: Direction,
    pub rule: Rule,
    /// `None` while the evidence does not settle it.
    pub cause: Option<Cause>,
    pub evicts: bool,
    /// What the controls showed; `None` for one that was not run, or not finished.
    pub rises_on_repeats: Option<bool>,
    pub rises_after_largest: Option<bool>,
    /// The control that would settle more.
    pub missing_control: Option<Experiment>,
    /// A declared cap that it has yet to reach, and one that it has broken.
    pub under_cap: Option<u64>,
    pub over_cap: Option<u64>,

    pub bytes: u64,
    /// The part that its rate is taken from: what it kept in the window, or would have at its late rate.
    pub steady_bytes: f64,
    /// Blocks, mappings, threads or descriptors.
    pub blocks: u64,
    /// All that its sites held at the end.
    pub level: u64,
    /// Largest first.
    pub shares: Vec<Share>,
    pub sites: Vec<&'a Site>,
    pub holder: Option<&'a Holder>,
    /// The reading at which its size, and its holder's length, were taken.
    pub last_reading: usize,
    pub object: Option<String>,
    pub timing: unit::Timing,
    /// The length of the window, in its own unit and in seconds.
    pub span: (Unit, f64),
    pub seconds: f64,
    /// What it had kept at each reading, and the share of the window at each.
    pub kept: Vec<f64>,
    pub progress: Vec<f64>,
    /// The longest wait between its steps, as a share of the window.
    pub wait: f64,
}

impl Case<'_> {
    pub fn verdict(&self) -> Verdict {
        match self.cause.filter(|_| self.under_cap.is_none()) {
            _ if self.rule == Rule::BelowTolerance => Verdict::Clean,
            cause => cause.map_or(Verdict::Inconclusive, Cause::verdict),
        }
    }

    pub fn is_open(&self) -> bool {
        self.direction != Direction::Level
    }

    pub fn stack(&self) -> Option<StackId> {
        self.shares.first().map(|share| share.stack)
    }

    /// The same, with its trend overruled.
    pub(super) fn ruled(self, rule: Rule, direction: Direction, cause: Option<Cause>) -> Self {
        Self { rule, direction, cause, ..self }
    }
}

/// The process and the window that some candidates come from.
#[derive(Clone, Copy)]
pub(super) struct Context<'a, 'w> {
    pub evidence: &'a Evidence,
    pub trial: &'a Trial,
    pub record: &'a Record,
    pub settings: Settings,
    pub tolerance: Tolerance,
    /// For each of the record's holders, the one that stands for it.
    pub leaders: &'w [usize],
    pub window: &'w Window,
    pub unit: Unit,
    /// The reading at which the balance is drawn.
    pub end: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group<'a> {
    Holder(usize),
    Line(FrameId),
    Object(Option<&'a str>),
}

fn rate(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| candidate.trend.rate).sum()
}

/// One late step has a high rate, but counts for no more than it is.
fn exceeds(open: &[Candidate], tolerance: f64) -> bool {
    rate(open) > tolerance && open.iter().map(Candidate::bytes).sum::<f64>() >= tolerance
}

impl<'a> Context<'a, '_> {
    pub fn grouped(
        &self,
        candidates: Vec<Candidate<'a>>,
    ) -> BTreeMap<(Source, Group<'a>), Vec<Candidate<'a>>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for candidate in candidates {
            let holder =
                candidate.sites.first().and_then(|site| Some(Group::Holder(self.leaders[site.holder?])));
            let line = || Some(Group::Line(self.evidence.stacks.line(candidate.stack?)?));
            let object = Group::Object(candidate.gauge.and_then(|gauge| gauge.object.as_deref()));
            groups
                .entry((candidate.source, holder.or_else(line).unwrap_or(object)))
                .or_default()
                .push(candidate);
        }
        groups
    }

    pub fn cases(&self, candidates: Vec<Candidate<'a>>) -> Vec<Case<'a>> {
        let (mut cases, mut small) = (Vec::new(), BTreeMap::<_, Vec<Vec<Candidate>>>::new());
        for ((source, group), mut candidates) in self.grouped(candidates) {
            let bound = self.bound(&group, &candidates);
            let open = self.take_open(&mut candidates, bound);
            let mut sites = open.iter().flat_map(|candidate| &candidate.sites).peekable();
            // Files in memory that come and go are batches on their way from one process to another.
            let are_in_transit = source == Source::Gauge(Quantity::SharedFiles)
                && open.iter().all(|candidate| candidate.trend.gain.is_some());
            let may_be_settling = are_in_transit
                || sites.peek().is_some() && sites.all(|site| structure::may_be_settling(self.record, site));
            if exceeds(&open, self.tolerance_of(&open, may_be_settling)) {
                let case = self.case(&open, self.direction(&open));
                // What else a leaking holder has is part of the same finding.
                let is_whole = matches!(group, Group::Holder(_)) && case.direction == Direction::Rising;
                let rest = Vec::from_iter(
                    candidates.extract_if(.., |rest| is_whole && !rest.evicts && rest.bytes() > 0.0),
                );
                cases.push(Case {
                    steady_bytes: case.steady_bytes,
                    ..self.case(&[open, rest].concat(), case.direction)
                });
            } else if !open.is_empty() {
                candidates.extend(open.iter().cloned());
                small.entry((source, may_be_settling)).or_default().push(open);
            }
            cases.extend(self.bounded(source, candidates));
        }
        // Growth can be spread too thinly to count at any one line.
        for ((source, may_be_settling), groups) in small {
            let (all, is_found) = (
                groups.concat(),
                cases
                    .iter()
                    .any(|case| case.source == source && case.is_open() && case.rule != Rule::BelowTolerance),
            );
            if exceeds(&all, self.tolerance_of(&all, may_be_settling)) && !is_found {
                cases.push(self.case(&all, self.direction(&all)));
            } else {
                let case = |open: &Vec<_>| Case {
                    rule: Rule::BelowTolerance,
                    ..self.case(open, self.direction(open))
                };
                cases.extend(groups.iter().map(case));
            }
        }
        cases
    }

    /// The rule by which a group's holder bounds it, if there is one.
    pub fn bound(&self, group: &Group, candidates: &[Candidate<'a>]) -> Option<Rule> {
        let Group::Holder(index) = group else { return None };
        let sites = Vec::from_iter(candidates.iter().flat_map(|candidate| &candidate.sites).copied());
        structure::bound(
            self.record,
            &self.record.holders[*index],
            &sites,
            self.window,
            self.settings.memory_bytes,
        )
    }

    /// Takes out those that have not been shown to have a bound.
    fn take_open(&self, candidates: &mut Vec<Candidate<'a>>, bound: Option<Rule>) -> Vec<Candidate<'a>> {
        let is_full = |candidate: &&Candidate| candidate.evicts && !candidate.trend.is_open();
        let full_bytes: f64 = candidates.iter().filter(is_full).map(Candidate::bytes).sum();
        let late = trend::index_at(&self.window.progress, 1.0 - PLATEAU_WITH_EVICTION);
        for candidate in candidates.iter_mut() {
            // The table of a cache that is full stopped doubling when the cache did.
            let is_its_table = candidate.kept[late] == candidate.bytes()
                && candidate.bytes() * (DWARFED as f64) < full_bytes;
            let is_a_lazy_import = candidate.trend.direction == Direction::Undecided
                && candidate.stack.is_some_and(|stack| self.evidence.stacks.is_of_an_import(stack));
            let rule = match () {
                _ if bound.is_some() || !candidate.trend.is_open() => bound,
                _ if is_a_lazy_import => Some(Rule::Import),
                _ if is_its_table || candidate.source == Source::Gauge(Quantity::MappedFile) => {
                    Some(Rule::Plateau)
                }
                _ => structure::follows_new_threads(self.record, candidate, self.window)
                    .then_some(Rule::NewThread),
            };
            if rule.is_some() {
                (candidate.trend, candidate.rule) = (Trend::default(), rule);
            }
        }
        candidates.extract_if(.., |candidate| candidate.trend.is_open()).collect()
    }

    /// Small growth needs to be steady, to be lost or to lengthen a container, unless readings are exact.
    fn tolerance_of(&self, open: &[Candidate], may_be_settling: bool) -> f64 {
        let tolerance = open.first().map_or(0.0, |first| self.tolerance.for_source(first.source));
        let is_lenient = may_be_settling && self.settings.tolerance.is_none() && self.tolerance.blocks > 0;
        if is_lenient && self.direction(open) != Direction::Rising {
            tolerance.max(structure::allowance(self.record))
        } else {
            tolerance
        }
    }

    /// A case for what rose and then stopped, if that is worth telling.
    fn bounded(&self, source: Source, mut candidates: Vec<Candidate<'a>>) -> Option<Case<'a>> {
        use Quantity::{Arena, Device, MappedFile, Resident, SharedFiles, Survivors, Touched};
        let least = match source {
            // A fault on a mapped file brings in its neighbours too.
            Source::Gauge(MappedFile) if self.record.is_survey() => NOTABLE * BLOCK_TOLERANCE,
            Source::Gauge(Arena | Resident | Touched | Device | Survivors | MappedFile) => {
                self.tolerance.pages
            }
            Source::Gauge(quantity) if quantity != SharedFiles => return None,
            _ => (NOTABLE * self.tolerance.blocks).max(NOTABLE_BYTES),
        };
        // What was there for the last readings alone is work in flight.
        let settled = trend::index_at(&self.window.progress, 1.0 - PLATEAU);
        // A cache of the user's may have been full before the first reading.
        let is_own_cache = |candidate: &Candidate| {
            let is_own = candidate.stack.is_some_and(|stack| self.evidence.stacks.is_of_own_line(stack));
            is_own
                && candidate.evicts
                && candidate.level >= LARGE_BLOCK as f64
                && self.trial.experiment == Experiment::Observed
        };
        let is_always_in_flight = |site: &&Site| {
            site.cohorts.iter().all(|cohort| {
                !cohort.is_live_at(cohort.born as usize + 1) || cohort.born as usize >= self.end
            })
        };
        let gain = |candidate: &Candidate| match candidate.rule {
            _ if is_own_cache(candidate) => candidate.level,
            _ if candidate.stack.is_some_and(|stack| self.evidence.stacks.is_of_an_import(stack)) => 0.0,
            None if self.unit == Unit::Second && candidate.sites.first().is_some_and(is_always_in_flight) => {
                0.0
            }
            Some(_) => candidate.bytes(),
            None => candidate.kept[settled],
        };
        candidates.retain(|candidate| gain(candidate) > 0.0 || candidate.evicts);
        (candidates.iter().map(gain).sum::<f64>() >= least.max(1) as f64)
            .then(|| self.case(&candidates, Direction::Level))
    }

    fn kept(&self, candidates: &[Candidate]) -> Vec<f64> {
        (0..self.window.len())
            .map(|index| candidates.iter().map(|candidate| candidate.kept[index]).sum())
            .collect()
    }

    /// Sites that each step now and then may be steady together.
    fn direction(&self, open: &[Candidate]) -> Direction {
        let rate_of = |is_it: fn(&Trend) -> bool| -> f64 {
            open.iter().map(|candidate| candidate.trend).filter(is_it).map(|trend| trend.rate).sum()
        };
        let are_steady_together = || {
            let last = self.window.len() - 1 - self.window.in_flight;
            let trend = trend::staircase(
                &self.window.until(last).progress,
                &self.kept(open)[..=last],
                TrendParameters::EXACT,
            );
            // An estimate is straight by construction.
            let is_measured = rate_of(|trend| trend.is_estimate) <= (1.0 - MAJORITY) * rate(open);
            trend.direction == Direction::Rising
                && is_measured
                && open.iter().all(|candidate| candidate.rule.is_none())
        };
        let is_mostly_rising = rate_of(|trend| trend.direction == Direction::Rising) >= MAJORITY * rate(open);
        if is_mostly_rising || open.len() > 1 && are_steady_together() {
            Direction::Rising
        } else {
            Direction::Undecided
        }
    }

    /// Whether as many blocks from before the tracer went as were kept, so that it may be a full cache that replaces them.
    fn may_replace(&self, blocks: f64) -> bool {
        let (readings, half) = (&self.window.readings, trend::index_at(&self.window.progress, 1.0 - PLATEAU));
        let replaced = readings[readings.len() - 1].older_freed - readings[half].older_freed;
        replaced > 0 && replaced as f64 >= MAJORITY * blocks * (1.0 - self.window.progress[half])
    }

    pub fn case(&self, candidates: &[Candidate<'a>], direction: Direction) -> Case<'a> {
        // A cache is as large as all that it holds. A holder goes on keeping outside the window, and in its last readings.
        let (first, last) = (self.window.indices[0], self.window.last());
        let held_at = |reading: &usize| {
            candidates
                .iter()
                .flat_map(|candidate| &candidate.sites)
                .map(|site| structure::live_bytes(site, *reading))
                .sum::<u64>()
        };
        let last_reading =
            if self.unit == Unit::Second { std::cmp::max_by_key(last, self.end, held_at) } else { last };
        let bytes = |candidate: &Candidate| {
            let live_at = |reading| {
                candidate.sites.iter().map(|site| structure::live_bytes(site, reading)).sum::<u64>() as f64
            };
            let is_searched = !candidate.sites.is_empty()
                && candidate.sites.iter().all(|site| site.holder.is_some() || site.is_lost());
            match direction {
                Direction::Level if candidate.rule == Some(Rule::Cap) => {
                    live_at(last_reading).max(candidate.level)
                }
                Direction::Level if candidate.evicts => candidate.level,
                // It has no blocks by which to tell what it kept before the window, or after.
                Direction::Rising
                    if let Some(arena) =
                        candidate.gauge.filter(|gauge| gauge.quantity == Quantity::Arena) =>
                {
                    let first = arena.values.iter().find(|bytes| **bytes > 0).unwrap_or(&0);
                    // What it had beyond its rate over the whole run, such as a model's weights, was loaded first.
                    let run = self.record.readings[self.end].seconds - self.record.readings[0].seconds;
                    let at_its_rate = candidate.bytes() * run / self.window.span(Unit::Second);
                    candidate.bytes().max(at_its_rate.min((arena.values[self.end] - first) as f64))
                }
                _ if direction == Direction::Level || !is_searched => candidate.bytes(),
                _ => candidate.bytes().max(
                    live_at(last_reading) - if self.unit == Unit::Second { 0.0 } else { live_at(first) },
                ),
            }
        };
        let total = |figure: &dyn Fn(&Candidate) -> f64| candidates.iter().map(figure).sum::<f64>();
        let mut candidates = Vec::from_iter(candidates);
        candidates.sort_by_cached_key(|candidate| std::cmp::Reverse(bytes(candidate) as u64));
        let (main, gain) = (candidates[0], total(&|candidate| candidate.bytes()));
        let (blocks, late_gain) =
            (total(&|candidate| candidate.blocks), total(&|candidate| candidate.trend.rate));
        let kept =
            Vec::from_iter((0..self.window.len()).map(|index| total(&|candidate| candidate.kept[index])));
        // A container whose length is seen to grow replaces nothing.
        let holder =
            main.sites.first().and_then(|site| Some(&self.record.holders[self.leaders[site.holder?]]));
        let lengthens = holder.is_some_and(|holder| holder.entries_at(last_reading) > holder.entries_at(0));
        let may_replace = !main.sites.is_empty()
            && direction == Direction::Rising
            && !lengthens
            && self.may_replace(blocks);
        let rule = match direction {
            _ if may_replace => Rule::MayReplace,
            Direction::Level => main.rule.unwrap_or(Rule::Plateau),
            Direction::Undecided => main.rule.unwrap_or(Rule::Unsteady),
            Direction::Rising => Rule::SteadyRise,
        };
        let share =
            |candidate: &&Candidate| Some(Share { stack: candidate.stack?, bytes: bytes(candidate) as u64 });
        Case {
            trial: self.trial,
            record: self.record,
            processes: self.record.process.iter().cloned().collect(),
            numbers: Vec::new(),
            source: main.source,
            direction: if may_replace { Direction::Undecided } else { direction },
            rule,
            cause: (matches!(rule, Rule::Cap | Rule::FullContainer | Rule::StaticArray | Rule::NewThread)
                && !main.sites.is_empty())
            .then_some(Cause::BoundedCache),
            evicts: main.evicts,
            rises_on_repeats: None,
            rises_after_largest: None,
            missing_control: None,
            under_cap: None,
            over_cap: None,
            bytes: if main.source.is_count() { 0 } else { total(&bytes) as u64 },
            steady_bytes: if direction == Direction::Rising && late_gain * (DWARFED as f64) < gain {
                late_gain
            } else {
                gain
            },
            blocks: blocks as u64,
            level: total(&|candidate| candidate.level) as u64,
            shares: candidates.iter().filter_map(share).collect(),
            sites: candidates.iter().flat_map(|candidate| &candidate.sites).copied().collect(),
            holder,
            last_reading,
            object: main.gauge.and_then(|gauge| gauge.object.clone()),
            timing: unit::Timing::of(main.sites.first().copied(), self.window, self.unit, &kept),
            span: (self.unit, self.window.span(self.unit)),
            seconds: self.window.span(Unit::Second),
            kept,
            progress: self.window.progress.clone(),
            wait: main.trend.wait,
        }
    }
}
