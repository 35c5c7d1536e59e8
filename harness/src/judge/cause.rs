//! The causes of growth, the rules that place memory, and the verdicts that they lead to.

use crate::named::named_enum;

named_enum! {
    /// Why memory grew, or the subject ran out of something. The first five and `GpuLeak` are leaks.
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
        /// A phase of the program kept it, and has ended.
        Kept = "kept",
        /// It is in reference cycles, and waits for the collector.
        Garbage = "garbage",
        /// A forked worker has its own copy of pages that it shared with its parent.
        CopyOnWrite = "copy-on-write",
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

    pub(super) fn kind(self) -> Kind {
        match self {
            _ if self.verdict() == Verdict::Leak => Kind::Growing,
            Self::AllocatorRetention => Kind::Free,
            Self::PageCache => Kind::FileBacked,
            Self::Kept => Kind::Kept,
            Self::Garbage => Kind::Garbage,
            Self::CopyOnWrite => Kind::CopyOnWrite,
            _ => Kind::Bounded,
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

named_enum! {
    /// What an entry of a balance is. Charts stack them in this order.
    pub enum Kind {
        FileBacked = "file-backed",
        StartUp = "start-up",
        Kept = "kept",
        Overhead = "overhead",
        Bounded = "bounded",
        CopyOnWrite = "copy-on-write",
        Unknown = "unknown",
        Growing = "growing",
        Garbage = "garbage",
        InFlight = "in-flight",
        Free = "free",
    }
}

named_enum! {
    /// The evidence by which memory was placed. docs/reports.md explains each.
    pub enum Rule {
        Sensor = "sensor",
        BeforeTheWork = "before-the-work",
        Import = "import",
        ShortLived = "short-lived",
        PhaseEnded = "phase-ended",
        Plateau = "plateau",
        Cap = "cap",
        FullContainer = "full-container",
        StaticArray = "static-array",
        LargestCall = "largest-call",
        NewThread = "new-thread",
        Control = "control",
        SteadyRise = "steady-rise",
        LostInALoop = "lost-in-a-loop",
        NeverCollected = "never-collected",
        Unsteady = "unsteady",
        BelowTolerance = "below-tolerance",
        RivalPhase = "rival-phase",
        LateRise = "late-rise",
        MayReplace = "may-replace",
        FreeChunks = "free-chunks",
    }
}
