//! The balance of each process, as reports hold it, and of all of them over time.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::evidence::Stacks;
use crate::judge::{Balance, Kind, Rule};

/// The moments at which the processes are added up for the chart.
const MOMENTS: usize = 190;

#[derive(Debug, Clone, Serialize)]
pub struct BalanceEntry {
    pub kind: Kind,
    /// Resident at the end, and at the reading at which its process was largest.
    pub bytes: u64,
    pub bytes_at_peak: u64,
    pub rule: Rule,
    /// The line that made most of it, for a finding's entry or a large part of start-up.
    pub location: Option<String>,
    /// `None` unless there were several.
    pub process: Option<String>,
}

/// The bytes of each kind at one moment.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Moment {
    pub seconds: f64,
    pub bytes: BTreeMap<Kind, u64>,
}

pub(super) fn entries(Balance { record, end, entries, .. }: &Balance, stacks: &Stacks) -> Vec<BalanceEntry> {
    let peak =
        (0..record.readings.len()).max_by_key(|index| record.readings[*index].footprint.resident_bytes);
    let mut sums = BTreeMap::new();
    for (place, bytes) in entries {
        let sum = sums
            .entry((place.kind, place.rule, place.stack.and_then(|stack| stacks.line(stack))))
            .or_insert((0, 0));
        *sum = (sum.0 + bytes[*end] as u64, sum.1 + bytes[peak.unwrap_or(*end)] as u64);
    }
    sums.retain(|_, sum| *sum != (0, 0));
    let entry = |((kind, rule, line), (bytes, bytes_at_peak))| {
        let location = Option::map(line, |line| stacks.frame(line).to_string());
        BalanceEntry { kind, bytes, bytes_at_peak, rule, location, process: record.process.clone() }
    };
    sums.into_iter().map(entry).collect()
}

/// Between two of its readings a process is taken to change evenly.
pub(super) fn history(balances: &[Balance]) -> Vec<Moment> {
    let start = balances.iter().map(|balance| balance.record.readings[0].seconds).fold(f64::MAX, f64::min);
    let end = balances.iter().map(|balance| balance.record.readings[balance.end].seconds).fold(0.0, f64::max);
    let moment = |number: usize| {
        let seconds = (start + (end - start) * number as f64 / (MOMENTS - 1) as f64).min(end);
        let mut bytes = BTreeMap::new();
        for Balance { record, end, entries, .. } in balances {
            let readings = &record.readings[..=*end];
            let after = readings.partition_point(|reading| reading.seconds < seconds);
            if seconds < readings[0].seconds || after > *end && record.has_ended_early {
                continue;
            }
            let (before, after) = (after.saturating_sub(1), after.min(*end));
            let wait = readings[after].seconds - readings[before].seconds;
            let share = if wait > 0.0 { (seconds - readings[before].seconds) / wait } else { 0.0 };
            for (place, values) in entries {
                let value = values[before] as f64 + share * (values[after] - values[before]) as f64;
                *bytes.entry(place.kind).or_default() += value as u64;
            }
        }
        Moment { seconds, bytes }
    };
    if end > start { (0..MOMENTS).map(moment).collect() } else { Vec::new() }
}
