//! How much of a process the tracer sees, and if it is not all, why.

use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::protocol::{Flag, Shared};

use super::arenas::{ARROW_LIBRARY, ARROW_POOL};
use super::obstacle::{Obstacle, no_table};
#[cfg(target_arch = "x86_64")]
use super::program::Contents;
use super::watched::WatchedProcess;
use crate::evidence::NoSearch;
use crate::sensors::process::Process;

impl WatchedProcess {
    pub(super) fn shared(&self) -> Option<&Shared> {
        self.attached.as_ref().map(|attached| &*attached.shared)
    }

    /// The allocator that takes its blocks round the tracer.
    fn own_allocator(&self) -> Option<&'static str> {
        let has = |flag| self.shared().is_some_and(|shared| shared.has(flag));
        (self.contents.allocator)
            .or(has(Flag::OwnMalloc).then_some("a malloc of its own"))
            .or(has(Flag::OwnPythonAllocator).then_some("Python's, for small objects"))
    }

    /// CPython contains mimalloc, and does not use it.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn is_traceable(&self) -> bool {
        let Contents { allocator, is_shell, collector, is_python, .. } = self.contents;
        (allocator.is_none() || is_python) && !is_shell && collector.is_none()
    }

    /// Its shim's memory, if that shows its heap.
    pub fn traced(&self) -> Option<&Shared> {
        self.shared().filter(|_| self.own_allocator().is_none() && !self.contents.is_shell)
    }

    pub(super) fn why_untraced(&self, was_started_here: bool) -> Option<String> {
        let Self { name, process: Process { pid, .. }, .. } = self;
        match &self.obstacle {
            Some(Obstacle::IdleFork) => return None,
            Some(Obstacle::NoTable(cause)) => return Some(format!("{name} {}", no_table(cause))),
            Some(Obstacle::Refused(cause)) => {
                return Some(format!("{name} (process {pid}) was not attached to: {cause}"));
            }
            None => {}
        }
        Some(match self.own_allocator() {
            _ if self.traced().is_some() || self.contents.is_shell && was_started_here => return None,
            Some(allocator) if was_started_here || self.attached.is_some() => {
                format!("{name} has its own allocator ({allocator})")
            }
            _ if !was_started_here => format!("{name} (process {pid}) was running without the tracer"),
            _ => format!("{name} did not load the shim, as a static, set-uid or musl program does not"),
        })
    }

    /// Why its heap is not searched for holders. Most collectors store pointers in forms of their own.
    pub(super) fn why_unsearched(&self) -> Option<NoSearch> {
        match self.contents.collector {
            Some(collector) if !collector.leaves_c_heap_alone() => Some(NoSearch::CollectedHeap),
            _ => self.shared()?.has(Flag::UnknownPython).then_some(NoSearch::UnknownPython),
        }
    }

    pub(super) fn python(&self) -> Option<String> {
        let [minor, micro] = &self.shared().filter(|shared| shared.has(Flag::Python))?.python;
        Some(format!("CPython 3.{}.{}", minor.load(Relaxed), micro.load(Relaxed)))
    }

    pub(super) fn notes(&self, was_started_here: bool) -> Vec<String> {
        let unknown = self.python().filter(|_| self.why_unsearched() == Some(NoSearch::UnknownPython));
        let unknown = unknown.map(|python| {
            format!(
                "This {python} is free-threaded, or not one of 3.8 to 3.15, so its frames and objects cannot be read. Every block is \
                 traced, with its native stack. For Python's lines and holders, run it once on a default build of one of those."
            )
        });
        let [variable, value] = ARROW_POOL;
        let mut mappings = self.last_mappings.iter().flat_map(|(mappings, _)| &mappings.all);
        let has_arrow =
            mappings.any(|mapping| mapping.path.as_ref().is_some_and(|path| path.contains(ARROW_LIBRARY)));
        let arrow = (has_arrow && was_started_here && std::env::var_os(variable).is_none()).then(|| {
            format!(
                "Arrow ran with {variable}={value}, so that its buffers have lines and holders. To see what its own \
                 allocator keeps, set that to mimalloc or jemalloc."
            )
        });
        unknown.into_iter().chain(arrow).collect()
    }

    /// What is seen of it, for `--verbose`.
    pub(super) fn describe(&self, was_started_here: bool) -> String {
        let Self { name, process: Process { pid, .. }, .. } = self;
        let Some(shared) = self.traced() else {
            let reason = self.why_untraced(was_started_here).unwrap_or_else(|| {
                let is_fork = matches!(self.obstacle, Some(Obstacle::IdleFork));
                format!(
                    "{name} {}",
                    if is_fork { "is a fork that has allocated little so far" } else { "is a shell" }
                )
            });
            return format!("process {pid} is read from /proc alone: {reason}");
        };
        let others =
            (!shared.has(Flag::Attached)).then_some(", C++'s new, CUDA's allocations and files in memory");
        let python = (shared.has(Flag::Python) && !shared.has(Flag::UnknownPython))
            .then(|| format!(", and the objects and lines of CPython 3.{}", shared.python[0].load(Relaxed)));
        format!(
            "process {pid} ({name}) is traced: the malloc and mmap families{}{}",
            others.unwrap_or_default(),
            python.unwrap_or_default()
        )
    }

    /// About how many blocks it has from before its table, as a fork does.
    pub fn older_blocks(&self) -> u64 {
        const BYTES_PER_BLOCK: u64 = 256;
        self.traced()
            .filter(|shared| shared.has(Flag::Late))
            .map_or(0, |_| self.first_bytes / BYTES_PER_BLOCK)
    }

    pub(super) fn is_shell(&self) -> bool {
        self.contents.is_shell
    }

    pub(super) fn has_shim(&self) -> bool {
        self.attached.is_some() || matches!(self.obstacle, Some(Obstacle::IdleFork))
    }
}
