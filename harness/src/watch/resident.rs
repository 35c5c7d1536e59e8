//! Follows the part of a watched program's RSS that its live blocks do not explain.

use std::time::{Duration, Instant};

use super::totals::Totals;
use super::tracker::Tracker;
use crate::diagnose::{Residency, residency_findings};
use crate::probe::process::available_memory;
use crate::report::Ledger;
use crate::report::units::size;
use crate::{Cause, Finding};

/// Reading smaps walks the page tables, so it is not done at every mark.
const LEDGER_INTERVAL: Duration = Duration::from_millis(500);
const TOUCH_NOISE: i64 = 256 << 10;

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
    /// The most anonymous RSS at which a ledger has been taken.
    ledger_peak: u64,
    /// The last reading at which much more had been touched.
    last_touch: u32,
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
            || totals.status.anonymous_bytes > self.ledger_peak + self.ledger_peak / 100
            || self.ledger_time.is_none_or(|time| time.elapsed() > LEDGER_INTERVAL)
        {
            let (ledger, files) = tracker.ledger();
            if ledger.rss_bytes > 0 {
                (self.ledger, self.files, self.ledger_time) = (Some(ledger), files, Some(Instant::now()));
                self.ledger_peak = self.ledger_peak.max(totals.status.anonymous_bytes);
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
        let gain = now.touched_since(start) - self.most_touched.touched_since(start);
        if self.readings == 1 || is_alike && gain > 0 {
            self.last_touch = if gain > TOUCH_NOISE { self.readings } else { self.last_touch };
            self.most_touched = now;
        }
        self.last = totals.clone();
    }

    /// `known` are the findings about the heap and the mappings.
    pub fn findings(&self, known: &[Finding]) -> Vec<Finding> {
        let Some(start) = &self.start else { return Vec::new() };
        // What `brk` or a raw system call has added is in no table, but was not allocated before either.
        let is_untraced =
            |finding: &&Finding| finding.cause == Some(Cause::MappingLeak) && finding.stack.is_empty();
        let untraced: u64 = known.iter().filter(is_untraced).map(|finding| finding.bytes).sum();
        let mut end = Residency { files: self.files.clone(), ..self.most_touched.clone() };
        end.allocated_bytes += untraced as i64;
        let mut findings = residency_findings(start, &end, None);
        findings.retain(|finding| finding.cause != Some(Cause::AllocatorRetention));
        // A runtime that reserves more than the machine has, and carves it up itself, can leak inside that.
        let untouched = (end.allocated_bytes - end.anonymous_bytes).max(0) as u64;
        if 3 * self.last_touch > 2 * self.readings && available_memory().is_some_and(|room| untouched > room)
        {
            for finding in findings.iter_mut().filter(|finding| finding.cause == Some(Cause::FirstTouch)) {
                finding.cause = None;
                finding.evidence = format!(
                    "it had not levelled off, and {} is reserved, which is more than there is",
                    size(untouched)
                );
                finding.advice =
                    "Run for longer. If it never levels off, an allocator of the program's own is leaking."
                        .into();
            }
        }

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
