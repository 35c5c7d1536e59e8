//! What one sparse reading of a service holds.

use std::collections::BTreeMap;

use crate::evidence::long_series::Point;

/// A figure that is followed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Measure {
    /// The anonymous and shared memory of one process, and of all.
    Process(u32),
    AllProcesses,
    SharedFiles,
    Gpu,
    Threads,
    Descriptors,
    Children,
    /// What the cgroup is charged for beyond the watched processes.
    CgroupAnonymous,
    CgroupShared,
    CgroupKernel,
    CgroupSockets,
}

impl Measure {
    pub fn is_resident(self) -> bool {
        self <= Self::AllProcesses
    }

    /// What it counts, if that is not bytes.
    pub fn noun(self) -> Option<&'static str> {
        match self {
            Self::Threads => Some("thread"),
            Self::Descriptors => Some("descriptor"),
            Self::Children => Some("child process"),
            _ => None,
        }
    }

    /// Whether it counts towards the limit on memory, and is no part of another measure.
    pub fn fills_memory(self) -> bool {
        self.noun().is_none() && !matches!(self, Self::Process(_) | Self::Gpu)
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Levels {
    pub seconds: f64,
    /// The CPU seconds so far, of processes that have ended too.
    pub work: f64,
    pub values: BTreeMap<Measure, f64>,
    /// For each process, its name and id; for another measure, what it is of, where that is known.
    pub names: BTreeMap<Measure, String>,
    pub file_bytes: u64,
    /// Anonymous and shared memory at this instant. The value of a measure is its lowest since the last reading.
    pub resident_bytes: u64,
    /// If a process has a collected heap, how to look into that.
    pub heap_tools: Option<String>,
    pub unread_gpu: Option<String>,
}

impl Levels {
    pub fn point(&self, value: f64) -> Point {
        Point { seconds: self.seconds, work: self.work, value, peak: value }
    }
}
