//! Fetches memory before it is used, in the order that this CPU reads fastest.

use std::sync::LazyLock;

use crate::simd::prefetch;

const CACHE_LINE: usize = 64;
const STREAMS: usize = 4;
const STREAM_BYTES: usize = 4 << 10;
/// What is fetched at once: a line of each stream, or as many lines in a row.
const ROUND: usize = STREAMS * CACHE_LINE;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// Four pages side by side. An Intel core's own prefetcher keeps a few lines in flight for each page that is being
    /// read, so one stream leaves a fifth of the bandwidth unused.
    Streams,
    /// One line after another, which an AMD core reads a sixth faster than four streams.
    Sequential,
}

impl Order {
    #[inline(always)]
    pub fn of_this_cpu() -> Self {
        static ORDER: LazyLock<Order> =
            LazyLock::new(|| if is_amd() { Order::Sequential } else { Order::Streams });
        *ORDER
    }
}

#[cfg(target_arch = "x86_64")]
fn is_amd() -> bool {
    let vendor = std::arch::x86_64::__cpuid(0);
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd() -> bool {
    false
}

/// For memory that will be read in order.
#[derive(Clone)]
pub(super) struct Ahead {
    /// How far the fetching has come, and should have, if it went in order too.
    next: *const u8,
    due: *const u8,
    end: *const u8,
    pace: usize,
    /// Between the lines of a round.
    stride: usize,
}

impl Ahead {
    /// Fetches `bytes` in steps of `pace`, from some pages past `start`. Nothing needs to be valid.
    #[inline(always)]
    pub fn new(start: *const u8, bytes: usize, pace: usize) -> Self {
        let (stride, distance) = match Order::of_this_cpu() {
            Order::Streams => (STREAM_BYTES, STREAMS * STREAM_BYTES),
            Order::Sequential => (CACHE_LINE, 6 << 10),
        };
        let due = start.wrapping_add(distance);
        let next = due.map_addr(|address| address.next_multiple_of(ROUND));
        Self { next, due, end: due.wrapping_add(bytes), pace, stride }
    }

    /// For weights that are in the cache already.
    #[inline(always)]
    pub fn none() -> Self {
        let nowhere = std::ptr::null();
        Self { next: nowhere, due: nowhere, end: nowhere, pace: 0, stride: CACHE_LINE }
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        self.due = self.due.wrapping_add(self.pace).min(self.end);
        while self.next < self.due {
            // The quarters of a window are fetched side by side.
            let within_window = STREAMS * self.stride - 1;
            let first = self
                .next
                .map_addr(|address| (address & !within_window) + (address & within_window) / STREAMS);
            for stream in 0..STREAMS {
                prefetch(first.wrapping_add(stream * self.stride));
            }
            self.next = self.next.wrapping_add(ROUND);
        }
    }
}
