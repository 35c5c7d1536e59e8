//! What the shim and the harness share: memory that both map, and the shim's messages.
//! Both sides come from one build, so it has no version.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use crate::Table;
use crate::storage::{Fixed, Parts, Zeroed};
use crate::table::Origin;

/// Holds the name of the abstract socket that the harness listens on, a space, and the libraries to preload.
pub const SOCKET_VARIABLE: &CStr = c"PLATEAU_WATCH";
/// Is set if it was the harness that set `PYTHONMALLOC`, for the sake of an interpreter that is loaded late.
pub const PYTHONMALLOC_MARK: &CStr = c"PLATEAU_SET_PYTHONMALLOC";

/// Holds the path of the script that a Node.js process is to load before the program.
pub const NODE_AGENT_VARIABLE: &str = "PLATEAU_NODE_AGENT";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// The number is a descriptor of the process's [`Shared`].
    Started,
    /// It could not make one. The number is the error's.
    NotStarted,
    /// The program has marked the end of a call, and the number is its tokens.
    Call,
    Round,
    /// It has made as many allocations as `pause_at`. The number is 1 if it is in the middle of an import.
    Paused,
    /// It was asked to [`PREPARE`], and has.
    Prepared,
    /// The number is a descriptor of a file in memory that it has written, and is about to close.
    Closing,
    /// From a process that is attached to. Tracing lasts as long as the connection.
    Lifeline,
    /// The program is ending. The number is 1 if its interpreter's objects are all still there.
    Ending,
}

/// The reply to a mark or a pause that asks the process to stop where its heap is in order, publish its allocator's
/// statistics and say when it has. With no reply it carries on.
pub const PREPARE: u8 = 1;

/// The sender waits until the harness hangs up.
#[repr(C)]
pub struct Message {
    topic: u64,
    pub number: u64,
    origin: u64,
    label: [u8; 104],
}

impl Message {
    pub fn new(topic: Topic, number: u64, label: &[u8]) -> Self {
        let label = std::array::from_fn(|index| label.get(index).copied().unwrap_or(0));
        Self { topic: topic as u64, number, origin: 0, label }
    }

    pub fn from(self, origin: Origin) -> Self {
        Self { origin: origin.0.into(), ..self }
    }

    pub fn from_bytes(bytes: [u8; size_of::<Self>()]) -> Self {
        // SAFETY: any bytes are a message.
        unsafe { std::mem::transmute(bytes) }
    }

    pub fn topic(&self) -> Option<Topic> {
        let topics = [
            Topic::Started,
            Topic::NotStarted,
            Topic::Call,
            Topic::Round,
            Topic::Paused,
            Topic::Prepared,
            Topic::Closing,
            Topic::Lifeline,
            Topic::Ending,
        ];
        topics.into_iter().find(|topic| *topic as u64 == self.topic)
    }

    pub fn origin(&self) -> Origin {
        Origin(self.origin as u32)
    }

    pub fn label(&self) -> String {
        String::from_utf8_lossy(&self.label).trim_end_matches('\0').into()
    }
}

/// What the shim has found out about its process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    Python,
    /// Its Python is free-threaded, or of a version whose frames and objects cannot be read.
    UnknownPython,
    /// The program defines `malloc` itself.
    OwnMalloc,
    /// Python's small objects are not seen.
    OwnPythonAllocator,
    /// It has said that it is [`Topic::Ending`], and is freeing everything on its way out.
    Finalizing,
    /// Much of its heap is older than its table, as after a fork.
    Late,
    /// It was running before the shim was loaded.
    Attached,
    /// The program has turned Python's collector off.
    CollectorOff,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Statistics {
    /// What the allocator holds beyond live blocks, by its own account.
    pub free_bytes: u64,
    /// Allocated, active, resident, mapped, retained and metadata; zeros under another allocator.
    pub jemalloc: [u64; 6],
}

/// What CPython's collector has freed at marks, by origin.
#[repr(C)]
pub struct Collected([(AtomicU32, AtomicU64); 4096]);

impl Collected {
    /// Origins may share a place. It goes to one whose block outweighs all before it.
    pub fn add(&self, origin: Origin, bytes: u64) {
        let (owner, total) = &self.0[origin.0 as usize % self.0.len()];
        if total.fetch_add(bytes, Relaxed) <= bytes {
            owner.store(origin.0, Relaxed);
        }
    }

    pub fn by_origin(&self) -> impl Iterator<Item = (Origin, u64)> {
        let all = self.0.iter().map(|(owner, total)| (Origin(owner.load(Relaxed)), total.load(Relaxed)));
        all.filter(|(_, bytes)| *bytes > 0)
    }
}

#[repr(C)]
pub struct CachingAllocator {
    pub tensor_bytes: AtomicU64,
    /// All that it has taken from the driver, its tensors included.
    pub reserved_bytes: AtomicU64,
}

#[repr(C)]
pub struct Header {
    /// Set by the harness. The thread that gets there swaps it for the maximum, so each pause happens once.
    pub pause_at: AtomicU64,
    /// The address of the main thread's descriptor, and the minor and the micro version of its CPython, or zeros.
    pub main_thread: AtomicU64,
    pub python: [AtomicU32; 2],
    flags: AtomicU32,
    statistics: [AtomicU64; 7],
    pub collected: Collected,
    /// What an interpreter has mapped for its pools since the table began.
    pub pool_bytes: AtomicI64,
    /// Under `--attach`, how many blocks from before it have been freed.
    pub older_freed: AtomicU64,
    /// What PyTorch last said of each GPU.
    pub pytorch: [CachingAllocator; 16],
}

// SAFETY: it holds only integers.
unsafe impl Zeroed for Header {}

/// One process's view of the file that both map.
pub struct Shared {
    header: Fixed<Header>,
    pub table: Table,
}

impl Deref for Shared {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        &self.header
    }
}

impl AsRef<Table> for Shared {
    fn as_ref(&self) -> &Table {
        &self.table
    }
}

impl Shared {
    pub fn open(file: &File) -> io::Result<Self> {
        let mut parts = Parts::of(file)?;
        Ok(Self { header: parts.fixed()?, table: Table::open(&mut parts)? })
    }

    /// Gives its memory back. It stays mapped, and reads as new.
    pub fn clear(&self) {
        self.table.clear();
        self.header.clear();
    }
}

impl Header {
    pub fn assign(&self, flag: Flag, is_set: bool) {
        if is_set { self.set(flag) } else { _ = self.flags.fetch_and(!(1 << flag as u32), Relaxed) }
    }

    pub fn set(&self, flag: Flag) {
        self.flags.fetch_or(1 << flag as u32, Relaxed);
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags.load(Relaxed) >> flag as u32 & 1 == 1
    }

    pub fn publish(&self, Statistics { free_bytes, jemalloc }: Statistics) {
        let values = jemalloc.into_iter().chain([free_bytes]);
        self.statistics.iter().zip(values).for_each(|(place, value)| place.store(value, Relaxed));
    }

    pub fn statistics(&self) -> Statistics {
        let [jemalloc @ .., free_bytes] = self.statistics.each_ref().map(|value| value.load(Relaxed));
        Statistics { free_bytes, jemalloc }
    }
}
