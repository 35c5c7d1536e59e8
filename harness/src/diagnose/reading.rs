//! What is live at one moment, by site and by gauge.

use super::Work;
use crate::trace::table::Kind;

/// A quantity that has no stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Gauge {
    Threads,
    Descriptors,
    Children,
    /// Address space that neither the allocator nor a traced `mmap` accounts for.
    OtherMappings,
    /// Stands in for the heap of a process that cannot be traced.
    Anonymous,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Key {
    /// By the hash of its stack.
    Site(Kind, u64),
    Gauge(Gauge),
}

impl Key {
    pub fn is_heap(self) -> bool {
        matches!(self, Self::Site(Kind::Heap, _) | Self::Gauge(Gauge::Anonymous))
    }

    pub fn is_count(self) -> bool {
        matches!(self, Self::Gauge(Gauge::Threads | Gauge::Descriptors | Gauge::Children))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Live {
    pub bytes: i64,
    /// Blocks, mappings, threads or descriptors.
    pub count: i64,
}

/// Everything that is live at one moment. What is not listed is zero.
#[derive(Debug, Clone, Default)]
pub(crate) struct Reading {
    pub work: Work,
    pub seconds: f64,
    pub live: Vec<(Key, Live)>,
}
