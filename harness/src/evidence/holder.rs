//! What the search of a heap found: who holds a site's blocks, and what each holder says of itself.

use serde::{Deserialize, Serialize};

use super::stacks::StackId;

/// What keeps blocks alive.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Holding {
    Held {
        /// The holders that most of them share, from the root on.
        steps: Vec<String>,
        /// Whether each is held by the next. That is a linked list, or else stale pointers in their padding.
        is_chain: bool,
    },
    Lost,
    /// Python objects that have more references than there are pointers to them.
    LostReference,
    /// Python objects that only hold each other.
    Cycle,
}

impl Holding {
    pub fn is_reachable(&self) -> bool {
        matches!(self, Self::Held { .. })
    }

    pub fn steps(&self) -> &[String] {
        if let Self::Held { steps, .. } = self { steps } else { &[] }
    }
}

/// The kinds of holder that get rules or advice of their own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Container {
    /// An object, a variable or a native block, which has no length to read.
    #[default]
    Other,
    /// A list or a deque.
    Sequence,
    /// A dict or a set.
    Table,
    /// A function under `functools.cache` or `lru_cache`, a cache of cachetools, or oneDNN's.
    Cache,
    Queue,
    /// A library's static array, which points to the blocks directly.
    StaticArray,
}

/// The container nearest the root through which most of a site's blocks are held.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holder {
    /// The retainer path from the root to the container.
    pub steps: Vec<String>,
    /// Whether that root is a variable of the user's own code.
    pub is_own: bool,
    pub container: Container,
    /// Where its own array or table last grew, which is a line that adds entries.
    pub grown_at: Option<StackId>,
    /// The most entries that it will take.
    pub cap: Option<u64>,
    /// Its number of entries at each reading since it was found.
    pub lengths: Vec<Length>,
    /// Where the monitor can go on reading it.
    #[serde(skip)]
    pub probes: Vec<LengthProbe>,
    /// The other holders of the same record that have its entries too, by their indices.
    pub shares_entries_with: Vec<usize>,
}

impl Holder {
    /// Its length at its last reading up to this one, or else at its first.
    pub fn entries_at(&self, reading: usize) -> Option<u64> {
        let before = self.lengths.iter().rfind(|length| length.reading as usize <= reading);
        before.or(self.lengths.first()).map(|length| length.entries)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Length {
    pub reading: u32,
    pub entries: u64,
}

/// Where to read a container's length again, without another search.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LengthProbe {
    pub object: usize,
    /// Its second word, which shows that it is still there. In a Python object that is the address of its type.
    pub kind: usize,
    pub offset: usize,
}

/// What the last search counted among a site's blocks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub blocks: u64,
    /// Python's objects, by type. A task's type has its coroutine and the line that it waits on.
    pub objects: Vec<(String, u64)>,
    /// If its holder has a cap, the bytes that this does not bound: those that something else holds, and those that were
    /// added to an entry long after it was made.
    pub bytes_outside_cap: u64,
    /// Whether its capped holder was found only after something that had been growing was freed, as a function's list is when
    /// that function returns.
    #[serde(default)]
    pub may_have_had_another_holder: bool,
}

/// Why a process's holders are not known.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NoSearch {
    EndedFirst,
    TooLarge,
    TooSlow,
    Unreadable,
    CollectedHeap,
    UnknownPython,
}
