//! The pages that the program has mapped. Any part of a mapping can be unmapped, so they are found by range.

use std::io;
use std::ptr::NonNull;

use super::{Block, Blocks};
use crate::ranges::{Range, Ranges, Room};
use crate::storage::{Parts, mapped};
use crate::sys::{self, SpinLock};

const FIRST_ROOM: usize = 1 << 13;
/// The kernel merges adjacent mappings, so a leak can make far more than its limit of 65,530.
const MOST_ROOM: usize = 1 << 22;

/// A part of the table's file that moves as it grows.
struct Movable(NonNull<[Range]>);

// SAFETY: it owns its mapping.
unsafe impl Send for Movable {}

impl Room for Movable {
    fn places(&mut self) -> &mut [Range] {
        // SAFETY: it is mapped, and any bytes are ranges.
        unsafe { self.0.as_mut() }
    }

    fn grow(&mut self) -> Option<()> {
        let (length, bytes) = (self.0.len(), size_of_val(self.places()));
        let remap = || {
            // SAFETY: nothing borrows the mapping, and the file has room.
            unsafe {
                sys::remap(
                    self.0.as_ptr().cast(),
                    bytes,
                    2 * bytes,
                    libc::MREMAP_MAYMOVE,
                    std::ptr::null_mut(),
                )
            }
        };
        let start = mapped((length < MOST_ROOM).then(remap)?).ok()?;
        self.0 = NonNull::slice_from_raw_parts(start.cast(), 2 * length);
        Some(())
    }
}

impl Drop for Movable {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { sys::unmap(self.0.as_ptr().cast(), size_of_val(self.places())) };
    }
}

/// Each range is tagged with its slot among the blocks.
pub(super) struct Mappings(SpinLock<Ranges<Movable>>);

impl Mappings {
    pub fn open(parts: &mut Parts) -> io::Result<Self> {
        let start = parts.map(FIRST_ROOM * size_of::<Range>(), MOST_ROOM * size_of::<Range>())?;
        Ok(Self(SpinLock::new(Ranges::new(Movable(NonNull::slice_from_raw_parts(start.cast(), FIRST_ROOM))))))
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().capacity() * size_of::<Range>()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// False if there is no room.
    pub fn add(&self, blocks: &Blocks, block: Block) -> bool {
        let (mut ranges, range) = (self.0.lock(), Range::pages(block.address, block.size));
        // A fixed mapping replaces whatever was there.
        cut(blocks, &mut ranges, range);
        hold(blocks, block, range).is_some_and(|range| ranges.insert(range))
    }

    pub fn remove<T>(&self, blocks: &Blocks, pages: Range, change: impl FnOnce() -> (T, bool)) -> T {
        let mut ranges = self.0.lock();
        let (result, are_gone) = change();
        if are_gone {
            cut(blocks, &mut ranges, pages);
        }
        result
    }
}

fn hold(blocks: &Blocks, block: Block, range: Range) -> Option<Range> {
    let tag =
        blocks.insert_unlisted(Block { address: range.start, size: range.end - range.start, ..block })?;
    Some(Range { tag, ..range })
}

fn cut(blocks: &Blocks, ranges: &mut Ranges<Movable>, hole: Range) {
    ranges.cut(hole, |range, sides| {
        let block = blocks.remove_unlisted(range.tag, range.start);
        sides.map(|side| hold(blocks, block?, side?))
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Table;
    use crate::sys::page_size;
    use crate::table::{Kind, Origin};

    fn mapping(address: usize, size: usize) -> Block {
        Block { address, size, kind: Kind::Mapping, is_resized: false, origin: Origin::default(), birth: 7 }
    }

    #[test]
    fn a_hole_in_a_mapping_leaves_two_blocks_of_the_same_birth() {
        let (table, page) = (Table::new().unwrap(), page_size());
        table.add(mapping(10 * page, 5 * page - 1));
        table.unmap(Range::pages(11 * page, page), || ((), true));
        table.unmap(Range::pages(10 * page, page), || ((), false));

        let pages = |block: Block| (block.address / page, block.size / page, block.birth);
        let mut found = Vec::from_iter(table.blocks.live().map(pages));
        found.sort_unstable();
        assert_eq!(found, [(10, 1, 7), (12, 3, 7)]);
    }

    #[test]
    fn its_room_grows() {
        let (table, page) = (Table::new().unwrap(), page_size());
        (1..=5 * FIRST_ROOM).rev().for_each(|number| table.add(mapping(number * page, page)));
        table.unmap(Range::pages(2 * page, (5 * FIRST_ROOM - 2) * page), || ((), true));
        assert_eq!((table.blocks.live().count(), table.dropped()), (2, 0));
    }
}
