//! The balance of each process, as reports hold it, and of all of them over time.

use std::collections::BTreeMap;

use serde::Serialize;

use super::result::Report;
use super::tables::Table;
use crate::evidence::{Quantity, Stacks};
use crate::judge::{Balance, Kind, Rule};
use crate::units::size;

/// A kind with less than one part in this many is left off the terminal's line, unless it grows or is unknown.
const SMALLEST_PART: u64 = 100;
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
#[derive(Debug, Clone)]
pub(super) struct Moment {
    pub seconds: f64,
    pub bytes: BTreeMap<Kind, u64>,
}

fn entries(Balance { record, end, entries, .. }: &Balance, stacks: &Stacks) -> Vec<BalanceEntry> {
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
fn history(balances: &[Balance]) -> Vec<Moment> {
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

impl Report {
    pub(super) fn set_balance(&mut self, balances: &[Balance], stacks: &Stacks) {
        self.balance = balances.iter().flat_map(|balance| entries(balance, stacks)).collect();
        self.balance_history = history(balances);
        let counted = |Balance { record, end, .. }: &Balance| {
            let files = record.gauges.iter().filter(|gauge| gauge.quantity == Quantity::SharedFiles);
            let footprint = record.readings[*end].footprint;
            footprint.resident_bytes
                + footprint.file_bytes
                + files.map(|gauge| gauge.values[*end] as u64).sum::<u64>()
        };
        self.balance_total_bytes = balances.iter().map(counted).sum();
    }

    /// The kinds, largest first.
    pub(super) fn balance_line(&self) -> Option<String> {
        let of_kind = |kind: &Kind| {
            (
                *kind,
                self.balance.iter().filter(|entry| entry.kind == *kind).map(|entry| entry.bytes).sum::<u64>(),
            )
        };
        let mut kinds = Vec::from_iter(Kind::ALL.iter().map(of_kind));
        kinds.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let total = Some(self.balance_total_bytes).filter(|total| *total > 0)?;
        let is_shown = |(kind, bytes): &(Kind, u64)| {
            bytes * SMALLEST_PART >= total
                || *bytes > 0 && matches!(kind, Kind::Growing | Kind::Unknown | Kind::Bounded)
        };
        let (shown, others): (Vec<_>, Vec<_>) = kinds.into_iter().partition(is_shown);
        let other = Some(others.iter().map(|(_, bytes)| bytes).sum()).filter(|bytes| *bytes > 0);
        let parts = shown.iter().map(|(kind, bytes)| format!("{kind} {}", size(*bytes)));
        let parts = Vec::from_iter(parts.chain(other.map(|bytes| format!("other {}", size(bytes)))));
        Some(format!("{} at the end: {}", size(total), parts.join(", ")))
    }

    pub(super) fn balance_table(&self) -> Table {
        let row = |entry: &BalanceEntry| {
            let place = entry.location.iter().map(|line| format!(", {}", super::location::file_first(line)));
            let process = entry.process.iter().map(|process| format!(", in {process}"));
            let name = format!("{}{}", entry.kind, String::from_iter(place.chain(process)));
            [name, entry.rule.to_string(), size(entry.bytes), size(entry.bytes_at_peak)]
        };
        Table::new("Balance", ["Kind", "Rule", "At the end", "At the peak"], self.balance.iter().map(row))
    }
}
