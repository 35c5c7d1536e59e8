//! A report's balance: filling it in, and showing it as a line or a table.

use super::balance::{BalanceEntry, entries, history};
use super::gpu_balance::GpuBalance;
use super::result::Report;
use super::tables::Table;
use crate::evidence::{Quantity, Stacks};
use crate::judge::{Balance, Kind};
use crate::units::size;

/// A kind with less than one part in this many is left off the terminal's line, unless it grows or is unknown.
const SMALLEST_PART: u64 = 100;

impl Report {
    pub(super) fn set_balance(&mut self, balances: &[Balance], stacks: &Stacks) {
        self.balance = balances.iter().flat_map(|balance| entries(balance, stacks)).collect();
        self.gpu_balance = GpuBalance::of(balances);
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
