//! Reading memory: jemalloc's statistics, the kernel's, and the stacks of what is live.

pub mod hooks;
mod jemalloc;
pub(crate) mod ledger;
pub(crate) mod process;
pub(crate) mod series;
pub(crate) mod symbols;

use std::io;

use jemalloc::Jemalloc;
pub use jemalloc::{HeapStats, SizeClass};
use process::Process;
pub use process::Status;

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
        let before = hooks::allocations();
        drop(std::hint::black_box(Box::new(0u8)));
        if hooks::allocations() == before {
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
        hooks::allocations()
    }
}
