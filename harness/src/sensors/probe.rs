//! This process's own memory, by jemalloc's figures and the kernel's.

use std::io;

use plateau_tracer::unwind::modules::Module;

use super::gpu::{Devices, Use};
use super::install;
use super::jemalloc::Jemalloc;
use super::mappings::Mappings;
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

    /// Its memory on GPUs. This allocates, but only in a process that has loaded CUDA's driver.
    pub(crate) fn gpu(&self) -> Use {
        let is_driver = |module: &Module| module.name.to_str().is_ok_and(|name| name.contains("libcuda.so"));
        match Module::find(is_driver) {
            Some(_) => Devices::read().of(&self.process, &Mappings::read(&self.process)),
            None => Use::None,
        }
    }

    /// What NVIDIA's driver counts as this process's memory on its GPUs, or as all processes' where it does not say
    /// whose is whose. `None` without CUDA, or if that cannot be read. It allocates if CUDA is loaded.
    pub fn gpu_bytes(&self) -> Option<u64> {
        self.gpu().bytes()
    }

    /// Calls that have allocated or reallocated so far, from Rust or C, on any thread.
    pub fn allocations(&self) -> u64 {
        install::allocations()
    }
}
