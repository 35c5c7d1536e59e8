//! What the shim and the harness share: memory that both map, and the shim's messages.
//! Both sides are compiled from this file in one build, so it has no version.

use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::trace::sys::Zeroed;
use crate::trace::table::Table;

/// Names the abstract socket that the harness listens on.
pub const SOCKET_VARIABLE: &CStr = c"PLATEAU_WATCH";
#[allow(dead_code, reason = "for the shim")]
pub const TABLE_NAME: &CStr = c"plateau_shim table";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// The number is a descriptor of the process's [`Shared`].
    Started,
    /// The number is the call's tokens.
    Call,
    Round,
    Unloading,
    Ending,
    Purged,
}

/// The sender waits until the harness hangs up.
#[repr(C)]
pub struct Message {
    topic: u64,
    pub number: u64,
    label: [u8; 112],
}

impl Message {
    #[allow(dead_code, reason = "for the shim")]
    pub fn new(topic: Topic, number: u64, text: &[u8]) -> Self {
        Self {
            topic: topic as u64,
            number,
            label: std::array::from_fn(|index| text.get(index).copied().unwrap_or(0)),
        }
    }

    pub fn from_bytes(bytes: [u8; size_of::<Self>()]) -> Self {
        // SAFETY: any bytes are a message.
        unsafe { std::mem::transmute(bytes) }
    }

    pub fn topic(&self) -> Option<Topic> {
        let topics =
            [Topic::Started, Topic::Call, Topic::Round, Topic::Unloading, Topic::Ending, Topic::Purged];
        topics.into_iter().find(|topic| *topic as u64 == self.topic)
    }

    pub fn label(&self) -> String {
        String::from_utf8_lossy(&self.label).trim_end_matches('\0').into()
    }
}

/// What the harness wants done inside the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Errand {
    #[allow(dead_code, reason = "for the shim")]
    None,
    Statistics,
    Purge,
}

#[derive(Debug, Clone, Copy)]
pub struct Statistics {
    /// What the allocator holds beyond live blocks, by its own account.
    pub free_bytes: u64,
    /// Allocated, active, resident, mapped, retained and metadata; zeros under another allocator.
    pub jemalloc: [u64; 6],
}

#[repr(C)]
pub struct SharedStatistics([AtomicU64; 7]);

impl SharedStatistics {
    #[allow(dead_code, reason = "for the shim")]
    pub fn publish(&self, Statistics { free_bytes, jemalloc }: Statistics) {
        self.0
            .iter()
            .zip(jemalloc.into_iter().chain([free_bytes]))
            .for_each(|(place, value)| place.store(value, Relaxed));
    }

    pub fn read(&self) -> Statistics {
        let [jemalloc @ .., free_bytes] = self.0.each_ref().map(|value| value.load(Relaxed));
        Statistics { free_bytes, jemalloc }
    }
}

#[repr(C)]
pub struct Shared {
    pub errand: AtomicU32,
    pub purge_at_end: AtomicBool,
    pub is_python: AtomicBool,
    ignored: [AtomicBool; 2],
    /// What CPython's collector has freed when the shim ran it.
    pub garbage_bytes: AtomicU64,
    /// 0 if it is not known.
    pub allocator_space: AtomicU64,
    pub allocator: SharedStatistics,
    pub lines: Lines,
    pub table: Table,
}

impl Shared {
    /// Set while the next mark of a call, or of a round, will not be judged and so needs no collection.
    pub fn is_ignored(&self, topic: Topic) -> Option<&AtomicBool> {
        [Topic::Call, Topic::Round].iter().position(|mark| *mark == topic).map(|index| &self.ignored[index])
    }
}

// SAFETY: it holds only integers and flags.
unsafe impl Zeroed for Shared {}

const LINE_SLOTS: usize = 1 << 19;
const OFFSET_BITS: u32 = 24;
const PROBES: usize = 16;
const LONGEST_LINE: usize = 1024;

/// Lines of an interpreted program. Each stands in a stack as its offset here, with the top bit set.
#[repr(C)]
pub struct Lines {
    used: AtomicUsize,
    /// The high bits of a key, then an offset.
    slots: [AtomicU64; LINE_SLOTS],
    /// For each line: its number, its length, then the characters of its function, a NUL and its file.
    words: [AtomicU32; 1 << OFFSET_BITS],
}

impl Lines {
    pub const TAG: u64 = 1 << 63;

    /// It takes no lock: two threads may both add a line, which costs a little room and nothing else.
    #[allow(dead_code, reason = "for the shim")]
    pub fn intern<T: Iterator<Item = char> + Clone>(
        &self,
        key: u64,
        describe: impl FnOnce() -> (u32, T),
    ) -> Option<u64> {
        let (home, high) = ((key >> 45) as usize, key.rotate_left(19) >> OFFSET_BITS | 1);
        let slots = (0..PROBES).map(|probe| &self.slots[(home + probe) % LINE_SLOTS]);
        let (slot, entry) = slots
            .map(|slot| (slot, slot.load(Acquire)))
            .find(|(_, entry)| [0, high].contains(&(entry >> OFFSET_BITS)))?;
        if entry != 0 {
            return Some(Self::TAG | (entry % (1 << OFFSET_BITS)));
        }
        let (line, text) = describe();
        let length = text.clone().count().min(LONGEST_LINE);
        let offset = self.used.fetch_add(2 + length, Relaxed);
        let words = [line, length as u32].into_iter().chain(text.map(u32::from));
        self.words
            .get(offset..offset + 2 + length)?
            .iter()
            .zip(words)
            .for_each(|(place, word)| place.store(word, Relaxed));
        slot.store(high << OFFSET_BITS | offset as u64, Release);
        Some(Self::TAG | offset as u64)
    }

    /// The function, the file and the line of a frame that has the tag.
    pub fn get(&self, frame: u64) -> Option<(String, String, u32)> {
        let mut words =
            self.words.get((frame & !Self::TAG) as usize..)?.iter().map(|word| word.load(Relaxed));
        let (line, length) = (words.next()?, words.next()? as usize);
        let text: String = words.take(length.min(LONGEST_LINE)).filter_map(char::from_u32).collect();
        text.split_once('\0').map(|(function, file)| (function.into(), file.into(), line))
    }
}
