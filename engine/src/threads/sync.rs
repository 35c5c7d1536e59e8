//! The real atomics and ways to wait.

pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
pub(super) use std::thread::{park, yield_now};
use std::time::{Duration, Instant};

/// Covers the gaps inside a step. After that a waiting thread offers its core to others.
const SPINS: u32 = 512;
/// Covers the gap between steps. After that a worker sleeps.
pub(super) const PARK_AFTER: Duration = Duration::from_millis(2);

pub(super) fn happens_soon(ready: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..SPINS {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() >= PARK_AFTER {
            return false;
        }
        yield_now();
    }
}
