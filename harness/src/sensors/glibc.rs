//! What glibc's allocator writes around its blocks, read from outside.

use std::ops::Range;

use plateau_tracer::sys::page_size;

use super::memory::{Memory, WORD};

/// A chunk starts two words before its block, and the second is its size, with these flags.
const HEADER: usize = 2 * WORD;
const PREVIOUS_IN_USE: usize = 1;
const MAPPED: usize = 2;
const FLAGS: usize = 7;

/// The block in use that starts at `address`, if the words around it say that there is one before `limit`.
pub(crate) fn block_at(memory: &Memory, address: usize, limit: usize) -> Option<Range<usize>> {
    let head = memory.word(address - WORD);
    let (size, room) = (head & !FLAGS, limit - address);
    if !address.is_multiple_of(HEADER)
        || !size.is_multiple_of(HEADER)
        || !(2 * HEADER..=room + HEADER).contains(&size)
    {
        return None;
    }
    if head & MAPPED != 0 {
        return (address % page_size() == HEADER && size.is_multiple_of(page_size()))
            .then(|| address..address + size - HEADER);
    }
    let next = memory.word(address + size - WORD);
    (next & PREVIOUS_IN_USE != 0 && (HEADER..1 << 40).contains(&next)).then(|| address..address + size - WORD)
}
