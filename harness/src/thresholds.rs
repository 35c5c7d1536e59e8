//! Every number that a verdict depends on, with its reason.
//!
//! Shares are of the judged part of a run, which is called its window.

// The tolerance: growth over the window, at the rate of its late part, that counts as none. It is zero
// for blocks that are read while a native program stands still.

/// An interpreter's small caches, and the buffers of a program that is running while it is read, take this
/// much and are not worth a verdict.
pub const BLOCK_TOLERANCE: u64 = 16 << 10;
/// The kernel counts RSS in batches for each CPU, and a huge page comes all at once.
pub const PAGE_TOLERANCE: u64 = 2 << 20;
/// A collected heap is resized as its collector sees fit. V8's young generation alone grows by this much.
pub const COLLECTED_TOLERANCE: u64 = 32 << 20;
/// Samples of a collected heap are some KiB apart, and the runtime's compiler keeps about this much as it warms up.
pub const SAMPLED_TOLERANCE: u64 = 1 << 20;
/// A running program has a few connections, threads or children in use at any reading.
pub const HANDLES_IN_FLIGHT: u64 = 4;
/// Readings that swing widen the default tolerance, up to this share of the process's memory.
pub const WIDEST_TOLERANCE: f64 = 0.25;
/// Growth of up to this share of a process that is not steady, is not lost and is in no container that lengthens, is
/// something small that has yet to settle.
pub const UNSETTLED_SHARE: f64 = 0.001;

// Phases and windows.

/// The fewest readings that can show a repeat, since they have two intervals to compare.
pub const LEAST_READINGS: usize = 3;
/// Floors that take a trend. G1 counts two for each cycle.
pub const LEAST_COLLECTIONS: u64 = 6;
/// Without marks, a reading catches the program at any point of its work.
pub const LEAST_UNMARKED_READINGS: usize = 12;
/// A program frees everything on its way out, with hardly an allocation and in little time.
pub const SHUTDOWN: f64 = 0.04;
/// A loop that keeps this share of its blocks is building something. Serving requests keeps far fewer.
pub const LOADING: f64 = 0.1;
/// A phase shorter than this share of the longest is set-up or reporting, and cannot show a leak by its rate alone.
pub const SMALLEST_PHASE: f64 = 0.25;
/// A last phase of less than this many seconds, after which the program ends by itself, is its report.
pub const BRIEF_PHASE_SECONDS: f64 = 1.0;
/// About what tracing adds to each allocation. It is left out of a phase's length, which would otherwise favour busy ones.
pub const TRACING_SECONDS: f64 = 50e-9;
/// A process that lived for less of the run than this share need not be judged.
pub const BRIEF_PROCESS: f64 = 1.0 / 3.0;
/// A shell that only waits makes fewer allocations than this. A program that makes more must be seen at work.
pub const IDLE_ALLOCATIONS: u64 = 10_000;

/// Reaching more new places in the code than this between two readings is starting something up.
/// A large program always finds a few rare paths, and a small one has none.
pub fn novelty(known_frames: u64) -> u64 {
    (known_frames / 1000).max(32).min(known_frames / 16)
}

// The trend of a series.

/// The early share that may still be warming up, and says nothing of the rate.
pub const WARM_UP: f64 = 1.0 / 3.0;
/// A plateau must last as long as the rise before it.
pub const PLATEAU: f64 = 0.5;
/// Or half as long, where old blocks are freed to make room: that shows a cap by itself.
pub const PLATEAU_WITH_EVICTION: f64 = 1.0 / 3.0;
/// A vector that doubles waits twice as long for each step, and a hash table may triple.
pub const LONGEST_WAITS: f64 = 3.0;
/// Growth is steady if its later rate keeps this share of its earlier one. A cache that fills slows down.
pub const STEADY_RATE: f64 = 0.75;
/// A buffer that follows the largest input sets a few records by chance, but not this many.
pub const MANY_STEPS: usize = 8;
/// Steps that each add this share of all before them are a buffer that grows by a factor.
pub const GEOMETRIC: f64 = 0.5;
/// A site evicts if it has freed this share of its blocks after they had lasted.
pub const TURNOVER: f64 = 1.0 / 8.0;
/// A block counts as kept once it is this many times as old as any from its site that was freed. By the same margin a
/// later phase must be longer than an earlier one to have outlasted it.
pub const OUTLIVED: f64 = 1.5;
/// No more than this many times the garbage that was found is taken for more of it. Beyond that, another search is due.
pub const GARBAGE_REACH: u64 = 5;
/// In a running program, blocks this many readings old may still be work in flight.
pub const READINGS_IN_FLIGHT: usize = 2;
/// Into how many epochs a swinging series is cut, and how much its noise counts for then. Fewer epochs
/// see the troughs of a slower sawtooth, and line up by chance more often.
pub const EPOCHS: [(usize, f64); 4] = [(16, 1.0), (10, 1.25), (7, 2.0), (5, 4.0)];
/// Growth within this many times the noise is level, and beyond the next it can be certain. They are set on
/// the simulator for under one false alarm in a thousand. The second is stated as the sensitivity.
pub const WITHIN_NOISE: f64 = 4.0;
pub const BEYOND_NOISE: f64 = 8.0;

// Findings.

/// Bounded growth is worth a finding from this many times the tolerance, and from a page.
pub const NOTABLE: u64 = 4;
pub const NOTABLE_BYTES: u64 = 4 << 10;
/// Every allocator holds a little. Unless a purge has shown it, it is a finding from this share of RSS.
pub const NOTABLE_RETENTION: f64 = 0.2;
/// Growth, or a step of it, that is this many times smaller than another is not of the same kind, and may go with it.
pub const DWARFED: u64 = 4;
/// A GPU's total grows by up to this many times its blocks, since the driver gives a block of over 1 MiB pages of 2 MiB.
pub const GPU_ROUNDING: u64 = 2;
/// And by one more segment of PyTorch's allocator.
pub const GPU_SEGMENT_BYTES: u64 = 20 << 20;
/// One block for each leaked thread, of up to this size, is its name or its closure.
pub const THREAD_RECORD_BYTES: u64 = 64;
/// Sites that rise steadily speak for their line if they have this share of its rate.
pub const MAJORITY: f64 = 2.0 / 3.0;
/// A change of less than this share of a rise does not alter its shape.
pub const NEGLIGIBLE: f64 = 0.02;
/// A cache counts its entries and not their overhead, so it may pass its cap by this factor.
pub const CAP_SLACK: f64 = 1.25;
/// A control still shows growth if it keeps this share of the rate. Entries of a cache that is asked the same
/// things again still come and go a little, by the order in which requests arrive.
pub const RATE_IN_CONTROL: f64 = 1.0 / 3.0;

// How long the harness drives a subject.

/// The rounds before a rise may be called steady.
pub const LEAST_ROUNDS: u64 = 9;
/// The requests that a server gets of each workload, so that a leak on a rare path shows.
pub const LEAST_REQUESTS: u64 = 256;
/// A rise is taken for one that does not stop after this much work. Caches of 1,024 entries are common in
/// servers. An engine's caches are keyed by steps and tokens as well.
pub const SERVER_HORIZON: Horizon = Horizon { requests: 2500, steps: 0, tokens: 0, budget_share: 1.0 / 6.0 };
pub const ENGINE_HORIZON: Horizon =
    Horizon { requests: 200, steps: 2000, tokens: 40_000, budget_share: 1.0 / 12.0 };
/// A user's own load may send any number of requests, so unless they have been counted only its time tells.
#[cfg(feature = "cli")]
pub const LOAD_HORIZON: Horizon = Horizon { budget_share: 1.0 / 20.0, ..SERVER_HORIZON };
/// A subject that counts no tokens gets there by this many times the requests. Nothing runs further.
pub const FURTHEST: u64 = 25;
/// A trial stops before leaked threads or descriptors reach the usual limits.
pub const MOST_LEAKED_HANDLES: u64 = 400;

#[derive(Debug, Clone, Copy)]
pub struct Horizon {
    pub requests: u64,
    pub steps: u64,
    pub tokens: u64,
    /// Where that work would take longer than this share of the budget, the time counts instead.
    pub budget_share: f64,
}

// The monitor, whose readings span days. Its minutes are as long as its interval, if that is shorter.

/// A service's memory drifts by this share of itself as its allocator settles.
pub const LONG_RUN_SHARE: f64 = 0.01;
/// Its pools of threads and connections open a few more whenever it is busier than before.
pub const HANDLES_IN_POOLS: u64 = 16;
/// The shortest window, which is also how long a look's finding must go on before it is a leak.
pub const FOLLOW_UP_MINUTES: f64 = 4.0;
/// Nothing is clean sooner.
pub const CLEAN_MINUTES: f64 = 10.0;
/// A steady rise that has no line is a leak after this long, and after the second if a look has searched the heap in vain.
pub const RISE_MINUTES: f64 = 60.0;
pub const RISE_AFTER_A_LOOK_MINUTES: f64 = 24.0 * 60.0;
/// Memory that follows the traffic grows at most in proportion to it, but lags. So traffic that has grown by this share of memory's
/// own growth explains it.
pub const FOLLOWS_TRAFFIC: f64 = 0.5;
/// The share of one CPU that a service with no traffic is taken to use.
pub const IDLE_LOAD: f64 = 0.001;
/// A program may take at least this long to exit, freeing its memory as it goes.
pub const TEARDOWN_SECONDS: f64 = 5.0;

// How often a subject is read.

/// Each reading comes this share of the work so far after the last, so a run of any length takes few.
pub const READING_STEP: f64 = 1.0 / 16.0;
/// From this size on, it matters how much of a block has been touched, and what a phase kept is shown.
pub const LARGE_BLOCK: usize = 1 << 20;
