//! When a program that makes marks needs a reading besides those that are due.
//!
//! Readings grow apart as a run goes on, so growth could otherwise fall after the last one.

use crate::evidence::Sample;
use crate::thresholds::{BLOCK_TOLERANCE, LONGEST_WAITS, PAGE_TOLERANCE, READING_STEP};

/// The highest that a figure has been at a reading, and where it began.
#[derive(Default)]
struct Peak(Option<[u64; 2]>);

impl Peak {
    /// Each new peak is higher by a share of all the growth so far, so there are few.
    fn is_passed_by(&mut self, bytes: u64, least_step: u64) -> bool {
        let [first, highest] = self.0.get_or_insert([bytes; 2]);
        let step = (((*highest - *first) as f64 * READING_STEP) as u64).max(least_step);
        let is_passed = bytes > *highest + step;
        if is_passed {
            *highest = bytes;
        }
        is_passed
    }
}

#[derive(Default)]
pub(super) struct Peaks {
    heap: Peak,
    resident: Peak,
}

impl Peaks {
    pub fn is_passed_by(&mut self, sample: &Sample) -> bool {
        let by_heap = self.heap.is_passed_by(sample.heap_bytes.unwrap_or(0), BLOCK_TOLERANCE);
        self.resident.is_passed_by(sample.anonymous_bytes + sample.shared_bytes, PAGE_TOLERANCE) || by_heap
    }
}

/// In seconds.
#[derive(Default)]
pub(super) struct MarkTimes {
    last: Option<f64>,
    longest_wait: Option<f64>,
}

impl MarkTimes {
    pub fn note(&mut self, now: f64) {
        if let Some(last) = self.last.replace(now) {
            self.longest_wait = Some(self.longest_wait.unwrap_or(0.0).max(now - last));
        }
    }

    /// Whether the program seems to have gone on to work that it does not mark.
    pub fn is_overdue(&self, now: f64) -> bool {
        self.last.zip(self.longest_wait).is_some_and(|(last, wait)| now - last > LONGEST_WAITS * wait)
    }
}
