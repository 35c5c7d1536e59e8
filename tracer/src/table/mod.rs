//! Everything that is recorded of one process. The layout is fixed, and what a reader looks at is atomic
//! and never moves, so the harness reads it without stopping the program.

mod block;
mod blocks;
mod mappings;
mod stacks;

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub use block::{Block, Kind, STAND_IN_ADDRESSES};
pub use blocks::Blocks;
use mappings::Mappings;
pub use stacks::{Frame, Language, Origin, StackId, Stacks, Text};

use crate::ranges::Range;
use crate::spare_stacks::SpareStacks;
use crate::storage::{self, Fixed, Parts, Zeroed};
use crate::thread::BIRTHS;
use crate::unwind::Rules;

/// Threads would fight over the count of allocations, so each takes several births from it at a time: one for every so
/// many that there have been, up to the most.
const BIRTHS_FOR_ONE_MORE: u64 = 1 << 14;
const MOST_BIRTHS_AT_ONCE: u64 = 64;

/// On a cache line of its own.
#[repr(C, align(128))]
struct Counter(AtomicU64);

#[repr(C)]
struct Header {
    /// Blocks and mappings made so far: the clock by which a block's birth is told.
    allocations: Counter,
    /// Blocks that there was no room for.
    dropped: Counter,
    is_sampled: AtomicBool,
    rules: Rules,
}

// SAFETY: it holds only integers.
unsafe impl Zeroed for Header {}

pub struct Table {
    header: Fixed<Header>,
    pub blocks: Blocks,
    pub stacks: Stacks,
    mappings: Mappings,
    pub(crate) spare_stacks: SpareStacks,
}

impl AsRef<Table> for Table {
    fn as_ref(&self) -> &Table {
        self
    }
}

impl Table {
    /// One that only this process reads.
    pub fn new() -> io::Result<Self> {
        Self::open(&mut Parts::of(&storage::new_file()?)?)
    }

    pub fn open(parts: &mut Parts) -> io::Result<Self> {
        Ok(Self {
            header: parts.fixed()?,
            blocks: Blocks::open(parts)?,
            stacks: Stacks::open(parts)?,
            mappings: Mappings::open(parts)?,
            spare_stacks: SpareStacks::open(parts)?,
        })
    }

    #[inline]
    pub(crate) fn rules(&self) -> &Rules {
        &self.header.rules
    }

    pub fn allocations(&self) -> u64 {
        self.header.allocations.0.load(Relaxed)
    }

    /// How often something was left out for lack of room.
    pub fn dropped(&self) -> u64 {
        self.header.dropped.0.load(Relaxed) + self.stacks.dropped()
    }

    /// The address space of the parts that grow.
    pub fn grown_bytes(&self) -> u64 {
        let parts = [self.blocks.grown_bytes(), self.stacks.grown_bytes(), self.mappings.bytes()];
        (parts.iter().sum::<usize>() + self.spare_stacks.bytes()) as u64
    }

    /// Whether native stacks are [sampled](crate::origin), and births are in order only within each thread.
    /// Every block is recorded either way. A new table is exact.
    #[inline]
    pub fn is_sampled(&self) -> bool {
        self.header.is_sampled.load(Relaxed)
    }

    pub fn set_sampled(&self, is_sampled: bool) {
        self.header.is_sampled.store(is_sampled, Relaxed);
    }

    /// The calling thread's word has its next birth, and in the low byte how many more it has taken.
    #[inline]
    pub(crate) fn next_birth(&self) -> u64 {
        let clock = &self.header.allocations.0;
        let (birth, left) = match BIRTHS.get() as u64 {
            _ if !self.is_sampled() => return clock.fetch_add(1, Relaxed),
            word if word as u8 > 0 => (word >> 8, word % 256),
            word => {
                let count = ((word >> 8) / BIRTHS_FOR_ONE_MORE).clamp(1, MOST_BIRTHS_AT_ONCE);
                (clock.fetch_add(count, Relaxed), count)
            }
        };
        BIRTHS.set(((birth + 1) << 8 | (left - 1)) as usize);
        birth
    }

    /// Records a block that has just been made.
    #[inline(always)]
    pub(crate) fn add(&self, block: Block) {
        let has_room = match block.kind {
            Kind::Mapping => self.mappings.add(&self.blocks, block),
            _ => self.blocks.insert(block),
        };
        if !has_room {
            self.header.dropped.0.fetch_add(1, Relaxed);
        }
    }

    /// Runs `change`, and forgets these pages if it says that they are gone, before another thread can
    /// record them as its own.
    pub(crate) fn unmap<T>(&self, pages: Range, change: impl FnOnce() -> (T, bool)) -> T {
        self.mappings.remove(&self.blocks, pages, change)
    }

    /// Gives its memory back. It stays mapped, and reads as empty.
    pub fn clear(&self) {
        self.mappings.clear();
        self.blocks.clear();
        self.stacks.clear();
        self.header.clear();
    }
}
