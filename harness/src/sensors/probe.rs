//! This process's own memory, by jemalloc's figures and the kernel's.

use std::io;

use super::install;
use super::jemalloc::Jemalloc;
use super::process::{Process, Status};
use crate::evidence::HeapStats;

/// Reads this process's memory without allocating. It needs [`install!`](crate::install).
///
/// ```
/// plateau_harness::install!();
/// fn main() -> std::io::Result<()> {
///     let probe = plateau_harness::Probe::new()?;
///     let (before, calls) = (probe.heap().allocated_bytes, probe.allocations());
///     let block = std::hint::black_box(vec![0u8; 4096]);
///     assert_eq!(probe.heap().allocated_bytes - before, block.len() as u64);
///     assert_eq!(probe.allocations() - calls, 1);
///     Ok(())
/// }
/// ```
pub struct Probe {
    pub(crate) jemalloc: Jemalloc,
    pub(crate) process: Process,
}

impl Probe {
    pub fn new() -> io::Result<Self> {
        let before = install::allocations();
        drop(std::hint::black_box(Box::new(0u8)));
        if install::allocations() == before {
            return Err(io::Error::other(
                "the probe cannot see the heap: add `plateau_harness::install!();` to the program",
            ));
        }
        Ok(Self { jemalloc: Jemalloc::new()?, process: Process::open(std::process::id())? })
    }

    /// jemalloc's totals. Thread caches are off, so differences are exact.
    pub fn heap(&self) -> HeapStats {
        self.jemalloc.stats()
    }

    /// The kernel's totals.
    pub fn status(&self) -> Status {
        self.process.status().unwrap_or_default()
    }

    /// Calls that have allocated or reallocated so far, from Rust or C, on any thread.
    pub fn allocations(&self) -> u64 {
        install::allocations()
    }
}
