//! The phases of a run, in each of which the program does one thing, and which of them are its main work.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use super::window::{self, Windows};
use crate::evidence::{Boundary, Cohort, Domain, Gauge, Quantity, Reading, Record, Stacks};
use crate::thresholds::{
    BRIEF_PHASE_SECONDS, LEAST_READINGS, LOADING, MAJORITY, NEGLIGIBLE, OUTLIVED, PLATEAU, SAMPLED_TOLERANCE,
    SHUTDOWN, SMALLEST_PHASE, TRACING_SECONDS, novelty,
};

/// When the blocks were born that a reading is the first to see.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Period {
    /// Before any main work.
    Early,
    Main,
    /// Later, but main work or longer work followed.
    Outlasted,
    /// After all main work.
    Late,
}

pub(super) struct MainPhase {
    pub windows: Windows,
    /// How long the longest later phase is, as a share of this one.
    pub rival: f64,
    /// Its last reading, which may be after those of its windows.
    pub last: usize,
}

pub(super) struct Timeline {
    /// The longest phase, and any other of some length that nothing outlasted. Empty if the longest cannot be judged.
    pub main: Vec<MainPhase>,
    /// One for each reading.
    pub periods: Vec<Period>,
    /// The last reading before the program began to free everything on its way out.
    pub end: usize,
}

impl Timeline {
    pub fn of(record: &Record, stacks: &Stacks) -> Self {
        let readings = &record.readings[..];
        let mut periods = vec![Period::Late; readings.len()];
        let main = match window::marks(record).0.is_empty() {
            true => main_phases(record, stacks, &mut periods),
            false => Vec::from_iter(Windows::of_marks(record).map(|windows| MainPhase {
                last: windows.for_sites().last(),
                windows,
                rival: 0.0,
            })),
        };
        for (number, MainPhase { windows, .. }) in main.iter().enumerate().rev() {
            let window = windows.for_gauges();
            let (first, last) = (window.indices[0], window.last());
            periods[..=first].fill(if number == 0 { Period::Early } else { Period::Outlasted });
            periods[first + 1..=last].fill(Period::Main);
        }
        let is_last = |reading: &Reading| {
            readings[readings.len() - 1].seconds - reading.seconds <= SHUTDOWN * time(readings)
        };
        let final_readings =
            readings.partition_point(|reading| !is_last(reading)).saturating_sub(1)..readings.len();
        // No profile shows a sampled heap being freed at exit.
        let has_samples = record.sites.iter().any(|site| site.domain == Domain::Sampled);
        let held = |&index: &usize| {
            let has_lasted = |cohort: &&Cohort| {
                (cohort.born as usize) < index || readings[index].boundary == Boundary::End
            };
            let cohorts = record.sites.iter().flat_map(|site| &site.cohorts).filter(has_lasted);
            let bytes: u64 =
                cohorts.filter(|cohort| cohort.is_live_at(index)).map(|cohort| cohort.bytes).sum();
            if record.sees_heap && !has_samples { bytes } else { readings[index].footprint.resident_bytes }
        };
        let end = if record.has_exited { final_readings.max_by_key(held) } else { final_readings.last() };
        Self { main, periods, end: end.unwrap_or(0) }
    }

    /// Whether these readings come after the main work, and are a brief last phase of a program that then ends by itself.
    pub fn is_a_brief_ending(&self, record: &Record, readings: RangeInclusive<usize>) -> bool {
        let is_after_main = self.main.last().is_some_and(|main| main.last < *readings.start());
        record.has_exited && is_after_main && own_time(&record.readings[readings]) < BRIEF_PHASE_SECONDS
    }
}

fn change(readings: &[Reading], figure: fn(&Reading) -> f64) -> f64 {
    readings.first().zip(readings.last()).map_or(0.0, |(first, last)| figure(last) - figure(first))
}

fn allocations(readings: &[Reading]) -> f64 {
    change(readings, |reading| reading.allocations as f64)
}

fn cpu_time(readings: &[Reading]) -> f64 {
    change(readings, |reading| reading.cpu_seconds)
}

fn time(readings: &[Reading]) -> f64 {
    change(readings, |reading| reading.seconds)
}

/// About the time that they would have taken unwatched on an idle machine. The longest stretch in which the program did
/// not run at all is left out, since one long sleep is no work.
fn own_time(readings: &[Reading]) -> f64 {
    let silences = readings
        .chunk_by(|before, after| allocations(&[*before, *after]) + cpu_time(&[*before, *after]) == 0.0);
    let awake = time(readings) - silences.map(time).fold(0.0, f64::max);
    let added = change(readings, |reading| reading.delayed_seconds) + TRACING_SECONDS * allocations(readings);
    (awake - added).max(SMALLEST_PHASE * awake)
}

/// Whether `other` is work to weigh `own` against. A service that is stopped while it waits for requests is not at work,
/// though its timers run. But anything may follow a loop that only builds something.
fn is_a_rival(record: &Record, own: &[Reading], other: &[Reading]) -> bool {
    let keeps_up =
        |figure: fn(&[Reading]) -> f64| figure(other) / time(other) > NEGLIGIBLE * figure(own) / time(own);
    let builds = change(own, |reading| reading.live_blocks as f64) > LOADING * allocations(own);
    let never_waits = cpu_time(own) > MAJORITY * own_time(own);
    record.has_exited || keeps_up(allocations) || keeps_up(cpu_time) || builds && never_waits
}

fn main_phases(record: &Record, stacks: &Stacks, periods: &mut [Period]) -> Vec<MainPhase> {
    let readings = &record.readings[..];
    let stretches =
        quiet_stretches(readings).into_iter().flat_map(|stretch| split_off_set_up(readings, stretch));
    let split = if record.is_heap_sampled { split_after_building } else { split_by_code };
    let mut phases = Vec::from_iter(stretches.flat_map(|stretch| split(record, stacks, stretch)));
    // Importing a large package has loops of its own, which are no work of the program's unless nothing follows.
    let last = phases.pop();
    phases.retain(|phase| !is_mostly_imports(record, stacks, phase));
    phases.extend(last);
    let (mut main, mut is_longest_judged, mut previous_end) = (Vec::new(), true, 0);
    for (number, phase) in phases.iter().enumerate() {
        let own = &readings[phase.clone()];
        let longest_of = |others: &[Range<usize>]| {
            let others = others.iter().map(|other| &readings[other.clone()]);
            others.filter(|other| is_a_rival(record, own, other)).map(own_time).fold(0.0, f64::max)
        };
        let (length, earlier, later) =
            (own_time(own), longest_of(&phases[..number]), longest_of(&phases[number + 1..]));
        // Time in which the program kept reaching new code cannot be judged, and may have been its real work.
        let unjudged = time(&readings[phase.end - 1..])
            - phases[number + 1..].iter().map(|later| time(&readings[later.clone()])).sum::<f64>();
        if length > OUTLIVED * time(&readings[previous_end..=phase.start]) {
            periods[previous_end..=phase.start].fill(Period::Outlasted);
        }
        if later > OUTLIVED * length {
            periods[..phase.end].fill(Period::Outlasted);
        } else if length >= SMALLEST_PHASE * earlier && time(own) >= SMALLEST_PHASE * unjudged {
            let phase = &before_winding_down(record, phase);
            let windows = Windows::of_unmarked(record, phase);
            is_longest_judged &= windows.is_some() || length <= earlier.max(later);
            let rival = (later / length).max(unjudged / time(own));
            main.extend(windows.map(|windows| MainPhase { windows, rival, last: phase.end - 1 }));
        }
        previous_end = phase.end - 1;
    }
    if is_longest_judged { main } else { Vec::new() }
}

/// A phase without its last part, if in that most of its threads end for good. What they give back is no swing.
fn before_winding_down(record: &Record, phase: &Range<usize>) -> Range<usize> {
    let Some(Gauge { values: threads, .. }) = record.gauge(Quantity::Threads) else { return phase.clone() };
    let end = phase.clone().max_by_key(|index| threads[*index]).map_or(phase.end, |fullest| fullest + 1);
    let (before, after) = (&record.readings[phase.start..end], &threads[end - 1..]);
    let winds_down = after.is_sorted_by(|earlier, later| later <= earlier)
        && (after[after.len() - 1] as f64) < (1.0 - MAJORITY) * after[0] as f64
        && time(before) > PLATEAU * time(&record.readings[phase.clone()]);
    phase.start..if winds_down { end } else { phase.end }
}

fn is_mostly_imports(record: &Record, stacks: &Stacks, phase: &Range<usize>) -> bool {
    let mut counts = [0, 0];
    for site in &record.sites {
        let births = site
            .cohorts
            .iter()
            .filter(|cohort| (phase.start + 1..phase.end).contains(&(cohort.born as usize)));
        counts[usize::from(stacks.is_of_an_import(site.stack))] += births.count();
    }
    counts[1] > counts[0]
}

/// The stretches in which little new code is reached. One goes on through a brief run of new code, such as a compiler's or
/// that of a first error.
fn quiet_stretches(readings: &[Reading]) -> Vec<Range<usize>> {
    let most_new_frames = novelty(readings.last().map_or(0, |last| last.known_frames));
    let is_quiet = |before: &Reading, after: &Reading| {
        after.known_frames - before.known_frames <= most_new_frames && after.boundary != Boundary::End
    };
    let (mut stretches, mut end): (Vec<Range<usize>>, _) = (Vec::new(), 0);
    for length in readings.chunk_by(is_quiet).map(<[Reading]>::len) {
        end += length;
        let goes_on = |stretch: &&mut Range<usize>| {
            let (before, between) =
                (&readings[stretch.start..stretch.end], &readings[stretch.end - 1..=end - length]);
            [allocations, time].iter().any(|measure| measure(between) <= SMALLEST_PHASE * measure(before))
        };
        match stretches.last_mut().filter(goes_on) {
            _ if length < LEAST_READINGS => {}
            Some(stretch) => stretch.end = end,
            None => stretches.push(end - length..end),
        }
    }
    stretches
}

/// Cuts off the start of a stretch, if that makes most of its allocations in a small part of its time, and is no one loop. A
/// native library, such as a GPU's driver, sets itself up so in the first call of the user's loop.
fn split_off_set_up(readings: &[Reading], stretch: Range<usize>) -> Vec<Range<usize>> {
    let all = &readings[stretch.clone()];
    let same_code = || all.chunk_by(|before, after| before.known_frames == after.known_frames);
    let longest = same_code().max_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(all);
    let cut = all.partition_point(|reading| reading.known_frames < longest[0].known_frames);
    let set_up = allocations(&all[..=cut]);
    let is_set_up = time(longest) > MAJORITY * time(all)
        && set_up > allocations(&all[cut..])
        && same_code().all(|part| allocations(part) < MAJORITY * set_up);
    let (start, end) = (stretch.start, stretch.end);
    if is_set_up && cut >= LEAST_READINGS {
        vec![start..start + cut, start + cut..end]
    } else {
        vec![stretch]
    }
}

/// Samples show only what outlives a collection, and not which code runs. So a stretch is cut only where a line that has kept
/// much stops for good.
fn split_after_building(record: &Record, stacks: &Stacks, stretch: Range<usize>) -> Vec<Range<usize>> {
    let mut lines: BTreeMap<_, (u64, BTreeSet<usize>)> = BTreeMap::new();
    for site in record.sites.iter().filter(|site| site.domain == Domain::Sampled) {
        let (bytes, births) = lines.entry(stacks.line(site.stack)).or_default();
        *bytes += site
            .cohorts
            .iter()
            .filter(|cohort| cohort.died.is_none())
            .map(|cohort| cohort.bytes)
            .sum::<u64>();
        births.extend(site.cohorts.iter().map(|cohort| cohort.born as usize));
    }
    let builders = lines.values().filter(|(bytes, _)| *bytes > SAMPLED_TOLERANCE);
    let (readings, mut phases, mut start) = (&record.readings, Vec::new(), stretch.start);
    for last in BTreeSet::from_iter(builders.filter_map(|(_, births)| births.last().copied())) {
        let is_inside = last >= start + LEAST_READINGS && last + LEAST_READINGS < stretch.end;
        if is_inside && time(&readings[last..stretch.end]) > SMALLEST_PHASE * time(&readings[start..=last]) {
            phases.push(start..last + 1);
            start = last + 1;
        }
    }
    phases.push(start..stretch.end);
    phases
}

/// Cuts a stretch where the lines that have been allocating stop for good, and other lines or none take over.
fn split_by_code(record: &Record, stacks: &Stacks, stretch: Range<usize>) -> Vec<Range<usize>> {
    let mut births: BTreeMap<_, BTreeSet<usize>> = BTreeMap::new();
    for site in &record.sites {
        let born = site.cohorts.iter().chain(&site.garbage).map(|cohort| cohort.born as usize);
        births.entry(stacks.path(site.stack)).or_default().extend(born.filter(|born| stretch.contains(born)));
    }
    let (readings, mut phases, mut start) = (&record.readings, Vec::new(), stretch.start);
    for cut in stretch.start + 1..stretch.end - 1 {
        let reaches_new_code = readings[cut].known_frames > readings[cut - 1].known_frames;
        let stops_allocating =
            allocations(&readings[cut..stretch.end]) < NEGLIGIBLE * allocations(&readings[cut - 1..=cut]);
        if cut < start + LEAST_READINGS || !reaches_new_code && !stops_allocating {
            continue;
        }
        // The blocks that the reading at the cut is the first to see may be of either side.
        let counts =
            births.values().map(|born| [born.range(start + 1..cut).count(), born.range(cut + 1..).count()]);
        let is_mostly_its_own = |side: usize| {
            let own: usize =
                counts.clone().filter(|counts| counts[1 - side] == 0).map(|counts| counts[side]).sum();
            own as f64 >= MAJORITY * counts.clone().map(|counts| counts[side]).sum::<usize>() as f64
        };
        if is_mostly_its_own(0) && is_mostly_its_own(1) {
            phases.push(start..cut);
            start = cut;
        }
    }
    phases.push(start..stretch.end);
    phases
}
