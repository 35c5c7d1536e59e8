//! The readings of one process.

use serde::{Deserialize, Serialize};

use super::holder::{Contents, Holder, Holding, NoSearch};
use super::stacks::StackId;
use super::work::{Phase, Unit, Work};

/// What a reading was taken at.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Boundary {
    /// The subject is loaded, and has done no work yet.
    Start,
    Call,
    Round,
    /// No particular point of the program's work.
    #[default]
    Unmarked,
    /// The program has begun to exit.
    End,
}

/// What the kernel, the tracer and the allocator counted at one reading.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Footprint {
    /// Anonymous and shared memory, resident or swapped out.
    pub resident_bytes: u64,
    /// Resident pages of programs, libraries and other files on disk.
    pub file_bytes: u64,
    /// What the traced blocks take of the resident bytes, with their allocator's headers and rounding.
    pub block_bytes: u64,
    /// The headers and rounding alone.
    pub overhead_bytes: u64,
    /// What the allocator, and an interpreter's pools, have free. Not all of it need be resident.
    pub free_bytes: u64,
    /// On GPUs, by PyTorch's own count: its tensors, and all that it has taken from the driver for them.
    #[serde(default)]
    pub gpu_tensor_bytes: u64,
    #[serde(default)]
    pub gpu_reserved_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub boundary: Boundary,
    pub work: Work,
    pub seconds: f64,
    /// The most tokens in one marked call so far.
    pub largest_call: u64,
    /// These three are 0 in a process that is not traced.
    pub allocations: u64,
    pub live_blocks: u64,
    /// The places in the code that have been on an allocation's stack so far.
    pub known_frames: u64,
    /// In a process that was attached to, how many blocks from before that have been freed.
    #[serde(default)]
    pub older_freed: u64,
    /// Where a collector says: how often it has run, and how often on all its heap.
    #[serde(default)]
    pub collections: [u64; 2],
    /// The CPU time of all its threads, and the time for which its main thread has waited for a CPU.
    #[serde(default)]
    pub cpu_seconds: f64,
    #[serde(default)]
    pub delayed_seconds: f64,
    #[serde(default)]
    pub footprint: Footprint,
}

impl Reading {
    pub fn count(&self, unit: Unit) -> f64 {
        match unit {
            Unit::Reload => self.work.reloads as f64,
            Unit::Cancel => self.work.cancels as f64,
            Unit::Request => self.work.requests as f64,
            Unit::Step | Unit::Call => self.work.steps as f64,
            Unit::Token => self.work.tokens() as f64,
            Unit::Round => self.work.rounds as f64,
            Unit::Second => self.seconds,
        }
    }
}

/// Blocks that were first seen at the same reading, and first missed at the same one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cohort {
    pub born: u32,
    pub died: Option<u32>,
    pub bytes: u64,
    pub blocks: u64,
    /// The part of `bytes` that is in large blocks, and was not resident when they were first seen.
    #[serde(default)]
    pub untouched_bytes: u64,
}

impl Cohort {
    pub fn is_live_at(&self, reading: usize) -> bool {
        self.born as usize <= reading && self.died.is_none_or(|died| died as usize > reading)
    }

    /// The readings at which it is live, in a record of so many.
    pub fn life(&self, readings: usize) -> std::ops::Range<usize> {
        self.born as usize..self.died.map_or(readings, |died| died as usize)
    }
}

/// Blocks that were made during one call, and are still live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Birth {
    /// Counted from 1.
    pub call: u64,
    pub phase: Option<Phase>,
    /// The totals when that call ended.
    pub work: Work,
    pub bytes: u64,
    pub blocks: u64,
}

/// The kind of memory that a block is in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Domain {
    /// That of `malloc`, or of an interpreter's pools.
    #[default]
    Heap,
    Mapping,
    /// The GPU of this number.
    Gpu(u8),
    /// A collected heap, of whose objects the runtime gives a sample. Each stands for the bytes that were allocated around it.
    Sampled,
}

impl Domain {
    pub fn gpu(self) -> Option<u8> {
        if let Self::Gpu(number) = self { Some(number) } else { None }
    }
}

/// Everything that one stack allocated and a reading saw.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Site {
    pub stack: StackId,
    pub domain: Domain,
    /// Whether it is made in starting a thread.
    pub is_of_a_thread: bool,
    pub cohorts: Vec<Cohort>,
    /// Its other blocks, which were in reference cycles and waiting for the collector.
    pub garbage: Vec<Cohort>,
    /// The garbage that collections at the program's marks have freed, which no reading saw.
    pub collected_bytes: u64,
    /// Empty where calls are not known.
    pub births: Vec<Birth>,
    pub holding: Option<Holding>,
    /// An index into the record's holders.
    pub holder: Option<usize>,
    pub contents: Contents,
}

impl Site {
    pub fn is_lost(&self) -> bool {
        matches!(self.holding, Some(Holding::Lost | Holding::LostReference))
    }
}

/// What a gauge measures.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Quantity {
    /// The allocator's exact total, where blocks are not traced.
    Heap,
    /// Address space that is neither the allocator's nor a site's.
    AddressSpace,
    /// Anonymous and shared memory, resident or swapped out.
    Resident,
    /// The most of that between two readings, where blocks are not traced and there are no marks.
    Peaks,
    /// The part of that which no block, no mapping and no free page of the allocator's accounts for.
    Unexplained,
    /// The pages of a large buffer that were written some time after it was made.
    Touched,
    /// Files and segments that live in memory.
    SharedFiles,
    /// The same, where it cannot be told that they are this program's.
    StrayFiles,
    /// The resident pages of a mapped file.
    MappedFile,
    Threads,
    Descriptors,
    Children,
    /// The bytes of KV blocks that are taken while there is no request.
    KvBlocks,
    /// Memory on GPUs.
    Device,
    /// What is resident of glibc's free chunks, where blocks are not traced.
    FreeChunks,
    /// What a collector has left in its heap, whose pages are then not counted.
    Survivors,
    /// The pages that a forked process shared with its parent, and now has its own copy of.
    Copied,
    /// The resident pages of an allocator inside the program or a library.
    Arena,
}

impl Quantity {
    pub fn is_count(self) -> bool {
        matches!(self, Self::Threads | Self::Descriptors | Self::Children)
    }
}

/// A figure that has no blocks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Gauge {
    pub quantity: Quantity,
    /// What it is of, in words.
    pub object: Option<String>,
    pub stack: Option<StackId>,
    /// The size of one of the things that it is made of, or 0.
    pub block_bytes: u64,
    /// One for each reading.
    pub values: Vec<i64>,
}

/// Resident memory that the program has freed and its allocator has kept.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Retention {
    pub bytes: u64,
    /// What a purge gave back, if there was one.
    pub purged_bytes: Option<u64>,
}

/// What manages a process's memory above its allocator.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Runtime {
    #[default]
    Native,
    /// It keeps small caches of its own. Its garbage was collected before the readings.
    Interpreted,
    /// It collects and resizes its heap when it sees fit.
    Collected,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// Its name and id, where there is more than the subject.
    pub process: Option<String>,
    /// 0 for the subject.
    #[serde(skip)]
    pub pid: u32,
    /// Whether its blocks on the heap are seen, one by one or as an exact total.
    pub sees_heap: bool,
    /// Whether it is there only to start other programs.
    pub is_launcher: bool,
    /// Whether it stood at the same point of its work for each reading.
    pub is_paused: bool,
    pub runtime: Runtime,
    /// Whether, beside a collected heap, it has a C heap that is freed by hand.
    pub has_own_c_heap: bool,
    /// Whether samples of its collected heap cover all its threads, and the whole run.
    pub is_heap_sampled: bool,
    /// How long it was watched, and the allocations that it made in that time.
    pub seconds: f64,
    pub allocations: u64,
    /// How often its tracer had no room.
    pub dropped: u64,
    /// Why it has no tracer, if it was meant to.
    pub no_table: Option<String>,
    /// Why the memory of a GPU that it had open was not read.
    pub unread_gpu: Option<String>,
    /// How to look into its collected heap with that runtime's own tools.
    pub heap_tools: Option<String>,
    /// Its interpreter's name and version, and where it has loaded packages from.
    pub python: Option<String>,
    pub package_folders: Vec<String>,
    /// What the user should know of how it was watched.
    pub notes: Vec<String>,
    /// Whether the run went on without it.
    pub has_ended_early: bool,
    /// Whether it ended by itself, and was not stopped or left running.
    pub has_exited: bool,
    pub readings: Vec<Reading>,
    pub sites: Vec<Site>,
    /// The host's blocks of all other sites, which are small and changed only while code was being loaded.
    pub other_blocks: Vec<Cohort>,
    pub holders: Vec<Holder>,
    pub no_search: Option<NoSearch>,
    /// In a notebook's kernel, the file name in each cell's frames and the name that the notebook shows.
    pub cells: Vec<(String, String)>,
    pub gauges: Vec<Gauge>,
    pub retention: Retention,
}

impl Record {
    pub fn gauge(&self, quantity: Quantity) -> Option<&Gauge> {
        self.gauges.iter().find(|gauge| gauge.quantity == quantity)
    }

    pub fn holder_of(&self, site: &Site) -> Option<&Holder> {
        site.holder.map(|index| &self.holders[index])
    }

    /// A path through a collected heap shows that a block is held, and names only the collector's own variables.
    pub fn forget_holders(&mut self) {
        self.holders.clear();
        for site in &mut self.sites {
            let held = Holding::Held { steps: Vec::new(), is_chain: false };
            site.holding = site
                .holding
                .take()
                .filter(|_| site.domain != Domain::Mapping)
                .map(|holding| if holding.is_reachable() { held } else { holding });
            site.holder = None;
        }
    }

    /// Whether it has the allocator's exact total in place of blocks.
    pub fn is_survey(&self) -> bool {
        self.gauge(Quantity::Heap).is_some()
    }

    /// The most anonymous and shared memory at any reading.
    pub fn peak_bytes(&self) -> u64 {
        self.gauge(Quantity::Resident)
            .and_then(|gauge| gauge.values.iter().max())
            .map_or(0, |peak| *peak as u64)
    }
}
