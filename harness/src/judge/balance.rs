//! Every byte of a process at every reading, in entries that add up to what the kernel and the tracer counted.
//!
//! Each cohort of blocks goes to exactly one entry. Those that no case of the main work has taken are placed by when
//! they were born, and make cases of their own if they are large. So a rule can move bytes, and none can drop them.

use std::collections::{BTreeMap, HashMap};

use super::candidates::{Candidate, Source};
use super::cases::{Case, Context};
use super::cause::{Cause, Kind, Rule};
use super::phases::{Period, Timeline};
use super::structure;
use super::trend::Direction;
use crate::evidence::{Boundary, Cohort, Quantity, Record, Site, StackId};
use crate::thresholds::{LARGE_BLOCK, LEAST_READINGS, MANY_STEPS, NOTABLE_BYTES, READINGS_IN_FLIGHT};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub kind: Kind,
    pub rule: Rule,
    /// The number of the case that it belongs to. Its kind and rule are that case's in the end.
    pub case: Option<usize>,
    /// Of a large part of start-up.
    pub stack: Option<StackId>,
}

impl Place {
    fn new(kind: Kind, rule: Rule) -> Self {
        Self { kind, rule, case: None, stack: None }
    }

    fn of_case(number: usize) -> Self {
        Self { case: Some(number), ..Self::new(Kind::Unknown, Rule::Unsteady) }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Balance<'a> {
    pub record: &'a Record,
    /// The reading that stands for its end.
    pub end: usize,
    /// With the resident bytes at each reading.
    pub entries: Vec<(Place, Vec<i64>)>,
    /// What the blocks in them came to at the end, before those that are not resident were taken off.
    pub placed_bytes: i64,
}

/// Draws up a process's balance. `cases` has the trial's so far, of which this process's begin at `first`, and gets those
/// of what is left over. The context's window has all the readings.
pub(super) fn draw_up<'a>(
    context: &Context<'a, '_>,
    timeline: &Timeline,
    cases: &mut Vec<Case<'a>>,
    first: usize,
) -> Balance<'a> {
    let (record, end) = (context.record, timeline.end);
    let is_garbage = |case: &Case| case.cause == Some(Cause::Garbage) || case.rule == Rule::NeverCollected;
    let garbage = (first..cases.len()).find(|number| is_garbage(&cases[*number]));
    let mut owners: HashMap<*const Site, usize> = HashMap::new();
    let mut in_order = Vec::from_iter((first..cases.len()).filter(|number| Some(*number) != garbage));
    in_order.sort_by_key(|number| (cases[*number].verdict(), cases[*number].rule != Rule::BelowTolerance));
    for number in in_order {
        owners.extend(cases[number].sites.iter().map(|site| (std::ptr::from_ref(*site), number)));
    }
    let is_unclaimed = |site: &&Site| {
        owners
            .get(&std::ptr::from_ref(*site))
            .is_none_or(|number| cases[*number].rule == Rule::BelowTolerance)
    };
    let leftovers =
        record.sites.iter().filter(is_unclaimed).filter_map(|site| leftover(context, timeline, site));
    let mut places: HashMap<*const Site, Place> = HashMap::new();
    for ((_, group), candidates) in context.grouped(leftovers.collect()) {
        let (place, case) =
            place_leftovers(context, timeline, &candidates, context.bound(&group, &candidates));
        let place = if case.is_some() { Place::of_case(cases.len()) } else { place };
        places.extend(candidates.iter().map(|candidate| (std::ptr::from_ref(candidate.sites[0]), place)));
        cases.extend(case);
    }

    let mut sums = Sums { readings: record.readings.len(), entries: BTreeMap::new() };
    let in_flight = Place::new(Kind::InFlight, Rule::ShortLived);
    for site in record.sites.iter().filter(|site| site.domain.gpu().is_none()) {
        let (owner, place) = (owners.get(&std::ptr::from_ref(site)), places.get(&std::ptr::from_ref(site)));
        for cohort in &site.cohorts {
            let age = cohort.died.map_or(usize::MAX, |died| (died - cohort.born) as usize);
            let by_birth = match timeline.periods[cohort.born as usize] {
                _ if age <= READINGS_IN_FLIGHT && !cohort.is_live_at(end) => in_flight,
                _ if let Some(place) = place.filter(|_| is_left_over(context, timeline, cohort)) => *place,
                _ if let Some(number) = owner => Place::of_case(*number),
                Period::Early => Place::new(Kind::StartUp, Rule::BeforeTheWork),
                Period::Main if age > READINGS_IN_FLIGHT => Place::new(Kind::Bounded, Rule::Plateau),
                _ => in_flight,
            };
            sums.add_cohort(by_birth, cohort);
        }
        let place = garbage.map_or(Place::new(Kind::Garbage, Rule::Sensor), Place::of_case);
        site.garbage.iter().for_each(|cohort| sums.add_cohort(place, cohort));
    }
    record
        .other_blocks
        .iter()
        .for_each(|cohort| sums.add_cohort(Place::new(Kind::StartUp, Rule::Import), cohort));
    let placed_bytes = sums.entries.values().map(|bytes| bytes[end]).sum();
    sums.add_pages(record, timeline, cases, first);
    Balance { record, end, entries: sums.entries.into_iter().collect(), placed_bytes }
}

/// Whether a cohort is there at the end, and was not born where the trends of the main work have accounted for it.
fn is_left_over(context: &Context, timeline: &Timeline, cohort: &Cohort) -> bool {
    let (born, has_exited) =
        (cohort.born as usize, context.record.readings[timeline.end].boundary == Boundary::End);
    let is_in_flight = !has_exited && born + READINGS_IN_FLIGHT > timeline.end && born > 0;
    let is_judged = timeline.periods[born] == Period::Main && !context.window.is_novel[born];
    cohort.is_live_at(timeline.end) && !is_judged && !is_in_flight
}

/// What a site has kept outside the main work. After that work, what merely replaces its blocks is no gain.
fn leftover<'a>(context: &Context<'a, '_>, timeline: &Timeline, site: &'a Site) -> Option<Candidate<'a>> {
    // A site's garbage since the last mark has had no collection. A search counts only its other blocks.
    if site.collected_bytes > 0 && site.contents.blocks < MANY_STEPS as u64 {
        return None;
    }
    let (mut kept, mut blocks) = (vec![0.0; timeline.periods.len()], 0.0);
    for cohort in site.cohorts.iter().filter(|cohort| is_left_over(context, timeline, cohort)) {
        kept[cohort.born as usize] += cohort.bytes as f64;
        blocks += cohort.blocks as f64;
    }
    let first = kept.iter().position(|bytes| *bytes > 0.0)?;
    let before = timeline.periods[..=first]
        .iter()
        .rposition(|period| *period != Period::Late)
        .filter(|before| *before < first);
    let before = before.map_or(0, |before| structure::live_bytes(site, before));
    let level = structure::live_bytes(site, timeline.end) as f64;
    (1..kept.len()).for_each(|index| kept[index] += kept[index - 1]);
    kept.iter_mut().for_each(|bytes| *bytes = bytes.min(level - before as f64).max(0.0));
    let (source, stack) = (Source::of(site), Some(site.stack));
    Some(Candidate { source, stack, sites: vec![site], kept, blocks, level, ..Candidate::default() })
}

/// Where one holder's or one line's leftovers go, and their case if they are worth one.
fn place_leftovers<'a>(
    context: &Context<'a, '_>,
    timeline: &Timeline,
    candidates: &[Candidate<'a>],
    bound: Option<Rule>,
) -> (Place, Option<Case<'a>>) {
    let (stacks, mut case) = (&context.evidence.stacks, context.case(candidates, Direction::Level));
    case.bytes = case.steady_bytes as u64;
    case.last_reading = timeline.end;
    let (site, kept) = (case.sites[0], &case.kept);
    let gains = Vec::from_iter(
        (0..kept.len())
            .filter(|index| kept[*index] > index.checked_sub(1).map_or(0.0, |before| kept[before])),
    );
    let late = &gains[gains.partition_point(|index| timeline.periods[*index] != Period::Late)..];
    let rises_late = late.len() >= LEAST_READINGS
        && kept[timeline.end] - kept[late[0].saturating_sub(1)] > context.tolerance.pages as f64
        && !timeline.is_a_brief_ending(context.record, late[0]..=late[late.len() - 1]);

    // A loop of the user's may be over between two readings. A library's must be seen at several, or it is one call.
    let is_seen_looping =
        gains.iter().filter(|index| !context.window.is_novel[**index]).count() >= LEAST_READINGS;
    let is_a_loop =
        case.blocks >= MANY_STEPS as u64 && (stacks.is_of_own_line(site.stack) || is_seen_looping);
    let (is_early, is_large) = (
        gains.iter().all(|index| timeline.periods[*index] == Period::Early),
        case.bytes >= LARGE_BLOCK as u64,
    );
    let is_lost = site.is_lost() && site.cohorts.iter().all(|cohort| cohort.died.is_none());
    let is_notable = is_large || !is_early && case.bytes > context.tolerance.blocks.max(NOTABLE_BYTES);
    let start_up =
        |rule| Place { stack: Some(site.stack).filter(|_| is_large), ..Place::new(Kind::StartUp, rule) };
    // A ring of the user's holds a few blocks of the many that it has had, and may have been full by the first reading.
    let is_a_ring = stacks.is_of_own_line(site.stack)
        && case.blocks > READINGS_IN_FLIGHT as u64
        && case.level >= LARGE_BLOCK as u64
        && site.cohorts.iter().any(|cohort| cohort.died.is_some_and(|died| (died as usize) < timeline.end));
    let (rule, direction, cause) = match bound {
        _ if stacks.is_of_an_import(site.stack) => return (start_up(Rule::Import), None),
        _ if is_a_ring && (gains.is_empty() || is_early && !is_a_loop) => {
            case.bytes = case.level;
            let ring = case.ruled(Rule::Plateau, Direction::Level, Some(Cause::BoundedCache));
            return (Place::new(Kind::Bounded, Rule::Plateau), Some(ring));
        }
        _ if gains.is_empty() => return (Place::new(Kind::Bounded, Rule::Plateau), None),
        _ if is_early && !is_a_loop => return (start_up(Rule::BeforeTheWork), None),
        _ if is_lost && is_a_loop && is_notable => {
            (Rule::LostInALoop, Direction::Level, Some(Source::of(site).leak()))
        }
        Some(rule) => (rule, Direction::Level, Some(Cause::BoundedCache)),
        None if rises_late => (Rule::LateRise, Direction::Undecided, None),
        None => (Rule::PhaseEnded, Direction::Level, Some(Cause::Kept)),
    };
    let is_shown = is_large || rule == Rule::LostInALoop;
    (
        Place::new(cause.map_or(Kind::Unknown, Cause::kind), rule),
        is_shown.then(|| case.ruled(rule, direction, cause)),
    )
}

struct Sums {
    readings: usize,
    entries: BTreeMap<Place, Vec<i64>>,
}

impl Sums {
    fn entry(&mut self, place: Place) -> &mut [i64] {
        self.entries.entry(place).or_insert_with(|| vec![0; self.readings])
    }

    fn add_cohort(&mut self, place: Place, cohort: &Cohort) {
        let life = cohort.life(self.readings);
        self.entry(place)[life]
            .iter_mut()
            .for_each(|bytes| *bytes += (cohort.bytes - cohort.untouched_bytes) as i64);
    }

    /// Adds what is not blocks. Each gauge takes what it counts, and the rest of RSS is start-up's as far as that had it.
    fn add_pages(&mut self, record: &Record, timeline: &Timeline, cases: &[Case], first: usize) {
        use Quantity::{Arena, Copied, FreeChunks, Heap, Resident, Survivors, Touched, Unexplained};
        let case_of = |quantities: &[Quantity], stack: Option<StackId>| {
            let is_of_it = |case: &Case| {
                matches!(case.source, Source::Gauge(quantity) if quantities.contains(&quantity))
                    && case.cause != Some(Cause::AllocatorRetention)
                    && stack.is_none_or(|stack| case.shares.iter().any(|share| share.stack == stack))
            };
            let number = (first..cases.len())
                .filter(|number| is_of_it(&cases[*number]))
                .max_by_key(|number| cases[*number].verdict());
            number.map_or(Place::new(Kind::Bounded, Rule::Plateau), Place::of_case)
        };
        let mut gauges = Vec::new();
        for gauge in &record.gauges {
            match gauge.quantity {
                Touched | Copied if gauge.stack.is_some() => {
                    gauges.push((case_of(&[gauge.quantity], gauge.stack), gauge, 0))
                }
                Arena => {
                    // What an arena held before it began to leak stays with start-up.
                    let place = case_of(&[Arena], gauge.stack);
                    let leak = place.case.map(|number| &cases[number]).filter(|case| case.is_open());
                    let before = leak.map_or(0, |case| gauge.values[timeline.end] - case.bytes as i64);
                    gauges.push((place, gauge, before.max(0)));
                }
                FreeChunks => gauges.push((Place::new(Kind::Free, Rule::Sensor), gauge, 0)),
                _ => {}
            }
        }
        let (other, mut at_start) = (case_of(&[Unexplained, Resident, Heap, Survivors], None), 0);
        for (index, reading) in record.readings.iter().enumerate() {
            let footprint = reading.footprint;
            self.entry(Place::new(Kind::Overhead, Rule::Sensor))[index] = footprint.overhead_bytes as i64;
            let mut rest = footprint.resident_bytes as i64
                - self.entries.values().map(|bytes| bytes[index]).sum::<i64>();
            let counted = gauges.iter().map(|(place, gauge, before)| (*place, gauge.values[index] - before));
            for (place, bytes) in
                counted.chain([(Place::new(Kind::Free, Rule::Sensor), footprint.free_bytes as i64)])
            {
                let taken = bytes.min(rest).max(0);
                self.entry(place)[index] += taken;
                rest -= taken;
            }
            // Small blocks that were never written are not resident. They come off the largest entry, and off start-up last.
            let mut entries = Vec::from_iter(self.entries.iter_mut().filter(|_| rest < 0));
            entries.sort_by_key(|(place, bytes)| (place.kind == Kind::StartUp, -bytes[index]));
            for (_, bytes) in entries {
                let taken = bytes[index].min(-rest);
                bytes[index] -= taken;
                rest += taken;
            }
            at_start = if timeline.periods[index] == Period::Early || index == 0 { rest } else { at_start };
            self.entry(Place::new(Kind::StartUp, Rule::BeforeTheWork))[index] += rest.min(at_start);
            self.entry(other)[index] += rest - rest.min(at_start);
            self.entry(Place::new(Kind::FileBacked, Rule::Sensor))[index] = footprint.file_bytes as i64;
        }
        // Files in memory that are not mapped are no part of RSS.
        for gauge in record.gauges.iter().filter(|gauge| gauge.quantity == Quantity::SharedFiles) {
            let entry = self.entry(case_of(&[gauge.quantity], gauge.stack));
            entry.iter_mut().zip(&gauge.values).for_each(|(sum, bytes)| *sum += bytes);
        }
    }
}
