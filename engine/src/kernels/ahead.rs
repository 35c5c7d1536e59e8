//! Fetches memory before it is used, in four streams at once.
//!
//! A core's own prefetcher keeps a few lines in flight for each page that is being read, so one stream leaves a
//! fifth of the bandwidth unused.

use crate::simd::prefetch;

const CACHE_LINE: usize = 64;
const STREAMS: usize = 4;
const STREAM_BYTES: usize = 4 << 10;
/// A stretch of memory whose quarters are fetched side by side.
const WINDOW: usize = STREAMS * STREAM_BYTES;
const ROUND: usize = STREAMS * CACHE_LINE;

/// For memory that will be read in order.
#[derive(Clone)]
pub(super) struct Ahead {
    /// How far the fetching has come, and should have, if it went in order too.
    next: *const u8,
    due: *const u8,
    end: *const u8,
    pace: usize,
}

impl Ahead {
    /// Fetches `bytes` in steps of `pace`, from a window past `start`. Nothing needs to be valid.
    #[inline(always)]
    pub fn new(start: *const u8, bytes: usize, pace: usize) -> Self {
        let due = start.wrapping_add(WINDOW);
        Self {
            next: due.map_addr(|address| address.next_multiple_of(ROUND)),
            due,
            end: due.wrapping_add(bytes),
            pace,
        }
    }

    /// For weights that are in the cache already.
    #[inline(always)]
    pub fn none() -> Self {
        Self::new(std::ptr::null(), 0, 0)
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        self.due = self.due.wrapping_add(self.pace).min(self.end);
        while self.next < self.due {
            let first = self.next.map_addr(|address| address / WINDOW * WINDOW + address % WINDOW / STREAMS);
            for stream in 0..STREAMS {
                prefetch(first.wrapping_add(stream * STREAM_BYTES));
            }
            self.next = self.next.wrapping_add(ROUND);
        }
    }
}
