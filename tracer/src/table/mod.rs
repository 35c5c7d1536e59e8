//! Everything that is recorded of one process. The layout is fixed, and what a reader looks at is atomic
//! and never moves, so the harness reads it without stopping the program.
//!
//! The limits are address space: only the pages in use take memory.

mod blocks;
mod stacks;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use blocks::{Block, Blocks, Kind, Origin};
pub use stacks::{Frame, Language, StackId, Stacks, Text};

use crate::ranges::{Range, Ranges};
use crate::sys::{SpinLock, Zeroed};
use crate::unwind::Rules;

/// The kernel merges adjacent mappings, so a leak can make far more than its limit of 65,530.
const MAX_MAPPINGS: usize = 1 << 22;

#[repr(C, align(65536))]
pub struct Table {
    /// Blocks and mappings made so far: the clock by which a block's birth is told.
    allocations: AtomicU64,
    /// Blocks that there was no room for.
    dropped: AtomicU64,
    pub blocks: Blocks,
    pub stacks: Stacks,
    pub(crate) rules: Rules,
    /// Each is tagged with its slot in `blocks`.
    mappings: SpinLock<Ranges<MAX_MAPPINGS>>,
}

// SAFETY: it holds only integers and locks.
unsafe impl Zeroed for Table {}

impl Table {
    pub fn allocations(&self) -> u64 {
        self.allocations.load(Relaxed)
    }

    /// How often something was left out for lack of room.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed) + self.stacks.dropped()
    }

    /// Records a block that has just been made, and gives its birth.
    #[inline]
    pub(crate) fn add(&self, address: usize, size: usize, kind: Kind, origin: Origin) -> u64 {
        let birth = self.allocations.fetch_add(1, Relaxed);
        let block = Block { address, size, kind, origin, birth };
        if !if kind == Kind::Mapping { self.add_mapping(block) } else { self.blocks.insert(block) } {
            self.dropped.fetch_add(1, Relaxed);
        }
        birth
    }

    fn add_mapping(&self, block: Block) -> bool {
        let (mut mappings, range) = (self.mappings.lock(), Range::pages(block.address, block.size));
        // A fixed mapping replaces whatever was there.
        self.cut(&mut mappings, range);
        self.hold(block, range).is_some_and(|range| mappings.insert(range))
    }

    fn hold(&self, block: Block, range: Range) -> Option<Range> {
        let tag = self.blocks.insert_unlisted(Block {
            address: range.start,
            size: range.end - range.start,
            ..block
        })?;
        Some(Range { tag, ..range })
    }

    /// Runs `change`, and forgets these pages if it says that they are gone, before another thread can
    /// record them as its own.
    pub(crate) fn unmap<T>(&self, pages: Range, change: impl FnOnce() -> (T, bool)) -> T {
        let mut mappings = self.mappings.lock();
        let (result, are_gone) = change();
        if are_gone {
            self.cut(&mut mappings, pages);
        }
        result
    }

    fn cut(&self, mappings: &mut Ranges<MAX_MAPPINGS>, hole: Range) {
        mappings.cut(hole, |range, sides| {
            let block = self.blocks.remove_unlisted(range.tag, range.start);
            sides.map(|side| self.hold(block?, side?))
        });
    }

    /// Gives its memory back. It stays mapped, and reads as empty.
    pub fn release(&self) {
        let _mappings = self.mappings.lock();
        // SAFETY: zeros are a table, and one that a thread still inside a hook can go on writing to.
        unsafe { libc::madvise((&raw const *self).cast_mut().cast(), size_of::<Self>(), libc::MADV_REMOVE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::{Mapped, page_size};

    #[test]
    fn a_hole_in_a_mapping_leaves_two_blocks_of_the_same_birth() {
        let (table, page) = (Mapped::<Table>::zeroed().unwrap(), page_size());
        table.add(16, 1, Kind::Heap, Origin::default());
        table.add(10 * page, 5 * page - 1, Kind::Mapping, Origin::default());
        table.unmap(Range::pages(11 * page, page), || ((), true));
        table.unmap(Range::pages(10 * page, page), || ((), false));

        let mappings = table.blocks.slots().flatten().filter(|block| block.kind == Kind::Mapping);
        let mut found =
            Vec::from_iter(mappings.map(|block| (block.address / page, block.size / page, block.birth)));
        found.sort_unstable();
        assert_eq!(found, [(10, 1, 1), (12, 3, 1)]);
    }
}
