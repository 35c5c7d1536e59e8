//! What holders say of themselves. Where that settles a question, no trend is asked.

use super::candidates::{self, Candidate};
use super::cause::Rule;
use super::trend::{self, Direction};
use super::window::Window;
use crate::evidence::{Container, Holder, Holding, Quantity, Record, Site};
use crate::thresholds::{DWARFED, HANDLES_IN_FLIGHT, LEAST_READINGS, PAGE_TOLERANCE, UNSETTLED_SHARE};

/// For each holder, the one that stands for all that have the same entries: one with a cap, or else the largest.
pub(super) fn leaders(record: &Record) -> Vec<usize> {
    let (holders, mut bytes) = (&record.holders, vec![0; record.holders.len()]);
    for site in &record.sites {
        site.holder.inspect(|holder| bytes[*holder] += live_bytes(site, record.readings.len()));
    }
    let mut leaders = Vec::from_iter(0..holders.len());
    // A search prefers any other path to one through a cap, so only a weak table can point to a capped one's entries.
    for (own, holder) in holders.iter().enumerate().filter(|(_, holder)| holder.cap.is_none()) {
        for other in &holder.shares_entries_with {
            let mut pair = [leaders[own], leaders[*other]];
            pair.sort_by_key(|leader| (holders[*leader].cap.is_some(), bytes[*leader]));
            if holders[pair[0]].cap.is_none() {
                leaders.iter_mut().filter(|leader| **leader == pair[0]).for_each(|leader| *leader = pair[1]);
            }
        }
    }
    leaders
}

pub(super) fn live_bytes(site: &Site, reading: usize) -> u64 {
    site.cohorts.iter().filter(|cohort| cohort.is_live_at(reading)).map(|cohort| cohort.bytes).sum()
}

/// The growth that may be put down to something small that has yet to settle.
pub(super) fn allowance(record: &Record) -> f64 {
    (UNSETTLED_SHARE * record.peak_bytes() as f64).min(PAGE_TOLERANCE as f64)
}

/// Whether a search has found a site's blocks held, and by no container that may be lengthening.
pub(super) fn may_be_settling(record: &Record, site: &Site) -> bool {
    let lengthens = |holder: &Holder| match holder.lengths[..] {
        [first, .., last] => last.entries > first.entries,
        [] => false,
        [_] => true,
    };
    matches!(site.holding, Some(Holding::Held { .. })) && !record.holder_of(site).is_some_and(lengthens)
}

/// The rule by which all that `holder` has at these sites is bounded, if there is one.
pub(super) fn bound(
    record: &Record,
    holder: &Holder,
    sites: &[&Site],
    window: &Window,
    memory_bytes: Option<u64>,
) -> Option<Rule> {
    let (all, last) = (candidates::of_sites(sites, window), window.last());
    if holder.container == Container::StaticArray {
        return (all.bytes() <= allowance(record)).then_some(Rule::StaticArray);
    }
    let entries = holder.entries_at(last).filter(|entries| *entries > 0)?;
    let entry_bytes = all.level / entries as f64;
    // Entries that are replaced by ever larger ones are not bounded by their number.
    let is_swelling = all.evicts && all.trend.direction == Direction::Rising;
    if let Some(cap) = holder.cap {
        // The program's variables have the newest few entries too.
        let outside_bytes: u64 = sites.iter().map(|site| site.contents.bytes_outside_cap).sum();
        let holds_all = outside_bytes as f64 <= HANDLES_IN_FLIGHT.min(entries / DWARFED) as f64 * entry_bytes;
        let fits = memory_bytes
            .is_none_or(|memory| (cap.saturating_sub(entries) as f64 * entry_bytes) < memory as f64);
        return (holds_all && fits && !(is_swelling && entries >= cap)).then_some(Rule::Cap);
    }
    let lengths = holder.lengths.iter().rev().filter(|length| length.reading as usize <= last);
    let still_since = lengths.take_while(|length| length.entries == entries).last()?.reading as usize;
    let since = window.indices.partition_point(|index| *index < still_since);
    let has_stopped =
        || (all.bytes() - all.kept[since]) * DWARFED as f64 <= all.bytes() * (1.0 - window.progress[since]);
    (window.len() - since > LEAST_READINGS && all.evicts && !is_swelling && has_stopped())
        .then_some(Rule::FullContainer)
}

/// Whether more than `tolerance` of what a cap seems to bound at these sites may have had another holder too.
pub(super) fn is_cap_in_doubt(sites: &[&Site], window: &Window, tolerance: u64) -> bool {
    let in_doubt =
        Vec::from_iter(sites.iter().copied().filter(|site| site.contents.may_have_had_another_holder));
    !in_doubt.is_empty() && candidates::of_sites(&in_doubt, window).bytes() > tolerance as f64
}

/// Whether it stepped up only as one of a few threads began. Each has its stack, its arena and libraries' buffers.
pub(super) fn follows_new_threads(record: &Record, candidate: &Candidate, window: &Window) -> bool {
    let Some(threads) = record.gauge(Quantity::Threads).filter(|_| !candidate.source.is_count()) else {
        return false;
    };
    let counts =
        trend::floor(&Vec::from_iter(window.indices.iter().map(|index| threads.values[*index] as f64)));
    let starts = trend::steps(&counts);
    let is_rare =
        starts.len() < LEAST_READINGS && counts[counts.len() - 1] - counts[0] <= HANDLES_IN_FLIGHT as f64;
    is_rare
        && candidates::follows(&candidate.kept, |index| {
            starts.contains(&index) || starts.contains(&(index - 1))
        })
}
