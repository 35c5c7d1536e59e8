//! Follows the part of a watched program's RSS that its live blocks do not explain.

use std::time::{Duration, Instant};

use super::totals::Totals;
use super::tracker::Tracker;
use crate::diagnose::{Residency, residency_findings};
use crate::report::Ledger;
use crate::{Cause, Finding};

/// Reading smaps walks the page tables, so it is not done at every mark.
const LEDGER_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct ResidentMemory {
    start: Option<Residency>,
    processes: Option<usize>,
    /// New blocks are often untouched, and would hide old ones being touched. So the moment at which
    /// most had been touched is kept, not the last.
    most_touched: Residency,
    last: Totals,
    files: std::collections::BTreeMap<String, i64>,
    pub ledger: Option<Ledger>,
    ledger_time: Option<Instant>,
    readings: u32,
    /// What a purge at the end gave back.
    pub released_bytes: i64,
}

/// What the allocator holds free, as far as that can be resident.
fn held(totals: &Totals) -> i64 {
    totals.free_bytes.min(totals.status.anonymous_bytes) as i64
}

impl ResidentMemory {
    pub fn note(&mut self, totals: &Totals, tracker: &Tracker) {
        self.readings += 1;
        if self.readings.is_power_of_two()
            || self.ledger_time.is_none_or(|time| time.elapsed() > LEDGER_INTERVAL)
        {
            let (ledger, files) = tracker.ledger();
            if ledger.rss_bytes > 0 {
                (self.ledger, self.files, self.ledger_time) = (Some(ledger), files, Some(Instant::now()));
            }
        }
        let anonymous_bytes = totals.status.anonymous_bytes as i64;
        let now = Residency {
            anonymous_bytes,
            purged_bytes: Some(anonymous_bytes - held(totals)),
            // Without a traced heap nothing can be said of anonymous memory here.
            allocated_bytes: totals
                .heap_bytes
                .map_or(anonymous_bytes, |heap| (heap + totals.mapped_bytes) as i64),
            ..Residency::default()
        };
        let start = self.start.get_or_insert_with(|| Residency { files: self.files.clone(), ..now.clone() });
        // A child's RSS includes the pages that it shares with its parent.
        let is_alike = totals.processes <= *self.processes.get_or_insert(totals.processes);
        if self.readings == 1 || is_alike && now.touched_since(start) > self.most_touched.touched_since(start)
        {
            self.most_touched = now;
        }
        self.last = totals.clone();
    }

    pub fn findings(&self) -> Vec<Finding> {
        let Some(start) = &self.start else { return Vec::new() };
        let mut findings = residency_findings(
            start,
            &Residency { files: self.files.clone(), ..self.most_touched.clone() },
            None,
        );
        findings.retain(|finding| finding.cause != Some(Cause::AllocatorRetention));

        // Every allocator holds a little. It is a finding when it is a real share of the process.
        let anonymous = self.last.status.anonymous_bytes as i64;
        let held = held(&self.last)
            .min(anonymous - self.last.heap_bytes.unwrap_or(0) as i64)
            .max(self.released_bytes.min(held(&self.last)));
        let released = self.released_bytes.clamp(0, held.max(0));
        let end = Residency {
            anonymous_bytes: released,
            purged_bytes: Some(0),
            fragmented_bytes: held - released,
            ..Residency::default()
        };
        findings.extend(
            residency_findings(&Residency::default(), &end, None)
                .into_iter()
                .filter(|_| held > anonymous / 10),
        );
        findings
    }
}
