//! The causes of growth, and the verdicts that they lead to.

use crate::named::named_enum;

named_enum! {
    /// Why memory grew, or the subject ran out of something. The first five and the last are leaks.
    pub enum Cause {
        /// Live bytes keep rising, even when the inputs repeat.
        Leak = "leak",
        /// Live bytes rise with new inputs only, and did not level off.
        GrowingCache = "growing-cache",
        /// Mappings outside the heap keep rising.
        MappingLeak = "mapping-leak",
        /// Threads, descriptors or child processes keep rising.
        ResourceLeak = "resource-leak",
        /// KV blocks are still taken when no request is left.
        KvLeak = "kv-leak",
        /// Live bytes rise, then level off.
        BoundedCache = "bounded-cache",
        /// Live bytes step up only at a new largest batch.
        HighWater = "high-water",
        /// Memory that was already allocated is written for the first time.
        FirstTouch = "first-touch",
        /// The allocator holds pages that the program has freed.
        AllocatorRetention = "allocator-retention",
        /// Pages of a mapped file are read, which the kernel can drop again.
        PageCache = "page-cache",
        /// A server that had been answering began to fail requests.
        FailingRequests = "failing-requests",
        /// Memory on a GPU keeps rising.
        GpuLeak = "gpu-leak",
    }
}

impl Cause {
    /// The ten causes of growth in a process's own memory.
    pub const OF_GROWTH: &[Self] = Self::ALL.split_at(Self::FailingRequests as usize).0;

    pub fn verdict(self) -> Verdict {
        match self {
            Self::FailingRequests => Verdict::Inconclusive,
            Self::GpuLeak => Verdict::Leak,
            _ if self <= Self::KvLeak => Verdict::Leak,
            _ => Verdict::Clean,
        }
    }
}

named_enum! {
    /// In order of severity.
    pub enum Verdict {
        Clean = "clean",
        Inconclusive = "inconclusive",
        Leak = "leak",
    }
}
