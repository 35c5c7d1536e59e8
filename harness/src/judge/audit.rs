//! Checks a balance against counts that were kept apart from it. It shares no code with the rules.

use super::balance::Balance;
use crate::evidence::Quantity;

/// The bytes by which the entries miss the kernel's count, or the blocks in them miss the tracer's. `None` if they add up.
pub(super) fn discrepancy(Balance { record, end, entries, placed_bytes }: &Balance) -> Option<u64> {
    let footprint = Some(record.readings[*end].footprint).filter(|footprint| footprint.resident_bytes > 0)?;
    let sum_of = |quantity| {
        record
            .gauges
            .iter()
            .filter(|gauge| gauge.quantity == quantity)
            .map(|gauge| gauge.values[*end])
            .sum::<i64>()
    };
    let by_kernel = (footprint.resident_bytes + footprint.file_bytes) as i64 + sum_of(Quantity::SharedFiles);
    let by_tracer = (footprint.block_bytes - footprint.overhead_bytes) as i64
        - if footprint.block_bytes > 0 { sum_of(Quantity::Touched) } else { 0 };
    let in_entries: i64 = entries.iter().map(|(_, bytes)| bytes[*end]).sum();
    Some(in_entries.abs_diff(by_kernel).max(placed_bytes.abs_diff(by_tracer))).filter(|bytes| *bytes > 0)
}
